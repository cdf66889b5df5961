//! The servers of one run: Kubernetes, two replicas of the operator, and the clusters.

use std::{convert::Infallible, env, fs, path::Path, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use serde_json::json;
use testbed::{
    Access, ControlPlane, Etcd, Faults, Gateway, Kube, Node, Object, Operator, Proxy,
    etcd::{Clients, Version},
    kube::{Webhook, secret},
    node::Sidecar,
    sandbox::Folder,
};
use tokio::time::sleep;

use crate::{
    backups, managed,
    names::{API_VERSION, OPERATORS, PLATFORM, TEAM, manifest},
};

/// The clusters that the gateway serves. They have this label.
pub const GATED: [&str; 2] = ["trio", "single"];
pub const GATED_LABEL: &str = "gated";
pub const RESYNC: Duration = Duration::from_secs(5);

pub struct Environment {
    pub kube: Kube,
    /// In the order of their names, which are their indices.
    pub operators: Vec<Operator>,
    pub external: Vec<External>,
    pub managed: Option<Object>,
    /// It serves the clusters that [`Environment::use_gateway`] gives it.
    pub gateway: Gateway,
    /// Counts the writes to the API server and to the external clusters.
    pub tap: Faults,
    pub plane: Plane,
    /// The operators' `--backup-dir`.
    pub backups: Folder,
    _api_proxy: Proxy,
    _injector: Option<Webhook>,
}

pub enum Plane {
    OfNode(&'static Node),
    Own(Box<ControlPlane>),
}

/// An etcd outside Kubernetes. The operator and the clients reach each member through a proxy.
pub struct External {
    pub object: Object,
    pub etcd: Etcd,
    pub proxies: Vec<Proxy>,
}

impl Environment {
    pub async fn start(operator: &Path) -> Result<Self> {
        let plane = match Node::around_us()? {
            Some(node) => Plane::OfNode(node),
            None => Plane::Own(Box::new(ControlPlane::start(operator).await?)),
        };
        let (kube, tap) = (plane.get().admin().await?, Faults::new());
        for namespace in [PLATFORM, TEAM] {
            kube.create_namespace(namespace).await?;
        }
        let api_proxy = tap.before_api_server(&plane.get().api_server).await?;
        let backups = Folder::new("backups")?;
        backups::apply_store(&kube, &backups).await?;
        let replica = |index: usize| {
            let operator = Operator::builder(plane.get())
                .through(&api_proxy)
                .switch("--leader-elect")
                .set("--lease-namespace", OPERATORS)
                .set("--lease-duration", "6s")
                .set("--pod-name", &index.to_string())
                .set("--backup-dir", &backups.file(""))
                .set("--health-interval", "2s")
                .set("--resync-interval", &format!("{}s", RESYNC.as_secs()))
                .start()?;
            kube.show_log_on_failure(operator.process.log_path());
            Ok(operator)
        };
        let operators = (0..2).map(replica).collect::<Result<_>>()?;
        let (_injector, managed) = match plane {
            Plane::OfNode(_) => {
                (Some(Sidecar::inject(&kube, PLATFORM).await?), Some(managed::apply(&kube).await?))
            }
            Plane::Own(_) => (None, None),
        };

        let etcd = Etcd::builder().clients(Clients::MutualTls);
        let (trio, single, solo) = tokio::try_join!(
            etcd.clone().members(3).start(),
            etcd.clone().start(),
            etcd.version(Version::Early3_5).start()
        )?;
        let external = vec![
            External::apply(&kube, &tap, "trio", trio.root().without_login(), trio).await?,
            External::apply(&kube, &tap, "single", single.root(), single).await?,
            External::apply(&kube, &tap, "solo", solo.root(), solo).await?,
        ];
        let gateway = Gateway::start(&kube, operator, (PLATFORM, "main"), 2).await?;
        Ok(Self {
            gateway,
            kube,
            operators,
            external,
            managed,
            tap,
            plane,
            backups,
            _api_proxy: api_proxy,
            _injector,
        })
    }

    pub async fn use_gateway(&self) -> Result<()> {
        for cluster in self.clusters().into_iter().filter(|it| GATED.contains(&&*it.name)) {
            let spec = json!({"gatewayRef": {"name": self.gateway.name}});
            cluster
                .patch(json!({"metadata": {"labels": {GATED_LABEL: "true"}}, "spec": spec}))
                .await?;
            cluster.ready().await?;
        }
        Ok(())
    }

    pub fn clusters(&self) -> Vec<&Object> {
        self.external.iter().map(|external| &external.object).chain(&self.managed).collect()
    }

    /// Root's access to each of [`Environment::clusters`], past the proxies.
    pub async fn roots(&self) -> Result<Vec<(&Object, Access)>> {
        let mut roots: Vec<_> =
            self.external.iter().map(|it| (&it.object, it.etcd.root())).collect();
        if let Some(cluster) = &self.managed {
            roots.push((cluster, managed::root(cluster).await?));
        }
        Ok(roots)
    }

    pub fn object(&self, kind: &str, namespace: &str, name: &str) -> Object {
        self.kube.object(API_VERSION, kind, namespace, name)
    }

    /// Starts a replica again once it has ended, as a kubelet would. Fails if one has panicked.
    pub async fn keep_operators_running(&self) -> Result<Infallible> {
        loop {
            sleep(Duration::from_secs(1)).await;
            for replica in &self.gateway.replicas {
                let log = replica.process.log();
                ensure!(!log.contains("panicked"), "a gateway panicked: {log}");
            }
            for operator in &self.operators {
                let log = operator.log();
                let panic = log.lines().find(|line| line.contains("panicked"));
                ensure!(panic.is_none(), "the operator panicked: {panic:?}");
                if !operator.is_running() {
                    operator.restart()?;
                }
            }
        }
    }

    /// Copies the operators' logs to a folder that outlasts the run.
    pub fn keep_logs(&self, seed: u64) -> Result<PathBuf> {
        let folder = env::current_exe()?.with_file_name(format!("chaos-logs-{seed}"));
        fs::create_dir_all(&folder)?;
        for (index, operator) in self.operators.iter().enumerate() {
            fs::copy(operator.process.log_path(), folder.join(format!("operator-{index}.log")))?;
        }
        for (index, replica) in self.gateway.replicas.iter().enumerate() {
            fs::copy(replica.process.log_path(), folder.join(format!("gateway-{index}.log")))?;
        }
        Ok(folder)
    }
}

impl Plane {
    fn get(&self) -> &ControlPlane {
        match self {
            Self::OfNode(node) => &node.plane,
            Self::Own(plane) => plane,
        }
    }

    /// Does not wait for it to serve again.
    pub fn restart_api_server(&self) -> Result<()> {
        match self {
            Self::OfNode(node) => node.restart_api_server(),
            Self::Own(plane) => plane.restart_api_server(),
        }
    }
}

impl External {
    async fn apply(
        kube: &Kube,
        tap: &Faults,
        name: &str,
        admin: Access,
        etcd: Etcd,
    ) -> Result<Self> {
        let mut proxies = Vec::new();
        for index in 0..etcd.members.len() {
            proxies.push(tap.before_member(&etcd, index).await?);
        }
        let (root, ca) = (format!("{name}-root"), format!("{name}-ca"));
        kube.apply(secret(PLATFORM, &root, &admin.secret())).await?;
        kube.apply(secret(PLATFORM, &ca, &etcd.client_ca.identity().data())).await?;
        let spec = json!({
            "endpoints": proxies.iter().map(Proxy::url).collect::<Vec<_>>(),
            "authSecretRef": {"name": root},
            "tenantCertificates": {"caSecretRef": {"name": ca}},
            "maintenance": {"compactAfter": "20s"},
            "backup": backups::spec(),
            "allowedNamespaces": [TEAM],
        });
        let object = kube.apply(manifest("EtcdCluster", PLATFORM, name, spec)).await?;
        Ok(Self { object, etcd, proxies })
    }
}
