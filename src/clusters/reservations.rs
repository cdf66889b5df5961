//! The places on clusters that are promised to tenants, and that no cached object shows yet.

use std::collections::HashMap;

use api::ObjectKey;
use parking_lot::{Mutex, MutexGuard};

use crate::runtime::Topic;

/// From each tenant to its cluster.
#[derive(Default)]
pub struct Reservations(Mutex<HashMap<ObjectKey, ObjectKey>>);

impl Reservations {
    /// Notified when a cluster may have got room.
    pub fn topic() -> Topic {
        Topic::new("placement", None)
    }

    pub fn lock(&self) -> MutexGuard<'_, HashMap<ObjectKey, ObjectKey>> {
        self.0.lock()
    }

    /// Call it once the cache shows where the tenant goes, or that it goes nowhere. Returns what was promised.
    pub fn release(&self, tenant: &ObjectKey) -> Option<ObjectKey> {
        self.lock().remove(tenant)
    }
}
