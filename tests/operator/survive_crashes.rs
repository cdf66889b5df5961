//! The operator dies, or loses a reply, after each write in turn.

use testbed::Fault;

use crate::support::*;

async fn create_rotate_and_delete(run: &Run<'_>, mode: &str) -> Result<()> {
    let scene = &run.scene;
    let cluster_spec = match mode {
        "TLS" => scene.issuer("hub-ca", &run.etcd.client_ca).await?,
        _ => json!({}),
    };
    let tenant_spec = json!({"credentialMode": mode, "deletionPolicy": "Delete"});
    let create = async {
        let hub = scene.apply_cluster("hub", &run.wiretap.root, cluster_spec).await?;
        Ok((scene.apply_tenant(&hub, "app", tenant_spec).await?, hub))
    };
    let (tenant, hub) = run
        .step("create", create, async |(tenant, hub)| {
            ensure!(hub.field("/status/tenants").await? == 1, "the tenant is not counted");
            ensure!(hub.is_ready().await?, "the cluster is not Ready");
            run.direct(tenant).await?.get(&tenant.key("key")).await.map(drop)
        })
        .await?;
    let (first, key) = (run.direct(&tenant).await?, tenant.key("key"));
    ensure_confined(&first, &tenant.prefix()).await?;
    first.put(&key, "kept").await?;

    run.step("rotate", tenant.annotate(ROTATE, "1"), async |()| {
        let second = run.direct(&tenant).await?;
        ensure!(second != first, "the credentials are the old ones");
        ensure!(second.get(&key).await?.as_deref() == Some("kept"), "the key is lost");
        // The status is written last, and the clean run must not end without it.
        tenant.text("/status/rotation").await?;
        ensure!(tenant.field(OLD_END).await?.is_null(), "the old certificate is still listed");
        first.ensure_denied(&key).await
    })
    .await?;
    let second = run.direct(&tenant).await?;

    let delete = async {
        tenant.delete().await?;
        hub.delete().await
    };
    run.step("delete", delete, async |()| {
        for object in [&*tenant, &tenant.secret(), &tenant.config_map(), &*hub, &hub.connection()] {
            ensure!(!object.exists().await?, "{object} remains");
        }
        second.ensure_denied(&key).await
    })
    .await
}

#[tokio::test]
async fn a_password_tenant_survives_a_kill_after_any_write() -> Result<()> {
    sweep(Fault::Kill, Etcd::builder(), async |run| create_rotate_and_delete(run, "Password").await)
        .await
}

#[tokio::test]
async fn a_password_tenant_survives_a_lost_reply_to_any_write() -> Result<()> {
    sweep(Fault::SwallowReply, Etcd::builder(), async |run| {
        create_rotate_and_delete(run, "Password").await
    })
    .await
}

#[tokio::test]
async fn a_tls_tenant_survives_a_kill_after_any_write() -> Result<()> {
    let etcd = Etcd::builder().clients(Clients::MutualTls);
    sweep(Fault::Kill, etcd, async |run| create_rotate_and_delete(run, "TLS").await).await
}

#[tokio::test]
async fn a_tls_tenant_survives_a_lost_reply_to_any_write() -> Result<()> {
    let etcd = Etcd::builder().clients(Clients::MutualTls);
    sweep(Fault::SwallowReply, etcd, async |run| create_rotate_and_delete(run, "TLS").await).await
}
