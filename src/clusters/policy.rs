//! A cluster's rules for tenants and for maintenance, parsed from its spec.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use api::{ClusterSpec, ObjectKey, Problem, QuotaAction, Size, TenantLimits};
use etcd::Prefix;
use etcd::gate::Limits;

#[derive(Debug, Default, PartialEq)]
pub struct Policy {
    allowed: BTreeSet<String>,
    default_quota: Option<u64>,
    quotas: BTreeMap<ObjectKey, u64>,
    action: QuotaAction,
    default_limits: Limits,
    limits: BTreeMap<ObjectKey, Limits>,
    /// The name of the gateway for new tenants.
    pub gateway: Option<String>,
    pub chosen_prefixes: BTreeMap<ObjectKey, Prefix>,
    pub maintenance: Maintenance,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    pub bytes: u64,
    pub action: QuotaAction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Maintenance {
    pub compaction: Compaction,
    pub defragment: bool,
    /// Whether history gives way when etcd fills up, since a gateway then holds writes back.
    pub compacts_early: bool,
}

/// How much history is kept where the spec does not say.
pub const DEFAULT_HISTORY: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compaction {
    #[default]
    Off,
    /// Keeps history for this long. Under NOSPACE, all of it is compacted.
    After(Duration),
    /// Compacts history older than [`DEFAULT_HISTORY`], but only while etcd is past half its quota.
    PastHalfQuota,
}

impl Policy {
    /// Also returns the first invalid field. Such a field sets no quota and causes no compaction.
    /// `has_gateway` says whether a gateway serves any of the cluster's tenants, or is to.
    pub fn new(spec: &ClusterSpec, has_gateway: bool) -> (Self, Option<Problem>) {
        let mut refused = None;
        let maintenance = spec.maintenance.clone().unwrap_or_default();
        let compact_after = maintenance.compact_after.map(|text| {
            text.parse().unwrap_or_else(|fault| {
                refused = Some(Problem::invalid_field("spec.maintenance.compactAfter", fault));
                Duration::ZERO
            })
        });
        let mut bytes = |field: &str, size: &Size| {
            size.bytes().unwrap_or_else(|fault| {
                refused.get_or_insert_with(|| Problem::invalid_field(field, fault));
                u64::MAX
            })
        };
        let quota = spec.tenant_quota.as_ref();
        let default_quota = quota.and_then(|quota| quota.bytes.as_ref());
        let is_managed = spec.managed.is_some();
        let compaction = match compact_after {
            Some(Duration::ZERO) => Compaction::Off,
            Some(history) => Compaction::After(history),
            None if is_managed || has_gateway => Compaction::After(DEFAULT_HISTORY),
            None => Compaction::PastHalfQuota,
        };
        let defragment = maintenance.defragment.unwrap_or(is_managed);
        let mut policy = Self {
            allowed: spec.allowed_namespaces.iter().cloned().collect(),
            default_quota: default_quota.map(|size| bytes("spec.tenantQuota.bytes", size)),
            action: quota.map(|quota| quota.action).unwrap_or_default(),
            maintenance: Maintenance { compaction, defragment, compacts_early: has_gateway },
            default_limits: limits(
                "spec.tenantLimits",
                spec.tenant_limits.as_ref(),
                Limits::default(),
                &mut bytes,
            ),
            ..Self::default()
        };
        for (index, entry) in spec.tenant_overrides.iter().enumerate() {
            let tenant = ObjectKey::new(&entry.namespace, &entry.name);
            let field = format!("spec.tenantOverrides[{index}].quotaBytes");
            let quota = entry.quota_bytes.as_ref().map(|size| bytes(&field, size));
            policy.quotas.extend(quota.map(|quota| (tenant.clone(), quota)));
            let field = format!("spec.tenantOverrides[{index}].limits");
            let own = limits(&field, entry.limits.as_ref(), policy.default_limits, &mut bytes);
            policy.limits.extend(entry.limits.as_ref().map(|_| (tenant.clone(), own)));
            let prefix = entry.prefix.as_deref().map(Prefix::folder);
            policy.chosen_prefixes.extend(prefix.map(|prefix| (tenant, prefix)));
        }
        (policy, refused)
    }

    /// Whether `allowedNamespaces` covers `namespace`.
    pub fn lists(&self, namespace: &str) -> bool {
        self.allowed.contains(namespace) || self.allowed.contains("*")
    }

    pub fn quota_for(&self, tenant: &ObjectKey) -> Option<Quota> {
        let bytes = self.quotas.get(tenant).copied().or(self.default_quota)?;
        Some(Quota { bytes, action: self.action })
    }

    /// What a gateway enforces. A quota that only warns is not among it.
    pub fn limits_for(&self, tenant: &ObjectKey) -> Limits {
        let quota = self.quota_for(tenant).filter(|quota| quota.action == QuotaAction::ReadOnly);
        Limits {
            quota_bytes: quota.map(|it| it.bytes),
            ..*self.limits.get(tenant).unwrap_or(&self.default_limits)
        }
    }
}

/// The limits in `field`, with those of `defaults` for what it leaves out.
fn limits(
    field: &str,
    set: Option<&TenantLimits>,
    defaults: Limits,
    bytes: &mut impl FnMut(&str, &Size) -> u64,
) -> Limits {
    let Some(set) = set else { return defaults };
    let count = |count: Option<i64>| count.map(|count| count.max(1).unsigned_abs());
    let mut size = |name: &str, size: &Option<Size>| {
        size.as_ref().map(|it| bytes(&format!("{field}.{name}"), it))
    };
    Limits {
        quota_bytes: None,
        requests_per_second: count(set.requests_per_second).or(defaults.requests_per_second),
        write_bytes_per_second: size("writeBytesPerSecond", &set.write_bytes_per_second)
            .or(defaults.write_bytes_per_second),
        read_bytes_per_second: size("readBytesPerSecond", &set.read_bytes_per_second)
            .or(defaults.read_bytes_per_second),
        watches: count(set.watches).or(defaults.watches),
        leases: count(set.leases).or(defaults.leases),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_override_replaces_only_the_limits_that_it_sets() {
        let (policy, _) = Policy::new(
            &serde_json::from_value(json!({
                "tenantQuota": {"bytes": 5},
                "tenantLimits": {"watches": 1, "readBytesPerSecond": "1Ki"},
                "tenantOverrides": [{"namespace": "a", "name": "b", "limits": {"watches": 2}}],
            }))
            .unwrap(),
            true,
        );
        let limits = |watches| Limits {
            watches: Some(watches),
            read_bytes_per_second: Some(1024),
            ..Limits::default()
        };
        assert_eq!(
            ["a", "b"].map(|name| policy.limits_for(&ObjectKey::new("a", name))),
            [1, 2].map(limits)
        );
    }

    #[test]
    fn only_a_compact_after_of_zero_turns_compaction_off() {
        let of = |spec| {
            Policy::new(&serde_json::from_value(spec).unwrap(), false).0.maintenance.compaction
        };
        assert_eq!(of(json!({})), Compaction::PastHalfQuota);
        assert_eq!(of(json!({"maintenance": {"defragment": true}})), Compaction::PastHalfQuota);
        assert_eq!(of(json!({"maintenance": {"compactAfter": "0s"}})), Compaction::Off);
        assert_eq!(
            of(json!({"managed": {"version": "3.5.30"}})),
            Compaction::After(DEFAULT_HISTORY)
        );
    }
}
