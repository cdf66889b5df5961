//! Which tenants may have a record in each etcd. It lets placement go on while an etcd is down.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use api::ObjectKey;
use parking_lot::Mutex;

/// By cluster: hashes from the last two listings of its records. One may have missed a record that was just written.
#[derive(Default)]
pub struct Residents(Mutex<HashMap<ObjectKey, Listings>>, RandomState);

#[derive(Default)]
struct Listings {
    is_listed: bool,
    latest: HashSet<u64>,
    earlier: HashSet<u64>,
}

impl Residents {
    pub fn set<'a>(&self, cluster: &ObjectKey, tenants: impl IntoIterator<Item = &'a ObjectKey>) {
        let listed = tenants.into_iter().map(|it| self.1.hash_one(it)).collect();
        let mut all = self.0.lock();
        let listings = all.entry(cluster.clone()).or_default();
        (listings.is_listed, listings.earlier) =
            (true, std::mem::replace(&mut listings.latest, listed));
    }

    /// For a tenant whose record may be newer than the last listing.
    pub fn add(&self, cluster: &ObjectKey, tenant: &ObjectKey) {
        self.0.lock().entry(cluster.clone()).or_default().latest.insert(self.1.hash_one(tenant));
    }

    pub fn forget(&self, cluster: &ObjectKey) {
        self.0.lock().remove(cluster);
    }

    pub fn may_have(&self, cluster: &ObjectKey, tenant: &ObjectKey) -> bool {
        let hash = self.1.hash_one(tenant);
        self.0.lock().get(cluster).is_none_or(|it| {
            !it.is_listed || it.latest.contains(&hash) || it.earlier.contains(&hash)
        })
    }
}
