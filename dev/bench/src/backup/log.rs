//! A client's latency at 2,000 writes a second, in rounds without and with backups.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{interval, sleep};

use super::{FLUSH_INTERVAL, KEYS_PER_TENANT, Site, vault::Vault};
use crate::{
    Bench,
    keys::VALUE_BYTES,
    report::{Samples, Target},
};

const WRITES_PER_SECOND: u32 = 2000;
const ROUND: Duration = FLUSH_INTERVAL.saturating_mul(2);
const IN_FLIGHT: usize = 256;

#[derive(Default)]
struct Rounds {
    median: Samples,
    slow: Samples,
    rate: Samples,
}

/// Leaves backups on, and returns their vault. It has one base, and the log of one round.
pub async fn measure<'a>(bench: &mut Bench, site: &'a Site<'a>) -> Result<Vault<'a>> {
    let [mut without, mut with] = <[Rounds; 2]>::default();
    let mut vault: Option<Vault<'_>> = None;
    for run in 0..bench.runs {
        if let Some(vault) = vault.take() {
            vault.end().await?;
        }
        without.add(site).await?;
        // A new path, since an old log would first catch up with the round that it missed.
        vault = Some(Vault::begin(site, &format!("log-{run}")).await?);
        with.add(site).await?;
    }

    let report = &mut bench.report;
    let plain = report.figure(&site.label("a write, without backups"), &without.median, "ms");
    let logged = report.figure("a write, with the log", &with.median, "ms");
    report.figure("the 99th percentile, without backups", &without.slow, "ms");
    report.figure("the 99th percentile, with the log", &with.slow, "ms");
    // The latencies compare only if etcd kept up in both.
    let (rate, least) =
        (without.rate.median().min(with.rate.median()), WRITES_PER_SECOND * 19 / 20);
    report.target(&site.label("writes a second"), rate, "", Target::AtLeast(least.into()));
    let cost = 100.0 * (logged / plain - 1.0);
    report.target(&site.label("what the log adds to a write"), cost, "%", Target::AtMost(10.0));
    vault.context("there was no run")
}

impl Rounds {
    /// The last tenant overwrites its keys.
    async fn add(&mut self, site: &Site<'_>) -> Result<()> {
        let tenant = site.tenants.last().context("there is no tenant")?;
        let client = tenant.access(&site.stage.kube).await?.connect().await?;
        client.kv_client().get(tenant.prefix(), None).await?;
        let put = async |(number, ()): (usize, ())| {
            let key = format!("{}key{:07}", tenant.prefix(), number % KEYS_PER_TENANT);
            let (value, start) = (rand::random::<[u8; VALUE_BYTES]>(), Instant::now());
            client.kv_client().put(key, value, None).await?;
            anyhow::Ok(start.elapsed())
        };
        let period = Duration::from_secs(1) / WRITES_PER_SECOND;
        let ticks = stream::unfold(interval(period), async |mut ticks| {
            ticks.tick().await;
            Some(((), ticks))
        });
        let start = Instant::now();
        let puts = ticks.take_until(sleep(ROUND)).enumerate().map(put);
        let mut times: Vec<Duration> = puts.buffer_unordered(IN_FLIGHT).try_collect().await?;
        self.rate.add(times.len() as f64 / start.elapsed().as_secs_f64());
        times.sort();
        for (samples, percent) in [(&mut self.median, 50), (&mut self.slow, 99)] {
            samples.add_milliseconds(*times.get(times.len() * percent / 100).context("no write")?);
        }
        Ok(())
    }
}
