//! Measures a tenant's keys, and enforces its quota.

use std::sync::Arc;

use api::{TenantStatus, Usage};
use etcd::Prefix;
use etcd::auth::{Change, Grant};
use etcd::record::Record;
use etcd::writes::WriteWatch;

use super::{NEXT_RESYNC, TenantReconciler, TenantScope, report, resync_time};
use crate::accounts::Tenancy;
use crate::accounts::quota::QuotaUsage;
use crate::clusters::Store;
use crate::runtime::Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Measurement {
    pub usage: Usage,
    /// The highest mod revision among the keys.
    pub key_revision: i64,
}

impl Measurement {
    pub fn in_status(status: &TenantStatus) -> Option<Self> {
        Some(Self { usage: status.usage?, key_revision: status.last_seen.as_ref()?.key_revision? })
    }
}

struct Cached {
    store: Arc<Store>,
    keys: Prefix,
    measurement: Measurement,
    writes: WriteWatch,
}

/// Scans the keys again only after a watch has seen a write.
#[derive(Default)]
pub struct UsageMeter(Option<Cached>);

impl UsageMeter {
    /// `recorded` is the `key_revision` in the status.
    pub async fn measure(
        &mut self,
        store: &Arc<Store>,
        record: &Record,
        recorded: Option<i64>,
    ) -> etcd::Result<Measurement> {
        if let Some(cached) = &self.0
            && cached.store.timeline == store.timeline
            && cached.store.connection == store.connection
            && cached.keys == record.keys()
            && cached.writes.is_unchanged()
        {
            return Ok(cached.measurement);
        }
        let extent = store.connection.measure_tenant(record, i64::MAX).await?;
        let usage = Usage { keys: extent.keys, bytes: extent.bytes };
        let measurement = Measurement { usage, key_revision: extent.newest_revision };
        let writes = store.connection.watch_writes(&record.keys(), extent.revision);
        // Check for a rollback first: the old revisions are the only evidence of lost writes.
        let had_put = self.last_put(&store.timeline.id).is_some();
        if had_put || measurement.key_revision != recorded.unwrap_or(0) {
            store.confirm().await?;
        }
        self.0 =
            Some(Cached { store: Arc::clone(store), keys: record.keys(), measurement, writes });
        Ok(measurement)
    }

    /// For an area that was made together with `record`, and so needs no scan.
    pub fn start_empty(&mut self, tenancy: &Tenancy, record: &Record) -> Measurement {
        let (store, revision) = (&tenancy.store, tenancy.last_seen().record_revision);
        let measurement = Measurement { usage: Usage { keys: 0, bytes: 0 }, key_revision: 0 };
        let writes = store.connection.watch_writes(&record.keys(), revision);
        self.0 =
            Some(Cached { store: Arc::clone(store), keys: record.keys(), measurement, writes });
        measurement
    }

    /// The revision of a put that was seen on `timeline` since the last measurement.
    pub fn last_put(&self, timeline: &str) -> Option<i64> {
        self.0.as_ref().filter(|it| it.store.timeline.id == timeline)?.writes.first_put()
    }
}

/// The tenant's quota, with the usage that its status has.
pub fn quota(scope: &TenantScope<'_>, tenancy: &Tenancy) -> QuotaUsage {
    let quota = tenancy.store.policy.quota_for(scope.key);
    QuotaUsage {
        quota,
        usage: scope.status.usage,
        is_restoring: tenancy.is_restoring(),
        has_gateway: tenancy.has_area(),
    }
}

impl TenantReconciler {
    /// Updates the usage if a resync is due, and changes the role's access to match.
    pub(super) async fn enforce_quota(
        &mut self,
        scope: &mut TenantScope<'_>,
        tenancy: &Tenancy,
        record: &Record,
        measured: Option<Measurement>,
    ) -> Outcome<QuotaUsage> {
        let (store, mut current) = (&tenancy.store, quota(scope, tenancy));
        if current.usage.is_none() || scope.due_since >= self.resync_at {
            let next = resync_time(scope.context, NEXT_RESYNC);
            let seen =
                scope.status.last_seen.as_mut().filter(|it| it.timeline == store.timeline.id);
            let recorded = seen.as_ref().and_then(|seen| seen.key_revision);
            let Measurement { usage, key_revision } = match measured {
                Some(measurement) => measurement,
                None => self.meter.measure(store, record, recorded).await?,
            };
            seen.into_iter().for_each(|seen| seen.key_revision = Some(key_revision));
            let old_access = current.access();
            (scope.status.usage, current.usage) = (Some(usage), Some(usage));
            if current.access() != old_access {
                // Saved first, because later reconciles derive the access from the status.
                scope.save_status().await?;
                let grant = Grant::on(&record.prefix, current.access());
                let change = Change::Grant { role: tenancy.entry.role.clone(), grant };
                store.connection.change_auth(&[change]).await?;
            }
            self.resync_at = next;
        }
        report::quota(scope, current);
        Ok(current)
    }
}
