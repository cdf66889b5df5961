//! `EtcdTenantRestore`: one restore of a tenant's keys from a backup.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::condition::impl_status;
use super::{Conditions, LocalRef, ObjectKey, TimeText, names};

fn is_unchanged() -> String {
    let same = |field| {
        format!(
            "has(self.{field}) == has(oldSelf.{field}) && (!has(self.{field}) || self.{field} == oldSelf.{field})"
        )
    };
    let optional = ["time", "revision", "from", "keyPrefix"].map(same).join(" && ");
    format!("self.tenantRef == oldSelf.tenantRef && (oldSelf.dryRun || !self.dryRun) && {optional}")
}

/// Which tenant to restore, and to which point.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[kube(
    group = "etcdetcetc.io",
    version = "v1alpha1",
    kind = "EtcdTenantRestore",
    doc = "Puts a tenant's keys back as they were at a time or a revision, and leaves its neighbours alone.",
    namespaced,
    shortname = "etcdtr",
    category = "etcdetcetc",
    status = "RestoreStatus",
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
    printcolumn(name = "Dry-Run", type_ = "boolean", json_path = ".spec.dryRun"),
    printcolumn(name = "Put", type_ = "integer", json_path = ".status.put"),
    printcolumn(name = "Deleted", type_ = "integer", json_path = ".status.deleted"),
    printcolumn(name = "Undo", type_ = "integer", json_path = ".status.undoRevision"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("!has(self.time) || !has(self.revision)").message("give time or revision, not both"))]
#[x_kube(validation = Rule::new(is_unchanged())
    .message("the spec is immutable, except that dryRun can be turned off; create another restore"))]
pub struct RestoreSpec {
    /// The EtcdTenant that is written to, in the same namespace.
    pub tenant_ref: LocalRef,

    /// The second to go back to, such as 2027-01-05T10:00:00Z. With neither time nor revision, the latest keys are restored.
    pub time: Option<TimeText>,

    /// The revision to go back to, as the tenant's clients saw it.
    #[schemars(range(min = 1))]
    pub revision: Option<i64>,

    /// Takes the keys from this tenant of the same namespace, which may be deleted by now. They get the prefix of tenantRef.
    pub from: Option<LocalRef>,

    /// Restores only the keys that begin with this. It begins with the tenant's prefix.
    #[schemars(length(min = 1, max = 1024))]
    pub key_prefix: Option<String>,

    /// Counts the differences, and writes nothing. Turn it off to run the restore.
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, IntoStaticStr,
)]
pub enum RestorePhase {
    #[default]
    Pending,
    Restoring,
    Completed,
    Failed,
}

/// The progress of the restore.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RestoreStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: Option<i64>,

    /// The restore's conditions. Ready is True once it is complete.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,

    /// The phase: Pending, Restoring, Completed or Failed. The tenant is read-only while it is Restoring.
    pub phase: RestorePhase,

    /// Whether this is the result of a dry run.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dry_run: bool,

    /// The EtcdCluster whose backup is read.
    pub source_cluster: Option<ObjectKey>,

    /// The revision that is restored.
    pub source_revision: Option<i64>,

    /// The number of keys that are created or overwritten.
    pub put: Option<i64>,

    /// The number of keys that are deleted.
    pub deleted: Option<i64>,

    /// The number of keys that are as in the backup already.
    pub unchanged: Option<i64>,

    /// The number of keys that differ, and are left alone because they belong to a living lease.
    pub skipped: Option<i64>,

    /// The revision before the first write. A restore to it undoes this one. It is absent if the tenant's cluster has no backup.
    pub undo_revision: Option<i64>,

    /// When the operator first saw the restore, or dryRun turned off. It fails if it has not begun to write an hour later.
    pub start_time: Option<Time>,

    /// When the restore was completed.
    pub completion_time: Option<Time>,
}

impl_status!(RestoreStatus);

impl EtcdTenantRestore {
    pub fn tenant(&self) -> ObjectKey {
        ObjectKey::of(self).sibling(&self.spec.tenant_ref.name)
    }

    /// Identifies the restore in its tenant's record. One that is applied again has the same ID.
    pub fn id(&self) -> String {
        let RestoreSpec { time, revision, from, key_prefix, .. } = &self.spec;
        let second = time.as_ref().map(|it| it.parse().ok().map(|time| time.as_second()));
        names::fingerprint(&(
            self.name_any(),
            second,
            revision,
            from.as_ref().map(|it| &it.name),
            key_prefix,
        ))
    }

    /// The phase under the current spec. The result of a dry run does not count once that is turned off.
    pub fn phase(&self) -> RestorePhase {
        let status = self.status.as_ref().filter(|it| it.dry_run == self.spec.dry_run);
        status.map(|it| it.phase).unwrap_or_default()
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase(), RestorePhase::Completed | RestorePhase::Failed)
    }
}
