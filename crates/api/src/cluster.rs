//! `EtcdCluster`: an etcd that tenants can share.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::condition::impl_status;
use super::reference::{NAME_PATTERN, NAMESPACE_PATTERN};
use super::{
    BackupSpec, BackupStatus, Conditions, DurationText, GatewayRef, Leftovers, ManagedSpec,
    ManagedStatus, Purge, RestoredFrom, SecretRef, Size, TenantLimits, TimelineStatus,
};

/// How the operator reaches or runs the etcd, and who may use it.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[kube(
    group = "etcdetcetc.io",
    version = "v1alpha1",
    kind = "EtcdCluster",
    doc = "An etcd that tenants can share.",
    namespaced,
    shortname = "etcdc",
    category = "etcdetcetc",
    status = "ClusterStatus",
    scale(
        spec_replicas_path = ".spec.managed.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].status"#
    ),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Ready")].reason"#
    ),
    printcolumn(name = "Version", type_ = "string", json_path = ".status.version"),
    printcolumn(name = "Members", type_ = "integer", json_path = ".status.readyReplicas"),
    printcolumn(name = "Size", type_ = "string", json_path = ".status.dbSize"),
    printcolumn(name = "Tenants", type_ = "integer", json_path = ".status.tenants"),
    printcolumn(
        name = "Backup",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="BackedUp")].reason"#
    ),
    printcolumn(name = "Leader", type_ = "string", json_path = ".status.leader", priority = "1"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("has(self.endpoints) != has(self.managed) && has(self.authSecretRef) != has(self.managed)")
    .message("give either both endpoints and authSecretRef, or managed"))]
#[x_kube(validation = Rule::new("!has(self.gatewayRef) || !has(self.managed) || !has(self.managed.tenantAccess) || self.managed.tenantAccess != 'Direct'")
    .message("gatewayRef contradicts managed.tenantAccess: Direct; remove one of them"))]
#[x_kube(validation = Rule::new("has(self.managed) == has(oldSelf.managed)")
    .message("managed cannot be added or removed; make a new cluster, and migrate the tenants"))]
#[x_kube(validation = Rule::new("!has(self.managed) || !has(self.tenantCertificates) || self.managed.tls.client == 'Mutual'")
    .message("tenantCertificates needs managed.tls.client: Mutual"))]
pub struct ClusterSpec {
    /// The client URLs of an existing etcd. A URL without a scheme uses https if the Secret has a ca.crt, and http otherwise.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32), inner(length(min = 1, max = 1024)))]
    pub endpoints: Vec<String>,

    /// The Secret with root credentials for the existing etcd: username and password, tls.crt and tls.key, or both pairs. With TLS it also needs ca.crt.
    pub auth_secret_ref: Option<SecretRef>,

    /// The namespaces whose tenants may use this etcd, besides the cluster's own; "*" allows all. Removing a namespace revokes its tenants' access and keeps their keys.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(
        length(max = 10000),
        inner(length(max = 63), pattern(r"^(\*|[a-z0-9]([-a-z0-9]*[a-z0-9])?)$"))
    )]
    pub allowed_namespaces: Vec<String>,

    /// Keeps the operator from placing tenants here, by a clusterSelector or a drain. A clusterRef still works.
    pub unschedulable: Option<bool>,

    /// The number of tenants at which the operator stops placing more here. By default there is no limit.
    #[schemars(range(min = 0))]
    pub max_tenants: Option<i64>,

    /// Identifies this Kubernetes cluster as the owner of its tenants in etcd. The default is the UID of the kube-system namespace.
    #[schemars(length(min = 1, max = 253))]
    pub owner_id: Option<String>,

    /// Lets the operator issue client certificates to tenants.
    pub tenant_certificates: Option<TenantCertificates>,

    /// The EtcdGateway of this namespace that serves new tenants. Existing tenants stay as they are until they are migrated.
    pub gateway_ref: Option<GatewayRef>,

    /// A limit on each tenant's size. By default there is none.
    pub tenant_quota: Option<TenantQuota>,

    /// Limits on the load of each tenant that a gateway serves.
    pub tenant_limits: Option<TenantLimits>,

    /// Sets the key prefix, the quota or the limits of individual tenants.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["namespace", "name"]))]
    pub tenant_overrides: Vec<TenantOverride>,

    /// Configures compaction and defragmentation. By default a managed etcd gets both. An existing etcd is only compacted: always if it has a gateway, and otherwise once it is past half its quota.
    pub maintenance: Option<Maintenance>,

    /// Backs the etcd up continuously. By default there is no backup.
    pub backup: Option<BackupSpec>,

    /// Makes the operator run etcd itself. Set it instead of endpoints and authSecretRef.
    pub managed: Option<ManagedSpec>,
}

/// How client certificates are issued to tenants.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "duration(self.duration) >= duration('5s')", "message": "duration must be 5s or longer"}]))]
pub struct TenantCertificates {
    /// The Secret with the tls.crt and tls.key of the issuing CA. etcd must trust this CA for clients, and not for peers. A managed cluster has a CA of its own.
    pub ca_secret_ref: Option<SecretRef>,

    /// The lifetime of a tenant's certificate. The operator renews it after two thirds of this time.
    #[serde(default = "default_certificate_duration")]
    pub duration: DurationText,
}

pub fn default_certificate_duration() -> DurationText {
    DurationText::new("2160h")
}

/// A limit on each tenant's size.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TenantQuota {
    /// The maximum total size of a tenant's keys and values, such as 1Gi.
    pub bytes: Option<Size>,

    /// What happens to a tenant over its quota. Warn only reports it. ReadOnly also blocks a direct tenant's writes, deletes and lease renewals. Through a gateway it refuses just the puts that would pass the quota.
    #[serde(default)]
    pub action: QuotaAction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum QuotaAction {
    #[default]
    Warn,
    ReadOnly,
}

/// Settings for one tenant that replace the cluster's defaults.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TenantOverride {
    /// The tenant's namespace.
    #[schemars(length(max = 63), pattern(NAMESPACE_PATTERN))]
    pub namespace: String,

    /// The tenant's name.
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub name: String,

    /// The tenant's key prefix. The tenant adopts any keys already under it. A missing trailing slash is added. An existing tenant keeps its current prefix.
    #[schemars(length(max = 512))]
    pub prefix: Option<String>,

    /// The tenant's quota. It replaces tenantQuota.bytes.
    #[serde(default)]
    #[schemars(schema_with = "super::units::listed_size_schema")]
    pub quota_bytes: Option<Size>,

    /// The tenant's limits. Each one that is set replaces that of tenantLimits.
    pub limits: Option<TenantLimits>,
}

/// When the operator compacts and defragments the etcd.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Maintenance {
    /// How much history to keep, such as 1h. 0s turns compaction off.
    pub compact_after: Option<DurationText>,

    /// Whether to defragment the members, one at a time, to free unused disk space.
    pub defragment: Option<bool>,
}

/// The state of the etcd as last observed.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ClusterStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: Option<i64>,

    /// The Ready condition, and warnings about health and security.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,

    /// etcd's own cluster ID. It is not unique: two etcds with default settings share one.
    pub cluster_id: Option<String>,

    /// A random ID that the operator stores in etcd and pins at first contact. It tells this etcd apart from any other.
    pub store_id: Option<String>,

    /// The point that etcd's history has reached, and its last rollback, such as a restore from a snapshot.
    pub timeline: Option<TimelineStatus>,

    /// The times that the backups can restore.
    pub backup: Option<BackupStatus>,

    /// The backup that spec.managed.bootstrap.backup has led to.
    pub restored_from: Option<RestoredFrom>,

    /// The oldest etcd version among the members.
    pub version: Option<String>,

    /// The rounded size of the largest database among the members.
    pub db_size: Option<String>,

    /// The name of the member that is the leader.
    pub leader: Option<String>,

    /// The members, as etcd lists them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<MemberSummary>,

    /// The active etcd alarms, such as NOSPACE.
    pub alarms: Vec<String>,

    /// Set during a NOSPACE alarm: etcd's quota in bytes, or the database size at the alarm if etcd does not report its quota.
    pub full_at_bytes: Option<i64>,

    /// The number of tenants that are stored on this cluster.
    pub tenants: i64,

    /// The keys that no tenant of this cluster uses, as of the last resync.
    pub leftovers: Option<Leftovers>,

    /// The outcome of the annotation etcdetcetc.io/purge.
    pub purge: Option<Purge>,

    /// The admin Secret that carries this cluster's finalizer. The operator needs that Secret to revoke tenants.
    pub held_secret: Option<String>,

    /// The number of voting members of a managed cluster.
    pub replicas: Option<i32>,

    /// The number of voting members of a managed cluster that respond.
    pub ready_replicas: Option<i32>,

    /// The label selector of a managed cluster's pods.
    pub selector: Option<String>,

    /// The operator's record of a managed cluster's members and of changes in progress. Never edit it.
    pub managed: Option<ManagedStatus>,
}

impl_status!(ClusterStatus);

/// One entry of etcd's member list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MemberSummary {
    /// The member's name. It is empty until the member has started.
    pub name: String,
    /// The member's ID, in hex.
    pub id: String,
    /// The client URL that the member advertises.
    pub endpoint: String,
    /// Whether the member is a learner, which does not vote yet.
    pub learner: bool,
    /// Whether the member responded to the last health check.
    pub healthy: bool,
}

impl ClusterSpec {
    /// The name of the gateway that serves new tenants.
    pub fn gateway(&self, managed: Option<&ManagedStatus>) -> Option<&str> {
        let by_default = managed.is_some_and(|it| it.default_gateway);
        let access = self.managed.as_ref().map(|it| it.tenant_access);
        let has_default =
            access.is_some_and(|it| it.map_or(by_default, |it| it == super::AccessMode::Gateway));
        self.gateway_ref
            .as_ref()
            .map(|it| &*it.name)
            .or(has_default.then_some(super::DEFAULT_GATEWAY))
    }
}

impl EtcdCluster {
    /// See [`ClusterSpec::gateway`].
    pub fn gateway(&self) -> Option<&str> {
        self.spec.gateway(self.status.as_ref().and_then(|status| status.managed.as_ref()))
    }

    /// Whether this is a managed cluster whose namespace, and so its members, are being deleted.
    pub fn is_namespace_deleted(&self) -> bool {
        let managed = self.status.as_ref().and_then(|status| status.managed.as_ref());
        managed.is_some_and(|managed| managed.namespace_deleted)
    }

    /// The store ID that was pinned at first contact.
    pub fn pinned_store(&self) -> Option<&str> {
        self.status.as_ref()?.store_id.as_deref()
    }
}
