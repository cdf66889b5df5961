//! The gateway's own pods, from the operator's image, in front of a new managed cluster that names none.

use std::cell::Cell;

use super::run_the_image::write_from_a_pod;
use crate::support::*;

#[tokio::test]
async fn it_is_reached_through_its_service_and_serves_through_a_rolling_update_and_a_new_certificate()
-> Result<()> {
    on_node(async |node| {
        let scene = Scene::installed(node, json!({})).await?;
        let (kube, platform) = (&scene.kube, &scene.platform);
        let shared = json!({
            "imagePullSecrets": [{"name": "registry"}],
            "securityContext": {"runAsUser": 4242},
            "tolerations": [{"key": "dedicated", "operator": "Exists"}],
        });
        let pod = with_fields(shared.clone(), &json!({"resources": {"requests": {"cpu": "25m"}}}));
        let hub = scene.apply_managed("hub", json!({"replicas": 1, "tenantAccess": null, "pod": pod})).await?;
        hub.wait_event("GatewayCreated").await?;
        let gateway = kube.object(API_VERSION, "EtcdGateway", platform, "default");
        assert_eq!(gateway.field("/spec/pod").await?, shared);
        gateway.patch_spec(json!({"service": {"type": "NodePort"}, "pod": {"resources": {"requests": {"cpu": "10m"}}}})).await?;
        gateway.wait_field("/status/readyReplicas", json!(2)).await?;
        hub.settled().await?;
        hub.wait_condition("FullLimits", "True").await?;
        let tenant = scene.tenant(&hub, "app", json!({})).await?;
        write_from_a_pod(&tenant).await?;

        let pods = async || {
            let mut pods = kube.list("v1", "Pod", platform).await?;
            pods.retain(|pod| pod["metadata"]["labels"]["etcdetcetc.io/gateway"] == "default");
            anyhow::Ok(pods)
        };
        let has_new_pods = async || {
            let pods = pods().await?;
            let is_new = |pod: &Value| pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "10m";
            ensure!(pods.len() == 2 && pods.iter().all(is_new));
            Ok(())
        };
        testbed::wait::within(Duration::from_secs(240), "the edited pods", has_new_pods).await?;
        // The tenant has only the Service's name, so the plugin forwards a port.
        let (plugin, team) = (Plugin::new(kube.kubeconfig())?, &scene.team);
        let forwarded = async || plugin.says(0, &format!("-n {team} ctl app -- put forwarded yes"), &["OK"]).await;
        eventually("a call through a port-forward", forwarded).await?;
        let (before, inside) = (pods().await?, tenant.access().await?);
        let port = kube.object("v1", "Service", platform, "default-gateway").field("/spec/ports/0/nodePort").await?;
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
            eventually("the writer's load to show", async || {
                let rows = plugin.json(0, &format!("-n {team} top")).await?;
                ensure!(rows[0]["callsPerSecond"].as_f64() > Some(0.0), "{rows}");
                Ok(())
            })
            .await?;
            gateway.patch_spec(json!({"externalEndpoints": [outside]})).await?;
            tenant.config_map().wait_key("externalEndpoints", &outside).await?;
            let access = tenant.access().await?;
            eventually("the new certificate", async || access.get("count").await).await?;
            ensure!(pods().await?.iter().all(|pod| before.iter().any(|it| it["metadata"]["uid"] == pod["metadata"]["uid"])));

            kube.kubectl(&["rollout", "restart", "deployment/default-gateway", "--namespace", platform]).await?;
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
        kube.kubectl(&["scale", "etcdgateway/default", "--replicas=1", "--namespace", platform]).await?;
        gateway.wait_field("/status/replicas", json!(1)).await?;

        let lose_status = ["patch", "etcdcluster/hub", "--namespace", platform, "--subresource=status", "--type=json"];
        kube.kubectl(&[&lose_status[..], &[r#"--patch=[{"op": "remove", "path": "/status/managed"}]"#]].concat()).await?;
        hub.wait_field("/status/managed/defaultGateway", json!(true)).await?;
        hub.edit(json!({"tenantAccess": "Direct"})).await?;
        assert_eq!(scene.tenant(&hub, "direct", json!({})).await?.text("/status/access").await?, "Direct");
        assert_eq!(tenant.text("/status/access").await?, "Gateway");
        ensure_refused(hub.patch_spec(json!({"gatewayRef": {"name": "default"}})).await, "tenantAccess")
    })
    .await
}
