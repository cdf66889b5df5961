//! Loopback ports that no other test run on this machine will take.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket},
    ops::Range,
};

use anyhow::{Context, Result};

/// Below the ephemeral range, so that no outgoing connection takes the port of a stopped server.
const CANDIDATES: Range<u16> = 20_000..30_000;

/// A reserved TCP port. It is closed until someone listens on it.
#[derive(Debug)]
pub struct Port {
    number: u16,
    /// The UDP port of the same number is the lock: machine-wide, and gone with this process.
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Result<Self> {
        let claim = |number| {
            let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Self { number, _lock: lock })
        };
        (0..1000)
            .find_map(|_| claim(rand::random_range(CANDIDATES)))
            .with_context(|| format!("no free loopback port in {CANDIDATES:?}"))
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }

    /// Such as `https://127.0.0.1:20123`.
    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}", self.address())
    }
}
