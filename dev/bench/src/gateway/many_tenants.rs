//! What many tenants cost a replica in memory, and how soon they are Ready.

use std::cell::RefCell;

use anyhow::{Context, Result, ensure};
use testbed::etcd::RawClient;

use super::Served;
use crate::{
    Bench,
    fleet::{self, Order},
    report::{Samples, Target},
    stage::Mode,
    usage,
};

/// Each tenant has a connection of its own to one of two replicas, and two watches that have had an
/// event. So each replica has as many watches as there are tenants.
pub async fn memory(bench: &mut Bench) -> Result<()> {
    let served = Served::start(bench, Mode::Password).await?;
    let (gateway, kube) = (served.gateway(bench).await?, &served.stage.kube);
    let orders = Order::many(bench.scaled(10_000), &served.hub.object, Mode::Tls);
    for batch in orders.chunks(1000) {
        fleet::provide(kube, batch).await?;
    }
    let largest = || {
        let peaks = gateway.replicas.iter().map(|replica| usage::peak_memory(&replica.process));
        anyhow::Ok(peaks.collect::<Result<Vec<_>>>()?.into_iter().fold(0.0, f64::max))
    };
    bench.report.target(
        &format!("a replica with {} tenants", orders.len()),
        largest()?,
        "MiB",
        Target::AtMost(256.0),
    );
    let open = RefCell::new(Vec::new());
    fleet::for_each(orders.iter().enumerate(), async |(index, order)| {
        let mut access = order.access(kube).await?;
        access.endpoints.rotate_left(index % 2);
        let client = RawClient::connect(&access).await?;
        let mut watch = client.open("/v3/watch").await?;
        let mut is_served = true;
        for _ in 0..2 {
            watch.send(br#"{"create_request": {"key": "a2V5"}}"#);
            is_served &= watch.next().await?.is_ok();
        }
        is_served &= client.call("/v3/kv/put", br#"{"key": "a2V5"}"#).await?.is_ok();
        for _ in 0..2 {
            is_served &= watch.next().await?.is_ok();
        }
        ensure!(is_served, "{} is not served", order.name);
        open.borrow_mut().push((client, watch));
        Ok(())
    })
    .await?;
    bench.report.target(
        "and with a connection and two watches for each",
        largest()?,
        "MiB",
        Target::AtMost(256.0),
    );
    Ok(())
}

pub async fn provision(bench: &mut Bench) -> Result<()> {
    let (count, [mut direct, mut gated], mut changes) =
        (bench.scaled(1000), <[Samples; 2]>::default(), 0);
    for is_gated in [false, true].repeat(bench.runs) {
        let served = Served::start(bench, Mode::Tls).await?;
        let _gateway = if is_gated { Some(served.gateway(bench).await?) } else { None };
        let auth_revision = async || {
            let status = served.hub.etcd.ctl(&["auth", "status", "-w", "json"]).await?;
            serde_json::from_str::<serde_json::Value>(&status)?["authRevision"]
                .as_u64()
                .context("no revision")
        };
        let (before, orders) =
            (auth_revision().await?, Order::many(count, &served.hub.object, Mode::Tls));
        let time = fleet::provide(&served.stage.kube, &orders).await?;
        if is_gated { &mut gated } else { &mut direct }.add_seconds(time);
        changes += if is_gated { auth_revision().await? - before } else { 0 };
    }
    let report = &mut bench.report;
    let direct = report.figure(&format!("{count} certificate tenants, direct"), &direct, "s");
    let gated =
        report.figure(&format!("{count} certificate tenants, through the gateway"), &gated, "s");
    report.target("direct / the gateway", direct / gated, "times", Target::AtLeast(1.6));
    report.target("changes to etcd's users and roles", changes as f64, "", Target::AtMost(0.0));
    Ok(())
}
