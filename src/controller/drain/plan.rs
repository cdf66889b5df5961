//! Where each tenant of a drain stands, and how many more may start. Pure.

use api::{
    ConditionStatus, ConditionType, Cutover, DirectTenants, DrainSpec, EtcdTenant,
    EtcdTenantMigration, Phase, Reason,
};
use jiff::Timestamp;

use crate::runtime::{is_paused, is_terminating};

/// Half of the migrations that the operator runs at once, since a staged one holds its turn until a person acts.
const MAX_STAGED: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    /// It needs a migration with this cutover.
    Due(Cutover),
    Copying(Cutover),
    /// Its copy waits for a manual cutover.
    Staged,
    /// It is being deleted, or something else moves it.
    Waiting,
    /// Its migration has changed nothing, and another target may do.
    Refused(String),
    /// With a reason and a message.
    Blocked(String, String),
}

/// `migration` is the drain's own for the tenant, unless that is complete.
pub fn standing(
    spec: &DrainSpec,
    tenant: &EtcdTenant,
    migration: Option<&EtcdTenantMigration>,
    now: Timestamp,
) -> Standing {
    let ready = tenant.status.as_ref().and_then(|it| it.conditions.get(ConditionType::Ready));
    let works = tenant.status.as_ref().is_some_and(|it| it.works());
    let phase = migration.map(EtcdTenantMigration::phase).unwrap_or_default();
    // A tenant may be briefly not Ready as it moves.
    let is_lasting =
        |since: Timestamp| phase != Phase::CuttingOver || now.duration_since(since).as_secs() > 30;
    if let Some(ready) = ready.filter(|it| !works && is_lasting(it.last_transition_time.0)) {
        return Standing::Blocked(ready.reason.clone(), ready.message.clone());
    }
    let Some(migration) = migration else {
        let is_direct = tenant.status.as_ref().is_some_and(|it| it.gateway.is_none());
        let is_migrating = tenant
            .status
            .as_ref()
            .is_some_and(|it| it.conditions.get(ConditionType::Migrating).is_some());
        return match spec.direct_tenants {
            _ if !works || is_terminating(tenant) || is_migrating => Standing::Waiting,
            DirectTenants::Skip if is_direct => Standing::Blocked(
                "Skipped".to_owned(),
                "it is direct; move it yourself, or change spec.directTenants".to_owned(),
            ),
            DirectTenants::Stage if is_direct => Standing::Due(Cutover::Manual),
            _ => Standing::Due(Cutover::Automatic),
        };
    };
    let (status, name) = (
        migration.status.clone().unwrap_or_default(),
        migration.metadata.name.as_deref().unwrap_or_default(),
    );
    let problem = status
        .conditions
        .get(ConditionType::Ready)
        .filter(|it| it.reason != <&str>::from(Reason::InProgress));
    match problem {
        Some(it) if it.reason == <&str>::from(Reason::DeletionBlocked) => Standing::Blocked(
            it.reason.clone(),
            format!("the EtcdTenantMigration {name} says: {}", it.message),
        ),
        _ if is_terminating(migration) => Standing::Waiting,
        Some(it) if phase == Phase::Pending && !status.unfinished && !is_paused(migration) => {
            Standing::Refused(format!("was refused as {}: {}", it.reason, it.message))
        }
        Some(it) => Standing::Blocked(
            it.reason.clone(),
            format!(
                "the EtcdTenantMigration {name} says: {}. Delete it to have the drain try again",
                it.message
            ),
        ),
        None if migration.spec.cutover == Cutover::Manual
            && status.conditions.is(ConditionType::Synced, ConditionStatus::True) =>
        {
            Standing::Staged
        }
        None => Standing::Copying(migration.spec.cutover),
    }
}

/// Blocks a tenant if `other`, which is not the drain's, holds it and will not end by itself.
pub fn held_by(other: &EtcdTenantMigration) -> Option<Standing> {
    let status = other.status.as_ref().filter(|it| it.unfinished && !it.phase.has_ended())?;
    let (ready, name) =
        (status.conditions.get(ConditionType::Ready)?, other.metadata.name.as_ref()?);
    let is_stuck = other.spec.cutover == Cutover::Manual
        || ready.reason != <&str>::from(Reason::InProgress)
        || status
            .conditions
            .get(ConditionType::Synced)
            .is_some_and(|it| it.reason == <&str>::from(Reason::Paused));
    is_stuck.then(|| {
        let message =
            format!("the EtcdTenantMigration {name} holds it, and says: {}", ready.message);
        Standing::Blocked(Reason::AlreadyMigrating.to_string(), message)
    })
}

/// The migrations that take the operator's turns, and that no [`Standing`] counts.
#[derive(Clone, Copy, Default)]
pub struct Others {
    /// The drain's own that are blocked, and may go on at any time.
    pub held_up: usize,
    /// Those with a manual cutover that are not the drain's.
    pub manual: usize,
}

/// Whether one more migration with `cutover` may start beside `all`.
pub fn may_start(spec: &DrainSpec, cutover: Cutover, all: &[Standing], others: Others) -> bool {
    let most = usize::try_from(spec.parallelism).unwrap_or(1);
    let copying = all.iter().filter(|it| matches!(it, Standing::Copying(_))).count();
    let manual = all
        .iter()
        .filter(|it| matches!(it, Standing::Staged | Standing::Copying(Cutover::Manual)))
        .count();
    let may_stage = manual < most && manual + others.manual + others.held_up < MAX_STAGED;
    copying < most
        && copying + others.held_up < 2 * most
        && (cutover == Cutover::Automatic || may_stage)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn staged_and_blocked_tenants_hold_up_no_move_that_needs_no_person() {
        let spec = json!({"clusterRef": {"namespace": "n", "name": "c"}, "parallelism": 2});
        let spec: DrainSpec = serde_json::from_value(spec).unwrap();
        let starts = |all: &[Standing]| {
            [Cutover::Automatic, Cutover::Manual]
                .map(|it| may_start(&spec, it, all, Others::default()))
        };
        let (copying, blocked) = (
            Standing::Copying(Cutover::Automatic),
            Standing::Blocked(String::new(), String::new()),
        );
        assert_eq!(starts(&[copying.clone(), blocked.clone(), blocked]), [true, true]);
        assert_eq!(starts(&[copying.clone(), Standing::Staged, Standing::Staged]), [true, false]);
        assert_eq!(starts(&[copying, Standing::Copying(Cutover::Manual)]), [false, false]);
        assert!(!may_start(&spec, Cutover::Manual, &[], Others { manual: MAX_STAGED, held_up: 0 }));
        assert_eq!(
            [3, 4].map(|held_up| may_start(
                &spec,
                Cutover::Automatic,
                &[],
                Others { held_up, manual: 0 }
            )),
            [true, false]
        );
    }
}
