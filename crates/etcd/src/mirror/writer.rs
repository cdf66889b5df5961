//! Writes to the target, in the largest transactions that it accepts.
//!
//! Each transaction is guarded by the tenant's record there, and is never sent twice. A write whose
//! outcome is unknown could land after later ones. Rewriting the record makes it fail instead.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};
use std::time::Duration;

use etcd_client::{KeyValue, PutOptions, Txn, TxnOp};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::{Fault, Progress, Result, printable};
use crate::capacity::{BYTES_PER_REVISION, Budget, Reservation, space_for, space_to_delete};
use crate::gate::Area;
use crate::record::RecordEntry;
use crate::scan::PrefixSize;
use crate::{Connection, Error, revision};

/// etcd's default `--max-txn-ops`, and two thirds of its default `--max-request-bytes`.
pub const MAX_TXN_OPS: usize = 128;
pub const MAX_TXN_BYTES: usize = 1 << 20;

/// Written only to use up revisions, and deleted again.
const FILLER_KEY: &str = "_etcdetcetc/rev";
const CONCURRENT_FILLERS: usize = 128;
/// etcd gives up on a request well within this.
const REQUEST_LIFETIME: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Write {
    Put { key: Vec<u8>, value: Vec<u8>, lease: i64 },
    Delete { key: Vec<u8> },
}

impl Write {
    pub fn put(kv: KeyValue) -> Self {
        let lease = kv.lease();
        let (key, value) = kv.into_key_value();
        Self::Put { key, value, lease }
    }

    pub fn key(&self) -> &[u8] {
        let (Self::Put { key, .. } | Self::Delete { key }) = self;
        key
    }

    pub fn lease(&self) -> Option<i64> {
        match self {
            Self::Put { lease, .. } if *lease != 0 => Some(*lease),
            _ => None,
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Put { key, value, .. } => key.len() + value.len(),
            Self::Delete { key } => key.len(),
        }
    }

    pub(crate) fn operation(&self) -> TxnOp {
        match self {
            Self::Put { key, value, lease } => {
                TxnOp::put(&key[..], &value[..], Some(PutOptions::new().with_lease(*lease)))
            }
            Self::Delete { key } => TxnOp::delete(key.as_slice(), None),
        }
    }
}

pub struct Writer {
    pub target: Arc<Connection>,
    pub record: RecordEntry,
    pub preserves_revisions: bool,
    /// The highest revision that the target has reported.
    revision: AtomicI64,
    /// Lowered when the target turns out to have lower limits.
    max_ops: AtomicUsize,
    max_bytes: AtomicUsize,
    budget: Budget,
    written: Mutex<PrefixSize>,
    progress: Arc<Mutex<Progress>>,
    /// When each unguarded put was sent that has had no response.
    unanswered: Mutex<Vec<Instant>>,
}

impl Writer {
    pub fn new(
        target: Arc<Connection>,
        record: RecordEntry,
        preserves_revisions: bool,
        progress: Arc<Mutex<Progress>>,
    ) -> Self {
        Self {
            budget: Budget::new(Arc::clone(&target)),
            target,
            record,
            preserves_revisions,
            progress,
            written: Mutex::default(),
            revision: AtomicI64::new(0),
            max_ops: MAX_TXN_OPS.into(),
            max_bytes: MAX_TXN_BYTES.into(),
            unanswered: Mutex::default(),
        }
    }

    pub fn revision(&self) -> i64 {
        self.revision.load(Ordering::Relaxed)
    }

    fn saw_revision(&self, revision: i64) {
        self.revision.fetch_max(revision, Ordering::Relaxed);
    }

    /// Makes sure that no earlier write can still land.
    pub async fn fence_earlier_writes(&mut self) -> Result<()> {
        self.target.touch_record(&mut self.record).await?;
        if let Some(sent) = self.unanswered.get_mut().iter().max() {
            sleep_until(*sent + REQUEST_LIFETIME).await;
        }
        self.unanswered.get_mut().clear();
        *self.revision.get_mut() = self.target.revision().await?;
        Ok(())
    }

    /// Checks that the record is unchanged. This also proves that the target has a quorum.
    pub async fn confirm_record(&self) -> Result<()> {
        self.saw_revision(self.target.guarded(self.record.unchanged()?, Vec::new()).await?);
        Ok(())
    }

    /// How many revisions the target is below `revision`. It is 0 unless revisions are preserved.
    pub fn shortfall(&self, revision: i64) -> i64 {
        if self.preserves_revisions { (revision - self.revision()).max(0) } else { 0 }
    }

    /// Makes sure that the next write gets a revision above `revision`.
    pub async fn raise_above(&self, revision: i64) -> Result<()> {
        match self.shortfall(revision) {
            0 => Ok(()),
            // Raise it further than needed, so that not every batch has to wait for this.
            gap => self.raise(gap + gap.min(1000)).await,
        }
    }

    pub async fn check_capacity_to_raise(&self, count: i64) -> Result<()> {
        let bytes = count.saturating_mul(BYTES_PER_REVISION).saturating_add(self.space_to_undo());
        let fits = self.budget.could_hold(bytes).await?;
        if fits { Ok(()) } else { Err(Fault::NoCapacityToRaise(count)) }
    }

    async fn reserve(&self, bytes: i64) -> Result<Reservation<'_>> {
        self.budget.reserve(bytes, self.space_to_undo()).await?.ok_or(Fault::NoCapacity)
    }

    /// The space needed to delete the whole copy, estimated from the keys written so far.
    fn space_to_undo(&self) -> i64 {
        let (keys, written) = (self.progress.lock().total_keys, *self.written.lock());
        let keys = if self.record.area().is_some() { 2 * keys } else { keys };
        space_to_delete(keys, keys * (written.key_bytes / written.keys.max(1)))
    }

    /// Raises the target's revision by `count`. A running etcd gains revisions only through writes.
    pub async fn raise(&self, count: i64) -> Result<()> {
        let _reservation = self.reserve(count * BYTES_PER_REVISION).await?;
        let fill = |_| {
            self.target.call(|etcd| async move { etcd.kv_client().put(FILLER_KEY, "", None).await })
        };
        let puts = stream::iter(0..count).map(fill).buffer_unordered(CONCURRENT_FILLERS);
        puts.try_for_each(|_| std::future::ready(Ok(()))).boxed().await?;
        let reply =
            self.target.call(|mut etcd| async move { etcd.delete(FILLER_KEY, None).await }).await?;
        self.saw_revision(revision(reply.header()));
        Ok(())
    }

    /// Applies `writes` in order. They must not name a key twice. An origin goes with the write before it.
    pub async fn write(&self, mut writes: &[Write]) -> Result<()> {
        writes.iter().for_each(|write| self.written.lock().count(write.key(), write.bytes()));
        while let Some(first) = writes.first() {
            let (count, bytes, can_split) = self.next_batch(writes);
            let (batch, rest) = writes.split_at(count);
            let _reservation = self.reserve(space_for(count as i64, bytes as i64)).await?;
            match self.transact(batch).await {
                Ok(()) => {}
                Err(Error::TooLarge(_)) if count == 1 => self.put_unguarded(first).await?,
                Err(Error::TooLarge(_)) if !can_split => return Err(oversized(first)),
                Err(Error::TooLarge(cause)) => {
                    let (limit, tried) = if cause.contains("too many operations") {
                        (&self.max_ops, count)
                    } else {
                        (&self.max_bytes, bytes)
                    };
                    limit.fetch_min(tried / 2, Ordering::Relaxed);
                    continue;
                }
                Err(error) => return Err(error.into()),
            }
            writes = rest;
        }
        Ok(())
    }

    /// How many of `writes` go into the next transaction, their total size, and whether fewer could.
    fn next_batch(&self, writes: &[Write]) -> (usize, usize, bool) {
        let origins = self.record.area().map(Area::origins);
        let keys =
            writes.chunk_by(|_, next| origins.as_ref().is_some_and(|it| it.contains(next.key())));
        let sums = keys.scan((0, 0), |(count, bytes), key| {
            let can_split = *count > 0;
            (*count, *bytes) =
                (*count + key.len(), *bytes + key.iter().map(Write::bytes).sum::<usize>());
            Some((*count, *bytes, can_split))
        });
        let max_ops = self.max_ops.load(Ordering::Relaxed);
        let max_bytes = self.max_bytes.load(Ordering::Relaxed);
        let within = |&(count, bytes, can_split): &(_, _, bool)| {
            !can_split || (count <= max_ops && bytes <= max_bytes)
        };
        sums.take_while(within).last().unwrap_or_default()
    }

    async fn transact(&self, writes: &[Write]) -> Result<(), Error> {
        let guards = &self.record.unchanged()?;
        let send = |etcd: etcd_client::Client| async move {
            let operations: Vec<TxnOp> = writes.iter().map(Write::operation).collect();
            etcd.kv_client().txn(Txn::new().when(guards.clone()).and_then(operations)).await
        };
        let reply = self.target.call_once(send).await?;
        self.saw_revision(revision(reply.header()));
        if reply.succeeded() { Ok(()) } else { Err(Error::Raced) }
    }

    /// Writes a value that fits in a put but not in a transaction.
    /// No record guards a put, so `fence_earlier_writes` waits out one that got no response.
    async fn put_unguarded(&self, write: &Write) -> Result<()> {
        let Write::Put { key, value, lease } = write else { return Err(oversized(write)) };
        self.confirm_record().await?;
        let put = |mut etcd: etcd_client::Client| async move {
            etcd.put(&key[..], &value[..], Some(PutOptions::new().with_lease(*lease))).await
        };
        let sent = Instant::now();
        self.unanswered.lock().push(sent);
        let reply = self.target.call_once(put).await;
        if !reply.as_ref().is_err_and(Error::is_member_failure) {
            self.unanswered.lock().retain(|other| *other != sent);
        }
        match reply {
            Err(Error::TooLarge(_)) => return Err(oversized(write)),
            reply => self.saw_revision(revision(reply?.header())),
        }
        Ok(())
    }
}

fn oversized(write: &Write) -> Fault {
    Fault::Oversized { key: printable(write.key()), bytes: write.bytes() }
}
