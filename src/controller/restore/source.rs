//! Finds the backup that has a tenant's keys, on whichever cluster it was stored then.
//!
//! It reads only clusters that the tenant is known to have used, and those beside its present one.
//! Anyone else's cluster could hold made-up records.

use std::time::Duration;

use api::{EtcdTenant, ObjectKey, Reason};
use backup::restore::{History, TenantSnapshot};
use backup::{Catalog, Chain, Error, Target};
use etcd::record::{BackupRef, Record};
use jiff::Timestamp;
use tokio::time::timeout;

use super::plan;
use crate::accounts::identity;
use crate::backups;
use crate::clusters::{Policy, Store};
use crate::context::Context;
use crate::runtime::{Outcome, ReconcileError, in_progress};

/// A time this little ahead is waited for, since clocks differ.
const MAX_LEAD_SECONDS: i64 = 10;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Finder<'a> {
    pub context: &'a Context,
    /// The store of the tenant that is written to.
    pub store: &'a Store,
    /// The tenant whose keys are read.
    pub tenant: ObjectKey,
}

pub fn failed(error: Error) -> ReconcileError {
    backups::explain(&error).into()
}

/// Has the backup of `store` take in `revision` and `target` now. Returns false if the cluster has no backup.
pub async fn flush(
    context: &Context,
    store: &Store,
    revision: i64,
    target: Target,
) -> Outcome<bool> {
    let cluster = &store.cluster;
    if context.index.clusters.get(cluster).is_none_or(|it| it.spec.backup.is_none()) {
        return Ok(false);
    }
    let second = match target {
        Target::Time(second) if second <= Timestamp::now().as_second() + MAX_LEAD_SECONDS => second,
        _ => 0,
    };
    let behind = || {
        in_progress(format!(
            "waiting for the backup of the EtcdCluster {cluster} to be current, so that this restore has the latest keys and can be undone; see its condition BackedUp"
        ))
    };
    let recorder =
        context.backups.recorder(cluster).filter(|it| it.timeline() == store.timeline.id);
    timeout(FLUSH_TIMEOUT, recorder.ok_or_else(behind)?.flush(revision, second))
        .await
        .map_err(|_| behind())?;
    Ok(true)
}

impl Finder<'_> {
    /// A revision in `target` is one that the tenant's clients saw. `record` is its present one, if that is at hand.
    pub async fn find_as_seen(
        &self,
        target: Target,
        record: Option<&Record>,
    ) -> Outcome<TenantSnapshot> {
        let history = |target| History::new(&identity::role(&self.tenant), target);
        let Target::Revision(revision) = target else {
            return self.find(history(target), target).await;
        };
        let latest = match record {
            Some(record) => Some(record.clone()),
            None => {
                self.find(history(Target::Latest), Target::Latest).await.ok().map(|it| it.record)
            }
        };
        let mut failure = None;
        for (area, stored) in latest.iter().flat_map(|it| plan::etcd_revisions(revision, it)) {
            let target = Target::Revision(stored);
            let seen_as =
                |it: &Record| it.area.as_ref().map_or(stored, |it| it.client_revision(stored));
            match self.find(history(target).in_area(area), target).await {
                // After a rollback etcd uses its numbers again, and clients see others.
                Ok(found) if seen_as(&found.record) != revision => {}
                Err(ReconcileError::Stalled(problem))
                    if problem.reason == Reason::NotRecoverable =>
                {
                    failure = failure.or(Some(problem))
                }
                outcome => return outcome,
            }
        }
        // It may be from the life of an earlier tenant of this name, whose clients saw etcd's own numbers.
        match (self.find(history(target), target).await, failure) {
            (Ok(found), _)
                if found
                    .record
                    .area
                    .as_ref()
                    .is_none_or(|it| it.revision_offset == 0 && revision >= it.since()) =>
            {
                Ok(found)
            }
            (Err(error), None) => Err(error),
            (_, failure) => Err(failure
                .unwrap_or_else(|| {
                    Reason::NotRecoverable.because(format!(
                        "no backup is known to have what the tenant's clients saw as revision {revision}; give a time"
                    ))
                })
                .into()),
        }
    }

    async fn find(&self, mut history: History, target: Target) -> Outcome<TenantSnapshot> {
        let tenant = self.context.index.tenants.get(&self.tenant);
        // A tenant of this name may have been deleted on more than one cluster.
        let must_be_only = tenant.is_none() && target == Target::Latest;
        let (mut clusters, mut next) = (self.known_clusters(tenant.as_deref()), 0);
        let (mut has_listed, mut first) = (false, None::<TenantSnapshot>);
        while let Some(cluster) = clusters.get(next).cloned() {
            next += 1;
            match (self.search(&mut history, &cluster, tenant.as_deref(), target).await?, &first) {
                (Some(found), _) if !must_be_only => return Ok(found),
                (Some(_), Some(other)) => {
                    return Err(failed(Error::NotRecoverable(format!(
                        "a tenant {} was deleted both on {} and on {cluster}; give a time",
                        self.tenant,
                        other.snapshot.chain.cluster()
                    ))));
                }
                (found, _) => first = first.or(found),
            }
            if next == clusters.len() && !std::mem::replace(&mut has_listed, true) {
                for neighbour in self.neighbours().await? {
                    push_new(&mut clusters, neighbour);
                }
            }
        }
        first.map_or_else(|| history.finish().map_err(failed), Ok)
    }

    async fn search(
        &self,
        history: &mut History,
        cluster: &ObjectKey,
        tenant: Option<&EtcdTenant>,
        target: Target,
    ) -> Outcome<Option<TenantSnapshot>> {
        if !self.may_read(cluster) {
            return Ok(None);
        }
        let live = self.context.registry.latest_store(cluster);
        let is_its_cluster = tenant.and_then(EtcdTenant::current_cluster) == Some(cluster);
        if let Some(live) = live.as_deref().filter(|it| it.cluster != self.store.cluster) {
            let flushed = async {
                flush(self.context, live, live.connection.revision().await?, target).await
            };
            match flushed.await {
                // Its latest keys may not be in the backup.
                Err(error) if is_its_cluster && target == Target::Latest => return Err(error),
                _ => {}
            }
        }
        let timeline = live.as_ref().map(|it| it.timeline.id.as_str());
        // After a rollback, the latest keys are those from before it.
        let has_lost_writes =
            tenant.and_then(|it| it.status.as_ref()).is_some_and(|it| it.writes_lost);
        let is_refill = has_lost_writes && is_its_cluster && target == Target::Latest;
        let is_usable = |chain: &Chain| {
            self.is_own(chain) && !(is_refill && Some(&*chain.origin.timeline) == timeline)
        };
        for store in self.stores(cluster)? {
            let catalog =
                Catalog::read(&store, &backups::cluster_name(cluster)).await.map_err(failed)?;
            let Some(found) =
                history.search(&catalog, is_usable, timeline).await.map_err(failed)?
            else {
                continue;
            };
            let rollback = live.as_ref().and_then(|it| it.rollback.as_ref()).filter(|_| is_refill);
            if rollback
                .is_some_and(|it| found.snapshot.revision < it.to_revision.min(it.from_revision))
            {
                return Err(failed(Error::NotRecoverable(format!(
                    "the backup from before the rollback ends at {}, and may be older than what etcd has now; give a time",
                    backup::timestamp(found.snapshot.chain.written())
                ))));
            }
            return Ok(Some(found));
        }
        Ok(None)
    }

    /// Opens the backup that an earlier try has chosen.
    pub async fn reopen(&self, from: &BackupRef) -> Outcome<TenantSnapshot> {
        let cluster = ObjectKey::new(&from.namespace, &from.name);
        let mut failure = Error::NoBackup(format!(
            "no store has the backup of {cluster} that this restore began with"
        ));
        for store in self.stores(&cluster)? {
            let catalog =
                Catalog::read(&store, &backups::cluster_name(&cluster)).await.map_err(failed)?;
            match catalog.reopen(&from.chain, from.revision).await {
                // The record names it, and whoever owns the tenant's etcd can write that.
                Ok(snapshot) if !self.may_read(&cluster) || !self.is_own(&snapshot.chain) => {}
                Ok(snapshot) => {
                    let found = TenantSnapshot::of(snapshot, &identity::role(&self.tenant)).await;
                    return found.and_then(|it| it.ok_or(failure)).map_err(failed);
                }
                Err(Error::NoBackup(_)) => {}
                Err(error) => failure = error,
            }
        }
        Err(failed(failure))
    }

    /// The clusters that the tenant is or was stored on, the latest first.
    fn known_clusters(&self, tenant: Option<&EtcdTenant>) -> Vec<ObjectKey> {
        let seen = tenant.and_then(|it| it.status.as_ref()?.last_seen.as_ref());
        let current =
            tenant.and_then(EtcdTenant::current_cluster).into_iter().chain([&self.store.cluster]);
        let mut clusters = Vec::new();
        for cluster in current.chain(seen.into_iter().flat_map(|it| &it.moved_from)) {
            push_new(&mut clusters, cluster.clone());
        }
        clusters.extend(
            self.store
                .restored_from
                .iter()
                .map(|it| it.cluster.clone())
                .filter(|it| !clusters.contains(it))
                .collect::<Vec<_>>(),
        );
        clusters
    }

    /// The clusters of the same namespace that have backups, deleted ones too.
    async fn neighbours(&self) -> Outcome<Vec<ObjectKey>> {
        let (cluster, mut found) = (&self.store.cluster, Vec::new());
        for store in self.stores(cluster)? {
            let names = backup::clusters(&store, Some(&cluster.namespace)).await.map_err(failed)?;
            found.extend(names.into_iter().map(|it| ObjectKey::new(it.namespace, it.name)));
        }
        Ok(found)
    }

    /// A cluster that no longer allows the namespace keeps its backups from it too.
    fn may_read(&self, cluster: &ObjectKey) -> bool {
        let namespace = &self.tenant.namespace;
        let object = self.context.index.clusters.get(cluster);
        *namespace == cluster.namespace
            || object.is_none_or(|it| Policy::new(&it.spec, false).0.lists(namespace))
    }

    /// Another Kubernetes may use the same store and the same names. Its backups count only if this
    /// cluster was restored from them, and they have not grown since.
    fn is_own(&self, chain: &Chain) -> bool {
        let cluster = ObjectKey::new(&chain.cluster().namespace, &chain.cluster().name);
        let live = self.context.registry.latest_store(&cluster);
        let mut owners = live.iter().map(|it| &it.owner_id).chain([&self.store.owner_id]);
        owners.any(|id| *id == chain.origin.owner_id)
            || self.store.restored_from.as_ref().is_some_and(|from| {
                from.store_id == chain.origin.store_id && chain.written() <= from.time.0.as_second()
            })
    }

    /// The stores of the cluster's namespace. The one that it writes to comes first, and has to be usable.
    fn stores(&self, cluster: &ObjectKey) -> Outcome<Vec<backup::Store>> {
        let Context { index, backups, .. } = self.context;
        let own = index
            .clusters
            .get(cluster)
            .and_then(|it| Some(cluster.sibling(&it.spec.backup.as_ref()?.store_ref.name)));
        let all = index
            .backup_stores
            .select(|it| it.metadata.namespace.as_ref() == Some(&cluster.namespace));
        let mut keys: Vec<ObjectKey> = all.iter().map(|it| ObjectKey::of(&**it)).collect();
        keys.sort_by_key(|key| (Some(key) != own.as_ref(), key.clone()));
        let mut stores = Vec::new();
        for key in keys {
            let is_needed = own.as_ref().is_none_or(|own| *own == key);
            match backups.store(index, &key) {
                // A store that only refuses writes can still be read.
                Ok(open) if is_needed || open.problem.is_none() => stores.push(open.store),
                Err(error) if own.as_ref() == Some(&key) || error.problem().is_none() => {
                    return Err(error);
                }
                Ok(_) | Err(_) => {}
            }
        }
        Ok(stores)
    }
}

fn push_new(clusters: &mut Vec<ObjectKey>, cluster: ObjectKey) {
    if !clusters.contains(&cluster) {
        clusters.push(cluster);
    }
}
