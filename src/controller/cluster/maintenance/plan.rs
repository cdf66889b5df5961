//! Chooses the next maintenance step. Pure.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use crate::clusters::{Compaction, DEFAULT_HISTORY, Maintenance};

/// Revisions are sampled this often in each `compactAfter`, so history lasts at most 5% longer.
const SAMPLES: u32 = 20;
/// A member serves nothing while it is defragmented, so a small gain is not worth it.
const MIN_RECLAIMABLE_BYTES: i64 = 64 << 20;
const RECOVERY_INTERVAL: Duration = Duration::from_secs(30);
/// How long readers get to finish before an early compaction.
const EARLY_NOTICE: Duration = Duration::from_secs(3);
/// Assumed when etcd does not report its quota.
const DEFAULT_QUOTA: i64 = 2 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum MaintenanceStep {
    #[strum(to_string = "compaction")]
    Compact(i64),
    #[strum(to_string = "defragmentation")]
    Defragment(u64),
    #[strum(to_string = "disarming NOSPACE")]
    Disarm,
}

#[derive(Clone, Copy, Debug)]
pub struct MemberSize {
    pub id: u64,
    pub is_leader: bool,
    pub db_bytes: i64,
    pub used_bytes: i64,
}

#[derive(Clone, Debug)]
pub struct StoreStats {
    /// No earlier than when `revision` was read.
    pub now: Instant,
    pub revision: i64,
    pub pinned_revision: i64,
    /// The largest database file among the members. etcd compares the file's size with its quota.
    pub db_bytes: i64,
    /// The most that a member uses of its file.
    pub used_bytes: i64,
    /// Absent if etcd does not report it.
    pub quota_bytes: Option<i64>,
    /// Present only while every voter is healthy.
    pub members: Option<Vec<MemberSize>>,
    /// Present while NOSPACE is raised.
    pub full_at_bytes: Option<i64>,
}

#[derive(Default)]
pub struct Planner {
    /// The store's revision over time. An operator restart loses the samples, which only keeps history longer.
    samples: VecDeque<(Instant, i64)>,
    compacted: i64,
    /// The members that this round has yet to defragment.
    round: BTreeSet<u64>,
    /// When the last round of defragmentation under this NOSPACE alarm began.
    last_recovery: Option<Instant>,
    compacted_when_full: bool,
    /// When an early compaction was decided on, and up to which revision.
    early: Option<(Instant, i64)>,
    /// The least space in use since the last early compaction.
    least_used: Option<i64>,
}

impl Planner {
    pub fn next(&mut self, config: &Maintenance, stats: &StoreStats) -> Option<MaintenanceStep> {
        let is_full = stats.full_at_bytes.is_some();
        let compaction = self.compaction_point(config, stats);
        // Each delete on a full etcd allows a new compaction. That must neither delay a round nor start one each time.
        let is_throttled =
            self.last_recovery.is_some_and(|last| stats.now - last < RECOVERY_INTERVAL);
        let is_round_due = is_full && config.defragment && self.compacted_when_full;
        let must_wait = is_round_due || (is_full && is_throttled);
        if let Some(revision) = compaction.filter(|_| !must_wait) {
            self.compacted_when_full = is_full;
            return Some(MaintenanceStep::Compact(revision));
        }
        if !is_full {
            (self.last_recovery, self.compacted_when_full) = (None, false);
        }
        let members = stats.members.as_ref().filter(|_| config.defragment)?;
        self.round.retain(|id| members.iter().any(|member| member.id == *id));
        let is_fragmented = |member: &MemberSize| {
            member.db_bytes - member.used_bytes >= MIN_RECLAIMABLE_BYTES.max(member.db_bytes / 3)
        };
        // Under the alarm nothing commits, so the figure for used space cannot be trusted.
        let needs_recovery = is_full && (self.compacted_when_full || self.last_recovery.is_none());
        if self.round.is_empty() && (needs_recovery || members.iter().any(is_fragmented)) {
            self.round = members.iter().map(|member| member.id).collect();
            self.last_recovery = is_full.then_some(stats.now);
            self.compacted_when_full = false;
        }
        let pending = members.iter().filter(|member| self.round.contains(&member.id));
        if let Some(member) = pending.min_by_key(|member| member.is_leader) {
            return Some(MaintenanceStep::Defragment(member.id));
        }
        // With less than a tenth free, the alarm would be back at once.
        let has_room = |full_at: i64| members.iter().all(|it| it.db_bytes <= full_at / 10 * 9);
        stats.full_at_bytes.is_some_and(has_room).then_some(MaintenanceStep::Disarm)
    }

    pub fn finished(&mut self, step: MaintenanceStep) {
        match step {
            MaintenanceStep::Compact(revision) => self.compacted = revision,
            MaintenanceStep::Defragment(id) => drop(self.round.remove(&id)),
            MaintenanceStep::Disarm => {}
        }
    }

    /// A gateway stops a lone writer at 72% of the quota, so all history goes from 60% on. An etcd
    /// that is so full of keys keeps its history, until that has grown by a twentieth of the quota.
    fn early_point(&mut self, stats: &StoreStats) -> Option<i64> {
        let twentieth = stats.quota_bytes.unwrap_or(DEFAULT_QUOTA) / 20;
        let used = stats.used_bytes;
        if self.early.take_if(|(_, revision)| *revision <= self.compacted).is_some() {
            self.least_used = Some(used);
        }
        self.least_used = self.least_used.map(|least| least.min(used));
        if used > twentieth * 12 && self.least_used.is_none_or(|least| used - least > twentieth) {
            self.early.get_or_insert((stats.now, stats.revision));
        }
        let (_, revision) =
            self.early.filter(|(decided, _)| stats.now - *decided >= EARLY_NOTICE)?;
        Some(revision.min(stats.pinned_revision)).filter(|point| *point > self.compacted.max(1))
    }

    fn compaction_point(&mut self, config: &Maintenance, stats: &StoreStats) -> Option<i64> {
        let is_full = stats.full_at_bytes.is_some();
        let (keep, is_asked_for) = match config.compaction {
            Compaction::Off => return None,
            Compaction::After(keep) => (keep, true),
            Compaction::PastHalfQuota => (DEFAULT_HISTORY, false),
        };
        // If the revision fell, the store was restored and the samples no longer apply.
        let last_sampled = self.samples.back().map_or(0, |(_, revision)| *revision);
        if self.compacted.max(last_sampled) > stats.revision {
            *self = Self::default();
        }
        if self.samples.back().is_none_or(|(taken, _)| stats.now - *taken >= keep / SAMPLES) {
            self.samples.push_back((stats.now, stats.revision));
        }
        let is_old = |(taken, _): &(Instant, i64)| stats.now - *taken >= keep;
        while self.samples.get(1).is_some_and(is_old) {
            self.samples.pop_front();
        }
        if let Some(point) = self.early_point(stats).filter(|_| config.compacts_early && !is_full) {
            return Some(point);
        }
        let is_past_half = stats.db_bytes > stats.quota_bytes.unwrap_or(DEFAULT_QUOTA) / 2;
        if !(is_asked_for || is_past_half || is_full) {
            return None;
        }
        // With `compactAfter`, NOSPACE overrides a migration's pin: a copy can restart, but the alarm stops all tenants.
        let point = if is_full && is_asked_for {
            stats.revision
        } else {
            self.samples.front().filter(|sample| is_old(sample))?.1.min(stats.pinned_revision)
        };
        Some(point).filter(|point| *point > self.compacted.max(1))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MIB: i64 = 1 << 20;
    const ALL: Maintenance = Maintenance {
        compaction: Compaction::After(Duration::from_secs(100)),
        defragment: true,
        compacts_early: false,
    };

    fn stats(db_bytes: i64, used_bytes: i64) -> StoreStats {
        let members = (1..=3).map(|id| MemberSize { id, is_leader: id == 1, db_bytes, used_bytes });
        StoreStats {
            now: Instant::now(),
            revision: 50,
            pinned_revision: i64::MAX,
            db_bytes,
            used_bytes,
            quota_bytes: None,
            members: Some(members.collect()),
            full_at_bytes: None,
        }
    }

    fn steps(planner: &mut Planner, stats: &StoreStats) -> Vec<MaintenanceStep> {
        let next = || planner.next(&ALL, stats).inspect(|step| planner.finished(*step));
        std::iter::from_fn(next).take(5).collect()
    }

    #[test]
    fn compaction_keeps_recent_history_and_respects_a_pin() {
        let (mut planner, start) = (Planner::default(), stats(MIB, MIB));
        let at = |seconds, revision, pinned_revision| StoreStats {
            now: start.now + Duration::from_secs(seconds),
            revision,
            pinned_revision,
            ..start.clone()
        };
        assert_eq!(steps(&mut planner, &at(0, 50, 99)), []);
        assert_eq!(steps(&mut planner, &at(99, 80, 99)), []);
        assert_eq!(steps(&mut planner, &at(100, 90, 40)), [MaintenanceStep::Compact(40)]);
        assert_eq!(steps(&mut planner, &at(101, 90, 99)), [MaintenanceStep::Compact(50)]);
        assert_eq!(steps(&mut planner, &at(300, 60, 99)), [], "a restored store starts over");
    }

    #[test]
    fn behind_a_gateway_history_goes_early_but_only_when_it_has_grown() {
        let (config, mut planner) =
            (Maintenance { compacts_early: true, defragment: false, ..ALL }, Planner::default());
        let start = Instant::now();
        let mut at = |seconds: u64, percent: i64| {
            let (now, revision) = (start + Duration::from_secs(seconds), 10 + seconds as i64);
            let stats = StoreStats {
                now,
                revision,
                quota_bytes: Some(100 * MIB),
                ..stats(0, percent * MIB)
            };
            planner.next(&config, &stats).inspect(|step| planner.finished(*step))
        };
        assert_eq!([at(0, 59), at(5, 70), at(7, 70)], [None; 3]);
        assert_eq!(at(8, 70), Some(MaintenanceStep::Compact(15)));
        assert_eq!([at(10, 70), at(15, 62), at(20, 66), at(25, 66), at(30, 68)], [None; 5]);
        assert_eq!(at(35, 68), Some(MaintenanceStep::Compact(40)));
    }

    #[test]
    fn a_full_store_gets_one_round_and_is_disarmed_only_with_room() {
        let mut planner = Planner::default();
        let full = |db_bytes| StoreStats {
            full_at_bytes: Some(100 * MIB),
            pinned_revision: 7,
            ..stats(db_bytes, db_bytes)
        };
        let recovery = [
            MaintenanceStep::Compact(50),
            MaintenanceStep::Defragment(2),
            MaintenanceStep::Defragment(3),
            MaintenanceStep::Defragment(1),
        ];
        assert_eq!(steps(&mut planner, &full(100 * MIB)), recovery);
        let after_a_delete = StoreStats { revision: 51, ..full(95 * MIB) };
        assert_eq!(steps(&mut planner, &after_a_delete), []);
        let later = StoreStats { now: after_a_delete.now + RECOVERY_INTERVAL, ..after_a_delete };
        assert_eq!(
            steps(&mut planner, &later)[..2],
            [MaintenanceStep::Compact(51), MaintenanceStep::Defragment(2)]
        );
        assert_eq!(
            planner.next(&ALL, &StoreStats { revision: 51, ..full(80 * MIB) }),
            Some(MaintenanceStep::Disarm)
        );
    }

    proptest! {
        #[test]
        fn by_default_history_goes_if_and_only_if_it_is_old_and_etcd_is_past_half_its_quota(
            quota_bytes in prop::option::of(Just(100 * MIB)),
            pinned_revision in prop_oneof![Just(i64::MAX), 2..400i64],
            steps in prop::collection::vec((1..900u64, 0..20i64, 48..53i64, prop::bool::weighted(0.1)), 1..60),
        ) {
            let config = Maintenance { compaction: Compaction::PastHalfQuota, ..Maintenance::default() };
            let mut stats = StoreStats { quota_bytes, pinned_revision, ..stats(0, 0) };
            let quota = quota_bytes.unwrap_or(DEFAULT_QUOTA);
            let (mut planner, mut history, mut compacted) = (Planner::default(), Vec::new(), 0);
            for (seconds, writes, percent, is_full) in steps {
                stats.now += Duration::from_secs(seconds);
                stats.revision += writes;
                stats.db_bytes = quota * percent / 100;
                stats.full_at_bytes = is_full.then_some(quota);
                history.push((stats.now, stats.revision));
                let revision_before = |age| {
                    let old = history.iter().rfind(|(time, _)| stats.now - *time >= age);
                    old.map_or(0, |(_, revision)| pinned_revision.min(*revision))
                };
                let is_due = percent > 50 || is_full;
                if let Some(step) = planner.next(&config, &stats) {
                    let MaintenanceStep::Compact(revision) = step else { panic!("{step}") };
                    prop_assert!(is_due && revision > compacted && revision <= revision_before(DEFAULT_HISTORY));
                    planner.finished(step);
                    compacted = revision;
                }
                // A sample is taken at the first check after it is due.
                let slack = DEFAULT_HISTORY / SAMPLES + Duration::from_secs(900);
                prop_assert!(!is_due || compacted >= revision_before(DEFAULT_HISTORY + slack));
            }
        }
    }

    #[test]
    fn nothing_is_done_unasked_or_for_little_gain() {
        let full = StoreStats { full_at_bytes: Some(900 * MIB), ..stats(500 * MIB, MIB) };
        assert_eq!(Planner::default().next(&Maintenance::default(), &full), None);
        assert_eq!(Planner::default().next(&ALL, &stats(500 * MIB, 400 * MIB)), None);
        assert_eq!(
            Planner::default().next(&ALL, &StoreStats { members: None, ..stats(500 * MIB, MIB) }),
            None
        );
    }
}
