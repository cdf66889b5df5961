//! The fault proxy. It sits between the operator and the real servers, counts writes, and makes
//! one of them go wrong.

mod calls;
mod faults;
mod relay;
mod tls;

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use anyhow::Result;
use tokio::{
    net::TcpListener,
    sync::watch,
    task::{AbortHandle, JoinSet},
};

pub use self::faults::{Fault, Faults};
use self::{
    calls::Protocol,
    relay::{Relay, Upstream},
    tls::Tls,
};
use crate::{
    Etcd, Node, Port,
    etcd::Clients,
    kube::{ApiEndpoint, api_server_profile},
    pki::{Authority, Profile},
};

/// A proxy before one server. It runs on the current runtime until it is dropped.
#[derive(Debug)]
pub struct Proxy {
    url: String,
    line: watch::Sender<Line>,
    task: AbortHandle,
    _port: Port,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Line {
    Open,
    Stalled,
    Cut,
}

impl Faults {
    /// A proxy before the API server. Bearer tokens pass through it; client certificates do not.
    pub async fn before_api_server(&self, server: &ApiEndpoint) -> Result<Proxy> {
        let tls = Tls::new(&server.authority, Profile::loopback_server(), None)?;
        self.on_loopback(Protocol::Kubernetes, Upstream::Tls(server.address, tls)).await
    }

    /// Takes the calls to the API server that [`Node::divert`] sends to `port`.
    pub async fn before_api_service(&self, node: &Node, port: Port) -> Result<Proxy> {
        let server = &node.plane.api_server;
        let tls = Tls::new(&server.authority, api_server_profile(), None)?;
        self.proxy(Protocol::Kubernetes, Upstream::Tls(server.address, tls), node.address, port)
            .await
    }

    /// Takes the calls to a managed cluster that [`Node::divert`] sends to `port`.
    ///
    /// `authority` signs its servers and clients, and `profile` has the names of its members and its Service.
    pub async fn before_managed_etcd(
        &self,
        node: &Node,
        port: Port,
        authority: &Authority,
        profile: Profile,
    ) -> Result<Proxy> {
        let tls = Tls::new(authority, profile, Some((authority.root(), authority)))?;
        self.proxy(Protocol::Etcd, Upstream::AsNamed(2379, tls), node.address, port).await
    }

    /// A proxy before the first member of `etcd`.
    pub async fn before_etcd(&self, etcd: &Etcd) -> Result<Proxy> {
        self.before_member(etcd, 0).await
    }

    /// A proxy before one member. It dials etcd under the common name that its client presents.
    pub async fn before_member(&self, etcd: &Etcd, index: usize) -> Result<Proxy> {
        let address = etcd.members[index].client_port.address();
        let tls = |clients| Tls::new(&etcd.server_ca, Profile::loopback_server(), clients);
        let upstream = match etcd.clients {
            Clients::Plain => Upstream::Plain(address),
            Clients::Tls => Upstream::Tls(address, tls(None)?),
            Clients::MutualTls => {
                Upstream::Tls(address, tls(Some((&etcd.trusted, &etcd.client_ca)))?)
            }
        };
        self.on_loopback(Protocol::Etcd, upstream).await
    }

    async fn on_loopback(&self, protocol: Protocol, upstream: Upstream) -> Result<Proxy> {
        self.proxy(protocol, upstream, Ipv4Addr::LOCALHOST, Port::reserve()?).await
    }

    async fn proxy(
        &self,
        protocol: Protocol,
        upstream: Upstream,
        host: Ipv4Addr,
        port: Port,
    ) -> Result<Proxy> {
        let address = SocketAddr::from((host, port.number()));
        // A child that another thread is starting can hold the reservation's trial socket for a moment.
        let listener =
            crate::eventually("the proxy's port", async || Ok(TcpListener::bind(address).await?))
                .await?;
        let scheme = if matches!(upstream, Upstream::Plain(_)) { "http" } else { "https" };
        let url = format!("{scheme}://{address}");
        let relay = Arc::new(Relay { protocol, upstream, faults: self.clone() });
        let (line, state) = watch::channel(Line::Open);
        let task = tokio::spawn(accept(listener, relay, state)).abort_handle();
        Ok(Proxy { url, line, task, _port: port })
    }
}

impl Proxy {
    pub fn url(&self) -> &str {
        &self.url
    }

    /// How many client connections are open.
    pub fn connections(&self) -> usize {
        // Each connection holds a receiver, and so does the listener.
        self.line.receiver_count().saturating_sub(1)
    }

    /// Closes every connection, and each new one, until [`Proxy::restore`].
    pub fn cut(&self) {
        self.line.send_replace(Line::Cut);
    }

    /// Keeps every connection open, and answers nothing. [`Proxy::restore`] closes them.
    pub fn stall(&self) {
        self.line.send_replace(Line::Stalled);
    }

    pub fn restore(&self) {
        self.line.send_replace(Line::Open);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn accept(listener: TcpListener, relay: Arc<Relay>, line: watch::Receiver<Line>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        let (relay, mut line) = (relay.clone(), line.clone());
        connections.spawn(async move {
            // The client sees any failure as a closed connection, as it would without a proxy.
            let mut serving = std::pin::pin!(relay.serve(stream));
            tokio::select! {
                biased;
                _ = line.wait_for(|line| *line != Line::Open) => {}
                _ = &mut serving => return,
            }
            let _ = line.wait_for(|line| *line != Line::Stalled).await;
        });
    }
}
