//! Finds the store that a tenant lives on. The records in etcd decide, not the status.

use std::sync::Arc;

use super::identity;
use crate::api::{EtcdTenant, ObjectKey, Problem, Reason, Usage};
use crate::controller::cluster::Store;
use crate::controller::runtime::{Kind, Outcome, Pass};
use crate::etcd::record::{MigrationId, Record, Slot, State};
use crate::etcd::{self, Prefix};

/// Far more than a tenant that is restored with an old manifest has to follow.
const MOST_HOPS: usize = 32;

/// A store, and the tenant's record in it.
pub struct Home {
    pub store: Arc<Store>,
    pub slot: Slot,
}

impl Home {
    pub async fn read(store: Arc<Store>, tenant: &ObjectKey) -> Outcome<Self> {
        let slot = store.connection.read_record(&store.id, &identity::role(tenant)).await?;
        Ok(Self { store, slot })
    }

    /// The record, if it is this Kubernetes cluster's.
    pub fn own_record(&self) -> Option<&Record> {
        self.slot.record.as_ref().filter(|record| record.owner_id == self.store.owner_id)
    }

    /// Whether the record was written for this very object, and not for a namesake.
    pub fn is_held_by(&self, tenant: &EtcdTenant) -> bool {
        self.slot
            .record
            .as_ref()
            .is_some_and(|record| Some(&record.tenant_uid) == tenant.metadata.uid.as_ref())
    }

    /// Whether the tenant lives here, and no fence or move is left half done.
    pub fn is_steady(&self) -> bool {
        matches!(self.slot.state(), Some(State::Active | State::Leaving { .. }))
    }

    pub async fn usage(&self, prefix: &Prefix) -> etcd::Result<Usage> {
        let extent = self.store.connection.measure(prefix).await?;
        Ok(Usage { keys: extent.keys, bytes: extent.bytes })
    }

    pub fn check_owner(&self) -> Result<(), Problem> {
        match self.slot.record.as_ref().filter(|_| self.own_record().is_none()) {
            None => Ok(()),
            Some(record) => Err(Reason::IdentityConflict.because(format!(
                "in etcd, {} belongs to another Kubernetes cluster; to take it over, set spec.ownerId of the EtcdCluster {} to {:?}",
                self.slot.role, self.store.cluster, record.owner_id
            ))),
        }
    }
}

pub fn check_allowed(store: &Store, tenant: &ObjectKey) -> Result<(), Problem> {
    if tenant.namespace == store.cluster.namespace || store.policy.lists(&tenant.namespace) {
        return Ok(());
    }
    Err(Reason::NamespaceNotAllowed.because(format!(
        "the EtcdCluster {} does not allow this namespace; its owner can add {} to spec.allowedNamespaces",
        store.cluster, tenant.namespace
    )))
}

/// Follows the tenant's moves. A record that is still `Incoming` at the end is one whose move is final.
pub async fn find<K: Kind>(pass: &mut Pass<'_, K>, tenant: &EtcdTenant) -> Outcome<Home> {
    let key = ObjectKey::of(tenant);
    let mut store =
        pass.store(&tenant.home().cloned().unwrap_or_else(|| tenant.referenced_cluster()))?;
    let mut moved_by: Option<MigrationId> = None;
    for _ in 0..MOST_HOPS {
        let home = Home::read(store, &key).await?;
        let (next, by) = match home.own_record().map(|record| &record.state) {
            Some(State::Moved { migration, to }) => (to, Some(migration.clone())),
            Some(State::Incoming { migration, from, .. })
                if moved_by.as_ref() != Some(migration) =>
            {
                (from, None)
            }
            _ => return Ok(home),
        };
        store = pass.store_at(next)?;
        moved_by = by;
    }
    let role = identity::role(&key);
    Err(Reason::IdentityConflict.because(format!(
        "the records of {role} point at each other, as after a restore; delete _etcdetcetc/tenants/{role} where the keys are stale"
    )).into())
}
