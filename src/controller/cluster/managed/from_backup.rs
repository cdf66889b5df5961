//! Fills a new cluster from `bootstrap.backup`.
//!
//! The backup is chosen and read through before any member starts. Its keys are written once the
//! members run, and the store gets its ID with the last of them. Until then no tenant can use it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use api::{BackupSource, Problem, Reason, RestoredFrom, names};
use backup::restore::{Load, Size};
use backup::{Catalog, Error, Snapshot, Target};
use etcd::Connection;
use etcd::capacity::space_for;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::backups;
use crate::context::ClusterScope;
use crate::controller::cluster::owner_id::owner_id;
use crate::runtime::{BackgroundTask, Outcome, PendingEvent, ReconcileError};

const FIELD: &str = "spec.managed.bootstrap.backup";
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct BackupLoader {
    attempt: Option<Attempt>,
    /// The last failure, with when to try again. It is shown until a try works.
    failure: Option<(Inputs, Problem, Instant)>,
}

/// A change to these starts over at once.
type Inputs = (String, backup::Store);

struct Attempt {
    inputs: Inputs,
    task: BackgroundTask<Option<backup::Result<RestoredFrom>>>,
    keys: Arc<AtomicU64>,
    _cancel: DropGuard,
}

impl BackupLoader {
    /// Succeeds once the status names the backup to restore.
    pub async fn choose(
        &mut self,
        scope: &mut ClusterScope<'_>,
        source: &BackupSource,
    ) -> Outcome<RestoredFrom> {
        let digest = names::fingerprint(source);
        if let Some(chosen) = scope.status.restored_from.clone().filter(|it| it.digest == digest) {
            return Ok(chosen);
        }
        scope.status.restored_from = None;
        let target = backups::target(FIELD, source.time.as_ref(), source.revision)?;
        let work = |store, keys| choose(store, source.clone(), target, keys);
        let chosen = self.attempt(scope, source, "reading the backup", work)?;
        scope.status.restored_from = Some(chosen.clone());
        scope.save_status().await.map(|()| chosen)
    }

    /// For an etcd that has no store ID yet. Returns what it is waiting for.
    pub async fn load(
        &mut self,
        scope: &mut ClusterScope<'_>,
        source: &BackupSource,
        connection: &Arc<Connection>,
    ) -> Outcome<()> {
        let (chosen, owner_id) = (self.choose(scope, source).await?, owner_id(scope).await?);
        let work =
            |store, keys| load(store, chosen.clone(), Arc::clone(connection), owner_id, keys);
        self.attempt(scope, source, &format!("writing the backup's {} keys", chosen.keys), work)?;
        scope.waker.wake();
        Err(ReconcileError::Waiting(Reason::Bootstrapping.because("the backup is written")))
    }

    /// For an etcd that has its store ID. It reports a load that has just ended.
    pub fn finish(&mut self, scope: &mut ClusterScope<'_>) {
        *self = Self::default();
        let is_new = scope.object.pinned_store().is_none();
        if let Some(RestoredFrom { cluster, revision, keys, .. }) =
            scope.status.restored_from.clone().filter(|_| is_new)
        {
            let message =
                format!("restored {keys} keys from the backup of {cluster} at revision {revision}");
            scope.emit(PendingEvent::normal("Restored", message));
        }
    }

    /// Runs `work` in the background, and returns its result in the reconcile after it has ended.
    fn attempt<F>(
        &mut self,
        scope: &mut ClusterScope<'_>,
        source: &BackupSource,
        activity: &str,
        work: impl FnOnce(backup::Store, Arc<AtomicU64>) -> F,
    ) -> Outcome<RestoredFrom>
    where
        F: Future<Output = backup::Result<RestoredFrom>> + Send + 'static,
    {
        let open = scope.backup_store(&scope.key.sibling(&source.store_ref.name))?;
        if open.is_shared && source.cluster.namespace != scope.key.namespace {
            let fault = "a folder, or a store with ambientCredentials, gives a namespace only its own backups; restore in that namespace";
            return Err(Problem::invalid_field(&format!("{FIELD}.cluster.namespace"), fault).into());
        }
        let inputs = (names::fingerprint(source), open.store);
        self.attempt.take_if(|it| it.inputs != inputs);
        self.failure.take_if(|(failed, ..)| *failed != inputs);
        if let Some(outcome) = self.attempt.as_mut().and_then(|it| it.task.try_join()?) {
            (self.attempt, self.failure) = (None, None);
            let problem = match outcome {
                Ok(chosen) => return Ok(chosen),
                Err(error) => backups::explain(&error),
            };
            // Each try may read the whole backup.
            let settings = &scope.context.settings;
            let pause = if problem.reason == Reason::BackupDamaged {
                settings.resync_interval
            } else {
                settings.health_interval
            };
            self.failure = Some((inputs.clone(), problem, Instant::now() + pause));
        }
        if self.attempt.is_none()
            && self.failure.as_ref().is_none_or(|(.., retry)| *retry <= Instant::now())
        {
            let (cancel, keys) = (CancellationToken::new(), Arc::default());
            let work =
                cancel.clone().run_until_cancelled_owned(work(inputs.1.clone(), Arc::clone(&keys)));
            let task = BackgroundTask::spawn(scope.waker, work);
            self.attempt = Some(Attempt { inputs, task, keys, _cancel: cancel.drop_guard() });
        }
        scope.waker.wake_within(REPORT_INTERVAL);
        let keys = self.attempt.as_ref().map_or(0, |it| it.keys.load(Ordering::Relaxed));
        Err(match self.failure.as_ref().map(|(_, problem, _)| problem.clone()) {
            Some(problem) if problem.reason != Reason::InProgress => problem.into(),
            Some(problem) if keys == 0 => {
                ReconcileError::Waiting(Reason::Bootstrapping.because(problem.message))
            }
            _ => ReconcileError::Waiting(
                Reason::Bootstrapping.because(format!("{activity}; {keys} keys so far")),
            ),
        })
    }
}

async fn choose(
    store: backup::Store,
    source: BackupSource,
    target: Target,
    keys: Arc<AtomicU64>,
) -> backup::Result<RestoredFrom> {
    let catalog = Catalog::read(&store, &backups::cluster_name(&source.cluster)).await?;
    let snapshot = catalog.snapshot(target, source.store_id.as_deref()).await?;
    let (chain, revision) = (Arc::clone(&snapshot.chain), snapshot.revision);
    let count = |count| {
        keys.fetch_add(count, Ordering::Relaxed);
    };
    let Size { keys, bytes } = Load::of_store(&catalog, snapshot, None).await?.check(count).await?;
    Ok(RestoredFrom {
        digest: names::fingerprint(&source),
        time: api::now(),
        cluster: source.cluster,
        store_id: chain.origin.store_id.clone(),
        chain: chain.name().to_owned(),
        revision,
        last_revision: catalog
            .chains
            .iter()
            .map(|it| *it.revisions().end())
            .fold(revision, i64::max),
        keys,
        bytes,
    })
}

async fn load(
    store: backup::Store,
    chosen: RestoredFrom,
    connection: Arc<Connection>,
    owner_id: String,
    keys: Arc<AtomicU64>,
) -> backup::Result<RestoredFrom> {
    if connection.revision().await? <= chosen.last_revision {
        let message = "the members were not started for this backup, and their revision is below its; delete the cluster with deletionPolicy: Delete, and apply it again";
        return Err(Error::NotRecoverable(message.to_owned()));
    }
    let needed = space_for(chosen.keys, chosen.bytes);
    if connection.unfinished_load().await?.is_none() && needed > connection.spare_bytes().await? {
        return Err(Error::TargetTooSmall(format!(
            "the backup needs about {}, which is more than etcd's quota leaves; raise spec.managed.storage.size, or quota-backend-bytes in spec.managed.options",
            api::rounded_size(needed.unsigned_abs())
        )));
    }
    let catalog = Catalog::read(&store, &backups::cluster_name(&chosen.cluster)).await?;
    let snapshot: Snapshot = catalog.reopen(&chosen.chain, chosen.revision).await?;
    let count = |count| {
        keys.fetch_add(count, Ordering::Relaxed);
    };
    match Load::of_store(&catalog, snapshot, Some(owner_id)).await?.run(connection, count).await {
        Err(Error::TargetNotEmpty(cause)) => Err(Error::TargetNotEmpty(format!(
            "{cause}; put {FIELD} back as it was, or delete the cluster with deletionPolicy: Delete, and apply it again"
        ))),
        loaded => loaded.map(|()| chosen),
    }
}
