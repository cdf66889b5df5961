//! What a process uses, and what the machine is denied, as Linux accounts for it.

use std::{fs, time::Duration};

use anyhow::{Context, Result};
use testbed::process::Process;

/// `/proc` counts in these on every architecture.
const TICK: Duration = Duration::from_millis(10);

/// The most that it has had resident, in MiB.
pub fn peak_memory(process: &Process) -> Result<f64> {
    mebibytes(process, "VmHWM:")
}

/// What it has resident now, in MiB.
pub fn memory(process: &Process) -> Result<f64> {
    mebibytes(process, "VmRSS:")
}

pub fn descriptors(process: &Process) -> Result<usize> {
    Ok(fs::read_dir(format!("/proc/{}/fd", process.id()))?.count())
}

/// In user and in kernel mode, on all threads.
pub fn cpu_time(process: &Process) -> Result<Duration> {
    let stat = read(process, "stat")?;
    let (_, after_name) = stat.rsplit_once(')').context("an unknown format of /proc/PID/stat")?;
    let ticks = after_name.split_whitespace().skip(11).take(2).map(str::parse::<u32>);
    Ok(TICK * ticks.sum::<Result<u32, _>>()?)
}

/// How long each core has been kept waiting by the host of a virtual machine, on average.
pub fn stolen_time() -> Result<Duration> {
    let stat =
        fs::read_to_string("/proc/stat").context("cannot read /proc/stat; this needs Linux")?;
    let ticks = stat.split_whitespace().nth(8).context("an unknown format of /proc/stat")?;
    let cores = stat.lines().skip(1).filter(|line| line.starts_with("cpu")).count();
    Ok(TICK.mul_f64(ticks.parse::<f64>()? / cores.max(1) as f64))
}

fn mebibytes(process: &Process, field: &str) -> Result<f64> {
    let status = read(process, "status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    let kibibytes = line.with_context(|| format!("no {field} in /proc"))?.trim_end_matches("kB");
    Ok(kibibytes.trim().parse::<f64>()? / 1024.0)
}

fn read(process: &Process, file: &str) -> Result<String> {
    let path = format!("/proc/{}/{file}", process.id());
    fs::read_to_string(&path).with_context(|| format!("cannot read {path}; this needs Linux"))
}
