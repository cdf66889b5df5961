//! Writes the tenant's record in etcd, which names its prefix and its users.

use api::Reason;
use etcd::record::{Guards, Record, State};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{TenantScope, plan, report};
use crate::accounts::account::Account;
use crate::accounts::credentials::Credentials;
use crate::accounts::{Tenancy, claim};
use crate::runtime::{Outcome, ReconcileError};

/// Records the user of `credentials`, unless its name, its role or its prefix is someone else's.
pub async fn register(
    scope: &mut TenantScope<'_>,
    tenancy: &mut Tenancy,
    credentials: &Credentials,
) -> Outcome<(Account, Record)> {
    let (store, user) = (&tenancy.store, &credentials.username);
    let live = tenancy.own_record().filter(|record| record.state != State::Released);
    let mut users: Vec<&String> = live.into_iter().flat_map(Record::users).collect();
    users.extend((!users.contains(&user)).then_some(user));
    let account = Account::observe(&store.connection, &tenancy.entry.role, users).await?;
    account.check_names(live, user)?;

    let earlier_prefix = scope.status.prefix.as_deref();
    let (prefix, guards) = match live {
        Some(record) => (record.prefix.clone(), Guards::default()),
        None => claim::check_prefix(tenancy, scope.key, earlier_prefix, scope.due_since).await?,
    };
    let blank = Record::new(&store.owner_id, &scope.object.uid().unwrap_or_default(), prefix);
    let record = plan::next_record(stored(tenancy).await?.as_ref(), blank, credentials);
    save_cluster(scope, tenancy).await?;
    store.connection.write_record(&mut tenancy.entry, record.clone(), &guards).await?;
    Ok((account, record))
}

/// The record to go on from. Once retained keys are purged, the import and the restores that made them no longer count.
pub async fn stored(tenancy: &Tenancy) -> Outcome<Option<Record>> {
    let mut stored = tenancy.own_record().cloned();
    if let Some(record) = &mut stored
        && record.state == State::Released
        && !tenancy.store.connection.has_keys(&record.keys()).await?
    {
        (record.import, record.restoring, record.restores) = Default::default();
    }
    Ok(stored)
}

/// Saves the cluster in the status before etcd is written. That blocks the cluster's deletion,
/// and tells the tenant's own deletion where to clean up.
pub async fn save_cluster(scope: &mut TenantScope<'_>, tenancy: &Tenancy) -> Outcome<()> {
    let (cluster, clusters) = (&tenancy.store.cluster, &scope.context.index.clusters);
    let is_new = tenancy.own_record().is_none_or(|record| record.user.is_none());
    let check_admitted = || {
        let found = if is_new { clusters.live(cluster) } else { clusters.get(cluster) };
        found.ok_or_else(|| {
            let message = format!("the EtcdCluster {cluster} is being deleted; choose another");
            ReconcileError::Waiting(Reason::ClusterNotReady.because(message))
        })
    };
    let cached = check_admitted()?;
    if is_new {
        // A prefix never changes, and the cache may lack an override that came with this tenant.
        let (registry, kube) = (&scope.context.registry, &scope.context.kube);
        let live = registry.live_generation(kube, cluster, scope.began).await?;
        let is_latest = scope.store(cluster).is_ok_and(|store| store == tenancy.store);
        if !is_latest || live != cached.metadata.generation {
            return Err(ReconcileError::Stale);
        }
    }
    // After a move, the status names the old cluster until the new outputs are published.
    if scope.status.cluster.as_ref().is_none_or(|named| named != cluster && is_new) {
        report::location(scope, tenancy);
        scope.save_status().await?;
        // A cluster counts its tenants only once this cache shows its deletion. So either it
        // counts this tenant, or this check fails.
        check_admitted()?;
    }
    Ok(())
}

/// Deletes the replaced users whose grace period is over. See [`plan::expire_users`].
pub async fn retire_users(
    scope: &mut TenantScope<'_>,
    tenancy: &mut Tenancy,
    mut record: Record,
    is_published: bool,
) -> Outcome<()> {
    let grace = scope.context.settings.rotation_grace;
    let deletions = plan::expire_users(&mut record, is_published, Timestamp::now(), grace);
    record.retiring.iter().filter_map(|old| old.until).for_each(|until| scope.wake_at(until));
    if record.area.is_some() {
        tenancy.update_with_gate(record).await?;
    } else {
        tenancy.store.connection.change_auth(&deletions).await?;
        tenancy.update(record).await?;
    }
    report::grace_period(scope, tenancy);
    Ok(())
}
