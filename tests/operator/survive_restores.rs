//! An etcd goes back in time: it is restored, cloned or wiped.

use crate::support::*;

const BUMP: [&str; 2] = ["--bump-revision=1000000000", "--mark-compacted"];

fn mutual() -> testbed::etcd::Builder {
    Etcd::builder().clients(Clients::MutualTls)
}

async fn rotate(tenant: &Tenant, request: &str) -> Result<Access> {
    let old = tenant.access().await?;
    tenant.annotate(ROTATE, request).await?;
    tenant.works_without(&old).await?;
    tenant.revoked(&old).await?;
    // Without it, only the operator's memory says that the old credentials were replaced.
    tenant.patch(json!({"metadata": {"annotations": {ROTATE: null}}})).await?;
    Ok(old)
}

async fn a_restore_is_noticed(flags: &[&str], is_operator_away: bool) -> Result<()> {
    let etcd = mutual().start().await?;
    // With the operator there, no resync comes, so that only a health check can notice.
    let resync = if is_operator_away { "1s" } else { "1h" };
    let scene = Scene::with(|operator| operator.set("--resync-interval", resync)).await?;
    let hub = scene.issuing_hub(&etcd).await?;
    let mut tenants = Vec::new();
    for name in ["idle", "writer", "deleted", "certified"] {
        tenants.push(scene.tenant(&hub, name, tls_mode()).await?);
    }
    let [idle, writer, deleted, certified] = &tenants[..] else { unreachable!() };
    let password = scene.tenant(&hub, "password", json!({})).await?;
    let of_deleted = deleted.access().await?;
    for tenant in [idle, deleted] {
        tenant.access().await?.put(&tenant.key("key"), "saved").await?;
    }
    let snapshot = etcd.snapshot().await?;

    writer.access().await?.put(&writer.key("key"), "lost").await?;
    let newer = scene.tenant(&hub, "newer", json!({})).await?;
    deleted.delete().await?;
    deleted.gone().await?;
    let revoked = [rotate(certified, "1").await?, rotate(&password, "1").await?];
    let published = [certified.access().await?, password.access().await?];
    if is_operator_away {
        writer.wait_field("/status/usage/keys", json!(1)).await?;
        scene.operator.kill();
    }
    let timeline = hub.text("/status/timeline/id").await?;
    etcd.restore(&snapshot, flags).await?;
    if is_operator_away {
        of_deleted.get(&deleted.key("key")).await.context("the account must be back")?;
        // Neighbours take the revision past where it was.
        for _ in 0..50 {
            etcd.root().put("neighbour", "").await?;
        }
        scene.operator.restart()?;
    }

    assert!(hub.wait_event("RolledBack").await?.warning);
    hub.ready().await?;
    assert_ne!(hub.text("/status/timeline/id").await?, timeline);
    of_deleted.ensure_denied(&deleted.key("key")).await?;
    assert_eq!(etcd.root().get(&deleted.key("key")).await?.as_deref(), Some("saved"));
    for ((tenant, old), current) in [certified, &password].into_iter().zip(revoked).zip(published) {
        tenant.revoked(&old).await?;
        let read = async || current.get(&tenant.key("key")).await;
        tenant.eventually("the published credentials to work", read).await?;
        assert_eq!(tenant.access().await?, current);
    }
    idle.wait_event("RolledBack").await?;
    idle.works().await?;

    writer.not_ready_saying("DataLost", &["lacks writes"]).await?;
    newer.not_ready_saying("DataLost", &["no longer has"]).await?;
    // The token of an earlier timeline accepts nothing, and a restart forgets nothing.
    newer.annotate(ACCEPT_DATA_LOSS, &timeline).await?;
    scene.operator.restart_and_reconcile("EtcdTenant").await?;
    hub.throughout(A_RESYNC, "both wait for a person", async || {
        ensure!(!writer.is_ready().await? && !newer.is_ready().await?);
        ensure!(newer.accounts(&etcd).await?.is_empty());
        Ok(())
    })
    .await?;
    follow_advice(&newer, "DataLost", ACCEPT_DATA_LOSS).await?;
    newer.works().await?;
    assert!(!writer.is_ready().await?);
    hub.annotate(ACCEPT_DATA_LOSS, &hub.text("/status/timeline/id").await?).await?;
    writer.works().await?;

    // What was accepted once does not cover the next time.
    etcd.restore(&snapshot, flags).await?;
    newer.not_ready("DataLost").await?;
    deleted.revoked(&of_deleted).await
}

#[tokio::test]
async fn a_restore_between_two_health_checks_revokes_again_and_is_never_a_false_ready() -> Result<()>
{
    a_restore_is_noticed(&[], false).await
}

#[tokio::test]
async fn a_restore_with_a_raised_revision_is_noticed_after_the_operator_was_away() -> Result<()> {
    a_restore_is_noticed(&BUMP, true).await
}

#[tokio::test]
async fn a_restore_is_noticed_by_a_cluster_that_is_applied_anew() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, mutual().start().await?);
    let hub = scene.issuing_hub(&etcd).await?;
    let tenant = scene.tenant(&hub, "app", tls_mode()).await?;
    let old = tenant.access().await?;
    old.put(&tenant.key("key"), "saved").await?;
    let snapshot = etcd.snapshot().await?;
    for object in [&*tenant, &*hub] {
        object.delete().await?;
        object.gone().await?;
    }

    etcd.restore(&snapshot, &[]).await?;
    old.get(&tenant.key("key")).await.context("the restore must bring the account back")?;
    let hub = scene.issuing_hub(&etcd).await?;
    old.ensure_denied(&tenant.key("key")).await?;
    let new = scene.tenant(&hub, "app", tls_mode()).await?.ensure_works().await?;
    assert_eq!(new.get(&tenant.key("key")).await?.as_deref(), Some("saved"));
    old.ensure_denied(&tenant.key("key")).await
}

#[tokio::test]
async fn a_restored_source_does_not_take_back_the_tenants_that_left() -> Result<()> {
    let moving = Moving::start().await?;
    let Moving { scene, source, target, .. } = &moving;
    let (stays, rests) =
        (moving.tenant("stays", json!({})).await?, moving.tenant("rests", json!({})).await?);
    let old = [stays.access().await?, rests.access().await?];
    let snapshot = source.etcd.snapshot().await?;
    for tenant in [&stays, &rests] {
        moving.migrate(tenant, json!({})).await?.ready().await?;
        tenant.works().await?.put(&tenant.key("key"), "after the move").await?;
    }
    rests.delete().await?;
    rests.gone().await?;

    source.etcd.restore(&snapshot, &[]).await?;
    for (tenant, old) in [&stays, &rests].into_iter().zip(old) {
        tenant.revoked(&old).await?;
        let is_moved = async || {
            let record = tenant.record(&source.etcd).await?.context("no record")?;
            ensure!(record["state"] == "Moved", "{record}");
            Ok(())
        };
        source.cluster.eventually("the record to point to the target", is_moved).await?;
    }
    scene.operator.kill();
    lose_objects(&[&stays]).await?;
    scene.operator.restart()?;
    for name in ["stays", "rests"] {
        let tenant = moving.tenant(name, json!({})).await?;
        assert_eq!(tenant.field("/status/cluster").await?, target.cluster.reference());
        let value = tenant.works().await?.get(&tenant.key("key")).await?;
        assert_eq!(value.as_deref(), Some("after the move"));
    }
    Ok(())
}

#[tokio::test]
async fn a_clone_neither_captures_nor_serves_the_originals_tenants() -> Result<()> {
    let moving = Moving::start().await?;
    let Moving { scene, target, .. } = &moving;
    let tenant = moving.tenant("app", json!({})).await?;
    let migration = moving.migrate(&tenant, json!({})).await?;
    migration.ready().await?;
    let access = tenant.works().await?;
    let mut clone = Etcd::builder().server_ca(&target.etcd.server_ca).start().await?;
    clone.clone_from_snapshot(&target.etcd.snapshot().await?).await?;
    access.put(&tenant.key("key"), "only on the original").await?;
    let on_clone = access.clone().at(clone.endpoints());
    on_clone.get(&tenant.key("key")).await.context("the clone must have the account")?;

    let drill = scene.apply_cluster("drill", &clone.root(), json!({})).await?;
    drill.ready().await?;
    on_clone.ensure_denied(&tenant.key("key")).await?;
    assert_eq!(tenant.ensure_works().await?, access);

    scene.operator.kill();
    lose_objects(&[&tenant, &migration, &target.cluster]).await?;
    scene.operator.restart()?;
    scene.apply_tenant(&moving.source.cluster, "app", json!({})).await?;
    tenant.not_ready_saying("ClusterNotFound", &["spare"]).await?;
    assert_eq!(tenant.field("/status/cluster").await?, Value::Null);
    scene.apply_cluster("spare", &target.etcd.root(), json!({})).await?;
    let value = tenant.works().await?.get(&tenant.key("key")).await?;
    assert_eq!(value.as_deref(), Some("only on the original"));
    Ok(())
}

#[tokio::test]
async fn two_clusters_on_one_restored_etcd_lock_out_none_of_each_others_tenants() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().members(3).start().await?);
    let (hub, twin) =
        (scene.hub(&etcd).await?, scene.apply_cluster("twin", &etcd.root(), json!({})).await?);
    let tenants =
        [scene.tenant(&hub, "one", json!({})).await?, scene.tenant(&twin, "two", json!({})).await?];
    let timeline = hub.text("/status/timeline/id").await?;

    // Neither a restart nor an election is a rollback.
    etcd.stop();
    etcd.start().await?;
    scene.tenant(&hub, "three", json!({})).await?;
    assert_eq!(hub.text("/status/timeline/id").await?, timeline);

    etcd.restore(&etcd.snapshot().await?, &BUMP).await?;
    for tenant in &tenants {
        tenant.wait_event("RolledBack").await?;
        tenant.works().await?;
    }
    let timeline = hub.text("/status/timeline/id").await?;
    twin.wait_field("/status/timeline/id", json!(timeline)).await?;
    hub.throughout(A_RESYNC, "nobody is locked out", async || {
        for cluster in [&hub, &twin] {
            ensure!(cluster.text("/status/timeline/id").await? == timeline);
            ensure!(cluster.events().await?.iter().all(|event| event.reason != "LockedOut"));
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_wiped_etcd_is_no_new_start_just_because_its_cluster_was_applied_anew() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().start().await?);
    let hub = scene.hub(&etcd).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    scene.operator.kill();
    etcd.wipe().await?;
    lose_objects(&[&hub]).await?;
    scene.operator.restart()?;
    scene.hub(&etcd).await?;
    follow_advice(&tenant, "DataLost", ACCEPT_DATA_LOSS).await?;
    tenant.works().await.map(drop)
}

#[tokio::test]
async fn a_later_snapshot_after_a_wrong_one_revives_no_certificate_even_in_a_full_etcd()
-> Result<()> {
    let (scene, etcd) = (Scene::start().await?, mutual().start().await?);
    let hub = scene.issuing_hub(&etcd).await?;
    let tenant = scene.tenant(&hub, "app", tls_mode()).await?;
    let wrong = etcd.snapshot().await?;
    let deleted = scene.tenant(&hub, "deleted", tls_mode()).await?;
    for _ in 0..20 {
        etcd.root().put("neighbour", "").await?;
    }
    rotate(&tenant, "1").await?;
    raise_no_space(&etcd).await?;
    let right = etcd.snapshot().await?;
    etcd.ctl(&["alarm", "disarm"]).await?;
    tenant.works().await?;
    let (revoked, of_deleted) = (rotate(&tenant, "2").await?, deleted.access().await?);
    deleted.delete().await?;
    deleted.gone().await?;
    let published = tenant.access().await?;

    etcd.restore(&wrong, &[]).await?;
    hub.wait_event("RolledBack").await?;
    let timeline = hub.field("/status/timeline/id").await?;
    tenant.wait_field("/status/lastSeen/timeline", timeline).await?;
    etcd.restore(&right, &[]).await?;
    hub.not_ready_saying("AlarmActive", &["gone back in time"]).await?;
    assert!(of_deleted.get(&deleted.key("key")).await.is_err());
    etcd.ctl(&["alarm", "disarm"]).await?;
    tenant.revoked(&revoked).await?;
    let read = async || published.get(&tenant.key("key")).await;
    tenant.eventually("the published credentials to work", read).await.map(drop)
}

#[tokio::test]
async fn tenants_that_are_applied_anew_ask_the_other_etcds_what_a_restored_one_forgot() -> Result<()>
{
    let moving = Moving::start().await?;
    let Moving { scene, source, target, .. } = &moving;
    let left = moving.tenant("left", json!({})).await?;
    let came = scene.tenant(&target.cluster, "came", json!({})).await?;
    came.access().await?.put(&came.key("key"), "precious").await?;
    let snapshot = source.etcd.snapshot().await?;
    moving.migrate(&left, json!({})).await?.ready().await?;
    migrate(&came, "in", &target.cluster, &source.cluster, json!({})).await?.ready().await?;
    for tenant in [&left, &came] {
        tenant.delete().await?;
        tenant.gone().await?;
    }

    target.etcd.stop();
    target.cluster.not_ready("Unreachable").await?;
    source.etcd.restore(&snapshot, &[]).await?;
    source.cluster.wait_event("LockedOut").await?;
    scene.apply_tenant(&source.cluster, "left", json!({})).await?;
    left.not_ready_saying("ClusterNotReady", &["spare", ACCEPT_DATA_LOSS]).await?;
    let timeline = source.cluster.text("/status/timeline/id").await?;
    source.cluster.annotate(ACCEPT_DATA_LOSS, &timeline).await?;
    left.throughout(A_RESYNC, "the cluster's owner cannot decide for it", async || {
        ensure!(!left.is_ready().await?);
        Ok(())
    })
    .await?;
    target.etcd.start().await?;
    left.ready().await?;
    assert_eq!(left.field("/status/cluster").await?, target.cluster.reference());

    scene.apply_tenant(&source.cluster, "came", json!({})).await?;
    follow_advice(&came, "DataLost", RECOVER_FROM).await?;
    assert_eq!(came.works().await?.get(&came.key("key")).await?.as_deref(), Some("precious"));
    Ok(())
}

#[tokio::test]
async fn a_first_secret_counts_as_use_even_if_the_status_never_said_ready() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().start().await?);
    let hub = scene.hub(&etcd).await?;
    hub.ready().await?;
    let snapshot = etcd.snapshot().await?;
    let used = scene.tenant(&hub, "used", json!({})).await?;
    let unused = scene.tenant(&hub, "unused", json!({})).await?;
    used.access().await?.put(&used.key("key"), "lost").await?;

    // As if the operator had died in each tenant's first pass: after the Secret, and before it.
    scene.operator.kill();
    for tenant in [&used, &unused] {
        let status = tenant.field("/status").await?;
        let mut early = json!({
            "cluster": status["cluster"], "role": status["role"], "lastSeen": status["lastSeen"],
        });
        early["lastSeen"]["recordRevision"] = json!(0);
        early["lastSeen"]["keyRevision"] = Value::Null;
        let patch = json!([{"op": "replace", "path": "/status", "value": early}]).to_string();
        let object = ["--namespace", &tenant.namespace, "patch", "etcdtenant", &tenant.name];
        let how = ["--subresource=status", "--type=json", "--patch", &patch];
        hub.kube().kubectl(&[&object[..], &how].concat()).await?;
    }
    let secret = ["--namespace", &unused.namespace, "delete", "secret", "unused-etcd"];
    hub.kube().kubectl(&secret).await?;
    etcd.restore(&snapshot, &[]).await?;
    scene.operator.restart()?;

    follow_advice(&used, "DataLost", ACCEPT_DATA_LOSS).await?;
    used.works().await?;
    unused.works().await.map(drop)
}

#[tokio::test]
async fn a_deleted_record_is_no_rollback_and_each_time_has_to_be_accepted() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let hub = scene.hub(etcd).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    let (record, role) = (format!("_etcdetcetc/tenants/{}", tenant.identity()), tenant.identity());
    for _ in 0..2 {
        scene.operator.kill();
        for command in
            [&["del", &record][..], &["user", "delete", &role], &["role", "delete", &role]]
        {
            etcd.ctl(command).await?;
        }
        scene.operator.restart()?;
        tenant.not_ready("DataLost").await?;
        follow_advice(&tenant, "DataLost", ACCEPT_DATA_LOSS).await?;
        tenant.works().await?;
    }
    assert_eq!(hub.field("/status/timeline/rollback").await?, Value::Null);
    Ok(())
}
