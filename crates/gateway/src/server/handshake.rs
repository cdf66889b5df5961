//! Sets up TLS and HTTP on a client's socket, and serves it until it ends.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures::FutureExt;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::connection::{CONNECTION_WINDOW, Connection, MAX_STREAMS, STREAM_WINDOW};
use super::{Server, routes};
use crate::batching::{self, Batch, Batching};

type Tls = tokio_rustls::server::TlsStream<TcpStream>;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: u32 = 16 << 10;
const PING_INTERVAL: Duration = Duration::from_secs(30);
/// How long calls in flight have, once the connection is to end.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(11);

pub async fn serve(server: Arc<Server>, socket: TcpStream) {
    let connection = Arc::new(Connection::new(server, socket.peer_addr().ok().map(|it| it.ip())));
    tokio::select! {
        biased;
        () = connection.closed.cancelled() => {}
        _ = run(&connection, socket) => connection.closed.cancel(),
    }
}

/// What is large and short-lived is boxed, since this future lasts as long as the connection.
async fn run(connection: &Arc<Connection>, socket: TcpStream) -> Option<()> {
    let (socket, batch) = Box::pin(accept(connection, socket)).await?;
    let shared = Arc::clone(connection);
    let service = service_fn(move |request| {
        Box::pin(routes::answer(Arc::clone(&shared), request).map(Ok::<_, Infallible>))
    });
    let mut serving = Box::pin(HTTP.serve_connection(TokioIo::new(socket), service));
    tokio::select! {
        _ = batch.send_after(&mut serving) => return None,
        () = connection.draining.cancelled() => {}
        () = connection.outdated() => connection.draining.cancel(),
    }
    serving.as_mut().graceful_shutdown();
    timeout(DRAIN_TIMEOUT, batch.send_after(serving)).await.ok().map(drop)
}

async fn accept(connection: &Connection, socket: TcpStream) -> Option<(Batching<Tls>, Batch<Tls>)> {
    socket.set_nodelay(true).ok()?;
    let acceptor = TlsAcceptor::from(Arc::clone(&connection.server.tls.read()));
    let socket = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await.ok()?.ok()?;
    let leaf = socket.get_ref().1.peer_certificates().and_then(<[_]>::first).cloned();
    if let Some(name) =
        leaf.and_then(|der| pki::Certificate::from_der(der.into_owned()).ok()?.common_name())
    {
        connection.common_name.get_or_init(|| name);
    }
    Some(batching::new(socket))
}

static HTTP: LazyLock<Builder<TokioExecutor>> = LazyLock::new(|| {
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(None)
        .max_buf_size(STREAM_WINDOW as usize);
    builder
        .http2()
        .timer(TokioTimer::new())
        .auto_date_header(false)
        .keep_alive_interval(PING_INTERVAL)
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize / 10)
        .max_header_list_size(MAX_HEADER_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .initial_stream_window_size(STREAM_WINDOW);
    builder
});
