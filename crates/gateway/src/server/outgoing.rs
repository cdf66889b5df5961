//! Writes replies, as gRPC or as JSON.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use hyper::body::{Body, Frame, SizeHint};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use super::connection::Connection;
use super::incoming::Format;
use crate::limits::PART_BYTES;
use crate::limits::memory::{Reservation, SMALL};
use crate::service::Caller;
use crate::wire::{Message, frame};
use crate::{Result, errors};

/// A client that takes nothing for this long has stopped reading, and loses its connection.
const STALL_TIMEOUT: Duration = Duration::from_secs(15);
/// A large reply gets more time: as long as it takes at this many bytes a second.
const SLOWEST_READER: usize = 1 << 20;

pub struct Reply {
    format: Format,
    first: Option<Bytes>,
    stream: Option<(mpsc::Receiver<Bytes>, AbortOnDropHandle<Result<()>>)>,
    trailers: Option<HeaderMap>,
    /// If set, `first` goes out in parts, with a pause of this length before each.
    pause: Option<(Duration, Pin<Box<Sleep>>)>,
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, Infallible>>> {
        if let Some((messages, task)) = &mut self.stream {
            if let Some(message) = ready!(messages.poll_recv(context)) {
                return Poll::Ready(Some(Ok(Frame::data(message))));
            }
            let outcome = ready!(task.poll_unpin(context)).unwrap_or(Err(errors::RECONNECT.into()));
            self.stream = None;
            match (self.format, outcome) {
                (Format::Grpc, outcome) => self.trailers = Some(trailers(outcome.err().as_ref())),
                (Format::Json, Err(status)) => self.first = Some(last_line(&status)),
                (Format::Json, Ok(())) => {}
            }
        }
        if let Self { first: Some(rest), pause: Some((length, pause)), .. } = &mut *self
            && rest.len() > PART_BYTES
        {
            ready!(pause.poll_unpin(context));
            pause.as_mut().reset(Instant::now() + *length);
            return Poll::Ready(Some(Ok(Frame::data(rest.split_to(PART_BYTES)))));
        }
        let frame = self
            .first
            .take()
            .map(Frame::data)
            .or_else(|| self.trailers.take().map(Frame::trailers));
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_none() && self.stream.is_none() && self.trailers.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match (self.format, &self.stream) {
            (Format::Json, None) => {
                SizeHint::with_exact(self.first.as_ref().map_or(0, Bytes::len) as u64)
            }
            _ => SizeHint::default(),
        }
    }
}

impl Reply {
    fn respond(self) -> Response<Self> {
        let kind =
            if self.format == Format::Grpc { "application/grpc" } else { "application/json" };
        let mut response = Response::new(self);
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
        response
    }

    pub fn single(format: Format, message: Bytes) -> Response<Self> {
        Self::in_parts(format, message, None)
    }

    pub fn in_parts(format: Format, message: Bytes, pause: Option<Duration>) -> Response<Self> {
        let trailers = (format == Format::Grpc).then(|| trailers(None));
        let pause = pause.map(|length| (length, Box::pin(sleep(length))));
        Self { format, first: Some(message), stream: None, trailers, pause }.respond()
    }

    pub fn failure(format: Format, status: &Status) -> Response<Self> {
        let first = (format == Format::Json).then(|| describe(status).to_string().into());
        let mut response =
            Self { format, first, stream: None, trailers: None, pause: None }.respond();
        match format {
            Format::Grpc => response.headers_mut().extend(trailers(Some(status))),
            Format::Json => *response.status_mut() = http_status(status.code()),
        }
        response
    }

    /// `produce` runs until it ends or the client goes away.
    pub fn stream<F>(
        format: Format,
        connection: Arc<Connection>,
        produce: impl FnOnce(Sink) -> F,
    ) -> Response<Self>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (sender, messages) = mpsc::channel(1);
        let task =
            AbortOnDropHandle::new(tokio::spawn(produce(Sink { sender, format, connection })));
        Self { format, first: None, stream: Some((messages, task)), trailers: None, pause: None }
            .respond()
    }
}

fn trailers(failure: Option<&Status>) -> HeaderMap {
    let mut headers = HeaderMap::with_capacity(1);
    if failure.is_none_or(|status| status.add_header(&mut headers).is_err()) {
        headers.insert(
            Status::GRPC_STATUS,
            HeaderValue::from_static(if failure.is_some() { "13" } else { "0" }),
        );
    }
    headers
}

/// Clients of etcd 3.5 read `error`, and those of later releases `message`.
fn describe(status: &Status) -> serde_json::Value {
    json!({"error": status.message(), "code": status.code() as i32, "message": status.message()})
}

/// Ends a stream of JSON. APISIX's client reads `http_code`, which etcd 3.5 sends.
fn last_line(status: &Status) -> Bytes {
    let mut error = describe(status);
    error["grpc_code"] = (status.code() as i32).into();
    error["http_code"] = http_status(status.code()).as_u16().into();
    format!("{}\n", json!({"error": error})).into()
}

fn http_status(code: Code) -> StatusCode {
    match code {
        Code::InvalidArgument | Code::FailedPrecondition | Code::OutOfRange => {
            StatusCode::BAD_REQUEST
        }
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

/// An encoded message. The HTTP library drops it once it is written, which frees its reservation.
struct Encoded {
    bytes: Vec<u8>,
    _reserved: Option<Reservation>,
    _watchdog: Option<DropGuard>,
}

impl AsRef<[u8]> for Encoded {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// With `is_streamed`, JSON is wrapped and ends its line.
pub async fn encode<M: Message>(
    message: M,
    (format, is_streamed): (Format, bool),
    connection: &Connection,
    caller: Option<&Caller>,
) -> Result<Bytes> {
    let reserved = caller.and_then(Caller::take_reserved);
    let encode = move || match format {
        Format::Grpc => frame::encode(&message),
        Format::Json if is_streamed => {
            [&b"{\"result\":"[..], &serde_json::to_vec(&message).unwrap_or_default(), b"}\n"]
                .concat()
        }
        Format::Json => serde_json::to_vec(&message).unwrap_or_default(),
    };
    let bytes = frame::offload(reserved.as_ref().map_or(0, |it| it.bytes), encode).await?;
    caller.inspect(|it| _ = it.tenant.activity().metrics.sent_bytes.inc_by(bytes.len() as u64));
    // A large reply holds memory that other tenants need.
    let watchdog = (bytes.len() > SMALL).then(|| {
        let (written, closed) = (CancellationToken::new(), connection.closed.clone());
        let limit = STALL_TIMEOUT + Duration::from_secs((bytes.len() / SLOWEST_READER) as u64);
        tokio::spawn(written.clone().run_until_cancelled_owned(async move {
            sleep(limit).await;
            closed.cancel();
        }));
        written.drop_guard()
    });
    Ok(Bytes::from_owner(Encoded { bytes, _reserved: reserved, _watchdog: watchdog }))
}

/// Where a stream's replies go.
pub struct Sink {
    sender: mpsc::Sender<Bytes>,
    format: Format,
    pub connection: Arc<Connection>,
}

impl Sink {
    pub async fn send(&self, caller: &Caller, message: impl Message) -> Result<()> {
        let message = encode(message, (self.format, true), &self.connection, Some(caller)).await?;
        let Err(mpsc::error::TrySendError::Full(message)) = self.sender.try_send(message) else {
            return Ok(());
        };
        let limit = STALL_TIMEOUT + Duration::from_secs((message.len() / SLOWEST_READER) as u64);
        Box::pin(self.sender.send_timeout(message, limit)).await.map_err(|_| {
            self.connection.closed.cancel();
            errors::RECONNECT.into()
        })
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_reply_in_parts_is_whole_and_takes_a_pause_for_each() {
        let message = Bytes::from_iter((0..3 * PART_BYTES + 1).map(|it| (it % 251) as u8));
        let (pause, began) = (Duration::from_millis(4), Instant::now());
        let reply = Reply::in_parts(Format::Grpc, message.clone(), Some(pause));
        let body = reply.into_body().collect().await.unwrap();
        assert_eq!(body.trailers().unwrap()["grpc-status"], "0");
        assert_eq!((body.to_bytes(), began.elapsed()), (message, pause * 3));
    }

    #[test]
    fn a_stream_of_json_ends_with_the_codes_that_old_clients_read() {
        let line: serde_json::Value =
            serde_json::from_slice(&last_line(&errors::RECONNECT.into())).unwrap();
        assert_eq!([&line["error"]["grpc_code"], &line["error"]["http_code"]], [14, 503]);
    }
}
