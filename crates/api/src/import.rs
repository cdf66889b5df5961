//! `EtcdTenantImport`: fills a gateway tenant from an etcd that the operator does not run.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::condition::impl_status;
use super::{Conditions, Cutover, ObjectKey, Phase, names};

/// Which etcd to copy, into which tenant, and when to stop following it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[kube(
    group = "etcdetcetc.io",
    version = "v1alpha1",
    kind = "EtcdTenantImport",
    doc = "Copies a live etcd into an empty gateway tenant, with its leases and revisions. It never writes to that etcd.",
    shortname = "etcdti",
    category = "etcdetcetc",
    status = "ImportStatus",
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
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Tenant", type_ = "string", json_path = ".spec.tenantRef.name"),
    printcolumn(name = "Keys", type_ = "integer", json_path = ".status.keys"),
    printcolumn(name = "Total", type_ = "integer", json_path = ".status.totalKeys"),
    printcolumn(name = "Lag", type_ = "integer", json_path = ".status.lagRevisions"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct ImportSpec {
    /// The EtcdTenant to fill. A gateway has to serve it, and it has to be empty. It cannot be changed.
    #[x_kube(validation = Rule::new("self == oldSelf").message("tenantRef is immutable; create another import"))]
    pub tenant_ref: ObjectKey,

    /// The etcd to copy.
    #[x_kube(validation = Rule::new("self.prefix == oldSelf.prefix").message("source.prefix is immutable; create another import"))]
    pub source: ImportSource,

    /// When to open the tenant. Manual follows the source until this is changed to Automatic. Automatic opens it once the copy is verified and nothing writes to the source.
    #[serde(default = "manual")]
    pub cutover: Cutover,
}

fn manual() -> Cutover {
    Cutover::Manual
}

/// An etcd that is only read.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ImportSource {
    /// Its client URLs.
    #[schemars(length(min = 1, max = 32), inner(length(max = 4096)))]
    pub endpoints: Vec<String>,

    /// A Secret with the keys of an EtcdCluster's authSecretRef, for a user who may read every key. Leave it out for an etcd with neither TLS nor auth.
    pub secret_ref: Option<ObjectKey>,

    /// Only the keys that begin with this are copied. They keep their names. By default all keys are. It cannot be changed.
    #[serde(default)]
    #[schemars(length(max = 1024))]
    pub prefix: String,
}

/// The progress of the import.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ImportStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: Option<i64>,

    /// The import's conditions. Synced is True while the tenant has every write of the source. Ready is True once the tenant is open too.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,

    /// The phase: Pending, Copying, Syncing, CuttingOver, Completed or Failed. While it is Pending, nothing has been changed.
    pub phase: Phase,

    /// The number of keys that have been copied.
    pub keys: i64,

    /// The number of keys that the source has.
    pub total_keys: i64,

    /// The total size of the keys and values in bytes, when they were last copied or verified.
    pub bytes: i64,

    /// The number of revisions by which the copy is behind the source.
    pub lag_revisions: i64,

    /// The source revision that the copy resumes from after a restart. After the cutover, the source has been searched for late writes up to it.
    pub resume_revision: Option<i64>,

    /// The source's revision at the cutover. The tenant has every write up to it.
    pub source_revision: Option<i64>,

    /// The first write to the source after the cutover. The tenant does not have it.
    pub late_write: Option<LateWrite>,

    /// When the tenant was opened.
    pub completion_time: Option<Time>,
}

impl_status!(ImportStatus);

/// A put or a delete on the source, other than the end of a lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct LateWrite {
    /// The key, escaped and cut short.
    pub key: String,
    /// The source's revision of the write.
    pub revision: i64,
}

impl EtcdTenantImport {
    /// Identifies the import in its tenant's record. One that is applied again has the same ID.
    pub fn id(&self) -> String {
        names::fingerprint(&(self.name_any(), &self.spec.source.prefix))
    }

    pub fn phase(&self) -> Phase {
        self.status.as_ref().map(|status| status.phase).unwrap_or_default()
    }
}
