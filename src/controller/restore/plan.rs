//! The decisions of a restore. Pure.

use api::{Problem, QuotaAction, Reason, Usage};
use backup::restore::Differences;
use etcd::Prefix;
use etcd::gate::AreaId;
use etcd::record::{Counts, PastArea, Record, Restore, State};

use crate::clusters::Quota;

/// A restore that is applied again is known for as long as it is among these.
const MAX_RECORDED_RESTORES: usize = 32;

/// A restore does not try these again, or it would overwrite keys long after it was asked for.
pub fn is_final(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::InvalidSpec
            | Reason::NotRecoverable
            | Reason::BackupDamaged
            | Reason::TargetTooSmall
    )
}

/// Fails while a move or another restore holds the tenant. A restore that no longer runs is taken
/// over, but one that `is_limited` to a key prefix cannot make half restored keys whole.
pub fn check_free(
    record: &Record,
    (id, is_limited): (&str, bool),
    is_running: impl Fn(&Restore) -> bool,
) -> Result<(), Problem> {
    let holds = |holder: String| {
        format!("the {holder} holds this tenant; the restore starts when that has ended")
    };
    Err(Reason::TenantBusy.because(match (&record.state, record.restoring.as_ref().filter(|it| it.id != id)) {
        (State::Leaving { migration } | State::Fenced { migration }, _) => holds(format!("EtcdTenantMigration {}", migration.name)),
        (_, Some(other)) if is_running(other) => holds(format!("EtcdTenantRestore {}", other.name)),
        (_, Some(other)) if other.is_partial && is_limited => format!(
            "the EtcdTenantRestore {} stopped half way; restore without keyPrefix, or first accept the keys as the tenant's message says",
            other.name
        ),
        _ => return Ok(()),
    }))
}

/// The record in which `restore` holds the tenant. If an earlier one has stopped half way, the keys
/// stay marked so, and the state to go back to is still the one before that.
pub fn held(record: &Record, mut restore: Restore) -> Record {
    if let Some(earlier) = record.restoring.as_ref().filter(|it| it.is_partial) {
        (restore.is_partial, restore.undo_revision) = (true, earlier.undo_revision);
    }
    // It replaces the copy of an import, which is no whole state either.
    restore.is_partial |= record.importing().is_some();
    let import = record.import.clone().filter(|it| it.is_complete);
    Record { restoring: Some(restore), import, ..record.clone() }
}

pub fn completed(record: &Record, restore: Restore) -> Record {
    let done = Restore { from: None, is_partial: false, ..restore };
    let restores =
        [done].into_iter().chain(record.restores.clone()).take(MAX_RECORDED_RESTORES).collect();
    Record { restoring: None, restores, ..record.clone() }
}

/// The areas in which the tenant's clients may have seen `revision`, the latest first, each with etcd's
/// own number for it. `None` stands for the times when the tenant was direct.
pub fn etcd_revisions(revision: i64, record: &Record) -> Vec<(Option<AreaId>, i64)> {
    let mut present = record.area.as_ref().map(PastArea::of);
    // After a rollback, clients see far higher revisions than before it.
    if let Some((present, area)) = present.as_mut().zip(record.area.as_ref())
        && revision <= area.revision_offset
    {
        present.revision_offset =
            area.seal.as_ref().map_or(0, |it| it.client_revision - it.revision);
    }
    let mut found = Vec::new();
    for area in [&present].into_iter().chain(record.moves.iter().map(|past| &past.area)) {
        match area {
            Some(area) if revision >= area.since => {
                let offset = if revision > area.revision_offset { area.revision_offset } else { 0 };
                found.push((Some(area.id.clone()), revision - offset));
                break;
            }
            None if found.is_empty() => found.push((None, revision)),
            _ => {}
        }
    }
    found
}

/// Where in etcd to read from and to write to. Between gateway tenants that is the whole key space.
pub fn ranges(
    key_prefix: Option<&str>,
    from: &Record,
    to: &Record,
) -> Result<(String, String), Problem> {
    let (source, target) = match (prefixes(key_prefix, &from.prefix, &to.prefix), key_prefix) {
        (Ok(prefixes), Some(_)) => prefixes,
        (_, text) if from.area.is_some() && to.area.is_some() => {
            (text.unwrap_or_default().to_owned(), text.unwrap_or_default().to_owned())
        }
        (_, None) if from.area.is_some() => {
            let fault = format!(
                "the keys were a gateway tenant's, and a direct tenant can take only those under {}; set it to that",
                from.prefix
            );
            return Err(Problem::invalid_field("spec.keyPrefix", fault));
        }
        (prefixes, _) => prefixes?,
    };
    let in_etcd = |record: &Record, text| {
        record.area.as_ref().map_or(String::new(), |it| it.data().to_string()) + text
    };
    Ok((in_etcd(from, &*source), in_etcd(to, &*target)))
}

/// The prefixes to read from and to write to. `keyPrefix` may begin with either tenant's prefix.
fn prefixes(
    key_prefix: Option<&str>,
    from: &Prefix,
    to: &Prefix,
) -> Result<(String, String), Problem> {
    let text = key_prefix.unwrap_or(to.as_str());
    let rest = |prefix: &Prefix| {
        text.strip_prefix(prefix.as_str()).or((text == prefix.root()).then_some(""))
    };
    let rest = rest(to).or_else(|| rest(from)).ok_or_else(|| {
        Problem::invalid_field(
            "spec.keyPrefix",
            format!("it has to begin with the tenant's prefix, {to}"),
        )
    })?;
    Ok((format!("{from}{rest}"), format!("{to}{rest}")))
}

/// Fails if the restore would fill etcd, or take the tenant over a quota that makes it read-only.
pub fn check_size(
    found: &Differences,
    spare: i64,
    quota: Option<Quota>,
    usage: Usage,
) -> Result<(), Problem> {
    let size = |bytes: i64| api::rounded_size(bytes.max(0).unsigned_abs());
    let after = usage.bytes.saturating_add(found.growth);
    if found.space > spare.max(0) {
        return Err(Reason::TargetTooSmall.because(format!(
            "the restore needs about {} in etcd, which can spare {}; free space or raise its quota, or restore a part with keyPrefix",
            size(found.space),
            size(spare)
        )));
    }
    match quota.filter(|it| it.action == QuotaAction::ReadOnly && found.growth > 0 && after.unsigned_abs() > it.bytes) {
        Some(quota) => Err(Reason::TargetTooSmall.because(format!(
            "the tenant would hold {after} bytes, and its quota is {}; have that raised, or restore a part with keyPrefix",
            quota.bytes
        ))),
        None => Ok(()),
    }
}

pub fn summary(restore: &Restore, is_dry_run: bool, is_repeat: bool) -> String {
    let Counts { put, deleted, unchanged, skipped } = restore.counts;
    let counts = format!(
        "{put} keys put, {deleted} deleted, {unchanged} unchanged, and {skipped} of living leases skipped"
    );
    match restore.undo_revision {
        _ if is_dry_run => format!("nothing was written; without dryRun there would be {counts}"),
        _ if is_repeat => format!(
            "this restore has run before, with {counts}; to run it again, give it another name"
        ),
        Some(revision) => format!("{counts}; to undo it, restore the revision {revision}"),
        None if put + deleted == 0 => {
            format!("{counts}; for earlier keys than the present ones, give a time")
        }
        None => format!("{counts}; it cannot be undone, since the tenant's cluster has no backup"),
    }
}

#[cfg(test)]
mod tests {
    use etcd::gate::{Area, Seal};
    use etcd::record::{MigrationId, PastMove};

    use super::*;

    fn restore(id: &str, is_partial: bool) -> Restore {
        Restore {
            name: id.into(),
            id: id.into(),
            from: None,
            is_partial,
            undo_revision: None,
            counts: Counts::default(),
        }
    }

    #[test]
    fn one_move_or_restore_holds_a_tenant_and_half_restored_keys_stay_marked() {
        let free = Record::new("o", "u", Prefix::folder("/p"));
        let moving = free.in_state(State::Leaving { migration: MigrationId::default() });
        let taken = held(&free, restore("a", true));
        assert!(
            check_free(&free, ("b", false), |_| true).is_ok()
                && check_free(&moving, ("b", false), |_| false).is_err()
        );
        assert!(
            check_free(&taken, ("a", true), |_| true).is_ok()
                && check_free(&taken, ("b", false), |_| true).is_err()
        );
        assert!(check_free(&taken, ("b", false), |_| false).is_ok());
        assert!(check_free(&taken, ("b", true), |_| false).is_err());
        let undoable = |id| Restore { undo_revision: Some(7), ..restore(id, true) };
        assert_eq!(
            held(&held(&free, undoable("a")), restore("b", false)).restoring,
            Some(undoable("b"))
        );

        let many = (0..40)
            .fold(taken, |record, number| completed(&record, restore(&number.to_string(), true)));
        assert_eq!(
            (many.restoring, many.restores.len(), &many.restores[0]),
            (None, 32, &restore("39", false))
        );
    }

    #[test]
    fn a_revision_is_looked_for_where_the_tenant_was_when_its_clients_saw_it() {
        let sealed = |revision, client_revision| {
            Area::new("g", "t").sealed(Seal { revision, client_revision, source: None }, 0)
        };
        let (first, second) = (sealed(10, 100), sealed(900, 200));
        let left = |area: Option<&Area>| {
            let (name, tenant_uid, uid) = Default::default();
            PastMove { name, tenant_uid, uid, from: None, area: area.map(PastArea::of) }
        };
        let moves = vec![left(Some(&first)), left(None)];
        let mut record = Record {
            area: Some(second.clone()),
            moves,
            ..Record::new("o", "u", Prefix::folder("/p"))
        };
        let [first_id, second_id] = [&first, &second].map(|it| Some(it.id.clone()));
        let expected = [(None, 99), (first_id, 109), (second_id.clone(), 905)];
        let found = |record: &Record| [99, 199, 205].map(|it| etcd_revisions(it, record));
        assert_eq!(found(&record), expected.clone().map(|it| vec![it]));
        let rebased = second.rebased("u", 950, jiff::Timestamp::now());
        record.area = Some(rebased.clone());
        assert_eq!(found(&record), expected.map(|it| vec![it]));
        assert_eq!(etcd_revisions(rebased.first_revision + 1, &record), [(second_id, 951)]);
    }

    #[test]
    fn a_key_prefix_never_leads_outside_the_two_tenants() {
        let (from, to) = (Prefix::folder("/n_old"), Prefix::folder("/n_new"));
        for (text, rest) in
            [(None, ""), (Some("/n_new"), ""), (Some("/n_new/a/"), "a/"), (Some("/n_old/a"), "a")]
        {
            assert_eq!(
                prefixes(text, &from, &to),
                Ok((format!("/n_old/{rest}"), format!("/n_new/{rest}")))
            );
        }
        for text in ["/", "/n_", "/n_newer/", "config/", "_etcdetcetc/"] {
            assert!(prefixes(Some(text), &from, &to).is_err(), "{text}");
        }
    }

    #[test]
    fn gateway_tenants_restore_any_key_and_never_leave_their_areas() {
        let direct = |name| Record::new("o", "u", Prefix::folder(name));
        let gated = |name| Record { area: Some(etcd::gate::Area::new("g", "t")), ..direct(name) };
        let (old, new) = (gated("/n_old"), gated("/n_new"));
        let within = |from: &str, to: &str| {
            Ok((format!("{}{from}", old.keys()), format!("{}{to}", new.keys())))
        };
        assert_eq!(ranges(None, &old, &new), within("", ""));
        assert_eq!(ranges(Some("/registry/"), &old, &new), within("/registry/", "/registry/"));
        assert_eq!(ranges(Some("/n_old/"), &old, &new), within("/n_old/", "/n_new/"));
        assert_eq!(
            ranges(None, &direct("/n_old"), &new),
            Ok(("/n_old/".into(), format!("{}/n_new/", new.keys())))
        );
        for text in [None, Some("/registry/"), Some("_etcdetcetc/")] {
            assert!(ranges(text, &old, &direct("/n_new")).is_err());
        }
    }

    #[test]
    fn a_tenant_over_its_quota_may_shrink_and_may_not_grow() {
        let quota = |action| Some(Quota { bytes: 100, action });
        let check = |growth, space, quota| {
            check_size(
                &Differences { growth, space, ..Differences::default() },
                50,
                quota,
                Usage { keys: 1, bytes: 150 },
            )
            .is_ok()
        };
        assert!(
            check(-10, 50, quota(QuotaAction::ReadOnly))
                && !check(1, 50, quota(QuotaAction::ReadOnly))
        );
        assert!(check(1, 50, quota(QuotaAction::Warn)) && !check(0, 51, None));
    }
}
