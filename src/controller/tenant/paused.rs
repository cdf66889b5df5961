//! What still happens to a paused tenant. Its owner can pause it, and must not escape the cluster's policy that way.

use std::sync::Arc;

use etcd::auth::{Access, Grant};

use super::{TenantReconciler, TenantScope, usage};
use crate::accounts::handover::Side;
use crate::accounts::{Continuity, Location, locate};
use crate::runtime::Outcome;

impl TenantReconciler {
    /// Revokes a tenant whose namespace is no longer allowed, and enforces the quota and the limits.
    pub(super) async fn enforce_policy(&mut self, scope: &mut TenantScope<'_>) -> Outcome<()> {
        let Location { mut tenancy, continuity, .. } = locate::find(scope).await?;
        let Some(record) = tenancy.own_record().filter(|record| record.user.is_some()).cloned()
        else {
            return Ok(());
        };
        let (store, prefix, mut quota) =
            (&Arc::clone(&tenancy.store), &record.prefix, usage::quota(scope, &tenancy));
        if locate::check_allowed(store, scope.key).is_err() {
            return Ok(tenancy.revoke().await?);
        }
        if record.area.is_some() {
            tenancy.update_with_gate(record.clone()).await?;
        }
        let timeline = scope.status.last_seen.as_ref().map(|seen| &seen.timeline);
        if continuity == Continuity::Unbroken
            && tenancy.is_steady()
            && timeline == Some(&store.timeline.id)
        {
            quota = self.enforce_quota(scope, &tenancy, &record, None).await?;
            scope.waker.wake_by(self.resync_at);
        } else if quota.quota.is_some() {
            // Not saved: after a rollback, the usage in the status is the evidence of lost writes.
            let size = store.connection.measure_tenant(&record, i64::MAX).await?;
            quota.usage = Some(api::Usage { keys: size.keys, bytes: size.bytes });
        }
        let writable = Grant::on(prefix, Access::ReadWrite);
        if quota.access() == Access::Read
            && tenancy.account().await?.grants.is_some_and(|it| it.contains(&writable))
        {
            tenancy.grant(Access::Read).await?;
        }
        Ok(())
    }
}
