//! A tenant's record on a store, and finding the store that has the tenant. The records decide, not the status.

use std::collections::BTreeSet;
use std::sync::Arc;

use api::{EtcdTenant, LastSeen, ObjectKey, Problem, Reason};
use etcd::Error;
use etcd::auth::Change;
use etcd::gate::GateState;
use etcd::record::{MigrationId, PastMove, Record, RecordEntry, State, StoreRef};
use etcd::timeline::Evidence;

use super::account::Account;
use super::continuity::Continuity;
use super::{continuity, identity};
use crate::clusters::Store;
use crate::context::Context;
use crate::runtime::{Kind, Outcome, ReconcileError, Scope};

/// Far more moves than a tenant has to follow, even one that is restored from an old manifest.
const MAX_HOPS: usize = 32;

/// A store, and the tenant's record in it.
pub struct Tenancy {
    pub store: Arc<Store>,
    pub entry: RecordEntry,
}

impl Tenancy {
    pub async fn read(store: Arc<Store>, tenant: &ObjectKey) -> Outcome<Self> {
        Self::read_role(store, &identity::role(tenant)).await
    }

    /// Reads the record from the latest store of `cluster`. Returns `None` if it does not answer.
    pub async fn try_read(context: &Context, cluster: &ObjectKey, key: &ObjectKey) -> Option<Self> {
        Self::read(context.registry.latest_store(cluster)?, key).await.ok()
    }

    async fn read_role(store: Arc<Store>, role: &str) -> Outcome<Self> {
        let entry = store.connection.read_record(&store.timeline, role).await?;
        Ok(Self { store, entry })
    }

    /// The record of the tenant's other keys in this etcd, which a move within it has made.
    pub async fn copy(&self) -> etcd::Result<Self> {
        let entry = self.store.connection.read_copy(&self.store.timeline, &self.entry.role).await?;
        Ok(Self { store: Arc::clone(&self.store), entry })
    }

    /// Like [`Tenancy::copy`], if there is such a record.
    pub async fn existing_copy(&self) -> etcd::Result<Option<Self>> {
        if self.entry.is_copy || !self.entry.has_copy {
            return Ok(None);
        }
        Ok(Some(self.copy().await?).filter(|copy| copy.own_record().is_some()))
    }

    /// Deletes the account, the keys and the record of a copy.
    pub async fn erase(&self) -> etcd::Result<()> {
        self.revoke_own().await?;
        self.store.connection.erase_tenant(&self.entry).await
    }

    /// The record, if it has this Kubernetes cluster's owner ID.
    pub fn own_record(&self) -> Option<&Record> {
        self.entry.record.as_ref().filter(|record| record.owner_id == self.store.owner_id)
    }

    /// Whether the tenant is live on this store, with no cutover half done.
    pub fn is_steady(&self) -> bool {
        matches!(self.entry.state(), Some(State::Active | State::Leaving { .. }))
    }

    /// Whether a gateway serves the tenant here, after a move that the live record `earlier` does not know of.
    pub fn serves_after(&self, earlier: &Record) -> bool {
        let Some((record, gate)) = self.own_record().zip(self.entry.gate.as_ref()) else {
            return false;
        };
        let is_news = |last: &PastMove| {
            earlier
                .area
                .as_ref()
                .is_some_and(|area| last.area.as_ref().is_some_and(|it| it.id == area.id))
        };
        !self.entry.is_copy
            && earlier.is_live()
            && gate.state == GateState::Open
            && record.moves.first().is_some_and(is_news)
    }

    pub fn is_restoring(&self) -> bool {
        self.own_record().is_some_and(|record| record.restoring.is_some())
    }

    /// The `status.lastSeen` for this store, before the keys are measured.
    pub fn last_seen(&self) -> LastSeen {
        LastSeen {
            store_id: self.store.id.clone(),
            timeline: self.store.timeline.id.clone(),
            record_revision: self.entry.revision(),
            key_revision: None,
            moved_from: self.own_record().into_iter().flat_map(sources_of).collect(),
        }
    }

    fn foreign_record(&self) -> Option<&Record> {
        self.entry.record.as_ref().filter(|record| record.owner_id != self.store.owner_id)
    }

    /// Fails if the record belongs to another Kubernetes cluster.
    pub fn check_owner(&self) -> Result<(), Problem> {
        let Some(record) = self.foreign_record() else { return Ok(()) };
        Err(Reason::IdentityConflict.because(format!(
            "in etcd, {} belongs to another Kubernetes cluster; to take it over, set spec.ownerId of the EtcdCluster {} to {:?}",
            self.entry.role, self.store.cluster, record.owner_id
        )))
    }

    /// Like `check_owner`, but only if the record has the UID of `tenant`, not just its name.
    pub fn check_owner_if_written_for(&self, tenant: &EtcdTenant) -> Result<(), Problem> {
        match &self.entry.record {
            Some(it) if Some(&it.tenant_uid) == tenant.metadata.uid.as_ref() => self.check_owner(),
            _ => Ok(()),
        }
    }

    /// Observes the role and the users that the record names.
    pub async fn account(&self) -> etcd::Result<Account> {
        let users: Vec<&String> = self.entry.record.iter().flat_map(Record::users).collect();
        Account::observe(&self.store.connection, &self.entry.role, users).await
    }

    /// Deletes the tenant's gate, or its users and role, unless they are another Kubernetes cluster's.
    pub async fn revoke(&self) -> etcd::Result<()> {
        self.revoke_own().await?;
        match self.existing_copy().await? {
            Some(copy) => copy.revoke_own().await,
            None => Ok(()),
        }
    }

    async fn revoke_own(&self) -> etcd::Result<()> {
        if self.entry.record.is_none() {
            return self.store.connection.close_gate(&self.entry).await;
        }
        if self.has_area() {
            return self.delete_gate().await;
        }
        // If the record has no user, a role of that name is someone else's.
        if self.own_record().is_none_or(|record| record.user.is_none()) {
            return Ok(());
        }
        let Account { role, grants, users } = self.account().await?;
        let mut changes = Vec::from_iter(users.into_keys().map(|user| Change::DeleteUser { user }));
        changes.extend(grants.map(|_| Change::DeleteRole { role }));
        self.store.connection.change_auth(&changes).await
    }

    /// Revokes the account and removes its users from the record. `state` replaces the record's state.
    pub async fn evict(&mut self, state: Option<State>) -> Outcome<()> {
        let Some(record) = self.own_record().cloned() else { return Ok(()) };
        self.revoke().await?;
        let state = state.unwrap_or(record.state);
        self.update_unless_full(Record { state, ..record }.without_users()).await
    }

    pub async fn update(&mut self, record: Record) -> etcd::Result<()> {
        self.store.connection.update_record(&mut self.entry, record).await
    }

    /// Rewrites the record as it is, so that every write in flight that it guards fails. On a full etcd those fail anyway.
    pub async fn touch_unless_full(&mut self) -> etcd::Result<()> {
        match self.store.connection.touch_record(&mut self.entry).await {
            Err(Error::NoSpace) => Ok(()),
            outcome => outcome,
        }
    }

    /// Skips the write if etcd is full, so that an account can still be revoked. That is safe:
    /// a full etcd refuses a cutover too, and the old record only names users that are gone.
    pub async fn update_unless_full(&mut self, record: Record) -> Outcome<()> {
        match self.update(record).await {
            Err(Error::NoSpace) => Ok(()),
            result => Ok(result?),
        }
    }
}

/// The EtcdCluster that a record's pointer names.
pub fn cluster_of(store: &StoreRef) -> ObjectKey {
    ObjectKey::new(&store.namespace, &store.name)
}

/// The clusters that the keys under `record` have moved out of.
pub fn sources_of(record: &Record) -> BTreeSet<ObjectKey> {
    record.moves.iter().filter_map(|past| past.from.as_ref()).map(cluster_of).collect()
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

/// The last store that the tenant's records lead to.
pub struct Location {
    pub tenancy: Tenancy,
    pub continuity: Continuity,
    /// The cluster whose record pointed here.
    pub arrived_from: Option<ObjectKey>,
    /// Set if the record here points to another cluster that cannot be reached.
    pub next_hop_error: Option<ReconcileError>,
}

impl Location {
    fn at(tenancy: Tenancy, continuity: Continuity) -> Self {
        Self { tenancy, continuity, arrived_from: None, next_hop_error: None }
    }
}

/// The cluster that the status names, or else the one that the spec names.
pub fn expected_cluster(tenant: &EtcdTenant) -> ObjectKey {
    tenant.current_cluster().cloned().unwrap_or_else(|| tenant.referenced_cluster())
}

/// Starts at the expected cluster, and follows the tenant's moves.
pub async fn find(scope: &mut Scope<'_, EtcdTenant>) -> Outcome<Location> {
    let store = scope.store(&expected_cluster(&scope.object))?;
    let tenancy = Tenancy::read(store, scope.key).await?;
    let (timeline, revision) = (&tenancy.store.timeline, tenancy.entry.revision());
    let seen = last_seen(&scope.object, &tenancy).filter(|_| tenancy.foreign_record().is_none());
    let continuity = match seen {
        Some(seen) => continuity::since_last_seen(&seen, timeline, tenancy.own_record(), revision),
        None => Some(Continuity::Unbroken),
    };
    match continuity {
        Some(Continuity::Unbroken) => follow(scope, tenancy).await,
        Some(continuity) => Ok(Location::at(tenancy, continuity)),
        // Someone may have deleted just this record, so its absence is no evidence of a rollback.
        None if tenancy.entry.record.is_none() => {
            tenancy.store.confirm().await?;
            Ok(Location::at(tenancy, Continuity::Gone))
        }
        None => Err(timeline.mark_broken(Evidence::Record(tenancy.entry.role.clone())).into()),
    }
}

/// `status.lastSeen`. If it is missing, a prefix in the status implies a record on the first timeline.
pub fn last_seen(tenant: &EtcdTenant, tenancy: &Tenancy) -> Option<LastSeen> {
    let status = tenant.status.as_ref()?;
    let first = || LastSeen {
        timeline: tenancy.store.id.clone(),
        record_revision: 1,
        ..tenancy.last_seen()
    };
    status.last_seen.clone().or_else(|| status.prefix.as_ref().map(|_| first()))
}

/// Follows the records from `start`. If the last one is `Incoming`, its move is already final.
///
/// A pointer is followed by cluster name, because another cluster with that store ID may be a clone.
pub async fn follow<K: Kind<Context = Context>>(
    scope: &mut Scope<'_, K>,
    start: Tenancy,
) -> Outcome<Location> {
    let mut location = Location::at(start, Continuity::Unbroken);
    let mut moved_by: Option<MigrationId> = None;
    for _ in 0..MAX_HOPS {
        let Location { tenancy, continuity: Continuity::Unbroken, .. } = &location else {
            return Ok(location);
        };
        let (next, by) = match tenancy.own_record().map(|record| &record.state) {
            Some(State::Moved { migration, to }) => (to, Some(migration.clone())),
            Some(State::Incoming { migration, .. }) if moved_by.as_ref() == Some(migration) => {
                // A store that was restored to the middle of the copy has this record too.
                tenancy.store.confirm().await?;
                return Ok(location);
            }
            Some(State::Incoming { from, .. }) => (from, None),
            _ => return Ok(location),
        };
        let store = match scope.store(&cluster_of(next)) {
            Ok(store) => store,
            Err(error) => return Ok(Location { next_hop_error: Some(error), ..location }),
        };
        if let Some(revision) = next.revision.filter(|_| next.is_on(&store.timeline)) {
            store.timeline.saw_revision(revision);
        }
        let there = Tenancy::read_role(store, &tenancy.entry.role).await?;
        let timeline = &there.store.timeline;
        let continuity = match there.foreign_record() {
            Some(_) => Continuity::Unbroken,
            None => continuity::after_pointer(next, by.as_ref(), timeline, there.own_record()),
        };
        let arrived_from = Some(tenancy.store.cluster.clone());
        (location, moved_by) = (Location { arrived_from, ..Location::at(there, continuity) }, by);
    }
    // The records point at each other, so no store has the tenant.
    Ok(Location { continuity: Continuity::Gone, ..location })
}

/// What other stores know about moves of a tenant that a rolled-back store has forgotten.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// A `Moved` state that points to a store that the tenant has since moved to.
    pub pointer: Option<State>,
    /// A cluster whose record says that the tenant moved here.
    pub sender: Option<ObjectKey>,
    /// A cluster that did not answer.
    pub unreachable: Option<ObjectKey>,
}

/// Asks every other store. `here` is the rolled-back store, and `record` is the tenant's record on it.
pub async fn ask_others(
    context: &Context,
    here: &Store,
    tenant: &ObjectKey,
    record: Option<&Record>,
) -> Findings {
    let others = context.index.clusters.select(|cluster| {
        cluster.pinned_store() != Some(&here.id) && ObjectKey::of(cluster) != here.cluster
    });
    let mut others: Vec<ObjectKey> = others.iter().map(|it| ObjectKey::of(&**it)).collect();
    others.sort();
    let mut found = Findings::default();
    for cluster in others {
        let Some(there) = Tenancy::try_read(context, &cluster, tenant).await else {
            found.unreachable.get_or_insert(cluster);
            continue;
        };
        let Some(theirs) = there.own_record() else { continue };
        if matches!(&theirs.state, State::Moved { to, .. } if cluster_of(to) == here.cluster) {
            found.sender.get_or_insert(cluster);
        } else if let Some(migration) = record.and_then(|it| here.move_since(it, theirs)) {
            found.pointer.get_or_insert(State::Moved { migration, to: there.store.reference() });
        }
    }
    found
}
