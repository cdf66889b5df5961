//! The gateway, beside direct etcd and `etcd grpc-proxy --namespace`.

mod data_path;
mod many_tenants;
mod migration;
mod neighbours;

use anyhow::Result;
use serde_json::json;
use testbed::{Access, Gateway, Operator};

pub use self::{
    data_path::run as data_path,
    many_tenants::{memory, provision},
    migration::run as migration,
    neighbours::run as neighbours,
};
use crate::{
    Bench,
    fleet::{self, Order},
    stage::{Hub, Mode, PLATFORM, Stage},
};

pub async fn run(bench: &mut Bench) -> Result<()> {
    data_path(bench).await?;
    neighbours(bench).await?;
    memory(bench).await?;
    provision(bench).await
}

/// The operator and one etcd.
struct Served {
    stage: Stage,
    hub: Hub,
    operator: Operator,
}

impl Served {
    async fn start(bench: &Bench, mode: Mode) -> Result<Self> {
        let stage = Stage::start(bench).await?;
        let (operator, hub) = (stage.operator()?, stage.hub("hub", mode).await?);
        hub.object.ready().await?;
        Ok(Self { stage, hub, operator })
    }

    /// Tenants from now on are the gateway's.
    async fn gateway(&self, bench: &Bench) -> Result<Gateway> {
        self.hub.object.patch_spec(json!({"gatewayRef": {"name": "main"}})).await?;
        let gateway =
            Gateway::start(&self.stage.kube, &bench.operator, (PLATFORM, "main"), 2).await?;
        gateway.wait_condition("Degraded", "False").await?;
        Ok(gateway)
    }

    /// Its access has one endpoint.
    async fn tenant(&self, name: &str) -> Result<(Order, Access)> {
        let order = Order::new(name.to_owned(), &self.hub.object, Mode::Password);
        fleet::provide(&self.stage.kube, std::slice::from_ref(&order)).await?;
        let mut access = order.access(&self.stage.kube).await?;
        access.endpoints.truncate(1);
        Ok((order, access))
    }
}
