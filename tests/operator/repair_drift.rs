//! Someone edits a tenant's user or role behind the operator's back.

use crate::support::*;

/// Runs `etcdctl` commands, in which `NAME` and `PREFIX` stand for the tenant's, and expects a repair.
async fn is_repaired(commands: &[&str]) -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let tenant = scene.tenant(&scene.hub(etcd).await?, "app", json!({})).await?;
    let (name, prefix) = (tenant.identity(), tenant.prefix());
    let access = tenant.ensure_works().await?;
    access.put(&tenant.key("key"), "kept").await?;

    // Suspended, so that it cannot repair between two commands, and still has its caches afterwards.
    scene.operator.process.signal("STOP")?;
    for command in commands {
        let command = command.replace("NAME", &name).replace("PREFIX", &prefix);
        etcd.ctl(&command.split(' ').collect::<Vec<_>>()).await?;
    }
    scene.operator.process.signal("CONT")?;

    tenant.wait_event("DriftRepaired").await?;
    tenant
        .eventually("the repair", async || {
            let (roles, grants) = (etcd.roles_of(&name).await?, etcd.grants_of(&name).await?);
            ensure!(
                roles == [name.as_str()] && grants == [Grant::read_write(&prefix)],
                "{roles:?}, {grants:?}"
            );
            Ok(())
        })
        .await?;
    assert_eq!(
        tenant.works().await?,
        access,
        "a repair must not change the credentials that pods hold"
    );
    assert_eq!(access.get(&tenant.key("key")).await?.as_deref(), Some("kept"));
    Ok(())
}

#[tokio::test]
async fn a_widened_role() -> Result<()> {
    is_repaired(&[
        "role grant-permission NAME --prefix readwrite wider/NAME/",
        "role grant-permission NAME read one-key",
        "role grant-permission NAME --from-key read zzz",
    ])
    .await
}

#[tokio::test]
async fn a_narrowed_role() -> Result<()> {
    is_repaired(&["role grant-permission NAME --prefix read PREFIX"]).await
}

#[tokio::test]
async fn an_extra_role() -> Result<()> {
    is_repaired(&["user grant-role NAME root"]).await
}

#[tokio::test]
async fn a_deleted_user() -> Result<()> {
    is_repaired(&["user delete NAME"]).await
}

#[tokio::test]
async fn a_deleted_role() -> Result<()> {
    is_repaired(&["role delete NAME"]).await
}

#[tokio::test]
async fn a_user_that_can_have_no_password() -> Result<()> {
    // etcd answers OK to a password change for such a user, and changes nothing.
    is_repaired(&["user delete NAME", "user add NAME --no-password", "user grant-role NAME NAME"])
        .await
}

#[tokio::test]
async fn a_changed_password() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let tenant = scene.tenant(&scene.hub(etcd).await?, "app", json!({})).await?;
    let access = tenant.ensure_works().await?;

    let name = tenant.identity();
    etcd.root()
        .call(async |client| client.user_change_password(name.as_str(), "theirs").await)
        .await?;
    tenant.wait_event("DriftRepaired").await?;
    assert_eq!(tenant.works().await?, access);
    access.with_login(&name, "theirs").ensure_denied(&tenant.key("key")).await
}
