//! What a tenant does while its record names an unfinished import.

use api::{Reason, names};
use etcd::record::{Import, Record};
use kube::ResourceExt;

use super::TenantScope;
use crate::accounts::Tenancy;
use crate::runtime::{Outcome, PendingEvent, ReconcileError};

/// The value of `accept-data-loss` that accepts this partial copy, and no later one.
fn token(import: &Import, tenancy: &Tenancy) -> String {
    format!("{}/{}", import.id, tenancy.entry.revision())
}

/// Opens the tenant with the partial copy of an import that is gone, if a person agrees.
pub async fn release_if_accepted(
    scope: &mut TenantScope<'_>,
    tenancy: &mut Tenancy,
) -> Outcome<()> {
    let Some(mut record) = tenancy.own_record().cloned() else { return Ok(()) };
    let accepted = scope.object.annotations().get(names::ACCEPT_DATA_LOSS).map(|it| it.trim());
    let is_accepted = |it: &Import| {
        !scope.context.index.is_importing(scope.key, it) && accepted == Some(&token(it, tenancy))
    };
    if !record.importing().is_some_and(is_accepted) {
        return Ok(());
    }
    // The source's clients may have seen any revision. An area of no timeline is rebased above them all.
    record.area.iter_mut().for_each(|area| area.timeline.clear());
    scope.emit(PendingEvent::warning(
        "DataLossAccepted",
        "the tenant goes on with the keys that were imported",
    ));
    Ok(tenancy.update(Record { import: None, ..record }).await?)
}

/// Fails while the tenant is closed.
pub fn check(scope: &mut TenantScope<'_>, tenancy: &Tenancy) -> Outcome<()> {
    let Some(import) = tenancy.own_record().and_then(Record::importing) else { return Ok(()) };
    // The copy has no client's write to lose, and is measured once it is open.
    scope.status.usage = None;
    scope.status.last_seen.iter_mut().for_each(|seen| seen.key_revision = None);
    let name = &import.name;
    if scope.context.index.is_importing(scope.key, import) {
        let message = format!(
            "the tenant is closed to clients until the EtcdTenantImport {name} has cut over"
        );
        return Err(ReconcileError::Waiting(Reason::Importing.because(message)));
    }
    Err(Reason::Importing.because(format!(
        "the EtcdTenantImport {name} stopped half way, so the tenant stays closed. Delete and apply it again if its source is intact, or go on with the keys that it has copied by annotating this tenant with {}={}",
        names::ACCEPT_DATA_LOSS,
        token(import, tenancy)
    )).into())
}
