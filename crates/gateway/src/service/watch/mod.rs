//! The Watch service. Each client stream has one stream to etcd, and nothing is cached or merged.

mod feed;
mod replay;
mod watchers;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;

use self::feed::{Feed, Received};
use self::replay::Parked;
use self::watchers::{Watcher, Watchers, fragments};
use super::Caller;
use crate::limits::rate::Resource;
use crate::metrics::Throttle;
use crate::wire::{
    self, DELETE, Event, NO_WATCH, WatchCancelRequest, WatchCreateRequest, WatchRequest,
    WatchResponse,
};
use crate::{Result, errors, upstream};

/// The limit on each replica, for a tenant that has none of its own.
const DEFAULT_WATCHES: u64 = 20_000;
/// A watcher with long keys counts as several.
const BYTES_PER_WATCH: usize = 1 << 10;

pub struct WatchStream<'a> {
    /// It holds the memory of the responses. The tenant may have moved since.
    client: &'a Caller,
    /// The open ones are those of `feed`.
    watchers: Watchers,
    feed: Feed,
    /// Set while `feed` is history.
    parked: Option<Box<Parked>>,
    /// Whether the client waits for a progress report.
    owes_progress: bool,
    /// For the client, in order.
    pub responses: Vec<WatchResponse>,
}

impl<'a> WatchStream<'a> {
    pub fn new(client: &'a Caller) -> Self {
        let (watchers, parked, owes_progress, responses) = Default::default();
        Self {
            client,
            watchers,
            feed: Feed::new(client.duplicate()),
            parked,
            owes_progress,
            responses,
        }
    }

    /// Requests are answered in order, so the next one waits while etcd creates a watcher.
    pub fn takes_requests(&self) -> bool {
        self.feed.creating.is_empty() && self.parked.is_none()
    }

    /// The caller where the tenant was last known to be.
    fn live(&self) -> &Caller {
        &self.parked.as_ref().map_or(&self.feed, |parked| &parked.live).caller
    }

    /// Goes on after a failure that comes of a move.
    async fn mend(&mut self, mut outcome: Result<()>) -> Result<()> {
        while let Err(status) = outcome {
            outcome = match self.parked {
                Some(_) => {
                    self.give_up();
                    Box::pin(self.go_on()).await
                }
                None if self.feed.caller.has_missed(&status) => match Box::pin(self.follow()).await
                {
                    Err(status) if self.parked.is_none() && !errors::MOVED.is(&status) => {
                        return Err(errors::RECONNECT.into());
                    }
                    outcome => outcome.map(drop),
                },
                None => return Err(status),
            };
        }
        Ok(())
    }

    pub async fn request(&mut self, request: WatchRequest) -> Result<()> {
        self.client.pace_watch_request().await;
        if let Some(create) = request.create_request {
            let created = self.create(create).await;
            self.mend(created).await
        } else if let Some(WatchCancelRequest { watch_id }) = request.cancel_request {
            let Some(etcd_id) = self.watchers.cancel(watch_id) else { return Ok(()) };
            self.respond(WatchResponse { watch_id, canceled: true, ..self.blank() });
            self.send_cancel(etcd_id).await
        } else if request.progress_request.is_some() {
            self.owes_progress = self.feed.upstream.is_some();
            self.send(&WatchRequest::progress()).await
        } else {
            Ok(())
        }
    }

    fn blank(&self) -> WatchResponse {
        let tenant = &self.live().tenant;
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
        let start = request.start_revision;
        while start != 0 || self.live().tenant.activity().confirmed.load(Ordering::Relaxed) == 0 {
            match self.live().confirm().await {
                Ok(_) => break,
                // Following has confirmed the gate.
                Err(_) if self.parked.is_some() => break,
                failed => self.mend(failed.map(drop)).await?,
            }
        }
        let (tenant, floor) = (Arc::clone(&self.live().tenant), self.live().floor());
        let activity = tenant.activity();
        if request.key.is_empty() {
            request.key = Bytes::from_static(&[0]);
        }
        let is_empty = !matches!(*request.range_end, [] | [0]) && request.key >= request.range_end;
        let limit = tenant.share(Resource::Watches).unwrap_or(DEFAULT_WATCHES);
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
        let wants_fragments = std::mem::take(&mut request.fragment);
        let watcher = Watcher {
            id,
            request,
            wants_fragments,
            created_at: None,
            is_announced: false,
            _counted: counted,
        };
        let etcd_id = self.watchers.add(watcher);
        if start != 0 && start < floor {
            self.watchers.end(etcd_id);
            self.respond(WatchResponse { watch_id: id, created: true, ..self.blank() });
            self.respond_compacted(id, floor);
            return Ok(());
        }
        match &mut self.parked {
            Some(parked) => parked.waiting.extend(self.watchers.open.remove_entry(&etcd_id)),
            None if (1..tenant.keys.area.since()).contains(&start) => {
                Box::pin(self.replay_for(etcd_id)).await?
            }
            None => self.start(vec![etcd_id]).await?,
        }
        Ok(())
    }

    fn respond_compacted(&mut self, watch_id: i64, compact_revision: i64) {
        let header = self.client.tenant.header(0);
        self.respond(WatchResponse {
            header,
            watch_id,
            canceled: true,
            compact_revision,
            ..Default::default()
        });
    }

    pub async fn handle(&mut self, received: Received) -> Result<()> {
        let outcome = match received {
            Received::Message(message, reserved) => {
                *self.client.reserved.lock() = reserved;
                self.take_in(message).await
            }
            Received::Broken(status) if status.code() == tonic::Code::ResourceExhausted => {
                Err(status)
            }
            Received::Broken(status) => Box::pin(self.recover(status.message())).await,
            Received::Left => return self.mend(Err(errors::MOVED.into())).await,
            Received::Silence => Box::pin(self.ask_if_replayed()).await,
        };
        if outcome.is_err() {
            // A message of it may have been dropped.
            self.feed.upstream = None;
        }
        self.mend(outcome).await
    }

    async fn take_in(&mut self, message: Bytes) -> Result<()> {
        let bytes = message.len();
        let response: WatchResponse = upstream::decode(message).await?;
        if response.created && response.canceled {
            return Box::pin(self.recover(&response.cancel_reason)).await;
        }
        let revision = wire::revision(&response.header);
        // A put has passed the gate. A delete may be a lease's end, or the erasing of the tenant.
        let has_passed = response.canceled
            || (!response.events.is_empty() && response.events.iter().all(|it| it.kind != DELETE));
        if !has_passed && self.feed.fence.is_none() {
            match self.feed.caller.confirm_up_to(last_revision(&response)).await {
                Err(status) if self.feed.caller.has_missed(&status) => {
                    // The history may be far away, and needs the memory of this response.
                    drop(self.client.take_reserved());
                    if !Box::pin(self.follow()).await? {
                        return Ok(());
                    }
                }
                confirmed => confirmed?,
            }
        }
        match (response.watch_id, self.feed.fence) {
            _ if response.created => Box::pin(self.created(revision)).await,
            (NO_WATCH, Some(fence)) if revision >= fence => Box::pin(self.replayed(fence)).await,
            (NO_WATCH, Some(_)) => Ok(()),
            (NO_WATCH, None) => {
                self.progress(response, true);
                Ok(())
            }
            _ => self.deliver(response, bytes).await,
        }
    }

    fn progress(&mut self, report: WatchResponse, tells_client: bool) {
        let (tenant, revision) = (&self.feed.caller.tenant, wire::revision(&report.header));
        self.watchers.progress(revision, tenant.keys.revision_out(revision));
        // While watchers are being created again, etcd's report leaves some of them out.
        if tells_client
            && self.watchers.open.values().all(|it| it.created_at.is_some() || !it.is_announced)
        {
            self.responses.push(WatchResponse { header: tenant.header(revision), ..report });
            self.owes_progress = false;
        }
    }

    async fn created(&mut self, revision: i64) -> Result<()> {
        self.feed.failing_since = None;
        let etcd_id = self.feed.creating.pop_front().ok_or(errors::BAD_REPLY)?;
        let (tenant, blank) = (&self.feed.caller.tenant, self.blank());
        if let Some(watcher) = self.watchers.open.get_mut(&etcd_id) {
            watcher.created_at = Some(revision);
            if watcher.request.start_revision == 0 {
                watcher.reached(tenant.keys.revision_out(revision));
            }
            if !std::mem::replace(&mut watcher.is_announced, true) {
                let header =
                    if self.feed.fence.is_some() { blank.header } else { tenant.header(revision) };
                self.responses.push(WatchResponse {
                    header,
                    watch_id: watcher.id,
                    created: true,
                    ..Default::default()
                });
            }
        }
        if self.feed.fence.is_some() { self.ask_if_replayed().await } else { Ok(()) }
    }

    async fn deliver(&mut self, mut response: WatchResponse, bytes: usize) -> Result<()> {
        let (caller, etcd_id) = (&self.feed.caller, response.watch_id);
        let (tenant, activity, floor) =
            (&caller.tenant, caller.tenant.activity(), self.live().floor());
        let Some(watcher) = self.watchers.open.get_mut(&etcd_id) else { return Ok(()) };
        let id = watcher.id;
        if response.canceled {
            let compacted = response.compact_revision.min(self.feed.fence.unwrap_or(i64::MAX));
            let compacted = tenant.keys.revision_out(compacted);
            self.watchers.end(etcd_id);
            self.respond_compacted(id, compacted.max(floor));
            if self.parked.is_some() && self.watchers.open.is_empty() {
                return Box::pin(self.go_on()).await;
            }
            return Box::pin(self.send_cancel(etcd_id)).await;
        }
        if let Some(fence) = self.feed.fence {
            response
                .events
                .retain(|event| event.kv.as_ref().is_some_and(|kv| kv.mod_revision < fence));
            if response.events.is_empty() {
                return Ok(());
            }
        }
        let (reported, last) = (wire::revision(&response.header), last_revision(&response));
        let keys =
            response.events.iter_mut().flat_map(|it| it.kv.iter_mut().chain(&mut it.prev_kv));
        let inherited = Vec::from_iter(keys.filter_map(|kv| tenant.keys.kv_out(kv)));
        if !inherited.is_empty() {
            Box::pin(caller.show(inherited, last, false)).await?;
        }
        watcher.reached(tenant.keys.revision_out(last));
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
        let is_compacted =
            |it: &&mut Event| it.kv.as_ref().is_some_and(|kv| kv.mod_revision <= floor);
        response.events.iter_mut().filter(is_compacted).for_each(|event| event.prev_kv = None);
        match watcher.wants_fragments {
            true => self.responses.extend(fragments(response)),
            false => self.responses.push(response),
        }
        Ok(())
    }
}

/// That of its last event. The header's may be far ahead of what has been sent.
fn last_revision(response: &WatchResponse) -> i64 {
    let last = response.events.last().and_then(|it| it.kv.as_ref());
    last.map_or(wire::revision(&response.header), |kv| kv.mod_revision)
}
