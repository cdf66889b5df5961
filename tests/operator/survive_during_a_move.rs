//! The operator dies, etcds restart and history vanishes while a tenant is on its way.

use etcd_client::{GetOptions, PutOptions};
use testbed::Fault;

use crate::support::*;

/// A move's writes by kind. The order of the kinds varies from run to run, so each is counted on its own.
const RECORDS: &str = "(record)";
const AUTH: &str = "etcdserverpb.Auth";
const LEASES: &str = "etcdserverpb.Lease";
const KEYS: &str = "KV/Txn";
const TO_KUBERNETES: [&str; 4] = ["secrets", "configmaps", "etcdtenants", "etcdtenantmigrations"];

/// Waits until the armed fault strikes, or `is_over`. Returns the write that it struck.
async fn strike(
    moving: &Moving,
    about: &Object,
    is_over: impl AsyncFn() -> Result<bool>,
) -> Result<Option<String>> {
    about
        .eventually("the fault, or the end", async || {
            ensure!(moving.faults.struck().is_some() || is_over().await?, "neither yet");
            Ok(())
        })
        .await?;
    Ok(moving.faults.disarm())
}

async fn can_write(side: &Side, tenant: &Tenant) -> Result<bool> {
    let has_role = side.etcd.roles().await?.contains(&tenant.identity());
    Ok(has_role
        && side.etcd.grants_of(&tenant.identity()).await? == [Grant::read_write(&tenant.prefix())])
}

/// A tenant with a leased key and a plain one. Returns the lease too.
async fn small_tenant(moving: &Moving, name: &str, ttl: i64) -> Result<(Tenant, i64)> {
    let tenant = moving.tenant(name, json!({"deletionPolicy": "Delete"})).await?;
    let mut client = moving.source.etcd.root().connect().await?;
    let lease = client.lease_grant(ttl, None).await?.id();
    client.put(tenant.key("leased"), "", Some(PutOptions::new().with_lease(lease))).await?;
    client.put(tenant.key("plain"), "kept", None).await?;
    Ok((tenant, lease))
}

async fn ensure_has_keys(side: &Side, tenant: &Tenant, lease: i64) -> Result<()> {
    let mut client = side.etcd.root().connect().await?;
    ensure!(client.get(tenant.key("plain"), None).await?.count() == 1, "a key is lost");
    let leased = client.get(tenant.key("leased"), None).await?;
    ensure!(leased.kvs().first().map(|kv| kv.lease()) == Some(lease), "a lease is lost");
    Ok(())
}

/// Moves one tenant under load for each write of these `kinds`, with `fault` at that write and `then` right after it.
async fn sweep_a_move(
    fault: Fault,
    kinds: &[&str],
    then: impl AsyncFn(&Moving, &Tenant, usize) -> Result<()>,
) -> Result<()> {
    /// Status and the copy's batches are written for as long as it takes.
    const MOST_OF_A_KIND: [(&str, usize); 2] = [(KEYS, 3), ("etcdtenantmigrations", 6)];
    /// The cutover's own sweep covers these in memory: fencing and opening, counted from the last
    /// write of their kind. The write that records the move lies between them, and is struck here too.
    const SWEPT_IN_MEMORY: [(&str, usize); 4] = [(RECORDS, 3), (RECORDS, 1), (AUTH, 3), (AUTH, 2)];
    let moving = Moving::tapped().await?;
    let mut runs = 0;
    let mut run = async |trial: Option<(&str, usize)>| {
        runs += 1;
        let (tenant, lease) = small_tenant(&moving, &format!("app-{runs:02}"), 600).await?;
        // Ahead already, as raising it through the proxy is slow.
        let behind =
            moving.source.etcd.revision().await? + 2000 - moving.target.etcd.revision().await?;
        moving.target.raise(behind.max(0).try_into()?).await?;
        let load = moving.load(&tenant);
        match trial {
            Some((kind, write)) => {
                moving.faults.arm_among(kind, fault, write, &moving.scene.operator)
            }
            None => moving.faults.reset(),
        }
        let mut spec = json!({"reconnectWindow": "0"});
        if trial.is_none() {
            // A second try at the cutover would count writes that the other runs never make.
            spec["maxPause"] = json!("30s");
        }
        let migration = moving.migrate(&tenant, spec).await?;
        let struck = strike(&moving, &migration, async || migration.is_ready().await).await?;
        let counts: Vec<_> = kinds.iter().map(|kind| moving.faults.writes_among(kind)).collect();
        if struck.is_some() {
            then(&moving, &tenant, runs).await?;
        }
        moving.ensure_arrives(&migration, &tenant, load).await?;
        ensure_has_keys(&moving.target, &tenant, lease).await?;
        let records =
            [tenant.record(&moving.source.etcd).await?, tenant.record(&moving.target.etcd).await?];
        ensure!(
            records.iter().flatten().map(|record| &record["state"]).eq(["Moved", "Active"].iter()),
            "{records:?}"
        );
        // So that this tenant adds no writes to the next run's.
        migration.delete().await?;
        tenant.delete().await?;
        migration.gone().await?;
        tenant.gone().await?;
        anyhow::Ok((struck.is_some(), counts))
    };
    let (_, counts) = run(None).await.context("in the clean run")?;
    for (kind, count) in kinds.iter().zip(counts) {
        let most = MOST_OF_A_KIND
            .iter()
            .find(|(bounded, _)| bounded == kind)
            .map_or(count, |(_, most)| count.min(*most));
        ensure!(most > 0, "the clean run wrote no {kind}");
        for write in (1..=most).filter(|it| !SWEPT_IN_MEMORY.contains(&(kind, count - it))) {
            let (struck, _) = run(Some((kind, write)))
                .await
                .with_context(|| format!("{fault:?} at write {write} of {kind}"))?;
            ensure!(struck || TO_KUBERNETES.contains(kind), "there was no write {write} of {kind}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_move_survives_a_kill_after_any_write_and_never_opens_both_sides() -> Result<()> {
    let kinds = [&[RECORDS, AUTH, LEASES, KEYS][..], &TO_KUBERNETES].concat();
    sweep_a_move(Fault::Kill, &kinds, async |moving, tenant, _| {
        ensure!(
            !(can_write(&moving.source, tenant).await?
                && can_write(&moving.target, tenant).await?),
            "both are open"
        );
        moving.scene.operator.restart()
    })
    .await
}

#[tokio::test]
async fn a_move_survives_a_lost_reply_with_a_compaction_and_a_restart_at_any_write_to_etcd()
-> Result<()> {
    sweep_a_move(Fault::SwallowReply, &[RECORDS, AUTH, LEASES, KEYS], async |moving, _, run| {
        moving.source.compact().await?;
        let etcd = if run % 2 == 0 { &moving.source.etcd } else { &moving.target.etcd };
        etcd.stop();
        etcd.start().await
    })
    .await
}

#[tokio::test]
async fn undoing_a_move_survives_a_kill_after_any_write_to_etcd() -> Result<()> {
    let moving = Moving::tapped().await?;
    let (tenant, lease) = small_tenant(&moving, "app", 600).await?;
    for kind in [RECORDS, LEASES, KEYS] {
        let migration = moving.sync(&tenant, json!({"revisions": "Reset"})).await?;
        moving.faults.arm_among(kind, Fault::Kill, 1, &moving.scene.operator);
        migration.delete().await?;
        strike(&moving, &migration, async || Ok(false)).await?;
        moving.scene.operator.restart()?;
        migration.gone().await?;
        moving.target.ensure_no_trace_of(&tenant).await.context(kind)?;
        ensure_has_keys(&moving.source, &tenant, lease).await?;
        assert!(can_write(&moving.source, &tenant).await?);
    }
    Ok(())
}

/// Cuts over, and kills the operator once it has fenced the source.
/// `migration` needs a long `maxPause`, since lifting a fence is a grant too.
async fn die_fenced(moving: &Moving, migration: &Object, tenant: &Tenant) -> Result<()> {
    // The first grant is the read-only one on the target.
    moving.faults.arm_among("RoleGrantPermission", Fault::Kill, 2, &moving.scene.operator);
    cut_over(migration).await?;
    strike(moving, migration, async || Ok(false)).await?;
    ensure!(tenant.record(&moving.source.etcd).await?.context("no record")?["state"] == "Fenced");
    ensure!(!can_write(&moving.source, tenant).await?);
    Ok(())
}

#[tokio::test]
async fn a_fenced_tenant_is_served_first_after_a_restart_although_the_target_is_down() -> Result<()>
{
    const CROWD: usize = 60;
    let moving = Moving::tapped().await?;
    let tenant = moving.tenant("middle", json!({})).await?;
    let load = moving.load(&tenant);
    let migration = moving.sync(&tenant, json!({"revisions": "Reset", "maxPause": "30s"})).await?;
    die_fenced(&moving, &migration, &tenant).await?;
    let mut crowd = Vec::new();
    for number in 0..CROWD {
        crowd.push(
            moving
                .scene
                .apply_tenant(&moving.source.cluster, &format!("crowd-{number}"), json!({}))
                .await?,
        );
    }

    moving.target.etcd.freeze()?;
    moving.faults.reset();
    moving.scene.operator.restart()?;
    tenant.explain(load.goes_on().await).await?;
    let writes = moving.faults.writes();
    let lifted = writes
        .iter()
        .position(|write| write.ends_with("RoleGrantPermission"))
        .context("no grant")?;
    assert!(
        writes[..lifted].iter().filter(|write| write.ends_with("RoleAdd")).count() <= 16,
        "{writes:#?}"
    );
    let is_lifted_first =
        tenant.record(&moving.source.etcd).await?.context("no record")?["state"] == "Leaving";
    assert!(is_lifted_first && can_write(&moving.source, &tenant).await?);
    moving.target.etcd.thaw()?;
    moving.ensure_arrives(&migration, &tenant, load).await.map(drop)
}

#[tokio::test]
async fn a_pause_in_the_middle_of_a_cutover_waits_until_the_tenant_can_write() -> Result<()> {
    let moving = Moving::tapped().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let load = moving.load(&tenant);
    let migration = moving.sync(&tenant, json!({"revisions": "Reset", "maxPause": "30s"})).await?;
    die_fenced(&moving, &migration, &tenant).await?;
    let all = [&migration, &*tenant, &*moving.source.cluster, &*moving.target.cluster];
    for object in all {
        object.annotate(PAUSED, "true").await?;
    }
    moving.scene.operator.restart()?;
    for object in all {
        object.wait_condition("Paused", "True").await?;
    }
    tenant.explain(load.goes_on().await).await?;
    assert_eq!(tenant.record(&moving.source.etcd).await?.context("no record")?["state"], "Leaving");
    for object in all {
        object.annotate(PAUSED, "false").await?;
    }
    moving.ensure_arrives(&migration, &tenant, load).await.map(drop)
}

#[tokio::test]
async fn the_revision_is_raised_before_the_fence_and_never_in_the_pause() -> Result<()> {
    let moving = Moving::tapped().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let load = moving.load(&tenant);
    moving.faults.reset();
    let migration = moving.migrate(&tenant, json!({})).await?;
    moving.ensure_arrives(&migration, &tenant, load).await?;

    // The last two grants are the fence and the opening.
    let writes = moving.faults.writes();
    let mut grants =
        (0..writes.len()).filter(|index| writes[*index].ends_with("RoleGrantPermission"));
    let fence = grants.nth_back(1).context("no fence")?;
    let last_raise =
        writes.iter().rposition(|write| write.ends_with("KV/Put")).context("no raise")?;
    assert!(last_raise < fence);
    Ok(())
}

#[tokio::test]
async fn a_copy_survives_a_compaction_in_the_middle_of_its_scan_and_leases_that_ran_out()
-> Result<()> {
    let moving = Moving::tapped().await?;
    let (tenant, lease) = small_tenant(&moving, "app", 600).await?;
    moving.source.fill(&tenant.key("old/"), 200, 100_000).await?;
    let load = moving.load(&tenant);

    moving.faults.arm_among(KEYS, Fault::SwallowReply, 2, &moving.scene.operator);
    let migration =
        moving.migrate(&tenant, json!({"cutover": "Manual", "revisions": "Reset"})).await?;
    strike(&moving, &migration, async || Ok(false)).await?;
    for _ in 0..5 {
        load.goes_on().await?;
        moving.source.compact().await?;
    }
    migration.wait_condition("Synced", "True").await?;

    // As when the operator has been away for longer than the TTL.
    moving.scene.operator.kill();
    moving.target.etcd.root().call(async |client| client.lease_revoke(lease).await).await?;
    moving.scene.operator.restart()?;
    cut_over(&migration).await?;
    moving.ensure_arrives(&migration, &tenant, load).await?;
    let all = Some(GetOptions::new().with_prefix().with_count_only());
    assert_eq!(
        moving.target.etcd.root().connect().await?.get(tenant.key("old/"), all).await?.count(),
        200
    );
    ensure_has_keys(&moving.target, &tenant, lease).await
}

#[tokio::test]
async fn a_move_is_not_complete_until_its_outputs_are_published() -> Result<()> {
    let moving = Moving::tapped().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let (old, load) = (detour(tenant.access().await?, &moving.detours()), moving.load(&tenant));
    moving.faults.refuse(&format!("PUT /api/v1/namespaces/{}/configmaps", tenant.namespace));
    let migration = moving.migrate(&tenant, json!({"revisions": "Reset"})).await?;
    tenant.not_ready("KubernetesError").await?;
    migration
        .throughout(Duration::from_secs(2), "it waits, and the source can be read", async || {
            ensure!(!migration.is_ready().await?);
            old.get(&tenant.key("key")).await.map(drop)
        })
        .await?;
    moving.faults.reset();
    moving.ensure_arrives(&migration, &tenant, load).await.map(drop)
}

#[tokio::test]
async fn a_move_survives_new_leaders_on_both_sides_in_each_phase() -> Result<()> {
    let moving = Moving::between(Etcd::builder().members(3), Etcd::builder().members(3)).await?;
    let tenant = moving.tenant("app", json!({})).await?;
    moving.source.fill(&tenant.key("old/"), 3000, 1000).await?;
    let load = moving.load(&tenant);
    let depose = async || {
        for etcd in [&moving.source.etcd, &moving.target.etcd] {
            etcd.members[eventually("a leader", async || etcd.leader().await).await?].stop();
        }
        moving.source.etcd.start().await?;
        moving.target.etcd.start().await
    };

    let migration = moving.migrate(&tenant, json!({"cutover": "Manual"})).await?;
    migration.wait_event("Copying").await?;
    depose().await?;
    migration.wait_condition("Synced", "True").await?;
    depose().await?;
    // Both have just lost their leader as the cutover begins.
    tokio::try_join!(depose(), cut_over(&migration))?;
    moving.ensure_arrives(&migration, &tenant, load).await?;
    assert_eq!(moving.target.etcd.root().list(&tenant.key("old/")).await?.len(), 3000);
    Ok(())
}

#[tokio::test]
async fn the_operators_own_compaction_waits_for_a_copy_that_is_held_up() -> Result<()> {
    let moving = Moving::tapped().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let migration = moving.sync(&tenant, json!({"revisions": "Reset"})).await?;
    let needed = moving.source.etcd.revision().await?;
    let readable = async |revision| {
        let at = GetOptions::new().with_revision(revision);
        moving
            .source
            .etcd
            .root()
            .call(async |client| client.get("any", Some(at.clone())).await)
            .await
            .is_ok()
    };

    moving.target.proxy.as_ref().context("no proxy")?.cut();
    let load = moving.load(&tenant);
    moving.source.cluster.patch_spec(json!({"maintenance": {"compactAfter": "1s"}})).await?;
    eventually("a compaction", async || (!readable(1).await).then_some(()).context("none")).await?;
    migration
        .throughout(A_RESYNC, "the copy's history stays", async || {
            readable(needed).await.then_some(()).context("it is gone")
        })
        .await?;

    moving.target.proxy.as_ref().context("no proxy")?.restore();
    cut_over(&migration).await?;
    moving.ensure_arrives(&migration, &tenant, load).await?;
    eventually("compaction to go on", async || {
        (!readable(needed).await).then_some(()).context("not yet")
    })
    .await
}
