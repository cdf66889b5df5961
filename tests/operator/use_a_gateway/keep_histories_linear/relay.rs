//! Stands between the replicas and a plain etcd. It makes them late to hear of gates, and can break their guards.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU32, Ordering},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, tcp::OwnedReadHalf},
    sync::Mutex,
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::support::*;

const LAG: Duration = Duration::from_millis(150);
const PREFACE_BYTES: usize = 24;
const GATES: &[u8] = b"_etcdetcetc/gw/meta/gates/";
/// The end of the range that a replica watches.
const WATCHED_END: &[u8] = b"_etcdetcetc/gw/meta0";
/// In protobuf, a compare's "mod revision equals", and "version is greater", which holds for any gate.
const MOD_EQUALS: &[u8] = b"\x10\x02\x1a";
const VERSION_ABOVE: &[u8] = b"\x08\x01\x1a";

pub struct Relay {
    pub endpoint: String,
    _accepting: JoinSet<()>,
}

impl Relay {
    pub async fn to(endpoint: &str, breaks_guards: &Arc<AtomicBool>) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (own, target) =
            (listener.local_addr()?, endpoint.trim_start_matches("http://").to_owned());
        let breaks_guards = Arc::clone(breaks_guards);
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, target.clone(), Arc::clone(&breaks_guards)));
            }
        };
        Ok(Self { endpoint: format!("http://{own}"), _accepting: JoinSet::from_iter([accept]) })
    }
}

/// An HTTP/2 frame, and its stream if it holds data.
async fn read_frame(from: &mut OwnedReadHalf) -> Result<(Vec<u8>, Option<u32>)> {
    let mut frame = vec![0; 9];
    from.read_exact(&mut frame).await?;
    frame.resize(9 + u32::from_be_bytes([0, frame[0], frame[1], frame[2]]) as usize, 0);
    from.read_exact(&mut frame[9..]).await?;
    let stream = (frame[3] == 0).then_some(u32::from_be_bytes(frame[5..9].try_into()?));
    Ok((frame, stream))
}

fn find(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).position(|window| window == part)
}

async fn relay(client: TcpStream, target: String, breaks_guards: Arc<AtomicBool>) -> Result<()> {
    let server = TcpStream::connect(target).await?;
    [&client, &server].into_iter().try_for_each(|socket| socket.set_nodelay(true))?;
    let ((mut requests, to_client), (mut replies, mut to_server)) =
        (client.into_split(), server.into_split());
    let (watch_stream, to_client) = (AtomicU32::new(0), Mutex::new(to_client));
    let (delay, mut delayed) = tokio::sync::mpsc::unbounded_channel::<(Instant, Vec<u8>)>();
    let mut preface = [0; PREFACE_BYTES];
    requests.read_exact(&mut preface).await?;
    ensure!(preface.starts_with(b"PRI"), "it is not HTTP/2");
    to_server.write_all(&preface).await?;
    let up = async {
        loop {
            let (mut frame, stream) = read_frame(&mut requests).await?;
            // A watch request begins with its field 1, and that with its key.
            if find(&frame, WATCHED_END).is_some()
                && frame.get(14) == Some(&0x0a)
                && frame.get(16) == Some(&0x0a)
            {
                watch_stream.store(stream.unwrap_or(0), Ordering::SeqCst);
            }
            let compare =
                find(&frame, GATES).and_then(|key| frame.get_mut(key.checked_sub(4)?..key - 1));
            if let Some(compare) =
                compare.filter(|it| *it == MOD_EQUALS && breaks_guards.load(Ordering::SeqCst))
            {
                compare.copy_from_slice(VERSION_ABOVE);
            }
            to_server.write_all(&frame).await?;
        }
    };
    let down = async {
        loop {
            match read_frame(&mut replies).await? {
                (frame, Some(stream)) if stream == watch_stream.load(Ordering::SeqCst) => {
                    delay.send((Instant::now() + LAG, frame))?
                }
                (frame, _) => to_client.lock().await.write_all(&frame).await?,
            }
        }
    };
    let late = async {
        while let Some((due, frame)) = delayed.recv().await {
            sleep_until(due).await;
            to_client.lock().await.write_all(&frame).await?;
        }
        Ok(())
    };
    tokio::select! { ended = up => ended, ended = down => ended, ended = late => ended }
}
