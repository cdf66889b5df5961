//! The steps of a cutover: fence the source, drain it, record the move, open the target.
//!
//! One compare-and-swap on the source, from `Fenced` to `Moved`, is the move. Whoever lifts a fence swaps
//! that same record first, so only one of the two can succeed. A gateway's replicas lift a fence
//! at the gate, so the move compares that too. The steps reach etcd only through [`Side`].

use std::time::Duration;

use api::Reason;
use etcd::auth::Access;
use etcd::mirror::Fault;
use etcd::record::{MigrationId, State, StoreRef};
use tokio::time::timeout;

use crate::accounts::handover::{Side, reopen};
use crate::runtime::{Outcome, ReconcileError};

/// The rest of `maxPause` is for recording and publishing the move, or for lifting the fence.
const DRAIN_SHARE: f64 = 0.8;

/// Why a cutover did not move the tenant.
#[derive(Debug)]
pub enum Failure {
    /// The copy is intact, and the cutover can be tried again.
    Postponed(ReconcileError),
    /// The pause would have exceeded this limit. A write may have been cut off, so the copy restarts.
    TooSlow(Duration),
    /// The copy restarts.
    CopyFailed(Fault),
    /// The records may not be as this migration left them, so the reconciler has to read them again.
    Interrupted,
}

impl From<ReconcileError> for Failure {
    fn from(error: ReconcileError) -> Self {
        match error {
            // The copy task retries, so the driver must not.
            ReconcileError::Transient(problem) => Self::Postponed(ReconcileError::Waiting(problem)),
            ReconcileError::Stale => Self::Interrupted,
            other => Self::Postponed(other),
        }
    }
}

impl From<etcd::Error> for Failure {
    fn from(error: etcd::Error) -> Self {
        ReconcileError::from(error).into()
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::CopyFailed(fault)
    }
}

pub trait Drain<S> {
    /// Copies every write up to this revision of the source, seals a gateway's `target`, and returns
    /// where the keys now are.
    async fn drain(&mut self, revision: i64, target: &mut S) -> Result<StoreRef, Fault>;
}

pub struct Protocol {
    pub migration: MigrationId,
    pub max_pause: Duration,
    pub source_access: Access,
    pub target_access: Access,
}

impl Protocol {
    /// Moves the tenant, or leaves it on the source. The source's record must be `Leaving`.
    pub async fn run<S: Side>(
        &self,
        source: &mut S,
        target: &mut S,
        copy: &mut impl Drain<S>,
    ) -> Result<(), Failure> {
        let limit = self.max_pause.mul_f64(DRAIN_SHARE);
        let recorded = match timeout(limit, self.fence_and_drain(source, target, copy)).await {
            // Outside the time limit: once the keys are drained, going on is quicker than going back.
            Ok(Ok(to)) => {
                let moved = State::Moved { migration: self.migration.clone(), to };
                source.commit(moved, target).await.map_err(|error| Fault::from(error).into())
            }
            Ok(Err(failure)) => Err(failure),
            Err(_) => Err(Failure::TooSlow(self.max_pause)),
        };
        if let Err(failure) = recorded {
            self.roll_back(source).await.map_err(|_| Failure::Interrupted)?;
            // Only the reply may have been lost.
            if !matches!(source.state(), Some(State::Moved { .. })) {
                return Err(failure);
            }
        }
        // If this fails, the tenant's reconciler opens the target.
        let _ = reopen(target, State::Active, self.target_access).await;
        Ok(())
    }

    async fn fence_and_drain<S: Side>(
        &self,
        source: &mut S,
        target: &mut S,
        copy: &mut impl Drain<S>,
    ) -> Result<StoreRef, Failure> {
        let fenced = State::Fenced { migration: self.migration.clone() };
        source.swap(fenced).await?;
        let fence = source.fence(self.max_pause).await?;
        let to = copy.drain(fence, target).await?;
        // Checked after the drain, so that it also shows that nobody has lifted the fence meanwhile.
        if !source.is_fenced().await? {
            let message = "the tenant could still write after the fence, as its user, its role or its gate was changed; the cutover is tried again";
            return Err(ReconcileError::Waiting(Reason::InProgress.because(message)).into());
        }
        // Late writes of an earlier attempt may have lifted the fence and put it back.
        let latest = source.revision().await?;
        Ok(if latest > fence { copy.drain(latest, target).await? } else { to })
    }

    /// Lifts the fence, unless the move turns out to be recorded.
    async fn roll_back(&self, source: &mut impl Side) -> Outcome<()> {
        source.reload().await?;
        let leaving = State::Leaving { migration: self.migration.clone() };
        match source.state() {
            Some(State::Moved { migration, .. }) if *migration == self.migration => Ok(()),
            Some(State::Fenced { .. }) => reopen(source, leaving, self.source_access).await,
            // The swap to `Fenced` may still be in flight. Rewriting the record makes it fail.
            Some(state @ State::Leaving { .. }) => Ok(source.swap(state.clone()).await?),
            _ => Err(ReconcileError::Stale),
        }
    }
}

/// Releases the source from a migration that has not moved the tenant, so that it never can.
///
/// `access` is `None` if the tenant no longer exists.
pub async fn cancel(
    source: &mut impl Side,
    own: &MigrationId,
    access: Option<Access>,
) -> Outcome<()> {
    let access = match source.state() {
        Some(State::Fenced { migration }) if migration == own => access,
        Some(State::Leaving { migration }) if migration == own => None,
        _ => return Ok(()),
    };
    match access {
        Some(access) => reopen(source, State::Active, access).await,
        None => Ok(source.swap(State::Active).await?),
    }
}
