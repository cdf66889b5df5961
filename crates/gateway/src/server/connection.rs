//! One client connection: its handshake, whom it belongs to, and when it has to end.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{Server, routes};
use crate::service::Caller;
use crate::tenant::{Counted, Gauge, Open};
use crate::{Result, errors};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Past this many connections that have shown no credentials, the oldest is closed.
const MAX_ANONYMOUS: usize = 2048;
/// Likewise, the calls that one of them can have open.
const MAX_ANONYMOUS_CALLS: usize = 64;
const MAX_STREAMS: u32 = 10_000;
/// What a connection can make the gateway buffer before any of it is read.
const CONNECTION_WINDOW: u32 = 512 << 10;
/// Less, so that a request that waits for memory does not stop the others.
const STREAM_WINDOW: u32 = 64 << 10;
const MAX_HEADER_BYTES: u32 = 16 << 10;
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// How long calls in flight have, once the connection is to end.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(11);

/// The connections that belong to no tenant yet, oldest first.
#[derive(Default)]
pub struct Anonymous(Mutex<(u64, BTreeMap<u64, CancellationToken>)>);

pub struct Connection {
    pub server: Arc<Server>,
    /// From the client's certificate.
    pub common_name: OnceLock<String>,
    /// Cancelled to have the client connect again. Calls in flight are finished.
    pub draining: CancellationToken,
    /// Cancelled to drop the connection at once.
    pub closed: CancellationToken,
    anonymous_calls: Gauge,
    /// The part of its window that is taken by requests which wait for memory.
    unread: Gauge,
    pub peer: Option<IpAddr>,
    /// The first caller on it.
    owner: OnceLock<(Caller, Counted)>,
    has_owner: Notify,
    number: u64,
}

impl Connection {
    fn new(server: Arc<Server>, peer: Option<IpAddr>) -> Self {
        let (closed, mut anonymous) = (CancellationToken::new(), server.anonymous.0.lock());
        anonymous.0 += 1;
        let number = anonymous.0;
        anonymous.1.insert(number, closed.clone());
        if anonymous.1.len() > MAX_ANONYMOUS {
            anonymous.1.pop_first().inspect(|(_, oldest)| oldest.cancel());
        }
        drop(anonymous);
        let (common_name, anonymous_calls, unread, owner, has_owner) = Default::default();
        let draining = server.draining.child_token();
        Self {
            server,
            common_name,
            draining,
            closed,
            anonymous_calls,
            unread,
            peer,
            owner,
            has_owner,
            number,
        }
    }

    /// Counts a call until it is known whose it is.
    pub fn admit(&self) -> Result<Counted> {
        let limit =
            if self.owner.get().is_some() { MAX_STREAMS as usize } else { MAX_ANONYMOUS_CALLS };
        self.anonymous_calls.add(1, limit).ok_or(errors::TOO_MANY_REQUESTS.into())
    }

    /// Counts a call that needs no credentials against the tenant that the connection belongs to.
    pub fn admit_without_login(&self) -> Result<Option<Counted>> {
        self.owner.get().map(|(caller, _)| caller.tenant.open(Open::Call)).transpose()
    }

    /// Lets a request wait unread, unless too many do. They would take the whole window, and then
    /// those that they wait for could never be read either.
    pub fn leave_unread(&self, length: usize) -> Option<Counted> {
        self.unread.add(length.min(STREAM_WINDOW as usize), CONNECTION_WINDOW as usize / 2)
    }

    /// Counts the connection against the tenant that uses it first.
    pub fn claim(&self, caller: &Caller) -> Result<()> {
        if self.owner.get().is_none() {
            let counted =
                caller.tenant.open(Open::Connection).inspect_err(|_| self.draining.cancel())?;
            let _ = self.owner.set((caller.duplicate(), counted));
            self.server.anonymous.0.lock().1.remove(&self.number);
            self.has_owner.notify_one();
        }
        Ok(())
    }

    /// A client shows its certificate only at the handshake. So when that is replaced, the client has
    /// to connect again, early enough to try once more if its files were not yet the new ones.
    async fn outdated(&self) {
        self.has_owner.notified().await;
        match self.owner.get().filter(|(caller, _)| caller.credential.password.is_none()) {
            Some((caller, _)) => caller.revoked(rand::random_range(0.5..0.8)).await,
            None => std::future::pending().await,
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.server.anonymous.0.lock().1.remove(&self.number);
    }
}

pub async fn serve(server: Arc<Server>, socket: TcpStream) {
    let connection = Arc::new(Connection::new(server, socket.peer_addr().ok().map(|it| it.ip())));
    connection.closed.run_until_cancelled(run(&connection, socket)).await;
    connection.closed.cancel();
}

async fn run(connection: &Arc<Connection>, socket: TcpStream) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let acceptor = TlsAcceptor::from(Arc::clone(&connection.server.tls.read()));
    let socket = timeout(HANDSHAKE_TIMEOUT, Box::pin(acceptor.accept(socket))).await.ok()?.ok()?;
    let leaf = socket.get_ref().1.peer_certificates().and_then(<[_]>::first).cloned();
    if let Some(name) =
        leaf.and_then(|der| pki::Certificate::from_der(der.into_owned()).ok()?.common_name())
    {
        connection.common_name.get_or_init(|| name);
    }

    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(None)
        .max_buf_size(STREAM_WINDOW as usize);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_INTERVAL)
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize / 10)
        .max_header_list_size(MAX_HEADER_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .initial_stream_window_size(STREAM_WINDOW);
    let shared = Arc::clone(connection);
    let service = service_fn(move |request| {
        let connection = Arc::clone(&shared);
        async move { Ok::<_, Infallible>(routes::answer(connection, request).await) }
    });
    let mut serving = pin!(builder.serve_connection(TokioIo::new(socket), service));
    tokio::select! {
        _ = &mut serving => return None,
        () = connection.draining.cancelled() => {}
        () = connection.outdated() => connection.draining.cancel(),
    }
    serving.as_mut().graceful_shutdown();
    tokio::select! {
        _ = serving => None,
        () = sleep(DRAIN_TIMEOUT) => None,
    }
}
