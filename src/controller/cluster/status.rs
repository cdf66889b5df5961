//! Describes etcd in the cluster's status.

use api::{ConditionStatus, ConditionType, ConditionUpdate, MemberSummary, Problem, rounded_size};
use etcd::Version;
use etcd::health::{Alarm, Health, Member};

use crate::clusters::Issuer;
use crate::context::ClusterScope;

pub fn update(scope: &mut ClusterScope<'_>, health: &Health) {
    let status = &mut scope.status;
    status.cluster_id = Some(health.first.cluster_id_in_hex());
    status.version = health.oldest_version().map(|version| version.to_string());
    status.db_size = Some(rounded_size(health.largest_db_bytes().unsigned_abs()));
    status.leader = health.leader().map(|leader| leader.name.clone());
    status.members = health.members.iter().map(summary).collect();
    status.alarms = health.alarms.iter().map(Alarm::to_string).collect();
    status.full_at_bytes = health
        .has_alarm(Alarm::NoSpace)
        .then(|| status.full_at_bytes.unwrap_or_else(|| health.largest_db_bytes()));
    scope.set(ConditionType::Degraded, degraded(health, scope.object.spec.managed.is_some()));
    scope.set_or_remove(ConditionType::Patched, health.oldest_version().map(patched));
    let versions = health.reports().filter_map(|report| report.version);
    scope.set_or_remove(ConditionType::StatusAllowed, versions.filter_map(status_allowed).next());
}

/// Clears the leader and the members' health when etcd does not answer.
pub fn mark_unknown(scope: &mut ClusterScope<'_>) {
    scope.status.leader = None;
    scope.status.members.iter_mut().for_each(|member| member.healthy = false);
    if scope.status.conditions.get(ConditionType::Degraded).is_some() {
        let message = "the members cannot be checked; see the Ready condition";
        scope.set(ConditionType::Degraded, ConditionStatus::Unknown.because("NotChecked", message));
    }
}

fn summary(member: &Member) -> MemberSummary {
    let reached = member.contact.as_ref().map(|(link, _)| link.endpoint.to_string());
    MemberSummary {
        name: member.name.clone(),
        id: format!("{:016x}", member.id),
        // Behind a load balancer the endpoint that reaches a member keeps changing.
        endpoint: member.client_urls.first().cloned().or(reached).unwrap_or_default(),
        learner: member.learner,
        healthy: member.contact.is_some(),
    }
}

fn degraded(health: &Health, is_managed: bool) -> ConditionUpdate {
    let down = health.members.iter().filter(|member| !member.learner && member.contact.is_none());
    let down: Vec<&str> = down.map(|member| member.name.as_str()).collect();
    if !down.is_empty() {
        let fix = if is_managed {
            "its EtcdMember may tell why, and deleting that has it replaced"
        } else {
            "restart it, or list an endpoint that reaches it"
        };
        let message = format!("no answer from {}, though the quorum holds; {fix}", down.join(", "));
        ConditionStatus::True.because("MemberDown", message)
    } else if let Some((endpoint, _)) = health.failed_endpoints.first() {
        let message =
            format!("{endpoint} does not serve, though every member does; correct spec.endpoints");
        ConditionStatus::True.because("EndpointDown", message)
    } else {
        ConditionStatus::False.because("AllHealthy", "every voting member answers")
    }
}

fn patched(version: Version) -> ConditionUpdate {
    match version.bypass_fixed_in() {
        Some(fix) => ConditionStatus::False.because(
            "AuthorizationBypass",
            format!("etcd {version} has a published authorization bypass; upgrade to {fix} or later before you host tenants that you do not trust"),
        ),
        None => ConditionStatus::True.because("NoKnownBypass", format!("this operator knows of no authorization bypass in etcd {version}")),
    }
}

fn status_allowed(version: Version) -> Option<ConditionUpdate> {
    let fix = version.status_allowed_in()?;
    Some(ConditionStatus::False.because("RootOnly", format!(
        "etcd {version} lets only root call Status, so a tenant's kube-apiserver sends every LIST to etcd and cannot stream lists, \
         and Cilium takes etcd for down; upgrade to {fix} or later"
    )))
}

pub fn can_issue(issuer: &Result<Issuer, Problem>) -> ConditionUpdate {
    match issuer {
        Ok(issuer) => ConditionStatus::True
            .because("Trusted", format!("the CA can sign until {}", issuer.authority.expiry())),
        Err(problem) => problem.into(),
    }
}

pub fn full_limits(has_room: bool) -> ConditionUpdate {
    use etcd::gate::{EXTRA_REQUEST_BYTES, EXTRA_TXN_OPS, MAX_REQUEST_BYTES, MAX_TXN_OPS};
    if has_room {
        return ConditionStatus::True
            .because("Raised", "the gateway's tenants have etcd's full default limits");
    }
    ConditionStatus::False.because("NotRaised", format!(
        "a gateway adds up to {EXTRA_TXN_OPS} operations to a transaction and a prefix to each key, so etcd refuses its tenants' very largest requests; \
         start etcd with --max-txn-ops={} and --max-request-bytes={}",
        MAX_TXN_OPS + EXTRA_TXN_OPS, MAX_REQUEST_BYTES + EXTRA_REQUEST_BYTES
    ))
}
