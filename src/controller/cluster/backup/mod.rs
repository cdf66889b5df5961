//! Runs a cluster's recorder. Nothing here affects `Ready`, and no reconcile waits for the store.

mod report;

use std::sync::Arc;
use std::time::Duration;

use api::{BackupSpec, ConditionStatus, ConditionType, Problem, Reason, RestorePhase, names};
use backup::{Recorder, Schedule, Settings, Source};
use etcd::timeline::Timeline;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use tokio::time::Instant;

use self::report::Reporter;
use crate::backups::{self, BackupRegistry};
use crate::clusters::Store;
use crate::context::ClusterScope;
use crate::runtime::{BackgroundTask, Outcome, ReconcileError};

/// They stand in for fields that are invalid, so that backups go on and none is deleted.
const FALLBACK_FLUSH_INTERVAL: Duration = Duration::from_secs(5);
const FALLBACK_RETENTION: Duration = Duration::MAX;

/// A restore that is stuck or paused must not let the store fill up.
const LONGEST_RESTORE: Duration = Duration::from_secs(6 * 3600);

#[derive(Default)]
pub struct BackupManager {
    running: Option<Running>,
    reporter: Reporter,
}

struct Running {
    recorder: Recorder,
    task: BackgroundTask<()>,
    timeline: Arc<Timeline>,
    owner_id: String,
    started: Instant,
}

impl BackupManager {
    /// `etcd` is the result of the health check. Through an outage the recorder goes on by itself.
    pub fn reconcile(
        &mut self,
        scope: &mut ClusterScope<'_>,
        etcd: Result<&Store, &ReconcileError>,
    ) {
        let cluster = Arc::clone(&scope.object);
        let Some(spec) = &cluster.spec.backup else {
            self.stop(scope);
            scope.status.backup = None;
            let message = "the data has no backup; set spec.backup";
            let condition = ConditionStatus::False.because(api::NOT_CONFIGURED, message);
            return scope.set_or_remove(
                ConditionType::BackedUp,
                cluster.spec.managed.as_ref().map(|_| condition),
            );
        };
        let has_ended = self.running.as_mut().is_some_and(|it| it.task.try_join().is_some());
        let problem = etcd.err().and_then(ReconcileError::problem);
        if has_ended
            || problem.is_some_and(|it| matches!(it.reason, Reason::StoreChanged | Reason::Paused))
        {
            self.stop(scope);
        }
        let outcome = self.run(scope, spec, etcd);
        let running = self.running.as_ref().map(|it| (&it.recorder, it.started));
        self.reporter.report(scope, running, outcome);
    }

    pub fn pause(&mut self, scope: &mut ClusterScope<'_>) {
        self.stop(scope);
        if scope.object.spec.backup.is_some() {
            let problem = Reason::Paused.because("backups stop while the cluster is paused");
            scope.set(ConditionType::BackedUp, (&problem).into());
        }
    }

    fn stop(&mut self, scope: &ClusterScope<'_>) {
        self.running = None;
        scope.context.backups.set_recorder(scope.key, None);
    }

    /// Starts the recorder, or gives it the current settings. An error may leave it running.
    fn run(
        &mut self,
        scope: &mut ClusterScope<'_>,
        spec: &BackupSpec,
        etcd: Result<&Store, &ReconcileError>,
    ) -> Outcome<()> {
        let key = scope.key.sibling(&spec.store_ref.name);
        let open = scope.backup_store(&key).inspect_err(|error| {
            if error.problem().is_some() {
                self.stop(scope);
            }
        })?;
        if let Some(running) = &self.running {
            let is_other_etcd = etcd
                .is_ok_and(|it| it.timeline != running.timeline || it.owner_id != running.owner_id);
            let is_other_store = !open.store.continues(&running.recorder.settings().store);
            scope.status.backup.take_if(|_| is_other_store);
            let is_unsafe =
                open.problem.as_ref().is_some_and(|it| it.reason == Reason::InvalidSpec);
            if is_other_etcd || is_other_store || is_unsafe {
                self.stop(scope);
            }
        }
        if !open.is_probed && self.running.is_none() {
            let problem = open.problem.ok_or(ReconcileError::Undecided)?;
            return Err(BackupRegistry::not_ready(&key, &problem).into());
        }
        let connection = etcd.map(|it| Arc::clone(&it.connection)).or_else(|error| {
            let running = self.running.as_ref().map(|it| it.recorder.settings().connection);
            running.ok_or_else(|| match error.problem() {
                Some(_) => Reason::ClusterNotReady
                    .because("etcd cannot be used; see the Ready condition")
                    .into(),
                None => ReconcileError::Undecided,
            })
        })?;
        let (settings, invalid) = settings(scope, spec, open.store, connection)?;
        match (&self.running, etcd) {
            (Some(running), _) => running.recorder.update(settings),
            (None, Ok(store)) => self.start(scope, store, settings),
            (None, Err(_)) => {}
        }
        invalid.map_or(Ok(()), |problem| Err(problem.into()))
    }

    fn start(&mut self, scope: &ClusterScope<'_>, store: &Store, settings: Settings) {
        let (pins, waker) = (&scope.context.history_pins, Arc::clone(scope.waker));
        let (timeline, owner_id) = (Arc::clone(&store.timeline), store.owner_id.clone());
        let source = Source {
            cluster: backups::cluster_name(scope.key),
            owner_id: owner_id.clone(),
            restored_from: store.restored_from.as_ref().map(|it| it.store_id.clone()),
            timeline: Arc::clone(&timeline),
            log_pin: pins.pin(&store.id),
            base_pin: pins.pin(&store.id),
        };
        let (recorder, work) = Recorder::new(source, settings, move || waker.wake());
        scope.context.backups.set_recorder(scope.key, Some(recorder.handle().clone()));
        let task = BackgroundTask::spawn(scope.waker, work);
        self.running =
            Some(Running { recorder, task, timeline, owner_id, started: Instant::now() });
    }
}

/// Whether a restore is writing from this cluster's backups.
fn is_being_read(scope: &ClusterScope<'_>) -> bool {
    let is_recent =
        |start: &Time| api::now().0 < start.0.saturating_add(LONGEST_RESTORE).unwrap_or(start.0);
    let index = &scope.context.index;
    let restores = index.restores.select(|restore| {
        restore.phase() == RestorePhase::Restoring
            && restore.status.as_ref().is_some_and(|it| {
                it.source_cluster.as_ref() == Some(scope.key)
                    && it.start_time.as_ref().is_some_and(is_recent)
            })
    });
    let new_clusters = index.clusters.select(|cluster| {
        let from = cluster.status.as_ref().and_then(|status| status.restored_from.as_ref());
        cluster.pinned_store().is_none()
            && from.is_some_and(|it| it.cluster == *scope.key && is_recent(&it.time))
    });
    !restores.is_empty() || !new_clusters.is_empty()
}

/// Also returns the first invalid field.
fn settings(
    scope: &ClusterScope<'_>,
    spec: &BackupSpec,
    store: backup::Store,
    connection: Arc<etcd::Connection>,
) -> Result<(Settings, Option<Problem>), Problem> {
    let invalid =
        |field: &str, fault: String| Problem::invalid_field(&format!("spec.backup.{field}"), fault);
    let daily = || {
        Schedule::daily(&backups::cluster_name(scope.key))
            .map_err(|it| invalid("schedule", it.to_string()))
    };
    let schedule = spec
        .schedule
        .as_deref()
        .map(|text| Schedule::parse(text).map_err(|it| invalid("schedule", it.to_string())));
    let schedule = schedule.unwrap_or_else(daily);
    let flush_interval =
        spec.flush_interval.parse().map_err(|fault| invalid("flushInterval", fault));
    let retention = spec.retention.parse().map_err(|fault| invalid("retention", fault));
    let problem = schedule
        .as_ref()
        .err()
        .or(flush_interval.as_ref().err())
        .or(retention.as_ref().err())
        .cloned();
    let settings = Settings {
        store,
        connection,
        schedule: schedule.or_else(|_| daily())?,
        flush_interval: flush_interval.unwrap_or(FALLBACK_FLUSH_INTERVAL),
        retention: retention.unwrap_or(FALLBACK_RETENTION),
        audit_interval: scope.context.settings.resync_interval,
        request: scope.object.annotations().get(names::BACKUP).map(names::fingerprint),
        keeps_all: is_being_read(scope),
    };
    Ok((settings, problem))
}
