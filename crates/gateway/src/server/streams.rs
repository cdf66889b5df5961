//! The calls that stream. Each ends when its credential is revoked, or its connection is drained.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesOrdered;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::incoming::Messages;
use super::outgoing::Sink;
use crate::service::{Caller, WatchStream};
use crate::wire::{LeaderRequest, LeaseId, LeaseResponse};
use crate::{Result, errors};

/// One client may renew thousands of leases on a stream.
const CONCURRENT_RENEWALS: usize = 32;
/// Lets the GOAWAY arrive first, so that the client opens its next stream on another connection.
const GOAWAY_LEAD: Duration = Duration::from_millis(50);

pub async fn watch(caller: &Caller, mut requests: Messages, sink: &Sink) -> Result<()> {
    let (mut stream, mut is_open) = (WatchStream::new(caller), true);
    let mut draining = std::pin::pin!(sink.connection.draining.cancelled());
    loop {
        let mut is_last = false;
        tokio::select! {
            received = stream.receive() => stream.handle(received).await?,
            request = requests.next(), if is_open && stream.takes_requests() => match request? {
                Some(request) => Box::pin(stream.request(request)).await?,
                None => is_open = false,
            },
            () = &mut draining => {
                Box::pin(stream.catch_up(true)).await?;
                is_last = true;
            }
        }
        for response in std::mem::take(&mut stream.responses) {
            sink.send(caller, response).await?;
        }
        drop(caller.take_reserved());
        if is_last {
            return Box::pin(reconnect()).await;
        }
    }
}

pub async fn keep_alive(caller: &Caller, mut requests: Messages, sink: &Sink) -> Result<()> {
    let (mut renewals, mut is_open) = (FuturesOrdered::new(), true);
    while is_open || !renewals.is_empty() {
        tokio::select! {
            request = requests.next::<LeaseId>(), if is_open && renewals.len() < CONCURRENT_RENEWALS => match request? {
                Some(lease) => renewals.push_back(renew(caller.duplicate(), lease)),
                None => is_open = false,
            },
            Some(renewed) = renewals.next() => sink.send(caller, renewed.map_err(|_| errors::RECONNECT)??).await?,
            () = sink.connection.draining.cancelled(), if renewals.is_empty() => return reconnect().await,
        }
    }
    Ok(())
}

/// A task of its own, since it takes locks that the tenant's other clients need while this one is slow.
fn renew(caller: Caller, lease: LeaseId) -> AbortOnDropHandle<Result<LeaseResponse>> {
    AbortOnDropHandle::new(tokio::spawn(async move { caller.lease_keep_alive(lease).await }))
}

pub async fn observe(caller: &Caller, mut requests: Messages, sink: &Sink) -> Result<()> {
    let request: LeaderRequest = requests.next().await?.unwrap_or_default();
    let observing = Box::pin(caller.observe(request, |leader| sink.send(caller, leader)));
    match sink.connection.draining.run_until_cancelled(observing).await {
        Some(outcome) => outcome,
        None => reconnect().await,
    }
}

async fn reconnect() -> Result<()> {
    sleep(GOAWAY_LEAD).await;
    Err(errors::RECONNECT.into())
}
