//! Someone edits a tenant's user or role behind the operator's back.

use testbed::sandbox::Folder;

use crate::support::*;

/// Every twelfth resync brings a whole pass. That must come too late to stand in for the others.
async fn scene() -> Result<Scene> {
    // Health checks are rare too. One that is suspended midway times out, and a tenant that is
    // not Ready is repaired with no Event.
    Scene::with(|operator| operator.set("--resync-interval", "6s").set("--health-interval", "6s"))
        .await
}

/// Runs `etcdctl` commands, in which `NAME` and `PREFIX` stand for the tenant's, and expects a repair.
async fn is_repaired(commands: &[&str]) -> Result<()> {
    let (scene, etcd) = (scene().await?, shared_etcd().await?);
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
async fn a_changed_password_also_while_the_operator_is_down() -> Result<()> {
    let (scene, etcd) = (scene().await?, shared_etcd().await?);
    let hub = scene.hub(etcd).await?;
    for (name, is_down) in [("up", false), ("down", true)] {
        let tenant = scene.tenant(&hub, name, json!({})).await?;
        let (access, user) = (tenant.ensure_works().await?, tenant.identity());
        if is_down {
            scene.operator.kill();
        }
        etcd.root()
            .call(async |client| client.user_change_password(user.as_str(), "theirs").await)
            .await?;
        if is_down {
            scene.operator.restart()?;
        }
        tenant.wait_event("DriftRepaired").await?;
        assert_eq!(tenant.works().await?, access);
        access.with_login(&user, "theirs").ensure_denied(&tenant.key("key")).await?;
    }
    Ok(())
}

#[tokio::test]
async fn new_keys_are_counted_and_a_revoked_certificate_is_not_ready() -> Result<()> {
    let (ca, folder) = (Authority::new("clients")?, Folder::new("revocations")?);
    let flag = format!("--client-crl-file={}", folder.write("list", ca.revoke(&[])?)?);
    let etcd = Etcd::builder().clients(Clients::MutualTls).client_ca(&ca).flag(&flag);
    let (scene, etcd) = (scene().await?, etcd.start().await?);
    let tenant = scene.tenant(&scene.issuing_hub(&etcd).await?, "app", tls_mode()).await?;
    let access = tenant.access().await?;
    access.put(&tenant.key("key"), "").await?;
    tenant.wait_field("/status/usage/keys", json!(1)).await?;

    let identity = access.identity.as_ref().context("no certificate")?;
    std::fs::rename(folder.write("next", ca.revoke(&[identity])?)?, folder.file("list"))?;
    tenant.wait_condition("Ready", "False").await.map(drop)
}

#[tokio::test]
async fn a_record_that_names_another_owner() -> Result<()> {
    let (scene, etcd) = (scene().await?, shared_etcd().await?);
    let tenant = scene.tenant(&scene.hub(etcd).await?, "app", json!({})).await?;
    let mut record = tenant.record(etcd).await?.context("no record")?;
    record["ownerId"] = json!("another");
    let key = format!("_etcdetcetc/tenants/{}", tenant.identity());
    etcd.root().put(&key, &record.to_string()).await?;
    tenant.not_ready("IdentityConflict").await.map(drop)
}

#[tokio::test]
async fn a_field_that_a_later_release_wrote_into_the_record_is_no_drift() -> Result<()> {
    let (scene, etcd) = (scene().await?, shared_etcd().await?);
    let tenant = scene.tenant(&scene.hub(etcd).await?, "app", json!({})).await?;
    tenant.access().await?.put(&tenant.key("kept"), "").await?;
    let mut record = tenant.record(etcd).await?.context("no record")?;
    record["later"] = json!({"a": 1});
    let key = format!("_etcdetcetc/tenants/{}", tenant.identity());
    etcd.root().put(&key, &record.to_string()).await?;
    tenant.delete().await?;
    tenant.gone().await?;
    let rewritten = tenant.record(etcd).await?.context("no record")?;
    assert_eq!([&rewritten["state"], &rewritten["later"]], [&json!("Released"), &record["later"]]);
    Ok(())
}
