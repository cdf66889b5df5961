//! An EtcdGateway whose replicas are processes on loopback, for a Kubernetes cluster that has no node.
//!
//! Each replica has a Pod object with its address, and a folder that follows the gateway's Secret.

use std::{ops::Deref, path::Path, time::Duration};

use anyhow::{Context, Result};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{
    Kube, Listener, Object, Port,
    process::Process,
    sandbox::{self, Folder},
};

const CONFIG_FILE: &str = "config.json";
const MOUNT_INTERVAL: Duration = Duration::from_millis(200);

/// Has every method of [`Object`]. Dropping it kills the replicas.
pub struct Gateway {
    pub object: Object,
    pub replicas: Vec<Replica>,
    /// The folder with the replicas' configuration.
    pub folder: Folder,
    _mount: JoinSet<()>,
}

pub struct Replica {
    pub process: Process,
    pub pod: Object,
    pub endpoint: String,
    pub metrics: Listener,
    _ports: [Port; 2],
}

impl Gateway {
    /// Applies the gateway, with its replicas as `externalEndpoints`, and waits until it is Ready.
    pub async fn start(
        kube: &Kube,
        program: &Path,
        (namespace, name): (&str, &str),
        count: usize,
    ) -> Result<Self> {
        let ports = (0..count)
            .map(|_| Ok([Port::reserve()?, Port::reserve()?]))
            .collect::<Result<Vec<_>>>()?;
        let endpoints = Vec::from_iter(ports.iter().map(|[client, _]| client.url("https")));
        let metadata = json!({"namespace": namespace, "name": name});
        // If there is a node after all, neither the Deployment's pods nor ours may run on it.
        let nowhere = json!({"nodeSelector": {"none": "none"}});
        let spec = json!({"replicas": count, "externalEndpoints": endpoints, "pod": nowhere});
        let manifest = json!({"apiVersion": "etcdetcetc.io/v1alpha1", "kind": "EtcdGateway", "metadata": metadata, "spec": spec});
        let object = kube.apply(manifest).await?;
        kube.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}))
            .await?;

        let (folder, secret) =
            (Folder::new("gateway")?, kube.secret(namespace, &format!("{name}-gateway")));
        object.eventually("its Secret", async || mount(&secret, folder.path()).await).await?;
        let path = folder.path().to_owned();
        let follow = async move {
            loop {
                tokio::time::sleep(MOUNT_INTERVAL).await;
                // Like a kubelet, it keeps the last files while the API server is away.
                let _ = mount(&secret, &path).await;
            }
        };
        let mut gateway =
            Self { object, replicas: Vec::new(), folder, _mount: JoinSet::from_iter([follow]) };
        for ports in ports {
            let replica = gateway.start_replica(program, ports).await?;
            gateway.replicas.push(replica);
        }
        gateway.wait_field("/status/readyReplicas", json!(count)).await?;
        Ok(gateway)
    }

    async fn start_replica(&self, program: &Path, ports: [Port; 2]) -> Result<Replica> {
        let name = format!("{}-gateway-{}", self.name, self.replicas.len());
        let [client, metrics] = ports.each_ref().map(Port::address);
        let mut command = sandbox::command(program)?;
        command
            .env_clear()
            .env("NO_COLOR", "1")
            .args(["gateway", "--shutdown-delay=0s", "--config"])
            .arg(self.folder.path());
        command.args([format!("--listen={client}"), format!("--metrics-listen={metrics}")]);
        let process = Process::spawn(command, self.folder.file(&format!("{name}.log")))?;
        self.kube().show_log_on_failure(process.log_path());
        let named = json!([{"name": "client", "containerPort": client.port()}, {"name": "metrics", "containerPort": metrics.port()}]);
        let spec = json!({"serviceAccountName": self.name, "schedulerName": "none", "containers": [{"name": "gateway", "image": "none", "ports": named}]});
        let metadata = json!({"namespace": self.namespace, "name": name, "labels": {"etcdetcetc.io/gateway": self.name}});
        let manifest: Value =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        let pod =
            self.eventually("its Pod", async || self.kube().apply(manifest.clone()).await).await?;
        let (endpoint, metrics) = (ports[0].url("https"), Listener(metrics.to_string()));
        let replica = Replica { process, pod, endpoint, metrics, _ports: ports };
        replica.ready().await?;
        let status = Patch::Merge(
            json!({"status": {"podIP": client.ip(), "conditions": [{"type": "Ready", "status": "True"}]}}),
        );
        self.kube()
            .api("v1", "Pod", &self.namespace)
            .patch_status(&name, &PatchParams::default(), &status)
            .await?;
        Ok(replica)
    }
}

impl Replica {
    pub async fn ready(&self) -> Result<()> {
        self.metrics.wait_status("/readyz", 200).await.with_context(|| self.process.log())
    }
}

async fn mount(secret: &Object, folder: &Path) -> Result<()> {
    let config = secret.data().await?.remove(CONFIG_FILE).context("it has no configuration")?;
    std::fs::write(folder.join("next"), config)?;
    Ok(std::fs::rename(folder.join("next"), folder.join(CONFIG_FILE))?)
}

impl Deref for Gateway {
    type Target = Object;

    fn deref(&self) -> &Object {
        &self.object
    }
}
