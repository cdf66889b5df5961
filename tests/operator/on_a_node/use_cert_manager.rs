//! cert-manager issues and renews every certificate of a managed cluster.

use crate::support::*;

#[tokio::test]
async fn a_managed_cluster_takes_each_renewal_and_restarts_only_for_a_new_ca() -> Result<()> {
    on_node(async |_| {
        let scene = Scene::start().await?;
        let manager = CertManager::start(&scene.kube, &scene.platform).await?;
        let named = |name: &str| json!({"name": name});
        let tls = json!({"serverSecretRef": named("hub-server"), "peerSecretRef": named("hub-peers"), "adminSecretRef": named("hub-root")});
        let spec = json!({
            "managed": managed_spec(json!({"replicas": 1, "tls": tls})),
            "tenantCertificates": {"caSecretRef": named("hub-tenants")},
            "allowedNamespaces": [scene.team],
        });
        let object = scene.kube.apply(manifest("EtcdCluster", &scene.platform, "hub", spec, json!({}))).await?;
        let hub = Managed(Cluster { object, admin_secret: scene.kube.secret(&scene.platform, "hub-admin") });
        hub.settled().await?;
        let app = scene.tenant(&hub, "app", tls_mode()).await?;
        let (ticker, pods) = (Ticker::start(&app).await?, hub.pod_uids().await?);

        let (server, peer, root) = (manager.renew("hub-server").await?, manager.renew("hub-peers").await?, manager.renew("hub-root").await?);
        hub.part("Secret", "hub-members").wait_key("peer.crt", &peer.cert).await?;
        hub.admin_secret.wait_key("tls.crt", &root.cert).await?;
        let endpoint = app.access().await?.endpoints.remove(0);
        hub.in_time("etcd to show the new one", async || ensure_serves(&endpoint, &server).await).await?;
        hub.settled().await?;
        assert_eq!(hub.pod_uids().await?, pods);

        // The member is replaced, so the renewed certificate meets a peer.
        let tenants_ca = manager.renew("hub-tenants").await?;
        hub.in_time("a certificate from the new CA", async || {
            let identity = app.ensure_works().await?.identity.context("it has none")?;
            ensure!(identity.cert.contains(tenants_ca.cert.trim()), "it has the old one");
            hub.ensure_settled().await
        })
        .await?;
        ticker.finish_unhindered().await
    })
    .await
}
