//! Decides whether a tenant has lost data, and how it goes on.

use api::{LastSeen, TenantStatus};
use etcd::record::{MigrationId, PastMove, Record, State};
use etcd::timeline::Timeline;

use crate::accounts::continuity;
use crate::clusters::Accepted;

/// Whether a rollback may have removed a record that the status had not yet seen.
///
/// The first Secret is published before the status sees the record. If that Secret exists,
/// clients may have written keys, which are now lost.
pub fn may_have_lost_record(seen: Option<&LastSeen>, current: &Timeline, has_record: bool) -> bool {
    !has_record && seen.is_some_and(|seen| seen.timeline != current.id)
}

/// The value of `accept-data-loss` that accepts the tenant's current loss, and no later one.
pub fn loss_id(status: &TenantStatus, timeline: &Timeline) -> String {
    match status.last_seen.as_ref().filter(|seen| seen.timeline == timeline.id) {
        // The record was deleted. That can happen more than once on one timeline.
        Some(seen) if !status.writes_lost => format!("{}/{}", timeline.id, seen.record_revision),
        _ => timeline.id.clone(),
    }
}

/// Who has accepted a data loss.
#[derive(Clone, Copy, Debug)]
pub struct Consent<'a> {
    /// The value of the tenant's `accept-data-loss` annotation.
    pub tenant: Option<&'a str>,
    pub cluster: Accepted,
}

impl Consent<'_> {
    /// Whether it applies to the tenant's loss on `timeline`. The cluster's consent counts only
    /// if this `is_only_copy`, because otherwise the tenant has a choice to make.
    pub fn covers(self, status: &TenantStatus, timeline: &Timeline, is_only_copy: bool) -> bool {
        let (was_replaced, rolled_back) = match &status.last_seen {
            Some(seen) => (seen.store_id != timeline.store_id, seen.timeline != timeline.id),
            None => (continuity::is_first(timeline), true),
        };
        let by_cluster = (self.cluster.timeline && (rolled_back || status.writes_lost))
            || (self.cluster.store && was_replaced);
        self.tenant.is_some_and(|id| id.trim() == loss_id(status, timeline))
            || (is_only_copy && by_cluster)
    }
}

/// Whether the keys under `other` may have writes that those under `current` lack.
/// `prefix` is the tenant's, if it has one.
pub fn is_recovery_source(other: &Record, current: Option<&Record>, prefix: Option<&str>) -> bool {
    current.is_none_or(|current| !current.supersedes(other))
        && prefix.is_none_or(|prefix| prefix == other.prefix.as_str())
}

/// The record under which the tenant goes on with the keys of `record`, whatever its state.
pub fn reactivated(record: Record, tenant_uid: String) -> Record {
    let mut active = Record { tenant_uid, ..record.in_state(State::Active).without_users() };
    // Clients may have seen later revisions elsewhere. An area of no timeline is rebased above them.
    active.area.iter_mut().for_each(|area| area.timeline.clear());
    match record.state {
        // A partial copy must not count as evidence that its source may be deleted.
        State::Incoming { .. } => active.moves.clear(),
        // These keys now diverge from the moved ones. Listing the move keeps them from being
        // taken for its stale copy.
        State::Moved { migration: MigrationId { name, uid }, to } if !name.is_empty() => {
            let tenant_uid = record.tenant_uid;
            active.moves.insert(0, PastMove { name, tenant_uid, uid, from: Some(to), area: None });
        }
        _ => {}
    }
    active
}

#[cfg(test)]
mod tests {
    use super::super::testing::*;
    use super::*;
    use crate::accounts::Continuity;

    /// The first reconcile makes these writes in order, and can crash after any of them.
    #[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
    enum Written {
        Cluster,
        Record,
        Secret,
        Status,
    }

    #[test]
    fn a_restore_during_the_first_reconcile_is_a_loss_exactly_if_clients_could_have_written() {
        for written in [Written::Cluster, Written::Record, Written::Secret, Written::Status] {
            let seen = seen_on(&timeline("a", "a"), if written == Written::Status { 5 } else { 0 });
            let has_secret = written >= Written::Secret;
            for (now, keeps_record) in [
                (timeline("a", "a"), true),
                (timeline("a", "restored"), true),
                (timeline("a", "restored"), false),
                (timeline("wiped", "wiped"), false),
            ] {
                let record = (keeps_record && written >= Written::Record).then(|| record("uid"));
                let revision = if record.is_some() { 5 } else { 0 };
                let is_gone =
                    match continuity::since_last_seen(&seen, &now, record.as_ref(), revision) {
                        Some(Continuity::Unbroken) => {
                            may_have_lost_record(Some(&seen), &now, record.is_some()) && has_secret
                        }
                        other => other.unwrap() == Continuity::Gone,
                    };
                assert_eq!(is_gone, has_secret && !keeps_record, "{written:?}, then {now:?}");
            }
        }
    }

    #[test]
    fn the_secret_of_a_deleted_tenant_is_no_evidence_of_a_loss() {
        let now = timeline("a", "restored");
        assert!(!may_have_lost_record(None, &now, false));
        assert!(!may_have_lost_record(Some(&seen_on(&now, 0)), &now, false));
    }

    #[test]
    fn consent_covers_only_the_loss_that_it_was_given_for() {
        let (first, restored) = (timeline("a", "a"), timeline("a", "restored"));
        let replaced = timeline("b", "b");
        // The last two columns: whether the cluster's accept-store and accept-data-loss cover it.
        for (case, seen, writes_lost, now, by_store, by_timeline) in [
            ("restored", Some(&first), false, &restored, false, true),
            ("restored, and reported", Some(&restored), true, &restored, false, true),
            ("replaced", Some(&first), false, &replaced, true, true),
            (
                "record deleted after an accepted restore",
                Some(&restored),
                false,
                &restored,
                false,
                false,
            ),
            (
                "record deleted on an accepted store",
                Some(&replaced),
                false,
                &replaced,
                false,
                false,
            ),
            ("no status, restored", None, false, &restored, false, true),
            ("no status, replaced", None, false, &replaced, true, true),
        ] {
            let last_seen = seen.map(|timeline| seen_on(timeline, 5));
            let status = TenantStatus { last_seen, writes_lost, ..TenantStatus::default() };
            for [store, timeline, is_only_copy] in flags() {
                let cluster = Accepted { store, timeline };
                let covers =
                    |tenant| Consent { tenant, cluster }.covers(&status, now, is_only_copy);
                let padded = format!(" {}\n", loss_id(&status, now));
                assert!(covers(Some(&padded)), "{case}: the tenant's own consent is enough");
                for stale in ["", "true", "a"] {
                    assert_eq!(covers(Some(stale)), covers(None), "{case}: {stale:?} counts");
                }
                let by_cluster = (store && by_store) || (timeline && by_timeline);
                assert_eq!(covers(None), by_cluster && is_only_copy, "{case}: {cluster:?}");
            }
        }
    }

    #[test]
    fn every_copy_is_offered_unless_the_current_keys_were_moved_from_it() {
        let after_move = Record { moves: vec![past_move("m", "uid", "a")], ..record("uid") };
        let before_move = record("uid");
        let left_by_move = State::Moved { migration: migration("m"), to: store("b") };
        for other in in_every_state(&record("uid")) {
            for prefix in [None, Some("/app/")] {
                assert!(is_recovery_source(&other, None, prefix));
                assert!(is_recovery_source(&other, Some(&before_move), prefix));
                let is_offered = is_recovery_source(&other, Some(&after_move), prefix);
                assert_eq!(is_offered, other.state != left_by_move, "{other:?}");
            }
            assert!(!is_recovery_source(&other, None, Some("/other/")));
        }
    }

    #[test]
    fn a_recovery_revives_no_user_and_makes_no_other_copy_deletable() {
        let with_user = Record { user: Some("old".into()), ..record("earlier") };
        let moved = Record { moves: vec![past_move("m", "earlier", "a")], ..with_user.clone() };
        let source = with_user.in_state(State::Moved { migration: migration("m"), to: store("b") });
        for stored in in_every_state(&moved) {
            let active = reactivated(stored.clone(), "uid".into());
            assert_eq!(Record { moves: Vec::new(), ..active.clone() }, record("uid"));
            assert_eq!(active.supersedes(&source), stored.supersedes(&source), "{stored:?}");
        }
        // After going back to the source, the tenant is not sent on to the target again.
        assert_eq!(moved.move_since(&source, "a"), Some(migration("m")));
        assert_eq!(moved.move_since(&reactivated(source, "uid".into()), "a"), None);
    }
}
