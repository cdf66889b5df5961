//! `etcdetcetc run`: starts the probes, the leader election and the reconcilers, and stops them again.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::access::wait_for_access;
use crate::error::Error;
use crate::runtime::Election;
use crate::settings::Settings;
use crate::telemetry::Telemetry;
use crate::{controller, telemetry};

/// Runs the operator until SIGTERM or SIGINT. It sets up logging, and blocks the calling thread.
pub fn run(settings: Settings) -> Result<(), Error> {
    telemetry::start_logging(settings.log_format);
    // For the Kubernetes client. A caller that has installed a provider keeps it.
    let _ = etcd::transport::provider().install_default();
    // The reconcilers get a runtime of their own, so that their load never delays the Lease or a probe.
    runtime(&mut Builder::new_current_thread())?.block_on(supervise(settings))
}

async fn supervise(settings: Settings) -> Result<(), Error> {
    let stop = stop_on_signal()?;
    let telemetry = Arc::new(Telemetry::new());
    telemetry::serve(settings.listen, Arc::clone(&telemetry)).await?;
    let config = kube_config().await?;
    let client = connect(config.clone())?;
    if stop.run_until_cancelled(wait_for_access(&client, &settings)).await.transpose()?.is_none() {
        return Ok(());
    }

    let namespace = settings.lease_namespace.as_deref().unwrap_or(client.default_namespace());
    let leases = kube::Api::namespaced(client.clone(), namespace);
    let mut election = settings.leader_elect.then(|| Election::new(leases, &settings));
    if let Some(election) = &mut election
        && stop.run_until_cancelled(election.acquire(&telemetry)).await.transpose()?.is_none()
    {
        return Ok(());
    }
    telemetry.set_leading();

    // The work is mostly waiting on servers, so more threads would only cost memory on a large node.
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(4);
    let workers = runtime(Builder::new_multi_thread().worker_threads(threads))?;
    let work = workers.spawn(async move {
        controller::run(connect(config)?, settings, telemetry, stop).await;
        Ok(())
    });
    let lost_lease = async {
        match &mut election {
            Some(election) => election.keep_renewing().await,
            None => std::future::pending().await,
        }
    };
    let outcome = tokio::select! {
        ended = work => ended.unwrap_or_else(|error| Err(Error(format!("the reconcilers failed: {error}")))),
        error = lost_lease => Err(error),
    };

    // Every reconciler has to be gone before another process may start its own.
    let _ = tokio::task::spawn_blocking(|| workers.shutdown_timeout(Duration::from_secs(2))).await;
    if let Some(election) = election.filter(|_| outcome.is_ok()) {
        election.release().await;
    }
    tracing::info!("Stopped");
    outcome
}

pub(super) fn runtime(builder: &mut Builder) -> Result<Runtime, Error> {
    builder.enable_all().build().map_err(|error| Error(format!("cannot start threads: {error}")))
}

pub(super) fn stop_on_signal() -> Result<CancellationToken, Error> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let mut signals =
            signal(kind).map_err(|error| Error(format!("cannot handle signals: {error}")))?;
        let stop = stop.clone();
        tokio::spawn(async move {
            signals.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}

async fn kube_config() -> Result<kube::Config, Error> {
    // A KUBECONFIG that cannot be read must not fall back on whatever cluster the pod is in.
    if let Some(path) = std::env::var_os("KUBECONFIG").filter(|path| !path.is_empty()) {
        let config = kube::Config::from_kubeconfig(&Default::default()).await;
        return config.map_err(|error| {
            // Only the first line, since the parser's message goes on to quote the file and its private keys.
            let (path, cause) = (path.display(), error.to_string());
            let cause = cause.lines().next().unwrap_or_default();
            Error(format!(
                "cannot use the kubeconfig {path}: {cause}; point KUBECONFIG at a working one"
            ))
        });
    }
    kube::Config::infer().await.map_err(|_| {
        Error("there is no usable kubeconfig at ~/.kube/config, and no pod's service account; set KUBECONFIG".to_owned())
    })
}

fn connect(config: kube::Config) -> Result<kube::Client, Error> {
    kube::Client::try_from(config)
        .map_err(|error| Error(format!("cannot use the kubeconfig: {error}")))
}
