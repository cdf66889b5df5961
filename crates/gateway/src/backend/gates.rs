//! Keeps a link to a member that answers, and the gates current on it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use etcd::gate::{GATES, REPLICAS, WATCHED};
use etcd::scan::Scan;
use etcd::{Endpoint, Prefix};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tonic::Status;

use super::{Backend, peers};
use crate::upstream::{self, Link, Stream, Traffic};
use crate::wire::{
    self, DELETE, RangeRequest, TxnRequest, TxnResponse, WatchCreateRequest, WatchRequest,
    WatchResponse, frame,
};
use crate::{Result, errors};

const HEARTBEAT: Duration = Duration::from_millis(500);
/// A member that is silent for this long is given up. Watches then move, and writes in flight go on.
const SILENCE: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub async fn follow(backend: Arc<Backend>) {
    // The revision up to which every change of a gate is known.
    let (mut synced, mut pause) = (0, FIRST_PAUSE);
    for turn in usize::from(rand::random::<u16>()).. {
        let connection = backend.connection();
        let endpoints = &connection.target.endpoints;
        let Err(error) = serve(&backend, &endpoints[turn % endpoints.len()], &mut synced).await;
        if let Some(link) = backend.link.send_replace(None) {
            link.closed.cancel();
            pause = FIRST_PAUSE;
        }
        let failure = Some(Err(error.message().to_owned()));
        if std::mem::replace(&mut *backend.attempt.lock(), failure).is_none_or(|it| it.is_ok()) {
            tracing::warn!(cluster = backend.name, error = error.message(), "Cannot use etcd");
        }
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

async fn serve(backend: &Backend, endpoint: &Endpoint, synced: &mut i64) -> Result<Infallible> {
    let highest = backend.highest.load(Ordering::Relaxed);
    let connected = timeout(CONNECT_TIMEOUT, connect(backend, endpoint)).await;
    let (link, revision) = connected.map_err(|_| silent(endpoint))??;
    list(backend, (revision, *synced), revision < highest).await?;
    *synced = revision;
    backend.highest.store(revision, Ordering::Relaxed);

    let mut stream = watch(&link, revision)?;
    let (mut heartbeat, mut heard) = (interval(HEARTBEAT), Instant::now());
    heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut unanswered = 0;
    loop {
        let message = tokio::select! {
            biased;
            message = stream.next(None) => message?.0,
            () = link.closed.cancelled() => return Err(errors::CONNECTION_LOST.into()),
            // Heartbeats are counted too, since it may be this process that stood still.
            _ = heartbeat.tick() => {
                unanswered += 1;
                if heard.elapsed() > SILENCE && HEARTBEAT * unanswered > SILENCE {
                    return Err(silent(endpoint));
                }
                stream.send(&WatchRequest::progress());
                continue;
            }
        };
        (heard, unanswered) = (Instant::now(), 0);
        let response: WatchResponse = upstream::decode(message).await?;
        if response.canceled {
            return Err(Status::unavailable(format!(
                "the watch of gates ended: {}",
                response.cancel_reason
            )));
        }
        if response.created {
            tracing::info!(cluster = backend.name, %endpoint, "Serving");
            *backend.attempt.lock() = Some(Ok(()));
            backend.link.send_replace(Some(Arc::clone(&link)));
        } else {
            apply(backend, &response, synced);
        }
    }
}

fn silent(endpoint: &Endpoint) -> Status {
    Status::unavailable(format!("{endpoint} does not answer"))
}

/// Returns the link, and a revision that no acknowledged write is above.
async fn connect(backend: &Backend, endpoint: &Endpoint) -> Result<(Arc<Link>, i64)> {
    let link = Link::open(endpoint, &backend.connection().target).await?;
    link.log_in(None).await?;
    let read = frame::encode(&TxnRequest::of([RangeRequest::of(WATCHED)])).into();
    let (reply, _) = link.call::<TxnResponse>((upstream::TXN, Traffic::Small), &read, None).await?;
    Ok((link, wire::revision(&reply.header)))
}

/// It starts at `revision`, and not after it: etcd ignores progress requests for a watch in the future.
fn watch(link: &Link, revision: i64) -> Result<Stream> {
    let RangeRequest { key, range_end, .. } = RangeRequest::under(&Prefix::folder(WATCHED));
    let create =
        WatchCreateRequest { key, range_end, start_revision: revision, ..Default::default() };
    let mut stream = link.start(upstream::WATCH, Traffic::Small, link.token(), true)?;
    stream.send(&WatchRequest::create(create));
    Ok(stream)
}

fn name_under<'a>(prefix: &str, key: &'a [u8]) -> Option<&'a str> {
    str::from_utf8(key).ok()?.strip_prefix(prefix)
}

async fn list(backend: &Backend, (revision, synced): (i64, i64), has_fallen: bool) -> Result<()> {
    let (connection, tenants) = (backend.connection(), &backend.tenants);
    let mut scan = Scan::of_small_values(&connection, &Prefix::folder(WATCHED), Some(revision));
    let (mut gates, mut reports) = (HashMap::new(), Vec::new());
    while let Some(page) = scan.next().await.map_err(|it| Status::unavailable(it.to_string()))? {
        for kv in page {
            if let Some(role) = name_under(GATES, kv.key()) {
                let gate = tenants.read(kv.key(), kv.value(), kv.mod_revision());
                gates.extend(gate.map(|gate| (role.to_owned(), gate)));
            } else if let Some(replica) = name_under(REPLICAS, kv.key()) {
                reports.push((replica.to_owned(), kv.value().to_vec()));
            }
        }
    }
    if has_fallen || gates.iter().any(|(role, gate)| tenants.contradicts(role, gate, synced)) {
        tracing::warn!(
            cluster = backend.name,
            "etcd has gone back in time; its tenants wait for the operator"
        );
        tenants.mark_rolled_back();
    }
    tenants.retain(|role| gates.contains_key(role));
    gates.into_iter().for_each(|(role, gate)| tenants.set(&role, Some(gate)));
    peers::forget_all(backend);
    reports.iter().for_each(|(replica, report)| peers::note(backend, replica, report));
    Ok(())
}

fn apply(backend: &Backend, response: &WatchResponse, synced: &mut i64) {
    let known = *synced;
    if response.events.is_empty() {
        *synced = known.max(wire::revision(&response.header));
    }
    for event in &response.events {
        let Some(kv) = event.kv.as_ref().filter(|kv| kv.mod_revision > known) else { continue };
        if let Some(role) = name_under(GATES, &kv.key) {
            let read = || backend.tenants.read(&kv.key, &kv.value, kv.mod_revision);
            backend.tenants.set(role, (event.kind != DELETE).then(read).flatten());
        } else if let Some(replica) = name_under(REPLICAS, &kv.key) {
            peers::note(backend, replica, &kv.value);
        }
        *synced = kv.mod_revision;
    }
    backend.saw_revision(*synced);
}
