//! Chooses the revision at which restored data starts, so that no revision is used twice.
//!
//! Nothing records a lost cluster's last revision, so the new one follows the clock, which runs
//! faster than etcd can write. etcdutl can only add to a revision, and the revision of a file shows
//! only after the restore. So a restore that overshoots is repeated with the exact difference.

use api::{ClusterPhase, ManagedStatus, MemberEntry, Stage};
use jiff::Timestamp;

use super::ClusterState;

/// Four times the measured write rate of one member. For centuries it keeps revisions below 2^53,
/// the limit of exact integers in JSON clients.
const PER_SECOND: i64 = 100_000;
/// A revision that is ahead of the clock stays ahead by a multiple of this, which is 31 years.
const STRIDE: i64 = 100_000_000_000_000;
/// No two restores come within a second.
const TOLERANCE: u64 = PER_SECOND.unsigned_abs();

/// Sets the revision bump of a member that is about to be restored. It does not change afterwards.
pub fn assign_bump(status: &mut ManagedStatus, observed: &ClusterState) {
    let desired = &observed.desired;
    let is_recovery = status.phase > ClusterPhase::Seeding;
    let source = (is_recovery || desired.has_snapshot).then(|| status.source_revision.unwrap_or(0));
    let floor = desired.min_revision.filter(|_| !is_recovery).unwrap_or(1);
    for member in status.members.iter_mut().filter(|member| member.stage == Stage::Restoring) {
        if observed.member(&member.name).restore.is_none() {
            member.revision_bump.get_or_insert(bump(source, floor, observed.now));
        }
    }
}

/// The real revision of the data that `member` was restored from, if its bump assumed another.
pub fn actual_source(
    member: &MemberEntry,
    assumed: Option<i64>,
    observed: &ClusterState,
) -> Option<i64> {
    let measured = observed.quorum()?.revision.saturating_sub(member.revision_bump?);
    let is_unused = observed.member(&member.name).is_claim_unused;
    (is_unused && measured.abs_diff(assumed.unwrap_or(0)) > TOLERANCE).then_some(measured)
}

/// The lowest revision for a cluster that replaces one whose backup ends at `last`.
pub fn revision_above(last: i64, now: Timestamp) -> i64 {
    (now.as_second().max(0) * PER_SECOND).max(last.saturating_add(1))
}

/// What to add to the revision `source`, or to that of an empty etcd, to reach at least `floor`.
fn bump(source: Option<i64>, floor: i64, now: Timestamp) -> i64 {
    let clock = now.as_second().max(0) * PER_SECOND;
    if source.is_none() && floor <= clock {
        return floor;
    }
    let source = source.unwrap_or(0).max(0);
    let lead = floor.max(source.saturating_add(1)).saturating_sub(clock).max(0);
    let strides = lead.unsigned_abs().div_ceil(STRIDE.unsigned_abs()).cast_signed();
    (strides.saturating_mul(STRIDE).saturating_add(clock) - source).max(1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const START: i64 = 1_800_000_000;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn an_empty_cluster_starts_no_higher_than_it_has_to() {
        assert_eq!(bump(None, 5000, at(START)), 5000);
    }

    proptest! {
        #[test]
        fn any_earlier_file_is_restored_above_all_that_clients_saw(
            floor in prop_oneof![Just(1), 1..8_000_000_000_000_000_i64],
            restores in prop::collection::vec((1..1_000_000_i64, 0..PER_SECOND, any::<prop::sample::Index>()), 1..50),
        ) {
            let mut now = START;
            let mut revision = bump(None, floor, at(now));
            prop_assert!(revision >= floor);
            let mut files = vec![revision];
            for (seconds, rate, choice) in restores {
                (now, revision) = (now + seconds, revision + seconds * rate);
                files.push(revision);
                let file = *choice.get(&files);
                let restored = file + bump(Some(file), 1, at(now));
                prop_assert!(revision < restored && restored < 1 << 53);
                revision = restored;
            }
        }
    }
}
