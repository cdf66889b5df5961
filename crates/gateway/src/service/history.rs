//! Reads a tenant's history from before a move, on the etcd that it was made on.
//!
//! Each seal names the fence on its source, and the gate at that revision has the area there with
//! its own seal. So the history goes back over any number of moves, until an etcd compacts it.

use std::collections::BTreeSet;
use std::sync::Arc;

use etcd::gate::Source;

use super::{Caller, Work};
use crate::backend::Route;
use crate::tenant::Tenant;
use crate::wire::{RangeRequest, RangeResponse, TxnRequest, TxnResponse};
use crate::{Result, errors, inherited, upstream};

/// An area that the tenant has left.
pub struct Past {
    /// Its gate says nothing of what the client may do now.
    pub caller: Caller,
    /// The revision of that etcd at which the history ends.
    pub fence: i64,
}

impl Caller {
    async fn source(&self) -> Option<Past> {
        let Source { cluster, area, fence } = self.tenant.keys.area.source()?;
        let shared = self.backend.shared();
        let backend = shared.backends().into_iter().find(|it| it.name == *cluster)?;
        // Each time, since an etcd that has gone back has other history under the same revisions.
        let read = TxnRequest::of([RangeRequest {
            revision: *fence,
            ..RangeRequest::of(self.tenant.gate_key.clone())
        }]);
        let (reply, _) =
            backend.call::<TxnResponse>(Route::read(upstream::TXN), &read).await.ok()?;
        let known =
            reply.found(0).and_then(|kv| backend.tenants.read(&kv.key, &kv.value, kv.mod_revision));
        let known = known.filter(|it| it.revision == *fence && it.gate.area.id == *area)?;
        let tenant = self
            .tenant
            .activity()
            .source
            .get_or_init(|| Arc::new(Tenant::new(&self.tenant.role, known, &shared.clients)));
        Some(Past {
            caller: Self::new(backend, Arc::clone(tenant), self.credential.clone()),
            fence: *fence,
        })
    }

    /// The area that has the client's `revision`, or else the oldest revision that can still be found.
    ///
    /// `known` has the areas that this call has found so far, the latest first.
    pub(super) async fn past(
        &self,
        known: &mut Vec<Past>,
        revision: i64,
    ) -> std::result::Result<Past, i64> {
        loop {
            if let Some(Past { caller, fence }) =
                known.iter().find(|it| it.caller.tenant.keys.area.since() <= revision)
            {
                return Ok(Past { caller: caller.duplicate(), fence: *fence });
            }
            let oldest = known.last().map_or(self, |it| &it.caller);
            let source = oldest.source().await.ok_or(oldest.tenant.keys.area.since())?;
            known.push(source);
        }
    }

    /// Whatever keeps the history from being read, the client is told to go on without it.
    async fn read_past(
        &self,
        known: &mut Vec<Past>,
        range: &RangeRequest,
    ) -> Result<RangeResponse> {
        drop(self.take_reserved());
        let Past { caller, fence } =
            self.past(known, range.revision).await.map_err(|_| errors::COMPACTED)?;
        let (keys, mut read) = (&caller.tenant.keys, TxnRequest::of([range.clone()]));
        keys.txn_in(&mut read, 0);
        let found = async {
            let work = Work { reads_range: !range.range_end.is_empty(), ..Work::default() };
            let mut reply: TxnResponse = caller.send(upstream::TXN, &read, work).await?;
            caller.show(keys.txn_out(&mut reply), fence, true).await?;
            Result::Ok(
                *reply.responses.pop().and_then(|it| it.response_range).ok_or(errors::BAD_REPLY)?,
            )
        };
        let mut found = found.await.map_err(|status| {
            if errors::REPLY_TOO_LARGE.is(&status) { status } else { errors::COMPACTED.into() }
        })?;
        if inherited::needs_arranging(&keys.area, range) {
            inherited::arrange(range, &mut found);
        }
        *self.reserved.lock() = caller.take_reserved();
        Ok(found)
    }

    /// Raises `floor` above the reads of `request` whose history is gone, so that etcd refuses it before it writes.
    pub(super) async fn floor_for(&self, request: &TxnRequest, mut floor: i64) -> i64 {
        let past = request
            .ranges()
            .into_iter()
            .filter(|it| it.revision >= floor && self.tenant.keys.is_past(it));
        let (mut known, mut readable_until) = (Vec::new(), 0);
        // It asks once for each area, or the next move could overtake it again and again.
        for revision in BTreeSet::from_iter(past.map(|range| range.revision)) {
            let probe = RangeRequest { revision, count_only: true, ..RangeRequest::of("?") };
            if revision < readable_until {
                continue;
            } else if self.read_past(&mut known, &probe).await.is_err() {
                floor = revision + 1;
            } else if let Ok(Past { caller, fence }) = self.past(&mut known, revision).await {
                readable_until = caller.tenant.keys.revision_out(fence);
            }
        }
        floor
    }

    /// Fills in the reads that etcd could not answer for an area with a seal.
    pub(super) async fn finish_reads(
        &self,
        request: &TxnRequest,
        reply: &mut TxnResponse,
    ) -> Result<()> {
        let (keys, mut held, mut known) = (&self.tenant.keys, Vec::new(), Vec::new());
        for (range, found) in request.reads_with(reply) {
            if keys.is_past(range) {
                // No reservation may be held during the wait for the next.
                if let Some(earlier) =
                    self.take_reserved().filter(|it| it.bytes > crate::limits::memory::SMALL)
                {
                    held.push(
                        self.tenant
                            .activity()
                            .replies
                            .overdraw(earlier.bytes)
                            .ok_or(errors::REPLY_TOO_LARGE)?,
                    );
                }
                *found = RangeResponse {
                    header: found.header.take(),
                    ..Box::pin(self.read_past(&mut known, range)).await?
                };
            } else if inherited::needs_arranging(&keys.area, range) {
                inherited::arrange(range, found);
            }
        }
        self.reserved.lock().iter_mut().for_each(|it| it.overdrafts.append(&mut held));
        Ok(())
    }
}
