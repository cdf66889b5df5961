//! Writes a snapshot, or one tenant of it, to an etcd that has no keys there yet.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use etcd::gate::Area;
use etcd::load::Loader;
use etcd::mirror::Write;
use etcd::record::{RESERVED, Record, State, TENANTS, is_record};
use etcd::{Connection, KeepAlive, KeyRange, Prefix};

use super::TenantSnapshot;
use crate::format::Entry;
use crate::{Catalog, Error, Result, Snapshot, Target};

const BATCH_BYTES: usize = 1 << 20;
/// Leased keys are sorted in memory. Any that do not fit wait for another pass.
const LEASED_BYTES: usize = 16 << 20;

pub struct Load {
    snapshot: Snapshot,
    /// Absent for the whole etcd.
    prefix: Option<Prefix>,
    /// For a gateway tenant, whose keys and leases are written as its clients knew them.
    area: Option<Area>,
    /// The owner ID that the tenants of the backup's operator get.
    owner_id: Option<String>,
    /// The records of tenants that moved away after the snapshot, by key.
    moved: HashMap<Vec<u8>, Record>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub keys: i64,
    pub bytes: i64,
}

/// Leased keys by create revision, which is the order of a lock's waiters.
type Leased = BTreeMap<(i64, Vec<u8>), Entry>;

impl Load {
    /// With `owner_id`, another operator takes the tenants over.
    pub async fn of_store(
        catalog: &Catalog,
        snapshot: Snapshot,
        owner_id: Option<String>,
    ) -> Result<Self> {
        let moved = match moved_since(catalog, &snapshot).await {
            // The snapshot may have been chosen because the later objects are damaged.
            Err(Error::Damaged(_)) => HashMap::new(),
            moved => moved?,
        };
        Ok(Self { snapshot, prefix: None, area: None, owner_id, moved })
    }

    pub fn of_tenant(TenantSnapshot { snapshot, record }: TenantSnapshot) -> Self {
        Self {
            snapshot,
            prefix: Some(record.keys()),
            area: record.area,
            owner_id: None,
            moved: HashMap::new(),
        }
    }

    fn range(&self) -> KeyRange {
        self.prefix.as_ref().map_or_else(KeyRange::all, |prefix| KeyRange::under(prefix.as_str()))
    }

    fn target_range(&self) -> KeyRange {
        if self.area.is_some() { KeyRange::all() } else { self.range() }
    }

    /// Reads all that the load needs from the store, and writes nothing. `on_keys` is told each key.
    pub async fn check(&self, on_keys: impl Fn(u64)) -> Result<Size> {
        let (mut keys, mut size) = (self.snapshot.read(self.range()).await?, Size::default());
        while let Some(entry) = keys.next().await? {
            if let Some(Entry { key, value, .. }) = self.adapt(entry) {
                size = Size {
                    keys: size.keys + 1,
                    bytes: size.bytes + (key.len() + value.len()) as i64,
                };
                on_keys(1);
            }
        }
        Ok(size)
    }

    /// Fails if etcd cannot be reached, or has keys in the way. It is quick, unlike `check`.
    pub async fn check_target(&self, connection: &Connection) -> Result<()> {
        let checked = match &self.prefix {
            Some(_) => connection.check_empty(&self.target_range()).await,
            None => connection.check_loadable(&self.snapshot.id()).await.map(drop),
        };
        checked.map_err(|error| explain(error.into()))
    }

    /// `on_keys` is told how many keys each write had.
    pub async fn run(&self, connection: Arc<Connection>, on_keys: impl Fn(u64)) -> Result<()> {
        let leases = KeepAlive::new(Arc::clone(&connection));
        let load = async {
            let loader = match &self.prefix {
                Some(_) => Loader::of_range(connection, &self.target_range()).await?,
                None => Loader::of_store(connection, &self.snapshot.id()).await?,
            };
            let mut after = None;
            loop {
                let (leased, has_more) = self.pass(&loader, after.as_ref(), &on_keys).await?;
                after = leased.keys().next_back().cloned();
                write_leased(&loader, &leases, leased, &on_keys).await?;
                if !has_more {
                    return Ok(loader.finish().await?);
                }
            }
        };
        let loaded = tokio::select! {
            loaded = load => loaded,
            () = Arc::clone(&leases).run() => Err(etcd::Error::TimedOut.into()),
        };
        loaded.map_err(explain)
    }

    /// The first pass writes the keys that have no lease. Each returns the first leased keys above
    /// `after`, and whether there are more.
    async fn pass(
        &self,
        loader: &Loader,
        after: Option<&(i64, Vec<u8>)>,
        on_keys: &impl Fn(u64),
    ) -> Result<(Leased, bool)> {
        let mut keys = self.snapshot.read(self.range()).await?;
        let (mut batch, mut batch_bytes) = (Vec::new(), 0);
        let (mut leased, mut leased_bytes, mut limit) = (Leased::new(), 0, None);
        while let Some(entry) = keys.next().await? {
            let Some(entry) = self.adapt(entry) else { continue };
            if entry.lease != 0 {
                let place = (entry.create_revision, entry.key.clone());
                if after < Some(&place) && limit.as_ref().is_none_or(|limit| place < *limit) {
                    leased_bytes += entry.weight();
                    leased.insert(place, entry);
                }
                while leased_bytes > LEASED_BYTES
                    && leased.len() > 1
                    && let Some((place, dropped)) = leased.pop_last()
                {
                    (leased_bytes, limit) = (leased_bytes - dropped.weight(), Some(place));
                }
            } else if after.is_none() {
                batch_bytes += entry.weight();
                batch.push(Write::Put { key: entry.key, value: entry.value, lease: 0 });
                if batch_bytes >= BATCH_BYTES {
                    loader.write(&batch).await?;
                    on_keys(batch.drain(..).count() as u64);
                    batch_bytes = 0;
                }
            }
        }
        loader.write(&batch).await?;
        on_keys(batch.len() as u64);
        Ok((leased, limit.is_some()))
    }

    /// Drops the keys that name the old store, and fits the records to an etcd that has no accounts.
    fn adapt(&self, entry: Entry) -> Option<Entry> {
        if let Some(area) = &self.area {
            let key = entry.key.strip_prefix(area.data().as_str().as_bytes())?.to_vec();
            return Some(Entry { key, lease: area.translate_lease(entry.lease), ..entry });
        }
        if !is_record(&entry.key) {
            let is_kept =
                !entry.key.starts_with(RESERVED.as_bytes()) || Area::is_tenant_data(&entry.key);
            return is_kept.then_some(entry);
        }
        let adapt = |record: Record| {
            let later = self.moved.get(&entry.key).filter(|it| it.owner_id == record.owner_id);
            let state = match later {
                Some(moved) if record.is_live() => moved.state.clone(),
                _ if record.is_live() => State::Active,
                _ => record.state.clone(),
            };
            let is_own = record.owner_id == self.snapshot.chain.origin.owner_id;
            let owner_id =
                self.owner_id.clone().filter(|_| is_own).unwrap_or(record.owner_id.clone());
            // The keys get new revisions here, so none is inherited.
            let area = record.area.clone().map(|area| Area { seal: None, ..area });
            Record { state, owner_id, area, ..record }.without_users()
        };
        // A record that cannot be read is its tenant's to report, and still keeps others off its prefix.
        let value = Record::edit(&entry.key, &entry.value, adapt).unwrap_or(entry.value);
        Some(Entry { value, ..entry })
    }
}

/// Leases keep their IDs, so that clients that outlived etcd can go on renewing them.
async fn write_leased(
    loader: &Loader,
    leases: &KeepAlive,
    leased: Leased,
    on_keys: &impl Fn(u64),
) -> Result<()> {
    let entries: Vec<Entry> = leased.into_values().collect();
    for created_together in entries.chunk_by(|a, b| a.create_revision == b.create_revision) {
        let mut writes = Vec::new();
        for entry in created_together {
            leases.grant(entry.lease, entry.known_ttl()).await?;
            writes.push(Write::Put {
                key: entry.key.clone(),
                value: entry.value.clone(),
                lease: entry.lease,
            });
        }
        loader.write(&writes).await?;
        on_keys(writes.len() as u64);
    }
    Ok(())
}

/// The records that say `Moved` in the last backup of the snapshot's store.
async fn moved_since(catalog: &Catalog, snapshot: &Snapshot) -> Result<HashMap<Vec<u8>, Record>> {
    let mut moved = HashMap::new();
    let newest = catalog
        .chains
        .iter()
        .find(|it| it.origin.store_id == snapshot.chain.origin.store_id && !it.bases().is_empty());
    let Some(newest) = newest else { return Ok(moved) };
    let Some(latest) = Snapshot::open(&catalog.store, newest, Target::Latest).await? else {
        return Ok(moved);
    };
    let mut records = latest.read(KeyRange::under(TENANTS)).await?;
    while let Some(Entry { key, value, .. }) = records.next().await? {
        let record =
            Record::decode(&key, &value).ok().filter(|it| matches!(it.state, State::Moved { .. }));
        moved.extend(record.map(|record| (key, record)));
    }
    Ok(moved)
}

fn explain(error: Error) -> Error {
    match error {
        Error::Etcd(etcd::Error::Exists(cause)) => {
            Error::TargetNotEmpty(format!("a restore needs an empty etcd or prefix, and {cause}"))
        }
        Error::Etcd(etcd::Error::NoSpace) => {
            Error::TargetTooSmall("etcd is full; raise its --quota-backend-bytes".to_owned())
        }
        Error::Etcd(etcd::Error::TooLarge(_)) => Error::TargetTooSmall(
            "etcd refuses a value as too large; raise its --max-request-bytes".to_owned(),
        ),
        other => other,
    }
}
