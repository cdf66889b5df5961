//! Reads what the preflight checks need from both etcds, and writes the two records that start a migration.

use std::sync::Arc;

use api::{EtcdTenant, Phase, Reason};
use etcd::capacity::{BYTES_PER_REVISION, MAX_UNCOMMITTED_BYTES, space_for, space_to_delete};
use etcd::gate::Area;
use etcd::mirror;
use etcd::record::{Guards, PastMove, Record, State};
use kube::ResourceExt;

use super::preflight::{self, MigrationOptions, TargetState};
use super::transfer::{Transfer, is_copy_of};
use super::{MigrationScope, REPORT_INTERVAL, holder, id, read_target, set_phase};
use crate::accounts::account::Account;
use crate::accounts::handover::Side;
use crate::accounts::{Tenancy, claim};
use crate::runtime::{Outcome, ReconcileError, in_progress};

/// A migration that may start, with the tenant's record on each side.
pub struct Admitted {
    pub source: Tenancy,
    pub target: Tenancy,
    pub transfer: Transfer,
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
    let target = read_target(scope).await?;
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
    let transfer = Transfer::new(
        (&source.store, record),
        (&target.store, target.own_record()),
        &id(&migration),
    );
    preflight::check_policy(tenant, &source.store, &target.store, &transfer)?;
    target.check_owner()?;
    check_unheld(scope, &target)?;
    let state = preflight::classify_target((&source.store.timeline, record), target.own_record());
    if let Some(copy) = target.existing_copy().await? {
        let state = preflight::classify_target((&source.store.timeline, record), copy.own_record());
        check_overwritable(&copy, state, &transfer).await?;
    }
    let guards = check_target(scope, &target, state, &transfer).await?;
    let (from, to) = (&source.store.connection, &target.store.connection);
    if let Some(gateway) = &transfer.target_gateway {
        scope.gateway(&spec.target.sibling(gateway))?;
        if record.area.is_some()
            && !to.has_room_for_gateway().await?
            && from.has_room_for_gateway().await?
        {
            return Err(Reason::TargetTooSmall.because(format!(
                "{} would refuse requests that the tenant can make now; its condition FullLimits names the fix",
                spec.target
            )).into());
        }
    } else if let Some(fault) = mirror::find_key_outside_prefix(from, record).await? {
        return Err(ReconcileError::Waiting(preflight::keys_outside_prefix(&fault)));
    } else if let Some(lease) = mirror::find_lease_conflict((from, record), to).await? {
        return Err(ReconcileError::Waiting(preflight::lease_conflict(lease)));
    }
    let tenant_uid = tenant.uid().unwrap_or_default();
    Ok(Admitted { source, target, transfer, guards, tenant_uid })
}

impl Admitted {
    /// Makes sure that the copy cannot fill the target, which would stop all its tenants.
    pub async fn check_capacity(&self, options: &MigrationOptions) -> Outcome<()> {
        let (source, target) = (&self.source.store.connection, &self.target.store.connection);
        let record = self.source.own_record().ok_or(ReconcileError::Stale)?;
        let measure_stale = async {
            let Some(stale) = self.target.own_record() else { return Ok(Default::default()) };
            target.measure(&stale.root()).await
        };
        let (from, to, spare, stale) = tokio::try_join!(
            source.report(),
            target.revision(),
            target.spare_bytes(),
            measure_stale
        )?;
        // A tenant that moves back has its old keys there, and deleting them takes space too.
        let spare = spare - space_to_delete(stale.keys, stale.key_bytes);
        let offset = record.area.as_ref().map_or(0, |area| area.revision_offset);
        let gap = match self.transfer.is_in_place {
            _ if !options.preserves_revisions || !self.transfer.needs_filler() => 0,
            true => {
                preflight::check_gap_in_place(offset, options.max_pause).map(|()| offset.max(0))?
            }
            false => (from.revision + offset - to).max(0),
        };
        let gap_bytes = gap.saturating_mul(BYTES_PER_REVISION);
        preflight::check_gap(gap)?;
        // Measuring the tenant is skipped where the whole source would fit three times over.
        let copies = if self.transfer.target_gateway.is_some() { 2 } else { 1 };
        let whole_source = from.used_bytes.saturating_add(MAX_UNCOMMITTED_BYTES);
        if whole_source.saturating_mul(3 * copies).saturating_add(gap_bytes) <= spare {
            return Ok(());
        }
        // In an area each key has an origin beside it.
        let size = source.measure(&record.keys()).await?;
        let (keys, key_bytes) = (size.keys * copies, size.key_bytes * copies);
        let needed = space_for(keys, size.bytes - size.key_bytes + key_bytes)
            + space_to_delete(keys, key_bytes);
        Ok(preflight::check_capacity(needed, (gap, gap_bytes), spare)?)
    }

    /// Records the migration in its status, then on the source, then on the target.
    pub async fn record(&mut self, scope: &mut MigrationScope<'_>) -> Outcome<()> {
        let Self { source, target, transfer, guards, tenant_uid } = self;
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

        let old = target.own_record().cloned();
        let returning = !transfer.is_in_place
            && matches!(
                target.state(),
                Some(State::Moved { .. } | State::Incoming { returning: true, .. })
            );
        let is_begun = old.as_ref().is_some_and(|old| is_copy_of(old, &migration));
        let keeps_layout = is_begun
            || (old.as_ref().is_none_or(|it| it.area.is_none())
                && transfer.target_gateway.is_none());
        let copy = if is_begun { None } else { target.existing_copy().await? };
        if copy.is_some() || (old.is_some() && !keeps_layout) {
            // Admission has found that the source has all of these keys.
            source.store.confirm().await?;
        }
        if let Some(copy) = copy {
            copy.erase().await?;
        }
        if old.is_some() && !keeps_layout {
            target.revoke().await?;
            target.store.connection.erase_keys(&target.entry).await?;
        }
        let timeline = &target.store.timeline.id;
        let fresh = Record::new(&target.store.owner_id, tenant_uid, transfer.prefix.clone());
        let mut incoming = old.unwrap_or(fresh);
        if !keeps_layout {
            let area = transfer.target_gateway.as_ref().map(|name| Area::new(name, timeline));
            incoming = Record { area, ..incoming.without_users() };
        }
        incoming.area.iter_mut().for_each(|area| area.timeline.clone_from(timeline));
        incoming.state = State::Incoming { migration, from: source.store.reference(), returning };
        Ok(target.store.connection.write_record(&mut target.entry, incoming, guards).await?)
    }
}

/// Fails while a restore, an import or another migration needs the tenant's record on this side.
fn check_unheld(scope: &MigrationScope<'_>, tenancy: &Tenancy) -> Outcome<()> {
    let live = tenancy.own_record().filter(|it| it.is_live());
    let restore = live.and_then(|it| Some(("EtcdTenantRestore", &it.restoring.as_ref()?.name)));
    let import = live.and_then(|it| Some(("EtcdTenantImport", &it.importing()?.name)));
    if let Some((kind, name)) = restore.or(import) {
        let message =
            format!("the {kind} {name} holds this tenant; the move starts when that has ended");
        return Err(ReconcileError::Waiting(Reason::TenantBusy.because(message)));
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
    transfer: &Transfer,
) -> Outcome<Guards> {
    let prefix = &transfer.prefix;
    let (connection, cluster, role) =
        (&target.store.connection, &target.store.cluster, &target.entry.role);
    if !scope.status.unfinished && scope.context.index.clusters.live(cluster).is_none() {
        let message = format!("the EtcdCluster {cluster} is being deleted; choose another target");
        return Err(ReconcileError::Waiting(Reason::ClusterNotReady.because(message)));
    }
    check_overwritable(target, state, transfer).await?;
    let is_direct = transfer.target_gateway.is_none();
    if is_direct && target.own_record().is_none_or(|it| it.user.is_none() || it.area.is_some()) {
        Account::observe(connection, role, [role]).await?.check_names(None, role)?;
    }
    let copy = target.existing_copy().await?;
    let records = [target.own_record(), copy.as_ref().and_then(Tenancy::own_record)];
    let has_prefix = records.into_iter().flatten().any(|it| it.area.is_none());
    if is_direct && !has_prefix && connection.has_keys(prefix).await? {
        return Err(Reason::TargetNotEmpty.because(format!(
            "{cluster} has keys under {prefix} that are somebody else's, and they are never overwritten; delete them, or choose another target"
        )).into());
    }
    if target.own_record().is_some() || transfer.is_in_place {
        return Ok(Guards::default());
    }
    let (_, guards) =
        claim::check_prefix(target, &scope.object.spec.tenant_ref, None, scope.due_since).await?;
    Ok(Guards { no_keys_under: Some(prefix.clone()), ..guards })
}

/// Checks that the keys under the target's record, if it has any, may be replaced.
async fn check_overwritable(
    target: &Tenancy,
    state: TargetState,
    transfer: &Transfer,
) -> Outcome<()> {
    let (connection, cluster, role) =
        (&target.store.connection, &target.store.cluster, &target.entry.role);
    let held = target.own_record().map_or_else(|| transfer.prefix.clone(), Record::keys);
    // In one etcd those under the prefix may be the source's.
    let is_source =
        transfer.is_in_place && target.own_record().is_none() && transfer.source_gateway.is_none();
    match state {
        TargetState::OtherPrefix => Err(Reason::PrefixConflict.because(format!(
            "{cluster} remembers this tenant under another prefix; delete its keys and _etcdetcetc/tenants/{role} there"
        ))),
        TargetState::Live => Err(Reason::IdentityConflict.because(format!(
            "{role} is live on {cluster} too; if that copy is stale, delete its user, its role, its keys and _etcdetcetc/tenants/{role} there"
        ))),
        TargetState::MustBeEmpty(why) if !is_source && connection.has_keys(&held).await? => Err(Reason::TargetNotEmpty.because(format!(
            "{cluster} has keys under {held} that {why}, and they are never overwritten; delete them, or choose another target"
        ))),
        TargetState::MustBeEmpty(_) | TargetState::Overwritable => Ok(()),
    }?;
    Ok(())
}
