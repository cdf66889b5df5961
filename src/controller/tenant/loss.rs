//! Handles data loss: the tenant is not Ready until a person accepts it or picks another copy.

use std::sync::Arc;

use api::{CredentialMode, ObjectKey, Problem, Reason, names};
use etcd::auth::Change;
use etcd::record::{PastMove, Record, State};
use kube::ResourceExt;

use super::copies::{self, Copies};
use super::outputs::Outputs;
use super::plan::{self, Consent};
use super::{TenantScope, is_migrating};
use crate::accounts::continuity::{self, Continuity, KnownKeys};
use crate::accounts::{Location, Tenancy, locate};
use crate::runtime::{Outcome, PendingEvent, ReconcileError};

/// Returns the store that has the tenant, and whether it was rolled back.
/// If no store has the tenant, the error lists the ways to recover.
pub async fn find_tenancy(scope: &mut TenantScope<'_>) -> Outcome<(Tenancy, bool)> {
    let tenant = Arc::clone(&scope.object);
    let location = match locate::find(scope).await {
        Err(ReconcileError::Waiting(problem)) if may_be_gone_for_good(scope, &problem) => {
            let copies = copies::find(scope, None, None).await;
            return Err(ReconcileError::Waiting(offer(scope, problem, copies, None).await?));
        }
        location => location?,
    };
    let Location { mut tenancy, continuity, arrived_from: mut source, next_hop_error } = location;
    let store = Arc::clone(&tenancy.store);
    let cluster = &store.cluster;
    if let Some(error) = next_hop_error {
        let ReconcileError::Waiting(Problem { reason, message }) = error else { return Err(error) };
        let problem = reason.because(format!(
            "the tenant's record on {cluster} points to another cluster, and {message}"
        ));
        let copies = copies::find(scope, None, Some(cluster)).await;
        return Err(ReconcileError::Waiting(offer(scope, problem, copies, None).await?));
    }
    if continuity == Continuity::RolledBack && tenancy.area().is_some() {
        follow_forgotten_move(scope, &mut tenancy).await?;
    }
    let was_ever_rolled_back = store.rollback.is_some()
        || store.restored_from.is_some()
        || !continuity::is_first(&store.timeline);
    let is_gone = if continuity != Continuity::Unbroken {
        continuity == Continuity::Gone
    } else if tenant.current_cluster().is_none()
        && was_ever_rolled_back
        && let Some(sender) = check_other_clusters(scope, &mut tenancy).await?
    {
        source = Some(sender);
        true
    } else {
        let (seen, has_record) = (scope.status.last_seen.as_ref(), tenancy.entry.record.is_some());
        source.is_none()
            && plan::may_have_lost_record(seen, &store.timeline, has_record)
            && Outputs::read(scope).await?.has_secret_of(&tenant)
    };
    if !is_gone {
        return Ok((tenancy, continuity == Continuity::RolledBack));
    }

    tenancy.revoke().await?;
    locate::check_allowed(&store, scope.key)?;
    let cause = match &source {
        Some(source) => format!(
            "the record on {source} says that the tenant is on {cluster}, which does not have it"
        ),
        None => format!("{cluster} no longer has this tenant, as after a restore"),
    };
    let accepted = require_consent(scope, &mut tenancy, source.as_ref(), &cause).await?;
    copies::activate(scope, &mut tenancy).await?;
    scope.emit(accepted);
    Err(requeue(scope))
}

/// A gateway finishes a move without the operator, so the status may still name a source that has been restored since.
async fn follow_forgotten_move(scope: &mut TenantScope<'_>, source: &mut Tenancy) -> Outcome<()> {
    let (here, Some(record)) = (source.store.cluster.clone(), source.own_record().cloned()) else {
        return Ok(());
    };
    let migrations = scope.context.index.migrations.select(|it| {
        let is_away = it.spec.source == here && it.spec.target != here;
        is_away
            && it.spec.tenant_ref == *scope.key
            && it.status.as_ref().is_some_and(|it| it.unfinished)
    });
    for migration in migrations {
        let mut target = Tenancy::read(scope.store(&migration.spec.target)?, scope.key).await?;
        let theirs = target.own_record().filter(|_| target.serves_after(&record)).cloned();
        let Some(theirs) = theirs else { continue };
        let migration = theirs.moves.first().map(PastMove::migration).unwrap_or_default();
        target.update(theirs.in_state(State::Active)).await?;
        super::report::location(scope, &target);
        scope.save_status().await?;
        source.evict(Some(State::Moved { migration, to: target.store.reference() })).await?;
        return Err(requeue(scope));
    }
    Ok(())
}

/// A tenant without a status cannot tell what a rolled-back store is missing, but other stores can.
///
/// Returns the cluster that moved the tenant here, if this store has no record of the tenant.
async fn check_other_clusters(
    scope: &mut TenantScope<'_>,
    tenancy: &mut Tenancy,
) -> Outcome<Option<ObjectKey>> {
    let record = tenancy.own_record();
    scope.follow_all_clusters();
    let found = locate::ask_others(scope.context, &tenancy.store, scope.key, record).await;
    let Some(record) = record else {
        return Ok(found.sender.filter(|_| tenancy.entry.record.is_none()));
    };
    if found.pointer.is_some() {
        tenancy.evict(found.pointer).await?;
        return Err(requeue(scope));
    }
    // The cluster's lockout leaves a live record without a user if the tenant may have moved away.
    let may_have_moved = record.is_live() && record.user.is_none();
    match found.unreachable.filter(|_| may_have_moved && !is_accepted(scope, tenancy, false)) {
        None => Ok(None),
        Some(unreachable) => Err(ReconcileError::Waiting(Reason::ClusterNotReady.because(format!(
            "{} has gone back in time, and {unreachable} cannot be asked whether the tenant has moved there since. Make that Ready, or go on with the keys here by annotating this tenant with {}={}",
            tenancy.store.cluster,
            names::ACCEPT_DATA_LOSS,
            plan::loss_id(&scope.status, &tenancy.store.timeline)
        )))),
    }
}

/// Copies are not offered for an etcd that is only down, because recovering one loses writes.
fn may_be_gone_for_good(scope: &TenantScope<'_>, problem: &Problem) -> bool {
    let Some(key) = &scope.status.cluster else { return false };
    let cluster = scope.context.index.clusters.get(key);
    let reason = cluster.as_ref().and_then(|it| it.status.as_ref()?.conditions.ready_reason());
    problem.reason == Reason::ClusterNotFound
        || reason == Some(Reason::StoreChanged.into())
        || is_migrating(&scope.status)
}

/// Deletes the users that a rollback brought back, and sets `status.writesLost` if it lost writes.
///
/// `last_put` is the revision of a put that was seen since the keys were measured.
pub async fn after_rollback(
    scope: &mut TenantScope<'_>,
    tenancy: &mut Tenancy,
    last_put: Option<i64>,
) -> Outcome<()> {
    let seen = locate::last_seen(&scope.object, tenancy);
    let (Some(seen), Some(record)) = (seen, tenancy.own_record().cloned()) else { return Ok(()) };
    let store = Arc::clone(&tenancy.store);
    let was_replaced = seen.store_id != store.id;
    let published = scope.status.username.clone();
    // The user is compared too, because revisions of two timelines can mislead: a later snapshot
    // may be restored after an earlier one.
    if was_replaced || tenancy.entry.revision() < seen.record_revision || record.user != published {
        let others = record
            .users()
            .filter(|user| record.area.is_none() && Some(*user) != published.as_ref());
        let deletions: Vec<_> = others.cloned().map(|user| Change::DeleteUser { user }).collect();
        store.connection.change_auth(&deletions).await?;
        let has_certificate = scope.object.spec.credential_mode == CredentialMode::Tls;
        let current = Record {
            tenant_uid: scope.object.uid().unwrap_or_default(),
            user: published,
            rotation: scope.status.rotation.clone().filter(|_| has_certificate),
            ..record.clone().without_users()
        };
        tenancy.update(current).await?;
    }

    let rollback = store.rollback.as_ref();
    if scope.status.writes_lost || rollback.is_some_and(|it| it.requested) {
        return Ok(());
    }
    let known = KnownKeys::new(seen.key_revision, scope.status.usage, last_put);
    let now = store.connection.measure_tenant(&record, known.ceiling(rollback)).await?;
    // If the newest known key is missing, the tenant may have deleted it. The history shows that.
    let in_history = match known.newest.filter(|revision| *revision > now.newest_revision) {
        Some(revision) => store.connection.has_put_at(&record.keys(), revision).await?,
        None => false,
    };
    scope.status.writes_lost =
        known.are_lost(rollback, now, in_history) || (was_replaced && !store.accepted.store);
    Ok(())
}

/// Fails while lost writes have not been accepted.
pub async fn check_accepted(scope: &mut TenantScope<'_>, tenancy: &mut Tenancy) -> Outcome<()> {
    if scope.status.writes_lost {
        let cluster = &tenancy.store.cluster;
        let cause = format!("{cluster} has gone back in time, and lacks writes of this tenant");
        let accepted = require_consent(scope, tenancy, None, &cause).await?;
        scope.emit(accepted);
    }
    (scope.status.writes_lost, scope.status.recovery_token) = (false, None);
    Ok(())
}

/// Returns the Event to emit if the loss is accepted. Otherwise fails with the ways to recover.
async fn require_consent(
    scope: &mut TenantScope<'_>,
    tenancy: &mut Tenancy,
    source: Option<&ObjectKey>,
    cause: &str,
) -> Outcome<PendingEvent> {
    let copies = copies::find(scope, Some(tenancy), source).await;
    if is_accepted(scope, tenancy, source.is_none() && copies.are_ruled_out) {
        let message = format!("the tenant goes on with what {} has", tenancy.store.cluster);
        return Ok(PendingEvent::warning("DataLossAccepted", message));
    }
    let problem = Reason::DataLost.because(format!(
        "{cause}. Restore a later snapshot, or go on with what is there now by annotating this tenant with {}={}",
        names::ACCEPT_DATA_LOSS,
        plan::loss_id(&scope.status, &tenancy.store.timeline)
    ));
    Err(offer(scope, problem, copies, Some(tenancy)).await?.into())
}

fn is_accepted(scope: &TenantScope<'_>, tenancy: &Tenancy, is_only_copy: bool) -> bool {
    let tenant = scope.object.annotations().get(names::ACCEPT_DATA_LOSS).map(String::as_str);
    let consent = Consent { tenant, cluster: tenancy.store.accepted };
    consent.covers(&scope.status, &tenancy.store.timeline, is_only_copy)
}

/// Adds to `problem` how to recover each of `copies`. If `recover-from` names one, recovers it.
async fn offer(
    scope: &mut TenantScope<'_>,
    mut problem: Problem,
    copies: Copies,
    current: Option<&mut Tenancy>,
) -> Outcome<Problem> {
    let requested = scope.object.annotations().get(names::RECOVER_FROM).map(|it| it.trim());
    for (copy, description) in copies.found {
        let new_token = || format!("{:08x}", rand::random::<u32>());
        let token = scope.status.recovery_token.get_or_insert_with(new_token);
        let value = format!("{}/{token}", copy.store.cluster);
        if requested == Some(&value) {
            copies::recover(scope, copy, current).await?;
            return Err(requeue(scope));
        }
        problem.message += &format!(
            ". If its keys there are gone for good, go on with those on {} ({description}) by annotating this tenant with {}={value}",
            copy.store.cluster,
            names::RECOVER_FROM
        );
    }
    Ok(problem)
}

/// Ends this reconcile without changing Ready, and starts another at once.
fn requeue(scope: &TenantScope<'_>) -> ReconcileError {
    scope.waker.wake();
    ReconcileError::Undecided
}
