//! `EtcdTenantMigration`: one move of a live tenant to another etcd.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::condition::impl_status;
use super::{ConditionType, Conditions, DurationText, ObjectKey, Reason};

/// Which tenant to move, where to, and how to cut over.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[kube(
    group = "etcdetcetc.io",
    version = "v1alpha1",
    kind = "EtcdTenantMigration",
    doc = "Moves a live tenant to another etcd without losing an acknowledged write.",
    shortname = "etcdtm",
    category = "etcdetcetc",
    status = "MigrationStatus",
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
    printcolumn(name = "Target", type_ = "string", json_path = ".spec.target.name"),
    printcolumn(name = "Keys", type_ = "integer", json_path = ".status.keys"),
    printcolumn(name = "Total", type_ = "integer", json_path = ".status.totalKeys"),
    printcolumn(name = "Lag", type_ = "integer", json_path = ".status.lagRevisions"),
    printcolumn(
        name = "Pause-ms",
        type_ = "integer",
        json_path = ".status.pauseMilliseconds",
        priority = "1"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct MigrationSpec {
    /// The EtcdTenant to move. It cannot be changed.
    #[x_kube(validation = Rule::new("self == oldSelf").message("tenantRef is immutable; create another migration"))]
    pub tenant_ref: ObjectKey,

    /// The EtcdCluster that the tenant is stored on before the move. It cannot be changed.
    #[x_kube(validation = Rule::new("self == oldSelf").message("source is immutable; create another migration"))]
    pub source: ObjectKey,

    /// The EtcdCluster to move the tenant to. It may be the source, to change between direct access and the gateway there. It cannot be changed.
    #[x_kube(validation = Rule::new("self == oldSelf").message("target is immutable; create another migration"))]
    pub target: ObjectKey,

    /// When to switch the tenant to the target. Automatic switches once the copy is verified. Manual keeps the copy in sync until this is changed to Automatic.
    #[serde(default)]
    pub cutover: Cutover,

    /// The longest time that the cutover may block writes. After that, writes resume on the source and the cutover is retried.
    #[serde(default = "default_max_pause")]
    pub max_pause: DurationText,

    /// Preserve raises the target's revision above the source's, so that clients can resume their watches. Reset does not, and every client must then restart. A gateway keeps revisions either way. It cannot be changed.
    #[serde(default)]
    #[x_kube(validation = Rule::new("self == oldSelf").message("revisions is immutable; create another migration"))]
    pub revisions: Revisions,

    /// How long clients may keep watching the source after the cutover. With Preserve, the target's revision starts ahead by as much as the source's other users write in this time. A move between gateways does not need it.
    #[serde(default = "default_reconnect_window")]
    pub reconnect_window: DurationText,

    /// How long after completion to delete the tenant's stale keys from the source. By default they are kept.
    pub delete_source_after: Option<DurationText>,
}

impl MigrationSpec {
    /// With the defaults for all else.
    pub fn new(tenant_ref: ObjectKey, source: ObjectKey, target: ObjectKey) -> Self {
        let (cutover, revisions, delete_source_after) = Default::default();
        let (max_pause, reconnect_window) = (default_max_pause(), default_reconnect_window());
        Self {
            tenant_ref,
            source,
            target,
            cutover,
            max_pause,
            revisions,
            reconnect_window,
            delete_source_after,
        }
    }
}

fn default_max_pause() -> DurationText {
    DurationText::new("5s")
}

fn default_reconnect_window() -> DurationText {
    DurationText::new("1m")
}

/// When a migration switches its tenant to the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Cutover {
    #[default]
    Automatic,
    Manual,
}

/// Whether a migration raises the target's revision above the source's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Revisions {
    #[default]
    Preserve,
    Reset,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, IntoStaticStr,
)]
pub enum Phase {
    #[default]
    Pending,
    Copying,
    Syncing,
    CuttingOver,
    Completed,
    Failed,
}

impl Phase {
    /// Whether nothing is copied any more.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Completed | Self::Failed)
    }
}

/// The progress of the migration.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct MigrationStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: Option<i64>,

    /// The migration's conditions. Synced is True once the copy has caught up and is verified. Ready is True once the move is complete.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,

    /// The phase: Pending, Copying, Syncing, CuttingOver, Completed or Failed. While it is Pending, nothing has been changed.
    pub phase: Phase,

    /// The number of keys that have been copied.
    pub keys: i64,

    /// The number of keys that the tenant has.
    pub total_keys: i64,

    /// The total size of the keys and values in bytes, when they were last copied or verified.
    pub bytes: i64,

    /// The number of revisions by which the copy is behind the source.
    pub lag_revisions: i64,

    /// How long the cutover blocked writes: from making the source read-only until the target's endpoints were published, or until the same gateway served it there. It is absent if the operator restarted in between.
    pub pause_milliseconds: Option<i64>,

    /// The source revision that the copy resumes from after a restart.
    pub resume_revision: Option<i64>,

    /// True while the migration has changes to finish or undo in either etcd. Neither cluster can be deleted meanwhile.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unfinished: bool,

    /// When the move was completed.
    pub completion_time: Option<Time>,

    /// True once the source's keys have been deleted, as deleteSourceAfter asks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub source_keys_deleted: bool,
}

impl_status!(MigrationStatus);

impl EtcdTenantMigration {
    pub fn phase(&self) -> Phase {
        self.status.as_ref().map(|status| status.phase).unwrap_or_default()
    }

    /// The clusters whose deletion this migration blocks.
    pub fn blocked_clusters(&self) -> impl Iterator<Item = &ObjectKey> {
        let is_unfinished = self.status.as_ref().is_some_and(|status| status.unfinished);
        [&self.spec.source, &self.spec.target].into_iter().filter(move |_| is_unfinished)
    }

    /// Whether a cutover may be blocking the tenant's writes, or may be about to.
    pub fn may_block_writes(&self) -> bool {
        self.status.as_ref().is_some_and(|status| {
            let synced = status.conditions.get(ConditionType::Synced);
            let has_stopped = synced.is_some_and(|it| it.reason == <&str>::from(Reason::Paused));
            status.unfinished && status.phase != Phase::Failed && !has_stopped
        })
    }
}
