//! The Lock and Election services. Each contender holds a key under the name, and the oldest key wins.

use bytes::Bytes;
use tonic::Status;

use super::{Caller, WatchStream};
use crate::wire::{
    self, ASCEND, BY_CREATE, CampaignRequest, CampaignResponse, Compare, DELETE, DESCEND,
    DeleteRangeRequest, HeaderOnly, KeyValue, LeaderKey, LeaderRequest, LeaderResponse,
    LeaseGrantRequest, LockRequest, LockResponse, ProclaimRequest, PutRequest, RangeRequest,
    RequestOp, ResignRequest, ResponseHeader, TxnRequest, UnlockRequest, WatchCreateRequest,
    WatchRequest, WatchResponse,
};
use crate::{Result, errors};

/// The TTL of the lease that a contender gets if it brings none.
const DEFAULT_TTL: i64 = 60;

/// A contender's key. It is deleted if the client gives up waiting, and kept if the gateway fails,
/// so that a client that asks again keeps its place.
struct Place<'a> {
    caller: &'a Caller,
    leader: LeaderKey,
    header: Option<ResponseHeader>,
    is_waiting: bool,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if self.is_waiting {
            let (caller, leader) = (self.caller.duplicate(), Some(self.leader.clone()));
            tokio::spawn(async move { caller.resign(ResignRequest { leader }).await });
        }
    }
}

/// All keys of the contenders for `name`.
fn contenders(name: &[u8]) -> RangeRequest {
    let range_end = [name, b"0"].concat().into();
    RangeRequest {
        range_end,
        limit: 1,
        sort_target: BY_CREATE,
        sort_order: ASCEND,
        ..RangeRequest::of([name, b"/"].concat())
    }
}

/// etcd runs these services on a client of its own, which drops the code of an error.
fn without_code(status: Status) -> Status {
    let is_about_keys = status.message().starts_with("etcdserver: ")
        && !matches!(status.code(), tonic::Code::Unavailable | tonic::Code::Unauthenticated);
    if is_about_keys { Status::unknown(status.message()) } else { status }
}

impl Caller {
    /// `stopping` ends the wait, and leaves the contender its place.
    pub async fn lock(
        &self,
        request: LockRequest,
        stopping: impl Future<Output = ()>,
    ) -> Result<LockResponse> {
        let locked = async {
            let (leader, _) = self.contend(request.name, request.lease, None, stopping).await?;
            let own = self.range(RangeRequest::of(leader.key.clone())).await?;
            own.kvs.first().ok_or(errors::LOCK_LOST)?;
            Ok(LockResponse { header: own.header, key: leader.key })
        };
        locked.await.map_err(without_code)
    }

    pub async fn unlock(&self, request: UnlockRequest) -> Result<HeaderOnly> {
        let deleted =
            self.delete_range(DeleteRangeRequest { key: request.key, ..Default::default() }).await;
        Ok(HeaderOnly { header: deleted.map_err(without_code)?.header })
    }

    pub async fn campaign(
        &self,
        request: CampaignRequest,
        stopping: impl Future<Output = ()>,
    ) -> Result<CampaignResponse> {
        let won = self.contend(request.name, request.lease, Some(request.value), stopping).await;
        won.map(|(leader, header)| CampaignResponse { header, leader: Some(leader) })
            .map_err(without_code)
    }

    /// Takes a place, and waits until every older one is gone.
    async fn contend(
        &self,
        name: Bytes,
        mut lease: i64,
        value: Option<Bytes>,
        stopping: impl Future<Output = ()>,
    ) -> Result<(LeaderKey, Option<ResponseHeader>)> {
        if lease == 0 {
            lease = self.lease_grant(LeaseGrantRequest { ttl: DEFAULT_TTL, id: 0 }).await?.id;
        }
        let sign = if lease < 0 { "-" } else { "" };
        let key = Bytes::from(
            [&name[..], format!("/{sign}{:x}", lease.unsigned_abs()).as_bytes()].concat(),
        );
        let put =
            PutRequest { lease, ..PutRequest::of(key.clone(), value.clone().unwrap_or_default()) };
        let (compare, failure) =
            (vec![Compare::created_at(key.clone(), 0)], vec![RangeRequest::of(key.clone()).into()]);
        let reply = self.txn(TxnRequest { compare, failure, ..TxnRequest::of([put]) }).await?;
        let held = reply.found(0).cloned();
        let rev = held.as_ref().map_or(wire::revision(&reply.header), |kv| kv.create_revision);
        let leader = LeaderKey { name, key, rev, lease };
        if let Some(value) = value.filter(|value| held.is_some_and(|kv| kv.value != *value)) {
            self.proclaim(ProclaimRequest { leader: Some(leader.clone()), value }).await?;
        }
        let mut place = Place { caller: self, leader, header: reply.header, is_waiting: true };
        let outcome = tokio::select! {
            outcome = self.wait_for_older(&place.leader) => outcome,
            () = stopping => Err(errors::RECONNECT.into()),
        };
        place.is_waiting = false;
        outcome.map(|()| (place.leader.clone(), place.header.clone()))
    }

    async fn wait_for_older(&self, own: &LeaderKey) -> Result<()> {
        loop {
            let youngest = RangeRequest {
                sort_order: DESCEND,
                max_create_revision: own.rev - 1,
                ..contenders(&own.name)
            };
            let mut found = self.range(youngest).await?;
            let Some(older) = found.kvs.pop() else { return Ok(()) };
            let mut changes = self.changes(RangeRequest::of(older.key), &found.header).await?;
            while next(&mut changes)
                .await?
                .is_some_and(|it| it.events.iter().all(|it| it.kind != DELETE))
            {}
        }
    }

    /// Watches the keys of `range` from after the revision in `header`.
    async fn changes(
        &self,
        range: RangeRequest,
        header: &Option<ResponseHeader>,
    ) -> Result<WatchStream<'_>> {
        let (RangeRequest { key, range_end, .. }, mut stream) = (range, WatchStream::new(self));
        let create = WatchCreateRequest {
            key,
            range_end,
            start_revision: wire::revision(header) + 1,
            ..Default::default()
        };
        stream.request(WatchRequest::create(create)).await.map(|()| stream)
    }

    pub async fn proclaim(&self, request: ProclaimRequest) -> Result<HeaderOnly> {
        let leader = request.leader.ok_or(errors::MISSING_LEADER_KEY)?;
        let put =
            PutRequest { lease: leader.lease, ..PutRequest::of(leader.key.clone(), request.value) };
        let (is_held, header) = self.if_held(leader, put.into()).await?;
        if is_held { Ok(header) } else { Err(errors::NOT_LEADER.into()) }
    }

    pub async fn resign(&self, request: ResignRequest) -> Result<HeaderOnly> {
        let leader = request.leader.ok_or(errors::MISSING_LEADER_KEY)?;
        let delete = DeleteRangeRequest { key: leader.key.clone(), ..Default::default() };
        Ok(self.if_held(leader, delete.into()).await?.1)
    }

    async fn if_held(&self, leader: LeaderKey, operation: RequestOp) -> Result<(bool, HeaderOnly)> {
        let compare = vec![Compare::created_at(leader.key, leader.rev)];
        let reply = self
            .txn(TxnRequest { compare, ..TxnRequest::of([operation]) })
            .await
            .map_err(without_code)?;
        Ok((reply.succeeded, HeaderOnly { header: reply.header }))
    }

    pub async fn leader(&self, request: LeaderRequest) -> Result<LeaderResponse> {
        let mut found = self.range(contenders(&request.name)).await.map_err(without_code)?;
        let kv = found.kvs.pop().ok_or(errors::NO_ELECTED_LEADER)?;
        Ok(LeaderResponse { header: found.header, kv: Some(kv) })
    }

    /// Passes each new leader, and each of its proclamations, to `send`.
    pub async fn observe<F: Future<Output = Result<()>>>(
        &self,
        request: LeaderRequest,
        send: impl Fn(LeaderResponse) -> F,
    ) -> Result<()> {
        loop {
            let mut found = self.range(contenders(&request.name)).await?;
            let leader = match found.kvs.pop() {
                Some(kv) => Some((found.header, kv)),
                None => self.first_contender(&request.name, &found.header).await?,
            };
            let Some((header, kv)) = leader else { continue };
            let key = RangeRequest::of(kv.key.clone());
            send(LeaderResponse { header: header.clone(), kv: Some(kv) }).await?;
            let mut changes = self.changes(key, &header).await?;
            'term: while let Some(WatchResponse { header, events, .. }) = next(&mut changes).await?
            {
                for event in events {
                    if event.kind == DELETE {
                        break 'term;
                    }
                    send(LeaderResponse { header: header.clone(), kv: event.kv }).await?;
                }
            }
        }
    }

    async fn first_contender(
        &self,
        name: &[u8],
        after: &Option<ResponseHeader>,
    ) -> Result<Option<(Option<ResponseHeader>, KeyValue)>> {
        let mut changes = self.changes(contenders(name), after).await?;
        while let Some(WatchResponse { header, events, .. }) = next(&mut changes).await? {
            if let Some(kv) = events.into_iter().find(|it| it.kind != DELETE).and_then(|it| it.kv) {
                return Ok(Some((
                    header.map(|it| ResponseHeader { revision: kv.mod_revision, ..it }),
                    kv,
                )));
            }
        }
        Ok(None)
    }
}

/// The next response of a stream with one watcher. `None` if that was compacted.
async fn next(stream: &mut WatchStream<'_>) -> Result<Option<WatchResponse>> {
    while stream.responses.is_empty() {
        let received = stream.receive().await;
        stream.handle(received).await?;
    }
    match stream.responses.remove(0) {
        WatchResponse { created: true, canceled: true, .. } => Err(errors::TOO_MANY_WATCHES.into()),
        response => Ok(Some(response).filter(|it| !it.canceled)),
    }
}
