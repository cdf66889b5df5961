//! Folds a base and a log into the keys at one revision, in bounded memory.
//!
//! The log's last change of each key is gathered in memory, and merged with the base, which is sorted.
//! If those changes do not fit, the highest keys are left for another pass over the log.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use etcd::KeyRange;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use crate::error::spawned;
use crate::format::Entry;
use crate::object::BlockRef;
use crate::{Error, Result, Store};

const CHANGES_BYTES: usize = 24 << 20;
/// Neighbouring blocks are read together, up to this size.
const READ_BYTES: u64 = 1 << 20;
const CONCURRENT_READS: usize = 8;

pub struct Fold {
    store: Store,
    base: BoxStream<'static, Result<Vec<Entry>>>,
    /// What is left of the base's current block.
    unchanged: VecDeque<Entry>,
    log: Arc<Vec<BlockRef>>,
    revisions: RangeInclusive<i64>,
    range: KeyRange,
    /// The last change of each key of this pass. The entries' own keys are empty.
    changes: BTreeMap<Vec<u8>, Entry>,
    /// The keys that no pass has covered yet.
    rest: Option<KeyRange>,
    pub(crate) budget: usize,
}

impl Fold {
    pub(crate) fn new(
        store: &Store,
        base: Vec<BlockRef>,
        (log, revisions): (Arc<Vec<BlockRef>>, RangeInclusive<i64>),
        range: KeyRange,
    ) -> Self {
        Self {
            store: store.clone(),
            base: read_blocks(store, base).fuse().boxed(),
            unchanged: VecDeque::new(),
            log,
            revisions,
            rest: Some(range.clone()),
            range,
            changes: BTreeMap::new(),
            budget: CHANGES_BYTES,
        }
    }

    /// The next key in order.
    pub async fn next(&mut self) -> Result<Option<Entry>> {
        loop {
            while self.changes.is_empty()
                && let Some(range) = self.rest.take()
            {
                self.gather(range).await?;
            }
            while self.unchanged.is_empty()
                && let Some(block) = self.base.try_next().await?
            {
                self.unchanged.extend(block.into_iter().filter(|it| self.range.contains(&it.key)));
            }
            let next_change = self.changes.keys().next();
            let comes_first = |entry: &mut Entry| next_change.is_none_or(|key| entry.key < *key);
            if let Some(entry) = self.unchanged.pop_front_if(comes_first) {
                return Ok(Some(entry));
            }
            let Some((key, change)) = self.changes.pop_first() else { return Ok(None) };
            self.unchanged.pop_front_if(|old| old.key == key);
            if !change.is_delete() {
                return Ok(Some(Entry { key, ..change }));
            }
        }
    }

    /// Reads the log's changes from the start of `range`, as far as they fit.
    async fn gather(&mut self, mut range: KeyRange) -> Result<()> {
        // A B-tree's nodes are about half full.
        let weight = |key: &[u8], entry: &Entry| key.len() + entry.weight() + size_of::<Entry>();
        let blocks = self.log.iter().filter(|it| it.span.may_overlap(&range)).cloned().collect();
        let (mut blocks, mut bytes) = (read_blocks(&self.store, blocks), 0);
        while let Some(block) = blocks.try_next().await? {
            for mut entry in block {
                if !self.revisions.contains(&entry.mod_revision) || !range.contains(&entry.key) {
                    continue;
                }
                let key = std::mem::take(&mut entry.key);
                bytes += weight(&key, &entry);
                bytes -= self.changes.get(&key).map_or(0, |older| weight(&key, older));
                self.changes.insert(key, entry);
                while bytes > self.budget
                    && self.changes.len() > 1
                    && let Some((start, dropped)) = self.changes.pop_last()
                {
                    bytes -= weight(&start, &dropped);
                    range.end.clone_from(&start);
                    self.rest = Some(KeyRange { start, end: self.range.end.clone() });
                }
            }
        }
        Ok(())
    }
}

/// The entries of each of `blocks`, in order. Each block is checked against its digest.
pub(crate) fn read_blocks(
    store: &Store,
    blocks: Vec<BlockRef>,
) -> BoxStream<'static, Result<Vec<Entry>>> {
    let end = |block: &BlockRef| block.offset + u64::from(block.length);
    let mut reads: Vec<(std::ops::Range<u64>, Vec<BlockRef>)> = Vec::new();
    for block in blocks {
        match reads.last_mut() {
            Some((range, group))
                if range.end == block.offset
                    && end(&block) - range.start <= READ_BYTES
                    && group.last().is_some_and(|last| last.path == block.path) =>
            {
                range.end = end(&block);
                group.push(block);
            }
            _ => reads.push((block.offset..end(&block), vec![block])),
        }
    }
    let (store, keys) = (store.clone(), store.keys.clone());
    let reads = stream::iter(reads).map(move |(range, group)| {
        let store = store.clone();
        spawned(async move {
            let Some(path) = group.first().map(|it| Arc::clone(&it.path)) else {
                return Ok(Vec::new());
            };
            let found = store.read(&path, range).await?;
            let (mut bytes, _) = found.ok_or_else(|| Error::damaged(&path, "is missing"))?;
            let cut =
                |block: BlockRef| (bytes.split_to(bytes.len().min(block.length as usize)), block);
            Ok(group.into_iter().map(cut).collect())
        })
    });
    // Blocks are unpacked one at a time, since a small read can hold a lot.
    let packed =
        reads.buffered(CONCURRENT_READS).map_ok(|group| stream::iter(group).map(Ok)).try_flatten();
    let unpack = move |(bytes, block): (bytes::Bytes, BlockRef)| {
        let entries = block.decode(&keys, &bytes);
        async move {
            tokio::task::yield_now().await;
            entries
        }
    };
    packed.and_then(unpack).boxed()
}
