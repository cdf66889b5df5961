//! A cluster whose tenants are served through a gateway.

use std::ops::Deref;

use etcd_client::{Client, GetOptions};
use testbed::{Gateway, etcd::Builder, operator};

use super::*;

/// What etcd answers to a put that would fill it.
pub const NO_SPACE: &str = "etcdserver: mvcc: database space exceeded";

/// The cluster `hub` on an etcd of its own, and the gateway `main` with two replicas.
/// Has every field of [`Scene`].
pub struct Gated {
    pub scene: Scene,
    pub etcd: Etcd,
    pub hub: Cluster,
    pub gateway: Gateway,
}

/// An etcd that takes every request that a private one would.
pub fn roomy_etcd() -> Builder {
    Etcd::builder().flag("--max-txn-ops=131").flag("--max-request-bytes=1835008")
}

impl<O> Scene<O> {
    /// Starts the gateway `main`, has `hub` name it, and waits until it serves that.
    pub async fn gateway_for(&self, hub: &Cluster) -> Result<Gateway> {
        hub.patch_spec(json!({"gatewayRef": {"name": "main"}})).await?;
        let gateway =
            Gateway::start(&self.kube, OPERATOR.as_ref(), (&self.platform, "main"), 2).await?;
        gateway.wait_condition("Degraded", "False").await?;
        Ok(gateway)
    }
}

impl Gated {
    pub async fn start() -> Result<Self> {
        Self::with(roomy_etcd(), json!({}), |operator| operator).await
    }

    /// `spec` is added to the cluster's.
    pub async fn with(
        etcd: Builder,
        spec: Value,
        configure: impl FnOnce(operator::Builder) -> operator::Builder,
    ) -> Result<Self> {
        let (scene, etcd) = tokio::try_join!(Scene::with(configure), etcd.start())?;
        let hub = scene.apply_cluster("hub", &etcd.root(), spec).await?;
        hub.ready().await?;
        let gateway = scene.gateway_for(&hub).await?;
        Ok(Self { scene, etcd, hub, gateway })
    }

    /// A Ready tenant in `team`.
    pub async fn app(&self, name: &str, spec: Value) -> Result<(Tenant, Access)> {
        let tenant = self.tenant(&self.hub, name, spec).await?;
        let access = tenant.access().await?;
        Ok((tenant, access))
    }
}

impl Deref for Gated {
    type Target = Scene;

    fn deref(&self) -> &Scene {
        &self.scene
    }
}

/// `access` with only the endpoint of one replica.
pub fn through(access: &Access, replica: usize) -> Access {
    access.clone().at([access.endpoints[replica].clone()])
}

impl Tenant {
    /// The prefix in etcd of all that a gateway keeps for it.
    pub async fn area(&self, etcd: &Etcd) -> Result<String> {
        let record = self.record(etcd).await?.context("there is no record")?;
        Ok(format!(
            "_etcdetcetc/gw/{}/",
            record["area"]["id"].as_str().context("there is no area")?
        ))
    }
}

/// Passes if `outcome` is a failure that says `phrase`.
pub fn ensure_says<T, E: Into<anyhow::Error>>(outcome: Result<T, E>, phrase: &str) -> Result<()> {
    let error =
        outcome.err().with_context(|| format!("it worked, and did not say {phrase:?}"))?.into();
    ensure!(format!("{error:#}").contains(phrase), "it does not say {phrase:?}: {error:#}");
    Ok(())
}

/// Every field of each key under `prefix`.
pub async fn dump(client: &mut Client, prefix: &str) -> Result<String> {
    Ok(format!("{:?}", client.get(prefix, Some(GetOptions::new().with_prefix())).await?.kvs()))
}
