//! What a replica knows and counts of one tenant. It lasts for as long as the gate names the same area.

use std::collections::HashMap;
use std::sync::atomic::{AtomicI64, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aws_lc_rs::digest;
use bytes::Bytes;
use etcd::gate::{Credential, Gate, GateState};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep};

use crate::clients::{AllClients, Clients, Counted};
use crate::keyspace::{KeySpace, NEVER_COMPACTED};
use crate::limits::queues::Queues;
use crate::limits::rate::{Bucket, Resource, Usage, share};
use crate::limits::space::Footprint;
use crate::metrics::Throttle;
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
    /// When this replica heard of it.
    pub seen: Instant,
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
    /// The fence at which a move has taken the tenant to another etcd of this gateway, or 0.
    left_at: AtomicI64,
    clients: Arc<AllClients>,
    /// Most tenants of a large etcd are idle, or use another replica.
    activity: OnceLock<Box<Activity>>,
}

#[derive(derive_more::Deref)]
pub struct Activity {
    #[deref]
    clients: Arc<Clients>,
    pub queues: Queues,
    pub renewals: Semaphore,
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
    /// Held by the call that opens the gate.
    pub opening: tokio::sync::Mutex<()>,
    /// The area before the last move, once its history has been asked for.
    pub source: OnceLock<Arc<Tenant>>,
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

#[derive(Clone, Copy)]
pub enum Open {
    Call,
    /// With the bytes that it holds. It counts once more for each KiB.
    Stream(usize),
    Connection,
}

impl Tenant {
    pub fn new(role: &str, known: KnownGate, clients: &Arc<AllClients>) -> Self {
        let digest = digest::digest(&digest::SHA256, role.as_bytes());
        let (ids, _) = digest.as_ref().as_chunks();
        Self {
            role: role.to_owned(),
            gate_key: Gate::key(role).into(),
            keys: KeySpace::new(known.gate.area.clone()),
            left_at: AtomicI64::new(final_fence(&known.gate)),
            gate: watch::Sender::new(Some(Arc::new(known))),
            peers: Mutex::default(),
            ids: [0, 1].map(|index| u64::from_be_bytes(ids[index]) >> 1 | 1),
            clients: Arc::clone(clients),
            activity: OnceLock::new(),
        }
    }

    pub fn known_gate(&self) -> Option<Arc<KnownGate>> {
        self.gate.borrow().clone()
    }

    pub fn set_gate(&self, new: KnownGate) {
        // A fence that is only listed again has not become younger.
        if self.known_gate().is_none_or(|known| known.revision != new.revision) {
            self.left_at.fetch_max(final_fence(&new.gate), Ordering::Relaxed);
            self.gate.send_replace(Some(Arc::new(new)));
        }
    }

    /// The gate, if the tenant is stored here.
    pub fn live_gate(&self) -> Option<Arc<KnownGate>> {
        self.known_gate().filter(|known| known.gate.state.is_live() && self.left_at().is_none())
    }

    pub fn left_at(&self) -> Option<i64> {
        Some(self.left_at.load(Ordering::Relaxed)).filter(|fence| *fence > 0)
    }

    /// Takes in what the target's gate says, in case this etcd does not answer.
    pub fn mark_left(&self, fence: i64) {
        if self.left_at.swap(fence, Ordering::Relaxed) != fence {
            self.gate.send_modify(|_| {});
        }
    }

    /// It is higher for each later area of a tenant.
    pub fn order(&self) -> i64 {
        self.keys.area.since().max(self.keys.area.first_revision)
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
        self.activity.get_or_init(|| Box::new(Activity::new(self.clients.of(&self.role))))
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

fn final_fence(gate: &Gate) -> i64 {
    if let GateState::Moved { fence, same_gateway: true } = gate.state { fence } else { 0 }
}

impl Activity {
    fn new(clients: Arc<Clients>) -> Self {
        Self {
            clients,
            queues: Queues::default(),
            renewals: Semaphore::new(CONCURRENT_RENEWALS),
            opening: tokio::sync::Mutex::default(),
            source: OnceLock::new(),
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
