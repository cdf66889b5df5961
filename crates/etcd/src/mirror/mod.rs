//! Keeps a copy of a tenant's keys on another etcd, or in another layout, while the tenant keeps writing.
//!
//! After any fault the caller starts over with `begin`, which writes only what differs.

mod apply;
mod compare;
mod cursor;
mod feed;
mod import;
mod layout;
mod leases;
mod raise;
mod seal;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use self::compare::{Comparison, Purpose};
use self::feed::Feed;
pub use self::layout::find_key_outside_prefix;
use self::layout::{Layout, Layouts};
use self::leases::Leases;
pub use self::leases::{find_lease_conflict, renew_leases, revoke_leases};
pub use self::raise::RAISE_LIMIT;
pub(crate) use self::writer::{MAX_TXN_BYTES, MAX_TXN_OPS};
pub use self::writer::{Write, Writer};
use super::record::{Record, RecordEntry};
use super::timeline::Timeline;
use super::{Connection, Error, Version};

/// A watch that delivers no event and no progress for this long is considered dead.
const WATCH_TIMEOUT: Duration = Duration::from_secs(15);
/// How seldom changes are copied while each round takes filler revisions.
const FILLER_INTERVAL: Duration = Duration::from_secs(3);
/// No watch reports the end of a lease that has no key, so the source is asked this often.
const LEASE_AUDIT_INTERVAL: Duration = Duration::from_secs(30);
/// A lag that is caught up sooner is not reported.
const NOTABLE_LAG: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Etcd(#[from] Error),
    #[error("the key {0} differs between source and target")]
    Mismatch(String),
    #[error("the lease {0:x} is in use on the target")]
    LeaseTaken(i64),
    #[error("the target refuses the key {key}, of {bytes} bytes")]
    Oversized { key: String, bytes: usize },
    #[error("the target is {0} revisions short, and gains too slowly")]
    GapTooLarge(i64),
    #[error("{0} more revisions would not fit on the target")]
    NoCapacityToRaise(i64),
    #[error("the copy would take the target too close to its quota")]
    NoCapacity,
    #[error("the target's revision is not far enough ahead")]
    NotAhead,
    #[error("a lease on the target ran out or is outdated")]
    LeaseLost,
    #[error("the key {0} lies outside the tenant's prefix")]
    OutsidePrefix(String),
    #[error("the source no longer has the revisions of the key {0}")]
    NoOrigin(String),
}

/// Where a cutover ends the copy.
pub struct Cutoff {
    /// The source's revision above which the tenant has no write.
    pub fence: i64,
    /// By how many revisions the target should be ahead of the source.
    pub headroom: i64,
    /// The source's name, if one gateway serves both sides.
    pub source_cluster: Option<String>,
}

type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub keys: i64,
    pub total_keys: i64,
    pub bytes: i64,
    pub lag: i64,
    /// The source revision to resume from. Resuming there replays every change since the copy began.
    pub resume_at: Option<i64>,
}

/// State that other tasks read while the mirror runs.
#[derive(Clone)]
pub struct Shared {
    pub progress: Arc<Mutex<Progress>>,
    /// The source's timeline. The mirror stops for good once it breaks.
    pub timeline: Arc<Timeline>,
    /// The oldest revision that the mirror still needs on each side. Compaction must not pass it.
    pub source_pin: Arc<AtomicI64>,
    pub target_pin: Arc<AtomicI64>,
}

pub struct Mirror {
    source: Arc<Connection>,
    source_version: Option<Version>,
    /// Whether the source is an etcd that is not ours.
    is_foreign: bool,
    layouts: Layouts,
    writer: Writer,
    leases: Leases,
    leases_synced: Instant,
    shared: Shared,
    feed: Option<Feed>,
    /// The target holds the source's state at this revision.
    applied: i64,
    /// How many of the applied revisions changed the prefix.
    own_revisions: i64,
}

impl Mirror {
    /// Writes succeed only while `record`, the tenant's record on the target, is unchanged.
    /// With `preserves_revisions`, no write gets a lower revision than it had on the source.
    pub fn new(
        (source, source_version, at_source): (&Connection, Option<Version>, &Record),
        target: (&Connection, RecordEntry),
        preserves_revisions: bool,
        shared: Shared,
    ) -> super::Result<Self> {
        Self::between(
            (source, source_version, Layout::of(at_source)),
            target,
            preserves_revisions,
            shared,
        )
    }

    fn between(
        (source, source_version, from): (&Connection, Option<Version>, Layout),
        (target, record): (&Connection, RecordEntry),
        preserves_revisions: bool,
        shared: Shared,
    ) -> super::Result<Self> {
        let (source, target) =
            (Arc::new(source.with_own_channels()?), Arc::new(target.with_own_channels()?));
        let to = Layout::of(record.record.as_ref().ok_or(Error::Raced)?);
        let layouts = Layouts { from, to };
        Ok(Self {
            leases: Leases::new(&source, &target, layouts.clone()),
            leases_synced: Instant::now(),
            writer: Writer::new(target, record, preserves_revisions, Arc::clone(&shared.progress)),
            source,
            source_version,
            is_foreign: false,
            layouts,
            shared,
            feed: None,
            applied: 0,
            own_revisions: 0,
        })
    }

    /// The tenant's record on the target. Rewrite it only through this entry.
    pub fn target_record(&mut self) -> &mut RecordEntry {
        &mut self.writer.record
    }

    fn is_in_place(&self) -> bool {
        self.writer.record.is_copy
    }

    /// The highest revision that the target has reported.
    pub fn target_revision(&self) -> i64 {
        self.writer.revision()
    }

    /// Makes the target equal to the source at one revision, and starts to watch from there.
    pub async fn begin(&mut self) -> Result<()> {
        self.feed = None;
        self.leases.forget_loss();
        self.writer.fence_earlier_writes().await?;
        let saved = self.shared.progress.lock().resume_at;
        let resume_at = Some(self.applied).filter(|applied| *applied > 0).or(saved);
        self.shared.source_pin.store(resume_at.unwrap_or(0), Ordering::Relaxed);
        self.shared.timeline.saw_revision(resume_at.unwrap_or(0));
        self.raise_target_revision(0).await?;
        self.applied = match resume_at {
            Some(revision) if self.source.has_revision(revision).await? => revision,
            _ => self.source.revision().await?,
        };
        // Copying from a wiped or restored source would overwrite what may be the last copy.
        self.confirm_source().await?;
        self.shared.source_pin.store(self.applied, Ordering::Relaxed);
        self.shared.progress.lock().resume_at = Some(self.applied);
        self.writer.raise_above(self.layouts.from.client_revision(self.applied)).await?;
        self.compare(Purpose::Copy).await?;
        let Layout { keys, area } = &self.layouts.from;
        let watched = area.as_ref().map_or_else(|| keys.clone(), |area| (&area.root()).into());
        self.feed =
            Some(Feed::open(&self.source, self.source_version, watched, self.applied).await?);
        Ok(())
    }

    async fn confirm_source(&self) -> Result<()> {
        let Self { source, shared, .. } = self;
        Ok(match self.is_foreign {
            true => source.confirm_foreign(&shared.timeline).await,
            false => source.confirm(&shared.timeline).await,
        }?)
    }

    /// Compares every key and value. Leased keys are fixed if needed. Any other difference is a fault.
    pub async fn verify(&mut self) -> Result<()> {
        self.catch_up().await?;
        for _ in 0..3 {
            if self.compare(Purpose::Verify).await? {
                return Ok(());
            }
        }
        Err(Fault::LeaseLost)
    }

    /// Returns whether the leased keys were already equal on both sides.
    async fn compare(&mut self, purpose: Purpose) -> Result<bool> {
        self.shared.target_pin.store(self.writer.revision(), Ordering::Relaxed);
        let comparison = Comparison {
            source: &self.source,
            layouts: &self.layouts,
            revision: self.applied,
            writer: &self.writer,
            leases: &self.leases,
            progress: &self.shared.progress,
            purpose,
        };
        let outcome = comparison.run().await;
        self.shared.target_pin.store(i64::MAX, Ordering::Relaxed);
        outcome
    }

    /// Applies changes as they arrive for `period`, and then catches up.
    pub async fn follow(&mut self, period: Duration) -> Result<()> {
        let end = Instant::now() + period;
        let offset = self.layouts.from.area.as_ref().map_or(0, |area| area.revision_offset);
        if self.is_in_place() && self.writer.preserves_revisions && offset > 0 {
            tokio::time::sleep(FILLER_INTERVAL).await;
        }
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.step(left, None).await?;
        }
        if self.leases_synced.elapsed() >= LEASE_AUDIT_INTERVAL {
            self.sync_leases().await?;
        }
        self.catch_up().await
    }

    /// Applies every change that the source has acknowledged by now.
    pub async fn catch_up(&mut self) -> Result<()> {
        let current = self.source.revision().await?;
        self.advance_to(current, None).await
    }

    /// Applies every change up to the fence, and makes the target ready for clients.
    /// It raises the target's revision only if that is the source's too.
    pub async fn drain(&mut self, cutoff: &Cutoff) -> Result<()> {
        self.advance_to(cutoff.fence, Some(cutoff.fence)).await?;
        let fence = self.layouts.from.client_revision(cutoff.fence);
        match self.layouts.to.area.clone() {
            Some(area) => self.seal(&area, cutoff).await?,
            None => self.writer.confirm_record().await?,
        }
        if self.is_in_place() {
            self.raise_in_place(fence, Some(cutoff.fence)).await?;
        // The source's other users go on writing, and may use up half of the headroom meanwhile.
        } else if self.writer.shortfall(fence.saturating_add(cutoff.headroom / 2)) > 0 {
            return Err(Fault::NotAhead);
        }
        self.leases.check_alive()
    }

    async fn advance_to(&mut self, goal: i64, fence: Option<i64>) -> Result<()> {
        let (mut measured, mut last_progress, mut lag) = (Instant::now(), Instant::now(), 0);
        let mut wait = Duration::from_millis(2);
        while self.applied < goal || self.feed.as_ref().is_some_and(|feed| feed.is_within_revision)
        {
            self.feed_mut()?.ask_for_progress().await?;
            let before = self.applied;
            if self.step(wait, fence).await? || self.applied > before {
                last_progress = Instant::now();
            } else if last_progress.elapsed() >= WATCH_TIMEOUT {
                return Err(Error::TimedOut.into());
            } else {
                wait = (wait * 2).min(Duration::from_millis(100));
                // A lagging member reports its old revision at once, so avoid a busy loop.
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            // Measure against the current revision, not `goal`, since the source may outrun the copy.
            if fence.is_none() && measured.elapsed() >= NOTABLE_LAG {
                lag = (self.source.revision().await? - self.applied).max(0);
                self.shared.progress.lock().lag = lag;
                measured = Instant::now();
            }
        }
        self.shared.progress.lock().lag = lag;
        Ok(())
    }

    /// Applies what the watch delivers within `wait`, and returns whether any key changed.
    async fn step(&mut self, wait: Duration, fence: Option<i64>) -> Result<bool> {
        self.leases.check_loss()?;
        let mut delivery = self.feed_mut()?.next(wait).await?;
        // Behind a gateway no client hears of a lease that ends under the fence, so it lives on.
        if self.layouts.from.area.is_some() && fence.is_some_and(|fence| delivery.end_at(fence)) {
            self.feed = None;
        }
        if let Some(last) = delivery.changes.last() {
            let last = self.layouts.from.client_revision(last.mod_revision());
            if self.is_in_place() {
                self.raise_in_place(last, fence).await?;
            } else if fence.is_none() {
                self.writer.raise_above(last).await?;
            } else if self.writer.shortfall(last) > 0 {
                return Err(Fault::NotAhead);
            }
        }
        let has_changes = !delivery.changes.is_empty();
        self.own_revisions +=
            delivery.changes.chunk_by(|a, b| a.mod_revision() == b.mod_revision()).count() as i64;
        let growth = self.apply(delivery.changes).await?;

        self.applied = self.applied.max(delivery.complete_through);
        self.shared.timeline.saw_revision(self.applied);
        self.shared.source_pin.store(self.applied, Ordering::Relaxed);
        if has_changes {
            let mut progress = self.shared.progress.lock();
            progress.keys += growth;
            progress.total_keys = progress.keys;
            progress.resume_at = Some(self.applied);
        }
        Ok(has_changes)
    }

    fn feed_mut(&mut self) -> Result<&mut Feed> {
        let ended = || Error::Unreachable("the watch has ended".to_owned());
        Ok(self.feed.as_mut().ok_or_else(ended)?)
    }

    /// A counter of the kind of revisions that the source will go on making after the move.
    pub fn foreign_revisions(&self) -> i64 {
        if self.is_in_place() { self.applied } else { self.applied - self.own_revisions }
    }

    /// Allows the source to be compacted. The copy may then have to start over.
    pub fn release_history(&self) {
        self.shared.source_pin.store(i64::MAX, Ordering::Relaxed);
    }

    /// Revokes the copies of leases that have ended on the source, and renews the others.
    pub async fn sync_leases(&mut self) -> Result<()> {
        self.leases.sync().await?;
        self.leases_synced = Instant::now();
        Ok(())
    }

    pub async fn renew_leases(&mut self) -> Result<()> {
        self.leases.renew_all().await
    }

    /// Stops the mirror, and revokes the leases that it granted on the target.
    pub async fn abort(self) {
        self.leases.revoke_all().await;
    }
}

/// A key, escaped and truncated for an error message.
pub fn printable(key: &[u8]) -> String {
    key[..key.len().min(200)].escape_ascii().to_string()
}
