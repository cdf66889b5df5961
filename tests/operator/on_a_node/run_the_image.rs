//! An administrator runs the operator's image on a kubelet, and a team's pod uses its slice.

use testbed::node::ETCD_REPOSITORY;

use crate::support::*;

/// Runs a `restricted` pod that knows only what it mounts, and writes `hello` under the prefix.
pub async fn write_from_a_pod(tenant: &Tenant) -> Result<()> {
    let output = tenant.secret().name;
    let variable = |name: &str, source: &str, key: &str| json!({"name": name, "valueFrom": {source: {"name": output, "key": key}}});
    let container = json!({
        "image": format!("{ETCD_REPOSITORY}:v{}", Version::V3_5.number()?),
        "command": ["etcdctl", "--cacert=/etcd/ca.crt", "--dial-timeout=30s", "put", "$(PREFIX)hello", "from a pod"],
        "env": [
            variable("ETCDCTL_ENDPOINTS", "configMapKeyRef", "endpoints"),
            variable("PREFIX", "configMapKeyRef", "prefix"),
            variable("ETCDCTL_USER", "secretKeyRef", "username"),
            variable("ETCDCTL_PASSWORD", "secretKeyRef", "password"),
        ],
        "volumeMounts": [{"name": "etcd", "mountPath": "/etcd"}],
        "securityContext": {
            "runAsUser": 1000,
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    let mut pod = script_pod(&tenant.namespace, &tenant.name, "", container);
    pod["spec"]["volumes"] = json!([{"name": "etcd", "secret": {"secretName": output}}]);
    output_of(&start_pod(tenant.kube(), pod).await?).await?;
    let written = tenant.access().await?.get(&tenant.key("hello")).await?;
    ensure!(written.as_deref() == Some("from a pod"), "the key holds {written:?}");
    Ok(())
}

#[tokio::test]
async fn under_roles_alone_two_replicas_serve_tenants_and_outlast_an_eviction() -> Result<()> {
    on_node(async |node| {
        let scene = Scene::installed(node, json!({"replicaCount": 2})).await?;
        let (kube, release) = (&scene.kube, &scene.operator);
        let etcd = node.etcd().start().await?;
        let hub = scene.hub(&etcd).await?;
        let tenant = scene.tenant(&hub, "app", json!({"deletionPolicy": "Delete"})).await?;
        write_from_a_pod(&tenant).await?;

        let lease =
            kube.object("coordination.k8s.io/v1", "Lease", &release.namespace, &release.name);
        let leader = lease.text("/spec/holderIdentity").await?;
        let pod = kube.object("v1", "Pod", &release.namespace, &leader);
        let listener = Listener(format!("{}:8080", address_of(&pod).await?));
        listener.wait_metric(r#"tenants{reason="Ready"}"#, |count| count == 1.0).await?;
        let service = format!("{}-metrics.{}.svc:8080", release.name, release.namespace);
        Listener(service).wait_status("/metrics", 200).await?;

        let budget =
            kube.object("policy/v1", "PodDisruptionBudget", &release.namespace, &release.name);
        budget.wait_field("/status/disruptionsAllowed", json!(1)).await?;
        let pods = kube::Api::<k8s_openapi::api::core::v1::Pod>::namespaced(
            kube.client(),
            &release.namespace,
        );
        pods.evict(&leader, &Default::default()).await?;
        pod.gone().await?;
        scene.tenant(&hub, "later", json!({})).await?.ensure_works().await?;
        tenant.delete().await?;
        tenant.gone().await?;
        assert_eq!(etcd.root().get(&tenant.key("hello")).await?, None);

        release.ready().await?;
        let log = release.log().await?;
        assert!(log.contains("Reconciling") && !log.contains("forbidden"), "{log}");
        Ok(())
    })
    .await
}
