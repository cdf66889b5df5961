//! An etcd's owner finds the keys that no tenant uses, and purges them.

use super::*;

#[tokio::test]
async fn retained_stale_and_orphaned_keys_are_counted_and_only_safe_ones_are_purged() -> Result<()>
{
    let moving = Moving::start().await?;
    let (scene, hub, etcd) = (&moving.scene, &moving.source.cluster, &moving.source.etcd);
    let mut tenants = Vec::new();
    for (name, keys) in [("gone", 3), ("moved", 2), ("lost", 1)] {
        tenants.push(moving.tenant(name, json!({})).await?);
        moving.source.fill(&tenants[tenants.len() - 1].prefix(), keys, 1000).await?;
    }
    let [gone, moved, lost] = &tenants[..] else { unreachable!() };
    assert_eq!(hub.field("/status/leftovers").await?, Value::Null);
    gone.delete().await?;
    moving.migrate(moved, json!({})).await?.ready().await?;
    scene.operator.kill();
    lose_objects(&[lost]).await?;
    scene.operator.restart()?;
    for (kind, keys) in [("retained", 3), ("stale", 2), ("orphaned", 1)] {
        hub.wait_field(&format!("/status/leftovers/{kind}/keys"), json!(keys)).await?;
    }
    let series = format!(
        r#"cluster_leftover_bytes{{namespace="{}",name="hub",kind="Retained"}}"#,
        hub.namespace
    );
    let bytes = 3 * (gone.key("0").len() + 1000);
    Listener::of(&scene.operator).await?.wait_metric(&series, |it| it == bytes as f64).await?;

    let (plugin, cluster) =
        (Plugin::new(scene.kube.kubeconfig())?, format!("{}/hub", hub.namespace));
    let top = plugin.json(0, &format!("top {cluster}")).await?;
    assert_eq!([0, 1, 2].map(|it| top[it]["kind"].clone()), ["Retained", "Stale", "Orphaned"]);
    let purge = |name: &str| format!("purge {cluster} {name} -n {}", scene.team);
    plugin.says(1, &purge("gone"), &["3 keys", "only copy", "--yes"]).await?;
    plugin.says(1, &purge("nobody --yes"), &["lists no retained keys"]).await?;
    plugin.says(3, &purge("lost --yes"), &["may still use them"]).await?;
    moving.target.etcd.stop();
    plugin.says(3, &purge("moved --yes"), &["may be its last"]).await?;
    moving.target.etcd.start().await?;

    // A token stands for the keys that were shown, and not for those that the next tenant retains.
    let token = hub.text("/status/leftovers/largest/0/token").await?;
    moving.tenant("gone", json!({})).await?.delete().await?;
    gone.gone().await?;
    hub.annotate("etcdetcetc.io/purge", &token).await?;
    hub.eventually("a refusal", async || hub.text("/status/purge/refusal").await).await?;
    for (tenant, keys) in tenants.iter().zip([3, 2, 1]) {
        assert_eq!(tenant.keys_in(etcd).await?.len(), keys);
    }

    hub.eventually("a new token", async || {
        (hub.text("/status/leftovers/largest/0/token").await? != token
            && hub.field("/status/leftovers/retained/keys").await? == 3)
            .then_some(())
            .context("not yet")
    })
    .await?;
    moved.works().await?;
    for (answer, outcome) in [("", "nothing was deleted"), (" Y", "Deleted 3 keys")] {
        let drawn = plugin.on_a_terminal(&purge("gone"), answer).await?;
        assert!(drawn.contains("only copy. [y/N]") && drawn.contains(outcome), "{drawn}");
    }
    plugin.says(0, &purge("moved --yes"), &["Deleted 2 keys"]).await?;
    assert_eq!(
        (gone.keys_in(etcd).await?, moved.keys_in(etcd).await?, gone.record(etcd).await?),
        Default::default()
    );
    hub.wait_field("/status/leftovers/largest/0/kind", json!("Orphaned")).await?;
    assert_eq!(moved.works().await?.list(&moved.prefix()).await?.len(), 2);
    assert_eq!(moved.record(etcd).await?.context("the pointer is gone")?["state"], "Moved");

    // With the tenant gone, nothing shows that the keys that it has left are stale.
    migrate(moved, "back", &moving.target.cluster, hub, json!({})).await?.ready().await?;
    let spare = &moving.target.cluster;
    spare.wait_field("/status/leftovers/stale/keys", json!(2)).await?;
    let token = spare.text("/status/leftovers/largest/0/token").await?;
    moved.delete().await?;
    moved.gone().await?;
    spare.annotate("etcdetcetc.io/purge", &token).await?;
    spare.eventually("a refusal", async || spare.text("/status/purge/refusal").await).await?;
    spare.wait_field("/status/leftovers/retained/keys", json!(2)).await?;
    scene.operator.kill();
    plugin.says(5, &purge("lost --yes --timeout 1s"), &["withdrawn"]).await?;
    assert_eq!(hub.field("/metadata/annotations/etcdetcetc.io~1purge").await?, Value::Null);
    Ok(())
}

#[tokio::test]
async fn a_restore_that_is_applied_again_after_a_purge_brings_the_keys_back() -> Result<()> {
    let (backed_up, other) = tokio::try_join!(BackedUp::start(), Etcd::builder().start())?;
    let (hub, etcd) = (&backed_up.hub, &backed_up.etcd);
    let spare = backed_up.apply_cluster("spare", &other.root(), json!({})).await?;
    spare.ready().await?;
    // The record of a tenant that has moved outlasts a purge.
    let app = backed_up.tenant(&spare, "app", json!({})).await?;
    migrate(&app, "in", &spare, hub, json!({})).await?.ready().await?;
    let access = app.works().await?;
    access.put(&app.key("key"), "1").await?;
    let spec = json!({"revision": etcd.revision().await?});
    access.put(&app.key("key"), "2").await?;
    let restore = app.apply_restore("back", spec.clone()).await?;
    restore.ready().await?;

    for object in [&restore, &app] {
        object.delete().await?;
        object.gone().await?;
    }
    hub.wait_field("/status/leftovers/retained/keys", json!(1)).await?;
    let purge = format!("purge {}/hub {}/app --yes", hub.namespace, app.namespace);
    Plugin::new(backed_up.kube.kubeconfig())?.exits(0, &purge).await?;
    assert!(app.record(etcd).await?.is_some() && app.keys_in(etcd).await?.is_empty());

    let (app, _) = backed_up.app("app", &[]).await?;
    app.restore("back", spec).await?;
    assert_eq!(app.keys_in(etcd).await?, data([("key", "1")]));
    Ok(())
}
