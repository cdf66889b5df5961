//! Bounds the memory that messages take. It is reserved before a message is read, and held until the
//! message has been passed on.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const UNIT: usize = 1 << 10;
/// A larger message takes all of its tenant's budget, and so goes alone.
const TENANT_BYTES: usize = 16 << 20;
/// Eight tenants can be at their limit at once.
const SHARED_BYTES: usize = 8 * TENANT_BYTES;
/// Smaller messages never wait for another tenant's.
pub const SMALL: usize = 64 << 10;

/// What all tenants draw their large messages from.
#[derive(Clone)]
pub struct Pool(Arc<Semaphore>);

impl Default for Pool {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(SHARED_BYTES / UNIT)))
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
    shared: Pool,
}

pub struct Reservation {
    pub bytes: usize,
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Budget {
    pub fn new(shared: &Pool) -> Self {
        Self { own: Arc::new(Semaphore::new(TENANT_BYTES / UNIT)), shared: shared.clone() }
    }

    pub async fn reserve(&self, bytes: usize) -> Reservation {
        let units = bytes.clamp(1, TENANT_BYTES).div_ceil(UNIT) as u32;
        let own = Arc::clone(&self.own).acquire_many_owned(units).await.ok();
        let shared = match bytes > SMALL {
            true => Arc::clone(&self.shared.0).acquire_many_owned(units).await.ok(),
            false => None,
        };
        Reservation { bytes, _permits: [own, shared] }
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
        let mut held = vec![reserve(0, usize::MAX).unwrap()];
        assert!(reserve(0, 1).is_none() && reserve(1, TENANT_BYTES).is_some());
        held.extend((1..8).map(|index| reserve(index, TENANT_BYTES).unwrap()));
        assert!(reserve(8, SMALL + 1).is_none() && reserve(8, SMALL).is_some());
        held.pop();
        assert!(reserve(8, SMALL + 1).is_some());
    }
}
