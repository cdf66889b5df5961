//! Reads tenants' records, and writes them with compare-and-swap.

mod format;
mod gates;
mod imports;
mod moves;

use etcd_client::{Compare, CompareOp, GetOptions, KeyValue, Txn, TxnOp, TxnOpResponse};

use self::format::Fields;
pub use self::format::{
    BackupRef, Counts, Import, MigrationId, PastArea, PastMove, Record, Restore, Retiring, State,
    StoreRef,
};
use self::gates::delete_all;
use super::gate::{Area, Gate};
use super::keys::{
    COPIES, LOADING_KEY, Marker, STORE_KEY, TIMELINE_KEY, decode, role_of, store_value,
};
pub use super::keys::{RESERVED, TENANTS, is_record};
use super::scan::Scan;
use super::timeline::{Evidence, Timeline};
use super::{Connection, Error, Prefix, Result};

/// A record as read at one revision. A write through it fails with `Raced` if the record has changed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RecordEntry {
    pub role: String,
    pub record: Option<Record>,
    /// Absent too if it cannot be read. The operator then writes it anew.
    pub gate: Option<Gate>,
    /// Whether this is the record of the tenant's other keys in this etcd. See [`COPIES`].
    pub is_copy: bool,
    /// Whether there is such a record.
    pub has_copy: bool,
    gate_revision: i64,
    store_id: String,
    mod_revision: i64,
    /// The fields that a later release has written. A write keeps them, so that a downgrade loses nothing.
    unknown: Fields,
}

/// Additional conditions for writing a record.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Guards {
    pub no_keys_under: Option<Prefix>,
    /// Requires that no record was created after this revision.
    pub no_claims_after: Option<i64>,
}

/// All tenants' prefixes, by role, at one revision.
#[derive(Debug, Default)]
pub struct Claims {
    pub revision: i64,
    pub prefixes: Vec<(String, Prefix)>,
}

impl Record {
    /// Reads a record from a key and a value that did not come from a live etcd.
    pub fn decode(key: &[u8], value: &[u8]) -> Result<Self> {
        decode(key, value)
    }

    /// The stored `value` after `edit`. The fields of a later release are kept.
    pub fn edit(key: &[u8], value: &[u8], edit: impl FnOnce(Self) -> Self) -> Result<Vec<u8>> {
        let record = Self::decode(key, value)?;
        let unknown = record.unknown_among(decode(key, value)?);
        edit(record).encode_with(&unknown)
    }
}

impl RecordEntry {
    fn key(&self) -> String {
        format!("{}{}", if self.is_copy { COPIES } else { TENANTS }, self.role)
    }

    pub fn state(&self) -> Option<&State> {
        self.record.as_ref().map(|record| &record.state)
    }

    /// The record's mod revision, or 0 if there is no record.
    pub fn revision(&self) -> i64 {
        self.mod_revision
    }

    /// The gate's mod revision, or 0 if there is no gate.
    pub fn gate_revision(&self) -> i64 {
        self.gate_revision
    }

    fn gate_unchanged(&self) -> Compare {
        Compare::mod_revision(Gate::key(&self.role), CompareOp::Equal, self.gate_revision)
    }

    fn saw_gate(&mut self, kv: Option<&KeyValue>) {
        self.gate = kv.and_then(|kv| Gate::decode(kv.key(), kv.value()).ok());
        self.gate_revision = kv.map_or(0, KeyValue::mod_revision);
    }

    fn put(&self, record: &Record) -> Result<TxnOp> {
        Ok(TxnOp::put(self.key(), record.encode_with(&self.unknown)?, None))
    }

    fn wrote(&mut self, record: Record, revision: i64) {
        (self.record, self.mod_revision) = (Some(record), revision);
    }

    fn conditions(&self, guards: &Guards) -> Result<Vec<Compare>> {
        let mut conditions = self.unchanged()?;
        conditions.extend(guards.no_keys_under.iter().map(is_empty));
        if let Some(seen) = guards.no_claims_after {
            conditions
                .push(Compare::create_revision(TENANTS, CompareOp::Less, seen + 1).with_prefix());
        }
        Ok(conditions)
    }

    pub(crate) fn area(&self) -> Option<&Area> {
        self.record.as_ref()?.area.as_ref()
    }

    /// The conditions that the store's ID and the record are still as they were read.
    pub(crate) fn unchanged(&self) -> Result<Vec<Compare>> {
        Ok(vec![
            Compare::value(STORE_KEY, CompareOp::Equal, store_value(&self.store_id)?),
            Compare::mod_revision(self.key(), CompareOp::Equal, self.mod_revision),
        ])
    }
}

impl Connection {
    /// Gives the store a random ID, unless it has one or holds only a part of a backup.
    pub async fn assign_store_id(&self) -> Result<()> {
        let put = TxnOp::put(STORE_KEY, store_value(&uuid::Uuid::new_v4().to_string())?, None);
        let absent = |key| Compare::create_revision(key, CompareOp::Equal, 0);
        self.transact(Txn::new().when([STORE_KEY, LOADING_KEY].map(absent)).and_then([put]))
            .await
            .map(drop)
    }

    /// Reads the record of `role`, and checks that the store's timeline ID is that of `timeline`.
    pub async fn read_record(&self, timeline: &Timeline, role: &str) -> Result<RecordEntry> {
        self.read_entry(timeline, role, false).await
    }

    /// Like `read_record`, for the tenant's other keys in this etcd.
    pub async fn read_copy(&self, timeline: &Timeline, role: &str) -> Result<RecordEntry> {
        self.read_entry(timeline, role, true).await
    }

    async fn read_entry(
        &self,
        timeline: &Timeline,
        role: &str,
        is_copy: bool,
    ) -> Result<RecordEntry> {
        timeline.check_unbroken()?;
        let (role, store_id) = (role.to_owned(), &timeline.store_id);
        let mut entry =
            RecordEntry { role, is_copy, store_id: store_id.clone(), ..RecordEntry::default() };
        let copy = format!("{COPIES}{}", entry.role);
        let reads = [STORE_KEY, TIMELINE_KEY, &entry.key(), &Gate::key(&entry.role), &copy]
            .map(|key| TxnOp::get(key, None));
        let reply = self.transact(Txn::new().and_then(reads)).await?;
        let mut found = reply.op_responses().into_iter().map(|response| match response {
            TxnOpResponse::Get(mut found) => found.take_kvs().pop(),
            _ => None,
        });
        if found.next().flatten().map(|kv| kv.into_key_value().1) != Some(store_value(store_id)?) {
            return Err(Error::WrongStore);
        }
        let marker = found.next().flatten().as_ref().map(Marker::read).transpose()?;
        if *marker.as_ref().map_or(store_id, |marker| &marker.id) != timeline.id {
            return Err(timeline.mark_broken(Evidence::Marker));
        }
        if let Some(kv) = found.next().flatten() {
            let record: Record = decode(kv.key(), kv.value())?;
            entry.unknown = record.unknown_among(decode(kv.key(), kv.value())?);
            (entry.record, entry.mod_revision) = (Some(record), kv.mod_revision());
        }
        entry.saw_gate(found.next().flatten().as_ref());
        entry.has_copy = found.next().flatten().is_some();
        Ok(entry)
    }

    /// Filters and maps all records. It skips unreadable ones, which their own tenants report.
    pub async fn find_records<T>(
        &self,
        pick: impl Fn(&str, &Record) -> Option<T>,
    ) -> Result<Vec<T>> {
        let mut picked = Vec::new();
        let mut scan = Scan::of_records(self);
        while let Some(page) = scan.next().await? {
            picked.extend(page.iter().filter_map(|kv| {
                let role = kv.key_str().ok()?.strip_prefix(TENANTS)?;
                pick(role, &decode(kv.key(), kv.value()).ok()?)
            }));
        }
        Ok(picked)
    }

    /// The roles that have a second record. See [`COPIES`].
    pub async fn roles_with_copy(&self) -> Result<Vec<String>> {
        let (mut roles, mut scan) =
            (Vec::new(), Scan::of_small_values(self, &Prefix::folder(COPIES), None));
        while let Some(page) = scan.next().await? {
            roles.extend(
                page.iter()
                    .filter_map(|kv| Some(kv.key_str().ok()?.strip_prefix(COPIES)?.to_owned())),
            );
        }
        Ok(roles)
    }

    pub async fn claims(&self) -> Result<Claims> {
        let mut prefixes = Vec::new();
        let mut scan = Scan::of_records(self);
        while let Some(page) = scan.next().await? {
            for kv in &page {
                let record: Record = decode(kv.key(), kv.value())?;
                prefixes.push((role_of(kv.key()), record.prefix));
            }
        }
        Ok(Claims { revision: scan.revision, prefixes })
    }

    /// Writes `record`, unless `entry` holds it already.
    pub async fn write_record(
        &self,
        entry: &mut RecordEntry,
        record: Record,
        guards: &Guards,
    ) -> Result<()> {
        if entry.record.as_ref() == Some(&record) {
            return Ok(());
        }
        let revision = self.guarded(entry.conditions(guards)?, vec![entry.put(&record)?]).await?;
        entry.wrote(record, revision);
        Ok(())
    }

    pub async fn update_record(&self, entry: &mut RecordEntry, record: Record) -> Result<()> {
        self.write_record(entry, record, &Guards::default()).await
    }

    /// Atomically deletes the record and all keys under its prefix.
    pub async fn erase_tenant(&self, entry: &RecordEntry) -> Result<()> {
        // A backup's last live record has to have all its keys, so then the leases go last.
        if entry.area().is_some()
            && entry.record.as_ref().is_some_and(|it| it.state == State::Released)
        {
            self.erase_keys(entry).await?;
        }
        let leases = self.leases_of(entry).await?;
        let mut deletes = vec![TxnOp::delete(entry.key(), None)];
        deletes.extend(entry.record.as_ref().map(delete_keys));
        self.guarded(entry.unchanged()?, deletes).await?;
        self.revoke_leases(leases).await
    }

    /// Rewrites the record unchanged, so that every in-flight write that is guarded by it fails.
    pub async fn touch_record(&self, entry: &mut RecordEntry) -> Result<()> {
        let record = entry.record.take().ok_or(Error::Raced)?;
        let written = self.update_record(entry, record.clone()).await;
        entry.record = Some(record);
        written
    }

    /// Deletes all keys under the record's prefix, and keeps the record.
    pub async fn erase_keys(&self, entry: &RecordEntry) -> Result<()> {
        if let Some(area) = entry.area() {
            // Revoking a lease deletes keys, and cannot be made conditional.
            self.guarded(entry.unchanged()?, vec![delete_all(&area.data())]).await?;
            self.revoke_leases(self.leases_of(entry).await?).await?;
        }
        let deletes = entry.record.iter().map(delete_keys).collect();
        self.guarded(entry.unchanged()?, deletes).await.map(drop)
    }

    /// Deletes the record, and no other key.
    pub async fn delete_record(&self, entry: &RecordEntry) -> Result<()> {
        self.guarded(entry.unchanged()?, vec![TxnOp::delete(entry.key(), None)]).await.map(drop)
    }

    pub async fn has_keys(&self, prefix: &Prefix) -> Result<bool> {
        Ok(self.count_keys(prefix).await? > 0)
    }

    pub async fn count_keys(&self, prefix: &Prefix) -> Result<i64> {
        let count = || Some(GetOptions::new().with_range(prefix.end()).with_count_only());
        let reply = self.call(|mut etcd| async move { etcd.get(prefix.start(), count()).await });
        Ok(reply.await?.count())
    }
}

fn is_empty(prefix: &Prefix) -> Compare {
    Compare::create_revision(prefix.start(), CompareOp::Equal, 0).with_range(prefix.end())
}

fn delete_keys(record: &Record) -> TxnOp {
    delete_all(&record.root())
}
