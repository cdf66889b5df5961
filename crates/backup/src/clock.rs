//! Which revision etcd had at which second. Pure.
//!
//! etcd keeps no times, and a watch may lag, so the revision is read at the start of each second. A
//! second gets a mark only on proof that etcd had that revision during it. Any other is a gap.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// A week of seconds, for a store that is down while etcd is written.
const MAX_PENDING_MARKS: usize = 7 * 24 * 3600;
const MAX_DESCRIBED_WINDOWS: usize = 10;

/// etcd had `revision` in each second from `from` to `until`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Mark {
    pub from: i64,
    pub until: i64,
    pub revision: i64,
}

/// Seconds since 1970, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Window {
    pub from: i64,
    pub until: i64,
}

pub fn timestamp(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap_or_default()
}

pub(crate) fn now() -> i64 {
    Timestamp::now().as_second()
}

/// The `count` longest of `windows`, in the order of time.
pub fn longest_windows(mut windows: Vec<Window>, count: usize) -> Vec<Window> {
    windows.sort_by_key(|it| (it.from.saturating_sub(it.until), std::cmp::Reverse(it.from)));
    windows.truncate(count);
    windows.sort();
    windows
}

/// For a message: the latest window, the two around `second`, and the longest of the others.
pub fn describe_windows(mut windows: Vec<Window>, second: Option<i64>) -> String {
    windows.sort();
    let after =
        second.map_or(windows.len(), |it| windows.partition_point(|window| window.from <= it));
    let near = [after.checked_sub(1), Some(after), windows.len().checked_sub(1)];
    let mut shown: Vec<Window> =
        near.iter().filter_map(|at| windows.get((*at)?)).copied().collect();
    shown.extend(longest_windows(windows.clone(), MAX_DESCRIBED_WINDOWS - shown.len()));
    shown.sort();
    shown.dedup();
    let span = |it: &Window| format!("{} to {}", timestamp(it.from), timestamp(it.until));
    let mut parts: Vec<String> = shown.iter().map(span).collect();
    match windows.len() - shown.len() {
        0 if parts.is_empty() => parts.push("none".to_owned()),
        0 => {}
        more => parts.push(format!("and {more} shorter ones")),
    }
    parts.join(", ")
}

/// The marks that are not stored yet, the oldest first.
#[derive(Debug, Default)]
pub(crate) struct Clock(Vec<Mark>);

impl Clock {
    /// Adds the reply to a linearizable read, with the seconds in which it was sent and answered.
    pub fn add(&mut self, sent: i64, answered: i64, revision: i64) {
        let has_room = self.0.len() < MAX_PENDING_MARKS;
        match self.0.last_mut() {
            // The revision never falls, so etcd had it all the time in between.
            Some(last) if last.revision == revision => last.until = last.until.max(sent),
            Some(last) if last.until >= sent || last.revision > revision => {}
            _ if sent == answered && has_room => {
                self.0.push(Mark { from: sent, until: sent, revision })
            }
            _ => {}
        }
    }

    /// The marks that a log can take once it has `revision`. `stored` is its last mark.
    pub fn storable(&self, stored: Option<Mark>, revision: i64) -> Vec<Mark> {
        let reached = self.0.iter().take_while(|mark| mark.revision <= revision);
        let Some(stored) = stored else { return reached.copied().collect() };
        let next = stored.until.saturating_add(1);
        let new = reached.filter(|mark| mark.until >= next && mark.revision >= stored.revision);
        let from =
            |mark: &Mark| if mark.revision == stored.revision { next } else { mark.from.max(next) };
        new.map(|mark| Mark { from: from(mark), ..*mark }).collect()
    }

    /// The last of [`Clock::storable`], found without a copy of them all.
    pub fn last_storable(&self, stored: Option<Mark>, revision: i64) -> Option<Mark> {
        Self(Vec::from_iter(self.last_within(revision))).storable(stored, revision).pop()
    }

    /// Drops the marks that end before `second`.
    pub fn forget_before(&mut self, second: i64) {
        self.0.drain(..self.0.partition_point(|mark| mark.until < second));
    }

    /// Drops the marks that end after `second`. They come from a clock that was ahead.
    pub fn forget_after(&mut self, second: i64) {
        self.0.truncate(self.0.partition_point(|mark| mark.until <= second));
    }

    /// The last mark that has no revision above `revision`.
    pub fn last_within(&self, revision: i64) -> Option<Mark> {
        let count = self.0.partition_point(|mark| mark.revision <= revision);
        self.0.get(count.checked_sub(1)?).copied()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn an_idle_etcd_leaves_no_gap_across_a_restart_and_a_written_one_does() {
        let stored = Some(Mark { from: 1, until: 10, revision: 5 });
        for (revision, from) in [(5, 11), (6, 100)] {
            let mut clock = Clock::default();
            clock.add(100, 100, revision);
            assert_eq!(clock.storable(stored, 6), [Mark { from, until: 100, revision }]);
            assert_eq!(clock.storable(stored, revision - 1), []);
        }
    }

    #[test]
    fn a_message_has_the_windows_next_to_the_time_however_short_they_are() {
        let window =
            |at: i64| Window { from: at * 100, until: at * 100 + if at < 20 { 50 } else { 1 } };
        let text = describe_windows((0..40).map(window).collect(), Some(3050));
        for second in [3001, 3100, 3900] {
            assert!(text.contains(&timestamp(second).to_string()), "{text}");
        }
        assert!(text.ends_with("and 30 shorter ones"), "{text}");
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        /// Times are in tenths of a second. Each read has a pause before it, and a wait on each side of etcd.
        #[test]
        fn a_mark_names_a_revision_that_etcd_had_in_each_of_its_seconds(
            writes in prop::collection::vec(0..600_i64, 0..60),
            reads in prop::collection::vec((0..15_i64, 0..8_i64, 0..8_i64, any::<bool>(), 0..8), 1..40),
        ) {
            let revision_at = |time: i64| writes.iter().filter(|at| **at <= time).count() as i64;
            let (mut clock, mut time, mut stored) = (Clock::default(), 0, Vec::<Mark>::new());
            for (pause, there, back, flushes, restart) in reads {
                let sent = time + pause;
                time = sent + there + back;
                clock.add(sent / 10, time / 10, revision_at(sent + there));
                if flushes {
                    stored.extend(clock.storable(stored.last().copied(), revision_at(time - 5)));
                    clock.forget_before(stored.last().map_or(0, |mark| mark.until));
                }
                if restart == 0 {
                    clock = Clock::default();
                }
            }
            prop_assert!(stored.windows(2).all(|pair| pair[0].until < pair[1].from));
            for Mark { from, until, revision } in stored {
                for second in from..=until {
                    prop_assert!((0..10).any(|tenth| revision_at(second * 10 + tenth) == revision));
                }
            }
        }
    }
}
