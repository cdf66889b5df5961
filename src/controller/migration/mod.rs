//! The reconciler of `EtcdTenantMigration`.
//!
//! The tenant's record on the source decides everything. Until it says `Moved`, the migration can be
//! undone. From then on it can only be completed. A `CopyTask` copies and cuts over in the background.

mod admission;
mod cleanup;
mod copy_task;
mod cutover;
mod ending;
mod pause;
mod preflight;
mod queue;
mod transfer;
mod wrong_source;

use std::sync::Arc;
use std::time::Duration;

use api::{
    ConditionStatus, ConditionType, Cutover, EtcdTenant, EtcdTenantMigration, ObjectKey, Phase,
    Reason,
};
use etcd::mirror::Mirror;
use etcd::record::{MigrationId, State};
use kube::ResourceExt;

use self::copy_task::{CopyTask, End};
use self::cutover::CutoverPermit;
use self::preflight::MigrationOptions;
pub use self::preflight::{check_capacity, permanent_failure};
pub use self::queue::MigrationQueue;
use self::queue::Route;
use crate::accounts::Tenancy;
use crate::accounts::handover::Side;
use crate::clusters::Store;
use crate::runtime::{
    Outcome, PendingEvent, ReconcileError, Reconciler, Scope, Topic, in_progress, is_terminating,
};

/// A running migration writes its progress to the status this often.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

type MigrationScope<'a> = Scope<'a, EtcdTenantMigration>;

pub struct MigrationReconciler {
    queue: Arc<MigrationQueue>,
    copy_task: Option<CopyTask>,
    /// Whether this process has kept the target's leases alive up to the end of the cutover.
    are_leases_fresh: bool,
    /// How long its cutover held writes. It outlasts a write of the status that fails.
    pause_milliseconds: Option<i64>,
}

impl Reconciler for MigrationReconciler {
    type Object = EtcdTenantMigration;

    async fn reconcile(&mut self, scope: &mut MigrationScope<'_>) -> Outcome<String> {
        scope.follow(Topic::object::<EtcdTenant>(&scope.object.spec.tenant_ref));
        if is_terminating(&*scope.object) {
            return self.finalize(scope).await;
        }
        scope.add_finalizer().await?;
        if !scope.status.phase.has_ended() {
            self.advance(scope).await?;
        }
        match scope.status.phase {
            Phase::Failed => Err(self.undo_failed(scope).await),
            _ => cleanup::delete_source_when_due(scope).await,
        }
    }

    async fn while_paused(&mut self, scope: &mut MigrationScope<'_>) -> Outcome<()> {
        self.stop_copy().await;
        if scope.status.unfinished && scope.status.phase != Phase::Failed {
            report_stopped_copy(scope, Reason::Paused);
        }
        Ok(())
    }
}

impl MigrationReconciler {
    pub fn new(queue: &Arc<MigrationQueue>) -> Self {
        Self {
            queue: Arc::clone(queue),
            copy_task: None,
            are_leases_fresh: false,
            pause_milliseconds: None,
        }
    }

    /// Waits for a cutover that has begun.
    async fn stop_copy(&mut self) -> Option<Mirror> {
        self.copy_task.take()?.finish().await
    }

    /// Succeeds once the phase is `Completed` or `Failed`.
    async fn advance(&mut self, scope: &mut MigrationScope<'_>) -> Outcome<()> {
        if let Some(task) = &mut self.copy_task {
            // The end is read first, so that the progress includes all that the task reported.
            let end = task.end();
            task.report_progress(scope);
            let Some(end) = end else { return Err(supervise(scope, task)) };
            self.copy_task = None;
            match end {
                End::Moved => {
                    self.are_leases_fresh = true;
                    self.pause_milliseconds = scope.status.pause_milliseconds;
                }
                End::Failed(problem) => return ending::fail(scope, &problem).await,
                End::Interrupted => {}
            }
        }

        let tenant = live_tenant(scope);
        if !scope.status.unfinished {
            // Reported first, since a wrong tenantRef is the likeliest mistake.
            tenant.clone()?;
        }
        let source = read_source(scope).await;
        let has_moved = source.as_ref().is_ok_and(|source| ending::has_moved(scope, source));
        let is_known = source.as_ref().err().is_none_or(|error| error.problem().is_some());
        if scope.status.unfinished && !has_moved && is_known {
            let may_pause = pause::may_begin(scope, source.as_ref().ok()).await;
            report_stopped_copy(scope, if may_pause { Reason::Paused } else { Reason::InProgress });
        }
        let source = source?;
        if has_moved {
            scope.status.pause_milliseconds =
                self.pause_milliseconds.or(scope.status.pause_milliseconds);
            return ending::complete(scope, source, self.are_leases_fresh).await;
        }
        let tenant = match tenant {
            Err(ReconcileError::Waiting(problem)) => return ending::fail(scope, &problem).await,
            tenant => tenant?,
        };
        if scope.status.unfinished
            && let Some(problem) = ending::check_source(scope, &source).await?
        {
            return ending::fail(scope, &problem).await;
        }
        pause::check(scope)?;
        let options = MigrationOptions::new(&scope.object.spec)?;
        let mut admitted = match admission::admit(scope, &tenant, source).await {
            Ok(admitted) => admitted,
            Err(refusal) => return self.handle_refusal(scope, &tenant, refusal).await,
        };

        scope.follow(queue::topic());
        let permit = self.queue.admit(Route {
            migration: scope.object.name_any(),
            from: admitted.source.store.id.clone(),
            to: admitted.target.store.id.clone(),
            raises: options.preserves_revisions
                && admitted.transfer.needs_filler()
                && !admitted.transfer.is_in_place,
        });
        let permit = permit.map_err(|cause| in_progress(format!("queued: {cause}")))?;
        if !scope.status.unfinished {
            admitted.check_capacity(&options).await?;
        }
        admitted.record(scope).await?;
        let task = CopyTask::start(scope, admitted, &options, permit)?;
        Err(supervise(scope, self.copy_task.insert(task)))
    }
}

/// Tells a running copy whether it may cut over. Returns what the migration is waiting for.
fn supervise(scope: &mut MigrationScope<'_>, task: &mut CopyTask) -> ReconcileError {
    scope.waker.wake_within(REPORT_INTERVAL);
    let permit = cutover_permit(scope, task);
    task.permit(permit.clone().ok().flatten());
    let message = match (scope.status.phase, permit, task.last_error()) {
        // Errors mean nothing now: the tenant stops being Ready on the source as it moves.
        (Phase::CuttingOver, ..) => "cutting over",
        (_, Err(error), _) | (_, _, Some(error)) => return error,
        (Phase::Copying, ..) => "copying the keys",
        _ if scope.status.lag_revisions > 0 => {
            "catching up with the source; if status.lagRevisions keeps growing, the tenant writes faster than it can be copied, and the move waits until it writes less"
        }
        _ if scope.object.spec.cutover == Cutover::Manual => {
            "following the source; set spec.cutover to Automatic to cut over"
        }
        (_, Ok(None), _) => "following the source; the cutover waits for the tenant to be Ready",
        (_, Ok(Some(_)), _) => "following the source, and preparing the cutover",
    };
    in_progress(message)
}

/// Also stops a copy that must not go on.
fn cutover_permit(
    scope: &mut MigrationScope<'_>,
    task: &mut CopyTask,
) -> Outcome<Option<CutoverPermit>> {
    let migration = Arc::clone(&scope.object);
    let spec = &migration.spec;
    pause::check(scope).inspect_err(|_| task.stop())?;
    let tenant = live_tenant(scope).inspect_err(|_| task.stop())?;
    let options = MigrationOptions::new(spec)?;
    let (source, target) = (store(scope, &spec.source)?, store(scope, &spec.target)?);
    if !task.is_connected_to(&source, &target) {
        task.stop();
    }
    preflight::check_policy(&tenant, &source, &target, &task.transfer)?;
    // After a crash in the cutover, the Migrating condition gets the fenced tenant reconciled first.
    let is_ready = tenant.status.as_ref().is_some_and(|status| {
        status.works() && status.conditions.is(ConditionType::Migrating, ConditionStatus::True)
    });
    let is_due = is_ready && spec.cutover == Cutover::Automatic;
    Ok(is_due.then_some(CutoverPermit { source, target, options }))
}

fn live_tenant(scope: &MigrationScope<'_>) -> Outcome<Arc<EtcdTenant>> {
    let key = &scope.object.spec.tenant_ref;
    scope.context.index.tenants.live(key).ok_or_else(|| {
        let message =
            format!("there is no EtcdTenant {key}, or it is being deleted; check spec.tenantRef");
        ReconcileError::Waiting(Reason::TenantNotFound.because(message))
    })
}

/// Like `Scope::store`, but a missing cluster is reported as one that is not Ready.
fn store(scope: &mut MigrationScope<'_>, cluster: &ObjectKey) -> Outcome<Arc<Store>> {
    scope.store(cluster).map_err(|error| match error {
        ReconcileError::Waiting(it) => {
            ReconcileError::Waiting(Reason::ClusterNotReady.because(it.message))
        }
        other => other,
    })
}

async fn read_source(scope: &mut MigrationScope<'_>) -> Outcome<Tenancy> {
    read_side(scope, true).await
}

async fn read_target(scope: &mut MigrationScope<'_>) -> Outcome<Tenancy> {
    read_side(scope, false).await
}

/// Within one cluster the tenant's own record is the source's until the move, and then the target's.
async fn read_side(scope: &mut MigrationScope<'_>, is_source: bool) -> Outcome<Tenancy> {
    let migration = Arc::clone(&scope.object);
    let spec = &migration.spec;
    let cluster = if is_source { &spec.source } else { &spec.target };
    let tenancy = Tenancy::read(store(scope, cluster)?, &spec.tenant_ref).await?;
    if spec.source != spec.target {
        return Ok(tenancy);
    }
    let copy = tenancy.copy().await?;
    Ok(if ending::has_moved(scope, &copy) == is_source { copy } else { tenancy })
}

/// The migration that is moving the tenant to or from this side, if any.
fn holder(tenancy: &Tenancy) -> Option<&MigrationId> {
    match tenancy.state()? {
        State::Leaving { migration }
        | State::Fenced { migration }
        | State::Incoming { migration, .. } => Some(migration),
        State::Active | State::Released | State::Moved { .. } => None,
    }
}

fn id(migration: &EtcdTenantMigration) -> MigrationId {
    MigrationId { name: migration.name_any(), uid: migration.uid().unwrap_or_default() }
}

fn report_stopped_copy(scope: &mut MigrationScope<'_>, reason: Reason) {
    let stopped = ConditionStatus::False.because(reason.into(), "the copy is not being kept up");
    scope.set(ConditionType::Synced, stopped);
}

fn set_phase(scope: &mut MigrationScope<'_>, phase: Phase) {
    let message = match phase {
        Phase::Copying => "copying the keys, while the tenant goes on writing",
        Phase::Syncing => "the keys are copied; following the source",
        Phase::CuttingOver => "stopping writes on the source",
        Phase::Pending | Phase::Completed | Phase::Failed => "",
    };
    if std::mem::replace(&mut scope.status.phase, phase) != phase && !message.is_empty() {
        scope.emit(PendingEvent::normal(phase.into(), message));
    }
}
