//! cert-manager issues and renews the certificates of an existing etcd, of an import and of a gateway.

use crate::support::*;

#[tokio::test]
async fn its_secrets_work_as_they_are_and_each_renewal_is_taken_up() -> Result<()> {
    let scene = Scene::start().await?;
    let manager = CertManager::start(&scene.kube, &scene.platform).await?;
    let builder = roomy_etcd()
        .clients(Clients::MutualTls)
        .server_ca(&manager.authority)
        .client_ca(&manager.authority);
    let (etcd, old) = tokio::try_join!(builder.clone().start(), builder.start())?;
    let spec = json!({
        "endpoints": etcd.endpoints(),
        "authSecretRef": {"name": "hub-root"},
        "tenantCertificates": {"caSecretRef": {"name": "hub-tenants"}},
        "allowedNamespaces": [scene.team],
    });
    let object =
        scene.kube.apply(manifest("EtcdCluster", &scene.platform, "hub", spec, json!({}))).await?;
    let hub = Cluster { object, admin_secret: scene.kube.secret(&scene.platform, "hub-root") };
    let direct = scene.tenant(&hub, "direct", tls_mode()).await?;
    let first = direct.ensure_works().await?;

    let listener = Listener::of(&scene.operator).await?;
    // The duration tells the new certificate from the old one.
    manager.certificate("hub-root").patch_spec(json!({"duration": "100h"})).await?;
    let end = Summary::of(&manager.renew("hub-root").await?.cert)?.not_after.unix_timestamp();
    hub.eventually("the new certificate to be in use", async || {
        let (_, metrics) = http_get(&listener.0, "/metrics").await?;
        let mut lines = metrics.lines().filter(|it| it.contains(r#"certificate="admin""#));
        let found = lines.next().and_then(|it| it.rsplit(' ').next()?.parse::<f64>().ok());
        ensure!(found == Some(end as f64), "its end is {found:?}");
        Ok(())
    })
    .await?;
    let tenants_ca = manager.renew("hub-tenants").await?;
    let second = direct.works_without(&first).await?;
    assert!(second.identity.is_some_and(|it| it.cert.contains(tenants_ca.cert.trim())));
    ensure_confined(&first, &direct.prefix()).await?;

    let gateway = scene.gateway_for(&hub).await?;
    manager.certificate("main-server").patch_spec(json!({"ipAddresses": ["127.0.0.1"]})).await?;
    gateway.patch_spec(json!({"serverSecretRef": {"name": "main-server"}})).await?;
    let gated = scene.tenant(&hub, "gated", json!({})).await?;
    gated.secret().wait_key("ca.crt", manager.authority.root()).await?;
    let mut client = gated.works().await?.connect().await?;
    let renewed = manager.renew("main-server").await?;
    for replica in &gateway.replicas {
        let is_served = async || ensure_serves(&replica.endpoint, &renewed).await;
        gateway.eventually("the new certificate to be served", is_served).await?;
    }
    client.get("the connection from before", None).await?;

    old.root().put("kept", "").await?;
    let source = json!({"endpoints": old.endpoints(), "secretRef": hub.admin_secret.reference()});
    let import = scene.kube.apply(import_manifest(&gated, "old", source, json!({}))).await?;
    import.wait_condition("Synced", "True").await?;
    manager.renew("hub-root").await?;
    cut_over(&import).await?;
    import.ready().await?;
    assert_eq!(keys(&gated.access().await?.list("").await?), ["kept"]);
    Ok(())
}
