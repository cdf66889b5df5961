//! What one write of a tenant costs etcd in watch responses, on average. Pure.
//!
//! It is taken for each revision, and not for a span of time. So it is small for a tenant whose
//! events each have one watcher, however many there are and whoever writes them.

use std::time::Duration;

use tokio::time::Instant;

use super::cost_of;

/// What a response costs etcd beside its size.
const RESPONSE_BYTES: usize = 2 << 10;
/// A larger response is that of one large write, and says little about the next.
const MAX_BYTES: usize = 64 << 10;
/// About how many revisions the average is taken over.
const REVISIONS: usize = 4;
const SLOTS: usize = 32;
const MAX_AGE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct FanOut {
    /// It loses one part in [`REVISIONS`] at each new revision.
    bytes: usize,
    /// The revisions that were seen last, each in the slot of its remainder. Streams lag by different amounts.
    seen: [i64; SLOTS],
    added_at: Option<Instant>,
}

impl FanOut {
    /// Takes in a response with new events, the last of them at `revision`.
    pub fn add(&mut self, bytes: usize, revision: i64, now: Instant) {
        self.bytes = self.bytes_at(now);
        let slot = &mut self.seen[revision.unsigned_abs() as usize % SLOTS];
        if std::mem::replace(slot, revision) != revision {
            self.fade();
        }
        self.bytes = self.bytes.saturating_add(bytes.min(MAX_BYTES) + RESPONSE_BYTES);
        self.added_at = Some(now);
    }

    /// For a write that may cause no response at all.
    pub fn fade(&mut self) {
        self.bytes -= self.bytes / REVISIONS;
    }

    pub fn cost(&self, now: Instant) -> u32 {
        cost_of(self.bytes_at(now) / REVISIONS) - 1
    }

    fn bytes_at(&self, now: Instant) -> usize {
        if self.added_at.is_some_and(|at| now - at < MAX_AGE) { self.bytes } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_watchers_of_the_same_revisions_make_a_write_costly() {
        let now = Instant::now();
        let after = |revisions, watchers, bytes| {
            let mut fan_out = FanOut::default();
            for revision in 1..=revisions {
                (0..watchers).for_each(|_| fan_out.add(bytes, revision, now));
            }
            fan_out
        };
        assert_eq!(after(100_000, 1, 6 << 10).cost(now), 0);
        assert_eq!(after(1, 1, 100 << 20).cost(now), 1);
        let mut lagging = after(5000, 1, 100);
        (1000..3000).for_each(|revision| lagging.add(6 << 10, revision, now));
        assert_eq!(lagging.cost(now), 0);
        let mut storm = after(20, 5000, 2 << 10);
        assert_eq!((storm.cost(now) / 100, storm.cost(now + MAX_AGE)), (12, 0));
        (0..30).for_each(|_| storm.fade());
        assert_eq!(storm.cost(now), 0);
    }
}
