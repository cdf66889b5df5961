//! A thousand tenants from apply to Ready.

use anyhow::Result;

use crate::{
    Bench,
    fleet::{self, Order},
    floor::Floor,
    report::{Samples, Target},
    script,
    stage::{Mode, Stage},
    usage,
};

/// The script makes only this many tenants in each run, since it takes as long for each.
const SCRIPTED: usize = 15;

pub async fn run(bench: &mut Bench, mode: Mode) -> Result<()> {
    let count = bench.scaled(1000);
    let [mut floor, mut script, mut time, mut cpu, mut memory] = <[Samples; 5]>::default();
    for _ in 0..bench.runs {
        let stage = Stage::start(bench).await?;
        let hub = stage.hub("hub", mode).await?;
        let orders = Order::many(count, &hub.object, mode);
        floor.add_seconds(Floor::connect(&stage.kube, &hub).await?.provide(&orders).await?);
        if mode == Mode::Tls {
            let hub = stage.hub("scripted", mode).await?;
            for order in Order::many(SCRIPTED, &hub.object, mode) {
                script.add_milliseconds(script::provide(&stage.kube, &hub, &order).await?);
            }
        }
        drop((stage, hub));

        let stage = Stage::start(bench).await?;
        let (operator, hub) = (stage.operator()?, stage.hub("hub", mode).await?);
        hub.object.ready().await?;
        time.add_seconds(fleet::provide(&stage.kube, &orders).await?);
        cpu.add_seconds(usage::cpu_time(&operator.process)?);
        memory.add(usage::peak_memory(&operator.process)?);
    }

    let report = &mut bench.report;
    let floor = report.figure(&format!("{count} tenants, the floor"), &floor, "s");
    let time = report.figure(&format!("{count} tenants, the operator"), &time, "s");
    report.figure("the operator's CPU time", &cpu, "s");
    report.target("the operator / the floor", time / floor, "times", Target::AtMost(1.5));
    if mode == Mode::Tls {
        let script = report.figure("one tenant, the script", &script, "ms") / 1000.0;
        let speed = script * count as f64 / time;
        report.target("the script / the operator", speed, "times", Target::AtLeast(10.0));
    }
    report.target("peak memory, in the worst run", memory.max(), "MiB", Target::AtMost(64.0));
    Ok(())
}
