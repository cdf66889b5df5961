//! How a migration ends: completed, failed, or withdrawn.

use std::sync::Arc;

use jiff::Timestamp;

use super::terms::Terms;
use super::{MigrationPass, Reconciler, admission, enter, holder, id, in_progress};
use crate::api::{
    self, ConditionType, EtcdTenant, ObjectKey, Phase, Problem, Reason, Truth, Verdict,
};
use crate::controller::runtime::{Note, Outcome, Setback, is_abandoned, is_terminating};
use crate::controller::tenant::{self, Home};
use crate::etcd::mirror;
use crate::etcd::record::{Place, Record, State};

async fn home_on(pass: &mut MigrationPass<'_>, cluster: &ObjectKey) -> Outcome<Home> {
    Home::read(admission::store(pass, cluster)?, &pass.object.spec.tenant_ref).await
}

pub async fn source(pass: &mut MigrationPass<'_>) -> Outcome<Home> {
    home_on(pass, &pass.object.spec.source.clone()).await
}

/// Whether the source's record is that of this move. One that is applied again after a restore has only its name left to go by.
pub fn has_moved(pass: &MigrationPass<'_>, source: &Home) -> bool {
    let (own, target) = (id(&pass.object), &pass.object.spec.target);
    let is_target = |to: &Place| to.namespace == target.namespace && to.name == target.name;
    matches!(source.own_record().map(|record| &record.state), Some(State::Moved { migration, to }) if *migration == own || (migration.name == own.name && is_target(to)))
}

/// Whether a tenant that has moved has yet to get its new outputs.
pub fn awaits_publication(tenant: &EtcdTenant, source: &ObjectKey) -> bool {
    let is_expelled = tenant.status.as_ref().and_then(|status| status.conditions.ready_reason())
        == Some(Reason::NamespaceNotAllowed.into());
    tenant.home() == Some(source) && !is_terminating(tenant) && !is_expelled
}

/// Once the tenant is served from the target, removes its user from the source.
pub async fn complete(
    pass: &mut MigrationPass<'_>,
    mut source: Home,
    are_leases_fresh: bool,
) -> Outcome<()> {
    let migration = Arc::clone(&pass.object);
    let spec = &migration.spec;
    if pass
        .context
        .tenants
        .get(&spec.tenant_ref)
        .is_some_and(|tenant| awaits_publication(&tenant, &spec.source))
    {
        enter(pass, Phase::CuttingOver);
        pass.context.tenants.waker(&spec.tenant_ref).iter().for_each(|waker| waker.wake());
        return Err(in_progress(
            "the move is recorded; waiting for the tenant to publish the target's endpoints",
        ));
    }
    if let Some(record) = source.own_record().filter(|record| record.user.is_some()).cloned() {
        if !are_leases_fresh {
            mirror::renew_leases(&admission::store(pass, &spec.target)?.connection, &record.prefix)
                .await?;
        }
        tenant::revoke(&source.store.connection, &source.slot).await?;
        source.store.connection.update_record(&mut source.slot, record.without_users()).await?;
    }
    enter(pass, Phase::Completed);
    pass.set(ConditionType::Synced, Truth::True.because("Moved", "the target has every write"));
    let status = &mut pass.status;
    (status.unfinished, status.lag_revisions, status.resume_revision) = (false, 0, None);
    status.completion_time = Some(api::now());
    Ok(())
}

/// Carries out `deleteSourceAfter`. The migration stays Ready whatever comes of it.
pub async fn tidy_source(pass: &mut MigrationPass<'_>) -> Outcome<String> {
    let migration = Arc::clone(&pass.object);
    let done = format!("the tenant has moved to {}", migration.spec.target);
    let delay = Terms::new(&migration.spec)?
        .delete_source_after
        .filter(|_| !pass.status.source_keys_deleted);
    let Some(due) = delay
        .zip(pass.status.completion_time.as_ref())
        .map(|(delay, completed)| completed.0 + delay)
    else {
        return Ok(done);
    };
    if Timestamp::now() < due {
        pass.wake_at(due);
        return Ok(format!("{done}; the source's keys will be deleted at {due}"));
    }
    match delete_source_keys(pass).await {
        Ok(()) => Ok(done),
        Err(setback) => {
            let cause = setback.problem().ok_or_else(|| setback.clone())?;
            if matches!(setback, Setback::Transient(_)) {
                pass.waker.wake_within(pass.context.settings.health_interval);
            }
            Ok(format!("{done}; the source's keys are kept for now: {}", cause.message))
        }
    }
}

async fn delete_source_keys(pass: &mut MigrationPass<'_>) -> Outcome<()> {
    let source = source(pass).await?;
    let own = id(&pass.object);
    if !matches!(source.own_record(), Some(Record { state: State::Moved { migration, .. }, .. }) if *migration == own)
    {
        return Err(in_progress("they are no longer the ones that this migration left"));
    }
    let works =
        |tenant: Arc<EtcdTenant>| tenant.status.as_ref().is_some_and(api::TenantStatus::works);
    if !pass.context.tenants.get(&pass.object.spec.tenant_ref).is_none_or(works) {
        return Err(in_progress("the tenant is not Ready, and they may be its last copy"));
    }
    pass.save_status().await?;
    pass.confirm_current().await?;
    source.store.connection.erase_keys(&source.slot).await?;
    pass.status.source_keys_deleted = true;
    pass.note(Note::normal("SourceDeleted", "deleted the stale keys on the source"));
    Ok(())
}

/// Saves the verdict before anything is undone, so that a restart does not begin again.
pub async fn fail(pass: &mut MigrationPass<'_>, problem: &Problem) -> Outcome<()> {
    let problem = problem.reason.because(format!(
        "{}. The tenant was not moved; to try again, create the migration anew",
        problem.message
    ));
    enter(pass, Phase::Failed);
    pass.set(ConditionType::Ready, (&problem).into());
    pass.set(ConditionType::Synced, given_up(None));
    pass.save_status().await?;
    pass.note(Note::warning(problem.reason.into(), problem.message));
    Ok(())
}

fn given_up(obstacle: Option<&Problem>) -> Verdict {
    let rest = obstacle.map(|it| format!(", and cannot be cleaned up yet: {}", it.message));
    let message = format!("the copy is no longer kept up{}", rest.unwrap_or_default());
    Truth::False.because("Failed", message)
}

impl Reconciler {
    pub(super) async fn stay_failed(&mut self, pass: &mut MigrationPass<'_>) -> Setback {
        let ready = pass.status.conditions.get(ConditionType::Ready);
        let reason =
            ready.and_then(|ready| ready.reason.parse().ok()).unwrap_or(Reason::VerificationFailed);
        let problem = reason.because(ready.map(|ready| ready.message.clone()).unwrap_or_default());
        let undone = self.undo(pass, reason == Reason::VerificationFailed).await;
        if pass.status.phase == Phase::Failed {
            let obstacle = undone.as_ref().err().and_then(Setback::problem);
            pass.set(ConditionType::Synced, given_up(obstacle));
        }
        if undone.is_err() {
            pass.waker.wake_within(pass.context.settings.health_interval);
        }
        Setback::Stalled(problem)
    }

    /// Two migrations of one tenant can begin at once. The one that loses must hold nothing.
    pub(super) async fn yield_to_rival(
        &mut self,
        pass: &mut MigrationPass<'_>,
        refusal: Setback,
    ) -> Outcome<()> {
        let reason = refusal.problem().map(|problem| problem.reason);
        if pass.status.unfinished
            && matches!(reason, Some(Reason::AlreadyMigrating | Reason::WrongSource))
        {
            self.undo(pass, false).await?;
            if pass.status.phase == Phase::Completed {
                return Ok(());
            }
            enter(pass, Phase::Pending);
        }
        Err(refusal)
    }

    /// The pass over a migration that is being deleted.
    pub(super) async fn withdraw(&mut self, pass: &mut MigrationPass<'_>) -> Outcome<String> {
        let (outcome, is_given_up) = (self.undo(pass, false).await, is_abandoned(&*pass.object));
        match outcome {
            Err(Setback::Waiting(it)) if it.reason == Reason::InProgress && !is_given_up => {
                Err(Setback::Waiting(it))
            }
            outcome => {
                let remains = "whatever there is of a partial copy, or of the source's user";
                pass.finish_deletion(outcome, is_given_up, remains).await
            }
        }
    }

    /// Leaves the tenant whole on the source and the target clean; or, if the move is recorded, finishes it.
    async fn undo(&mut self, pass: &mut MigrationPass<'_>, keeps_copy: bool) -> Outcome<()> {
        let mirror = match self.mover.take() {
            Some(mover) => mover.finish().await,
            None => None,
        };
        if !pass.status.unfinished {
            return Ok(());
        }
        let migration = Arc::clone(&pass.object);
        let (spec, own) = (&migration.spec, id(&migration));
        let tenant_waker = pass.context.tenants.waker(&spec.tenant_ref).unwrap_or_default();
        let turn = tenant_waker.turn.lock().await;
        let mut source = source(pass).await?;
        if has_moved(pass, &source) {
            drop(turn);
            return complete(pass, source, false).await;
        }
        if let Some(record) = source.own_record().filter(|_| holder(&source) == Some(&own)).cloned()
        {
            match pass
                .context
                .tenants
                .get(&spec.tenant_ref)
                .filter(|_| matches!(record.state, State::Fenced { .. }))
            {
                Some(tenant) => tenant::reopen(&mut source, &tenant, State::Active).await?,
                None => {
                    source
                        .store
                        .connection
                        .update_record(&mut source.slot, record.in_state(State::Active))
                        .await?
                }
            }
            tenant_waker.wake();
        }
        drop(turn);
        if keeps_copy {
            return Ok(());
        }

        let mut target = home_on(pass, &spec.target).await?;
        if let Some(record) = target.own_record().filter(|_| holder(&target) == Some(&own)).cloned()
        {
            let connection = Arc::clone(&target.store.connection);
            pass.confirm_current().await?;
            tenant::revoke(&connection, &target.slot).await?;
            if let Some(mirror) = mirror {
                mirror.dismantle().await;
            }
            mirror::revoke_leases(&connection, &record.prefix).await?;
            if matches!(record.state, State::Incoming { returning: true, .. }) {
                // A manifest that still names this cluster has to find its way on.
                connection.erase_keys(&target.slot).await?;
                let pointer = record
                    .in_state(State::Moved { migration: own, to: source.store.place() })
                    .without_users();
                connection.update_record(&mut target.slot, pointer).await?;
            } else {
                connection.erase_tenant(&target.slot).await?;
            }
        }
        pass.status.unfinished = false;
        Ok(())
    }
}
