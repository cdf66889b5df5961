//! Conditions, and the reasons that they give.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, IntoStaticStr};

/// The `type` of a condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr)]
pub enum ConditionType {
    Ready,
    Stalled,
    Reconciling,
    Paused,
    Degraded,
    Progressing,
    Resized,
    Patched,
    StatusAllowed,
    PeerIsolated,
    CanIssueCertificates,
    WithinQuota,
    SelfContained,
    PrefixCurrent,
    ReferenceCurrent,
    Migrating,
    Synced,
    BackedUp,
    FullLimits,
}

/// The reason of `Progressing=False` when a change to a managed cluster is overdue.
pub const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";

/// The reason of `BackedUp=False` on a managed cluster that has no `spec.backup`.
pub const NOT_CONFIGURED: &str = "NotConfigured";

/// Why an object is not Ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, IntoStaticStr)]
pub enum Reason {
    InvalidSpec,
    SecretNotFound,
    InvalidSecret,
    OutputConflict,
    KubernetesError,
    Unreachable,
    #[strum(serialize = "TLSFailed")]
    TlsFailed,
    AuthFailed,
    AuthDisabled,
    NoQuorum,
    AlarmActive,
    StoreChanged,
    TenantsRemain,
    Bootstrapping,
    Paused,
    DataExists,
    RestoreFailed,
    ClusterNotFound,
    ClusterNotReady,
    NamespaceNotAllowed,
    IdentityConflict,
    PrefixConflict,
    CertificatesNotConfigured,
    QuotaExceeded,
    DataLost,
    DeletionBlocked,
    InProgress,
    TenantNotFound,
    WrongSource,
    AlreadyMigrating,
    SameStore,
    TargetNotEmpty,
    TargetTooSmall,
    LeaseConflict,
    RevisionGapTooLarge,
    VerificationFailed,
    KeysOutsidePrefix,
    AccessDenied,
    StoreNotFound,
    StoreNotReady,
    NoBackup,
    NotRecoverable,
    BackupDamaged,
    TenantBusy,
    Restoring,
    GatewayNotFound,
    GatewayNotReady,
    NoReplica,
    Unschedulable,
    TenantsBlocked,
    AwaitingCutover,
    Importing,
    GatewayRequired,
    SourceChanged,
}

/// A reason, with a message that names the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem { reason: self, message: message.into() }
    }
}

impl Problem {
    pub fn invalid_field(field: &str, fault: impl std::fmt::Display) -> Self {
        Reason::InvalidSpec.because(format!("{field}: {fault}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

/// A condition without its type, time and generation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConditionUpdate {
    pub status: ConditionStatus,
    pub reason: &'static str,
    pub message: String,
}

impl ConditionStatus {
    pub fn because(self, reason: &'static str, message: impl Into<String>) -> ConditionUpdate {
        ConditionUpdate { status: self, reason, message: message.into() }
    }
}

impl From<&Problem> for ConditionUpdate {
    fn from(problem: &Problem) -> Self {
        ConditionStatus::False.because(problem.reason.into(), &problem.message)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline, extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
pub struct Conditions(Vec<Condition>);

impl Conditions {
    pub fn get(&self, kind: ConditionType) -> Option<&Condition> {
        self.0.iter().find(|c| c.type_ == <&str>::from(kind))
    }

    pub fn is(&self, kind: ConditionType, status: ConditionStatus) -> bool {
        self.get(kind).is_some_and(|c| c.status == <&str>::from(status))
    }

    /// `lastTransitionTime` changes only with the status, so that repeating an update changes nothing.
    pub fn set(&mut self, kind: ConditionType, update: ConditionUpdate, generation: Option<i64>) {
        self.put(Condition {
            type_: kind.to_string(),
            status: update.status.to_string(),
            reason: update.reason.to_owned(),
            message: update.message,
            observed_generation: generation,
            last_transition_time: now(),
        });
    }

    /// Makes `kind` true with the reason and message of `cause`, or removes it if there is no cause.
    pub fn derive(&mut self, kind: ConditionType, cause: Option<ConditionType>) {
        let Some(cause) = cause.and_then(|cause| self.get(cause)).cloned() else {
            return self.remove(kind);
        };
        let (type_, status) = (kind.to_string(), ConditionStatus::True.to_string());
        self.put(Condition { type_, status, last_transition_time: now(), ..cause });
    }

    fn put(&mut self, mut new: Condition) {
        let Some(old) = self.0.iter_mut().find(|old| old.type_ == new.type_) else {
            return self.0.push(new);
        };
        if old.status == new.status {
            new.last_transition_time = old.last_transition_time.clone();
        }
        *old = new;
    }

    /// The reason of the Ready condition, which is `Ready` while it is true.
    pub fn ready_reason(&self) -> Option<&str> {
        self.get(ConditionType::Ready).map(|ready| ready.reason.as_str())
    }

    pub fn remove(&mut self, kind: ConditionType) {
        self.0.retain(|c| c.type_ != <&str>::from(kind));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The current time, in the whole seconds that Kubernetes stores.
pub fn now() -> Time {
    whole_seconds(Timestamp::now())
}

/// Rounds a time as Kubernetes does, so that a status equals what is read back.
pub fn whole_seconds(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

/// What the status of every kind has.
pub trait Status: Clone + Default + PartialEq + Serialize + DeserializeOwned + Send + Sync {
    fn conditions(&self) -> &Conditions;
    fn conditions_mut(&mut self) -> &mut Conditions;
    fn observe(&mut self, generation: Option<i64>);
}

macro_rules! impl_status {
    ($status:ty) => {
        impl $crate::Status for $status {
            fn conditions(&self) -> &Conditions {
                &self.conditions
            }

            fn conditions_mut(&mut self) -> &mut Conditions {
                &mut self.conditions
            }

            fn observe(&mut self, generation: Option<i64>) {
                self.observed_generation = generation;
            }
        }
    };
}
pub(super) use impl_status;
