//! Ends a client's TLS at the proxy, and opens the server's under the same name.

use std::sync::Arc;

use anyhow::Result;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig, crypto::CryptoProvider, pki_types::ServerName,
    server::WebPkiClientVerifier,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use crate::pki::{Authority, Profile, Summary, certificates};

pub(super) struct Tls {
    acceptor: TlsAcceptor,
    server_roots: Arc<RootCertStore>,
    /// The proxy lacks its clients' keys, so it has this CA issue a stand-in for each.
    client_ca: Option<Authority>,
}

impl Tls {
    /// `clients` is the bundle that client certificates must chain to, and the CA for stand-ins.
    pub fn new(server_ca: &Authority, clients: Option<(&str, &Authority)>) -> Result<Self> {
        let verifier = match clients {
            Some((trusted, _)) => {
                WebPkiClientVerifier::builder_with_provider(roots(trusted)?, ring()).build()?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let (chain, key) = server_ca.issue(Profile::loopback_server())?.der()?;
        let mut config = ServerConfig::builder_with_provider(ring())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Self {
            acceptor: Arc::new(config).into(),
            server_roots: roots(server_ca.root())?,
            client_ca: clients.map(|(_, authority)| authority.clone()),
        })
    }

    pub async fn bridge(
        &self,
        client: TcpStream,
        server: TcpStream,
    ) -> Result<(server::TlsStream<TcpStream>, client::TlsStream<TcpStream>)> {
        let client = self.acceptor.accept(client).await?;
        let presented = client
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::first);
        let builder = ClientConfig::builder_with_provider(ring())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(self.server_roots.clone());
        let mut config = match self.client_ca.as_ref().zip(presented) {
            Some((authority, certificate)) => {
                let name = Summary::of_der(certificate)?.common_name;
                let (chain, key) = authority
                    .issue(
                        name.as_deref()
                            .map_or_else(Profile::nameless, Profile::named),
                    )?
                    .der()?;
                builder.with_client_auth_cert(chain, key)?
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        let name = ServerName::from(server.peer_addr()?.ip());
        Ok((
            client,
            TlsConnector::from(Arc::new(config))
                .connect(name, server)
                .await?,
        ))
    }
}

fn roots(pem: &str) -> Result<Arc<RootCertStore>> {
    let mut store = RootCertStore::empty();
    for certificate in certificates(pem)? {
        store.add(certificate)?;
    }
    Ok(Arc::new(store))
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, and is the one provider here"
)]
fn ring() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
