//! One test's corner of a Kubernetes cluster.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicUsize, Ordering},
};

use testbed::{chart, kube::secret, operator};

use super::*;

/// Three namespaces, and an operator that sees only those.
pub struct Scene<O = Operator> {
    pub kube: Kube,
    pub operator: O,
    /// Holds the clusters.
    pub platform: String,
    /// Holds the tenants.
    pub team: String,
    /// Holds another team's tenants.
    pub neighbour: String,
}

#[derive(Clone)]
pub struct Namespaces {
    pub platform: String,
    pub team: String,
    pub neighbour: String,
}

/// A check of a managed cluster lists all its parts, which costs more than the tests gain by it.
const NODE_HEALTH_INTERVAL: &str = "2s";

impl Namespaces {
    /// Names that no other test has.
    pub fn unique() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let number = match Node::around_us().expect("the node's description") {
            Some(node) => node.unique_number().expect("a number"),
            None => NEXT.fetch_add(1, Ordering::Relaxed),
        };
        let name = |role| format!("{role}-{number:04}");
        Self { platform: name("platform"), team: name("team"), neighbour: name("neighbour") }
    }

    /// For an operator that starts again and again, and lists each kind in each namespace.
    pub fn without_neighbour() -> Self {
        let unique = Self::unique();
        Self { neighbour: unique.platform.clone(), ..unique }
    }
}

impl Scene {
    pub async fn start() -> Result<Self> {
        Self::with(|operator| operator).await
    }

    /// With other operator settings, such as `Scene::with(|operator| operator.without_timers())`.
    pub async fn with(
        configure: impl FnOnce(operator::Builder) -> operator::Builder,
    ) -> Result<Self> {
        Self::on(shared_plane().await?, Namespaces::unique(), configure).await
    }

    /// On a Kubernetes cluster and in namespaces of your choice.
    pub async fn on(
        plane: &ControlPlane,
        Namespaces { platform, team, neighbour }: Namespaces,
        configure: impl FnOnce(operator::Builder) -> operator::Builder,
    ) -> Result<Self> {
        let kube = plane.admin().await?;
        let mut builder = Operator::builder(plane);
        if Node::around_us()?.is_some() {
            builder = builder.set("--health-interval", NODE_HEALTH_INTERVAL);
        }
        for namespace in [&platform, &team, &neighbour] {
            kube.create_namespace(namespace).await?;
            builder = builder.namespace(namespace);
        }
        let operator = configure(builder).start()?;
        kube.show_log_on_failure(operator.process.log_path());
        Ok(Self { kube, operator, platform, team, neighbour })
    }
}

impl Scene<Release> {
    /// With the operator in a pod, installed by Helm under Roles for the scene's namespaces.
    /// All of them enforce the `restricted` level. `values` add to or replace those used here.
    pub async fn installed(node: &Node, values: Value) -> Result<Self> {
        node.load_operator_image().await?;
        Self::installed_in(node, Namespaces::unique(), values).await
    }

    /// In namespaces of your choice, and from an image that you have loaded.
    pub async fn installed_in(node: &Node, namespaces: Namespaces, values: Value) -> Result<Self> {
        let Namespaces { platform, team, neighbour } = namespaces;
        let name = platform.replace("platform", "etcdetcetc");
        let kube = node.plane.admin().await?;
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        for namespace in BTreeSet::from([&name, &platform, &team, &neighbour]) {
            let namespace = kube.create_namespace(namespace).await?;
            namespace.patch(json!({"metadata": {"labels": labels}})).await?;
        }
        let defaults = json!({
            "namespaces": [platform, team, neighbour],
            "replicaCount": 1,
            "crds": {"install": false},
            "healthInterval": NODE_HEALTH_INTERVAL,
            "resyncInterval": format!("{}s", RESYNC.as_secs()),
            "rotationGrace": format!("{}s", operator::ROTATION_GRACE.as_secs()),
        });
        let operator = Release::new(Helm::V4, &kube, &name, &name);
        operator.install(&chart::source(), &with_fields(defaults, &values), &[]).await?;
        operator.ready().await?;
        Ok(Self { kube, operator, platform, team, neighbour })
    }
}

impl<O> Scene<O> {
    /// Applies the EtcdCluster `hub` with root's credentials, and waits until it is Ready.
    pub async fn hub(&self, etcd: &Etcd) -> Result<Cluster> {
        let cluster = self.apply_cluster("hub", &etcd.root(), json!({})).await?;
        cluster.ready().await?;
        Ok(cluster)
    }

    /// Like [`Scene::hub`], issuing tenants' certificates from etcd's client CA.
    pub async fn issuing_hub(&self, etcd: &Etcd) -> Result<Cluster> {
        let spec = self.issuer("hub-ca", &etcd.client_ca).await?;
        let cluster = self.apply_cluster("hub", &etcd.root(), spec).await?;
        cluster.ready().await?;
        Ok(cluster)
    }

    /// Stores a CA in the Secret `name`, and returns the spec of a cluster that issues from it.
    pub async fn issuer(&self, name: &str, authority: &Authority) -> Result<Value> {
        self.apply_secret(&self.platform, name, &authority.identity().data()).await?;
        Ok(json!({"tenantCertificates": {"caSecretRef": {"name": name}}}))
    }

    /// Applies an EtcdCluster that both teams may use, and its Secret. `spec` adds or replaces fields.
    pub async fn apply_cluster(&self, name: &str, admin: &Access, spec: Value) -> Result<Cluster> {
        let secret_name = format!("{name:.200}-root");
        let admin_secret = self.apply_secret(&self.platform, &secret_name, &admin.secret()).await?;
        let defaults = json!({
            "endpoints": admin.endpoints,
            "authSecretRef": {"name": secret_name},
            "allowedNamespaces": [self.team, self.neighbour],
        });
        let object =
            self.kube.apply(manifest("EtcdCluster", &self.platform, name, defaults, spec)).await?;
        Ok(Cluster { object, admin_secret })
    }

    /// Applies a tenant in `team`, and waits until it is Ready.
    pub async fn tenant(&self, cluster: &Cluster, name: &str, spec: Value) -> Result<Tenant> {
        let tenant = self.apply_tenant(cluster, name, spec).await?;
        tenant.ready().await?;
        Ok(tenant)
    }

    /// Applies a tenant in `team`. `spec` adds or replaces fields.
    pub async fn apply_tenant(&self, cluster: &Cluster, name: &str, spec: Value) -> Result<Tenant> {
        self.apply_tenant_in(&self.team, cluster, name, spec).await
    }

    pub async fn apply_tenant_in(
        &self,
        namespace: &str,
        cluster: &Cluster,
        name: &str,
        spec: Value,
    ) -> Result<Tenant> {
        let defaults = json!({"clusterRef": cluster.reference()});
        Ok(Tenant(self.kube.apply(manifest("EtcdTenant", namespace, name, defaults, spec)).await?))
    }

    pub async fn apply_secret(&self, namespace: &str, name: &str, data: &Data) -> Result<Object> {
        self.kube.apply(secret(namespace, name, data)).await
    }

    /// Stores a password in `team`. Returns the Secret, and the spec of a tenant that uses it.
    pub async fn own_password(&self, password: &str) -> Result<(Object, Value)> {
        let secret = self.apply_secret(&self.team, "mine", &data([("password", password)])).await?;
        Ok((secret, json!({"passwordSecretRef": {"name": "mine", "key": "password"}})))
    }
}
