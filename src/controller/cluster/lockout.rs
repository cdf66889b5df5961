//! Revokes the etcd accounts of tenants that are not stored on this etcd.
//!
//! A restore brings back the accounts of tenants that were deleted or migrated, and a clone has the
//! accounts of all tenants. No key is deleted here.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use api::{EtcdTenant, ObjectKey, Reason, RollbackStage};
use etcd::record::{Record, State};
use kube::ResourceExt;
use tokio::time::{Instant, timeout};

use crate::accounts::{Tenancy, identity, locate};
use crate::clusters::Store;
use crate::context::{ClusterScope, Context};
use crate::runtime::{Outcome, PendingEvent, ReconcileError};
use crate::unreadable;

/// The audit delays the cluster's health checks, so it stops after this time. The next reconcile does the rest.
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// Runs at first contact, after an outage, after a rollback, and at each resync.
#[derive(Default)]
pub struct Lockout {
    next_run: Option<Instant>,
}

impl Lockout {
    /// Fails only while accounts that a rollback brought back may still work.
    pub async fn run(&mut self, scope: &mut ClusterScope<'_>, store: &Arc<Store>) -> Outcome<()> {
        let rollback = scope.status.timeline.as_mut().and_then(|it| it.rollback.as_mut());
        let rollback = rollback.filter(|it| it.stage != RollbackStage::LockedOut);
        if rollback.is_none() && self.next_run.is_some_and(|time| Instant::now() < time) {
            return Ok(());
        }
        let mut audit = Audit {
            context: scope.context,
            store,
            is_after_rollback: rollback.is_some(),
            aliases: HashMap::new(),
            revoked: Vec::new(),
            are_accounts_checked: false,
            is_complete: true,
        };
        let finished = timeout(TIME_LIMIT, audit.run()).await;
        let is_complete = matches!(finished, Ok(Ok(()))) && audit.is_complete;
        let interval = scope.context.settings.resync_interval;
        self.next_run = is_complete.then(|| Instant::now() + interval);
        let is_pending = rollback.is_some() && !audit.are_accounts_checked;
        if let Some(rollback) =
            rollback.filter(|it| it.stage == RollbackStage::Marked && !is_pending)
        {
            rollback.stage = RollbackStage::LockedOut;
        }
        if let Some(first) = audit.revoked.first() {
            let count = audit.revoked.len();
            let message = format!(
                "revoked the accounts of tenants that are not stored here, such as {first} ({count} in all); their keys are kept"
            );
            scope.emit(PendingEvent::warning("LockedOut", message));
        }
        if !is_pending {
            return Ok(());
        }
        scope.waker.wake_within(Duration::from_secs(1));
        let failure = finished.ok().and_then(Result::err);
        let problem = failure.as_ref().and_then(ReconcileError::problem);
        let cause = problem.map(|it| format!(": {}", it.message)).unwrap_or_default();
        Err(ReconcileError::Waiting(Reason::StoreChanged.because(format!(
            "etcd has gone back in time, and the accounts that this brought back are still being revoked{cause}"
        ))))
    }
}

/// Where a record's tenant is stored, when that is not this etcd.
#[derive(Clone, Debug)]
enum Location {
    /// The EtcdTenant is deleted, or not yet applied. `pointer` names a store that its keys were moved to.
    NoTenant { pointer: Option<State>, all_answered: bool },
    /// Its cluster does not answer, or it is in the middle of a migration.
    Unknown,
    /// On another cluster. `pointer` names its store, unless that is a clone of this one.
    Elsewhere { pointer: Option<State> },
}

#[derive(Debug, PartialEq)]
enum Action {
    Keep,
    /// Revoke the account, and decide on the state later.
    Revoke,
    /// Revoke the account, and set the record to this state.
    Evict(State),
}

fn decide(record: &Record, location: Location, is_after_rollback: bool) -> Action {
    let evict = |pointer: Option<State>| match record.is_live() {
        true => Action::Evict(pointer.unwrap_or(State::Released)),
        false => Action::Evict(record.state.clone()),
    };
    match location {
        // A rebuilt Kubernetes cluster looks like this until its tenants are applied.
        Location::NoTenant { .. } if !is_after_rollback && record.user.is_some() => Action::Keep,
        Location::Unknown if !is_after_rollback => Action::Keep,
        Location::NoTenant { pointer: None, all_answered: false } | Location::Unknown => {
            Action::Revoke
        }
        Location::NoTenant { pointer, .. } | Location::Elsewhere { pointer } => evict(pointer),
    }
}

struct Audit<'a> {
    context: &'a Context,
    store: &'a Arc<Store>,
    is_after_rollback: bool,
    /// Caches [`Audit::is_alias`].
    aliases: HashMap<ObjectKey, bool>,
    revoked: Vec<ObjectKey>,
    /// Whether every record that has a user was checked.
    are_accounts_checked: bool,
    /// False if the audit has to run again in the next reconcile.
    is_complete: bool,
}

impl Audit<'_> {
    async fn run(&mut self) -> Outcome<()> {
        let suspect = |role: &str, record: &Record| {
            let tenant = identity::tenant_of(role).filter(|it| self.is_suspect(it, record))?;
            Some((tenant, record.user.is_some()))
        };
        let suspects = self.store.connection.find_records(suspect).await?;
        let (with_account, without): (Vec<_>, Vec<_>) = suspects.into_iter().partition(|it| it.1);
        for (tenant, _) in with_account {
            self.check(tenant).await?;
        }
        self.are_accounts_checked = true;
        for (tenant, _) in without {
            self.check(tenant).await?;
        }
        Ok(())
    }

    fn cluster_of(&self, tenant: &ObjectKey) -> Option<ObjectKey> {
        self.context.index.tenants.get(tenant)?.current_cluster().cloned()
    }

    /// Whether the caches suggest that `record` is left over from a tenant that is not stored here.
    fn is_suspect(&self, tenant: &ObjectKey, record: &Record) -> bool {
        let is_moving = matches!(&record.state, State::Incoming { migration, .. } | State::Moved { migration, .. }
            if self.context.index.is_unfinished(migration));
        record.owner_id == self.store.owner_id
            && self.context.settings.serves(&tenant.namespace)
            && (record.user.is_some() || record.is_live())
            && !is_moving
            && match self.cluster_of(tenant).filter(|cluster| !unreadable::is_unknown(cluster)) {
                Some(cluster) => cluster != self.store.cluster,
                None => self.is_after_rollback || record.user.is_none(),
            }
    }

    async fn check(&mut self, key: ObjectKey) -> Outcome<()> {
        if let Some(cluster) = self.cluster_of(&key)
            && self.is_alias(cluster).await?
        {
            return Ok(());
        }
        let waker = self.context.index.tenants.waker(&key).unwrap_or_default();
        let _lock = waker.reconcile_lock.lock().await;
        let mut here = Tenancy::read(Arc::clone(self.store), &key).await?;
        let Some(record) = here.own_record().filter(|it| self.is_suspect(&key, it)).cloned() else {
            return Ok(());
        };
        let Some(location) = self.locate(&key, &record).await? else {
            self.is_complete = false;
            return Ok(());
        };
        self.is_complete &= !matches!(location, Location::Unknown);
        let state = match decide(&record, location, self.is_after_rollback) {
            Action::Keep => return Ok(()),
            Action::Revoke => None,
            Action::Evict(state) => Some(state),
        };
        self.is_complete &= state.is_some();
        let had_account = here.entry.gate.is_some()
            || (record.user.is_some()
                && self.store.connection.grants(&here.entry.role).await?.is_some());
        here.evict(state).await?;
        if had_account {
            // The tenant may have been applied or migrated here meanwhile, and then needs its account back.
            self.context.index.tenants.wake(&key);
            self.revoked.push(key);
        }
        Ok(())
    }

    /// Returns `None` for a tenant that may be about to use this etcd.
    async fn locate(&mut self, key: &ObjectKey, record: &Record) -> Outcome<Option<Location>> {
        let tenant = self.context.index.tenants.get(key);
        let live = self.context.kube.get_metadata::<EtcdTenant>(key).await?;
        let version = tenant.as_ref().and_then(|it| it.resource_version());
        if live.and_then(|metadata| metadata.resource_version) != version {
            return if version.is_some() { Err(ReconcileError::Stale) } else { Ok(None) };
        }
        let Some((tenant, cluster)) =
            tenant.as_ref().and_then(|it| Some((it, it.current_cluster()?)))
        else {
            return Ok(Some(self.find_successor(key, record).await));
        };
        let last_move = record.moves.first().map(|past| past.migration());
        let is_arriving = last_move.is_some_and(|it| self.context.index.is_unfinished(&it));
        if is_arriving || self.is_alias(cluster.clone()).await? {
            return Ok(None);
        }
        let there = Tenancy::try_read(self.context, cluster, key).await;
        // The status may be out of date, as when Kubernetes was restored.
        let is_in_transit = |there: &Tenancy| {
            matches!(there.entry.state(), Some(State::Moved { .. } | State::Incoming { .. }))
        };
        let Some(there) = there.filter(|there| !is_in_transit(there)) else {
            return Ok(Some(Location::Unknown));
        };
        let theirs = there.own_record();
        let moves = theirs.iter().flat_map(|theirs| &theirs.moves);
        let mut uids = tenant.metadata.uid.iter().chain(moves.map(|past| &past.tenant_uid));
        if !uids.any(|uid| *uid == record.tenant_uid) {
            return Ok(Some(self.find_successor(key, record).await));
        }
        // A clone's record gets no pointer, since a tenant that is applied there wants the clone's keys.
        let pointer = (there.store.id != self.store.id).then(|| State::Moved {
            migration: theirs.and_then(|it| self.store.move_since(record, it)).unwrap_or_default(),
            to: there.store.reference(),
        });
        Ok(Some(Location::Elsewhere { pointer }))
    }

    async fn find_successor(&self, key: &ObjectKey, record: &Record) -> Location {
        let found = locate::ask_others(self.context, self.store, key, Some(record)).await;
        Location::NoTenant { pointer: found.pointer, all_answered: found.unreachable.is_none() }
    }

    /// Whether `cluster` may be another EtcdCluster for the same etcd. A clone is not the same etcd.
    async fn is_alias(&mut self, cluster: ObjectKey) -> Outcome<bool> {
        if let Some(known) = self.aliases.get(&cluster) {
            return Ok(*known);
        }
        let status = |key: &ObjectKey| self.context.index.clusters.get(key)?.status.clone();
        let is_alias = match (self.context.registry.latest_store(&cluster), status(&cluster)) {
            (Some(other), _) if other.id != self.store.id => false,
            (Some(other), _) => {
                // One etcd cannot be on two timelines.
                let is_distinct = other.timeline.id != self.store.timeline.id
                    && other.confirm().await.is_ok()
                    && self.store.confirm().await.is_ok();
                !is_distinct
            }
            (None, Some(theirs)) if theirs.store_id.as_ref() == Some(&self.store.id) => {
                let report = self.store.connection.report().await?;
                theirs.cluster_id == Some(report.cluster_id_in_hex())
            }
            (None, Some(theirs)) if theirs.store_id.is_some() => false,
            (None, _) => !self.is_after_rollback,
        };
        Ok(*self.aliases.entry(cluster).or_insert(is_alias))
    }
}

#[cfg(test)]
mod tests {
    use etcd::Prefix;

    use super::*;

    #[test]
    fn an_account_without_a_tenant_is_revoked_only_after_a_rollback() {
        let unused = Record::new("o", "u", Prefix::folder("/p"));
        let record = Record { user: Some("p".into()), ..unused.clone() };
        let nowhere = |all_answered| Location::NoTenant { pointer: None, all_answered };
        assert_eq!(decide(&record, nowhere(true), false), Action::Keep);
        assert_eq!(decide(&record, nowhere(true), true), Action::Evict(State::Released));
        assert_eq!(decide(&record, nowhere(false), true), Action::Revoke);
        assert_eq!(decide(&unused, nowhere(true), false), Action::Evict(State::Released));
        assert_eq!(decide(&record, Location::Unknown, false), Action::Keep);
        assert_eq!(decide(&record, Location::Unknown, true), Action::Revoke);
    }
}
