//! A team changes its password, or brings its own.

use crate::support::*;

#[tokio::test]
async fn each_new_value_of_the_annotation_rotates_once() -> Result<()> {
    let scene = Scene::start().await?;
    let tenant = scene.tenant(&scene.hub(shared_etcd().await?).await?, "app", json!({})).await?;
    let mut current = tenant.ensure_works().await?;
    current.put(&tenant.key("key"), "kept").await?;

    for value in ["1", "any text: even \"this\""] {
        tenant.annotate(ROTATE, value).await?;
        let new = tenant.works_without(&current).await?;
        current.ensure_denied(&tenant.key("key")).await?;
        current = new;
    }

    scene.operator.restart_and_reconcile("EtcdTenant").await?;
    tenant
        .throughout(A_RESYNC, "the password stays", async || {
            ensure!(tenant.access().await? == current, "it changed");
            ensure!(current.get(&tenant.key("key")).await?.as_deref() == Some("kept"));
            Ok(())
        })
        .await
}

#[tokio::test]
async fn the_teams_own_password_is_used_and_followed() -> Result<()> {
    let scene = Scene::with(|operator| operator.without_timers()).await?;
    let (mine, spec) = scene.own_password("first: with spaces, ünïcode & $igns").await?;
    let tenant = scene.tenant(&scene.hub(shared_etcd().await?).await?, "app", spec).await?;
    let first = tenant.ensure_works().await?;
    assert_eq!(tenant.secret().data().await?["password"], "first: with spaces, ünïcode & $igns");

    mine.set_key("password", "second").await?;
    tenant.secret().wait_key("password", "second").await?;
    tenant.works().await?;
    first.ensure_denied(&tenant.key("key")).await?;

    tenant.delete().await?;
    tenant.gone().await?;
    assert_eq!(mine.data().await?, data([("password", "second")]));
    assert!(mine.finalizers().await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_password_that_etcd_never_took_is_never_published() -> Result<()> {
    let wiretap = Wiretap::before(shared_etcd().await?).await?;
    let (scene, hub) = wiretap.scene().await?;
    let tried = async |tenant: &Tenant, call: &str| {
        let made =
            async || (wiretap.faults.calls(call) > 0).then_some(()).context("it was not called");
        tenant.eventually(call, made).await
    };

    wiretap.faults.refuse("Auth/UserAdd");
    let tenant = scene.apply_tenant(&hub, "app", json!({})).await?;
    tried(&tenant, "Auth/UserAdd").await?;
    tenant.wait_condition("Ready", "False").await?;
    tenant
        .throughout(A_RESYNC, "nothing is published", async || {
            ensure!(!tenant.is_ready().await?, "it is Ready");
            let published =
                tenant.secret().data().await.is_ok_and(|data| data.contains_key("password"));
            ensure!(!published, "the Secret holds a password");
            Ok(())
        })
        .await?;
    wiretap.faults.reset();
    let old = tenant.works().await?;

    wiretap.faults.refuse("Auth/UserChangePassword");
    tenant.annotate(ROTATE, "1").await?;
    tried(&tenant, "Auth/UserChangePassword").await?;
    tenant
        .throughout(A_RESYNC, "the published password works", async || {
            tenant.access().await?.get(&tenant.key("key")).await.map(drop)
        })
        .await?;
    wiretap.faults.reset();
    tenant.works_without(&old).await.map(drop)
}
