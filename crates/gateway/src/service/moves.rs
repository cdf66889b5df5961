//! Holds a tenant's calls through a cutover, and sends them on to where the tenant now is.
//!
//! No call depends on the operator for that: a replica lifts an old fence, and finishes a move that is final.

use std::sync::Arc;
use std::time::Duration;

use etcd::gate::{Gate, GateState};
use tokio::time::{Instant, timeout, timeout_at};
use tonic::Status;

use super::Caller;
use crate::backend::{Backend, Route};
use crate::tenant::{KnownGate, Tenant};
use crate::wire::{Compare, HeaderOnly, PutRequest, TxnRequest};
use crate::{Result, errors, upstream};

/// How long a call waits for an etcd that has to take part in ending a cutover. It covers an election.
const ETCD_WAIT: Duration = Duration::from_secs(7);
/// How long it waits for news of a copy that nothing says is final.
const COPY_WAIT: Duration = Duration::from_millis(300);

/// Evaluates `$call`, with `$caller` following the tenant until the call finds it. `$call` may fail
/// with [`errors::MOVED`] only if it has had no effect.
macro_rules! following {
    ($first:expr, |$caller:ident| $call:expr) => {{
        let mut later: Option<Box<Caller>> = None;
        loop {
            let $caller = later.as_deref().unwrap_or($first);
            match $call {
                Err(status) if $caller.has_missed(&status) => {
                    // No reservation may be held during the wait for the next.
                    drop($caller.take_reserved());
                    later = Some(Box::new(Box::pin($caller.successor()).await?));
                }
                outcome => {
                    later.iter().for_each(|it| *$first.reserved.lock() = it.take_reserved());
                    break outcome;
                }
            }
        }
    }};
}
pub(super) use following;

impl Caller {
    /// Whether a call has failed, with no effect, because the tenant is not here.
    pub(super) fn has_missed(&self, status: &Status) -> bool {
        errors::MOVED.is(status)
            || (errors::UNREACHABLE.is(status) && self.tenant.left_at().is_some())
    }

    /// The gate, once it is not fenced.
    pub(super) async fn unfenced_gate(&self) -> Result<Arc<KnownGate>> {
        match self.gate()? {
            known if known.gate.state.lifted_after().is_none() => Ok(known),
            _ => Box::pin(self.wait_out_fence()).await,
        }
    }

    async fn wait_out_fence(&self) -> Result<Arc<KnownGate>> {
        let mut gates = self.tenant.gate.subscribe();
        loop {
            let known = self.gate()?;
            let Some(limit) = known.gate.state.lifted_after() else { return Ok(known) };
            let lift = async {
                tokio::time::sleep(limit.saturating_sub(known.seen.elapsed())).await;
                timeout(ETCD_WAIT, open(&self.backend, &self.tenant, &known)).await
            };
            tokio::select! {
                _ = gates.changed() => {}
                _ = lift => return Err(errors::UNREACHABLE.into()),
            }
        }
    }

    /// Waits until the tenant is no longer here.
    pub(super) async fn left(&self) {
        let mut gates = self.tenant.gate.subscribe();
        while self.tenant.live_gate().is_some() && gates.changed().await.is_ok() {}
    }

    /// Gives up on `call`, which may be repeated, once the tenant has left. Its old etcd may be frozen.
    pub(super) async fn while_here<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            outcome = call => outcome,
            () = self.left() => Err(errors::MOVED.into()),
        }
    }

    /// This caller, where the tenant is now known to be.
    pub fn latest(&self) -> Option<Self> {
        let stays = self.backend.shared().stays_of(&self.tenant.role).into_iter();
        let callers =
            stays.map(|(backend, tenant)| Self::new(backend, tenant, self.credential.clone()));
        callers.filter(|it| it.gate().is_ok()).max_by_key(|it| it.tenant.order())
    }

    /// Like [`Caller::latest`], but it waits for a move to be finished.
    pub(super) async fn successor(&self) -> Result<Self> {
        let (shared, began) = (self.backend.shared(), Instant::now());
        let is_withheld = |it: &Arc<Backend>| it.tenants.may_withhold(&self.credential.user);
        loop {
            let changed = shared.changed.notified();
            if let Some(caller) = self.latest() {
                return Ok(caller);
            }
            let stays = shared.stays_of(&self.tenant.role);
            let gates =
                Vec::from_iter(stays.iter().filter_map(|it| Some((it, it.1.known_gate()?))));
            let has_copy = gates.iter().any(|(_, known)| known.gate.state == GateState::Incoming);
            let is_on_its_way = self.tenant.left_at().is_some()
                || stays.iter().any(|(_, tenant)| tenant.left_at().is_some())
                || (has_copy && shared.backends().iter().any(|it| !it.is_linked()));
            let is_served = stays.iter().any(|(_, tenant)| tenant.live_gate().is_some());
            let (limit, failure) = match is_on_its_way {
                _ if is_served => return Err(self.refusal()),
                // Clients give up on a refusal, and the operator has yet to decide.
                false if shared.backends().iter().any(is_withheld) => {
                    return Err(errors::UNREACHABLE.into());
                }
                true => (ETCD_WAIT, errors::UNREACHABLE.into()),
                false if has_copy => (COPY_WAIT, self.refusal()),
                false => return Err(self.refusal()),
            };
            let committed = gates
                .iter()
                .find(|(_, copy)| gates.iter().any(|(_, it)| copy.gate.is_committed_by(&it.gate)));
            let finish = async {
                match committed {
                    Some(((backend, tenant), known)) => open(backend, tenant, known).await,
                    None => std::future::pending().await,
                }
            };
            let news = async {
                tokio::select! { () = changed => {}, () = finish => {} }
            };
            timeout_at(began + limit, news).await.map_err(|_| failure)?;
        }
    }
}

/// Opens the gate unless it has changed from `known`. It never returns: the outcome shows in the gate.
async fn open(backend: &Backend, tenant: &Tenant, known: &KnownGate) {
    const RETRY_PAUSE: Duration = Duration::from_millis(100);
    let _one_at_a_time = tenant.activity().opening.lock().await;
    let opened = Gate { state: GateState::Open, ..known.gate.clone() }.encode();
    if let Ok(opened) = opened {
        let compare = vec![Compare::modified_at(tenant.gate_key.clone(), known.revision)];
        let swap = TxnRequest {
            compare,
            ..TxnRequest::of([PutRequest::of(tenant.gate_key.clone(), opened)])
        };
        while backend.call::<HeaderOnly>(Route::read(upstream::TXN), &swap).await.is_err() {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
    std::future::pending().await
}
