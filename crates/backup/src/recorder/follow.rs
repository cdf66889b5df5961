//! Watches etcd, and puts its changes into the buffer.

use std::time::Duration;

use etcd::Connection;
use etcd::timeline::Evidence;
use tokio::time::{Instant, sleep, timeout};

use super::Recording;
use super::buffer::SEGMENT_BYTES;
use crate::base::LeaseTtls;
use crate::format::{Entry, Fingerprint};
use crate::{Error, Result};

const RETRY: Duration = Duration::from_millis(250);
/// A watch that is behind and sends nothing for this long is opened again, perhaps on another member.
/// The time doubles with each try, since etcd takes a while to start on a long backlog.
const WATCH_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_DOUBLINGS: u32 = 4;
/// etcd reads its whole backlog for every thousand revisions that it sends. Past this, a base costs it less.
const MAX_BACKLOG: i64 = 200_000;
/// A segment ends only between revisions, so one has to fit in memory.
const MAX_REVISION_BYTES: usize = 64 << 20;
/// A client can grant a lease again under the same ID, with another TTL.
const TTL_LIFETIME: Duration = Duration::from_secs(60);

impl Recording<'_> {
    /// Outlasts an outage of etcd. It ends only if the log cannot go on.
    pub(super) async fn follow(&self) -> Error {
        let mut failures = 0;
        loop {
            let before = self.buffer.lock().revision;
            let Err(error) = self.watch(WATCH_TIMEOUT * (1 << failures)).await;
            match error {
                Error::Etcd(etcd::Error::Compacted) => {
                    return Error::Gap(
                        "etcd has compacted revisions that were not backed up yet".into(),
                    );
                }
                Error::Etcd(error) => tracing::debug!(%error, "The backup's watch has ended"),
                error => return error,
            }
            let has_advanced = self.buffer.lock().revision > before;
            failures = if has_advanced { 0 } else { (failures + 1).min(MAX_DOUBLINGS) };
            sleep(RETRY * failures.max(1)).await;
        }
    }

    async fn watch(&self, patience: Duration) -> Result<std::convert::Infallible> {
        let (connection, timeline) =
            (self.shared.settings().connection, &self.shared.source.timeline);
        let start = self.buffer.lock().revision;
        let check_backlog = |current: i64| match current - start {
            ..=MAX_BACKLOG => Ok(()),
            behind => Err(Error::Gap(format!("the log has fallen {behind} revisions behind"))),
        };
        check_backlog(connection.confirmed_revision(timeline).await?)?;
        // From the last known revision and not the next, so that the two versions of it can be compared.
        let own_channels = connection.with_own_channels()?;
        let mut history = own_channels.history(start).await?;
        // A watch stays with one process, so all that it sends is from the timeline that this confirms.
        connection.confirm(timeline).await?;

        let (mut changes, mut bytes, mut is_first) = (Vec::new(), 0, true);
        let (mut ttls, mut ttls_since) = (LeaseTtls::default(), Instant::now());
        let mut behind_since: Option<Instant> = None;
        loop {
            while self.buffer.lock().bytes >= SEGMENT_BYTES {
                self.shared.wakeup.notify_one();
                sleep(RETRY / 10).await;
            }
            let Ok(message) = timeout(RETRY * 2, history.next()).await else {
                let is_behind = timeline.reached().revision > self.buffer.lock().revision;
                behind_since = is_behind.then(|| behind_since.unwrap_or_else(Instant::now));
                // Also when the connection was replaced, since its credentials may be about to expire.
                if behind_since.is_some_and(|it| it.elapsed() >= patience)
                    || self.shared.settings().connection != connection
                {
                    return Err(etcd::Error::TimedOut.into());
                }
                continue;
            };
            behind_since = None;
            let message = message?;
            for change in message.keys.into_iter().map(Entry::from) {
                if changes
                    .last()
                    .is_some_and(|last: &Entry| last.mod_revision != change.mod_revision)
                {
                    bytes = 0;
                }
                bytes += change.weight();
                changes.push(change);
            }
            if bytes > MAX_REVISION_BYTES {
                return Err(Error::Gap(
                    "one revision changes too many keys for the log".to_owned(),
                ));
            }
            let unfinished =
                changes.last().map(|it| it.mod_revision).filter(|_| message.is_fragment);
            let count = changes.partition_point(|it| Some(it.mod_revision) != unfinished);
            if count == 0 {
                continue;
            }
            let rest = changes.split_off(count);
            let mut whole = std::mem::replace(&mut changes, rest);
            if std::mem::take(&mut is_first) {
                let known = whole.partition_point(|it| it.mod_revision <= start);
                self.compare(&connection, start, Fingerprint::of(&whole[..known])).await?;
                whole.drain(..known);
            }
            if changes.is_empty() {
                bytes = 0;
            }
            if ttls_since.elapsed() >= TTL_LIFETIME {
                (ttls, ttls_since) = (LeaseTtls::default(), Instant::now());
            }
            ttls.fill(&self.shared.settings().connection, &mut whole).await?;
            self.buffer.lock().add(whole)?;
        }
    }

    /// Fails if etcd now has other changes at `revision` than it had, which proves a rollback.
    async fn compare(
        &self,
        connection: &Connection,
        revision: i64,
        found: Option<Fingerprint>,
    ) -> Result<()> {
        let known = self.buffer.lock().fingerprint;
        if known == found {
            return Ok(());
        }
        // A compaction at this very revision may have dropped its deletes, and later ones are not affected.
        let is_whole = connection.has_revision(revision - 1).await?;
        let Some(known) = known else {
            self.buffer.lock().fingerprint = found.filter(|_| is_whole);
            return Ok(());
        };
        if !is_whole {
            let has_same_puts = known.puts == found.unwrap_or_default().puts;
            return if has_same_puts { Ok(()) } else { Err(etcd::Error::Compacted.into()) };
        }
        // Its marks are from the etcd that went back, and must not reach this log.
        *self.shared.clock.lock() = Default::default();
        self.shared.source.timeline.mark_broken(Evidence::Backup(revision));
        Err(Error::Gap("etcd has gone back in time".to_owned()))
    }
}
