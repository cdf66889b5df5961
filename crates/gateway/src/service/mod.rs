//! etcd's calls, for one tenant. Each is a method of [`Caller`].

mod cluster;
mod election;
mod guard;
mod history;
mod kv;
mod lease;
mod moves;
mod origins;
mod quota;
mod watch;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use etcd::gate::{Credential, GateState};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

pub use self::watch::WatchStream;
use crate::backend::{Backend, Route};
use crate::limits::cost_of;
use crate::limits::memory::Reservation;
use crate::limits::queues::Kind;
use crate::limits::rate::Resource;
use crate::metrics::Throttle;
use crate::tenant::{Compaction, KnownGate, Tenant};
use crate::upstream::{self, Metering, Traffic};
use crate::wire::{self, Message, RangeRequest, TxnRequest, TxnResponse};
use crate::{Result, errors};

/// How long the watch of the gates may take to bring a change that a call has run into.
const GATE_LAG: Duration = Duration::from_secs(5);
/// What a compare over a range is taken to read.
const RANGE_COMPARE_BYTES: usize = 256 << 10;
/// A wait for a turn that is shorter than this is not reported as throttling.
const NOTABLE_WAIT: Duration = Duration::from_millis(1);

/// A client that has shown the credential of a tenant, for the time of one call or stream.
pub struct Caller {
    pub backend: Arc<Backend>,
    pub tenant: Arc<Tenant>,
    pub credential: Credential,
    /// The memory of etcd's last reply. It is held until the client has that reply.
    reserved: Mutex<Option<Reservation>>,
}

/// What a call is expected to cost etcd.
#[derive(Clone, Copy, Default)]
struct Work {
    writes: bool,
    written_bytes: usize,
    /// Whether it reads more than single keys.
    reads_range: bool,
    /// etcd reads such a range whole, and its reply does not show how large that was.
    compares_range: bool,
    /// Whether the gateway makes it for its own needs, so that no rate counts it.
    is_internal: bool,
    /// Whether it is part of granting a lease.
    is_grant: bool,
}

impl Work {
    const INTERNAL: Self = Self {
        writes: false,
        written_bytes: 0,
        reads_range: false,
        compares_range: false,
        is_internal: true,
        is_grant: false,
    };
    const WRITE: Self = Self { writes: true, is_internal: false, ..Self::INTERNAL };
    const GRANT: Self = Self { is_grant: true, ..Self::WRITE };

    fn kind(self) -> Kind {
        match self {
            Self { is_grant: true, .. } => Kind::Lease,
            Self { writes: true, .. } => Kind::Write,
            _ => Kind::Read,
        }
    }
}

impl Caller {
    pub fn new(backend: Arc<Backend>, tenant: Arc<Tenant>, credential: Credential) -> Self {
        Self { backend, tenant, credential, reserved: Mutex::default() }
    }

    pub fn duplicate(&self) -> Self {
        Self::new(Arc::clone(&self.backend), Arc::clone(&self.tenant), self.credential.clone())
    }

    pub fn take_reserved(&self) -> Option<Reservation> {
        self.reserved.lock().take()
    }

    /// The caller's credential as `known` has it, if it is still valid.
    fn credential_in<'a>(&self, known: &'a KnownGate) -> Option<&'a Credential> {
        let Credential { user, password, .. } = &self.credential;
        let own =
            known.gate.credentials.iter().find(|it| (&it.user, &it.password) == (user, password));
        own.filter(|it| it.until.is_none_or(|until| Timestamp::now() < until))
    }

    fn refusal(&self) -> tonic::Status {
        let has_token = self.credential.password.is_some();
        if has_token { errors::INVALID_TOKEN } else { errors::PERMISSION_DENIED }.into()
    }

    /// The gate as last heard of. Fails if the tenant is not here, or if it does not let this caller in.
    fn gate(&self) -> Result<Arc<KnownGate>> {
        let known = self.tenant.live_gate().ok_or(errors::MOVED)?;
        if self.credential_in(&known).is_some() { Ok(known) } else { Err(self.refusal()) }
    }

    async fn writable_gate(&self) -> Result<Arc<KnownGate>> {
        let mut known = self.unfenced_gate().await?;
        // A restore may have just ended.
        if known.gate.state != GateState::Open {
            Box::pin(self.confirm()).await?;
            known = self.unfenced_gate().await?;
        }
        if known.gate.state == GateState::Open {
            Ok(known)
        } else {
            Err(errors::PERMISSION_DENIED.into())
        }
    }

    /// Waits until the credential has been revoked, or until it has been replaced and only `remaining`
    /// of its grace period is left.
    pub async fn revoked(&self, remaining: f64) {
        let (mut gates, mut later, mut end) =
            (self.tenant.gate.subscribe(), None::<Box<Self>>, None);
        loop {
            let caller = later.as_deref().unwrap_or(self);
            let Some(known) = caller.tenant.live_gate() else {
                let Ok(next) = Box::pin(caller.successor()).await else { return };
                (gates, later) = (next.tenant.gate.subscribe(), Some(Box::new(next)));
                continue;
            };
            let Some(until) = self.credential_in(&known).map(|it| it.until) else { return };
            let left =
                until.and_then(|it| Duration::try_from(it.duration_since(Timestamp::now())).ok());
            end = until.and(
                end.or(Some(Instant::now() + left.unwrap_or_default().mul_f64(1.0 - remaining))),
            );
            match end {
                Some(end) if tokio::time::timeout_at(end, gates.changed()).await.is_err() => return,
                Some(_) => {}
                None => drop(gates.changed().await),
            }
        }
    }

    /// Reads the gate and the compaction revision from etcd. Afterwards both are known as they were
    /// at some moment after this was called. Returns etcd's revision at that moment, or a later one.
    ///
    /// It waits out a fence, since no client may see a revision above one that becomes final.
    async fn confirm(&self) -> Result<i64> {
        let (asked, activity) = (Instant::now(), self.tenant.activity());
        let mut last_began = activity.confirming.lock().await;
        if last_began.is_none_or(|began| began <= asked) {
            self.tenant.live_gate().ok_or(errors::MOVED)?;
            let began = Instant::now();
            let gate =
                RangeRequest { keys_only: true, ..RangeRequest::of(self.tenant.gate_key.clone()) };
            let read =
                TxnRequest::of([gate, RangeRequest::of(self.tenant.keys.area.compaction_key())]);
            let read = self.backend.call::<TxnResponse>(Route::read(upstream::TXN), &read);
            let (reply, _) = self.while_here(read).await?;
            let (mut gates, current) = (self.tenant.gate.subscribe(), reply.mod_revision(0));
            let has_arrived = gates.wait_for(|known| {
                known.as_ref().is_none_or(|it| current != 0 && it.revision >= current)
            });
            timeout(GATE_LAG, has_arrived).await.map(drop).map_err(|_| errors::UNREACHABLE)?;
            if let Some(kv) = reply.found(1) {
                let revision = str::from_utf8(&kv.value).ok().and_then(|it| it.parse().ok());
                *activity.compaction.lock() =
                    Compaction { revision: revision.unwrap_or(0), mod_revision: kv.mod_revision };
            } else {
                *activity.compaction.lock() = Compaction::NEVER;
            }
            self.unfenced_gate().await?;
            self.saw_open_gate(wire::revision(&reply.header));
            *last_began = Some(began);
        }
        self.gate().map(|_| activity.confirmed.load(Ordering::Relaxed))
    }

    /// No revision may reach a client unless its gate was there at it. Otherwise a client that has
    /// been locked out could see its keys being erased, or go on from a revision that is not its own.
    async fn confirm_up_to(&self, revision: i64) -> Result<()> {
        if self.tenant.activity().confirmed.load(Ordering::Relaxed) < revision {
            Box::pin(self.confirm()).await?;
        }
        self.gate().map(drop)
    }

    fn saw_open_gate(&self, revision: i64) {
        self.tenant.activity().confirmed.fetch_max(revision, Ordering::Relaxed);
        self.backend.saw_revision(revision);
    }

    /// The client's revision below which history is gone, as last heard of.
    fn floor(&self) -> i64 {
        self.tenant.keys.floor(self.tenant.activity().compaction.lock().revision)
    }

    /// Sends a request to etcd when it is the tenant's turn.
    async fn send<R: Message>(
        &self,
        path: &'static str,
        request: &impl prost::Message,
        work: Work,
    ) -> Result<R> {
        let (tenant, activity, asked) = (&self.tenant, self.tenant.activity(), Instant::now());
        drop(self.take_reserved());
        let unseen = if work.compares_range { RANGE_COMPARE_BYTES } else { 0 };
        let base = cost_of(work.written_bytes + unseen);
        let cost = if work.reads_range {
            base.max(activity.range_cost.load(Ordering::Relaxed))
        } else {
            base
        };
        let at_head = async {
            activity.replies.wait_for_room().await;
            if !work.is_internal {
                tenant.wait_for(Resource::Requests).await;
                tenant
                    .wait_for(if work.writes { Resource::WriteBytes } else { Resource::ReadBytes })
                    .await;
                tenant.spend(Resource::Requests, 1);
                tenant.spend(Resource::WriteBytes, work.written_bytes);
            }
        };
        let turn =
            self.backend.scheduler.admit(&activity.queues, (cost, work.kind()), at_head).await;
        let turn = turn.ok_or(errors::RECONNECT)?;
        if asked.elapsed() > NOTABLE_WAIT {
            activity.metrics.delayed(Throttle::Queue, asked.elapsed());
        }
        let traffic = if cost > cost_of(crate::limits::memory::SMALL) {
            Traffic::Bulk
        } else {
            Traffic::Small
        };
        let route = Route { path, traffic, is_idempotent: !work.writes };
        // The turn ends when etcd has done its work, however long the reply then waits for memory.
        let turn = Mutex::new(Some(turn));
        let finish = |bytes: usize| {
            if let Some(turn) = turn.lock().take() {
                turn.finish(base.max(cost_of(bytes)));
            }
        };
        let part_pause = (traffic == Traffic::Bulk)
            .then(|| self.backend.scheduler.part_pause(&activity.queues))
            .flatten();
        let metering = Metering { budget: &activity.replies, on_length: &finish, part_pause };
        let outcome = self.backend.call_for(Some((tenant, metering)), route, request).await;
        finish(0);
        let (reply, reserved) = outcome?;
        let bytes = reserved.as_ref().map_or(0, |it| it.bytes);
        if work.reads_range {
            // It falls slowly, so that small ranges in between do not hide large ones.
            let blend = |last: u32| Some(cost_of(bytes).max(last - last.div_ceil(4)));
            let _ = activity.range_cost.fetch_update(Ordering::Relaxed, Ordering::Relaxed, blend);
        }
        if !work.is_internal {
            tenant.spend(Resource::ReadBytes, bytes);
        }
        *self.reserved.lock() = reserved;
        Ok(reply)
    }

    /// Paces the requests on watch streams, which etcd takes without limit.
    async fn pace_watch_request(&self) {
        const PER_SECOND: u64 = 2000;
        let delay = {
            let (mut bucket, now) = (self.tenant.activity().watch_requests.lock(), Instant::now());
            bucket.take(1, PER_SECOND, now);
            bucket.delay(now)
        };
        if !delay.is_zero() {
            sleep(delay).await;
        }
    }
}
