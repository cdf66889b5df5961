//! The gateway's own pods, from the operator's image, in front of a managed cluster.

use std::cell::Cell;

use super::run_the_image::write_from_a_pod;
use crate::support::*;

#[tokio::test]
async fn it_is_reached_through_its_service_and_serves_through_a_rolling_update_and_a_new_certificate()
-> Result<()> {
    on_node(async |node| {
        let scene = Scene::installed(node, json!({})).await?;
        let (kube, platform) = (&scene.kube, &scene.platform);
        let spec = json!({"service": {"type": "NodePort"}, "pod": {"resources": {"requests": {"cpu": "10m"}}}});
        let gateway = kube.apply(manifest("EtcdGateway", platform, "main", spec, json!({}))).await?;
        gateway.wait_field("/status/readyReplicas", json!(2)).await?;
        let named = json!({"gatewayRef": {"name": "main"}, "allowedNamespaces": [scene.team], "managed": managed_spec(json!({"replicas": 1}))});
        let object = kube.apply(manifest("EtcdCluster", platform, "hub", named, json!({}))).await?;
        let hub = Managed(Cluster { object, admin_secret: kube.secret(platform, "hub-admin") });
        hub.settled().await?;
        hub.wait_condition("FullLimits", "True").await?;
        let tenant = scene.tenant(&hub, "app", json!({})).await?;
        write_from_a_pod(&tenant).await?;

        let pods = async || {
            let mut pods = kube.list("v1", "Pod", platform).await?;
            pods.retain(|pod| pod["metadata"]["labels"]["etcdetcetc.io/gateway"] == "main");
            anyhow::Ok(pods)
        };
        let (before, inside) = (pods().await?, tenant.access().await?);
        let port = kube.object("v1", "Service", platform, "main-gateway").field("/spec/ports/0/nodePort").await?;
        let outside = format!("https://{}:{port}", before[0]["status"]["hostIP"].as_str().context("no node")?);
        let (is_over, writes) = (Cell::new(false), Cell::new(0));
        // etcdctl does not retry a write, so each has to be served.
        let write = async {
            while !is_over.get() {
                inside.etcdctl(Version::DEFAULT, &["put", "count", &writes.get().to_string()]).await?;
                writes.set(writes.get() + 1);
                tokio::time::sleep(Duration::from_millis(300)).await;
            }
            anyhow::Ok(())
        };
        let change = async {
            gateway.patch_spec(json!({"externalEndpoints": [outside]})).await?;
            tenant.config_map().wait_key("externalEndpoints", &outside).await?;
            let access = tenant.access().await?;
            eventually("the new certificate", async || access.get("count").await).await?;
            ensure!(pods().await?.iter().all(|pod| before.iter().any(|it| it["metadata"]["uid"] == pod["metadata"]["uid"])));

            kube.kubectl(&["rollout", "restart", "deployment/main-gateway", "--namespace", platform]).await?;
            let are_replaced = async || {
                let now = pods().await?;
                ensure!(now.len() == 2 && now.iter().all(|pod| before.iter().all(|it| it["metadata"]["uid"] != pod["metadata"]["uid"])));
                Ok(())
            };
            testbed::wait::within(Duration::from_secs(240), "new pods", are_replaced).await?;
            is_over.set(true);
            Ok(())
        };
        tokio::try_join!(write, change)?;
        assert!(writes.get() > 3);
        gateway.wait_condition("Degraded", "False").await?;
        assert!(tenant.events().await?.iter().all(|event| event.reason != "GatewayNotReady" || !event.warning));
        kube.kubectl(&["scale", "etcdgateway/main", "--replicas=1", "--namespace", platform]).await?;
        gateway.wait_field("/status/replicas", json!(1)).await
    })
    .await
}
