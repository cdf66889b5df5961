//! Writes a tenant's status and Events.

use api::{AccessMode, ConditionStatus, ConditionType, LastSeen, whole_seconds};
use etcd::auth::Change;
use etcd::record::{Record, State};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{TenantScope, is_migrating};
use crate::accounts::credentials::Credentials;
use crate::accounts::quota::QuotaUsage;
use crate::accounts::{Tenancy, identity};
use crate::runtime::PendingEvent;

/// Emits an Event for the `changes` that undid someone's edits in etcd.
pub fn drift(
    scope: &mut TenantScope<'_>,
    quota: QuotaUsage,
    changes: &[Change],
    was_password_changed: bool,
) {
    // Quotas, migrations and restores change the grant on purpose.
    let is_grant_expected = quota.excess().is_some()
        || quota.is_restoring
        || scope.status.conditions.is(ConditionType::WithinQuota, ConditionStatus::False)
        || is_migrating(&scope.status);
    let drift =
        changes.iter().filter(|it| !(is_grant_expected && matches!(it, Change::Grant { .. })));
    let mut causes: Vec<String> = drift.map(cause_of).collect();
    causes.extend(was_password_changed.then(|| "the password was changed".to_owned()));
    causes.dedup();
    if !causes.is_empty() {
        let message = format!("undid changes made in etcd: {}", causes.join(", "));
        scope.emit(PendingEvent::warning("DriftRepaired", message));
    }
}

fn cause_of(change: &Change) -> String {
    match change {
        Change::AddRole { .. } => "the role was deleted".to_owned(),
        Change::Grant { .. } => "the permission on the prefix was changed".to_owned(),
        Change::Revoke { .. } => "the role had another permission".to_owned(),
        Change::AddUser { .. } | Change::DeleteUser { .. } | Change::DeleteRole { .. } => {
            "the user was deleted".to_owned()
        }
        Change::SetPassword { .. } => "the password was changed".to_owned(),
        Change::GiveRole { .. } => "the user lacked its role".to_owned(),
        Change::TakeRole { role, .. } => format!("the user also had the role {role:?}"),
    }
}

pub fn location(scope: &mut TenantScope<'_>, tenancy: &Tenancy) {
    scope.status.cluster = Some(tenancy.store.cluster.clone());
    scope.status.role = Some(tenancy.entry.role.clone());
    scope.status.last_seen = Some(tenancy.last_seen());
    // The old cluster's gateway must not show beside the new one, which would restart its members for it.
    if let Some(record) = tenancy.own_record().filter(|it| it.state != State::Released) {
        scope.status.gateway = record.area.as_ref().map(|area| area.gateway.clone());
    }
}

pub fn provisioned(
    scope: &mut TenantScope<'_>,
    tenancy: &Tenancy,
    record: &Record,
    credentials: &Credentials,
) {
    let store = &tenancy.store;
    if scope.status.username.is_some() && scope.status.rotation != credentials.rotation {
        scope.emit(if credentials.password.is_some() && !credentials.is_generated {
            let message = "the password comes from spec.passwordSecretRef; change it there";
            PendingEvent::warning("NotRotated", message)
        } else {
            PendingEvent::normal("Rotated", "new credentials are published")
        });
    }
    let status = &mut scope.status;
    status.cluster = Some(store.cluster.clone());
    let earlier = status.last_seen.take().filter(|seen| seen.timeline == store.timeline.id);
    let key_revision = earlier.and_then(|seen| seen.key_revision);
    status.last_seen = Some(LastSeen { key_revision, ..tenancy.last_seen() });
    status.gateway = record.area.as_ref().map(|area| area.gateway.clone());
    status.access =
        Some(if record.area.is_some() { AccessMode::Gateway } else { AccessMode::Direct });
    status.prefix = Some(record.prefix.to_string());
    status.username = Some(credentials.username.clone());
    status.rotation.clone_from(&credentials.rotation);
    status.certificate_expiry = credentials.identity.as_ref().map(|it| Time(it.leaf().not_after));

    let assigned = identity::assigned_prefix(scope.key, &store.policy.chosen_prefixes);
    // A tenant that is applied again looks for its keys only in its selector's namespace.
    let (has_moved, field) = match &scope.object.spec.cluster_selector {
        Some(selector) => (
            *selector.namespace.as_ref().unwrap_or(&scope.key.namespace) != store.cluster.namespace,
            "clusterSelector.namespace",
        ),
        None => (scope.object.referenced_cluster() != store.cluster, "clusterRef"),
    };
    let mut warn_if = |applies: bool, kind, reason, message: &str| {
        scope.set_or_remove(kind, applies.then(|| ConditionStatus::False.because(reason, message)));
    };
    let needs_own =
        record.area.is_none() && store.demands_certificate && credentials.identity.is_none();
    let message = "etcd demands a client certificate, and the cluster cannot issue one; bring a certificate that etcd trusts, or have its owner set spec.tenantCertificates";
    warn_if(needs_own, ConditionType::SelfContained, "ClientCertificateRequired", message);

    let message = format!(
        "the cluster now assigns {assigned}, but a prefix never changes; set it back to {} in spec.tenantOverrides",
        record.prefix
    );
    warn_if(assigned != record.prefix, ConditionType::PrefixCurrent, "OverrideChanged", &message);

    let message = format!(
        "the tenant is stored on {}; point spec.{field} at it before the old cluster is retired",
        store.cluster
    );
    warn_if(has_moved, ConditionType::ReferenceCurrent, "Moved", &message);

    let migrating = match &record.state {
        State::Leaving { migration } => Some(ConditionStatus::True.because(
            "InProgress",
            format!("the EtcdTenantMigration {} is moving it", migration.name),
        )),
        _ => None,
    };
    scope.set_or_remove(ConditionType::Migrating, migrating);
}

/// Repeats the cluster's `BackedUp`, without its message, which is for the cluster's owner.
pub fn backup(scope: &mut TenantScope<'_>) {
    let cluster =
        scope.status.cluster.as_ref().and_then(|key| scope.context.index.clusters.get(key));
    let condition =
        cluster.as_ref().and_then(|it| it.status.as_ref()?.conditions.get(ConditionType::BackedUp));
    let condition = condition.map(|it| match it.reason.as_str() {
        _ if it.status == "True" => {
            ConditionStatus::True.because("Current", "the cluster's backup is current")
        }
        api::NOT_CONFIGURED => ConditionStatus::False.because(
            api::NOT_CONFIGURED,
            "the cluster has no backup; its owner can set spec.backup",
        ),
        _ => ConditionStatus::False.because(
            "Behind",
            "the cluster's backup is not current; the EtcdCluster's status says why",
        ),
    });
    scope.set_or_remove(ConditionType::BackedUp, condition);
}

/// Reports by when clients must have loaded the current Secret.
pub fn grace_period(scope: &mut TenantScope<'_>, tenancy: &Tenancy) {
    let retiring = tenancy.own_record().into_iter().flat_map(|record| &record.retiring);
    let ca_change = tenancy.store.issuer.iter().flatten().filter_map(|issuer| issuer.grace_end);
    let earliest = retiring.filter_map(|old| old.until).chain(ca_change).min();
    scope.status.previous_certificate_expiry = earliest.map(whole_seconds);
}

pub fn quota(scope: &mut TenantScope<'_>, quota: QuotaUsage) {
    let is_new = !scope.status.conditions.is(ConditionType::WithinQuota, ConditionStatus::False);
    if let Some(problem) = quota.excess().filter(|_| is_new) {
        scope.emit(PendingEvent::warning(problem.reason.into(), problem.message));
    }
    scope.set_or_remove(ConditionType::WithinQuota, quota.condition());
}
