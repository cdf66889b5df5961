//! The operator's etcd client, and the formats that it stores in etcd. It has no Kubernetes code.
//!
//! A `Connection` is root access to one etcd, with a `Link` for each endpoint. Most modules add
//! methods to it. A *store* is one etcd's data, identified by a random ID that the operator writes.

pub mod auth;
mod auth_throttle;
pub mod capacity;
mod connection;
mod endpoint;
mod error;
pub mod foreign;
pub mod foreign_roles;
pub mod gate;
pub mod health;
pub mod history;
mod json_gateway;
mod keys;
mod lease;
mod link;
pub mod load;
mod maintenance;
pub mod members;
pub mod metrics;
pub mod mirror;
mod paging;
pub mod peer;
mod prefix;
pub mod record;
pub mod scan;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod timeline;
pub mod transport;
mod verifier;
pub mod verify_credentials;
mod version;
pub mod writes;

pub use connection::{Connection, Target};
pub use endpoint::Endpoint;
pub use error::{Error, Result};
pub use lease::KeepAlive;
pub use link::{Link, Login, Token};
pub use prefix::{KeyRange, Prefix};
pub use version::Version;

fn revision(header: Option<&etcd_client::ResponseHeader>) -> i64 {
    header.map_or(0, etcd_client::ResponseHeader::revision)
}
