//! Makes a usable object out of a custom resource that cannot be parsed, so that it never looks deleted.

use api::{Problem, Reason};
use serde_json::{Value, json};

use super::Object;
use super::parsed::{FieldError, Unreadable, field_mut, parse, prune};
use crate::settings::Settings;

/// More than a spec has fields.
const MAX_SUBSTITUTES: usize = 32;

/// How one kind deals with fields that cannot be read.
pub trait Salvage: Object {
    /// Defaults for the required fields, and for those whose absence would let a deletion go ahead.
    fn placeholder() -> Value;

    /// A value that is safe to reconcile with, in place of the unreadable field at `path`.
    ///
    /// `last` is the object as this process last reconciled it, if it has.
    fn substitute(_path: &[String], _last: Option<&Value>) -> Option<Substitute> {
        None
    }

    /// False if the object belongs to an operator that serves other namespaces.
    fn is_served(&self, _settings: &Settings) -> bool {
        true
    }
}

/// Replaces the field named by the first `depth` segments of a path. `None` removes the field.
pub struct Substitute {
    pub depth: usize,
    pub value: Option<Value>,
}

/// Why a cached object differs from the stored one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseFailure {
    pub error: FieldError,
    /// Whether the object must not be reconciled. The cached copy then only shows which clusters it uses.
    pub is_fatal: bool,
}

impl ParseFailure {
    pub fn problem(&self) -> Problem {
        let how = match self.error.path.first().map(String::as_str) {
            Some("status") => " with `kubectl edit --subresource=status`",
            _ => "",
        };
        let effect = if self.is_fatal { ", so this object is left alone" } else { "" };
        Reason::InvalidSpec
            .because(format!("{}{effect}; correct it{how}, or upgrade the operator", self.error))
    }
}

/// Keeps as much of `unreadable` as is safe to use. `last` is its last version that could be reconciled.
pub(super) fn salvage<K: Salvage>(
    unreadable: Unreadable,
    last: Option<&K>,
) -> Option<(K, ParseFailure)> {
    let Unreadable { metadata, error, mut json } = unreadable;
    json.as_object_mut()?.insert("metadata".to_owned(), json!(metadata));
    let last = last.and_then(|last| serde_json::to_value(last).ok());
    let error = match substituted(json.clone(), last.as_ref()) {
        Ok(object) => return Some((object, ParseFailure { error, is_fatal: false })),
        Err(blocking) => blocking.unwrap_or(error),
    };
    let mut placeholder = K::placeholder();
    placeholder["metadata"] = json!(metadata);
    let object = prune(json, &placeholder).or_else(|| parse(&placeholder).ok())?;
    Some((object, ParseFailure { error, is_fatal: true }))
}

/// Fails with the first field that has no substitute.
fn substituted<K: Salvage>(mut json: Value, last: Option<&Value>) -> Result<K, Option<FieldError>> {
    for _ in 0..MAX_SUBSTITUTES {
        let error = match parse(&json) {
            Ok(object) => return Ok(object),
            Err(error) => error,
        };
        let replaced = K::substitute(&error.path, last).and_then(|Substitute { depth, value }| {
            let (name, parent) = error.path.get(..depth)?.split_last()?;
            let parent = field_mut(&mut json, parent)?.as_object_mut()?;
            match value {
                Some(value) => parent.insert(name.clone(), value),
                None => parent.remove(name),
            }
        });
        replaced.ok_or(error)?;
    }
    Err(None)
}

#[cfg(test)]
mod tests {
    use api::{DeletionPolicy, EtcdCluster, EtcdTenant, EtcdTenantMigration, ObjectKey};

    use super::*;
    use crate::runtime::Parsed;

    fn read<K: Salvage>(spec: Value, status: Value, last: Option<&K>) -> (K, bool) {
        let text = json!({"metadata": {"name": "n"}, "spec": spec, "status": status}).to_string();
        let (object, parse_failure) =
            salvage(*Parsed::<K>::from_json(&text).object.unwrap_err(), last).unwrap();
        (object, parse_failure.is_fatal)
    }

    #[test]
    fn a_tenant_or_a_migration_still_holds_its_clusters() {
        let hub = json!({"namespace": "p", "name": "hub"});
        let tenancy = |spec, status| {
            let (tenant, is_fatal) = read::<EtcdTenant>(spec, status, None);
            assert!(is_fatal);
            tenant.current_cluster().map(|tenancy| tenancy.name.clone())
        };
        assert_eq!(
            tenancy(json!(7), json!({"cluster": hub, "conditions": [1, 2]})).unwrap(),
            "hub"
        );
        assert_eq!(tenancy(json!({"clusterRef": hub}), json!({"cluster": 7})).unwrap(), "");
        assert_eq!(tenancy(json!({"clusterRef": hub}), json!(7)).unwrap(), "");
        assert_eq!(tenancy(json!({"clusterRef": {}}), json!(null)), None);

        let spec = json!({"tenantRef": hub, "source": hub, "cutover": "Soon"});
        for status in
            [json!({"unfinished": true, "phase": "New"}), json!({"unfinished": 1}), json!(7)]
        {
            let (migration, _) = read::<EtcdTenantMigration>(spec.clone(), status, None);
            assert!(
                migration
                    .blocked_clusters()
                    .eq(&[ObjectKey::new("p", "hub"), ObjectKey::new("", "")])
            );
        }
    }

    #[test]
    fn a_cluster_goes_on_only_where_a_substitute_deletes_and_revokes_nothing() {
        let managed = |field: &str, value: Value| {
            let mut spec = json!({"managed": {"version": "3.5.30", "replicas": 5, "deletionPolicy": "Delete"}});
            spec["managed"][field] = value;
            spec
        };
        let bad_pod = managed("pod", json!({"tolerations": 7}));
        let (last, is_fatal) = read::<EtcdCluster>(bad_pod.clone(), json!(null), None);
        assert!(!is_fatal && last.spec.managed.as_ref().unwrap().replicas == 5);
        let (kept, _) = read(managed("deletionPolicy", json!("Keep")), json!(null), Some(&last));
        assert_eq!(kept.spec.managed.unwrap().deletion_policy, DeletionPolicy::Retain);
        assert!(read(managed("replicas", json!("many")), json!(null), Some(&last)).1);
        let (pinned, is_fatal) = read(bad_pod, json!({"storeId": "s", "managed": 7}), Some(&last));
        assert!(is_fatal && pinned.pinned_store() == Some("s"));

        let spec = json!({"allowedNamespaces": ["a"], "maintenance": {"compactAfter": "1s", "defragment": 7}});
        let (last, is_fatal) = read::<EtcdCluster>(spec, json!(null), None);
        let compact_after = last.spec.maintenance.clone().unwrap().compact_after.unwrap();
        assert!(!is_fatal && compact_after.parse().unwrap().is_zero());
        let spec = json!({"allowedNamespaces": "a"});
        assert!(read::<EtcdCluster>(spec.clone(), json!(null), None).1);
        let (cluster, is_fatal) = read(spec, json!(null), Some(&last));
        assert!(!is_fatal && cluster.spec.allowed_namespaces == ["a"]);
    }
}
