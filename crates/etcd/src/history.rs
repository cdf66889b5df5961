//! Watches every key of a store. Each revision then has an event, so a missing one shows.

use etcd_client::{KeyValue, WatchOptions, WatchStream};

use super::link::open_watch;
use super::scan::LARGEST_MESSAGE;
use super::{Connection, Error, Result};

pub struct History(WatchStream);

/// Changes in the order of their revisions. A delete has the version 0.
pub struct Changes {
    pub keys: Vec<KeyValue>,
    /// Whether the last revision may go on in the next message.
    pub is_fragment: bool,
}

impl Connection {
    /// Watches from `revision` on, that one included.
    pub async fn history(&self, revision: i64) -> Result<History> {
        let options = WatchOptions::new().with_fragment().with_all_keys();
        let options = options.with_start_revision(revision);
        let open = |etcd| open_watch(etcd, Vec::new(), options.clone(), LARGEST_MESSAGE);
        Ok(History(self.call(open).await?.0))
    }
}

impl History {
    /// Waits for the next message. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Changes> {
        let ended = |cause: &str| Error::Unreachable(format!("the watch ended: {cause}"));
        let response = self.0.message().await?.ok_or_else(|| ended("etcd closed it"))?;
        if response.compact_revision() > 0 {
            return Err(Error::Compacted);
        } else if response.canceled() {
            return Err(ended(response.cancel_reason()));
        }
        let is_fragment = response.0.fragment;
        let keys = response.0.events.into_iter().filter_map(|event| event.kv.map(KeyValue));
        Ok(Changes { keys: keys.collect(), is_fragment })
    }
}
