//! What stands in for the fields of an object that cannot be parsed.
//!
//! Such a tenant or migration is left alone, and still blocks the deletion of its clusters. A cluster
//! goes on serving where a safe value exists.

use api::{
    EtcdBackupStore, EtcdCluster, EtcdClusterDrain, EtcdGateway, EtcdTenant, EtcdTenantImport,
    EtcdTenantMigration, EtcdTenantRestore, ObjectKey,
};
use serde_json::{Value, json};

use crate::runtime::{Salvage, Substitute};
use crate::settings::Settings;

/// Stands in for a reference that cannot be read, and so may mean any object.
fn unknown() -> ObjectKey {
    ObjectKey::new("", "")
}

pub fn is_unknown(reference: &ObjectKey) -> bool {
    reference.namespace.is_empty() || reference.name.is_empty()
}

impl Salvage for EtcdTenant {
    fn placeholder() -> Value {
        json!({"spec": {"clusterRef": {"name": ""}}, "status": {"cluster": unknown()}})
    }
}

impl Salvage for EtcdTenantMigration {
    fn placeholder() -> Value {
        json!({
            "spec": {"tenantRef": unknown(), "source": unknown(), "target": unknown()},
            "status": {"unfinished": true},
        })
    }

    fn is_served(&self, settings: &Settings) -> bool {
        is_unknown(&self.spec.tenant_ref) || settings.serves(&self.spec.tenant_ref.namespace)
    }
}

impl Salvage for EtcdClusterDrain {
    fn placeholder() -> Value {
        json!({"spec": {"clusterRef": unknown()}})
    }

    fn is_served(&self, settings: &Settings) -> bool {
        is_unknown(&self.spec.cluster_ref) || settings.serves(&self.spec.cluster_ref.namespace)
    }
}

impl Salvage for EtcdTenantImport {
    fn placeholder() -> Value {
        json!({"spec": {"tenantRef": unknown(), "source": {"endpoints": []}}})
    }

    fn is_served(&self, settings: &Settings) -> bool {
        is_unknown(&self.spec.tenant_ref) || settings.serves(&self.spec.tenant_ref.namespace)
    }
}

impl Salvage for EtcdBackupStore {
    fn placeholder() -> Value {
        json!({"spec": {"url": ""}})
    }
}

impl Salvage for EtcdTenantRestore {
    fn placeholder() -> Value {
        json!({"spec": {"tenantRef": {"name": ""}}})
    }
}

impl Salvage for EtcdGateway {
    fn placeholder() -> Value {
        json!({"spec": {}})
    }
}

impl Salvage for EtcdCluster {
    fn placeholder() -> Value {
        json!({"spec": {}})
    }

    fn substitute(path: &[String], last: Option<&Value>) -> Option<Substitute> {
        let path: Vec<&str> = path.iter().map(String::as_str).collect();
        let (depth, value) = match path[..] {
            // Members keep their pod templates while the spec is invalid, so these values are not used.
            ["spec", "managed", "pod" | "options" | "imageRepository" | "progressDeadline", ..] => {
                (3, None)
            }
            // The next four can delete data, so their last value must not stand in.
            ["spec", "backup", ..] => (2, None),
            ["spec", "managed", "deletionPolicy", ..] => (3, Some(json!("Retain"))),
            ["spec", "maintenance", ..] => {
                (2, Some(json!({"compactAfter": "0s", "defragment": false})))
            }
            ["spec", "managed", "replicas", ..] | ["spec", "managed"] => return None,
            ["spec", "managed", field, ..] => (3, last?["spec"]["managed"].get(field).cloned()),
            ["spec", field, ..] => (2, last?["spec"].get(field).cloned()),
            _ => return None,
        };
        Some(Substitute { depth, value })
    }
}
