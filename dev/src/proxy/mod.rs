//! The fault proxy. It sits between the operator and the real servers, counts writes, and makes
//! one of them go wrong.

mod calls;
mod faults;
mod relay;
mod tls;

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use tokio::{
    net::TcpListener,
    sync::watch,
    task::{AbortHandle, JoinSet},
};

pub use self::faults::{Fault, Faults};
use self::{calls::Protocol, relay::Relay, tls::Tls};
use crate::{Etcd, Port, etcd::Clients, kube::ApiEndpoint};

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
        let tls = Tls::new(&server.authority, None)?;
        self.proxy(Protocol::Kubernetes, server.address, Some(tls)).await
    }

    /// A proxy before the first member of `etcd`.
    pub async fn before_etcd(&self, etcd: &Etcd) -> Result<Proxy> {
        self.before_member(etcd, 0).await
    }

    /// A proxy before one member. It dials etcd under the common name that its client presents.
    pub async fn before_member(&self, etcd: &Etcd, index: usize) -> Result<Proxy> {
        let tls = match etcd.clients {
            Clients::Plain => None,
            Clients::Tls => Some(Tls::new(&etcd.server_ca, None)?),
            Clients::MutualTls => {
                Some(Tls::new(&etcd.server_ca, Some((&etcd.trusted, &etcd.client_ca)))?)
            }
        };
        self.proxy(Protocol::Etcd, etcd.members[index].client_port.address(), tls).await
    }

    async fn proxy(
        &self,
        protocol: Protocol,
        upstream: SocketAddr,
        tls: Option<Tls>,
    ) -> Result<Proxy> {
        let port = Port::reserve()?;
        // A child that another thread is starting can hold the reservation's trial socket for a moment.
        let listener = crate::eventually("the proxy's port", async || {
            Ok(TcpListener::bind(port.address()).await?)
        })
        .await?;
        let url = port.url(if tls.is_some() { "https" } else { "http" });
        let relay = Arc::new(Relay { protocol, upstream, tls, faults: self.clone() });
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
