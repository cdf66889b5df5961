//! Carries etcdctl's connections from a private Unix socket to etcd, and adds the tenant's TLS.
//!
//! etcdctl would need the key in a file, and cannot check a server's name through a port-forward.
//! The socket has TLS too, since etcd ignores a certificate on a call whose scheme is `http`.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tempfile::TempDir;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};

const SOCKET: &str = "etcd";

pub struct Upstream {
    address: String,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

impl Upstream {
    /// With a `ca`, the server at `address` has to have a certificate for `host`. All are PEM.
    pub fn new(
        address: String,
        host: &str,
        ca: Option<&[u8]>,
        identity: Option<(&[u8], &[u8])>,
    ) -> Result<Self> {
        let Some(ca) = ca else { return Ok(Self { address, tls: None }) };
        let certificates = |pem| {
            CertificateDer::pem_slice_iter(pem)
                .collect::<Result<Vec<_>, _>>()
                .ok()
                .context("the Secret has an unreadable certificate")
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(ca)?);
        let builder = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let mut config = match identity {
            Some((chain, key)) => {
                let key = PrivateKeyDer::from_pem_slice(key)
                    .ok()
                    .context("the Secret has an unreadable key")?;
                builder.with_client_auth_cert(certificates(chain)?, key)?
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Self { address, tls: Some((Arc::new(config).into(), host.to_owned().try_into()?)) })
    }
}

pub struct Relay {
    folder: TempDir,
    listener: UnixListener,
    acceptor: TlsAcceptor,
    upstream: Upstream,
}

impl Relay {
    pub fn bind(upstream: Upstream) -> Result<Self> {
        let folder =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()?;
        let own = rcgen::generate_simple_self_signed([SOCKET.to_owned()])?;
        let key = PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![own.cert.into()], key)?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Self {
            listener: UnixListener::bind(folder.path().join(SOCKET))?,
            folder,
            acceptor: Arc::new(config).into(),
            upstream,
        })
    }

    pub fn endpoint(&self) -> String {
        format!("unixs://{}", self.folder.path().join(SOCKET).display())
    }

    /// It ends if the server cannot be reached or trusted. etcdctl would only time out.
    pub async fn serve(&self) -> anyhow::Error {
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept() => match accepted {
                    Ok((client, _)) => connections.push(self.carry(client)),
                    Err(error) => return error.into(),
                },
                Some(Err(error)) = connections.next() => return error.context(format!("cannot connect to {}", self.upstream.address)),
            }
        }
    }

    async fn carry(&self, client: UnixStream) -> Result<()> {
        let Ok(mut client) = self.acceptor.accept(client).await else { return Ok(()) };
        let mut server = TcpStream::connect(&self.upstream.address).await?;
        server.set_nodelay(true)?;
        let _ = match &self.upstream.tls {
            Some((connector, name)) => {
                copy_bidirectional(&mut client, &mut connector.connect(name.clone(), server).await?)
                    .await
            }
            None => copy_bidirectional(&mut client, &mut server).await,
        };
        Ok(())
    }
}
