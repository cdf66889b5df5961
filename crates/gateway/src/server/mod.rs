//! The listeners of a replica, the reloading of its configuration, and its orderly stop.

mod collector;
mod connection;
mod handshake;
mod incoming;
mod outgoing;
mod probes;
mod routes;
mod streams;
mod tls;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use tokio::net::{TcpListener, TcpSocket};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::connection::Anonymous;
use crate::directory::Directory;
use crate::{CONFIG_FILE, Config};

const RELOAD_INTERVAL: Duration = Duration::from_millis(250);
/// How long calls in flight get to finish. It is above the timeout of a write.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(12);
const BACKLOG: u32 = 4096;

pub struct Options {
    /// The folder with [`CONFIG_FILE`].
    pub config: PathBuf,
    pub listen: SocketAddr,
    /// For probes and metrics.
    pub status_listen: SocketAddr,
    /// How long to go on taking connections after the stop, until the Service has dropped this replica.
    pub shutdown_delay: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error("cannot use {0}: {1}")]
    Config(PathBuf, String),
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, std::io::Error),
}

struct Server {
    directory: Arc<Directory>,
    tls: RwLock<Arc<rustls::ServerConfig>>,
    anonymous: Anonymous,
    /// Cancelled when clients should move to another replica.
    draining: CancellationToken,
}

/// Serves until `stop`, and then lets the clients move on.
pub async fn serve(options: Options, stop: CancellationToken) -> Result<(), ServeError> {
    let path = options.config.join(CONFIG_FILE);
    let unusable =
        |cause: &dyn std::error::Error| ServeError::Config(path.clone(), cause.to_string());
    let text = std::fs::read(&path).map_err(|it| unusable(&it))?;
    let config = Config::parse(&text).map_err(|it| unusable(&it))?;
    let server = Arc::new(Server {
        tls: RwLock::new(tls::config(&config).map_err(|it| unusable(&it))?),
        directory: Arc::new(Directory::new(&config).map_err(|it| unusable(&it))?),
        anonymous: Anonymous::default(),
        draining: CancellationToken::new(),
    });
    let (listener, status_listener) = (bind(options.listen)?, bind(options.status_listen)?);
    tracing::info!(address = %options.listen, "Listening");
    probes::serve(status_listener, Arc::clone(&server.directory), stop.clone());

    let connections = TaskTracker::new();
    tokio::select! {
        () = accept(&server, listener, &connections) => {}
        () = reload(&server, &path, text) => {}
        () = async { stop.cancelled().await; sleep(options.shutdown_delay).await } => {}
    }
    server.draining.cancel();
    connections.close();
    let _ = timeout(DRAIN_TIMEOUT, connections.wait()).await;
    tracing::info!("Stopped");
    Ok(())
}

fn bind(address: SocketAddr) -> Result<TcpListener, ServeError> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|error| ServeError::Listen(address, error))
}

async fn accept(server: &Arc<Server>, mut listener: TcpListener, connections: &TaskTracker) {
    loop {
        // It waits out a lack of file descriptors.
        let (socket, _) = axum::serve::Listener::accept(&mut listener).await;
        connections.spawn(handshake::serve(Arc::clone(server), socket));
    }
}

/// A configuration that cannot be used leaves the last one in force.
async fn reload(server: &Server, path: &Path, mut known: Vec<u8>) {
    loop {
        sleep(RELOAD_INTERVAL).await;
        let Some(text) = tokio::fs::read(path).await.ok().filter(|text| *text != known) else {
            continue;
        };
        let applied = Config::parse(&text).and_then(|config| {
            *server.tls.write() = tls::config(&config)?;
            server.directory.configure(&config)
        });
        match applied {
            Ok(()) => tracing::info!("Loaded a new configuration"),
            Err(error) => tracing::warn!(%error, "Ignoring a new configuration"),
        }
        known = text;
    }
}
