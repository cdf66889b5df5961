//! Sits before the S3 server, counts what passes, and fails as object stores do.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use http::{
    Method, Request, Response,
    header::{AUTHORIZATION, CONTENT_TYPE, HOST, IF_NONE_MATCH},
    request::Parts,
};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{
    body::{Bytes, Incoming},
    client, server,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use object_store::{
    aws::{AmazonS3, AwsAuthorizer, AwsCredential},
    client::{HttpRequest, HttpRequestBody},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::{AbortHandle, JoinSet},
};
use tokio_rustls::TlsAcceptor;

use super::{REGION, S3, USERS, impatient_client};
use crate::{
    Faults, Port, eventually,
    pki::{Authority, Profile},
    tls,
};

type Body = UnsyncBoxBody<Bytes, hyper::Error>;

/// How the store misbehaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum S3Fault {
    None,
    /// Closes every connection, and each new one.
    Down,
    /// Delays each request.
    Slow(Duration),
    /// Holds each request. If its client still waits, it then meets the next fault that is set.
    Stalled,
    /// Answers each PUT with 507, as MinIO does on a full disk.
    Full,
    /// Answers each request with 403.
    Denied,
    /// Strips `If-None-Match`, so that a conditional write overwrites.
    IgnoresConditions,
    /// Answers each delete, single or bulk, with 403.
    DenyDeletes,
}

/// A proxy before the S3 server. It runs on the current runtime until it is dropped.
pub struct S3Proxy {
    url: String,
    ca: Option<String>,
    relay: Arc<Relay>,
    task: AbortHandle,
    _port: Port,
}

struct Relay {
    server: SocketAddr,
    tls: Option<TlsAcceptor>,
    fault: watch::Sender<S3Fault>,
    counter: Faults,
    bytes_read: AtomicU64,
}

impl S3 {
    pub async fn proxy(&self) -> Result<S3Proxy> {
        S3Proxy::start(self, None).await
    }

    /// Serves HTTPS, with a certificate for `127.0.0.1` from `authority`.
    pub async fn tls_proxy(&self, authority: &Authority) -> Result<S3Proxy> {
        S3Proxy::start(self, Some(authority)).await
    }
}

impl S3Proxy {
    async fn start(s3: &S3, authority: Option<&Authority>) -> Result<Self> {
        let port = Port::reserve()?;
        // A child that another thread is starting can hold the reservation's trial socket for a moment.
        let listener =
            eventually("the proxy's port", async || Ok(TcpListener::bind(port.address()).await?))
                .await?;
        let relay = Arc::new(Relay {
            server: s3.port.address(),
            tls: authority.map(http1_acceptor).transpose()?,
            fault: watch::Sender::new(S3Fault::None),
            counter: Faults::new(),
            bytes_read: AtomicU64::new(0),
        });
        Ok(Self {
            url: port.url(if authority.is_some() { "https" } else { "http" }),
            ca: authority.map(|authority| authority.root().to_owned()),
            task: tokio::spawn(relay.clone().accept(listener)).abort_handle(),
            relay,
            _port: port,
        })
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Like [`S3::client`], but through this proxy, and without retries that would hide a fault.
    pub fn client(&self) -> Result<AmazonS3> {
        impatient_client(&self.url, self.ca.as_deref())
    }

    pub fn set(&self, fault: S3Fault) {
        self.relay.fault.send_replace(fault);
    }

    /// The writes that the server carried out, such as `PUT /backups/a` or `POST /backups?delete`.
    pub fn writes(&self) -> Vec<String> {
        self.relay.counter.writes()
    }

    /// The size of the bodies of all replies to GETs, listings included.
    pub fn bytes_read(&self) -> u64 {
        self.relay.bytes_read.load(Relaxed)
    }

    /// Sets the counts to zero, and lifts any fault or strike.
    pub fn reset(&self) {
        self.relay.counter.reset();
        self.relay.bytes_read.store(0, Relaxed);
        self.set(S3Fault::None);
    }

    /// Sets the counts to zero. Once the server has carried out write number `n`, counting from
    /// one, runs `strike` and drops the reply. `strike` must call nothing here but [`Self::set`].
    pub fn after_write(&self, n: usize, strike: impl FnOnce() + Send + 'static) {
        self.relay.counter.arm_with(move |writes| writes.len() == n, strike);
        self.relay.bytes_read.store(0, Relaxed);
    }

    /// The write at which [`Self::after_write`] struck, if it has.
    pub fn struck(&self) -> Option<String> {
        self.relay.counter.struck()
    }
}

impl Drop for S3Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Relay {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        while let Ok((stream, _)) = listener.accept().await {
            while connections.try_join_next().is_some() {}
            let (relay, mut fault) = (self.clone(), self.fault.subscribe());
            connections.spawn(async move {
                // The client sees any failure as a closed connection.
                tokio::select! {
                    biased;
                    _ = fault.wait_for(|fault| *fault == S3Fault::Down) => {}
                    _ = relay.serve(stream) => {}
                }
            });
        }
    }

    async fn serve(self: Arc<Self>, client: TcpStream) -> Result<()> {
        client.set_nodelay(true)?;
        match self.tls.clone() {
            Some(tls) => self.serve_http(tls.accept(client).await?).await,
            None => self.serve_http(client).await,
        }
    }

    async fn serve_http(
        self: Arc<Self>,
        client: impl AsyncRead + AsyncWrite + Unpin,
    ) -> Result<()> {
        let service = service_fn(move |request| self.clone().forward(request));
        let builder = server::conn::http1::Builder::new();
        Ok(builder.serve_connection(TokioIo::new(client), service).await?)
    }

    /// An error here closes the client's connection, so that it gets no reply.
    async fn forward(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>> {
        let (mut head, body) = request.into_parts();
        // A client that is still sending would see a refusal as a broken connection.
        let body = body.collect().await?.to_bytes();

        let fault = *self.fault.subscribe().wait_for(|fault| *fault != S3Fault::Stalled).await?;
        let denied = || refusal(403, "AccessDenied", "Access Denied.");
        match fault {
            S3Fault::Down => bail!("the store is down"),
            S3Fault::Slow(delay) => tokio::time::sleep(delay).await,
            S3Fault::Full if head.method == Method::PUT => {
                let message = "Storage backend has reached its minimum free drive threshold.";
                return refusal(507, "XMinioStorageFull", message);
            }
            S3Fault::Denied => return denied(),
            S3Fault::DenyDeletes if is_delete(&head) => return denied(),
            S3Fault::IgnoresConditions if head.headers.contains_key(IF_NONE_MATCH) => {
                head.headers.remove(IF_NONE_MATCH);
                sign_again(&mut head)?;
            }
            _ => {}
        }

        let (method, call) = (head.method.clone(), format!("{} {}", head.method, head.uri));
        let server = TcpStream::connect(self.server).await?;
        server.set_nodelay(true)?;
        let (mut sender, connection) = client::conn::http1::handshake(TokioIo::new(server)).await?;
        tokio::spawn(connection);
        let response = sender.send_request(Request::from_parts(head, Full::new(body))).await?;

        if method.is_safe() {
            return Ok(response.map(|body| {
                body.map_frame(move |frame| {
                    let size = frame.data_ref().map_or(0, Bytes::len);
                    self.bytes_read.fetch_add(size as u64, Relaxed);
                    frame
                })
                .boxed_unsync()
            }));
        }
        // Only the whole reply shows that the server is done with the write.
        let (head, body) = response.into_parts();
        let body = body.collect().await?.to_bytes();
        if head.status.is_success() {
            ensure!(self.counter.count_write(call), "swallowed the reply");
        }
        Ok(Response::from_parts(head, full(body)))
    }
}

fn http1_acceptor(authority: &Authority) -> Result<TlsAcceptor> {
    let both = tls::acceptor(&authority.issue(Profile::loopback_server())?, None)?;
    let mut config = both.config().as_ref().clone();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

fn is_delete(head: &Parts) -> bool {
    let mut parameters = head.uri.query().unwrap_or_default().split('&');
    head.method == Method::DELETE || parameters.any(|name| matches!(name, "delete" | "delete="))
}

/// The client's signature covers its headers, so a change needs a new one, as the same user.
fn sign_again(head: &mut Parts) -> Result<()> {
    let old = head.headers.remove(AUTHORIZATION).context("the request has no signature")?;
    let old = old.to_str()?;
    let user = USERS.iter().find(|user| old.contains(&format!("Credential={}/", user.key_id)));
    let user = user.context("the request is by an unknown user")?;
    let keys = AwsCredential {
        key_id: user.key_id.into(),
        secret_key: user.secret_key.into(),
        token: None,
    };
    let host = head.headers.remove(HOST).context("the request names no host")?;
    let mut copy = HttpRequest::from_parts(head.clone(), HttpRequestBody::empty());
    *copy.uri_mut() = format!("http://{}{}", host.to_str()?, head.uri).parse()?;
    let signer = AwsAuthorizer::new(&keys, "s3", REGION).with_sign_payload(false);
    signer.try_authorize(&mut copy, None)?;
    head.headers = copy.into_parts().0.headers;
    head.headers.insert(HOST, host);
    Ok(())
}

/// A failure in the form that S3 gives one.
fn refusal(status: u16, code: &str, message: &str) -> Result<Response<Body>> {
    let xml = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
         <Error><Code>{code}</Code><Message>{message}</Message></Error>"
    );
    Ok(Response::builder()
        .status(status)
        .header(CONTENT_TYPE, "application/xml")
        .body(full(xml))?)
}

fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}
