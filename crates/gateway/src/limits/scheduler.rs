//! Shares one etcd among its tenants.
//!
//! A tenant can always have one light call in flight. All other calls take turns for a window of
//! work, by their cost. While the window is in use and light calls are slower than they are without
//! it, each call counts for more, until they are quick again. Watch responses and large messages are
//! then spread out too.

use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

use super::cost_of;
use super::pressure::{MAX_PRESSURE, Pressure};
use super::queues::{Kind, Queue, Queues};
use super::responses::BUSY_PERIOD;

/// The cost of the work in flight, where a small call costs 1.
const WINDOW: u32 = 256;
const LIGHT_COST: u32 = 4;
/// Well below the backlog at which etcd refuses everyone.
const MAX_FIRST_CALLS: usize = 1024;
/// A call that overfills the window rests for at most this many times as long as it took.
const MAX_REST_FACTOR: f64 = 120.0;
const MAX_REST: Duration = Duration::from_secs(4);
/// What a call that its client gave up is taken to cost etcd, which goes on with it.
const ABANDONED_REST: Duration = Duration::from_millis(20);
/// etcd sends a write's events after its reply. This is about how long it takes for each unit of their cost.
const EVENT_TIME: Duration = Duration::from_micros(100);
/// The cost of a write's events from which the next write waits for them. It is some hundred watchers.
const STORM_COST: u32 = 64;
/// For each unit of its cost, how long a huge reply or its events are on their way once the call has ended.
const TRANSFER_TIME: Duration = Duration::from_micros(500);
/// Under the most pressure, the pause after each part of a large message.
const MAX_PART_PAUSE: Duration = Duration::from_millis(4);

pub struct Scheduler {
    window: Semaphore,
    first_calls: Semaphore,
    pressure: Mutex<Pressure>,
    /// Until when watch responses and huge replies count as a use of the window.
    busy_until: Mutex<Instant>,
}

pub struct Turn<'a> {
    scheduler: &'a Scheduler,
    queues: &'a Queues,
    queue: &'a Queue,
    /// A part of the window, or both permits for a first call.
    permits: (SemaphorePermit<'a>, Option<SemaphorePermit<'a>>),
    is_write: bool,
    /// The cost of the watch responses that it is expected to cause.
    events: u32,
    began: Instant,
    was_window_in_use: bool,
    is_finished: bool,
}

impl Default for Scheduler {
    fn default() -> Self {
        Self {
            window: Semaphore::new(WINDOW as usize),
            first_calls: Semaphore::new(MAX_FIRST_CALLS),
            pressure: Mutex::new(Pressure::new(Instant::now())),
            busy_until: Mutex::new(Instant::now()),
        }
    }
}

impl Scheduler {
    /// `at_head` runs when the call is next in its tenant's queue.
    pub async fn admit<'a>(
        &'a self,
        queues: &'a Queues,
        (cost, is_write): (u32, bool),
        at_head: impl Future<Output = ()>,
    ) -> Option<Turn<'a>> {
        let light = if is_write { Kind::LightWrite } else { Kind::LightRead };
        let queue = queues.of(if cost > LIGHT_COST { Kind::Heavy } else { light });
        let _head = queue.head.lock().await;
        at_head.await;
        let (permits, events) = loop {
            while let Some(end) = queue.rest_end() {
                Box::pin(sleep_until(end)).await;
            }
            let events = if is_write { queues.fan_out.lock().cost(Instant::now()) } else { 0 };
            let weight = (f64::from(cost + events) * self.pressure()).min(WINDOW.into()) as u32;
            let permits = tokio::select! {
                biased;
                own = queues.first_call.acquire(), if cost + events <= LIGHT_COST => {
                    (own.ok()?, Some(self.first_calls.acquire().await.ok()?))
                }
                part = self.window.acquire_many(weight) => (part.ok()?, None),
            };
            // The call that this one has waited for may have earned a rest.
            if queue.rest_end().is_none() {
                break (permits, events);
            }
        };
        if permits.1.is_none() {
            queues.in_window.fetch_add(permits.0.num_permits() as u64, Ordering::Relaxed);
            queues.cost.fetch_add((cost + events).into(), Ordering::Relaxed);
        }
        Some(Turn {
            scheduler: self,
            queues,
            queue,
            permits,
            is_write,
            events,
            began: Instant::now(),
            was_window_in_use: self.is_window_in_use(),
            is_finished: false,
        })
    }

    /// Spaces out a tenant's watch responses. One write can cause thousands.
    ///
    /// `new_revision` is that of the response's last event, if that came after its watcher.
    pub async fn pace_response(&self, queues: &Queues, bytes: usize, new_revision: Option<i64>) {
        let (now, cost) = (Instant::now(), cost_of(bytes));
        if let Some(revision) = new_revision {
            queues.fan_out.lock().add(bytes, revision, now);
        }
        let pressure = self.pressure.lock().at(now);
        let (due, is_busy) = queues.responses.lock().add(cost, pressure, now);
        if is_busy {
            self.stay_busy(now + BUSY_PERIOD);
            queues.cost.fetch_add(cost.into(), Ordering::Relaxed);
        }
        if due > now {
            Box::pin(sleep_until(due)).await;
        }
    }

    /// How many times its cost a call counts for.
    pub fn pressure(&self) -> f64 {
        self.pressure.lock().at(Instant::now())
    }

    /// How long to pause after each part of a large message. At full speed one takes a core at both ends.
    pub fn part_pause(&self) -> Option<Duration> {
        let pause = MAX_PART_PAUSE.mul_f64(self.pressure() / MAX_PRESSURE);
        // The timer rounds a shorter one up.
        Some(pause).filter(|it| it.as_millis() > 0)
    }

    /// Lets `read` raise the pressure as a quiet tenant's light call would, if it succeeds.
    pub async fn observe(&self, read: impl Future<Output = bool>) {
        let (began, was_window_in_use) = (Instant::now(), self.is_window_in_use());
        if read.await {
            let (now, is_contended) =
                (Instant::now(), was_window_in_use || self.is_window_in_use());
            self.pressure.lock().observe(now - began, false, is_contended, now);
        }
    }

    fn stay_busy(&self, end: Instant) {
        let mut until = self.busy_until.lock();
        *until = end.max(*until);
    }

    fn is_window_in_use(&self) -> bool {
        self.window.available_permits() < WINDOW as usize
            || Instant::now() < *self.busy_until.lock()
    }
}

impl Turn<'_> {
    /// `cost` is what the call has turned out to cost.
    pub fn finish(mut self, cost: u32) {
        self.is_finished = true;
        let (Self { scheduler, queues, is_write, events, .. }, now) = (&self, Instant::now());
        let (cost, took) = (cost + events, now - self.began);
        let has_many_responses = queues.responses.lock().is_busy(now);
        if *is_write && !has_many_responses {
            queues.fan_out.lock().fade();
        }
        if cost >= WINDOW {
            scheduler.stay_busy(now + (TRANSFER_TIME * cost).min(MAX_REST));
        }
        let mut pressure = scheduler.pressure.lock();
        // Writes that outrun their events leave etcd with a backlog, which it works off in bursts.
        if *events >= STORM_COST {
            let sending = (EVENT_TIME * *events).mul_f64(pressure.at(now));
            self.queue.rest(now + sending.min(MAX_REST));
        }
        if self.permits.1.is_some() && cost <= LIGHT_COST {
            // A tenant that slows itself needs no protection.
            if !has_many_responses && !queues.has_backlog() {
                let is_contended = self.was_window_in_use || scheduler.is_window_in_use();
                pressure.observe(took, *is_write, is_contended, now);
                queues.quiet_calls.fetch_add(1, Ordering::Relaxed);
            }
        } else if let Some(rest) = rest_after(cost, took + EVENT_TIME * *events, pressure.at(now)) {
            self.queue.rest(now + rest);
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.permits.1.is_none() {
            self.queues.in_window.fetch_sub(self.permits.0.num_permits() as u64, Ordering::Relaxed);
        }
        if !self.is_finished {
            self.queue.rest(Instant::now() + ABANDONED_REST);
        }
    }
}

/// A call cannot take more than the whole window, so it makes up for the rest in time.
fn rest_after(cost: u32, took: Duration, pressure: f64) -> Option<Duration> {
    let windows = f64::from(cost.min(WINDOW)) * pressure / f64::from(WINDOW);
    (windows > 1.0).then(|| took.mul_f64((windows - 1.0).min(MAX_REST_FACTOR)).min(MAX_REST))
}

#[cfg(test)]
mod tests {
    use std::future::ready;
    use std::sync::atomic::AtomicU64;

    use futures::FutureExt;
    use futures::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_never_holds_back_a_first_call_and_two_floods_share_by_turns() {
        let scheduler = Scheduler::default();
        let tenants: [Queues; 3] = Default::default();
        let done = [0, 0].map(AtomicU64::new);
        let client = async |tenant: usize| {
            loop {
                let turn = scheduler.admit(&tenants[tenant], (32, true), ready(())).await.unwrap();
                tokio::time::sleep(Duration::from_millis(10)).await;
                turn.finish(32);
                done[tenant].fetch_add(1, Ordering::Relaxed);
            }
        };
        let floods = join_all((0..220).map(|index| client(usize::from(index >= 200))));
        let quiet = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            assert!(scheduler.admit(&tenants[2], (1, true), ready(())).now_or_never().is_some());
        };
        tokio::select! { _ = floods => {}, () = quiet => {} }
        let [many, few] = done.map(AtomicU64::into_inner);
        assert!(many + few <= 800 && few * 10 >= many * 9, "{many} and {few}");
    }

    /// Returns when each of four calls began, in whole seconds, under the most pressure.
    async fn starts_under_pressure(cost: u32, events_of_each: usize) -> Vec<u64> {
        let (scheduler, queues, began) = (Scheduler::default(), Queues::default(), Instant::now());
        let cause_events = || {
            (0..events_of_each).for_each(|_| queues.fan_out.lock().add(0, 1, Instant::now()));
        };
        let call = async |_| {
            let turn = scheduler.admit(&queues, (cost, true), ready(())).await.unwrap();
            let start = began.elapsed().as_secs();
            tokio::time::sleep(Duration::from_millis(50)).await;
            (0..30).for_each(|_| {
                scheduler.pressure.lock().observe(MAX_REST, true, true, Instant::now())
            });
            turn.finish(cost);
            cause_events();
            start
        };
        (0..30).for_each(|_| scheduler.pressure.lock().observe(MAX_REST, true, true, began));
        cause_events();
        join_all((0..4).map(call)).await
    }

    #[tokio::test(start_paused = true)]
    async fn each_huge_call_and_each_write_with_very_many_events_is_followed_by_a_rest() {
        assert_eq!(starts_under_pressure(WINDOW, 0).await, [0, 4, 8, 12]);
        assert_eq!(starts_under_pressure(1, 5000).await, [0, 4, 8, 12]);
        assert_eq!(starts_under_pressure(1, 1).await, [0; 4]);
    }

    #[tokio::test]
    async fn a_tenant_whose_further_calls_are_few_but_slow_is_busy() {
        let (scheduler, queues) = (Scheduler::default(), Queues::default());
        let admit = async || scheduler.admit(&queues, (1, false), ready(())).await.unwrap();
        let twice = || [(); 2].map(|()| queues.take_seen().is_busy);
        let _first = admit().await;
        assert_eq!(twice(), [false, false]);
        let _second = admit().await;
        assert_eq!(twice(), [false, true]);
    }

    #[test]
    fn a_call_rests_for_the_windows_that_it_could_not_take() {
        let took = Duration::from_millis(10);
        assert_eq!(
            (rest_after(9999, took, 1.0), rest_after(9999, took, 3.0)),
            (None, Some(took * 2))
        );
    }
}
