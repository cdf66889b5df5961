//! A tenant moves to another etcd, beside `etcdctl make-mirror` on the same keys.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use etcd_client::GetOptions;
use serde_json::json;
use testbed::{Object, process::Process, sandbox::Folder};

use crate::{
    Bench,
    fleet::{self, Order},
    keys::fill,
    poll::until,
    report::{Samples, Target},
    stage::{API_VERSION, Hub, Mode, Stage, TEAM},
    usage, writer,
};

#[derive(Default)]
struct Figures {
    mirror: Samples,
    copy: Samples,
    verified: Samples,
    pause: Samples,
    memory: Samples,
}

pub async fn run(bench: &mut Bench) -> Result<()> {
    let mut medians = Vec::new();
    for (keys, mirror_runs) in [(bench.scaled(20_000), bench.runs), (bench.scaled(200_000), 1)] {
        let mut figures = Figures::default();
        for run in 0..bench.runs {
            figures.measure(&Stage::start(bench).await?, keys, run < mirror_runs).await?;
        }
        let report = &mut bench.report;
        let mirror = report.figure(&format!("{keys} keys: make-mirror"), &figures.mirror, "s");
        let copy = report.figure("the operator's copy", &figures.copy, "s");
        report.figure("the copy and its verification", &figures.verified, "s");
        let pause = report.figure("the pause that a client sees", &figures.pause, "ms");
        let what = format!("{keys} keys: make-mirror / the copy");
        report.target(&what, mirror / copy, "times", Target::AtLeast(10.0));
        let what = format!("{keys} keys: peak memory, in the worst run");
        report.target(&what, figures.memory.max(), "MiB", Target::AtMost(128.0));
        medians.push((mirror, pause / 1000.0));
    }
    let [(mirror, small), (_, large)] = medians[..] else { unreachable!("there are two sizes") };
    let report = &mut bench.report;
    report.target(
        "make-mirror / the pause, both small",
        mirror / small,
        "times",
        Target::AtLeast(30.0),
    );
    report.target("the pause, large / small", large / small, "times", Target::AtMost(1.5));
    Ok(())
}

impl Figures {
    async fn measure(&mut self, stage: &Stage, keys: usize, mirrors: bool) -> Result<()> {
        let operator = stage.operator()?;
        let hub = async |name| stage.hub(name, Mode::Tls).await;
        let (source, target) = tokio::try_join!(hub("source"), hub("target"))?;
        // A password makes the longer pause, since the client has to log in again.
        let order = Order::new("app".to_owned(), &source.object, Mode::Password);
        fleet::provide(&stage.kube, std::slice::from_ref(&order)).await?;
        target.object.ready().await?;
        let last_key = fill(&source.admin, &order.prefix(), keys).await?;
        if mirrors {
            let spare = hub("mirror").await?;
            self.mirror
                .add_seconds(make_mirror(&source, &spare, &order.prefix(), &last_key).await?);
        }

        let start = Instant::now();
        let migration = apply(stage, "move", &order, [&source, &target]).await?;
        reach(&migration, "Syncing").await?;
        self.copy.add_seconds(start.elapsed());
        until(async || Ok(migration.condition("Synced").await?.status == "True")).await?;
        self.verified.add_seconds(start.elapsed());

        let cut_over = cut_over(&migration);
        self.pause.add_milliseconds(writer::longest_pause(&stage.kube, &order, cut_over).await?);
        self.memory.add(usage::peak_memory(&operator.process)?);

        let count = Some(GetOptions::new().with_prefix().with_count_only());
        let copied =
            target.admin.connect().await?.get(order.prefix() + "key", count).await?.count();
        ensure!(copied == keys as i64, "the target has {copied} of {keys} keys");
        Ok(())
    }
}

/// A migration that waits for [`cut_over`].
pub async fn apply(
    stage: &Stage,
    name: &str,
    order: &Order,
    [source, target]: [&Hub; 2],
) -> Result<Object> {
    let spec = json!({
        "tenantRef": {"namespace": TEAM, "name": order.name},
        "source": source.object.reference(),
        "target": target.object.reference(),
        "cutover": "Manual",
    });
    let kind = "EtcdTenantMigration";
    stage.kube.apply(json!({"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec})).await
}

pub async fn cut_over(migration: &Object) -> Result<()> {
    migration.patch_spec(json!({"cutover": "Automatic"})).await?;
    migration.ready().await.map(drop)
}

/// The time until `last_key` has arrived. It copies in the order of the keys, and never ends.
pub async fn make_mirror(
    source: &Hub,
    target: &Hub,
    prefix: &str,
    last_key: &str,
) -> Result<Duration> {
    let folder = Folder::new("make-mirror")?;
    let mut command = testbed::sandbox::command(source.etcd.version.program("etcdctl")?)?;
    command.env_clear().args(["make-mirror", "--prefix", prefix]);
    for (side, hub) in [("", source), ("dest-", target)] {
        for (flag, key) in [("cacert", "ca.crt"), ("cert", "tls.crt"), ("key", "tls.key")] {
            let flag = format!("--{side}{flag}");
            command.args([&flag, &folder.write(&flag, &hub.admin.secret()[key])?]);
        }
    }
    command.args(["--endpoints", &source.admin.endpoints[0], &target.admin.endpoints[0]]);

    let (root, start) = (target.admin.connect().await?, Instant::now());
    let process = Process::spawn(command, folder.file("log"))?;
    until(async || {
        ensure!(process.exit_status().is_none(), "make-mirror has ended: {}", process.log());
        Ok(root.kv_client().get(last_key, None).await?.count() > 0)
    })
    .await?;
    Ok(start.elapsed())
}

pub async fn reach(migration: &Object, phase: &str) -> Result<()> {
    let is_there = async || {
        let now = migration.field("/status/phase").await?;
        ensure!(now != "Failed", "it has failed");
        Ok(now == phase)
    };
    migration.explain(until(is_there).await).await
}
