//! The operator, a replica or an etcd is killed or frozen right after each write of a cutover.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use etcd_client::{PutOptions, WatchOptions};
use testbed::process::{Process, send_signal};

use crate::support::*;

const STEPS: [&str; 5] = ["(incoming)", "(fence)", "(seal)", "(commit)", "(open)"];
const MAX_PAUSE: Duration = Duration::from_secs(3);
/// Long enough for a replica to give a member up, and for a fence to be lifted.
const OUTAGE: Duration = Duration::from_secs(3);

async fn tapped() -> Result<Shuttle> {
    Shuttle::behind(Moving::tapped_between(roomy_etcd(), roomy_etcd()).await?).await
}

/// Begins a move, and sends `signal` to `victim` once etcd has made the write of `step`. Its reply is lost.
async fn strike(
    shuttle: &Shuttle,
    tenant: &Tenant,
    step: &'static str,
    (victim, signal): (&Process, &'static str),
) -> Result<Object> {
    let (id, has_struck) = (victim.id(), Arc::<AtomicBool>::default());
    let done = Arc::clone(&has_struck);
    let is_due = move |writes: &[String]| {
        let Some((last, earlier)) = writes.split_last() else { return false };
        if step != "(open)" {
            return last.ends_with(step);
        }
        // A slow cutover that is given up opens a gate too: the source's.
        let is_committed = earlier.iter().any(|it| it.ends_with("(commit)"));
        // A replica may open the gate first, and the proxy may see that before the commit's reply,
        // or never. The migration's status always follows.
        is_committed && (last.ends_with(step) || last.contains("/etcdtenantmigrations/"))
    };
    shuttle
        .faults
        .arm_with(is_due, move || done.store(send_signal(id, signal).is_ok(), Ordering::SeqCst));
    let migration = shuttle
        .begin_move(tenant, json!({"maxPause": format!("{}s", MAX_PAUSE.as_secs())}))
        .await?;
    migration
        .eventually(step, async || {
            has_struck.load(Ordering::SeqCst).then_some(()).context("not yet")
        })
        .await?;
    Ok(migration)
}

fn revive(victim: &Process, signal: &str) -> Result<()> {
    if signal == "STOP" { victim.signal("CONT") } else { victim.restart() }
}

async fn ensure_arrives(
    shuttle: &Shuttle,
    tenant: &Tenant,
    migration: &Object,
    lease: i64,
) -> Result<()> {
    migration.ready().await?;
    tenant.ready().await?;
    ensure!(tenant.field("/status/cluster").await? == migration.field("/spec/target").await?);
    ensure!(shuttle.gates(tenant).await? == ["Open"]);
    let leased =
        tenant.access().await?.call(async |client| client.get("leased", None).await).await?;
    ensure!(leased.kvs().first().map(|kv| kv.lease()) == Some(lease), "a lease is lost");
    Ok(())
}

async fn leased_tenant(shuttle: &Shuttle) -> Result<(Tenant, Access, i64)> {
    let tenant = shuttle.tenant("app", json!({})).await?;
    let access = tenant.access().await?;
    let mut client = access.connect().await?;
    let lease = client.lease_grant(900, None).await?.id();
    client.put("leased", "", Some(PutOptions::new().with_lease(lease))).await?;
    Ok((tenant, access, lease))
}

#[tokio::test]
async fn without_the_operator_the_replicas_lift_the_fence_or_finish_the_move() -> Result<()> {
    let shuttle = tapped().await?;
    let (tenant, access, lease) = leased_tenant(&shuttle).await?;
    let (mut witness, operator) =
        (Witness::start(&access, false).await?, &*shuttle.scene.operator.process);
    for (step, signal) in STEPS.into_iter().flat_map(|step| [(step, "KILL"), (step, "STOP")]) {
        let trial = async {
            witness.take_slowest();
            let migration = strike(&shuttle, &tenant, step, (operator, signal)).await?;
            witness.goes_on().await?;
            // The benchmark holds it to maxPause itself. Here other tests compete for the cores.
            let slowest = witness.take_slowest();
            ensure!(slowest < 4 * MAX_PAUSE, "a write took {slowest:?}");
            let gates = shuttle.gates(&tenant).await?;
            ensure!(gates.iter().filter(|it| *it == "Open").count() == 1, "{gates:?}");
            ensure!(
                gates.iter().any(|it| it.get("Moved").is_some()) == STEPS[3..].contains(&step),
                "{gates:?}"
            );
            revive(operator, signal)?;
            ensure_arrives(&shuttle, &tenant, &migration, lease).await
        };
        trial.await.with_context(|| format!("with {signal} at {step}"))?;
    }
    witness.finish().await
}

#[tokio::test]
async fn a_replica_that_was_away_loses_nothing_and_the_other_serves_meanwhile() -> Result<()> {
    let shuttle = tapped().await?;
    let (tenant, access, lease) = leased_tenant(&shuttle).await?;
    let (mut witness, replica) =
        (Witness::start(&access, true).await?, &shuttle.gateway.replicas[1].process);
    for (step, signal) in STEPS.into_iter().flat_map(|step| [(step, "KILL"), (step, "STOP")]) {
        let trial = async {
            let migration = strike(&shuttle, &tenant, step, (replica, signal)).await?;
            witness.goes_on_through(&[0]).await?;
            if STEPS[3..].contains(&step) {
                migration.wait_field("/status/phase", json!("Completed")).await?;
            }
            revive(replica, signal)?;
            witness.goes_on().await?;
            ensure_arrives(&shuttle, &tenant, &migration, lease).await
        };
        trial.await.with_context(|| format!("with {signal} at {step}"))?;
    }
    witness.finish().await
}

async fn sweep_etcds(signal: &'static str) -> Result<()> {
    let shuttle = tapped().await?;
    let (tenant, access, lease) = leased_tenant(&shuttle).await?;
    let mut witness = Witness::start(&access, true).await?;
    for (step, side) in STEPS.into_iter().flat_map(|step| [(step, 0), (step, 1)]) {
        let trial = async {
            let etcd = &shuttle.sides_of(&tenant).await?[side].etcd.members[0].process;
            let migration = strike(&shuttle, &tenant, step, (etcd, signal)).await?;
            tokio::time::sleep(if signal == "STOP" { OUTAGE } else { Duration::ZERO }).await;
            revive(etcd, signal)?;
            witness.goes_on().await?;
            ensure_arrives(&shuttle, &tenant, &migration, lease).await
        };
        trial.await.with_context(|| {
            format!("with {signal} for the {} at {step}", ["source", "target"][side])
        })?;
    }
    witness.finish().await
}

#[tokio::test]
async fn nothing_is_lost_if_either_etcd_is_killed() -> Result<()> {
    sweep_etcds("KILL").await
}

#[tokio::test]
async fn nothing_is_lost_if_either_etcd_is_frozen() -> Result<()> {
    sweep_etcds("STOP").await
}

#[tokio::test]
async fn a_lease_that_ends_under_the_fence_is_seen_to_end_once() -> Result<()> {
    let shuttle = tapped().await?;
    let tenant = shuttle.tenant("app", json!({})).await?;
    let mut client = tenant.access().await?.connect().await?;
    let mut watch = client.watch("leased", Some(WatchOptions::new().with_prev_key())).await?;
    watch.message().await?;
    let operator = &*shuttle.scene.operator.process;
    // The first fence is lifted, and the second becomes final.
    for (step, is_final) in [("(seal)", false), ("(commit)", true)] {
        let lease = client.lease_grant(900, None).await?.id();
        let put = client.put("leased", step, Some(PutOptions::new().with_lease(lease))).await?;
        watch.message().await?;
        let source = &shuttle.sides_of(&tenant).await?[0].etcd;
        let (mut root, key) =
            (source.root().connect().await?, tenant.area(source).await? + "k/leased");
        let physical = root.get(key, None).await?.kvs()[0].lease();
        let migration = strike(&shuttle, &tenant, step, (operator, "KILL")).await?;
        root.lease_revoke(physical).await?;
        assert_eq!(client.get("leased", None).await?.count(), i64::from(is_final));
        if is_final {
            client.lease_revoke(lease).await?;
        }
        let ended = watch.message().await?.context("the watch has ended")?;
        let [event] = ended.events() else { anyhow::bail!("{ended:?}") };
        assert_eq!(
            event.prev_kv().map(|kv| kv.mod_revision()),
            put.header().map(|it| it.revision())
        );
        operator.restart()?;
        migration.ready().await?;
        assert!(client.leases().await?.leases().is_empty());
    }
    client.put("leased", "last", None).await?;
    assert_eq!(
        watch.message().await?.context("it has ended")?.events()[0].kv().map(|kv| kv.version()),
        Some(1)
    );
    Ok(())
}

#[tokio::test]
async fn a_source_that_is_restored_does_not_take_the_tenant_back() -> Result<()> {
    let shuttle = Shuttle::start().await?;
    let (tenant, access, _) = leased_tenant(&shuttle).await?;
    let snapshot = shuttle.source.etcd.snapshot().await?;
    let mut client = access.connect().await?;
    let seen = client.put("key", "source", None).await?.header().context("no header")?.revision();
    shuttle.move_over(&tenant, json!({})).await?;
    access.put("key", "target").await?;

    // A replica that starts now finds two open gates.
    shuttle.scene.operator.kill();
    shuttle.source.etcd.restore(&snapshot, &[]).await?;
    shuttle.source.raise(100).await?;
    shuttle.gateway.replicas[1].process.restart()?;
    shuttle.gateway.replicas[1].ready().await?;
    for replica in [0, 1] {
        let access = through(&access, replica);
        assert_eq!(access.get("key").await?.as_deref(), Some("target"));
        let earlier = Some(etcd_client::GetOptions::new().with_revision(seen));
        ensure_says(access.connect().await?.get("key", earlier).await, "has been compacted")?;
    }
    shuttle.scene.operator.restart()?;
    eventually("the old gate to go", async || {
        ensure!(shuttle.gates(&tenant).await? == ["Open"]);
        Ok(())
    })
    .await?;
    assert_eq!(tenant.works().await?.get("key").await?.as_deref(), Some("target"));
    Ok(())
}

#[tokio::test]
async fn it_does_not_if_it_is_restored_before_the_operator_has_heard_of_the_move() -> Result<()> {
    let shuttle = tapped().await?;
    let (tenant, access, _) = leased_tenant(&shuttle).await?;
    let snapshot = shuttle.source.etcd.snapshot().await?;
    let operator = &*shuttle.scene.operator.process;
    let migration = strike(&shuttle, &tenant, "(commit)", (operator, "KILL")).await?;
    access.put("key", "target").await?;
    shuttle.source.etcd.restore(&snapshot, &[]).await?;
    operator.restart()?;
    migration.ready().await?;
    assert_eq!(tenant.field("/status/cluster").await?, shuttle.target.cluster.reference());
    assert_eq!(tenant.works().await?.get("key").await?.as_deref(), Some("target"));
    Ok(())
}
