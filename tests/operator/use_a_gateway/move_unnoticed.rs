//! A tenant moves between two etcds of one gateway, and its clients see nothing of it.

use etcd_client::{
    Client, Compare, CompareOp, GetOptions, LeaseTimeToLiveOptions, LockOptions, PutOptions, Txn,
    TxnOp, WatchOptions,
};
use testbed::{Faults, sandbox::Folder};
use tokio::task::JoinSet;

use crate::support::*;

async fn put(client: &mut Client, key: &str, value: &str) -> Result<i64> {
    Ok(client.put(key, value, None).await?.header().context("no header")?.revision())
}

#[tokio::test]
async fn keys_watches_lists_leases_and_locks_are_as_before_after_each_of_many_moves() -> Result<()>
{
    const MOVES: usize = 8;
    let shuttle = Shuttle::start().await?;
    shuttle.source.raise(5000).await?;
    let tenant = shuttle.tenant("app", json!({"deletionPolicy": "Delete"})).await?;
    let access = tenant.access().await?;
    let outputs =
        async || anyhow::Ok([tenant.secret().get().await?, tenant.config_map().get().await?]);
    let (published, mut client) = (outputs().await?, access.connect().await?);
    fill(&access, "old/", 300, 100).await?;
    let mut witness = Witness::start(&access, false).await?;
    let mut quiet = client.watch("quiet", None).await?;
    quiet.watch("future", Some(WatchOptions::new().with_start_revision(1 << 40))).await?;

    let (renewed, keyless) =
        (client.lease_grant(10, None).await?.id(), client.lease_grant(900, None).await?.id());
    client.put("old/renewed", "", Some(PutOptions::new().with_lease(renewed))).await?;
    let (mut keeper, mut renewals) = client.lease_keep_alive(renewed).await?;
    let mut tasks = JoinSet::from_iter([async move {
        for _ in 0..3000 {
            keeper.keep_alive().await?;
            ensure!(renewals.message().await?.context("the renewals have ended")?.ttl() == 10);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }]);
    // Their keys sort against the order in which they ask.
    let (mut waiters, mut leases) = (JoinSet::new(), vec![renewed, keyless]);
    for id in (1..=MOVES as i64 + 1).rev() {
        client.lease_grant(900, Some(etcd_client::LeaseGrantOptions::new().with_id(id))).await?;
        let mut waiter = through(&access, id as usize % 2).connect_patiently().await?;
        waiters.spawn(async move {
            waiter.lock("job", Some(LockOptions::new().with_lease(id))).await.map(|_| id)
        });
        eventually("its place", async || access.get(&format!("job/{id:x}")).await?.context("none"))
            .await?;
        leases.push(id);
    }

    let mut stored = Vec::new();
    for round in 0..MOVES {
        let holder = waiters.join_next().await.context("nobody waits")???;
        assert_eq!(Some(holder), leases.get(2).copied());
        let prepared = put(&mut client, "old/swapped", "before").await?;
        let (before, [_, to]) =
            (dump(&mut client, "old/").await?, shuttle.sides_of(&tenant).await?);
        let page = || GetOptions::new().with_range("old0").with_limit(200);
        let first = client.get("old/", Some(page())).await?;
        let (listed_at, revision) =
            (first.header().context("no header")?.revision(), to.etcd.revision().await?);
        put(&mut client, "old/swapped", "before").await?;
        let whole = client.get("old/", Some(page().with_limit(0).with_revision(listed_at))).await?;
        assert_eq!(format!("{:?}", whole.kvs()), before);
        let (latest, before) =
            (put(&mut client, "old/swapped", "latest").await?, dump(&mut client, "old/").await?);

        let migration = shuttle.move_over(&tenant, json!({"deleteSourceAfter": "0s"})).await?;
        // The first target is 5,000 revisions behind. The witness's writes count on both sides.
        let gained = to.etcd.revision().await? - revision;
        let now = client.get("quiet", None).await?.header().context("no header")?.revision();
        assert!(round > 0 || gained - (now - latest) < 2500, "{gained} for {}", now - latest);
        migration.wait_field("/status/sourceKeysDeleted", json!(true)).await?;
        witness.goes_on().await?;
        assert_eq!(dump(&mut client, "old/").await?, before);
        let rest = client
            .get([first.kvs()[199].key(), &[0]].concat(), Some(page().with_revision(listed_at)))
            .await?;
        assert_eq!(
            format!("{:?}", [first.kvs(), rest.kvs()].concat()),
            format!("{:?}", whole.kvs())
        );
        for (revision, succeeds) in [(prepared, false), (latest, true), (latest, false)] {
            let unchanged =
                [Compare::mod_revision("old/", CompareOp::Less, revision + 1).with_prefix()];
            let swap =
                Txn::new().when(unchanged).and_then([TxnOp::put("old/swapped", "after", None)]);
            assert_eq!(client.txn(swap).await?.succeeded(), succeeds);
        }

        let mut found = Vec::from_iter(client.leases().await?.leases().iter().map(|it| it.id()));
        found.retain(|id| !leases.contains(id));
        assert_eq!((found, client.leases().await?.leases().len()), (vec![], leases.len()));
        for (lease, ttl, keys) in
            [(keyless, 900, vec![]), (renewed, 10, vec![b"old/renewed".to_vec()])]
        {
            let info = client
                .lease_time_to_live(lease, Some(LeaseTimeToLiveOptions::new().with_keys()))
                .await?;
            assert_eq!((info.granted_ttl(), info.keys()), (ttl, &*keys));
        }
        let early = waiters.try_join_next();
        assert!(early.is_none(), "a waiter has ended with {early:?} in round {round}");
        client.lease_revoke(leases.remove(2)).await?;
        let (area, mut all) =
            (tenant.area(&to.etcd).await?, to.etcd.root().list("_etcdetcetc/gw/").await?);
        let changing = ["/w/", "/job/", "/meta/replicas/", &format!("{area}l/")];
        all.retain(|key, _| !changing.iter().any(|part| key.contains(part)));
        stored.push((
            all.len(),
            all.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>(),
        ));
        assert_eq!(shuttle.gates(&tenant).await?, ["Open"]);
    }
    assert!(
        stored.iter().all(|(keys, bytes)| *keys == stored[0].0 && *bytes < stored[0].1 * 101 / 100),
        "{stored:?}"
    );

    let woken = put(&mut client, "quiet", "").await?;
    let mut responses = Vec::new();
    for _ in 0..3 {
        responses.push(quiet.message().await?.context("the quiet watch has ended")?);
    }
    assert_eq!(responses[2].events()[0].kv().map(|kv| kv.mod_revision()), Some(woken));
    assert!(tasks.try_join_next().is_none() && outputs().await? == published);
    assert_eq!(
        tenant.events().await?.iter().find(|event| event.warning).map(|it| &it.reason),
        None
    );
    witness.finish().await?;

    tenant.delete().await?;
    tenant.gone().await?;
    assert!(
        tasks.join_next().await.context("no task")??.is_err(),
        "the stream has outlived its credentials"
    );
    for side in [&shuttle.source, &shuttle.target] {
        // A replica's report of its load has a key and a lease, until that load has faded.
        eventually("no trace to be left", async || {
            side.ensure_no_trace_of(&tenant).await?;
            let left = side.etcd.root().list("_etcdetcetc/gw/").await?;
            ensure!(left.is_empty(), "{left:?}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_quota_a_compaction_and_a_replaced_certificate_hold_after_a_move_that_was_first_given_up()
-> Result<()> {
    let scene = Scene::with(|it| it.set("--rotation-grace", "10m")).await?;
    let shuttle = Shuttle::behind(
        Moving::on(scene, [roomy_etcd(), roomy_etcd()], Faults::new(), None).await?,
    )
    .await?;
    for side in [&shuttle.source, &shuttle.target] {
        side.cluster
            .patch_spec(json!({"tenantQuota": {"bytes": 100, "action": "ReadOnly"}}))
            .await?;
    }
    let tenant = shuttle.tenant("app", tls_mode()).await?;
    let old = tenant.access().await?;
    let mut client = old.connect().await?;
    let (first, second) =
        (put(&mut client, "a", "").await?, put(&mut client, "a", &"x".repeat(80)).await?);
    client.compact(second, None).await?;
    let (kept, ended) =
        (client.lease_grant(900, None).await?.id(), client.lease_grant(900, None).await?.id());
    client.put("b", "", Some(PutOptions::new().with_lease(kept))).await?;
    let given_up = shuttle.sync(&tenant, json!({})).await?;
    given_up.delete().await?;
    given_up.gone().await?;
    shuttle.target.ensure_no_trace_of(&tenant).await?;
    assert_eq!(shuttle.target.etcd.root().list("_etcdetcetc/gw/").await?, Data::new());

    // While the operator is away, a lease ends on the source, and the copy of another runs out.
    let migration = shuttle.sync(&tenant, json!({})).await?;
    tenant.annotate(ROTATE, "1").await?;
    let new = tenant.works_without(&old).await?;
    shuttle.scene.operator.kill();
    client.lease_revoke(ended).await?;
    shuttle.source.compact().await?;
    let (before, copy) = (dump(&mut client, "").await?, tenant.area(&shuttle.target.etcd).await?);
    let mut root = shuttle.target.etcd.root().connect().await?;
    let lease = root.get(format!("{copy}k/b"), None).await?.kvs()[0].lease();
    root.lease_revoke(lease).await?;
    shuttle.scene.operator.restart()?;
    cut_over(&migration).await?;
    migration.ready().await?;

    assert_eq!(dump(&mut client, "").await?, before);
    assert_eq!(Vec::from_iter(client.leases().await?.leases().iter().map(|it| it.id())), [kept]);
    client.put("b", "", None).await?;
    assert_eq!(client.get("b", None).await?.kvs()[0].version(), 2);
    ensure_says(new.put("c", &"x".repeat(20)).await, NO_SPACE)?;
    ensure_says(client.compact(second, None).await, "has been compacted")?;
    // The first was compacted by the tenant, and the second on the source.
    for revision in [first, second] {
        ensure_says(
            client.get("a", Some(GetOptions::new().with_revision(revision))).await,
            "has been compacted",
        )?;
        let mut watch =
            client.watch("a", Some(WatchOptions::new().with_start_revision(revision))).await?;
        watch.message().await?;
        assert!(watch.message().await?.context("no answer")?.compact_revision() > revision);
    }
    Ok(())
}

#[tokio::test]
async fn a_tenant_is_restored_to_each_etcd_that_it_was_on_by_the_revisions_that_it_saw()
-> Result<()> {
    let folder = Folder::new("backups")?;
    let scene = Scene::with(|it| it.set("--backup-dir", &folder.file(""))).await?;
    let moving = Moving::on(scene, [roomy_etcd(), roomy_etcd()], Faults::new(), None).await?;
    let vault = Vault::folder(&folder.path().join("vault"));
    moving.scene.apply_store(&vault).await?;
    moving.target.raise(3000).await?;
    for side in [&moving.source, &moving.target] {
        side.cluster.patch_spec(backup_spec(json!({}))).await?;
        side.cluster.wait_condition("BackedUp", "True").await?;
    }
    let tenant = moving.tenant("app", json!({})).await?;
    let (key, lock) = (tenant.key("key"), tenant.key("lock"));
    let mut client = tenant.access().await?.connect().await?;
    let lease = client.lease_grant(900, None).await?.id();
    client.put(&*lock, "early", Some(PutOptions::new().with_lease(lease))).await?;
    let mut seen = vec![(put(&mut client, &key, "direct").await?, "direct")];

    let shuttle = Shuttle::behind(moving).await?;
    let hub = &shuttle.source.cluster;
    migrate(&tenant, "in", hub, hub, json!({})).await?.ready().await?;
    let access = tenant.access().await?;
    let mut client = access.connect().await?;
    client.put(&*lock, "late", Some(PutOptions::new().with_lease(lease))).await?;
    seen.push((put(&mut client, &key, "hub").await?, "hub"));
    let time = tenant.moment().await?;
    for value in ["spare", "hub again", "spare again"] {
        shuttle.move_over(&tenant, json!({"deleteSourceAfter": "0s"})).await?;
        seen.push((put(&mut client, &key, value).await?, value));
    }
    let (clone, undone) = (shuttle.tenant("clone", json!({})).await?, seen[4].1);
    clone.restore("clone", json!({"from": {"name": "app"}, "revision": seen[2].0})).await?;
    assert_eq!(clone.access().await?.get(&key).await?.as_deref(), Some("spare"));
    let undo = tenant.restore("time", json!({"time": time})).await?["undoRevision"].clone();
    assert_eq!(access.get(&key).await?.as_deref(), Some("hub"));
    seen.insert(0, (undo.as_i64().context("it cannot be undone")?, undone));
    for (revision, value) in seen {
        tenant.restore(&format!("at-{revision}"), json!({"revision": revision})).await?;
        // The lease is known to live, although it has had another ID on each etcd.
        assert_eq!(access.list("").await?, data([(&*key, value), (&lock, "late")]));
    }
    Ok(())
}
