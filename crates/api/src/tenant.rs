//! `EtcdTenant`: one key prefix, and credentials that are limited to it.

use std::collections::BTreeMap;

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::condition::impl_status;
use super::reference::{NAME_PATTERN, NAMESPACE_PATTERN};
use super::{ClusterSelector, Conditions, DeletionPolicy, LastSeen, ObjectKey, Reason, names};

// A rule cannot read metadata.namespace, so it takes the tenant's namespace from status.role.
const CLUSTER_REF_FOLLOWS_STATUS: &str = "\
    !has(oldSelf.status) || !has(oldSelf.status.cluster) \
    || !has(self.spec.clusterRef) \
    || (has(oldSelf.spec.clusterRef) && self.spec.clusterRef == oldSelf.spec.clusterRef) \
    || (self.spec.clusterRef.name == oldSelf.status.cluster.name \
    && (has(self.spec.clusterRef.__namespace__) \
    ? self.spec.clusterRef.__namespace__ == oldSelf.status.cluster.__namespace__ \
    : has(oldSelf.status.role) && oldSelf.status.role.startsWith(oldSelf.status.cluster.__namespace__ + '_')))";

/// Which etcd stores the tenant, and how its clients authenticate.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[kube(
    group = "etcdetcetc.io",
    version = "v1alpha1",
    kind = "EtcdTenant",
    doc = "One key prefix of a shared etcd, with credentials that are limited to that prefix.",
    namespaced,
    shortname = "etcdt",
    category = "etcdetcetc",
    status = "TenantStatus",
    selectable = ".status.cluster.name",
    selectable = ".status.cluster.namespace",
    validation = Rule::new(CLUSTER_REF_FOLLOWS_STATUS)
        .message("spec.clusterRef can only be changed to match status.cluster; move a tenant with an EtcdTenantMigration"),
    printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#),
    printcolumn(name = "Reason", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].reason"#),
    printcolumn(name = "Cluster", type_ = "string", json_path = ".status.cluster.name"),
    printcolumn(name = "Prefix", type_ = "string", json_path = ".status.prefix"),
    printcolumn(name = "Keys", type_ = "integer", json_path = ".status.usage.keys"),
    printcolumn(name = "Bytes", type_ = "integer", json_path = ".status.usage.bytes"),
    printcolumn(name = "Mode", type_ = "string", json_path = ".spec.credentialMode", priority = "1"),
    printcolumn(name = "Access", type_ = "string", json_path = ".status.access", priority = "1"),
    printcolumn(name = "Secret", type_ = "string", json_path = ".status.secretName", priority = "1"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("has(self.clusterRef) != has(self.clusterSelector)")
    .message("give either clusterRef or clusterSelector"))]
#[x_kube(validation = Rule::new("!has(self.passwordSecretRef) || self.credentialMode == 'Password'")
    .message("passwordSecretRef needs credentialMode: Password; remove one of the two"))]
#[x_kube(validation = Rule::new("!has(self.passwordSecretRef) || !has(self.secretName) || self.passwordSecretRef.name != self.secretName")
    .message("secretName is written by the operator; give passwordSecretRef a Secret of its own"))]
pub struct TenantSpec {
    /// The EtcdCluster to store the tenant on. Once status.cluster is set, this can only be changed to match it.
    pub cluster_ref: Option<ClusterRef>,

    /// Has the operator choose the cluster, in place of clusterRef. The choice is made once.
    pub cluster_selector: Option<ClusterSelector>,

    /// How clients authenticate: with a Password, or with a TLS client certificate. It cannot be changed.
    #[serde(default)]
    #[x_kube(validation = Rule::new("self == oldSelf")
        .message("credentialMode is immutable; delete the tenant with deletionPolicy: Retain and create it again"))]
    pub credential_mode: CredentialMode,

    /// The name of the Secret that the operator writes the credentials to. The default is the tenant's name followed by -etcd.
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub secret_name: Option<String>,

    /// Takes the password from a Secret of yours, and applies it again when it changes. By default the operator generates a password.
    pub password_secret_ref: Option<PasswordRef>,

    /// What happens to the tenant's keys when the tenant is deleted: Retain or Delete.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,

    /// Labels and annotations to add to the tenant's Secret and ConfigMap.
    pub output_metadata: Option<ExtraMetadata>,
}

/// A reference to an EtcdCluster.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterRef {
    /// The EtcdCluster's name.
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub name: String,

    /// The EtcdCluster's namespace. The default is the tenant's.
    #[schemars(length(max = 63), pattern(NAMESPACE_PATTERN))]
    pub namespace: Option<String>,
}

/// How a tenant's clients authenticate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CredentialMode {
    #[default]
    Password,
    #[serde(rename = "TLS")]
    Tls,
}

/// A reference to a password in a Secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PasswordRef {
    /// The name of a Secret in the tenant's namespace.
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub name: String,

    /// The key of the Secret that holds the password.
    #[serde(default = "default_password_key")]
    #[schemars(length(max = 253), pattern(r"^[-._a-zA-Z0-9]+$"))]
    pub key: String,
}

fn default_password_key() -> String {
    "password".to_owned()
}

/// Labels and annotations for a tenant's Secret and ConfigMap.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExtraMetadata {
    /// The labels to add. Keys under etcdetcetc.io/ are reserved.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "label_schema")]
    pub labels: BTreeMap<String, String>,

    /// The annotations to add. Keys under etcdetcetc.io/ are reserved.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "annotation_schema")]
    pub annotations: BTreeMap<String, String>,
}

fn label_schema(_: &mut SchemaGenerator) -> Schema {
    metadata_schema(63, "^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$")
}

pub(super) fn annotation_schema(_: &mut SchemaGenerator) -> Schema {
    metadata_schema(4000, "")
}

/// CEL's `format.qualifiedName()` says the same, but only from Kubernetes 1.32.
const QUALIFIED_NAME: &str = "^([a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";

fn metadata_schema(value_length: u32, value_pattern: &str) -> Schema {
    json_schema!({
        "type": "object",
        "maxProperties": 50,
        "additionalProperties": {"type": "string", "maxLength": value_length, "pattern": value_pattern},
        "x-kubernetes-validations": [{
            "rule": format!("self.all(key, key.indexOf('/') <= 253 && key.matches('{QUALIFIED_NAME}'))"),
            "message": "keys must be names such as tier or example.com/tier",
        }, {
            "rule": "self.all(key, !key.startsWith('etcdetcetc.io/'))",
            "message": "keys under etcdetcetc.io/ are the operator's; choose another",
        }],
    })
}

/// Where the tenant is stored, and the credentials that it has been given.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct TenantStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: Option<i64>,

    /// The tenant's conditions. Ready is True while the published credentials work.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,

    /// The EtcdCluster that the tenant is currently stored on.
    pub cluster: Option<ObjectKey>,

    /// How clients reach the tenant: Direct, or through a Gateway.
    pub access: Option<AccessMode>,

    /// The name of the EtcdGateway that serves the tenant, in its cluster's namespace.
    pub gateway: Option<String>,

    /// The tenant's key prefix. It never changes. Through a gateway, the tenant may use any other key too.
    pub prefix: Option<String>,

    /// The tenant's role in etcd.
    #[schemars(length(max = 317))]
    pub role: Option<String>,

    /// The etcd user of the published credentials.
    pub username: Option<String>,

    /// The name of the Secret with the credentials.
    pub secret_name: Option<String>,

    /// The name of the ConfigMap with the endpoints and the prefix.
    pub config_map_name: Option<String>,

    /// The value of the annotation etcdetcetc.io/rotate for which the published credentials were issued.
    pub rotation: Option<String>,

    /// When the published certificate expires.
    pub certificate_expiry: Option<Time>,

    /// Set during a rotation: the earliest time at which the previous certificates stop working. Clients must load the new ones before then.
    pub previous_certificate_expiry: Option<Time>,

    /// The tenant's size when it was last measured.
    pub usage: Option<Usage>,

    /// The tenant's revisions in etcd as last observed. The operator compares them with etcd to detect a rollback.
    pub last_seen: Option<LastSeen>,

    /// True once acknowledged writes are known to be lost, until a person accepts the loss.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub writes_lost: bool,

    /// The token to put in the annotation etcdetcetc.io/recover-from. It is valid for one outage.
    pub recovery_token: Option<String>,
}

impl_status!(TenantStatus);

impl TenantStatus {
    /// Whether the published credentials worked at the last check, at least for reading.
    pub fn works(&self) -> bool {
        [Some("Ready"), Some(Reason::QuotaExceeded.into())]
            .contains(&self.conditions.ready_reason())
    }
}

/// How a tenant's clients reach its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AccessMode {
    Direct,
    Gateway,
}

/// The size of a tenant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    /// The number of keys.
    pub keys: i64,
    /// The total size of the keys and values in bytes, without history.
    pub bytes: i64,
}

impl EtcdTenant {
    /// The cluster that the spec names, or that the tenant was placed on. Until then its name is empty.
    pub fn referenced_cluster(&self) -> ObjectKey {
        let key = |namespace: &Option<String>, name: &str| {
            ObjectKey::new(namespace.clone().or_else(|| self.namespace()).unwrap_or_default(), name)
        };
        match (&self.spec.cluster_ref, &self.spec.cluster_selector) {
            (None, Some(selector)) => {
                let placed = self.current_cluster().cloned().or_else(|| self.placed_on());
                placed.unwrap_or_else(|| key(&selector.namespace, ""))
            }
            (Some(ClusterRef { name, namespace }), _) => key(namespace, name),
            (None, None) => key(&None, ""),
        }
    }

    /// What the operator has noted outside the status, which a restore of Kubernetes can lose.
    /// The note names its tenant, so it does not count in a manifest that was copied from another.
    pub fn placed_on(&self) -> Option<ObjectKey> {
        let (tenant, cluster) = self.annotations().get(names::PLACED_ON)?.split_once('=')?;
        ObjectKey::parse(cluster).filter(|_| ObjectKey::parse(tenant) == Some(ObjectKey::of(self)))
    }

    /// The cluster that the tenant is stored on, if any. After a migration it can differ from the spec.
    pub fn current_cluster(&self) -> Option<&ObjectKey> {
        self.status.as_ref()?.cluster.as_ref()
    }

    /// That cluster, or else the one that it was placed on.
    pub fn home(&self) -> Option<Cow<'_, ObjectKey>> {
        let placed = || self.spec.cluster_selector.as_ref().and(self.placed_on()).map(Cow::Owned);
        self.current_cluster().map(Cow::Borrowed).or_else(placed)
    }

    pub fn config_map_name(&self) -> String {
        names::derived(&self.name_any(), "-etcd", names::OBJECT_NAME_LIMIT)
    }

    pub fn secret_name(&self) -> String {
        self.spec.secret_name.clone().unwrap_or_else(|| self.config_map_name())
    }
}
