//! Keeps tenants from filling etcd, with keys or with history, whatever their quotas. Pure.

/// Tenants get this many tenths of etcd's quota. The rest is for deletes and for the operator.
const USABLE_TENTHS: u64 = 9;
/// A tenant may hold this many times the space that is free. Alone, it stops at 72% of etcd's quota
/// through one replica, and at 80% through two.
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

/// What a write adds to the database, or what a tenant has added through this replica.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub bytes: u64,
    /// What deleting it would add, since a tombstone holds the whole key.
    pub tombstones: u64,
}

impl Footprint {
    pub fn of(keys: u64, values: u64) -> Self {
        Self { bytes: keys + values, tombstones: keys }
    }

    pub fn plus(self, more: Self) -> Self {
        Self { bytes: self.bytes + more.bytes, tombstones: self.tombstones + more.tombstones }
    }

    pub fn scaled(self, factor: f64) -> Self {
        let scale = |bytes: u64| (bytes as f64 * factor) as u64;
        Self { bytes: scale(self.bytes), tombstones: scale(self.tombstones) }
    }
}

impl Space {
    /// Other replicas write too, and a value takes more than its size, so `unseen` counts double.
    fn free(self) -> u64 {
        (self.quota / 10 * USABLE_TENTHS).saturating_sub(self.used + 2 * self.unseen)
    }

    /// A delete is never refused, so there has to be room for deleting what the tenant has written,
    /// here and through another replica.
    pub fn admits(self, held: Footprint, write: Footprint) -> bool {
        let Some(left) = self.free().checked_sub(write.bytes) else { return false };
        let (used, reserve) = (self.used + self.unseen, self.quota / 10 * (10 - USABLE_TENTHS));
        held.bytes.min(used) <= left.saturating_mul(GREED)
            && 2 * held.tombstones.min(used) <= left + reserve
    }

    pub fn is_outdated(self) -> bool {
        self.unseen > self.free() / 16
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has each footprint grow by `write` for as long as it may.
    fn flood(footprints: usize, write: Footprint) -> Space {
        let mut space = Space { used: 0, quota: 2 << 30, unseen: 0 };
        let mut held = vec![Footprint::default(); footprints];
        for turn in 0..10_000 {
            let held = &mut held[turn % footprints];
            if space.admits(*held, write) {
                (*held, space.used) = (held.plus(write), space.used + write.bytes);
            }
        }
        space
    }

    #[test]
    fn floods_through_any_number_of_replicas_leave_room_for_a_small_tenant() {
        let write = Footprint::of(1 << 16, 1 << 20);
        for footprints in [1, 2, 8, 12] {
            let space = flood(footprints, write);
            assert!(space.used > space.quota / 10 * 7 && space.used < space.quota / 10 * 9);
            assert!(space.admits(write.scaled(20.0), write), "{footprints}");
        }
    }

    #[test]
    fn a_tenant_with_long_keys_stops_while_it_can_still_delete_them() {
        let write = Footprint::of(1 << 20, 0);
        for replicas in [1, 2] {
            let space = flood(replicas, write);
            assert!(2 * space.used <= space.quota + 4 * write.bytes, "{space:?}");
        }
    }
}
