//! Applies the manifests in `dev/examples`.

use anyhow::{Result, ensure};

use crate::{Etcd, Kube, kube::secret};

const CLUSTER: &str = include_str!("../examples/cluster.yaml");
const TENANTS: &str = include_str!("../examples/tenants.yaml");
const EXAMPLE_ENDPOINTS: &str = r#"["https://etcd.example.com:2379"]"#;

/// The namespaces that the examples make.
pub const NAMESPACES: [&str; 3] = ["etcd-system", "team-a", "team-b"];

/// Applies the examples, pointed at `etcd`, and the Secret that they leave to the reader.
/// Returns what `kubectl apply` printed.
pub async fn apply(kube: &Kube, etcd: &Etcd) -> Result<String> {
    ensure!(
        CLUSTER.contains(EXAMPLE_ENDPOINTS),
        "cluster.yaml must have the endpoints {EXAMPLE_ENDPOINTS}"
    );
    let cluster = CLUSTER.replace(EXAMPLE_ENDPOINTS, &serde_json::to_string(&etcd.endpoints())?);
    let applied = kube.apply_yaml(&format!("{cluster}---\n{TENANTS}")).await?;
    kube.apply(secret("etcd-system", "hub-root", &etcd.root().secret())).await?;
    Ok(applied)
}
