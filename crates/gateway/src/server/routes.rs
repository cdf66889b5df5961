//! Finds the call that a request names, and the tenant that makes it.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, header};
use hyper::body::Incoming;
use serde_json::json;
use tokio::time::Instant;
use tonic::Status;

use super::connection::Connection;
use super::incoming::{Format, Messages};
use super::outgoing::{self, Reply};
use super::streams;
use crate::directory::Proof;
use crate::limits::PART_BYTES;
use crate::limits::memory::Reservation;
use crate::metrics::Call;
use crate::probe::AREA_HEADER;
use crate::service::Caller;
use crate::tenant::Open;
use crate::wire::{AuthenticateRequest, AuthenticateResponse, Empty, MemberListResponse, Message};
use crate::{Result, errors, upstream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    Range,
    Put,
    DeleteRange,
    Txn,
    Compact,
    Watch,
    Grant,
    Revoke,
    KeepAlive,
    TimeToLive,
    Leases,
    Lock,
    Unlock,
    Campaign,
    Proclaim,
    Leader,
    Observe,
    Resign,
    MemberList,
    Status,
    Alarm,
    Authenticate,
    AuthStatus,
    /// It is about the whole etcd.
    Denied,
}

/// Each method's gRPC path, and its JSON path after the API version.
const ROUTES: &[(&str, &str, Method, Call)] = &[
    ("/etcdserverpb.KV/Range", "kv/range", Method::Range, Call::Range),
    ("/etcdserverpb.KV/Txn", "kv/txn", Method::Txn, Call::Txn),
    ("/etcdserverpb.KV/Put", "kv/put", Method::Put, Call::Put),
    ("/etcdserverpb.KV/DeleteRange", "kv/deleterange", Method::DeleteRange, Call::Delete),
    ("/etcdserverpb.KV/Compact", "kv/compaction", Method::Compact, Call::Other),
    ("/etcdserverpb.Watch/Watch", "watch", Method::Watch, Call::Watch),
    ("/etcdserverpb.Lease/LeaseGrant", "lease/grant", Method::Grant, Call::Lease),
    ("/etcdserverpb.Lease/LeaseRevoke", "lease/revoke", Method::Revoke, Call::Lease),
    ("/etcdserverpb.Lease/LeaseRevoke", "kv/lease/revoke", Method::Revoke, Call::Lease),
    ("/etcdserverpb.Lease/LeaseKeepAlive", "lease/keepalive", Method::KeepAlive, Call::Lease),
    ("/etcdserverpb.Lease/LeaseTimeToLive", "lease/timetolive", Method::TimeToLive, Call::Lease),
    ("/etcdserverpb.Lease/LeaseTimeToLive", "kv/lease/timetolive", Method::TimeToLive, Call::Lease),
    ("/etcdserverpb.Lease/LeaseLeases", "lease/leases", Method::Leases, Call::Lease),
    ("/etcdserverpb.Lease/LeaseLeases", "kv/lease/leases", Method::Leases, Call::Lease),
    ("/v3lockpb.Lock/Lock", "lock/lock", Method::Lock, Call::Lock),
    ("/v3lockpb.Lock/Unlock", "lock/unlock", Method::Unlock, Call::Lock),
    ("/v3electionpb.Election/Campaign", "election/campaign", Method::Campaign, Call::Lock),
    ("/v3electionpb.Election/Proclaim", "election/proclaim", Method::Proclaim, Call::Lock),
    ("/v3electionpb.Election/Leader", "election/leader", Method::Leader, Call::Lock),
    ("/v3electionpb.Election/Observe", "election/observe", Method::Observe, Call::Lock),
    ("/v3electionpb.Election/Resign", "election/resign", Method::Resign, Call::Lock),
    ("/etcdserverpb.Cluster/MemberList", "cluster/member/list", Method::MemberList, Call::Other),
    ("/etcdserverpb.Maintenance/Status", "maintenance/status", Method::Status, Call::Other),
    ("/etcdserverpb.Maintenance/Alarm", "maintenance/alarm", Method::Alarm, Call::Other),
    ("/etcdserverpb.Auth/Authenticate", "auth/authenticate", Method::Authenticate, Call::Other),
    ("/etcdserverpb.Auth/AuthStatus", "auth/status", Method::AuthStatus, Call::Other),
];

/// The services whose other methods are about the whole etcd.
const ADMINISTRATION: [(&str, &str); 3] = [
    ("/etcdserverpb.Cluster/", "cluster/"),
    ("/etcdserverpb.Maintenance/", "maintenance/"),
    ("/etcdserverpb.Auth/", "auth/"),
];

fn route(path: &str, format: Format) -> Option<(Method, Call)> {
    let is_grpc = format == Format::Grpc;
    let path =
        if is_grpc { path } else { path.strip_prefix("/v3/").or(path.strip_prefix("/v3beta/"))? };
    let known = ROUTES.iter().find(|(grpc, json, ..)| path == if is_grpc { *grpc } else { *json });
    let is_denied = || {
        ADMINISTRATION
            .iter()
            .any(|(grpc, json)| path.starts_with(if is_grpc { grpc } else { json }))
    };
    known
        .map(|(.., method, call)| (*method, *call))
        .or_else(|| is_denied().then_some((Method::Denied, Call::Other)))
}

pub async fn answer(connection: Arc<Connection>, request: Request<Incoming>) -> Response<Reply> {
    let kind = request.headers().get(header::CONTENT_TYPE);
    let is_grpc = kind.is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
    let format = if is_grpc { Format::Grpc } else { Format::Json };
    let outcome = match route(request.uri().path(), format) {
        Some(route) if request.method() == http::Method::POST => {
            call(connection, request, route, format).await
        }
        Some(_) => Err(Status::unimplemented("Method Not Allowed")),
        None if is_grpc => Err(Status::unimplemented("unknown method")),
        None => page(&connection, request.uri().path()),
    };
    outcome.unwrap_or_else(|status| Reply::failure(format, &status))
}

/// What etcd tells anyone.
fn page(connection: &Connection, path: &str) -> Result<Response<Reply>> {
    let directory = &connection.server.directory;
    let body = match path {
        "/version" => {
            let server = directory.version().ok_or(errors::UNREACHABLE)?.to_string();
            let series = server.rsplit_once('.').map_or("", |(series, _)| series);
            json!({"etcdserver": server, "etcdcluster": format!("{series}.0")})
        }
        "/health" | "/livez" | "/readyz" => {
            directory.backends().iter().find(|it| it.is_linked()).ok_or(errors::UNREACHABLE)?;
            json!({"health": "true", "reason": ""})
        }
        _ => return Err(Status::not_found("Not Found")),
    };
    Ok(Reply::single(Format::Json, body.to_string().into()))
}

/// A token wins over a certificate, as in etcd.
async fn identify(connection: &Connection, headers: &HeaderMap) -> Result<Caller> {
    let token = headers.get(upstream::TOKEN).or_else(|| headers.get(header::AUTHORIZATION));
    let token = token
        .map(|it| it.to_str().unwrap_or("?"))
        .map(|it| it.strip_prefix("Bearer ").unwrap_or(it))
        .filter(|it| !it.is_empty());
    let certificate = connection.common_name.get().map(|name| Proof::Certificate(name));
    let proof = token.map(Proof::Token).or(certificate).ok_or(errors::USER_EMPTY)?;
    let caller = connection.server.directory.identify(proof).await.inspect_err(|status| {
        // The client may have a newer certificate by now.
        if errors::PERMISSION_DENIED.is(status) {
            connection.draining.cancel();
        }
    })?;
    connection.claim(&caller).map(|()| caller)
}

async fn call(
    connection: Arc<Connection>,
    request: Request<Incoming>,
    (method, kind): (Method, Call),
    format: Format,
) -> Result<Response<Reply>> {
    let (began, anonymous) = (Instant::now(), connection.admit()?);
    let (head, body) = request.into_parts();
    let mut exchange =
        Exchange { connection: &connection, requests: Messages::new(body, format), format };
    if method == Method::Authenticate {
        let _counted = connection.admit_without_login()?;
        return Ok(Reply::single(format, Box::pin(exchange.authenticate()).await?));
    }
    let caller = identify(&connection, &head.headers).await;
    if method == Method::MemberList {
        let _counted = connection.admit_without_login()?;
        return Ok(Reply::single(format, Box::pin(exchange.list_members(&head, caller)).await?));
    }
    let caller = caller?;
    drop((anonymous, head));
    if matches!(method, Method::Watch | Method::KeepAlive | Method::Observe) {
        let (counted, requests) = (caller.tenant.open(Open::Stream(0))?, exchange.requests);
        caller.tenant.activity().metrics.called(kind, None, None);
        return Ok(Reply::stream(format, connection, async move |sink| {
            let (caller, sink, _counted) = (&caller, &sink, counted);
            let stream: futures::future::BoxFuture<'_, _> = match method {
                Method::Watch => Box::pin(streams::watch(caller, requests, sink)),
                Method::KeepAlive => Box::pin(streams::keep_alive(caller, requests, sink)),
                _ => Box::pin(streams::observe(caller, requests, sink)),
            };
            tokio::select! {
                biased;
                () = caller.revoked(0.0) => Err(errors::RECONNECT.into()),
                outcome = stream => outcome,
            }
        }));
    }
    let waits = matches!(method, Method::Lock | Method::Campaign);
    let _counted = (!waits).then(|| caller.tenant.open(Open::Call)).transpose()?;
    let reply = exchange.dispatch(method, &caller).await;
    caller.tenant.activity().metrics.called(
        kind,
        (!waits).then(|| began.elapsed()),
        reply.as_ref().err(),
    );
    let reply = reply?;
    let pause = (reply.len() > PART_BYTES)
        .then(|| caller.backend.scheduler.part_pause(&caller.tenant.activity().queues))
        .flatten();
    let mut response = Reply::in_parts(format, reply, pause);
    if format == Format::Json {
        let latest = caller.tenant.live_gate().is_none().then(|| caller.latest()).flatten();
        let area = HeaderValue::try_from(latest.unwrap_or(caller).tenant.keys.area.id.to_string());
        response
            .headers_mut()
            .extend(area.ok().map(|area| (header::HeaderName::from_static(AREA_HEADER), area)));
    }
    Ok(response)
}

/// A call with one request and one reply.
struct Exchange<'a> {
    connection: &'a Connection,
    requests: Messages,
    format: Format,
}

impl Exchange<'_> {
    /// Each is boxed, so that a call takes only the memory of its own kind.
    fn dispatch<'a>(
        &'a mut self,
        method: Method,
        caller: &'a Caller,
    ) -> futures::future::BoxFuture<'a, Result<Bytes>> {
        let draining = self.connection.draining.clone();
        let stopping = async move {
            tokio::select! { () = draining.cancelled() => {}, () = caller.revoked(0.0) => {} }
        };
        match method {
            Method::Range => Box::pin(self.run(caller, |it| caller.range(it))),
            Method::Put => Box::pin(self.run(caller, |it| caller.put(it))),
            Method::DeleteRange => Box::pin(self.run(caller, |it| caller.delete_range(it))),
            Method::Txn => Box::pin(self.run(caller, |it| caller.txn(it))),
            Method::Compact => Box::pin(self.run(caller, |it| caller.compact(it))),
            Method::Grant => Box::pin(self.run(caller, |it| caller.lease_grant(it))),
            Method::Revoke => Box::pin(self.run(caller, |it| caller.lease_revoke(it))),
            Method::TimeToLive => Box::pin(self.run(caller, |it| caller.lease_time_to_live(it))),
            Method::Leases => Box::pin(self.run(caller, |it| caller.lease_leases(it))),
            Method::Lock => Box::pin(self.wait(caller, |it| caller.lock(it, stopping))),
            Method::Unlock => Box::pin(self.run(caller, |it| caller.unlock(it))),
            Method::Campaign => Box::pin(self.wait(caller, |it| caller.campaign(it, stopping))),
            Method::Proclaim => Box::pin(self.run(caller, |it| caller.proclaim(it))),
            Method::Leader => Box::pin(self.run(caller, |it| caller.leader(it))),
            Method::Resign => Box::pin(self.run(caller, |it| caller.resign(it))),
            Method::Status => Box::pin(self.run(caller, |it| caller.status(it))),
            Method::Alarm => Box::pin(self.run(caller, |it| caller.alarm(it))),
            Method::AuthStatus => Box::pin(self.run(caller, |it| caller.auth_status(it))),
            _ => Box::pin(async { Err(errors::PERMISSION_DENIED.into()) }),
        }
    }

    async fn run<Q: Message, R: Message, F: Future<Output = Result<R>>>(
        &mut self,
        caller: &Caller,
        handle: impl FnOnce(Q) -> F,
    ) -> Result<Bytes> {
        let (request, _reserved) = self.request(Some(caller)).await?;
        self.reply(handle(request).await?, Some(caller)).await
    }

    /// For a call that may wait for ever. It must not hold the memory that the one to end its wait needs.
    async fn wait<Q: Message, R: Message, F: Future<Output = Result<R>>>(
        &mut self,
        caller: &Caller,
        handle: impl FnOnce(Q) -> F,
    ) -> Result<Bytes> {
        let reading = caller.tenant.open(Open::Call)?;
        let (request, reserved) = self.request(Some(caller)).await?;
        drop(reading);
        let _counted = caller.tenant.open(Open::Stream(reserved.map_or(0, |it| it.bytes)))?;
        self.reply(handle(request).await?, Some(caller)).await
    }

    async fn request<Q: Message>(
        &mut self,
        caller: Option<&Caller>,
    ) -> Result<(Q, Option<Reservation>)> {
        self.requests.single(caller.map(|it| it.tenant.activity()), self.connection).await
    }

    async fn reply(&mut self, message: impl Message, caller: Option<&Caller>) -> Result<Bytes> {
        outgoing::encode(message, (self.format, false), self.connection, caller).await
    }

    async fn authenticate(&mut self) -> Result<Bytes> {
        let (AuthenticateRequest { name, password }, _) = self.request(None).await?;
        let (directory, peer) = (&self.connection.server.directory, self.connection.peer);
        let (caller, token) = directory.log_in(peer, &name, &password).await?;
        self.connection.claim(&caller)?;
        self.reply(AuthenticateResponse { header: caller.tenant.header(0), token }, None).await
    }

    /// Patroni asks before it logs in.
    async fn list_members(
        &mut self,
        head: &http::request::Parts,
        caller: Result<Caller>,
    ) -> Result<Bytes> {
        self.request::<Empty>(None).await?;
        let caller = match caller {
            Err(status) if errors::USER_EMPTY.is(&status) => None,
            caller => Some(caller?),
        };
        let host = head.headers.get(header::HOST).and_then(|it| it.to_str().ok());
        let authority = head.uri.authority().map(|it| it.as_str()).or(host).unwrap_or_default();
        self.reply(MemberListResponse::of(caller.as_ref(), authority), None).await
    }
}
