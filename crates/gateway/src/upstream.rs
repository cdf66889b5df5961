//! gRPC calls to one etcd member, as the gateway's own user.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use etcd::{Endpoint, Login, Target};
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri, header};
use parking_lot::RwLock;
use secrecy::ExposeSecret;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use crate::limits::PART_BYTES;
use crate::limits::memory::{Budget, HUGE_BYTES, Reservation};
use crate::wire::frame::{self, Deframer};
use crate::wire::{AuthenticateRequest, AuthenticateResponse, Message};
use crate::{Result, batching, errors};

pub const TXN: &str = "/etcdserverpb.KV/Txn";
pub const WATCH: &str = "/etcdserverpb.Watch/Watch";
pub const LEASE_GRANT: &str = "/etcdserverpb.Lease/LeaseGrant";
pub const LEASE_REVOKE: &str = "/etcdserverpb.Lease/LeaseRevoke";
pub const LEASE_KEEP_ALIVE: &str = "/etcdserverpb.Lease/LeaseKeepAlive";
pub const LEASE_TIME_TO_LIVE: &str = "/etcdserverpb.Lease/LeaseTimeToLive";
pub const STATUS: &str = "/etcdserverpb.Maintenance/Status";
pub const AUTHENTICATE: &str = "/etcdserverpb.Auth/Authenticate";

pub const TOKEN: HeaderName = HeaderName::from_static("token");

/// Streams that are not read must never use up the window of their connection.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;
const AUTH_CHANGE_PAUSE: Duration = Duration::from_millis(5);

/// Each has a connection of its own, so that a small reply never queues behind a large one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    Small,
    Bulk,
    Watch,
}

/// How to read the reply to a tenant's call.
#[derive(Clone, Copy)]
pub struct Metering<'a> {
    /// Where its memory comes from.
    pub budget: &'a Budget,
    /// Called with its length, before the wait for that memory.
    pub on_length: &'a (dyn Fn(usize) + Sync),
    /// After each [`PART_BYTES`] of it.
    pub part_pause: Option<Duration>,
}

pub struct Link {
    senders: [SendRequest<Bytes>; 3],
    authority: Authority,
    login: Option<Login>,
    token: RwLock<Option<HeaderValue>>,
    logging_in: tokio::sync::Mutex<()>,
    /// Cancelled when a connection breaks, the member is given up, or the password is refused.
    pub closed: CancellationToken,
    _connections: [AbortOnDropHandle<()>; 3],
}

impl Link {
    /// Connects without logging in.
    pub async fn open(endpoint: &Endpoint, target: &Target) -> Result<Arc<Self>> {
        let unreachable = |error: String| Status::unavailable(format!("{endpoint}: {error}"));
        let tls = target.tls.as_ref().map(|tls| tls.config(b"h2")).transpose();
        let tls = tls.map_err(|error| unreachable(error.to_string()))?;
        let closed = CancellationToken::new();
        let connect = async |window: u32| {
            let socket = etcd::transport::dial(endpoint, tls.clone()).await;
            let (socket, batch) = batching::new(socket.map_err(|it| unreachable(it.to_string()))?);
            let (sender, connection) = h2::client::Builder::new()
                .initial_window_size(window)
                .initial_connection_window_size(CONNECTION_WINDOW)
                .initial_max_send_streams(usize::MAX)
                .max_local_error_reset_streams(None)
                .handshake(socket)
                .await
                .map_err(|error| unreachable(error.to_string()))?;
            let guard = closed.clone().drop_guard();
            let drive = tokio::spawn(async move {
                let _ = batch.send_after(connection).await;
                drop(guard);
            });
            Result::Ok((sender, AbortOnDropHandle::new(drive)))
        };
        // A stream that is not read buffers one window.
        let (small, bulk, watch) =
            tokio::try_join!(connect(128 << 10), connect(512 << 10), connect(32 << 10))?;
        Ok(Arc::new(Self {
            senders: [small.0, bulk.0, watch.0],
            authority: endpoint.authority().parse().map_err(|_| errors::UNREACHABLE)?,
            login: target.login.clone(),
            token: RwLock::default(),
            logging_in: tokio::sync::Mutex::default(),
            closed,
            _connections: [small.1, bulk.1, watch.1],
        }))
    }

    pub fn token(&self) -> Option<HeaderValue> {
        self.token.read().clone()
    }

    /// Replaces the token `stale`, unless another call has done so.
    pub async fn log_in(&self, stale: Option<&HeaderValue>) -> Result<()> {
        let _one_at_a_time = self.logging_in.lock().await;
        let Some(login) = self.login.as_ref().filter(|_| self.token().as_ref() == stale) else {
            return Ok(());
        };
        let (name, password) = (login.username.clone(), login.password.expose_secret().to_owned());
        let request = frame::encode(&AuthenticateRequest { name, password }).into();
        let mut stream = self.start(AUTHENTICATE, Traffic::Small, None, false)?;
        let (reply, _) = stream.exchange::<AuthenticateResponse>(request, None).await?;
        // Marked as sensitive, it would be encoded anew for each call.
        let token = HeaderValue::try_from(reply.token).map_err(|_| errors::BAD_REPLY)?;
        *self.token.write() = Some(token);
        Ok(())
    }

    /// Prepares for another try after etcd has refused `token` with `message`. Returns false if the
    /// refusal had another cause. etcd checks the token before it applies anything.
    pub async fn renew(&self, token: Option<&HeaderValue>, message: &str) -> Result<bool> {
        let is_jwt = token.is_some_and(|it| it.as_bytes().split(|byte| *byte == b'.').count() > 2);
        let has_auth_changed = message.ends_with(errors::AUTH_CHANGED.1);
        if has_auth_changed && !is_jwt {
            tokio::time::sleep(AUTH_CHANGE_PAUSE).await;
        } else if has_auth_changed || message.ends_with(errors::INVALID_TOKEN.1) {
            if let Err(status) = self.log_in(token).await {
                // Open watches outlive a password, so nothing else would end this link. The next
                // one uses the current password, or reports to the operator that it is refused.
                if errors::AUTH_FAILED.is(&status) {
                    self.closed.cancel();
                }
                // A tenant must not take the gateway's failed login for its own.
                return Err(errors::UNREACHABLE.into());
            }
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Sends one message, and returns the first reply. The caller sets the deadline.
    pub async fn call<R: Message>(
        &self,
        (path, traffic): (&'static str, Traffic),
        request: &Bytes,
        metering: Option<Metering<'_>>,
    ) -> Result<(R, Option<Reservation>)> {
        loop {
            let token = self.token();
            let mut stream = self.start(path, traffic, token.clone(), true)?;
            match stream.exchange(request.clone(), metering).await {
                Err(status) if self.renew(token.as_ref(), status.message()).await? => {}
                outcome => return outcome,
            }
        }
    }

    /// With `needs_leader`, a member that has lost its leader refuses the call at once.
    pub fn start(
        &self,
        path: &'static str,
        traffic: Traffic,
        token: Option<HeaderValue>,
        needs_leader: bool,
    ) -> Result<Stream> {
        let uri = Uri::builder().scheme(Scheme::HTTP).authority(self.authority.clone());
        let uri = uri.path_and_query(PathAndQuery::from_static(path)).build();
        let mut request = Request::new(());
        (*request.method_mut(), *request.uri_mut()) =
            (http::Method::POST, uri.map_err(|_| errors::UNREACHABLE)?);
        let headers = request.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
        if needs_leader {
            headers.insert(
                const { HeaderName::from_static("hasleader") },
                HeaderValue::from_static("true"),
            );
        }
        if let Some(token) = token {
            headers.insert(TOKEN, token);
        }
        let sent = self.senders[traffic as usize].clone().send_request(request, false);
        let (response, sender) = sent.map_err(|_| errors::UNREACHABLE)?;
        let replies = Replies::Awaited(response);
        Ok(Stream { sender, replies, deframer: Deframer::default(), reserved: None })
    }
}

enum Replies {
    Awaited(ResponseFuture),
    Open(RecvStream),
}

pub struct Stream {
    sender: SendStream<Bytes>,
    replies: Replies,
    deframer: Deframer,
    reserved: Option<Reservation>,
}

impl Stream {
    /// A failure shows in the next reply.
    pub fn send(&mut self, message: &impl prost::Message) {
        let _ = self.sender.send_data(frame::encode(message).into(), false);
    }

    /// The bytes that etcd has not taken yet are in memory, so whoever sends without end waits here.
    pub async fn wait_until_sent(&mut self) {
        self.sender.reserve_capacity(1);
        if self.sender.capacity() == 0 {
            std::future::poll_fn(|context| self.sender.poll_capacity(context)).await;
        }
    }

    async fn exchange<R: Message>(
        &mut self,
        request: Bytes,
        metering: Option<Metering<'_>>,
    ) -> Result<(R, Option<Reservation>)> {
        let _ = self.sender.send_data(request, true);
        let (message, reserved) = self.next(metering).await?;
        // The trailers follow at once. Without them the stream would have to be reset.
        if let Replies::Open(body) = &mut self.replies {
            let _ = body.trailers().await;
        }
        Ok((decode(message).await?, reserved))
    }

    /// Whether a message has begun to arrive.
    pub fn is_within_message(&self) -> bool {
        !self.deframer.is_empty()
    }

    /// For a stream that will not be read for a while. The memory is reserved again then.
    pub fn release_memory(&mut self) {
        self.reserved = None;
    }

    /// The next message, with the memory that was reserved for it. It is cancel safe.
    pub async fn next(
        &mut self,
        metering: Option<Metering<'_>>,
    ) -> Result<(Bytes, Option<Reservation>)> {
        let body = loop {
            match &mut self.replies {
                Replies::Open(body) => break body,
                Replies::Awaited(response) => {
                    let (head, body) = response.await.map_err(lost)?.into_parts();
                    self.replies = Replies::Open(body);
                    failure_in(&head.headers).map_or(Ok(()), Err)?;
                }
            }
        };
        let mut unpaused = 0;
        loop {
            if let Some(length) = self.deframer.announced().map_err(|_| errors::BAD_REPLY)? {
                if length > HUGE_BYTES {
                    return Err(errors::REPLY_TOO_LARGE.into());
                }
                if let Some(metering) = metering.filter(|_| self.reserved.is_none()) {
                    (metering.on_length)(length);
                    self.reserved = Some(metering.budget.reserve(length).await);
                }
                if let Some(message) = self.deframer.take(length) {
                    return Ok((message, self.reserved.take()));
                }
            }
            let Some(chunk) = body.data().await.transpose().map_err(lost)? else {
                let trailers = body.trailers().await.map_err(lost)?.unwrap_or_default();
                return Err(failure_in(&trailers).unwrap_or(errors::CONNECTION_LOST.into()));
            };
            body.flow_control().release_capacity(chunk.len()).map_err(lost)?;
            unpaused += chunk.len();
            self.deframer.push(chunk);
            if let Some(pause) =
                metering.and_then(|it| it.part_pause).filter(|_| unpaused >= PART_BYTES)
            {
                unpaused = 0;
                Box::pin(tokio::time::sleep(pause)).await;
            }
        }
    }
}

pub async fn decode<R: Message>(message: Bytes) -> Result<R> {
    let decoded = frame::offload(message.len(), move || R::decode(message)).await?;
    decoded.map_err(|_| errors::BAD_REPLY.into())
}

fn lost(_: h2::Error) -> Status {
    errors::CONNECTION_LOST.into()
}

fn failure_in(headers: &HeaderMap) -> Option<Status> {
    let status = Status::from_header_map(headers).filter(|status| status.code() != Code::Ok)?;
    Some(Status::new(status.code(), status.message()))
}
