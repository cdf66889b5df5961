//! The result of each cluster's last health check, for the tenants and migrations that use it.

use std::collections::HashMap;
use std::sync::Arc;

use api::{EtcdCluster, ObjectKey, Reason};
use jiff::Timestamp;
use parking_lot::RwLock;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::store::{Store, not_ready};
use crate::runtime::{Kubernetes, Outcome, ReconcileError, Signals, Topic};

/// Figures for metrics, which change too often for a status.
#[derive(Clone, Debug, Default)]
pub struct ClusterMetrics {
    pub db_bytes: Option<i64>,
    pub used_bytes: Option<i64>,
    pub quota_bytes: Option<i64>,
    pub expiries: Vec<(&'static str, Timestamp)>,
}

#[derive(Clone, PartialEq)]
struct Entry {
    uid: Option<String>,
    generation: Option<i64>,
    store: Result<Arc<Store>, Reason>,
}

/// The generation that the API server last gave for a cluster, and when that read began.
type LiveRead = Arc<Mutex<Option<(Instant, Option<i64>)>>>;

pub struct ClusterRegistry {
    signals: Arc<Signals>,
    by_cluster: RwLock<HashMap<ObjectKey, (Entry, ClusterMetrics, LiveRead)>>,
}

/// Notified when a cluster's entry changes. `None` stands for any cluster.
pub fn topic(cluster: Option<&ObjectKey>) -> Topic {
    Topic::new("registry", cluster)
}

impl ClusterRegistry {
    pub fn new(signals: Arc<Signals>) -> Self {
        Self { signals, by_cluster: RwLock::default() }
    }

    pub fn publish(
        &self,
        cluster: &EtcdCluster,
        store: Result<Arc<Store>, Reason>,
        metrics: ClusterMetrics,
    ) {
        let (key, metadata) = (ObjectKey::of(cluster), &cluster.metadata);
        let entry = Entry { uid: metadata.uid.clone(), generation: metadata.generation, store };
        let published = (entry.clone(), metrics, LiveRead::default());
        let earlier = self.by_cluster.write().insert(key.clone(), published);
        if earlier.is_none_or(|(earlier, ..)| earlier != entry) {
            self.notify(&key);
        }
    }

    pub fn withdraw(&self, cluster: &ObjectKey) {
        self.by_cluster.write().remove(cluster);
        self.notify(cluster);
    }

    pub fn notify(&self, cluster: &ObjectKey) {
        self.signals.notify(topic(Some(cluster)));
        self.signals.notify(topic(None));
    }

    /// Whether `cluster` is usable under its current spec.
    pub fn serves(&self, cluster: &EtcdCluster) -> bool {
        self.store(cluster).is_ok()
    }

    /// The store that the current spec of `cluster` leads to.
    pub fn store(&self, cluster: &EtcdCluster) -> Outcome<Arc<Store>> {
        let (key, entries) = (ObjectKey::of(cluster), self.by_cluster.read());
        let entry = entries.get(&key).map(|(entry, ..)| entry).filter(|entry| {
            entry.uid == cluster.metadata.uid && entry.generation == cluster.metadata.generation
        });
        let store = entry.ok_or(ReconcileError::Undecided)?.store.clone();
        store.map_err(|reason| not_ready(&key, reason))
    }

    /// The cluster's generation on the API server at some moment after `since`. All who were waiting
    /// by then share one read.
    pub async fn live_generation(
        &self,
        kube: &Kubernetes,
        cluster: &ObjectKey,
        since: Instant,
    ) -> Outcome<Option<i64>> {
        let shared = self.by_cluster.read().get(cluster).map(|(.., read)| Arc::clone(read));
        let mut latest = shared.ok_or(ReconcileError::Stale)?.lock_owned().await;
        if let Some((_, generation)) = latest.filter(|(began, _)| *began > since) {
            return Ok(generation);
        }
        let began = Instant::now();
        let live = kube.get_metadata::<EtcdCluster>(cluster).await?.ok_or(ReconcileError::Stale)?;
        Ok(latest.insert((began, live.generation)).1)
    }

    pub fn metrics(&self, cluster: &ObjectKey) -> Option<ClusterMetrics> {
        self.by_cluster.read().get(cluster).map(|(_, metrics, _)| metrics.clone())
    }

    /// The result may be from an earlier spec. A reconciler uses `Scope::store` instead.
    pub fn latest_store(&self, cluster: &ObjectKey) -> Option<Arc<Store>> {
        self.by_cluster.read().get(cluster)?.0.store.clone().ok()
    }

    /// Like [`ClusterRegistry::latest_store`], for all clusters in the order of their names.
    pub fn latest_stores(&self) -> Vec<Arc<Store>> {
        let entries = self.by_cluster.read();
        let mut stores: Vec<_> =
            entries.values().filter_map(|(entry, ..)| entry.store.clone().ok()).collect();
        stores.sort_by(|a, b| a.cluster.cmp(&b.cluster));
        stores
    }
}
