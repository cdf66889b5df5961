//! A restore is interrupted, and its tenant is never open with half its keys.

use testbed::Faults;

use crate::support::*;

/// A cluster that the operator reaches through a proxy, and a tenant that has lost three keys and gained one.
async fn tapped() -> Result<(BackedUp, Faults, testbed::Proxy, Tenant, Value)> {
    let (backed_up, faults) = (BackedUp::start().await?, Faults::new());
    let proxy = faults.before_etcd(&backed_up.etcd).await?;
    backed_up.hub.patch_spec(json!({"endpoints": [proxy.url()]})).await?;
    backed_up.hub.ready().await?;
    let (app, _) = backed_up.app("app", &[("a", "1"), ("b", "1"), ("c", "1")]).await?;
    let spec = json!({"revision": backed_up.saved().await?});
    Ok((backed_up, faults, proxy, app, spec))
}

async fn set_status(restore: &Object, status: Value) -> Result<()> {
    let patch = json!({"status": status}).to_string();
    let target = ["patch", "etcdtr", &restore.name, "--namespace", &restore.namespace];
    let how = ["--subresource=status", "--type=merge", "--patch", &patch];
    restore.kube().kubectl(&[&target[..], &how].concat()).await.map(drop)
}

async fn spoil(app: &Tenant, etcd: &Etcd) -> Result<()> {
    delete_prefix(&etcd.root(), &app.prefix()).await?;
    etcd.root().put(&app.key("wrong"), "1").await
}

#[tokio::test]
async fn a_restore_that_is_killed_after_any_write_goes_on_and_the_tenant_is_never_open_half_way()
-> Result<()> {
    let (backed_up, faults, _proxy, app, spec) = tapped().await?;
    let (etcd, operator, whole) =
        (&backed_up.etcd, &backed_up.operator, app.keys_in(&backed_up.etcd).await?);
    let spoilt = data([("wrong", "1")]);
    // The record three times, the fence, four keys, the record, and the grant.
    for write in 1..=10 {
        spoil(&app, etcd).await?;
        faults.arm(testbed::Fault::Kill, write, operator);
        let restore = app.apply_restore(&format!("back-{write}"), spec.clone()).await?;
        let struck =
            restore.eventually("the kill", async || faults.struck().context("not yet")).await?;
        let keys = app.keys_in(etcd).await?;
        let is_fenced = etcd.grants_of(&app.identity()).await? == [Grant::read_only(&app.prefix())];
        assert!(is_fenced || keys == whole || keys == spoilt, "after {struck}: {keys:?}");
        operator.restart()?;
        restore.ready().await?;
        assert_eq!(counts(&restore.field("/status").await?), json!([3, 1, 0, 0]), "after {struck}");
        assert_eq!(app.keys_in(etcd).await?, whole);
        let undo =
            json!({"revision": restore.field("/status/undoRevision").await?, "dryRun": true});
        assert_eq!(
            counts(&app.restore(&format!("undo-{write}"), undo).await?),
            json!([1, 3, 0, 0])
        );
        let is_open = async || {
            ensure!(
                app.is_ready().await?
                    && etcd.grants_of(&app.identity()).await? == [Grant::read_write(&app.prefix())]
            );
            Ok(())
        };
        app.eventually("the fence to be lifted", is_open).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_half_restored_tenant_stays_read_only_until_a_person_decides() -> Result<()> {
    let (backed_up, faults, _proxy, app, spec) = tapped().await?;
    let (etcd, operator) = (&backed_up.etcd, &backed_up.operator);
    let (access, whole) = (app.access().await?.at(etcd.endpoints()), app.keys_in(etcd).await?);
    let interrupt = async |name: &str, write: usize| {
        spoil(&app, etcd).await?;
        faults.arm(testbed::Fault::Kill, write, operator);
        let restore = app.apply_restore(name, spec.clone()).await?;
        restore.eventually("the kill", async || faults.struck().context("not yet")).await?;
        anyhow::Ok(restore)
    };
    let lose = async |restore: Object| {
        lose_objects(&[&restore]).await?;
        operator.restart()
    };
    lose(interrupt("unwritten", 2).await?).await?;
    app.works().await?;
    let cancelled = interrupt("cancelled", 2).await?;
    cancelled.delete().await?;
    operator.restart()?;
    cancelled.gone().await?;
    app.works().await?;
    assert_eq!(app.keys_in(etcd).await?, data([("wrong", "1")]));

    lose(interrupt("lost", 5).await?).await?;
    app.not_ready_saying("Restoring", &["half way", "revision"]).await?;
    access.ensure_write_denied(&app.key("key")).await?;
    let spare = Etcd::builder().start().await?;
    let spare = (backed_up.apply_cluster("spare", &spare.root(), json!({})).await?, spare);
    let migration =
        migrate(&app, &format!("{}-move", app.namespace), &backed_up.hub, &spare.0, json!({}))
            .await?;
    migration.not_ready("TenantBusy").await?;
    migration.delete().await?;
    migration.gone().await?;
    let part = app
        .apply_restore("part", with_fields(spec.clone(), &json!({"keyPrefix": app.key("a")})))
        .await?;
    part.not_ready_saying("TenantBusy", &["half way"]).await?;
    part.delete().await?;
    part.gone().await?;
    let undo = app.restore("another", spec.clone()).await?["undoRevision"].clone();
    let undone = app.restore("undo", json!({"revision": undo, "dryRun": true})).await?;
    assert_eq!(counts(&undone), json!([1, 3, 0, 0]), "it leads to half restored keys");
    app.works().await?;
    assert_eq!(app.keys_in(etcd).await?, whole);

    lose(interrupt("accepted", 5).await?).await?;
    follow_advice(&app, "Restoring", ACCEPT_DATA_LOSS).await?;
    app.works().await?;

    // Deleting it is not enough to stop it half way, even if the crash came before its status said so.
    let restore = interrupt("deleted", 5).await?;
    set_status(&restore, json!({"phase": "Pending"})).await?;
    restore.delete().await?;
    operator.restart()?;
    restore.gone().await?;
    assert_eq!(app.keys_in(etcd).await?, whole);
    app.works().await.map(drop)
}

#[tokio::test]
async fn a_lock_outlasts_a_restore_that_takes_longer_than_its_lease() -> Result<()> {
    let (backed_up, proxy) = BackedUp::in_bucket(json!({})).await?;
    let (app, access) = backed_up.app("app", &[("key", "1")]).await?;
    let revision = backed_up.saved().await?;
    let mut client = access.connect().await?;
    let lease = client.lease_grant(7, None).await?.id();
    client
        .put(app.key("lock"), "held", Some(etcd_client::PutOptions::new().with_lease(lease)))
        .await?;
    let is_saved = async || {
        client.clone().lease_keep_alive(lease).await?;
        testbed::wait::within(Duration::from_secs(2), "the log", async || backed_up.saved().await)
            .await
    };
    eventually("the lock to be backed up", is_saved).await?;
    // The restore can read, and waits under its fence for the undo revision to be stored.
    proxy.set(S3Fault::Full);
    let restore = app.apply_restore("back", json!({"revision": revision})).await?;
    // The holder renews for as long as it may.
    let is_fenced = async || {
        let _ = client.lease_keep_alive(lease).await;
        ensure!(
            backed_up.etcd.grants_of(&app.identity()).await? == [Grant::read_only(&app.prefix())]
        );

        Ok(())
    };
    restore.eventually("the fence", is_fenced).await?;
    app.not_ready_saying("Restoring", &["read-only"]).await?;
    let is_held = async || access.get(&app.key("lock")).await?.map(drop).context("it has expired");
    restore.throughout(Duration::from_secs(9), "the lock is held", is_held).await?;
    proxy.set(S3Fault::None);
    restore.ready().await.map(drop)
}

#[tokio::test]
async fn a_restore_that_waits_an_hour_or_loses_its_tenant_never_runs_later() -> Result<()> {
    let (backed_up, faults, _proxy, app, spec) = tapped().await?;
    let (etcd, operator) = (&backed_up.etcd, &backed_up.operator);
    let waiting = app.apply_restore("typo", json!({"from": {"name": "stagin"}})).await?;
    waiting.not_ready("NoBackup").await?;
    set_status(&waiting, json!({"startTime": "2020-01-01T00:00:00Z"})).await?;
    waiting.not_ready_saying("NoBackup", &["within an hour"]).await?;
    assert_eq!(waiting.text("/status/phase").await?, "Failed");

    spoil(&app, etcd).await?;
    faults.arm(testbed::Fault::Kill, 5, operator);
    let restore = app.apply_restore("back", spec).await?;
    restore.eventually("the kill", async || faults.struck().context("not yet")).await?;
    // As if the operator had lived long enough to report it.
    set_status(&restore, json!({"phase": "Restoring"})).await?;
    app.delete().await?;
    operator.restart()?;
    restore.not_ready_saying("TenantNotFound", &["during the restore"]).await?;
    app.gone().await?;
    let app = backed_up.apply_tenant(&backed_up.hub, "app", json!({})).await?;
    app.not_ready_saying("Restoring", &["half way"]).await.map(drop)
}
