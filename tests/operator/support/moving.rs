//! Two etcds, and a tenant to move between them.

use etcd_client::{Txn, TxnOp};
use futures::{StreamExt, TryStreamExt, stream};
use testbed::{Faults, Proxy, etcd::Builder};

use super::*;

/// An etcd, and its Ready cluster.
pub struct Side {
    pub etcd: Etcd,
    pub cluster: Cluster,
    /// Present in [`Moving::tapped`].
    pub proxy: Option<Proxy>,
}

pub struct Moving {
    pub scene: Scene,
    pub source: Side,
    pub target: Side,
    /// In [`Moving::tapped`], it sees all that the operator does.
    pub faults: Faults,
    _api_server: Option<Proxy>,
}

impl Moving {
    pub async fn start() -> Result<Self> {
        Self::between(Etcd::builder(), Etcd::builder()).await
    }

    /// The clusters issue certificates where etcd demands them.
    pub async fn between(source: Builder, target: Builder) -> Result<Self> {
        Self::on(Scene::start().await?, [source, target], Faults::new(), None).await
    }

    pub async fn tapped() -> Result<Self> {
        Self::tapped_between(Etcd::builder(), Etcd::builder()).await
    }

    pub async fn tapped_between(source: Builder, target: Builder) -> Result<Self> {
        let faults = Faults::new();
        let (plane, namespaces) = (shared_plane().await?, Namespaces::without_neighbour());
        let proxy = faults.before_api_server(&plane.api_server).await?;
        let scene = Scene::on(plane, namespaces, |operator| operator.through(&proxy)).await?;
        Self::on(scene, [source, target], faults, Some(proxy)).await
    }

    pub async fn on(
        scene: Scene,
        [source, target]: [Builder; 2],
        faults: Faults,
        api_server: Option<Proxy>,
    ) -> Result<Self> {
        let side = async |name: &str, builder: Builder| {
            let etcd = builder.start().await?;
            let (mut root, mut proxy, mut spec) = (etcd.root(), None, json!({}));
            if api_server.is_some() {
                root = root.at([proxy.insert(faults.before_etcd(&etcd).await?).url().to_owned()]);
            }
            if root.identity.is_some() {
                spec = scene.issuer(&format!("{name}-ca"), &etcd.client_ca).await?;
            }
            let cluster = scene.apply_cluster(name, &root, spec).await?;
            cluster.ready().await?;
            anyhow::Ok(Side { etcd, cluster, proxy })
        };
        let (source, target) = tokio::try_join!(side("hub", source), side("spare", target))?;
        Ok(Self { scene, source, target, faults, _api_server: api_server })
    }

    /// A Ready tenant on the source.
    pub async fn tenant(&self, name: &str, spec: Value) -> Result<Tenant> {
        self.scene.tenant(&self.source.cluster, name, spec).await
    }

    /// From the proxies' URLs to the etcds' own.
    pub fn detours(&self) -> Data {
        let pair = |side: &Side| {
            Some((side.proxy.as_ref()?.url().to_owned(), side.etcd.members[0].endpoint.clone()))
        };
        [&self.source, &self.target].into_iter().filter_map(pair).collect()
    }

    pub fn load(&self, tenant: &Tenant) -> Workload {
        Workload::start(tenant, &self.detours())
    }

    /// Applies a migration from the source to the target. `spec` adds or replaces fields.
    pub async fn migrate(&self, tenant: &Tenant, spec: Value) -> Result<Object> {
        migrate(tenant, "out", &self.source.cluster, &self.target.cluster, spec).await
    }

    /// Applies one with a manual cutover, and waits until it is Synced.
    pub async fn sync(&self, tenant: &Tenant, mut spec: Value) -> Result<Object> {
        spec["cutover"] = json!("Manual");
        let migration = self.migrate(tenant, spec).await?;
        migration.wait_condition("Synced", "True").await?;
        Ok(migration)
    }

    /// Waits for `migration` to complete, and checks that the tenant is on the target alone, with all that `load` wrote.
    pub async fn ensure_arrives(
        &self,
        migration: &Object,
        tenant: &Tenant,
        load: Workload,
    ) -> Result<History> {
        migration.ready().await?;
        let history = self.ensure_lives_on(&self.target, tenant, load).await?;
        ensure!(
            tenant.accounts(&self.source.etcd).await?.is_empty(),
            "the source still has its user or role"
        );
        Ok(history)
    }

    /// Checks that the tenant writes to `side`, which has all that `load` wrote.
    pub async fn ensure_lives_on(
        &self,
        side: &Side,
        tenant: &Tenant,
        load: Workload,
    ) -> Result<History> {
        let history = tenant.explain(load.finish().await).await?;
        tenant.ready().await?;
        ensure!(
            tenant.field("/status/cluster").await? == side.cluster.reference(),
            "it lives elsewhere"
        );
        let access = detour(tenant.access().await?, &self.detours());
        ensure!(
            access.endpoints == side.etcd.endpoints(),
            "its endpoints are {:?}",
            access.endpoints
        );
        ensure_confined(&access, &tenant.prefix()).await?;
        tenant.explain(history.ensure_held_by(&access).await).await?;
        Ok(history)
    }
}

impl Side {
    /// Checks that this etcd has no key, lease, user, role or record of the tenant's.
    pub async fn ensure_no_trace_of(&self, tenant: &Tenant) -> Result<()> {
        let root = self.etcd.root();
        let leases = root.call(async |client| client.leases().await).await?.leases().len();
        let traces = (
            root.list(&tenant.prefix()).await?,
            leases,
            tenant.accounts(&self.etcd).await?,
            tenant.record(&self.etcd).await?,
        );
        ensure!(traces == Default::default(), "keys, leases, accounts and record: {traces:?}");
        Ok(())
    }

    /// Drops all history.
    pub async fn compact(&self) -> Result<()> {
        self.etcd.root().put("compacted", "").await?;
        let revision = self.etcd.revision().await?;
        self.etcd.root().call(async |client| client.compact(revision, None).await).await.map(drop)
    }

    /// Uses up `count` revisions.
    pub async fn raise(&self, count: usize) -> Result<()> {
        let client = self.etcd.root().connect().await?;
        let puts =
            stream::iter(0..count).map(async |_| client.kv_client().put("raised", "", None).await);
        Ok(puts.buffer_unordered(64).try_for_each(async |_| Ok(())).await?)
    }

    /// Writes `count` keys of `size` bytes under `prefix`.
    pub async fn fill(&self, prefix: &str, count: usize, size: usize) -> Result<()> {
        let mut client = self.etcd.root().connect().await?;
        for numbers in Vec::from_iter(0..count).chunks(((1 << 20) / size).clamp(1, 128)) {
            let puts = numbers
                .iter()
                .map(|number| TxnOp::put(format!("{prefix}{number}"), vec![b'x'; size], None));
            client.txn(Txn::new().and_then(Vec::from_iter(puts))).await?;
        }
        Ok(())
    }
}

/// Applies a migration, under a name that is `label` made unique.
pub async fn migrate(
    tenant: &Object,
    label: &str,
    source: &Cluster,
    target: &Cluster,
    spec: Value,
) -> Result<Object> {
    let defaults = json!({"tenantRef": tenant.reference(), "source": source.reference(), "target": target.reference(), "reconnectWindow": "1s"});
    let name = format!("{}-{}-{label}", tenant.namespace, tenant.name);
    let mut manifest = manifest("EtcdTenantMigration", "", &name, defaults, spec);
    manifest["metadata"] = json!({"name": name});
    tenant.kube().apply(manifest).await
}

/// An import, under a name that is `label` made unique.
pub fn import_manifest(tenant: &Object, label: &str, source: Value, spec: Value) -> Value {
    let name = format!("{}-{}-{label}", tenant.namespace, tenant.name);
    let spec = with_fields(json!({"tenantRef": tenant.reference(), "source": source}), &spec);
    json!({"apiVersion": API_VERSION, "kind": "EtcdTenantImport", "metadata": {"name": name}, "spec": spec})
}

pub async fn cut_over(migration: &Object) -> Result<()> {
    migration.patch_spec(json!({"cutover": "Automatic"})).await
}
