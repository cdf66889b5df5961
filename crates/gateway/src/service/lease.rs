//! The Lease service. etcd cannot make these calls conditional, so the gate is confirmed around them.

use std::sync::atomic::Ordering;

use super::kv::KEY_OVERHEAD;
use super::moves::following;
use super::{Caller, Work};
use crate::backend::Route;
use crate::limits::space::Footprint;
use crate::metrics::Throttle;
use crate::wire::{
    self, Empty, HeaderOnly, LeaseGrantRequest, LeaseId, LeaseLeasesResponse, LeaseResponse,
    LeaseTimeToLiveRequest, LeaseTimeToLiveResponse, PutRequest, RangeRequest, RangeResponse,
    TxnRequest,
};
use crate::{Result, errors, upstream};

/// etcd keeps every lease in memory, so there is a limit even if none is set.
const DEFAULT_LEASES: u64 = 100_000;

impl Caller {
    fn physical(&self, id: i64) -> i64 {
        self.tenant.keys.area.translate_lease(id)
    }

    pub async fn lease_grant(&self, request: LeaseGrantRequest) -> Result<LeaseResponse> {
        // etcd's own IDs are consecutive, and would show how many leases the neighbours take.
        let id = if request.id == 0 { rand::random_range(1..i64::MAX) } else { request.id };
        let caller = self.duplicate();
        // On a task of its own, so that a client that hangs up leaves no lease without a marker.
        let grant =
            async move { following!(&caller, |caller| caller.grant(id, request.ttl).await) };
        tokio::spawn(grant).await.map_err(|_| errors::RECONNECT)?
    }

    async fn grant(&self, id: i64, ttl: i64) -> Result<LeaseResponse> {
        let _call = self.tenant.open(crate::tenant::Open::Call)?;
        self.writable_gate().await?;
        let bytes = self.tenant.keys.prefix_len() + 2 * KEY_OVERHEAD;
        self.backend.claim_space(self.tenant.activity(), Footprint::of(bytes as u64, 0)).await?;
        let lease = self.physical(id);
        let granted = self
            .send(upstream::LEASE_GRANT, &LeaseGrantRequest { ttl, id: lease }, Work::GRANT)
            .await;
        if granted.as_ref().is_err_and(|status| errors::LEASE_EXISTS.is(status)) {
            // The answer may be that of an etcd that the tenant has left.
            self.confirm().await?;
        }
        let (granted, marker): (LeaseResponse, _) =
            (granted?, self.tenant.keys.area.lease_marker(id));
        let mark = TxnRequest::of([PutRequest { lease, ..PutRequest::of(marker, "") }]);
        let marked = async {
            let reply = self.own_txn(mark, Work { is_internal: true, ..Work::GRANT }).await?;
            match self.check_lease_count().await {
                // A lease that has its marker has moved with the tenant.
                Err(status) if !self.has_missed(&status) => Err(status),
                _ => Ok(wire::revision(&reply.header)),
            }
        };
        match marked.await {
            Ok(revision) => {
                Ok(LeaseResponse { header: self.tenant.header(revision), id, ttl: granted.ttl })
            }
            Err(error) => {
                let route = Route::write(upstream::LEASE_REVOKE);
                let _ = self.backend.call::<HeaderOnly>(route, &LeaseId { id: lease }).await;
                Err(error)
            }
        }
    }

    /// Counting takes as long as the tenant has leases, so far below the default limit it is rare.
    async fn check_lease_count(&self) -> Result<()> {
        let (activity, limit) = (self.tenant.activity(), self.gate()?.gate.limits.leases);
        if limit.is_none() && activity.uncounted_leases.fetch_sub(1, Ordering::Relaxed) > 0 {
            return Ok(());
        }
        let (count, _) = self.markers(true).await?;
        let room = limit.unwrap_or(DEFAULT_LEASES).checked_sub(count.count.unsigned_abs());
        activity.uncounted_leases.store((room.unwrap_or(0) / 64).cast_signed(), Ordering::Relaxed);
        room.map(drop)
            .ok_or_else(|| activity.metrics.refuse(Throttle::Leases, errors::TOO_MANY_LEASES))
    }

    async fn markers(&self, count_only: bool) -> Result<(RangeResponse, i64)> {
        let read = RangeRequest {
            count_only,
            ..RangeRequest::under(&self.tenant.keys.area.lease_markers())
        };
        let work =
            if count_only { Work::INTERNAL } else { Work { reads_range: true, ..Work::default() } };
        let mut reply = self.own_txn(TxnRequest::of([read]), work).await?;
        let found =
            reply.responses.pop().and_then(|it| it.response_range).ok_or(errors::BAD_REPLY)?;
        Ok((*found, wire::revision(&reply.header)))
    }

    pub async fn lease_revoke(&self, request: LeaseId) -> Result<HeaderOnly> {
        let mut has_revoked = false;
        following!(self, |caller| caller.revoke(request.id, &mut has_revoked).await)
    }

    /// `has_revoked` says that this call has revoked the lease on an etcd that the tenant has since left.
    async fn revoke(&self, id: i64, has_revoked: &mut bool) -> Result<HeaderOnly> {
        self.confirm().await?;
        self.writable_gate().await?;
        let revoke = LeaseId { id: self.physical(id) };
        let revision =
            match self.send::<HeaderOnly>(upstream::LEASE_REVOKE, &revoke, Work::WRITE).await {
                Ok(revoked) => wire::revision(&revoked.header),
                Err(status) if errors::LEASE_NOT_FOUND.is(&status) => {
                    let revision = self.confirm().await?;
                    if *has_revoked { revision } else { return Err(status) }
                }
                Err(status) => return Err(status),
            };
        *has_revoked = true;
        match self.confirm_up_to(revision).await {
            // What came before the fence was copied.
            Err(status) if self.tenant.left_at().is_none_or(|fence| revision >= fence) => {
                Err(status)
            }
            _ => Ok(HeaderOnly { header: self.tenant.header(revision) }),
        }
    }

    /// No rate and no quota holds a renewal back.
    pub async fn lease_keep_alive(&self, request: LeaseId) -> Result<LeaseResponse> {
        following!(self, |caller| caller.renew(&request).await)
    }

    async fn renew(&self, request: &LeaseId) -> Result<LeaseResponse> {
        self.gate()?;
        let (route, renew) =
            (Route::read(upstream::LEASE_KEEP_ALIVE), LeaseId { id: self.physical(request.id) });
        let (renewed, _) = {
            let _permit = self.tenant.activity().renewals.acquire().await;
            self.while_here(self.backend.call::<LeaseResponse>(route, &renew)).await?
        };
        let revision = self.confirm().await?;
        Ok(LeaseResponse { header: self.tenant.header(revision), id: request.id, ttl: renewed.ttl })
    }

    pub async fn lease_time_to_live(
        &self,
        request: LeaseTimeToLiveRequest,
    ) -> Result<LeaseTimeToLiveResponse> {
        following!(self, |caller| caller.time_to_live(&request).await)
    }

    async fn time_to_live(
        &self,
        request: &LeaseTimeToLiveRequest,
    ) -> Result<LeaseTimeToLiveResponse> {
        self.gate()?;
        let ask = LeaseTimeToLiveRequest { id: self.physical(request.id), keys: request.keys };
        let work = Work { reads_range: request.keys, ..Work::default() };
        let mut reply: LeaseTimeToLiveResponse =
            self.send(upstream::LEASE_TIME_TO_LIVE, &ask, work).await?;
        let header = self.tenant.header(self.confirm().await?);
        reply.keys.retain_mut(|key| self.tenant.keys.key_out(key));
        Ok(LeaseTimeToLiveResponse { header, id: request.id, ..reply })
    }

    pub async fn lease_leases(&self, _: Empty) -> Result<LeaseLeasesResponse> {
        following!(self, |caller| caller.leases().await)
    }

    async fn leases(&self) -> Result<LeaseLeasesResponse> {
        let (markers, revision) = self.markers(false).await?;
        let leases = markers.kvs.iter().map(|kv| LeaseId { id: self.physical(kv.lease) }).collect();
        Ok(LeaseLeasesResponse { header: self.tenant.header(revision), leases })
    }
}
