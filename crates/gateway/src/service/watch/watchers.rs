//! The watchers of one client stream, and how far each has got. Pure.

use std::collections::{BTreeMap, HashMap};

use etcd::gate::{GRPC_OVERHEAD, MAX_REQUEST_BYTES};
use prost::Message;

use crate::clients::Counted;
use crate::wire::{WatchCreateRequest, WatchResponse};

/// The size at which etcd splits a response.
const FRAGMENT_BYTES: usize = MAX_REQUEST_BYTES + GRPC_OVERHEAD;

pub struct Watcher {
    /// The client's ID for it.
    pub id: i64,
    /// With the client's keys and revision. Its start revision moves on, so that it can be sent again on another stream.
    pub request: WatchCreateRequest,
    pub wants_fragments: bool,
    /// etcd's revision when it last created the watcher.
    pub created_at: Option<i64>,
    /// Whether the client has been told that it exists.
    pub is_announced: bool,
    pub _counted: Counted,
}

#[derive(Default)]
pub struct Watchers {
    /// By the ID that etcd knows. Such an ID is never used twice, so a late event finds no watcher.
    pub open: BTreeMap<i64, Box<Watcher>>,
    /// From the client's ID to etcd's. As in etcd, a compacted watcher keeps its ID until it is cancelled.
    ids: HashMap<i64, (i64, Option<Counted>)>,
    next_client_id: i64,
    last_etcd_id: i64,
}

impl Watchers {
    /// The ID for a new watcher, as etcd would choose it. `None` if `wanted` is taken.
    pub fn choose_id(&mut self, wanted: i64) -> Option<i64> {
        if wanted != 0 {
            return (!self.ids.contains_key(&wanted)).then_some(wanted);
        }
        while self.ids.contains_key(&self.next_client_id) {
            self.next_client_id += 1;
        }
        self.next_client_id += 1;
        Some(self.next_client_id - 1)
    }

    /// Returns the ID for etcd.
    pub fn add(&mut self, mut watcher: Watcher) -> i64 {
        self.last_etcd_id += 1;
        watcher.request.watch_id = self.last_etcd_id;
        self.ids.insert(watcher.id, (self.last_etcd_id, None));
        self.open.insert(self.last_etcd_id, Box::new(watcher));
        self.last_etcd_id
    }

    /// Ends a watcher that the client has yet to cancel.
    pub fn end(&mut self, etcd_id: i64) {
        if let Some(watcher) = self.open.remove(&etcd_id) {
            self.ids.insert(watcher.id, (etcd_id, Some(watcher._counted)));
        }
    }

    /// Returns etcd's ID, if the client had such a watcher.
    pub fn cancel(&mut self, id: i64) -> Option<i64> {
        let (etcd_id, _) = self.ids.remove(&id)?;
        self.open.remove(&etcd_id);
        Some(etcd_id)
    }

    /// Takes in that the whole stream has had every event up to etcd's `revision`, which is `shown` to clients.
    ///
    /// A report may be older than a watcher that is still catching up. One above the revision at
    /// which that was created cannot be.
    pub fn progress(&mut self, revision: i64, shown: i64) {
        let covered =
            self.open.values_mut().filter(|it| it.created_at.is_some_and(|at| at < revision));
        covered.for_each(|watcher| watcher.reached(shown));
    }
}

impl Watcher {
    pub fn starts_before(&self, revision: i64) -> bool {
        (1..revision).contains(&self.request.start_revision)
    }

    pub fn reached(&mut self, revision: i64) {
        self.request.start_revision = self.request.start_revision.max(revision + 1);
    }
}

/// Splits a large response, for a watcher that has asked for that.
pub fn fragments(mut response: WatchResponse) -> Vec<WatchResponse> {
    let events = std::mem::take(&mut response.events);
    let (mut parts, mut bytes) = (vec![response.clone()], response.encoded_len());
    for event in events {
        let size = event.encoded_len() + 1 + prost::length_delimiter_len(event.encoded_len());
        if let Some(full) =
            parts.last_mut().filter(|it| !it.events.is_empty() && bytes + size >= FRAGMENT_BYTES)
        {
            full.fragment = true;
            parts.push(response.clone());
            bytes = response.encoded_len();
        }
        bytes += size;
        parts.last_mut().into_iter().zip([event]).for_each(|(part, event)| part.events.push(event));
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clients::Gauge;

    #[test]
    fn progress_moves_no_watcher_that_may_be_younger_than_the_report() {
        let (mut watchers, gauge) = (Watchers::default(), Gauge::default());
        for created_at in [Some(9), Some(10), None] {
            let request = WatchCreateRequest { start_revision: 3, ..Default::default() };
            let (id, _counted) = (watchers.choose_id(0).unwrap(), gauge.add(1, 3).unwrap());
            watchers.add(Watcher {
                id,
                request,
                wants_fragments: false,
                created_at,
                is_announced: true,
                _counted,
            });
        }
        watchers.progress(10, 10);
        assert_eq!(
            Vec::from_iter(watchers.open.values().map(|it| it.request.start_revision)),
            [11, 3, 3]
        );
        watchers.end(1);
        assert_eq!((watchers.choose_id(2), gauge.get()), (None, 3));
        assert_eq!((watchers.cancel(0), watchers.cancel(0), gauge.get()), (Some(1), None, 2));
    }
}
