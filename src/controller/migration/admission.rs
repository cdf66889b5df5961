//! Reads what the preflight checks need from both etcds, and writes the two records that start a migration.

use std::sync::Arc;

use api::{EtcdTenant, Phase, Problem, Reason};
use etcd::capacity::{BYTES_PER_REVISION, MAX_UNCOMMITTED_BYTES, space_for, space_to_delete};
use etcd::record::{Guards, PastMove, Record, State};
use etcd::{Prefix, mirror};
use kube::ResourceExt;

use super::preflight::{self, MigrationOptions, TargetState};
use super::{MigrationScope, REPORT_INTERVAL, holder, id, in_progress, set_phase, store};
use crate::accounts::account::Account;
use crate::accounts::handover::Side;
use crate::accounts::{Tenancy, claim};
use crate::runtime::{Outcome, ReconcileError};

/// A migration that may start, with the tenant's record on each side.
pub struct Admitted {
    pub source: Tenancy,
    pub target: Tenancy,
    pub prefix: Prefix,
    guards: Guards,
    tenant_uid: String,
}

/// Runs every check but that of capacity. It writes nothing.
pub async fn admit(
    scope: &mut MigrationScope<'_>,
    tenant: &EtcdTenant,
    source: Tenancy,
) -> Outcome<Admitted> {
    let migration = Arc::clone(&scope.object);
    let (spec, not_ready) = (&migration.spec, || in_progress("waiting for the tenant to be Ready"));
    let cluster = tenant.current_cluster().ok_or_else(not_ready)?;
    if *cluster != spec.source {
        let message = format!(
            "the tenant is stored on {cluster}, not on {}; create a migration from there",
            spec.source
        );
        return Err(Reason::WrongSource.because(message).into());
    }
    source.check_owner()?;
    let target = store(scope, &spec.target)?;
    check_unheld(scope, &source)?;
    // This includes a leftover fence: its move may still be recorded, so the copy must not be touched.
    let Some(record) = source.own_record().filter(|_| source.is_steady()) else {
        scope.waker.wake_within(REPORT_INTERVAL);
        return Err(not_ready());
    };
    // After a rollback, the tenant first has to check its keys, and any loss has to be accepted.
    let is_checked = tenant.status.as_ref().is_some_and(|status| {
        let timeline = status.last_seen.as_ref().map_or(&source.store.id, |seen| &seen.timeline);
        *timeline == source.store.timeline.id && !status.writes_lost
    });
    if !is_checked {
        return Err(not_ready());
    }
    // Manifests that are applied again after a restore of Kubernetes include migrations that ran long ago.
    let is_rerun = |past: &PastMove| {
        past.name == scope.key.name && Some(&past.tenant_uid) != tenant.metadata.uid.as_ref()
    };
    if record.moves.iter().any(is_rerun) {
        let message = "a migration of this name has already moved this tenant's keys; delete it, or, to move them again, use another name";
        return Err(Reason::WrongSource.because(message).into());
    }
    let prefix = record.prefix.clone();
    if record.area.is_some() {
        let fault = "a gateway serves this tenant, and such a tenant cannot be moved; restore its backup into a tenant on the target";
        return Err(Problem::invalid_field("spec.tenantRef", fault).into());
    }
    preflight::check_policy(tenant, &source.store, &target, &prefix)?;

    let target = Tenancy::read(target, &spec.tenant_ref).await?;
    target.check_owner()?;
    check_unheld(scope, &target)?;
    if target.has_area() {
        let message = "the target retains the keys of a gateway tenant of this name; apply that tenant there, and delete it with deletionPolicy: Delete";
        return Err(Reason::TargetNotEmpty.because(message).into());
    }
    let state = preflight::classify_target((&source.store.timeline, record), target.own_record());
    let guards = check_target(scope, &target, state, &prefix).await?;
    let (from, to) = (&source.store.connection, &target.store.connection);
    let tenant_uid = tenant.uid().unwrap_or_default();
    match mirror::find_lease_conflict(from, to, &prefix).await? {
        Some(lease) => Err(ReconcileError::Waiting(preflight::lease_conflict(lease))),
        None => Ok(Admitted { source, target, prefix, guards, tenant_uid }),
    }
}

impl Admitted {
    /// Makes sure that the copy cannot fill the target, which would stop all its tenants.
    pub async fn check_capacity(&self, options: &MigrationOptions) -> Outcome<()> {
        let (source, target) = (&self.source.store.connection, &self.target.store.connection);
        let (from, to, spare, stale) = tokio::try_join!(
            source.report(),
            target.revision(),
            target.spare_bytes(),
            target.measure(&self.prefix)
        )?;
        // A tenant that moves back has its old keys there, and deleting them takes space too.
        let spare = spare - space_to_delete(stale.keys, stale.key_bytes);
        let gap = if options.preserves_revisions { (from.revision - to).max(0) } else { 0 };
        let gap_bytes = gap.saturating_mul(BYTES_PER_REVISION);
        preflight::check_gap(gap)?;
        // Measuring the tenant is skipped where the whole source would fit three times over.
        let whole_source = from.used_bytes.saturating_add(MAX_UNCOMMITTED_BYTES);
        if whole_source.saturating_mul(3).saturating_add(gap_bytes) <= spare {
            return Ok(());
        }
        let size = source.measure(&self.prefix).await?;
        let needed = space_for(size.keys, size.bytes) + space_to_delete(size.keys, size.key_bytes);
        Ok(preflight::check_capacity(needed, (gap, gap_bytes), spare)?)
    }

    /// Records the migration in its status, then on the source, then on the target.
    pub async fn record(&mut self, scope: &mut MigrationScope<'_>) -> Outcome<()> {
        let Self { source, target, prefix, guards, tenant_uid } = self;
        let (migration, index) = (id(&scope.object), &scope.context.index);
        let is_new = !std::mem::replace(&mut scope.status.unfinished, true);
        if holder(target) != Some(&migration) {
            // The copy that this revision belongs to is gone.
            scope.status.resume_revision = None;
        }
        set_phase(scope, Phase::Copying);
        scope.save_status().await?;
        // Checked after the save, since from then on this migration blocks the cluster's deletion.
        if is_new && index.clusters.live(&target.store.cluster).is_none() {
            return Err(ReconcileError::Stale);
        }

        let record = source.own_record().ok_or(ReconcileError::Stale)?;
        let leaving = record.in_state(State::Leaving { migration: migration.clone() });
        source.update(leaving).await?;
        index.tenants.wake(&scope.object.spec.tenant_ref);

        let old = target.state();
        let returning =
            matches!(old, Some(State::Moved { .. } | State::Incoming { returning: true, .. }));
        let state = State::Incoming { migration, from: source.store.reference(), returning };
        let fresh = Record::new(&target.store.owner_id, tenant_uid, prefix.clone());
        let incoming = target.own_record().unwrap_or(&fresh).in_state(state);
        Ok(target.store.connection.write_record(&mut target.entry, incoming, guards).await?)
    }
}

/// Fails while a restore or another migration needs the tenant's record on this side.
fn check_unheld(scope: &MigrationScope<'_>, tenancy: &Tenancy) -> Outcome<()> {
    if let Some(restore) =
        tenancy.own_record().filter(|it| it.is_live()).and_then(|it| it.restoring.as_ref())
    {
        return Err(ReconcileError::Waiting(Reason::TenantBusy.because(format!(
            "the EtcdTenantRestore {} holds this tenant; the move starts when that has ended",
            restore.name
        ))));
    }
    let other = match tenancy.state() {
        // The migration that moved the tenant away needs this record until it has completed.
        Some(State::Moved { migration, .. }) => Some(migration),
        _ => holder(tenancy),
    };
    match other.filter(|it| **it != id(&scope.object) && scope.context.index.is_unfinished(it)) {
        Some(other) => Err(ReconcileError::Waiting(Reason::AlreadyMigrating.because(format!(
            "the EtcdTenantMigration {} holds this tenant; wait for it, or delete it",
            other.name
        )))),
        None => Ok(()),
    }
}

/// Checks that nothing on the target is in the way. Returns what must still hold when its record is written.
async fn check_target(
    scope: &MigrationScope<'_>,
    target: &Tenancy,
    state: TargetState,
    prefix: &Prefix,
) -> Outcome<Guards> {
    let (connection, cluster, role) =
        (&target.store.connection, &target.store.cluster, &target.entry.role);
    if !scope.status.unfinished && scope.context.index.clusters.live(cluster).is_none() {
        let message = format!("the EtcdCluster {cluster} is being deleted; choose another target");
        return Err(ReconcileError::Waiting(Reason::ClusterNotReady.because(message)));
    }
    match state {
        TargetState::OtherPrefix => Err(Reason::PrefixConflict.because(format!(
            "{cluster} remembers this tenant under another prefix; delete its keys and _etcdetcetc/tenants/{role} there"
        ))),
        TargetState::Live => Err(Reason::IdentityConflict.because(format!(
            "{role} is live on {cluster} too; if that copy is stale, delete its user, its role, its keys and _etcdetcetc/tenants/{role} there"
        ))),
        TargetState::MustBeEmpty(why) if connection.has_keys(prefix).await? => Err(Reason::TargetNotEmpty.because(format!(
            "{cluster} has keys under {prefix} that {why}, and they are never overwritten; delete them, or choose another target"
        ))),
        TargetState::MustBeEmpty(_) | TargetState::Overwritable => Ok(()),
    }?;
    if target.own_record().is_none_or(|record| record.user.is_none()) {
        Account::observe(connection, role, [role]).await?.check_names(None, role)?;
    }
    if target.own_record().is_some() {
        return Ok(Guards::default());
    }
    let (_, guards) =
        claim::check_prefix(target, &scope.object.spec.tenant_ref, None, scope.due_since).await?;
    Ok(Guards { no_keys_under: Some(prefix.clone()), ..guards })
}
