//! What the unit tests share.

use anyhow::{Context, Result};
use proptest::test_runner::{Config, RngSeed};
use testbed::Etcd;

use crate::etcd::{Connection, Endpoint, Login, Target};

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(2379), failure_persistence: None, ..Config::default() }
}

/// As root, to an etcd without TLS.
pub fn connect(etcd: &Etcd) -> Result<Connection> {
    let endpoint = Endpoint::parse(&etcd.endpoints()[0], false).ok().context("no endpoint")?;
    let login = Login { username: "root".into(), password: etcd.root_password.clone().into() };
    Ok(Connection::new(Target { endpoints: vec![endpoint], tls: None, login: Some(login) })?)
}
