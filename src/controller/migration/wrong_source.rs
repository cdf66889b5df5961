//! Decides how long a migration may wait for a tenant that is not on its source.
//!
//! Without a limit, it would start unexpectedly when the tenant next moved there.

use std::collections::BTreeSet;
use std::time::Duration;

use api::{EtcdTenant, EtcdTenantMigration, ObjectKey, Phase, Reason};
use jiff::Timestamp;

use super::MigrationScope;

/// Time for the rest of a set of manifests to be applied.
const GRACE: Duration = Duration::from_secs(60);

/// Returns `None` if another migration has taken the tenant from this source.
pub fn deadline(scope: &MigrationScope<'_>, tenant: &EtcdTenant) -> Option<Timestamp> {
    let own = &scope.object;
    let others = scope.context.index.migrations.select(|other| {
        other.spec.tenant_ref == own.spec.tenant_ref && other.metadata.uid != own.metadata.uid
    });
    deadline_among(own, others.iter().map(|other| &**other).collect(), tenant.current_cluster()?)
}

fn deadline_among(
    own: &EtcdTenantMigration,
    others: Vec<&EtcdTenantMigration>,
    current: &ObjectKey,
) -> Option<Timestamp> {
    let created = own.metadata.creation_timestamp.as_ref()?.0;
    let has_won = |other: &&EtcdTenantMigration| {
        let completed = other.status.as_ref().and_then(|it| it.completion_time.as_ref());
        other.spec.source == own.spec.source
            && (other.phase() == Phase::CuttingOver || completed.is_some_and(|it| it.0 > created))
    };
    let reason = own.status.as_ref().and_then(|status| status.conditions.ready_reason());
    if reason == Some(Reason::AlreadyMigrating.into()) || others.iter().any(has_won) {
        return None;
    }
    // The clusters that a chain of pending migrations will take the tenant to.
    let mut ahead = BTreeSet::from([current]);
    let open = || others.iter().filter(|it| !it.phase().has_ended());
    while let Some(next) =
        open().find(|it| ahead.contains(&it.spec.source) && !ahead.contains(&it.spec.target))
    {
        ahead.insert(&next.spec.target);
    }
    let is_next_in_line = own.spec.source != *current && ahead.contains(&own.spec.source);
    Some(if is_next_in_line { Timestamp::MAX } else { created + GRACE })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const CREATED: &str = "2027-01-01T00:00:00Z";

    fn migration(source: &str, target: &str, status: Value) -> EtcdTenantMigration {
        let key = |name: &str| json!({"namespace": "n", "name": name});
        let spec = json!({"tenantRef": key("t"), "source": key(source), "target": key(target)});
        let metadata = json!({"creationTimestamp": CREATED});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status}))
            .unwrap()
    }

    #[test]
    fn only_a_migration_that_is_next_in_line_waits_for_long() {
        let (own, current) = (migration("c", "d", Value::Null), ObjectKey::new("n", "a"));
        let deadline = |others: &[EtcdTenantMigration]| {
            deadline_among(&own, others.iter().collect(), &current)
        };
        let open = |source, target| migration(source, target, Value::Null);
        let soon = Some(CREATED.parse::<Timestamp>().unwrap() + GRACE);
        assert_eq!(deadline(&[]), soon);
        assert_eq!(deadline(&[open("b", "c"), open("a", "b")]), Some(Timestamp::MAX));
        assert_eq!(deadline(&[open("d", "c")]), soon);
        assert_eq!(deadline(&[migration("a", "c", json!({"phase": "Failed"}))]), soon);

        let done =
            |time| migration("c", "a", json!({"phase": "Completed", "completionTime": time}));
        assert_eq!(deadline(&[done("2027-01-01T00:00:01Z"), open("a", "c")]), None);
        assert_eq!(deadline(&[done("2026-01-01T00:00:00Z"), open("a", "c")]), Some(Timestamp::MAX));
    }
}
