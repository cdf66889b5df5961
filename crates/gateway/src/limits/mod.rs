//! What keeps one tenant from hurting another: bounds on memory, on rates, on work in etcd, and on space.

mod fading;
mod fan_out;
pub mod load;
pub mod memory;
mod pressure;
pub mod queues;
pub mod rate;
mod responses;
pub mod scheduler;
pub mod space;

/// The cost of a call or a response to etcd, where a small one costs 1.
pub fn cost_of(bytes: usize) -> u32 {
    const BYTES_PER_COST: usize = 16 << 10;
    1 + (bytes / BYTES_PER_COST).min(1 << 20) as u32
}

/// Under pressure, a large message is passed on in parts of this size.
pub const PART_BYTES: usize = 256 << 10;

/// Whether a tenant's recent cost is small beside that of the busiest. Such a tenant is protected, and
/// not held back.
fn is_quiet(cost: f64, busiest: f64) -> bool {
    cost * 4.0 < busiest
}
