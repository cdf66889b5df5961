//! The Watch service. Each client stream has one stream to etcd, and nothing is cached or merged.
//!
//! When that stream breaks, its watchers go on from where they were on another.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use tokio::time::{Instant, sleep, timeout};

use super::Caller;
use super::watchers::{Watcher, Watchers, fragments};
use crate::limits::memory::Reservation;
use crate::limits::rate::Resource;
use crate::metrics::Throttle;
use crate::upstream::{self, Link, Metering, Stream, Traffic};
use crate::wire::{
    self, DELETE, Event, NO_WATCH, WatchCancelRequest, WatchCreateRequest, WatchRequest,
    WatchResponse,
};
use crate::{Result, errors};

/// The limit on each replica, for a tenant that has none of its own.
const DEFAULT_WATCHES: u64 = 20_000;
/// A watcher with long keys counts as several.
const BYTES_PER_WATCH: usize = 1 << 10;
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
const PROGRESS_WAIT: Duration = Duration::from_millis(300);
const REOPEN_PAUSE: Duration = Duration::from_millis(50);
/// A stream that cannot be kept open for this long ends, so that its client learns of the outage.
const OUTAGE_LIMIT: Duration = Duration::from_secs(7);

pub struct WatchStream<'a> {
    caller: &'a Caller,
    watchers: Watchers,
    upstream: Option<Upstream>,
    /// etcd's IDs of the watchers whose creation it has yet to answer, in order.
    creating: VecDeque<i64>,
    failing_since: Option<Instant>,
    /// For the client, in order.
    pub responses: Vec<WatchResponse>,
}

struct Upstream {
    link: Arc<Link>,
    token: Option<HeaderValue>,
    stream: Stream,
}

/// What etcd has sent, or why the stream to it has broken.
pub type Received = Result<(Bytes, Option<Reservation>)>;

impl<'a> WatchStream<'a> {
    pub fn new(caller: &'a Caller) -> Self {
        let (watchers, creating, responses) = Default::default();
        Self { caller, watchers, upstream: None, creating, failing_since: None, responses }
    }

    /// Requests are answered in order, so the next one waits while etcd creates a watcher.
    pub fn takes_requests(&self) -> bool {
        self.creating.is_empty()
    }

    pub async fn request(&mut self, request: WatchRequest) -> Result<()> {
        self.caller.pace_watch_request().await;
        if let Some(create) = request.create_request {
            self.create(create).await
        } else if let Some(WatchCancelRequest { watch_id }) = request.cancel_request {
            let Some(etcd_id) = self.watchers.cancel(watch_id) else { return Ok(()) };
            self.respond(WatchResponse { watch_id, canceled: true, ..self.blank() });
            self.send_cancel(etcd_id).await
        } else if request.progress_request.is_some() {
            self.send(&WatchRequest::progress()).await
        } else {
            Ok(())
        }
    }

    fn blank(&self) -> WatchResponse {
        let tenant = &self.caller.tenant;
        let header = tenant.header(tenant.activity().confirmed.load(Ordering::Relaxed));
        WatchResponse { header, ..WatchResponse::default() }
    }

    fn respond(&mut self, response: WatchResponse) {
        self.responses.push(response);
    }

    fn refuse(&mut self, reason: &str) {
        let (watch_id, cancel_reason) = (NO_WATCH, reason.to_owned());
        self.respond(WatchResponse {
            watch_id,
            created: true,
            canceled: true,
            cancel_reason,
            ..self.blank()
        });
    }

    async fn create(&mut self, mut request: WatchCreateRequest) -> Result<()> {
        let (caller, activity) = (self.caller, self.caller.tenant.activity());
        let (keys, start) = (&caller.tenant.keys, request.start_revision);
        if start != 0 || activity.confirmed.load(Ordering::Relaxed) == 0 {
            caller.confirm().await?;
        }
        if request.key.is_empty() {
            request.key = Bytes::from_static(&[0]);
        }
        let is_empty = !matches!(*request.range_end, [] | [0]) && request.key >= request.range_end;
        let limit = caller.tenant.share(Resource::Watches).unwrap_or(DEFAULT_WATCHES);
        let weight = 1
            + (request.key.len() + request.range_end.len() + request.filters.len())
                / BYTES_PER_WATCH;
        let counted = activity.watches.add(weight, usize::try_from(limit).unwrap_or(usize::MAX));
        let id = (start >= 0 && !is_empty && counted.is_some())
            .then(|| self.watchers.choose_id(request.watch_id));
        let (Some(Some(id)), Some(counted)) = (id, counted) else {
            self.refuse(match id {
                _ if start < 0 => errors::COMPACTED.1,
                _ if is_empty => "mvcc: watcher range is empty",
                Some(_) => "mvcc: duplicate watch ID provided on the WatchStream",
                None => {
                    activity.metrics.refuse(Throttle::Watches, errors::TOO_MANY_WATCHES);
                    errors::TOO_MANY_WATCHES.1
                }
            });
            return Ok(());
        };
        keys.range_in(&mut request.key, &mut request.range_end);
        request.start_revision = keys.revision_in(start);
        let wants_fragments = std::mem::take(&mut request.fragment);
        let watcher = Watcher {
            id,
            request,
            wants_fragments,
            created_at: None,
            is_announced: false,
            _counted: counted,
        };
        let (etcd_id, floor) = (self.watchers.add(watcher), caller.floor());
        if start != 0 && start < floor {
            self.watchers.end(etcd_id);
            self.respond(WatchResponse { watch_id: id, created: true, ..self.blank() });
            self.respond_compacted(id, floor);
            return Ok(());
        }
        match self.upstream.is_some() {
            true => self.send_create(etcd_id).await,
            false => self.open().await,
        }
    }

    fn respond_compacted(&mut self, watch_id: i64, compact_revision: i64) {
        let header = self.caller.tenant.header(0);
        self.respond(WatchResponse {
            header,
            watch_id,
            canceled: true,
            compact_revision,
            ..Default::default()
        });
    }

    async fn send(&mut self, request: &WatchRequest) -> Result<()> {
        let Some(Upstream { stream, .. }) = &mut self.upstream else { return Ok(()) };
        stream.send(request);
        timeout(SEND_TIMEOUT, stream.wait_until_sent()).await.map_err(|_| errors::RECONNECT.into())
    }

    async fn send_create(&mut self, etcd_id: i64) -> Result<()> {
        let Some(watcher) = self.watchers.open.get(&etcd_id) else { return Ok(()) };
        self.creating.push_back(etcd_id);
        self.send(&WatchRequest::create(watcher.request.clone())).await
    }

    async fn send_cancel(&mut self, watch_id: i64) -> Result<()> {
        let cancel_request = Some(WatchCancelRequest { watch_id });
        self.send(&WatchRequest { cancel_request, ..WatchRequest::default() }).await
    }

    /// Opens a stream to etcd, with every watcher at the revision that it has got to.
    async fn open(&mut self) -> Result<()> {
        (self.upstream, self.creating) = (None, VecDeque::new());
        if self.watchers.open.is_empty() {
            return Ok(());
        }
        let link = self.caller.backend.link().await?;
        // The wait for a link may have been that for an etcd that was rolled back.
        self.caller.gate()?;
        let token = link.token();
        let mut stream = link.start(upstream::WATCH, Traffic::Watch, token.clone(), true)?;
        for (etcd_id, watcher) in &mut self.watchers.open {
            watcher.created_at = None;
            stream.send(&WatchRequest::create(watcher.request.clone()));
            self.creating.push_back(*etcd_id);
        }
        self.upstream = Some(Upstream { link, token, stream });
        Ok(())
    }

    /// Waits for etcd. It is cancel safe. Pass the result to [`WatchStream::handle`].
    pub async fn receive(&mut self) -> Received {
        let Some(Upstream { link, stream, .. }) = &mut self.upstream else {
            return std::future::pending().await;
        };
        // The wait may be long, and a huge reply needs all of the tenant's memory.
        drop(self.caller.take_reserved());
        let budget = &self.caller.tenant.activity().replies;
        let metering = Metering { budget, on_length: &|_| (), part_pause: None };
        let next = link.closed.run_until_cancelled(stream.next(Some(metering))).await;
        next.unwrap_or(Err(errors::CONNECTION_LOST.into()))
    }

    pub async fn handle(&mut self, received: Received) -> Result<()> {
        let (message, reserved) = match received {
            Ok(received) => received,
            Err(status) if status.code() == tonic::Code::ResourceExhausted => return Err(status),
            Err(status) => return Box::pin(self.recover(status.message())).await,
        };
        *self.caller.reserved.lock() = reserved;
        let bytes = message.len();
        let response: WatchResponse = upstream::decode(message).await?;
        let revision = wire::revision(&response.header);
        match response {
            WatchResponse { created: true, canceled: true, .. } => {
                Box::pin(self.recover(&response.cancel_reason)).await
            }
            WatchResponse { created: true, .. } => Box::pin(self.created(revision)).await,
            WatchResponse { watch_id: NO_WATCH, .. } => {
                self.caller.confirm_up_to(revision).await?;
                self.watchers.progress(revision);
                // While watchers are being created again, etcd's report leaves some of them out.
                if self.watchers.open.values().all(|it| it.created_at.is_some() || !it.is_announced)
                {
                    self.respond(WatchResponse {
                        header: self.caller.tenant.header(revision),
                        ..response
                    });
                }
                Ok(())
            }
            _ => self.deliver(response, bytes).await,
        }
    }

    async fn created(&mut self, revision: i64) -> Result<()> {
        self.failing_since = None;
        self.caller.confirm_up_to(revision).await?;
        let watcher = self.creating.pop_front().and_then(|id| self.watchers.open.get_mut(&id));
        let watcher = watcher.ok_or(errors::BAD_REPLY)?;
        watcher.created_at = Some(revision);
        if watcher.request.start_revision == 0 {
            watcher.reached(revision);
        }
        if !std::mem::replace(&mut watcher.is_announced, true) {
            let (header, watch_id) = (self.caller.tenant.header(revision), watcher.id);
            self.respond(WatchResponse { header, watch_id, created: true, ..Default::default() });
        }
        Ok(())
    }

    async fn deliver(&mut self, mut response: WatchResponse, bytes: usize) -> Result<()> {
        let (caller, etcd_id) = (self.caller, response.watch_id);
        let (tenant, activity) = (&caller.tenant, caller.tenant.activity());
        let Some(watcher) = self.watchers.open.get_mut(&etcd_id) else { return Ok(()) };
        let id = watcher.id;
        if response.canceled {
            self.watchers.end(etcd_id);
            let compacted = tenant.keys.revision_out(response.compact_revision);
            self.respond_compacted(id, compacted.max(caller.floor()));
            return Box::pin(self.send_cancel(etcd_id)).await;
        }
        let reported = wire::revision(&response.header);
        let last = response
            .events
            .last()
            .and_then(|it| it.kv.as_ref())
            .map_or(reported, |kv| kv.mod_revision);
        // A put has passed the gate. A delete may be a lease's end, or the erasing of the tenant.
        if response.events.is_empty() || response.events.iter().any(|event| event.kind == DELETE) {
            caller.confirm_up_to(last).await?;
        }
        watcher.reached(last);
        caller.backend.saw_revision(last);
        // History and progress reports are not the effect of a write that is still to come.
        let is_new = !response.events.is_empty() && watcher.created_at < Some(last);
        let new_revision = is_new.then_some(last);
        caller.backend.scheduler.pace_response(&activity.queues, bytes, new_revision).await;
        if tenant.share(Resource::ReadBytes).is_some() {
            Box::pin(tenant.wait_for(Resource::ReadBytes)).await;
            tenant.spend(Resource::ReadBytes, bytes);
        }
        let shown = reported.min(activity.confirmed.load(Ordering::Relaxed)).max(last);
        (response.header, response.watch_id) = (tenant.header(shown), id);
        let keys =
            response.events.iter_mut().flat_map(|it| it.kv.iter_mut().chain(&mut it.prev_kv));
        keys.for_each(|kv| tenant.keys.kv_out(kv));
        let floor = caller.floor();
        let is_compacted =
            |it: &&mut Event| it.kv.as_ref().is_some_and(|kv| kv.mod_revision <= floor);
        response.events.iter_mut().filter(is_compacted).for_each(|event| event.prev_kv = None);
        match watcher.wants_fragments {
            true => self.responses.extend(fragments(response)),
            false => self.responses.push(response),
        }
        Ok(())
    }

    /// Moves the watchers to a new stream. etcd checks the token of a stream at each new watcher, so
    /// one that has expired needs that too.
    async fn recover(&mut self, cause: &str) -> Result<()> {
        if self.failing_since.get_or_insert_with(Instant::now).elapsed() > OUTAGE_LIMIT {
            return Err(errors::UNREACHABLE.into());
        }
        let Some(Upstream { link, token, .. }) = &self.upstream else { return Ok(()) };
        if link.renew(token.as_ref(), cause).await? {
            self.catch_up(false).await?;
        } else {
            sleep(REOPEN_PAUSE).await;
        }
        self.open().await
    }

    /// Asks how far the stream has got, so that a quiet watcher does not go on from a revision that
    /// has been compacted since. With `tells_client`, it is the client that will go on.
    pub async fn catch_up(&mut self, tells_client: bool) -> Result<()> {
        self.send(&WatchRequest::progress()).await?;
        let deadline = Instant::now() + PROGRESS_WAIT;
        // Nothing is sent to the client meanwhile, so this stops at the first event.
        if let Ok(Ok((message, _))) = tokio::time::timeout_at(deadline, self.receive()).await {
            let response: WatchResponse = upstream::decode(message).await?;
            let revision = wire::revision(&response.header);
            let is_whole =
                self.watchers.open.values().all(|it| it.created_at.is_some() || !it.is_announced);
            if response.watch_id == NO_WATCH && !response.created && is_whole {
                self.caller.confirm_up_to(revision).await?;
                self.watchers.progress(revision);
                let header = self.caller.tenant.header(revision);
                self.responses.extend(tells_client.then_some(WatchResponse { header, ..response }));
            }
        }
        Ok(())
    }
}
