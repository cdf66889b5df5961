//! The stream to etcd of a client's watch stream. When it breaks, its watchers go on from where they were on another.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use tokio::time::{Instant, sleep, timeout};

use super::WatchStream;
use super::watchers::Watcher;
use crate::limits::memory::Reservation;
use crate::service::Caller;
use crate::upstream::{self, Link, Metering, Stream, Traffic};
use crate::wire::{self, NO_WATCH, WatchCancelRequest, WatchRequest, WatchResponse};
use crate::{Result, errors};

const SEND_TIMEOUT: Duration = Duration::from_secs(10);
const PROGRESS_WAIT: Duration = Duration::from_millis(300);
const REPLAY_POLL: Duration = Duration::from_millis(20);
const REOPEN_PAUSE: Duration = Duration::from_millis(50);
/// A stream that cannot be kept open for this long ends, so that its client learns of the outage.
const OUTAGE_LIMIT: Duration = Duration::from_secs(7);

/// The events of one area.
pub struct Feed {
    pub caller: Caller,
    /// Where they end, if the tenant has left it.
    pub fence: Option<i64>,
    pub upstream: Option<Upstream>,
    /// etcd's IDs of the watchers whose creation it has yet to answer, in order.
    pub creating: VecDeque<i64>,
    pub failing_since: Option<Instant>,
}

impl Feed {
    pub fn new(caller: Caller) -> Self {
        Self { caller, fence: None, upstream: None, creating: VecDeque::new(), failing_since: None }
    }

    fn create_request(&self, watcher: &Watcher) -> WatchRequest {
        let (keys, mut request) = (&self.caller.tenant.keys, watcher.request.clone());
        keys.range_in(&mut request.key, &mut request.range_end);
        request.start_revision = keys.revision_in(request.start_revision);
        WatchRequest::create(request)
    }
}

pub struct Upstream {
    link: Arc<Link>,
    token: Option<HeaderValue>,
    pub stream: Stream,
}

pub enum Received {
    Message(Bytes, Option<Reservation>),
    /// Why the stream to etcd has broken.
    Broken(tonic::Status),
    /// The tenant is no longer on that etcd.
    Left,
    /// History has stopped coming, perhaps because it is at its end.
    Silence,
}

impl WatchStream<'_> {
    /// Has etcd create these open watchers.
    pub(super) async fn start(&mut self, etcd_ids: Vec<i64>) -> Result<()> {
        if self.feed.upstream.is_none() {
            return self.open().await;
        }
        for etcd_id in etcd_ids {
            let Some(watcher) = self.watchers.open.get(&etcd_id) else { continue };
            self.feed.creating.push_back(etcd_id);
            self.send(&self.feed.create_request(watcher)).await?;
        }
        Ok(())
    }

    pub(super) async fn send(&mut self, request: &WatchRequest) -> Result<()> {
        let Some(Upstream { stream, .. }) = &mut self.feed.upstream else { return Ok(()) };
        stream.send(request);
        timeout(SEND_TIMEOUT, stream.wait_until_sent()).await.map_err(|_| errors::RECONNECT.into())
    }

    pub(super) async fn send_cancel(&mut self, watch_id: i64) -> Result<()> {
        let cancel_request = Some(WatchCancelRequest { watch_id });
        self.send(&WatchRequest { cancel_request, ..WatchRequest::default() }).await
    }

    /// Opens a stream to etcd, with every watcher at the revision that it has got to.
    pub(super) async fn open(&mut self) -> Result<()> {
        let feed = &mut self.feed;
        (feed.upstream, feed.creating) = (None, VecDeque::new());
        if self.watchers.open.is_empty() {
            return Ok(());
        }
        let check_gate =
            || if feed.fence.is_none() { feed.caller.gate().map(drop) } else { Ok(()) };
        check_gate()?;
        let link = feed.caller.backend.link().await?;
        // The wait for a link may have been that for an etcd that was rolled back.
        check_gate()?;
        let token = link.token();
        let mut stream = link.start(upstream::WATCH, Traffic::Watch, token.clone(), true)?;
        for (etcd_id, watcher) in &mut self.watchers.open {
            watcher.created_at = None;
            stream.send(&feed.create_request(watcher));
            feed.creating.push_back(*etcd_id);
        }
        feed.upstream = Some(Upstream { link, token, stream });
        Ok(())
    }

    /// Waits for etcd. It is cancel safe. Pass the result to [`WatchStream::handle`].
    pub async fn receive(&mut self) -> Received {
        let Feed { caller, fence, upstream: Some(Upstream { link, stream, .. }), .. } =
            &mut self.feed
        else {
            return std::future::pending().await;
        };
        // The wait may be long, and a huge reply needs all of the tenant's memory.
        drop(self.client.take_reserved());
        let budget = &caller.tenant.activity().replies;
        let metering = Metering { budget, on_length: &|_| (), part_pause: None };
        // A message that waits for memory would lose its place.
        let polls = fence.is_some() && !stream.is_within_message();
        tokio::select! {
            biased;
            next = stream.next(Some(metering)) => match next {
                Ok((message, reserved)) => Received::Message(message, reserved),
                Err(status) => Received::Broken(status),
            },
            () = link.closed.cancelled() => Received::Broken(errors::CONNECTION_LOST.into()),
            () = caller.left(), if fence.is_none() => Received::Left,
            () = async { Box::pin(sleep(REPLAY_POLL)).await }, if polls => Received::Silence,
        }
    }

    /// Moves the watchers to a new stream. etcd checks the token of a stream at each new watcher, so
    /// one that has expired needs that too.
    pub(super) async fn recover(&mut self, cause: &str) -> Result<()> {
        if self.feed.failing_since.get_or_insert_with(Instant::now).elapsed() > OUTAGE_LIMIT {
            return Err(errors::UNREACHABLE.into());
        }
        let Some(Upstream { link, token, .. }) = &self.feed.upstream else { return Ok(()) };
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
        if self.parked.is_some() {
            return Ok(());
        }
        self.send(&WatchRequest::progress()).await?;
        // Nothing is sent to the client meanwhile, so this stops at the first event.
        if let Ok(Received::Message(message, _)) = timeout(PROGRESS_WAIT, self.receive()).await {
            let response: WatchResponse = upstream::decode(message).await?;
            let revision = wire::revision(&response.header);
            if response.watch_id == NO_WATCH
                && !response.created
                && self.feed.caller.confirm_up_to(revision).await.is_ok()
            {
                self.progress(response, tells_client);
            }
        }
        Ok(())
    }
}
