//! Enforces a tenant's quota at each put, over all replicas.
//!
//! A count in etcd is an upper bound on the tenant's size. A replica raises it by compare-and-swap to
//! draw credit, and pays for each put out of that. Nothing is given back, so the bound always holds.
//! When it reaches the quota, a replica begins a new epoch, which voids all credit because each put
//! is conditional on its epoch. It then measures the keys, and lowers the count to match.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};

use super::{Caller, Work};
use crate::metrics::Throttle;
use crate::tenant::{Credit, Measured};
use crate::wire::{self, Compare, PutRequest, RangeRequest, RequestOp, TxnRequest};
use crate::{Result, errors};

const MAX_BLOCK: u64 = 4 << 20;
/// After a recount, the next one waits this many times as long as it took.
const RECOUNT_REST: u32 = 4;
const INTERNAL_WRITE: Work = Work { writes: true, ..Work::INTERNAL };

/// The most that a transaction can put, whichever branches it takes.
#[derive(Clone, Copy, Default)]
pub struct Puts {
    pub count: u64,
    pub bytes: u64,
    pub key_bytes: u64,
    /// Whether one has `ignore_value`.
    pub keeps_values: bool,
}

impl Puts {
    pub fn of(txn: &TxnRequest) -> Self {
        let [then, otherwise] =
            [&txn.success, &txn.failure].map(|it| it.iter().fold(Self::default(), Self::with));
        then.combine(otherwise, u64::max)
    }

    fn with(self, operation: &RequestOp) -> Self {
        let more = match (&operation.request_put, &operation.request_txn) {
            (Some(put), _) => Self {
                count: 1,
                bytes: size(&put.key, &put.value),
                key_bytes: put.key.len() as u64,
                keeps_values: put.ignore_value,
            },
            (_, Some(txn)) => Self::of(txn),
            _ => Self::default(),
        };
        self.combine(more, u64::saturating_add)
    }

    fn combine(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self {
            count: join(self.count, other.count),
            bytes: join(self.bytes, other.bytes),
            key_bytes: join(self.key_bytes, other.key_bytes),
            keeps_values: self.keeps_values || other.keeps_values,
        }
    }
}

fn size(key: &[u8], value: &[u8]) -> u64 {
    (key.len() + value.len()) as u64
}

/// The puts of all branches.
pub fn puts_in(txn: &TxnRequest) -> Vec<&PutRequest> {
    let mut found = Vec::new();
    for operation in txn.success.iter().chain(&txn.failure) {
        found.extend(operation.request_put.as_deref());
        found.extend(operation.request_txn.iter().flat_map(|txn| puts_in(txn)));
    }
    found
}

/// The tenant holds at most `base + drawn` bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Count {
    /// All credit that was ever drawn.
    drawn: i64,
    /// Absent until the keys have been measured.
    base: Option<i64>,
}

impl Count {
    /// How much to draw so as to have `needed`. Blocks shrink near the quota, so little is left unused.
    fn block(self, needed: u64, quota: u64) -> Option<u64> {
        let room =
            quota.saturating_sub(self.base?.saturating_add(self.drawn).max(0).unsigned_abs());
        (needed <= room).then(|| (room / 8).min(MAX_BLOCK).max(needed))
    }

    /// Takes in a size that was measured after `earlier` was the count and an epoch began.
    fn lowered(self, earlier: Self, size: i64) -> Self {
        Self { base: self.base.into_iter().chain([size - earlier.drawn]).min(), ..self }
    }
}

/// The count as read from etcd.
struct Stored {
    count: Count,
    create_revision: i64,
    mod_revision: i64,
    epoch: i64,
}

impl Stored {
    /// `index` is where the reply has the count. The epoch follows it.
    fn of(reply: &wire::TxnResponse, index: usize) -> Self {
        let kv = reply.found(index).cloned().unwrap_or_default();
        let count = serde_json::from_slice(&kv.value).unwrap_or_default();
        let epoch = reply.mod_revision(index + 1);
        Self { count, create_revision: kv.create_revision, mod_revision: kv.mod_revision, epoch }
    }
}

impl Caller {
    pub(super) fn epoch_key(&self) -> Bytes {
        self.tenant.keys.area.epoch_key().into()
    }

    fn count_key(&self) -> Bytes {
        self.tenant.keys.area.count_key().into()
    }

    pub(super) fn forget_credit(&self, epoch: i64) {
        let mut credit = self.tenant.activity().credit.lock();
        if credit.epoch == epoch {
            *credit = Credit::default();
        }
    }

    /// Pays for `txn`, whose puts have `bytes`. Returns the epoch that it has to be conditional on.
    pub(super) async fn charge(&self, txn: &TxnRequest, bytes: u64, quota: u64) -> Result<i64> {
        match self.pay(bytes) {
            Some(epoch) => Ok(epoch),
            None => Box::pin(self.charge_slowly(txn, bytes, quota)).await,
        }
    }

    fn pay(&self, bytes: u64) -> Option<i64> {
        let mut credit = self.tenant.activity().credit.lock();
        credit.bytes = credit.bytes.checked_sub(bytes).filter(|_| credit.epoch != 0)?;
        Some(credit.epoch)
    }

    async fn charge_slowly(&self, txn: &TxnRequest, bytes: u64, quota: u64) -> Result<i64> {
        let (asked, activity) = (Instant::now(), self.tenant.activity());
        loop {
            // Whoever holds the lock may need the memory of this call's last reply.
            drop(self.take_reserved());
            let mut last = activity.recounting.lock().await;
            if let Some(epoch) = self.draw(bytes, quota).await? {
                return Ok(epoch);
            }
            let due = last.map_or(asked, |last| last.next(RECOUNT_REST));
            let is_fresh = last.is_some_and(|last| last.began > asked);
            if !is_fresh && due <= Instant::now() {
                *last = Some(self.recount().await?);
                continue;
            }
            // A put that replaces a key adds only the difference. That holds within one epoch.
            let (growth, epoch) = self.growth(txn).await?;
            match self.draw(growth.min(bytes), quota).await? {
                Some(drawn_in) if drawn_in == epoch => return Ok(epoch),
                Some(_) => continue,
                None if is_fresh => {
                    return Err(activity.metrics.refuse(Throttle::Quota, errors::NO_SPACE));
                }
                None => drop(last),
            }
            drop(self.take_reserved());
            activity
                .metrics
                .delayed(Throttle::Quota, due.saturating_duration_since(Instant::now()));
            sleep_until(due).await;
        }
    }

    fn read_count(&self) -> [RangeRequest; 2] {
        [self.count_key(), self.epoch_key()].map(RangeRequest::of)
    }

    /// Returns the count if it has changed since `stored`, and so was not replaced.
    async fn swap_count(&self, stored: &Stored, count: Count) -> Result<Option<Stored>> {
        let compare = vec![
            Compare::modified_at(self.count_key(), stored.mod_revision),
            Compare::modified_at(self.epoch_key(), stored.epoch),
        ];
        let put = PutRequest::of(self.count_key(), serde_json::to_vec(&count).unwrap_or_default());
        let failure = self.read_count().map(Into::into).into();
        let reply = self
            .own_txn(TxnRequest { compare, failure, ..TxnRequest::of([put]) }, INTERNAL_WRITE)
            .await?;
        Ok((!reply.succeeded).then(|| Stored::of(&reply, 0)))
    }

    async fn stored_count(&self) -> Result<Stored> {
        Ok(Stored::of(&self.own_txn(TxnRequest::of(self.read_count()), Work::INTERNAL).await?, 0))
    }

    /// Pays `bytes`, drawing credit as needed. Returns `None` if the count leaves no room.
    async fn draw(&self, bytes: u64, quota: u64) -> Result<Option<i64>> {
        if let Some(epoch) = self.pay(bytes).filter(|_| bytes > 0) {
            return Ok(Some(epoch));
        }
        let (credit, mut stored) = (&self.tenant.activity().credit, self.stored_count().await?);
        loop {
            let Some(block) = stored.count.block(bytes, quota) else { return Ok(None) };
            if bytes == 0 {
                return Ok(Some(stored.epoch));
            }
            let drawn = stored.count.drawn.saturating_add_unsigned(block);
            match self.swap_count(&stored, Count { drawn, ..stored.count }).await? {
                Some(changed) => stored = changed,
                None => {
                    let mut credit = credit.lock();
                    let kept = if credit.epoch == stored.epoch { credit.bytes } else { 0 };
                    *credit = Credit { epoch: stored.epoch, bytes: kept + block - bytes };
                    return Ok(Some(stored.epoch));
                }
            }
        }
    }

    async fn recount(&self) -> Result<Measured> {
        let (began, stored) = (Instant::now(), self.stored_count().await?);
        if stored.mod_revision == 0 {
            self.swap_count(&stored, Count::default()).await?;
        }
        let begin = [
            PutRequest::of(self.epoch_key(), "").into(),
            RequestOp::from(RangeRequest::of(self.count_key())),
        ];
        let begun = self.own_txn(TxnRequest::of(begin), INTERNAL_WRITE).await?;
        let earlier = Stored::of(&begun, 1);
        *self.tenant.activity().credit.lock() = Credit::default();
        // At the start of the epoch: a put that replaces a key counts on that key being measured.
        let measured = self.measure(began, Some(wire::revision(&begun.header))).await?;
        let mut stored = Some(self.stored_count().await?);
        // The operator deletes the count when keys may have been written past it.
        let is_same =
            |it: &Stored| it.create_revision == earlier.create_revision && it.mod_revision != 0;
        while let Some(now) = stored.filter(is_same) {
            stored =
                self.swap_count(&now, now.count.lowered(earlier.count, measured.bytes)).await?;
        }
        Ok(measured)
    }

    /// By how much the puts of `txn` would grow the tenant, and the epoch in which that was read.
    async fn growth(&self, txn: &TxnRequest) -> Result<(u64, i64)> {
        let (epoch, mut growth) = (self.stored_count().await?.epoch, 0);
        for put in puts_in(txn) {
            let old = self.replaced_bytes(put).await?.map_or(0, |bytes| put.key.len() + bytes);
            growth += size(&put.key, &put.value).saturating_sub(old as u64);
        }
        Ok((growth, epoch))
    }

    /// Scans the tenant's keys.
    pub(super) async fn measure(&self, began: Instant, revision: Option<i64>) -> Result<Measured> {
        let data = self.tenant.keys.area.data();
        let size = self
            .backend
            .connection()
            .measure_at(&data, revision, i64::MAX)
            .await
            .map_err(|_| errors::UNREACHABLE)?;
        let measured =
            Measured { bytes: size.without_prefix(&data).bytes, began, took: began.elapsed() };
        *self.tenant.activity().size.lock() = Some(measured);
        Ok(measured)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Two replicas draw, put, delete and recount in any order, and a scan may end long after it began.
        #[test]
        fn the_tenant_never_passes_its_quota(steps in vec((0..2_usize, 0..6_u8, 1..40_u64), 0..300)) {
            const QUOTA: u64 = 200;
            let (mut count, mut epoch, mut size) = (Count::default(), 1, 0_u64);
            let (mut credits, mut scans) = ([Credit::default(); 2], [None; 2]);
            for (replica, step, bytes) in steps {
                let credit = &mut credits[replica];
                match step {
                    0 => if let Some(block) = count.block(bytes, QUOTA) {
                        count.drawn += block as i64;
                        *credit = Credit { epoch, bytes: block };
                    },
                    1 | 2 if credit.epoch == epoch => size += std::mem::take(&mut credit.bytes),
                    3 => size = size.saturating_sub(bytes),
                    4 => (epoch, scans[replica]) = (epoch + 1, Some((count, size))),
                    _ => if let Some((earlier, measured)) = scans[replica].take() {
                        count = count.lowered(earlier, measured as i64);
                    },
                }
                prop_assert!(size <= QUOTA);
            }
            let exact = count.lowered(count, size as i64);
            prop_assert!(exact.block(QUOTA - size, QUOTA).is_some() && exact.block(QUOTA - size + 1, QUOTA).is_none());
        }
    }
}
