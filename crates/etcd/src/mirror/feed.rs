//! Watches a prefix on the source, and tracks the revision up to which all changes have arrived.

use std::collections::HashSet;
use std::time::Duration;

use etcd_client::{KeyValue, WatchOptions, WatchResponse, WatchStream};
use futures::FutureExt;
use tokio::time::timeout;

use super::writer::Write;
use crate::link::open_watch;
use crate::scan::LARGEST_MESSAGE;
use crate::{Connection, Error, KeyRange, Result, Version, revision};

/// Before this release, a progress notification could overtake the events that it covered.
const RELIABLE_PROGRESS_SINCE: Version = Version::v3(5, 13);
const DELIVERY_BYTES: usize = 4 << 20;
/// Each change may need its own transaction, and progress is reported only between deliveries.
const DELIVERY_CHANGES: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// That of the key, and then that of its origin.
    pub writes: Vec<Write>,
    pub revision: i64,
    pub creates: bool,
}

#[derive(Default)]
pub struct Delivery {
    /// A delete has the version 0.
    pub changes: Vec<KeyValue>,
    pub complete_through: i64,
    bytes: usize,
}

impl Delivery {
    /// Drops the changes above `revision`, and returns whether there were any.
    pub fn end_at(&mut self, revision: i64) -> bool {
        let has_later = self.changes.last().is_some_and(|kv| kv.mod_revision() > revision);
        if has_later {
            self.changes.retain(|kv| kv.mod_revision() <= revision);
            self.complete_through = revision;
        }
        has_later
    }
}

pub struct Feed {
    stream: WatchStream,
    keys: KeyRange,
    after: i64,
    /// If false, it watches every key. Each revision then has an event, so no notification is needed.
    trusts_progress: bool,
    /// Whether some of a revision's changes have been delivered, and more are to come.
    pub is_within_revision: bool,
}

impl Feed {
    pub async fn open(
        source: &Connection,
        version: Option<Version>,
        keys: KeyRange,
        after: i64,
    ) -> Result<Self> {
        let trusts_progress = version >= Some(RELIABLE_PROGRESS_SINCE);
        let options = WatchOptions::new().with_fragment();
        let (key, options) = if trusts_progress {
            // etcd reports no progress on a watch that starts in the future.
            (keys.start.clone(), options.with_range(keys.end.clone()).with_start_revision(after))
        } else {
            (Vec::new(), options.with_all_keys().with_start_revision(after + 1))
        };
        let open = |etcd| open_watch(etcd, key.clone(), options.clone(), LARGEST_MESSAGE);
        let (stream, _) = source.call(open).await?;
        Ok(Self { stream, keys, after, trusts_progress, is_within_revision: false })
    }

    /// etcd drops the request while the watch lags, so it has to be repeated.
    pub async fn ask_for_progress(&mut self) -> Result<()> {
        if self.trusts_progress {
            // A full queue holds enough requests already.
            self.stream.request_progress().now_or_never().transpose()?;
        }
        Ok(())
    }

    /// Waits up to `wait` for a response, and adds any others that are already buffered.
    pub async fn next(&mut self, wait: Duration) -> Result<Delivery> {
        let mut delivery = Delivery::default();
        let mut message = timeout(wait, self.stream.message()).await.ok();
        while let Some(response) = message {
            let ended = || Error::Unreachable("the watch ended".to_owned());
            self.take(response?.ok_or_else(ended)?, &mut delivery)?;
            if delivery.bytes >= DELIVERY_BYTES || delivery.changes.len() >= DELIVERY_CHANGES {
                break;
            }
            message = self.stream.message().now_or_never();
        }
        Ok(delivery)
    }

    fn take(&mut self, response: WatchResponse, delivery: &mut Delivery) -> Result<()> {
        if response.compact_revision() > 0 {
            return Err(Error::Compacted);
        } else if response.canceled() {
            let reason = response.cancel_reason();
            return Err(Error::Unreachable(format!("the watch was cancelled: {reason}")));
        }
        // With events, the header's revision may be ahead of what has been sent.
        let through = match response.events().last().and_then(etcd_client::Event::kv) {
            Some(last) => last.mod_revision(),
            None if self.trusts_progress => revision(response.header()),
            None => 0,
        };
        self.is_within_revision = response.0.fragment;
        if !self.is_within_revision {
            delivery.complete_through = delivery.complete_through.max(through);
        }
        for event in response.0.events {
            let Some(kv) = event.kv.map(KeyValue) else { continue };
            delivery.bytes += kv.key().len() + kv.value().len();
            if kv.mod_revision() > self.after && self.keys.contains(kv.key()) {
                delivery.changes.push(kv);
            }
        }
        Ok(())
    }
}

/// Splits changes, in order, into batches that may each be one transaction.
///
/// A batch has no key twice, and creates no two leased keys from different revisions.
pub fn batches(changes: Vec<Change>) -> Vec<Vec<Write>> {
    let (mut batches, mut batch) = (Vec::new(), Vec::new());
    let mut keys: HashSet<Vec<u8>> = HashSet::new();
    let mut leased_creation: Option<i64> = None;
    for Change { writes, revision, creates } in changes {
        let Some(write) = writes.first() else { continue };
        let creation = (creates && write.lease().is_some()).then_some(revision);
        if keys.contains(write.key())
            || creation.zip(leased_creation).is_some_and(|(this, earlier)| this != earlier)
        {
            batches.push(std::mem::take(&mut batch));
            keys.clear();
            leased_creation = None;
        }
        keys.insert(write.key().to_vec());
        leased_creation = creation.or(leased_creation);
        batch.extend(writes);
    }
    batches.push(batch);
    batches
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn batches_keep_every_change_and_the_order_of_leased_keys(script in prop::collection::vec((0u8..6, 0i64..2, any::<bool>()), 0..40)) {
            let change = |(revision, (key, lease, creates)): (i64, (u8, i64, bool))| {
                Change { writes: vec![Write::Put { key: vec![key], value: vec![creates.into()], lease }], revision, creates }
            };
            let changes: Vec<Change> = (1..).zip(script).map(change).collect();
            let batches = batches(changes.clone());
            prop_assert_eq!(batches.concat(), changes.into_iter().flat_map(|change| change.writes).collect::<Vec<_>>());
            for batch in batches {
                prop_assert_eq!(batch.iter().map(Write::key).collect::<HashSet<_>>().len(), batch.len());
                let creations = batch.iter().filter(|write| matches!(write, Write::Put { value, lease: 1, .. } if value == &[1]));
                prop_assert!(creations.count() <= 1);
            }
        }
    }
}
