//! The reconcilers, and the watches that feed them.

mod cluster;
mod context;
mod managed;
mod metrics;
mod migration;
mod output;
mod runtime;
mod secret;
mod tenant;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::ListParams;
use kube::core::{PartialObjectMeta, Request};
use kube::{Api, Client};
use tokio_util::sync::CancellationToken;

use self::context::Context;
use self::runtime::Watches;
use crate::telemetry::Telemetry;
use crate::{Error, Settings, api};

/// How long a stop waits for cutovers: well within a pod's grace period.
const LAST_CUTOVERS: Duration = Duration::from_secs(10);

/// Runs every reconciler until `stop`. Their tasks end with the runtime, at any write.
pub async fn run(
    client: Client,
    settings: Settings,
    telemetry: Arc<Telemetry>,
    stop: CancellationToken,
) {
    let context = Arc::new(Context::new(client, settings, telemetry));
    let mut watches = Watches::new(&context);
    watches.reconcile::<cluster::Reconciler>(context.served());
    watches.reconcile::<tenant::Reconciler>(context.served());
    watches.reconcile::<migration::Reconciler>(vec![Api::all(context.kube.client())]);
    watches.announce::<Secret>(context.served());
    watches.announce::<ConfigMap>(context.served());
    managed::watch(&mut watches, &context);
    if stop.run_until_cancelled(watches.listed()).await.is_none() {
        return;
    }
    context
        .telemetry
        .collect(metrics::Objects(Arc::clone(&context), tokio::runtime::Handle::current()));
    context.telemetry.set_ready(true);
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "Reconciling");
    stop.cancelled().await;
    let _ = tokio::time::timeout(LAST_CUTOVERS, context.traffic.halt()).await;
}

/// Fails, with the mend, unless every kind is installed and may be listed.
pub async fn check_access(client: &Client, settings: &Settings) -> Result<(), Error> {
    const PATIENCE: Duration = Duration::from_secs(30);
    let mut missing = BTreeSet::new();
    for (crd, path) in
        api::definitions().iter().flat_map(|definition| list_paths(definition, settings))
    {
        let request = Request::new(path);
        let list = async {
            let request = request
                .list_metadata(&ListParams::default().limit(1))
                .map_err(kube::Error::BuildRequest)?;
            client.request_text(request).await
        };
        match tokio::time::timeout(PATIENCE, list).await {
            Ok(Ok(_)) => {}
            Ok(Err(kube::Error::Api(status))) if status.code == 404 => drop(missing.insert(crd)),
            Ok(Err(kube::Error::Api(status))) => {
                return Err(Error(format!(
                    "cannot list {crd}: {}; give this account the chart's role, and check that each --namespace exists",
                    status.message
                )));
            }
            Ok(Err(error)) => {
                return Err(Error(format!(
                    "cannot reach the API server: {error}; check the kubeconfig"
                )));
            }
            Err(_) => {
                return Err(Error(
                    "the API server does not answer; check the kubeconfig".to_owned(),
                ));
            }
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    Err(Error(format!(
        "these CRDs are not installed: {}; install the chart, or run `etcdetcetc crds | kubectl apply --server-side -f -`",
        Vec::from_iter(missing).join(", ")
    )))
}

/// Where the operator lists a kind, each with the name of its CRD.
fn list_paths(definition: &CustomResourceDefinition, settings: &Settings) -> Vec<(String, String)> {
    let (group, plural) = (&definition.spec.group, &definition.spec.names.plural);
    let namespaces =
        settings.namespaces().into_iter().filter(|_| definition.spec.scope == "Namespaced");
    let mut scopes: Vec<String> = namespaces.map(|name| format!("/namespaces/{name}")).collect();
    if scopes.is_empty() {
        scopes.push(String::new());
    }
    scopes
        .iter()
        .map(|scope| {
            (format!("{plural}.{group}"), format!("/apis/{group}/v1alpha1{scope}/{plural}"))
        })
        .collect()
}

/// The metadata of one kind, in each namespace that is served.
type MetadataApis<K> = Vec<Api<PartialObjectMeta<K>>>;
