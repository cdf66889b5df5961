//! Writes a base: every key at one revision, in parts of a few megabytes.

use std::collections::{HashMap, VecDeque};

use etcd::scan::Scan;
use etcd::timeline::Timeline;
use etcd::{Connection, KeyRange};
use futures::future::BoxFuture;

use crate::error::spawned;
use crate::format::{Base, Empty, Entry, Index, KeySpan, Part};
use crate::layout::{BaseId, Folder, Name};
use crate::{Chain, Result, Store, object};

const PART_BYTES: usize = 4 << 20;
/// The scan goes on while this many parts are being written.
const PARTS_IN_FLIGHT: usize = 2;
const MAX_CACHED_LEASES: usize = 16_384;

/// Fills in the TTLs of entries' leases.
#[derive(Default)]
pub(crate) struct LeaseTtls(HashMap<i64, i64>);

impl LeaseTtls {
    pub async fn fill(&mut self, connection: &Connection, entries: &mut [Entry]) -> Result<()> {
        const CONCURRENT_CALLS: usize = 32;
        if self.0.len() > MAX_CACHED_LEASES {
            self.0.clear();
        }
        let mut unknown: Vec<i64> = entries.iter().map(|entry| entry.lease).collect();
        unknown.retain(|id| *id != 0 && !self.0.contains_key(id));
        unknown.sort_unstable();
        unknown.dedup();
        for ids in unknown.chunks(CONCURRENT_CALLS) {
            let calls: Vec<_> = ids.iter().map(|id| connection.granted_ttl(*id)).collect();
            let ttls = futures::future::try_join_all(calls).await?;
            self.0.extend(ids.iter().copied().zip(ttls.into_iter().map(Option::unwrap_or_default)));
        }
        for entry in entries {
            entry.ttl = self.0.get(&entry.lease).copied().unwrap_or(0);
        }
        Ok(())
    }
}

/// What a base is taken of.
pub(crate) struct Point {
    pub revision: i64,
    /// A second that began after etcd had `revision`.
    pub time: i64,
    /// No entry at `revision` weighs more. Knowing this lets the scan read larger pages.
    pub heaviest: Option<usize>,
}

/// Returns a base that `chain` does not list yet, and the weight of its heaviest entry.
/// The log of `chain` ends at or below the base's revision.
pub(crate) async fn take(
    store: &Store,
    chain: &Chain,
    (connection, timeline): (&Connection, &Timeline),
    Point { revision, time, heaviest }: Point,
) -> Result<(Base, usize)> {
    let id = BaseId { revision, random: uuid::Uuid::new_v4().as_fields().0 };
    let folder = &chain.folder;
    let index = Index { origin: chain.origin.clone(), revision, time, parts: Vec::new() };
    let mut writer = PartWriter { store, folder, id, index, running: VecDeque::new() };
    let mut base = Base {
        id,
        time,
        keys: 0,
        bytes: 0,
        parts: 0,
        digest: Default::default(),
        first_segment: chain.sequence + 1,
        added_at: 0,
        log_bytes: chain.last.log_bytes,
        verified: None,
        fault: None,
    };
    let scanned = async {
        let heaviest = scan(connection, heaviest, &mut writer, &mut base).await?;
        // An etcd that was restored meanwhile has other keys at the same revision.
        connection.confirm(timeline).await?;
        let name = Name::Index(id);
        let (content, digest) =
            object::encode(&store.keys, (folder, &name), &writer.index, Vec::new()).await?;
        store.create(&folder.path_of(&name), content).await?;
        Ok((digest, heaviest))
    };
    match scanned.await {
        Ok((digest, heaviest)) => Ok((Base { digest, ..base }, heaviest)),
        Err(error) => {
            // Without this, each retry would take more of a store that may be failing because it is full.
            let parts: Vec<Name> = (0..base.parts).map(|part| Name::Part(id, part)).collect();
            let _ = store.delete_from(folder, &parts).await;
            Err(error)
        }
    }
}

async fn scan(
    connection: &Connection,
    known: Option<usize>,
    writer: &mut PartWriter<'_>,
    base: &mut Base,
) -> Result<usize> {
    let scan = Scan::of_range(connection, KeyRange::all(), Some(base.revision()));
    let (mut scan, mut heaviest) = (scan.with_largest_key(known.unwrap_or(usize::MAX)), 0);
    let mut ttls = LeaseTtls::default();
    let (mut part, mut bytes) = (Vec::new(), 0);
    loop {
        let page = scan.next().await?;
        let is_last = page.is_none();
        for entry in page.into_iter().flatten().map(Entry::from) {
            heaviest = heaviest.max(entry.weight());
            bytes += entry.weight();
            part.push(entry);
        }
        if bytes >= PART_BYTES || (is_last && !part.is_empty()) {
            ttls.fill(connection, &mut part).await?;
            base.keys += part.len() as u64;
            base.bytes += std::mem::take(&mut bytes) as u64;
            base.parts += 1;
            writer.wait(PARTS_IN_FLIGHT - 1).await?;
            writer.start(std::mem::take(&mut part));
        }
        if is_last {
            return writer.wait(0).await.map(|()| heaviest);
        }
    }
}

struct PartWriter<'a> {
    store: &'a Store,
    folder: &'a Folder,
    id: BaseId,
    index: Index,
    running: VecDeque<BoxFuture<'static, Result<Part>>>,
}

impl PartWriter<'_> {
    fn start(&mut self, entries: Vec<Entry>) {
        let (store, folder) = (self.store.clone(), self.folder.clone());
        let name = Name::Part(self.id, self.index.parts.len() + self.running.len());
        self.running.push_back(Box::pin(spawned(async move {
            let span = KeySpan::of(&entries);
            let (content, digest) =
                object::encode(&store.keys, (&folder, &name), Empty {}, entries).await?;
            store.create(&folder.path_of(&name), content).await?;
            Ok(Part { span, digest })
        })));
    }

    /// Waits until no more than `count` parts are being written.
    async fn wait(&mut self, count: usize) -> Result<()> {
        while self.running.len() > count
            && let Some(oldest) = self.running.pop_front()
        {
            self.index.parts.push(oldest.await?);
        }
        Ok(())
    }
}
