//! Decides how a tenant gets its account, and what happens if that fails.

use std::time::Duration;

use api::{CredentialMode, ObjectKey, Reason, TenantStatus};
use etcd::auth::Change;
use etcd::record::{Record, Retiring, State};
use etcd::timeline::Timeline;
use jiff::Timestamp;

use crate::accounts::continuity;
use crate::accounts::credentials::Credentials;
use crate::runtime::ReconcileError;

/// The record that makes the user of `credentials` current, and retires the one that it replaces.
/// `blank` is the record that a new tenant would start from.
pub fn next_record(stored: Option<&Record>, blank: Record, credentials: &Credentials) -> Record {
    let mut record = match stored.cloned() {
        Some(it) if it.state != State::Released => Record { tenant_uid: blank.tenant_uid, ..it },
        // Retained keys still descend from the moves, the restores and the import that made them.
        Some(Record { prefix, moves, restoring, restores, import, .. })
            if prefix == blank.prefix =>
        {
            Record { moves, restoring, restores, import, ..blank }
        }
        _ => blank,
    };
    let replaced = record.user.replace(credentials.username.clone());
    record.retiring.extend(replaced.map(|user| Retiring { user, until: None }));
    record.retiring.retain(|old| old.user != credentials.username);
    // A password is rotated under the same user, so its Secret tracks the request instead.
    record.rotation = credentials.rotation.clone().filter(|_| credentials.password.is_none());
    record
}

/// Removes the users whose grace period is over from `record`, and returns their deletions.
/// A grace period starts only once the current user `is_published`.
pub fn expire_users(
    record: &mut Record,
    is_published: bool,
    now: Timestamp,
    grace: Duration,
) -> Vec<Change> {
    for old in record.retiring.iter_mut().filter(|_| is_published) {
        old.until.get_or_insert(now + grace);
    }
    let due = record.retiring.extract_if(.., |old| old.until.is_some_and(|until| until <= now));
    due.map(|old| Change::DeleteUser { user: old.user }).collect()
}

/// Whether the last reconcile ended with working credentials on this cluster and timeline.
pub fn worked_on(status: &TenantStatus, cluster: &ObjectKey, timeline: &Timeline) -> bool {
    let seen = status.last_seen.as_ref();
    status.works()
        && status.cluster.as_ref() == Some(cluster)
        && seen.map_or(continuity::is_first(timeline), |seen| seen.timeline == timeline.id)
}

#[derive(Clone, Copy, Debug)]
pub struct CredentialState {
    /// They are published, they worked at the last reconcile, and the account needed no change.
    pub is_unchanged: bool,
    pub is_due: bool,
    /// Whether they are the ones that this process last verified. `None` after a restart.
    pub is_verified: Option<bool>,
    /// See [`Credentials::is_issuer_missing`].
    pub is_issuer_missing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// Use the token of the last login. Log in only if there is none, or it is refused.
    Token,
    Login,
}

impl CredentialState {
    pub fn check_needed(self) -> Option<Check> {
        match self.is_verified {
            _ if !self.is_unchanged => Some(Check::Login),
            // After a restart the status is trusted until the first resync.
            Some(true) | None if !self.is_due => None,
            Some(true) if !self.is_issuer_missing => Some(Check::Token),
            _ => Some(Check::Login),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    Revoke,
    /// Keep the account, and still enforce its prefix and its quota.
    Confine,
}

/// What to do with the existing account after provisioning has failed with `error`.
pub fn fallback(
    error: &ReconcileError,
    mode: CredentialMode,
    rolled_back: bool,
) -> Option<Fallback> {
    match error {
        // The rollback may have brought back an old password, which cannot be replaced for now.
        ReconcileError::Stalled(_) if rolled_back && mode == CredentialMode::Password => {
            Some(Fallback::Revoke)
        }
        // etcd itself is failing, so more calls would fail too.
        ReconcileError::Transient(problem) if problem.reason == Reason::ClusterNotReady => None,
        _ => error.problem().map(|_| Fallback::Confine),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use api::{ConditionStatus, ConditionType};
    use etcd::Prefix;
    use proptest::prelude::*;

    use super::super::testing::*;
    use super::*;
    use crate::accounts::account::Account;

    const GRACE: Duration = Duration::from_secs(10);

    fn certificate_for(user: &str) -> Credentials {
        Credentials { username: user.into(), rotation: Some("1".into()), ..Credentials::default() }
    }

    #[test]
    fn a_role_or_user_that_the_operator_did_not_create_is_never_adopted() {
        let retiring = vec![Retiring { user: "old".into(), until: None }];
        let ours = Record { user: Some("current".into()), retiring, ..record("uid") };
        for [has_record, role_exists, user_exists] in flags() {
            for user in ["current", "old", "new"] {
                let account = Account {
                    role: "role".into(),
                    grants: role_exists.then(Vec::new),
                    users: user_exists.then(|| (user.into(), Vec::new())).into_iter().collect(),
                };
                // The operator writes the record before it creates what the record names.
                let created: &[&str] = if has_record { &["role", "current", "old"] } else { &[] };
                let mut existing =
                    role_exists.then_some("role").into_iter().chain(user_exists.then_some(user));
                let expected = existing.find(|name| !created.contains(name));
                let problem = account.check_names(has_record.then_some(&ours), user).err();
                assert_eq!(problem.is_some(), expected.is_some(), "{account:?}");
                if let Some((problem, name)) = problem.zip(expected) {
                    assert!(problem.message.contains(&format!(" {name} that")), "{problem:?}");
                }
            }
        }
    }

    #[test]
    fn registering_keeps_a_fence_and_the_history_of_the_same_keys() {
        let moved = Record { moves: vec![past_move("m", "earlier", "a")], ..record("earlier") };
        for stored in in_every_state(&moved) {
            let next = next_record(Some(&stored), record("uid"), &certificate_for("user"));
            let is_released = stored.state == State::Released;
            assert_eq!(next.state, if is_released { State::Active } else { stored.state });
            assert_eq!((next.tenant_uid.as_str(), next.moves), ("uid", stored.moves));
        }
        let elsewhere = Record { prefix: Prefix::folder("/other"), ..record("uid") };
        let released = moved.in_state(State::Released);
        let next = next_record(Some(&released), elsewhere.clone(), &certificate_for("user"));
        assert_eq!(next.without_users(), elsewhere, "other keys have no history");
    }

    #[test]
    fn only_a_certificates_rotation_is_recorded() {
        let rotation = |credentials| next_record(None, record("uid"), &credentials).rotation;
        assert_eq!(rotation(certificate_for("user")), Some("1".into()));
        assert_eq!(
            rotation(Credentials { password: Some("p".into()), ..certificate_for("user") }),
            None
        );
    }

    proptest! {
        /// Each step is one reconcile: the user that it wants, whether it gets as far as
        /// publishing, and the seconds since the last one.
        #[test]
        fn a_replaced_user_outlives_its_secret_by_the_grace_period_and_is_then_deleted(
            steps in prop::collection::vec(("[abc]", any::<bool>(), 0..15_u64), 1..20),
        ) {
            let (mut now, mut stored) = (Timestamp::UNIX_EPOCH, None);
            let mut in_etcd = BTreeSet::new();
            let mut in_secret: Option<String> = None;
            let mut unpublished_at = BTreeMap::new();
            let last_steps = [("a".to_owned(), true, 0), ("a".to_owned(), true, GRACE.as_secs())];
            for (user, publishes, seconds) in steps.into_iter().chain(last_steps) {
                now += Duration::from_secs(seconds);
                let credentials = certificate_for(&user);
                let mut next = next_record(stored.as_ref(), record("uid"), &credentials);
                prop_assert_eq!(&next_record(Some(&next), record("uid"), &credentials), &next);
                in_etcd.insert(user.clone());
                if publishes && let Some(old) = in_secret.replace(user) {
                    unpublished_at.insert(old, now);
                }
                for change in expire_users(&mut next, publishes, now, GRACE) {
                    let Change::DeleteUser { user } = change else { panic!("{change:?}") };
                    prop_assert_ne!(Some(&user), in_secret.as_ref());
                    prop_assert!(unpublished_at.get(&user).is_none_or(|at| now >= *at + GRACE));
                    prop_assert!(in_etcd.remove(&user));
                }
                prop_assert_eq!(&next.users().cloned().collect::<BTreeSet<_>>(), &in_etcd);
                stored = Some(next);
            }
            prop_assert_eq!(in_etcd, BTreeSet::from(["a".to_owned()]));
        }
    }

    #[test]
    fn an_earlier_ready_counts_only_on_the_same_cluster_and_timeline() {
        let (first, restored) = (timeline("a", "a"), timeline("a", "restored"));
        let status = |reason, seen: Option<&Timeline>| {
            let last_seen = seen.map(|timeline| seen_on(timeline, 5));
            let mut status =
                TenantStatus { cluster: Some(cluster("a")), last_seen, ..Default::default() };
            let ready =
                if reason == "Ready" { ConditionStatus::True } else { ConditionStatus::False };
            status.conditions.set(ConditionType::Ready, ready.because(reason, ""), None);
            status
        };
        for (reason, seen, name, now, expected) in [
            ("Ready", Some(&first), "a", &first, true),
            ("Ready", Some(&restored), "a", &restored, true),
            ("QuotaExceeded", Some(&first), "a", &first, true),
            ("Ready", None, "a", &first, true),
            ("Ready", None, "a", &restored, false),
            ("Ready", Some(&first), "a", &restored, false),
            ("Ready", Some(&first), "alias", &first, false),
            ("DataLost", Some(&first), "a", &first, false),
        ] {
            let status = status(reason, seen);
            assert_eq!(worked_on(&status, &cluster(name), now), expected, "{status:?} on {now:?}");
        }
    }

    #[test]
    fn credentials_are_verified_whenever_in_doubt_and_cost_no_login_at_rest() {
        for [is_unchanged, is_due, is_issuer_missing] in flags() {
            for is_verified in [None, Some(false), Some(true)] {
                let state =
                    CredentialState { is_unchanged, is_due, is_verified, is_issuer_missing };
                let check = state.check_needed();
                if !is_unchanged || is_verified == Some(false) {
                    assert_eq!(check, Some(Check::Login), "a change is unverified: {state:?}");
                } else if !is_due {
                    assert_eq!(check, None, "a restart or a wake-up costs a check: {state:?}");
                } else {
                    // A token says nothing about a certificate, or about another process's login.
                    let token_is_enough = is_verified.is_some() && !is_issuer_missing;
                    let expected = if token_is_enough { Check::Token } else { Check::Login };
                    assert_eq!(check, Some(expected), "{state:?}");
                }
            }
        }
    }

    #[test]
    fn a_failure_revokes_only_a_password_that_a_rollback_may_have_brought_back() {
        use Fallback::*;
        use ReconcileError::*;
        let problem = |reason: Reason| reason.because("");
        // The last column is for a password tenant after a rollback.
        for (error, usually, with_old_password) in [
            (Stalled(problem(Reason::SecretNotFound)), Some(Confine), Some(Revoke)),
            (Waiting(problem(Reason::ClusterNotReady)), Some(Confine), Some(Confine)),
            (Transient(problem(Reason::CertificatesNotConfigured)), Some(Confine), Some(Confine)),
            (etcd::Error::NoSpace.into(), None, None),
            (etcd::Error::Raced.into(), None, None),
            (Undecided, None, None),
        ] {
            assert_eq!(fallback(&error, CredentialMode::Password, true), with_old_password);
            assert_eq!(fallback(&error, CredentialMode::Password, false), usually, "{error:?}");
            for rolled_back in [false, true] {
                assert_eq!(
                    fallback(&error, CredentialMode::Tls, rolled_back),
                    usually,
                    "{error:?}"
                );
            }
        }
    }
}
