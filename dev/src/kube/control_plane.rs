//! An API server that is ready for the operator: CRDs, the operator's account, and controllers.

use std::{
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{ApiEndpoint, ApiServer, Kube, Kubernetes, api_server::kubeconfig};
use crate::{
    Etcd,
    etcd::{self, Clients, Peers},
    process::{self, Process},
    sandbox::{self, Folder},
    tools,
};

/// Generated from the chart, whose role is thus the operator's in every test.
const MANIFEST: &str = include_str!("../../../deploy/operator.yaml");

/// A Kubernetes cluster that collects garbage and deletes namespaces. Only a node's runs pods.
#[derive(Debug, Deserialize, Serialize)]
pub struct ControlPlane {
    pub api_server: ApiEndpoint,
    pub(crate) operator_program: PathBuf,
    operator_token: String,
    /// Absent in all but the process that started them.
    #[serde(skip)]
    servers: Option<Servers>,
}

#[derive(Debug)]
struct Servers {
    _controllers: Process,
    api_server: ApiServer,
    _storage: Etcd,
    _folder: Folder,
}

impl ControlPlane {
    /// Starts one, with the CRDs that the `operator` binary prints.
    pub async fn start(operator: impl AsRef<Path>) -> Result<Self> {
        Self::start_with(operator, Etcd::builder()).await
    }

    /// Keeps Kubernetes' objects in an etcd that `storage` builds.
    pub async fn start_with(operator: impl AsRef<Path>, storage: etcd::Builder) -> Result<Self> {
        Self::start_on(None, Kubernetes::Default, operator.as_ref(), storage).await
    }

    /// With another release of kube-apiserver.
    pub async fn start_at(operator: impl AsRef<Path>, release: Kubernetes) -> Result<Self> {
        Self::start_on(None, release, operator.as_ref(), Etcd::builder()).await
    }

    /// Given the address of a `node`, it runs every controller.
    pub(crate) async fn start_on(
        node: Option<Ipv4Addr>,
        release: Kubernetes,
        operator: &Path,
        storage: etcd::Builder,
    ) -> Result<Self> {
        let mut print_crds = sandbox::command(operator)?;
        print_crds.arg("crds");
        let crds = process::run(print_crds).await?;

        let storage =
            storage.clients(Clients::Plain).peers(Peers::Plain).auth_off().start().await?;
        let api_server = ApiServer::start_on(
            node,
            release,
            &storage.root(),
            &["--etcd-compaction-interval=0".to_owned()],
        )
        .await?;
        let kube = api_server.admin().await?;
        // Tests start operators of their own, which this one would fight.
        let objects = MANIFEST.split("\n---\n").filter(|it| !it.contains("\nkind: Deployment\n"));
        kube.apply_yaml(&objects.chain([crds.as_str()]).collect::<Vec<_>>().join("\n---\n"))
            .await?;
        kube.kubectl(&["wait", "--for=condition=Established", "--timeout=60s", "crd", "--all"])
            .await?;
        let token = kube
            .kubectl(&[
                "create",
                "token",
                "etcdetcetc",
                "--namespace=etcdetcetc",
                "--duration=720h",
            ])
            .await?;

        // Started after the CRDs, since the garbage collector looks for new kinds only every 30 s.
        let folder = Folder::new("kube-controller-manager")?;
        let mut command = sandbox::command(tools::program("kube-controller-manager")?)?;
        command.args(["--kubeconfig", api_server.admin_kubeconfig()]).args([
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        ]);
        match node {
            Some(_) => command
                .args(["--root-ca-file", &folder.write("ca.crt", api_server.authority.root())?])
                .args(["--flex-volume-plugin-dir", &folder.file("volume-plugins")])
                .args(["--pvclaimbinder-sync-period=2s", "--node-monitor-grace-period=10m"]),
            None => command.arg("--controllers=garbagecollector,namespace,clusterrole-aggregation"),
        };
        Ok(Self {
            api_server: api_server.clone(),
            operator_program: operator.to_owned(),
            operator_token: token.trim().to_owned(),
            servers: Some(Servers {
                _controllers: Process::spawn(command, folder.file("log"))?,
                api_server,
                _storage: storage,
                _folder: folder,
            }),
        })
    }

    /// Kills the API server and starts it again, without waiting for it to serve.
    pub fn restart_api_server(&self) -> Result<()> {
        self.servers.as_ref().context("another process owns it")?.api_server.process.restart()
    }

    /// A new client with every right. It belongs to the current runtime.
    pub async fn admin(&self) -> Result<Kube> {
        self.api_server.admin().await
    }

    /// The text of a kubeconfig for the operator's service account, at the API server or its proxy.
    pub fn operator_kubeconfig(&self, url: &str) -> String {
        kubeconfig(url, &self.api_server.authority, json!({"token": self.operator_token}))
    }
}
