//! A move never fills its target, although etcd reports its size late.

use etcd_client::{CompactionOptions, DeleteOptions, StatusResponse};

use crate::support::*;

const QUOTA: usize = 4_000_000;

fn small() -> testbed::etcd::Builder {
    Etcd::builder().flag(&format!("--quota-backend-bytes={QUOTA}"))
}

async fn status(side: &Side) -> Result<StatusResponse> {
    side.etcd.root().call(async |client| client.status().await).await
}

async fn ensure_unharmed(target: &Side) -> Result<()> {
    // A compaction makes etcd commit, so the write after it meets the true size.
    target.compact().await?;
    target.etcd.root().put("neighbour", "writes").await?;
    let alarms = target.etcd.ctl(&["alarm", "list"]).await?;
    ensure!(alarms.trim().is_empty(), "{alarms}");
    Ok(())
}

async fn ensure_refused_at_once(moving: &Moving, tenant: &Tenant) -> Result<()> {
    let migration = moving.migrate(tenant, json!({})).await?;
    let words = ["needs about", "defragment", "--quota-backend-bytes"];
    migration.not_ready_saying("TargetTooSmall", &words).await?;
    ensure!(migration.text("/status/phase").await? == "Pending", "the copy has begun");
    moving.target.ensure_no_trace_of(tenant).await?;
    ensure_unharmed(&moving.target).await
}

/// Each of `tenants` gains `count` keys in `folder`, with values of `size` bytes, once its copy is in sync.
async fn outgrow(tenants: &[&str], folder: &str, count: usize, size: usize) -> Result<()> {
    let moving =
        Moving::between(Etcd::builder(), small().flag("--backend-batch-interval=400ms")).await?;
    let mut moves = Vec::new();
    for name in tenants {
        let tenant = moving.tenant(name, json!({})).await?;
        moves.push((moving.sync(&tenant, json!({})).await?, tenant));
    }
    let grow = async |(_, tenant): &(Object, Tenant)| {
        moving.source.fill(&tenant.key(folder), count, size).await
    };
    futures::future::try_join_all(moves.iter().map(grow)).await?;
    for (migration, tenant) in &moves {
        migration.not_ready_saying("TargetTooSmall", &["too close to its quota"]).await?;
        migration.wait_field("/status/unfinished", Value::Null).await?;
        moving.target.ensure_no_trace_of(tenant).await?;
        ensure!(moving.source.etcd.root().list(&tenant.prefix()).await?.len() == count);
    }
    ensure_unharmed(&moving.target).await
}

#[tokio::test]
async fn keys_that_the_source_has_not_counted_yet_are_measured() -> Result<()> {
    let slow_to_count = Etcd::builder().flag("--backend-batch-interval=1h");
    let moving = Moving::between(slow_to_count, small()).await?;
    let tenant = moving.tenant("app", json!({})).await?;
    moving.source.fill(&tenant.prefix(), 400, QUOTA / 400).await?;
    ensure_refused_at_once(&moving, &tenant).await
}

#[tokio::test]
async fn a_target_whose_file_is_nearly_full_of_free_pages_is_refused() -> Result<()> {
    let moving = Moving::between(Etcd::builder(), small().flag("--backend-batch-limit=1")).await?;
    let (target, root) = (&moving.target, moving.target.etcd.root());
    for round in 0..1000 {
        if status(target).await?.db_size() as usize > QUOTA - 500_000 {
            break;
        }
        target.fill(&format!("old/{round:04}/"), 10, 4000).await?;
    }
    let all = || Some(DeleteOptions::new().with_prefix());
    root.call(async |client| client.delete("old/", all()).await).await?;
    let (revision, wholly) =
        (target.etcd.revision().await?, || Some(CompactionOptions::new().with_physical()));
    root.call(async |client| client.compact(revision, wholly()).await).await?;
    eventually("the pages are free", async || {
        root.put("commit", "").await?;
        ensure!(status(target).await?.raft_used_db_size() < 500_000);
        Ok(())
    })
    .await?;

    let tenant = moving.tenant("app", json!({})).await?;
    moving.source.fill(&tenant.prefix(), 1, 800_000).await?;
    ensure_refused_at_once(&moving, &tenant).await
}

#[tokio::test]
async fn tenants_that_grow_together_during_their_copies_stop_short_of_the_quota() -> Result<()> {
    // Just over half a page each, which wastes the most.
    outgrow(&["one", "two", "three"], "", 1500, 2100).await
}

#[tokio::test]
async fn a_failed_copy_of_long_keys_leaves_room_for_its_own_deletion() -> Result<()> {
    outgrow(&["app"], &"k".repeat(200), 15_000, 1).await
}

#[tokio::test]
async fn a_target_whose_metrics_fail_keeps_its_known_quota() -> Result<()> {
    // The proxy speaks HTTP/2, over which etcd serves its metrics only with TLS.
    let moving = Moving::tapped_between(Etcd::builder(), small().clients(Clients::Tls)).await?;
    let tenant = moving.tenant("app", json!({})).await?;
    moving.source.fill(&tenant.key("first/"), 1, 1).await?;
    let migration = moving.sync(&tenant, json!({})).await?;

    moving.faults.refuse("/metrics");
    moving.source.fill(&tenant.prefix(), QUOTA / 1000, 1000).await?;
    migration.not_ready_saying("TargetTooSmall", &["too close to its quota"]).await?;
    migration.wait_field("/status/unfinished", Value::Null).await?;
    ensure_unharmed(&moving.target).await
}

#[tokio::test]
async fn a_trickle_of_writes_notices_that_a_neighbour_took_the_room() -> Result<()> {
    // So large that the trickle cannot use up what the copy was allowed at first.
    const ROOMY: usize = 8 * QUOTA;
    let target = Etcd::builder().flag(&format!("--quota-backend-bytes={ROOMY}"));
    let moving = Moving::between(Etcd::builder(), target.flag("--backend-batch-limit=1")).await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let trickle = async || moving.source.fill(&tenant.prefix(), 1, 1).await;
    trickle().await?;
    let migration = moving.sync(&tenant, json!({})).await?;

    for round in 0..1000 {
        if status(&moving.target).await?.raft_used_db_size() as usize > ROOMY / 100 * 92 {
            break;
        }
        // Small values: replaced pages count as used for a few commits, and large ones would overstate the size.
        moving.target.fill(&format!("neighbour/{round:04}/"), 100, 3000).await?;
    }
    eventually("the copy to give up", async || {
        trickle().await?;
        ensure!(migration.field("/status/phase").await? == "Failed");
        Ok(())
    })
    .await?;
    migration.not_ready_saying("TargetTooSmall", &["too close to its quota"]).await?;
    ensure_unharmed(&moving.target).await
}

#[tokio::test]
async fn a_tenant_that_takes_most_of_the_room_still_arrives() -> Result<()> {
    let moving = Moving::between(Etcd::builder(), small()).await?;
    let tenant = moving.tenant("app", json!({})).await?;
    moving.source.fill(&tenant.prefix(), 1200, 1000).await?;
    moving.migrate(&tenant, json!({})).await?.ready().await?;
    assert_eq!(moving.target.etcd.root().list(&tenant.prefix()).await?.len(), 1200);
    ensure_unharmed(&moving.target).await
}

#[tokio::test]
async fn a_move_back_needs_room_to_delete_the_stale_keys() -> Result<()> {
    let moving = Moving::between(small(), Etcd::builder()).await?;
    let (tenant, reset) = (moving.tenant("app", json!({})).await?, json!({"revisions": "Reset"}));
    moving.source.fill(&tenant.key(&"k".repeat(200)), 8000, 1).await?;
    moving.migrate(&tenant, reset.clone()).await?.ready().await?;
    let (prefix, all) = (tenant.prefix(), || Some(DeleteOptions::new().with_prefix()));
    moving.target.etcd.root().call(async |client| client.delete(&*prefix, all()).await).await?;

    let (from, to) = (&moving.target.cluster, &moving.source.cluster);
    tenant.access().await?.put(&tenant.key("new"), "value").await?;
    let back = migrate(&tenant, "back", from, to, reset).await?;
    back.not_ready_saying("TargetTooSmall", &["needs about"]).await?;
    assert_eq!(back.text("/status/phase").await?, "Pending");
    ensure_unharmed(&moving.source).await
}
