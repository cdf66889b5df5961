//! What a replica counts of one tenant's clients. It goes with them when the tenant moves.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::limits::memory::{Budget, Pools};
use crate::metrics::TenantMetrics;

pub struct Clients {
    pub requests: Budget,
    pub replies: Budget,
    pub calls: Gauge,
    pub streams: Gauge,
    pub connections: Gauge,
    pub watches: Gauge,
    pub metrics: TenantMetrics,
}

#[derive(Default)]
pub struct AllClients {
    pools: Pools,
    by_role: Mutex<HashMap<String, Weak<Clients>>>,
}

impl AllClients {
    pub fn of(&self, role: &str) -> Arc<Clients> {
        let mut by_role = self.by_role.lock();
        if let Some(clients) = by_role.get(role).and_then(Weak::upgrade) {
            return clients;
        }
        if by_role.len() == by_role.capacity() {
            by_role.retain(|_, it| it.strong_count() > 0);
        }
        let (calls, streams, connections, watches, metrics) = Default::default();
        let (requests, replies) =
            (Budget::new(&self.pools.requests), Budget::new(&self.pools.replies));
        let clients =
            Arc::new(Clients { requests, replies, calls, streams, connections, watches, metrics });
        by_role.insert(role.to_owned(), Arc::downgrade(&clients));
        clients
    }
}

/// Counts what is open, up to a limit.
#[derive(Default)]
pub struct Gauge(Arc<AtomicUsize>);

/// Counts until it is dropped.
pub struct Counted(Arc<AtomicUsize>, usize);

impl Gauge {
    pub fn add(&self, amount: usize, limit: usize) -> Option<Counted> {
        let raise = |count: usize| Some(count + amount).filter(|count| *count <= limit);
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, raise).ok()?;
        Some(Counted(Arc::clone(&self.0), amount))
    }

    pub fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}
