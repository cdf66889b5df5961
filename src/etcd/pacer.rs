//! Spaces out changes to users and roles.
//!
//! etcd starts a login over whenever a user or role changes during its password check, so an
//! unbroken run of changes would lock out every client. Changes come in bursts, with gaps between.

use std::time::Duration;

use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, sleep_until};

const BURST: Duration = Duration::from_millis(400);
/// Room for the rest of one spoilt password check, and the whole of the next.
const GAP: Duration = Duration::from_millis(250);
/// Hashing a password takes a core of the server's.
const CONCURRENT_CHANGES: u32 = 4;

pub(super) struct Pacer {
    running: Semaphore,
    burst_start: Mutex<Instant>,
    last_change: parking_lot::Mutex<Instant>,
}

impl Default for Pacer {
    fn default() -> Self {
        Self {
            running: Semaphore::new(CONCURRENT_CHANGES as usize),
            burst_start: Mutex::new(Instant::now()),
            last_change: parking_lot::Mutex::new(Instant::now()),
        }
    }
}

impl Pacer {
    pub(super) async fn pace<T>(&self, change: impl Future<Output = T>) -> T {
        let mut burst_start = self.burst_start.lock().await;
        let idle = self.running.available_permits() == CONCURRENT_CHANGES as usize;
        if burst_start.elapsed() >= BURST || (idle && self.last_change.lock().elapsed() >= GAP) {
            let _all_done = self.running.acquire_many(CONCURRENT_CHANGES).await;
            let gap_end = *self.last_change.lock() + GAP;
            sleep_until(gap_end).await;
            *burst_start = Instant::now();
        }
        let _running = self.running.acquire().await;
        drop(burst_start);
        let outcome = change.await;
        *self.last_change.lock() = Instant::now();
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_long_run_of_changes_leaves_gaps() {
        let pacer = Pacer::default();
        let change = || {
            pacer.pace(async {
                tokio::time::sleep(Duration::from_millis(10)).await;
                Instant::now()
            })
        };
        let mut ends = futures::future::join_all((0..1000).map(|_| change())).await;
        ends.sort();
        let bursts: Vec<_> = ends.chunk_by(|a, b| *b - *a < GAP).collect();
        assert!(bursts.len() > 3);
        for burst in bursts {
            assert!(burst[burst.len() - 1] - burst[0] <= BURST + Duration::from_millis(20));
        }
    }
}
