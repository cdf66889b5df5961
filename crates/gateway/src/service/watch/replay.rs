//! Takes watchers through the history of the areas that their tenant has left, oldest first.
//!
//! Meanwhile the stream takes no request and reports no progress, which would speak for all its watchers.

use std::collections::BTreeMap;

use super::WatchStream;
use super::feed::Feed;
use super::watchers::Watcher;
use crate::Result;
use crate::service::history::Past;
use crate::wire::{WatchRequest, WatchResponse};

type ByEtcdId = BTreeMap<i64, Box<Watcher>>;

/// What waits while history is read.
pub struct Parked {
    /// It is not read, so etcd keeps the events of its `watchers`.
    pub live: Feed,
    watchers: ByEtcdId,
    /// Those that are on no stream to etcd.
    pub waiting: ByEtcdId,
}

impl WatchStream<'_> {
    /// Follows the tenant, which has moved. Returns whether the stream to etcd is still the same.
    ///
    /// It is kept if possible, since only that can show that a quiet watcher has missed nothing.
    pub(super) async fn follow(&mut self) -> Result<bool> {
        let mut next = self.feed.caller.successor().await?;
        while let Err(status) = next.confirm().await {
            next = if next.has_missed(&status) {
                next.successor().await?
            } else {
                return Err(status);
            };
        }
        let fence = self.feed.caller.tenant.left_at().filter(|_| self.feed.upstream.is_some());
        let end = self.feed.caller.tenant.keys.revision_out(fence.unwrap_or(0));
        let is_kept = |it: &Watcher| {
            it.created_at.is_some() && it.created_at < fence && it.starts_before(end + 1)
        };
        let waiting = ByEtcdId::from_iter(self.watchers.open.extract_if(.., |_, it| !is_kept(it)));
        let others = Vec::from_iter(waiting.keys().copied());
        self.parked =
            Some(Box::new(Parked { live: Feed::new(next), watchers: ByEtcdId::new(), waiting }));
        self.feed.fence = fence;
        if self.watchers.open.is_empty() {
            return self.go_on().await.map(|()| false);
        }
        // One that starts in the future would keep etcd from reporting progress.
        for etcd_id in others {
            self.send_cancel(etcd_id).await?;
        }
        self.ask_if_replayed().await.map(|()| true)
    }

    /// Sets the live stream aside for a new watcher that starts before the last move.
    pub(super) async fn replay_for(&mut self, etcd_id: i64) -> Result<()> {
        let waiting = self.watchers.open.remove_entry(&etcd_id).into_iter().collect();
        self.feed.upstream.iter_mut().for_each(|it| it.stream.release_memory());
        let idle = Feed::new(self.feed.caller.duplicate());
        let (live, watchers) =
            (std::mem::replace(&mut self.feed, idle), std::mem::take(&mut self.watchers.open));
        self.parked = Some(Box::new(Parked { live, watchers, waiting }));
        self.go_on().await
    }

    /// etcd drops the request while a watcher lags, so it is repeated.
    pub(super) async fn ask_if_replayed(&mut self) -> Result<()> {
        if self.feed.creating.is_empty() {
            self.send(&WatchRequest::progress()).await
        } else {
            Ok(())
        }
    }

    /// Takes in that the open watchers have had every event up to the fence.
    pub(super) async fn replayed(&mut self, fence: i64) -> Result<()> {
        let end = self.feed.caller.tenant.keys.revision_out(fence);
        self.watchers.open.values_mut().for_each(|watcher| watcher.reached(end));
        self.go_on().await
    }

    /// Gives up on history that cannot be read. Its watchers are told to list again.
    pub(super) fn give_up(&mut self) {
        let end = self.feed.caller.tenant.keys.revision_out(self.feed.fence.unwrap_or(0));
        self.cancel_before(end);
    }

    fn cancel_before(&mut self, revision: i64) {
        let lost = self
            .watchers
            .open
            .iter()
            .filter(|(_, it)| it.starts_before(revision))
            .map(|(etcd_id, it)| (*etcd_id, it.id, it.is_announced));
        for (etcd_id, watch_id, is_announced) in Vec::from_iter(lost) {
            self.watchers.end(etcd_id);
            if !is_announced {
                self.respond(WatchResponse { watch_id, created: true, ..self.blank() });
            }
            self.respond_compacted(watch_id, revision);
        }
    }

    /// Opens the oldest history that a watcher still needs, or else goes back to the live stream.
    pub(super) async fn go_on(&mut self) -> Result<()> {
        while let Some(parked) = &mut self.parked {
            self.watchers.open.append(&mut parked.waiting);
            let live = parked.live.caller.duplicate();
            let (area, starts) = (&live.tenant.keys.area, self.watchers.open.values());
            let oldest = starts.map(|it| it.request.start_revision).filter(|it| *it > 0).min();
            match oldest {
                Some(oldest) if oldest < area.first_revision => {
                    self.cancel_before(area.first_revision)
                }
                Some(oldest) if oldest < area.since() => {
                    match live.past(&mut Vec::new(), oldest).await {
                        Ok(past) => {
                            if self.open_past(past).await.is_ok() {
                                return Ok(());
                            }
                            self.give_up();
                        }
                        Err(first) => self.cancel_before(first),
                    }
                }
                _ => break,
            }
        }
        let Some(mut parked) = self.parked.take() else { return Ok(()) };
        let new = Vec::from_iter(self.watchers.open.keys().copied());
        self.watchers.open.values_mut().for_each(|watcher| watcher.created_at = None);
        self.watchers.open.append(&mut parked.watchers);
        self.feed = parked.live;
        self.start(new).await?;
        // The etcd that was asked may have answered too late.
        if self.owes_progress { self.send(&WatchRequest::progress()).await } else { Ok(()) }
    }

    async fn open_past(&mut self, Past { caller, fence }: Past) -> Result<()> {
        let end = caller.tenant.keys.revision_out(fence);
        let later = self.watchers.open.extract_if(.., |_, it| !it.starts_before(end));
        let mut later = later.collect();
        self.parked.iter_mut().for_each(|parked| parked.waiting.append(&mut later));
        self.feed = Feed { fence: Some(fence), ..Feed::new(caller) };
        self.open().await
    }
}
