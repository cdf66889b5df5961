//! A gateway's tenant moves to another etcd under 500 writes a second, beside `etcdctl make-mirror`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use etcd_client::{Client, GetOptions, PutOptions};
use serde_json::json;
use testbed::{Gateway, Object};

use super::Served;
use crate::{
    Bench,
    fleet::{self, Order},
    keys::fill,
    migration::{apply, cut_over, make_mirror, reach},
    poll::until,
    report::{Samples, Target},
    stage::{Hub, Mode},
    writer::slowest_write,
};

const PAGE: usize = 500;
/// The default of `spec.maxPause`.
const MAX_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Figures {
    mirror: Samples,
    copy: Samples,
    /// The slowest write with no move, while the keys are copied and compared, and in the cutover.
    writes: [Samples; 3],
    /// A get and a list: before the move, the first time after it, and the second time.
    reads: [[Samples; 2]; 3],
}

pub async fn run(bench: &mut Bench) -> Result<()> {
    let (small, large) = (bench.scaled(20_000), bench.scaled(200_000));
    let mut baseline = None;
    for (keys, leases) in [(small, 0), (small, bench.scaled(5000)), (large, 0)] {
        let mut figures = Figures::default();
        for run in 0..bench.runs {
            let mirrors = leases == 0 && (keys == small || run == 0);
            figures.measure(&Pair::start(bench).await?, (keys, leases), mirrors).await?;
        }
        let report = &mut bench.report;
        let copy =
            report.figure(&format!("{keys} keys, {leases} leases: the copy"), &figures.copy, "s");
        let mirror = (leases == 0).then(|| report.figure("make-mirror", &figures.mirror, "s"));
        if let Some(mirror) = mirror {
            report.target(
                &format!("{keys} keys: make-mirror / the copy"),
                mirror / copy,
                "times",
                Target::AtLeast(20.0),
            );
        }
        let [idle, copying, cutover] = &figures.writes;
        report.figure("the slowest write, with no move", idle, "ms");
        let copying = report.figure("the slowest write, during the copy", copying, "ms");
        let cutover = report.figure("the slowest write, in the cutover", cutover, "ms");
        let (mirror, first) = *baseline.get_or_insert((mirror.unwrap_or(f64::NAN), cutover));
        let what = format!("{keys} keys, {leases} leases");
        let share = 1000.0 * mirror / copying.max(cutover);
        report.target(
            &format!("{what}: small make-mirror / slowest write"),
            share,
            "times",
            Target::AtLeast(200.0),
        );
        if (keys, leases) != (small, 0) {
            report.target(
                &format!("{what}: the cutover's / the first's"),
                cutover / first,
                "times",
                Target::AtMost(1.5),
            );
            continue;
        }
        for (index, read) in ["a get", "a list of 500"].into_iter().enumerate() {
            let before =
                report.figure(&format!("{read}, before the move"), &figures.reads[0][index], "ms");
            for (when, after) in ["first", "second"].into_iter().zip(&figures.reads[1..]) {
                let what = format!("{read}, the {when} time after it / before");
                report.target(&what, after[index].median() / before, "times", Target::AtMost(1.3));
            }
        }
    }
    let held = Pair::start(bench).await?.freeze_in_a_cutover().await?;
    let limit = Target::AtMost(MAX_PAUSE.as_secs_f64());
    bench.report.target(
        "the slowest write, with the operator frozen",
        held.as_secs_f64(),
        "s",
        limit,
    );
    Ok(())
}

/// Two etcds behind one gateway, and a tenant on the first.
struct Pair {
    served: Served,
    target: Hub,
    _gateway: Gateway,
    order: Order,
    access: testbed::Access,
}

impl Pair {
    async fn start(bench: &Bench) -> Result<Self> {
        let served = Served::start(bench, Mode::Tls).await?;
        let target = served.stage.hub("target", Mode::Tls).await?;
        target.object.patch_spec(json!({"gatewayRef": {"name": "main"}})).await?;
        target.object.ready().await?;
        let _gateway = served.gateway(bench).await?;
        let (order, access) = served.tenant("app").await?;
        Ok(Self { served, target, _gateway, order, access })
    }

    /// The slowest write of a cutover whose operator is frozen between the fence and the commit.
    async fn freeze_in_a_cutover(&self) -> Result<Duration> {
        let (client, operator) = (self.access.connect().await?, &self.served.operator.process);
        let mut sides = [&self.served.hub, &self.target];
        // The signal may come too late, since a cutover takes milliseconds.
        for attempt in 0..20 {
            let migration =
                apply(&self.served.stage, &format!("move-{attempt}"), &self.order, sides).await?;
            synced(&migration).await?;
            let gate = format!("_etcdetcetc/gw/meta/gates/{}", self.order.role());
            let mut changes = sides[0].admin.connect().await?.watch(gate, None).await?;
            changes.message().await?;
            let freeze = async {
                changes.message().await?;
                operator.signal("STOP")?;
                tokio::time::sleep(MAX_PAUSE + Duration::from_secs(2)).await;
                operator.signal("CONT")
            };
            let work = async { tokio::try_join!(freeze, cut_over(&migration)).map(drop) };
            match slowest_write(&client, work).await? {
                held if held > MAX_PAUSE / 2 => return Ok(held),
                _ => sides.reverse(),
            }
        }
        bail!("the operator was never frozen in time")
    }
}

impl Figures {
    async fn measure(
        &mut self,
        pair: &Pair,
        (keys, leases): (usize, usize),
        mirrors: bool,
    ) -> Result<()> {
        let Pair { served: Served { stage, hub: source, .. }, target, order, access, .. } = pair;
        let (last_key, client) = (fill(access, "", keys).await?, access.connect().await?);
        fleet::for_each(0..leases, async |number| {
            let lease =
                PutOptions::new().with_lease(client.lease_client().grant(3600, None).await?.id());
            client.kv_client().put(format!("leased{number}"), "", Some(lease)).await?;
            Ok(())
        })
        .await?;
        if mirrors {
            let names = Some(GetOptions::new().with_prefix().with_keys_only().with_limit(1000));
            let stored = source.admin.connect().await?.get("_etcdetcetc/gw/", names).await?;
            let area =
                stored.kvs().iter().find_map(|kv| kv.key_str().ok()?.strip_suffix("key0000000"));
            let (area, spare) =
                (area.context("the tenant has no area")?, stage.hub("mirror", Mode::Tls).await?);
            let mirror = async {
                let time = make_mirror(source, &spare, area, &format!("{area}{last_key}")).await?;
                self.mirror.add_seconds(time);
                Ok(())
            };
            slowest_write(&client, mirror).await?;
        }
        read(&client, keys, &mut self.reads[0]).await?;
        self.writes[0].add_milliseconds(slowest_write(&client, async { Ok(()) }).await?);

        let mut migration = None;
        let copy = async {
            let start = Instant::now();
            let applied = migration.insert(apply(stage, "move", order, [source, target]).await?);
            reach(applied, "Syncing").await?;
            self.copy.add_seconds(start.elapsed());
            synced(applied).await
        };
        self.writes[1].add_milliseconds(slowest_write(&client, copy).await?);
        let migration = migration.context("it was not applied")?;
        self.writes[2].add_milliseconds(slowest_write(&client, cut_over(&migration)).await?);
        for samples in &mut self.reads[1..] {
            read(&client, keys, samples).await?;
        }
        let count = Some(GetOptions::new().with_prefix().with_count_only());
        let moved = client.kv_client().get("key", count).await?.count();
        let leased = client.lease_client().leases().await?.leases().len();
        ensure!(
            (moved, leased) == (keys as i64, leases),
            "{moved} keys and {leased} leases have moved"
        );
        Ok(())
    }
}

async fn synced(migration: &Object) -> Result<()> {
    until(async || Ok(migration.condition("Synced").await.is_ok_and(|it| it.status == "True")))
        .await
}

/// Times gets and lists. No two of them read the same key.
async fn read(client: &Client, keys: usize, [gets, lists]: &mut [Samples; 2]) -> Result<()> {
    let (name, half) = (|number: usize| format!("key{number:07}"), (keys / 2).min(10_000));
    for number in (0..half).step_by(10) {
        let start = Instant::now();
        ensure!(client.kv_client().get(name(number), None).await?.count() == 1);
        gets.add_milliseconds(start.elapsed());
    }
    for first in (half..2 * half).step_by(PAGE) {
        let (start, page) = (Instant::now(), GetOptions::new().with_range(name(first + PAGE)));
        ensure!(client.kv_client().get(name(first), Some(page)).await?.count() > 0);
        lists.add_milliseconds(start.elapsed());
    }
    Ok(())
}
