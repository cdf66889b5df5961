//! Spaces out changes to users and roles.
//!
//! etcd starts a login over whenever a user or role changes during its password check, so an
//! unbroken run of changes would lock out every client. Changes come in bursts, with gaps between.
//! The operator's own logins use the gaps too, so that no password is checked twice. A gap ends
//! early once nobody is seen to be logging in.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::{Instant, sleep, timeout_at};

const BURST: Duration = Duration::from_millis(200);
/// Room for the rest of one spoilt password check, and the whole of the next, on a busy server.
const GAP: Duration = Duration::from_millis(600);
const LOOK_AGAIN: Duration = Duration::from_millis(40);
/// Hashing or checking a password takes a core of the server's.
const CONCURRENT_CHANGES: usize = 4;
const CONCURRENT_LOGINS: usize = 2;

pub(super) struct Pacer {
    changes: Semaphore,
    logins: Semaphore,
    /// Held by the one change that looks for the end of the gap.
    lookout: Mutex<()>,
    state: watch::Sender<State>,
}

struct State {
    burst_start: Instant,
    gap_end: Instant,
    /// How many there are in each `Stage`.
    counts: [usize; 3],
}

#[derive(Clone, Copy)]
enum Stage {
    AwaitingBurst,
    Changing,
    LoggingIn,
}

/// Counts one call in a stage until it is dropped, so that one that is cancelled holds up nobody.
struct Presence<'a>(&'a Pacer, Stage);

impl Default for Pacer {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            changes: Semaphore::new(CONCURRENT_CHANGES),
            logins: Semaphore::new(CONCURRENT_LOGINS),
            lookout: Mutex::new(()),
            state: watch::Sender::new(State { burst_start: now, gap_end: now, counts: [0; 3] }),
        }
    }
}

impl Pacer {
    /// Runs `changes` within a burst, which may run over by as long as they take.
    ///
    /// `is_quiet` says whether it is certain that no client is logging in.
    pub(super) async fn change<T, F: Future<Output = bool>>(
        &self,
        changes: impl Future<Output = T>,
        is_quiet: impl Fn() -> F,
    ) -> T {
        let _slot = self.changes.acquire().await;
        let waiting = self.enter(Stage::AwaitingBurst).await;
        let _running = tokio::select! {
            biased;
            presence = self.enter(Stage::Changing) => presence,
            never = Box::pin(self.cut_gap_short(is_quiet)) => match never {},
        };
        drop(waiting);
        changes.await
    }

    /// Runs `login` while no paced change is under way.
    pub(super) async fn log_in<T>(&self, login: impl Future<Output = T>) -> T {
        let _slot = self.logins.acquire().await;
        let _running = self.enter(Stage::LoggingIn).await;
        login.await
    }

    async fn cut_gap_short<F: Future<Output = bool>>(
        &self,
        is_quiet: impl Fn() -> F,
    ) -> Infallible {
        let (_lookout, mut news) = (self.lookout.lock().await, self.state.subscribe());
        loop {
            let _ = news.wait_for(|it| !it.has(Stage::Changing) && !it.has(Stage::LoggingIn)).await;
            if is_quiet().await {
                self.state.send_modify(|state| state.gap_end = Instant::now());
            }
            sleep(LOOK_AGAIN).await;
        }
    }

    async fn enter(&self, stage: Stage) -> Presence<'_> {
        let mut news = self.state.subscribe();
        loop {
            let now = Instant::now();
            if self.state.send_if_modified(|state| state.admit(stage, now)) {
                return Presence(self, stage);
            }
            let gap_end = self.state.borrow().gap_end;
            if now < gap_end {
                let _ = timeout_at(gap_end, news.changed()).await;
            } else {
                let _ = news.changed().await;
            }
        }
    }
}

impl State {
    fn has(&self, stage: Stage) -> bool {
        self.counts[stage as usize] > 0
    }

    fn admit(&mut self, stage: Stage, now: Instant) -> bool {
        let is_gap_over = !self.has(Stage::Changing) && now >= self.gap_end;
        let is_time_to_change = is_gap_over || now < self.burst_start + BURST;
        let is_admitted = match stage {
            Stage::AwaitingBurst => true,
            Stage::Changing => is_time_to_change && !self.has(Stage::LoggingIn),
            Stage::LoggingIn => {
                !(self.has(Stage::Changing) || is_time_to_change && self.has(Stage::AwaitingBurst))
            }
        };
        if is_admitted && is_gap_over && matches!(stage, Stage::Changing) {
            self.burst_start = now;
        }
        self.counts[stage as usize] += usize::from(is_admitted);
        is_admitted
    }
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.0.state.send_modify(|state| {
            state.counts[self.1 as usize] -= 1;
            if matches!(self.1, Stage::Changing) {
                state.gap_end = Instant::now() + GAP;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::timeout;

    use super::*;

    const CALL: Duration = Duration::from_millis(10);

    /// Says when it began and ended.
    async fn call() -> (Instant, Instant) {
        let start = Instant::now();
        sleep(CALL).await;
        (start, Instant::now())
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_run_of_changes_leaves_gaps() {
        let pacer = Pacer::default();
        let mut changes = join_all((0..1000).map(|_| pacer.change(call(), unknown))).await;
        changes.sort();
        let bursts: Vec<_> = changes.chunk_by(|a, b| b.0 - a.1 < GAP).collect();
        assert!(bursts.len() > 3);
        for burst in bursts {
            assert!(burst[burst.len() - 1].1 - burst[0].0 <= BURST + CALL);
        }
    }

    async fn unknown() -> bool {
        false
    }

    #[tokio::test(start_paused = true)]
    async fn a_gap_lasts_only_while_someone_logs_in() {
        let (pacer, start) = (Pacer::default(), Instant::now());
        let login_end = start + BURST + GAP / 2;
        let is_quiet = || async { Instant::now() >= login_end };
        let mut changes = join_all((0..1000).map(|_| pacer.change(call(), is_quiet))).await;
        changes.sort();
        let resumed = changes.windows(2).filter(|pair| pair[1].0 > pair[0].1).map(|pair| pair[1].0);
        let [resumed] = resumed.collect::<Vec<_>>()[..] else {
            panic!("there is not just one gap")
        };
        assert!((login_end..=login_end + LOOK_AGAIN).contains(&resumed));
    }

    #[tokio::test(start_paused = true)]
    async fn logins_and_changes_take_turns() {
        let pacer = Pacer::default();
        let (changes, logins) = tokio::join!(
            join_all((0..500).map(|_| pacer.change(call(), unknown))),
            join_all((0..500).map(|_| pacer.log_in(call()))),
        );
        for login in &logins {
            assert!(changes.iter().all(|change| change.1 <= login.0 || login.1 <= change.0));
        }
        assert!(logins.iter().min() < changes.iter().max());
        assert!(changes.iter().skip(250).min() < logins.iter().max());
    }

    #[tokio::test(start_paused = true)]
    async fn a_lone_tenant_does_not_wait_even_after_a_cancelled_call() {
        let pacer = Pacer::default();
        timeout(CALL / 2, pacer.log_in(call())).await.unwrap_err();
        let start = Instant::now();
        pacer.change(call(), unknown).await;
        assert_eq!(pacer.log_in(call()).await.1 - start, 2 * CALL);
    }
}
