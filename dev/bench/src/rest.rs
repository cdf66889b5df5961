//! A thousand tenants at rest for one resync interval, and for one more from a restart.

use std::time::Duration;

use anyhow::{Result, ensure};
use testbed::{Etcd, Faults, Operator, etcd::Clients, eventually, wait::throughout};
use tokio::time::{Instant, interval};

use crate::{
    Bench,
    fleet::{self, Order},
    report::Target,
    stage::{Mode, Stage},
    usage,
};

/// The default. It is scaled with the tenants, so that the work per second stays the same.
const RESYNC_SECONDS: usize = 300;
/// The most logins in so many seconds: twice the even rate, and less than half of a core in etcd.
const STORM: (f64, usize) = (60.0, 15);

/// A little more than the default interval.
const A_HEALTH_CHECK: Duration = Duration::from_secs(16);

struct Taps {
    kubernetes: Faults,
    etcd: Faults,
}

pub async fn run(bench: &mut Bench) -> Result<()> {
    let stage = Stage::start(bench).await?;
    let etcd = Etcd::builder().as_in_production().clients(Clients::MutualTls).start().await?;
    let taps = Taps { kubernetes: Faults::new(), etcd: Faults::new() };
    let api_proxy = taps.kubernetes.before_api_server(&stage.plane.api_server).await?;
    let etcd_proxy = taps.etcd.before_etcd(&etcd).await?;
    let resync = format!("{}s", bench.scaled(RESYNC_SECONDS));
    let operator = stage.operator_with(|operator| {
        let operator = operator.switch("--leader-elect").set("--lease-namespace", "etcdetcetc");
        operator.set("--pod-name", "only").set("--resync-interval", &resync).through(&api_proxy)
    })?;
    let admin = etcd.root().without_login().at([etcd_proxy.url().to_owned()]);
    let hub = stage.apply_cluster("hub", &etcd, &admin).await?;
    let orders = [Mode::Tls, Mode::Password].map(|mode| Order::many(bench.scaled(500), &hub, mode));
    let orders = orders.concat();
    fleet::provide(&stage.kube, &orders).await?;
    hub.wait_field("/status/tenants", orders.len().into()).await?;
    // The cluster's status has the size that the last tenants gave etcd only after its next check.
    taps.wait_for_quiet().await?;

    taps.observe(bench, "at rest", &operator, |_| Ok(())).await?;
    taps.observe(bench, "from a restart", &operator, Operator::restart).await
}

impl Taps {
    fn kubernetes_writes(&self) -> Vec<String> {
        self.kubernetes.writes().into_iter().filter(|call| !call.contains("/leases")).collect()
    }

    async fn wait_for_quiet(&self) -> Result<()> {
        eventually("a health check that changes nothing", async || {
            self.kubernetes.reset();
            throughout(A_HEALTH_CHECK, "it writes nothing", async || {
                ensure!(self.kubernetes_writes().is_empty(), "it wrote");
                Ok(())
            })
            .await
        })
        .await
    }

    async fn observe(
        &self,
        bench: &mut Bench,
        phase: &str,
        operator: &Operator,
        begin: impl Fn(&Operator) -> Result<()>,
    ) -> Result<()> {
        self.kubernetes.reset();
        self.etcd.reset();
        begin(operator)?;
        let (start, cpu_before) = (Instant::now(), usage::cpu_time(&operator.process)?);
        let (mut seconds, mut so_far) = (interval(Duration::from_secs(1)), vec![0; STORM.1]);
        for _ in 0..=bench.scaled(RESYNC_SECONDS) {
            seconds.tick().await;
            so_far.push(self.etcd.logins());
        }
        let logins = so_far.windows(STORM.1 + 1).map(|counts| counts[STORM.1] - counts[0]).max();
        let cpu = usage::cpu_time(&operator.process)? - cpu_before;
        let checked = self.etcd.calls("Auth/RoleGet");
        ensure!(checked >= bench.scaled(1000), "only {checked} tenants were checked for drift");

        let writes = self.kubernetes_writes();
        writes.iter().chain(&self.etcd.writes()).for_each(|call| eprintln!("{phase}: {call}"));
        let share = 100.0 * cpu.div_duration_f64(start.elapsed());
        for (what, value, unit, limit) in [
            ("writes to etcd", self.etcd.writes().len() as f64, "", 0.0),
            ("writes to Kubernetes, but for the Lease", writes.len() as f64, "", 0.0),
            ("CPU", share, "%", 1.0),
            ("logins in the busiest 15 s", logins.unwrap_or(0) as f64, "", STORM.0),
        ] {
            bench.report.target(&format!("{phase}: {what}"), value, unit, Target::AtMost(limit));
        }
        Ok(())
    }
}
