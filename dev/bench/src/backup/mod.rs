//! An etcd is backed up to a real S3 server, and its tenants are restored.

mod base;
mod log;
mod restore;
mod vault;

use std::time::Duration;

use anyhow::{Result, ensure};
use testbed::{S3, S3Proxy, throughout, wait::within};
use tokio::time::sleep;

use crate::{
    Bench,
    fleet::{self, Order},
    keys,
    report::Target,
    stage::{Hub, Mode, Stage},
    usage,
};

const KEYS_PER_TENANT: usize = 1000;
/// The default.
const FLUSH_INTERVAL: Duration = Duration::from_secs(5);
/// Longer than the default interval of health checks.
const IDLE: Duration = Duration::from_secs(16);

/// An etcd of one size, with its tenants.
struct Site<'a> {
    s3: &'a S3,
    stage: Stage,
    hub: Hub,
    tenants: Vec<Order>,
}

pub async fn run(bench: &mut Bench) -> Result<()> {
    let s3 = S3::start().await?;
    for count in [bench.scaled(50), bench.scaled(500)] {
        let stage = Stage::start(bench).await?;
        let (operator, hub) = (stage.operator()?, stage.hub("hub", Mode::Tls).await?);
        let tenants = Order::many(count, &hub.object, Mode::Tls);
        fleet::provide(&stage.kube, &tenants).await?;
        for tenant in &tenants {
            keys::fill(&hub.admin, &tenant.prefix(), KEYS_PER_TENANT).await?;
        }
        let site = Site { s3: &s3, stage, hub, tenants };

        // First, since later writes leave history in etcd that would swell its snapshot.
        base::measure(bench, &site).await?;
        let vault = log::measure(bench, &site).await?;
        // Only now, since the proxy would have taken its share of the cores.
        let proxy = s3.proxy().await?;
        vault.reach_through(&proxy).await?;
        restore::measure(bench, &site, &vault, &proxy).await?;

        let uploads = uploads_while_idle(&proxy).await as f64;
        let what = site.label(&format!("uploads in {IDLE:?} of idleness"));
        bench.report.target(&what, uploads, "", Target::AtMost(0.0));
        let memory = usage::peak_memory(&operator.process)?;
        bench.report.target(&site.label("peak memory"), memory, "MiB", Target::AtMost(128.0));
    }
    Ok(())
}

impl Site<'_> {
    fn label(&self, what: &str) -> String {
        format!("{} keys: {what}", self.tenants.len() * KEYS_PER_TENANT)
    }
}

async fn uploads_while_idle(proxy: &S3Proxy) -> usize {
    let is_flushed = async || {
        proxy.reset();
        throughout(FLUSH_INTERVAL + Duration::from_secs(1), "it uploads nothing", async || {
            ensure!(proxy.writes().is_empty(), "it uploaded");
            Ok(())
        })
        .await
    };
    // Uploads that never stop are counted below.
    let _ = within(FLUSH_INTERVAL * 4, "the last writes to be stored", is_flushed).await;
    proxy.reset();
    sleep(IDLE).await;
    proxy.writes().iter().inspect(|call| eprintln!("while idle: {call}")).count()
}
