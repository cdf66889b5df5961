//! Reads the messages of a request, as gRPC or as JSON, in bounded memory.

use std::any::TypeId;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use etcd::gate::{GRPC_OVERHEAD, MAX_REQUEST_BYTES};
use futures::FutureExt;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use serde::de::IgnoredAny;
use tonic::Status;

use super::connection::Connection;
use crate::limits::memory::Reservation;
use crate::metrics::Throttle;
use crate::tenant::Activity;
use crate::wire::frame::{self, Deframer};
use crate::wire::{self, Message, TxnRequest};
use crate::{Result, errors};

const MAX_MESSAGE: usize = MAX_REQUEST_BYTES + GRPC_OVERHEAD;
const MAX_STREAM_MESSAGE: usize = 16 << 10;
/// The limit for a client that has not logged in.
const MAX_LOGIN_MESSAGE: usize = 2 << 10;
/// A client that sends part of a message holds memory, so it has only this long for the rest.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Grpc,
    Json,
}

pub struct Messages {
    body: Incoming,
    format: Format,
    deframer: Deframer,
    json: BytesMut,
    has_ended: bool,
}

impl Messages {
    pub fn new(body: Incoming, format: Format) -> Self {
        Self {
            body,
            format,
            deframer: Deframer::default(),
            json: BytesMut::new(),
            has_ended: false,
        }
    }

    /// The only message of a call. The reservation has to be kept for as long as the message.
    pub async fn single<M: Message>(
        &mut self,
        activity: Option<&Activity>,
        connection: &Connection,
    ) -> Result<(M, Option<Reservation>)> {
        let limit = if activity.is_some() { MAX_MESSAGE } else { MAX_LOGIN_MESSAGE };
        let read = async {
            let length = match self.format {
                Format::Grpc => self.announced(limit).await?.ok_or_else(truncated)?,
                Format::Json => self
                    .body
                    .size_hint()
                    .exact()
                    .map_or(usize::MAX, |it| it as usize)
                    .min(base64_size(limit)),
            };
            let (mut reserved, mut overdraft) = (None, None);
            if let Some(activity) = activity {
                reserved = activity.requests.reserve(length).now_or_never();
            }
            if let Some(activity) = activity.filter(|_| reserved.is_none()) {
                if let Some(_unread) = connection.leave_unread(length) {
                    reserved = Some(activity.requests.reserve(length).await);
                } else {
                    let refuse =
                        || activity.metrics.refuse(Throttle::Queue, errors::TOO_MANY_REQUESTS);
                    overdraft = Some(activity.requests.overdraw(length).ok_or_else(refuse)?);
                }
            }
            let message = match self.format {
                Format::Grpc => self.next_frame(limit).await?.ok_or_else(truncated)?,
                Format::Json => self.whole_json(base64_size(limit)).await?,
            };
            if let Some(activity) = activity.filter(|_| overdraft.is_some()) {
                reserved = Some(activity.requests.reserve(length).await);
            }
            Result::Ok((message, reserved))
        };
        let (message, reserved) =
            tokio::time::timeout(READ_TIMEOUT, read).await.map_err(|_| errors::TIMED_OUT)??;
        activity.inspect(|it| _ = it.metrics.received_bytes.inc_by(message.len() as u64));
        let format = self.format;
        Ok((frame::offload(message.len(), move || decode(message, format)).await??, reserved))
    }

    /// The next message of a stream. It is cancel safe.
    pub async fn next<M: Message>(&mut self) -> Result<Option<M>> {
        let message = match self.format {
            Format::Grpc => self.next_frame(MAX_STREAM_MESSAGE).await?,
            Format::Json => self.next_json().await?,
        };
        message.map(|message| decode(message, self.format)).transpose()
    }

    async fn chunk(&mut self) -> Result<Option<Bytes>> {
        while !self.has_ended {
            match self.body.frame().await {
                Some(Ok(frame)) if frame.is_data() => return Ok(frame.into_data().ok()),
                Some(Ok(_)) => {}
                Some(Err(_)) => return Err(Status::cancelled("context canceled")),
                None => self.has_ended = true,
            }
        }
        Ok(None)
    }

    async fn announced(&mut self, limit: usize) -> Result<Option<usize>> {
        loop {
            match self.deframer.announced()? {
                Some(length) if length > limit => return Err(too_large(length, limit)),
                Some(length) => return Ok(Some(length)),
                None => {}
            }
            match self.chunk().await? {
                Some(chunk) => self.deframer.push(chunk),
                None if self.deframer.is_empty() => return Ok(None),
                None => return Err(truncated()),
            }
        }
    }

    async fn next_frame(&mut self, limit: usize) -> Result<Option<Bytes>> {
        let Some(length) = self.announced(limit).await? else { return Ok(None) };
        loop {
            if let Some(message) = self.deframer.take(length) {
                return Ok(Some(message));
            }
            let chunk = self.chunk().await?.ok_or_else(truncated)?;
            self.deframer.push(chunk);
        }
    }

    async fn whole_json(&mut self, limit: usize) -> Result<Bytes> {
        while let Some(chunk) = self.chunk().await? {
            if self.json.len() + chunk.len() > limit {
                return Err(too_large(self.json.len() + chunk.len(), limit));
            }
            self.json.extend_from_slice(&chunk);
        }
        Ok(std::mem::take(&mut self.json).freeze())
    }

    async fn next_json(&mut self) -> Result<Option<Bytes>> {
        loop {
            if let Some(message) = split_json(&mut self.json)? {
                return Ok(Some(message));
            }
            if self.json.len() > base64_size(MAX_STREAM_MESSAGE) {
                return Err(too_large(self.json.len(), base64_size(MAX_STREAM_MESSAGE)));
            }
            match self.chunk().await? {
                Some(chunk) => self.json.extend_from_slice(&chunk),
                None if self.json.is_empty() => return Ok(None),
                None => return Err(Status::invalid_argument("unexpected EOF")),
            }
        }
    }
}

fn base64_size(bytes: usize) -> usize {
    bytes / 3 * 4 + 1024
}

/// Takes the first JSON value off `buffer`, if all of it is there.
fn split_json(buffer: &mut BytesMut) -> Result<Option<Bytes>> {
    buffer.advance(buffer.len() - buffer.trim_ascii_start().len());
    let mut values = serde_json::Deserializer::from_slice(buffer).into_iter::<IgnoredAny>();
    match values.next() {
        Some(Ok(_)) => {
            let length = values.byte_offset();
            Ok(Some(buffer.split_to(length).freeze()))
        }
        // serde_json takes a number that is cut after its sign or its point for a wrong one.
        Some(Err(_)) if matches!(buffer.last(), Some(b'-' | b'+' | b'.' | b'e' | b'E')) => Ok(None),
        Some(Err(error)) if !error.is_eof() => Err(Status::invalid_argument(error.to_string())),
        _ => Ok(None),
    }
}

fn decode<M: Message>(message: Bytes, format: Format) -> Result<M> {
    if TypeId::of::<M>() == TypeId::of::<TxnRequest>() {
        wire::check_txn_shape(&message, format == Format::Json)?;
    }
    match format {
        Format::Grpc => M::decode(message).map_err(|error| {
            Status::internal(format!("grpc: error unmarshalling request: {error}"))
        }),
        Format::Json if message.trim_ascii().is_empty() => Ok(M::default()),
        Format::Json => serde_json::from_slice(&message).map_err(|error| {
            let mut message = error.to_string();
            message.truncate(message.floor_char_boundary(200));
            Status::invalid_argument(message)
        }),
    }
}

fn too_large(length: usize, limit: usize) -> Status {
    Status::resource_exhausted(format!(
        "grpc: received message larger than max ({length} vs. {limit})"
    ))
}

fn truncated() -> Status {
    Status::internal("grpc: the request ends in the middle of a message")
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::wire::WatchRequest;

    proptest! {
        #[test]
        fn a_stream_of_json_splits_the_same_however_it_is_cut(ids in vec(any::<i64>(), 0..5), gap in "[ \r\n]{0,2}", cut in 1..40_usize) {
            let text: String = ids.iter().map(|id| format!(r#"{{"cancel_request":{{"watch_id":{id},"x":"}}"}}}}{gap}"#)).collect();
            let (mut buffer, mut found) = (BytesMut::new(), Vec::new());
            for chunk in text.as_bytes().chunks(cut) {
                buffer.extend_from_slice(chunk);
                while let Some(message) = split_json(&mut buffer).unwrap() {
                    found.push(decode::<WatchRequest>(message, Format::Json).unwrap().cancel_request.unwrap().watch_id);
                }
            }
            prop_assert_eq!((found, buffer.len()), (ids, 0));
        }

        #[test]
        fn noise_is_refused_or_read_and_always_used_up(noise in r#"([{}\[\]:, ]|"key"|"success"|"request_txn"|"AA=="|-1|null){0,24}"#) {
            let mut buffer = BytesMut::from(&*noise);
            let mut left = buffer.len();
            while let Ok(Some(message)) = split_json(&mut buffer) {
                prop_assert!(buffer.len() < std::mem::replace(&mut left, buffer.len()));
                for format in [Format::Json, Format::Grpc] {
                    let _ = decode::<TxnRequest>(message.clone(), format);
                }
            }
        }
    }
}
