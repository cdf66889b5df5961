//! The custom resources of etcdetcetc: their types, defaults and validation rules.
//!
//! This crate does no I/O, and needs neither gRPC nor `protoc`. Use the types with a `kube::Api`.
//! As with any `kube` program, turn on one version feature of `k8s-openapi`, such as `latest`.
//!
//! ```
//! use etcdetcetc_api::{CredentialMode, EtcdTenant};
//! use kube::Resource;
//!
//! let spec = serde_json::json!({"clusterRef": {"namespace": "platform", "name": "hub"}});
//! let tenant = EtcdTenant::new("app", serde_json::from_value(spec)?);
//!
//! assert_eq!(tenant.spec.credential_mode, CredentialMode::Password);
//! assert_eq!(tenant.referenced_cluster().to_string(), "platform/hub");
//! assert_eq!(
//!     EtcdTenant::url_path(&(), Some("team")),
//!     "/apis/etcdetcetc.io/v1alpha1/namespaces/team/etcdtenants",
//! );
//! # Ok::<(), serde_json::Error>(())
//! ```

#![allow(clippy::duplicated_attributes, reason = "printer columns repeat the same `type_`")]

mod backup;
mod backup_store;
mod cluster;
mod condition;
mod drain;
mod gateway;
mod import;
mod leftovers;
mod managed;
mod managed_rules;
mod managed_status;
mod member;
mod migration;
pub mod names;
mod reference;
mod restore;
mod selector;
mod tenant;
mod timeline;
mod units;

pub use backup::*;
pub use backup_store::*;
pub use cluster::*;
pub use condition::*;
pub use drain::*;
pub use gateway::*;
pub use import::*;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON,
};
use kube::CustomResourceExt;
pub use leftovers::*;
pub use managed::*;
pub use managed_status::*;
pub use member::*;
pub use migration::*;
pub use reference::*;
pub use restore::*;
pub use selector::*;
pub use tenant::*;
pub use timeline::*;
pub use units::*;

/// The CustomResourceDefinitions of all kinds.
pub fn definitions() -> Vec<CustomResourceDefinition> {
    let mut all = vec![
        EtcdCluster::crd(),
        EtcdMember::crd(),
        EtcdTenant::crd(),
        EtcdTenantMigration::crd(),
        EtcdBackupStore::crd(),
        EtcdTenantRestore::crd(),
        EtcdGateway::crd(),
        EtcdClusterDrain::crd(),
        EtcdTenantImport::crd(),
    ];
    let versions = all.iter_mut().flat_map(|crd| &mut crd.spec.versions);
    let schemas = versions.filter_map(|it| it.schema.as_mut()?.open_api_v3_schema.as_mut());
    for status in schemas.filter_map(|schema| schema.properties.as_mut()?.get_mut("status")) {
        // kstatus takes an object without a status for healthy. This marks it as not yet reconciled.
        if status.properties.as_ref().is_some_and(|it| it.contains_key("observedGeneration")) {
            status.default = Some(JSON(serde_json::json!({"observedGeneration": -1})));
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        JSONSchemaProps, JSONSchemaPropsOrArray,
    };

    fn undescribed(path: &str, schema: &JSONSchemaProps, found: &mut Vec<String>) {
        for (name, field) in schema.properties.iter().flatten() {
            let path = format!("{path}.{name}");
            if field.description.is_none() {
                found.push(path.clone());
            }
            undescribed(&path, field, found);
        }
        if let Some(JSONSchemaPropsOrArray::Schema(item)) = &schema.items {
            undescribed(path, item, found);
        }
    }

    #[test]
    fn kubectl_explain_describes_every_field() {
        let mut found = Vec::new();
        for crd in super::definitions() {
            let schema = crd.spec.versions[0].schema.clone().unwrap();
            let schema = schema.open_api_v3_schema.unwrap();
            undescribed(&crd.spec.names.kind, &schema, &mut found);
        }
        assert_eq!(found, Vec::<String>::new());
    }
}
