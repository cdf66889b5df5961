//! Copies the source's leases to the target, with their IDs and granted TTLs, and keeps them alive.
//!
//! Only the source decides when a key expires: its deletion arrives through the watch like any other.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use etcd_client::LeaseTimeToLiveOptions;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::layout::{Layout, Layouts};
use super::writer::{MAX_TXN_OPS, Write, Writer};
use super::{Fault, Result};
use crate::error::optional;
use crate::gate::Area;
use crate::lease::{KeepAlive, LeasesInUse, TrackedLease, for_each};
use crate::record::Record;
use crate::scan::Scan;
use crate::{Connection, Error, Prefix};

/// etcd raises a TTL to at least 1.5 election timeouts, which may differ between source and target.
const LONGEST_MINIMUM_TTL: i64 = 15;

/// etcd cannot list a lease's keys in pages, so a lease with more key bytes than this is not listed.
const LISTED_KEY_BYTES: usize = 2 << 20;

/// Which keys are attached to a lease, relative to one prefix.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Attached {
    Nothing,
    OwnKeys,
    /// Too many keys of the prefix to list. It may hold others as well, so it is never revoked.
    ManyOwnKeys,
    OtherKeys,
}

/// A lease as etcd reports it.
struct Lease {
    granted_ttl: i64,
    attached: Attached,
}

impl Lease {
    fn matches_ttl(&self, source_ttl: Option<i64>) -> bool {
        source_ttl
            .is_none_or(|ttl| (ttl..=ttl.max(LONGEST_MINIMUM_TTL)).contains(&self.granted_ttl))
    }

    /// Whether this lease on the target could be a copy that the mirror made.
    fn may_be_copy(&self, source_ttl: Option<i64>) -> bool {
        match self.attached {
            Attached::OwnKeys => true,
            Attached::Nothing | Attached::ManyOwnKeys => self.matches_ttl(source_ttl),
            Attached::OtherKeys => false,
        }
    }
}

/// It goes by the target's IDs.
pub struct Leases {
    source: Arc<Connection>,
    layouts: Layouts,
    keep_alive: Arc<KeepAlive>,
    _running: JoinSet<()>,
}

impl Leases {
    pub fn new(source: &Arc<Connection>, target: &Arc<Connection>, layouts: Layouts) -> Self {
        let keep_alive = KeepAlive::new(Arc::clone(target));
        let mut running = JoinSet::new();
        running.spawn(Arc::clone(&keep_alive).run());
        Self { source: Arc::clone(source), layouts, keep_alive, _running: running }
    }

    /// Makes sure that the target has these leases, with their markers.
    pub async fn ensure(&self, mut ids: BTreeSet<i64>, writer: &Writer) -> Result<()> {
        ids.retain(|id| !self.keep_alive.tracked.lock().contains_key(id));
        let (in_use, to) = (OnceCell::new(), &self.layouts.to);
        for ids in Vec::from_iter(ids).chunks(MAX_TXN_OPS) {
            let copied = parking_lot::Mutex::new(Vec::new());
            let copy =
                async |id| self.copy(id, &in_use).await.map(|it| copied.lock().push((id, it)));
            for_each(ids.to_vec(), copy).await?;
            let marker = |&lease: &i64| {
                let key = to.area.as_ref()?.lease_marker(to.lease(lease)).into_bytes();
                Some(Write::Put { key, value: Vec::new(), lease })
            };
            writer.write(&Vec::from_iter(ids.iter().filter_map(marker))).await?;
            self.keep_alive.tracked.lock().extend(copied.into_inner());
        }
        Ok(())
    }

    /// Copies and returns the leases that an area had at `revision`, those with no key too.
    pub async fn copy_marked(
        &self,
        revision: i64,
        writer: &Writer,
    ) -> Result<Option<BTreeSet<i64>>> {
        let Some(area) = &self.layouts.from.area else { return Ok(None) };
        let ids = self.source.marked_leases(area, Some(revision)).await?;
        let ids = BTreeSet::from_iter(ids.into_iter().map(|id| self.layouts.target_lease(id)));
        self.ensure(ids.clone(), writer).await.map(|()| Some(ids))
    }

    /// Revokes the copies that are not among `marked`, and hold no key.
    pub async fn drop_others(&self, marked: Option<BTreeSet<i64>>) -> Result<()> {
        let (Some(marked), target) = (marked, &self.keep_alive.target) else { return Ok(()) };
        let mut others = BTreeSet::from_iter(self.keep_alive.select(|_| true));
        if let Some(area) = &self.layouts.to.area {
            others.extend(target.marked_leases(area, None).await?);
        }
        let drop_if_empty = |id| async move {
            match target.list_lease(id, &self.layouts.to).await? {
                Some(Lease { attached: Attached::Nothing, .. }) => self.end_one(id).await,
                _ => Ok(()),
            }
        };
        for_each(others.difference(&marked).copied().collect(), drop_if_empty).await
    }

    /// Revokes the copies of leases that have ended on the source. Their keys have to be deleted first.
    pub async fn end(&self, mut ids: BTreeSet<i64>) -> Result<()> {
        ids.retain(|id| self.keep_alive.tracked.lock().contains_key(id));
        for_each(Vec::from_iter(ids), |id| self.end_one(id)).await
    }

    /// One that has run out by itself may have taken keys with it.
    async fn end_one(&self, id: i64) -> Result<()> {
        self.keep_alive.tracked.lock().remove(&id);
        if self.keep_alive.target.revoke_lease(id).await? { Ok(()) } else { Err(Fault::LeaseLost) }
    }

    /// `in_use` is filled from the target only if one of the leases already exists there.
    async fn copy(&self, id: i64, in_use: &OnceCell<LeasesInUse>) -> Result<TrackedLease> {
        let (target, to) = (&self.keep_alive.target, &self.layouts.to);
        let source_ttl = self.source.granted_ttl(self.layouts.source_lease(id)).await?;
        let tracked = TrackedLease { source_ttl, renewed: Instant::now() };
        match target.grant_lease(id, tracked.ttl()).await {
            Err(Error::Exists(_)) => {
                let in_use =
                    in_use.get_or_try_init(|| target.leases_in_use(to.keys.clone())).await?;
                let info = target.lease_info(id, to, in_use).await?;
                let info = info.ok_or(Fault::LeaseLost)?;
                if !info.may_be_copy(source_ttl) {
                    return Err(Fault::LeaseTaken(id));
                } else if !info.matches_ttl(source_ttl) {
                    target.revoke_lease(id).await?;
                    return Err(Fault::LeaseLost);
                } else if !target.renew_lease(id).await? {
                    return Err(Fault::LeaseLost);
                }
            }
            granted => granted?,
        }
        Ok(tracked)
    }

    pub async fn renew_all(&self) -> Result<()> {
        Ok(for_each(self.keep_alive.select(|_| true), |id| self.keep_alive.renew(id)).await?)
    }

    pub async fn sync(&self) -> Result<()> {
        for_each(self.keep_alive.select(|_| true), |id| self.sync_one(id)).await?;
        self.check_loss()
    }

    async fn sync_one(&self, id: i64) -> Result<()> {
        let tracked = self.keep_alive.tracked.lock().get(&id).copied();
        let Some(tracked) = tracked else { return Ok(()) };
        let source_ttl = self.source.granted_ttl(self.layouts.source_lease(id)).await?;
        // A client that chooses its IDs may have granted this one again.
        let is_outdated = source_ttl.is_some() && source_ttl != tracked.source_ttl;
        if source_ttl.is_none() || is_outdated {
            let info = self.keep_alive.target.list_lease(id, &self.layouts.to).await?;
            let is_empty = info.is_none_or(|info| info.attached == Attached::Nothing);
            if is_empty || is_outdated {
                self.end_one(id).await?;
                return if is_empty { Ok(()) } else { Err(Fault::LeaseLost) };
            }
        }
        Ok(self.keep_alive.renew(id).await?)
    }

    pub fn check_loss(&self) -> Result<()> {
        let has_lost_one = self.keep_alive.has_lost_one.load(Ordering::SeqCst);
        if has_lost_one { Err(Fault::LeaseLost) } else { Ok(()) }
    }

    /// Call this before every key is compared again.
    pub fn forget_loss(&self) {
        self.keep_alive.has_lost_one.store(false, Ordering::SeqCst);
    }

    /// Fails unless every lease is sure to have time left.
    pub fn check_alive(&self) -> Result<()> {
        let expiring =
            self.keep_alive.select(|tracked| tracked.renewed.elapsed() >= tracked.ttl() * 3 / 4);
        if expiring.is_empty() { self.check_loss() } else { Err(Fault::LeaseLost) }
    }

    /// A lease that cannot be revoked expires by itself.
    pub async fn revoke_all(self) {
        let target = &self.keep_alive.target;
        let _ = for_each(self.keep_alive.select(|_| true), |id| async move {
            target.revoke_lease(id).await.map(drop)
        })
        .await;
    }
}

/// Finds a lease of the tenant whose ID another client uses on the target, where it will be direct.
pub async fn find_lease_conflict(
    (source, record): (&Connection, &Record),
    target: &Connection,
) -> crate::Result<Option<i64>> {
    let (from, to) = (Layout::of(record), Layout::direct(&record.prefix));
    // The lease lists are only a shortcut, and may be too large: etcd cannot send them in pages.
    let shared = match tokio::try_join!(source.lease_ids(), target.lease_ids()) {
        Ok((ours, theirs)) => {
            Some(&BTreeSet::from_iter(ours.into_iter().map(|id| from.lease(id))) & &theirs)
        }
        Err(Error::TooLarge(_)) => None,
        Err(error) => return Err(error),
    };
    if shared.as_ref().is_some_and(BTreeSet::is_empty) {
        return Ok(None);
    }
    let leased = record.leased_keys();
    let (needed, in_use) =
        tokio::try_join!(source.leases_in_use(&leased), target.leases_in_use(to.keys.clone()))?;
    for id in needed.into_keys().map(|id| from.lease(id)) {
        if shared.as_ref().is_none_or(|shared| shared.contains(&id))
            && let (Some(ttl), Some(existing)) = tokio::try_join!(
                source.granted_ttl(from.lease(id)),
                target.lease_info(id, &to, &in_use)
            )?
            && !existing.may_be_copy(Some(ttl))
        {
            return Ok(Some(id));
        }
    }
    Ok(None)
}

/// Renews the leases of the prefix's keys.
pub async fn renew_leases(connection: &Connection, prefix: &Prefix) -> crate::Result<()> {
    let ids = connection.leases_in_use(prefix).await?.into_keys().collect();
    for_each(ids, |id| async move { connection.renew_lease(id).await.map(drop) }).await
}

/// Revokes the leases that are known to hold only keys of the prefix. The rest expire by themselves.
pub async fn revoke_leases(connection: &Connection, prefix: &Prefix) -> crate::Result<()> {
    let (in_use, layout) = (&connection.leases_in_use(prefix).await?, &Layout::direct(prefix));
    let revoke = |id| async move {
        match connection.lease_info(id, layout, in_use).await? {
            Some(Lease { attached: Attached::OwnKeys, .. }) => {
                connection.revoke_lease(id).await.map(drop)
            }
            _ => Ok(()),
        }
    };
    for_each(in_use.keys().copied().collect(), revoke).await
}

impl Connection {
    pub(super) async fn lease_ids(&self) -> crate::Result<BTreeSet<i64>> {
        let reply = self.call(|mut etcd| async move { etcd.leases().await }).await?;
        Ok(reply.leases().iter().map(etcd_client::LeaseStatus::id).collect())
    }

    async fn lease_info(
        &self,
        id: i64,
        layout: &Layout,
        in_use: &LeasesInUse,
    ) -> crate::Result<Option<Lease>> {
        if in_use.get(&id).is_some_and(|bytes| *bytes > LISTED_KEY_BYTES) {
            return self.unlisted_lease(id, Attached::ManyOwnKeys).await;
        }
        self.list_lease(id, layout).await
    }

    /// A lease whose keys do not fit in a reply counts as another client's.
    async fn list_lease(&self, id: i64, layout: &Layout) -> crate::Result<Option<Lease>> {
        let options = || Some(LeaseTimeToLiveOptions::new().with_keys());
        let reply =
            self.call(|mut etcd| async move { etcd.lease_time_to_live(id, options()).await });
        let reply = match optional(reply.await) {
            Err(Error::TooLarge(_)) => return self.unlisted_lease(id, Attached::OtherKeys).await,
            reply => reply?.filter(|reply| reply.granted_ttl() > 0),
        };
        let Some(reply) = reply else { return Ok(None) };
        let markers = layout.area.as_ref().map(Area::lease_markers);
        let mut keys = reply
            .keys()
            .iter()
            .filter(|key| markers.as_ref().is_none_or(|it| !it.contains(key)))
            .peekable();
        let attached = match keys.peek().is_some() {
            false => Attached::Nothing,
            true if keys.all(|key| layout.keys.contains(key)) => Attached::OwnKeys,
            _ => Attached::OtherKeys,
        };
        Ok(Some(Lease { granted_ttl: reply.granted_ttl(), attached }))
    }

    async fn unlisted_lease(&self, id: i64, attached: Attached) -> crate::Result<Option<Lease>> {
        Ok(self.granted_ttl(id).await?.map(|granted_ttl| Lease { granted_ttl, attached }))
    }

    async fn marked_leases(&self, area: &Area, revision: Option<i64>) -> crate::Result<Vec<i64>> {
        let (mut ids, mut scan) =
            (Vec::new(), Scan::of_small_values(self, &area.lease_markers(), revision));
        while let Some(page) = scan.next().await? {
            ids.extend(page.iter().map(etcd_client::KeyValue::lease));
        }
        Ok(ids)
    }
}
