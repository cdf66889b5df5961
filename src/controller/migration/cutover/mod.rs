//! Runs a cutover against real etcds: prepares the target, runs the protocol, and waits for the new outputs.
//!
//! All slow work comes before the fence, so that the pause holds a fixed number of small calls.

mod protocol;
#[cfg(test)]
mod sweep;
mod target;

use std::sync::Arc;
use std::time::Duration;

use api::{AccessMode, EtcdTenant, ObjectKey, Reason};
use etcd::mirror::{Cutoff, Fault, Mirror};
use etcd::record::{MigrationId, State, StoreRef};
use tokio::time::{Instant, sleep};

use self::protocol::{Drain, Protocol};
pub use self::protocol::{Failure, cancel};
use super::preflight;
use super::preflight::MigrationOptions;
use super::transfer::Transfer;
use crate::accounts::Tenancy;
use crate::accounts::handover::allowed_access;
use crate::clusters::Store;
use crate::context::Context;
use crate::runtime::{BackgroundTask, ReconcileError, in_progress, is_terminating};

/// How long the target's leases are kept alive for a tenant whose new endpoints cannot be published.
const PUBLICATION_TIMEOUT: Duration = Duration::from_secs(300);
const PUBLICATION_POLL: Duration = Duration::from_millis(5);
/// The gaps between the reconciles that look for a fence that has landed late. The next resync is the last resort.
const LATE_FENCE_CHECKS: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(10)];

/// The reconciler's permission to cut over, with the clusters and the spec as they are now.
#[derive(Clone, PartialEq)]
pub struct CutoverPermit {
    pub source: Arc<Store>,
    pub target: Arc<Store>,
    pub options: MigrationOptions,
}

pub struct Cutover<'a> {
    pub context: &'a Context,
    pub migration: &'a MigrationId,
    pub tenant: &'a ObjectKey,
    pub transfer: &'a Transfer,
    pub mirror: &'a mut Mirror,
    pub permit: CutoverPermit,
    /// By how many revisions the target has to be ahead of the source.
    pub headroom: i64,
}

impl Cutover<'_> {
    /// Returns the length of the pause.
    ///
    /// `may_fence` is asked at the last moment whether to go ahead. `is_stopped` ends the wait for the new outputs.
    pub async fn run(
        mut self,
        may_fence: impl FnOnce() -> bool,
        is_stopped: impl Fn() -> bool,
    ) -> Result<Duration, Failure> {
        let waker = self.context.index.tenants.waker(self.tenant).ok_or(Failure::Interrupted)?;
        // The tenant's reconciler would undo the fence as drift.
        let lock = waker.reconcile_lock.lock().await;
        // It runs as soon as the lock is free, even after a panic here.
        waker.wake();
        let outcome = self.move_tenant(may_fence).await;
        drop(lock);
        let fenced_at = outcome.inspect_err(|_| {
            let tenant = Arc::clone(&waker);
            BackgroundTask::spawn(&waker, async move {
                for gap in LATE_FENCE_CHECKS {
                    tenant.wake();
                    sleep(gap).await;
                }
            });
        })?;
        if !self.transfer.is_transparent {
            self.await_publication(is_stopped).await?;
        }
        let pause = fenced_at.elapsed();
        // The move is final, so a lease that has expired by now cannot be saved.
        let _ = self.mirror.renew_leases().await;
        Ok(pause)
    }

    /// Returns when the pause began.
    async fn move_tenant(&mut self, may_fence: impl FnOnce() -> bool) -> Result<Instant, Failure> {
        let Self { context, migration, transfer, mirror, permit, headroom, .. } = self;
        let tenant = context.index.tenants.live(self.tenant).ok_or(Failure::Interrupted)?;
        let mut source = Tenancy::read(Arc::clone(&permit.source), self.tenant).await?;
        let record = source.own_record().ok_or(Failure::Interrupted)?;
        match &record.state {
            State::Leaving { migration: it } if it == *migration => {}
            State::Fenced { .. } => {
                return Err(in_progress("an earlier fence is being lifted").into());
            }
            _ => return Err(Failure::Interrupted),
        }
        preflight::check_policy(&tenant, &source.store, &permit.target, transfer)?;

        let mut target =
            Tenancy { store: Arc::clone(&permit.target), entry: mirror.target_record().clone() };
        let prepared =
            target::prepare(context, &tenant, (&source, transfer), &mut target, migration).await;
        *mirror.target_record() = target.entry.clone();
        prepared?;
        mirror.catch_up_with_headroom(*headroom).await?;
        if !may_fence() {
            return Err(ReconcileError::Undecided.into());
        }

        let protocol = Protocol {
            migration: migration.clone(),
            max_pause: permit.options.max_pause,
            source_access: allowed_access(&source, &tenant),
            target_access: allowed_access(&target, &tenant),
        };
        let fenced_at = Instant::now();
        protocol.run(&mut source, &mut target, self).await.map(|()| fenced_at)
    }

    /// Keeps the target's leases alive until the tenant's outputs name the target.
    async fn await_publication(&self, is_stopped: impl Fn() -> bool) -> Result<(), Failure> {
        let (CutoverPermit { source, target, .. }, began) = (&self.permit, Instant::now());
        let tenants = &self.context.index.tenants;
        while tenants.get(self.tenant).is_some_and(|it| {
            awaits_publication(&it, &source.cluster, self.transfer.source_gateway.as_ref())
        }) {
            let latest = self.context.registry.latest_store(&target.cluster);
            let is_target_lost = latest.is_none_or(|store| store.timeline != target.timeline);
            if is_stopped() || is_target_lost || began.elapsed() >= PUBLICATION_TIMEOUT {
                return Err(Failure::Interrupted);
            }
            sleep(PUBLICATION_POLL).await;
        }
        Ok(())
    }
}

impl Drain<Tenancy> for Cutover<'_> {
    async fn drain(&mut self, fence: i64, target: &mut Tenancy) -> Result<StoreRef, Fault> {
        let source_cluster =
            self.transfer.is_transparent.then(|| self.permit.source.cluster.name.clone());
        self.mirror.drain(&Cutoff { fence, headroom: self.headroom, source_cluster }).await?;
        target.entry = self.mirror.target_record().clone();
        let revision = Some(self.mirror.target_revision());
        Ok(StoreRef { revision, ..self.permit.target.reference() })
    }
}

/// Whether the status of a tenant that has moved still names the source, where `gateway` served it,
/// and is going to name the target.
pub fn awaits_publication(
    tenant: &EtcdTenant,
    source: &ObjectKey,
    gateway: Option<&String>,
) -> bool {
    let access =
        tenant.status.as_ref().and_then(|status| status.access).unwrap_or(AccessMode::Direct);
    let reason = tenant.status.as_ref().and_then(|status| status.conditions.ready_reason());
    let is_revoked = reason == Some(Reason::NamespaceNotAllowed.into());
    tenant.current_cluster() == Some(source)
        && (access == AccessMode::Gateway) == gateway.is_some()
        && !is_terminating(tenant)
        && !is_revoked
}
