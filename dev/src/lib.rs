//! Real etcd, Kubernetes and S3 servers on loopback, for the tests, the demo and benchmarks.
//!
//! Nothing here needs Docker, and only [`node`] needs root. A server stops when its handle is
//! dropped, and at the latest when this process ends, however it ends. [`Etcd`], [`S3`] and
//! [`ControlPlane`] hold no connections, so tests on different runtimes can share them through
//! statics.

pub mod chart;
pub mod etcd;
pub mod examples;
pub mod gateway;
pub mod kube;
pub mod listener;
pub mod node;
pub mod operator;
pub mod patroni;
pub mod pki;
pub mod port;
pub mod process;
pub mod proxy;
pub mod s3;
pub mod sandbox;
mod tls;
pub mod tools;
pub mod wait;

pub use crate::{
    etcd::{Access, Etcd},
    gateway::Gateway,
    kube::{ApiServer, ControlPlane, Kube, Object},
    listener::Listener,
    node::Node,
    operator::Operator,
    port::Port,
    proxy::{Fault, Faults, Proxy},
    s3::{S3, S3Fault, S3Proxy},
    wait::{eventually, throughout},
};

/// The contents of a Secret or ConfigMap, as text.
pub type Data = std::collections::BTreeMap<String, String>;

/// Builds [`Data`] from pairs.
pub fn data<const N: usize>(pairs: [(&str, &str); N]) -> Data {
    pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
}
