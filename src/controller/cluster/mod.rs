//! The reconciler of `EtcdCluster`. It owns the connection, and publishes the store for tenants and migrations.

mod backup;
mod check;
mod default_gateway;
mod deletion;
mod diagnosis;
mod external;
mod leftovers;
mod lockout;
mod maintenance;
mod managed;
mod owner_id;
mod probes;
mod status;
mod timeline;

use std::sync::Arc;

use api::{EtcdCluster, ExtraMetadata, ObjectKey, Reason, names};
use etcd::Connection;
use etcd::health::Health;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Resource;
use tokio::time::Instant;

use self::backup::BackupManager;
use self::check::{Checked, Checker, is_api_failure};
use self::external::OUTAGE_INTERVAL;
use self::leftovers::Census;
use self::lockout::Lockout;
pub use self::managed::watch as watch_members;
use crate::clusters::{ClusterMetrics, ConnectionConfig, Store};
use crate::context::{ClusterScope, Context};
use crate::output;
use crate::runtime::{Outcome, ReconcileError, Reconciler, is_terminating};

/// An etcd that has a quorum, whether it is external or managed.
pub struct Connected {
    config: ConnectionConfig,
    connection: Arc<Connection>,
    health: Health,
    /// Whether a managed member may be about to stop.
    is_changing: bool,
    /// An error that makes the cluster not Ready, but does not stop its tenants.
    nonfatal: Option<ReconcileError>,
}

pub struct ClusterReconciler {
    context: Arc<Context>,
    key: ObjectKey,
    checker: Checker,
    lockout: Lockout,
    census: Census,
    backup: BackupManager,
    /// Since when errors of the API server have kept the health check from running.
    api_failing_since: Option<Instant>,
}

impl Drop for ClusterReconciler {
    fn drop(&mut self) {
        self.context.registry.withdraw(&self.key);
        self.context.backups.set_recorder(&self.key, None);
        self.context.residents.forget(&self.key);
    }
}

impl Reconciler for ClusterReconciler {
    type Object = EtcdCluster;

    async fn reconcile(&mut self, scope: &mut ClusterScope<'_>) -> Outcome<String> {
        scope.waker.wake_within(scope.context.settings.health_interval);
        let is_deleting = is_terminating(&*scope.object);
        let dependents = scope.context.index.dependents(scope.key);
        scope.status.tenants = dependents.count();
        if !is_deleting {
            scope.add_finalizer().await?;
        } else if dependents.is_empty() {
            return deletion::finalize(scope).await;
        }

        let checked = self.checker.check(scope, &dependents).await;
        // A store that was rolled back under an alarm has no timeline of its own yet.
        let unmarked =
            timeline::is_unmarked(scope).then(|| Reason::StoreChanged.because("").into());
        self.backup.reconcile(
            scope,
            checked.as_ref().and_then(|it| unmarked.as_ref().map_or(Ok(&*it.store), Err)),
        );
        let checked = match checked {
            Ok(checked) => Ok(self.publish_store(scope, checked).await?),
            Err(error) => {
                self.publish_outage(scope, &error)?;
                Err(error)
            }
        };
        if is_deleting {
            let outage = checked.as_ref().err().and_then(ReconcileError::problem);
            return match deletion::blocker(&dependents, &scope.object, outage) {
                Some(problem) => Err(ReconcileError::Waiting(problem)),
                None => deletion::finalize(scope).await,
            };
        }
        let Checked { store, nonfatal } = checked?;
        publish_connection(scope, &store).await?;
        if let Err(error) = Box::pin(self.census.reconcile(scope, &store)).await {
            tracing::debug!(?error, "The purge is tried again");
            scope.waker.wake_within(OUTAGE_INTERVAL);
        }
        match nonfatal.or(store.alarm.clone().map(ReconcileError::from)) {
            Some(error) => Err(error),
            None => Ok("etcd has a quorum, and auth is on".to_owned()),
        }
    }

    async fn drift_check(&mut self, _: &Context) {
        self.checker.timeline.broken().await;
    }

    /// Tenants and migrations wait too, so that the operator makes no call to this etcd.
    async fn while_paused(&mut self, scope: &mut ClusterScope<'_>) -> Outcome<()> {
        self.backup.pause(scope);
        self.census.stop();
        // Certificates go on expiring, and their alerts must go on too.
        let expiries = self.checker.metrics.expiries.clone();
        let metrics = ClusterMetrics { expiries, ..ClusterMetrics::default() };
        scope.context.registry.publish(&scope.object, Err(Reason::Paused), metrics);
        Ok(())
    }

    async fn while_unreadable(scope: &mut ClusterScope<'_>) -> Outcome<()> {
        let registry = &scope.context.registry;
        registry.publish(&scope.object, Err(Reason::InvalidSpec), ClusterMetrics::default());
        deletion::finalize_unreadable(scope).await
    }
}

impl ClusterReconciler {
    pub fn new(context: &Arc<Context>, key: &ObjectKey) -> Self {
        Self {
            context: Arc::clone(context),
            key: key.clone(),
            checker: Checker::default(),
            lockout: Lockout::default(),
            census: Census::default(),
            backup: BackupManager::default(),
            api_failing_since: None,
        }
    }

    /// Offers the store to tenants and migrations, after revoking the accounts that it should not have.
    async fn publish_store(
        &mut self,
        scope: &mut ClusterScope<'_>,
        checked: Checked,
    ) -> Outcome<Checked> {
        let Checked { store, nonfatal } = checked;
        self.api_failing_since = None;
        // Tenants act on what is published, so the store's ID has to be saved first.
        if scope.object.pinned_store() != Some(&store.id) {
            self.checker.timeline.record_position(scope);
            scope.save_status().await?;
        }
        let locked_out = Box::pin(self.lockout.run(scope, &store)).await;
        self.checker.timeline.record_position(scope);
        let (published, nonfatal) = match &store.alarm {
            Some(alarm) if timeline::is_unmarked(scope) => {
                let message = format!(
                    "{}. It has also gone back in time, and its tenants wait until it takes writes",
                    alarm.message
                );
                (Err(alarm.reason), Some(alarm.reason.because(message).into()))
            }
            _ => (Ok(Arc::clone(&store)), nonfatal.or(locked_out.err())),
        };
        scope.context.registry.publish(&scope.object, published, self.checker.metrics.clone());
        Ok(Checked { store, nonfatal })
    }

    /// Tells tenants and migrations that etcd cannot be used. Fails instead if `error` does not prove that.
    fn publish_outage(&mut self, scope: &ClusterScope<'_>, error: &ReconcileError) -> Outcome<()> {
        let registry = &scope.context.registry;
        let failing_since = self.api_failing_since.take();
        // A failure of the API server says nothing about etcd, so tenants keep the published store.
        if is_api_failure(error) && registry.serves(&scope.object) {
            let since = self.api_failing_since.insert(failing_since.unwrap_or_else(Instant::now));
            if since.elapsed() >= scope.context.settings.health_interval * 2 {
                return Err(error.clone());
            }
            scope.waker.wake_within(OUTAGE_INTERVAL);
            return Err(ReconcileError::Undecided);
        }
        if matches!(error, ReconcileError::Transient(_)) && !scope.is_last_try {
            return Err(error.clone());
        }
        self.lockout = Lockout::default();
        let problem = error.problem().ok_or_else(|| error.clone())?;
        registry.publish(&scope.object, Err(problem.reason), self.checker.metrics.clone());
        Ok(())
    }
}

/// Writes the ConfigMap `<name>-connection`.
async fn publish_connection(scope: &mut ClusterScope<'_>, store: &Store) -> Outcome<()> {
    let name = names::derived(&scope.key.name, "-connection", names::OBJECT_NAME_LIMIT);
    let found = scope.read::<ConfigMap>(&scope.key.sibling(&name)).await?;
    let mut wanted = output::connection_config_map(&store.connection.target, []);
    wanted.meta_mut().labels =
        Some([(names::CLUSTER_LABEL.to_owned(), names::label_value(&scope.key.name))].into());
    scope.publish(&name, found.as_ref(), &wanted, &ExtraMetadata::default()).await
}
