//! `status.managed`: what the operator has decided about a managed cluster.
//!
//! This is a stored format. The operator writes each decision here before it acts on it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The operator's record of a managed cluster's members and of changes in progress.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ManagedStatus {
    /// The bootstrap phase: Seeding, Securing, Growing, then Running. It never goes back.
    pub phase: ClusterPhase,

    /// The DNS domain in the members' URLs.
    pub domain: String,

    /// A digest of the settings that the first member is bootstrapped from.
    pub origin: String,

    /// The size and the member settings that the operator is working toward.
    pub target: Goal,

    /// The number of member names that have been used. No name is used twice.
    pub named: u32,

    /// The members, including those that have yet to join and those that are being cleaned up.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<MemberEntry>,

    /// The oldest etcd version among the members when all voting members last responded.
    pub version: Option<String>,

    /// The token to put in the annotation etcdetcetc.io/recover-from. It is valid for one loss of quorum.
    pub recovery_token: Option<String>,

    /// The number of times that the cluster was rebuilt from one member. Each time it may have lost its last writes.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub recoveries: u32,

    /// The revision of the data that is being restored, once it has been measured.
    pub source_revision: Option<i64>,

    /// Set while new members keep failing. It delays adding the next member.
    pub backoff: Option<Backoff>,

    /// The value of the annotation etcdetcetc.io/rotate for which the current CAs were generated.
    pub rotation: Option<String>,

    /// Whether tenantAccess defaults to Gateway. It is decided when the cluster is made.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub default_gateway: bool,

    /// Whether the cluster's namespace is being deleted. Its tenants can then be deleted without reaching etcd.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub namespace_deleted: bool,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum ClusterPhase {
    #[default]
    Seeding,
    Securing,
    Growing,
    Running,
}

/// The state that the operator is working toward.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Goal {
    /// The number of voting members. It takes a new value from the spec once the current one is reached or overdue.
    pub replicas: u8,

    /// A digest of the settings that each member should run with.
    pub revision: String,

    /// True if no healthy member ran this revision when the cluster last had a quorum. An unproven revision is not rolled out during an outage.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unproven: bool,

    /// When the change in progress began. It is absent while there is none.
    pub since: Option<Time>,
}

/// The operator's record of one member.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct MemberEntry {
    /// The name of the member, and of its EtcdMember, StatefulSet, ConfigMap and PersistentVolumeClaim.
    pub name: String,

    /// The member's stage in its lifecycle, such as Learning or Voting.
    pub stage: Stage,

    /// The UID of the member's PersistentVolumeClaim, or of its pod with ephemeral storage. The member never runs on another volume.
    pub volume_uid: Option<String>,

    /// Why the member last failed to run. It is absent once the member runs again.
    pub trouble: Option<String>,

    /// Whether the member's data is gone or damaged.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lost: bool,

    /// Whether the member's PersistentVolumeClaim is kept after its removal, because it may hold data that no other member has.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keep_claim: bool,

    /// How much the member's restore adds to etcd's revision.
    pub revision_bump: Option<i64>,

    /// The operator's last restart of the member. It is absent once the restart has taken effect.
    pub restart: Option<Restart>,
}

impl MemberEntry {
    pub fn new(name: String, stage: Stage) -> Self {
        Self {
            name,
            stage,
            volume_uid: None,
            trouble: None,
            lost: false,
            keep_claim: false,
            revision_bump: None,
            restart: None,
        }
    }
}

/// A restart of a member that has not taken effect yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Restart {
    /// The revision or the recovery stage that the next pod should run.
    pub goal: String,

    /// The UID of the pod that was deleted.
    pub pod_uid: String,

    /// The number of pods that were deleted for this goal.
    pub count: u32,
}

/// The recent failures of new members.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Backoff {
    /// The number of new members in a row that failed and were removed.
    pub failures: u32,

    /// When the last failed member was removed.
    pub last_failure: Time,

    /// Why the last member failed.
    pub cause: String,
}

// The variants have plain comments, since doc comments would turn the schema's enum into a oneOf.
/// A member's stage in its lifecycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum Stage {
    // The first member, and the only one that may start a cluster.
    Seeding,
    // Its volume is being restored from a snapshot, or in a recovery from the survivor's volume.
    Restoring,
    // It starts alone on restored data.
    Restored,
    // It is about to be added to etcd as a learner.
    Joining,
    // etcd lists it as a learner. It may start without data.
    Learning,
    // It has data, and from now on must not start without it.
    Promoting,
    Voting,
    // It is about to be removed from etcd.
    Leaving,
    // etcd no longer lists it. Its pod is deleted, and so is its volume unless `keep_claim` is set.
    Removed,
    // A recovery has excluded it. Its pod is deleted, and its volume is kept.
    Fenced,
    // A recovery starts from it once the other members have stopped.
    Surviving,
    // It runs with --force-new-cluster.
    Forcing,
    // It is stopped, and a new member is restored from its volume at a higher revision.
    Source,
    // It restarts without --force-new-cluster, because its etcd is too old to bump the revision.
    Settling,
}

/// What a member does when it starts without data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EmptyStart {
    Bootstrap,
    Join,
    /// It exits. A voter that rejoined without its data would have forgotten its votes.
    Refuse,
}

impl Stage {
    pub fn empty_start(self) -> EmptyStart {
        match self {
            Self::Seeding => EmptyStart::Bootstrap,
            Self::Learning => EmptyStart::Join,
            _ => EmptyStart::Refuse,
        }
    }

    pub fn runs_etcd(self) -> bool {
        !matches!(self, Self::Restoring | Self::Joining | Self::Source) && !self.has_left()
    }

    /// Whether the member is bootstrapping a cluster that no client can reach yet.
    pub fn is_seed(self) -> bool {
        matches!(self, Self::Seeding | Self::Restoring | Self::Restored)
    }

    /// Whether a recovery starts from the member.
    pub fn is_survivor(self) -> bool {
        matches!(self, Self::Surviving | Self::Forcing | Self::Source | Self::Settling)
    }

    /// Whether the member has all of the cluster's data, apart from replication lag.
    pub fn is_up_to_date(self) -> bool {
        self == Self::Voting || self.is_survivor()
    }

    pub fn has_left(self) -> bool {
        matches!(self, Self::Removed | Self::Fenced)
    }
}

impl ManagedStatus {
    pub fn member(&self, name: &str) -> Option<&MemberEntry> {
        self.members.iter().find(|entry| entry.name == name)
    }

    pub fn is_paused(&self) -> bool {
        self.target.replicas == 0
    }

    /// Whether the client Service routes to `entry`.
    pub fn serves_clients(&self, entry: &MemberEntry) -> bool {
        entry.stage == Stage::Voting && self.phase >= ClusterPhase::Growing
    }
}
