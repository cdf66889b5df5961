//! What a cluster's reconciler last found, for the tenants and migrations that use the cluster.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::RwLock;

use super::Policy;
use crate::api::{EtcdCluster, ObjectKey, Problem, Reason};
use crate::controller::runtime::{Kind, Outcome, Pass, Setback, Signals, Topic, is_released};
use crate::etcd::record::Place;
use crate::etcd::{Connection, Version};
use crate::pki::Authority;

/// An etcd that answers, has auth on, and is the one that its cluster has pinned.
#[derive(PartialEq)]
pub struct Store {
    pub cluster: ObjectKey,
    pub id: String,
    pub connection: Arc<Connection>,
    pub version: Option<Version>,
    pub owner_id: String,
    pub policy: Policy,
    /// Absent where none is configured.
    pub issuer: Option<Result<Issuer, Problem>>,
    pub demands_certificate: bool,
    /// Under an alarm etcd takes no writes, but access can still be revoked.
    pub alarm: Option<Problem>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Issuer {
    pub authority: Authority,
    pub lifetime: Duration,
}

impl Store {
    pub fn check_writable(&self) -> Outcome<()> {
        self.alarm.as_ref().map_or(Ok(()), |alarm| Err(not_ready(&self.cluster, alarm.reason)))
    }

    /// How a record in another store points to this one.
    pub fn place(&self) -> Place {
        let ObjectKey { namespace, name } = self.cluster.clone();
        Place { store_id: self.id.clone(), namespace, name }
    }
}

/// Figures for metrics, which change too often for a status.
#[derive(Clone, Debug, Default)]
pub struct Vitals {
    pub db_bytes: Option<i64>,
    pub used_bytes: Option<i64>,
    pub expiries: Vec<(&'static str, Timestamp)>,
}

#[derive(Clone, PartialEq)]
struct View {
    uid: Option<String>,
    generation: Option<i64>,
    store: Result<Arc<Store>, Reason>,
}

pub struct Views {
    signals: Arc<Signals>,
    by_cluster: RwLock<HashMap<ObjectKey, (View, Vitals)>>,
}

/// Without a cluster, it is about all of them.
fn topic(cluster: Option<&ObjectKey>) -> Topic {
    Topic::new("view", cluster)
}

impl Views {
    pub fn new(signals: Arc<Signals>) -> Self {
        Self { signals, by_cluster: RwLock::default() }
    }

    pub(super) fn publish(
        &self,
        cluster: &EtcdCluster,
        store: Result<Arc<Store>, Reason>,
        vitals: Vitals,
    ) {
        let key = ObjectKey::of(cluster);
        let view = View {
            uid: cluster.metadata.uid.clone(),
            generation: cluster.metadata.generation,
            store,
        };
        let earlier = self.by_cluster.write().insert(key.clone(), (view.clone(), vitals));
        if earlier.is_none_or(|(earlier, _)| earlier != view) {
            self.ring(&key);
        }
    }

    pub(super) fn withdraw(&self, cluster: &ObjectKey) {
        self.by_cluster.write().remove(cluster);
        self.ring(cluster);
    }

    pub(super) fn ring(&self, cluster: &ObjectKey) {
        self.signals.ring(topic(Some(cluster)));
        self.signals.ring(topic(None));
    }

    pub fn vitals(&self, cluster: &ObjectKey) -> Option<Vitals> {
        self.by_cluster.read().get(cluster).map(|(_, vitals)| vitals.clone())
    }

    /// It may be of an earlier spec; a reconciler asks its `Pass` instead.
    pub fn latest_store(&self, cluster: &ObjectKey) -> Option<Arc<Store>> {
        self.by_cluster.read().get(cluster)?.0.store.clone().ok()
    }
}

impl<K: Kind> Pass<'_, K> {
    /// The store of `cluster`, as its present spec leads to it. The object follows the cluster from here on.
    pub fn store(&mut self, cluster: &ObjectKey) -> Outcome<Arc<Store>> {
        self.follow(topic(Some(cluster)));
        let Some(object) =
            self.context.clusters.get(cluster).filter(|object| !is_released(&**object))
        else {
            let mend = if self.context.settings.serves(&cluster.namespace) {
                "create it, or correct the reference"
            } else {
                "the operator does not serve its namespace; add it with --namespace"
            };
            return Err(Setback::Waiting(
                Reason::ClusterNotFound
                    .because(format!("there is no EtcdCluster {cluster}: {mend}")),
            ));
        };
        let views = self.context.views.by_cluster.read();
        let is_current = |view: &&View| {
            view.uid == object.metadata.uid && view.generation == object.metadata.generation
        };
        let view = views
            .get(cluster)
            .map(|(view, _)| view)
            .filter(is_current)
            .ok_or(Setback::Undecided)?;
        view.store.clone().map_err(|reason| not_ready(cluster, reason))
    }

    /// The store that a record points to. Its cluster may have another name by now.
    pub fn store_at(&mut self, place: &Place) -> Outcome<Arc<Store>> {
        let named = ObjectKey::new(&place.namespace, &place.name);
        let by_name = self.store(&named);
        if by_name.as_ref().is_ok_and(|store| store.id == place.store_id) {
            return by_name;
        }
        self.follow(topic(None));
        let pinned =
            self.context.clusters.select(|cluster| cluster.pinned_store() == Some(&place.store_id));
        match pinned
            .iter()
            .map(|cluster| ObjectKey::of(&**cluster))
            .min_by_key(|key| (*key != named, key.clone()))
        {
            Some(cluster) => self.store(&cluster),
            // It has accepted another store since, and the keys are as lost as they are for all its tenants.
            None => by_name,
        }
    }
}

fn not_ready(cluster: &ObjectKey, reason: Reason) -> Setback {
    Setback::Waiting(Reason::ClusterNotReady.because(format!(
        "the EtcdCluster {cluster} is not Ready ({reason}); its status names the mend"
    )))
}
