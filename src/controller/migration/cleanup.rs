//! Deletes the keys that a migration leaves on one side, once the other side is seen to have them.

use std::sync::Arc;

use etcd::mirror;
use etcd::mirror::Mirror;
use etcd::record::{MigrationId, PastMove, Record, State};
use etcd::timeline::Timeline;
use jiff::Timestamp;

use super::preflight::MigrationOptions;
use super::{MigrationScope, id, read_source};
use crate::accounts::handover::Side;
use crate::accounts::{Continuity, Location, Tenancy, locate};
use crate::runtime::{Outcome, PendingEvent, ReconcileError, in_progress, is_paused};

/// Carries out `deleteSourceAfter`, and returns the Ready message. A failure here leaves the migration Ready.
pub async fn delete_source_when_due(scope: &mut MigrationScope<'_>) -> Outcome<String> {
    let done = format!("the tenant has moved to {}", scope.object.spec.target);
    let delay = MigrationOptions::new(&scope.object.spec)?.delete_source_after;
    let completed =
        scope.status.completion_time.as_ref().filter(|_| !scope.status.source_keys_deleted);
    let Some(due) = completed.zip(delay).map(|(completed, delay)| completed.0 + delay) else {
        return Ok(done);
    };
    if Timestamp::now() < due {
        scope.wake_at(due);
        return Ok(format!("{done}; the source's keys will be deleted at {due}"));
    }
    let Err(error) = delete_source_keys(scope).await else { return Ok(done) };
    let cause = error.problem().ok_or_else(|| error.clone())?;
    if matches!(error, ReconcileError::Transient(_)) {
        scope.waker.wake_within(scope.context.settings.health_interval);
    }
    Ok(format!("{done}; the source's keys are kept for now: {}", cause.message))
}

async fn delete_source_keys(scope: &mut MigrationScope<'_>) -> Outcome<()> {
    let (source, own) = (read_source(scope).await?, id(&scope.object));
    if !matches!(source.state(), Some(State::Moved { migration, .. }) if *migration == own) {
        return Err(in_progress("they are no longer the ones that this migration left"));
    }
    let tenant = scope.context.index.tenants.get(&scope.object.spec.tenant_ref);
    if tenant.is_some_and(|it| is_paused(&*it) || !it.status.as_ref().is_some_and(|it| it.works()))
    {
        return Err(in_progress("the tenant is not Ready, and they may be its last copy"));
    }
    let (store, stale) = (Arc::clone(&source.store), source.entry.clone());
    let Location { tenancy, continuity, next_hop_error, .. } =
        locate::follow(scope, source).await?;
    next_hop_error.map_or(Ok(()), Err)?;
    let records = tenancy.own_record().zip(stale.record.as_ref());
    let is_elsewhere =
        continuity == Continuity::Unbroken && (tenancy.store.id != store.id || stale.is_copy);
    if !(is_elsewhere && records.is_some_and(|(current, stale)| has_every_key(current, stale))) {
        return Err(in_progress(format!(
            "{} does not have the keys that this migration moved, so they may be the last copy; if they are not needed, delete them as root",
            tenancy.store.cluster
        )));
    }
    scope.save_status().await?;
    scope.confirm_current().await?;
    tenancy.store.confirm().await?;
    store.connection.erase_keys(&stale).await?;
    scope.status.source_keys_deleted = true;
    scope.emit(PendingEvent::normal("SourceDeleted", "deleted the stale keys on the source"));
    Ok(())
}

/// Whether the keys under `current` are complete, and descend from those under `stale`. Pure.
fn has_every_key(current: &Record, stale: &Record) -> bool {
    (current.is_live() || current.state == State::Released) && current.supersedes(stale)
}

/// What becomes of the copy on the target when a migration is undone.
#[derive(Debug, PartialEq)]
enum Discard {
    /// It may be the last copy, so only its account is revoked.
    Keep,
    Delete,
    /// The tenant was there before. A manifest may still name that cluster, so a record has to lead on from it.
    DeleteAndPointTo(MigrationId),
}

/// `tenant_uid` is that of the EtcdTenant, unless it is deleted. Pure.
fn plan_discard(
    (timeline, at_source): (&Timeline, Option<&Record>),
    (target_id, copy): (&str, &Record),
    tenant_uid: Option<&String>,
) -> Discard {
    let State::Incoming { from, returning, .. } = &copy.state else { return Discard::Keep };
    match at_source {
        _ if !from.is_on(timeline) => Discard::Keep,
        // Only the tenant's deletion explains a missing record.
        None if tenant_uid == Some(&copy.tenant_uid) => Discard::Keep,
        Some(record) if *returning => {
            let last_move = record.moves.first().map(PastMove::migration);
            let migration = record.move_out_of(target_id).or(last_move);
            Discard::DeleteAndPointTo(migration.unwrap_or_default())
        }
        _ => Discard::Delete,
    }
}

pub async fn discard_copy(
    scope: &mut MigrationScope<'_>,
    source: &Tenancy,
    mut target: Tenancy,
    mirror: Option<Mirror>,
) -> Outcome<()> {
    let is_copy = |record: &&Record| matches!(record.state, State::Incoming { .. });
    let Some(copy) = target.own_record().filter(is_copy).cloned() else { return Ok(()) };
    let tenant = scope.context.index.tenants.live(&scope.object.spec.tenant_ref);
    let uid = tenant.as_ref().and_then(|tenant| tenant.metadata.uid.as_ref());
    let timeline = &source.store.timeline;
    let plan = plan_discard((timeline, source.own_record()), (&target.store.id, &copy), uid);
    let pointer = |migration| {
        copy.in_state(State::Moved { migration, to: source.store.reference() }).without_users()
    };
    if plan == Discard::Keep {
        target.revoke().await?;
        let kept = Record { moves: Vec::new(), ..pointer(MigrationId::default()) };
        target.update(kept).await?;
        let message =
            format!("the copy on {} is kept, as it may be the last", target.store.cluster);
        scope.emit(PendingEvent::warning("CopyKept", message));
        return Ok(());
    }

    // A later tenant of this name has the copy's prefix by now.
    if target.entry.is_copy && source.own_record().is_some_and(|it| it.root() == copy.root()) {
        return Ok(target.store.connection.delete_record(&target.entry).await?);
    }

    timeline.saw_revision(scope.status.resume_revision.unwrap_or(0));
    source.store.confirm().await?;
    target.revoke().await?;
    if let Some(mirror) = mirror {
        mirror.abort().await;
    }
    let connection = &target.store.connection;
    if copy.area.is_none() {
        mirror::revoke_leases(connection, &copy.prefix).await?;
    }
    let Discard::DeleteAndPointTo(migration) = plan else {
        return Ok(connection.erase_tenant(&target.entry).await?);
    };
    connection.erase_keys(&target.entry).await?;
    Ok(target.update(pointer(migration)).await?)
}

#[cfg(test)]
mod tests {
    use super::super::preflight::tests::{migration, record, states, store, timeline};
    use super::*;

    #[test]
    fn the_source_is_deleted_only_if_complete_keys_descend_from_this_very_move() {
        let stale = record("0").in_state(State::Moved { migration: migration("1"), to: store() });
        let deletes =
            |moved_by| states("2").map(|it| has_every_key(&record(moved_by).in_state(it), &stale));
        assert_eq!(deletes("1"), [true, true, true, true, false, false]);
        assert_eq!(deletes("an earlier move of that name"), [false; 6]);
    }

    #[test]
    fn a_copy_is_kept_unless_the_source_has_the_tenant_or_the_tenant_is_deleted() {
        let (at_source, own, namesake) = (record("0"), "tenant".to_owned(), "namesake".to_owned());
        for returning in [false, true] {
            let copy = record("0").in_state(State::Incoming {
                migration: migration("1"),
                from: store(),
                returning,
            });
            let plan = |id, at_source, uid| {
                plan_discard((&timeline(id), at_source), ("target", &copy), uid)
            };
            let expected =
                if returning { Discard::DeleteAndPointTo(migration("0")) } else { Discard::Delete };
            for uid in [Some(&own), Some(&namesake), None] {
                assert_eq!(plan("source", Some(&at_source), uid), expected);
                assert_eq!(plan("source", None, uid) == Discard::Keep, uid == Some(&own));
                assert_eq!(plan("restored", Some(&at_source), uid), Discard::Keep);
                assert_eq!(plan("restored", None, uid), Discard::Keep);
            }
        }
        let live =
            plan_discard((&timeline("source"), Some(&at_source)), ("target", &at_source), None);
        assert_eq!(live, Discard::Keep);
    }
}
