//! A drain empties a cluster, and names what it cannot move.

use std::cell::Cell;

use etcd_client::GetOptions;
use futures::future::try_join_all;

use super::*;

async fn migrations_of(drain: &Object) -> Result<Vec<Value>> {
    let mut all = drain.kube().list(API_VERSION, "EtcdTenantMigration", "").await?;
    all.retain(|it| it["metadata"]["labels"]["etcdetcetc.io/drain"] == *drain.name);
    Ok(all)
}

#[tokio::test]
async fn a_hundred_tenants_under_load_leave_an_old_etcd_for_two_new_ones_with_no_failed_call()
-> Result<()> {
    let scene = Scene::with(|it| it.set("--resync-interval", "1m")).await?;
    let etcds = try_join_all(
        [Version::V3_5, Version::V3_7, Version::V3_7]
            .map(|it| roomy_etcd().version(it).steady_leader().start()),
    )
    .await?;
    let mut clusters = Vec::new();
    for (name, etcd) in ["old", "new-a", "new-b"].into_iter().zip(&etcds) {
        clusters.push(
            scene
                .apply_cluster(name, &etcd.root(), json!({"gatewayRef": {"name": "main"}}))
                .await?,
        );
        clusters[clusters.len() - 1].ready().await?;
    }
    let (old, _gateway) = (&clusters[0], scene.gateway_for(&clusters[0]).await?);
    label(old, "gold").await?;
    let tenants = try_join_all(
        (0..100).map(async |it| apply_placed(&scene, &format!("t{it}"), json!({})).await),
    )
    .await?;
    let mut clients = Vec::new();
    for (number, tenant) in tenants.iter().enumerate() {
        tenant.ready().await?;
        clients.push(through(&tenant.access().await?, number % 2).connect().await?);
    }
    try_join_all(clusters.iter().map(|it| label(it, "gold"))).await?;

    let is_over = Cell::new(false);
    let write = async |mut client: etcd_client::Client| {
        let mut watch = client.watch("count", None).await?;
        watch.message().await?;
        for version in 1..=900 {
            let revision = client
                .put("count", version.to_string(), None)
                .await?
                .header()
                .map(|it| it.revision());
            let told = watch.message().await?.context("the watch has ended")?;
            let told = Vec::from_iter(
                told.events()
                    .iter()
                    .flat_map(|it| it.kv())
                    .map(|it| (it.version(), Some(it.mod_revision()))),
            );
            ensure!(told == [(version, revision)], "version {version} was seen as {told:?}");
            if is_over.get() {
                return Ok(client.get("", Some(GetOptions::new().with_prefix())).await?.count());
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        anyhow::bail!("the drain takes too long")
    };
    let retire = async {
        let drain = apply_drain(old, json!({})).await?;
        for moved in (10..=100).step_by(10) {
            drain
                .eventually("more moves", async || {
                    (drain.field("/status/moved").await?.as_i64() >= Some(moved))
                        .then_some(())
                        .context("too few")
                })
                .await?;
            let running = migrations_of(&drain)
                .await?
                .iter()
                .filter(|it| {
                    !["CuttingOver", "Completed"].map(Value::from).contains(&it["status"]["phase"])
                })
                .count();
            // Those that are held up make room for others, up to twice the parallelism.
            ensure!(running <= 8, "{running} run at once");
        }
        drain.ready().await?;
        old.delete().await?;
        old.gone().await?;
        etcds[0].stop();
        is_over.set(true);
        Ok(drain)
    };
    let (counts, drain) = tokio::try_join!(try_join_all(clients.into_iter().map(write)), retire)?;
    assert_eq!(counts, [1; 100]);
    let shares = try_join_all(clusters[1..].iter().map(|it| tenants_on(&scene, it))).await?;
    assert!(shares.iter().all(|it| (45..=55).contains(&it.len())), "{shares:?}");
    assert_eq!((drain.field("/status/total").await?, drain.is_ready().await?), (json!(100), true));
    drain.delete().await?;
    drain.gone().await?;
    assert_eq!(migrations_of(&drain).await?, [Value::Null; 0]);
    Ok(())
}

#[tokio::test]
async fn direct_tenants_are_staged_a_refused_one_blocks_no_other_and_deleting_the_drain_stops_it()
-> Result<()> {
    let moving = Moving::start().await?;
    let (scene, hub, spare) = (&moving.scene, &moving.source.cluster, &moving.target.cluster);
    let (stuck, app) =
        (moving.tenant("a-stuck", json!({})).await?, moving.tenant("app", json!({})).await?);
    moving.target.etcd.root().put(&stuck.key("foreign"), "").await?;
    let load = moving.load(&app);
    label(hub, "gold").await?;

    let drain = apply_drain(hub, json!({"directTenants": "Skip", "parallelism": 1})).await?;
    drain.not_ready_saying("TenantsBlocked", &["directTenants"]).await?;
    let new = apply_placed(scene, "new", json!({})).await?;
    new.not_ready_saying("Unschedulable", &["hub is being drained"]).await?;
    drain
        .patch_spec(
            json!({"directTenants": "Stage", "targetSelector": {"matchLabels": {"tier": "tin"}}}),
        )
        .await?;
    drain.not_ready_saying("TenantsBlocked", &["no EtcdCluster matches"]).await?;
    label(spare, "tin").await?;
    drain.not_ready("AwaitingCutover").await?;
    drain.delete().await?;
    drain.gone().await?;
    moving.target.ensure_no_trace_of(&app).await?;
    new.ready().await?;
    new.delete().await?;
    load.goes_on().await?;

    let drain = apply_drain(hub, json!({"parallelism": 1})).await?;
    let staged = drain
        .eventually("a staged migration", async || drain.text("/status/staged/0").await)
        .await?;
    let staged = scene.kube.object(API_VERSION, "EtcdTenantMigration", "", &staged);
    scene.operator.kill();
    cut_over(&staged).await?;
    scene.operator.restart()?;
    moving.ensure_arrives(&staged, &app, load).await?;
    drain.not_ready_saying("TenantsBlocked", &["a-stuck", "TargetNotEmpty"]).await?;
    drain.patch_spec(json!({"directTenants": "Move"})).await?;
    // No staged migration of it is left then.
    drain.not_ready("TenantsBlocked").await?;
    delete_prefix(&moving.target.etcd.root(), &stuck.prefix()).await?;
    drain.ready().await?;
    assert_eq!(
        (drain.field("/status/moved").await?, tenants_on(scene, spare).await?.len()),
        (json!(2), 2)
    );
    Ok(())
}

#[tokio::test]
async fn it_names_a_forgotten_migration_and_retained_keys_and_outlasts_its_cluster() -> Result<()> {
    let moving = Moving::start().await?;
    let (hub, spare) = (&moving.source.cluster, &moving.target.cluster);
    let (app, gone) =
        (moving.tenant("app", json!({})).await?, moving.tenant("gone", json!({})).await?);
    gone.access().await?.put(&gone.key("kept"), "").await?;
    gone.delete().await?;
    hub.wait_field("/status/leftovers/retained/keys", json!(1)).await?;
    let forgotten = moving.sync(&app, json!({})).await?;
    let drain = apply_drain(hub, json!({"directTenants": "Move"})).await?;
    drain.not_ready_saying("TenantsBlocked", &[&forgotten.name, "spec.cutover"]).await?;
    assert_eq!(drain.field("/status/blockedTenants/0/reason").await?, "AlreadyMigrating");

    forgotten.annotate(PAUSED, "true").await?;
    forgotten.wait_condition("Paused", "True").await?;
    cut_over(&forgotten).await?;
    drain.not_ready_saying("TenantsBlocked", &[&forgotten.name, "is paused"]).await?;

    drain.annotate(PAUSED, "true").await?;
    drain.wait_condition("Paused", "True").await?;
    forgotten.delete().await?;
    forgotten.patch(json!({"metadata": {"annotations": {PAUSED: null}}})).await?;
    forgotten.gone().await?;
    app.works().await?;
    assert_eq!(migrations_of(&drain).await?, [Value::Null; 0]);
    drain.patch(json!({"metadata": {"annotations": {PAUSED: null}}})).await?;
    assert!(drain.ready().await?.says(&["1 retained or orphaned keys"]));
    let token = hub.text("/status/leftovers/largest/0/token").await?;
    hub.annotate("etcdetcetc.io/purge", &token).await?;
    let has_noticed = async || {
        let ready = drain.ready().await?;
        ensure!(!ready.message.contains("retained"), "{}", ready.message);
        Ok(())
    };
    drain.eventually("the purge to show", has_noticed).await?;

    // The cluster goes while the drain cannot see its last tenant leave.
    drain.patch_spec(json!({"directTenants": "Skip"})).await?;
    let last = moving.tenant("last", json!({})).await?;
    drain.not_ready("TenantsBlocked").await?;
    drain.annotate(PAUSED, "true").await?;
    drain.wait_condition("Paused", "True").await?;
    hub.delete().await?;
    migrate(&last, "last", hub, spare, json!({})).await?.ready().await?;
    hub.gone().await?;
    drain.patch(json!({"metadata": {"annotations": {PAUSED: null}}})).await?;
    drain.ready().await?;
    assert_eq!(drain.field("/status/blocked").await?, 0);
    Ok(())
}
