//! Changing what a managed cluster runs, and how much room it has.

use std::{collections::BTreeSet, convert::Infallible, pin::pin};

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    runtime::watcher::{Config, Event, watcher},
};
use testbed::node::{ETCD_REPOSITORY, FIXED_CLASS};

use crate::support::*;

/// Sees every change to the pods, and fails once two members are stopped together.
///
/// A member is up from its first readiness until its etcd is told to end. Readiness itself is no
/// measure: an election, which any stall of the machine can bring, takes it from all at once.
pub async fn forbid_two_stopped(hub: &Managed) -> Result<Infallible> {
    let pods = Api::<Pod>::namespaced(hub.kube().client(), &hub.namespace);
    let (mut events, mut up) = (pin!(watcher(pods, Config::default())), BTreeSet::new());
    while let Some(event) = events.try_next().await? {
        let (Event::InitApply(pod) | Event::Apply(pod) | Event::Delete(pod)) = &event else {
            continue;
        };
        let etcd = pod.status.as_ref().and_then(|it| it.container_statuses.as_ref()?.first());
        let running = etcd.filter(|etcd| etcd.state.iter().any(|state| state.running.is_some()));
        match running.filter(|_| pod.metadata.deletion_timestamp.is_none()) {
            Some(etcd) if !matches!(event, Event::Delete(_)) => {
                up.extend(etcd.ready.then(|| pod.name_any()))
            }
            _ if up.remove(&pod.name_any()) => {
                ensure!(up.len() >= 2, "{} stopped while only {up:?} were up", pod.name_any())
            }
            _ => {}
        }
    }
    anyhow::bail!("the watch has ended")
}

/// Runs the commands with which the manual waits for a change.
async fn wait_as_the_manual_says(hub: &Managed) -> Result<()> {
    let manual = include_str!("../../../doc/how-to/upgrade.md");
    let block = manual.split("```").find(|block| block.contains("condition=Progressing"));
    let commands = block.context("no commands")?.trim_end().replace("\\\n", "");
    for command in commands.replace("etcd-system", &hub.namespace).replace('\'', "").lines().skip(1)
    {
        let args = command.trim().strip_prefix("kubectl ").context("it is no kubectl command")?;
        hub.kube().kubectl(&Vec::from_iter(args.split_whitespace())).await?;
    }
    Ok(())
}

async fn quota(hub: &Managed) -> Result<Value> {
    let members = hub.parts("EtcdMember").await?;
    Ok(members[0]["spec"]["template"]["options"]["quota-backend-bytes"].clone())
}

/// Goes up with each election, and with each move of the leader.
async fn raft_term(hub: &Managed) -> Result<u64> {
    let root = hub.root().await?;
    let status = async || root.call(async |client| client.status().await).await;
    Ok(hub.eventually("etcd's status", status).await?.raft_term())
}

#[tokio::test]
async fn an_upgrade_rolls_through_and_a_bad_change_stops_at_the_first_member() -> Result<()> {
    on_node(async |node| {
        let scene = Scene::start().await?;
        let (old, new) = (Version::Early3_5.number()?, Version::V3_5.number()?);
        let hub = scene.managed("hub", json!({"version": old})).await?;
        let first_term = raft_term(&hub).await?;
        let app = scene.tenant(&hub, "app", tls_mode()).await?;
        let (ticker, members) = (Ticker::start(&app).await?, hub.members().await?);
        let story = async {
            assert_eq!(hub.text("/status/version").await?, old);

            let pods = hub.pod_uids().await?;
            hub.edit(json!({"version": Version::V3_6.number()?})).await?;
            hub.not_ready_saying("InvalidSpec", &["spec.managed.version", "3.5.26"]).await?;
            hub.progressing("Updating", &["corrected"]).await?;
            app.ensure_works().await?;
            assert_eq!(hub.pod_uids().await?, pods);

            node.tag_image(
                &format!("{ETCD_REPOSITORY}:v{old}"),
                &format!("{ETCD_REPOSITORY}:v3.5.17"),
            )
            .await?;
            hub.edit(json!({"version": "3.5.17"})).await?;
            hub.progressing("Updating", &["another etcd version than its image is tagged with"])
                .await?;
            assert_eq!(hub.pod_uids().await?.intersection(&pods).count(), 2);

            hub.edit(json!({"version": new})).await?;
            tokio::try_join!(hub.settled(), async {
                wait_as_the_manual_says(&hub).await?;
                for member in &members {
                    assert_eq!(hub.part("EtcdMember", member).text("/status/version").await?, new);
                }
                Ok(())
            })?;
            let restarts = hub.notes("MemberRestarted").await?;
            assert_eq!(restarts.len(), 4, "{restarts:?}");
            let moves = hub.notes("LeaderMoved").await?.len();
            // A stall of the machine can bring an election, and then another member goes last.
            if raft_term(&hub).await? > first_term + moves.max(1) as u64 {
                println!("etcd held an election of its own, so the order is not checked");
            } else {
                assert!(restarts[3].ends_with(&members[2]), "{restarts:?}");
                assert_eq!(moves, 1);
            }

            let pods = hub.pod_uids().await?;
            hub.edit(json!({"options": {"heartbeat-interval": "soon"}})).await?;
            hub.progressing("Updating", &["heartbeat-interval"]).await?;
            hub.wait_condition("Degraded", "True").await?;
            hub.throughout(A_RESYNC, "two members stay as they were", async || {
                ensure!(
                    hub.pod_uids().await?.intersection(&pods).count() == 2
                        && hub.is_ready().await?
                );
                Ok(())
            })
            .await?;
            hub.edit(json!({"options": {"heartbeat-interval": null}})).await?;
            hub.settled().await?;
            assert_eq!(hub.pod_uids().await?.intersection(&pods).count(), 2);

            // The backend quota follows the volumes, and that takes one more round.
            assert_eq!(quota(&hub).await?, (4u64 << 30).to_string());
            hub.edit(json!({"storage": {"size": "15Gi"}})).await?;
            for member in &members {
                hub.claim(member).wait_field("/status/capacity/storage", json!("15Gi")).await?;
                let flag = "/spec/template/options/quota-backend-bytes";
                hub.part("EtcdMember", member)
                    .wait_field(flag, json!((6u64 << 30).to_string()))
                    .await?;
            }
            hub.settled().await?;
            assert_eq!(hub.members_with("EtcdMember").await?, members.iter().cloned().collect());
            anyhow::Ok(())
        };
        tokio::select! {
            biased;
            Err(error) = forbid_two_stopped(&hub) => return Err(error),
            outcome = story => outcome?,
        }
        ticker.finish_unhindered().await
    })
    .await
}

#[tokio::test]
async fn a_full_cluster_frees_itself_and_a_claim_that_cannot_grow_is_reported() -> Result<()> {
    on_node(async |_| {
        let scene = Scene::start().await?;
        let storage = json!({"size": "20Mi", "storageClassName": FIXED_CLASS});
        let hub = scene.managed("hub", json!({"replicas": 1, "storage": storage})).await?;
        let app = scene.tenant(&hub, "app", tls_mode()).await?;
        let (access, pods) = (app.works().await?, hub.pod_uids().await?);

        // An edit that is stuck on its learner does not stand in the way.
        hub.edit(json!({"options": {"heartbeat-interval": "soon"}})).await?;
        hub.progressing("Updating", &["heartbeat-interval"]).await?;
        let mut client = access.connect().await?;
        let refusal = eventually("etcd to be full", async || {
            let put = client.put(app.key("churn"), vec![0; 500_000], None).await;
            put.err().context("it has room")
        });
        assert!(refusal.await?.to_string().contains("space exceeded"));
        hub.eventually("room again", async || access.put(&app.key("after"), "").await).await?;
        hub.edit(json!({"options": {"heartbeat-interval": null}})).await?;
        hub.settled().await?;
        assert_eq!(access.get(&app.key("churn")).await?.map(|value| value.len()), Some(500_000));

        hub.edit(json!({"storage": {"size": "1Gi"}})).await?;
        hub.eventually("the refusal", async || {
            let resized = hub.condition("Resized").await?;
            ensure!(resized.reason == "NotExpandable" && resized.says(&["allowVolumeExpansion"]));
            Ok(())
        })
        .await?;
        assert_eq!(hub.pod_uids().await?, pods);

        // The other way that the condition names.
        let (ticker, small) = (Ticker::start(&app).await?, hub.members().await?.remove(0));
        hub.part("EtcdMember", &small).delete().await?;
        hub.in_time("a member with the larger quota", async || {
            ensure!(quota(&hub).await? == ((1u64 << 30) / 5 * 2).to_string());
            ensure!(hub.condition("Resized").await.is_err(), "it still lacks room");
            hub.ensure_settled().await
        })
        .await?;
        ticker.finish_unhindered().await
    })
    .await
}
