//! A small provisioner: each claim gets a folder on the node. Sizes are recorded, not enforced.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{
    Api,
    api::{Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};

use super::Node;
use crate::Kube;

/// The default StorageClass. It binds once a pod needs the claim, and lets claims grow.
pub const EXPANDABLE_CLASS: &str = "expandable";

/// A StorageClass that binds at once, and does not let claims grow.
pub const FIXED_CLASS: &str = "fixed";

const PROVISIONER: &str = "testbed.etcdetcetc.io/folder";

pub(super) async fn create_classes(kube: &Kube) -> Result<()> {
    for (name, binding) in [(EXPANDABLE_CLASS, "WaitForFirstConsumer"), (FIXED_CLASS, "Immediate")]
    {
        let default = name == EXPANDABLE_CLASS;
        let annotations =
            json!({"storageclass.kubernetes.io/is-default-class": default.to_string()});
        kube.apply(json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": name, "annotations": annotations},
            "provisioner": PROVISIONER,
            "volumeBindingMode": binding,
            "allowVolumeExpansion": default,
        }))
        .await?;
    }
    Ok(())
}

/// Serves claims for ever.
pub(super) async fn provision(kube: &Kube, node: &Node) -> Result<()> {
    let claims = watcher(Api::<PersistentVolumeClaim>::all(kube.client()), Default::default());
    let volumes = watcher(Api::<PersistentVolume>::all(kube.client()), Default::default());
    let changes =
        stream::select(claims.default_backoff().map(drop), volumes.default_backoff().map(drop));
    let mut changes = std::pin::pin!(changes.ready_chunks(1000));
    loop {
        match pass(kube, node).await {
            Ok(()) => drop(changes.next().await),
            Err(error) => {
                eprintln!("cannot serve the claims: {error:#}");
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    }
}

pub(super) fn folder(node: &Node, volume: &str) -> PathBuf {
    node.folder.join("volumes").join(volume)
}

async fn pass(kube: &Kube, node: &Node) -> Result<()> {
    for claim in kube.list("v1", "PersistentVolumeClaim", "").await? {
        let annotations = &claim["metadata"]["annotations"];
        if annotations["volume.kubernetes.io/storage-provisioner"] != PROVISIONER {
            continue;
        }
        let wanted = &claim["spec"]["resources"]["requests"];
        match claim["spec"]["volumeName"].as_str() {
            None => create(kube, node, &claim).await?,
            Some(volume)
                if claim["status"]["phase"] == "Bound"
                    && claim["status"]["capacity"] != *wanted =>
            {
                // The claim first, or the kubelet would look for a file system to grow.
                let status = Patch::Merge(json!({"status": {"capacity": wanted}}));
                let namespace = text(&claim, "/metadata/namespace")?;
                Api::<PersistentVolumeClaim>::namespaced(kube.client(), namespace)
                    .patch_status(text(&claim, "/metadata/name")?, &PatchParams::default(), &status)
                    .await?;
                let volume = kube.object("v1", "PersistentVolume", "", volume);
                volume.patch_spec(json!({"capacity": wanted})).await?;
            }
            Some(_) => {}
        }
    }
    for volume in kube.list("v1", "PersistentVolume", "").await? {
        let name = text(&volume, "/metadata/name")?;
        if volume["status"]["phase"] == "Released"
            && volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
            && folder(node, name).exists()
        {
            kube.object("v1", "PersistentVolume", "", name).delete().await?;
            fs::remove_dir_all(folder(node, name))?;
        }
    }
    Ok(())
}

async fn create(kube: &Kube, node: &Node, claim: &Value) -> Result<()> {
    let (metadata, spec) = (&claim["metadata"], &claim["spec"]);
    let name = format!("pvc-{}", text(claim, "/metadata/uid")?);
    // Root's alone, as a new disk is: a pod that is not root needs `fsGroup`.
    fs::create_dir_all(folder(node, &name))?;
    let here = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node.name]});
    kube.apply(json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": PROVISIONER}},
        "spec": {
            "storageClassName": spec["storageClassName"],
            "accessModes": spec["accessModes"],
            "capacity": spec["resources"]["requests"],
            "claimRef": {"namespace": metadata["namespace"], "name": metadata["name"], "uid": metadata["uid"]},
            "persistentVolumeReclaimPolicy": "Delete",
            "local": {"path": folder(node, &name)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        },
    }))
    .await?;
    Ok(())
}

fn text<'a>(object: &'a Value, pointer: &str) -> Result<&'a str> {
    object.pointer(pointer).and_then(Value::as_str).with_context(|| format!("no {pointer}"))
}
