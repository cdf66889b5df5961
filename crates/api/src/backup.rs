//! `spec.backup` of a cluster, `bootstrap.backup`, and their parts of the status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DurationText, LocalRef, ObjectKey, TimeText};

/// Continuous backups of the whole etcd.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("duration(self.flushInterval) >= duration('100ms') && duration(self.flushInterval) <= duration('1h')")
    .message("flushInterval must be from 100ms to 1h"))]
#[x_kube(validation = Rule::new("duration(self.retention) >= duration('1s')")
    .message("retention must be 1s or longer; to keep backups for good, write 876000h"))]
pub struct BackupSpec {
    /// The EtcdBackupStore to write to, in the cluster's namespace.
    pub store_ref: LocalRef,

    /// When to take a new base, as a cron schedule in UTC. The default is daily, at a time that depends on the cluster's name.
    #[schemars(length(max = 256))]
    #[x_kube(validation = Rule::new("self.matches('^[[:space:]]*(@[a-z]+|([^[:space:]=]+[[:space:]]+){4}[^[:space:]]+)[[:space:]]*$')")
        .message("schedule must have five fields, in UTC, like \"0 3 * * *\""))]
    pub schedule: Option<String>,

    /// How long a write may wait before it is stored. If etcd is destroyed, the writes of this time and 2s more can be lost.
    #[serde(default = "default_flush_interval")]
    pub flush_interval: DurationText,

    /// How far back a restore has to be able to go. Older backups are deleted.
    #[serde(default = "default_retention")]
    pub retention: DurationText,
}

fn default_flush_interval() -> DurationText {
    DurationText::new("5s")
}

fn default_retention() -> DurationText {
    DurationText::new("168h")
}

/// What the backups can restore.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct BackupStatus {
    /// The start of the latest window. Every second of a window can be restored.
    pub recoverable_from: Option<Time>,

    /// The end of that window. It moves at most once a minute, and stands still while nothing is written to etcd.
    pub recoverable_until: Option<Time>,

    /// The ten longest of the earlier windows. The time between two windows is a gap.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub earlier_windows: Vec<RecoveryWindow>,

    /// When the newest base was taken.
    pub last_base: Option<Time>,

    /// When a base was last read back and found whole.
    pub last_verified: Option<Time>,
}

/// A span of time in which every second can be restored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RecoveryWindow {
    /// The first second.
    pub from: Time,
    /// The last second.
    pub until: Time,
}

/// The backup that a new cluster starts with.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("!has(self.time) || !has(self.revision)").message("give time or revision, not both"))]
pub struct BackupSource {
    /// The EtcdBackupStore to read from, in the cluster's namespace.
    pub store_ref: LocalRef,

    /// The EtcdCluster that was backed up. It need not exist.
    pub cluster: ObjectKey,

    /// The second to restore, such as 2027-01-05T10:00:00Z. With neither time nor revision, the latest keys are restored.
    pub time: Option<TimeText>,

    /// The revision to restore.
    #[schemars(range(min = 1))]
    pub revision: Option<i64>,

    /// The storeId of the etcd that was backed up. It is needed only where the store has backups of several etcds of this name, and the choice is not clear.
    #[schemars(length(min = 1, max = 64))]
    pub store_id: Option<String>,
}

/// The backup that a managed cluster was started from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestoredFrom {
    /// A digest of spec.managed.bootstrap.backup.
    pub digest: String,
    /// When the operator chose this backup.
    pub time: Time,
    /// The EtcdCluster that was backed up.
    pub cluster: ObjectKey,
    /// The storeId of the etcd that was backed up.
    pub store_id: String,
    /// The name of the backup's folder.
    pub chain: String,
    /// The revision that is restored.
    pub revision: i64,
    /// The highest revision in that cluster's backups. The new cluster starts above it.
    pub last_revision: i64,
    /// The number of keys.
    pub keys: i64,
    /// The total size of the keys and values in bytes.
    pub bytes: i64,
}
