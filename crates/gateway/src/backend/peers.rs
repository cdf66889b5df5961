//! Tells the other replicas, through etcd, how much of their limits the tenants use here.
//!
//! A report lies under a lease, so that of a dead replica goes away. At rest there is none.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use etcd::gate::REPLICAS;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{Backend, Route};
use crate::limits::rate::Usage;
use crate::wire::{HeaderOnly, LeaseGrantRequest, LeaseId, LeaseResponse, PutRequest, TxnRequest};
use crate::{Result, upstream};

const INTERVAL: Duration = Duration::from_millis(500);
const TTL_SECONDS: i64 = 5;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Report {
    /// By role.
    tenants: BTreeMap<String, Usage>,
}

/// Replaces what is known of `replica`. A report that is empty, or cannot be read, claims nothing.
pub fn note(backend: &Backend, replica: &str, report: &[u8]) {
    if replica == backend.replica {
        return;
    }
    let Report { tenants } = serde_json::from_slice(report).unwrap_or_default();
    for tenant in backend.tenants.all() {
        match tenants.get(&tenant.role) {
            Some(usage) => tenant.peers.lock().insert(replica.to_owned(), *usage),
            None => tenant.peers.lock().remove(replica),
        };
    }
}

pub async fn report(backend: Arc<Backend>) {
    let (mut sent, mut lease, mut counted_at) = (Report::default(), None, Instant::now());
    loop {
        sleep(INTERVAL).await;
        let elapsed = std::mem::replace(&mut counted_at, Instant::now()).elapsed();
        let tenants = backend.tenants.all();
        let used = tenants.iter().filter_map(|it| Some((it.take_usage(elapsed)?, it.role.clone())));
        let report = Report { tenants: used.map(|(usage, role)| (role, usage)).collect() };
        if report.tenants.is_empty() && lease.is_none() {
            continue;
        }
        lease = publish(&backend, lease, &report, report != sent).await.ok().flatten();
        sent = report;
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
        Some(id) if report.tenants.is_empty() => {
            let route = Route::write(upstream::LEASE_REVOKE);
            return backend.call::<HeaderOnly>(route, &LeaseId { id }, None).await.map(|_| None);
        }
        Some(id) => {
            let route = Route::read(upstream::LEASE_KEEP_ALIVE);
            let (renewed, _) = backend.call::<LeaseResponse>(route, &LeaseId { id }, None).await?;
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
            backend.call::<LeaseResponse>(route, &grant, None).await?.0.id
        }
    };
    let (key, value) = (format!("{REPLICAS}{}", backend.replica), serde_json::to_vec(report));
    let put = TxnRequest::of([PutRequest {
        lease: id,
        ..PutRequest::of(key, value.unwrap_or_default())
    }]);
    backend.call::<HeaderOnly>(Route::write(upstream::TXN), &put, None).await.map(|_| Some(id))
}
