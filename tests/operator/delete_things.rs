//! Tenants, clusters and whole namespaces go away.

use crate::support::*;

#[tokio::test]
async fn deleting_a_tenant_revokes_access_and_keeps_its_keys_for_the_next() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let hub = scene.hub(etcd).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    let (old, key) = (tenant.access().await?, tenant.key("key"));
    old.put(&key, "kept").await?;

    tenant.delete().await?;
    tenant.gone().await?;
    old.ensure_denied(&key).await?;
    assert!(tenant.accounts(etcd).await?.is_empty());
    assert!(tenant.record(etcd).await?.is_some());
    tenant.secret().gone().await?;
    tenant.config_map().gone().await?;

    let new = scene.tenant(&hub, "app", json!({})).await?.ensure_works().await?;
    assert_eq!(new.get(&key).await?.as_deref(), Some("kept"));
    old.ensure_denied(&key).await
}

#[tokio::test]
async fn the_delete_policy_removes_the_tenants_keys_and_no_others() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let tenant = scene.tenant(&scene.hub(etcd).await?, "app", json!({})).await?;
    let access = tenant.access().await?;
    let root = format!("/{}", tenant.identity());
    let others = data([(&root, ""), (&format!("{root}0"), ""), (&format!("{root}-2/key"), "")]);
    for key in others.keys() {
        etcd.root().put(key, "").await?;
    }
    for name in ["", "key", "deep/er/key"] {
        access.put(&tenant.key(name), "").await?;
    }

    tenant.patch_spec(json!({"deletionPolicy": "Delete"})).await?;
    tenant.delete().await?;
    tenant.gone().await?;
    assert_eq!(etcd.root().list(&root).await?, others);
    assert_eq!(tenant.record(etcd).await?, None);
    assert!(tenant.accounts(etcd).await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn with_etcd_unreachable_deletion_waits_until_it_is_back_or_abandoned() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().start().await?);
    let hub = scene.hub(&etcd).await?;
    let patient = scene.tenant(&hub, "patient", json!({})).await?;
    let abandoned = scene.tenant(&hub, "abandoned", json!({})).await?;
    let access = patient.access().await?;

    etcd.stop();
    for tenant in [&patient, &abandoned] {
        tenant.delete().await?;
        tenant.not_ready_saying("DeletionBlocked", &[ABANDON]).await?;
    }
    patient.annotate(ABANDON, "false").await?;
    abandoned.annotate(ABANDON, "true").await?;
    abandoned.gone().await?;
    assert!(patient.exists().await?);

    etcd.start().await?;
    patient.gone().await?;
    access.ensure_denied(&patient.key("key")).await
}

#[tokio::test]
async fn a_tenant_that_never_found_its_cluster_goes_at_once() -> Result<()> {
    let scene = Scene::start().await?;
    let spec = json!({"clusterRef": {"name": "none"}});
    let tenant =
        scene.kube.apply(manifest("EtcdTenant", &scene.team, "app", spec, json!({}))).await?;
    tenant.not_ready("ClusterNotFound").await?;
    tenant.delete().await?;
    tenant.gone().await
}

#[tokio::test]
async fn other_controllers_finalizers_survive() -> Result<()> {
    const THEIRS: &str = "example.com/theirs";
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let hub = scene.hub(etcd).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;

    let objects = [&*tenant, &*hub, &hub.admin_secret];
    for object in objects {
        let mut finalizers = object.finalizers().await?;
        assert!(
            finalizers.iter().any(|name| name.starts_with("etcdetcetc.io/")),
            "{object}: {finalizers:?}"
        );
        finalizers.insert(0, THEIRS.to_owned());
        object.patch(json!({"metadata": {"finalizers": finalizers}})).await?;
    }
    for object in objects {
        object.delete().await?;
        object.wait_field("/metadata/finalizers", json!([THEIRS])).await?;
    }
    assert!(tenant.accounts(etcd).await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_cluster_waits_for_its_tenants_and_names_them() -> Result<()> {
    let scene = Scene::with(|operator| operator.without_timers()).await?;
    let hub = scene.hub(shared_etcd().await?).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    let access = tenant.access().await?;

    hub.delete().await?;
    hub.not_ready_saying("TenantsRemain", &[&format!("{}/app", scene.team)]).await?;
    ensure_confined(&access, &tenant.prefix()).await?;

    tenant.delete().await?;
    hub.gone().await?;
    access.ensure_denied(&tenant.key("key")).await?;
    hub.connection().gone().await?;
    assert!(hub.admin_secret.finalizers().await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn an_abandoned_cluster_goes_although_etcd_is_unreachable() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().start().await?);
    let hub = scene.hub(&etcd).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;

    etcd.stop();
    tenant.delete().await?;
    hub.delete().await?;
    hub.not_ready("TenantsRemain").await?;
    hub.annotate(ABANDON, "true").await?;
    hub.gone().await
}

#[tokio::test]
async fn an_admin_secret_is_held_only_while_some_cluster_uses_it() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let hub = scene.hub(etcd).await?;
    let twin = scene
        .apply_cluster("twin", &etcd.root(), json!({"authSecretRef": {"name": "hub-root"}}))
        .await?;
    twin.ready().await?;

    hub.delete().await?;
    hub.gone().await?;
    assert_eq!(hub.admin_secret.finalizers().await?.len(), 1);
    twin.patch_spec(json!({"authSecretRef": {"name": twin.admin_secret.name}})).await?;
    hub.admin_secret.wait_field("/metadata/finalizers", Value::Null).await
}

#[tokio::test]
async fn an_admin_secret_outlasts_the_tenants_deleted_with_it_but_can_be_replaced() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let hub = scene.hub(etcd).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    hub.admin_secret.delete().await?;
    hub.admin_secret.gone().await?;
    hub.not_ready("SecretNotFound").await?;
    scene.hub(etcd).await?;
    let access = tenant.works().await?;

    // As `kubectl delete -f` does, with an operator that is slow to notice.
    scene.operator.kill();
    for object in [&hub.admin_secret, &*hub, &*tenant] {
        object.delete().await?;
    }
    scene.operator.restart()?;
    hub.admin_secret.gone().await?;
    access.ensure_denied(&tenant.key("key")).await
}

#[tokio::test]
async fn deleting_a_namespace_with_everything_in_it_leaves_no_credential() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let hub = scene.hub(etcd).await?;
    scene.apply_secret(&scene.platform, "mine", &data([("password", "chosen")])).await?;
    let own_password = json!({"passwordSecretRef": {"name": "mine", "key": "password"}});
    let mut tenants = Vec::new();
    for (name, spec) in [("generated", json!({})), ("chosen", own_password)] {
        let tenant = scene.apply_tenant_in(&scene.platform, &hub, name, spec).await?;
        tenants.push((tenant.works().await?, tenant));
    }

    let namespace = scene.kube.namespace(&scene.platform);
    namespace.delete().await?;
    namespace.gone().await?;
    for (access, tenant) in tenants {
        access.ensure_denied(&tenant.key("key")).await?;
        assert!(tenant.accounts(etcd).await?.is_empty());
    }
    Ok(())
}

#[tokio::test]
async fn a_clusters_namespace_waits_for_tenants_in_other_namespaces() -> Result<()> {
    let scene = Scene::start().await?;
    let hub = scene.hub(shared_etcd().await?).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    let access = tenant.access().await?;

    let (platform, team) =
        (scene.kube.namespace(&scene.platform), scene.kube.namespace(&scene.team));
    platform.delete().await?;
    hub.not_ready("TenantsRemain").await?;
    // A new process has no cached connection to fall back on.
    scene.operator.restart()?;

    team.delete().await?;
    team.gone().await?;
    access.ensure_denied(&tenant.key("key")).await?;
    platform.gone().await
}
