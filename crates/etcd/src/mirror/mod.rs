//! Keeps a copy of one prefix on another etcd, while its tenant keeps writing.
//!
//! After any fault the caller starts over with `begin`, which writes only what differs.

mod compare;
mod feed;
mod leases;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use self::compare::{Comparison, Purpose};
use self::feed::Feed;
use self::leases::Leases;
pub use self::leases::{find_lease_conflict, renew_leases, revoke_leases};
pub(crate) use self::writer::{MAX_TXN_BYTES, MAX_TXN_OPS};
pub use self::writer::{Write, Writer};
use super::record::RecordEntry;
use super::timeline::Timeline;
use super::{Connection, Error, Prefix, Version};

/// A watch that delivers no event and no progress for this long is considered dead.
const WATCH_TIMEOUT: Duration = Duration::from_secs(15);
/// A lag that is caught up sooner is not reported.
const NOTABLE_LAG: Duration = Duration::from_millis(500);
/// The longest that raising the target's revision may be expected to take.
pub const RAISE_LIMIT: Duration = Duration::from_secs(600);
/// A raise is given up once it is projected to take this many times `RAISE_LIMIT`.
const RAISE_TOLERANCE: f64 = 1.5;
/// The most revisions that one round of a raise adds.
const RAISE_STEP: i64 = 20_000;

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
    prefix: Prefix,
    writer: Writer,
    leases: Leases,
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
        (source, source_version): (&Connection, Option<Version>),
        (target, record): (&Connection, RecordEntry),
        prefix: Prefix,
        preserves_revisions: bool,
        shared: Shared,
    ) -> super::Result<Self> {
        let (source, target) =
            (Arc::new(source.with_own_channels()?), Arc::new(target.with_own_channels()?));
        Ok(Self {
            leases: Leases::new(&source, &target, &prefix),
            writer: Writer::new(target, record, preserves_revisions, Arc::clone(&shared.progress)),
            source,
            source_version,
            prefix,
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
        self.source.confirm(&self.shared.timeline).await?;
        self.shared.source_pin.store(self.applied, Ordering::Relaxed);
        self.shared.progress.lock().resume_at = Some(self.applied);
        self.writer.raise_above(self.applied).await?;
        self.compare(Purpose::Copy).await?;
        self.feed =
            Some(Feed::open(&self.source, self.source_version, &self.prefix, self.applied).await?);
        Ok(())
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
            prefix: &self.prefix,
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
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.step(left, true).await?;
        }
        self.catch_up().await
    }

    /// Applies every change that the source has acknowledged by now.
    pub async fn catch_up(&mut self) -> Result<()> {
        let current = self.source.revision().await?;
        self.advance_to(current, true).await
    }

    /// Applies every change up to `fence`, and checks that the target is ready for clients.
    /// It never raises the target's revision.
    pub async fn drain(&mut self, fence: i64, headroom: i64) -> Result<()> {
        self.advance_to(fence, false).await?;
        self.writer.confirm_record().await?;
        if self.writer.shortfall(fence.saturating_add(headroom)) > 0 {
            return Err(Fault::NotAhead);
        }
        self.leases.check_alive()
    }

    async fn advance_to(&mut self, goal: i64, may_raise: bool) -> Result<()> {
        let (mut measured, mut last_progress, mut lag) = (Instant::now(), Instant::now(), 0);
        let mut wait = Duration::from_millis(2);
        while self.applied < goal || self.feed.as_ref().is_some_and(|feed| feed.is_within_revision)
        {
            self.feed_mut()?.ask_for_progress().await?;
            let before = self.applied;
            if self.step(wait, may_raise).await? || self.applied > before {
                last_progress = Instant::now();
            } else if last_progress.elapsed() >= WATCH_TIMEOUT {
                return Err(Error::TimedOut.into());
            } else {
                wait = (wait * 2).min(Duration::from_millis(100));
                // A lagging member reports its old revision at once, so avoid a busy loop.
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            // Measure against the current revision, not `goal`, since the source may outrun the copy.
            if may_raise && measured.elapsed() >= NOTABLE_LAG {
                lag = (self.source.revision().await? - self.applied).max(0);
                self.shared.progress.lock().lag = lag;
                measured = Instant::now();
            }
        }
        self.shared.progress.lock().lag = lag;
        Ok(())
    }

    /// Applies what the watch delivers within `wait`, and returns whether any key changed.
    async fn step(&mut self, wait: Duration, may_raise: bool) -> Result<bool> {
        self.leases.check_loss()?;
        let delivery = self.feed_mut()?.next(wait).await?;
        if let Some(last) = delivery.changes.last() {
            if may_raise {
                self.writer.raise_above(last.revision).await?;
            } else if self.writer.shortfall(last.revision) > 0 {
                return Err(Fault::NotAhead);
            }
        }
        let leases = delivery.changes.iter().filter_map(|change| change.write.lease()).collect();
        self.leases.ensure(leases).await?;
        let (has_changes, growth) = (!delivery.changes.is_empty(), delivery.growth());
        self.own_revisions +=
            delivery.changes.chunk_by(|a, b| a.revision == b.revision).count() as i64;
        self.shared.progress.lock().total_keys += growth.max(0);
        for batch in feed::batches(delivery.changes) {
            self.writer.write(&batch).await?;
        }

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

    /// A counter of the source's revisions that did not change the prefix.
    pub fn foreign_revisions(&self) -> i64 {
        self.applied - self.own_revisions
    }

    /// Catches up and gets `headroom` revisions ahead. It repeats both, since the source keeps writing.
    pub async fn catch_up_with_headroom(&mut self, headroom: i64) -> Result<()> {
        let mut lead = headroom;
        for _ in 0..8 {
            self.raise_target_revision(lead).await?;
            self.catch_up().await?;
            match self.writer.shortfall(self.applied.saturating_add(headroom)) {
                0 => return Ok(()),
                short => lead += 2 * short,
            }
        }
        Err(Fault::NotAhead)
    }

    /// Raises the target's revision to `headroom` above the source's, which may be rising too.
    pub async fn raise_target_revision(&mut self, headroom: i64) -> Result<()> {
        const MIN_SAMPLE: Duration = Duration::from_secs(10);
        let began = Instant::now();
        let (mut first_gap, mut last_goal) = (None, None);
        loop {
            let goal = self.source.revision().await?.saturating_add(headroom);
            let gap = self.writer.shortfall(goal);
            let gained = *first_gap.get_or_insert(gap) - gap;
            let is_slow = began.elapsed().as_secs_f64() * gap as f64
                > RAISE_TOLERANCE * RAISE_LIMIT.as_secs_f64() * gained as f64;
            let should_give_up = (is_slow && gap > RAISE_STEP && began.elapsed() >= MIN_SAMPLE)
                || began.elapsed() >= 2 * RAISE_LIMIT;
            if gap == 0 {
                return Ok(());
            } else if should_give_up {
                return Err(Fault::GapTooLarge(gap));
            }
            self.writer.check_capacity_to_raise(gap).await?;
            // Overshoot, since the goal will move on as it did during the last round.
            let drift = goal - last_goal.replace(goal).unwrap_or(goal);
            self.writer.raise((gap + 2 * drift + 16).min(RAISE_STEP)).await?;
        }
    }

    /// Allows the source to be compacted. The copy may then have to start over.
    pub fn release_history(&self) {
        self.shared.source_pin.store(i64::MAX, Ordering::Relaxed);
    }

    /// Revokes the copies of leases that have ended on the source, and renews the others.
    pub async fn sync_leases(&mut self) -> Result<()> {
        self.leases.sync().await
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
fn printable(key: &[u8]) -> String {
    key[..key.len().min(200)].escape_ascii().to_string()
}
