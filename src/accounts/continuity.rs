//! Decides whether a store still has the tenant's record and keys that it had before. Pure.

use api::{LastSeen, Rollback, Usage};
use etcd::record::{MigrationId, Record, State, StoreRef};
use etcd::scan::PrefixSize;
use etcd::timeline::Timeline;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Continuity {
    Unbroken,
    /// The store was rolled back, to a time when the tenant was live on it.
    RolledBack,
    /// The store does not have the tenant.
    Gone,
}

/// Whether the store was never rolled back. Its first timeline has the store's own ID.
pub fn is_first(timeline: &Timeline) -> bool {
    timeline.id == timeline.store_id
}

/// Judges the store that the status names. `revision` is the mod revision of `record`, or 0.
///
/// Returns `None` if the store was rolled back and its cluster has not noticed yet.
pub fn since_last_seen(
    seen: &LastSeen,
    timeline: &Timeline,
    record: Option<&Record>,
    revision: i64,
) -> Option<Continuity> {
    let is_older = revision < seen.record_revision;
    if seen.timeline == timeline.id {
        return (!is_older).then_some(Continuity::Unbroken);
    }
    let has_moved_since = seen.store_id == timeline.store_id
        && !is_older
        && record.is_some_and(|record| matches!(record.state, State::Moved { .. }));
    Some(if record.is_some_and(Record::is_live) {
        Continuity::RolledBack
    } else if has_moved_since || seen.record_revision == 0 {
        Continuity::Unbroken
    } else {
        Continuity::Gone
    })
}

/// Judges the store `to`, which another store's record points to. `by` is the move that led there.
pub fn after_pointer(
    to: &StoreRef,
    by: Option<&MigrationId>,
    timeline: &Timeline,
    record: Option<&Record>,
) -> Continuity {
    let is_complete = |record: &Record| match by {
        _ if to.is_on(timeline) => true,
        // A recovery or a lockout wrote the pointer, so there is no move to look for.
        Some(by) if *by == MigrationId::default() => {
            to.store_id == timeline.store_id
                && (record.is_live() || record.state == State::Released)
        }
        by => by.is_none_or(|by| record.descends_from(by)),
    };
    if record.is_some_and(is_complete) { Continuity::Unbroken } else { Continuity::Gone }
}

/// What is known about a tenant's keys from before a rollback.
#[derive(Clone, Copy, Debug)]
pub struct KnownKeys {
    /// The revision of the latest write that was seen. `None` if the keys were never measured there.
    pub newest: Option<i64>,
    /// `None` if keys may have been added since they were counted.
    count: Option<i64>,
}

impl KnownKeys {
    /// `key_revision` and `usage` are from the last measurement, and `last_put` came after it.
    pub fn new(key_revision: Option<i64>, usage: Option<Usage>, last_put: Option<i64>) -> Self {
        let count = last_put.is_none().then(|| usage.map_or(0, |usage| usage.keys));
        Self { newest: key_revision.max(last_put), count }
    }

    /// Keys above this revision may have been written after the rollback, so they are no evidence.
    pub fn ceiling(self, rollback: Option<&Rollback>) -> i64 {
        self.newest.max(rollback.map(|it| it.from_revision)).unwrap_or(i64::MAX)
    }

    /// `now` is measured up to the ceiling. `in_history` says that the newest known write is
    /// still in etcd's history, although its key has since changed.
    pub fn are_lost(self, rollback: Option<&Rollback>, now: PrefixSize, in_history: bool) -> bool {
        let Some(newest) = self.newest else { return self.count.is_some_and(|it| now.keys < it) };
        rollback.is_some_and(|it| it.to_revision < newest)
            || (now.newest_revision < newest && !in_history)
            // More keys without a later write mean that deleted keys have come back.
            || (now.newest_revision == newest && self.count.is_some_and(|it| now.keys > it))
    }
}

#[cfg(test)]
mod tests {
    use api::RollbackStage;
    use etcd::Prefix;
    use etcd::record::PastMove;

    use super::Continuity::*;
    use super::*;

    fn timeline(store: &str, id: &str) -> Timeline {
        Timeline::new(store.into(), id.into(), Default::default())
    }

    fn migration(uid: &str) -> MigrationId {
        MigrationId { name: "m".into(), uid: uid.into() }
    }

    fn store_ref() -> StoreRef {
        let (store_id, namespace, name) = ("s".into(), "n".into(), "c".into());
        StoreRef { store_id, namespace, name, timeline: None, revision: None }
    }

    /// One record in each state, all moved here by the migration with the UID `by`.
    fn records(by: &str) -> [Record; 6] {
        let (migration, to, from) = (migration("1"), store_ref(), store_ref());
        let past = PastMove {
            name: "m".into(),
            tenant_uid: "u".into(),
            uid: by.into(),
            from: None,
            area: None,
        };
        let record = Record { moves: vec![past], ..Record::new("o", "u", Prefix::folder("/p")) };
        [
            State::Active,
            State::Leaving { migration: migration.clone() },
            State::Fenced { migration: migration.clone() },
            State::Released,
            State::Moved { migration: migration.clone(), to },
            State::Incoming { migration, from, returning: false },
        ]
        .map(|state| record.in_state(state))
    }

    #[test]
    fn an_older_record_is_never_taken_for_the_one_that_was_seen() {
        let (store_id, first) = ("s".into(), "s".into());
        let seen = LastSeen {
            store_id,
            timeline: first,
            record_revision: 10,
            key_revision: None,
            moved_from: Vec::new(),
        };
        let judge = |timeline: Timeline, revision| {
            records("1").map(|record| since_last_seen(&seen, &timeline, Some(&record), revision))
        };
        assert_eq!(judge(timeline("s", "s"), 10), [Some(Unbroken); 6]);
        assert_eq!(judge(timeline("s", "s"), 9), [None; 6]);
        let lost = [RolledBack, RolledBack, RolledBack, Gone, Gone, Gone].map(Some);
        assert_eq!(judge(timeline("s", "t"), 9), lost);
        assert_eq!(judge(timeline("other", "other"), 11), lost);
        assert_eq!(judge(timeline("s", "t"), 11)[4], Some(Unbroken), "a move is followed");
        assert_eq!(since_last_seen(&seen, &timeline("s", "s"), None, 0), None);
        assert_eq!(since_last_seen(&seen, &timeline("s", "t"), None, 0), Some(Gone));
    }

    #[test]
    fn a_restored_target_counts_only_if_it_has_the_whole_move() {
        let judge = |timeline: Timeline, by| {
            records(by)
                .map(|it| after_pointer(&store_ref(), Some(&migration("1")), &timeline, Some(&it)))
        };
        assert_eq!(judge(timeline("s", "s"), "1"), [Unbroken; 6]);
        let whole = [Unbroken, Unbroken, Unbroken, Unbroken, Unbroken, Gone];
        assert_eq!(judge(timeline("s", "t"), "1"), whole);
        assert_eq!(judge(timeline("s", "t"), "an earlier one of that name"), [Gone; 6]);
        assert_eq!(after_pointer(&store_ref(), None, &timeline("s", "s"), None), Gone);
    }

    #[test]
    fn keys_are_lost_if_the_latest_known_write_is() {
        let rollback = |to_revision| Rollback {
            time: api::now(),
            evidence: String::new(),
            from_revision: 100,
            to_revision,
            stage: RollbackStage::Marked,
            requested: false,
        };
        let usage = Some(Usage { keys: 3, bytes: 30 });
        let now =
            |newest_revision, keys| PrefixSize { newest_revision, keys, ..PrefixSize::default() };
        assert_eq!(KnownKeys::new(Some(50), usage, None).ceiling(Some(&rollback(60))), 100);
        // The last measurement found 3 keys, of which the newest had the revision 50.
        for (case, last_put, resumed_at, now, is_in_history, are_lost) in [
            ("nothing has changed", None, 60, now(50, 3), false, false),
            ("later writes survived", None, 60, now(55, 9), false, false),
            ("a deleted key is back", None, 60, now(50, 4), false, true),
            ("new writes hide the gap", None, 40, now(55, 3), false, true),
            ("the restore bumped the revision", None, 1_000_040, now(30, 3), false, true),
            ("the tenant deleted its newest key", None, 60, now(30, 2), true, false),
            ("that revision was written again", None, 40, now(30, 2), true, true),
            ("a later put added a key", Some(52), 60, now(52, 4), false, false),
            ("a later put is missing", Some(52), 60, now(50, 3), false, true),
        ] {
            let (known, rollback) =
                (KnownKeys::new(Some(50), usage, last_put), rollback(resumed_at));
            assert_eq!(known.are_lost(Some(&rollback), now, is_in_history), are_lost, "{case}");
        }
        let only_counted = KnownKeys::new(None, usage, None);
        let are_lost = [2, 3, 4].map(|keys| only_counted.are_lost(None, now(7, keys), false));
        assert_eq!(are_lost, [true, false, false]);
    }
}
