//! Network partitions, made with nftables on the node.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};

use crate::sandbox;

/// Packets are dropped for as long as this is kept.
#[derive(Debug)]
#[must_use = "the partition heals when this is dropped"]
pub struct Partition {
    table: String,
}

impl Partition {
    pub(super) fn new(side: &[Ipv4Addr], closed_to_us: &[u16]) -> Result<Self> {
        ensure!(!side.is_empty(), "a partition needs a pod to cut off");
        let side = set(side);
        let table = format!("partition_{:x}", rand::random::<u64>());
        let from_us = match closed_to_us {
            [] => String::new(),
            ports => format!("ip daddr {side} tcp dport {} drop;", set(ports)),
        };
        nft(&format!(
            "table ip {table} {{
                chain pods {{
                    type filter hook forward priority filter;
                    ip saddr {side} ip daddr != {side} drop;
                    ip daddr {side} ip saddr != {side} drop;
                }};
                chain node {{ type filter hook output priority filter; {from_us} }};
            }}"
        ))?;
        Ok(Self { table })
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        if let Err(error) = nft(&format!("delete table ip {}", self.table)) {
            eprintln!("cannot heal the partition: {error:#}");
        }
    }
}

fn set(members: &[impl ToString]) -> String {
    format!("{{ {} }}", members.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
}

fn nft(rules: &str) -> Result<()> {
    let output = sandbox::command("nft")?.arg(rules).output().context("cannot run nft")?;
    ensure!(output.status.success(), "nft failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
