//! An administrator's client that works on plain manifests, as a user does.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use kube::{
    Api, Client, Config,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::{Map, Value, json};

use super::{Object, api_server::base64};
use crate::{
    Data,
    process::{self, lock, tail},
    sandbox::{self, Folder},
    tools,
};

/// A client of one API server. Its clones share the logs that a failed wait prints.
#[derive(Clone)]
pub struct Kube {
    client: Client,
    kubeconfig: String,
    kubectl_cache: String,
    logs: Arc<Mutex<Vec<PathBuf>>>,
}

impl Kube {
    pub(super) async fn connect(kubeconfig: &str, kubectl_cache: String) -> Result<Self> {
        crate::tls::set_default();
        let file = Kubeconfig::read_from(kubeconfig)?;
        let mut config =
            Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
        // Loopback is never behind the proxy that the environment names.
        config.proxy_url = None;
        Ok(Self {
            client: config.try_into()?,
            kubeconfig: kubeconfig.to_owned(),
            kubectl_cache,
            logs: Arc::default(),
        })
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The path of its kubeconfig.
    pub fn kubeconfig(&self) -> &str {
        &self.kubeconfig
    }

    /// A handle on an object, which need not exist. `namespace` is empty for cluster-scoped kinds.
    pub fn object(&self, api_version: &str, kind: &str, namespace: &str, name: &str) -> Object {
        Object::new(self.clone(), api_version, kind, namespace, name)
    }

    /// Every object of a kind in a namespace.
    pub async fn list(&self, api_version: &str, kind: &str, namespace: &str) -> Result<Vec<Value>> {
        let objects = self.api(api_version, kind, namespace).list(&ListParams::default()).await?;
        objects.iter().map(|object| Ok(serde_json::to_value(object)?)).collect()
    }

    pub fn api(&self, api_version: &str, kind: &str, namespace: &str) -> Api<DynamicObject> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        match namespace {
            "" => Api::all_with(self.client(), &resource),
            _ => Api::namespaced_with(self.client(), namespace, &resource),
        }
    }

    pub fn secret(&self, namespace: &str, name: &str) -> Object {
        self.object("v1", "Secret", namespace, name)
    }

    pub fn config_map(&self, namespace: &str, name: &str) -> Object {
        self.object("v1", "ConfigMap", namespace, name)
    }

    pub fn namespace(&self, name: &str) -> Object {
        self.object("v1", "Namespace", "", name)
    }

    pub async fn create_namespace(&self, name: &str) -> Result<Object> {
        self.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
            .await
    }

    /// Applies a manifest on the server side. Fields that the last one had and this one lacks go.
    pub async fn apply(&self, manifest: Value) -> Result<Object> {
        let text = |pointer| manifest.pointer(pointer).and_then(Value::as_str);
        let required =
            |pointer| text(pointer).with_context(|| format!("the manifest has no {pointer}"));
        let namespace = text("/metadata/namespace").unwrap_or_default();
        let object = self.object(
            required("/apiVersion")?,
            required("/kind")?,
            namespace,
            required("/metadata/name")?,
        );
        object.apply(&manifest).await?;
        Ok(object)
    }

    /// Applies YAML documents with the real `kubectl`.
    pub async fn apply_yaml(&self, yaml: &str) -> Result<String> {
        let folder = Folder::new("manifests")?;
        self.kubectl(&["apply", "--server-side", "--filename", &folder.write("all.yaml", yaml)?])
            .await
    }

    /// Runs the real `kubectl`, and returns what it printed.
    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        let mut command = sandbox::command(tools::program("kubectl")?)?;
        command
            .args(["--kubeconfig", &self.kubeconfig, "--cache-dir", &self.kubectl_cache])
            .args(args);
        let outcome = process::run(command).await;
        outcome.map_err(|error| {
            anyhow::anyhow!("kubectl {}: {error:#}{}", args.join(" "), self.log_tails())
        })
    }

    /// Has failed waits print the end of this log.
    pub fn show_log_on_failure(&self, log: &Path) {
        lock(&self.logs).push(log.to_owned());
    }

    pub(super) fn log_tails(&self) -> String {
        let logs = lock(&self.logs);
        let kept = logs.iter().filter(|log| log.exists());
        kept.map(|log| format!("\n--- the end of {}\n{}", log.display(), tail(log))).collect()
    }
}

/// The manifest of a Secret.
pub fn secret(namespace: &str, name: &str, data: &Data) -> Value {
    let data: Map<_, _> =
        data.iter().map(|(key, value)| (key.clone(), json!(base64(value)))).collect();
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": namespace, "name": name}, "data": data})
}

/// The manifest of a ConfigMap.
pub fn config_map(namespace: &str, name: &str, data: &Data) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": namespace, "name": name}, "data": data})
}
