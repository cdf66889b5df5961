//! Follows the size of etcd's database, and holds back the writes that [`Space`] does not admit.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Backend, Route};
use crate::limits::space::{Footprint, Space};
use crate::metrics::Throttle;
use crate::tenant::Activity;
use crate::wire::{Empty, StatusResponse};
use crate::{Result, errors, upstream};

/// etcd's default, for one that does not report its quota.
const DEFAULT_QUOTA: i64 = 2 << 30;
/// A size that is older than this is read again at the next write.
const MAX_AGE: Duration = Duration::from_secs(1);
const QUOTA_AGE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(100);
/// etcd commits ten times a second, and its size shows a write only then.
const COMMIT_DELAY: Duration = Duration::from_millis(150);
/// How long a write waits for a compaction to make room.
const SPACE_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Database {
    state: Mutex<State>,
    /// Held during a read of the size. It holds the quota, and when that was read.
    reading: Arc<tokio::sync::Mutex<Option<(Instant, u64)>>>,
}

#[derive(Default)]
struct State {
    space: Space,
    read_at: Option<Instant>,
    /// The parts of `space.unseen`, by about when they were written.
    writes: VecDeque<(Instant, u64)>,
}

impl Backend {
    /// Waits until the tenant may add `write` to the database.
    pub async fn claim_space(
        self: &Arc<Self>,
        activity: &Activity,
        write: Footprint,
    ) -> Result<()> {
        let began = Instant::now();
        loop {
            let (is_admitted, age, is_outdated) = {
                let (mut state, now) = (self.database.state.lock(), Instant::now());
                let mut held = activity.footprint.lock();
                let is_admitted = state.space.admits(*held, write);
                if is_admitted {
                    state.add(write.bytes, now);
                    *held = held.plus(write);
                }
                (is_admitted, state.read_at.map(|it| now - it), state.space.is_outdated())
            };
            let max_age = if is_outdated || !is_admitted { POLL } else { MAX_AGE };
            if age.is_none_or(|age| age >= max_age)
                && let Ok(mut reading) = Arc::clone(&self.database.reading).try_lock_owned()
            {
                let backend = Arc::clone(self);
                tokio::spawn(async move { backend.read_size(&mut reading).await });
            }
            match age {
                _ if is_admitted => return Ok(()),
                None => drop(self.database.reading.lock().await),
                _ if began.elapsed() > SPACE_WAIT => {
                    return Err(activity.metrics.refuse(Throttle::Space, errors::NO_SPACE));
                }
                _ => {
                    activity.metrics.delayed(Throttle::Space, POLL);
                    sleep(POLL).await;
                }
            }
        }
    }

    async fn read_size(&self, known_quota: &mut Option<(Instant, u64)>) {
        let (began, connection) = (Instant::now(), self.connection());
        let status = self.call::<StatusResponse>(Route::read(upstream::STATUS), &Empty {}).await;
        let status = status.ok().map(|(status, _)| status);
        // Some releases let only root call Status, and only from 3.6 on does it have the quota.
        let used = match &status {
            Some(status) => Some(status.db_size_in_use),
            None => connection.used_bytes().await,
        };
        let quota = match (status.map_or(0, |it| it.db_size_quota), *known_quota) {
            (quota @ 1.., _) => quota.unsigned_abs(),
            (_, Some((read_at, quota))) if read_at.elapsed() < QUOTA_AGE => quota,
            (_, known) => {
                let read = connection.quota_bytes().await.map(i64::unsigned_abs);
                let quota = read.or(known.map(|it| it.1)).unwrap_or(DEFAULT_QUOTA.unsigned_abs());
                known_quota.insert((began, quota)).1
            }
        };
        let used = used.map(i64::unsigned_abs);
        let before = self.database.state.lock().update(used, quota, began);
        // A compaction has freed history, and most of it was that of those who wrote most.
        if let Some(used) = used.filter(|used| *used < before / 100 * 99) {
            for activity in self.tenants.all().iter().filter_map(|it| it.activity_if_any()) {
                let mut held = activity.footprint.lock();
                *held = held.scaled(used as f64 / before as f64);
            }
        }
    }
}

impl State {
    fn add(&mut self, bytes: u64, now: Instant) {
        self.space.unseen += bytes;
        match self.writes.back_mut().filter(|(began, _)| now - *began < POLL / 10) {
            Some((_, sum)) => *sum += bytes,
            None => self.writes.push_back((now, bytes)),
        }
    }

    /// Returns the size from before.
    fn update(&mut self, used: Option<u64>, quota: u64, began: Instant) -> u64 {
        let before = self.space.used;
        self.writes.retain(|(written, _)| *written + COMMIT_DELAY > began);
        let unseen = self.writes.iter().map(|(_, bytes)| bytes).sum();
        (self.space, self.read_at) =
            (Space { used: used.unwrap_or(before), quota, unseen }, Some(began));
        before
    }
}
