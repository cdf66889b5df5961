//! A tenant's record, user and role in etcd. The cluster, tenant and migration reconcilers all use them.

pub mod account;
pub mod claim;
pub mod continuity;
pub mod credentials;
mod gate;
pub mod handover;
pub mod identity;
pub mod locate;
pub mod quota;
pub mod verify_credentials;

pub use continuity::Continuity;
pub use locate::{Location, Tenancy};
