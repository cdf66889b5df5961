//! Tracks how much a migration may still write to its target. A full etcd stops all its tenants.
//!
//! etcd updates its size only when it commits a batch, every 100 ms by default, and accepts any
//! number of writes in between. So the operator's recent writes are counted here.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Connection, Result};

/// etcd's default quota. It is assumed for an etcd that does not report its quota.
const DEFAULT_QUOTA: i64 = 2 << 30;
/// Above etcd's default `--max-request-bytes`.
const LARGEST_REQUEST: i64 = 2 << 20;
/// What etcd may charge for a transaction of small keys, beyond `space_for`.
const REQUEST_OVERHEAD: i64 = 16 << 10;
/// Short, since other clients write too.
const ALLOWANCE_LIFETIME: Duration = Duration::from_secs(5);
/// A quota changes only when etcd restarts.
const QUOTA_LIFETIME: Duration = Duration::from_secs(60);
/// After this long, an acknowledged write shows in etcd's size.
const COMMIT_DELAY: Duration = Duration::from_secs(1);
/// More than etcd can accept between two commits.
pub const MAX_UNCOMMITTED_BYTES: i64 = 64 << 20;
/// The approximate cost of a revision in etcd's file, beyond its key and value, until compaction.
pub const BYTES_PER_REVISION: i64 = 100;
/// The same for a delete, whose revision is a tombstone: the key and no value.
const BYTES_PER_TOMBSTONE: i64 = 40;

/// A numerator and a denominator.
type Ratio = (i64, i64);
/// etcd leaves the pages of its file partly empty. These two factors are estimates, which
/// `tests/operator/spare_the_target.rs` tries against a real etcd.
const PAGE_OVERHEAD_OF_PUTS: Ratio = (3, 2);
const PAGE_OVERHEAD_OF_DELETES: Ratio = (5, 4);
/// A copy leaves the rest of the quota free for the target's other tenants.
const USABLE_SHARE_OF_QUOTA: Ratio = (9, 10);
/// Writes that etcd's size may not show yet count double, since some value sizes fill pages badly.
const UNCOMMITTED_WEIGHT: i64 = 2;
/// How much of the free space one copy may use before it reads etcd's size again.
const ALLOWANCE_SHARE: Ratio = (1, 16);

/// Divides first, so that a quota of `i64::MAX` does not overflow.
fn scale(bytes: i64, (numerator, denominator): Ratio) -> i64 {
    bytes / denominator * numerator
}

/// The space in etcd's file for `keys` keys whose keys and values total `bytes`.
pub fn space_for(keys: i64, bytes: i64) -> i64 {
    scale(bytes + keys * BYTES_PER_REVISION, PAGE_OVERHEAD_OF_PUTS)
}

/// The space that deleting keys takes. A copy keeps this free, so that it can be undone.
pub fn space_to_delete(keys: i64, key_bytes: i64) -> i64 {
    scale(key_bytes + keys * BYTES_PER_TOMBSTONE, PAGE_OVERHEAD_OF_DELETES)
}

struct Capacity {
    /// The bytes that fit in `USABLE_SHARE_OF_QUOTA`.
    total: i64,
    /// The bytes that fit in one request. etcd adds a request to its file size, and ignores free pages.
    per_request: i64,
}

impl Connection {
    /// The size of the largest copy that still fits.
    pub async fn spare_bytes(&self) -> Result<i64> {
        let Capacity { total, per_request } = self.capacity(Duration::ZERO).await?;
        Ok(if per_request < LARGEST_REQUEST { total.min(per_request) } else { total })
    }

    /// `--quota-backend-bytes` as of the last minute, or etcd's default if it serves no metrics.
    pub async fn assumed_quota(&self) -> i64 {
        self.known_quota(QUOTA_LIFETIME).await.unwrap_or(DEFAULT_QUOTA)
    }

    async fn capacity(&self, quota_age: Duration) -> Result<Capacity> {
        let (report, quota) = tokio::join!(self.report(), self.known_quota(quota_age));
        let report = report?;
        // A file that is larger than the default quota proves that the quota is not the default.
        let file_limit = quota.or(Some(DEFAULT_QUOTA).filter(|guess| report.db_bytes < *guess));
        Ok(Capacity {
            total: scale(quota.unwrap_or(DEFAULT_QUOTA), USABLE_SHARE_OF_QUOTA) - report.used_bytes,
            per_request: file_limit.unwrap_or(i64::MAX) - report.db_bytes - REQUEST_OVERHEAD,
        })
    }

    /// The quota, cached for up to `age`. While the metrics fail, the last known value is used.
    async fn known_quota(&self, age: Duration) -> Option<i64> {
        let last = self.pending.lock().quota;
        if let Some((_, quota)) = last.filter(|(asked, _)| asked.elapsed() < age) {
            return quota;
        }
        let quota = self.quota_bytes().await.or(last.and_then(|(_, quota)| quota));
        self.pending.lock().quota = Some((Instant::now(), quota));
        quota
    }
}

/// State that all copies to one etcd share: its quota, and running totals of the bytes sent to it.
#[derive(Default)]
pub(crate) struct PendingWrites {
    quota: Option<(Instant, Option<i64>)>,
    sent: i64,
    committed: i64,
    answered: VecDeque<(Instant, i64)>,
}

impl PendingWrites {
    fn committed(&mut self) -> i64 {
        let is_committed = |(at, _): &mut (Instant, i64)| at.elapsed() >= COMMIT_DELAY;
        while let Some((_, bytes)) = self.answered.pop_front_if(is_committed) {
            self.committed += bytes;
        }
        self.committed
    }
}

/// Capacity that is reserved for one write. Hold it until etcd has responded.
#[must_use]
pub(crate) struct Reservation<'a> {
    pending: &'a Mutex<PendingWrites>,
    bytes: i64,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut pending = self.pending.lock();
        pending.committed();
        pending.answered.push_back((Instant::now(), self.bytes));
    }
}

/// The bytes that may be written before the target's size is read again.
struct Allowance {
    bytes: i64,
    until: Instant,
}

/// Reserves capacity on the target for one copy's writes.
pub(crate) struct Budget {
    target: Arc<Connection>,
    allowance: Mutex<Allowance>,
}

impl Budget {
    pub fn new(target: Arc<Connection>) -> Self {
        Self { target, allowance: Mutex::new(Allowance { bytes: 0, until: Instant::now() }) }
    }

    /// Whether `bytes` would fit if split over many writes. It reserves nothing.
    pub async fn could_hold(&self, bytes: i64) -> Result<bool> {
        Ok(bytes <= self.target.capacity(QUOTA_LIFETIME).await?.total
            || bytes <= self.target.capacity(Duration::ZERO).await?.total)
    }

    /// Reserves `bytes`, or returns `None` if less than `kept_free` would be left.
    /// If that depends on recent writes, it waits until etcd's size shows them.
    pub async fn reserve(&self, bytes: i64, kept_free: i64) -> Result<Option<Reservation<'_>>> {
        let spare = async |quota_age: Duration| {
            let capacity = self.target.capacity(quota_age).await;
            capacity.map(|capacity| (capacity.total - kept_free).min(capacity.per_request) - bytes)
        };
        if let Some(reservation) = self.draw_on_allowance(bytes) {
            return Ok(Some(reservation));
        }
        loop {
            let committed = self.target.pending.lock().committed();
            let spare = match spare(QUOTA_LIFETIME).await? {
                ..0 => spare(Duration::ZERO).await?,
                enough => enough,
            };
            if spare < 0 {
                return Ok(None);
            }
            if let Some(reservation) = self.renew_allowance(bytes, spare, committed) {
                return Ok(Some(reservation));
            }
            sleep(COMMIT_DELAY / 4).await;
        }
    }

    fn draw_on_allowance(&self, bytes: i64) -> Option<Reservation<'_>> {
        let mut allowance = self.allowance.lock();
        (bytes <= allowance.bytes && Instant::now() < allowance.until).then(|| {
            allowance.bytes -= bytes;
            self.target.pending.lock().sent += bytes;
            Reservation { pending: &self.target.pending, bytes }
        })
    }

    /// `spare` is the space left after `bytes`, from a size that includes at least `committed`.
    fn renew_allowance(&self, bytes: i64, spare: i64, committed: i64) -> Option<Reservation<'_>> {
        let (mut allowance, mut pending) = (self.allowance.lock(), self.target.pending.lock());
        let left = spare - UNCOMMITTED_WEIGHT * (pending.sent - committed);
        (left >= 0).then(|| {
            let until = Instant::now() + ALLOWANCE_LIFETIME;
            *allowance = Allowance { bytes: scale(left, ALLOWANCE_SHARE), until };
            pending.sent += bytes;
            Reservation { pending: &self.target.pending, bytes }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_needs_one_and_a_half_times_its_bytes_and_150_for_each_key() {
        assert_eq!(space_for(0, 1_000_000), 1_500_000);
        assert_eq!(space_for(1000, 1_000_000), 1_500_000 + 150 * 1000);
    }

    #[test]
    fn a_deletion_needs_space_for_each_key_and_its_tombstone() {
        assert_eq!(space_to_delete(1000, 0), 50 * 1000);
        assert_eq!(space_to_delete(1000, 200_000), 50 * 1000 + 250_000);
    }

    #[test]
    fn a_tenth_of_the_quota_stays_free_and_an_unlimited_quota_does_not_overflow() {
        assert_eq!(scale(1000, USABLE_SHARE_OF_QUOTA), 900);
        assert!(scale(i64::MAX, USABLE_SHARE_OF_QUOTA) > i64::MAX / 2);
    }
}
