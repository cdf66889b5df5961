//! gRPC's length-prefixed messages.
//!
//! tonic's decoder buffers a whole message before it tells its length. Here the length comes first,
//! so that memory is reserved, or the message refused, before any more of it is read.

use std::mem::take;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tonic::Status;

const PREFIX: usize = 5;
/// More than this is encoded or decoded on a thread of its own, so that other calls do not wait.
pub const LARGE: usize = 256 << 10;

/// Only one of the two fields holds bytes. A message that comes in one chunk is never copied.
#[derive(Default)]
pub struct Deframer {
    chunk: Bytes,
    joined: BytesMut,
}

impl Deframer {
    pub fn push(&mut self, chunk: Bytes) {
        if self.is_empty() {
            self.chunk = chunk;
        } else {
            self.joined.put(take(&mut self.chunk));
            self.joined.put(chunk);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.buffered().is_empty()
    }

    fn buffered(&self) -> &[u8] {
        if self.joined.is_empty() { &self.chunk } else { &self.joined }
    }

    /// The length of the next message, once its prefix is here.
    pub fn announced(&self) -> Result<Option<usize>, Status> {
        match *self.buffered() {
            [0, a, b, c, d, ..] => Ok(Some(u32::from_be_bytes([a, b, c, d]) as usize)),
            [1..=u8::MAX, ..] => {
                Err(Status::unimplemented("grpc: compressed messages are not supported"))
            }
            _ => Ok(None),
        }
    }

    /// The next message, if all of its announced `length` is here.
    pub fn take(&mut self, length: usize) -> Option<Bytes> {
        let missing = (PREFIX + length).saturating_sub(self.buffered().len());
        if missing > 0 {
            self.joined.reserve(missing + self.chunk.len());
            return None;
        }
        if !self.joined.is_empty() {
            self.chunk = take(&mut self.joined).freeze();
        }
        self.chunk.advance(PREFIX);
        Some(match self.chunk.len() == length {
            true => take(&mut self.chunk),
            false => self.chunk.split_to(length),
        })
    }
}

pub fn encode(message: &impl prost::Message) -> Vec<u8> {
    let length = message.encoded_len();
    let mut frame = Vec::with_capacity(PREFIX + length);
    frame.put_u8(0);
    frame.put_u32(length as u32);
    message.encode_raw(&mut frame);
    frame
}

/// Runs `work` over `bytes` of data.
pub async fn offload<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Status> {
    if bytes <= LARGE {
        return Ok(work());
    }
    tokio::task::spawn_blocking(work).await.map_err(|_| crate::errors::RECONNECT.into())
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use prost::Message;

    use super::*;

    fn read(bytes: &[u8], cuts: &[usize]) -> Vec<Result<Bytes, ()>> {
        let (mut deframer, mut messages) = (Deframer::default(), Vec::new());
        let (mut rest, mut cuts) = (Bytes::copy_from_slice(bytes), cuts.iter().cycle());
        while !rest.is_empty() {
            deframer.push(rest.split_to(rest.len().min(*cuts.next().unwrap())));
            loop {
                match deframer.announced() {
                    Ok(Some(length)) if length < 1000 => match deframer.take(length) {
                        Some(message) => messages.push(Ok(message)),
                        None => break,
                    },
                    Ok(None) => break,
                    _ => return [messages, vec![Err(())]].concat(),
                }
            }
        }
        messages
    }

    proptest! {
        #[test]
        fn messages_come_out_whole_however_they_are_cut(values in vec(vec(any::<u8>(), 0..40), 0..6), cuts in vec(1..30_usize, 1..9)) {
            let bytes: Vec<u8> = values.iter().flat_map(encode).collect();
            let decoded: Vec<_> = read(&bytes, &cuts).into_iter().map(|it| Vec::<u8>::decode(it.unwrap()).unwrap()).collect();
            prop_assert_eq!(decoded, values);
        }

        #[test]
        fn noise_reads_the_same_however_it_is_cut(noise in vec(prop_oneof![4 => Just(0), 1 => 0..9_u8], 0..80), cuts in vec(1..9_usize, 1..9)) {
            prop_assert_eq!(read(&noise, &cuts), read(&noise, &[usize::MAX]));
        }
    }
}
