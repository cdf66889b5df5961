//! A managed cluster from apply to three voters, beside three etcds that start all at once.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testbed::{Kube, Object, Operator, etcd::Version, node::ETCD_REPOSITORY, wait::within};

use crate::{
    Bench,
    report::{Samples, Target},
};

const MEMBERS: u8 = 3;
/// etcd takes no new member for this long after one has joined.
const SECONDS_BETWEEN_JOINS: f64 = 5.0;
const PATIENCE: Duration = Duration::from_secs(300);

pub async fn run(bench: &mut Bench) -> Result<()> {
    let Some(node) = bench.in_node().await? else {
        return Ok(());
    };
    let (kube, version) = (node.plane.admin().await?, Version::DEFAULT.number()?);
    let _operator = Operator::builder(&node.plane).as_in_production().start()?;
    let (mut plain, mut managed) = <(Samples, Samples)>::default();
    for run in 0..bench.runs {
        let namespace = open(&kube, &format!("plain-{run}")).await?;
        let start = Instant::now();
        kube.apply(peer_service(&namespace.name)).await?;
        let set = kube.apply(stateful_set(&namespace.name, &version)).await?;
        all_ready(&set, async || Ok(true)).await?;
        plain.add_seconds(start.elapsed());
        close(&namespace).await?;

        let namespace = open(&kube, &format!("managed-{run}")).await?;
        let start = Instant::now();
        let cluster = kube.apply(cluster(&namespace.name, &version)).await?;
        all_ready(&cluster, async || cluster.is_ready().await).await?;
        managed.add_seconds(start.elapsed());
        close(&namespace).await?;
    }
    let report = &mut bench.report;
    let plain = report.figure("a plain StatefulSet of three", &plain, "s");
    let managed = report.figure("a managed cluster of three", &managed, "s");
    let floor = f64::from(MEMBERS) * plain + SECONDS_BETWEEN_JOINS;
    report.target("managed, over the floor", managed / floor, "times", Target::AtMost(1.25));
    Ok(())
}

/// Neither side is to wait for the namespace's service account.
async fn open(kube: &Kube, name: &str) -> Result<Object> {
    let namespace = kube.create_namespace(name).await?;
    let account = kube.object("v1", "ServiceAccount", name, "default");
    account.eventually("the service account", async || account.get().await).await?;
    Ok(namespace)
}

async fn close(namespace: &Object) -> Result<()> {
    namespace.delete().await?;
    let is_gone = async || namespace.get_opt().await?.is_none().then_some(()).context("it stays");
    within(PATIENCE, "the namespace to go", is_gone).await
}

async fn all_ready(object: &Object, is_ready: impl AsyncFn() -> Result<bool>) -> Result<()> {
    within(PATIENCE, "three ready members", async || {
        ensure!(object.field("/status/readyReplicas").await? == MEMBERS && is_ready().await?);
        Ok(())
    })
    .await
}

fn cluster(namespace: &str, version: &str) -> Value {
    json!({
        "apiVersion": "etcdetcetc.io/v1alpha1",
        "kind": "EtcdCluster",
        "metadata": {"namespace": namespace, "name": "hub"},
        "spec": {"managed": {"version": version, "imageRepository": ETCD_REPOSITORY, "tenantAccess": "Direct"}},
    })
}

fn peer_service(namespace: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"namespace": namespace, "name": "etcd"},
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": true, "selector": {"app": "etcd"}},
    })
}

/// Without TLS or auth, on the same volumes and with the same probe as a managed member.
fn stateful_set(namespace: &str, version: &str) -> Value {
    let url =
        |pod: &str, port: u16| format!("http://{pod}.etcd.{namespace}.svc.cluster.local:{port}");
    let peers = (0..MEMBERS).map(|index| format!("etcd-{index}"));
    let peers: Vec<String> = peers.map(|pod| format!("{pod}={}", url(&pod, 2380))).collect();
    let container = json!({
        "name": "etcd",
        "image": format!("{ETCD_REPOSITORY}:v{version}"),
        "command": [
            "etcd",
            "--name=$(POD)",
            "--data-dir=/data/etcd",
            "--listen-client-urls=http://0.0.0.0:2379",
            "--listen-peer-urls=http://0.0.0.0:2380",
            format!("--advertise-client-urls={}", url("$(POD)", 2379)),
            format!("--initial-advertise-peer-urls={}", url("$(POD)", 2380)),
            format!("--initial-cluster={}", peers.join(",")),
        ],
        "env": [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "readinessProbe": {"httpGet": {"path": "/health", "port": 2379}, "periodSeconds": 1, "timeoutSeconds": 2},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    });
    json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"namespace": namespace, "name": "etcd"},
        "spec": {
            "replicas": MEMBERS,
            "serviceName": "etcd",
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": {"app": "etcd"}},
            "template": {
                "metadata": {"labels": {"app": "etcd"}},
                "spec": {"enableServiceLinks": false, "containers": [container]},
            },
            "volumeClaimTemplates": [{
                "metadata": {"name": "data"},
                "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}},
            }],
        },
    })
}
