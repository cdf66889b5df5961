//! The copies of a tenant's keys on other stores: finding them, recovering one, and erasing them.

use std::sync::Arc;

use api::{ObjectKey, Reason};
use etcd::record::{MigrationId, Record, State};
use futures::future::join_all;
use kube::ResourceExt;

use super::{TenantScope, plan, report};
use crate::accounts::{Tenancy, locate};
use crate::clusters::Store;
use crate::runtime::{Outcome, PendingEvent, ReconcileError, is_paused};

pub struct Copies {
    /// Each store that the tenant could recover from, with a description of its keys.
    pub found: Vec<(Tenancy, &'static str)>,
    /// Whether none was found, and every cluster that is known to have had the tenant answered.
    pub are_ruled_out: bool,
}

/// Finds the copies that may have what `current` lacks. `source` is the cluster whose record
/// points to `current`; it is included even if it has no keys.
pub async fn find(
    scope: &mut TenantScope<'_>,
    current: Option<&Tenancy>,
    source: Option<&ObjectKey>,
) -> Copies {
    let (tenant, stores) = (scope.key, scope.all_stores());
    let (ours, prefix) = (current.and_then(Tenancy::own_record), scope.status.prefix.as_deref());
    let read = async |store: &Arc<Store>| -> Outcome<Option<(Tenancy, &'static str)>> {
        let is_current = current.is_some_and(|it| it.store.timeline.id == store.timeline.id);
        if is_current || locate::check_allowed(store, tenant).is_err() {
            return Ok(None);
        }
        let copy = Tenancy::read(Arc::clone(store), tenant).await?;
        let record = copy.own_record().filter(|it| plan::is_recovery_source(it, ours, prefix));
        let Some(record) = record else { return Ok(None) };
        let has_keys = store.connection.has_keys(&record.keys()).await?;
        let description = match record.state {
            _ if !has_keys => "no keys",
            State::Incoming { .. } => "as far as a migration has copied them",
            _ => "as they were when it last had them",
        };
        Ok((has_keys || source == Some(&store.cluster)).then_some((copy, description)))
    };
    let reads: Vec<_> = stores.iter().map(read).collect();
    let answers = join_all(reads).await;
    let has_answered = |cluster: &ObjectKey| {
        stores.iter().zip(&answers).any(|(it, answer)| it.cluster == *cluster && answer.is_ok())
    };
    let have_all_answered = related_clusters(scope).iter().all(has_answered);
    let found: Vec<_> = answers.into_iter().flatten().flatten().collect();
    Copies { are_ruled_out: have_all_answered && found.is_empty(), found }
}

/// The existing clusters that the tenant's spec, its status or one of its migrations names.
fn related_clusters(scope: &TenantScope<'_>) -> Vec<ObjectKey> {
    let migrations = scope.context.index.migrations.select(|it| it.spec.tenant_ref == *scope.key);
    let ends = migrations.iter().flat_map(|it| [it.spec.source.clone(), it.spec.target.clone()]);
    let sources = scope.status.last_seen.iter().flat_map(|seen| seen.moved_from.clone());
    let all = ends.chain(sources).chain([scope.object.referenced_cluster()]);
    all.filter(|cluster| scope.context.index.clusters.get(cluster).is_some()).collect()
}

/// Makes the keys on `tenancy` the tenant's live keys, whatever the record there says.
pub async fn activate(scope: &mut TenantScope<'_>, tenancy: &mut Tenancy) -> Outcome<()> {
    scope.confirm_current().await?;
    if let Some(record) = tenancy.own_record().cloned() {
        // The users in this record may have been replaced or revoked since it was written.
        tenancy.revoke().await?;
        tenancy.update(plan::reactivated(record, scope.object.uid().unwrap_or_default())).await?;
    }
    report::location(scope, tenancy);
    let status = &mut scope.status;
    (status.usage, status.writes_lost, status.recovery_token) = (None, false, None);
    scope.save_status().await
}

/// Activates `copy`. The tenant's keys on `abandoned` are kept, and its account there is revoked.
pub async fn recover(
    scope: &mut TenantScope<'_>,
    mut copy: Tenancy,
    abandoned: Option<&mut Tenancy>,
) -> Outcome<()> {
    if let Some(tenancy) = abandoned {
        scope.confirm_current().await?;
        let moved = State::Moved { migration: MigrationId::default(), to: copy.store.reference() };
        tenancy.evict(Some(moved)).await?;
    }
    activate(scope, &mut copy).await?;
    let message = format!("the tenant goes on with its keys on {}", copy.store.cluster);
    scope.emit(PendingEvent::warning("Recovered", message));
    Ok(())
}

/// Revokes the account for the tenant's other keys in this etcd, unless a migration still needs it.
pub async fn lock_out_of_copy(scope: &TenantScope<'_>, tenancy: &Tenancy) -> Outcome<()> {
    let Some(mut copy) = tenancy.existing_copy().await? else { return Ok(()) };
    match copy.own_record().filter(|it| it.user.is_some()).map(|it| &it.state) {
        Some(State::Moved { migration, .. } | State::Incoming { migration, .. })
            if !scope.context.index.is_unfinished(migration) =>
        {
            copy.evict(None).await
        }
        _ => Ok(()),
    }
}

/// Deletes the tenant's other keys in the etcd of `tenancy`.
pub async fn erase_copy(tenancy: &Tenancy, record: &Record) -> Outcome<()> {
    match tenancy.existing_copy().await? {
        Some(copy) if copy.own_record().is_some_and(|it| plan::is_erasable_copy(record, it)) => {
            Ok(copy.erase().await?)
        }
        _ => Ok(()),
    }
}

/// Deletes the keys and the records that the moves in `record` have left behind.
pub async fn erase_stale(
    scope: &mut TenantScope<'_>,
    tenancy: &Tenancy,
    record: &Record,
) -> Outcome<()> {
    erase_copy(tenancy, record).await?;
    let index = &scope.context.index;
    let mut sources = locate::sources_of(record);
    sources.insert(scope.object.referenced_cluster());
    sources.remove(&tenancy.store.cluster);
    sources
        .retain(|cluster| index.clusters.get(cluster).is_some_and(|it| !it.is_namespace_deleted()));
    let mut stores = sources.iter().map(|it| scope.store(it)).collect::<Outcome<Vec<_>>>()?;
    if record.moves.iter().any(|past| past.from.is_none()) {
        stores.extend(scope.all_stores());
    }
    for store in stores.iter().filter(|store| store.id != tenancy.store.id) {
        let copy = Tenancy::read(Arc::clone(store), scope.key).await?;
        let Some(theirs) = copy.own_record() else { continue };
        // Wait for that migration to be undone, which can put a `Moved` record back.
        if let State::Incoming { migration, .. } = &theirs.state
            && index.is_unfinished(migration)
        {
            let found = index.migrations.get(&ObjectKey::new("", &migration.name));
            let message = format!("the EtcdTenantMigration {} is paused", migration.name);
            let paused =
                found.filter(|it| is_paused(&**it)).map(|_| Reason::InProgress.because(message));
            return Err(paused.map_or(ReconcileError::Stale, ReconcileError::Waiting));
        }
        if plan::is_erasable_copy(record, theirs) {
            erase_copy(&copy, record).await?;
            copy.erase().await?;
        }
    }
    Ok(())
}
