//! The reconciler of `EtcdTenantRestore`.
//!
//! The tenant's record decides everything: which restore holds the tenant, from which backup it
//! reads, and which restores have run. A `Job` does the work in the background, and can start over at any point.

mod job;
mod leases;
mod plan;
mod source;

use std::sync::Arc;
use std::time::Duration;

use api::{
    ConditionType, Conditions, EtcdTenant, EtcdTenantRestore, ObjectKey, Problem, Reason,
    RestorePhase, names,
};
use etcd::record::Restore;
use jiff::SignedDuration;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::job::{Done, Job, Progress};
use self::leases::LeaseRenewer;
use crate::runtime::{
    BackgroundTask, Backoff, Outcome, ReconcileError, Reconciler, Scope, Topic, in_progress,
    is_abandoned, is_paused, is_terminating,
};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const START_DEADLINE: SignedDuration = SignedDuration::from_hours(1);
const RETRY: Backoff =
    Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(15) };

type RestoreScope<'a> = Scope<'a, EtcdTenantRestore>;

#[derive(Default)]
pub struct RestoreReconciler {
    running: Option<Running>,
    leases: LeaseRenewer,
    /// Whether a job has looked at the record. Until then the status may be from before a crash.
    has_asked_etcd: bool,
    failures: u32,
    /// Why the last job stopped, and when to start the next.
    retry: Option<(Option<Problem>, Instant)>,
}

struct Running {
    task: BackgroundTask<Option<Outcome<Done>>>,
    progress: Arc<Progress>,
    is_dry_run: bool,
    _cancel: DropGuard,
}

impl Reconciler for RestoreReconciler {
    type Object = EtcdTenantRestore;

    async fn reconcile(&mut self, scope: &mut RestoreScope<'_>) -> Outcome<String> {
        let restore = Arc::clone(&scope.object);
        if scope.status.dry_run != restore.spec.dry_run {
            let conditions = std::mem::take(&mut scope.status.conditions);
            scope.status = api::RestoreStatus {
                conditions,
                dry_run: restore.spec.dry_run,
                ..Default::default()
            };
        }
        scope.status.start_time.get_or_insert_with(api::now);
        let outcome = if is_terminating(&*restore) {
            self.finalize(scope).await
        } else {
            scope.add_finalizer().await?;
            if restore.is_finished() { final_result(scope) } else { self.advance(scope) }
        };
        self.leases.reconcile(scope);
        outcome
    }

    /// A tenant that is half restored stays read-only.
    async fn while_paused(&mut self, _: &mut RestoreScope<'_>) -> Outcome<()> {
        (self.running, self.leases) = (None, LeaseRenewer::default());
        Ok(())
    }
}

impl RestoreReconciler {
    /// Cancels a restore that has not begun to write. One that has is finished first, unless it is abandoned.
    async fn finalize(&mut self, scope: &mut RestoreScope<'_>) -> Outcome<String> {
        self.report_progress(scope);
        let has_tenant = scope.context.index.tenants.live(&scope.object.tenant()).is_some();
        let is_unknown = |this: &Self, scope: &RestoreScope<'_>| {
            scope.status.phase == RestorePhase::Pending
                && !scope.status.dry_run
                && !this.has_asked_etcd
        };
        let may_hold = scope.status.phase == RestorePhase::Restoring || is_unknown(self, scope);
        if may_hold && has_tenant && !is_abandoned(&*scope.object) {
            let outcome = self.advance(scope);
            if is_unknown(self, scope)
                && (self.running.is_some() || outcome == Err(ReconcileError::Undecided))
            {
                return Err(ReconcileError::Undecided);
            }
            if scope.status.phase == RestorePhase::Restoring {
                let Some(problem) = outcome.as_ref().err().and_then(ReconcileError::problem) else {
                    return outcome;
                };
                return Err(ReconcileError::Waiting(Reason::DeletionBlocked.because(format!(
                    "the restore is finished first: {}. To leave the tenant half restored, annotate this EtcdTenantRestore with {}=true",
                    problem.message,
                    names::ABANDON
                ))));
            }
        }
        self.running = None;
        scope.remove_finalizer().await.map(|()| String::new())
    }

    /// A restore that has waited too long fails, or it would overwrite keys when nobody expects it.
    fn advance(&mut self, scope: &mut RestoreScope<'_>) -> Outcome<String> {
        let start = scope.status.start_time.as_ref().map_or(api::now().0, |it| it.0);
        let is_late = api::now().0.duration_since(start) >= START_DEADLINE && !scope.status.dry_run;
        let ready = scope.status.conditions.get(ConditionType::Ready).cloned();
        let waited_for =
            ready.and_then(|it| Some(it.reason.parse::<Reason>().ok()?.because(it.message)));
        match waited_for.filter(|_| {
            is_late && scope.status.phase == RestorePhase::Pending && self.running.is_none()
        }) {
            Some(Problem { reason, message }) => {
                scope.status.phase = RestorePhase::Failed;
                Err(reason.because(format!("it has not begun within an hour, so delete it and apply it again. It last said: {message}")).into())
            }
            None => self.step(scope),
        }
    }

    fn step(&mut self, scope: &mut RestoreScope<'_>) -> Outcome<String> {
        let key = scope.object.tenant();
        scope.follow(Topic::object::<EtcdTenant>(&key));
        self.running.take_if(|it| it.is_dry_run != scope.object.spec.dry_run);
        let ended = self.running.as_mut().and_then(|it| it.task.try_join()?);
        self.report_progress(scope);
        if let Some(outcome) = ended {
            (self.running, self.has_asked_etcd) = (None, true);
            match outcome {
                Ok(done) => return Ok(complete(scope, &done)),
                Err(ReconcileError::Stalled(problem)) if plan::is_final(problem.reason) => {
                    scope.status.phase = RestorePhase::Failed;
                    return Err(problem.into());
                }
                Err(error) => {
                    self.retry = Some((
                        error.problem().cloned(),
                        Instant::now() + RETRY.after(self.failures),
                    ));
                    self.failures = self.failures.saturating_add(1);
                }
            }
        }
        let tenant = live_tenant(scope, &key).inspect_err(|_| self.running = None);
        if tenant.is_err() && scope.status.phase == RestorePhase::Restoring {
            scope.status.phase = RestorePhase::Failed;
            return Err(Reason::TenantNotFound
                .because(format!("the EtcdTenant {key} was deleted during the restore"))
                .into());
        }
        let tenant = tenant?;
        let not_ready = || in_progress("waiting for the tenant to be Ready");
        let cluster = tenant.current_cluster().ok_or_else(not_ready)?;
        // A pause waits a little for a restore that has begun to write, since the tenant is read-only until then.
        let is_writing = scope.status.phase == RestorePhase::Restoring;
        let has_paused = |conditions: Option<&Conditions>, is_asked: bool| {
            is_asked
                && (!is_writing
                    || conditions.is_some_and(|it| it.get(ConditionType::Paused).is_some()))
        };
        let is_cluster_paused = scope.context.index.clusters.get(cluster).is_some_and(|it| {
            has_paused(it.status.as_ref().map(|it| &it.conditions), is_paused(&*it))
        });
        if has_paused(tenant.status.as_ref().map(|it| &it.conditions), is_paused(&*tenant))
            || is_cluster_paused
        {
            self.running = None;
            scope.follow_all_clusters();
            return Err(in_progress("the tenant or its cluster is paused"));
        }
        if self.running.is_none() {
            let store = scope.store(cluster)?;
            match &self.retry {
                Some((_, at)) if Instant::now() < *at => scope.waker.wake_by(*at),
                _ => self.start(scope, store),
            }
        }
        if self.running.is_some() {
            scope.waker.wake_within(REPORT_INTERVAL);
        }
        let written = self.running.as_ref().map_or(0, |it| it.progress.written());
        Err(match self.retry.as_ref().and_then(|(problem, _)| problem.clone()) {
            Some(problem) if written == 0 => ReconcileError::Waiting(problem),
            _ if scope.status.phase == RestorePhase::Restoring => {
                in_progress(format!("{written} keys are written"))
            }
            _ => in_progress("reading the backup"),
        })
    }

    fn start(&mut self, scope: &RestoreScope<'_>, store: Arc<crate::clusters::Store>) {
        let (cancel, progress) = (CancellationToken::new(), Arc::new(Progress::new(scope.waker)));
        let (context, restore) = (Arc::clone(scope.context), Arc::clone(&scope.object));
        let job = Job { context, restore, store, progress: Arc::clone(&progress) };
        let task = BackgroundTask::spawn(
            scope.waker,
            cancel.clone().run_until_cancelled_owned(Box::pin(job.run())),
        );
        let is_dry_run = scope.object.spec.dry_run;
        self.running = Some(Running { task, progress, is_dry_run, _cancel: cancel.drop_guard() });
    }

    fn report_progress(&mut self, scope: &mut RestoreScope<'_>) {
        let Some(held) = self.running.as_ref().and_then(|it| it.progress.held()) else { return };
        self.has_asked_etcd = true;
        scope.status.phase =
            if held.is_some() { RestorePhase::Restoring } else { RestorePhase::Pending };
        held.iter().for_each(|restore| describe(scope, restore));
    }
}

fn live_tenant(scope: &RestoreScope<'_>, key: &ObjectKey) -> Outcome<Arc<EtcdTenant>> {
    scope.context.index.tenants.live(key).ok_or_else(|| {
        ReconcileError::Waiting(Reason::TenantNotFound.because(format!(
            "there is no EtcdTenant {key}, or it is being deleted; create it, and the restore fills it"
        )))
    })
}

fn describe(scope: &mut RestoreScope<'_>, restore: &Restore) {
    let (status, counts) = (&mut scope.status, restore.counts);
    if let Some(from) = &restore.from {
        status.source_cluster = Some(ObjectKey::new(&from.namespace, &from.name));
        status.source_revision = Some(from.revision);
    }
    (status.put, status.deleted) = (Some(counts.put), Some(counts.deleted));
    (status.unchanged, status.skipped) = (Some(counts.unchanged), Some(counts.skipped));
    status.undo_revision = restore.undo_revision;
}

fn complete(scope: &mut RestoreScope<'_>, done: &Done) -> String {
    let was_running = scope.status.phase == RestorePhase::Restoring;
    describe(scope, &done.restore);
    (scope.status.phase, scope.status.completion_time) =
        (RestorePhase::Completed, Some(api::now()));
    plan::summary(&done.restore, scope.status.dry_run, done.is_repeat && !was_running)
}

/// The result of a restore that has ended, which is kept in its condition.
fn final_result(scope: &RestoreScope<'_>) -> Outcome<String> {
    let ready =
        scope.status.conditions.get(ConditionType::Ready).ok_or(ReconcileError::Undecided)?;
    match ready.reason.parse::<Reason>() {
        Ok(reason) if scope.status.phase == RestorePhase::Failed => {
            Err(reason.because(&ready.message).into())
        }
        _ if ready.reason == "Ready" => Ok(ready.message.clone()),
        // A pause has replaced the condition.
        _ => Ok("the restore is complete".to_owned()),
    }
}
