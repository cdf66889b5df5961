//! Reads and caches the origins of inherited keys, and rewrites what a client's transaction asks of them.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use bytes::Bytes;
use etcd::gate::Origin;
use quick_cache::sync::Cache;

use super::{Caller, Work};
use crate::backend::Route;
use crate::inherited::{self, Seen};
use crate::upstream::Traffic;
use crate::wire::{self, Compare, KeyValue, RangeRequest, TARGET_VERSION, TxnRequest, TxnResponse};
use crate::{Result, errors, upstream};

/// Over all tenants. Each takes about 100 bytes, however long its key.
const CACHED_ORIGINS: usize = 256 << 10;
/// What one call asks etcd for.
const MAX_READS: usize = 64;
const MAX_RANGE_KEYS: usize = 1024;
const MAX_KEY_BYTES: usize = 64 << 10;

/// By a hash of the area and the key. `None` says that the key has no origin.
static CACHE: LazyLock<Cache<[u64; 2], Option<Origin>>> =
    LazyLock::new(|| Cache::new(CACHED_ORIGINS));
static HASHERS: LazyLock<[RandomState; 2]> = LazyLock::new(Default::default);

impl Caller {
    fn slot(&self, key: &[u8]) -> [u64; 2] {
        HASHERS.each_ref().map(|it| it.hash_one((&self.tenant.keys.area.id, key)))
    }

    fn read_origin(&self, key: &[u8]) -> RangeRequest {
        RangeRequest::of([self.tenant.keys.area.origins().as_str().as_bytes(), key].concat())
    }

    fn remember(&self, key: &[u8], found: Option<&KeyValue>) -> Option<Origin> {
        let origin = found.and_then(|kv| Origin::decode(&kv.value, kv.metadata()));
        CACHE.insert(self.slot(key), origin);
        origin
    }

    /// If `request` only reads one key whose origin is not known, has `physical` read that too.
    /// Returns the key, for [`Caller::take_origin`].
    pub(super) fn add_origin_read<'a>(
        &self,
        request: &'a TxnRequest,
        physical: &mut TxnRequest,
    ) -> Option<&'a Bytes> {
        let ([], [only]) = (&*request.compare, &*request.success) else { return None };
        let read =
            only.request_range.as_ref().filter(|it| it.range_end.is_empty() && !it.count_only)?;
        if CACHE.contains_key(&self.slot(&read.key)) || read.key.len() > MAX_KEY_BYTES {
            return None;
        }
        physical.success.push(
            RangeRequest { serializable: read.serializable, ..self.read_origin(&read.key) }.into(),
        );
        Some(&read.key)
    }

    pub(super) fn take_origin(&self, key: &[u8], reply: &mut TxnResponse) {
        self.remember(key, reply.found(1));
        reply.responses.truncate(1);
    }

    async fn read(
        &self,
        reads: impl IntoIterator<Item = RangeRequest>,
        traffic: Traffic,
    ) -> Result<TxnResponse> {
        let route = Route { traffic, ..Route::read(upstream::TXN) };
        Ok(self.backend.call(route, &TxnRequest::of(reads)).await?.0)
    }

    async fn origin(&self, key: &[u8]) -> Result<Option<Origin>> {
        match CACHE.get(&self.slot(key)) {
            Some(known) => Ok(known),
            None => Ok(self
                .remember(key, self.read([self.read_origin(key)], Traffic::Small).await?.found(0))),
        }
    }

    /// Gives the keys that it can their clients' numbers, and leaves the rest in `keys`.
    fn show_with(&self, keys: &mut Vec<&mut KeyValue>, origin: impl Fn(&[u8]) -> Option<Origin>) {
        keys.retain_mut(|kv| {
            let shown = self.tenant.keys.area.shown(kv.metadata(), origin(&kv.key));
            shown.map(|shown| kv.set_metadata(shown)).is_none()
        });
    }

    /// Gives inherited `keys` their clients' numbers. They were in etcd at its `revision`, and
    /// `are_adjacent` says that they come from ranges.
    pub(super) async fn show(
        &self,
        mut keys: Vec<&mut KeyValue>,
        revision: i64,
        are_adjacent: bool,
    ) -> Result<()> {
        self.show_with(&mut keys, |key| CACHE.get(&self.slot(key)).flatten());
        if keys.is_empty() {
            return Ok(());
        }
        // A write may have been applied by now, so the error must not be one that is tried again.
        Box::pin(self.fetch_and_show(keys, revision, are_adjacent))
            .await
            .map_err(|_| errors::CONNECTION_LOST.into())
    }

    async fn fetch_and_show(
        &self,
        mut keys: Vec<&mut KeyValue>,
        revision: i64,
        are_adjacent: bool,
    ) -> Result<()> {
        keys.sort_by(|a, b| a.key.cmp(&b.key));
        let longest = keys.iter().map(|kv| kv.key.len() + 1).max().unwrap_or(1);
        let per_call = |most: usize| (MAX_KEY_BYTES * 16 / longest).clamp(1, most);
        let as_range = (are_adjacent && keys.len() > 8).then_some((true, 0));
        // An area that the tenant has left may be erased by now, but its history has the origins.
        for (is_range, revision) in as_range.into_iter().chain([(false, 0), (false, revision)]) {
            let mut rest = std::mem::take(&mut keys).into_iter().peekable();
            while rest.peek().is_some() {
                let mut part = Vec::from_iter(rest.by_ref().take(per_call(if is_range {
                    MAX_RANGE_KEYS
                } else {
                    MAX_READS
                })));
                let mut reads = Vec::from_iter(
                    part.iter().map(|kv| RangeRequest { revision, ..self.read_origin(&kv.key) }),
                );
                if is_range && let Some(last) = reads.last() {
                    let (range_end, limit) =
                        ([&last.key[..], &[0]].concat().into(), 2 * part.len() as i64);
                    reads = vec![RangeRequest { range_end, limit, ..reads.swap_remove(0) }];
                }
                let reply =
                    self.read(reads, if is_range { Traffic::Bulk } else { Traffic::Small }).await?;
                let found =
                    reply.responses.iter().flat_map(|it| &it.response_range).flat_map(|it| &it.kvs);
                let found = std::collections::HashMap::<_, _>::from_iter(found.filter_map(|kv| {
                    let key = kv.key.get(self.tenant.keys.prefix_len()..)?;
                    Some((key, self.remember(key, Some(kv))?))
                }));
                self.show_with(&mut part, |key| found.get(key).copied());
                keys.append(&mut part);
            }
        }
        if keys.is_empty() { Ok(()) } else { Err(errors::BAD_REPLY.into()) }
    }

    /// Translates the compares of `request` that can tell inherited keys apart. Returns the conditions
    /// on which `physical` then means the same.
    pub(super) async fn translate_compares(
        &self,
        request: &TxnRequest,
        physical: &mut TxnRequest,
    ) -> Result<Vec<Compare>> {
        let (area, mut conditions) = (&self.tenant.keys.area, Vec::new());
        for (client, physical) in request.compares_with(physical) {
            if !inherited::needs_origins(area, client) {
                continue;
            }
            if !client.range_end.is_empty() {
                let (keys, revision) = self.read_compared(physical).await?;
                conditions.extend(inherited::settle(area, (client, physical), (&keys, revision)));
                continue;
            }
            let origin = self.origin(&client.key).await?;
            if client.target != TARGET_VERSION {
                inherited::translate_revision(area, client, physical, origin);
            } else if let Some(origin) = origin.filter(|it| it.version_offset() != 0)
                && self
                    .read_compared(physical)
                    .await?
                    .0
                    .iter()
                    .any(|it| area.is_copied(it.stored.create_revision))
            {
                conditions.push(inherited::translate_version(client, physical, origin));
            }
        }
        Ok(conditions)
    }

    /// The keys that a translated compare is about, and the revision that they were read at.
    async fn read_compared(&self, compare: &Compare) -> Result<(Vec<Seen>, i64)> {
        let read = RangeRequest {
            range_end: compare.range_end.clone(),
            keys_only: true,
            ..RangeRequest::of(compare.key.clone())
        };
        let is_range = !read.range_end.is_empty();
        let work = Work { reads_range: is_range, compares_range: is_range, ..Work::INTERNAL };
        let mut reply = self.own_txn(TxnRequest::of([read]), work).await?;
        let revision = wire::revision(&reply.header);
        let mut kvs =
            reply.responses.pop().and_then(|it| it.response_range).ok_or(errors::BAD_REPLY)?.kvs;
        let stored = Vec::from_iter(kvs.iter().map(|kv| (kv.key.clone(), kv.metadata())));
        let inherited = kvs.iter_mut().filter_map(|kv| self.tenant.keys.kv_out(kv)).collect();
        self.show(inherited, revision, true).await?;
        let seen = |((key, stored), kv): (_, KeyValue)| Seen { key, stored, shown: kv.metadata() };
        Ok((stored.into_iter().zip(kvs).map(seen).collect(), revision))
    }
}
