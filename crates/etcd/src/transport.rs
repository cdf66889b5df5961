//! Opens TCP and TLS connections, and diagnoses why they fail.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use pki::{Bundle, Identity};
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{AlertDescription, ClientConfig};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tonic::transport::Channel;

use super::verifier::{self, Verifier};
use super::{Endpoint, Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Well above etcd's `--grpc-keepalive-min-time`. etcd disconnects clients that ping more often.
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// The HTTP/2 preface and an empty SETTINGS frame, which every gRPC server answers.
const GRPC_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// The CAs that a client trusts, and its certificate if it has one.
#[derive(Clone, Debug, PartialEq)]
pub struct Tls {
    pub trust: Bundle,
    pub identity: Option<Identity>,
}

impl Tls {
    pub fn presenting(&self, identity: Option<&Identity>) -> Self {
        Self { trust: self.trust.clone(), identity: identity.cloned() }
    }

    pub fn config(&self, protocol: &[u8]) -> Result<Arc<ClientConfig>> {
        config(Verifier::trusting(&self.trust), self.identity.as_ref(), protocol)
    }
}

pub fn provider() -> rustls::crypto::CryptoProvider {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    // The default prefers P-384 to X25519, which costs several times the rest of a handshake.
    provider.kx_groups.sort_by_key(|group| group.name() == rustls::NamedGroup::secp384r1);
    provider
}

fn config(
    verifier: Arc<Verifier>,
    identity: Option<&Identity>,
    protocol: &[u8],
) -> Result<Arc<ClientConfig>> {
    let builder = ClientConfig::builder_with_provider(Arc::new(provider()))
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::Tls(error.to_string()))?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    let mut config = match identity {
        Some(identity) => builder
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity.for_handshake()))),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![protocol.to_vec()];
    // A resumed session would hide a certificate that no longer works.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

pub async fn dial(
    endpoint: &Endpoint,
    tls: Option<Arc<ClientConfig>>,
) -> io::Result<Box<dyn Socket>> {
    let connect = async {
        let tcp = TcpStream::connect((endpoint.host(), endpoint.port())).await?;
        tcp.set_nodelay(true)?;
        let Some(config) = tls else { return Ok(Box::new(tcp) as Box<dyn Socket>) };
        let name = ServerName::try_from(endpoint.host().to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(TlsConnector::from(config).connect(name, tcp).await?) as Box<dyn Socket>)
    };
    timeout(CONNECT_TIMEOUT, connect).await?
}

/// A channel that connects on first use, and again after each loss.
pub(super) fn channel(endpoint: &Endpoint, tls: Option<&Tls>) -> Result<Channel> {
    let config = tls.map(|tls| tls.config(b"h2")).transpose()?;
    let endpoint = endpoint.clone();
    // Always `http`, since the connector below does the TLS and tonic must not.
    let builder = Channel::from_shared(format!("http://{}", endpoint.authority()))
        .map_err(|error| Error::Unreachable(error.to_string()))?
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_INTERVAL);
    Ok(builder.connect_with_connector_lazy(tower::service_fn(move |_| {
        let (endpoint, config) = (endpoint.clone(), config.clone());
        async move { dial(&endpoint, config).await.map(TokioIo::new) }
    })))
}

/// Sends `request` on a new connection, and returns the first `N` bytes of the reply.
/// It uses TLS if there is a `verifier`.
///
/// In TLS 1.3 a refused client certificate shows only at the first read.
pub(super) async fn probe<const N: usize>(
    endpoint: &Endpoint,
    verifier: Option<Arc<Verifier>>,
    identity: Option<&Identity>,
    protocol: &[u8],
    request: &[u8],
) -> Result<[u8; N]> {
    let tls = verifier.clone().map(|verifier| config(verifier, identity, protocol)).transpose()?;
    let exchange = async {
        let mut socket = dial(endpoint, tls).await?;
        // If the server has hung up already, its alert says more than the failed write.
        let _ = socket.write_all(request).await;
        let mut answer = [0; N];
        timeout(CONNECT_TIMEOUT, socket.read_exact(&mut answer)).await??;
        Ok(answer)
    };
    exchange.await.map_err(|error: io::Error| {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(tls) => explain_tls(tls, verifier.is_some_and(|it| it.first_seen.get().is_some())),
            None => explain(&error, endpoint),
        }
    })
}

/// Checks, on a connection of its own, that a gRPC server answers and accepts this client.
pub async fn check(endpoint: &Endpoint, tls: Option<&Tls>) -> Result<()> {
    let verifier = tls.map(|tls| Verifier::trusting(&tls.trust));
    check_with(endpoint, verifier, tls.and_then(|tls| tls.identity.as_ref())).await
}

/// Like [`check`], for a caller that then reads the server's certificate from `verifier`.
pub(super) async fn check_with(
    endpoint: &Endpoint,
    verifier: Option<Arc<Verifier>>,
    identity: Option<&Identity>,
) -> Result<()> {
    const SETTINGS_FRAME: u8 = 4;
    match probe(endpoint, verifier, identity, b"h2", GRPC_PREFACE).await {
        Ok([_, _, _, SETTINGS_FRAME]) => Ok(()),
        Ok(_) => Err(Error::Unreachable(
            "what answers is not etcd's client port; check the scheme and the port".to_owned(),
        )),
        // Older etcds send the same alert for a missing certificate as for a bad one.
        Err(Error::CertificateRefused(_)) if identity.is_none() => Err(Error::CertificateRequired),
        Err(error) => Err(error),
    }
}

fn explain(error: &io::Error, endpoint: &Endpoint) -> Error {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset, TimedOut, UnexpectedEof};
    Error::Unreachable(match error.kind() {
        TimedOut => return Error::TimedOut,
        ConnectionRefused => "connection refused".to_owned(),
        ConnectionReset | UnexpectedEof if endpoint.tls => {
            "the connection was closed at once; if this etcd has no TLS, use http://".to_owned()
        }
        ConnectionReset | UnexpectedEof => {
            "the connection was closed at once; if this etcd has TLS, use https:// and add ca.crt"
                .to_owned()
        }
        _ => error.to_string(),
    })
}

fn explain_tls(error: &rustls::Error, has_seen_certificate: bool) -> Error {
    use AlertDescription::*;
    use rustls::Error::{AlertReceived, InvalidMessage};
    Error::Tls(match (error, verifier::cause_of(error)) {
        (_, Some(pki::Error::Untrusted)) => {
            "the server's certificate is not signed by a CA in ca.crt; put the server's CA there, \
             with any intermediate that the server does not send"
                .to_owned()
        }
        (_, Some(pki::Error::MissingName(name))) => format!(
            "the server's certificate is not valid for the name {name}; use a name that it lists in spec.endpoints, or reissue it"
        ),
        (_, Some(cause)) => format!("the server's certificate {cause}"),
        (AlertReceived(alert), _) if !has_seen_certificate => format!(
            "the server ends the handshake before it shows a certificate (TLS alert {alert:?}); \
             check that it can read its certificate and key, and that --cipher-suites has one with ECDHE, and GCM or CHACHA20"
        ),
        (
            AlertReceived(
                alert @ (BadCertificate | UnknownCA | CertificateExpired | CertificateRequired
                | DecryptError | HandshakeFailure),
            ),
            _,
        ) => return Error::CertificateRefused(format!("TLS alert {alert:?}")),
        (InvalidMessage(_), _) => "the server does not speak TLS; use http://".to_owned(),
        (other, _) => format!("{other}; check ca.crt and the server's certificate"),
    })
}
