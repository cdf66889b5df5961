//! What a tenant does while its record names a restore.

use api::{Reason, names};
use etcd::record::{Record, Restore};
use kube::ResourceExt;

use super::TenantScope;
use crate::accounts::Tenancy;
use crate::runtime::{Outcome, PendingEvent, ReconcileError};

/// The value of `accept-data-loss` that accepts these half restored keys, and no later ones.
fn token(restore: &Restore, tenancy: &Tenancy) -> String {
    format!("{}/{}", restore.id, tenancy.entry.revision())
}

/// Frees the tenant from a restore that no longer runs, if that has written nothing or a person agrees.
pub async fn release_if_abandoned(
    scope: &mut TenantScope<'_>,
    tenancy: &mut Tenancy,
) -> Outcome<()> {
    let Some(record) = tenancy.own_record().cloned() else { return Ok(()) };
    let Some(restore) =
        record.restoring.as_ref().filter(|it| !scope.context.index.is_restoring(scope.key, it))
    else {
        return Ok(());
    };
    if restore.is_partial {
        let accepted = scope.object.annotations().get(names::ACCEPT_DATA_LOSS);
        if accepted.is_none_or(|value| value.trim() != token(restore, tenancy)) {
            return Ok(());
        }
        scope.emit(PendingEvent::warning(
            "DataLossAccepted",
            "the tenant goes on with its half restored keys",
        ));
    }
    tenancy.update_unless_full(Record { restoring: None, ..record }).await
}

/// Fails while a restore keeps the tenant read-only.
pub fn check(scope: &TenantScope<'_>, tenancy: &Tenancy) -> Outcome<()> {
    let Some(restore) = tenancy.own_record().and_then(|record| record.restoring.as_ref()) else {
        return Ok(());
    };
    let name = &restore.name;
    if scope.context.index.is_restoring(scope.key, restore) {
        let message =
            format!("the tenant is read-only while the EtcdTenantRestore {name} writes its keys");
        return Err(ReconcileError::Waiting(Reason::Restoring.because(message)));
    }
    let undo = restore
        .undo_revision
        .map(|it| format!(", such as one to the revision {it} from before it"));
    Err(Reason::Restoring.because(format!(
        "the EtcdTenantRestore {name} stopped half way, so the tenant stays read-only. Delete and apply it again, or apply another{}, or go on with the keys as they are by annotating this tenant with {}={}",
        undo.unwrap_or_default(),
        names::ACCEPT_DATA_LOSS,
        token(restore, tenancy)
    )).into())
}
