//! The managed cluster, which only a run inside a node has.

use anyhow::{Context, Result, ensure};
use rand::{rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};
use testbed::{Access, Kube, Object, etcd::Version, node::ETCD_REPOSITORY};

use crate::{
    backups,
    names::{API_VERSION, PLATFORM, TEAM, manifest},
};

pub async fn apply(kube: &Kube) -> Result<Object> {
    let managed = json!({
        "replicas": 3,
        "version": Version::DEFAULT.number()?,
        "imageRepository": ETCD_REPOSITORY,
        "tenantAccess": "Direct",
        "deletionPolicy": "Delete",
        "pod": {"resources": {"requests": {"cpu": "10m", "memory": "32Mi"}}},
        "options": {"bcrypt-cost": "4"},
    });
    let spec = json!({"managed": managed, "backup": backups::spec(), "allowedNamespaces": [TEAM]});
    kube.apply(manifest("EtcdCluster", PLATFORM, "managed", spec)).await
}

pub async fn root(cluster: &Object) -> Result<Access> {
    let (kube, name) = (cluster.kube(), &cluster.name);
    let admin = kube.secret(PLATFORM, &format!("{name}-admin")).data().await?;
    let connection = kube.config_map(PLATFORM, &format!("{name}-connection")).data().await?;
    Access::from_outputs(&admin, &connection)
}

pub async fn any_pod(kube: &Kube, random: &mut StdRng) -> Result<Object> {
    all_pods(kube).await?.choose(random).cloned().context("there is no pod")
}

/// Leaves out the gateway's.
async fn list(kube: &Kube, version: &str, kind: &str) -> Result<Vec<serde_json::Value>> {
    let mut all = kube.list(version, kind, PLATFORM).await?;
    all.retain(|it| it["metadata"]["labels"]["etcdetcetc.io/gateway"].is_null());
    Ok(all)
}

pub async fn all_pods(kube: &Kube) -> Result<Vec<Object>> {
    let pods = list(kube, "v1", "Pod").await?;
    let names = pods.iter().filter_map(|pod| pod["metadata"]["name"].as_str());
    Ok(names.map(|name| kube.object("v1", "Pod", PLATFORM, name)).collect())
}

/// Passes if etcd has as many members as the spec asks for, each with its objects and no others.
pub async fn ensure_settled(cluster: &Object) -> Result<()> {
    let object = cluster.get().await?;
    let wanted = object["spec"]["managed"]["replicas"].as_u64().context("no replicas")?;
    let is_voting = |member: &Value| member["healthy"] == true && member["learner"] != true;
    let members = object["status"]["members"].as_array().context("no members")?;
    ensure!(members.len() as u64 == wanted && members.iter().all(is_voting), "{members:?}");
    ensure_parts(cluster.kube(), members.len()).await
}

/// Passes if there are `count` of everything that a member is made of.
pub async fn ensure_parts(kube: &Kube, count: usize) -> Result<()> {
    for (version, kind) in [
        (API_VERSION, "EtcdMember"),
        ("apps/v1", "StatefulSet"),
        ("v1", "Pod"),
        ("v1", "PersistentVolumeClaim"),
    ] {
        let parts = list(kube, version, kind).await?;
        let names: Vec<_> = parts.iter().map(|part| &part["metadata"]["name"]).collect();
        ensure!(names.len() == count, "for {count} members, there are these of {kind}: {names:?}");
    }
    Ok(())
}
