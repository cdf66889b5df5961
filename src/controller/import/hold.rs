//! Closes a tenant for an import, and gives it back empty if the import is deleted.

use std::sync::Arc;

use api::{EtcdTenant, EtcdTenantImport, ObjectKey, QuotaAction, Reason};
use etcd::capacity::{space_for, space_to_delete};
use etcd::foreign::{Foreign, Sighting};
use etcd::record::{Import, Record, State};
use kube::ResourceExt;

use super::super::migration::check_capacity;
use super::{ImportScope, find_tenant, source};
use crate::accounts::{Tenancy, locate};
use crate::clusters::Store;
use crate::context::Context;
use crate::runtime::{Outcome, PendingEvent, ReconcileError, in_progress};

/// Fails unless the tenant has its account on `store`, and has been checked since any rollback.
pub async fn read(store: &Arc<Store>, tenant: &EtcdTenant) -> Outcome<(Tenancy, Record)> {
    let key = ObjectKey::of(tenant);
    locate::check_allowed(store, &key)?;
    let tenancy = Tenancy::read(Arc::clone(store), &key).await?;
    let is_checked = tenant.status.as_ref().is_some_and(|status| {
        !status.writes_lost
            && status.last_seen.as_ref().is_some_and(|it| it.timeline == store.timeline.id)
    });
    let record =
        tenancy.own_record().filter(|it| is_checked && it.is_live() && it.user.is_some()).cloned();
    Ok((tenancy, record.ok_or_else(|| in_progress("waiting for the tenant to be Ready"))?))
}

/// Fails while something else holds the tenant, or if it is of the wrong kind. Pure.
fn check_free(record: &Record, is_running: impl Fn(&Import) -> bool) -> Outcome<()> {
    let busy = |holder: String| {
        let message =
            format!("the {holder} holds this tenant; the import starts when that has ended");
        Err(ReconcileError::Waiting(Reason::TenantBusy.because(message)))
    };
    match (&record.state, &record.restoring, record.importing()) {
        (State::Leaving { migration } | State::Fenced { migration }, ..) => busy(format!("EtcdTenantMigration {}", migration.name)),
        (_, Some(restore), _) => busy(format!("EtcdTenantRestore {}", restore.name)),
        (.., Some(other)) if is_running(other) => busy(format!("EtcdTenantImport {}", other.name)),
        _ if record.area.is_none() => Err(Reason::GatewayRequired
            .because("the tenant is direct, and only a gateway can keep the source's revisions; create it on a cluster with a gateway, or migrate it to one")
            .into()),
        _ => Ok(()),
    }
}

/// Whether the etcd that answers has all that an unfinished import has copied, as far as revisions show. Pure.
pub fn has_copied_keys(source: &Sighting, import: &Import, copied_until: Option<i64>) -> bool {
    source.cluster_id == import.source_id
        && source.revision >= import.source_revision.max(copied_until.unwrap_or(0))
}

/// Has the tenant's record name `import`, after the checks.
pub async fn take(
    context: &Context,
    import: &EtcdTenantImport,
    source: &Foreign,
    tenancy: &mut Tenancy,
) -> Outcome<Import> {
    let (record, store) =
        (tenancy.own_record().cloned().ok_or(ReconcileError::Stale)?, Arc::clone(&tenancy.store));
    let (key, connection) = (&import.spec.tenant_ref, &store.connection);
    check_free(&record, |other| context.index.is_importing(key, other))?;
    store.check_writable()?;
    let sighting = source.connection.sight().await.map_err(source::explain)?;
    if sighting.store_id.as_ref() == Some(&store.id) {
        return Err(Reason::SameStore
            .because("the source is the tenant's own etcd; correct spec.source.endpoints")
            .into());
    }
    let not_empty = |what: String| {
        Err(Reason::TargetNotEmpty
            .because(format!(
                "the tenant has {what}, and an import overwrites nothing; import into a new tenant"
            ))
            .into())
    };
    match record.importing() {
        Some(earlier) if has_copied_keys(&sighting, earlier, None) => {}
        Some(earlier) => {
            return not_empty(format!(
                "keys that the EtcdTenantImport {} copied from another etcd",
                earlier.name
            ));
        }
        None if connection.has_keys(&record.keys()).await? => return not_empty("keys".to_owned()),
        None if connection.has_keys(&record.leased_keys()).await? => {
            return not_empty("leases".to_owned());
        }
        None => {}
    }

    let size = source.connection.measure(source.keys.clone()).await.map_err(source::explain)?;
    let quota = store.policy.quota_for(key).filter(|it| it.action == QuotaAction::ReadOnly);
    if let Some(quota) = quota.filter(|it| size.bytes.unsigned_abs() > it.bytes) {
        let message = format!(
            "the source has more than the tenant's quota of {} bytes; raise that",
            quota.bytes
        );
        return Err(Reason::TargetTooSmall.because(message).into());
    }
    // Each key has an origin beside it.
    let (keys, key_bytes) =
        (2 * size.keys, 2 * (size.key_bytes + size.keys * record.keys().as_str().len() as i64));
    let needed =
        space_for(keys, size.bytes - size.key_bytes + key_bytes) + space_to_delete(keys, key_bytes);
    check_capacity(needed, (0, 0), connection.spare_bytes().await?)?;

    let Sighting { cluster_id: source_id, revision: source_revision, .. } = sighting;
    let own = Import {
        name: import.name_any(),
        id: import.id(),
        source_id,
        source_revision,
        is_complete: false,
    };
    let waker = context.index.tenants.waker(key).ok_or(ReconcileError::Stale)?;
    let _lock = waker.reconcile_lock.lock().await;
    // It runs as soon as the lock is free, and stops saying that it is Ready.
    waker.wake();
    connection
        .replace_area(&mut tenancy.entry, Record { import: Some(own.clone()), ..record })
        .await?;
    Ok(own)
}

/// Notes that no etcd has the copied keys any more, so that they are never deleted or overwritten unasked.
pub async fn mark_last_copy(store: &Arc<Store>, tenant: &EtcdTenant) -> Outcome<()> {
    let (mut tenancy, mut record) = read(store, tenant).await?;
    record.import.iter_mut().filter(|it| !it.is_complete).for_each(|it| it.source_id.clear());
    Ok(tenancy.update(record).await?)
}

/// Deletes an unfinished copy and opens the tenant, if `source` is seen to have those keys.
pub async fn discard(scope: &mut ImportScope<'_>, source: Option<Foreign>) -> Outcome<()> {
    let (import, context) = (Arc::clone(&scope.object), scope.context);
    let key = &import.spec.tenant_ref;
    let is_served =
        context.index.tenants.live(key).is_some_and(|it| it.current_cluster().is_some());
    if !is_served || scope.status.source_revision.is_some() {
        return Ok(());
    }
    let (_, store) = find_tenant(scope)?;
    let mut tenancy = Tenancy::read(Arc::clone(&store), key).await?;
    let Some(record) = tenancy.own_record().filter(|it| it.is_live()).cloned() else {
        return Ok(());
    };
    let Some(mut held) = record.importing().filter(|it| it.id == import.id()).cloned() else {
        return Ok(());
    };
    // This stops the copy's writes that are in flight, and its cutover.
    tenancy.touch_unless_full().await?;
    // The status is about to go, and a later import must not take a source that has less.
    held.source_revision = held.source_revision.max(scope.status.resume_revision.unwrap_or(0));
    tenancy.update_unless_full(Record { import: Some(held.clone()), ..record.clone() }).await?;
    let sighting = match source {
        Some(source) => source.connection.sight().await.ok(),
        None => None,
    };
    let is_spare = sighting.is_some_and(|it| has_copied_keys(&it, &held, None));
    if !is_spare && store.connection.has_keys(&record.keys()).await? {
        let message = "the source is not seen to have the copied keys, so they are kept; the tenant's status says how to go on";
        scope.emit(PendingEvent::warning("CopyKept", message));
        return Ok(());
    }
    scope.confirm_current().await?;
    // On its own, since a full etcd takes deletes and no put.
    store.connection.erase_keys(&tenancy.entry).await?;
    Ok(store.connection.replace_area(&mut tenancy.entry, Record { import: None, ..record }).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_etcd_at_no_lower_revision_has_the_copied_keys() {
        let import = Import { source_id: "a".into(), source_revision: 10, ..Import::default() };
        let has = |cluster_id: &str, revision, copied_until| {
            has_copied_keys(
                &Sighting { cluster_id: cluster_id.into(), revision, store_id: None },
                &import,
                copied_until,
            )
        };
        assert!(has("a", 10, None) && has("a", 20, Some(20)));
        assert!(!has("b", 20, None) && !has("a", 9, None) && !has("a", 19, Some(20)));
    }
}
