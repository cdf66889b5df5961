//! The folder that every cluster is backed up to, and the audit that all in it is whole.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testbed::{Kube, Object, process, sandbox, sandbox::Folder};

use crate::names::{PLATFORM, manifest};

const STORE: &str = "vault";

pub async fn apply_store(kube: &Kube, folder: &Folder) -> Result<()> {
    let spec = json!({"url": url(folder)});
    kube.apply(manifest("EtcdBackupStore", PLATFORM, STORE, spec)).await.map(drop)
}

/// A cluster's `spec.backup`. It writes often, so that faults hit bases and segments too.
pub fn spec() -> Value {
    json!({"storeRef": {"name": STORE}, "flushInterval": "1s", "schedule": "* * * * *"})
}

pub async fn verify(folder: &Folder, clusters: &[&Object], operator: &Path) -> Result<()> {
    let mut command = sandbox::command(operator)?;
    command.env_clear().args(["backup", "verify", &url(folder)]);
    let printed = process::run(command).await.context("a backup is damaged")?;
    for cluster in clusters {
        let start = format!("{PLATFORM}/{}/", cluster.name);
        let is_whole = |line: &str| line.starts_with(&start) && line.ends_with(": whole");
        ensure!(printed.lines().any(is_whole), "{cluster} has no backup:\n{printed}");
    }
    Ok(())
}

fn url(folder: &Folder) -> String {
    format!("file://{}", folder.file(STORE))
}
