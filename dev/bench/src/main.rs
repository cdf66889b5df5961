//! The benchmarks. `cargo xtask bench` builds them and the operator for release, and runs them.

mod backup;
mod bystander;
mod cycles;
mod fleet;
mod floor;
mod gateway;
mod keys;
mod managed;
mod migration;
mod one_more;
mod placement;
mod poll;
mod provision;
mod report;
mod rest;
mod scale;
mod script;
mod stage;
mod usage;
mod writer;

use std::{env, path::PathBuf, process::Stdio, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use testbed::{Node, node::Host};

use crate::report::Report;

/// Measures the operator on real servers, beside baselines from the same run.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Args {
    /// The default is all of them.
    names: Vec<Name>,
    /// How many runs each median is taken over.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Multiplies the numbers of tenants and keys. The targets are set for 1.
    #[arg(long, default_value_t = 1.0, value_parser = positive)]
    scale: f64,
    /// The operator's binary.
    #[arg(long, env = "TESTBED_OPERATOR")]
    operator: PathBuf,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Name {
    /// 1,000 certificate tenants, beside the floor and a script
    Certificates,
    /// 1,000 password tenants, beside the floor
    Passwords,
    /// One more tenant beside 1,000
    OneMore,
    /// 10,000 tenants over 10 etcds
    TenEtcds,
    /// Peak memory, also beside 5,000 unrelated Secrets
    Memory,
    /// Writes, CPU and logins at rest and from a restart (ten minutes, once)
    Rest,
    /// A Go client of the same etcd, while 1,000 tenants are made
    Bystander,
    /// A new tenant while another cluster is frozen
    Frozen,
    /// Memory, tasks and file descriptors over 10,000 create and delete cycles (once)
    Cycles,
    /// The copy and the pause of a migration, beside `etcdctl make-mirror`: both of the next
    Migration,
    /// That of a direct tenant
    DirectMigration,
    /// That of a gateway's tenant, and what reads cost afterwards
    GatewayMigration,
    /// A base beside `etcdctl snapshot save`, the cost of the log, and a restore
    Backup,
    /// The gateway, beside direct etcd and `etcd grpc-proxy`: all four of the next
    Gateway,
    /// CPU and latency of a put, a get and a watch event
    GatewayPath,
    /// A quiet tenant beside floods
    GatewayNeighbours,
    /// A replica with 10,000 tenants and watches (once)
    GatewayMemory,
    /// 1,000 gateway tenants, beside direct ones
    GatewayTenants,
    /// 1,000 tenants that are placed at once (once)
    Placement,
    /// `kubectl etc status` on 10,000 tenants, beside `kubectl get`
    Status,
    /// A managed cluster from apply to three voters, beside a plain StatefulSet (needs root)
    Managed,
}

/// What every benchmark is given.
pub struct Bench {
    pub operator: PathBuf,
    pub runs: usize,
    scale: f64,
    pub report: Report,
}

impl Bench {
    /// `count` at the scale of this run.
    pub fn scaled(&self, count: usize) -> usize {
        (count as f64 * self.scale).ceil() as usize
    }

    /// The node around us. If there is none, runs this benchmark in a new one, and returns `None`.
    pub async fn in_node(&mut self) -> Result<Option<&'static Node>> {
        if let Some(node) = Node::around_us()? {
            return Ok(Some(node));
        }
        let host = Host::start(&self.operator).await?;
        let mut command = host.command(env::current_exe()?)?;
        command.arg(&self.report.benchmark).arg("--operator").arg(&self.operator);
        command.args([format!("--runs={}", self.runs), format!("--scale={}", self.scale)]);
        let output = command.stderr(Stdio::inherit()).output()?;
        self.report.take_over(&String::from_utf8_lossy(&output.stdout));
        ensure!(output.status.success(), "it failed inside the node");
        Ok(None)
    }

    async fn run(&mut self, name: Name) -> Result<()> {
        match name {
            Name::Certificates => provision::run(self, stage::Mode::Tls).await,
            Name::Passwords => provision::run(self, stage::Mode::Password).await,
            Name::OneMore => one_more::beside_a_thousand(self).await,
            Name::TenEtcds => scale::ten_etcds(self).await,
            Name::Memory => scale::unrelated_secrets(self).await,
            Name::Rest => rest::run(self).await,
            Name::Bystander => bystander::run(self).await,
            Name::Frozen => one_more::beside_a_frozen_cluster(self).await,
            Name::Cycles => cycles::run(self).await,
            Name::Migration => {
                migration::run(self).await?;
                gateway::migration(self).await
            }
            Name::DirectMigration => migration::run(self).await,
            Name::GatewayMigration => gateway::migration(self).await,
            Name::Backup => backup::run(self).await,
            Name::Gateway => gateway::run(self).await,
            Name::GatewayPath => gateway::data_path(self).await,
            Name::GatewayNeighbours => gateway::neighbours(self).await,
            Name::GatewayMemory => gateway::memory(self).await,
            Name::GatewayTenants => gateway::provision(self).await,
            Name::Placement => placement::place(self).await,
            Name::Status => placement::status(self).await,
            Name::Managed => managed::run(self).await,
        }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { names, runs, scale, operator } = Args::parse();
    let mut bench = Bench { operator, runs: runs.into(), scale, report: Report::default() };
    let all = Vec::from_iter(
        Name::value_variants()
            .iter()
            .copied()
            .filter(|it| !matches!(it, Name::Gateway | Name::Migration)),
    );
    for name in if names.is_empty() { &all } else { &names } {
        let value = name.to_possible_value().context("a benchmark has no name")?;
        bench.report.begin(value.get_name());
        let (start, stolen) = (Instant::now(), usage::stolen_time()?);
        bench.run(*name).await.with_context(|| format!("in `{}`", value.get_name()))?;
        let share = usage::stolen_time()?.saturating_sub(stolen).div_duration_f64(start.elapsed());
        // Not indented, so that a run inside the node does not say it twice.
        println!("The host took {:.0}% of the cores meanwhile.", share * 100.0);
    }
    bench.report.end();
    Ok(())
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0);
    number.ok_or("give a number above zero, such as 0.1")
}
