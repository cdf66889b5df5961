//! The pass over a tenant that is being deleted.

use std::sync::Arc;

use super::locate::{self, Home};
use super::{TenantPass, account};
use crate::api::DeletionPolicy;
use crate::controller::runtime::{Outcome, Setback, is_abandoned, is_terminating};
use crate::etcd::Error;
use crate::etcd::record::{Record, State};

pub async fn finish(pass: &mut TenantPass<'_>) -> Outcome<String> {
    let outcome = match clean_up(pass).await {
        // Without a home it has made nothing.
        Err(Setback::Waiting(_) | Setback::Stalled(_)) if pass.status.cluster.is_none() => Ok(()),
        outcome => outcome,
    };
    let remains = "the tenant's keys, and credentials that may still work";
    pass.finish_deletion(outcome, is_given_up(pass), remains).await
}

fn is_given_up(pass: &TenantPass<'_>) -> bool {
    let cluster = pass.status.cluster.as_ref().and_then(|home| pass.context.clusters.get(home));
    is_abandoned(&*pass.object)
        || cluster.is_some_and(|cluster| {
            cluster.is_vanishing() || (is_terminating(&*cluster) && is_abandoned(&*cluster))
        })
}

async fn clean_up(pass: &mut TenantPass<'_>) -> Outcome<()> {
    let tenant = Arc::clone(&pass.object);
    let mut home = locate::find(pass, &tenant).await?;
    let Some(record) = home.slot.record.clone() else {
        return Ok(());
    };
    // A namesake that never got the prefix must not take the keys with it.
    let is_holder = home.is_held_by(&tenant);
    if home.own_record().is_none() {
        return if is_holder { Ok(home.check_owner()?) } else { Ok(()) };
    }
    let connection = Arc::clone(&home.store.connection);
    if !matches!(record.state, State::Active | State::Released) {
        // No migration may take the tenant elsewhere from here on.
        rewrite(&mut home, record.in_state(State::Active)).await?;
    }
    account::revoke(&connection, &home.slot).await?;

    if is_holder && tenant.spec.deletion_policy == DeletionPolicy::Delete {
        pass.confirm_current().await?;
        connection.erase_tenant(&home.slot).await?;
    } else if connection.has_keys(&record.prefix).await? {
        rewrite(&mut home, record.in_state(State::Released).without_users()).await?;
    } else {
        connection.forget_tenant(&home.slot).await?;
    }
    Ok(())
}

/// A full etcd takes no record, and so no move either; one that stays as it is only names users that are gone.
async fn rewrite(home: &mut Home, record: Record) -> Outcome<()> {
    match home.store.connection.update_record(&mut home.slot, record).await {
        Ok(()) | Err(Error::NoSpace) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
