//! The state of one reconcile: the object, the status being built, and the Events to send.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use api::{ConditionType, ConditionUpdate, ObjectKey, Problem, Reason, Status, names};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;
use kube::core::object::HasStatus;
use tokio::time::Instant;

use super::salvage::ParseFailure;
use super::signals::{Subscriptions, version_of};
use super::{
    Cache, Object, Outcome, Parsed, PendingEvent, ReconcileError, Salvage, Services, Topic, Waker,
};

/// Messages quote etcd, the API server and containers, whose errors can have any length.
const MESSAGE_LIMIT: usize = 4096;

/// A kind that has a reconciler.
pub trait Kind: Salvage + HasStatus<Status: Status> {
    /// What the reconcilers share.
    type Context: Deref<Target = Services> + Send + Sync + 'static;

    const NAME: &'static str;

    fn cache(context: &Self::Context) -> &Cache<Self>;

    /// Wakes the objects of other kinds that a change to this one concerns.
    fn changed(context: &Self::Context, old: Option<&Self>, new: Option<&Self>);

    /// Whether pausing the object now could leave clients blocked.
    fn delays_pause(&self, context: &Self::Context) -> bool;
}

pub struct Scope<'a, K: Kind> {
    pub context: &'a Arc<K::Context>,
    pub key: &'a ObjectKey,
    pub waker: &'a Arc<Waker>,
    /// As last read or written.
    pub object: Arc<K>,
    /// Written when the reconcile ends, if it has changed.
    pub status: K::Status,
    /// When the reconcile became due, before any wait for a permit.
    pub due_since: Instant,
    /// When it had read the object.
    pub began: Instant,
    /// Whether a transient failure of this reconcile would reach the status.
    pub is_last_try: bool,
    pub(super) parse_failure: Option<Arc<ParseFailure>>,
    pub(super) subscriptions: &'a mut Subscriptions,
    pub(super) events: Vec<PendingEvent>,
    pub(super) is_released: bool,
}

impl<K: Kind> Scope<'_, K> {
    /// Fails if a field of the stored object cannot be read. `object` then has a substitute for it.
    pub fn check_spec(&self) -> Result<(), Problem> {
        self.parse_failure.as_ref().map_or(Ok(()), |parse_failure| Err(parse_failure.problem()))
    }

    /// Subscribes this object to `topic`. Each reconcile has to subscribe again.
    pub fn follow(&mut self, topic: Topic) {
        self.subscriptions.follow(topic);
    }

    /// Reads an object from the API server, and subscribes to its changes.
    pub async fn read<O: Object>(&mut self, key: &ObjectKey) -> Outcome<Option<O>> {
        self.follow(Topic::object::<O>(key));
        let object = self.context.kube.get::<O>(key).await?;
        object.iter().for_each(|object| self.saw(object));
        Ok(object)
    }

    /// Records that this version is known, so that its watch event triggers no reconcile.
    pub fn saw<O: Object>(&mut self, object: &O) {
        self.subscriptions.saw(Topic::object::<O>(&ObjectKey::of(object)), version_of(object));
    }

    pub fn wake_at(&self, time: Timestamp) {
        let wait = Duration::try_from(time.duration_since(Timestamp::now())).unwrap_or_default();
        // The monotonic clock may stand still while the wall clock moves on.
        self.waker.wake_within(wait.min(Duration::from_secs(24 * 3600)));
    }

    pub fn set(&mut self, kind: ConditionType, mut condition: ConditionUpdate) {
        shorten(&mut condition.message);
        self.status.conditions_mut().set(kind, condition, self.object.meta().generation);
    }

    pub fn set_or_remove(&mut self, kind: ConditionType, condition: Option<ConditionUpdate>) {
        match condition {
            Some(condition) => self.set(kind, condition),
            None => self.status.conditions_mut().remove(kind),
        }
    }

    /// What `Ready` last said. It has `reason` if its own is not that of a problem.
    pub fn last_problem(&self, reason: Reason) -> Problem {
        let ready = self.status.conditions().get(ConditionType::Ready);
        let reason = ready.and_then(|it| it.reason.parse().ok()).unwrap_or(reason);
        reason.because(ready.map(|it| it.message.clone()).unwrap_or_default())
    }

    /// The Event is sent when the reconcile ends, even if it fails.
    pub fn emit(&mut self, event: PendingEvent) {
        self.events.push(event);
    }

    /// Writes the status now, to record an intent before acting on it.
    pub async fn save_status(&mut self) -> Outcome<()> {
        if self.object.status() == Some(&self.status) {
            return Ok(());
        }
        let (kube, metadata) = (&self.context.kube, self.object.meta());
        let written = if self.parse_failure.as_ref().is_some_and(|failure| failure.is_fatal) {
            // The rest of the status may hold what a later version needs.
            kube.write_conditions::<K>(metadata, self.status.conditions()).await?
        } else {
            kube.write_status::<K, Parsed<K>>(metadata, &self.status).await?
        };
        self.adopt(written)
    }

    pub async fn add_finalizer(&mut self) -> Outcome<()> {
        self.set_finalizer(true).await
    }

    /// Sets an annotation, unless the object has changed since it was read.
    pub async fn annotate(&mut self, key: &str, value: &str) -> Outcome<()> {
        if self.object.annotations().get(key).is_some_and(|it| it == value) {
            return Ok(());
        }
        let metadata = serde_json::json!({"annotations": {key: value}});
        self.adopt(self.context.kube.patch_metadata(&*self.object, metadata).await?)
    }

    /// Removes the finalizer if the clean-up's `outcome` is good, or if the user has given up on it.
    ///
    /// `remains` tells the user what giving up leaves in etcd.
    pub async fn finish_deletion(
        &mut self,
        outcome: Outcome<()>,
        is_given_up: bool,
        remains: &str,
    ) -> Outcome<String> {
        use ReconcileError::{Stale, Stalled, Transient, Undecided, Waiting};
        let blocked = |problem: Problem| {
            Reason::DeletionBlocked.because(format!(
                "cannot clean up in etcd: {}. To go on, and leave {remains}, annotate this {} with {}=true",
                problem.message, K::NAME, names::ABANDON
            ))
        };
        match outcome {
            Ok(()) => {}
            Err(Transient(problem)) if !(self.is_last_try && is_given_up) => {
                return Err(Transient(blocked(problem)));
            }
            Err(Waiting(problem) | Stalled(problem)) if !is_given_up => {
                return Err(Stalled(blocked(problem)));
            }
            Err(error @ (Stale | Undecided)) => return Err(error),
            Err(_) => self
                .emit(PendingEvent::warning("Abandoned", format!("etcd is left with {remains}"))),
        }
        self.remove_finalizer().await?;
        Ok(String::new())
    }

    pub async fn is_namespace_terminating(&self) -> Outcome<bool> {
        let key = ObjectKey::new("", &self.key.namespace);
        let namespace = self.context.kube.get_metadata::<Namespace>(&key).await?;
        Ok(namespace.is_none_or(|metadata| metadata.deletion_timestamp.is_some()))
    }

    /// Nothing is written to the object after this.
    pub async fn remove_finalizer(&mut self) -> Outcome<()> {
        self.set_finalizer(false).await?;
        self.is_released = true;
        Ok(())
    }

    /// Fails if the object has changed on the API server. Call it before deleting any data.
    pub async fn confirm_current(&self) -> Outcome<()> {
        let live =
            self.context.kube.get_metadata::<K>(self.key).await?.ok_or(ReconcileError::Stale)?;
        let is_same = live.uid == self.object.uid()
            && live.resource_version == self.object.resource_version();
        if is_same { Ok(()) } else { Err(ReconcileError::Stale) }
    }

    async fn set_finalizer(&mut self, wanted: bool) -> Outcome<()> {
        let written = self.context.kube.set_finalizer_as(&*self.object, names::FINALIZER, wanted);
        written.await?.map_or(Ok(()), |written| self.adopt(written))
    }

    fn adopt(&mut self, written: Parsed<K>) -> Outcome<()> {
        let (new, replaced) =
            K::cache(self.context).observe_write(written).ok_or(ReconcileError::Stale)?;
        if let Some(old) = replaced {
            K::changed(self.context, Some(&old), Some(&new));
        }
        self.object = new;
        Ok(())
    }
}

/// Drops the middle of a long message, since it starts with the cause and ends with the fix.
fn shorten(message: &mut String) {
    const GAP: &str = " [...] ";
    if message.len() > MESSAGE_LIMIT {
        let kept = (MESSAGE_LIMIT - GAP.len()) / 2;
        let middle =
            message.floor_char_boundary(kept)..message.ceil_char_boundary(message.len() - kept);
        message.replace_range(middle, GAP);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_keeps_its_cause_and_its_fix() {
        let mut message = format!("cause: {}; fix", "é".repeat(1 << 20));
        shorten(&mut message);
        assert!(message.len() <= MESSAGE_LIMIT);
        assert!(message.starts_with("cause: é") && message.ends_with("é; fix"));
    }
}
