//! The background work of an import: it copies the source, follows it, and opens the tenant.
//!
//! It can be dropped at any point. The tenant's record guards each write, and the next job starts from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use api::{EtcdTenant, EtcdTenantImport, Phase, Problem, Reason};
use etcd::Error;
use etcd::foreign::{Foreign, Search};
use etcd::mirror::{Fault, Mirror, Progress, Shared, printable};
use etcd::timeline::{Position, Timeline};
use parking_lot::Mutex;

use super::super::migration::permanent_failure;
use super::{hold, source};
use crate::clusters::Store;
use crate::context::Context;
use crate::runtime::{Outcome, ReconcileError, Waker, in_progress};

const FOLLOW_PERIOD: Duration = Duration::from_millis(250);
/// The source cannot be fenced, so a cutover waits until no client has written to it for this long.
const QUIET_PERIOD: Duration = Duration::from_secs(3);

pub enum End {
    /// The tenant is open, with the source's keys at this revision.
    Opened(i64),
    Failed(Problem),
}

/// What the job and its reconciler share.
#[derive(Default)]
pub struct Report {
    pub may_cut_over: AtomicBool,
    /// `None` until the tenant is held. Otherwise with whether the copy is verified.
    pub stage: Mutex<Option<(Phase, bool)>>,
    /// The key whose write has last held up the cutover.
    pub last_write: Mutex<Option<String>>,
    pub progress: Arc<Mutex<Progress>>,
}

pub struct Job {
    pub context: Arc<Context>,
    pub import: Arc<EtcdTenantImport>,
    pub tenant: Arc<EtcdTenant>,
    pub store: Arc<Store>,
    /// An import that turns out to be complete needs none.
    pub source: Outcome<Foreign>,
    pub report: Arc<Report>,
    pub waker: Arc<Waker>,
}

impl Job {
    pub async fn run(self) -> Outcome<End> {
        let (mut tenancy, record) = hold::read(&self.store, &self.tenant).await?;
        let own = record.import.filter(|it| it.id == self.import.id());
        if let Some(done) = own.as_ref().filter(|it| it.is_complete) {
            return Ok(End::Opened(done.source_revision));
        }
        let source = self.source.clone()?;
        let held = match own {
            Some(held) => held,
            None => {
                let held = hold::take(&self.context, &self.import, &source, &mut tenancy).await?;
                *self.report.progress.lock() = Progress::default();
                held
            }
        };
        self.enter(Phase::Copying, false);
        let reached = Position { revision: held.source_revision, raft_index: 0 };
        let timeline = Arc::new(Timeline::new(held.source_id.clone(), held.source_id, reached));
        let shared = Shared {
            progress: Arc::clone(&self.report.progress),
            timeline: Arc::clone(&timeline),
            source_pin: Arc::default(),
            target_pin: self.context.history_pins.pin(&self.store.id),
        };
        let mut mirror =
            Mirror::importing(&source, (&self.store.connection, tenancy.entry), shared)?;
        let Err(fault) = self.copy(&mut mirror, &source).await else {
            // The tenant is open, so a lease that has expired by now cannot be saved.
            let _ = mirror.renew_leases().await;
            return Ok(End::Opened(mirror.source_revision()));
        };
        if let Some(evidence) = timeline.evidence() {
            hold::mark_last_copy(&self.store, &self.tenant).await?;
            return Ok(End::Failed(Reason::DataLost.because(format!(
                "the source was restored or replaced during the copy: {evidence}. The copy is kept; the tenant's status says how to go on with it"
            ))));
        } else if let Some(Problem { reason, message }) = permanent_failure(&fault) {
            return Ok(End::Failed(reason.because(format!(
                "{message}. The tenant stays closed; delete this import, and create it anew"
            ))));
        }
        source.connection.sight().await.map_err(source::explain)?;
        Err(match fault {
            Fault::Etcd(Error::Raced) => ReconcileError::Stale,
            fault => in_progress(format!(
                "the copy was interrupted ({fault}), and goes on from where it is"
            )),
        })
    }

    fn enter(&self, phase: Phase, is_synced: bool) {
        *self.report.stage.lock() = Some((phase, is_synced));
        self.waker.wake();
    }

    async fn copy(&self, mirror: &mut Mirror, source: &Foreign) -> Result<(), Fault> {
        mirror.begin().await?;
        self.enter(Phase::Syncing, false);
        mirror.verify().await?;
        self.enter(Phase::Syncing, true);
        loop {
            let (before, is_due) =
                (mirror.source_revision(), || self.report.may_cut_over.load(Ordering::Relaxed));
            let was_due = is_due();
            mirror.follow(if was_due { QUIET_PERIOD } else { FOLLOW_PERIOD }).await?;
            if was_due && self.is_quiet(source, (before, mirror.source_revision())).await? {
                mirror.verify().await?;
                mirror.copy_keyless_leases().await?;
                mirror.sync_leases().await?;
                mirror.catch_up().await?;
                if self.is_quiet(source, (before, mirror.source_revision())).await? && is_due() {
                    return mirror.finish_import().await;
                }
            }
        }
    }

    /// Whether no client has written to the source above the one revision, and at least up to the other.
    async fn is_quiet(
        &self,
        source: &Foreign,
        (mut after, until): (i64, i64),
    ) -> Result<bool, Fault> {
        loop {
            let written = match source.find_write(after).await? {
                Search::NoneUntil(revision) if (after + 1..until).contains(&revision) => {
                    after = revision;
                    continue;
                }
                Search::NoneUntil(_) => None,
                Search::Found(kv) => Some(printable(kv.key())),
            };
            self.report.last_write.lock().clone_from(&written);
            return Ok(written.is_none());
        }
    }
}
