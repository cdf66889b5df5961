//! What other tasks can learn from a recorder, and ask of it.

use std::sync::Arc;

use tokio::time::Instant;

use super::Shared;
use crate::{Chain, Error, Window};

#[derive(Clone, Default)]
pub struct Progress {
    /// The chain that is being written, as it is stored.
    pub chain: Option<Arc<Chain>>,
    /// The windows of this store's other chains, once they have been read.
    pub earlier_windows: Option<Vec<Window>>,
    /// Why the log last stopped, until it goes on.
    pub failure: Option<Error>,
    /// When and why a chain was last given up. It stays, since the next chain soon clears `failure`.
    pub gap: Option<(Instant, Error)>,
    /// Why a base could not be taken, verified or deleted, until that works.
    pub maintenance_failure: Option<Error>,
    /// The damage that was last found.
    pub damage: Option<Error>,
    /// When the newest base was last read back and found whole.
    pub verified: Option<i64>,
}

impl Progress {
    /// All windows, the oldest first.
    pub fn windows(&self) -> Vec<Window> {
        let mut windows = self.earlier_windows.clone().unwrap_or_default();
        windows.extend(self.chain.iter().flat_map(|chain| chain.windows()));
        windows.sort_by_key(|window| window.until);
        windows
    }

    /// Whether the newest base has no known fault, and a window has begun with it.
    pub fn has_base(&self) -> bool {
        self.chain.as_ref().is_some_and(|chain| {
            let newest = chain.bases().iter().rfind(|base| chain.seconds().contains(&base.time));
            newest.is_some_and(|base| base.fault.is_none())
        })
    }

    /// Whether some time of the chain is lost to damage.
    pub fn is_damaged(&self) -> bool {
        self.chain.iter().flat_map(|chain| chain.bases()).any(|base| base.fault.is_some())
    }

    pub(super) fn differs_notably(&self, other: &Self) -> bool {
        let notable = |it: &Self| {
            let bases = it.chain.as_ref().map(|chain| chain.bases().to_vec());
            let failures = [&it.failure, &it.maintenance_failure].map(Option::is_some);
            (
                bases,
                it.has_base(),
                it.earlier_windows.clone(),
                failures,
                it.damage.clone(),
                it.verified,
            )
        };
        notable(self) != notable(other)
    }
}

#[derive(Clone)]
pub struct RecorderHandle(pub(super) Arc<Shared>);

impl RecorderHandle {
    pub fn progress(&self) -> Progress {
        self.0.progress.borrow().clone()
    }

    pub fn timeline(&self) -> &str {
        &self.0.source.timeline.id
    }

    /// The last second in which the store is known to have had all of etcd's writes.
    pub fn saved_until(&self) -> Option<i64> {
        self.0.saved_until()
    }

    /// Has the log written now, and waits until it has `revision` and `second`. The caller sets a deadline.
    pub async fn flush(&self, revision: i64, second: i64) {
        self.0.flush(revision, second).await;
    }
}

impl Shared {
    pub(super) fn saved_until(&self) -> Option<i64> {
        let chain = self.progress.borrow().chain.clone()?;
        let pending = self.clock.lock().last_within(chain.last.revision);
        pending.into_iter().chain(chain.last.last_mark).map(|mark| mark.until).max()
    }

    pub(super) async fn flush(&self, revision: i64, second: i64) {
        {
            let mut wanted = self.wanted.lock();
            *wanted = (wanted.0.max(revision), wanted.1.max(second));
        }
        self.wakeup.notify_one();
        let has_both = |chain: &Arc<Chain>| {
            chain.last.revision >= revision && *chain.seconds().end() >= second
        };
        let _ =
            self.progress.subscribe().wait_for(|it| it.chain.as_ref().is_some_and(has_both)).await;
    }
}
