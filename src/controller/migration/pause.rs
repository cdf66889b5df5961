//! Stops a migration for the `paused` annotation on it, on its tenant or on one of its clusters.
//!
//! A pause in the middle of a cutover would leave the tenant read-only. So those objects delay
//! their pause until the migration's `Synced` condition has the reason `Paused`.

use api::{ObjectKey, Phase};

use super::{MigrationScope, REPORT_INTERVAL};
use crate::accounts::Tenancy;
use crate::accounts::handover::Side;
use crate::runtime::{Kind, Outcome, in_progress, is_paused};

/// Fails if any of those objects has the annotation.
pub fn check(scope: &MigrationScope<'_>) -> Outcome<()> {
    let (spec, index) = (&scope.object.spec, &scope.context.index);
    check_one(&*scope.object)?;
    index.tenants.get(&spec.tenant_ref).iter().try_for_each(|it| check_one(&**it))?;
    let clusters = [&spec.source, &spec.target].map(|key| index.clusters.get(key));
    clusters.iter().flatten().try_for_each(|it| check_one(&**it))
}

fn check_one<K: Kind>(object: &K) -> Outcome<()> {
    let paused = || in_progress(format!("the {} {} is paused", K::NAME, ObjectKey::of(object)));
    if is_paused(object) { Err(paused()) } else { Ok(()) }
}

/// Whether a pause is asked for, and no fence is left. `source` is `None` if it cannot be read.
pub async fn may_begin(scope: &MigrationScope<'_>, source: Option<&Tenancy>) -> bool {
    if check(scope).is_ok() {
        return false;
    }
    let Some(source) = source else { return scope.status.phase != Phase::CuttingOver };
    let is_open = source.is_steady() && source.is_fenced().await.is_ok_and(|fenced| !fenced);
    if !is_open {
        // The tenant's reconciler lifts the fence, and no watch reports that.
        scope.waker.wake_within(REPORT_INTERVAL);
    }
    is_open
}
