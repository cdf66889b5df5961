//! The Helm chart, through the real `helm`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    Kube, Object, process,
    sandbox::{self, Folder},
    tools,
};

/// A path in the checkout, such as `charts/etcdetcetc`.
pub fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// The chart's folder.
pub fn source() -> String {
    in_checkout("charts/etcdetcetc").display().to_string()
}

#[derive(Clone, Copy, Debug)]
pub enum Helm {
    V3,
    V4,
}

impl Helm {
    pub const BOTH: [Self; 2] = [Self::V3, Self::V4];

    /// Runs it with none of the user's settings, and no cluster unless `args` name one.
    pub async fn run(self, args: &[&str]) -> Result<String> {
        let home = Folder::new("helm")?;
        let program = if matches!(self, Self::V3) { "helm3" } else { "helm" };
        let mut command = sandbox::command(tools::program(program)?)?;
        command.env_clear().env("HOME", home.path()).current_dir(home.path()).args(args);
        process::run(command).await
    }

    /// The chart's objects, as YAML, for the release `etcdetcetc`.
    pub async fn template(self, namespace: &str, values: &Value) -> Result<String> {
        let folder = Folder::new("values")?;
        let values = folder.write("values.json", values.to_string())?;
        self.run(&["template", "etcdetcetc", &source(), "-n", namespace, "-f", &values]).await
    }
}

/// A release, which need not be installed yet.
#[derive(Clone)]
pub struct Release {
    pub namespace: String,
    pub name: String,
    helm: Helm,
    kube: Kube,
}

impl Release {
    /// With `etcdetcetc` in `name`, the release's objects have that very name.
    pub fn new(helm: Helm, kube: &Kube, namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into(), helm, kube: kube.clone() }
    }

    /// Installs or upgrades it from a folder or a package, and returns the notes. Does not wait.
    pub async fn install(&self, chart: &str, values: &Value, flags: &[&str]) -> Result<String> {
        let folder = Folder::new("values")?;
        let values = folder.write("values.json", values.to_string())?;
        let args = ["upgrade", "--install", "--create-namespace", &self.name, chart, "-f", &values];
        self.helm(&[&args, flags].concat()).await
    }

    pub async fn uninstall(&self) -> Result<()> {
        self.helm(&["uninstall", &self.name]).await.map(drop)
    }

    pub fn deployment(&self) -> Object {
        self.kube.object("apps/v1", "Deployment", &self.namespace, &self.name)
    }

    /// Waits until the pods are exactly those that the Deployment asks for, and all are ready.
    pub async fn ready(&self) -> Result<()> {
        let deployment = self.deployment();
        let check = async || {
            let object = deployment.get().await?;
            let (wanted, status) = (&object["spec"]["replicas"], &object["status"]);
            ensure!(status["observedGeneration"] == object["metadata"]["generation"], "it is new");
            for count in ["updatedReplicas", "readyReplicas"] {
                ensure!(*wanted == status[count].as_u64().unwrap_or(0), "{count} is not {wanted}");
            }
            let pods = self.pods().await?;
            ensure!(*wanted == pods.len(), "the pods are {pods:?}");
            Ok(())
        };
        deployment.eventually("its pods", check).await
    }

    /// Scales the operator and waits. Zero stops it.
    pub async fn scale(&self, replicas: u32) -> Result<()> {
        self.deployment().patch_spec(json!({"replicas": replicas})).await?;
        self.ready().await
    }

    pub async fn pods(&self) -> Result<Vec<Object>> {
        let pods = self.kube.list("v1", "Pod", &self.namespace).await?;
        let ours = pods.iter().map(|pod| &pod["metadata"]);
        ours.filter(|pod| pod["labels"]["app.kubernetes.io/instance"] == *self.name)
            .map(|pod| {
                let name = pod["name"].as_str().context("a pod has no name")?;
                Ok(self.kube.object("v1", "Pod", &self.namespace, name))
            })
            .collect()
    }

    /// All that its present pods have printed.
    pub async fn log(&self) -> Result<String> {
        let selector = format!("--selector=app.kubernetes.io/instance={}", self.name);
        self.kube.kubectl(&["logs", "--namespace", &self.namespace, &selector, "--tail=-1"]).await
    }

    async fn helm(&self, args: &[&str]) -> Result<String> {
        let place = ["--kubeconfig", self.kube.kubeconfig(), "--namespace", &self.namespace];
        self.helm.run(&[args, &place].concat()).await
    }
}
