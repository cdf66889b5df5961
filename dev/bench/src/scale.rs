//! Ten times the tenants, and many Secrets that are none of the operator's business.

use anyhow::Result;
use testbed::{data, kube::secret};

use crate::{
    Bench,
    fleet::{self, Order},
    report::{Samples, Target},
    stage::{Mode, Stage, TEAM},
    usage,
};

#[derive(Default)]
struct Figures {
    time: Samples,
    memory: Samples,
}

pub async fn ten_etcds(bench: &mut Bench) -> Result<()> {
    let [mut one, mut ten] = <[Figures; 2]>::default();
    for _ in 0..bench.runs {
        one.measure(bench, 1, 0).await?;
        ten.measure(bench, 10, 0).await?;
        // On both sides, since the machine's speed drifts more over a short run than over a long one.
        one.measure(bench, 1, 0).await?;
    }
    let (count, report) = (bench.scaled(1000), &mut bench.report);
    let short = report.figure(&format!("{count} tenants on one etcd"), &one.time, "s");
    let long = report.figure(&format!("{} tenants on ten", count * 10), &ten.time, "s");
    report.target("ten / one", long / short, "times", Target::AtMost(12.0));
    report.target("peak memory, in the worst run", ten.memory.max(), "MiB", Target::AtMost(256.0));
    Ok(())
}

pub async fn unrelated_secrets(bench: &mut Bench) -> Result<()> {
    let [mut alone, mut beside] = <[Figures; 2]>::default();
    let secrets = bench.scaled(5000);
    for _ in 0..bench.runs {
        alone.measure(bench, 1, 0).await?;
        beside.measure(bench, 1, secrets).await?;
    }
    let (count, report) = (bench.scaled(1000), &mut bench.report);
    let alone = report.figure(&format!("peak memory with {count} tenants"), &alone.memory, "MiB");
    let beside = report.figure(&format!("and {secrets} Secrets of 10 KiB"), &beside.memory, "MiB");
    report.target("peak memory", alone, "MiB", Target::AtMost(64.0));
    report.target("beside / alone", beside / alone, "times", Target::AtMost(1.1));
    Ok(())
}

impl Figures {
    /// Makes a thousand certificate tenants on each etcd.
    async fn measure(&mut self, bench: &Bench, etcds: usize, secrets: usize) -> Result<()> {
        let stage = Stage::start(bench).await?;
        let contents = data([("blob", &"x".repeat(10 << 10))]);
        fleet::for_each(0..secrets, async |number| {
            stage.kube.apply(secret(TEAM, &format!("unrelated-{number}"), &contents)).await?;
            Ok(())
        })
        .await?;

        let operator = stage.operator()?;
        let names: Vec<_> = (0..etcds).map(|number| format!("hub-{number}")).collect();
        let hubs = names.iter().map(|name| stage.hub(name, Mode::Tls));
        let hubs = futures::future::try_join_all(hubs).await?;
        let mut orders = Vec::new();
        for hub in &hubs {
            hub.object.ready().await?;
            let own = Order::many(bench.scaled(1000), &hub.object, Mode::Tls);
            orders.extend(own.into_iter().enumerate());
        }
        // All etcds are busy at once, which takes the most memory.
        orders.sort_by_key(|(number, _)| *number);
        let orders: Vec<_> = orders.into_iter().map(|(_, order)| order).collect();
        self.time.add_seconds(fleet::provide(&stage.kube, &orders).await?);
        self.memory.add(usage::peak_memory(&operator.process)?);
        Ok(())
    }
}
