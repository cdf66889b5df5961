//! Bounds the memory that messages take. It is reserved before a message is read, and held until the
//! message has been passed on.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const UNIT: usize = 1 << 10;
/// A larger message takes all of its tenant's budget, and so goes alone.
const TENANT_BYTES: usize = 16 << 20;
/// Eight tenants can be at their limit at once.
const SHARED_BYTES: usize = 8 * TENANT_BYTES;
/// What the replies that are larger than a tenant's budget may take together.
pub const HUGE_BYTES: usize = 256 << 20;
/// What a tenant, and all tenants, may have in requests that had to be read ahead of their turn.
const OVERDRAFT_BYTES: [usize; 2] = [3 * TENANT_BYTES, 6 * TENANT_BYTES];
/// Smaller messages never wait for another tenant's.
pub const SMALL: usize = 64 << 10;

/// What all tenants draw their large messages from.
#[derive(Clone)]
pub struct Pool {
    large: Arc<Semaphore>,
    huge: Arc<Semaphore>,
    overdraft: Arc<Semaphore>,
}

fn semaphore(bytes: usize) -> Arc<Semaphore> {
    Arc::new(Semaphore::new(bytes / UNIT))
}

fn units(bytes: usize, most: usize) -> u32 {
    bytes.clamp(1, most).div_ceil(UNIT) as u32
}

impl Default for Pool {
    fn default() -> Self {
        let [large, huge, overdraft] =
            [SHARED_BYTES, HUGE_BYTES, OVERDRAFT_BYTES[1]].map(semaphore);
        Self { large, huge, overdraft }
    }
}

/// Requests and replies have separate pools and budgets, so that neither waits for the other.
#[derive(Clone, Default)]
pub struct Pools {
    pub requests: Pool,
    pub replies: Pool,
}

pub struct Budget {
    own: Arc<Semaphore>,
    overdraft: Arc<Semaphore>,
    shared: Pool,
}

pub struct Reservation {
    pub bytes: usize,
    _permits: [Option<OwnedSemaphorePermit>; 2],
    /// For the other parts of a reply that was put together.
    pub overdrafts: Vec<Reservation>,
}

impl Budget {
    pub fn new(shared: &Pool) -> Self {
        let [own, overdraft] = [TENANT_BYTES, OVERDRAFT_BYTES[0]].map(semaphore);
        Self { own, overdraft, shared: shared.clone() }
    }

    pub async fn reserve(&self, bytes: usize) -> Reservation {
        let own = Arc::clone(&self.own).acquire_many_owned(units(bytes, TENANT_BYTES)).await.ok();
        let pool = if bytes > TENANT_BYTES { &self.shared.huge } else { &self.shared.large };
        let shared = match bytes > SMALL {
            true => Arc::clone(pool).acquire_many_owned(units(bytes, HUGE_BYTES)).await.ok(),
            false => None,
        };
        Reservation { bytes, _permits: [own, shared], overdrafts: Vec::new() }
    }

    /// Memory for a message that cannot wait unread. It does not replace a reservation.
    pub fn overdraw(&self, bytes: usize) -> Option<Reservation> {
        let take = |from: &Arc<Semaphore>| {
            Arc::clone(from).try_acquire_many_owned(units(bytes, HUGE_BYTES)).ok()
        };
        let permits = [take(&self.overdraft)?, take(&self.shared.overdraft)?];
        Some(Reservation { bytes, _permits: permits.map(Some), overdrafts: Vec::new() })
    }

    /// Waits while the tenant's clients are not reading, since etcd would hold the replies meanwhile.
    pub async fn wait_for_room(&self) {
        drop(self.own.acquire().await);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_tenant_that_holds_its_budget_delays_only_itself() {
        let pool = Pool::default();
        let budgets = Vec::from_iter((0..9).map(|_| Budget::new(&pool)));
        let reserve = |index: usize, bytes| budgets[index].reserve(bytes).now_or_never();
        let huge = reserve(0, HUGE_BYTES).unwrap();
        assert!(reserve(1, TENANT_BYTES + 1).is_none() && reserve(1, TENANT_BYTES).is_some());
        drop(huge);
        let mut held = vec![reserve(0, TENANT_BYTES).unwrap()];
        assert!(reserve(0, 1).is_none() && reserve(1, TENANT_BYTES).is_some());
        held.extend((1..8).map(|index| reserve(index, TENANT_BYTES).unwrap()));
        assert!(reserve(8, SMALL + 1).is_none() && reserve(8, SMALL).is_some());
        held.pop();
        assert!(reserve(8, SMALL + 1).is_some());
    }
}
