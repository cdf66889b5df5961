//! Reads the tenant's keys on both sides in key order, and writes what differs.
//! Copying, resuming and verifying are all this one comparison.

use std::collections::BinaryHeap;

use etcd_client::{GetOptions, KeyValue};
use futures::channel::mpsc;
use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::cursor::{Cursor, Pair, merge_order};
use super::layout::Layouts;
use super::leases::Leases;
use super::writer::{MAX_TXN_BYTES, MAX_TXN_OPS, Write, Writer};
use super::{Fault, Progress, Result, printable};
use crate::gate::Metadata;
use crate::scan::{LARGEST_MESSAGE, PrefixSize};
use crate::{Connection, Error};

const CONCURRENT_WRITES: usize = 4;
const CONCURRENT_READS: usize = 8;
/// How much memory the leased keys may take at once: about 100,000 keys of usual length.
const LEASED_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Copy,
    Verify,
}

pub struct Comparison<'a> {
    pub source: &'a Connection,
    pub layouts: &'a Layouts,
    pub revision: i64,
    pub writer: &'a Writer,
    pub leases: &'a Leases,
    pub progress: &'a Mutex<Progress>,
    pub purpose: Purpose,
}

/// A key with a lease. Such keys are written last and in creation order, which decides who holds a lock.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Leased {
    created: i64,
    key: Vec<u8>,
    lease: i64,
    copy: OnTarget,
}

/// The oldest leased keys that were created after a revision, as many as fit in a budget.
///
/// Keys with the same create revision stay together, even beyond the budget. They came in one request.
struct OldestLeased {
    after: i64,
    budget: usize,
    keys: BinaryHeap<Leased>,
    bytes: usize,
    oldest: i64,
    /// The lowest create revision that did not fit.
    left_out: Option<i64>,
}

impl OldestLeased {
    fn new(after: i64, budget: usize) -> Self {
        Self { after, budget, keys: BinaryHeap::new(), bytes: 0, oldest: i64::MAX, left_out: None }
    }

    fn offer(&mut self, entry: Leased) {
        if entry.created <= self.after || self.left_out.is_some_and(|it| entry.created >= it) {
            return;
        }
        let size = |entry: &Leased| size_of::<Leased>() + entry.key.len();
        self.oldest = self.oldest.min(entry.created);
        self.bytes += size(&entry);
        self.keys.push(entry);
        while let Some(newest) = self.keys.peek().map(|entry| entry.created)
            && (self.left_out == Some(newest) || (self.bytes > self.budget && newest > self.oldest))
        {
            self.left_out = Some(newest);
            self.bytes -= self.keys.pop().as_ref().map_or(0, size);
        }
    }
}

/// The state of a key on the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum OnTarget {
    Missing,
    Present { created: i64, is_equal: bool },
}

impl OnTarget {
    fn is_equal(self) -> bool {
        matches!(self, Self::Present { is_equal: true, .. })
    }
}

impl Comparison<'_> {
    /// Returns whether all leased keys were already equal on both sides.
    ///
    /// If the leased keys exceed `LEASED_BYTES`, the prefix is scanned again for each further part.
    pub async fn run(&self) -> Result<bool> {
        let (mut after, mut latest, mut were_equal) = (0, 0, true);
        let marked = self.leases.copy_marked(self.revision, self.writer).await?;
        loop {
            let (leased, has_strays) =
                self.merge_all(OldestLeased::new(after, LEASED_BYTES)).await?;
            if has_strays && std::mem::take(&mut were_equal) {
                continue;
            } else if has_strays {
                return Err(Fault::LeaseLost);
            }
            were_equal &= self.put_leased(&leased.keys.into_sorted_vec(), &mut latest).await?;
            match leased.left_out {
                Some(created) => after = created - 1,
                None => return self.leases.drop_others(marked).await.map(|()| were_equal),
            }
        }
    }

    /// Makes all keys without a lease equal, and collects the leased keys in `leased`. Also returns
    /// whether it has deleted a key that was out of step with its origin, which takes another pass.
    async fn merge_all(&self, leased: OldestLeased) -> Result<(OldestLeased, bool)> {
        let (Layouts { from, to }, copy) = (self.layouts, &*self.writer.target);
        let (source, read_source) =
            Cursor::new((self.source, from), self.revision, Some(self.progress));
        let (target, read_target) = Cursor::new((copy, to), copy.revision().await?, None);
        let (batches, pending) = mpsc::channel::<Vec<Write>>(0);
        let write = |batch: Vec<Write>| async move { self.writer.write(&batch).await }.boxed();
        let (.., merged, ()) = tokio::try_join!(
            read_source,
            read_target,
            self.merge(source, target, batches, leased),
            pending.map(Ok).try_for_each_concurrent(CONCURRENT_WRITES, write).boxed(),
        )?;
        Ok(merged)
    }

    /// Returns whether these keys were already equal. See [`in_order`] for `latest`.
    async fn put_leased(&self, leased: &[Leased], latest: &mut i64) -> Result<bool> {
        self.leases.ensure(leased.iter().map(|entry| entry.lease).collect(), self.writer).await?;
        let (ordered, disordered) = leased.split_at(in_order(leased, latest));
        let present = disordered.iter().filter(|entry| entry.copy != OnTarget::Missing);
        let deletes: Vec<Write> =
            present.flat_map(|entry| self.layouts.delete(entry.key.clone())).collect();
        self.writer.write(&deletes).await?;
        let wrong: Vec<&Leased> =
            ordered.iter().filter(|entry| !entry.copy.is_equal()).chain(disordered).collect();
        self.put_in_creation_order(&wrong).await?;
        Ok(wrong.is_empty())
    }

    async fn merge(
        &self,
        mut source: Cursor<'_>,
        mut target: Cursor<'_>,
        mut batches: mpsc::Sender<Vec<Write>>,
        mut leased: OldestLeased,
    ) -> Result<(OldestLeased, bool)> {
        let (mut batch, mut batch_bytes, mut seen) =
            (Vec::<Write>::new(), 0, PrefixSize::default());
        let (layouts, mut has_strays) = (self.layouts, false);
        while let Some(order) = merge_order(source.peek().await, target.peek().await) {
            let original = order.is_le().then(|| source.take());
            let original =
                original.and_then(|it| Some(layouts.translate(it.kv?, it.origin.as_ref())));
            let (original, copy) = (original.transpose()?, order.is_ge().then(|| target.take()));
            if let Some(kv) = &original {
                let name = layouts.to.name(kv.key());
                seen.count(name, name.len() + kv.value().len());
            }
            let writes = match copy.as_ref().and_then(|copy| self.stray_key(copy)) {
                Some(key) => {
                    has_strays = true;
                    layouts.delete(key)
                }
                None => {
                    let writes = self.decide(original, copy, &mut leased);
                    if let Some(write) = writes.first().filter(|_| self.purpose == Purpose::Verify)
                    {
                        return Err(Fault::Mismatch(printable(layouts.to.name(write.key()))));
                    }
                    writes
                }
            };
            batch_bytes += writes.iter().map(Write::bytes).sum::<usize>();
            batch.extend(writes);
            if batch.len() >= MAX_TXN_OPS || batch_bytes >= MAX_TXN_BYTES {
                // Sending fails only after the writer has failed, and its error ends the comparison.
                let _ = batches.send(std::mem::take(&mut batch)).await;
                batch_bytes = 0;
                self.report(seen);
            }
        }
        let _ = batches.send(batch).await;
        self.report(seen);
        Ok((leased, has_strays))
    }

    /// The key of `copy`, if it was not always written with its origin, as when its lease ran out.
    fn stray_key(&self, Pair { kv, origin }: &Pair) -> Option<Vec<u8>> {
        let to = &self.layouts.to;
        let is_stray =
            to.area.is_some() && kv.as_ref().map(Metadata::of) != origin.as_ref().map(Metadata::of);
        let name = to.name(kv.as_ref().or(origin.as_ref()).filter(|_| is_stray)?.key());
        Some([to.base(), name].concat())
    }

    fn report(&self, seen: PrefixSize) {
        let mut progress = self.progress.lock();
        (progress.keys, progress.bytes) = (seen.keys, seen.bytes);
    }

    fn decide(
        &self,
        original: Option<KeyValue>,
        copy: Option<Pair>,
        leased: &mut OldestLeased,
    ) -> Vec<Write> {
        let (copy, origin) = copy.map(|it| (it.kv, it.origin)).unwrap_or_default();
        let Some(original) = original else {
            return copy.map(|copy| self.layouts.delete(copy.0.key)).unwrap_or_default();
        };
        let is_equal = |copy: &KeyValue| {
            let is_recent =
                copy.mod_revision() >= original.mod_revision() || !self.writer.preserves_revisions;
            is_recent
                && origin.as_ref().is_none_or(|it| it.value() == Metadata::of(&original).encode())
                && copy.value() == original.value()
                && copy.lease() == original.lease()
        };
        let copy = copy.map_or(OnTarget::Missing, |copy| OnTarget::Present {
            created: copy.create_revision(),
            is_equal: is_equal(&copy),
        });
        let (created, lease) = (original.create_revision(), original.lease());
        if lease != 0 {
            leased.offer(Leased { created, key: original.into_key_value().0, lease, copy });
            return Vec::new();
        }
        if copy.is_equal() { Vec::new() } else { self.layouts.put(original) }
    }

    /// Keys with different create revisions never share a transaction, or both would hold the lock.
    async fn put_in_creation_order(&self, wrong: &[&Leased]) -> Result<()> {
        let mut originals = stream::iter(0..wrong.len())
            .map(|index| self.fetch(&wrong[index].key))
            .buffered(CONCURRENT_READS)
            .boxed();
        for siblings in wrong.chunk_by(|a, b| a.created == b.created) {
            let puts: Vec<Write> = originals.by_ref().take(siblings.len()).try_concat().await?;
            self.writer.write(&puts).await?;
        }
        Ok(())
    }

    async fn fetch(&self, key: &[u8]) -> Result<Vec<Write>> {
        let key = &*self.layouts.source_key(key);
        let options = || Some(GetOptions::new().with_revision(self.revision));
        let get = |etcd: etcd_client::Client| async move {
            etcd.kv_client().max_decoding_message_size(LARGEST_MESSAGE).get(key, options()).await
        };
        let mut found = self.source.call(get).await?.take_kvs();
        let origin = self.source.origins_of(&self.layouts.from, &found).await?.pop().flatten();
        let original =
            self.layouts.translate(found.pop().ok_or(Error::Compacted)?, origin.as_ref())?;
        Ok(self.layouts.put(original))
    }
}

/// How many of the first `leased`, sorted by creation, were created on the target in the same order.
///
/// `latest` carries the highest create revision on the target between calls. Once a key is out of
/// order it is rewritten, so all later ones are out of order too.
fn in_order(leased: &[Leased], latest: &mut i64) -> usize {
    let mut count = 0;
    for siblings in leased.chunk_by(|a, b| a.created == b.created) {
        let before = *latest;
        for entry in siblings {
            match entry.copy {
                OnTarget::Present { created, .. } if created > before => {
                    *latest = created.max(*latest)
                }
                _ => {
                    *latest = i64::MAX;
                    return count;
                }
            }
        }
        count += siblings.len();
    }
    count
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn rounds_within_a_budget_do_what_one_round_would(
            keys in prop::collection::vec((1i64..12, 0i64..2, 0usize..200), 0..30),
            budget in 0usize..1500,
        ) {
            let all = || keys.iter().map(|&(created, early, length)| {
                let copy = OnTarget::Present { created: created - early * (created / 8), is_equal: true };
                Leased { created, key: vec![0; length], lease: 1, copy }
            });
            let (mut after, mut latest, mut ordered, mut seen) = (Some(0), 0, 0, Vec::new());
            while let Some(revision) = after {
                let mut round = OldestLeased::new(revision, budget);
                all().for_each(|entry| round.offer(entry));
                let kept = round.keys.into_sorted_vec();
                prop_assert!(round.bytes <= budget || kept.iter().all(|it| it.created == kept[0].created));
                ordered += in_order(&kept, &mut latest);
                seen.extend(kept);
                after = round.left_out.map(|created| created - 1);
            }
            let expected = BinaryHeap::from_iter(all()).into_sorted_vec();
            prop_assert_eq!(ordered, in_order(&expected, &mut 0));
            prop_assert_eq!(seen, expected);
        }
    }

    #[test]
    fn keys_are_rewritten_from_the_first_that_is_out_of_order() {
        let count = |pairs: &[(i64, i64)]| {
            let copy = |created| {
                if created == 0 {
                    OnTarget::Missing
                } else {
                    OnTarget::Present { created, is_equal: true }
                }
            };
            in_order(
                &pairs
                    .iter()
                    .map(|&(created, there)| Leased {
                        created,
                        key: vec![],
                        lease: 1,
                        copy: copy(there),
                    })
                    .collect::<Vec<_>>(),
                &mut 0,
            )
        };
        assert_eq!(count(&[(1, 10), (2, 11), (2, 12), (3, 13)]), 4);
        assert_eq!(count(&[(1, 10), (2, 10)]), 1);
        assert_eq!(count(&[(1, 10), (2, 13), (2, 11), (3, 12)]), 3);
        assert_eq!(count(&[(1, 10), (2, 11), (2, 0), (3, 12)]), 1);
    }
}
