//! Applies the manifests in `dev/examples`.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::{Etcd, Kube, kube::secret};

const CLUSTER: &str = include_str!("../examples/cluster.yaml");
const TENANTS: &str = include_str!("../examples/tenants.yaml");
const MIGRATION: &str = include_str!("../examples/migration.yaml");
const RESTORE: &str = include_str!("../examples/restore.yaml");
const GATEWAY_TENANTS: &str = include_str!("../examples/gateway-tenants.yaml");
const CONTROL_PLANE: &str = include_str!("../examples/control-plane.yaml");
const EXAMPLE_REVISION: &str = "revision: 1234";
const API_VERSION: &str = "etcdetcetc.io/v1alpha1";
const EXAMPLE_ENDPOINTS: &str = r#"["https://etcd.example.com:2379"]"#;

/// The namespaces that the examples make.
pub const NAMESPACES: [&str; 3] = ["etcd-system", "team-a", "team-b"];

/// Applies the examples, pointed at `etcd`, and the Secret that they leave to the reader.
/// Returns what `kubectl apply` printed.
pub async fn apply(kube: &Kube, etcd: &Etcd) -> Result<String> {
    apply_on(kube, &format!("{CLUSTER}---\n{TENANTS}"), "hub-root", etcd).await
}

/// Like [`apply`], for the example that moves a tenant to `spare`.
pub async fn apply_migration(kube: &Kube, spare: &Etcd) -> Result<String> {
    apply_on(kube, MIGRATION, "spare-root", spare).await
}

/// Has the example cluster backed up to `folder`, and waits for its first base.
pub async fn back_up(kube: &Kube, folder: &Path) -> Result<()> {
    let store = json!({
        "apiVersion": API_VERSION,
        "kind": "EtcdBackupStore",
        "metadata": {"namespace": "etcd-system", "name": "vault"},
        "spec": {"url": format!("file://{}", folder.display())},
    });
    kube.apply(store).await?;
    let hub = kube.object(API_VERSION, "EtcdCluster", "etcd-system", "hub");
    hub.patch_spec(json!({"backup": {"storeRef": {"name": "vault"}}})).await?;
    hub.wait_condition("BackedUp", "True").await.map(drop)
}

/// Applies the example that restores a tenant, to `revision`. Returns what `kubectl apply` printed.
pub async fn apply_restore(kube: &Kube, revision: i64) -> Result<String> {
    ensure!(RESTORE.contains(EXAMPLE_REVISION), "the example must have `{EXAMPLE_REVISION}`");
    kube.apply_yaml(&RESTORE.replace(EXAMPLE_REVISION, &format!("revision: {revision}"))).await
}

/// Has the example cluster name the gateway `main`, and applies a tenant for each team.
pub async fn apply_gateway_tenants(kube: &Kube) -> Result<String> {
    let hub = kube.object(API_VERSION, "EtcdCluster", "etcd-system", "hub");
    hub.patch_spec(json!({"gatewayRef": {"name": "main"}})).await?;
    kube.apply_yaml(GATEWAY_TENANTS).await
}

/// Applies the tenant `control-plane`, and has `spare` name the gateway too.
pub async fn apply_control_plane(kube: &Kube) -> Result<String> {
    let spare = kube.object(API_VERSION, "EtcdCluster", "etcd-system", "spare");
    spare.patch_spec(json!({"gatewayRef": {"name": "main"}})).await?;
    kube.apply_yaml(CONTROL_PLANE).await
}

/// Applies the example migration once more, for that tenant.
pub async fn move_control_plane(kube: &Kube) -> Result<String> {
    let migration = MIGRATION.rsplit("---").next().unwrap_or_default();
    kube.apply_yaml(&migration.replace("name: app", "name: control-plane")).await
}

async fn apply_on(kube: &Kube, yaml: &str, secret_name: &str, etcd: &Etcd) -> Result<String> {
    ensure!(
        yaml.contains(EXAMPLE_ENDPOINTS),
        "the example must have the endpoints {EXAMPLE_ENDPOINTS}"
    );
    let yaml = yaml.replace(EXAMPLE_ENDPOINTS, &serde_json::to_string(&etcd.endpoints())?);
    let applied = kube.apply_yaml(&yaml).await?;
    kube.apply(secret("etcd-system", secret_name, &etcd.root().secret())).await?;
    Ok(applied)
}
