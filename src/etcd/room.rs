//! How much may still be written to an etcd. One that is full stops all its tenants.
//!
//! etcd works out its size only when it commits a batch, every 100 ms by default, and takes any
//! number of writes in between. So what the operator wrote lately is counted here.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Connection, Result};

/// etcd's own default, for one that does not tell.
const DEFAULT_QUOTA: i64 = 2 << 30;
/// Above etcd's default `--max-request-bytes`.
const LARGEST_REQUEST: i64 = 2 << 20;
/// By then an answered write shows in etcd's size.
const COMMIT_DELAY: Duration = Duration::from_secs(1);
/// More than etcd takes in between two commits.
pub const MOST_UNCOMMITTED_BYTES: i64 = 64 << 20;
/// What a revision costs in etcd's file beyond its key and value, until it is compacted.
pub const BYTES_PER_REVISION: i64 = 100;

/// What `keys` keys of `bytes` in all take in etcd's file, whose pages stay partly empty.
pub fn space_for(keys: i64, bytes: i64) -> i64 {
    (bytes + keys * BYTES_PER_REVISION) / 2 * 3
}

/// A delete is a revision too, so a copy that fails needs room to be taken back.
pub fn space_to_delete(keys: i64) -> i64 {
    keys * BYTES_PER_REVISION
}

impl Connection {
    /// What may still be written before less than a tenth of the quota is left.
    pub async fn spare_bytes(&self) -> Result<i64> {
        let (report, quota) = tokio::join!(self.report(), self.quota_bytes());
        let (report, quota) = (report?, quota.unwrap_or(DEFAULT_QUOTA));
        let spare = quota / 10 * 9 - report.used_bytes;
        // etcd adds a request to the size of its file, however many pages are free in that.
        Ok(match quota - report.db_bytes {
            beyond_file @ ..LARGEST_REQUEST => spare.min(beyond_file / 2),
            _ => spare,
        })
    }
}

/// Running totals of the bytes that all copies have sent to one etcd.
#[derive(Default)]
pub struct Ledger {
    sent: i64,
    committed: i64,
    answered: VecDeque<(Instant, i64)>,
}

impl Ledger {
    fn committed(&mut self) -> i64 {
        while let Some((_, bytes)) =
            self.answered.pop_front_if(|(at, _)| at.elapsed() >= COMMIT_DELAY)
        {
            self.committed += bytes;
        }
        self.committed
    }
}

/// Room for one write. Hold it until etcd has answered.
#[must_use]
pub struct Reservation<'a> {
    ledger: &'a Mutex<Ledger>,
    bytes: i64,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut ledger = self.ledger.lock();
        ledger.committed();
        ledger.answered.push_back((Instant::now(), self.bytes));
    }
}

/// Hands out room to one copy.
pub struct Budget {
    target: Arc<Connection>,
    /// What may be written before the target's size is looked at again.
    allowance: Mutex<i64>,
}

impl Budget {
    pub fn new(target: Arc<Connection>) -> Self {
        Self { target, allowance: Mutex::new(0) }
    }

    /// An estimate, which reserves nothing.
    pub async fn could_hold(&self, bytes: i64) -> Result<bool> {
        let is_allowed = bytes <= *self.allowance.lock();
        Ok(is_allowed || bytes <= self.target.spare_bytes().await?)
    }

    /// None if `bytes` do not fit beside `kept_free`. Where that depends on recent writes, it waits until they show.
    pub async fn reserve(&self, bytes: i64, kept_free: i64) -> Result<Option<Reservation<'_>>> {
        let mut is_granted = self.grant(bytes, |allowance, _| allowance - bytes);
        while !is_granted {
            let committed = self.target.ledger.lock().committed();
            let spare = self.target.spare_bytes().await? - kept_free - bytes;
            if spare < 0 {
                return Ok(None);
            }
            // Twice, as values of an awkward size take more than estimated. A share, as others write too.
            is_granted =
                self.grant(bytes, |_, sent| (spare - 2 * (sent - committed)).div_euclid(16));
            if !is_granted {
                sleep(COMMIT_DELAY / 4).await;
            }
        }
        Ok(Some(Reservation { ledger: &self.target.ledger, bytes }))
    }

    /// Books `bytes` unless `left`, given the allowance and all that was sent, is negative.
    fn grant(&self, bytes: i64, left: impl Fn(i64, i64) -> i64) -> bool {
        let (mut allowance, mut ledger) = (self.allowance.lock(), self.target.ledger.lock());
        let left = left(*allowance, ledger.sent);
        if left >= 0 {
            *allowance = left;
            ledger.sent += bytes;
        }
        left >= 0
    }
}
