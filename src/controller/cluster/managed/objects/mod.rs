//! The Kubernetes objects of a managed cluster, as they should be. Pure.

mod member;
mod pod;
mod restore;
mod shared;

pub use member::{DEFAULT_GATEWAY_KEY, claim, config_map, etcd_member, stateful_set};
pub use pod::{CONTAINER, INITIAL_CLUSTER, REVISION, is_forced, keeps_data_on_claim};
pub use restore::{RESTORE_CONTAINER, RESTORE_HELPERS, restore_pod};
pub use shared::{budget, services};
