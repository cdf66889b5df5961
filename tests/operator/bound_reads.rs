//! No tenant can make a read of the operator's large.

use etcd_client::{GetOptions, PutOptions};
use testbed::process::Process;

use crate::support::*;

const MIB: usize = 1 << 20;

/// A figure of `/proc/<pid>/status`, in MiB.
fn memory(process: &Process, field: &str) -> Result<usize> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id()))?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)).context("no such field")?;
    Ok(line.trim_matches(|it: char| !it.is_ascii_digit()).parse::<usize>()? >> 10)
}

/// The most that the process's heap grows while `work` runs, in MiB. Mapped files do not count.
async fn growth(process: &Process, work: impl Future<Output = Result<()>>) -> Result<usize> {
    let before = memory(process, "RssAnon")?;
    let (mut peak, mut work) = (before, std::pin::pin!(work));
    loop {
        let outcome = tokio::time::timeout(Duration::from_millis(20), &mut work).await;
        peak = peak.max(memory(process, "RssAnon")?);
        if let Ok(outcome) = outcome {
            return outcome.map(|()| peak - before);
        }
    }
}

#[tokio::test]
async fn keys_with_huge_names_are_measured_stopped_and_moved_in_the_order_of_their_creation()
-> Result<()> {
    let moving = Moving::start().await?;
    let Moving { scene, source, target, .. } = &moving;
    let tenant = moving.tenant("app", json!({})).await?;
    let access = tenant.access().await?;
    source.fill(&tenant.key("a"), 32, 1).await?;
    // More leased names than a migration holds at once, or than etcd can list in one reply.
    let mut client = source.etcd.root().connect().await?;
    let lease = client.lease_grant(600, None).await?.id();
    let huge = |number: usize| tenant.key(&format!("b{number:02}{}", "k".repeat(1_100_000)));
    for number in (0..17).rev() {
        client.put(huge(number), "", Some(PutOptions::new().with_lease(lease))).await?;
    }

    let quota = |bytes| json!({"tenantQuota": {"bytes": bytes, "action": "ReadOnly"}});
    source.cluster.patch_spec(quota("5Mi")).await?;
    tenant.not_ready("QuotaExceeded").await?;
    tenant.wait_field("/status/usage/keys", json!(49)).await?;
    access.ensure_write_denied(&tenant.key("more")).await?;
    source.cluster.patch_spec(quota("1Gi")).await?;
    tenant.ready().await?;

    // After a restart, the target has the lease already.
    let migration = moving.sync(&tenant, json!({})).await?;
    scene.operator.restart()?;
    cut_over(&migration).await?;
    migration.ready().await?;
    let (mut client, mut created) = (target.etcd.root().connect().await?, Vec::new());
    for number in (0..17).rev() {
        let reply = client.get(huge(number), None).await?;
        let copy = reply.kvs().first().context("a key is missing")?;
        assert_eq!(copy.lease(), lease);
        created.push(copy.create_revision());
    }
    assert!(created.is_sorted_by(|a, b| a < b), "{created:?}");
    Ok(())
}

#[tokio::test]
async fn small_keys_before_large_values_swell_neither_etcd_nor_the_operator() -> Result<()> {
    const LARGE_VALUES: usize = 300;
    let moving = Moving::start().await?;
    let Moving { scene, source, target, .. } = &moving;
    let tenant = moving.tenant("app", json!({})).await?;
    scene.operator.kill();
    source.fill(&tenant.key("a"), 40, 1).await?;
    source.fill(&tenant.key("b"), LARGE_VALUES, MIB).await?;

    let process = &source.etcd.members[0].process;
    let before = memory(process, "RssAnon")?;
    scene.operator.restart()?;
    let migration = moving.migrate(&tenant, json!({})).await?;
    let etcd = growth(process, async { migration.ready().await.map(drop) }).await?;
    let operator = memory(&scene.operator.process, "VmHWM")?;
    println!("etcd grew by {etcd} MiB from {before}, and the operator peaked at {operator} MiB");

    let count = GetOptions::new().with_prefix().with_count_only();
    let copied =
        target.etcd.root().connect().await?.get(tenant.prefix(), Some(count)).await?.count();
    assert_eq!(copied, 40 + LARGE_VALUES as i64);
    // One read of all the values makes etcd hold each twice.
    assert!(
        etcd < 2 * LARGE_VALUES && operator < 200,
        "etcd: {etcd} MiB, the operator: {operator} MiB"
    );
    Ok(())
}
