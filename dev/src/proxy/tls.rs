//! Ends a client's TLS at the proxy, and opens the server's under the same name.

use anyhow::Result;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, client, server};

use crate::{
    pki::{Authority, Profile, Summary},
    tls,
};

pub(super) struct Tls {
    acceptor: TlsAcceptor,
    server_ca: String,
    /// The proxy lacks its clients' keys, so it has this CA issue a stand-in for each.
    client_ca: Option<Authority>,
}

impl Tls {
    /// `clients` is the bundle that client certificates must chain to, and the CA for stand-ins.
    pub fn new(
        server_ca: &Authority,
        profile: Profile,
        clients: Option<(&str, &Authority)>,
    ) -> Result<Self> {
        let (trusted, client_ca) = clients.unzip();
        Ok(Self {
            acceptor: tls::acceptor(&server_ca.issue(profile)?, trusted)?,
            server_ca: server_ca.root().to_owned(),
            client_ca: client_ca.cloned(),
        })
    }

    pub async fn accept(&self, client: TcpStream) -> Result<server::TlsStream<TcpStream>> {
        Ok(self.acceptor.accept(client).await?)
    }

    pub async fn connect_for(
        &self,
        client: &server::TlsStream<TcpStream>,
        server: TcpStream,
    ) -> Result<client::TlsStream<TcpStream>> {
        let presented = client.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let stand_in = match self.client_ca.as_ref().zip(presented) {
            Some((authority, certificate)) => {
                let name = Summary::of_der(certificate)?.common_name;
                Some(
                    authority
                        .issue(name.as_deref().map_or_else(Profile::nameless, Profile::named))?,
                )
            }
            None => None,
        };
        tls::connect(server, &self.server_ca, stand_in.as_ref(), "h2").await
    }
}
