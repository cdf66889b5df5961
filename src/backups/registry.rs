//! What each EtcdBackupStore leads to, and each cluster's recorder.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use api::{EtcdBackupStore, ObjectKey, Problem, Reason};
use backup::RecorderHandle;
use parking_lot::{Mutex, RwLock};

use crate::index::Index;
use crate::runtime::{Outcome, ReconcileError, Signals, Topic};

/// A store whose spec and Secrets are valid. It may still be down.
#[derive(Clone, PartialEq)]
pub struct OpenStore {
    pub store: backup::Store,
    /// Whether it is reached with the operator's own rights, and not with its namespace's.
    pub is_shared: bool,
    /// Whether a probe has passed with these settings. Only then is it safe to write to.
    pub is_probed: bool,
    /// Why the last probe failed.
    pub problem: Option<Problem>,
}

#[derive(Clone, PartialEq)]
struct Entry {
    uid: Option<String>,
    generation: Option<i64>,
    store: Result<OpenStore, Problem>,
}

pub struct BackupRegistry {
    signals: Arc<Signals>,
    stores: RwLock<HashMap<ObjectKey, Entry>>,
    recorders: RwLock<HashMap<ObjectKey, RecorderHandle>>,
    restore_locks: Mutex<HashMap<ObjectKey, Weak<tokio::sync::Mutex<()>>>>,
}

impl BackupRegistry {
    pub fn new(signals: Arc<Signals>) -> Self {
        Self {
            signals,
            stores: RwLock::default(),
            recorders: RwLock::default(),
            restore_locks: Mutex::default(),
        }
    }

    /// Notified when the entry of `store` changes.
    pub fn topic(store: &ObjectKey) -> Topic {
        Topic::new("backup store", Some(store))
    }

    pub fn publish(&self, object: &EtcdBackupStore, store: Result<OpenStore, Problem>) {
        let (key, metadata) = (ObjectKey::of(object), &object.metadata);
        let entry = Entry { uid: metadata.uid.clone(), generation: metadata.generation, store };
        if self.stores.write().insert(key.clone(), entry.clone()) != Some(entry) {
            self.signals.notify(Self::topic(&key));
        }
    }

    pub fn withdraw(&self, store: &ObjectKey) {
        self.stores.write().remove(store);
        self.signals.notify(Self::topic(store));
    }

    /// The store that the current spec of `key` leads to.
    pub fn store(&self, index: &Index, key: &ObjectKey) -> Outcome<OpenStore> {
        let waiting =
            |reason: Reason, message: String| ReconcileError::Waiting(reason.because(message));
        let object = index.backup_stores.live(key).ok_or_else(|| {
            waiting(
                Reason::StoreNotFound,
                format!("there is no EtcdBackupStore {key}; create it, or correct storeRef"),
            )
        })?;
        let entries = self.stores.read();
        let entry = entries.get(key).filter(|it| {
            it.uid == object.metadata.uid && it.generation == object.metadata.generation
        });
        let store = entry.ok_or(ReconcileError::Undecided)?.store.clone();
        store.map_err(|problem| ReconcileError::Waiting(Self::not_ready(key, &problem)))
    }

    pub fn not_ready(store: &ObjectKey, cause: &Problem) -> Problem {
        Reason::StoreNotReady.because(format!(
            "the EtcdBackupStore {store} is not Ready ({}); its status names the fix",
            cause.reason
        ))
    }

    pub fn set_recorder(&self, cluster: &ObjectKey, recorder: Option<RecorderHandle>) {
        match recorder {
            Some(recorder) => self.recorders.write().insert(cluster.clone(), recorder),
            None => self.recorders.write().remove(cluster),
        };
    }

    pub fn recorder(&self, cluster: &ObjectKey) -> Option<RecorderHandle> {
        self.recorders.read().get(cluster).cloned()
    }

    /// The restores of one cluster take turns, which bounds their memory and their load on etcd.
    pub fn restore_lock(&self, cluster: &ObjectKey) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.restore_locks.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(cluster).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(cluster.clone(), Arc::downgrade(&lock));
        lock
    }
}
