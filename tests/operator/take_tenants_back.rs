//! Two Kubernetes clusters, or one and its rebuilt self, meet in one etcd.

use crate::support::*;

#[tokio::test]
async fn another_kubernetes_cluster_gets_a_tenant_only_under_the_same_owner_id() -> Result<()> {
    let (names, etcd) = (Namespaces::unique(), shared_etcd().await?);
    let original = Scene::on(shared_plane().await?, names.clone(), |operator| operator).await?;
    let tenant = original.tenant(&original.hub(etcd).await?, "app", json!({})).await?;
    let (old, key) = (tenant.access().await?, tenant.key("key"));
    old.put(&key, "kept").await?;
    let record = tenant.record(etcd).await?;
    let owner = original.kube.namespace("kube-system").text("/metadata/uid").await?;
    // Dead, so that it cannot hide any damage by repairing it.
    original.operator.kill();

    let plane = ControlPlane::start(OPERATOR).await?;
    let second = Scene::on(&plane, names, |operator| operator).await?;
    let hub = second.hub(etcd).await?;
    let namesake = second.apply_tenant(&hub, "app", json!({"deletionPolicy": "Delete"})).await?;
    namesake.not_ready_saying("IdentityConflict", &["ownerId", &owner]).await?;
    assert!(!namesake.secret().exists().await?);
    second.tenant(&hub, "its-own", json!({})).await?.ensure_works().await?;

    hub.patch_spec(json!({"allowedNamespaces": []})).await?;
    namesake.not_ready("NamespaceNotAllowed").await?;
    namesake.delete().await?;
    namesake.gone().await?;
    assert_eq!(old.get(&key).await?.as_deref(), Some("kept"));
    assert_eq!(tenant.record(etcd).await?, record);

    let hub = second.apply_cluster("hub", &etcd.root(), json!({"ownerId": owner})).await?;
    let taken_back = second.tenant(&hub, "app", json!({})).await?.ensure_works().await?;
    assert_eq!(taken_back.get(&key).await?.as_deref(), Some("kept"));
    old.ensure_denied(&key).await
}

#[tokio::test]
async fn the_same_manifests_with_new_uids_and_no_status_take_the_tenant_back() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let apply = async || {
        let hub = scene.apply_cluster("hub", &etcd.root(), json!({"ownerId": "prod-eu"})).await?;
        let (_, spec) = scene.own_password("from-git").await?;
        anyhow::Ok((scene.apply_tenant(&hub, "app", spec).await?, hub))
    };
    let (tenant, hub) = apply().await?;
    let access = tenant.works().await?;
    access.put(&tenant.key("key"), "kept").await?;

    scene.operator.kill();
    lose_objects(&[&tenant, &hub, &hub.admin_secret]).await?;
    for output in [tenant.secret(), tenant.config_map(), hub.connection()] {
        output.gone().await?;
    }
    ensure_confined(&access, &tenant.prefix())
        .await
        .context("clients must work while the operator is down")?;

    // The cluster comes first, and must not take the tenant for deleted.
    let hub = scene.apply_cluster("hub", &etcd.root(), json!({"ownerId": "prod-eu"})).await?;
    scene.operator.restart()?;
    hub.ready().await?;
    ensure_confined(&access, &tenant.prefix()).await?;
    let (tenant, _) = apply().await?;
    assert_eq!(tenant.works().await?, access);
    assert_eq!(access.get(&tenant.key("key")).await?.as_deref(), Some("kept"));
    Ok(())
}
