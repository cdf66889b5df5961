//! What a replica knows and counts of one tenant. It lasts for as long as the gate names the same area.

use std::collections::HashMap;
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aws_lc_rs::digest;
use bytes::Bytes;
use etcd::gate::{Credential, Gate};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep};

use crate::keyspace::{KeySpace, NEVER_COMPACTED};
use crate::limits::memory::{Budget, Pools};
use crate::limits::queues::Queues;
use crate::limits::rate::{Bucket, Resource, Usage, share};
use crate::limits::space::Footprint;
use crate::metrics::{TenantMetrics, Throttle};
use crate::wire::ResponseHeader;
use crate::{Result, errors};

/// These bound a replica's memory, so they count for each replica.
const MAX_CALLS: usize = 4096;
const MAX_STREAMS: usize = 20_000;
const MAX_CONNECTIONS: usize = 2048;
const CONCURRENT_RENEWALS: usize = 64;

/// A gate, with its mod revision.
pub struct KnownGate {
    pub gate: Gate,
    pub revision: i64,
}

pub struct Tenant {
    pub role: String,
    pub gate_key: Bytes,
    pub keys: KeySpace,
    /// `None` for good once the gate is gone. Only the watch of the gates writes it.
    pub gate: watch::Sender<Option<Arc<KnownGate>>>,
    /// What each other replica uses, by its ID.
    pub peers: Mutex<HashMap<String, Usage>>,
    /// The cluster ID and the member ID that its clients see.
    ids: [u64; 2],
    pools: Pools,
    /// Most tenants of a large etcd are idle, or use another replica.
    activity: OnceLock<Box<Activity>>,
}

pub struct Activity {
    pub queues: Queues,
    pub requests: Budget,
    pub replies: Budget,
    pub calls: Gauge,
    pub streams: Gauge,
    pub connections: Gauge,
    pub watches: Gauge,
    pub renewals: Semaphore,
    pub metrics: TenantMetrics,
    /// One for each rate of [`Resource`].
    buckets: Mutex<[Bucket; 3]>,
    pub logins: Mutex<Bucket>,
    pub watch_requests: Mutex<Bucket>,
    /// What its last read of a range cost. The next one is expected to cost as much.
    pub range_cost: AtomicU32,
    pub footprint: Mutex<Footprint>,
    /// The highest of etcd's revisions at which the gate is known to have been there.
    pub confirmed: AtomicI64,
    /// When the last confirmation began.
    pub confirming: tokio::sync::Mutex<Option<Instant>>,
    pub compaction: Mutex<Compaction>,
    pub credit: Mutex<Credit>,
    pub recounting: tokio::sync::Mutex<Option<Measured>>,
    pub measuring: Arc<tokio::sync::Mutex<()>>,
    pub size: Mutex<Option<Measured>>,
    /// How many leases it may be granted before they are counted again.
    pub uncounted_leases: AtomicI64,
}

#[derive(Clone, Copy)]
pub struct Compaction {
    /// The client's revision that it last compacted at.
    pub revision: i64,
    /// That of the key that says so.
    pub mod_revision: i64,
}

impl Compaction {
    pub const NEVER: Self = Self { revision: NEVER_COMPACTED, mod_revision: 0 };
}

/// The bytes of the quota that this replica has drawn and not used. They count only in their epoch.
#[derive(Clone, Copy, Default)]
pub struct Credit {
    pub epoch: i64,
    pub bytes: u64,
}

/// A scan of the tenant's keys.
#[derive(Clone, Copy)]
pub struct Measured {
    pub bytes: i64,
    pub began: Instant,
    pub took: Duration,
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

#[derive(Clone, Copy)]
pub enum Open {
    Call,
    /// With the bytes that it holds. It counts once more for each KiB.
    Stream(usize),
    Connection,
}

impl Tenant {
    pub fn new(role: &str, known: KnownGate, pools: &Pools) -> Self {
        let digest = digest::digest(&digest::SHA256, role.as_bytes());
        let (ids, _) = digest.as_ref().as_chunks();
        Self {
            role: role.to_owned(),
            gate_key: Gate::key(role).into(),
            keys: KeySpace::new(known.gate.area.clone()),
            gate: watch::Sender::new(Some(Arc::new(known))),
            peers: Mutex::default(),
            ids: [0, 1].map(|index| u64::from_be_bytes(ids[index]) >> 1 | 1),
            pools: pools.clone(),
            activity: OnceLock::new(),
        }
    }

    pub fn known_gate(&self) -> Option<Arc<KnownGate>> {
        self.gate.borrow().clone()
    }

    pub fn credential(&self, user: &str) -> Option<Credential> {
        self.known_gate()?.gate.credentials.iter().find(|it| it.user == user).cloned()
    }

    /// The header for one of etcd's revisions.
    pub fn header(&self, revision: i64) -> Option<ResponseHeader> {
        let ([cluster_id, member_id], revision) = (self.ids, self.keys.revision_out(revision));
        Some(ResponseHeader { cluster_id, member_id, revision, raft_term: 1 })
    }

    pub fn member_id(&self) -> u64 {
        self.ids[1]
    }

    pub fn activity_if_any(&self) -> Option<&Activity> {
        self.activity.get().map(|activity| &**activity)
    }

    pub fn activity(&self) -> &Activity {
        self.activity.get_or_init(|| Box::new(Activity::new(&self.pools)))
    }

    pub fn open(&self, kind: Open) -> Result<Counted> {
        let activity = self.activity();
        let counted = match kind {
            Open::Call => activity.calls.add(1, MAX_CALLS),
            Open::Stream(bytes) => activity.streams.add(1 + (bytes >> 10), MAX_STREAMS),
            Open::Connection => activity.connections.add(1, MAX_CONNECTIONS),
        };
        counted.ok_or_else(|| activity.metrics.refuse(Throttle::Queue, errors::TOO_MANY_REQUESTS))
    }

    /// This replica's part of the tenant's limit, if it has one.
    pub fn share(&self, resource: Resource) -> Option<u64> {
        let limit = resource.limit(&self.gate.borrow().as_ref()?.gate.limits)?;
        Some(share(resource, limit, &Vec::from_iter(self.peers.lock().values().copied())))
    }

    pub fn spend(&self, resource: Resource, amount: usize) {
        if let Some(rate) = self.share(resource) {
            let bucket = &mut self.activity().buckets.lock()[resource as usize];
            bucket.take(amount as u64, rate, Instant::now());
        }
    }

    /// Waits until the tenant is within its rate again, or no longer has one.
    pub async fn wait_for(&self, resource: Resource) {
        const RECHECK: Duration = Duration::from_secs(1);
        let activity = self.activity();
        while self.share(resource).is_some() {
            let delay = activity.buckets.lock()[resource as usize].delay(Instant::now());
            if delay.is_zero() {
                break;
            }
            activity.metrics.delayed(Throttle::Rate, delay.min(RECHECK));
            sleep(delay.min(RECHECK)).await;
        }
    }

    /// What it has used in the `elapsed` time since the last call of this, if that is notable.
    pub fn take_usage(&self, elapsed: Duration) -> Option<Usage> {
        let activity = self.activity_if_any()?;
        let rate =
            |bucket: &mut Bucket| std::mem::take(&mut bucket.taken) as f64 / elapsed.as_secs_f64();
        let [requests, written, read] =
            activity.buckets.lock().each_mut().map(|it| rate(it) as u64);
        let usage = Usage([requests, written, read, activity.watches.get() as u64]);
        usage.notable(&self.known_gate()?.gate.limits)
    }
}

impl Activity {
    fn new(pools: &Pools) -> Self {
        Self {
            queues: Queues::default(),
            requests: Budget::new(&pools.requests),
            replies: Budget::new(&pools.replies),
            calls: Gauge::default(),
            streams: Gauge::default(),
            connections: Gauge::default(),
            watches: Gauge::default(),
            renewals: Semaphore::new(CONCURRENT_RENEWALS),
            metrics: TenantMetrics::default(),
            buckets: Mutex::default(),
            logins: Mutex::default(),
            watch_requests: Mutex::default(),
            // Until a range has been read, its size may be anything.
            range_cost: AtomicU32::new(64),
            footprint: Mutex::default(),
            confirmed: AtomicI64::new(0),
            confirming: tokio::sync::Mutex::default(),
            compaction: Mutex::new(Compaction::NEVER),
            credit: Mutex::default(),
            recounting: tokio::sync::Mutex::default(),
            measuring: Arc::default(),
            size: Mutex::default(),
            uncounted_leases: AtomicI64::new(0),
        }
    }
}

impl Measured {
    /// When to scan again, so that scanning takes one part in `rest + 1` of the time.
    pub fn next(self, rest: u32) -> Instant {
        self.began + self.took.max(Duration::from_millis(10)) * (rest + 1)
    }
}
