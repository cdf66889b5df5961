//! Detects that a store has been rolled back.
//!
//! A restored or cloned etcd keeps its store ID. So each stretch of unbroken history also has an ID,
//! the timeline, and a rollback starts a new one. The first timeline's ID is the store's.

use etcd_client::{Compare, CompareOp, TxnOp};
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use super::health::Position;
use super::health::Report;
pub use super::keys::Marker;
use super::keys::{TIMELINE_KEY, encode};
use super::scan::Scan;
use super::{Connection, Error, Prefix, Result};

/// The evidence of a rollback.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Evidence {
    #[error("its revision fell from {0} to {1}")]
    Revision(i64, i64),
    #[error("its raft log was started anew")]
    RaftLog,
    #[error("its data comes from another etcd cluster")]
    ClusterId,
    #[error("its timeline is not the one that was last seen")]
    Marker,
    #[error("the record of {0} is older than it was")]
    Record(String),
    #[error("its revision {0} is not the one that was backed up")]
    Backup(i64),
    #[error("a gateway has seen writes that it no longer has")]
    Gateway,
}

impl Report {
    /// The timeline ID that the store holds. It is absent until the store has an ID.
    pub fn timeline_id(&self) -> Option<&str> {
        self.marker.as_ref().map(|marker| marker.id.as_str()).or(self.store_id.as_deref())
    }

    /// `floor` must be a position that the store had reached before this report was requested.
    pub fn evidence_of_rollback(&self, timeline_id: &str, floor: Position) -> Option<Evidence> {
        let Position { revision, raft_index } = self.position;
        // Each revision takes a raft entry. A restore keeps or raises the revision, and drops the log.
        let has_too_few_entries = |marker: &Marker| {
            raft_index.saturating_sub(marker.raft_index) < revision.saturating_sub(marker.revision)
        };
        let marker = self.marker.as_ref();
        if revision < floor.revision {
            Some(Evidence::Revision(floor.revision, revision))
        } else if marker.is_some_and(|marker| marker.cluster_id != self.cluster_id_in_hex()) {
            Some(Evidence::ClusterId)
        } else if raft_index < floor.raft_index || marker.is_some_and(has_too_few_entries) {
            Some(Evidence::RaftLog)
        } else {
            (self.timeline_id() != Some(timeline_id)).then_some(Evidence::Marker)
        }
    }
}

/// One timeline of one store, and the furthest position seen on it. A rollback breaks it for good.
#[derive(Debug)]
pub struct Timeline {
    pub store_id: String,
    pub id: String,
    reached: Mutex<Position>,
    evidence: Mutex<Option<Evidence>>,
    on_break: Notify,
}

/// Equal only to itself.
impl PartialEq for Timeline {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Timeline {
    pub fn new(store_id: String, id: String, reached: Position) -> Self {
        let reached = Mutex::new(reached);
        Self { store_id, id, reached, evidence: Mutex::default(), on_break: Notify::new() }
    }

    pub fn reached(&self) -> Position {
        *self.reached.lock()
    }

    pub fn advance(&self, to: Position) {
        let mut reached = self.reached.lock();
        reached.revision = reached.revision.max(to.revision);
        reached.raft_index = reached.raft_index.max(to.raft_index);
    }

    pub fn saw_revision(&self, revision: i64) {
        self.advance(Position { revision, raft_index: 0 });
    }

    /// The evidence that broke the timeline, if it is broken.
    pub fn evidence(&self) -> Option<Evidence> {
        self.evidence.lock().clone()
    }

    /// Returns the error that calls on this timeline give from now on.
    pub fn mark_broken(&self, evidence: Evidence) -> Error {
        let mut first = self.evidence.lock();
        if first.is_none() {
            *first = Some(evidence);
            self.on_break.notify_one();
        }
        Error::WrongStore
    }

    /// Waits until the timeline breaks. Only one caller is woken, once.
    pub async fn broken(&self) {
        self.on_break.notified().await;
    }

    pub(super) fn check_unbroken(&self) -> Result<()> {
        self.evidence().map_or(Ok(()), |_| Err(Error::WrongStore))
    }
}

impl Connection {
    /// Checks that etcd is still on `timeline`. If it is, all earlier reads came from that timeline too.
    pub async fn confirm(&self, timeline: &Timeline) -> Result<()> {
        self.confirmed_revision(timeline).await.map(drop)
    }

    /// Like [`Connection::confirm`], and returns the current revision.
    pub async fn confirmed_revision(&self, timeline: &Timeline) -> Result<i64> {
        let floor = timeline.reached();
        let report = self.report().await?;
        if report.store_id.as_ref() != Some(&timeline.store_id) {
            return Err(Error::WrongStore);
        }
        if let Some(evidence) = report.evidence_of_rollback(&timeline.id, floor) {
            return Err(timeline.mark_broken(evidence));
        }
        timeline.advance(report.position);
        timeline.check_unbroken().map(|()| report.position.revision)
    }

    /// Whether the uncompacted history shows a put under `prefix` at `revision`.
    pub async fn has_put_at(&self, prefix: &Prefix, revision: i64) -> Result<bool> {
        if !self.has_revision(revision).await? {
            return Ok(false);
        }
        let mut scan = Scan::new(self, prefix, Some(revision));
        while let Some(batch) = scan.next().await? {
            if batch.iter().any(|kv| kv.mod_revision() == revision) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Puts the store on the timeline `id`, unless its marker has changed since `report`.
    pub async fn start_timeline(&self, report: &Report, id: &str) -> Result<()> {
        let marker = Marker {
            id: id.to_owned(),
            previous: report.timeline_id().filter(|old| *old != id).map(str::to_owned),
            cluster_id: report.cluster_id_in_hex(),
            raft_index: report.position.raft_index,
            revision: 0,
        };
        let replaced = report.marker.as_ref().map_or(0, |marker| marker.revision);
        let unchanged = Compare::mod_revision(TIMELINE_KEY, CompareOp::Equal, replaced);
        let put = TxnOp::put(TIMELINE_KEY, encode(marker)?, None);
        self.guarded(vec![unchanged], vec![put]).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::keys::decode;
    use crate::testing::report;

    #[test]
    fn the_stored_format_round_trips() {
        let stored = r#"{"version":1,"id":"b","previous":"a","clusterId":"07","raftIndex":9}"#;
        let marker: Marker = decode(b"key", stored.as_bytes()).unwrap();
        assert_eq!(encode(marker).unwrap(), stored.as_bytes());
    }

    proptest! {
        /// Each entry of the raft log is a write or not.
        #[test]
        fn detects_every_restore_and_nothing_else(
            entries in prop::collection::vec(any::<bool>(), 1..60),
            saved in any::<prop::sample::Index>(),
            bump in prop::sample::select(vec![0, 1000]),
            writes_since in 0i64..100,
        ) {
            let (mut floor, mut revisions) = (Position { revision: 5, raft_index: 20 }, Vec::new());
            for is_write in entries {
                let next = report(floor.revision + i64::from(is_write), floor.raft_index + 1);
                prop_assert_eq!(next.evidence_of_rollback("t", floor), None);
                floor = next.position;
                revisions.push(floor.revision);
            }
            let restored = report(saved.get(&revisions) + bump + writes_since, 4 + writes_since);
            for floor in [floor, Position::default()] {
                prop_assert!(restored.evidence_of_rollback("t", floor).is_some());
            }
        }
    }
}
