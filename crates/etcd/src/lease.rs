//! Calls on single leases, and keeping leases alive while their clients cannot.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use etcd_client::Error::LeaseKeepAliveError;
use etcd_client::LeaseGrantOptions;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::error::optional;
use super::scan::Scan;
use super::{Connection, Error, KeyRange, Prefix, Result};

const CONCURRENT_CALLS: usize = 16;
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_millis(100);
/// The TTL for a lease that has ended on the source before the copy reaches the deletion of its keys.
const PLACEHOLDER_TTL: i64 = 5;

/// For each lease that a prefix uses, the size of a reply that lists its keys there.
pub(crate) type LeasesInUse = HashMap<i64, usize>;

#[derive(Clone, Copy)]
pub(crate) struct TrackedLease {
    /// The granted TTL on the source, or `None` if the lease had ended there.
    pub source_ttl: Option<i64>,
    pub renewed: Instant,
}

impl TrackedLease {
    pub fn ttl(self) -> Duration {
        Duration::from_secs(self.source_ttl.unwrap_or(PLACEHOLDER_TTL).unsigned_abs())
    }
}

/// Renews a set of leases while its `run` is polled.
pub struct KeepAlive {
    pub(crate) target: Arc<Connection>,
    pub(crate) tracked: Mutex<HashMap<i64, TrackedLease>>,
    pub(crate) has_lost_one: AtomicBool,
}

impl KeepAlive {
    pub fn new(target: Arc<Connection>) -> Arc<Self> {
        Arc::new(Self { target, tracked: Mutex::default(), has_lost_one: AtomicBool::new(false) })
    }

    /// Grants the lease `id` unless it is tracked. `ttl` is `None` if the original's was never seen.
    pub async fn grant(&self, id: i64, ttl: Option<i64>) -> Result<()> {
        if self.tracked.lock().contains_key(&id) {
            return Ok(());
        }
        let tracked = TrackedLease { source_ttl: ttl, renewed: Instant::now() };
        match self.target.grant_lease(id, tracked.ttl()).await {
            Err(Error::Exists(_)) => drop(self.target.renew_lease(id).await?),
            granted => granted?,
        }
        self.tracked.lock().insert(id, tracked);
        Ok(())
    }

    /// Renews and tracks the leases of the prefix's keys that `wanted` picks.
    pub async fn adopt(&self, prefix: &Prefix, wanted: impl Fn(i64) -> bool) -> Result<()> {
        let ids = self.target.leases_in_use(prefix).await?.into_keys();
        let ids = ids.filter(|id| wanted(*id) && !self.tracked.lock().contains_key(id));
        let adopt = |id| async move {
            let Some(ttl) = self.target.granted_ttl(id).await? else { return Ok(()) };
            let tracked = TrackedLease { source_ttl: Some(ttl), renewed: Instant::now() };
            self.tracked.lock().insert(id, tracked);
            self.renew(id).await
        };
        for_each(ids.collect(), adopt).await
    }

    pub(crate) fn select(&self, wanted: impl Fn(TrackedLease) -> bool) -> Vec<i64> {
        let leases = self.tracked.lock();
        leases.iter().filter(|(_, lease)| wanted(**lease)).map(|(id, _)| *id).collect()
    }

    pub(crate) async fn renew(&self, id: i64) -> Result<()> {
        let sent = Instant::now();
        if self.target.renew_lease(id).await? {
            self.tracked.lock().entry(id).and_modify(|tracked| tracked.renewed = sent);
        } else if self.tracked.lock().remove(&id).is_some() {
            self.has_lost_one.store(true, Ordering::SeqCst);
        }
        Ok(())
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            sleep(KEEP_ALIVE_INTERVAL).await;
            // A failure shows in the age of the last renewal.
            let due = self.select(|tracked| tracked.renewed.elapsed() >= tracked.ttl() / 4);
            let _ = for_each(due, |id| self.renew(id)).await;
        }
    }
}

pub(crate) fn for_each<
    'a,
    E: Send + 'a,
    F: Future<Output = std::result::Result<(), E>> + Send + 'a,
>(
    ids: Vec<i64>,
    call: impl Fn(i64) -> F + Send + 'a,
) -> BoxFuture<'a, std::result::Result<(), E>> {
    Box::pin(stream::iter(ids).map(Ok).try_for_each_concurrent(CONCURRENT_CALLS, call))
}

impl Connection {
    /// Reads the prefix, so that the cost does not depend on other tenants' leases.
    pub(crate) async fn leases_in_use(&self, keys: impl Into<KeyRange>) -> Result<LeasesInUse> {
        const FRAMING: usize = 4;
        let (mut in_use, mut scan) = (LeasesInUse::new(), Scan::of_range(self, keys.into(), None));
        while let Some(page) = scan.next().await? {
            for kv in page.iter().filter(|kv| kv.lease() != 0) {
                *in_use.entry(kv.lease()).or_default() += kv.key().len() + FRAMING;
            }
        }
        Ok(in_use)
    }

    /// Absent if the lease has ended.
    pub async fn granted_ttl(&self, id: i64) -> Result<Option<i64>> {
        let reply = self.call(|mut etcd| async move { etcd.lease_time_to_live(id, None).await });
        Ok(optional(reply.await)?.map(|reply| reply.granted_ttl()).filter(|ttl| *ttl > 0))
    }

    /// Returns whether the lease still exists.
    pub(crate) async fn renew_lease(&self, id: i64) -> Result<bool> {
        self.call(|mut etcd| async move {
            match etcd.lease_keep_alive(id).await {
                Err(LeaseKeepAliveError(cause)) if cause.contains("not found") => Ok(false),
                renewed => renewed.map(|_| true),
            }
        })
        .await
    }

    /// Returns whether the lease still existed.
    pub(crate) async fn revoke_lease(&self, id: i64) -> Result<bool> {
        let reply = self.call(|mut etcd| async move { etcd.lease_revoke(id).await });
        Ok(optional(reply.await)?.is_some())
    }

    pub(crate) async fn grant_lease(&self, id: i64, ttl: Duration) -> Result<()> {
        let with_id = || Some(LeaseGrantOptions::new().with_id(id));
        let seconds = ttl.as_secs().cast_signed();
        self.call(|mut etcd| async move { etcd.lease_grant(seconds, with_id()).await })
            .await
            .map(drop)
    }
}
