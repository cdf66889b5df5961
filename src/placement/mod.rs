//! Chooses a cluster for a new tenant, or for one that a drain moves.

mod choice;

use std::collections::HashMap;
use std::sync::Arc;

use api::{
    AccessMode, ConditionStatus, ConditionType, CredentialMode, EtcdCluster, EtcdTenant,
    EtcdTenantMigration, ObjectKey, Phase, Reason,
};

use self::choice::{Candidate, Room};
use crate::accounts::locate;
use crate::clusters::Reservations;
use crate::context::Context;
use crate::index::{Index, home};
use crate::runtime::{Kind, Outcome, ReconcileError, Scope, is_terminating};

/// Reserves a place for `tenant` on the one of `clusters` that has the most room.
/// `veto` can give the caller's own reason against a cluster.
pub fn choose<K: Kind<Context = Context>>(
    scope: &mut Scope<'_, K>,
    tenant: &EtcdTenant,
    clusters: &[Arc<EtcdCluster>],
    veto: impl Fn(&EtcdCluster) -> Option<String>,
) -> Outcome<ObjectKey> {
    scope.follow_all_clusters();
    scope.follow(Reservations::topic());
    let (key, context) = (ObjectKey::of(tenant), scope.context);
    let mut candidates = Vec::new();
    for cluster in clusters {
        let room = match veto(cluster) {
            Some(objection) => Err(objection),
            None => assess(scope, tenant, cluster)?,
        };
        candidates.push(Candidate { cluster: ObjectKey::of(&**cluster), room, tenants: 0 });
    }
    let mut reserved = context.reservations.lock();
    let earlier = reserved.remove(&key);
    count(&context.index, &reserved, &mut candidates);
    // The write of an earlier choice may still land.
    let again = candidates.iter().filter(|it| Some(&it.cluster) == earlier.as_ref());
    let chosen = choice::best(again).or_else(|_| choice::best(&candidates));
    let chosen =
        chosen.map_err(|why| ReconcileError::Waiting(Reason::Unschedulable.because(why)))?;
    reserved.insert(key, chosen.clone());
    Ok(chosen)
}

/// Counts the tenants that are on each candidate, or on their way there.
///
/// The tenants are read once, and last. So one that arrives meanwhile is counted, and only once.
fn count(index: &Index, reserved: &HashMap<ObjectKey, ObjectKey>, candidates: &mut [Candidate]) {
    let moving = index.migrations.select(|it| !it.phase().has_ended());
    let moving = moving.iter().map(|it| (&it.spec.tenant_ref, &it.spec.target, needs_space(it)));
    let mut coming = HashMap::<_, Vec<_>>::new();
    for (tenant, cluster, needs_space) in moving.chain(reserved.iter().map(|it| (it.0, it.1, true)))
    {
        let name = (Some(&*tenant.namespace), Some(&*tenant.name));
        coming.entry(name).or_default().push((cluster, needs_space));
    }
    for tenant in index.tenants.select(|_| true) {
        let (home, name) = (
            home(&tenant),
            (tenant.metadata.namespace.as_deref(), tenant.metadata.name.as_deref()),
        );
        let targets = coming.get(&name).map_or(&[][..], Vec::as_slice);
        for candidate in candidates.iter_mut() {
            match targets.iter().find(|(cluster, _)| **cluster == candidate.cluster) {
                _ if home.as_deref() == Some(&candidate.cluster) => candidate.add(0),
                Some((_, true)) => candidate.add(space_for(&tenant)),
                Some((_, false)) => candidate.add(0),
                None => {}
            }
        }
    }
}

/// A finished copy shows in its target's size, and a refused one takes nothing.
fn needs_space(migration: &EtcdTenantMigration) -> bool {
    let reason = migration.status.as_ref().and_then(|it| it.conditions.ready_reason());
    match migration.phase() {
        Phase::Pending => reason.is_none_or(|it| it == <&str>::from(Reason::InProgress)),
        phase => phase == Phase::Copying,
    }
}

fn space_for(tenant: &EtcdTenant) -> i64 {
    let usage = tenant.status.as_ref().and_then(|it| it.usage);
    usage.map_or(0, |it| etcd::capacity::space_for(it.keys, it.bytes))
}

/// The cluster's room, or why it cannot take the tenant.
fn assess<K: Kind<Context = Context>>(
    scope: &mut Scope<'_, K>,
    tenant: &EtcdTenant,
    cluster: &EtcdCluster,
) -> Outcome<Result<Room, String>> {
    let (key, context) = (ObjectKey::of(cluster), scope.context);
    let refuse = |why: &str| Ok(Err(why.to_owned()));
    let conditions = cluster.status.as_ref().map(|status| &status.conditions);
    let is_ready = conditions.is_some_and(|it| it.is(ConditionType::Ready, ConditionStatus::True));
    let store = match context.registry.store(cluster) {
        _ if is_terminating(cluster) => return refuse("is being deleted"),
        _ if cluster.spec.unschedulable == Some(true) => return refuse("is unschedulable"),
        _ if context.index.is_drained(&key) => return refuse("is being drained"),
        Ok(store) if is_ready && store.alarm.is_none() => store,
        // It is about to be checked, and would otherwise get none of a batch of tenants.
        Err(ReconcileError::Undecided) if is_ready => return Err(ReconcileError::Undecided),
        _ => return refuse("is not Ready"),
    };
    if locate::check_allowed(&store, &ObjectKey::of(tenant)).is_err() {
        return refuse("does not allow the tenant's namespace");
    }
    let status = tenant.status.as_ref();
    if let Some(name) = &store.policy.gateway {
        if scope.gateway(&key.sibling(name)).and_then(|it| it.check_serves(&store)).is_err() {
            return refuse("has a gateway that is not Ready");
        }
    } else if !matches!(store.issuer, Some(Ok(_)))
        && (tenant.spec.credential_mode == CredentialMode::Tls || store.demands_certificate)
    {
        return refuse("cannot issue the certificate that the tenant needs");
    }
    let held = status
        .filter(|it| it.access == Some(AccessMode::Gateway))
        .and_then(|it| it.gateway.as_ref());
    if let Some(held) = held.filter(|held| store.policy.gateway.as_ref() != Some(held)) {
        return refuse(&format!("does not have the tenant's gateway, {held}"));
    }
    let metrics = context.registry.metrics(&key).unwrap_or_default();
    Ok(Ok(Room {
        used: metrics.used_bytes.unwrap_or(0).saturating_add(space_for(tenant)),
        quota: metrics.quota_bytes.unwrap_or(i64::MAX),
        max_tenants: cluster.spec.max_tenants,
    }))
}

#[cfg(test)]
mod tests {
    use api::{MigrationSpec, MigrationStatus};

    use super::*;

    #[test]
    fn only_a_copy_that_is_queued_or_under_way_needs_space() {
        let needs = |(phase, reason): (Phase, Reason)| {
            let key = || ObjectKey::new("n", "n");
            let mut status = MigrationStatus { phase, ..MigrationStatus::default() };
            status.conditions.set(ConditionType::Ready, (&reason.because("")).into(), None);
            let migration = EtcdTenantMigration::new("m", MigrationSpec::new(key(), key(), key()));
            needs_space(&EtcdTenantMigration { status: Some(status), ..migration })
        };
        let cases = [
            (Phase::Pending, Reason::InProgress),
            (Phase::Pending, Reason::TargetTooSmall),
            (Phase::Copying, Reason::ClusterNotReady),
            (Phase::Syncing, Reason::InProgress),
        ];
        assert_eq!(cases.map(needs), [true, false, true, false]);
    }
}
