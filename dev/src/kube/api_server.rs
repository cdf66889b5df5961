//! A real kube-apiserver with RBAC and service account tokens.

use std::{
    net::{Ipv4Addr, SocketAddr},
    ops::Deref,
    path::{Path, PathBuf},
};

use anyhow::Result;
use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Kube;
use crate::{
    Access, Port,
    pki::{Authority, Identity, Key, KeyKind, Profile},
    process::Process,
    sandbox::{self, Folder},
    tools,
};

/// A release of kube-apiserver.
#[derive(Clone, Copy, Debug)]
pub enum Kubernetes {
    /// The oldest that the chart allows.
    Oldest,
    /// That of the kubelet and the controllers.
    Default,
    Newest,
}

impl Kubernetes {
    fn api_server(self) -> &'static str {
        match self {
            Self::Oldest => "kube-apiserver-oldest",
            Self::Default => "kube-apiserver",
            Self::Newest => "kube-apiserver-newest",
        }
    }
}

/// A running kube-apiserver, with no controllers and none of our CRDs.
#[derive(Debug)]
pub struct ApiServer {
    pub process: Process,
    endpoint: ApiEndpoint,
    program: PathBuf,
    /// All but those for its etcd.
    arguments: Vec<String>,
    _port: Port,
    folder: Folder,
}

/// The way to an API server, which another process may own.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ApiEndpoint {
    pub(crate) authority: Authority,
    pub(crate) address: SocketAddr,
    admin_kubeconfig: String,
    kubectl_cache: String,
}

impl ApiServer {
    /// Starts one that keeps its objects under `prefix` in the etcd that `storage` reaches.
    pub async fn start(storage: &Access, prefix: &str) -> Result<Self> {
        // A direct tenant may not compact.
        let flags = [format!("--etcd-prefix={prefix}"), "--etcd-compaction-interval=0".to_owned()];
        Self::start_with(storage, &flags).await
    }

    /// Starts one as for an etcd of its own. It compacts at `interval`, or else every five minutes.
    pub async fn start_plain(storage: &Access, interval: Option<&str>) -> Result<Self> {
        let flag = interval.map(|interval| format!("--etcd-compaction-interval={interval}"));
        Self::start_with(storage, flag.as_slice()).await
    }

    pub async fn start_with(storage: &Access, flags: &[String]) -> Result<Self> {
        Self::start_on(None, Kubernetes::Default, storage, flags).await
    }

    /// Starts it again with another etcd, and all else as before.
    pub async fn restart_on(&mut self, storage: &Access) -> Result<()> {
        self.process.kill();
        self.process = spawn(&self.program, &self.arguments, storage, &self.folder)?;
        self.wait_until_ready().await
    }

    /// Does what a kubelet does when a mounted Secret changes.
    pub fn replace_etcd_identity(&self, identity: &Identity) -> Result<()> {
        self.folder.write("etcd-certfile", &identity.cert)?;
        self.folder.write("etcd-keyfile", &identity.key).map(drop)
    }

    /// Given the address of a `node`, it serves that node's pods too.
    pub(super) async fn start_on(
        node: Option<Ipv4Addr>,
        release: Kubernetes,
        storage: &Access,
        flags: &[String],
    ) -> Result<Self> {
        let folder = Folder::new("kube-apiserver")?;
        let port = Port::reserve()?;
        let authority = Authority::new("Kubernetes CA")?;
        let serving = authority.issue(api_server_profile())?;
        let token_key = Key::generate(KeyKind::EcdsaPkcs8)?;

        let mut arguments = match node {
            Some(address) => [
                &format!("--advertise-address={address}"),
                "--kubelet-preferred-address-types=InternalIP",
                "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            ]
            .map(str::to_owned),
            None => [
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                // Endpoints may not hold a loopback address.
                "--endpoint-reconciler-type=none",
            ]
            .map(str::to_owned),
        }
        .to_vec();
        arguments.extend(
            [
                "--service-cluster-ip-range=10.96.0.0/16",
                "--authorization-mode=RBAC",
                "--service-account-issuer=https://kubernetes.default.svc",
                "--enable-priority-and-fairness=false",
                &format!("--secure-port={}", port.number()),
            ]
            .map(str::to_owned),
        );
        arguments.extend_from_slice(flags);
        for (flag, contents) in [
            ("client-ca-file", authority.root()),
            ("tls-cert-file", &serving.cert),
            ("tls-private-key-file", &serving.key),
            ("service-account-key-file", &token_key.public_pem()?),
            ("service-account-signing-key-file", token_key.private_pem()),
        ] {
            arguments.push(format!("--{flag}={}", folder.write(flag, contents)?));
        }

        let admin = authority.issue(Profile::named("admin").organization("system:masters"))?;
        let user = json!({"client-certificate-data": base64(&admin.cert), "client-key-data": base64(&admin.key)});
        let admin_kubeconfig =
            folder.write("admin.kubeconfig", kubeconfig(&port.url("https"), &authority, user))?;
        let program = tools::program(release.api_server())?;
        let process = spawn(&program, &arguments, storage, &folder)?;
        let kubectl_cache = folder.file("kubectl-cache");
        let endpoint =
            ApiEndpoint { authority, address: port.address(), admin_kubeconfig, kubectl_cache };
        let server = Self { process, endpoint, program, arguments, _port: port, folder };
        server.wait_until_ready().await?;
        Ok(server)
    }

    pub async fn wait_until_ready(&self) -> Result<()> {
        let client = self.admin().await?.client();
        let ready = async || {
            Ok(client.request_text(http::Request::get("/readyz").body(Vec::new())?).await?)
        };
        self.process.wait_until("kube-apiserver to be ready", ready).await.map(drop)
    }
}

fn spawn(
    program: &Path,
    arguments: &[String],
    storage: &Access,
    folder: &Folder,
) -> Result<Process> {
    let (mut command, identity) = (sandbox::command(program)?, storage.identity.as_ref());
    command.args(arguments).arg(format!("--etcd-servers={}", storage.endpoints.join(",")));
    for (flag, contents) in [
        ("etcd-cafile", storage.ca.as_deref()),
        ("etcd-certfile", identity.map(|identity| &*identity.cert)),
        ("etcd-keyfile", identity.map(|identity| &*identity.key)),
    ] {
        if let Some(contents) = contents {
            command.arg(format!("--{flag}={}", folder.write(flag, contents)?));
        }
    }
    Process::spawn(command, folder.file("log"))
}

impl Deref for ApiServer {
    type Target = ApiEndpoint;

    fn deref(&self) -> &ApiEndpoint {
        &self.endpoint
    }
}

impl ApiEndpoint {
    /// A new client with every right. It belongs to the current runtime.
    pub async fn admin(&self) -> Result<Kube> {
        Kube::connect(&self.admin_kubeconfig, self.kubectl_cache.clone()).await
    }

    /// The path of a kubeconfig with every right.
    pub fn admin_kubeconfig(&self) -> &str {
        &self.admin_kubeconfig
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }
}

/// For clients on loopback and in pods.
pub(crate) fn api_server_profile() -> Profile {
    Profile::loopback_server().host("10.96.0.1").host("kubernetes.default.svc")
}

pub(super) fn kubeconfig(url: &str, authority: &Authority, user: Value) -> String {
    let cluster = json!({"server": url, "certificate-authority-data": base64(authority.root())});
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "testbed", "cluster": cluster}],
        "users": [{"name": "testbed", "user": user}],
        "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": "testbed"}}],
        "current-context": "testbed",
    })
    .to_string()
}

/// Text that serializes as base64.
pub(super) fn base64(text: &str) -> ByteString {
    ByteString(text.into())
}
