//! Two etcds behind one gateway, and moves of a tenant from whichever has it to the other.

use std::{cell::Cell, ops::Deref};

use testbed::{Faults, Gateway, etcd::Builder};

use super::*;

/// Has every field of [`Moving`].
pub struct Shuttle {
    pub moving: Moving,
    pub gateway: Gateway,
    count: Cell<usize>,
}

impl Shuttle {
    pub async fn start() -> Result<Self> {
        Self::between([roomy_etcd(), roomy_etcd()]).await
    }

    pub async fn between(etcds: [Builder; 2]) -> Result<Self> {
        Self::behind(Moving::on(Scene::start().await?, etcds, Faults::new(), None).await?).await
    }

    pub async fn behind(moving: Moving) -> Result<Self> {
        moving.target.cluster.patch_spec(json!({"gatewayRef": {"name": "main"}})).await?;
        let gateway = moving.scene.gateway_for(&moving.source.cluster).await?;
        Ok(Self { moving, gateway, count: Cell::new(0) })
    }

    /// The side that the tenant's status names, and the other.
    pub async fn sides_of(&self, tenant: &Tenant) -> Result<[&Side; 2]> {
        let is_on_source =
            tenant.field("/status/cluster").await? == self.source.cluster.reference();
        Ok(if is_on_source { [&self.source, &self.target] } else { [&self.target, &self.source] })
    }

    pub async fn begin_move(&self, tenant: &Tenant, spec: Value) -> Result<Object> {
        let [from, to] = self.sides_of(tenant).await?;
        self.count.set(self.count.get() + 1);
        migrate(tenant, &self.count.get().to_string(), &from.cluster, &to.cluster, spec).await
    }

    pub async fn move_over(&self, tenant: &Tenant, spec: Value) -> Result<Object> {
        let migration = self.begin_move(tenant, spec).await?;
        migration.ready().await.map(|_| migration)
    }

    /// The state of the tenant's gate on each side.
    pub async fn gates(&self, tenant: &Tenant) -> Result<Vec<Value>> {
        let mut states = Vec::new();
        for side in [&self.source, &self.target] {
            let gate = side
                .etcd
                .root()
                .get(&format!("_etcdetcetc/gw/meta/gates/{}", tenant.identity()))
                .await?;
            states.extend(
                gate.map(|it| serde_json::from_str::<Value>(&it))
                    .transpose()?
                    .map(|it| it["state"].clone()),
            );
        }
        Ok(states)
    }
}

impl Deref for Shuttle {
    type Target = Moving;

    fn deref(&self) -> &Moving {
        &self.moving
    }
}
