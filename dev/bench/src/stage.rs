//! New servers for one run, with the settings that they have in production.

use anyhow::Result;
use serde_json::json;
use testbed::{
    Access, ControlPlane, Etcd, Kube, Object, Operator, etcd::Clients, kube::secret, operator,
};

use crate::Bench;

pub const API_VERSION: &str = "etcdetcetc.io/v1alpha1";
/// Holds the clusters.
pub const PLATFORM: &str = "platform";
/// Holds the tenants.
pub const TEAM: &str = "team";

/// A tenant's `credentialMode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Password,
    Tls,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Password => "Password",
            Self::Tls => "TLS",
        }
    }
}

/// A Kubernetes cluster that nothing has used yet.
pub struct Stage {
    pub plane: ControlPlane,
    pub kube: Kube,
}

/// An etcd of one member, and its EtcdCluster.
pub struct Hub {
    pub etcd: Etcd,
    /// Root's certificate where etcd takes one, or else its password.
    pub admin: Access,
    pub object: Object,
}

impl Stage {
    pub async fn start(bench: &Bench) -> Result<Self> {
        let storage = Etcd::builder().as_in_production();
        let plane = ControlPlane::start_with(&bench.operator, storage).await?;
        let kube = plane.admin().await?;
        for namespace in [PLATFORM, TEAM] {
            kube.create_namespace(namespace).await?;
        }
        Ok(Self { plane, kube })
    }

    /// Starts the operator with its own defaults.
    pub fn operator(&self) -> Result<Operator> {
        self.operator_with(|operator| operator)
    }

    pub fn operator_with(
        &self,
        configure: impl FnOnce(operator::Builder) -> operator::Builder,
    ) -> Result<Operator> {
        let operator = configure(Operator::builder(&self.plane).as_in_production()).start()?;
        self.kube.show_log_on_failure(operator.process.log_path());
        Ok(operator)
    }

    /// Starts an etcd for tenants of `mode`, and applies its EtcdCluster. That of TLS takes both.
    pub async fn hub(&self, name: &str, mode: Mode) -> Result<Hub> {
        let clients = if mode == Mode::Tls { Clients::MutualTls } else { Clients::Tls };
        let etcd = Etcd::builder().as_in_production().clients(clients).start().await?;
        let admin = if mode == Mode::Tls { etcd.root().without_login() } else { etcd.root() };
        let object = self.apply_cluster(name, &etcd, &admin).await?;
        Ok(Hub { etcd, admin, object })
    }

    /// It issues certificates if `admin` has one.
    pub async fn apply_cluster(&self, name: &str, etcd: &Etcd, admin: &Access) -> Result<Object> {
        let (root, ca) = (format!("{name}-root"), format!("{name}-ca"));
        self.kube.apply(secret(PLATFORM, &root, &admin.secret())).await?;
        let mut spec = json!({
            "endpoints": admin.endpoints,
            "authSecretRef": {"name": root},
            "allowedNamespaces": [TEAM],
        });
        if admin.identity.is_some() {
            self.kube.apply(secret(PLATFORM, &ca, &etcd.client_ca.identity().data())).await?;
            spec["tenantCertificates"] = json!({"caSecretRef": {"name": ca}});
        }
        let metadata = json!({"namespace": PLATFORM, "name": name});
        let manifest = json!({"apiVersion": API_VERSION, "kind": "EtcdCluster", "metadata": metadata, "spec": spec});
        self.kube.apply(manifest).await
    }
}
