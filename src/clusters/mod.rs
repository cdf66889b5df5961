//! Connections and health by cluster. The cluster reconciler writes them, and every reconciler reads them.

mod config;
mod pins;
mod policy;
mod registry;
mod reservations;
mod residents;
mod store;
mod target;

pub use config::{ConnectionConfig, Issuer, lifetime, tenant_lifetime};
pub use pins::HistoryPins;
pub use policy::{Compaction, DEFAULT_HISTORY, Maintenance, Policy, Quota};
pub use registry::{ClusterMetrics, ClusterRegistry, topic};
pub use reservations::Reservations;
pub use residents::Residents;
pub use store::{Accepted, Store};
pub use target::target;
