//! The crash sweep for managed clusters. Pods are too slow for one run per write, so in one run
//! the operator dies after every write, before it has seen the reply.

use testbed::{Fault, Faults};

use crate::support::*;

const MOST_CRASHES: usize = 1500;

/// Runs `story`, and checks that crashes came after each kind of write in `struck`.
async fn with_crashes(
    node: &Node,
    struck: &[&str],
    story: impl AsyncFnOnce(&Scene) -> Result<()>,
) -> Result<()> {
    let faults = Faults::new();
    let proxy = faults.before_api_server(&node.plane.api_server).await?;
    let scene = Scene::with(|operator| operator.through(&proxy)).await?;
    let mut crashes = Vec::new();
    let crash = async {
        faults.arm(Fault::Kill, 1, &scene.operator);
        while crashes.len() < MOST_CRASHES {
            tokio::time::sleep(Duration::from_millis(10)).await;
            if let Some(write) = faults.struck() {
                crashes.push(write);
                scene.operator.kill();
                faults.reset();
                scene.operator.restart()?;
                faults.arm(Fault::Kill, 1, &scene.operator);
            }
        }
        anyhow::bail!("the writes never end")
    };
    let outcome = tokio::select! {
        outcome = story(&scene) => outcome,
        outcome = crash => outcome,
    };
    println!("{} crashes, at last after {:#?}", crashes.len(), crashes.rchunks(8).next());
    outcome?;
    for kind in struck {
        let (method, resource) = kind.split_once(' ').context("no method")?;
        let is_of_kind = |write: &String| write.starts_with(method) && write.contains(resource);
        ensure!(crashes.iter().any(is_of_kind), "no crash came after {kind}");
    }
    Ok(())
}

async fn ensure_no_orphan(hub: &Managed, kept_claims: usize) -> Result<()> {
    hub.settled().await?;
    hub.eventually("no spare claim", async || {
        let members = hub.parts("EtcdMember").await?.len();
        ensure!(hub.parts("PersistentVolumeClaim").await?.len() == members + kept_claims);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn starting_scaling_updating_and_deleting_survive_a_crash_after_every_write() -> Result<()> {
    on_node(async |node| {
        let struck = ["POST statefulsets", "DELETE pods", "DELETE persistentvolumeclaims"];
        with_crashes(node, &struck, async |scene| {
            let hub = scene.managed("hub", json!({"deletionPolicy": "Delete"})).await?;
            ensure_no_orphan(&hub, 0).await?;
            let app = scene.tenant(&hub, "app", tls_mode()).await?;
            let ticker = Ticker::start(&app).await?;
            hub.edit(json!({"pod": {"annotations": {"round": "2"}}})).await?;
            ensure_no_orphan(&hub, 0).await?;
            hub.scale(1).await?;
            ensure_no_orphan(&hub, 0).await?;
            let last = hub.members().await?.remove(0);
            hub.claim(&last).delete().await?;
            hub.settled_without(&last).await?;
            ensure_no_orphan(&hub, 0).await?;
            ticker.finish_unhindered().await?;

            app.delete().await?;
            hub.delete().await?;
            hub.gone().await?;
            hub.ensure_nothing_is_left().await
        })
        .await
    })
    .await
}

#[tokio::test]
async fn restoring_recovering_and_rotating_survive_a_crash_after_every_write() -> Result<()> {
    on_node(async |node| {
        with_crashes(node, &["POST pods", "PUT secrets", "DELETE statefulsets"], async |scene| {
            let spec = json!({"replicas": 2, "bootstrap": {"minRevision": 1000}});
            let hub = scene.managed("hub", spec).await?;
            let app = scene.tenant(&hub, "app", tls_mode()).await?;
            let (ticker, members) = (Ticker::start(&app).await?, hub.members().await?);

            let partition = node.partition(&[address_of(&hub.pod(&members[0])).await?], &[])?;
            hub.not_ready("NoQuorum").await?;
            let token = hub.text("/status/managed/recoveryToken").await?;
            hub.scale(1).await?;
            hub.annotate(RECOVER_FROM, &format!("{}/{token}", members[1])).await?;
            hub.pod(&members[0]).gone().await?;
            drop(partition);
            ensure_no_orphan(&hub, 1).await?;
            // Its writes change the status, and each crash starts a stage's grace over.
            ticker.finish().await?;

            // A single member is replaced at each stage, so this also covers replacing.
            let before = app.works().await?.ca.context("no CA")?;
            hub.annotate(ROTATE, "1").await?;
            hub.in_time("the old CA to go", async || {
                ensure!(app.access().await?.ca.is_some_and(|ca| !ca.contains(before.trim())));
                hub.ensure_settled().await
            })
            .await?;
            ensure_no_orphan(&hub, 1).await?;
            ensure!(!app.works().await?.list(&app.prefix()).await?.is_empty(), "the keys are lost");
            Ok(())
        })
        .await
    })
    .await
}
