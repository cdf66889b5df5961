//! Takes and verifies bases, checks that the objects are still there, and deletes the old ones.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{FIRST_RETRY, LONGEST_BASE_RETRY, Recording, Settings, broken};
use crate::chain::Listing;
use crate::clock::now;
use crate::format::{Base, Head, HeadState, Origin, Summary};
use crate::layout::{Folder, Name};
use crate::log::Addition;
use crate::{Catalog, Chain, Error, Result, Store, base, log, retention, verify};

const POLL: Duration = Duration::from_secs(1);
/// A restore reads the log since the last base, so a long log gets a base ahead of the schedule.
const MAX_SEGMENTS: u64 = 50_000;
const MIN_LOG_BYTES: u64 = 256 << 20;
/// A base holds back compaction, so one that a slow store drags out is given up.
const BASE_TIMEOUT: Duration = Duration::from_secs(3600);
/// The audit lists the chain, and waits one more interval for each so many objects.
const OBJECTS_PER_INTERVAL: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Verify,
    TakeBase,
}

/// `checked` is when the newest base was last verified by this process.
fn next_step(chain: &Chain, settings: &Settings, checked: i64, now: i64) -> Option<Step> {
    let base = chain.bases().last()?;
    let is_requested = settings.request.is_some() && settings.request != chain.summary.request;
    let is_long = chain.sequence.saturating_sub(base.first_segment) > MAX_SEGMENTS
        || chain.last.log_bytes.saturating_sub(base.log_bytes)
            > (2 * base.bytes).max(MIN_LOG_BYTES);
    let is_due = |last: i64| settings.schedule.next_after(last).is_some_and(|next| next <= now);
    // A base's time is the second after it began.
    let is_due = is_due((base.time - 1).max(checked));
    if base.fault.is_none() && base.verified.is_none() {
        Some(Step::Verify)
    } else if base.fault.is_some() || is_requested || is_long {
        Some(Step::TakeBase)
    } else if chain.last.revision == base.revision() {
        is_due.then_some(Step::Verify)
    } else {
        is_due.then_some(Step::TakeBase)
    }
}

impl Recording<'_> {
    /// A failure here does not stop the log. It ends only if an append has failed.
    pub(super) async fn maintain(&self) -> Error {
        let (mut checked, mut audit_at, mut retry) = (0, Instant::now(), FIRST_RETRY);
        loop {
            let Ok(chain) = self.chain().await else { return broken() };
            let (settings, began) = (self.shared.settings(), now());
            let outcome = match next_step(&chain, &settings, checked, began) {
                _ if audit_at <= Instant::now() => {
                    // A failed audit waits its turn, so that bases are still taken.
                    audit_at = Instant::now() + retry.min(settings.audit_interval) + POLL;
                    self.audit(&chain).await.map(|objects| {
                        let intervals = (1 + objects / OBJECTS_PER_INTERVAL).min(1000) as u32;
                        audit_at = Instant::now() + settings.audit_interval * intervals;
                    })
                }
                Some(Step::Verify) => {
                    let is_repeat = chain.bases().last().is_some_and(|it| it.verified.is_some());
                    self.verify(&chain).await.map(|()| {
                        (checked, audit_at) =
                            (if is_repeat { began } else { checked }, Instant::now());
                    })
                }
                Some(Step::TakeBase) => {
                    let taken =
                        timeout(BASE_TIMEOUT, Box::pin(self.take_base(&chain, settings))).await;
                    self.shared.source.base_pin.store(i64::MAX, Ordering::Relaxed);
                    taken.unwrap_or_else(|_| {
                        Err(Error::Unreachable("a base took over an hour".into()))
                    })
                }
                None => {
                    self.shared.pause(POLL).await;
                    continue;
                }
            };
            match outcome {
                Ok(()) => {
                    retry = FIRST_RETRY;
                    self.shared.report(|progress| progress.maintenance_failure = None);
                }
                Err(error) if self.chain().await.is_err() => return error,
                Err(error) => {
                    self.shared.report(|progress| progress.maintenance_failure = Some(error));
                    if !self.shared.pause(retry).await {
                        sleep(POLL).await;
                    }
                    retry = (retry * 2).min(LONGEST_BASE_RETRY);
                }
            }
        }
    }

    /// Stores the summary as `edit` leaves it, if that changes it.
    async fn edit(&self, edit: impl FnOnce(&mut Summary, &Chain)) -> Result<std::sync::Arc<Chain>> {
        let addition = |chain: &Chain| {
            let mut summary = chain.summary.clone();
            edit(&mut summary, chain);
            (summary != chain.summary)
                .then(|| Addition { summary: Some(summary), ..Addition::default() })
        };
        self.append(addition).await
    }

    /// `before` was stored before the base's revision is chosen, so its log ends at or below that.
    async fn take_base(&self, before: &Chain, settings: Settings) -> Result<()> {
        let source = &self.shared.source;
        let pin = |revision| source.base_pin.store(revision, Ordering::Relaxed);
        let etcd = (&*settings.connection, &*source.timeline);
        let (base, _) = base::take(&settings.store, &before.folder, etcd, pin).await?;
        source.base_pin.store(i64::MAX, Ordering::Relaxed);
        self.shared.flush(base.revision(), 0).await;
        let (first_segment, log_bytes) = (before.sequence + 1, before.last.log_bytes);
        let add = |summary: &mut Summary, chain: &Chain| {
            // The clock may have been set back.
            let time = summary.bases.iter().map(|it| it.time).fold(base.time, i64::max);
            let added_at = chain.sequence + 1;
            summary.bases.push(Base { time, first_segment, log_bytes, added_at, ..base });
            summary.request = settings.request.or(summary.request.take());
        };
        self.edit(add).await.map(drop)
    }

    async fn verify(&self, chain: &Chain) -> Result<()> {
        let (store, newest) = (self.shared.settings().store, chain.bases().len().saturating_sub(1));
        let mut findings = verify::check_base(&store, chain, newest).await?;
        findings.extend(verify::check_log(&store, chain, newest).await?);
        let verified = findings.iter().all(|it| it.base != newest).then(now);
        let record = |summary: &mut Summary, _: &Chain| {
            for (index, base) in summary.bases.iter_mut().enumerate() {
                base.fault =
                    base.fault.or(findings.iter().find(|it| it.base == index).map(|it| it.fault));
                base.verified = base.verified.or(verified.filter(|_| index == newest));
            }
        };
        self.edit(record).await?;
        self.shared.report(|progress| {
            progress.verified = progress.verified.max(verified);
            progress.damage = findings.pop().map(|it| it.error).or(progress.damage.take());
        });
        Ok(())
    }

    /// Returns how many objects the chain has. `before` was stored before the listing, which has to show all of it.
    async fn audit(&self, before: &Chain) -> Result<usize> {
        let Settings { store, retention, .. } = self.shared.settings();
        let listing = Listing::read(&store, &before.folder).await?;
        let mut surveyed = before.clone();
        if let Some(damage) = surveyed.mark_missing(&listing) {
            // Reported first, since a store that has lost objects may not take the next one.
            self.shared.report(|progress| {
                progress.chain = Some(surveyed.clone().into());
                progress.damage = Some(damage);
            });
        }
        let may_delete = || !self.shared.settings().keeps_all;
        let cutoff = now().saturating_sub_unsigned(retention.as_secs());
        let record = |summary: &mut Summary, _: &Chain| {
            summary.bases.clone_from(&surveyed.summary.bases);
            if may_delete() {
                *summary = retention::trimmed(summary, cutoff);
            }
        };
        let chain = self.edit(record).await?;

        let mut catalog = Catalog::read(&store, chain.cluster()).await?;
        if !catalog
            .chains
            .iter()
            .any(|it| it.folder == chain.folder && it.sequence >= chain.sequence)
        {
            let unreadable = catalog.unreadable.iter().find(|it| it.name == chain.name());
            let damage = unreadable.map(|it| it.error.clone());
            let damage = damage
                .unwrap_or_else(|| Error::damaged(chain.folder.path_of(&Name::Head), "is missing"));
            self.shared.report(|progress| progress.damage = Some(damage.clone()));
            *self.chain.lock().await = None;
            return Err(damage);
        }
        let all = catalog.chains.clone();
        let is_expired =
            |old: &mut Chain| may_delete() && retention::is_expired(old, &chain, &all, cutoff);
        let expired: Vec<Chain> = catalog.chains.extract_if(.., is_expired).collect();
        self.shared.report_earlier(&catalog, &chain.origin, Some(&chain.folder)).await?;
        // The chain reads back, so an earlier failure is over even if etcd is idle.
        self.shared
            .report(|progress| drop(progress.failure.take_if(|_| self.buffer.lock().bytes == 0)));
        if may_delete() {
            let garbage = retention::garbage(&chain, &listing, now());
            store.delete(garbage.iter().map(|name| chain.folder.path_of(name)).collect()).await?;
            catalog.expired.retain(|(_, origin)| retention::is_own(&chain.origin, origin));
            let expired = expired.into_iter().map(|old| (old.folder, old.origin));
            for (folder, origin) in expired.chain(catalog.expired) {
                delete_chain(&store, &folder, origin).await?;
            }
        }
        Ok(listing.0.len())
    }
}

/// The head is marked first and deleted last, so that a chain that is half deleted does not look damaged.
async fn delete_chain(store: &Store, folder: &Folder, origin: Origin) -> Result<()> {
    log::set_head(store, folder, Head { origin, state: HeadState::Expired }).await?;
    let names =
        Listing::read(store, folder).await?.0.into_keys().filter(|name| *name != Name::Head);
    store.delete(names.map(|name| folder.path_of(&name)).collect()).await?;
    store.delete(vec![folder.path_of(&Name::Head)]).await
}
