//! Checks that a tenant's prefix in etcd is not someone else's.

use api::{ObjectKey, Reason};
use etcd::Prefix;
use etcd::record::Guards;
use tokio::time::Instant;

use super::{Tenancy, identity};
use crate::runtime::Outcome;

/// Returns the prefix for a tenant that has no live record, and the guards for writing that record.
///
/// `earlier` is the prefix that the tenant had, which cannot change. A cached list of etcd's roles
/// is used only if it is newer than `since`.
pub async fn check_prefix(
    tenancy: &Tenancy,
    tenant: &ObjectKey,
    earlier: Option<&str>,
    since: Instant,
) -> Outcome<(Prefix, Guards)> {
    let (connection, chosen) = (&tenancy.store.connection, &tenancy.store.policy.chosen_prefixes);
    let prefix = identity::permitted_prefix(tenant, chosen)?;
    let conflict = |message: String| Err(Reason::PrefixConflict.because(message).into());
    let cluster = &tenancy.store.cluster;
    let restore =
        format!("give it that prefix in spec.tenantOverrides of the EtcdCluster {cluster}");
    if let Some(earlier) = earlier.filter(|it| *it != prefix.as_str()) {
        return conflict(format!(
            "the tenant has the prefix {earlier}, which cannot change to {prefix}; {restore}"
        ));
    }
    if let Some(record) = tenancy.own_record() {
        let retained = &record.prefix;
        if *retained == prefix {
            return Ok((prefix, Guards::default()));
        }
        if connection.has_keys(&record.keys()).await? {
            return conflict(format!(
                "keys of this tenant are retained under {retained}; delete them, or {restore}"
            ));
        }
    }

    if chosen.contains_key(tenant) {
        let claims = connection.claims().await?;
        let mut others = claims.prefixes.iter().filter(|(role, _)| *role != tenancy.entry.role);
        if let Some((role, theirs)) = others.find(|(_, theirs)| theirs.overlaps(&prefix)) {
            return conflict(format!(
                "the prefix {prefix} overlaps {theirs}, which holds the keys of {role}; choose another, or delete that tenant with deletionPolicy: Delete"
            ));
        }
        let guards = Guards { no_claims_after: Some(claims.revision), no_keys_under: None };
        return Ok((prefix, guards));
    }
    let adopt = "or adopt the prefix in the cluster's spec.tenantOverrides";
    if connection.has_keys(&prefix).await? {
        return conflict(format!(
            "there are keys under {prefix} that no tenant owns; remove them, {adopt}"
        ));
    }
    if let Some(role) = connection.foreign_roles(since).await?.reaching(&prefix) {
        return conflict(format!(
            "the etcd role {role:?} reaches into {prefix}; narrow it, {adopt}"
        ));
    }
    Ok((prefix.clone(), Guards { no_keys_under: Some(prefix), no_claims_after: None }))
}
