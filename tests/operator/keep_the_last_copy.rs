//! A migration deletes keys only while another etcd is seen to hold them.

use testbed::Fault;

use crate::support::*;

/// A tenant on the source, with one key.
async fn tenant(moving: &Moving, name: &str, spec: Value) -> Result<Tenant> {
    let tenant = moving.tenant(name, spec).await?;
    moving.source.etcd.root().put(&tenant.key("key"), "precious").await?;
    Ok(tenant)
}

async fn ensure_has_key(side: &Side, tenant: &Tenant) -> Result<()> {
    let value = side.etcd.root().get(&tenant.key("key")).await?;
    ensure!(value.as_deref() == Some("precious"), "{} has {value:?}", side.cluster.name);
    Ok(())
}

/// Follows the tenant's advice to go on with the copy on `side`.
async fn recover_on(side: &Side, tenant: &Tenant, reason: &str) -> Result<()> {
    follow_advice(tenant, reason, RECOVER_FROM).await?;
    tenant.ready().await?;
    ensure!(tenant.field("/status/cluster").await? == side.cluster.reference());
    let access = tenant.access().await?.at(side.etcd.endpoints());
    ensure_confined(&access, &tenant.prefix()).await?;
    ensure_has_key(side, tenant).await
}

#[tokio::test]
async fn a_wiped_source_stops_the_copy_and_never_empties_it() -> Result<()> {
    let moving = Moving::start().await?;
    let Moving { source, target, .. } = &moving;
    let tenant = tenant(&moving, "app", json!({})).await?;
    let migration = moving.sync(&tenant, json!({})).await?;

    source.etcd.wipe().await?;
    migration.wait_condition("Synced", "False").await?;
    // The careless steps: accept the empty etcd, cut over, and delete the migration.
    follow_advice(&source.cluster, "StoreChanged", ACCEPT_STORE).await?;
    cut_over(&migration).await?;
    migration.not_ready_saying("DataLost", &["kept"]).await?;
    migration.delete().await?;
    migration.gone().await?;
    ensure_has_key(target, &tenant).await?;
    recover_on(target, &tenant, "DataLost").await
}

#[tokio::test]
async fn a_source_that_is_restored_to_mid_copy_does_not_roll_the_copy_back() -> Result<()> {
    let moving = Moving::start().await?;
    let Moving { scene, source, target, .. } = &moving;
    let tenant = moving.tenant("app", json!({})).await?;
    let migration = moving.sync(&tenant, json!({})).await?;
    let snapshot = source.etcd.snapshot().await?;
    let old = tenant.access().await?;
    old.put(&tenant.key("key"), "precious").await?;
    tenant.wait_field("/status/usage/keys", json!(1)).await?;
    eventually("the key to be copied", async || ensure_has_key(target, &tenant).await).await?;

    // With no health check in between, the copy has to notice by itself.
    scene.operator.kill();
    let quiet = Namespaces {
        platform: scene.platform.clone(),
        team: scene.team.clone(),
        neighbour: scene.neighbour.clone(),
    };
    let _quiet = Scene::on(shared_plane().await?, quiet, |it| it.without_timers()).await?;
    old.put(&tenant.key("later"), "").await?;
    migration.wait_field("/status/keys", json!(2)).await?;
    source.etcd.restore(&snapshot, &["--bump-revision=1000", "--mark-compacted"]).await?;
    migration.not_ready_saying("DataLost", &["kept"]).await?;
    migration.wait_event("CopyKept").await?;

    // Nor does a second migration overwrite it.
    let again = migrate(&tenant, "again", &source.cluster, &target.cluster, json!({})).await?;
    again.not_ready_saying("InProgress", &["Ready"]).await?;
    again.delete().await?;
    recover_on(target, &tenant, "DataLost").await?;
    old.ensure_denied(&tenant.key("key")).await
}

#[tokio::test]
async fn the_source_is_kept_when_the_target_goes_back_to_before_the_move() -> Result<()> {
    let moving = Moving::start().await?;
    let Moving { scene, source, target, .. } = &moving;
    let mut tenants = Vec::new();
    for name in ["half-copied", "returns", "accepts", "deleted"] {
        tenants.push(tenant(&moving, name, json!({})).await?);
    }
    let [half_copied, returns, accepts, deleted] = &tenants[..] else { unreachable!() };
    let spec = || json!({"deleteSourceAfter": "1h", "revisions": "Reset"});
    let mut migrations = vec![moving.sync(half_copied, spec()).await?];
    let snapshot = target.etcd.snapshot().await?;
    cut_over(&migrations[0]).await?;
    for tenant in [returns, accepts, deleted] {
        migrations.push(moving.migrate(tenant, spec()).await?);
    }
    for migration in &migrations {
        migration.ready().await?;
    }
    deleted.delete().await?;
    deleted.gone().await?;

    target.etcd.restore(&snapshot, &[]).await?;
    for tenant in [half_copied, returns] {
        tenant.not_ready_saying("DataLost", &[RECOVER_FROM, "hub"]).await?;
    }
    // The cluster's owner cannot give up a copy for the tenant.
    let timeline = target.cluster.text("/status/timeline/id").await?;
    target.cluster.annotate(ACCEPT_DATA_LOSS, &timeline).await?;
    source.etcd.stop();
    source.cluster.not_ready("Unreachable").await?;
    returns
        .throughout(A_RESYNC, "a copy that cannot be seen still counts", async || {
            ensure!(returns.condition("Ready").await?.reason == "DataLost");
            Ok(())
        })
        .await?;
    source.etcd.start().await?;
    source.cluster.ready().await?;
    for tenant in [half_copied, accepts] {
        follow_advice(tenant, "DataLost", ACCEPT_DATA_LOSS).await?;
        tenant.works().await?;
    }
    for (migration, tenant) in migrations.iter().zip(&tenants) {
        migration.patch_spec(json!({"deleteSourceAfter": "0"})).await?;
        assert!(migration.ready().await?.says(&["kept", "last copy"]));
        ensure_has_key(source, tenant).await?;
    }
    let back = migrate(accepts, "back", &target.cluster, &source.cluster, json!({})).await?;
    back.not_ready_saying("TargetNotEmpty", &["last copy"]).await?;

    recover_on(source, returns, "DataLost").await?;
    scene.apply_tenant(&source.cluster, "deleted", json!({})).await?;
    recover_on(source, deleted, "DataLost").await
}

#[tokio::test]
async fn the_source_is_kept_while_the_target_and_the_tenant_are_deleted() -> Result<()> {
    let moving = Moving::start().await?;
    let Moving { scene, source, target, .. } = &moving;
    let tenant = tenant(&moving, "app", json!({})).await?;
    let migration = moving.migrate(&tenant, json!({"deleteSourceAfter": "1h"})).await?;
    migration.ready().await?;
    for object in [&*tenant, &*target.cluster] {
        object.delete().await?;
        object.gone().await?;
    }
    migration.patch_spec(json!({"deleteSourceAfter": "0"})).await?;
    assert!(migration.ready().await?.says(&["kept", "spare"]));
    ensure_has_key(source, &tenant).await?;

    // Keys that were retained there are proof enough.
    scene.apply_cluster("spare", &target.etcd.root(), json!({})).await?;
    migration.wait_field("/status/sourceKeysDeleted", json!(true)).await?;
    ensure_has_key(target, &tenant).await
}

#[tokio::test]
async fn the_delete_policy_takes_the_stale_copies_and_frees_the_name() -> Result<()> {
    let moving = Moving::start().await?;
    let Moving { source, target, .. } = &moving;
    let tenant = tenant(&moving, "app", json!({"deletionPolicy": "Delete"})).await?;
    moving.migrate(&tenant, json!({})).await?.ready().await?;
    tenant.patch_spec(json!({"clusterRef": target.cluster.reference()})).await?;

    source.etcd.stop();
    source.cluster.not_ready("Unreachable").await?;
    tenant.delete().await?;
    tenant.not_ready_saying("DeletionBlocked", &["hub", ABANDON]).await?;
    source.etcd.start().await?;
    tenant.gone().await?;
    for side in [source, target] {
        side.ensure_no_trace_of(&tenant).await?;
    }
    target.cluster.delete().await?;
    target.cluster.gone().await?;
    let access = moving.tenant("app", json!({})).await?.ensure_works().await?;
    assert_eq!(access.list(&tenant.prefix()).await?, data([]));
    Ok(())
}

#[tokio::test]
async fn one_annotation_gives_the_source_back_when_the_target_dies_in_the_cutover() -> Result<()> {
    let moving = Moving::tapped().await?;
    let Moving { scene, source, target, faults, .. } = &moving;
    let tenant = tenant(&moving, "app", json!({})).await?;
    let migration = moving.sync(&tenant, json!({"revisions": "Reset", "maxPause": "30s"})).await?;
    tenant.wait_condition("Migrating", "True").await?;

    // The records that a cutover writes: the account on the target, the fence, the move, and the opening.
    faults.arm_among("(record)", Fault::Kill, 3, &scene.operator);
    cut_over(&migration).await?;
    eventually("the move to be recorded", async || faults.struck().context("not yet")).await?;
    assert_eq!(tenant.record(&source.etcd).await?.context("no record")?["state"], "Moved");
    target.etcd.stop();
    faults.reset();
    scene.operator.restart()?;

    migration.not_ready_saying("InProgress", &["spare", "Unreachable", RECOVER_FROM]).await?;
    tenant.annotate(RECOVER_FROM, &format!("{}/hub/guessed", scene.platform)).await?;
    assert!(!tenant.is_ready().await?);
    recover_on(source, &tenant, "ClusterNotReady").await?;
    migration.not_ready_saying("DataLost", &["taken back"]).await?;

    // Should the target come back after all, it is cleaned.
    target.etcd.start().await?;
    eventually("a clean target", async || target.ensure_no_trace_of(&tenant).await).await?;
    ensure_has_key(source, &tenant).await
}

#[tokio::test]
async fn a_migration_whose_target_dies_before_the_outputs_are_published_can_be_abandoned_at_once()
-> Result<()> {
    let moving = Moving::tapped().await?;
    let Moving { source, target, faults, .. } = &moving;
    let tenant = tenant(&moving, "app", json!({})).await?;
    faults.refuse(&format!("PUT /api/v1/namespaces/{}/configmaps", tenant.namespace));
    let migration = moving.migrate(&tenant, json!({"revisions": "Reset"})).await?;
    tenant.not_ready("KubernetesError").await?;
    let on_target = tenant.access().await?.at(target.etcd.endpoints());
    target.etcd.stop();
    migration.not_ready_saying("InProgress", &["spare", RECOVER_FROM]).await?;
    faults.reset();
    migration.annotate(ABANDON, "true").await?;
    migration.delete().await?;
    migration.gone().await?;
    recover_on(source, &tenant, "ClusterNotReady").await?;

    // It had been opened, so its keys are kept, and locked.
    target.etcd.start().await?;
    tenant.revoked(&on_target).await?;
    ensure_has_key(target, &tenant).await
}

#[tokio::test]
async fn a_copy_that_was_live_again_is_no_longer_a_stale_one() -> Result<()> {
    let moving = Moving::start().await?;
    let Moving { scene, source, target, .. } = &moving;
    let tenant = moving.tenant("app", json!({})).await?;
    source.etcd.root().put(&tenant.key("old"), "").await?;
    let migration = moving.migrate(&tenant, json!({"deleteSourceAfter": "1h"})).await?;
    migration.ready().await?;

    for (lost, other) in [(target, source), (source, target)] {
        scene.operator.kill();
        lose_objects(&[&lost.cluster]).await?;
        scene.operator.restart()?;
        follow_advice(&tenant, "ClusterNotFound", RECOVER_FROM).await?;
        tenant.wait_field("/status/cluster", other.cluster.reference()).await?;
        tenant.works().await?.put(&tenant.key("key"), "precious").await?;
        scene.apply_cluster(&lost.cluster.name, &lost.etcd.root(), json!({})).await?;
        lost.cluster.wait_event("LockedOut").await?;
    }
    migration.patch_spec(json!({"deleteSourceAfter": "0"})).await?;
    assert!(migration.ready().await?.says(&["kept"]));
    ensure_has_key(source, &tenant).await
}

#[tokio::test]
async fn a_tenant_that_goes_back_to_a_direct_copy_never_shows_a_gateway_there() -> Result<()> {
    let moving = Moving::between(Etcd::builder(), roomy_etcd()).await?;
    let Moving { scene, source, target, .. } = &moving;
    let tenant = tenant(&moving, "app", json!({})).await?;
    let _gateway = scene.gateway_for(&target.cluster).await?;
    let snapshot = target.etcd.snapshot().await?;
    moving.migrate(&tenant, json!({"deleteSourceAfter": "1h"})).await?.ready().await?;
    tenant.wait_field("/status/gateway", json!("main")).await?;
    target.etcd.restore(&snapshot, &[]).await?;
    tenant.not_ready_saying("DataLost", &[RECOVER_FROM]).await?;
    let since = tenant.text("/metadata/resourceVersion").await?;
    recover_on(source, &tenant, "DataLost").await?;

    // A managed cluster would replace its members for even one such status.
    let watch = format!(
        "/apis/{API_VERSION}/namespaces/{}/etcdtenants?watch=true&resourceVersion={since}&timeoutSeconds=3",
        tenant.namespace
    );
    let mut gateways = Vec::new();
    for event in scene.kube.kubectl(&["get", "--raw", &watch]).await?.lines() {
        let status = &serde_json::from_str::<Value>(event)?["object"]["status"];
        if status["cluster"] == source.cluster.reference() {
            gateways.push(status["gateway"].clone());
        }
    }
    assert!(gateways.len() > 1 && gateways.iter().all(Value::is_null), "{gateways:?}");
    Ok(())
}
