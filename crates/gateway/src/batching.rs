//! Sends all that a connection writes in one poll as one write.
//!
//! h2 flushes after each message of 256 bytes or more. Each flush costs a TLS record, a system call and
//! a wake-up of the peer, which together cost more than serving the call.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Past this much, a write waits for the socket.
const BATCH_BYTES: usize = 32 << 10;

/// A socket that sends only at [`Batch::send_after`], at its shutdown, or when its batch is full.
pub struct Batching<S>(Arc<Mutex<State<S>>>);

/// What a [`Batching`] socket has yet to send.
pub struct Batch<S>(Arc<Mutex<State<S>>>);

struct State<S> {
    socket: S,
    /// It has no capacity while it is empty, since most connections are idle.
    unsent: BytesMut,
    needs_flush: bool,
}

pub fn new<S>(socket: S) -> (Batching<S>, Batch<S>) {
    let state = Arc::new(Mutex::new(State { socket, unsent: BytesMut::new(), needs_flush: false }));
    (Batching(Arc::clone(&state)), Batch(state))
}

impl<S: AsyncWrite + Unpin> Batch<S> {
    /// Runs `connection`, which uses the socket, and sends after each poll of it.
    pub fn send_after<F: Future + Unpin>(
        &self,
        mut connection: F,
    ) -> impl Future<Output = io::Result<F::Output>> {
        std::future::poll_fn(move |context| {
            let outcome = Pin::new(&mut connection).poll(context);
            let sent = self.0.lock().poll_send(context);
            match (outcome, sent) {
                (Poll::Pending, Poll::Ready(Err(error))) => Poll::Ready(Err(error)),
                (outcome, _) => outcome.map(Ok),
            }
        })
    }
}

impl<S: AsyncWrite + Unpin> State<S> {
    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(context, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.unsent.advance(written),
            }
        }
        if self.needs_flush {
            self.unsent = BytesMut::new();
            ready!(Pin::new(&mut self.socket).poll_flush(context))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Batching<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().socket).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Batching<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut state = self.0.lock();
        if state.unsent.len() >= BATCH_BYTES {
            ready!(state.poll_send(context))?;
        }
        let before = state.unsent.len();
        let taken = slices.iter().map(|it| it.len()).sum::<usize>().min(BATCH_BYTES - before);
        state.unsent.reserve(taken);
        for slice in slices {
            let room = before + taken - state.unsent.len();
            state.unsent.extend_from_slice(&slice[..slice.len().min(room)]);
        }
        state.needs_flush = true;
        Poll::Ready(Ok(taken))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        ready!(state.poll_send(context))?;
        Pin::new(&mut state.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter, duplex};

    use super::*;

    #[tokio::test]
    async fn the_writes_of_one_poll_go_out_after_it() {
        let (near, mut far) = duplex(100);
        // Like TLS, it keeps what it is given until a flush.
        let (mut socket, batch) = new(BufWriter::new(near));
        let connection = Box::pin(async {
            for part in [b"a", b"b"] {
                socket.write_all(part).await.and(socket.flush().await).unwrap();
            }
            assert!(far.read_u8().now_or_never().is_none());
            far.read_u16().await.unwrap().to_be_bytes()
        });
        assert_eq!(&batch.send_after(connection).await.unwrap(), b"ab");
    }

    #[tokio::test]
    async fn a_reader_that_stalls_stops_the_writer_and_one_that_leaves_ends_the_connection() {
        let (near, far) = duplex(100);
        let (mut socket, batch) = new(near);
        assert!(socket.write_all(&[0; 2 * BATCH_BYTES]).now_or_never().is_none());
        drop(far);
        assert!(batch.send_after(std::future::pending::<()>()).await.is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]

        #[test]
        fn every_byte_arrives_once_and_in_order(lengths in vec(prop_oneof![0..300_usize, 0..2 * BATCH_BYTES], 0..8), room in 500..2 * BATCH_BYTES) {
            let parts = Vec::from_iter(lengths.iter().map(|length| Vec::from_iter((0..*length).map(|it| (it % 251) as u8))));
            let (near, mut far) = duplex(room);
            let ((mut socket, batch), mut received) = (new(near), Vec::new());
            let connection = Box::pin(async {
                for part in &parts {
                    let (head, tail) = part.split_at(part.len() / 3);
                    socket.write_all_buf(&mut Buf::chain(head, tail)).await?;
                }
                socket.shutdown().await
            });
            let both = async { tokio::join!(batch.send_after(connection), far.read_to_end(&mut received)) };
            futures::executor::block_on(both).0??;
            prop_assert_eq!(received, parts.concat());
        }
    }
}
