//! Tells the other replicas, through etcd, how much of their limits the tenants use here, and how
//! loaded this one is.
//!
//! A report lies under a lease, so that of a dead replica goes away. At rest there is none.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use etcd::gate::REPLICAS;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::{Backend, Route};
use crate::limits::load::{self, Load, Meter};
use crate::limits::rate::Usage;
use crate::wire::{
    HeaderOnly, LeaseGrantRequest, LeaseId, LeaseResponse, PutRequest, RangeRequest, TxnRequest,
};
use crate::{Result, upstream};

const INTERVAL: Duration = Duration::from_millis(500);
const TTL_SECONDS: i64 = 5;

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Report {
    load: Load,
    /// By role.
    tenants: BTreeMap<String, Usage>,
}

#[derive(Default)]
pub struct Loads {
    /// Of the other replicas, by their IDs.
    others: Mutex<HashMap<String, Load>>,
    /// Set while this replica is to read for their quiet tenants.
    read_interval: watch::Sender<Option<Duration>>,
}

pub fn forget_all(backend: &Backend) {
    backend.loads.others.lock().clear();
    backend.tenants.all().iter().for_each(|tenant| tenant.peers.lock().clear());
}

/// Replaces what is known of `replica`. A report that is empty, or cannot be read, claims nothing.
pub fn note(backend: &Backend, replica: &str, report: &[u8]) {
    if replica == backend.replica {
        return;
    }
    let Report { load, tenants } = serde_json::from_slice(report).unwrap_or_default();
    if load == Load::default() {
        backend.loads.others.lock().remove(replica);
    } else {
        backend.loads.others.lock().insert(replica.to_owned(), load);
    }
    for tenant in backend.tenants.all() {
        match tenants.get(&tenant.role) {
            Some(usage) => tenant.peers.lock().insert(replica.to_owned(), *usage),
            None => tenant.peers.lock().remove(replica),
        };
    }
}

pub async fn report(backend: Arc<Backend>) {
    let (mut sent, mut lease, mut counted_at) = (Report::default(), None, Instant::now());
    let mut meter = Meter::default();
    loop {
        sleep(INTERVAL).await;
        let elapsed = std::mem::replace(&mut counted_at, Instant::now()).elapsed();
        let tenants = backend.tenants.all();
        let used = tenants.iter().filter_map(|it| Some((it.take_usage(elapsed)?, it.role.clone())));
        let others = Vec::from_iter(backend.loads.others.lock().values().cloned());
        let active =
            tenants.iter().filter_map(|it| Some((&*it.role, &it.activity_if_any()?.queues)));
        active
            .clone()
            .for_each(|(role, it)| it.set_remote_events(load::remote_events(role, &others)));
        let seen = active.map(|(role, queues)| (role, queues.take_seen(counted_at)));
        let load = meter.update(seen, (elapsed, counted_at), &others);
        backend.loads.read_interval.send_replace(load.read_interval(&others));
        let report = Report { load, tenants: used.map(|(usage, role)| (role, usage)).collect() };
        if report == Report::default() && lease.is_none() {
            continue;
        }
        lease = publish(&backend, lease, &report, report != sent).await.ok().flatten();
        sent = report;
    }
}

/// Shows the scheduler what the quiet tenants of the other replicas suffer.
pub async fn time_reads(backend: Arc<Backend>) {
    let mut intervals = backend.loads.read_interval.subscribe();
    let read = TxnRequest::of([RangeRequest::of(REPLICAS)]);
    while let Ok(Some(interval)) = intervals.wait_for(Option::is_some).await.map(|it| *it) {
        let call = backend.call::<HeaderOnly>(Route::read(upstream::TXN), &read);
        tokio::join!(backend.scheduler.observe(async { call.await.is_ok() }), sleep(interval));
    }
}

/// Returns the lease that holds the report.
async fn publish(
    backend: &Backend,
    lease: Option<i64>,
    report: &Report,
    is_new: bool,
) -> Result<Option<i64>> {
    let id = match lease {
        Some(id) if *report == Report::default() => {
            let route = Route::write(upstream::LEASE_REVOKE);
            return backend.call::<HeaderOnly>(route, &LeaseId { id }).await.map(|_| None);
        }
        Some(id) => {
            let route = Route::read(upstream::LEASE_KEEP_ALIVE);
            let (renewed, _) = backend.call::<LeaseResponse>(route, &LeaseId { id }).await?;
            if renewed.ttl <= 0 || !is_new {
                return Ok(Some(id).filter(|_| renewed.ttl > 0));
            }
            id
        }
        None => {
            let (route, grant) = (
                Route::write(upstream::LEASE_GRANT),
                LeaseGrantRequest { ttl: TTL_SECONDS, id: 0 },
            );
            backend.call::<LeaseResponse>(route, &grant).await?.0.id
        }
    };
    let (key, value) = (format!("{REPLICAS}{}", backend.replica), serde_json::to_vec(report));
    let put = TxnRequest::of([PutRequest {
        lease: id,
        ..PutRequest::of(key, value.unwrap_or_default())
    }]);
    backend.call::<HeaderOnly>(Route::write(upstream::TXN), &put).await.map(|_| Some(id))
}
