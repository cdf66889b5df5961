//! Validates a migration's spec, and finds the reasons to refuse it. Pure.

use std::time::Duration;

use api::{
    CredentialMode, DurationText, EtcdTenant, MigrationSpec, ObjectKey, Problem, QuotaAction,
    Reason, Revisions, rounded_size,
};
use etcd::Error;
use etcd::mirror::{Fault, RAISE_LIMIT};
use etcd::record::{Record, State};
use etcd::timeline::Timeline;

use super::transfer::Transfer;
use crate::accounts::{identity, locate};
use crate::clusters::Store;
use crate::gateways::OLDEST_ETCD;
use crate::runtime::Outcome;

/// Less than half the rate of one member on loopback, since real members wait for disks and peers.
const REVISIONS_PER_SECOND: i64 = 10_000;
const TOO_SLOW: &str = "would take more than ten minutes";
const TOO_BIG: &str = "could fill the target";

/// A migration's spec, parsed and validated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MigrationOptions {
    pub max_pause: Duration,
    pub preserves_revisions: bool,
    pub reconnect_window: Duration,
    pub delete_source_after: Option<Duration>,
}

impl MigrationOptions {
    pub fn new(spec: &MigrationSpec) -> Result<Self, Problem> {
        let read = |field: &str, text: &DurationText| {
            text.parse().map_err(|fault| Problem::invalid_field(field, fault))
        };
        let max_pause = read("spec.maxPause", &spec.max_pause)?;
        if max_pause.is_zero() {
            let fault = "a cutover always takes some time; allow it 1s or more";
            return Err(Problem::invalid_field("spec.maxPause", fault));
        }
        let delay = spec.delete_source_after.as_ref();
        Ok(Self {
            max_pause,
            preserves_revisions: spec.revisions == Revisions::Preserve,
            reconnect_window: read("spec.reconnectWindow", &spec.reconnect_window)?,
            delete_source_after: delay.map(|it| read("spec.deleteSourceAfter", it)).transpose()?,
        })
    }
}

fn refuse(reason: Reason, message: String) -> Outcome<()> {
    Err(reason.because(message).into())
}

/// Checks that the specs of the tenant and of both clusters allow the move. It is repeated until the cutover.
pub fn check_policy(
    tenant: &EtcdTenant,
    source: &Store,
    target: &Store,
    transfer: &Transfer,
) -> Outcome<()> {
    let Transfer { prefix, source_gateway, target_gateway, .. } = transfer;
    let (key, from, to) = (ObjectKey::of(tenant), &source.cluster, &target.cluster);
    let changes_access =
        transfer.is_in_place && source_gateway.is_some() != target_gateway.is_some();
    if source.id == target.id && !changes_access {
        let message =
            format!("{from} and {to} lead to one and the same etcd; choose another target");
        return refuse(Reason::SameStore, message);
    }
    for store in [source, target] {
        store.check_writable()?;
        locate::check_allowed(store, &key)?;
    }
    if target_gateway.is_some() && target.version.is_some_and(|it| it < OLDEST_ETCD) {
        let message =
            format!("{to} has a gateway, which needs etcd {OLDEST_ETCD} or later; upgrade it");
        return refuse(Reason::ClusterNotReady, message);
    }
    let can_issue = |store: &Store| matches!(store.issuer, Some(Ok(_)));
    let has_own_certificate =
        source_gateway.is_none() && source.demands_certificate && !can_issue(source);
    let needs_issuer = tenant.spec.credential_mode == CredentialMode::Tls
        || (target.demands_certificate && !has_own_certificate);
    if target_gateway.is_none() && needs_issuer && !can_issue(target) {
        let message = format!(
            "the tenant needs a certificate for {to}, which cannot issue one; set spec.tenantCertificates there, and see its CanIssueCertificates condition"
        );
        return refuse(Reason::CertificatesNotConfigured, message);
    }
    if identity::assigned_prefix(&key, &target.policy.chosen_prefixes) != *prefix {
        let message = format!(
            "the tenant's prefix {prefix} cannot change; give it the same one in spec.tenantOverrides of {to}"
        );
        return refuse(Reason::PrefixConflict, message);
    }
    let usage = tenant.status.as_ref().and_then(|status| status.usage).unwrap_or_default();
    let quota = target.policy.quota_for(&key).filter(|it| it.action == QuotaAction::ReadOnly);
    if let Some(bytes) = quota.map(|it| it.bytes).filter(|it| usage.bytes.unsigned_abs() > *it) {
        let message = format!(
            "the tenant would be read-only on {to}, being over its quota of {bytes} bytes there; raise that"
        );
        return refuse(Reason::TargetTooSmall, message);
    }
    Ok(())
}

/// What the tenant's record on the target means for a migration to there.
#[derive(Debug, PartialEq)]
pub enum TargetState {
    /// Any keys there are a stale copy of what the source has.
    Overwritable,
    /// Any keys there must be kept. The text says why.
    MustBeEmpty(&'static str),
    OtherPrefix,
    Live,
}

pub fn classify_target(source: (&Timeline, &Record), target: Option<&Record>) -> TargetState {
    let (timeline, at_source) = source;
    let Some(record) = target else { return TargetState::MustBeEmpty("are somebody else's") };
    match &record.state {
        _ if record.prefix != at_source.prefix => TargetState::OtherPrefix,
        State::Active | State::Leaving { .. } | State::Fenced { .. } => TargetState::Live,
        State::Released => TargetState::MustBeEmpty("a deleted tenant of this name retained"),
        State::Incoming { from, .. } if from.is_on(timeline) => TargetState::Overwritable,
        State::Moved { .. } if at_source.supersedes(record) => TargetState::Overwritable,
        State::Incoming { .. } | State::Moved { .. } => {
            TargetState::MustBeEmpty("may be the last copy of data that this tenant has lost")
        }
    }
}

/// Fails if raising the target's revision by `gap` would take too long.
pub fn check_gap(gap: i64) -> Result<(), Problem> {
    let is_quick = gap <= REVISIONS_PER_SECOND * RAISE_LIMIT.as_secs() as i64;
    if is_quick { Ok(()) } else { Err(gap_too_large(gap, TOO_SLOW)) }
}

/// Fails if a tenant that leaves its gateway on one etcd would take too long to raise it by `gap` in the pause.
pub fn check_gap_in_place(gap: i64, max_pause: Duration) -> Result<(), Problem> {
    if gap as f64 <= REVISIONS_PER_SECOND as f64 * max_pause.as_secs_f64() / 2.0 {
        return Ok(());
    }
    Err(Reason::RevisionGapTooLarge.because(format!(
        "the tenant's clients count {gap} revisions more than its etcd, which cannot make those within maxPause; raise that, move the tenant to another etcd, or migrate with revisions: Reset and restart every client"
    )))
}

pub fn keys_outside_prefix(fault: &Fault) -> Problem {
    Reason::KeysOutsidePrefix.because(format!(
        "{fault}, and without a gateway it can have no other; delete such keys, or choose a target with a gateway"
    ))
}

/// Fails unless the keys, and the `gap_bytes` that raising the revision by `gap` writes, fit into `spare`.
pub fn check_capacity(
    needed: i64,
    (gap, gap_bytes): (i64, i64),
    spare: i64,
) -> Result<(), Problem> {
    if needed > spare {
        let [needed, spare] = [needed, spare.max(0)].map(|it| rounded_size(it.unsigned_abs()));
        let message = format!(
            "the tenant needs about {needed}, and the target has {spare} to spare; compact and defragment it, or raise its --quota-backend-bytes"
        );
        return Err(Reason::TargetTooSmall.because(message));
    }
    if needed.saturating_add(gap_bytes) > spare { Err(gap_too_large(gap, TOO_BIG)) } else { Ok(()) }
}

pub fn lease_conflict(lease: i64) -> Problem {
    let fix = "wait until it ends on either side, or choose another target";
    Reason::LeaseConflict.because(format!("{}; {fix}", Fault::LeaseTaken(lease)))
}

fn gap_too_large(gap: i64, danger: &str) -> Problem {
    // Rounded to two digits, so that a busy source does not keep changing the message.
    let unit = 10_i64.pow(gap.max(1).ilog10().saturating_sub(1));
    Reason::RevisionGapTooLarge.because(format!(
        "raising the target by about {} revisions {danger}; choose a managed target with a higher bootstrap.minRevision, restore the target with \
         `etcdutl snapshot restore --bump-revision`, shorten reconnectWindow, or migrate with revisions: Reset and restart every client",
        gap / unit * unit
    ))
}

/// Why the migration fails, if retrying cannot fix this fault of the copy.
pub fn permanent_failure(fault: &Fault) -> Option<Problem> {
    Some(match fault {
        Fault::Mismatch(_) => Reason::VerificationFailed.because(format!(
            "{fault}, so something else writes to the target's prefix; the copy is kept for you to look at until this is deleted"
        )),
        Fault::NoOrigin(_) => Reason::VerificationFailed.because(format!("{fault}, so something else has changed its area there; put that key again")),
        Fault::OutsidePrefix(_) => keys_outside_prefix(fault),
        Fault::LeaseTaken(lease) => lease_conflict(*lease),
        Fault::Oversized { .. } => Reason::TargetTooSmall.because(format!("{fault}; raise its --max-request-bytes to the source's")),
        Fault::GapTooLarge(gap) => gap_too_large(*gap, TOO_SLOW),
        Fault::NoCapacityToRaise(gap) => gap_too_large(*gap, TOO_BIG),
        Fault::NoCapacity => Reason::TargetTooSmall.because(format!("{fault}; compact and defragment it, or raise its --quota-backend-bytes")),
        Fault::Etcd(Error::NoSpace) => Reason::TargetTooSmall.because("an etcd ran out of space during the copy; see its EtcdCluster, and raise its --quota-backend-bytes"),
        Fault::Etcd(_) | Fault::NotAhead | Fault::LeaseLost => return None,
    })
}

#[cfg(test)]
pub(super) mod tests {
    use etcd::Prefix;
    use etcd::record::{MigrationId, PastMove, StoreRef};

    use super::*;

    pub fn timeline(id: &str) -> Timeline {
        Timeline::new("source".into(), id.into(), Default::default())
    }

    pub fn migration(uid: &str) -> MigrationId {
        MigrationId { name: "move".into(), uid: uid.into() }
    }

    pub fn store() -> StoreRef {
        let (store_id, namespace, name) = ("source".into(), "platform".into(), "hub".into());
        StoreRef { store_id, namespace, name, timeline: None, revision: None }
    }

    /// An `Active` record whose keys came through the migration with this UID.
    pub fn record(moved_by: &str) -> Record {
        let (name, tenant_uid, uid) = ("move".into(), "tenant".into(), moved_by.into());
        let moves = vec![PastMove { name, tenant_uid, uid, from: None, area: None }];
        Record { moves, ..Record::new("owner", "tenant", Prefix::folder("/app")) }
    }

    /// Every state, for the migration with this UID.
    pub fn states(uid: &str) -> [State; 6] {
        [
            State::Active,
            State::Leaving { migration: migration(uid) },
            State::Fenced { migration: migration(uid) },
            State::Released,
            State::Moved { migration: migration(uid), to: store() },
            State::Incoming { migration: migration(uid), from: store(), returning: false },
        ]
    }

    #[test]
    fn keys_on_the_target_are_overwritten_only_if_the_source_is_known_to_have_them() {
        let overwritable = |timeline: Timeline, at_source: Record| {
            states("1").map(|state| {
                let target = record("0").in_state(state);
                classify_target((&timeline, &at_source), Some(&target)) == TargetState::Overwritable
            })
        };
        let only = |moved, incoming| [false, false, false, false, moved, incoming];
        assert_eq!(overwritable(timeline("source"), record("1")), only(true, true));
        assert_eq!(overwritable(timeline("source"), record("another move")), only(false, true));
        assert_eq!(overwritable(timeline("restored"), record("1")), only(true, false));
        let other_prefix = Record { prefix: Prefix::folder("/other"), ..record("1") };
        assert_eq!(overwritable(timeline("source"), other_prefix), [false; 6]);
        let unrecorded = classify_target((&timeline("source"), &record("1")), None);
        assert!(matches!(unrecorded, TargetState::MustBeEmpty(_)));
    }

    #[test]
    fn the_refusal_blames_the_keys_first_and_then_the_revisions() {
        let reason =
            |needed, gap_bytes, spare| check_capacity(needed, (12_345, gap_bytes), spare).err();
        assert_eq!(reason(60, 40, 100), None);
        assert_eq!(reason(101, 40, 100).unwrap().reason, Reason::TargetTooSmall);
        assert_eq!(reason(0, 0, -5).unwrap().reason, Reason::TargetTooSmall);
        assert!(reason(60, i64::MAX, 100).unwrap().message.contains("about 12000 revisions"));
        assert_eq!([6_000_000, 6_000_001].map(|gap| check_gap(gap).is_ok()), [true, false]);
    }
}
