//! A cluster's etcd, as tenants and migrations use it.

use std::sync::Arc;

use api::{ObjectKey, Problem, Reason, RestoredFrom, Rollback};
use etcd::record::{MigrationId, Record, StoreRef};
use etcd::timeline::Timeline;
use etcd::{Connection, Version};

use super::{Issuer, Policy};
use crate::runtime::{Outcome, ReconcileError};

/// An etcd that answers, has auth on, and has the store ID in its cluster's status.
#[derive(PartialEq)]
pub struct Store {
    pub cluster: ObjectKey,
    pub id: String,
    pub timeline: Arc<Timeline>,
    /// The rollback that started this timeline, if this cluster saw it.
    pub rollback: Option<Rollback>,
    /// The backup that its keys were loaded from. That store had another ID.
    pub restored_from: Option<RestoredFrom>,
    pub accepted: Accepted,
    pub connection: Arc<Connection>,
    pub version: Option<Version>,
    pub owner_id: String,
    pub policy: Policy,
    /// The CA for tenants' certificates. `None` if the cluster has none.
    pub issuer: Option<Result<Issuer, Problem>>,
    pub demands_certificate: bool,
    /// Under an alarm etcd takes no writes, but access can still be revoked.
    pub alarm: Option<Problem>,
}

/// The data losses that the cluster's owner has accepted for all its tenants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Accepted {
    /// The loss of what an earlier store held.
    pub store: bool,
    /// The loss of what an earlier store or an earlier timeline held.
    pub timeline: bool,
}

impl Store {
    pub fn check_writable(&self) -> Outcome<()> {
        self.alarm.as_ref().map_or(Ok(()), |alarm| Err(not_ready(&self.cluster, alarm.reason)))
    }

    /// How a record in another store points to this one.
    pub fn reference(&self) -> StoreRef {
        let ObjectKey { namespace, name } = self.cluster.clone();
        let timeline = Some(self.timeline.id.clone()).filter(|id| *id != self.id);
        StoreRef { store_id: self.id.clone(), namespace, name, timeline, revision: None }
    }

    /// The move by which `theirs` left this store, or the one that it was restored from, after `ours` was its record.
    pub fn move_since(&self, ours: &Record, theirs: &Record) -> Option<MigrationId> {
        let mut ids =
            [&self.id].into_iter().chain(self.restored_from.as_ref().map(|it| &it.store_id));
        ids.find_map(|id| theirs.move_since(ours, id))
    }

    /// Fails if etcd has gone back in time since the last health check.
    pub async fn confirm(&self) -> etcd::Result<()> {
        self.connection.confirm(&self.timeline).await
    }
}

pub(super) fn not_ready(cluster: &ObjectKey, reason: Reason) -> ReconcileError {
    ReconcileError::Waiting(Reason::ClusterNotReady.because(format!(
        "the EtcdCluster {cluster} is not Ready ({reason}); its status names the fix"
    )))
}
