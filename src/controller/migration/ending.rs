//! How a migration ends: it completes, fails, or is deleted.

use std::sync::Arc;

use api::{ConditionStatus, ConditionType, ConditionUpdate, EtcdTenant, Phase, Problem, Reason};
use etcd::mirror;
use etcd::record::{Record, State};
use jiff::Timestamp;

use super::{
    MigrationReconciler, MigrationScope, cleanup, cutover, holder, id, read_source, read_target,
    set_phase, wrong_source,
};
use crate::accounts::handover::{Side, allowed_access};
use crate::accounts::{Tenancy, locate};
use crate::runtime::{Outcome, PendingEvent, ReconcileError, in_progress, is_abandoned};

/// Whether the source's record says that this migration has moved the tenant.
pub fn has_moved(scope: &MigrationScope<'_>, source: &Tenancy) -> bool {
    let Some(State::Moved { migration, to }) = source.state() else { return false };
    let (own, target) = (id(&scope.object), &scope.object.spec.target);
    // A migration that is applied again after a restore of Kubernetes has a new UID.
    let is_reapplied = migration.name == own.name && locate::cluster_of(to) == *target;
    // Within one cluster, the same manifest also stands for the way back.
    let is_way_back =
        source.entry.is_copy && source.has_area() == source.store.policy.gateway.is_some();
    *migration == own || (is_reapplied && !is_way_back)
}

/// Revokes the tenant's account on the source, once its outputs name the target.
pub async fn complete(
    scope: &mut MigrationScope<'_>,
    mut source: Tenancy,
    are_leases_fresh: bool,
) -> Outcome<()> {
    let migration = Arc::clone(&scope.object);
    let (spec, tenants) = (&migration.spec, &scope.context.index.tenants);
    let tenant = tenants.get(&spec.tenant_ref);
    let gateway = source.area().map(|area| &area.gateway);
    if let Some(tenant) = tenant.filter(|it| cutover::awaits_publication(it, &spec.source, gateway))
    {
        set_phase(scope, Phase::CuttingOver);
        let status = tenant.status.as_ref().filter(|status| !status.works());
        let Some(ready) = status.and_then(|it| it.conditions.get(ConditionType::Ready)) else {
            tenants.wake(&spec.tenant_ref);
            let message =
                "the move is recorded; waiting for the tenant to publish the target's endpoints";
            return Err(in_progress(message));
        };
        return Err(in_progress(format!(
            "the move is recorded, but the EtcdTenant {} cannot be served from the target, and says: {}",
            spec.tenant_ref, ready.message
        )));
    }
    if let Some(record) = source.own_record().filter(|record| record.user.is_some()).cloned() {
        if !are_leases_fresh {
            let target = read_target(scope).await?;
            let keys = target.own_record().map_or(record.prefix.clone(), Record::leased_keys);
            mirror::renew_leases(&target.store.connection, &keys).await?;
        }
        source.revoke().await?;
        source.update(record.without_users()).await?;
    }
    set_phase(scope, Phase::Completed);
    let synced = ConditionStatus::True.because("Moved", "the target has every write");
    scope.set(ConditionType::Synced, synced);
    let status = &mut scope.status;
    (status.unfinished, status.lag_revisions, status.resume_revision) = (false, 0, None);
    status.completion_time = Some(api::now());
    Ok(())
}

/// Why the migration has to fail, if its source has lost what was copied or a user has put the tenant back there.
pub async fn check_source(
    scope: &mut MigrationScope<'_>,
    source: &Tenancy,
) -> Outcome<Option<Problem>> {
    let migration = Arc::clone(&scope.object);
    let (from, to, own) = (&migration.spec.source, &migration.spec.target, id(&migration));
    let target = read_target(scope).await;
    target.iter().try_for_each(|target| check_not_served(source, target))?;
    if scope.status.phase == Phase::CuttingOver && source.entry.state() == Some(&State::Active) {
        let message = format!("the tenant was taken back to {from} during the cutover");
        return Ok(Some(Reason::DataLost.because(message)));
    }
    let went_back = matches!(target?.state(), Some(State::Incoming { migration, from, .. })
        if *migration == own && !from.is_on(&source.store.timeline));
    let message = format!(
        "{from} was restored or replaced during the copy, so the copy on {to} is stopped and kept; the tenant's status says how to go on with it"
    );
    Ok(went_back.then(|| Reason::DataLost.because(message)))
}

/// Fails until the tenant has recorded again a move that a restore has made its source forget.
fn check_not_served(source: &Tenancy, target: &Tenancy) -> Outcome<()> {
    match source.own_record().is_some_and(|record| target.serves_after(record)) {
        true => Err(in_progress("the source has forgotten the move; waiting for the tenant")),
        false => Ok(()),
    }
}

/// Saves the failure before anything is undone, so that a restart does not start the migration again.
pub async fn fail(scope: &mut MigrationScope<'_>, problem: &Problem) -> Outcome<()> {
    let fix = "The tenant was not moved; to try again, create the migration anew";
    let problem = problem.reason.because(format!("{}. {fix}", problem.message));
    set_phase(scope, Phase::Failed);
    scope.set(ConditionType::Ready, (&problem).into());
    scope.set(ConditionType::Synced, copy_failed(None));
    scope.save_status().await?;
    scope.emit(PendingEvent::warning(problem.reason.into(), problem.message));
    Ok(())
}

fn copy_failed(cleanup: Option<&Problem>) -> ConditionUpdate {
    let rest = cleanup.map(|it| format!(", and cannot be cleaned up yet: {}", it.message));
    let message = format!("the copy is no longer kept up{}", rest.unwrap_or_default());
    ConditionStatus::False.because("Failed", message)
}

impl MigrationReconciler {
    /// Undoes a failed migration, and keeps reporting why it failed.
    pub(super) async fn undo_failed(&mut self, scope: &mut MigrationScope<'_>) -> ReconcileError {
        let problem = scope.last_problem(Reason::VerificationFailed);
        let undone = self.undo(scope, problem.reason == Reason::VerificationFailed).await;
        if scope.status.phase == Phase::Failed {
            let cleanup = undone.as_ref().err().and_then(ReconcileError::problem);
            scope.set(ConditionType::Synced, copy_failed(cleanup));
        }
        if undone.is_err() {
            scope.waker.wake_within(scope.context.settings.health_interval);
        }
        ReconcileError::Stalled(problem)
    }

    /// Two migrations of one tenant can start at once. The one that is refused must release all it holds, and never run later.
    pub(super) async fn handle_refusal(
        &mut self,
        scope: &mut MigrationScope<'_>,
        tenant: &EtcdTenant,
        refusal: ReconcileError,
    ) -> Outcome<()> {
        let Some(problem) = refusal.problem() else { return Err(refusal) };
        let had_started = scope.status.unfinished;
        if had_started && matches!(problem.reason, Reason::AlreadyMigrating | Reason::WrongSource) {
            self.undo(scope, false).await?;
            if scope.status.phase == Phase::Completed {
                return Ok(());
            }
            set_phase(scope, Phase::Pending);
        }
        if problem.reason == Reason::WrongSource {
            let deadline = wrong_source::deadline(scope, tenant);
            let deadline = deadline.filter(|it| !had_started && Timestamp::now() < *it);
            let Some(deadline) = deadline else { return fail(scope, problem).await };
            scope.wake_at(deadline);
            return Err(ReconcileError::Waiting(problem.clone()));
        }
        Err(refusal)
    }

    pub(super) async fn finalize(&mut self, scope: &mut MigrationScope<'_>) -> Outcome<String> {
        let (outcome, abandoned) = (self.undo(scope, false).await, is_abandoned(&*scope.object));
        match outcome {
            Err(ReconcileError::Waiting(it)) if it.reason == Reason::InProgress && !abandoned => {
                Err(ReconcileError::Waiting(it))
            }
            outcome => {
                let remains = "whatever there is of a partial copy, or of the source's user";
                scope.finish_deletion(outcome, abandoned, remains).await
            }
        }
    }

    /// Leaves the tenant on the source, and cleans up the target. A move that is already recorded is completed instead.
    async fn undo(&mut self, scope: &mut MigrationScope<'_>, keeps_copy: bool) -> Outcome<()> {
        let mirror = self.stop_copy().await;
        if !scope.status.unfinished {
            return Ok(());
        }
        let (own, tenants) = (id(&scope.object), &scope.context.index.tenants);
        let waker = tenants.waker(&scope.object.spec.tenant_ref).unwrap_or_default();
        let lock = waker.reconcile_lock.lock().await;
        let mut source = read_source(scope).await?;
        if has_moved(scope, &source) {
            drop(lock);
            return complete(scope, source, false).await;
        }
        if holder(&source) == Some(&own) {
            let tenant = tenants.get(&scope.object.spec.tenant_ref);
            let access = tenant.map(|tenant| allowed_access(&source, &tenant));
            cutover::cancel(&mut source, &own, access).await?;
            waker.wake();
        }
        drop(lock);
        if keeps_copy {
            return Ok(());
        }

        let target = read_target(scope).await?;
        check_not_served(&source, &target)?;
        if holder(&target) == Some(&own) {
            scope.confirm_current().await?;
            cleanup::discard_copy(scope, &source, target, mirror).await?;
        }
        scope.status.unfinished = false;
        Ok(())
    }
}
