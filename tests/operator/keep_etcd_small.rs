//! Tenants cannot compact, so the operator does, if the cluster's owner asks.

use std::time::Instant;

use etcd_client::GetOptions;

use crate::support::*;

pub const MIB: usize = 1 << 20;

async fn is_compacted(etcd: &Etcd, revision: i64) -> Result<bool> {
    let at = GetOptions::new().with_revision(revision);
    match etcd.root().call(async |client| client.get("any", Some(at.clone())).await).await {
        Err(error) if error.to_string().contains("has been compacted") => Ok(true),
        outcome => outcome.map(|_| false),
    }
}

/// Overwrites one key, so that all but the last value is history.
pub async fn churn(access: &Access, key: &str, mebibytes: usize) -> Result<()> {
    for _ in 0..mebibytes {
        access.put(key, &"x".repeat(MIB)).await?;
    }
    Ok(())
}

pub async fn sizes(etcd: &Etcd) -> Result<Vec<usize>> {
    let mut sizes = Vec::new();
    for member in &etcd.members {
        let status = etcd
            .root()
            .at([member.endpoint.clone()])
            .call(async |client| client.status().await)
            .await?;
        sizes.push(status.db_size().try_into()?);
    }
    Ok(sizes)
}

#[tokio::test]
async fn history_is_kept_for_compact_after_and_no_longer() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().start().await?);
    let hub = scene
        .apply_cluster("hub", &etcd.root(), json!({"maintenance": {"compactAfter": "4s"}}))
        .await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    let (access, key) = (tenant.access().await?, tenant.key("key"));
    access.put(&key, "old").await?;
    let (old, superseded) = (etcd.revision().await?, Instant::now());
    access.put(&key, "new").await?;

    hub.eventually("a compaction", async || {
        is_compacted(&etcd, old).await?.then_some(()).context("none yet")
    })
    .await?;
    assert!(
        superseded.elapsed() >= Duration::from_secs(4),
        "history lasted {:?}",
        superseded.elapsed()
    );
    assert_eq!(access.get(&key).await?.as_deref(), Some("new"));
    Ok(())
}

#[tokio::test]
async fn a_full_etcd_is_left_alone_without_maintenance_and_recovers_with_it() -> Result<()> {
    let etcd = Etcd::builder().flag(&format!("--quota-backend-bytes={}", 16 * MIB)).start().await?;
    let scene = Scene::start().await?;
    let hub = scene.hub(&etcd).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    let (access, key) = (tenant.access().await?, tenant.key("key"));
    let full = churn(&access, &key, 64).await.err().context("etcd never filled up")?;
    assert!(full.to_string().contains("database space exceeded"), "{full}");

    hub.not_ready_saying("AlarmActive", &["NOSPACE"]).await?;
    let untouched = async || {
        ensure!(!is_compacted(&etcd, 1).await? && !hub.is_ready().await?);
        Ok(())
    };
    hub.throughout(A_RESYNC, "etcd is left alone", untouched).await?;

    hub.patch_spec(json!({"maintenance": {"compactAfter": "1h", "defragment": true}})).await?;
    hub.ready().await?;
    assert_eq!(tenant.works().await?.get(&key).await?.map(|value| value.len()), Some(MIB));
    assert!(sizes(&etcd).await?[0] < 8 * MIB);
    Ok(())
}

#[tokio::test]
async fn an_etcd_full_of_live_keys_keeps_its_alarm() -> Result<()> {
    let etcd = Etcd::builder().flag(&format!("--quota-backend-bytes={}", 8 * MIB)).start().await?;
    let scene = Scene::start().await?;
    // Small values, since each rewrite of a large one leaves its size free in the file.
    let mut client = etcd.root().connect().await?;
    // The second round fills what the first defragmentation has freed.
    for round in 0..2 {
        etcd.ctl(&["alarm", "disarm"]).await?;
        for number in 0..2000 {
            let key = format!("live-{round}-{number:04}");
            if client.put(key, vec![0; 16 << 10], None).await.is_err() {
                break;
            }
        }
        etcd.ctl(&["defrag"]).await?;
    }
    let maintenance = json!({"maintenance": {"compactAfter": "1s", "defragment": true}});
    let hub = scene.apply_cluster("hub", &etcd.root(), maintenance).await?;
    hub.not_ready_saying("AlarmActive", &["NOSPACE"]).await?;
    let armed = async || {
        ensure!(etcd.ctl(&["alarm", "list"]).await?.contains("NOSPACE"), "it was disarmed");
        Ok(())
    };
    hub.throughout(A_RESYNC, "the alarm stays", armed).await
}

#[tokio::test]
async fn members_are_defragmented_only_while_all_are_healthy_and_the_leader_last() -> Result<()> {
    let etcd = Etcd::builder()
        .members(3)
        .steady_leader()
        .clients(Clients::Plain)
        .peers(Peers::Plain)
        .flag(&format!("--quota-backend-bytes={}", 192 * MIB))
        .start()
        .await?;
    let scene = Scene::start().await?;
    let hub = scene.hub(&etcd).await?;
    churn(&etcd.root(), "key", 72).await?;
    let last = etcd.revision().await?;
    let defragmented_at = |member: &testbed::etcd::Member| {
        let line = member
            .process
            .log()
            .lines()
            .find(|line| line.contains("\"defragmenting\""))
            .map(str::to_owned)?;
        Some(serde_json::from_str::<Value>(&line).ok()?["ts"].as_str()?.to_owned())
    };

    let down = &etcd.members[(etcd.leader().await? + 1) % 3];
    down.stop();
    hub.wait_unhealthy(&[&down.name]).await?;
    hub.patch_spec(json!({"maintenance": {"compactAfter": "1s", "defragment": true}})).await?;
    hub.eventually("a compaction", async || {
        is_compacted(&etcd, last - 1).await?.then_some(()).context("none")
    })
    .await?;
    let waits = async || {
        ensure!(etcd.members.iter().all(|member| defragmented_at(member).is_none()));
        Ok(())
    };
    hub.throughout(A_RESYNC, "no member is defragmented", waits).await?;

    etcd.start().await?;
    hub.eventually("every member to shrink", async || {
        // A member counts the pages that a compaction freed only at its next writes.
        etcd.root().put("small", "").await?;
        let sizes = sizes(&etcd).await?;
        ensure!(sizes.iter().all(|size| *size < 8 * MIB), "{sizes:?}");
        Ok(())
    })
    .await?;
    let times: Vec<_> = etcd.members.iter().map(defragmented_at).collect();
    assert!(times.iter().all(Option::is_some), "{times:?}");
    assert_eq!(times.iter().max(), Some(&times[etcd.leader().await?]));
    Ok(())
}
