//! A pod mounts its tenant's Secret and ConfigMap.

use testbed::kube::config_map;

use crate::support::*;

#[tokio::test]
async fn the_outputs_hold_what_a_client_needs_and_belong_to_the_tenant() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let tenant = scene.tenant(&scene.hub(etcd).await?, "app", json!({})).await?;

    let secret = tenant.secret().data().await?;
    assert_eq!(keys(&secret), ["ca.crt", "password", "username"]);
    assert_eq!(secret["username"], tenant.identity());
    assert_eq!(secret["ca.crt"], etcd.server_ca.root());
    assert!(secret["password"].len() >= 20, "a generated password must be long");
    let expected = data([
        ("endpoints", &etcd.members[0].endpoint),
        ("ca.crt", etcd.server_ca.root()),
        ("prefix", &format!("/{}_app/", scene.team)),
        ("prefixRoot", &format!("/{}_app", scene.team)),
    ]);
    assert_eq!(tenant.config_map().data().await?, expected);

    for output in [tenant.secret(), tenant.config_map()] {
        let owner = output.field("/metadata/ownerReferences/0").await?;
        assert_eq!(owner["uid"], tenant.field("/metadata/uid").await?);
        assert_eq!(owner["controller"], true);
    }
    Ok(())
}

#[tokio::test]
async fn deleted_or_edited_outputs_are_restored_at_once() -> Result<()> {
    let scene = Scene::with(|operator| operator.without_timers()).await?;
    let tenant = scene.tenant(&scene.hub(shared_etcd().await?).await?, "app", json!({})).await?;
    let (secret, config_map) = (tenant.secret(), tenant.config_map());

    config_map.set_key("prefix", "/edited/").await?;
    config_map.wait_key("prefix", &tenant.prefix()).await?;
    config_map.delete().await?;
    config_map.wait_key("prefix", &tenant.prefix()).await?;

    secret.set_key("username", "edited").await?;
    secret.wait_key("username", &tenant.identity()).await?;
    secret.set_key("password", "edited").await?;
    tenant
        .eventually("the edit to be undone", async || {
            ensure!(secret.data().await?["password"] != "edited", "it is still there");
            Ok(())
        })
        .await?;
    tenant.works().await?;
    secret.delete().await?;
    tenant.works().await.map(drop)
}

#[tokio::test]
async fn the_outputs_follow_the_clusters_endpoints_and_ca() -> Result<()> {
    let (scene, etcd) =
        (Scene::with(|operator| operator.without_timers()).await?, shared_etcd().await?);
    let hub = scene.hub(etcd).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    let before = tenant.access().await?;

    let spare = Port::reserve()?;
    let endpoints = [etcd.members[0].endpoint.clone(), spare.url("https")];
    hub.patch_spec(json!({"endpoints": endpoints})).await?;
    for output in [hub.connection(), tenant.config_map()] {
        output.wait_key("endpoints", &endpoints.join(",")).await?;
    }

    let bundle = [etcd.server_ca.root(), Authority::new("next")?.root()].concat();
    hub.admin_secret.set_key("ca.crt", &bundle).await?;
    for output in [hub.connection(), tenant.config_map(), tenant.secret()] {
        output.wait_key("ca.crt", &bundle).await?;
    }
    assert_eq!(tenant.works().await?.login, before.login);
    Ok(())
}

#[tokio::test]
async fn the_secret_can_be_named_and_renamed() -> Result<()> {
    let scene = Scene::start().await?;
    let hub = scene.hub(shared_etcd().await?).await?;
    let tenant = scene.tenant(&hub, "app", json!({"secretName": "first"})).await?;
    assert_eq!(tenant.text("/status/secretName").await?, "first");
    tenant.ensure_works().await?;
    assert!(!tenant.secret().exists().await?);

    tenant.patch_spec(json!({"secretName": "second"})).await?;
    tenant.wait_field("/status/secretName", json!("second")).await?;
    tenant.works().await?;
    scene.kube.secret(&scene.team, "first").gone().await
}

#[tokio::test]
async fn output_metadata_is_copied_and_taken_back() -> Result<()> {
    let scene = Scene::start().await?;
    let metadata = json!({"labels": {"watch": "Enabled"}, "annotations": {"note": "any text: $HOME, \"quoted\""}});
    let hub = scene.hub(shared_etcd().await?).await?;
    let tenant = scene.tenant(&hub, "app", json!({"outputMetadata": metadata})).await?;
    for output in [tenant.secret(), tenant.config_map()] {
        assert_eq!(output.field("/metadata/labels/watch").await?, "Enabled");
        assert_eq!(
            output.field("/metadata/annotations/note").await?,
            metadata["annotations"]["note"]
        );
        output.annotate("theirs", "kept").await?;
    }

    tenant.patch_spec(json!({"outputMetadata": {"labels": null}})).await?;
    for output in [tenant.secret(), tenant.config_map()] {
        output.wait_field("/metadata/labels/watch", Value::Null).await?;
        assert_eq!(output.field("/metadata/annotations/theirs").await?, "kept");
    }
    Ok(())
}

#[tokio::test]
async fn someone_elses_object_of_that_name_is_left_alone() -> Result<()> {
    let scene = Scene::start().await?;
    let hub = scene.hub(shared_etcd().await?).await?;
    let theirs = data([("password", "theirs")]);
    let secret = scene.apply_secret(&scene.team, "first-etcd", &theirs).await?;
    let config_map = scene.kube.apply(config_map(&scene.team, "second-etcd", &theirs)).await?;

    for (name, foreign) in [("first", secret), ("second", config_map)] {
        let before = foreign.get().await?;
        let tenant = scene.apply_tenant(&hub, name, json!({})).await?;
        tenant.not_ready_saying("OutputConflict", &[&foreign.name]).await?;
        tenant.delete().await?;
        tenant.gone().await?;
        assert_eq!(foreign.get().await?, before);

        let tenant = scene.apply_tenant(&hub, name, json!({})).await?;
        tenant.not_ready("OutputConflict").await?;
        foreign.delete().await?;
        tenant.works().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_tenant_cannot_take_another_tenants_secret() -> Result<()> {
    let scene = Scene::start().await?;
    let hub = scene.hub(shared_etcd().await?).await?;
    let first = scene.tenant(&hub, "first", json!({})).await?;
    let before = first.access().await?;

    let second = scene.apply_tenant(&hub, "second", json!({"secretName": "first-etcd"})).await?;
    second.not_ready("OutputConflict").await?;
    second.delete().await?;
    second.gone().await?;
    assert_eq!(first.ensure_works().await?, before);
    Ok(())
}
