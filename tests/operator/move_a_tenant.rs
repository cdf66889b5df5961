//! A platform team moves a tenant to another etcd while it keeps writing.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering},
    time::Instant,
};

use etcd_client::{
    Compare, CompareOp, EventType, GetOptions, LeaseTimeToLiveOptions, PutOptions, Txn, TxnOp,
    WatchOptions,
};
use futures::{StreamExt, TryStreamExt, stream};
use testbed::{Faults, wait::PATIENCE};

use crate::support::*;

#[tokio::test]
async fn every_write_arrives_and_the_two_etcds_are_never_writable_at_once() -> Result<()> {
    // The tenant's reconciler looks for drift all the time, and must never take the fence for it.
    let scene = Scene::with(|operator| operator.set("--resync-interval", "100ms")).await?;
    let moving = Moving::on(scene, [Etcd::builder(), Etcd::builder()], Faults::new(), None).await?;
    let tenant = moving.tenant("app", json!({})).await?;
    moving.source.fill(&tenant.key("old/"), 1000, 100).await?;
    let (before, load) = (tenant.access().await?, moving.load(&tenant));
    let after = before.clone().at(moving.target.etcd.endpoints());
    let after = Access { ca: moving.target.etcd.root().ca, ..after };
    let mut on_source = before.connect().await?;
    load.goes_on().await?;

    let migration = moving.migrate(&tenant, json!({})).await?;
    let key = tenant.key("either");
    let deadline = Instant::now() + PATIENCE;
    while after.put(&key, "target").await.is_err() {
        ensure!(Instant::now() < deadline, "{:#}", migration.get().await?);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert!(on_source.put(key.as_str(), "source", None).await.is_err(), "both took a write");

    let history = moving.ensure_arrives(&migration, &tenant, load).await?;
    assert!(history.changes.iter().any(|change| change.endpoint == before.endpoints[0]));
    assert_eq!(tenant.access().await?, after, "the password stays");
    assert_eq!(tenant.config_map().data().await?["prefix"], tenant.prefix());
    for side in [&moving.source, &moving.target] {
        assert_eq!(side.etcd.root().list(&tenant.key("old/")).await?.len(), 1000);
    }
    let own = ["store", "store/timeline", &format!("tenants/{}", tenant.identity())];
    let own = own.map(|name| format!("_etcdetcetc/{name}"));
    assert_eq!(keys(&moving.target.etcd.root().list("_etcdetcetc/").await?), own);

    let status = migration.field("/status").await?;
    assert_eq!((&status["phase"], &status["lagRevisions"]), (&json!("Completed"), &json!(0)));
    assert!(
        status["keys"] == status["totalKeys"] && status["keys"].as_i64() > Some(1000),
        "{status}"
    );
    assert!(
        status["bytes"].as_i64() > Some(100_000) && status["pauseMilliseconds"].is_i64(),
        "{status}"
    );
    let table = moving.scene.kube.kubectl(&["get", "etcdtm", &migration.name]).await?;
    assert!(table.contains("Completed") && table.contains("LAG"), "{table}");
    for reason in ["Copying", "Syncing", "Ready"] {
        migration.wait_event(reason).await?;
    }
    assert!(tenant.events().await?.iter().all(|event| event.reason != "DriftRepaired"));

    let listener = Listener::of(&moving.scene.operator).await?;
    let phase = format!(r#"migration_phase{{name="{}",phase="Completed"}}"#, migration.name);
    listener.wait_metric(&phase, |value| value == 1.0).await?;
    listener
        .wait_metric(&format!(r#"migration_copied_keys{{name="{}"}}"#, migration.name), |keys| {
            keys > 1000.0
        })
        .await?;
    moving.source.cluster.wait_field("/status/tenants", json!(0)).await?;
    moving.target.cluster.wait_field("/status/tenants", json!(1)).await
}

#[tokio::test]
async fn a_resumed_watch_misses_nothing_and_a_stale_swap_fails_beside_a_busy_neighbour()
-> Result<()> {
    const NEIGHBOURS_PAUSE: Duration = Duration::from_millis(5);
    let moving = Moving::start().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    moving.source.raise(3000).await?;
    let (before, swapped) = (tenant.access().await?, tenant.key("swapped"));
    before.put(&swapped, "old").await?;
    let stale = moving.source.etcd.revision().await?;
    before.put(&swapped, "new").await?;

    let (is_done, began) = (AtomicBool::new(false), Instant::now());
    let neighbour = async {
        let (mut client, mut count) = (moving.source.etcd.root().connect().await?, 0);
        while !is_done.load(Ordering::Relaxed) && began.elapsed() < PATIENCE * 2 {
            count += client.put("neighbour", "", None).await.map_or(0, |_| 1);
            tokio::time::sleep(NEIGHBOURS_PAUSE).await;
        }
        anyhow::Ok(f64::from(count) / began.elapsed().as_secs_f64())
    };
    let story = async {
        let migration = moving.sync(&tenant, json!({"reconnectWindow": "40s"})).await?;
        let (seen_until, load) = (moving.source.etcd.revision().await?, moving.load(&tenant));
        load.goes_on().await?;
        // Changes made while the operator is away are replayed, and not just summed up.
        moving.scene.operator.kill();
        load.goes_on().await?;
        moving.scene.operator.restart()?;
        cut_over(&migration).await?;
        let history = moving.ensure_arrives(&migration, &tenant, load).await?;
        is_done.store(true, Ordering::Relaxed);
        anyhow::Ok((seen_until, history))
    };
    let (rate, (seen_until, history)) = tokio::try_join!(neighbour, story)?;
    let lead = moving.target.etcd.revision().await? - moving.source.etcd.revision().await?;
    assert!(lead as f64 >= rate * 10.0, "{lead} ahead of {rate} a second");

    // Each change, with the last revision at which a watch from before it sees it on the target.
    let mut client = tenant.access().await?.connect().await?;
    let options = WatchOptions::new().with_prefix().with_start_revision(seen_until + 1);
    let mut watch = client.watch(tenant.prefix(), Some(options)).await?;
    let end =
        client.put(tenant.key("end"), "", None).await?.header().context("no header")?.revision();
    let mut seen = BTreeMap::new();
    while seen.values().max() != Some(&end) {
        let reply =
            tokio::time::timeout(PATIENCE, watch.message()).await??.context("the watch ended")?;
        for event in reply.events() {
            let kv = event.kv().context("no key")?;
            let value = (event.event_type() == EventType::Put)
                .then(|| String::from_utf8_lossy(kv.value()).into_owned());
            seen.insert((kv.key_str()?.to_owned(), value), kv.mod_revision());
        }
    }
    for change in &history.changes {
        let revision = seen.get(&(change.key.clone(), change.value.clone()));
        assert!(revision >= Some(&change.revision), "{change:?} is at {revision:?}");
    }

    let swap =
        Txn::new().when([Compare::mod_revision(swapped.as_str(), CompareOp::Less, stale + 1)]);
    assert!(
        !client.txn(swap.and_then([TxnOp::put(swapped.as_str(), "lost", None)])).await?.succeeded()
    );
    Ok(())
}

#[tokio::test]
async fn a_tls_tenant_goes_from_3_4_to_3_6_and_gets_a_certificate_from_the_new_ca() -> Result<()> {
    let mutual = Etcd::builder().clients(Clients::MutualTls);
    let moving = Moving::between(mutual.clone().version(Version::V3_4), mutual).await?;
    let tenant = moving.tenant("app", tls_mode()).await?;
    let (old, load) = (tenant.access().await?, moving.load(&tenant));
    let migration = moving.sync(&tenant, json!({})).await?;
    moving.source.etcd.root().put("neighbours/key", "stays behind").await?;
    tenant.annotate(ROTATE, "midway").await?;
    cut_over(&migration).await?;

    moving.ensure_arrives(&migration, &tenant, load).await?;
    assert_ne!(tenant.access().await?.identity, old.identity);
    tenant.wait_field("/status/rotation", json!("midway")).await?;
    old.ensure_denied(&tenant.key("key")).await?;
    assert_eq!(moving.target.etcd.root().get("neighbours/key").await?, None);
    Ok(())
}

#[tokio::test]
async fn leases_keep_their_id_ttl_keys_and_order_and_still_expire() -> Result<()> {
    let moving = Moving::start().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let mut client = tenant.access().await?.connect().await?;
    let mut hold = async |name: &str, ttl| {
        let id = client.lease_grant(ttl, None).await?.id();
        client.put(tenant.key(name), "", Some(PutOptions::new().with_lease(id))).await?;
        anyhow::Ok(id)
    };
    // Against the order of their names, and both before and after the copy.
    let mut leases = vec![hold("lock/d", 600).await?, hold("lock/c", 700).await?];
    let heartbeat = hold("heartbeat", 10).await?;
    let beat = async || {
        moving
            .source
            .etcd
            .root()
            .call(async |client| client.lease_keep_alive(heartbeat).await.map(drop))
            .await
    };
    let load = moving.load(&tenant);
    let migration = moving.migrate(&tenant, json!({"cutover": "Manual"})).await?;
    migration
        .eventually("Synced", async || {
            beat().await?;
            ensure!(migration.condition("Synced").await?.status == "True");
            Ok(())
        })
        .await?;
    leases.extend([hold("lock/b", 800).await?, hold("lock/a", 900).await?]);
    hold("doomed", 6).await?;

    let copy = moving.target.etcd.root();
    migration
        .throughout(Duration::from_secs(11), "the copy outlasts its TTL", async || {
            beat().await?;
            copy.get(&tenant.key("heartbeat")).await?.map(drop).context("it expired")
        })
        .await?;
    cut_over(&migration).await?;
    migration
        .eventually("the move", async || {
            beat().await?;
            migration.is_ready().await?.then_some(()).context("not yet")
        })
        .await?;
    assert!(copy.get(&tenant.key("heartbeat")).await?.is_some());
    moving.ensure_arrives(&migration, &tenant, load).await?;

    let mut client = tenant.access().await?.connect().await?;
    let mut waiters =
        client.get(tenant.key("lock/"), Some(GetOptions::new().with_prefix())).await?.take_kvs();
    waiters.reverse();
    assert!(waiters.is_sorted_by(|a, b| a.create_revision() < b.create_revision()), "{waiters:?}");
    assert_eq!(waiters.iter().map(|kv| kv.lease()).collect::<Vec<_>>(), leases);
    for (waiter, ttl) in waiters.iter().zip([600, 700, 800, 900]) {
        let terms = client
            .lease_time_to_live(waiter.lease(), Some(LeaseTimeToLiveOptions::new().with_keys()))
            .await?;
        assert_eq!((terms.granted_ttl(), terms.keys()), (ttl, &[waiter.key().to_vec()][..]));
    }
    assert_eq!(copy.get(&tenant.key("doomed")).await?, None);
    eventually("the heartbeat to expire", async || {
        ensure!(copy.get(&tenant.key("heartbeat")).await?.is_none(), "it is still there");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn odd_keys_the_largest_values_and_an_empty_tenant_arrive_at_a_target_with_lower_limits()
-> Result<()> {
    let moving = Moving::between(Etcd::builder(), Etcd::builder().flag("--max-txn-ops=10")).await?;
    let (tenant, empty) =
        (moving.tenant("app", json!({})).await?, moving.tenant("empty", json!({})).await?);
    moving.source.fill(&tenant.key("many/"), 500, 10).await?;
    let mut client = tenant.access().await?.connect().await?;
    let key = |suffix: &[u8]| [tenant.prefix().as_bytes(), suffix].concat();
    for suffix in [&b""[..], b"\0", b"\xff\xfe", b"a\nb"] {
        client.put(key(suffix), [suffix, b"\0\xff"].concat(), None).await?;
    }
    let mut put_largest = async |name: &[u8]| {
        for size in (1_572_000..=1_572_864).rev().step_by(32) {
            if client.put(key(name), vec![7; size], None).await.is_ok() {
                return Ok(());
            }
        }
        anyhow::bail!("etcd takes no value near its limit")
    };
    put_largest(b"large-copied").await?;
    let migration = moving.sync(&tenant, json!({"revisions": "Reset"})).await?;
    put_largest(b"large-followed").await?;
    client
        .delete(tenant.key("many/1"), Some(etcd_client::DeleteOptions::new().with_prefix()))
        .await?;
    cut_over(&migration).await?;
    migration.ready().await?;

    let contents = async |side: &Side| {
        let mut reader =
            side.etcd.root().connect().await?.kv_client().max_decoding_message_size(usize::MAX);
        let kvs =
            reader.get(tenant.prefix(), Some(GetOptions::new().with_prefix())).await?.take_kvs();
        anyhow::Ok(kvs.into_iter().map(|kv| kv.into_key_value()).collect::<Vec<_>>())
    };
    let copied = contents(&moving.target).await?;
    assert!(copied.len() == 500 - 111 + 6 && copied == contents(&moving.source).await?);
    assert!(moving.target.etcd.revision().await? < 200, "Reset raises nothing");

    moving.migrate(&empty, json!({})).await?.ready().await?;
    assert_eq!(empty.ensure_works().await?.endpoints, moving.target.etcd.endpoints());
    Ok(())
}

/// Stops the operator and drops these objects, as the loss of a Kubernetes cluster does.
async fn lose(moving: &Moving, tenant: &Tenant, migrations: &[&Object]) -> Result<()> {
    moving.scene.operator.kill();
    lose_objects(&[migrations, &[tenant]].concat()).await?;
    tenant.secret().gone().await?;
    tenant.config_map().gone().await
}

#[tokio::test]
async fn the_tenant_stays_on_the_target_whatever_its_manifest_says() -> Result<()> {
    let moving = Moving::start().await?;
    let (_, spec) = moving.scene.own_password("from-git").await?;
    let tenant = moving.tenant("app", spec.clone()).await?;
    let migration = moving.migrate(&tenant, json!({})).await?;
    migration.ready().await?;
    let reference = tenant.wait_condition("ReferenceCurrent", "False").await?;
    assert!(reference.says(&["spare", "clusterRef"]), "{reference:?}");
    let access = moving.tenant("app", spec.clone()).await?.ensure_works().await?;
    access.put(&tenant.key("key"), "only on the target").await?;

    lose(&moving, &tenant, &[&migration]).await?;
    moving.scene.apply_tenant(&moving.source.cluster, "app", spec).await?;
    moving.migrate(&tenant, json!({"deleteSourceAfter": "0"})).await?;
    moving.scene.operator.restart()?;
    assert_eq!(tenant.works().await?, access);
    assert!(migration.ready().await?.says(&["moved"]));
    assert!(tenant.accounts(&moving.source.etcd).await?.is_empty());

    tenant.patch_spec(json!({"clusterRef": moving.target.cluster.reference()})).await?;
    tenant.ready().await?;
    assert!(tenant.condition("ReferenceCurrent").await.is_err());
    moving.source.cluster.delete().await?;
    moving.source.cluster.gone().await?;
    assert!(tenant.works().await?.get(&tenant.key("key")).await?.is_some());
    Ok(())
}

#[tokio::test]
async fn a_tenant_can_return_and_only_a_stale_copy_is_ever_deleted() -> Result<()> {
    let moving = Moving::start().await?;
    let (source, target) = (&moving.source, &moving.target);
    let tenant = moving.tenant("app", json!({})).await?;
    tenant.access().await?.put(&tenant.key("deleted-abroad"), "").await?;
    let load = moving.load(&tenant);
    let out = moving.migrate(&tenant, json!({"deleteSourceAfter": "1h"})).await?;
    assert!(out.ready().await?.says(&["will be deleted"]));
    target.etcd.ctl(&["del", &tenant.key("deleted-abroad")]).await?;

    // A return that is called off leaves the way to the target for old manifests.
    let called_off = migrate(
        &tenant,
        "called-off",
        &target.cluster,
        &source.cluster,
        json!({"cutover": "Manual"}),
    )
    .await?;
    called_off.wait_condition("Synced", "True").await?;
    assert_eq!(source.etcd.root().get(&tenant.key("deleted-abroad")).await?, None);
    called_off.delete().await?;
    called_off.gone().await?;
    assert_eq!(tenant.record(&source.etcd).await?.context("no record")?["to"]["name"], "spare");

    let back = migrate(
        &tenant,
        "back",
        &target.cluster,
        &source.cluster,
        json!({"deleteSourceAfter": "1s"}),
    )
    .await?;
    back.wait_field("/status/sourceKeysDeleted", json!(true)).await?;
    assert_eq!(target.etcd.root().list(&tenant.prefix()).await?, data([]));

    out.patch_spec(json!({"deleteSourceAfter": "0"})).await?;
    assert!(out.ready().await?.says(&["kept"]));
    moving.ensure_lives_on(source, &tenant, load).await?;

    // Applied again after a restore, the first migration must not run a second time.
    lose(&moving, &tenant, &[&out, &back]).await?;
    moving.scene.apply_tenant(&source.cluster, "app", json!({})).await?;
    moving.migrate(&tenant, json!({})).await?;
    moving.scene.operator.restart()?;
    out.not_ready_saying("WrongSource", &["already moved"]).await.map(drop)
}

#[tokio::test]
async fn a_chosen_prefix_and_a_read_only_quota_come_along() -> Result<()> {
    let moving = Moving::start().await?;
    let rules = json!({
        "tenantOverrides": [{"namespace": moving.scene.team, "name": "app", "prefix": "cilium/"}],
        "tenantQuota": {"bytes": "1Ki", "action": "ReadOnly"},
    });
    moving.source.cluster.patch_spec(rules.clone()).await?;
    let tenant = moving.tenant("app", json!({})).await?;
    moving.source.fill("cilium/", 2, 1024).await?;
    tenant.not_ready("QuotaExceeded").await?;

    let migration = moving.migrate(&tenant, json!({})).await?;
    migration.not_ready_saying("PrefixConflict", &["cilium/", "tenantOverrides"]).await?;
    moving.target.cluster.patch_spec(rules).await?;
    migration.not_ready_saying("TargetTooSmall", &["quota"]).await?;
    moving.target.cluster.patch_spec(json!({"tenantQuota": {"bytes": "1Mi"}})).await?;
    migration.ready().await?;
    assert_eq!(tenant.works().await?.list("cilium/").await?.len(), 2);
    Ok(())
}

#[tokio::test]
async fn a_tenant_that_never_stops_writing_still_gets_its_cutover() -> Result<()> {
    let moving = Moving::start().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let mut client = tenant.access().await?.connect().await?;
    let mut written = Data::new();
    let write_until_fenced = async {
        for count in 0..50_000 {
            let (key, value) = (tenant.key(&(count % 256).to_string()), count.to_string());
            if let Err(error) = client.put(key.as_str(), value.as_str(), None).await {
                return Ok(error.to_string());
            }
            written.insert(key, value);
        }
        anyhow::bail!("the writes were never stopped")
    };
    let migration = moving.migrate(&tenant, json!({"maxPause": "30s"})).await?;
    let (refusal, _) = tokio::try_join!(write_until_fenced, migration.ready())?;
    assert!(refusal.contains("permission denied") || refusal.contains("auth"), "{refusal}");
    assert_eq!(moving.target.etcd.root().list(&tenant.prefix()).await?, written);
    Ok(())
}

#[tokio::test]
async fn a_tenant_that_outruns_the_copy_is_told_so() -> Result<()> {
    let moving = Moving::start().await?;
    let tenant = moving.tenant("app", json!({})).await?;
    let (client, key) = (tenant.access().await?.connect().await?, tenant.key("hot"));
    let migration = moving.sync(&tenant, json!({"revisions": "Reset"})).await?;
    // The source takes many changes of one key at once, and the target one by one.
    let put = async |_| client.kv_client().put(key.as_str(), "", None).await.map(drop);
    let flood = stream::iter(0..500_000).map(put).buffer_unordered(32).try_collect::<()>();
    let told = migration.eventually("its lag to show", async || {
        let status = migration.field("/status").await?;
        ensure!(status["lagRevisions"].as_i64() > Some(0), "no lag");
        ensure!(status.to_string().contains("faster than it can be copied"), "no hint");
        Ok(())
    });
    tokio::select! {
        ended = flood => anyhow::bail!("the writes ended first: {ended:?}"),
        told = told => told,
    }
}

#[tokio::test]
async fn the_ninth_migration_waits_its_turn_and_synced_ones_write_nothing() -> Result<()> {
    let moving = Moving::tapped().await?;
    let mut running = Vec::new();
    for number in 0..8 {
        let tenant = moving.tenant(&format!("app-{number}"), json!({})).await?;
        running.push(moving.sync(&tenant, json!({"revisions": "Reset"})).await?);
    }
    let ninth = moving
        .migrate(&moving.tenant("last", json!({})).await?, json!({"revisions": "Reset"}))
        .await?;
    ninth.not_ready_saying("InProgress", &["queued"]).await?;

    ninth.explain(moving.faults.quiet_for(A_RESYNC).await).await?;
    running[0].delete().await?;
    ninth.ready().await.map(drop)
}

#[tokio::test]
async fn tenants_that_swap_clusters_take_turns_instead_of_outbidding_each_others_revisions()
-> Result<()> {
    let moving = Moving::start().await?;
    let (here, there) = (&moving.source.cluster, &moving.target.cluster);
    let out = moving.sync(&moving.tenant("app", json!({})).await?, json!({})).await?;
    let other = moving.scene.tenant(there, "other", json!({})).await?;
    let back = migrate(&other, "back", there, here, json!({"reconnectWindow": "1s"})).await?;
    back.not_ready_saying("InProgress", &["queued", &out.name]).await?;

    out.patch_spec(json!({"cutover": "Automatic"})).await?;
    out.ready().await?;
    back.ready().await.map(drop)
}
