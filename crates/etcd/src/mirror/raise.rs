//! Raises the revision of a direct target above all that clients have seen.
//!
//! In one etcd that raises the source's too. There each write is preceded by its own filler instead.

use std::time::Duration;

use tokio::time::Instant;

use super::{Fault, Mirror, Result};

/// The longest that raising the target's revision may be expected to take.
pub const RAISE_LIMIT: Duration = Duration::from_secs(600);
/// A raise is given up once it is projected to take this many times `RAISE_LIMIT`.
const RAISE_TOLERANCE: f64 = 1.5;
/// The most revisions that one round of a raise adds.
const RAISE_STEP: i64 = 20_000;

impl Mirror {
    /// Gets above the client's `revision`, and so far that all changes up to now, or to `fence`, need no more.
    pub(super) async fn raise_in_place(&self, revision: i64, fence: Option<i64>) -> Result<()> {
        if self.writer.shortfall(revision) == 0 {
            return Ok(());
        }
        self.writer.confirm_record().await?;
        let last = self.layouts.from.client_revision(fence.unwrap_or(self.writer.revision()));
        self.writer.raise(self.writer.shortfall(last.max(revision))).await
    }

    /// Catches up and gets `headroom` revisions ahead. It repeats both, since the source keeps writing.
    pub async fn catch_up_with_headroom(&mut self, headroom: i64) -> Result<()> {
        if self.is_in_place() {
            return self.catch_up().await;
        }
        let mut lead = headroom;
        for _ in 0..8 {
            self.raise_target_revision(lead).await?;
            self.catch_up().await?;
            match self
                .writer
                .shortfall(self.layouts.from.client_revision(self.applied).saturating_add(headroom))
            {
                0 => return Ok(()),
                short => lead += 2 * short,
            }
        }
        Err(Fault::NotAhead)
    }

    /// Raises the target's revision to `headroom` above the source's, which may be rising too.
    pub async fn raise_target_revision(&mut self, headroom: i64) -> Result<()> {
        const MIN_SAMPLE: Duration = Duration::from_secs(10);
        if self.is_in_place() {
            return Ok(());
        }
        let began = Instant::now();
        let (mut first_gap, mut last_goal) = (None, None);
        loop {
            let goal = self
                .layouts
                .from
                .client_revision(self.source.revision().await?)
                .saturating_add(headroom);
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
}
