//! Writes a snapshot to etcd: in place for one tenant, or into an etcd that has no keys yet.

mod in_place;
mod load;
mod tenant;

pub use in_place::{Differences, InPlace, KeyCache};
pub use load::{Load, Size};
pub use tenant::{History, TenantSnapshot};
