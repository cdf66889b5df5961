//! Root access to one etcd, through whichever endpoint answers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use etcd_client::{Client, Compare, GetOptions, Txn, TxnOp, TxnResponse};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::auth_throttle::AuthThrottle;
use super::capacity::PendingWrites;
use super::foreign_roles::ForeignRolesCache;
use super::keys::STORE_KEY;
use super::link::{CALL_TIMEOUT, Rpc};
use super::transport::Tls;
use super::writes::WriteWatches;
use super::{Endpoint, Error, Link, Login, Result, revision};

/// How many pages of scans one connection reads at once.
const CONCURRENT_PAGES: usize = 8;
/// How long to retry while the members have no leader. It covers a few elections.
const ELECTION_WAIT: Duration = Duration::from_secs(5);
const ELECTION_POLL: Duration = Duration::from_millis(100);

/// The endpoints of an etcd, and its root credentials.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub endpoints: Vec<Endpoint>,
    pub tls: Option<Tls>,
    pub login: Option<Login>,
}

pub struct Connection {
    pub target: Target,
    links: parking_lot::RwLock<Arc<[Arc<Link>]>>,
    preferred: AtomicUsize,
    /// Whether every voter responded on one of `links` at the last health check.
    pub(super) reaches_every_voter: AtomicBool,
    pub(super) throttle: AuthThrottle,
    pub(super) foreign_roles_cache: ForeignRolesCache,
    pub(super) pending: Arc<parking_lot::Mutex<PendingWrites>>,
    /// One permit for each page that a scan is reading.
    pub(super) pages: Semaphore,
    pub(super) write_watches: parking_lot::Mutex<WriteWatches>,
}

/// Equal only to itself.
impl PartialEq for Connection {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Connection {
    /// Connects on first use.
    pub fn new(target: Target) -> Result<Self> {
        let (tls, login) = (target.tls.as_ref(), target.login.as_ref());
        let link = |endpoint| Link::new(endpoint, tls, login).map(Arc::new);
        Ok(Self {
            links: target.endpoints.iter().map(link).collect::<Result<Arc<_>>>()?.into(),
            target,
            preferred: AtomicUsize::new(0),
            reaches_every_voter: AtomicBool::new(false),
            throttle: AuthThrottle::default(),
            foreign_roles_cache: ForeignRolesCache::default(),
            pending: Arc::default(),
            pages: Semaphore::new(CONCURRENT_PAGES),
            write_watches: parking_lot::Mutex::default(),
        })
    }

    /// A second connection to the same etcd, so that a watch that backs up stalls no other caller.
    pub fn with_own_channels(&self) -> Result<Self> {
        Ok(Self { pending: Arc::clone(&self.pending), ..Self::new(self.target.clone())? })
    }

    pub(super) fn links(&self) -> Arc<[Arc<Link>]> {
        self.links.read().clone()
    }

    /// The link that last answered.
    pub(super) fn preferred_link(&self) -> Option<Arc<Link>> {
        let links = self.links();
        links.get(self.preferred.load(Ordering::Relaxed)).or(links.first()).cloned()
    }

    /// Sends calls directly to these members, and not to the Service in front of them.
    pub fn route(&self, members: Vec<Arc<Link>>) {
        *self.links.write() = members.into();
    }

    /// Makes later calls try `endpoint` first.
    pub(super) fn prefer(&self, endpoint: &Endpoint) {
        if let Some(index) = self.links().iter().position(|link| link.endpoint == *endpoint) {
            self.preferred.store(index, Ordering::Relaxed);
        }
    }

    /// Runs `call` as root. It may run more than once, so it has to be idempotent or guarded.
    pub(super) async fn call<T, F: Rpc<T>>(&self, call: impl Fn(Client) -> F) -> Result<T> {
        let call = &call;
        self.on_any_link(|link| async move { link.call(CALL_TIMEOUT, call).await }).await
    }

    /// Runs `call` on one member, and does not retry it if its outcome is unknown.
    pub(super) async fn call_once<T, F: Rpc<T>>(&self, call: impl Fn(Client) -> F) -> Result<T> {
        self.preferred_link().ok_or(Error::TimedOut)?.call(CALL_TIMEOUT, call).await
    }

    /// Runs `operations` if `conditions` hold, and returns the revision. Otherwise it fails with `Raced`.
    pub(super) async fn guarded(
        &self,
        conditions: Vec<Compare>,
        operations: Vec<TxnOp>,
    ) -> Result<i64> {
        let reply = self.transact(Txn::new().when(conditions).and_then(operations)).await?;
        reply.succeeded().then(|| revision(reply.header())).ok_or(Error::Raced)
    }

    pub(super) async fn transact(&self, txn: Txn) -> Result<TxnResponse> {
        let txn = &txn;
        self.call(|mut etcd| async move { etcd.txn(txn.clone()).await }).await
    }

    /// The store's current revision.
    pub async fn revision(&self) -> Result<i64> {
        let reply = self.call(|mut etcd| async move { etcd.get(STORE_KEY, None).await });
        Ok(revision(reply.await?.header()))
    }

    /// Whether `revision` can be read: it is neither compacted nor in the future.
    pub async fn has_revision(&self, revision: i64) -> Result<bool> {
        let at = || Some(GetOptions::new().with_revision(revision).with_count_only());
        match self.call(|mut etcd| async move { etcd.get(STORE_KEY, at()).await }).await {
            Ok(_) => Ok(true),
            Err(Error::Compacted) => Ok(false),
            Err(Error::Refused(cause)) if cause.contains("future revision") => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Tries each endpoint in turn, starting with the last one that worked.
    pub(super) async fn on_any_link<T, F>(&self, attempt: impl Fn(Arc<Link>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let deadline = Instant::now() + ELECTION_WAIT;
        loop {
            let links = self.links();
            let first = self.preferred.load(Ordering::Relaxed).min(links.len());
            let mut failure = Error::TimedOut;
            for index in (first..links.len()).chain(0..first) {
                match Box::pin(attempt(Arc::clone(&links[index]))).await {
                    Err(error) if error.is_member_failure() => {
                        if !matches!(failure, Error::Unavailable(_)) {
                            failure = error;
                        }
                    }
                    answer => {
                        if index != first {
                            self.preferred.store(index, Ordering::Relaxed);
                        }
                        return answer;
                    }
                }
            }
            if !matches!(failure, Error::Unavailable(_)) || Instant::now() >= deadline {
                return Err(failure);
            }
            sleep(ELECTION_POLL).await;
        }
    }
}
