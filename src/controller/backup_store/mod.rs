//! The reconciler of `EtcdBackupStore`. It opens and probes the store, and publishes it for clusters and restores.

mod config;

use std::sync::Arc;
use std::time::Duration;

use api::{EtcdBackupStore, ObjectKey, Problem, Reason};
use backup::Error;
use tokio::time::timeout;

use self::config::Config;
use crate::backups::OpenStore;
use crate::context::Context;
use crate::runtime::{Outcome, ReconcileError, Reconciler, Scope};

/// A probe is five small calls. An edit of the spec waits for it.
const PROBE_TIMEOUT: Duration = Duration::from_secs(20);

type StoreScope<'a> = Scope<'a, EtcdBackupStore>;

pub struct BackupStoreReconciler {
    context: Arc<Context>,
    key: ObjectKey,
    /// Kept for as long as the spec and the Secrets stay the same.
    open: Option<(Config, OpenStore)>,
}

impl BackupStoreReconciler {
    pub fn new(context: &Arc<Context>, key: &ObjectKey) -> Self {
        Self { context: Arc::clone(context), key: key.clone(), open: None }
    }

    async fn open(&mut self, scope: &mut StoreScope<'_>) -> Outcome<&mut OpenStore> {
        let config = config::read(scope).await?;
        let open = match self.open.take().filter(|(known, _)| *known == config) {
            Some((_, open)) => open,
            None => config.open(&scope.context.settings)?,
        };
        scope.status.encrypted = Some(config.keys.encrypts());
        Ok(&mut self.open.insert((config, open)).1)
    }
}

impl Drop for BackupStoreReconciler {
    fn drop(&mut self) {
        self.context.backups.withdraw(&self.key);
    }
}

impl Reconciler for BackupStoreReconciler {
    type Object = EtcdBackupStore;

    async fn reconcile(&mut self, scope: &mut StoreScope<'_>) -> Outcome<String> {
        let (context, interval) = (scope.context, scope.context.settings.health_interval);
        let open = self.open(scope).await.inspect_err(|error| {
            // A failure of the API server says nothing about the store, so backups go on.
            if let ReconcileError::Stalled(problem) = error {
                context.backups.publish(&scope.object, Err(problem.clone()));
                scope.waker.wake_within(interval);
            }
        })?;
        context.backups.publish(&scope.object, Ok(open.clone()));
        // A store that works is only read, so that an idle etcd causes no upload.
        let is_known_good = open.is_probed && open.problem.is_none() && !open.store.has_failed();
        let check = async {
            if is_known_good { open.store.check_access().await } else { open.store.probe().await }
        };
        let checked = timeout(PROBE_TIMEOUT, check).await;
        let checked =
            checked.unwrap_or_else(|_| Err(Error::Unreachable("the store does not answer".into())));
        open.is_probed = match &checked {
            Ok(()) => true,
            Err(Error::Invalid(_)) => false,
            Err(_) => open.is_probed,
        };
        open.problem = checked.err().as_ref().map(explain);
        context.backups.publish(&scope.object, Ok(open.clone()));
        let Some(problem) = open.problem.clone() else {
            return Ok("a write, a read, a list and a delete have worked".to_owned());
        };
        scope.waker.wake_within(interval);
        Err(problem.into())
    }

    async fn while_paused(&mut self, scope: &mut StoreScope<'_>) -> Outcome<()> {
        scope.context.backups.publish(&scope.object, Err(Reason::Paused.because("it is paused")));
        Ok(())
    }

    async fn while_unreadable(scope: &mut StoreScope<'_>) -> Outcome<()> {
        scope
            .context
            .backups
            .publish(&scope.object, Err(Reason::InvalidSpec.because("it cannot be read")));
        Ok(())
    }

    /// A call of a backup or a restore that fails has the store probed again.
    async fn drift_check(&mut self, context: &Context) {
        loop {
            tokio::time::sleep(context.settings.health_interval).await;
            if self.open.as_ref().is_some_and(|(_, open)| open.store.has_failed()) {
                return;
            }
        }
    }
}

fn explain(error: &Error) -> Problem {
    match error {
        Error::AccessDenied(_) => Reason::AccessDenied.because(format!(
            "{error}; check the credentials, and that they may put, get, list and delete under spec.url"
        )),
        Error::Invalid(_) => Reason::InvalidSpec.because(error.to_string()),
        _ => Reason::Unreachable.because(format!(
            "{error}; check spec.endpoint and spec.region, and that the bucket or folder exists and has room"
        )),
    }
}
