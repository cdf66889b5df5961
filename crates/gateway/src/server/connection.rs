//! One client connection: whom it belongs to, and when it has to end.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::Server;
use crate::clients::{Counted, Gauge};
use crate::service::Caller;
use crate::tenant::Open;
use crate::{Result, errors};

/// Past this many connections that have shown no credentials, the oldest is closed.
const MAX_ANONYMOUS: usize = 2048;
/// Likewise, the calls that one of them can have open.
const MAX_ANONYMOUS_CALLS: usize = 64;
pub const MAX_STREAMS: u32 = 10_000;
/// What a connection can make the gateway buffer before any of it is read.
pub const CONNECTION_WINDOW: u32 = 512 << 10;
/// Less, so that a request that waits for memory does not stop the others.
pub const STREAM_WINDOW: u32 = 64 << 10;

/// The connections that belong to no tenant yet, oldest first.
#[derive(Default)]
pub struct Anonymous(Mutex<(u64, BTreeMap<u64, CancellationToken>)>);

pub struct Connection {
    pub server: Arc<Server>,
    /// From the client's certificate.
    pub common_name: OnceLock<String>,
    /// Cancelled to have the client connect again. Calls in flight are finished.
    pub draining: CancellationToken,
    /// Cancelled to drop the connection at once.
    pub closed: CancellationToken,
    anonymous_calls: Gauge,
    /// The part of its window that is taken by requests which wait for memory.
    unread: Gauge,
    pub peer: Option<IpAddr>,
    /// The first caller on it.
    owner: OnceLock<(Caller, Counted)>,
    has_owner: Notify,
    number: u64,
}

impl Connection {
    pub fn new(server: Arc<Server>, peer: Option<IpAddr>) -> Self {
        let (closed, mut anonymous) = (CancellationToken::new(), server.anonymous.0.lock());
        anonymous.0 += 1;
        let number = anonymous.0;
        anonymous.1.insert(number, closed.clone());
        if anonymous.1.len() > MAX_ANONYMOUS {
            anonymous.1.pop_first().inspect(|(_, oldest)| oldest.cancel());
        }
        drop(anonymous);
        let (common_name, anonymous_calls, unread, owner, has_owner) = Default::default();
        let draining = server.draining.child_token();
        Self {
            server,
            common_name,
            draining,
            closed,
            anonymous_calls,
            unread,
            peer,
            owner,
            has_owner,
            number,
        }
    }

    /// Counts a call until it is known whose it is.
    pub fn admit(&self) -> Result<Counted> {
        let limit =
            if self.owner.get().is_some() { MAX_STREAMS as usize } else { MAX_ANONYMOUS_CALLS };
        self.anonymous_calls.add(1, limit).ok_or(errors::TOO_MANY_REQUESTS.into())
    }

    /// Counts a call that needs no credentials against the tenant that the connection belongs to.
    pub fn admit_without_login(&self) -> Result<Option<Counted>> {
        self.owner.get().map(|(caller, _)| caller.tenant.open(Open::Call)).transpose()
    }

    /// Lets a request wait unread, unless too many do. They would take the whole window, and then
    /// those that they wait for could never be read either.
    pub fn leave_unread(&self, length: usize) -> Option<Counted> {
        self.unread.add(length.min(STREAM_WINDOW as usize), CONNECTION_WINDOW as usize / 2)
    }

    /// Counts the connection against the tenant that uses it first.
    pub fn claim(&self, caller: &Caller) -> Result<()> {
        if self.owner.get().is_none() {
            let counted =
                caller.tenant.open(Open::Connection).inspect_err(|_| self.draining.cancel())?;
            let _ = self.owner.set((caller.duplicate(), counted));
            self.server.anonymous.0.lock().1.remove(&self.number);
            self.has_owner.notify_one();
        }
        Ok(())
    }

    /// A client shows its certificate only at the handshake. So when that is replaced, the client has
    /// to connect again, early enough to try once more if its files were not yet the new ones.
    pub async fn outdated(&self) {
        self.has_owner.notified().await;
        match self.owner.get().filter(|(caller, _)| caller.credential.password.is_none()) {
            Some((caller, _)) => caller.revoked(rand::random_range(0.5..0.8)).await,
            None => std::future::pending().await,
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.server.anonymous.0.lock().1.remove(&self.number);
    }
}
