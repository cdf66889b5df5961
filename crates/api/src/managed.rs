//! `spec.managed`: an etcd that the operator runs.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Affinity, LocalObjectReference, PodSecurityContext, Toleration, TopologySpreadConstraint,
};
use kube::KubeSchema;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::managed_rules::{
    no_owned_flags, no_smaller_size, no_tiny_quota, no_tiny_volume, sizes_in_options,
};
use super::reference::NAME_PATTERN;
use super::{
    AccessMode, BackupSource, DeletionPolicy, DurationText, SecretRef, Size,
    default_certificate_duration,
};

/// The etcd flags that `options` may not set.
///
/// They decide identity, membership, addresses, security, and the log format that the operator parses.
pub const OWNED_FLAGS: [&str; 41] = [
    "name",
    "data-dir",
    "wal-dir",
    "config-file",
    "version",
    "listen-client-urls",
    "listen-client-http-urls",
    "listen-peer-urls",
    "listen-metrics-urls",
    "advertise-client-urls",
    "initial-advertise-peer-urls",
    "initial-cluster",
    "initial-cluster-state",
    "initial-cluster-token",
    "force-new-cluster",
    "strict-reconfig-check",
    "discovery",
    "discovery-srv",
    "discovery-token",
    "discovery-endpoints",
    "proxy",
    "auth-token",
    "auto-tls",
    "cert-file",
    "key-file",
    "client-cert-file",
    "client-key-file",
    "client-cert-auth",
    "trusted-ca-file",
    "peer-auto-tls",
    "peer-cert-file",
    "peer-key-file",
    "peer-client-cert-file",
    "peer-client-key-file",
    "peer-client-cert-auth",
    "peer-trusted-ca-file",
    "peer-skip-client-san-verification",
    "experimental-peer-skip-client-san-verification",
    "help",
    "log-format",
    "log-outputs",
];

pub const DEFAULT_VOLUME_SIZE: &str = "10Gi";

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("self.replicas > 0 || !self.storage.ephemeral")
    .message("replicas: 0 would lose the data of ephemeral storage; delete the cluster instead"))]
#[x_kube(validation = Rule::new("!has(self.bootstrap) || !self.storage.ephemeral")
    .message("bootstrap needs a claim to prepare; remove it, or storage.ephemeral"))]
/// An etcd that the operator runs.
pub struct ManagedSpec {
    /// The number of voting members. 0 stops all members and keeps their data.
    #[serde(default = "default_replicas")]
    #[schemars(range(min = 0, max = 9))]
    pub replicas: i32,

    /// The etcd version, such as 3.6.18. It must be 3.5 or later, and can be raised by one minor version at a time.
    #[schemars(length(max = 32))]
    #[x_kube(validation = Rule::new("self.matches('^v?3[.]([5-9]|[1-9][0-9])[.][0-9]{1,4}(-[a-z0-9.]+)?$')")
        .message("version must be a full etcd release of 3.5 or later, such as 3.6.18"))]
    pub version: String,

    /// The etcd image, without a tag. The tag is `v` followed by the version. The default is etcd's official image.
    #[schemars(length(min = 1, max = 255))]
    #[x_kube(validation = Rule::new("self.matches('^([^/@ ]+/)*[^/@: ]+$')")
        .message("imageRepository takes no tag and no digest; the tag comes from version"))]
    pub image_repository: Option<String>,

    /// Where each member keeps its data.
    #[serde(default)]
    pub storage: Storage,

    /// How clients and members secure their connections.
    #[serde(default)]
    pub tls: ManagedTls,

    /// The type of auth token that etcd issues: Simple or JWT. For JWT the operator generates the signing key.
    #[serde(default)]
    pub auth_tokens: AuthTokens,

    /// How new tenants are served if there is no gatewayRef: Direct, or by the Gateway named default, which the operator makes. The default is Gateway for a cluster that was made while the operator could run one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "AccessMode")]
    pub tenant_access: Option<AccessMode>,

    /// Settings for the members' pods. A change restarts one member at a time.
    #[serde(default)]
    pub pod: PodSettings,

    /// Additional etcd flags, by name. Put true and false in quotes. Flags that the operator sets itself are refused.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 100))]
    #[x_kube(validation = Rule::new(no_owned_flags())
        .message("options holds a flag that the operator owns: those for the name, folders, URLs, membership, certificates, auth-token and the log's format and outputs; remove it"))]
    #[x_kube(validation = sizes_in_options())]
    #[x_kube(validation = no_tiny_quota())]
    pub options: BTreeMap<String, OptionValue>,

    /// How long a change may take before it is reported as stuck. After that, a newer value of replicas replaces the one in progress.
    #[serde(default = "default_progress_deadline")]
    pub progress_deadline: DurationText,

    /// What happens to the members' PersistentVolumeClaims when the cluster is deleted: Retain or Delete.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,

    /// The data or revision that a new cluster starts with. It is ignored once the first member runs.
    pub bootstrap: Option<Bootstrap>,
}

/// The value of an etcd flag: a string or a 64-bit integer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(untagged)]
#[schemars(schema_with = "int_or_string_schema")]
pub enum OptionValue {
    #[strum(to_string = "{0}")]
    Number(serde_json::Number),
    #[strum(to_string = "{0}")]
    Text(String),
}

/// Kubernetes' own `IntOrString` has 32 bits, which is too few for a size in bytes.
fn int_or_string_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"x-kubernetes-int-or-string": true})
}

fn default_replicas() -> i32 {
    3
}

fn default_progress_deadline() -> DurationText {
    DurationText::new("10m")
}

/// Where each member of a managed cluster keeps its data.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("self.ephemeral == oldSelf.ephemeral && has(self.storageClassName) == has(oldSelf.storageClassName) && (!has(self.storageClassName) || self.storageClassName == oldSelf.storageClassName)")
    .message("of storage only size may change; make a new cluster, and migrate the tenants"))]
#[x_kube(validation = Rule::new(no_smaller_size())
    .message("storage.size cannot shrink (omitted, it counts as 10Gi, or 5Gi if ephemeral); make a new cluster, and migrate the tenants"))]
#[x_kube(validation = Rule::new("!self.ephemeral || !has(self.storageClassName)")
    .message("ephemeral storage has no storageClassName; remove one of the two"))]
#[x_kube(validation = no_tiny_volume())]
pub struct Storage {
    /// The size of each member's PersistentVolumeClaim, 10Gi by default. With ephemeral, it is the size limit of the emptyDir.
    pub size: Option<Size>,

    /// The StorageClass of the PersistentVolumeClaims. If omitted, the default StorageClass is used.
    #[schemars(length(max = 253))]
    pub storage_class_name: Option<String>,

    /// Keeps each member's data in an emptyDir, which is lost with its pod.
    #[serde(default)]
    pub ephemeral: bool,
}

/// The TLS settings of a managed cluster.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("self.client == oldSelf.client && self.peer == oldSelf.peer")
    .message("tls.client and tls.peer are immutable; make a new cluster, and migrate the tenants"))]
#[x_kube(validation = Rule::new("!has(self.serverSecretRef) || self.client != 'Disabled'")
    .message("serverSecretRef has no use with client: Disabled; remove one of the two"))]
#[x_kube(validation = Rule::new("!has(self.peerSecretRef) || self.peer != 'Disabled'")
    .message("peerSecretRef has no use with peer: Disabled; remove one of the two"))]
pub struct ManagedTls {
    /// TLS for clients. Mutual requires a certificate from every client. ServerOnly encrypts, and clients log in with passwords. Disabled does not encrypt. It cannot be changed.
    #[serde(default)]
    pub client: ClientTls,

    /// TLS between members. Mutual encrypts and requires certificates. Disabled does neither. It cannot be changed.
    #[serde(default)]
    pub peer: PeerTls,

    /// The Secret with the tls.crt, tls.key and ca.crt that members present to clients. By default the operator issues and renews them.
    pub server_secret_ref: Option<SecretRef>,

    /// The Secret with the tls.crt, tls.key and ca.crt that members present to each other. Their CA must sign nothing else. By default the operator issues and renews them.
    pub peer_secret_ref: Option<SecretRef>,

    /// The Secret with root's credentials: a password, a tls.crt and tls.key with the common name root, or both. The operator generates what is missing.
    pub admin_secret_ref: Option<SecretRef>,

    /// The lifetime of the server, peer and admin certificates that the operator issues. It renews them after two thirds of this time.
    #[serde(default = "default_certificate_duration")]
    pub certificate_duration: DurationText,

    /// The lifetime of the CAs that the operator generates. It rotates them after two thirds of this time.
    #[serde(default = "default_ca_duration")]
    pub ca_duration: DurationText,
}

impl Default for ManagedTls {
    fn default() -> Self {
        Self {
            client: ClientTls::default(),
            peer: PeerTls::default(),
            server_secret_ref: None,
            peer_secret_ref: None,
            admin_secret_ref: None,
            certificate_duration: default_certificate_duration(),
            ca_duration: default_ca_duration(),
        }
    }
}

fn default_ca_duration() -> DurationText {
    DurationText::new("87600h")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ClientTls {
    #[default]
    Mutual,
    ServerOnly,
    Disabled,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PeerTls {
    #[default]
    Mutual,
    Disabled,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AuthTokens {
    #[default]
    Simple,
    #[serde(rename = "JWT")]
    Jwt,
}

/// Settings for the pods of a managed cluster or of a gateway.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(transform = RecursiveTransform(bound_int32))]
pub struct PodSettings {
    /// The container's resources. By default it requests 50m of CPU and 128Mi of memory.
    pub resources: Option<Resources>,

    /// The pods' affinity. Unless podAntiAffinity is set, the pods prefer different nodes and zones.
    pub affinity: Option<Affinity>,

    /// The pods' topology spread constraints.
    #[schemars(length(max = 100))]
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,

    /// The pods' tolerations.
    #[schemars(length(max = 100))]
    pub tolerations: Option<Vec<Toleration>>,

    /// The labels that a node must have to run the pods.
    #[schemars(extend("maxProperties" = 100))]
    pub node_selector: Option<BTreeMap<String, String>>,

    /// The name of the pods' PriorityClass.
    pub priority_class_name: Option<String>,

    /// The Secrets with the credentials for pulling the image.
    #[schemars(length(max = 100))]
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,

    /// The pods' security context. It replaces the default user and group, 65532. Set it to {} to let admission assign them, as OpenShift requires.
    pub security_context: Option<PodSecurityContext>,

    /// Additional labels for the pods.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 100))]
    pub labels: BTreeMap<String, String>,

    /// Additional annotations for the pods.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 100))]
    pub annotations: BTreeMap<String, String>,
}

/// Not every API server enforces `format: int32`, and a larger number would fail to deserialize.
fn bound_int32(schema: &mut Schema) {
    if schema.get("format").is_some_and(|format| format == "int32") {
        schema.insert("minimum".to_owned(), i32::MIN.into());
        schema.insert("maximum".to_owned(), i32::MAX.into());
    }
}

/// The resource requests and limits of a container.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Resources {
    /// The resources that the container requests, such as cpu: 500m.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, Amount>,

    /// The most resources that the container may use.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub limits: BTreeMap<String, Amount>,
}

/// A resource quantity, such as 500m, 2 or 0.5.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(untagged)]
#[schemars(schema_with = "amount_schema")]
pub enum Amount {
    #[strum(to_string = "{0}")]
    Number(serde_json::Number),
    #[strum(to_string = "{0}")]
    Text(String),
    /// A value that was stored before the schema refused it. The cluster reports `InvalidSpec`.
    #[strum(to_string = "{0}")]
    Invalid(serde_json::Value),
}

const QUANTITY_PATTERN: &str =
    r"^ *[+]?([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)? *$";

/// No Kubernetes schema type allows both a fraction and a string, and CEL cannot see an untyped
/// field. So the field is untyped, and each unwanted type gets a constraint that no value meets.
fn amount_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "x-kubernetes-preserve-unknown-fields": true,
        "pattern": QUANTITY_PATTERN,
        "maxProperties": 0,
        "maxItems": 0,
        "not": {"enum": [true, false, {}, []]},
    })
}

/// What a new managed cluster starts with.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "!has(self.snapshot) || !has(self.backup)", "message": "give snapshot or backup, not both"}]))]
pub struct Bootstrap {
    /// Restores the cluster from the backups of a cluster, which may be gone.
    pub backup: Option<BackupSource>,

    /// Restores the cluster from a snapshot, or from a former member's volume.
    pub snapshot: Option<SnapshotSource>,

    /// The lowest revision to start at. Set it so that a tenant can migrate here from an etcd with a high revision.
    #[schemars(range(min = 1, max = 8_000_000_000_000_000_i64))]
    pub min_revision: Option<i64>,
}

/// Where the data to restore is.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotSource {
    /// The name of a PersistentVolumeClaim in the same namespace that holds the data.
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub claim_name: String,

    /// The path of a file from `etcdctl snapshot save` on that volume. If omitted, the volume must be a former member's, and its database is restored.
    #[schemars(length(min = 1, max = 1024))]
    pub path: Option<String>,
}
