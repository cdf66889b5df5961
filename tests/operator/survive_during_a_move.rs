//! The operator dies, etcds restart and history vanishes while a tenant is on its way.

use etcd_client::{GetOptions, PutOptions};
use testbed::Fault;

use crate::support::*;

/// More than any story here writes.
const MOST_WRITES: usize = 60;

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

/// Moves one tenant for each write of a move, with `fault` at that write and `then` right after it.
async fn sweep_a_move(
    fault: Fault,
    then: impl AsyncFn(&Moving, usize) -> Result<()>,
) -> Result<()> {
    let moving = Moving::tapped().await?;
    // Far enough ahead that no write is spent on raising it.
    moving.target.raise(6000).await?;
    let mut struck = Vec::new();
    for write in 1..MOST_WRITES {
        let tenant = moving.tenant(&format!("app-{write:02}"), json!({})).await?;
        let mut client = moving.source.etcd.root().connect().await?;
        let lease = client.lease_grant(600, None).await?.id();
        client.put(tenant.key("leased"), "", Some(PutOptions::new().with_lease(lease))).await?;
        client.put(tenant.key("plain"), "kept", None).await?;

        moving.faults.arm(fault, write, &moving.scene.operator);
        let migration = moving.migrate(&tenant, json!({"reconnectWindow": "0"})).await?;
        let Some(call) = strike(&moving, &migration, async || migration.is_ready().await).await?
        else {
            break;
        };
        // It starts only now, as its writes would shift the count.
        let load = moving.load(&tenant);
        let story = async {
            then(&moving, write).await?;
            moving.ensure_arrives(&migration, &tenant, load).await?;
            let mut client = moving.target.etcd.root().connect().await?;
            ensure!(client.get(tenant.key("plain"), None).await?.count() == 1, "a key is lost");
            ensure!(
                client.get(tenant.key("leased"), None).await?.kvs().first().map(|kv| kv.lease())
                    == Some(lease),
                "a lease is lost"
            );
            let states = [
                tenant.record(&moving.source.etcd).await?,
                tenant.record(&moving.target.etcd).await?,
            ];
            ensure!(
                states
                    .iter()
                    .flatten()
                    .map(|record| &record["state"])
                    .eq(["Moved", "Active"].iter()),
                "{states:?}"
            );
            anyhow::Ok(())
        };
        story.await.with_context(|| format!("{fault:?} at write {write}, {call}"))?;
        struck.push(call);
        // So that the resyncs of earlier tenants add no writes.
        tenant.delete().await?;
        migration.delete().await?;
        tenant.gone().await?;
    }
    for step in [
        "Lease/LeaseGrant",
        "Auth/UserAdd",
        "Auth/RoleGrantPermission",
        "/configmaps/",
        "Auth/RoleDelete",
    ] {
        ensure!(
            struck.iter().any(|call| call.contains(step)),
            "the sweep missed {step}: {struck:#?}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_move_survives_a_kill_after_any_write() -> Result<()> {
    sweep_a_move(Fault::Kill, async |moving, _| moving.scene.operator.restart()).await
}

#[tokio::test]
async fn a_move_survives_a_lost_reply_with_a_compaction_and_a_restart_after_any_write() -> Result<()>
{
    sweep_a_move(Fault::SwallowReply, async |moving, write| {
        moving.source.compact().await?;
        let etcd = if write % 2 == 0 { &moving.source.etcd } else { &moving.target.etcd };
        etcd.stop();
        etcd.start().await
    })
    .await
}

#[tokio::test]
async fn undoing_a_move_survives_a_kill_after_any_write() -> Result<()> {
    let moving = Moving::tapped().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let mut client = moving.source.etcd.root().connect().await?;
    let lease = client.lease_grant(600, None).await?.id();
    client.put(tenant.key("leased"), "", Some(PutOptions::new().with_lease(lease))).await?;
    let mut struck = Vec::new();
    for write in 1..MOST_WRITES {
        let migration = moving.sync(&tenant, json!({"revisions": "Reset"})).await?;
        moving.faults.arm(Fault::Kill, write, &moving.scene.operator);
        migration.delete().await?;
        let Some(call) =
            strike(&moving, &migration, async || Ok(!migration.exists().await?)).await?
        else {
            break;
        };
        moving.scene.operator.restart()?;
        migration.gone().await?;
        moving.target.ensure_no_trace_of(&tenant).await.context(call.clone())?;
        ensure_confined(&detour(tenant.access().await?, &moving.detours()), &tenant.prefix())
            .await?;
        struck.push(call);
    }
    assert!(
        struck.iter().filter(|call| call.contains("/etcdserverpb.")).count() >= 3,
        "{struck:#?}"
    );
    Ok(())
}

#[tokio::test]
async fn a_fence_that_a_dead_operator_left_is_lifted_although_the_target_is_down() -> Result<()> {
    let moving = Moving::tapped().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let migration = moving.sync(&tenant, json!({"revisions": "Reset"})).await?;
    let is_fenced = async || {
        anyhow::Ok(
            moving.source.etcd.grants_of(&tenant.identity()).await?
                == [Grant::read_only(&tenant.prefix())],
        )
    };
    // The writes before the fence vary, so the kill comes one write later each time.
    for write in 1..MOST_WRITES {
        moving.faults.arm(Fault::Kill, write, &moving.scene.operator);
        cut_over(&migration).await?;
        strike(&moving, &migration, async || Ok(false)).await?;
        if is_fenced().await? {
            break;
        }
        migration.patch_spec(json!({"cutover": "Manual"})).await?;
        moving.scene.operator.restart()?;
        migration.not_ready_saying("InProgress", &["Automatic"]).await?;
        migration.wait_condition("Synced", "True").await?;
    }
    assert!(is_fenced().await?);

    moving.target.etcd.freeze()?;
    let load = moving.load(&tenant);
    moving.scene.operator.restart()?;
    tenant.explain(load.goes_on().await).await?;
    moving.target.etcd.thaw()?;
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
    cut_over(&migration).await?;
    migration
        .eventually("the cutover", async || {
            ensure!(
                ["CuttingOver", "Completed"].contains(&&*migration.text("/status/phase").await?)
            );
            Ok(())
        })
        .await?;
    depose().await?;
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
