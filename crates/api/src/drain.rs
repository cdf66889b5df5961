//! `EtcdClusterDrain`: moves every tenant off a cluster.

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::condition::impl_status;
use super::{Conditions, LabelSelector, ObjectKey};

/// Which cluster to empty, where to, and how fast.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[kube(
    group = "etcdetcetc.io",
    version = "v1alpha1",
    kind = "EtcdClusterDrain",
    doc = "Moves every tenant off an EtcdCluster, and keeps new ones from being placed there.",
    shortname = "etcddr",
    category = "etcdetcetc",
    status = "DrainStatus",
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
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterRef.name"),
    printcolumn(name = "Total", type_ = "integer", json_path = ".status.total"),
    printcolumn(name = "Moved", type_ = "integer", json_path = ".status.moved"),
    printcolumn(name = "Waiting", type_ = "integer", json_path = ".status.waiting"),
    printcolumn(name = "Blocked", type_ = "integer", json_path = ".status.blocked"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct DrainSpec {
    /// The EtcdCluster to empty. It cannot be changed.
    #[x_kube(validation = Rule::new("self == oldSelf").message("clusterRef is immutable; create another drain"))]
    pub cluster_ref: ObjectKey,

    /// Which clusters of that namespace may get the tenants. By default it is any that can take them.
    pub target_selector: Option<LabelSelector>,

    /// How many tenants are copied at once.
    #[serde(default = "default_parallelism")]
    #[schemars(range(min = 1, max = 8))]
    pub parallelism: i32,

    /// What happens to direct tenants, whose clients have to restart. Stage copies them and waits for a manual cutover. Move cuts over too. Skip leaves them.
    #[serde(default)]
    pub direct_tenants: DirectTenants,
}

fn default_parallelism() -> i32 {
    4
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DirectTenants {
    #[default]
    Stage,
    Move,
    Skip,
}

/// The progress of the drain.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct DrainStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: Option<i64>,

    /// The drain's conditions. Ready is True while the cluster has no tenant.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,

    /// The sum of moved, waiting and blocked.
    pub total: i64,

    /// The number of the drain's migrations that are complete.
    pub moved: i64,

    /// The number of tenants that are being copied, or wait for their turn or for a manual cutover.
    pub waiting: i64,

    /// The number of tenants that cannot move now.
    pub blocked: i64,

    /// The first 50 of those, each with its reason.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub blocked_tenants: Vec<BlockedTenant>,

    /// The names of the migrations that are in sync, and wait for a manual cutover.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub staged: Vec<String>,
}

impl_status!(DrainStatus);

/// A tenant that a drain cannot move.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BlockedTenant {
    /// The EtcdTenant.
    pub tenant: ObjectKey,
    /// The reason, as in a condition.
    pub reason: String,
    /// The cause and the fix.
    pub message: String,
}
