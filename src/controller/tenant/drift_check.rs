//! The resync of a Ready tenant. It asks only etcd, because watches report changes in Kubernetes.
//!
//! It fixes nothing. Any difference or error triggers a reconcile.

use etcd::auth::Grant;
use etcd::record::Record;
use tokio::time::sleep_until;

use super::usage::Measurement;
use super::{NEXT_RESYNC, TenantReconciler, resync_time};
use crate::accounts::Tenancy;
use crate::context::Context;

/// Per etcd. More tenants than this are checked in rotation; the cluster's probe covers their CA.
const HANDSHAKES_PER_RESYNC: u64 = 100;

/// What the last reconcile left in etcd, if it ended Ready.
pub struct Baseline {
    pub tenancy: Tenancy,
    pub record: Record,
    pub grant: Grant,
    pub measurement: Option<Measurement>,
}

fn is_handshake_due(round: u64, tenants: u64) -> bool {
    round.is_multiple_of(tenants.div_ceil(HANDSHAKES_PER_RESYNC).max(1))
}

impl TenantReconciler {
    pub(super) async fn wait_for_drift(&mut self, context: &Context) {
        let Some(Baseline { tenancy, record, grant, measurement }) = &self.baseline else {
            return std::future::pending().await;
        };
        let Tenancy { store, entry } = tenancy;
        loop {
            sleep_until(self.resync_at).await;
            let _permit = context.acquire_permit(&store.cluster).await;
            let next = resync_time(context, NEXT_RESYNC);
            self.round += 1;
            let cluster = context.index.clusters.get(&store.cluster);
            let tenants = cluster.and_then(|it| Some(it.status.as_ref()?.tenants)).unwrap_or(0);
            let handshake = is_handshake_due(self.round, tenants.unsigned_abs());
            // Boxed, so that an idle tenant holds no memory for it.
            let measure_if_intact = Box::pin(async {
                let current = store.connection.read_record(&store.timeline, &entry.role).await?;
                let is_intact = (&current.record, &current.gate) == (&entry.record, &entry.gate)
                    && match &record.area {
                        Some(area) => {
                            !handshake || self.verifier.recheck_through(context, store, area).await
                        }
                        None => {
                            tenancy
                                .account()
                                .await?
                                .changes(grant, self.verifier.verified.as_ref())
                                .is_empty()
                                && self.verifier.recheck(store, &record.prefix, handshake).await?
                        }
                    };
                if !is_intact {
                    return Ok(None);
                }
                let recorded = measurement.map(|it| it.key_revision);
                self.meter.measure(store, record, recorded).await.map(Some)
            });
            let measured = measure_if_intact.await.ok().flatten();
            if measured.is_none() || measured != *measurement {
                self.measured = measured;
                return;
            }
            self.resync_at = next;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_is_checked_at_each_resync_until_its_cluster_has_many_tenants() {
        let checks = |tenants| (1..=20).filter(|round| is_handshake_due(*round, tenants)).count();
        assert_eq!([0, 100, 101, 1000].map(checks), [20, 20, 10, 2]);
    }
}
