//! Runs one task for each object. The task calls the object's reconciler, and schedules the next reconcile.
//!
//! This is not kube's `Controller`, for three reasons. The cache shows the operator's own writes at once.
//! A write to an object's own status triggers no reconcile. And a cutover can lock a tenant's reconciler out.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use api::{ConditionType, ObjectKey, Reason, Status, names};
use futures::FutureExt;
use kube::core::object::HasStatus;
use kube::{Resource, ResourceExt};
use tokio::time::Instant;
use tracing::Instrument;

use super::salvage::ParseFailure;
use super::signals::Subscriptions;
use super::{
    Backoff, Kind, Outcome, PendingEvent, ReconcileError, Salvage, Scope, Waker, conditions,
    is_abandoned, is_paused, is_released, is_terminating,
};

const RETRY: Backoff =
    Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(30) };
/// A transient failure reaches the status only after this many, since one lost reply means little.
const UNREPORTED_FAILURES: u32 = 2;
/// A race ends after a retry or two. This many conflicts in a row mean that another writer keeps editing.
const LASTING_CONFLICTS: u32 = 8;
/// The longest that an object may delay its pause. `kubectl wait` gives up after 30 s.
const MAX_PAUSE_DELAY: Duration = Duration::from_secs(20);
const PAUSE_POLL: Duration = Duration::from_millis(500);

/// Reconciles one object, and keeps state between reconciles. It is dropped when the object is deleted.
pub trait Reconciler: Send + Sync + Sized + 'static {
    type Object: Kind;

    /// A Ready object is reconciled without a trigger after this many resync intervals.
    const RESYNCS_PER_RECONCILE: u32 = 1;

    /// The cluster whose concurrency limit applies to this object, if any.
    fn limited_by(_object: &Self::Object) -> Option<ObjectKey> {
        None
    }

    /// Returns the message of `Ready=True`.
    fn reconcile(
        &mut self,
        scope: &mut Scope<'_, Self::Object>,
    ) -> impl Future<Output = Outcome<String>> + Send;

    /// Runs in place of `reconcile` while the object is paused.
    fn while_paused(
        &mut self,
        scope: &mut Scope<'_, Self::Object>,
    ) -> impl Future<Output = Outcome<()>> + Send;

    /// Runs in place of `reconcile` while the object cannot be parsed. An error blocks its deletion.
    fn while_unreadable(
        _scope: &mut Scope<'_, Self::Object>,
    ) -> impl Future<Output = Outcome<()>> + Send {
        std::future::ready(Ok(()))
    }

    /// Runs between reconciles, and returns to trigger one. It can be cancelled at any point, so it must only read.
    fn drift_check(&mut self, _context: &ContextOf<Self>) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }
}

pub type ContextOf<R> = <<R as Reconciler>::Object as Kind>::Context;
pub(super) type Factory<R> = Arc<dyn Fn(&Arc<ContextOf<R>>, &ObjectKey) -> R + Send + Sync>;

pub(super) struct Driver<R: Reconciler> {
    context: Arc<ContextOf<R>>,
    factory: Factory<R>,
    key: ObjectKey,
    waker: Arc<Waker>,
    subscriptions: Subscriptions,
    /// With its object's UID, since an object that is created again needs a new reconciler.
    reconciler: Option<(Option<String>, R)>,
    /// The object's resource version when the last reconcile ended.
    reconciled_version: Option<String>,
    failures: u32,
    conflicts: u32,
    /// Set while the object has the `paused` annotation.
    pause_by: Option<Instant>,
}

impl<R: Reconciler> Driver<R> {
    pub fn new(
        context: Arc<ContextOf<R>>,
        factory: Factory<R>,
        key: ObjectKey,
        waker: Arc<Waker>,
    ) -> Self {
        Self {
            subscriptions: Subscriptions::new(&context.signals, &waker),
            context,
            factory,
            key,
            waker,
            reconciler: None,
            reconciled_version: None,
            failures: 0,
            conflicts: 0,
            pause_by: None,
        }
    }

    pub async fn run(mut self) {
        loop {
            let cache = R::Object::cache(&self.context);
            let Some(cluster) = cache.get(&self.key).map(|object| R::limited_by(&object)) else {
                self.reset();
                if R::Object::cache(&self.context).remove_if_gone(&self.key) {
                    return;
                }
                continue;
            };
            let due_since = Instant::now();
            let permit = match cluster {
                Some(cluster) => self.context.acquire_permit(&cluster).await,
                None => None,
            };
            let id = format!("{:08x}", rand::random::<u32>());
            let span =
                tracing::info_span!("reconcile", kind = R::Object::NAME, object = %self.key, %id);
            // Boxed, so that an idle object holds no memory for a reconcile.
            let reconcile = Box::pin(self.reconcile(due_since).instrument(span));
            if AssertUnwindSafe(reconcile).catch_unwind().await.is_err() {
                self.recover_from_panic();
            }
            drop(permit);
            while AssertUnwindSafe(self.wait_for_trigger()).catch_unwind().await.is_err() {
                self.recover_from_panic();
            }
        }
    }

    /// The object gets a new reconciler, so restarting the process would gain nothing.
    fn recover_from_panic(&mut self) {
        tracing::error!(kind = R::Object::NAME, object = %self.key, "A reconcile panicked; this is a bug");
        self.context.telemetry.panics(R::Object::NAME).inc();
        self.reset();
        self.waker.wake_within(RETRY.longest);
    }

    async fn wait_for_trigger(&mut self) {
        let Self { context, key, waker, subscriptions, reconciler, reconciled_version, .. } = self;
        let object = || R::Object::cache(context).get(key);
        let has_changes = || {
            object().is_none_or(|it| it.meta().resource_version != *reconciled_version)
                || subscriptions.has_changes()
        };
        let drift_check = async {
            match reconciler.as_mut().filter(|_| object().is_some_and(|it| !is_paused(&*it))) {
                Some((_, reconciler)) => reconciler.drift_check(context).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            () = waker.wait(has_changes) => {}
            () = drift_check => {}
        }
    }

    fn reset(&mut self) {
        self.reconciler = None;
        self.subscriptions.clear();
        self.failures = 0;
        self.set_conflicts(0);
    }

    fn set_conflicts(&mut self, conflicts: u32) {
        let was_lasting = std::mem::replace(&mut self.conflicts, conflicts) >= LASTING_CONFLICTS;
        let gauge = || self.context.telemetry.conflicting_objects(R::Object::NAME);
        if conflicts >= LASTING_CONFLICTS && !was_lasting {
            tracing::warn!(
                kind = R::Object::NAME,
                object = %self.key,
                "Every write conflicts; look for another controller or operator that edits this object or its outputs"
            );
            gauge().inc();
        } else if conflicts < LASTING_CONFLICTS && was_lasting {
            gauge().dec();
        }
    }

    /// A pause that has begun is never interrupted, since a person may be at work.
    fn is_paused_now(&mut self, object: &R::Object) -> bool {
        let deadline = self.pause_by.unwrap_or_else(|| Instant::now() + MAX_PAUSE_DELAY);
        self.pause_by = is_paused(object).then_some(deadline);
        let has_begun =
            object.status().and_then(|it| it.conditions().get(ConditionType::Paused)).is_some();
        let may_wait = !has_begun && !is_terminating(object) && Instant::now() < deadline;
        if is_paused(object) && may_wait && object.delays_pause(&self.context) {
            self.waker.wake_within(PAUSE_POLL);
            return false;
        }
        is_paused(object)
    }

    async fn reconcile(&mut self, due_since: Instant) {
        let waker = Arc::clone(&self.waker);
        let _lock = waker.reconcile_lock.lock().await;
        waker.reset();
        let cached = R::Object::cache(&self.context).get_with_failure(&self.key);
        let Some((object, parse_failure)) = cached else { return };
        self.reconciled_version = object.resource_version();
        if is_released(&*object) || !object.is_served(&self.context.settings) {
            return self.reset();
        }
        let fatal = parse_failure.clone().filter(|failure| failure.is_fatal);
        if self.reconciler.as_ref().is_some_and(|(uid, _)| *uid != object.uid() || fatal.is_some())
        {
            self.reset();
        }

        let (began, paused) = (Instant::now(), fatal.is_none() && self.is_paused_now(&object));
        let mut scope = Scope {
            context: &self.context,
            key: &self.key,
            waker: &waker,
            status: object.status().cloned().unwrap_or_default(),
            object,
            due_since,
            began,
            is_last_try: self.failures >= UNREPORTED_FAILURES,
            parse_failure,
            subscriptions: &mut self.subscriptions,
            events: Vec::new(),
            is_released: false,
        };
        let mut outcome = if let Some(failure) = &fatal {
            reconcile_unreadable::<R>(&mut scope, failure).await
        } else {
            let new = || (scope.object.uid(), (self.factory)(&self.context, &self.key));
            let (_, reconciler) = self.reconciler.get_or_insert_with(new);
            if paused {
                reconciler.while_paused(&mut scope).await.and(Err(ReconcileError::Undecided))
            } else {
                reconciler.reconcile(&mut scope).await
            }
        };
        // A field that cannot be parsed is reported, unless there is a worse error or the object is being deleted.
        if matches!(outcome, Ok(_) | Err(ReconcileError::Waiting(_)))
            && !is_terminating(&*scope.object)
            && let Err(problem) = scope.check_spec()
        {
            outcome = Err(problem.into());
        }
        if let Err(error) = conditions::report(&mut scope, &outcome, paused).await {
            outcome = Err(error);
        }
        for event in std::mem::take(&mut scope.events) {
            self.context.kube.record(&*scope.object, event).await;
        }
        self.reconciled_version = scope.object.resource_version();
        if scope.is_released {
            self.reset();
        }
        self.subscriptions.prune();
        self.schedule(&outcome, began.elapsed());
    }

    fn schedule(&mut self, outcome: &Outcome<String>, took: Duration) {
        let (label, error) = match outcome {
            Ok(_) => ("done", None),
            Err(ReconcileError::Waiting(_) | ReconcileError::Undecided) => ("waiting", None),
            Err(ReconcileError::Stalled(problem)) => ("stalled", Some(problem.reason)),
            Err(ReconcileError::Transient(problem)) => ("transient", Some(problem.reason)),
            Err(ReconcileError::Stale) => ("stale", None),
        };
        self.context.telemetry.count_reconcile(R::Object::NAME, label, error, took);
        tracing::debug!(?outcome, ?took, "Reconciled");

        let is_conflict = matches!(outcome, Err(ReconcileError::Stale));
        self.set_conflicts(if is_conflict { self.conflicts.saturating_add(1) } else { 0 });

        // Jitter spreads the load. It only ever shortens a wait.
        let jittered = |wait: Duration| wait.mul_f64(rand::random_range(0.9..1.0));
        let resyncs = if outcome.is_ok() { R::RESYNCS_PER_RECONCILE } else { 1 };
        self.waker.wake_within(jittered(self.context.settings.resync_interval * resyncs));
        if matches!(outcome, Err(ReconcileError::Transient(_) | ReconcileError::Stale)) {
            self.waker.wake_within(jittered(RETRY.after(self.failures)));
            self.failures = self.failures.saturating_add(1);
        } else {
            self.failures = 0;
        }
    }
}

/// Reports an object that cannot be parsed, and lets it be deleted once it is abandoned.
async fn reconcile_unreadable<R: Reconciler>(
    scope: &mut Scope<'_, R::Object>,
    failure: &ParseFailure,
) -> Outcome<String> {
    R::while_unreadable(scope).await?;
    let (problem, kind) = (failure.problem(), R::Object::NAME);
    if !is_terminating(&*scope.object) {
        return Err(problem.into());
    } else if !is_abandoned(&*scope.object) {
        let message = format!(
            "{}. To delete it without any clean-up, annotate this {kind} with {}=true",
            problem.message,
            names::ABANDON
        );
        return Err(Reason::DeletionBlocked.because(message).into());
    }
    scope.remove_finalizer().await?;
    let message = "it could not be read, so all that it had in etcd and in Kubernetes is left";
    scope.emit(PendingEvent::warning("Abandoned", message));
    Ok(String::new())
}

#[cfg(test)]
mod tests;
