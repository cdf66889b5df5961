//! Managed clusters whose pods are not what the operator wrote.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use testbed::{
    kube::Webhook,
    node::{BUSYBOX, ETCD_REPOSITORY, Sidecar},
};

use crate::support::*;

const MIRROR: &str = "localhost/mirror:hardened";
const REVISION: &str = "etcdetcetc.io/revision";

/// Does what meshes, mirrors and policy engines do, all at once.
fn rewrite(object: &mut Value, pins_revision: bool) {
    if object["kind"] == "StatefulSet" {
        object["spec"]["revisionHistoryLimit"] = json!(5);
        object["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = json!(20);
        return;
    }
    object["spec"]["containers"][0]["image"] = json!(MIRROR);
    let init = json!({"name": "mesh-init", "image": BUSYBOX, "command": ["true"]});
    let inits = object["spec"]["initContainers"].as_array().cloned().unwrap_or_default();
    object["spec"]["initContainers"] = [init].into_iter().chain(inits).collect();
    if let Some(annotations) = object["metadata"]["annotations"].as_object_mut() {
        annotations.remove(REVISION);
        annotations.extend(pins_revision.then(|| (REVISION.to_owned(), json!("0".repeat(16)))));
    }
    Sidecar::add_to(object);
}

fn hide_the_claim(object: &mut Value) {
    let volumes = object.pointer_mut("/spec/volumes").and_then(Value::as_array_mut);
    for volume in volumes.into_iter().flatten().filter(|volume| volume["name"] == "data") {
        *volume = json!({"name": "data", "emptyDir": {}});
    }
}

#[tokio::test]
async fn sidecars_and_rewritten_pods_cost_no_member_and_no_false_ready() -> Result<()> {
    on_node(async |node| {
        let scene = Scene::start().await?;
        node.tag_image(&format!("{ETCD_REPOSITORY}:v{}", Version::DEFAULT.number()?), MIRROR)
            .await?;
        let pins_revision = Arc::new(AtomicBool::new(false));
        let pins = Arc::clone(&pins_revision);
        let mutate = move |object: &mut Value| rewrite(object, pins.load(Ordering::Relaxed));
        let _webhook = Webhook::start(&scene.kube, &scene.platform, mutate).await?;

        // The sidecar keeps the restore pod from ever succeeding.
        let hub = scene.managed("hub", json!({"bootstrap": {"minRevision": 5000}})).await?;
        let app = scene.tenant(&hub, "app", tls_mode()).await?;
        let (members, claims) = (hub.members().await?, hub.claim_uids().await?);
        let pods = hub.pod_uids().await?;
        assert_eq!(hub.pod(&members[0]).text("/spec/containers/1/image").await?, MIRROR);
        assert_eq!(hub.field("/status/managed/named").await?, 3);

        Sidecar::Crashing.set(&hub.pod(&members[0])).await?;
        let member = hub.part("EtcdMember", &members[0]);
        member.not_ready_saying("PodNotReady", &[Sidecar::NAME]).await?;
        let last_words = "/status/containerStatuses/1/lastState/terminated/message";
        hub.eventually("the sidecar's panic to show", async || {
            ensure!(hub.pod(&members[0]).text(last_words).await?.contains("freepages"));
            Ok(())
        })
        .await?;
        hub.ready().await?;
        Sidecar::Crashing.set(&hub.pod(&members[1])).await?;
        Sidecar::Unready.set(&hub.pod(&members[2])).await?;
        hub.not_ready_saying("Unreachable", &["container shipper is not ready"]).await?;
        app.not_ready("ClusterNotReady").await?;
        for member in &members {
            Sidecar::Ready.set(&hub.pod(member)).await?;
        }
        hub.settled().await?;
        app.ready().await?;
        assert_eq!(hub.pod_uids().await?, pods);

        // No pod tells its revision, and still each restarts once.
        hub.edit(json!({"pod": {"annotations": {"round": "2"}}})).await?;
        hub.settled().await?;
        for member in &members {
            assert_eq!(hub.pod(member).text("/metadata/annotations/round").await?, "2");
        }
        assert_eq!(hub.notes("MemberRestarted").await?.len(), 3);

        pins_revision.store(true, Ordering::Relaxed);
        hub.edit(json!({"pod": {"annotations": {"round": "3"}}})).await?;
        hub.progressing("Updating", &["restarted 2 times", "admission webhook"]).await?;
        hub.ready().await?;
        assert_eq!(hub.notes("MemberRestarted").await?.len(), 5);

        // etcd then says that it has no data, and its claim has all of it.
        let _hider = Webhook::start(&scene.kube, &scene.platform, hide_the_claim).await?;
        hub.pod(&members[0]).delete().await?;
        member.not_ready_saying("Down", &["off its claim"]).await?;
        let (pod, restarts) = (hub.pod(&members[0]), "/status/containerStatuses/0/restartCount");
        pod.eventually("etcd to have exited", async || {
            ensure!(pod.field(restarts).await?.as_u64() >= Some(1), "it has not restarted");
            Ok(())
        })
        .await?;
        member.not_ready_saying("Down", &["off its claim"]).await?;
        assert_eq!((hub.claim_uids().await?, hub.notes("DataLost").await?), (claims, vec![]));
        Ok(())
    })
    .await
}
