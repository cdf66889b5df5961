//! The cluster's owner decides which namespaces may have tenants.

use crate::support::*;

#[tokio::test]
async fn only_the_clusters_own_namespace_is_allowed_until_others_are_named() -> Result<()> {
    let (scene, etcd) =
        (Scene::with(|operator| operator.without_timers()).await?, shared_etcd().await?);
    let hub = scene.apply_cluster("hub", &etcd.root(), json!({"allowedNamespaces": []})).await?;
    let local = scene
        .apply_tenant_in(&scene.platform, &hub, "app", json!({"clusterRef": {"name": "hub"}}))
        .await?;
    local.works().await?;

    let outsider = scene.apply_tenant(&hub, "app", json!({})).await?;
    outsider.not_ready_saying("NamespaceNotAllowed", &["allowedNamespaces", &scene.team]).await?;
    assert!(outsider.accounts(etcd).await?.is_empty());
    assert!(!outsider.secret().exists().await? && !outsider.config_map().exists().await?);

    hub.patch_spec(json!({"allowedNamespaces": ["*"]})).await?;
    outsider.works().await.map(drop)
}

#[tokio::test]
async fn taking_a_namespace_out_revokes_access_and_putting_it_back_restores_it() -> Result<()> {
    let (scene, etcd) =
        (Scene::with(|operator| operator.without_timers()).await?, shared_etcd().await?);
    let hub = scene.hub(etcd).await?;
    let tenant = scene.tenant(&hub, "app", json!({"deletionPolicy": "Delete"})).await?;
    let neighbour = scene.apply_tenant_in(&scene.neighbour, &hub, "app", json!({})).await?;
    neighbour.ready().await?;
    let (access, key) = (tenant.access().await?, tenant.key("key"));
    access.put(&key, "kept").await?;
    let mut logged_in = access.connect().await?;

    hub.patch_spec(json!({"allowedNamespaces": [scene.neighbour]})).await?;
    tenant.not_ready("NamespaceNotAllowed").await?;
    tenant.revoked(&access).await?;
    assert!(logged_in.put(key.as_str(), "late", None).await.is_err());
    assert_eq!(etcd.root().get(&key).await?.as_deref(), Some("kept"));
    neighbour.works().await?;

    hub.patch_spec(json!({"allowedNamespaces": [scene.neighbour, scene.team]})).await?;
    assert_eq!(tenant.works().await?.get(&key).await?.as_deref(), Some("kept"));
    Ok(())
}
