//! Finds the base and the segments that give one revision or one second. It reads only headers.

use std::ops::RangeInclusive;
use std::sync::Arc;

use etcd::KeyRange;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use crate::error::spawned;
use crate::fold::{Fold, read_blocks};
use crate::format::{Base, Empty, Entry, Fault, Index, Segment};
use crate::layout::Name;
use crate::object::{BlockRef, Object};
use crate::{Chain, Error, Result, Store};

const CONCURRENT_HEADERS: usize = 16;

/// The point to restore to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Latest,
    /// Seconds since 1970.
    Time(i64),
    Revision(i64),
}

impl Target {
    /// A time may still fall into one of the chain's gaps.
    pub fn may_be_in(self, chain: &Chain) -> bool {
        match self {
            Self::Latest => !chain.bases().is_empty(),
            Self::Time(second) => chain.seconds().contains(&second),
            Self::Revision(revision) => chain.revisions().contains(&revision),
        }
    }
}

/// An etcd's keys at one revision of a chain.
#[derive(Clone)]
pub struct Snapshot {
    pub chain: Arc<Chain>,
    pub revision: i64,
    pub(crate) store: Store,
    pub(crate) base: Base,
    index: Arc<Index>,
    log: Arc<Vec<BlockRef>>,
}

impl Snapshot {
    /// `None` if the chain does not have `target`.
    pub async fn open(store: &Store, chain: &Chain, target: Target) -> Result<Option<Self>> {
        let target =
            if target == Target::Latest { Target::Revision(chain.last.revision) } else { target };
        let serves = |base: &Base| match target {
            Target::Time(second) => base.time <= second,
            Target::Revision(revision) => base.revision() <= revision,
            Target::Latest => true,
        };
        let newest = chain.bases().iter().rposition(serves).filter(|_| target.may_be_in(chain));
        let Some(index) = newest else { return Ok(None) };
        match Self::from_base(store, chain, index, target).await? {
            // If the clock was set back, a second may come before the base that seems to serve it.
            None if index > 0 && chain.windows().iter().any(|it| matches!(target, Target::Time(second) if (it.from..=it.until).contains(&second))) => {
                Self::from_base(store, chain, index - 1, target).await
            }
            found => Ok(found),
        }
    }

    /// Like [`Snapshot::open`], from the base at `index` even if a later one would do.
    pub(crate) async fn from_base(
        store: &Store,
        chain: &Chain,
        index: usize,
        target: Target,
    ) -> Result<Option<Self>> {
        let Some(base) = chain.bases().get(index).cloned() else { return Ok(None) };
        let (mut log, mut found) = (Vec::new(), None);
        if target == Target::Revision(base.revision()) {
            found = Some(base.revision());
        } else if base.fault == Some(Fault::Diverged) {
            let fault = "and its log do not add up to the next base, so they are not used";
            return Err(Error::damaged(chain.folder.path_of(&Name::Index(base.id)), fault));
        } else {
            let mut segments = read_segments(store, chain, base.first_segment..=chain.sequence);
            while let Some(Object { body: segment, blocks, .. }) = segments.try_next().await? {
                log.extend(blocks);
                match target {
                    Target::Time(second) => {
                        let Some(mark) = segment.marks.iter().find(|it| second <= it.until) else {
                            continue;
                        };
                        found = (mark.from <= second).then_some(mark.revision);
                    }
                    Target::Revision(revision) if revision <= segment.revision => {
                        found = Some(revision)
                    }
                    _ => continue,
                }
                break;
            }
        }
        let Some(revision) = found.filter(|it| *it >= base.revision()) else { return Ok(None) };
        let index = store.get(&chain.folder, Name::Index(base.id), Some(base.digest)).await?.body;
        let (chain, store) = (Arc::new(chain.clone()), store.clone());
        Ok(Some(Self { chain, revision, store, base, index: Arc::new(index), log: Arc::new(log) }))
    }

    /// Names this snapshot among all others.
    pub fn id(&self) -> String {
        format!("{}/{} at revision {}", self.chain.cluster(), self.chain.name(), self.revision)
    }

    /// Reads the keys in `range`, in order.
    pub async fn read(&self, range: KeyRange) -> Result<Fold> {
        let parts =
            self.index.parts.iter().enumerate().filter(|(_, it)| it.span.may_overlap(&range));
        let parts: Vec<_> =
            parts.map(|(at, it)| (Name::Part(self.base.id, at), it.digest)).collect();
        let (store, folder) = (self.store.clone(), self.chain.folder.clone());
        let headers = stream::iter(parts).map(move |(name, digest)| {
            let (store, folder) = (store.clone(), folder.clone());
            spawned(async move { store.get::<Empty>(&folder, name, Some(digest)).await })
        });
        let (mut headers, mut blocks) = (headers.buffered(CONCURRENT_HEADERS).boxed(), Vec::new());
        while let Some(part) = headers.try_next().await? {
            blocks.extend(part.blocks.into_iter().filter(|it| it.span.may_overlap(&range)));
        }
        let revisions = self.base.revision() + 1..=self.revision;
        Ok(Fold::new(&self.store, blocks, (Arc::clone(&self.log), revisions), range))
    }

    pub async fn get(&self, key: &[u8]) -> Result<Option<Entry>> {
        self.read(KeyRange::single(key)).await?.next().await
    }

    /// The key as the base has it, and then each change of it up to this revision.
    pub(crate) async fn history(&self, key: &[u8]) -> Result<Vec<Entry>> {
        let at_base = Self { revision: self.base.revision(), log: Arc::default(), ..self.clone() };
        let mut history = Vec::from_iter(at_base.get(key).await?);
        let range = KeyRange::single(key);
        let blocks = self.log.iter().filter(|it| it.span.may_overlap(&range)).cloned().collect();
        let (mut blocks, revisions) =
            (read_blocks(&self.store, blocks), self.base.revision() + 1..=self.revision);
        while let Some(entries) = blocks.try_next().await? {
            history.extend(
                entries
                    .into_iter()
                    .filter(|it| it.key == key && revisions.contains(&it.mod_revision)),
            );
        }
        Ok(history)
    }
}

/// The headers of segments, in order. Each is checked against the one before it.
pub(crate) fn read_segments(
    store: &Store,
    chain: &Chain,
    sequences: RangeInclusive<u64>,
) -> BoxStream<'static, Result<Object<Segment>>> {
    let (store, folder, last) =
        (store.clone(), chain.folder.clone(), (chain.sequence, chain.digest));
    let headers = stream::iter(sequences).map(move |sequence| {
        let (store, folder, name) = (store.clone(), folder.clone(), Name::Segment(sequence));
        spawned(async move {
            let digest = (sequence == last.0).then_some(last.1);
            Ok((folder.path_of(&name), store.get::<Segment>(&folder, name, digest).await?))
        })
    });
    let mut before = None;
    let linked = headers.buffered(CONCURRENT_HEADERS).map(move |read| {
        let (path, object) = read?;
        let Segment { previous, after, revision, .. } = object.body;
        match before.replace((Some(object.digest), revision)) {
            Some(before) if before != (previous, after) => {
                Err(Error::damaged(path, "does not follow the one before it"))
            }
            _ => Ok(object),
        }
    });
    linked.boxed()
}
