//! What keeps one tenant from hurting another: bounds on memory, on rates, on work in etcd, and on space.

pub mod memory;
pub mod rate;
pub mod scheduler;
pub mod space;
