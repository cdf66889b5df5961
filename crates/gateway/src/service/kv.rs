//! The KV service. Every call becomes one guarded transaction.

use std::cell::Cell;
use std::sync::atomic::Ordering;

use etcd::gate::MAX_REQUEST_BYTES;
use prost::Message;

use super::guard::Guarded;
use super::moves::following;
use super::quota::{Puts, puts_in};
use super::{Caller, Work};
use crate::limits::space::Footprint;
use crate::wire::{
    self, CompactionRequest, DeleteRangeRequest, DeleteRangeResponse, HeaderOnly, PutRequest,
    PutResponse, RangeRequest, RangeResponse, RequestOp, ResponseHeader, ResponseOp, TxnRequest,
    TxnResponse,
};
use crate::{Result, errors, upstream, validate};

/// A guard fails when a gate, a compaction or a count has changed. None does so this often in a row.
const MAX_TRIES: usize = 32;
/// More single keys than this count as a range.
const MAX_LIGHT_READS: usize = 2;
/// What a key takes in etcd's database beside its name and its value.
pub const KEY_OVERHEAD: usize = 128;

impl Caller {
    pub async fn range(&self, request: RangeRequest) -> Result<RangeResponse> {
        // Only outside a transaction does etcd take a negative revision for the current one.
        let request = RangeRequest { revision: request.revision.max(0), ..request };
        let (header, reply) = self.single(request).await?;
        Ok(RangeResponse { header, ..*reply.response_range.ok_or(errors::BAD_REPLY)? })
    }

    pub async fn put(&self, request: PutRequest) -> Result<PutResponse> {
        let (header, reply) = self.single(request).await?;
        Ok(PutResponse { header, ..*reply.response_put.ok_or(errors::BAD_REPLY)? })
    }

    pub async fn delete_range(&self, request: DeleteRangeRequest) -> Result<DeleteRangeResponse> {
        let (header, reply) = self.single(request).await?;
        Ok(DeleteRangeResponse { header, ..*reply.response_delete_range.ok_or(errors::BAD_REPLY)? })
    }

    async fn single(
        &self,
        operation: impl Into<RequestOp>,
    ) -> Result<(Option<ResponseHeader>, ResponseOp)> {
        let mut reply = self.txn(TxnRequest::of([operation])).await?;
        Ok((reply.header, reply.responses.pop().ok_or(errors::BAD_REPLY)?))
    }

    pub async fn txn(&self, request: TxnRequest) -> Result<TxnResponse> {
        validate::txn(&request)?;
        following!(self, |caller| caller.txn_here(&request).await)
    }

    async fn txn_here(&self, request: &TxnRequest) -> Result<TxnResponse> {
        self.gate()?;
        let (keys, activity) = (&self.tenant.keys, self.tenant.activity());
        let (mut work, puts) = (work_of(request), Puts::of(request));
        if work.written_bytes > MAX_REQUEST_BYTES {
            return Err(errors::TOO_LARGE.into());
        }
        let reads_history =
            request.any(&|it| it.request_range.as_ref().is_some_and(|it| it.revision != 0));
        if puts.count > 0 {
            self.writable_gate().await?;
            let kept =
                if puts.keeps_values { Box::pin(self.kept_bytes(request)).await? } else { 0 };
            work.written_bytes += kept;
            let overhead = puts.count * (keys.prefix_len() + KEY_OVERHEAD) as u64;
            let values = puts.bytes.saturating_sub(puts.key_bytes) + kept as u64;
            self.backend
                .claim_space(activity, Footprint::of(puts.key_bytes + overhead, values))
                .await?;
        }
        for _ in 0..MAX_TRIES {
            let known = if work.writes {
                self.writable_gate().await?
            } else {
                self.unfenced_gate().await?
            };
            let mut guards = vec![(self.tenant.gate_key.clone(), known.revision)];
            let compaction = *activity.compaction.lock();
            if reads_history {
                guards.push((keys.area.compaction_key().into(), compaction.mod_revision));
            }
            let mut epoch = None;
            if let Some(quota) = known.gate.limits.quota_bytes.filter(|_| puts.count > 0) {
                epoch = Some(self.charge(request, puts.bytes, quota).await?);
                guards.extend(epoch.map(|epoch| (self.epoch_key(), epoch)));
            }
            let (mut physical, mut floor) = (request.clone(), keys.floor(compaction.revision));
            let is_sealed = keys.area.seal.is_some();
            if is_sealed && reads_history && work.writes {
                floor = Box::pin(self.floor_for(request, floor)).await;
            }
            keys.txn_in(&mut physical, floor);
            let (mut conditions, mut origin_read) = (Vec::new(), None);
            if is_sealed {
                conditions = Box::pin(self.translate_compares(request, &mut physical)).await?;
                origin_read = self.add_origin_read(request, &mut physical);
            }
            if let Some(mut reply) = self
                .try_guarded(Guarded::new(physical, guards, conditions), known.revision, work)
                .await?
            {
                let revision = wire::revision(&reply.header);
                origin_read.inspect(|key| self.take_origin(key, &mut reply));
                let inherited = keys.txn_out(&mut reply);
                if is_sealed {
                    Box::pin(self.show(inherited, revision, work.reads_range)).await?;
                    Box::pin(self.finish_reads(request, &mut reply)).await.map_err(|status| {
                        if work.writes { errors::CONNECTION_LOST.into() } else { status }
                    })?;
                }
                return Ok(TxnResponse { header: self.tenant.header(revision), ..reply });
            }
            epoch.into_iter().for_each(|epoch| self.forget_credit(epoch));
        }
        Err(errors::UNREACHABLE.into())
    }

    /// The size of the values that puts with `ignore_value` make etcd write again.
    async fn kept_bytes(&self, txn: &TxnRequest) -> Result<usize> {
        let mut bytes = 0;
        for put in puts_in(txn).into_iter().filter(|put| put.ignore_value) {
            bytes += self.replaced_bytes(put).await?.unwrap_or(0);
        }
        Ok(bytes)
    }

    /// The size of the value that `put` would replace. Many of them in one reply could be huge.
    pub(super) async fn replaced_bytes(&self, put: &PutRequest) -> Result<Option<usize>> {
        let mut read = TxnRequest::of([RangeRequest::of(put.key.clone())]);
        self.tenant.keys.txn_in(&mut read, 0);
        let bytes = self.own_txn(read, Work::INTERNAL).await?.found(0).map(|kv| kv.value.len());
        drop(self.take_reserved());
        Ok(bytes)
    }

    /// Returns `None` if a guard has failed. The gate, whose revision was taken to be `gate`, is then known anew.
    async fn try_guarded(
        &self,
        guarded: Guarded,
        gate: i64,
        work: Work,
    ) -> Result<Option<TxnResponse>> {
        let reply = match self.send(upstream::TXN, &guarded.request, work).await {
            Ok(reply) => guarded.reply(reply),
            // etcd checks the reads of the branch that a failed guard takes.
            Err(status) if errors::FUTURE_REVISION.is(&status) || errors::COMPACTED.is(&status) => {
                Box::pin(self.confirm()).await?;
                return if self.gate()?.revision == gate { Err(status) } else { Ok(None) };
            }
            Err(status) => return Err(status),
        };
        match &reply {
            Some(reply) => self.saw_open_gate(wire::revision(&reply.header)),
            None => drop(Box::pin(self.confirm()).await?),
        }
        Ok(reply)
    }

    /// Runs a transaction on the gateway's own keys in the area, while the gate lets the caller in.
    pub(super) async fn own_txn(&self, txn: TxnRequest, work: Work) -> Result<TxnResponse> {
        for _ in 0..MAX_TRIES {
            let gate = self.unfenced_gate().await?.revision;
            let guarded =
                Guarded::new(txn.clone(), vec![(self.tenant.gate_key.clone(), gate)], Vec::new());
            if let Some(reply) = Box::pin(self.try_guarded(guarded, gate, work)).await? {
                return Ok(reply);
            }
        }
        Err(errors::UNREACHABLE.into())
    }

    /// Hides the tenant's history below a revision. It frees nothing: the operator compacts etcd.
    pub async fn compact(&self, request: CompactionRequest) -> Result<HeaderOnly> {
        following!(self, |caller| caller.compact_here(&request).await)
    }

    async fn compact_here(&self, request: &CompactionRequest) -> Result<HeaderOnly> {
        let (keys, activity) = (&self.tenant.keys, self.tenant.activity());
        for _ in 0..MAX_TRIES {
            let current = self.confirm().await?;
            let known = *activity.compaction.lock();
            if request.revision <= keys.floor(known.revision) {
                return Err(errors::COMPACTED.into());
            }
            if request.revision > keys.revision_out(current) {
                return Err(errors::FUTURE_REVISION.into());
            }
            let (key, bytes) = (keys.area.compaction_key(), keys.prefix_len() + KEY_OVERHEAD);
            self.backend.claim_space(activity, Footprint::of(bytes as u64, 0)).await?;
            let compare = vec![wire::Compare::modified_at(key.clone(), known.mod_revision)];
            let raise = TxnRequest {
                compare,
                ..TxnRequest::of([PutRequest::of(key, request.revision.to_string())])
            };
            if self.own_txn(raise, Work::WRITE).await?.succeeded {
                return Ok(HeaderOnly {
                    header: self.tenant.header(activity.confirmed.load(Ordering::Relaxed)),
                });
            }
        }
        Err(errors::UNREACHABLE.into())
    }
}

fn work_of(request: &TxnRequest) -> Work {
    let (reads, reads_range) = (Cell::new(0), Cell::new(false));
    let ranged = |txn: &TxnRequest| txn.compare.iter().any(|it| !it.range_end.is_empty());
    let compares_range =
        ranged(request) || request.any(&|it| it.request_txn.as_deref().is_some_and(ranged));
    request.any(&|it| {
        let returned =
            it.request_delete_range.as_ref().filter(|it| it.prev_kv).map(|it| &it.range_end);
        if let Some(end) = it.request_range.as_ref().map(|it| &it.range_end).or(returned) {
            reads.set(reads.get() + 1);
            reads_range.set(reads_range.get() || !end.is_empty());
        }
        false
    });
    let writes = request.any(&RequestOp::writes);
    let written_bytes = if writes { request.encoded_len() } else { 0 };
    let reads_range = reads_range.get() || reads.get() > MAX_LIGHT_READS;
    Work { writes, written_bytes, reads_range, compares_range, ..Work::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_single_reads_and_a_compare_over_a_range_are_heavy_work() {
        let gets = |count| TxnRequest::of(vec![RangeRequest::of("a"); count]);
        assert_eq!([1, 2, 3].map(|count| work_of(&gets(count)).reads_range), [false, false, true]);
        let compare =
            vec![wire::Compare { range_end: "b".into(), ..wire::Compare::created_at("a", 0) }];
        assert!(work_of(&TxnRequest::of([TxnRequest { compare, ..gets(1) }])).compares_range);
        assert!(!work_of(&gets(1)).compares_range);
    }
}
