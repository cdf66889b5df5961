//! A move that cannot end well is refused before it changes anything, or is undone.

use etcd_client::{LeaseGrantOptions, PutOptions};

use crate::support::*;

#[tokio::test]
async fn each_refusal_names_its_cause_and_changes_nothing() -> Result<()> {
    let moving = Moving::start().await?;
    let Moving { scene, source, target, .. } = &moving;
    let tenant = moving.tenant("app", json!({})).await?;
    let (role, root) = (tenant.identity(), target.etcd.root());
    let lease = async |side: &Side, key: &str| {
        let mut client = side.etcd.root().connect().await?;
        client.lease_grant(600, Some(LeaseGrantOptions::new().with_id(0x77))).await?;
        anyhow::Ok(client.put(key, "", Some(PutOptions::new().with_lease(0x77))).await.map(drop)?)
    };
    lease(source, &tenant.key("leased")).await?;
    let twin = scene.apply_cluster("twin", &source.etcd.root(), json!({})).await?;
    let closed = scene.apply_cluster("closed", &root, json!({"allowedNamespaces": []})).await?;
    let mutual =
        scene.apply_cluster("mutual", &shared_mutual_etcd().await?.root(), json!({})).await?;

    let refused = async |spec: Value, reason: &str, phrases: &[&str]| {
        let revisions =
            async || anyhow::Ok((source.etcd.revision().await?, target.etcd.revision().await?));
        let before = revisions().await?;
        let migration = moving.migrate(&tenant, spec).await?;
        migration.not_ready_saying(reason, phrases).await?;
        ensure!(migration.text("/status/phase").await? == "Pending");
        let needs_a_person = [
            "SameStore",
            "NamespaceNotAllowed",
            "TargetNotEmpty",
            "InvalidSpec",
            "IdentityConflict",
        ];
        let kstatus = if needs_a_person.contains(&reason) { "Stalled" } else { "Reconciling" };
        ensure!(migration.condition(kstatus).await?.reason == reason);
        migration.delete().await?;
        migration.gone().await?;
        ensure!(revisions().await? == before, "{reason} came after a write");
        Ok(())
    };
    let named = |name: &str| json!({"namespace": scene.platform, "name": name});
    refused(json!({"tenantRef": named("nobody")}), "TenantNotFound", &["nobody"]).await?;
    refused(json!({"source": named("spare"), "target": named("hub")}), "WrongSource", &["hub"])
        .await?;
    refused(json!({"target": named("nowhere")}), "ClusterNotReady", &["nowhere"]).await?;
    refused(json!({"target": named("hub")}), "SameStore", &[]).await?;
    refused(json!({"target": twin.reference()}), "SameStore", &["twin"]).await?;
    refused(json!({"target": closed.reference()}), "NamespaceNotAllowed", &["allowedNamespaces"])
        .await?;
    refused(
        json!({"target": mutual.reference()}),
        "CertificatesNotConfigured",
        &["tenantCertificates"],
    )
    .await?;
    refused(json!({"maxPause": "0"}), "InvalidSpec", &["maxPause"]).await?;

    for (make, unmake, reason) in [
        (
            &["put", &tenant.key("theirs"), "x"][..],
            &["del", &tenant.key("theirs")][..],
            "TargetNotEmpty",
        ),
        (&["role", "add", &role], &["role", "delete", &role], "IdentityConflict"),
        (&["user", "add", &role, "--no-password"], &["user", "delete", &role], "IdentityConflict"),
    ] {
        target.etcd.ctl(make).await?;
        refused(json!({}), reason, &[&role]).await?;
        target.etcd.ctl(unmake).await?;
    }
    lease(target, "theirs").await?;
    refused(json!({}), "LeaseConflict", &["77"]).await?;
    target.etcd.ctl(&["lease", "revoke", "77"]).await?;

    let first =
        migrate(&tenant, "first", &source.cluster, &target.cluster, json!({"cutover": "Manual"}))
            .await?;
    first.wait_condition("Synced", "True").await?;
    tenant.wait_condition("Migrating", "True").await?;
    refused(json!({}), "AlreadyMigrating", &[&first.name]).await?;
    for (field, value) in [
        ("tenantRef", named("other")),
        ("source", named("twin")),
        ("target", named("twin")),
        ("revisions", json!("Reset")),
    ] {
        ensure_refused(first.patch_spec(json!({field: value})).await, field)?;
    }
    Ok(())
}

#[tokio::test]
async fn a_target_that_takes_smaller_requests_or_is_too_far_behind_is_refused() -> Result<()> {
    let small =
        Etcd::builder().flag("--quota-backend-bytes=400000").flag("--max-request-bytes=20000");
    let moving = Moving::between(Etcd::builder(), small).await?;
    let wide = moving.tenant("wide", json!({})).await?;

    // This one shows only once the copy has begun.
    moving.source.fill(&wide.prefix(), 1, 30_000).await?;
    let load = moving.load(&wide);
    let failed = moving.migrate(&wide, json!({"revisions": "Reset"})).await?;
    failed.not_ready_saying("TargetTooSmall", &["--max-request-bytes", &wide.key("0")]).await?;
    failed.wait_field("/status/unfinished", Value::Null).await?;
    assert_eq!(failed.text("/status/phase").await?, "Failed");
    moving.ensure_lives_on(&moving.source, &wide, load).await?;
    moving.target.ensure_no_trace_of(&wide).await?;

    let empty = moving.tenant("empty", json!({})).await?;
    moving.source.raise(4000).await?;
    let ways_out = ["bootstrap.minRevision", "--bump-revision", "revisions: Reset"];
    moving
        .migrate(&empty, json!({}))
        .await?
        .not_ready_saying("RevisionGapTooLarge", &ways_out)
        .await?;
    moving.target.ensure_no_trace_of(&empty).await
}

#[tokio::test]
async fn a_copy_that_someone_changed_fails_verification_before_any_fence() -> Result<()> {
    let moving = Moving::start().await?;
    for (name, command) in [
        ("changed", &["put", "KEY", "other"][..]),
        ("lost", &["del", "KEY"]),
        ("added", &["put", "KEY2", "x"]),
    ] {
        let tenant = moving.tenant(name, json!({})).await?;
        let key = tenant.key("key");
        tenant.access().await?.put(&key, "value").await?;
        let load = moving.load(&tenant);
        let migration = moving.sync(&tenant, json!({})).await?;
        let command: Vec<_> = command.iter().map(|word| word.replace("KEY", &key)).collect();
        moving.target.etcd.ctl(&command.iter().map(String::as_str).collect::<Vec<_>>()).await?;

        cut_over(&migration).await?;
        migration.not_ready_saying("VerificationFailed", &[&key]).await?;
        assert!(migration.events().await?.iter().all(|event| event.reason != "CuttingOver"));
        moving.ensure_lives_on(&moving.source, &tenant, load).await?;
        assert!(!moving.target.etcd.root().list(&tenant.prefix()).await?.is_empty());
        migration.delete().await?;
        migration.gone().await?;
        moving.target.ensure_no_trace_of(&tenant).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_cutover_that_would_take_too_long_gives_the_source_back_and_tries_again() -> Result<()> {
    let moving = Moving::start().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let load = moving.load(&tenant);
    let migration = moving.migrate(&tenant, json!({"maxPause": "100us"})).await?;
    assert!(migration.wait_event("Retrying").await?.note.contains("maxPause"));
    load.goes_on().await?;
    assert_eq!(tenant.field("/status/cluster").await?, moving.source.cluster.reference());

    migration.patch_spec(json!({"maxPause": "20s"})).await?;
    moving.ensure_arrives(&migration, &tenant, load).await.map(drop)
}

#[tokio::test]
async fn a_fence_that_does_not_hold_stops_the_cutover() -> Result<()> {
    // Without timers, only the cutover can find that the user is root as well.
    let scene = Scene::with(|operator| operator.without_timers()).await?;
    let moving =
        Moving::on(scene, [Etcd::builder(), Etcd::builder()], testbed::Faults::new(), None).await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let load = moving.load(&tenant);
    // A cutover that runs out of time would wake the tenant, which takes that role away.
    let migration = moving.sync(&tenant, json!({"maxPause": "30s"})).await?;
    tenant.wait_condition("Migrating", "True").await?;
    moving.source.etcd.ctl(&["user", "grant-role", &tenant.identity(), "root"]).await?;

    cut_over(&migration).await?;
    assert!(migration.wait_event("Retrying").await?.note.contains("could still write"));
    moving.ensure_arrives(&migration, &tenant, load).await.map(drop)
}

#[tokio::test]
async fn deleting_the_migration_undoes_it_before_the_move_and_finishes_it_after() -> Result<()> {
    let moving = Moving::tapped().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let mut client = moving.source.etcd.root().connect().await?;
    let lease = client.lease_grant(600, None).await?.id();
    client.put(tenant.key("leased"), "", Some(PutOptions::new().with_lease(lease))).await?;
    let load = moving.load(&tenant);

    let migration = moving.sync(&tenant, json!({"revisions": "Reset"})).await?;
    moving.target.cluster.delete().await?;
    moving.target.cluster.not_ready_saying("TenantsRemain", &[&migration.name]).await?;
    migration.delete().await?;
    migration.gone().await?;
    moving.target.ensure_no_trace_of(&tenant).await?;
    assert_eq!(tenant.record(&moving.source.etcd).await?.context("no record")?["state"], "Active");
    load.goes_on().await?;
    moving.target.cluster.gone().await?;

    let proxy = moving.target.proxy.as_ref().context("no proxy")?.url().to_owned();
    moving.scene.apply_cluster("spare", &moving.target.etcd.root().at([proxy]), json!({})).await?;
    moving.faults.refuse("Auth/UserDelete");
    let migration = moving.migrate(&tenant, json!({"revisions": "Reset"})).await?;
    tenant.wait_field("/status/cluster", moving.target.cluster.reference()).await?;
    migration.delete().await?;
    migration.not_ready("DeletionBlocked").await?;
    moving.faults.reset();
    migration.gone().await?;
    assert!(tenant.accounts(&moving.source.etcd).await?.is_empty());
    moving.ensure_lives_on(&moving.target, &tenant, load).await.map(drop)
}

#[tokio::test]
async fn a_tenant_deleted_midway_ends_the_migration_and_keeps_its_keys_on_the_source() -> Result<()>
{
    let moving = Moving::start().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    tenant.access().await?.put(&tenant.key("key"), "kept").await?;
    let migration = moving.sync(&tenant, json!({})).await?;

    moving.target.etcd.stop();
    tenant.delete().await?;
    migration.not_ready("TenantNotFound").await?;
    let is_held_up =
        async || anyhow::Ok(migration.condition("Synced").await?.says(&["cleaned up"]));
    let told = async || is_held_up().await?.then_some(()).context("it does not");
    migration.eventually("Synced to say that the copy is still there", told).await?;
    moving.target.etcd.start().await?;
    migration.wait_field("/status/unfinished", Value::Null).await?;
    assert!(!is_held_up().await?);
    tenant.gone().await?;
    moving.target.ensure_no_trace_of(&tenant).await?;
    let access = moving.tenant("app", json!({})).await?.ensure_works().await?;
    assert_eq!(access.get(&tenant.key("key")).await?.as_deref(), Some("kept"));
    assert_eq!(migration.text("/status/phase").await?, "Failed");
    Ok(())
}

#[tokio::test]
async fn with_the_target_gone_for_good_a_migration_can_be_abandoned() -> Result<()> {
    let moving = Moving::start().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let load = moving.load(&tenant);
    let migration = moving.sync(&tenant, json!({})).await?;

    moving.target.etcd.stop();
    cut_over(&migration).await?;
    migration.not_ready("ClusterNotReady").await?;
    migration.delete().await?;
    migration.not_ready_saying("DeletionBlocked", &[ABANDON]).await?;
    migration.annotate(ABANDON, "true").await?;
    migration.gone().await?;
    moving.ensure_lives_on(&moving.source, &tenant, load).await.map(drop)
}

#[tokio::test]
async fn a_headroom_that_would_fill_the_target_is_refused() -> Result<()> {
    let moving =
        Moving::between(Etcd::builder(), Etcd::builder().flag("--quota-backend-bytes=8000000"))
            .await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let migration = moving.sync(&tenant, json!({"reconnectWindow": "1000h"})).await?;
    moving.source.raise(100).await?;
    cut_over(&migration).await?;
    migration.not_ready_saying("RevisionGapTooLarge", &["could fill", "reconnectWindow"]).await?;
    assert!(moving.target.etcd.revision().await? < 1000);
    tenant.works().await.map(drop)
}

#[tokio::test]
async fn a_migration_that_lost_the_race_for_its_tenant_holds_nothing() -> Result<()> {
    let moving = Moving::start().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let winner = moving.sync(&tenant, json!({})).await?;
    let (source, target) = (&moving.source.cluster, &moving.target.cluster);
    let loser = migrate(&tenant, "rival", source, target, json!({})).await?;
    loser.not_ready("AlreadyMigrating").await?;

    // What it has written by the time that it finds the tenant's record taken.
    let begun = json!({"status": {"phase": "Copying", "unfinished": true}}).to_string();
    let patch =
        ["patch", "etcdtenantmigration", &loser.name, "--subresource=status", "--type=merge"];
    loser.kube().kubectl(&[&patch[..], &["--patch", &begun]].concat()).await?;
    loser.wait_field("/status/phase", json!("Pending")).await?;
    assert_ne!(loser.get().await?["status"]["unfinished"], true);

    let load = moving.load(&tenant);
    winner.patch_spec(json!({"cutover": "Automatic"})).await?;
    moving.ensure_arrives(&winner, &tenant, load).await?;
    loser.not_ready("WrongSource").await?;
    loser.wait_field("/status/phase", json!("Failed")).await?;

    // It does not start by itself when the tenant returns, but one that was next in line does.
    let back = migrate(&tenant, "back", target, source, json!({"cutover": "Manual"})).await?;
    back.wait_condition("Synced", "True").await?;
    let next = migrate(&tenant, "next", source, target, json!({"cutover": "Manual"})).await?;
    next.not_ready("WrongSource").await?;
    cut_over(&back).await?;
    next.wait_condition("Synced", "True").await?;
    assert_eq!(loser.text("/status/phase").await?, "Failed");
    Ok(())
}
