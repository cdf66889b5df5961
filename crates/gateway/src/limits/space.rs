//! Keeps tenants from filling etcd, with keys or with history, whatever their quotas. Pure.

/// Tenants get this many tenths of etcd's quota. The rest is for deletes and for the operator.
const USABLE_TENTHS: u64 = 9;
/// A tenant may hold this many times the space that is free. Alone, it stops at 72% of etcd's quota.
/// Whoever holds little can go on writing long after that.
const GREED: u64 = 4;

/// The size of etcd's database, as last read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    pub used: u64,
    pub quota: u64,
    /// What this replica has written that `used` may not show yet.
    pub unseen: u64,
}

impl Space {
    /// Other replicas write too, and a value takes more than its size, so `unseen` counts double.
    fn free(self) -> u64 {
        (self.quota / 10 * USABLE_TENTHS).saturating_sub(self.used + 2 * self.unseen)
    }

    /// `footprint` is how much of the database the tenant has filled through this replica.
    pub fn admits(self, footprint: u64, bytes: u64) -> bool {
        let left = self.free().checked_sub(bytes);
        left.is_some_and(|left| {
            footprint.min(self.used + self.unseen) <= left.saturating_mul(GREED)
        })
    }

    pub fn is_outdated(self) -> bool {
        self.unseen > self.free() / 16
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floods_through_any_number_of_replicas_leave_room_for_a_small_tenant() {
        for (tenants, replicas) in [(1, 1), (1, 2), (1, 8), (4, 3)] {
            let mut space = Space { used: 0, quota: 2 << 30, unseen: 0 };
            let mut footprints = vec![0; tenants * replicas];
            for turn in 0..10_000 {
                let footprint = &mut footprints[turn % (tenants * replicas)];
                if space.admits(*footprint, 1 << 20) {
                    (*footprint, space.used) = (*footprint + (1 << 20), space.used + (1 << 20));
                }
            }
            assert!(space.used > space.quota / 10 * 7 && space.used < space.quota / 10 * 9);
            assert!(space.admits(20 << 20, 1 << 20), "{tenants} through {replicas}");
        }
    }
}
