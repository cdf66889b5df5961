//! Checks at startup that the CRDs are installed and may be listed.

use std::collections::BTreeSet;
use std::time::Duration;

use api::{
    EtcdBackupStore, EtcdCluster, EtcdClusterDrain, EtcdGateway, EtcdMember, EtcdTenant,
    EtcdTenantImport, EtcdTenantMigration, EtcdTenantRestore,
};
use kube::api::ListParams;
use kube::core::Request;
use kube::{Client, CustomResourceExt, Resource};

use crate::error::Error;
use crate::settings::Settings;

/// Retries for a while: a replica often starts after an API server outage, and a starting API server forbids everything.
pub async fn wait_for_access(client: &Client, settings: &Settings) -> Result<(), Error> {
    let began = tokio::time::Instant::now();
    loop {
        match check_access(client, settings).await {
            Err(error) if began.elapsed() < settings.startup_grace() => tracing::warn!("{error}"),
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Fails with the fix unless every CRD is installed and may be listed.
async fn check_access(client: &Client, settings: &Settings) -> Result<(), Error> {
    const TIMEOUT: Duration = Duration::from_secs(30);
    let mut missing = BTreeSet::new();
    for (crd, path) in list_paths(settings) {
        let request = Request::new(path).list_metadata(&ListParams::default().limit(1));
        let list = async { client.request_text(request.map_err(kube::Error::BuildRequest)?).await };
        let message = match tokio::time::timeout(TIMEOUT, list).await {
            Ok(Ok(_)) => continue,
            Ok(Err(kube::Error::Api(status))) if status.code == 404 => {
                missing.insert(crd);
                continue;
            }
            Ok(Err(kube::Error::Api(status))) => format!(
                "cannot list {crd}: {}; give this account the chart's role, and check that each --namespace exists",
                status.message
            ),
            Ok(Err(error)) => format!("cannot reach the API server: {error}; check the kubeconfig"),
            Err(_) => "the API server does not answer; check the kubeconfig".to_owned(),
        };
        return Err(Error(message));
    }
    if missing.is_empty() {
        return Ok(());
    }
    Err(Error(format!(
        "these CRDs are not installed: {}; install the chart, or run `etcdetcetc crds | kubectl apply --server-side -f -`",
        Vec::from_iter(missing).join(", ")
    )))
}

/// Where the operator lists each of its kinds, with the name of the CRD.
fn list_paths(settings: &Settings) -> Vec<(&'static str, String)> {
    fn path<K: CustomResourceExt + Resource<DynamicType = ()>>(
        namespace: Option<&str>,
    ) -> (&'static str, String) {
        (K::crd_name(), K::url_path(&(), namespace))
    }
    let namespaces = settings.namespaces();
    let scopes = namespaces.iter().map(|name| Some(&**name));
    let scopes = scopes.chain(namespaces.is_empty().then_some(None));
    let kinds = [
        path::<EtcdCluster>,
        path::<EtcdMember>,
        path::<EtcdTenant>,
        path::<EtcdBackupStore>,
        path::<EtcdTenantRestore>,
        path::<EtcdGateway>,
    ];
    let paths = scopes.flat_map(|scope| kinds.map(|path| path(scope)));
    paths
        .chain([
            path::<EtcdTenantMigration>(None),
            path::<EtcdClusterDrain>(None),
            path::<EtcdTenantImport>(None),
        ])
        .collect()
}
