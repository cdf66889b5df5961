//! The health check of a cluster: connects to etcd, fills in the status, and builds the [`Store`] for tenants.

use std::sync::Arc;

use api::{ConditionType, Problem, Reason, Rollback, RollbackStage, names};
use etcd::Connection;
use etcd::health::{Alarm, Health};
use etcd::timeline::Timeline;
use kube::ResourceExt;

use super::external::{self, External};
use super::maintenance::Maintainer;
use super::owner_id::owner_id;
use super::probes::Probes;
use super::timeline::{self, TimelineTracker};
use super::{Connected, diagnosis, managed, status};
use crate::clusters::{Accepted, ClusterMetrics, Policy, Store};
use crate::context::ClusterScope;
use crate::gateways::OLDEST_ETCD;
use crate::index::Dependents;
use crate::runtime::{Outcome, ReconcileError};

#[derive(Default)]
pub struct Checker {
    external: External,
    /// Boxed, since most clusters are not managed.
    manager: Option<Box<managed::Manager>>,
    probes: Probes,
    maintainer: Maintainer,
    pub timeline: TimelineTracker,
    /// What the last check measured, even if it then failed.
    pub metrics: ClusterMetrics,
}

pub struct Checked {
    pub store: Arc<Store>,
    /// See [`Connected::nonfatal`].
    pub nonfatal: Option<ReconcileError>,
}

impl Checker {
    pub async fn check(
        &mut self,
        scope: &mut ClusterScope<'_>,
        dependents: &Dependents,
    ) -> Outcome<Checked> {
        let is_managed = scope.object.spec.managed.is_some();
        // The expiries stay, since an expired certificate may be why this check fails.
        (self.metrics.db_bytes, self.metrics.used_bytes) = (None, None);
        self.timeline.begin_check();
        let Connected { config, connection, mut health, is_changing, nonfatal } =
            self.connect(scope, dependents).await.inspect_err(|error| {
                if error.problem().is_some() && !is_api_failure(error) {
                    status::mark_unknown(scope);
                }
            })?;
        // Only now does the status say whether a managed cluster has the default gateway.
        let gateway = scope.object.spec.gateway(scope.status.managed.as_ref()).map(str::to_owned);
        let has_gateway = gateway.is_some() || dependents.use_a_gateway();
        let (mut policy, policy_error) = Policy::new(&scope.object.spec, has_gateway);
        policy.gateway = gateway;
        self.metrics.db_bytes = Some(health.largest_db_bytes());
        self.metrics.used_bytes = health.reports().map(|report| report.used_bytes).max();
        self.metrics.quota_bytes = Some(connection.assumed_quota().await);
        if health.has_alarm(Alarm::NoSpace) {
            scope.status.full_at_bytes =
                connection.quota_bytes().await.or(scope.status.full_at_bytes);
        }
        status::update(scope, &health);

        let id = diagnosis::check_store_id(&scope.object, &health)?;
        let mut maintenance = policy.maintenance;
        maintenance.defragment &= !is_changing;
        self.maintainer.reconcile(scope, &maintenance, &connection, &health);
        let alarm = diagnosis::alarm(&health, &policy.maintenance, is_managed);
        // Only an alarm keeps a new store from getting its ID.
        let id = id.ok_or_else(|| alarm.clone().map_or(ReconcileError::Stale, Into::into))?;
        let timeline = self.pin(scope, &connection, (&id, &health), alarm.as_ref()).await?;
        let accepts = |annotation: &str, id: &str| {
            scope.object.annotations().get(annotation).is_some_and(|value| value.trim() == id)
        };
        let accepted = Accepted {
            store: accepts(names::ACCEPT_STORE, &id),
            timeline: accepts(names::ACCEPT_DATA_LOSS, &timeline.id),
        };
        // The stage is fixed here, so that a change of stage does not wake every tenant.
        let rollback = timeline::rollback(scope).cloned();
        let rollback = rollback.map(|it| Rollback { stage: RollbackStage::Marked, ..it });

        // A managed member that is down has the same flags as the others. Probing it would only time out.
        health.members.retain(|member| !is_managed || member.contact.is_some());
        let results = self
            .probes
            .results(scope.context, &connection, &health, config.issuer.as_ref(), has_gateway)
            .await;
        scope.set_or_remove(
            ConditionType::FullLimits,
            results.has_room_for_gateway.map(status::full_limits),
        );
        let too_old = health.oldest_version().filter(|it| has_gateway && *it < OLDEST_ETCD).map(|version| {
            let fault = format!("a gateway needs etcd {OLDEST_ETCD} or later, and this is {version}; upgrade etcd, or remove it");
            Problem::invalid_field("spec.gatewayRef", fault)
        });
        let policy_error = policy_error.or(too_old);
        let issuer = results.obstacle_to_issuing().map(Err).or(config.issuer);
        scope.set(ConditionType::PeerIsolated, results.peer_isolation);
        let can_issue = issuer.as_ref().map(status::can_issue);
        scope.set_or_remove(ConditionType::CanIssueCertificates, can_issue);
        let store = Arc::new(Store {
            cluster: scope.key.clone(),
            id,
            timeline,
            rollback,
            restored_from: scope.status.restored_from.clone(),
            accepted,
            version: health.oldest_version(),
            owner_id: owner_id(scope).await?,
            demands_certificate: results.demands_certificate,
            connection,
            policy,
            issuer,
            alarm,
        });
        Ok(Checked { store, nonfatal: policy_error.map(ReconcileError::from).or(nonfatal) })
    }

    async fn connect(
        &mut self,
        scope: &mut ClusterScope<'_>,
        dependents: &Dependents,
    ) -> Outcome<Connected> {
        let cluster = Arc::clone(&scope.object);
        let mut connected = if let Some(spec) = &cluster.spec.managed {
            let manager = self.manager.get_or_insert_default();
            let run = manager.run(scope, spec, self.maintainer.is_defragmenting());
            Box::pin(run).await.inspect(|it| self.metrics.expiries = it.config.expiries())?
        } else {
            let config = external::read_config(scope, dependents).await?;
            // Before connecting, since an expired certificate may be why that fails.
            self.metrics.expiries = config.expiries();
            self.external.connect(scope.waker, config).await?
        };
        ensure_store_id(&connected.connection, &mut connected.health).await?;
        Ok(connected)
    }

    /// Puts the store's ID and its timeline into the status. On failure it puts neither.
    async fn pin(
        &mut self,
        scope: &mut ClusterScope<'_>,
        connection: &Connection,
        (id, health): (&str, &Health),
        alarm: Option<&Problem>,
    ) -> Outcome<Arc<Timeline>> {
        scope.status.store_id = Some(id.to_owned());
        let checked = self.timeline.check(scope, connection, (id, &health.first), alarm.is_none());
        checked.await.map_err(|error| {
            let stored = scope.object.status.clone().unwrap_or_default();
            (scope.status.store_id, scope.status.timeline) = (stored.store_id, stored.timeline);
            match (error, alarm) {
                (error, _) if is_api_failure(&error) => error,
                (_, Some(alarm)) => alarm.clone().into(),
                (ReconcileError::Transient(problem), None) => unreachable(problem.message),
                (error, None) => error,
            }
        })
    }
}

pub fn is_api_failure(error: &ReconcileError) -> bool {
    matches!(error, ReconcileError::Transient(problem) if problem.reason == Reason::KubernetesError)
}

fn unreachable(message: String) -> ReconcileError {
    ReconcileError::Transient(Reason::Unreachable.because(message))
}

/// Gives a store its ID at first contact.
async fn ensure_store_id(connection: &Connection, health: &mut Health) -> Outcome<()> {
    if !health.auth_enabled || health.first.store_id.is_some() || !health.alarms.is_empty() {
        return Ok(());
    }
    let named = async {
        connection.assign_store_id().await?;
        connection.report().await
    };
    health.first = named.await.map_err(|error| match error {
        // The next reconcile sees the alarm.
        etcd::Error::NoSpace => ReconcileError::Stale,
        error => unreachable(format!("cannot write to etcd: {error}")),
    })?;
    if health.first.store_id.is_none()
        && let Some(source) = connection.unfinished_load().await?
    {
        return Err(Reason::RestoreFailed.because(format!(
            "etcd holds only a part of the backup {source}; finish that restore, or start again with an empty etcd"
        )).into());
    }
    Ok(())
}
