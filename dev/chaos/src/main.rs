//! `cargo xtask chaos` runs this, inside a test node.

#![recursion_limit = "256"]

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use chaos::Plan;
use clap::Parser;

/// Runs clients on many tenants under random faults, and checks that nothing is lost.
#[derive(Parser)]
#[command(bin_name = "cargo xtask chaos")]
struct Args {
    /// Decides the order of the actions, though not their timing. The default is a random one.
    #[arg(long)]
    seed: Option<u64>,
    /// How long the faults go on, such as 90s or 5m.
    #[arg(long, default_value = "1m", value_parser = duration)]
    duration: Duration,
    /// Have root lift each migration's fence, to show that the checks can fail.
    #[arg(long)]
    break_fence: bool,
    /// The operator's binary.
    #[arg(long, env = "TESTBED_OPERATOR")]
    operator: PathBuf,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { seed, duration, break_fence, operator } = Args::parse();
    let seed = seed.unwrap_or_else(|| rand::random::<u32>().into());
    println!("Seed {seed}, for {duration:?}");
    let tally = chaos::run(&Plan { seed, duration, break_fence, operator }).await;
    println!("Seed {seed} passed: {}", tally.with_context(|| format!("seed {seed} failed"))?);
    Ok(())
}

fn duration(text: &str) -> Result<Duration> {
    match text.parse() {
        Ok(seconds) => Ok(Duration::from_secs(seconds)),
        Err(_) => Ok(text.parse::<jiff::SignedDuration>()?.try_into()?),
    }
}
