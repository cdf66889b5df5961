//! A fleet: tenants that are placed at once, and `kubectl etc status` beside `kubectl get`.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use testbed::{process, sandbox};

use crate::{
    Bench,
    fleet::{self, Order},
    report::{Samples, Target},
    stage::{API_VERSION, Mode, Stage, TEAM},
};

const CLUSTERS: usize = 4;

/// One cluster has room for a tenth of the tenants, and the others for a third each.
pub async fn place(bench: &mut Bench) -> Result<()> {
    let (stage, count) = (Stage::start(bench).await?, bench.scaled(1000));
    let _operator = stage.operator()?;
    let names = Vec::from_iter((0..CLUSTERS).map(|number| format!("hub-{number}")));
    let hubs = try_join_all(names.iter().map(|name| stage.hub(name, Mode::Tls))).await?;
    let limits = [count.div_ceil(10), count.div_ceil(3), count.div_ceil(3), count.div_ceil(3)];
    for (hub, limit) in hubs.iter().zip(limits) {
        hub.object.patch_spec(json!({"maxTenants": limit})).await?;
        hub.object.ready().await?;
    }
    let orders =
        Vec::from_iter((0..count).map(|number| Order::placed(format!("t{number}"), Mode::Tls)));
    let mut time = Samples::default();
    time.add_seconds(fleet::provide(&stage.kube, &orders).await?);
    let tenants = stage.kube.list(API_VERSION, "EtcdTenant", TEAM).await?;
    let shares =
        Vec::from_iter(names.iter().map(|name| {
            tenants.iter().filter(|it| it["status"]["cluster"]["name"] == **name).count()
        }));
    let report = &mut bench.report;
    report.figure(&format!("{count} tenants placed as {shares:?}"), &time, "s");
    let over =
        shares.iter().zip(limits).map(|(share, limit)| share.saturating_sub(limit)).sum::<usize>();
    report.target("tenants past a maxTenants", over as f64, "", Target::AtMost(0.0));
    let mut equal = shares[1..].to_vec();
    equal.sort_unstable();
    report.target(
        "the largest share among equals / the smallest",
        equal[2] as f64 / equal[0] as f64,
        "times",
        Target::AtMost(1.05),
    );
    Ok(())
}

/// Each tenant gets a copy of the status of a real one, and the operator is stopped.
pub async fn status(bench: &mut Bench) -> Result<()> {
    let (stage, count) = (Stage::start(bench).await?, bench.scaled(10_000));
    let (operator, hub) = (stage.operator()?, stage.hub("hub", Mode::Tls).await?);
    let orders = Order::many(count, &hub.object, Mode::Tls);
    fleet::provide(&stage.kube, &orders[..1]).await?;
    drop(operator);
    let (api, params) = (fleet::tenants(&stage.kube), PatchParams::default());
    let status = Patch::Merge(json!({"status": api.get(&orders[0].name).await?.data["status"]}));
    fleet::for_each(&orders[1..], async |order| {
        order.apply(&stage.kube).await?;
        Ok(api.patch_status(&order.name, &params, &status).await.map(drop)?)
    })
    .await?;

    let [mut get, mut plugin] = <[Samples; 2]>::default();
    for _ in 0..bench.runs.max(5) {
        let start = Instant::now();
        let table = stage.kube.kubectl(&["get", "etcdtenants", "--all-namespaces"]).await?;
        get.add_seconds(start.elapsed());
        let (mut command, start) =
            (sandbox::command(bench.operator.with_file_name("kubectl-etc"))?, Instant::now());
        command.env_clear().args(["--kubeconfig", stage.kube.kubeconfig(), "status", "-A"]);
        let printed = process::run(command).await?;
        plugin.add_seconds(start.elapsed());
        ensure!(
            table.lines().count() == count + 1 && printed.contains(&format!("{count} of {count}")),
            "{printed}"
        );
    }
    let get = bench.report.figure(&format!("{count} tenants: kubectl get"), &get, "s");
    let plugin = bench.report.figure("kubectl etc status", &plugin, "s");
    bench.report.target("status / get", plugin / get, "times", Target::AtMost(2.0));
    Ok(())
}
