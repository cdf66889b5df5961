//! An API server that is ready for the operator: CRDs, the operator's account, and controllers.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::{ApiServer, Kube, api_server::kubeconfig};
use crate::{
    Etcd,
    etcd::{Clients, Peers},
    process::{self, Process},
    sandbox::{self, Folder},
    tools,
};

/// The one source of the operator's rights in every test.
const OPERATOR_RBAC: &str = include_str!("../../operator-rbac.yaml");

/// A Kubernetes cluster without nodes. It collects garbage and deletes namespaces.
#[derive(Debug)]
pub struct ControlPlane {
    _controllers: Process,
    pub api_server: ApiServer,
    pub(crate) operator_program: PathBuf,
    operator_token: String,
    _storage: Etcd,
    _folder: Folder,
}

impl ControlPlane {
    /// Starts one, with the CRDs that the `operator` binary prints.
    pub async fn start(operator: impl AsRef<Path>) -> Result<Self> {
        let mut print_crds = sandbox::command(operator.as_ref())?;
        print_crds.arg("crds");
        let crds = process::run(print_crds).await?;

        let storage =
            Etcd::builder().clients(Clients::Plain).peers(Peers::Plain).auth_off().start().await?;
        let api_server = ApiServer::start(&storage.root(), "/registry").await?;
        let kube = api_server.admin().await?;
        kube.apply_yaml(&format!("{OPERATOR_RBAC}\n---\n{crds}")).await?;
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
            "--controllers=garbage-collector-controller,namespace-controller",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        ]);
        Ok(Self {
            _controllers: Process::spawn(command, folder.file("log"))?,
            api_server,
            operator_program: operator.as_ref().to_owned(),
            operator_token: token.trim().to_owned(),
            _storage: storage,
            _folder: folder,
        })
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
