//! Reconciles a tenant that is not being deleted, stage by stage.

use std::sync::Arc;
use std::time::Duration;

use api::AccessMode;
use etcd::auth::{Access, Grant};
use etcd::record::Record;
use jiff::Timestamp;
use tokio::time::Instant;

use super::drift_check::Baseline;
use super::outputs::{self, Outputs};
use super::plan::{self, Fallback};
use super::usage::{self, Measurement};
use super::{
    TenantReconciler, TenantScope, copies, gated, importing, loss, record, report, restoring,
};
use crate::accounts::{Tenancy, credentials, handover, locate};
use crate::runtime::{Outcome, PendingEvent};

/// How soon the keys are measured on a store or a timeline that is new to the tenant.
const FIRST_MEASUREMENT: Duration = Duration::from_secs(1);

impl TenantReconciler {
    pub(super) async fn serve(
        &mut self,
        scope: &mut TenantScope<'_>,
        measured: Option<Measurement>,
    ) -> Outcome<String> {
        let (mut tenancy, rolled_back) = loss::find_tenancy(scope).await?;
        // Reported first, because an account under another owner ID cannot be revoked below.
        tenancy.check_owner_if_written_for(&scope.object)?;
        if let Err(problem) = locate::check_allowed(&tenancy.store, scope.key) {
            tenancy.revoke().await?;
            return Err(problem.into());
        }
        tenancy.check_owner()?;
        let last_timeline = scope.status.last_seen.as_ref().map(|seen| seen.timeline.clone());
        if rolled_back {
            let last_put = last_timeline.as_ref().and_then(|id| self.meter.last_put(id));
            loss::after_rollback(scope, &mut tenancy, last_put).await?;
        }

        copies::lock_out_of_copy(scope, &tenancy).await?;
        restoring::release_if_abandoned(scope, &mut tenancy).await?;
        importing::release_if_accepted(scope, &mut tenancy).await?;

        let (mode, had_area) = (scope.object.spec.credential_mode, tenancy.area().is_some());
        let record = match self.provision(scope, &mut tenancy).await {
            Ok(record) => record,
            Err(error) => {
                match plan::fallback(&error, mode, rolled_back) {
                    Some(Fallback::Revoke) => tenancy.revoke().await?,
                    Some(Fallback::Confine) => {
                        if let Err(failure) = self.confine(scope, &mut tenancy).await {
                            tracing::debug!(?failure, "Cannot confine a tenant that is not Ready");
                        }
                    }
                    None => {}
                }
                return Err(error);
            }
        };
        if record.importing().is_some() {
            loss::check_accepted(scope, &mut tenancy).await?;
            importing::check(scope, &tenancy)?;
        }
        let is_new_area = record.area.is_some() && !had_area && scope.status.usage.is_none();
        let measured = is_new_area.then(|| self.meter.start_empty(&tenancy, &record)).or(measured);
        // Measuring comes after publishing, because it is slow for a large tenant.
        let quota = self.enforce_quota(scope, &tenancy, &record, measured).await?;
        if last_timeline.is_some_and(|id| id != tenancy.store.timeline.id) {
            // Not in this reconcile, because clients may be waiting for its status.
            self.resync_at = self.resync_at.min(Instant::now() + FIRST_MEASUREMENT);
        }
        if rolled_back && !scope.status.writes_lost {
            let message = "etcd has gone back in time. No write that the operator knew of is missing, but later ones may be; restart clients that watch";
            scope.emit(PendingEvent::warning("RolledBack", message));
        }
        loss::check_accepted(scope, &mut tenancy).await?;
        restoring::check(scope, &tenancy)?;
        if let Some(problem) = quota.excess().filter(|_| quota.access() == Access::Read) {
            scope.waker.wake_by(self.resync_at);
            return Err(problem.into());
        }
        let message = match &record.area {
            Some(area) => format!(
                "the credentials reach the tenant's own keys through the gateway {}",
                area.gateway
            ),
            None => format!("the credentials reach {} and nothing else", record.prefix),
        };
        let grant = Grant::on(&record.prefix, quota.access());
        let measurement = Measurement::in_status(&scope.status);
        self.baseline = Some(Baseline { tenancy, record, grant, measurement });
        Ok(message)
    }

    /// Gives the tenant its account and its outputs, and returns its record.
    async fn provision(
        &mut self,
        scope: &mut TenantScope<'_>,
        tenancy: &mut Tenancy,
    ) -> Outcome<Record> {
        let (tenant, store) = (Arc::clone(&scope.object), Arc::clone(&tenancy.store));
        store.check_writable()?;
        let was_working = tenancy.is_steady()
            && tenancy.has_area() == (scope.status.access == Some(AccessMode::Gateway))
            && plan::worked_on(&scope.status, &store.cluster, &store.timeline);
        let (index, access) = (&scope.context.index, handover::allowed_access(tenancy, &tenant));
        handover::resolve_interrupted_move(tenancy, |it| index.is_unfinished(it), access).await?;

        let gateway = gated::gateway_of(scope, tenancy).await?;
        let outputs = Outputs::read(scope).await?;
        let published = outputs.credentials(&tenant, tenancy.own_record());
        let own_password = outputs::own_password(scope).await?;
        outputs.check_ownership(&tenant)?;
        let current = self.verifier.verified.as_ref().or(published.as_ref());
        let (record, now) = (tenancy.own_record(), Timestamp::now());
        let (credentials, renewal) = credentials::plan(
            &tenant,
            (&store, gateway.as_deref()),
            record,
            current,
            own_password,
            now,
        )?;
        renewal.into_iter().for_each(|time| scope.wake_at(time));

        let is_published = published.as_ref().is_some_and(|it| it.is_equivalent_to(&credentials));
        let (record, target) = if let Some(gateway) = &gateway {
            let (record, has_changed) =
                gated::register(scope, tenancy, (gateway, &credentials)).await?;
            let is_unchanged = was_working && is_published && !has_changed;
            match record.importing() {
                // The gate is closed. They are verified once it is open, before the tenant is Ready.
                Some(_) => self.verifier.verified = None,
                None => {
                    self.verifier
                        .verify_through(
                            scope,
                            gateway,
                            (&store, &record),
                            &credentials,
                            is_unchanged,
                        )
                        .await?
                }
            }
            (record, gateway.target())
        } else {
            let (account, record) = record::register(scope, tenancy, &credentials).await?;
            let (prefix, quota) = (&record.prefix, usage::quota(scope, tenancy));
            let changes = account.changes(&Grant::on(prefix, quota.access()), Some(&credentials));
            store.connection.change_auth(&changes).await?;
            let is_unchanged = was_working && is_published && changes.is_empty();
            let did_set_password =
                self.verifier.verify(scope, tenancy, prefix, &credentials, is_unchanged).await?;
            if was_working && scope.status.username.as_ref() == Some(&credentials.username) {
                let kept_password = published.is_some_and(|it| it.has_password_of(&credentials));
                report::drift(scope, quota, &changes, did_set_password && kept_password);
            }
            (record, store.connection.target.clone())
        };

        // The Secret comes first, so that a client that sees new endpoints can log in to them.
        outputs.publish_secret(scope, &credentials, &target).await?;
        record::retire_users(scope, tenancy, record.clone(), true).await?;
        let external = gateway.as_ref().map_or(&[][..], |it| &it.external_endpoints);
        outputs.publish_config_map(scope, (&target, external), &record.prefix).await?;
        report::provisioned(scope, tenancy, &record, &credentials);
        Ok(record)
    }

    /// Enforces the prefix and the quota, and deletes expired users, although provisioning failed.
    async fn confine(&mut self, scope: &mut TenantScope<'_>, tenancy: &mut Tenancy) -> Outcome<()> {
        let record = tenancy.own_record().filter(|it| it.user.is_some() && tenancy.is_steady());
        let Some(record) = record.cloned() else { return Ok(()) };
        record::save_cluster(scope, tenancy).await?;
        if record.area.is_none() {
            let account = tenancy.account().await?;
            let grant = Grant::on(&record.prefix, usage::quota(scope, tenancy).access());
            tenancy.store.connection.change_auth(&account.changes(&grant, None)).await?;
        }
        let enforced = self.enforce_quota(scope, tenancy, &record, None).await;
        if enforced.is_ok() {
            scope.waker.wake_by(self.resync_at);
        }
        record::retire_users(scope, tenancy, record, false).await.and(enforced.map(drop))
    }
}
