//! The reconciler of `EtcdTenantImport`.
//!
//! The tenant's record decides everything: which import holds the tenant, and whether that is complete.
//! While it is held its gate is closed, so no client sees a part of its keys.

mod hold;
mod job;
mod late_writes;
mod source;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use api::{
    ConditionStatus, ConditionType, Cutover, EtcdTenant, EtcdTenantImport, Phase, Problem, Reason,
};
use etcd::foreign::Foreign;
use etcd::mirror::Progress;
use etcd::record::Import;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use self::job::{End, Job, Report};
use self::late_writes::LateWrites;
use crate::clusters::Store;
use crate::runtime::{
    BackgroundTask, Backoff, Outcome, ReconcileError, Reconciler, Scope, Topic, in_progress,
    is_abandoned, is_paused, is_terminating,
};

const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const RETRY: Backoff =
    Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(15) };

type ImportScope<'a> = Scope<'a, EtcdTenantImport>;

#[derive(Default)]
pub struct ImportReconciler {
    source: Option<Foreign>,
    running: Option<Running>,
    failures: u32,
    /// Why the last job stopped, and when to start the next.
    retry: Option<(ReconcileError, Instant)>,
    late_writes: LateWrites,
}

struct Running {
    task: BackgroundTask<Option<Outcome<End>>>,
    report: Arc<Report>,
    store: Arc<Store>,
    _cancel: DropGuard,
}

impl Reconciler for ImportReconciler {
    type Object = EtcdTenantImport;

    async fn reconcile(&mut self, scope: &mut ImportScope<'_>) -> Outcome<String> {
        let import = Arc::clone(&scope.object);
        scope.follow(Topic::object::<EtcdTenant>(&import.spec.tenant_ref));
        let source = match source::connect(scope, self.source.as_ref()).await {
            Err(error @ (ReconcileError::Transient(_) | ReconcileError::Stale)) => {
                return Err(error);
            }
            source => source,
        };
        let earlier = std::mem::replace(&mut self.source, source.clone().ok());
        if earlier.map(|it| it.connection) != self.source.clone().map(|it| it.connection) {
            (self.running, self.retry) = (None, None);
        }
        if is_terminating(&*import) {
            self.running = None;
            let outcome = hold::discard(scope, source.ok()).await;
            return scope
                .finish_deletion(
                    outcome,
                    is_abandoned(&*import),
                    "the tenant closed, with a partial copy",
                )
                .await;
        }
        scope.add_finalizer().await?;
        if scope.status.phase == Phase::Failed {
            return Err(scope.last_problem(Reason::VerificationFailed).into());
        } else if scope.status.source_revision.is_none() {
            let copied = self.copy(scope, source.clone());
            if self.running.is_none() && scope.status.phase != Phase::Pending {
                report_synced(scope, false);
            }
            copied?;
        }
        let imported = find_imported(scope).await?;
        self.late_writes.check(scope, source, imported)?;
        complete(scope)
    }

    async fn while_paused(&mut self, scope: &mut ImportScope<'_>) -> Outcome<()> {
        if self.running.take().is_some() {
            report_synced(scope, false);
        }
        Ok(())
    }
}

impl ImportReconciler {
    /// Succeeds once the tenant is open.
    fn copy(&mut self, scope: &mut ImportScope<'_>, source: Outcome<Foreign>) -> Outcome<()> {
        let ended = self.running.as_mut().and_then(|it| it.task.try_join()?);
        let is_synced = self.running.as_ref().is_some_and(|it| report_progress(scope, &it.report));
        if is_synced {
            (self.failures, self.retry) = (0, None);
        }
        self.running.take_if(|_| ended.is_some());
        match ended {
            Some(Ok(End::Opened(revision))) => {
                let status = &mut scope.status;
                (status.phase, status.lag_revisions) = (Phase::CuttingOver, 0);
                (status.source_revision, status.resume_revision) = (Some(revision), None);
                scope.context.index.tenants.wake(&scope.object.spec.tenant_ref);
                return Ok(());
            }
            Some(Ok(End::Failed(problem))) => return Err(fail(scope, problem)),
            Some(Err(error)) => {
                // That refusal has read the whole source.
                let is_costly =
                    error.problem().is_some_and(|it| it.reason == Reason::TargetTooSmall);
                let pause = if is_costly {
                    scope.context.settings.resync_interval
                } else {
                    RETRY.after(self.failures)
                };
                self.retry = Some((error, Instant::now() + pause));
                self.failures = self.failures.saturating_add(1);
            }
            None => {}
        }

        let (tenant, store) = find_tenant(scope).inspect_err(|_| self.running = None)?;
        self.running.take_if(|it| {
            (&it.store.timeline, &it.store.connection) != (&store.timeline, &store.connection)
        });
        match &self.retry {
            _ if self.running.is_some() => {}
            Some((_, at)) if Instant::now() < *at => scope.waker.wake_by(*at),
            _ => self.running = Some(start(scope, (tenant, store), source)),
        }
        let is_due = scope.object.spec.cutover == Cutover::Automatic;
        let mut last_write = None;
        if let Some(Running { report, .. }) = &self.running {
            report.may_cut_over.store(is_due, Ordering::Relaxed);
            last_write.clone_from(&report.last_write.lock());
            scope.waker.wake_within(REPORT_INTERVAL);
        }
        Err(match (&self.retry, last_write) {
            (Some((ReconcileError::Stalled(it), _)), _) => it.clone().into(),
            (Some((ReconcileError::Waiting(it) | ReconcileError::Transient(it), _)), _) => {
                ReconcileError::Waiting(it.clone())
            }
            _ if !is_synced => in_progress("copying the keys"),
            _ if !is_due => in_progress(
                "following the source; stop its writers, and then set spec.cutover to Automatic",
            ),
            (_, Some(key)) => in_progress(format!(
                "the cutover waits until nothing writes to the source, and {key} was written; stop its writers"
            )),
            (_, None) => in_progress("following the source, and preparing the cutover"),
        })
    }
}

/// The tenant and its store, unless either is paused.
fn find_tenant(scope: &mut ImportScope<'_>) -> Outcome<(Arc<EtcdTenant>, Arc<Store>)> {
    let (key, index) = (&scope.object.spec.tenant_ref, &scope.context.index);
    let Some(tenant) = index.tenants.live(key) else {
        let message = format!(
            "there is no EtcdTenant {key}, or it is being deleted; create it, and the import fills it"
        );
        return Err(ReconcileError::Waiting(Reason::TenantNotFound.because(message)));
    };
    let cluster = tenant
        .current_cluster()
        .ok_or_else(|| in_progress("waiting for the tenant to be Ready"))?;
    let store = scope.store(cluster)?;
    if is_paused(&*tenant) || index.clusters.get(cluster).is_some_and(|it| is_paused(&*it)) {
        return Err(in_progress("the tenant or its cluster is paused"));
    }
    Ok((tenant, store))
}

fn start(
    scope: &ImportScope<'_>,
    (tenant, store): (Arc<EtcdTenant>, Arc<Store>),
    source: Outcome<Foreign>,
) -> Running {
    let (status, cancel, report) =
        (&scope.status, CancellationToken::new(), Arc::<Report>::default());
    *report.progress.lock() = Progress {
        keys: status.keys,
        total_keys: status.total_keys,
        bytes: status.bytes,
        lag: 0,
        resume_at: status.resume_revision,
    };
    let job = Job {
        context: Arc::clone(scope.context),
        import: Arc::clone(&scope.object),
        tenant,
        store: Arc::clone(&store),
        source,
        report: Arc::clone(&report),
        waker: Arc::clone(scope.waker),
    };
    let task = BackgroundTask::spawn(
        scope.waker,
        cancel.clone().run_until_cancelled_owned(Box::pin(job.run())),
    );
    Running { task, report, store, _cancel: cancel.drop_guard() }
}

/// Returns whether the copy is verified.
fn report_progress(scope: &mut ImportScope<'_>, report: &Report) -> bool {
    let Some((phase, is_synced)) = *report.stage.lock() else { return false };
    let (Progress { keys, total_keys, bytes, lag, resume_at }, status) =
        (*report.progress.lock(), &mut scope.status);
    (status.phase, status.keys, status.total_keys, status.bytes) = (phase, keys, total_keys, bytes);
    (status.lag_revisions, status.resume_revision) = (lag, resume_at);
    report_synced(scope, is_synced);
    is_synced
}

fn report_synced(scope: &mut ImportScope<'_>, is_synced: bool) {
    let condition = match is_synced {
        true => ConditionStatus::True
            .because("Verified", "the copy has caught up, and every key and value was compared"),
        false => ConditionStatus::False
            .because("InProgress", "the copy is not verified, or is not being kept up"),
    };
    scope.set(ConditionType::Synced, condition);
}

fn fail(scope: &mut ImportScope<'_>, problem: Problem) -> ReconcileError {
    scope.status.phase = Phase::Failed;
    problem.into()
}

/// Fails unless the tenant still has what was imported, or somebody might retire the source.
async fn find_imported(scope: &mut ImportScope<'_>) -> Outcome<Import> {
    let (tenant, store) = find_tenant(scope)?;
    let (_, record) = hold::read(&store, &tenant).await?;
    let imported = record.import.filter(|it| it.is_complete && it.id == scope.object.id());
    imported.ok_or_else(|| {
        report_synced(scope, false);
        let message = "the tenant has lost the imported keys, since it was made anew or its etcd went back in time; keep the source, and delete and apply this import again";
        fail(scope, Reason::DataLost.because(message))
    })
}

/// An import is Ready only once the tenant's credentials have been seen to work.
fn complete(scope: &mut ImportScope<'_>) -> Outcome<String> {
    let key = &scope.object.spec.tenant_ref;
    let status = scope.context.index.tenants.get(key).and_then(|it| it.status.clone());
    if scope.status.phase != Phase::Completed && !status.is_some_and(|it| it.works()) {
        return Err(in_progress(format!(
            "the keys are imported; waiting for the EtcdTenant {key} to be Ready"
        )));
    }
    scope.status.phase = Phase::Completed;
    scope.status.completion_time.get_or_insert_with(api::now);
    Ok(format!(
        "the tenant has the source's keys as of its revision {}",
        scope.status.source_revision.unwrap_or(0)
    ))
}
