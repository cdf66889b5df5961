//! What a run calls its namespaces, objects and prefixes.

use serde_json::{Value, json};

pub const API_VERSION: &str = "etcdetcetc.io/v1alpha1";
/// Holds the clusters.
pub const PLATFORM: &str = "platform";
/// Holds the tenants.
pub const TEAM: &str = "team";
/// Holds the Lease.
pub const OPERATORS: &str = "etcdetcetc";

pub fn prefix(tenant: &str) -> String {
    format!("/{TEAM}_{tenant}/")
}

pub fn manifest(kind: &str, namespace: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"namespace": namespace, "name": name});
    json!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec})
}
