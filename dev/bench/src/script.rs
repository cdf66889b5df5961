//! What people do without an operator: `etcdctl` and `kubectl`, one call after another.
//!
//! It has every advantage: an empty etcd, no logins, and certificates that cost it nothing.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use testbed::{Data, Kube};

use crate::{
    fleet::Order,
    floor,
    stage::{Hub, TEAM},
};

/// Makes one certificate tenant, and returns how long that took.
pub async fn provide(kube: &Kube, hub: &Hub, order: &Order) -> Result<Duration> {
    let (role, prefix, version) = (order.role(), order.prefix(), hub.etcd.version);
    let access = floor::credentials(hub, order)?;
    let name = format!("{}-etcd", order.name);

    let start = Instant::now();
    for command in [
        &["put", &format!("_script/{role}"), &prefix][..],
        &["role", "add", &role],
        &["role", "grant-permission", "--prefix", &role, "readwrite", &prefix],
        &["user", "add", "--no-password", &role],
        &["user", "grant-role", &role, &role],
    ] {
        hub.admin.etcdctl(version, command).await?;
    }
    access.etcdctl(version, &["get", &prefix]).await?;
    ensure!(access.etcdctl(version, &["get", "outside"]).await.is_err(), "{role} reads outside");
    create(kube, &["secret", "generic", &name], &access.secret()).await?;
    create(kube, &["configmap", &name], &floor::connection(order, &access)).await?;
    Ok(start.elapsed())
}

async fn create(kube: &Kube, what: &[&str], data: &Data) -> Result<String> {
    let literals: Vec<_> =
        data.iter().map(|(key, value)| format!("--from-literal={key}={value}")).collect();
    let mut args = [&["--namespace", TEAM, "create"], what].concat();
    args.extend(literals.iter().map(String::as_str));
    kube.kubectl(&args).await
}
