//! Network partitions and diversions, made with nftables on the node.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Context, Result, ensure};

use crate::sandbox;

/// They hold for as long as this is kept.
#[derive(Debug)]
#[must_use = "the network is whole again when this is dropped"]
pub struct Rules {
    table: String,
}

impl Rules {
    fn new(chains: &str) -> Result<Self> {
        let table = format!("test_{:x}", rand::random::<u64>());
        nft(&format!("table ip {table} {{ {chains} }}"))?;
        Ok(Self { table })
    }

    pub(super) fn diversion(pod: Ipv4Addr, port: u16, to: SocketAddrV4) -> Result<Self> {
        // Ahead of kube-proxy's rules.
        Self::new(&format!(
            "chain pod {{
                type nat hook prerouting priority dstnat - 10;
                ip saddr {pod} tcp dport {port} dnat to {to};
            }};"
        ))
    }

    pub(super) fn partition(side: &[Ipv4Addr], closed_to_us: &[u16]) -> Result<Self> {
        ensure!(!side.is_empty(), "a partition needs a pod to cut off");
        let side = set(side);
        let from_us = match closed_to_us {
            [] => String::new(),
            ports => format!("ip daddr {side} tcp dport {} drop;", set(ports)),
        };
        Self::new(&format!(
            "chain pods {{
                type filter hook forward priority filter;
                ip saddr {side} ip daddr != {side} drop;
                ip daddr {side} ip saddr != {side} drop;
            }};
            chain node {{ type filter hook output priority filter; {from_us} }};"
        ))
    }
}

impl Drop for Rules {
    fn drop(&mut self) {
        if let Err(error) = nft(&format!("delete table ip {}", self.table)) {
            eprintln!("cannot lift the rules: {error:#}");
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
