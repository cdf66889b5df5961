//! `etcdetcetc gateway`: one replica of a gateway.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use tokio::runtime::Builder;

use super::run::{runtime, stop_on_signal};
use crate::error::Error;
use crate::settings::{LogFormat, address};
use crate::telemetry;

/// The flags of `etcdetcetc gateway`. Parse them with `clap`.
#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct GatewayArguments {
    /// The folder that the gateway's Secret is mounted at
    #[arg(long, value_name = "DIR")]
    config: PathBuf,

    /// Where to serve clients
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:2379", value_parser = address)]
    listen: SocketAddr,

    /// Where to serve /healthz, /readyz, /metrics and /status
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:8080", value_parser = address)]
    metrics_listen: SocketAddr,

    /// How long to go on taking connections after SIGTERM, until the Service has dropped this replica
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = api::parse_duration)]
    shutdown_delay: Duration,

    /// How to write logs; RUST_LOG sets their level
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: LogFormat,
}

/// Serves until SIGTERM or SIGINT. It sets up logging, and blocks the calling thread.
pub fn gateway(arguments: GatewayArguments) -> Result<(), Error> {
    let GatewayArguments { config, listen, metrics_listen, shutdown_delay, log_format } = arguments;
    telemetry::start_logging(log_format);
    let options =
        gateway::Options { config, listen, status_listen: metrics_listen, shutdown_delay };
    // Handing a call from thread to thread costs more than serving it, so a gateway scales by replicas.
    // The other threads only encode and decode large messages.
    runtime(Builder::new_current_thread().max_blocking_threads(4))?.block_on(async {
        gateway::serve(options, stop_on_signal()?).await.map_err(|error| Error(error.to_string()))
    })
}
