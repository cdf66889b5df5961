//! Deletion, retained keys, backups, restores and rollbacks of tenants that a gateway serves.

use etcd_client::{GetOptions, PutOptions, WatchOptions};
use testbed::sandbox::Folder;

use crate::support::*;

#[tokio::test]
async fn keys_are_retained_or_erased_and_tenants_from_before_stay_direct() -> Result<()> {
    let (scene, etcd) = tokio::try_join!(Scene::start(), roomy_etcd().start())?;
    let hub = scene.hub(&etcd).await?;
    let (old, retained) = (
        scene.tenant(&hub, "old", json!({})).await?,
        scene.tenant(&hub, "retained", json!({})).await?,
    );
    retained.access().await?.put(&retained.key("key"), "direct").await?;
    retained.delete().await?;
    retained.gone().await?;
    etcd.root().put("/legacy/key", "adopted").await?;
    hub.patch_spec(json!({"tenantOverrides": [{"namespace": scene.team, "name": "adopter", "prefix": "/legacy"}]})).await?;
    let gateway = scene.gateway_for(&hub).await?;
    for (name, key) in [("retained", retained.key("key")), ("adopter", "/legacy/key".to_owned())] {
        let tenant = scene.tenant(&hub, name, json!({})).await?;
        assert_eq!(tenant.text("/status/access").await?, "Direct");
        assert!(tenant.access().await?.get(&key).await?.is_some());
    }
    etcd.root().put(&format!("/{}_stray/key", scene.team), "restored").await?;
    scene.apply_tenant(&hub, "stray", json!({})).await?.not_ready("PrefixConflict").await?;
    assert_eq!(old.ensure_works().await?.endpoints, etcd.endpoints());

    let app = scene.tenant(&hub, "app", json!({})).await?;
    assert_eq!(app.text("/status/access").await?, "Gateway");
    let outputs = app.config_map().data().await?;
    assert_eq!(
        keys(&outputs),
        ["ca.crt", "endpoints", "externalEndpoints", "prefix", "prefixRoot"]
    );
    assert_eq!(outputs["endpoints"], gateway.text("/status/endpoint").await?);
    let (first, area) = (app.access().await?, app.area(&etcd).await?);
    first.put("any", "key").await?;
    first.connect().await?.lease_grant(9000, None).await?;
    app.wait_field("/status/usage", json!({"keys": 1, "bytes": 6})).await?;
    gateway.wait_field("/status/tenants", json!(1)).await?;
    etcd.ctl(&["del", &format!("_etcdetcetc/tenants/{}", app.identity())]).await?;
    follow_advice(&app, "DataLost", ACCEPT_DATA_LOSS).await?;
    assert_eq!(app.works().await?.list("any").await?, data([("any", "key")]));
    app.delete().await?;
    app.gone().await?;
    first.ensure_denied("any").await?;

    // Its keys are laid out for a gateway, whatever the cluster says by now.
    hub.patch_spec(json!({"gatewayRef": null})).await?;
    let has_user =
        async || anyhow::Ok(etcd.users().await?.iter().any(|it| it.contains("-gateway-")));
    eventually("the gateway to drop the cluster", async || {
        ensure!(!has_user().await?);
        // A replica that loaded this configuration later would drop the next tenant for a moment.
        for replica in &gateway.replicas {
            let (_, report) = http_get(&replica.metrics.0, "/status").await?;
            ensure!(serde_json::from_str::<Value>(&report)?["clusters"] == json!({}), "{report}");
        }
        Ok(())
    })
    .await?;
    let app = scene
        .tenant(&hub, "app", json!({"credentialMode": "TLS", "deletionPolicy": "Delete"}))
        .await?;
    // It is Ready once one replica has reached etcd again, which may be the other one.
    assert_eq!(app.works().await?.list("any").await?, data([("any", "key")]));
    hub.wait_condition("FullLimits", "True").await?;
    hub.patch_spec(json!({"gatewayRef": {"name": "main"}})).await?;
    app.delete().await?;
    app.gone().await?;
    assert_eq!(etcd.root().list("_etcdetcetc/gw/").await?, Data::new());
    assert!(etcd.root().connect().await?.leases().await?.leases().is_empty());

    let app = scene.tenant(&hub, "app", json!({})).await?;
    assert_ne!(app.area(&etcd).await?, area);
    let mut watch = app
        .access()
        .await?
        .connect()
        .await?
        .watch("any", Some(WatchOptions::new().with_start_revision(1)))
        .await?;
    app.access().await?.put("any", "new").await?;
    watch.message().await?;
    assert_eq!(
        watch.message().await?.context("it has ended")?.events()[0].kv().unwrap().value(),
        b"new"
    );
    Ok(())
}

#[tokio::test]
async fn a_tenant_is_restored_cloned_and_loaded_into_other_etcds() -> Result<()> {
    let folder = Folder::new("backups")?;
    let spec = with_fields(
        backup_spec(json!({})),
        &json!({"tenantQuota": {"bytes": 40, "action": "ReadOnly"}}),
    );
    let gated =
        Gated::with(roomy_etcd(), spec, |it| it.set("--backup-dir", &folder.file(""))).await?;
    let vault = Vault::folder(&folder.path().join("vault"));
    gated.apply_store(&vault).await?;
    gated.hub.wait_condition("BackedUp", "True").await?;
    let (app, access) = gated.app("app", json!({})).await?;
    let mut client = access.connect().await?;
    let lease = client.lease_grant(600, None).await?.id();
    client.put("lock", "held", Some(PutOptions::new().with_lease(lease))).await?;
    access.put("/registry/a", "1").await?;
    let revision =
        client.put("b", "1234567890", None).await?.header().context("no header")?.revision();
    let before = access.list("").await?;
    client.delete("b", None).await?;
    access.put("/registry/a", "2").await?;
    access.put("c", "").await?;
    let mut watch = client.watch("b", None).await?;
    watch.message().await?;

    let part =
        app.restore("part", json!({"revision": revision, "keyPrefix": "/registry/"})).await?;
    let whole = app.restore("whole", json!({"revision": revision})).await?;
    assert_eq!([counts(&part), counts(&whole)], [json!([1, 0, 0, 0]), json!([1, 1, 2, 0])]);
    assert_eq!(access.list("").await?, before);
    assert_eq!(watch.message().await?.context("the watch has ended")?.events().len(), 1);
    // What the restore has written counts against the quota: 31 of 40 bytes.
    ensure_says(through(&access, 1).put("d", "123456789").await, NO_SPACE)?;
    let (clone, cloned) = gated.app("clone", json!({})).await?;
    clone.restore("clone", json!({"from": {"name": "app"}})).await?;
    assert_eq!(cloned.list("").await?, before);

    clone.patch_spec(json!({"deletionPolicy": "Delete"})).await?;
    clone.delete().await?;
    clone.gone().await?;
    let (heir, inherited) = gated.app("heir", json!({})).await?;
    heir.restore("deleted", json!({"from": {"name": "clone"}})).await?;
    assert_eq!(inherited.list("").await?, before);

    let plain = Etcd::builder().start().await?;
    vault
        .restore_into(&gated.hub, &plain.root(), &["--tenant", &format!("{}/app", gated.team)])
        .await?;
    assert_eq!(plain.root().list("").await?, before);
    assert_eq!(plain.root().connect().await?.get("lock", None).await?.kvs()[0].lease(), lease);

    // From the bucket alone, under another gateway. This test has other namespaces there.
    let (scene, etcd) = tokio::try_join!(Scene::start(), roomy_etcd().start())?;
    gated.operator.kill();
    vault.restore_into(&gated.hub, &etcd.root(), &[]).await?;
    let moved = etcd
        .root()
        .get(&format!("_etcdetcetc/tenants/{}", app.identity()))
        .await?
        .context("no record")?;
    etcd.root()
        .put(
            &format!("_etcdetcetc/tenants/{}_app", scene.team),
            &moved.replace(&gated.team, &scene.team),
        )
        .await?;
    let hub = scene.hub(&etcd).await?;
    let _gateway = scene.gateway_for(&hub).await?;
    let again = scene.tenant(&hub, "app", json!({})).await?.access().await?;
    assert_eq!(again.list("").await?, before);
    assert_eq!(again.connect().await?.leases().await?.leases()[0].id(), lease);
    Ok(())
}

#[tokio::test]
async fn a_write_that_waits_for_etcd_does_not_reach_one_that_was_restored_meanwhile() -> Result<()>
{
    let gated = Gated::start().await?;
    let (etcd, (app, access)) = (&gated.etcd, gated.app("app", json!({})).await?);
    let (snapshot, replica) = (etcd.snapshot().await?, &gated.gateway.replicas[0].process);
    let mut client = through(&access, 0).connect_patiently().await?;
    client.put("lost", "", None).await?;
    // So the gate is the same before and after, and its guard would hold.
    gated.operator.kill();
    let outages = || replica.log().matches("Cannot use etcd").count();
    let before = outages();
    etcd.stop();
    replica
        .wait_until("the outage", async || (outages() > before).then_some(()).context("not yet"))
        .await?;
    let (written, restored) =
        tokio::join!(client.put("waiting", "", None), etcd.restore(&snapshot, &[]));
    restored?;
    ensure_says(written, "etcd cannot be reached")?;
    assert_eq!(etcd.root().list(&(app.area(etcd).await? + "k/")).await?, Data::new());
    Ok(())
}

#[tokio::test]
async fn a_restored_etcd_revives_no_credential_and_no_revision() -> Result<()> {
    let gated = Gated::start().await?;
    let (etcd, (app, old)) = (&gated.etcd, gated.app("app", json!({})).await?);
    let (deleted, gone) = gated.app("deleted", tls_mode()).await?;
    old.put("key", "early").await?;
    let snapshot = etcd.snapshot().await?;
    app.annotate(ROTATE, "1").await?;
    let new = app.works_without(&old).await?;
    deleted.delete().await?;
    deleted.gone().await?;
    let mut client = new.connect().await?;
    let seen = client.put("key", "late", None).await?.header().context("no header")?.revision();
    app.wait_field("/status/usage/bytes", json!(7)).await?;

    // The replicas notice by themselves, although the revision has not fallen.
    gated.operator.kill();
    etcd.restore(&snapshot, &["--bump-revision=1000", "--mark-compacted"]).await?;
    for (index, replica) in gated.gateway.replicas.iter().enumerate() {
        eventually("the replica to notice", async || {
            replica.process.log().contains("gone back in time").then_some(()).context("not yet")
        })
        .await?;
        for access in [&old, &gone, &new] {
            ensure_says(through(access, index).get("key").await, "etcd cannot be reached")?;
        }
    }
    gated.operator.restart()?;
    follow_advice(&app, "DataLost", ACCEPT_DATA_LOSS).await?;
    app.ready().await?;
    old.ensure_denied("key").await?;
    gone.ensure_denied("key").await?;

    let read = client.get("key", None).await?;
    let now = read.kvs()[0].mod_revision();
    assert!(read.kvs()[0].value() == b"early" && now > seen + 1_000_000);
    ensure_says(
        client.get("key", Some(GetOptions::new().with_revision(seen))).await,
        "has been compacted",
    )?;
    let mut resumed =
        client.watch("key", Some(WatchOptions::new().with_start_revision(seen + 1))).await?;
    resumed.message().await?;
    assert!(resumed.message().await?.context("no answer")?.compact_revision() >= now);
    let unchanged = etcd_client::Compare::mod_revision("key", etcd_client::CompareOp::Equal, now);
    assert!(client.txn(etcd_client::Txn::new().when([unchanged])).await?.succeeded());
    Ok(())
}
