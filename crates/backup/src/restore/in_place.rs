//! Makes a live tenant's keys equal to those of a snapshot, with ordinary puts and deletes.
//!
//! Each key gets a revision of its own, since a Kubernetes informer that resumes in the middle of a
//! revision skips the rest of it.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, OnceLock};

use etcd::capacity::{space_for, space_to_delete};
use etcd::gate::Area;
use etcd::mirror::{Fault, Write, Writer};
use etcd::record::{Counts, RecordEntry};
use etcd::scan::Scan;
use etcd::{Connection, KeepAlive, KeyRange, Prefix};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::mpsc;

use crate::format::{Digest, Entry};
use crate::{Error, Fold, Result, Snapshot};

const CONCURRENT_WRITES: usize = 64;
const BYTES_IN_FLIGHT: usize = 8 << 20;
const CACHE_BYTES: usize = 8 << 20;
/// A lease that ends during a pass frees its keys for the next one.
const MAX_PASSES: usize = 8;

pub struct InPlace {
    pub snapshot: Snapshot,
    /// The keys under `from` in the snapshot go under `to`.
    pub from: String,
    pub to: String,
    /// The areas of `from` and `to`, where a gateway serves the tenant.
    pub areas: [Option<Area>; 2],
    /// Whether the keys were another tenant's, whose leases are none of this one's concern.
    pub is_clone: bool,
    /// Tells the leases of this restore from those of another.
    pub id: String,
    /// How many keys have been written so far.
    pub written: Arc<AtomicI64>,
    /// It is told the revision that is being read, which must not be compacted.
    pub pin: Arc<AtomicI64>,
    pub cache: KeyCache,
}

/// The snapshot's keys after the first pass, if they are few. Later passes then read nothing from the store.
#[derive(Default)]
pub struct KeyCache(OnceLock<Vec<Entry>>);

/// The snapshot's keys in order, for one pass.
enum Reader<'a> {
    Cached(std::slice::Iter<'a, Entry>),
    /// With a copy of the keys so far, and their size, until that is too large.
    Store(Box<Fold>, &'a KeyCache, Option<(Vec<Entry>, usize)>),
}

impl Reader<'_> {
    async fn next(&mut self) -> Result<Option<Entry>> {
        let (fold, cache, copy) = match self {
            Self::Cached(entries) => return Ok(entries.next().cloned()),
            Self::Store(fold, cache, copy) => (fold, cache, copy),
        };
        let next = fold.next().await?;
        match (&next, copy.take()) {
            (Some(entry), Some((mut entries, bytes))) if bytes < CACHE_BYTES => {
                entries.push(entry.clone());
                *copy = Some((entries, bytes + entry.weight()));
            }
            (None, Some((entries, _))) => drop(cache.0.set(entries)),
            _ => {}
        }
        Ok(next)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Differences {
    pub counts: Counts,
    /// The space in etcd's file that the writes take.
    pub space: i64,
    /// By how many bytes the keys and values grow.
    pub growth: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Put,
    Delete,
    Keep,
    Skip,
}

/// The ID under which a restore grants the lease `original` again. No client holds it, and its last
/// bits are a checksum of the others, so that a later restore can tell and may undo this one.
fn regranted_lease(restore: &str, original: i64) -> i64 {
    let [a, b, c, d, e, ..] = Digest::of(&[restore.as_bytes(), &original.to_be_bytes()]).0;
    with_checksum([a & 0x7f | 0x40, b, c, d, e])
}

fn with_checksum([a, b, c, d, e]: [u8; 5]) -> i64 {
    let [f, g, h, ..] = Digest::of(&[b"etcdetcetc lease", &[a, b, c, d, e]]).0;
    i64::from_be_bytes([a, b, c, d, e, f, g, h])
}

/// Whether a client may be keeping the lease `id` alive.
fn may_be_held(id: i64) -> bool {
    let [a, b, c, d, e, ..] = id.to_be_bytes();
    id != 0 && with_checksum([a, b, c, d, e]) != id
}

/// Turns a client's lease ID into etcd's, and back. Only the client's stays the same in a move.
fn translate(area: &Option<Area>, lease: i64) -> i64 {
    area.as_ref().map_or(lease, |area| area.translate_lease(lease))
}

/// `lease` is the one that `wanted` would be put with. `lives` says that a client still holds its own.
fn decide(wanted: Option<&Entry>, current: Option<&Entry>, lease: i64, lives: bool) -> Action {
    match (wanted, current) {
        (Some(old), Some(now))
            if old.value == now.value && [old.lease, lease].contains(&now.lease) =>
        {
            Action::Keep
        }
        // Writing or deleting such a key would take a lock from its holder, or give one a second holder.
        _ if lives || current.is_some_and(|now| may_be_held(now.lease)) => Action::Skip,
        (Some(_), _) => Action::Put,
        (None, _) => Action::Delete,
    }
}

impl InPlace {
    /// Reads all that the restore needs from the store, and writes nothing.
    pub async fn compare(&self, connection: &Connection) -> Result<Differences> {
        self.pass(connection, None).await
    }

    /// Writes the differences until there are none, and returns how many there were at first.
    ///
    /// The tenant has to be read-only. Each write succeeds only while `record` is unchanged, and
    /// `record` is rewritten first, so that no write of an earlier attempt can still land.
    pub async fn apply(
        &self,
        connection: &Arc<Connection>,
        record: RecordEntry,
        leases: &KeepAlive,
    ) -> Result<Counts> {
        let mut writer = Writer::new(Arc::clone(connection), record, false, Arc::default());
        writer.fence_earlier_writes().await.map_err(explain)?;
        let mut first = None;
        for _ in 0..MAX_PASSES {
            let (changes, queue) = mpsc::channel(1);
            let (Differences { counts, .. }, ()) = tokio::try_join!(
                self.pass(connection, Some(changes)),
                self.write(&writer, leases, queue)
            )?;
            let first = *first.get_or_insert(counts);
            if counts.put + counts.deleted == 0 {
                return Ok(first);
            }
        }
        Err(etcd::Error::Refused("the keys keep changing, though the tenant is read-only".into())
            .into())
    }

    /// Renews the leases that the tenant's clients hold. Being read-only, they cannot.
    pub async fn adopt_leases(leases: &KeepAlive, prefix: &Prefix) -> Result<()> {
        Ok(leases.adopt(prefix, may_be_held).await?)
    }

    /// Compares both sides, and sends each difference to `changes` with the TTL of its lease.
    async fn pass(
        &self,
        connection: &Connection,
        changes: Option<mpsc::Sender<(Write, Option<i64>)>>,
    ) -> Result<Differences> {
        let mut old = match self.cache.0.get() {
            Some(entries) => Reader::Cached(entries.iter()),
            None => {
                let fold = self.snapshot.read(KeyRange::under(&self.from)).await?;
                Reader::Store(Box::new(fold), &self.cache, Some(Default::default()))
            }
        };
        let [old_area, area] = &self.areas;
        let hidden_bytes = area.as_ref().map_or(0, |it| it.data().as_str().len());
        let rename = |entry: Entry| {
            let rest = entry.key.get(self.from.len()..).unwrap_or_default();
            Entry {
                key: [self.to.as_bytes(), rest].concat(),
                lease: translate(old_area, entry.lease),
                ..entry
            }
        };
        let mut wanted = old.next().await?.map(rename);
        let revision = connection.revision().await?;
        self.pin.store(revision, Ordering::Relaxed);
        let mut scan = Scan::of_range(connection, KeyRange::under(&self.to), Some(revision));
        let (mut page, mut living, mut found) =
            (VecDeque::new(), HashMap::new(), Differences::default());
        loop {
            if page.is_empty() {
                let entries = scan.next().await?.into_iter().flatten().map(Entry::from);
                page.extend(entries.map(|it| Entry { lease: translate(area, it.lease), ..it }));
            }
            let current =
                page.pop_front_if(|now| wanted.as_ref().is_none_or(|it| now.key <= it.key));
            let this = wanted.take_if(|it| current.as_ref().is_none_or(|now| now.key == it.key));
            if this.is_some() {
                wanted = old.next().await?.map(rename);
            }
            let original = this.as_ref().map_or(0, |it| it.lease);
            let lease = if original == 0 { 0 } else { regranted_lease(&self.id, original) };
            if may_be_held(original) && !self.is_clone && !living.contains_key(&original) {
                living.insert(
                    original,
                    connection.granted_ttl(translate(area, original)).await?.is_some(),
                );
            }
            let action = decide(
                this.as_ref(),
                current.as_ref(),
                lease,
                living.get(&original) == Some(&true),
            );
            let size = |entry: &Option<Entry>| {
                entry.as_ref().map_or(0, |it| it.key.len() + it.value.len()) as i64
            };
            let (new_size, old_size) = (size(&this), size(&current));
            let added_keys = i64::from(this.is_some()) - i64::from(current.is_some());
            let change = match (action, this, current) {
                (_, None, None) => return Ok(found),
                (Action::Put, Some(entry), _) => {
                    found.counts.put += 1;
                    found.space += space_for(1, new_size);
                    let ttl = entry.known_ttl();
                    (
                        Write::Put {
                            key: entry.key,
                            value: entry.value,
                            lease: translate(area, lease),
                        },
                        ttl,
                    )
                }
                (Action::Delete, _, Some(Entry { key, .. })) => {
                    found.counts.deleted += 1;
                    found.space += space_to_delete(1, key.len() as i64);
                    (Write::Delete { key }, None)
                }
                (Action::Keep, ..) => {
                    found.counts.unchanged += 1;
                    continue;
                }
                _ => {
                    found.counts.skipped += 1;
                    continue;
                }
            };
            found.growth += new_size - old_size - added_keys * hidden_bytes as i64;
            if let Some(changes) = &changes {
                changes.send(change).await.map_err(|_| etcd::Error::Raced)?;
            }
        }
    }

    async fn write(
        &self,
        writer: &Writer,
        leases: &KeepAlive,
        mut queue: mpsc::Receiver<(Write, Option<i64>)>,
    ) -> Result<()> {
        let (mut running, mut bytes, mut is_open) = (FuturesUnordered::new(), 0, true);
        while is_open || !running.is_empty() {
            let has_room = running.len() < CONCURRENT_WRITES && bytes < BYTES_IN_FLIGHT;
            tokio::select! {
                next = queue.recv(), if is_open && has_room => {
                    is_open = next.is_some();
                    bytes += next.as_ref().map_or(0, |(write, _)| write.bytes());
                    running.extend(next.map(|(write, ttl)| write_one(writer, leases, write, ttl)));
                }
                Some(done) = running.next() => {
                    bytes -= done?;
                    self.written.fetch_add(1, Ordering::Relaxed);
                }
            }
        }
        Ok(())
    }
}

/// Returns the size of `write`.
async fn write_one(
    writer: &Writer,
    leases: &KeepAlive,
    write: Write,
    ttl: Option<i64>,
) -> Result<usize> {
    if let Some(lease) = write.lease() {
        leases.grant(lease, ttl).await?;
    }
    writer.write(std::slice::from_ref(&write)).await.map_err(explain)?;
    Ok(write.bytes())
}

fn explain(fault: Fault) -> Error {
    match fault {
        Fault::Etcd(etcd::Error::NoSpace) | Fault::NoCapacity => Error::TargetTooSmall(
            "etcd is too close to its quota for the rest of the keys; free space or raise the quota".into(),
        ),
        Fault::Oversized { bytes, .. } => Error::TargetTooSmall(format!(
            "etcd refuses a key of {bytes} bytes with its value; raise its --max-request-bytes"
        )),
        Fault::Etcd(error) => error.into(),
        other => etcd::Error::Refused(other.to_string()).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_of_a_living_lease_is_left_alone_and_one_of_a_regranted_lease_is_not() {
        let key =
            |value: &str, lease| Some(Entry { value: value.into(), lease, ..Entry::default() });
        let (earlier, own) = (regranted_lease("earlier", 7), regranted_lease("own", 7));
        assert!(own > 0 && own != earlier && !may_be_held(own) && may_be_held(own ^ 1 << 40));
        for (wanted, current, lives, action) in [
            (key("a", 0), key("a", 0), false, Action::Keep),
            (key("a", 0), key("b", 0), false, Action::Put),
            (None, key("a", 0), false, Action::Delete),
            (key("a", 7), key("a", 7), true, Action::Keep),
            (key("a", 7), None, true, Action::Skip),
            (key("a", 7), key("b", 8), false, Action::Skip),
            (key("a", 0), key("a", 8), false, Action::Skip),
            (None, key("a", 8), false, Action::Skip),
            (key("a", 7), None, false, Action::Put),
            (key("a", 7), key("a", 0), false, Action::Put),
            (key("a", 7), key("a", own), false, Action::Keep),
            (key("a", 0), key("a", earlier), false, Action::Put),
            (None, key("a", earlier), false, Action::Delete),
        ] {
            let lease = if wanted.as_ref().is_some_and(|it| it.lease != 0) { own } else { 0 };
            assert_eq!(
                decide(wanted.as_ref(), current.as_ref(), lease, lives),
                action,
                "{wanted:?} {current:?}"
            );
        }
    }
}
