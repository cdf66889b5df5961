//! Builds the planner's input from the Kubernetes objects and etcd's answers.

use std::time::Duration;

use api::{ClusterPhase, Template, names};
use etcd::Version;
use etcd::health::{Health, Member};
use etcd::metrics::Progress;
use kube::ResourceExt;

use super::cluster::{ManagedCluster, origin, replicas};
use super::member_status::{Availability, EtcdStatus};
use super::plan::{ClusterState, Desired, revision_above};
use super::template::FIRST_WITH_REVISION_BUMP;
use crate::context::ClusterScope;
use crate::runtime::is_terminating;

const FALLBACK_DEADLINE: Duration = Duration::from_secs(600);

/// `wanted` is absent while the spec is invalid.
pub async fn cluster_state(
    scope: &ClusterScope<'_>,
    cluster: &ManagedCluster<'_>,
    etcd: &EtcdStatus,
    wanted: Option<&Template>,
    is_defragmenting: bool,
) -> ClusterState {
    let ManagedCluster { spec, status, layout, inventory } = cluster;
    let recover_from = scope.object.annotations().get(names::RECOVER_FROM).map(|text| {
        let (member, token) = text.trim().split_once('/').unwrap_or((text, ""));
        (member.to_owned(), token.to_owned())
    });
    let recovery_source = recover_from.as_ref().and_then(|(name, _)| status.member(name));
    let is_survivor_reachable =
        match recovery_source.filter(|_| matches!(etcd.availability, Availability::NoQuorum)) {
            Some(member) => Progress::ask(&layout.metrics_endpoint(&member.name)).await.is_some(),
            None => false,
        };
    let now = api::now().0;
    let members = status.members.iter().map(|member| {
        let report = etcd.member(layout, &member.name).and_then(Member::report);
        let mut actual =
            inventory.observed_member(member, layout, report.map(|report| report.version), now);
        // `kubectl delete` by category deletes the EtcdMembers with the cluster. They must not be replaced then.
        actual.is_deleted &= !is_terminating(&*scope.object);
        (member.name.clone(), actual)
    });
    let version = wanted.map(|it| &it.version).or(status.version.as_ref()).unwrap_or(&spec.version);
    let bootstrap = spec.bootstrap.as_ref();
    let backup =
        bootstrap.and_then(|from| from.backup.as_ref()).and(scope.status.restored_from.as_ref());
    let above_backup = backup.map(|it| revision_above(it.last_revision, now));
    ClusterState {
        desired: Desired {
            replicas: replicas(spec),
            revision: wanted.map(Template::revision),
            origin: origin(spec, status),
            has_snapshot: bootstrap.is_some_and(|from| from.snapshot.is_some()),
            min_revision: bootstrap.and_then(|from| from.min_revision).max(above_backup),
            can_bump_revision: Version::parse(version) >= Some(FIRST_WITH_REVISION_BUMP),
            is_ephemeral: layout.is_ephemeral,
            deadline: spec.progress_deadline.parse().unwrap_or(FALLBACK_DEADLINE),
            recover_from,
        },
        members: members.collect(),
        etcd: etcd.state(layout),
        next_name: layout.member_name(status.named),
        next_token: format!("{:08x}", rand::random::<u32>()),
        is_defragmenting,
        is_survivor_reachable,
        now,
    }
}

/// Records the oldest etcd version that runs, against which an upgrade is checked.
pub fn record_version(cluster: &mut ManagedCluster<'_>, etcd: &EtcdStatus) {
    let ManagedCluster { status, inventory, .. } = cluster;
    let all_voters_answer =
        |health: &&Health| health.members.iter().all(|it| it.learner || it.contact.is_some());
    if let Some(version) = etcd.health().filter(all_voters_answer).and_then(Health::oldest_version)
    {
        status.version = Some(version.to_string());
    } else if status.version.is_none() && status.phase > ClusterPhase::Seeding {
        // The status was lost, and an upgrade has to be checked even while members are down.
        let members = status.members.iter().filter_map(|it| inventory.members.get(&it.name));
        let versions = members.filter_map(|member| {
            let reported = member.status.as_ref().and_then(|status| status.version.as_ref());
            Version::parse(reported.unwrap_or(&member.spec.template.version))
        });
        status.version = versions.min().map(|version| version.to_string());
    }
}
