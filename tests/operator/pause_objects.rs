//! A person pauses an object to work on it by hand.

use crate::support::*;

async fn pause(object: &Object) -> Result<()> {
    object.annotate(PAUSED, "true").await?;
    ensure!(object.wait_condition("Paused", "True").await?.says(&[PAUSED]));
    ensure!(!object.is_ready().await?, "it is Ready, although nothing checks it");
    Ok(())
}

async fn resume(object: &Object) -> Result<()> {
    object.patch(json!({"metadata": {"annotations": {PAUSED: null}}})).await
}

#[tokio::test]
async fn a_paused_tenant_is_neither_repaired_nor_deleted_until_it_is_resumed() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let tenant = scene.tenant(&scene.hub(etcd).await?, "app", json!({})).await?;
    let access = tenant.access().await?;
    pause(&tenant).await?;
    let version = tenant.text("/metadata/resourceVersion").await?;
    tenant.config_map().delete().await?;
    etcd.ctl(&["role", "grant-permission", &tenant.identity(), "read", "/by-hand"]).await?;
    tenant
        .throughout(A_RESYNC, "it is left alone", async || {
            ensure!(!tenant.config_map().exists().await?);
            ensure!(etcd.grants_of(&tenant.identity()).await?.len() == 2);
            ensure!(tenant.text("/metadata/resourceVersion").await? == version);
            Ok(())
        })
        .await?;
    tenant.annotate(PAUSED, "false").await?;
    assert_eq!(tenant.works().await?, access);
    assert!(tenant.condition("Paused").await.is_err());

    pause(&tenant).await?;
    tenant.delete().await?;
    scene.operator.restart_and_reconcile("EtcdTenant").await?;
    tenant
        .throughout(A_RESYNC, "its user stays", async || access.put(&tenant.key("key"), "").await)
        .await?;
    resume(&tenant).await?;
    tenant.gone().await?;
    tenant.revoked(&access).await
}

#[tokio::test]
async fn a_tenant_cannot_pause_its_way_out_of_a_quota_or_a_revocation() -> Result<()> {
    let scene = Scene::start().await?;
    let quota = json!({"tenantQuota": {"bytes": "1Ki", "action": "ReadOnly"}});
    let hub = scene.apply_cluster("hub", &shared_etcd().await?.root(), quota).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    let (access, key) = (tenant.access().await?, tenant.key("big"));
    pause(&tenant).await?;
    access.put(&key, &"x".repeat(2048)).await?;
    tenant.wait_event("QuotaExceeded").await?;
    access.ensure_write_denied(&key).await?;
    assert!(access.get(&key).await?.is_some());
    hub.patch_spec(json!({"tenantQuota": {"bytes": "1Mi"}})).await?;
    resume(&tenant).await?;
    tenant.works().await?;

    // A lower quota needs no new measurement.
    pause(&tenant).await?;
    hub.patch_spec(json!({"tenantQuota": {"bytes": "1Ki"}})).await?;
    // The first attempts may succeed, and must not shrink the big key.
    let probe = tenant.key("probe");
    tenant.eventually("the quota", async || access.ensure_write_denied(&probe).await).await?;
    hub.patch_spec(json!({"allowedNamespaces": []})).await?;
    tenant.revoked(&access).await
}

#[tokio::test]
async fn the_operator_makes_no_call_to_a_paused_cluster_and_its_clients_go_on() -> Result<()> {
    let moving = Moving::tapped().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let load = moving.load(&tenant);
    let migration = moving.sync(&tenant, json!({"revisions": "Reset"})).await?;
    pause(&moving.target.cluster).await?;
    assert_eq!(migration.condition("Synced").await?.reason, "Paused");
    pause(&moving.source.cluster).await?;
    tenant.not_ready_saying("ClusterNotReady", &["Paused"]).await?;
    cut_over(&migration).await?;
    let newcomer = moving.scene.apply_tenant(&moving.source.cluster, "new", json!({})).await?;
    newcomer.not_ready("ClusterNotReady").await?;

    let calls = || moving.faults.calls("etcdserverpb");
    let before = calls();
    tenant
        .throughout(A_RESYNC, "etcd is left alone", async || {
            ensure!(calls() == before, "{} calls", calls() - before);
            load.goes_on().await.map(drop)
        })
        .await?;
    resume(&moving.source.cluster).await?;
    resume(&moving.target.cluster).await?;
    newcomer.works().await?;
    moving.ensure_arrives(&migration, &tenant, load).await.map(drop)
}

#[tokio::test]
async fn neither_a_paused_migration_nor_a_paused_tenant_is_cut_over() -> Result<()> {
    let moving = Moving::start().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let load = moving.load(&tenant);
    let migration = moving.sync(&tenant, json!({"revisions": "Reset"})).await?;
    let stays = async || {
        let record = tenant.record(&moving.source.etcd).await?.context("no record")?;
        ensure!(record["state"] == "Leaving", "{record}");
        load.goes_on().await.map(drop)
    };
    pause(&migration).await?;
    assert_eq!(migration.condition("Synced").await?.status, "False");
    cut_over(&migration).await?;
    migration.throughout(A_RESYNC, "the tenant stays", stays).await?;

    pause(&tenant).await?;
    resume(&migration).await?;
    migration.not_ready_saying("InProgress", &["is paused"]).await?;
    migration.throughout(A_RESYNC, "the tenant stays", stays).await?;
    resume(&tenant).await?;
    moving.ensure_arrives(&migration, &tenant, load).await.map(drop)
}

#[tokio::test]
async fn a_failed_migration_keeps_its_reason_through_a_pause() -> Result<()> {
    let moving = Moving::start().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let migration = moving.sync(&tenant, json!({"revisions": "Reset"})).await?;
    tenant.delete().await?;
    migration.wait_field("/status/phase", json!("Failed")).await?;
    assert_eq!(migration.wait_condition("Stalled", "True").await?.reason, "TenantNotFound");
    pause(&migration).await?;
    resume(&migration).await?;
    migration
        .eventually("the pause to end", async || {
            migration.condition("Paused").await.err().context("paused")
        })
        .await?;
    assert_eq!(migration.condition("Ready").await?.reason, "TenantNotFound");
    Ok(())
}

#[tokio::test]
async fn a_deletion_that_waits_for_a_paused_migration_names_it() -> Result<()> {
    let moving = Moving::start().await?;
    let (source, target) = (&moving.source.cluster, &moving.target.cluster);
    let tenant = moving.tenant("app", json!({"deletionPolicy": "Delete"})).await?;
    moving.migrate(&tenant, json!({"revisions": "Reset"})).await?.ready().await?;
    let spec = json!({"revisions": "Reset", "cutover": "Manual"});
    let back = migrate(&tenant, "back", target, source, spec).await?;
    back.wait_condition("Synced", "True").await?;
    pause(&back).await?;
    tenant.delete().await?;
    tenant.not_ready_saying("DeletionBlocked", &[&back.name, "is paused"]).await?;
    resume(&back).await?;
    tenant.gone().await?;
    moving.source.ensure_no_trace_of(&tenant).await
}
