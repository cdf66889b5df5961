//! A server that speaks etcd's v3 API, and shows each tenant one area of a shared etcd as an etcd of
//! its own. It keeps no state, and knows nothing of Kubernetes.
//!
//! A request passes through `server` (TLS, gRPC and JSON), `service` (etcd's calls) and `backend`
//! (one etcd). `keyspace` translates it, and `limits` decides when it goes.

mod backend;
mod batching;
mod clients;
mod config;
mod directory;
mod errors;
mod inherited;
mod key;
mod keyspace;
mod limits;
mod metrics;
mod probe;
mod server;
mod service;
mod tenant;
mod upstream;
mod validate;
pub mod wire;

pub use config::{CONFIG_FILE, ClusterConfig, Config, ConfigError, Pem};
pub use key::Key;
pub use probe::{ClusterReport, Replica, ReplicaReport};
pub use server::{Options, ServeError, serve};

type Result<T> = std::result::Result<T, tonic::Status>;
