//! Reconciles a tenant that is being deleted.

use std::sync::Arc;

use etcd::record::State;

use super::plan::{self, Cleanup};
use super::{TenantScope, copies};
use crate::accounts::{Location, locate};
use crate::runtime::{Outcome, ReconcileError, is_abandoned, is_terminating};

pub async fn finish(scope: &mut TenantScope<'_>) -> Outcome<String> {
    let outcome = clean_up(scope).await;
    let is_blocked =
        matches!(outcome, Err(ReconcileError::Waiting(_) | ReconcileError::Stalled(_)));
    // Nothing is written to etcd until the status names a cluster, so there is nothing to do.
    let outcome = if is_blocked && scope.status.cluster.is_none() { Ok(()) } else { outcome };
    let remains = "the tenant's keys, and credentials that may still work";
    scope.finish_deletion(outcome, may_skip_cleanup(scope), remains).await
}

fn may_skip_cleanup(scope: &TenantScope<'_>) -> bool {
    let cluster = scope.status.cluster.as_ref().and_then(|it| scope.context.index.clusters.get(it));
    is_abandoned(&*scope.object)
        || cluster.is_some_and(|it| {
            it.is_namespace_deleted() || (is_terminating(&*it) && is_abandoned(&*it))
        })
}

async fn clean_up(scope: &mut TenantScope<'_>) -> Outcome<()> {
    let tenant = Arc::clone(&scope.object);
    let Location { mut tenancy, continuity, next_hop_error, .. } = locate::find(scope).await?;
    next_hop_error.map_or(Ok(()), Err)?;
    tenancy.check_owner_if_written_for(&tenant)?;
    let Some(record) = tenancy.own_record().cloned() else { return Ok(tenancy.revoke().await?) };
    let Some(cleanup) = plan::cleanup(&tenant, &record, &tenancy.store.cluster, continuity) else {
        return tenancy.evict(None).await;
    };
    if !matches!(record.state, State::Active | State::Released) {
        // Changing the record makes any cutover fail, so no migration can move the tenant now.
        tenancy.update_unless_full(record.in_state(State::Active)).await?;
    }
    tenancy.revoke().await?;

    let connection = Arc::clone(&tenancy.store.connection);
    let released = record.in_state(State::Released).without_users();
    match cleanup {
        Cleanup::Erase { may_have_copies } => {
            let may_have_copies = may_have_copies || tenancy.entry.has_copy;
            scope.confirm_current().await?;
            if may_have_copies || record.area.is_some() {
                // The record is deleted last, because it says where the stale copies and the leases are.
                // It is released first, so that a backup's last live record still has its keys.
                tenancy.update_unless_full(released).await?;
            }
            if may_have_copies {
                connection.erase_keys(&tenancy.entry).await?;
                copies::erase_stale(scope, &tenancy, &record).await?;
            }
            connection.erase_tenant(&tenancy.entry).await?;
        }
        Cleanup::Retain { has_moved: false } if !connection.has_keys(&record.keys()).await? => {
            copies::erase_copy(&tenancy, &record).await?;
            match record.area {
                // Its leases, and the gateway's own keys, go too.
                Some(_) => connection.erase_tenant(&tenancy.entry).await?,
                None => connection.delete_record(&tenancy.entry).await?,
            }
        }
        Cleanup::Retain { .. } => tenancy.update_unless_full(released).await?,
    }
    Ok(())
}
