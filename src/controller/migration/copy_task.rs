//! The background task of one migration. It copies, follows and verifies, and cuts over once it is permitted to.

use std::sync::Arc;
use std::time::Duration;

use api::{ConditionStatus, ConditionType, ObjectKey, Phase, Problem};
use etcd::mirror::{Fault, Mirror, Progress, Shared};
use etcd::record::MigrationId;
use etcd::timeline::Timeline;
use etcd::{Error, Target};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::admission::Admitted;
use super::cutover::{Cutover, CutoverPermit, Failure};
use super::preflight::MigrationOptions;
use super::queue::Permit;
use super::transfer::Transfer;
use super::{MigrationScope, id, preflight, queue, set_phase};
use crate::clusters::Store;
use crate::context::Context;
use crate::runtime::{
    BackgroundTask, Backoff, Outcome, PendingEvent, ReconcileError, Waker, in_progress,
};

const FOLLOW_PERIOD: Duration = Duration::from_millis(250);
const RETRY: Backoff =
    Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(30) };
/// A failed cutover has paused the tenant's writes, so the next one waits this many times longer.
const CUTOVER_RETRY_FACTOR: u32 = 4;
/// How long a copy that keeps failing may block the source's compaction.
const MAX_COMPACTION_DELAY: Duration = Duration::from_secs(600);
/// The write rate of the source's other users is measured over a span between these two.
const MIN_RATE_SPAN: Duration = Duration::from_secs(1);
const MAX_RATE_SPAN: Duration = Duration::from_secs(600);
/// Allows for users who were idle while the rate was measured.
const MIN_HEADROOM: i64 = 1000;

pub enum End {
    Moved,
    Failed(Problem),
    /// The task was stopped, or a record changed under it.
    Interrupted,
}

/// What the task tells the reconciler.
#[derive(Default)]
struct Report {
    phase: Phase,
    is_synced: bool,
    /// Why the last attempt failed. It is cleared when the copy is verified again.
    last_error: Option<ReconcileError>,
    pause: Option<Duration>,
    events: Vec<PendingEvent>,
}

/// Dropping it stops the task, though never in the middle of a cutover.
pub struct CopyTask {
    pub transfer: Transfer,
    /// The source and the target, as the task connected to them.
    sides: [(Target, Arc<Timeline>); 2],
    /// Closing this channel stops the task.
    permit: Option<watch::Sender<Option<CutoverPermit>>>,
    report: Arc<Mutex<Report>>,
    progress: Arc<Mutex<Progress>>,
    task: BackgroundTask<(End, Mirror)>,
}

fn side(store: &Store) -> (Target, Arc<Timeline>) {
    (store.connection.target.clone(), Arc::clone(&store.timeline))
}

impl CopyTask {
    pub fn start(
        scope: &MigrationScope<'_>,
        admitted: Admitted,
        options: &MigrationOptions,
        queued: Permit,
    ) -> Outcome<Self> {
        let Admitted { source, target, transfer, .. } = admitted;
        let (context, status) = (Arc::clone(scope.context), &scope.status);
        let progress = Arc::new(Mutex::new(Progress {
            keys: status.keys,
            total_keys: status.total_keys,
            bytes: status.bytes,
            lag: 0,
            resume_at: status.resume_revision,
        }));
        let shared = Shared {
            progress: Arc::clone(&progress),
            timeline: Arc::clone(&source.store.timeline),
            source_pin: context.history_pins.pin(&source.store.id),
            target_pin: context.history_pins.pin(&target.store.id),
        };
        let from = (
            &*source.store.connection,
            source.store.version,
            source.own_record().ok_or(ReconcileError::Stale)?,
        );
        let to = (&*target.store.connection, target.entry);
        let (permit, permitted) = watch::channel(None);
        let report = Arc::new(Mutex::new(Report { phase: Phase::Copying, ..Report::default() }));
        let mut worker = Worker {
            context,
            queued,
            waker: Arc::clone(scope.waker),
            migration: id(&scope.object),
            tenant: scope.object.spec.tenant_ref.clone(),
            mirror: Mirror::new(
                from,
                to,
                options.preserves_revisions && transfer.needs_filler(),
                shared,
            )?,
            transfer: transfer.clone(),
            permit: permitted,
            report: Arc::clone(&report),
            rate_start: None,
            synced_at: Instant::now(),
        };
        let task = BackgroundTask::spawn(scope.waker, async move {
            let end = worker.run().await;
            drop(worker.queued);
            worker.context.signals.notify(queue::topic());
            (end, worker.mirror)
        });
        let sides = [side(&source.store), side(&target.store)];
        Ok(Self { transfer, sides, permit: Some(permit), report, progress, task })
    }

    pub fn is_connected_to(&self, source: &Store, target: &Store) -> bool {
        self.sides == [side(source), side(target)]
    }

    pub fn permit(&self, permit: Option<CutoverPermit>) {
        self.permit.iter().for_each(|sender| drop(sender.send_replace(permit.clone())));
    }

    pub fn stop(&mut self) {
        self.permit(None);
        self.permit = None;
    }

    /// Returns the end once, after the task has ended.
    pub fn end(&mut self) -> Option<End> {
        self.task.try_join().map(|(end, _)| end)
    }

    /// Stops the task, and waits until it has stopped.
    pub async fn finish(mut self) -> Option<Mirror> {
        self.stop();
        self.task.join().await.map(|(_, mirror)| mirror)
    }

    pub fn last_error(&self) -> Option<ReconcileError> {
        self.report.lock().last_error.clone()
    }

    pub fn report_progress(&self, scope: &mut MigrationScope<'_>) {
        let mut report = self.report.lock();
        let Progress { keys, total_keys, bytes, lag, resume_at } = *self.progress.lock();
        report.events.drain(..).for_each(|event| scope.emit(event));
        set_phase(scope, report.phase);
        let status = &mut scope.status;
        (status.keys, status.total_keys, status.bytes) = (keys, total_keys, bytes);
        (status.lag_revisions, status.resume_revision) = (lag, resume_at);
        status.pause_milliseconds = report.pause.map(|pause| pause.as_millis() as i64);
        let verified = "the target has caught up, and every key and value was compared";
        let synced = if report.is_synced {
            ConditionStatus::True.because("Verified", verified)
        } else {
            ConditionStatus::False.because("InProgress", "the copy has not been verified yet")
        };
        scope.set(ConditionType::Synced, synced);
    }
}

struct Worker {
    context: Arc<Context>,
    queued: Permit,
    waker: Arc<Waker>,
    migration: MigrationId,
    tenant: ObjectKey,
    transfer: Transfer,
    mirror: Mirror,
    permit: watch::Receiver<Option<CutoverPermit>>,
    report: Arc<Mutex<Report>>,
    /// When the rate measurement began, and how many revisions other users had made by then.
    rate_start: Option<(Instant, i64)>,
    synced_at: Instant,
}

/// Returns the error to report before the next attempt, or how the task ends. Pure.
fn classify(failure: Failure) -> Result<ReconcileError, End> {
    match failure {
        Failure::Interrupted => Err(End::Interrupted),
        Failure::CopyFailed(Fault::Etcd(Error::Raced | Error::WrongStore)) => Err(End::Interrupted),
        Failure::Postponed(error) => Ok(error),
        Failure::TooSlow(limit) => Ok(in_progress(format!(
            "the cutover would have taken longer than {limit:?}, so writes go on at the source; it is tried again, and a higher spec.maxPause may help"
        ))),
        Failure::CopyFailed(fault) => match preflight::permanent_failure(&fault) {
            Some(problem) => Err(End::Failed(problem)),
            None => Ok(in_progress(format!(
                "the copy was interrupted ({fault}), and goes on from where it is"
            ))),
        },
    }
}

impl Worker {
    async fn run(&mut self) -> End {
        let (mut is_synced, mut failures, mut not_before) = (false, 0_u32, Instant::now());
        loop {
            let mut permit = self.permit.clone();
            let prepared = tokio::select! {
                prepared = self.prepare(is_synced, not_before) => prepared,
                () = permit.wait_for(|_| false).map(drop) => return End::Interrupted,
            };
            let outcome = match prepared {
                Ok((permit, headroom)) => self.cutover(permit, headroom).await,
                Err(fault) => Err(fault.into()),
            };
            let Err(failure) = outcome.map(|pause| self.report.lock().pause = Some(pause)) else {
                return End::Moved;
            };
            is_synced = matches!(failure, Failure::Postponed(_));
            let error = match classify(failure) {
                Ok(error) => Some(error).filter(|error| error.problem().is_some()),
                Err(end) => return end,
            };
            let has_paused = self.report.lock().phase == Phase::CuttingOver;
            self.update(|report| {
                let new = error.as_ref().filter(|_| error != report.last_error);
                let new = new.and_then(ReconcileError::problem);
                report.events.extend(new.map(|it| PendingEvent::warning("Retrying", &it.message)));
                report.phase = if is_synced { Phase::Syncing } else { Phase::Copying };
                (report.is_synced, report.last_error) = (is_synced, error);
            });
            let factor = if has_paused { CUTOVER_RETRY_FACTOR } else { 1 };
            not_before = Instant::now() + RETRY.after(failures) * factor;
            failures = failures.saturating_add(1);
            if self.synced_at.elapsed() >= MAX_COMPACTION_DELAY {
                self.mirror.release_history();
            }
        }
    }

    fn update(&self, change: impl FnOnce(&mut Report)) {
        change(&mut self.report.lock());
        self.waker.wake();
    }

    /// Copies and follows the source until a cutover may begin. Returns its permit and its headroom.
    async fn prepare(
        &mut self,
        is_synced: bool,
        not_before: Instant,
    ) -> Result<(CutoverPermit, i64), Fault> {
        if !is_synced {
            sleep_until(not_before).await;
            self.mirror.begin().await?;
            self.update(|report| report.phase = Phase::Syncing);
            self.mirror.catch_up().await?;
            self.rate_start = Some((Instant::now(), self.mirror.foreign_revisions()));
            self.mirror.verify().await?;
            self.update(|report| (report.is_synced, report.last_error) = (true, None));
        }
        let mut is_just_verified = !is_synced;
        let permit = loop {
            self.synced_at = Instant::now();
            let permit = self.permit.borrow().clone();
            if let Some(permit) = permit.filter(|_| self.synced_at >= not_before) {
                break permit;
            }
            self.mirror.follow(FOLLOW_PERIOD).await?;
            is_just_verified = false;
            self.rate_start.take_if(|(since, _)| since.elapsed() > MAX_RATE_SPAN);
            self.rate_start.get_or_insert((Instant::now(), self.mirror.foreign_revisions()));
        };
        if !is_just_verified {
            self.mirror.verify().await?;
        }
        let headroom = self.headroom(&permit.options).await?;
        // Most of the raising happens here, since the cutover locks the tenant's reconciler out.
        self.mirror.raise_target_revision(headroom).await?;
        self.mirror.sync_leases().await?;
        self.mirror.catch_up().await?;
        Ok((permit, headroom))
    }

    /// How many revisions the source's other users will make while the tenant's clients may still be watching it.
    async fn headroom(&mut self, options: &MigrationOptions) -> Result<i64, Fault> {
        let Some((since, count)) = self.rate_start.filter(|_| options.preserves_revisions) else {
            return Ok(0);
        };
        // A gateway ends its clients' watches at the fence, so only a direct target needs a lead.
        if self.transfer.source_gateway.is_some() && !self.transfer.needs_filler() {
            return Ok(0);
        } else if options.reconnect_window.is_zero() {
            return Ok(MIN_HEADROOM);
        }
        self.mirror.follow(MIN_RATE_SPAN.saturating_sub(since.elapsed())).await?;
        let seen = (self.mirror.foreign_revisions() - count) as f64;
        let expected = seen * options.reconnect_window.div_duration_f64(since.elapsed());
        Ok((expected as i64).clamp(MIN_HEADROOM, i64::MAX / 4))
    }

    async fn cutover(&mut self, permit: CutoverPermit, headroom: i64) -> Result<Duration, Failure> {
        let Self {
            context,
            migration,
            tenant,
            transfer,
            mirror,
            report,
            waker,
            permit: latest,
            ..
        } = self;
        let is_stopped = || latest.has_changed().is_err();
        let may_fence = || {
            let is_permitted = latest.borrow().is_some() && !is_stopped();
            if is_permitted {
                report.lock().phase = Phase::CuttingOver;
                waker.wake();
            }
            is_permitted
        };
        let _delays_shutdown = self.queued.begin_cutover().await;
        let cutover = Cutover { context, migration, tenant, transfer, mirror, permit, headroom };
        cutover.run(may_fence, is_stopped).await
    }
}
