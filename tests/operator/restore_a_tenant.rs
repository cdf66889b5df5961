//! A team puts its tenant's keys back as they were, and its neighbours notice nothing.

use etcd_client::{EventType, PutOptions, WatchOptions};
use testbed::ApiServer;

use crate::support::*;

#[tokio::test]
async fn only_differences_are_written_watches_see_them_and_it_can_be_undone() -> Result<()> {
    let backed_up = BackedUp::start().await?;
    let etcd = &backed_up.etcd;
    let (app, access) =
        backed_up.app("app", &[("same", "1"), ("changed", "1"), ("deleted", "1")]).await?;
    let neighbour =
        backed_up.apply_tenant_in(&backed_up.neighbour, &backed_up.hub, "app", json!({})).await?;
    neighbour.works().await?;
    let (ticker, load) =
        (Ticker::start(&neighbour).await?, Workload::start(&neighbour, &Data::new()));
    app.wait_condition("BackedUp", "True").await?;
    let (before, time) = (app.keys_in(etcd).await?, app.moment().await?);
    access.put(&app.key("changed"), "2").await?;
    access.put(&app.key("added"), "2").await?;
    delete_prefix(&access, &app.key("deleted")).await?;
    let after = app.keys_in(etcd).await?;
    let mut client = access.connect().await?;
    let mut watch = client.watch(app.prefix(), Some(WatchOptions::new().with_prefix())).await?;
    watch.message().await?;

    let counted = app.restore("back", json!({"time": time, "dryRun": true})).await?;
    assert_eq!((counts(&counted), app.keys_in(etcd).await?), (json!([2, 1, 1, 0]), after.clone()));
    let status = app.restore("back", json!({"time": time})).await?;
    assert_eq!((counts(&status), app.keys_in(etcd).await?), (json!([2, 1, 1, 0]), before));
    access.put(&app.key("same"), "1").await?;

    let mut seen = Vec::new();
    while seen.len() < 4 {
        let reply = tokio::time::timeout(Duration::from_secs(30), watch.message()).await??;
        for event in reply.context("the watch ended")?.events() {
            let kv = event.kv().context("no key")?;
            seen.push((kv.mod_revision(), kv.key_str()?.to_owned(), event.event_type()));
        }
    }
    assert!(seen.is_sorted_by(|a, b| a.0 < b.0), "keys share a revision: {seen:?}");
    assert!(status["undoRevision"].as_i64() < Some(seen[0].0));
    let mut changes: Vec<_> =
        seen[..3].iter().map(|(_, key, kind)| (key.clone(), *kind == EventType::Put)).collect();
    changes.sort();
    assert_eq!(
        changes,
        [("added", false), ("changed", true), ("deleted", true)]
            .map(|(key, put)| (app.key(key), put))
    );

    app.restore("undo", json!({"revision": status["undoRevision"]})).await?;
    assert_eq!(app.keys_in(etcd).await?, after);
    app.works().await?;
    // The latest keys of a live tenant are its present ones, so this loses none of its writes.
    assert_eq!(neighbour.restore("latest", json!({})).await?["put"], 0);
    ticker.finish_unhindered().await?;
    load.finish().await?.ensure_held_by(&etcd.root()).await?;
    assert!(app.events().await?.iter().all(|event| !event.warning), "{:?}", app.events().await?);
    Ok(())
}

#[tokio::test]
async fn a_kube_apiserver_gets_a_lost_namespace_back_with_no_restart() -> Result<()> {
    let etcd = Etcd::builder().clients(Clients::MutualTls);
    let backed_up = BackedUp::with(etcd, Vault::encrypted, json!({}), |it| it).await?;
    let tenant = backed_up.tenant(&backed_up.hub, "k8s", tls_mode()).await?;
    let server =
        ApiServer::start(&tenant.access().await?, tenant.prefix().trim_end_matches('/')).await?;
    let guest = server.admin().await?;
    let namespace = guest.create_namespace("shop").await?;
    let settings = guest
        .apply(testbed::kube::config_map("shop", "settings", &data([("colour", "tangerine")])))
        .await?;
    let uid = settings.text("/metadata/uid").await?;
    let time = tenant.moment().await?;

    // With no controllers, these are the steps that empty and remove a namespace.
    settings.delete().await?;
    namespace.delete().await?;
    let mut finalized = namespace.get().await?;
    finalized["spec"]["finalizers"] = json!([]);
    let file = backed_up.folder.write("namespace.json", finalized.to_string())?;
    guest
        .kubectl(&["replace", "--raw", "/api/v1/namespaces/shop/finalize", "--filename", &file])
        .await?;
    namespace.gone().await?;

    let process = server.process.id();
    tenant.restore("undo", json!({"time": time})).await?;
    // Version 0 is served from the watch cache, which only etcd's events can have filled.
    let cached = async || {
        let list = guest
            .kubectl(&["get", "--raw", "/api/v1/namespaces/shop/configmaps?resourceVersion=0"])
            .await?;
        (list.contains(&uid) && list.contains("tangerine")).then_some(()).context(list)
    };
    eventually("the API server to show it again", cached).await?;
    namespace.wait_field("/status/phase", json!("Active")).await?;
    eventually("a write", async || settings.set_key("colour", "lime").await).await?;
    assert_eq!((server.process.id(), server.process.exit_status()), (process, None));

    backed_up.operator.kill();
    let files = backed_up.vault.files()?;
    assert!(files.len() > 4);
    for file in files {
        let bytes = std::fs::read(&file)?;
        let text = format!("{}{}", file.display(), String::from_utf8_lossy(&bytes));
        assert!(text.contains("age-encryption.org"), "{}", file.display());
        assert!(
            ["tangerine", "configmaps", &tenant.identity()].iter().all(|word| !text.contains(word))
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_clone_a_key_prefix_and_a_deleted_tenant() -> Result<()> {
    let backed_up = BackedUp::start().await?;
    let etcd = &backed_up.etcd;
    let (app, access) =
        backed_up.app("app", &[("config/a", "1"), ("config2", "1"), ("data", "1")]).await?;
    let (first, revision) = (app.keys_in(etcd).await?, etcd.revision().await?);
    for key in ["config/a", "config/b", "config2", "data"] {
        access.put(&app.key(key), "2").await?;
    }
    let status =
        app.restore("part", json!({"revision": revision, "keyPrefix": app.key("config/")})).await?;
    assert_eq!(counts(&status), json!([1, 1, 0, 0]));
    let last = data([("config/a", "1"), ("config2", "2"), ("data", "2")]);
    assert_eq!(app.keys_in(etcd).await?, last);

    // The restore may be applied before its tenant.
    let copy = Tenant(backed_up.kube.object(API_VERSION, "EtcdTenant", &backed_up.team, "copy"));
    let clone =
        copy.apply_restore("clone", json!({"from": {"name": "app"}, "revision": revision})).await?;
    clone.not_ready("TenantNotFound").await?;
    backed_up.app("copy", &[]).await?;
    clone.ready().await?;
    assert_eq!(
        (copy.keys_in(etcd).await?, app.keys_in(etcd).await?),
        (first.clone(), last.clone())
    );

    app.patch_spec(json!({"deletionPolicy": "Delete"})).await?;
    app.delete().await?;
    app.gone().await?;
    backed_up.take_base().await?;
    copy.restore("deleted", json!({"from": {"name": "app"}})).await?;
    assert_eq!(copy.keys_in(etcd).await?, last);
    let (app, _) = backed_up.app("app", &[]).await?;
    app.restore("again", json!({"revision": revision})).await?;
    assert_eq!(app.keys_in(etcd).await?, first);
    Ok(())
}

#[tokio::test]
async fn keys_of_living_leases_are_left_alone_and_other_leases_are_granted_again() -> Result<()> {
    let backed_up = BackedUp::start().await?;
    let etcd = &backed_up.etcd;
    let (app, access) = backed_up.app("app", &[]).await?;
    let mut client = access.connect().await?;
    let mut leases = Vec::new();
    for (key, ttl) in [("lock/released", 500), ("ended", 700), ("lock/later", 900)] {
        let lease = client.lease_grant(ttl, None).await?.id();
        leases.push((app.key(key), Some(PutOptions::new().with_lease(lease)), lease));
    }
    for (key, options, _) in &leases[..2] {
        client.put(&**key, "1", options.clone()).await?;
    }
    let revision = backed_up.saved().await?;
    client.delete(&*leases[0].0, None).await?;
    client.lease_revoke(leases[1].2).await?;
    client.put(&*leases[2].0, "2", leases[2].1.clone()).await?;

    let status = app.restore("back", json!({"revision": revision})).await?;
    assert_eq!(counts(&status), json!([1, 0, 0, 2]));
    assert_eq!(app.keys_in(etcd).await?, data([("ended", "1"), ("lock/later", "2")]));
    let mut root = etcd.root().connect().await?;
    let lease = root.get(&*leases[1].0, None).await?.kvs()[0].lease();
    assert_ne!(lease, leases[1].2, "the old holder could take it up again");
    assert_eq!(root.lease_time_to_live(lease, None).await?.granted_ttl(), 700);
    app.restore("undo", json!({"revision": status["undoRevision"]})).await?;
    assert_eq!(app.keys_in(etcd).await?, data([("lock/later", "2")]));

    let (copy, _) = backed_up.app("copy", &[]).await?;
    copy.restore("clone", json!({"from": {"name": "app"}})).await?;
    root.lease_revoke(leases[2].2).await?;
    assert_eq!(copy.keys_in(etcd).await?, data([("lock/later", "2")]));
    Ok(())
}

#[tokio::test]
async fn a_restore_runs_once_also_if_it_is_applied_again() -> Result<()> {
    let backed_up = BackedUp::start().await?;
    let (app, access) = backed_up.app("app", &[("key", "1")]).await?;
    let spec = json!({"revision": backed_up.etcd.revision().await?});
    access.put(&app.key("key"), "2").await?;
    let first = app.restore("back", spec.clone()).await?;
    access.put(&app.key("key"), "3").await?;
    let restore = app.apply_restore("back", spec.clone()).await?;
    ensure_refused(restore.patch_spec(json!({"revision": 1})).await, "immutable")?;
    ensure_refused(restore.patch_spec(json!({"dryRun": true})).await, "immutable")?;

    backed_up.operator.kill();
    lose_objects(&[&restore, &app]).await?;
    backed_up.operator.restart()?;
    let (app, _) = backed_up.app("app", &[]).await?;
    let second = app.restore("back", spec).await?;
    assert_eq!(
        (counts(&second), &second["undoRevision"]),
        (counts(&first), &first["undoRevision"])
    );
    assert!(restore.ready().await?.says(&["has run before"]));
    assert_eq!(app.keys_in(&backed_up.etcd).await?, data([("key", "3")]));
    let table = backed_up.kube.kubectl(&["get", "etcdtr", "--namespace", &app.namespace]).await?;
    assert!(table.contains("Completed") && table.contains("UNDO"), "{table}");
    Ok(())
}

#[tokio::test]
async fn what_cannot_be_restored_is_refused_with_its_cause_and_nothing_is_written() -> Result<()> {
    let etcd = Etcd::builder().flag("--quota-backend-bytes=12582912");
    let backed_up = BackedUp::with(etcd, |it| it, json!({}), |it| it).await?;
    let (hub, etcd) = (&backed_up.hub, &backed_up.etcd);
    let (early, (app, access)) = (etcd.revision().await?, backed_up.app("app", &[]).await?);
    fill(&access, &app.key("large/"), 40, 100_000).await?;
    let large = etcd.revision().await?;
    delete_prefix(&access, &app.key("large/00002")).await?;
    fill(&etcd.root(), "/other/", 60, 100_000).await?;
    let from = hub.text("/status/backup/recoverableFrom").await?;
    let revision = etcd.revision().await?;
    let cases = [
        (json!({"time": "2020-01-01 00:00:00+01:00"}), "NotRecoverable", &*from),
        (json!({"time": "2999-01-01T00:00:00Z"}), "NotRecoverable", &from),
        (json!({"revision": revision + 1000}), "NotRecoverable", &from),
        (json!({"revision": early}), "NotRecoverable", "was not there"),
        (json!({"time": "2027-02-30T00:00:00Z"}), "InvalidSpec", "spec.time"),
        (json!({"keyPrefix": "large/"}), "InvalidSpec", &app.prefix()),
        (json!({"from": {"name": "typo"}}), "NoBackup", "typo"),
        (json!({"revision": large}), "TargetTooSmall", "quota"),
    ];
    for (number, (spec, reason, phrase)) in cases.into_iter().enumerate() {
        let restore = app.apply_restore(&format!("case-{number}"), spec).await?;
        restore.not_ready_saying(reason, &[phrase]).await?;
        restore.delete().await?;
        restore.gone().await?;
    }
    assert_eq!(etcd.revision().await?, revision);
    ensure_refused(app.apply_restore("a", json!({"time": "2027-01-05T10:00:00"})).await, "zone")?;
    ensure_refused(app.apply_restore("a", json!({"time": from, "revision": 5})).await, "not both")?;
    Ok(())
}

#[tokio::test]
async fn a_namespace_restores_only_its_own_tenants_keys() -> Result<()> {
    let backed_up = BackedUp::start().await?;
    let (hub, etcd) = (&backed_up.hub, &backed_up.etcd);
    let (app, _) = backed_up.app("app", &[("secret", "theirs")]).await?;
    let other = backed_up.apply_tenant_in(&backed_up.neighbour, hub, "other", json!({})).await?;
    other.works().await?;
    other
        .apply_restore("by-name", json!({"from": {"name": "app"}}))
        .await?
        .not_ready("NoBackup")
        .await?;
    other
        .apply_restore("by-prefix", json!({"keyPrefix": app.prefix()}))
        .await?
        .not_ready("InvalidSpec")
        .await?;
    let across = json!({"from": {"name": "app", "namespace": app.namespace}});
    assert!(other.apply_restore("across", across).await.is_err());

    // A prefix that passes to another namespace does not take its history along.
    let old = backed_up.saved().await?;
    let give = |tenant: &Tenant| json!({"tenantOverrides": [{"namespace": tenant.namespace, "name": "shared", "prefix": "/shared/"}]});
    hub.patch_spec(give(&app)).await?;
    let first = backed_up.tenant(hub, "shared", json!({"deletionPolicy": "Delete"})).await?;
    first.access().await?.put("/shared/secret", "theirs").await?;
    let revision = etcd.revision().await?;
    first.delete().await?;
    first.gone().await?;
    hub.patch_spec(give(&other)).await?;
    let second = backed_up.apply_tenant_in(&other.namespace, hub, "shared", json!({})).await?;
    second.works().await?;
    second
        .apply_restore("inherited", json!({"revision": revision}))
        .await?
        .not_ready("NotRecoverable")
        .await?;
    assert!(etcd.root().list("/shared/").await?.is_empty());

    // Another Kubernetes with the same names and the same store has another owner ID.
    backed_up.operator.kill();
    lose_objects(&[hub, &app, &other, &second]).await?;
    backed_up.operator.restart()?;
    let elsewhere = Etcd::builder().start().await?;
    let spec = with_fields(backup_spec(json!({})), &json!({"ownerId": "staging"}));
    let staging = backed_up.apply_cluster("hub", &elsewhere.root(), spec).await?;
    let twin = backed_up.tenant(&staging, "twin", json!({})).await?;
    let restore =
        twin.apply_restore("twin", json!({"from": {"name": "app"}, "revision": old})).await?;
    restore.not_ready("NotRecoverable").await?;
    assert!(twin.keys_in(&elsewhere).await?.is_empty() && other.keys_in(etcd).await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_tenants_history_follows_it_and_a_move_and_a_restore_take_turns() -> Result<()> {
    let backed_up = BackedUp::start().await?;
    let (hub, target) = (&backed_up.hub, Etcd::builder().start().await?);
    let spare = backed_up.apply_cluster("spare", &target.root(), backup_spec(json!({}))).await?;
    let (app, access) = backed_up.app("app", &[("key", "1")]).await?;
    let (time, revision) = (app.moment().await?, backed_up.etcd.revision().await?);
    access.put(&app.key("key"), "2").await?;

    let name = format!("{}-move", app.namespace);
    let migration = migrate(&app, &name, hub, &spare, json!({"cutover": "Manual"})).await?;
    migration.wait_condition("Synced", "True").await?;
    let restore = app.apply_restore("back", json!({"time": time})).await?;
    restore.not_ready_saying("TenantBusy", &["EtcdTenantMigration"]).await?;
    cut_over(&migration).await?;
    migration.ready().await?;
    restore.ready().await?;
    assert_eq!(restore.text("/status/sourceCluster/name").await?, "hub");
    assert_eq!(app.keys_in(&target).await?, data([("key", "1")]));
    assert_eq!(app.keys_in(&backed_up.etcd).await?, data([("key", "2")]));
    app.restore("undo", json!({"revision": restore.field("/status/undoRevision").await?})).await?;
    assert_eq!(app.keys_in(&target).await?, data([("key", "2")]));

    // The whole of the old cluster comes back without the tenant that has left it.
    backed_up.saved().await?;
    let plain = Etcd::builder().start().await?;
    backed_up.vault.restore_into(hub, &plain.root(), &["--time", &time]).await?;
    assert_eq!(app.record(&plain).await?.context("no record")?["state"], "Moved");

    hub.patch_spec(json!({"allowedNamespaces": [backed_up.neighbour]})).await?;
    hub.ready().await?;
    app.apply_restore("revoked", json!({"time": time})).await?.not_ready("NotRecoverable").await?;
    hub.delete().await?;
    hub.gone().await?;
    app.restore("retired", json!({"revision": revision})).await?;
    assert_eq!(app.keys_in(&target).await?, data([("key", "1")]));
    Ok(())
}

#[tokio::test]
async fn keys_that_were_retained_elsewhere_do_not_stand_in_for_a_time_with_no_backup() -> Result<()>
{
    let backed_up = BackedUp::start().await?;
    let (old, _) = backed_up.app("app", &[("key", "old")]).await?;
    let (witness, _) = backed_up.app("witness", &[]).await?;
    old.delete().await?;
    old.gone().await?;
    let etcd = Etcd::builder().start().await?;
    let spare = backed_up.apply_cluster("spare", &etcd.root(), json!({})).await?;
    let app = backed_up.tenant(&spare, "app", json!({})).await?;
    app.access().await?.put(&app.key("key"), "new").await?;
    let time = witness.moment().await?;
    app.apply_restore("back", json!({"time": time})).await?.not_ready("NotRecoverable").await?;
    assert_eq!(app.keys_in(&etcd).await?, data([("key", "new")]));
    Ok(())
}
