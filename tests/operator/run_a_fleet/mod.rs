//! A platform team has many etcds, and picks none of them by hand.

mod drain;
mod import;
mod leftovers;
mod place;
mod use_the_plugin;

use crate::support::*;

async fn label(cluster: &Cluster, tier: &str) -> Result<()> {
    cluster.patch(json!({"metadata": {"labels": {"tier": tier}}})).await
}

/// Applies a tenant that may go to any cluster with `tier=gold`.
async fn apply_placed(scene: &Scene, name: &str, spec: Value) -> Result<Tenant> {
    let selector =
        json!({"clusterSelector": {"namespace": scene.platform, "matchLabels": {"tier": "gold"}}});
    Ok(Tenant(scene.kube.apply(manifest("EtcdTenant", &scene.team, name, selector, spec)).await?))
}

async fn apply_drain(cluster: &Object, spec: Value) -> Result<Object> {
    let name = format!("{}-{}", cluster.namespace, cluster.name);
    let mut manifest =
        manifest("EtcdClusterDrain", "", &name, json!({"clusterRef": cluster.reference()}), spec);
    manifest["metadata"] = json!({"name": name});
    cluster.kube().apply(manifest).await
}

/// The names of the team's tenants on `cluster`.
async fn tenants_on(scene: &Scene, cluster: &Cluster) -> Result<Vec<String>> {
    let selector = format!(
        "--field-selector=status.cluster.namespace={},status.cluster.name={}",
        cluster.namespace, cluster.name
    );
    let names = scene
        .kube
        .kubectl(&[
            "get",
            "etcdtenants",
            "-n",
            &scene.team,
            &selector,
            "-o=jsonpath={.items[*].metadata.name}",
        ])
        .await?;
    Ok(names.split_whitespace().map(str::to_owned).collect())
}
