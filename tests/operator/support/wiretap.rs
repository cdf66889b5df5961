//! The fault proxy on both of the operator's sides.

use testbed::{Faults, Proxy};

use super::*;

/// Proxies before the shared API server and one etcd, with one counter.
pub struct Wiretap {
    pub faults: Faults,
    pub api_server: Proxy,
    pub etcd: Proxy,
    /// Root's access through the proxy, for [`Scene::apply_cluster`].
    pub root: Access,
}

impl Wiretap {
    pub async fn before(etcd: &Etcd) -> Result<Self> {
        let faults = Faults::new();
        let api_server = faults.before_api_server(&shared_plane().await?.api_server).await?;
        let proxy = faults.before_etcd(etcd).await?;
        let root = etcd.root().at([proxy.url().to_owned()]);
        Ok(Self { faults, api_server, etcd: proxy, root })
    }

    /// A scene whose operator speaks through the proxies, and its Ready cluster `hub`.
    ///
    /// The tenants' ConfigMaps name the proxy too, so what a test does as a tenant is also counted.
    pub async fn scene(&self) -> Result<(Scene, Cluster)> {
        let scene = Scene::with(|operator| operator.through(&self.api_server)).await?;
        let hub = scene.apply_cluster("hub", &self.root, json!({})).await?;
        hub.ready().await?;
        Ok((scene, hub))
    }

    /// Waits for the writes to stop, then checks that two more resyncs bring none.
    pub async fn ensure_at_rest(&self, about: &Object) -> Result<()> {
        about.explain(self.faults.quiet_for(A_RESYNC).await).await?;
        self.faults.reset();
        let no_writes = async || {
            ensure!(self.faults.writes().is_empty(), "{:#?}", self.faults.writes());
            Ok(())
        };
        about.throughout(RESYNC + A_RESYNC, "nothing is written", no_writes).await?;
        ensure!(self.faults.calls("/etcdserverpb.") > 0, "the operator never looked at etcd");
        Ok(())
    }
}
