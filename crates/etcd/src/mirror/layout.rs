//! Translates keys, revisions and lease IDs from the source's layout to the target's.

use etcd_client::KeyValue;

use super::writer::Write;
use super::{Fault, Result, printable};
use crate::gate::{Area, Metadata, Origin};
use crate::record::Record;
use crate::scan::Scan;
use crate::{Connection, KeyRange, Prefix};

/// How one side stores the tenant: under its prefix, or in an area.
#[derive(Clone, Debug)]
pub struct Layout {
    pub keys: KeyRange,
    pub area: Option<Area>,
}

impl Layout {
    pub fn of(record: &Record) -> Self {
        Self { keys: (&record.keys()).into(), area: record.area.clone() }
    }

    pub fn direct(prefix: &Prefix) -> Self {
        Self { keys: prefix.into(), area: None }
    }

    /// What etcd has before each of the client's keys. An origin has as many bytes there.
    pub(super) fn base(&self) -> &[u8] {
        if self.area.is_some() { &self.keys.start } else { &[] }
    }

    /// The client's name for a key, or for its origin.
    pub(super) fn name<'a>(&self, key: &'a [u8]) -> &'a [u8] {
        key.get(self.base().len()..).unwrap_or_default()
    }

    pub(super) fn origin_key(&self, key: &[u8]) -> Option<Vec<u8>> {
        Some([self.area.as_ref()?.origins().as_str().as_bytes(), self.name(key)].concat())
    }

    /// Turns a client's lease ID into etcd's, and back.
    pub(super) fn lease(&self, id: i64) -> i64 {
        self.area.as_ref().map_or(id, |area| area.translate_lease(id))
    }

    pub fn client_revision(&self, revision: i64) -> i64 {
        self.area.as_ref().map_or(revision, |area| area.client_revision(revision))
    }

    pub(super) fn is_inherited(&self, kv: &KeyValue) -> bool {
        self.area.as_ref().is_some_and(|area| area.is_copied(kv.create_revision()))
    }
}

#[derive(Clone, Debug)]
pub struct Layouts {
    pub from: Layout,
    pub to: Layout,
}

impl Layouts {
    /// The target's ID for one of the source's leases.
    pub(super) fn target_lease(&self, id: i64) -> i64 {
        self.to.lease(self.from.lease(id))
    }

    pub(super) fn source_lease(&self, id: i64) -> i64 {
        self.from.lease(self.to.lease(id))
    }

    pub(super) fn source_key(&self, key: &[u8]) -> Vec<u8> {
        [self.from.base(), self.to.name(key)].concat()
    }

    /// A key of the source with the target's name and lease, and with the metadata that clients see.
    pub(super) fn translate(
        &self,
        mut kv: KeyValue,
        origin: Option<&KeyValue>,
    ) -> Result<KeyValue> {
        let name = self.from.name(kv.key());
        let key = [self.to.base(), name].concat();
        if !self.to.keys.contains(&key) {
            return Err(Fault::OutsidePrefix(printable(name)));
        }
        if let Some(area) = &self.from.area {
            let origin = origin.and_then(|it| Origin::decode(it.value(), Metadata::of(it)));
            let shown = area.shown(Metadata::of(&kv), origin);
            let Metadata { create_revision, mod_revision, version } =
                shown.ok_or_else(|| Fault::NoOrigin(printable(name)))?;
            (kv.0.create_revision, kv.0.mod_revision, kv.0.version) =
                (create_revision, mod_revision, version);
        }
        (kv.0.key, kv.0.lease) = (key, self.target_lease(kv.lease()));
        Ok(kv)
    }

    /// What stores a translated key on the target.
    pub(super) fn put(&self, kv: KeyValue) -> Vec<Write> {
        let value = Metadata::of(&kv).encode();
        let origin = self.to.origin_key(kv.key()).map(|key| Write::Put { key, value, lease: 0 });
        [Write::put(kv)].into_iter().chain(origin).collect()
    }

    pub(super) fn delete(&self, key: Vec<u8>) -> Vec<Write> {
        let origin = self.to.origin_key(&key);
        [key].into_iter().chain(origin).map(|key| Write::Delete { key }).collect()
    }
}

/// Finds a key of a gateway's tenant that it could not have as a direct one.
pub async fn find_key_outside_prefix(
    source: &Connection,
    record: &Record,
) -> crate::Result<Option<Fault>> {
    let layout @ Layout { area: Some(_), .. } = Layout::of(record) else { return Ok(None) };
    let inside = |bound: Vec<u8>| [layout.base(), &bound].concat();
    let before = KeyRange { start: layout.keys.start.clone(), end: inside(record.prefix.start()) };
    let after = KeyRange { start: inside(record.prefix.end()), end: layout.keys.end.clone() };
    for range in [before, after] {
        if let Some(kv) = Scan::of_range(source, range, None).next().await?.iter().flatten().next()
        {
            return Ok(Some(Fault::OutsidePrefix(printable(layout.name(kv.key())))));
        }
    }
    Ok(None)
}
