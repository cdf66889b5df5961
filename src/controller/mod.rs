//! The reconcilers, and the watches that feed them.

mod backup_store;
mod cluster;
mod drain;
mod gateway;
mod import;
mod metrics;
mod migration;
mod restore;
mod tenant;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Client};
use tokio_util::sync::CancellationToken;

use crate::context::Context;
use crate::runtime::{Services, Watches};
use crate::settings::Settings;
use crate::telemetry::Telemetry;

/// How long shutdown waits for running cutovers. It is well within a pod's grace period.
const CUTOVER_GRACE: Duration = Duration::from_secs(10);

/// Runs every reconciler until `stop`. Their tasks then end with the Tokio runtime, at whatever point they are.
pub async fn run(
    client: Client,
    settings: Settings,
    telemetry: Arc<Telemetry>,
    stop: CancellationToken,
) {
    let context = Arc::new(Context::new(Services::new(client, settings, telemetry)));
    let mut watches = Watches::new(&context);
    let queue = Arc::<migration::MigrationQueue>::default();
    let shared = Arc::clone(&queue);
    watches.reconcile(context.served(), cluster::ClusterReconciler::new);
    watches.reconcile(context.served(), |context, _| tenant::TenantReconciler::new(context));
    watches.reconcile(vec![Api::all(context.kube.client())], move |_, _| {
        migration::MigrationReconciler::new(&shared)
    });
    watches
        .reconcile(vec![Api::all(context.kube.client())], |_, _| drain::DrainReconciler::default());
    watches.reconcile(vec![Api::all(context.kube.client())], |_, _| {
        import::ImportReconciler::default()
    });
    watches.reconcile(context.served(), backup_store::BackupStoreReconciler::new);
    watches.reconcile(context.served(), |_, _| restore::RestoreReconciler::default());
    watches.reconcile(context.served(), gateway::GatewayReconciler::new);
    gateway::watch(&mut watches, &context);
    watches.announce::<Secret>(context.served());
    watches.announce::<ConfigMap>(context.served());
    cluster::watch_members(&mut watches, &context);
    let start = async {
        watches.start().await;
        let objects = metrics::Objects(Arc::clone(&context), tokio::runtime::Handle::current());
        context.telemetry.collect(objects);
        tracing::info!(version = env!("CARGO_PKG_VERSION"), "Reconciling");
        watches.listed().await;
        context.telemetry.set_ready(true);
    };
    stop.run_until_cancelled(futures::future::join(start, context.telemetry.liveness.beat())).await;
    let _ = tokio::time::timeout(CUTOVER_GRACE, queue.halt()).await;
}
