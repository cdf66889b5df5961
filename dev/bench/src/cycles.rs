//! Ten thousand tenants come and go, and the operator must not grow.

use anyhow::{Context, Result, ensure};
use kube::api::{DeleteParams, ListParams};
use testbed::{Listener, eventually};

use crate::{
    Bench,
    fleet::{self, Order},
    report::{Samples, Target},
    stage::{Mode, Stage},
    usage,
};

const ROUNDS: usize = 100;
/// Each of these costs etcd two password hashes, so they are few.
const ONE_PASSWORD_IN: usize = 25;

pub async fn run(bench: &mut Bench) -> Result<()> {
    let stage = Stage::start(bench).await?;
    let (operator, hub) = (stage.operator()?, stage.hub("hub", Mode::Tls).await?);
    let (listener, tenants) = (Listener::of(&operator).await?, fleet::tenants(&stage.kube));
    let batch = bench.scaled(100);

    // The second tenth of the rounds is held against the last. The first warms the pools.
    let [mut early, mut late] = <[[Samples; 3]; 2]>::default();
    for round in 0..ROUNDS {
        let order = |number| {
            let mode = if number % ONE_PASSWORD_IN == 0 { Mode::Password } else { Mode::Tls };
            Order::new(format!("cycle-{number}"), &hub.object, mode)
        };
        let orders: Vec<_> = (round * batch..(round + 1) * batch).map(order).collect();
        fleet::provide(&stage.kube, &orders).await?;
        tenants.delete_collection(&DeleteParams::background(), &ListParams::default()).await?;
        eventually("the tenants to be gone", async || {
            ensure!(tenants.list_metadata(&ListParams::default().limit(1)).await?.items.is_empty());
            Ok(())
        })
        .await?;

        let [memory, tasks, descriptors] = match round * 10 / ROUNDS {
            1 => &mut early,
            9 => &mut late,
            _ => continue,
        };
        memory.add(usage::memory(&operator.process)?);
        tasks.add(*listener.metrics().await?.get("runtime_tasks").context("no count of tasks")?);
        descriptors.add(usage::descriptors(&operator.process)? as f64);
    }
    ensure!(hub.etcd.users().await? == ["root"], "users were left behind");

    let total = ROUNDS * batch;
    let kinds = [("memory", "MiB"), ("tasks", ""), ("file descriptors", "")];
    for (((kind, unit), early), late) in kinds.into_iter().zip(early).zip(late) {
        let report = &mut bench.report;
        let early = report.figure(&format!("{kind} by cycle {}", total / 5), &early, unit);
        let late = report.figure(&format!("{kind} by cycle {total}"), &late, unit);
        report.target(&format!("{kind}: late / early"), late / early, "times", Target::AtMost(1.1));
    }
    Ok(())
}
