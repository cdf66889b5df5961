//! The objects of one kind, as the watch and the operator's own writes last showed them.

use std::collections::HashMap;
use std::sync::Arc;

use kube::ResourceExt;
use parking_lot::RwLock;

use super::signals::version_of;
use super::{Object, Waker, is_terminating};
use crate::api::ObjectKey;

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// It outlasts its object until the task has ended, so that a name never has two tasks.
struct Entry<K> {
    object: Option<Arc<K>>,
    waker: Arc<Waker>,
}

pub struct Cache<K>(RwLock<HashMap<ObjectKey, Entry<K>>>);

impl<K> Default for Cache<K> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

/// What one update did.
pub(super) struct Change<K> {
    pub old: Option<Arc<K>>,
    pub new: Option<Arc<K>>,
    /// Set when the name has no task yet.
    pub unattended: Option<Arc<Waker>>,
}

impl<K: Object> Cache<K> {
    pub fn get(&self, key: &ObjectKey) -> Option<Arc<K>> {
        self.0.read().get(key)?.object.clone()
    }

    /// Unless it is being deleted.
    pub fn live(&self, key: &ObjectKey) -> Option<Arc<K>> {
        self.get(key).filter(|object| !is_terminating(&**object))
    }

    pub fn select(&self, wanted: impl Fn(&K) -> bool) -> Vec<Arc<K>> {
        let entries = self.0.read();
        entries
            .values()
            .filter_map(|entry| entry.object.as_ref())
            .filter(|object| wanted(object))
            .cloned()
            .collect()
    }

    pub fn waker(&self, key: &ObjectKey) -> Option<Arc<Waker>> {
        self.0.read().get(key).map(|entry| Arc::clone(&entry.waker))
    }

    /// Takes the watch's word, unless a write of ours has shown a later state of the same object.
    pub(super) fn observe(
        &self,
        key: &ObjectKey,
        object: Option<K>,
        is_relist: bool,
    ) -> Option<Change<K>> {
        let mut entries = self.0.write();
        let new = object.map(slimmed);
        let Some(entry) = entries.get_mut(key) else {
            let waker = Arc::<Waker>::default();
            entries.insert(
                key.clone(),
                Entry { object: Some(new.clone()?), waker: Arc::clone(&waker) },
            );
            return Some(Change { old: None, new, unattended: Some(waker) });
        };
        // Versions go back when Kubernetes is restored from a backup, and then a list is the truth.
        if let (Some(old), Some(new)) = (&entry.object, &new)
            && old.uid() == new.uid()
            && (version_of(&**new) == version_of(&**old)
                || (version_of(&**new) < version_of(&**old) && !is_relist))
        {
            return None;
        }
        entry.waker.nudge();
        Some(Change {
            old: std::mem::replace(&mut entry.object, new.clone()),
            new,
            unattended: None,
        })
    }

    /// Takes the reply to a write of ours, and returns it as it is kept, with what it replaced.
    pub(super) fn wrote(&self, object: K) -> (Arc<K>, Option<Arc<K>>) {
        let new = slimmed(object);
        let mut entries = self.0.write();
        let kept = entries.get_mut(&ObjectKey::of(&*new)).and_then(|entry| entry.object.as_mut());
        let older =
            kept.filter(|old| old.uid() == new.uid() && version_of(&***old) < version_of(&*new));
        let replaced = older.map(|old| std::mem::replace(old, Arc::clone(&new)));
        (new, replaced)
    }

    /// Says whether the name's task may end.
    pub(super) fn vacate(&self, key: &ObjectKey) -> bool {
        let mut entries = self.0.write();
        let is_gone = entries.get(key).is_none_or(|entry| entry.object.is_none());
        if is_gone {
            entries.remove(key);
        }
        is_gone
    }
}

/// Cached objects are only ever patched, so what is dropped here is not lost.
fn slimmed<K: Object>(mut object: K) -> Arc<K> {
    let metadata = object.meta_mut();
    metadata.managed_fields = None;
    metadata.annotations.take_if(|annotations| {
        annotations.remove(LAST_APPLIED);
        annotations.is_empty()
    });
    Arc::new(object)
}
