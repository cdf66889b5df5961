//! The cluster's owner gives a tenant a fixed prefix.

use crate::support::*;

async fn set_overrides(scene: &Scene, hub: &Cluster, overrides: &[(&str, &str)]) -> Result<()> {
    let entry = |&(name, prefix): &(&str, &str)| json!({"namespace": scene.team, "name": name, "prefix": prefix});
    hub.patch_spec(json!({"tenantOverrides": overrides.iter().map(entry).collect::<Value>()}))
        .await?;
    hub.ready().await.map(drop)
}

#[tokio::test]
async fn a_chosen_prefix_adopts_the_keys_under_it() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().start().await?);
    etcd.root().put("cilium/state", "from before").await?;
    let hub = scene.hub(&etcd).await?;
    set_overrides(&scene, &hub, &[("cilium", "cilium/")]).await?;

    let tenant = scene.tenant(&hub, "cilium", json!({})).await?;
    let access = tenant.ensure_works().await?;
    assert_eq!(access.get("cilium/state").await?.as_deref(), Some("from before"));
    assert_eq!(etcd.grants_of(&tenant.identity()).await?, [Grant::read_write("cilium/")]);
    let config_map = tenant.config_map().data().await?;
    assert_eq!((&*config_map["prefix"], &*config_map["prefixRoot"]), ("cilium/", "cilium"));

    let namesake = scene.apply_tenant_in(&scene.neighbour, &hub, "cilium", json!({})).await?;
    namesake.works().await?.ensure_denied("cilium/state").await
}

#[tokio::test]
async fn a_prefix_that_overlaps_anyone_elses_is_a_conflict() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().start().await?);
    let hub = scene.hub(&etcd).await?;
    set_overrides(&scene, &hub, &[("live", "live/data/"), ("retired", "retired/")]).await?;
    let live = scene.tenant(&hub, "live", json!({})).await?;
    let retired = scene.tenant(&hub, "retired", json!({})).await?;
    retired.access().await?.put("retired/key", "kept").await?;
    retired.delete().await?;
    retired.gone().await?;

    let conflicts = [
        ("empty", ""),
        ("every-default", "/"),
        ("a-possible-default", "/any_tenant/"),
        ("inside-a-possible-default", "/any_tenant/inner/"),
        ("reserved", "_etcdetcetc/"),
        ("inside-reserved", "_etcdetcetc/tenants/"),
        ("around-live", "live/"),
        ("inside-live", "live/data/inner/"),
        ("retained", "retired/"),
    ];
    for (name, prefix) in conflicts {
        set_overrides(&scene, &hub, &[("live", "live/data/"), (name, prefix)]).await?;
        let tenant = scene.apply_tenant(&hub, name, json!({"deletionPolicy": "Delete"})).await?;
        tenant.not_ready("PrefixConflict").await?;
        assert!(tenant.accounts(&etcd).await?.is_empty());
        live.works().await?;
        tenant.delete().await?;
        tenant.gone().await?;
    }
    assert_eq!(etcd.root().get("retired/key").await?.as_deref(), Some("kept"));
    Ok(())
}

#[tokio::test]
async fn editing_an_override_never_moves_a_live_tenant() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().start().await?);
    let hub = scene.hub(&etcd).await?;
    set_overrides(&scene, &hub, &[("chosen", "first/")]).await?;
    let chosen = scene.tenant(&hub, "chosen", json!({"deletionPolicy": "Delete"})).await?;
    let default = scene.tenant(&hub, "default", json!({})).await?;
    etcd.root().put("first/key", "its own").await?;
    etcd.root().put("second/key", "not its own").await?;

    for overrides in [&[][..], &[("chosen", "second/"), ("default", "third/")]] {
        set_overrides(&scene, &hub, overrides).await?;
        let unmoved = async || {
            for (tenant, prefix) in [(&chosen, "first/"), (&default, &default.prefix())] {
                ensure!(
                    tenant.config_map().data().await?["prefix"] == prefix,
                    "{} moved",
                    tenant.name
                );
                ensure!(etcd.grants_of(&tenant.identity()).await? == [Grant::read_write(prefix)]);
            }
            Ok(())
        };
        chosen.throughout(A_RESYNC, "the prefixes stay", unmoved).await?;
    }

    chosen.delete().await?;
    chosen.gone().await?;
    assert_eq!(etcd.root().get("first/key").await?, None);
    assert!(etcd.root().get("second/key").await?.is_some());
    Ok(())
}
