//! Renews a held tenant's leases between the tries of its restore. Being read-only, its clients cannot.

use std::sync::Arc;
use std::time::Duration;

use api::RestorePhase;
use backup::restore::InPlace;
use etcd::{Connection, KeepAlive, Prefix};
use tokio::task::JoinSet;

use super::RestoreScope;

const RETRY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct LeaseRenewer(Option<(Arc<Connection>, JoinSet<()>)>);

impl LeaseRenewer {
    pub fn reconcile(&mut self, scope: &RestoreScope<'_>) {
        let tenant = scope.context.index.tenants.live(&scope.object.tenant());
        // Through a gateway they can.
        let tenant = tenant.filter(|it| it.status.as_ref().is_some_and(|it| it.gateway.is_none()));
        let held =
            tenant.filter(|_| scope.status.phase == RestorePhase::Restoring).and_then(|tenant| {
                let store = scope.context.registry.latest_store(tenant.current_cluster()?)?;
                Some((
                    Arc::clone(&store.connection),
                    Prefix::folder(tenant.status.as_ref()?.prefix.as_ref()?),
                ))
            });
        self.0.take_if(|(running, _)| {
            held.as_ref().is_none_or(|(connection, _)| connection != running)
        });
        if let Some((connection, prefix)) = held.filter(|_| self.0.is_none()) {
            let leases = KeepAlive::new(Arc::clone(&connection));
            let renew = async move {
                while InPlace::adopt_leases(&leases, &prefix).await.is_err() {
                    tokio::time::sleep(RETRY).await;
                }
                leases.run().await;
            };
            self.0 = Some((connection, JoinSet::from_iter([renew])));
        }
    }
}
