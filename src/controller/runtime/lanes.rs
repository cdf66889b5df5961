//! Bounds the passes that run against one etcd, so that a frozen one holds up only its own tenants.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::api::ObjectKey;

/// Enough that some passes talk to Kubernetes while others wait for their turn in etcd.
const WIDTH: usize = 64;

#[derive(Default)]
pub struct Lanes(Mutex<HashMap<ObjectKey, Weak<Semaphore>>>);

impl Lanes {
    pub async fn enter(&self, cluster: ObjectKey) -> Option<OwnedSemaphorePermit> {
        self.lane(cluster).acquire_owned().await.ok()
    }

    fn lane(&self, cluster: ObjectKey) -> Arc<Semaphore> {
        let mut lanes = self.0.lock();
        lanes.get(&cluster).and_then(Weak::upgrade).unwrap_or_else(|| {
            let lane = Arc::new(Semaphore::new(WIDTH));
            lanes.retain(|_, lane| lane.strong_count() > 0);
            lanes.insert(cluster, Arc::downgrade(&lane));
            lane
        })
    }
}
