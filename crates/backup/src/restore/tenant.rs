//! Finds one tenant in backups. Its record there says which keys were its own.

use etcd::gate::{AreaId, Gate};
use etcd::record::{Record, State, TENANTS};

use crate::catalog::{ambiguity, not_recoverable};
use crate::format::{Entry, Origin};
use crate::{Catalog, Chain, ClusterName, Error, Result, Snapshot, Store, Target};

/// A snapshot in which the tenant had `record`.
#[derive(Clone)]
pub struct TenantSnapshot {
    pub snapshot: Snapshot,
    pub record: Record,
}

/// Searches the backups of one cluster after another for a tenant.
pub struct History {
    role: String,
    key: Vec<u8>,
    target: Target,
    /// If set, the tenant counts only where it has this area, or none.
    area: Option<Option<AreaId>>,
    /// The keys that were retained for the tenant at `target`. They count only if it was live nowhere.
    retained: Option<TenantSnapshot>,
    searched: Vec<Chain>,
    /// The first cluster that was searched, which is where the tenant is expected.
    expected: Option<ClusterName>,
    /// Whether its backups have `target`, with or without the tenant.
    is_covered: bool,
    damage: Option<Error>,
}

/// How a tenant's stay in a chain ends.
enum LastSeen {
    At(Box<Snapshot>),
    /// It has moved on, so its keys here are not the latest.
    Moved,
    Never,
}

impl History {
    pub fn new(role: &str, target: Target) -> Self {
        let (role, key) = (role.to_owned(), format!("{TENANTS}{role}").into_bytes());
        Self {
            role,
            key,
            target,
            area: None,
            retained: None,
            searched: Vec::new(),
            expected: None,
            is_covered: false,
            damage: None,
        }
    }

    /// For a revision that was worked out for one area, or for a direct tenant.
    pub fn in_area(self, area: Option<AreaId>) -> Self {
        Self { area: Some(area), ..self }
    }

    /// Searches the chains of `catalog` that `is_usable` picks. A record counts only if it has the
    /// owner ID of the operator that wrote its chain. A revision that several timelines have means
    /// that of `timeline`.
    pub async fn search(
        &mut self,
        catalog: &Catalog,
        is_usable: impl Fn(&Chain) -> bool,
        timeline: Option<&str>,
    ) -> Result<Option<TenantSnapshot>> {
        let mut chains: Vec<&Chain> = catalog.chains.iter().filter(|it| is_usable(it)).collect();
        let is_current = |chain: &Chain| Some(&*chain.origin.timeline) == timeline;
        chains.sort_by_key(|chain| !is_current(chain));
        self.searched.extend(chains.iter().copied().filter(|it| !it.bases().is_empty()).cloned());
        let is_expected =
            *self.expected.get_or_insert_with(|| catalog.cluster.clone()) == catalog.cluster;
        self.damage = self.damage.take().or(catalog.unreadable.first().map(|it| it.error.clone()));
        let (target, mut found) = (self.target, None::<TenantSnapshot>);
        for chain in chains.into_iter().filter(|chain| target.may_be_in(chain)) {
            let snapshot = match target {
                Target::Latest => {
                    catalog.check_none_newer(chain, is_current(chain))?;
                    match self.last_seen(&catalog.store, chain).await? {
                        LastSeen::At(snapshot) => Some(*snapshot),
                        LastSeen::Moved => break,
                        LastSeen::Never => None,
                    }
                }
                _ => Snapshot::open(&catalog.store, chain, target).await?,
            };
            self.is_covered |= is_expected && (snapshot.is_some() || target == Target::Latest);
            let Some(snapshot) = snapshot else { continue };
            let is_wanted = |it: &Record| {
                self.area.as_ref().is_none_or(|id| id.as_ref() == it.area.as_ref().map(|it| &it.id))
            };
            let Some(record) = record_in(&snapshot, &self.role).await?.filter(is_wanted) else {
                continue;
            };
            let here = TenantSnapshot { snapshot, record: record.clone() };
            match &found {
                _ if record.state == State::Released => drop(self.retained.get_or_insert(here)),
                _ if !record.is_live() => {}
                _ if is_current(chain) || !matches!(target, Target::Revision(_)) => {
                    return Ok(Some(here));
                }
                Some(other) if other.snapshot.chain.origin.timeline != chain.origin.timeline => {
                    return Err(ambiguity(target, chain, &other.snapshot.chain));
                }
                _ => found = Some(here),
            }
        }
        if target == Target::Latest
            && let Some(damage) = &self.damage
        {
            return Err(damage.clone());
        }
        Ok(found)
    }

    /// The result once no catalog has the tenant live.
    pub fn finish(self) -> Result<TenantSnapshot> {
        let role = &self.role;
        match (self.damage, self.retained) {
            (Some(damage), _) => Err(damage),
            // Without a backup of the expected cluster, the tenant may have been live there.
            (None, Some(retained)) if self.is_covered => Ok(retained),
            _ if self.searched.is_empty() => {
                Err(Error::NoBackup(format!("no store has a backup of a cluster of {role}")))
            }
            _ if self.is_covered && self.target == Target::Latest => {
                Err(Error::NoBackup(format!("no backup has the tenant {role}")))
            }
            _ => {
                let windows =
                    not_recoverable(self.target, &self.searched.iter().collect::<Vec<_>>());
                let cause = if self.is_covered {
                    format!("the tenant {role} was not there then, so ")
                } else {
                    String::new()
                };
                Err(Error::NotRecoverable(format!("{cause}{windows}")))
            }
        }
    }

    /// The last revision of `chain` at which the tenant was live, and was not being restored.
    async fn last_seen(&self, store: &Store, chain: &Chain) -> Result<LastSeen> {
        let mut end = chain.last.revision;
        for (index, base) in chain.bases().iter().enumerate().rev() {
            let Some(snapshot) =
                Snapshot::from_base(store, chain, index, Target::Revision(end)).await?
            else {
                break;
            };
            for change in snapshot.history(&self.key).await?.iter().rev() {
                match own_record(change, &chain.origin) {
                    Some(record)
                        if record.is_live()
                            && record.restoring.is_none()
                            && record.importing().is_none() =>
                    {
                        let at = Snapshot::open(store, chain, Target::Revision(end)).await?;
                        return Ok(at.map(Box::new).map_or(LastSeen::Never, LastSeen::At));
                    }
                    Some(Record { state: State::Moved { .. }, .. }) => return Ok(LastSeen::Moved),
                    Some(Record { state: State::Incoming { .. }, .. })
                        if end == chain.last.revision
                            && record_in(&snapshot, &self.role)
                                .await?
                                .is_some_and(|it| it.is_live()) =>
                    {
                        return Ok(LastSeen::At(Box::new(snapshot)));
                    }
                    _ => end = (change.mod_revision - 1).max(base.revision()),
                }
            }
            end = base.revision();
        }
        // A tenant that was deleted before the first base may still have its retained keys there.
        let latest = Snapshot::open(store, chain, Target::Latest).await?;
        Ok(latest.map(Box::new).map_or(LastSeen::Never, LastSeen::At))
    }
}

/// A gateway finishes a move by itself, so the tenant may be live while its record says `Incoming`.
async fn record_in(snapshot: &Snapshot, role: &str) -> Result<Option<Record>> {
    let entry = snapshot.get(format!("{TENANTS}{role}").as_bytes()).await?;
    match entry.and_then(|it| own_record(&it, &snapshot.chain.origin)) {
        Some(record @ Record { state: State::Incoming { .. }, area: Some(_), .. }) => {
            let gate = snapshot.get(Gate::key(role).as_bytes()).await?;
            let gate = gate.and_then(|it| Gate::decode(&it.key, &it.value).ok());
            let is_open =
                gate.is_some_and(|it| it.state.is_live() && record.area.as_ref() == Some(&it.area));
            Ok(Some(if is_open { record.in_state(State::Active) } else { record }))
        }
        // An unfinished import is no state that the tenant was ever in.
        record => Ok(record.filter(|it| it.importing().is_none())),
    }
}

fn own_record(entry: &Entry, origin: &Origin) -> Option<Record> {
    let record = Record::decode(&entry.key, &entry.value).ok();
    record.filter(|record| !entry.is_delete() && record.owner_id == origin.owner_id)
}

impl TenantSnapshot {
    /// The tenant `role` in one snapshot, if it had keys of its own there.
    pub async fn of(snapshot: Snapshot, role: &str) -> Result<Option<Self>> {
        let Some(record) = record_in(&snapshot, role).await? else { return Ok(None) };
        let has_keys = record.is_live() || record.state == State::Released;
        Ok(has_keys.then_some(Self { snapshot, record }))
    }
}
