//! Shares one etcd among its tenants.
//!
//! A tenant can always have one light call in flight. All other calls take turns for a window of
//! work, by their cost. While the window is in use and light calls are slower than they are without
//! it, each call counts for more, until they are quick again. Watch responses are then spread out too.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

/// The cost of the work in flight, where a small call costs 1.
const WINDOW: u32 = 256;
const BYTES_PER_COST: usize = 16 << 10;
const LIGHT_COST: u32 = 4;
/// Well below the backlog at which etcd refuses everyone.
const MAX_FIRST_CALLS: usize = 1024;
/// Under the most pressure the window holds one small call, half of the time.
const MAX_PRESSURE: f64 = 512.0;
const PRESSURE_HALF_LIFE: Duration = Duration::from_secs(5);
/// A call that overfills the window rests for at most this many times as long as it took.
const MAX_REST_FACTOR: f64 = 120.0;
const MAX_REST: Duration = Duration::from_secs(4);
/// What a call that its client gave up is taken to cost etcd, which goes on with it.
const ABANDONED_REST: Duration = Duration::from_millis(20);

/// What a watch response costs etcd beside its size.
const RESPONSE_BYTES: usize = 2 << 10;
/// etcd sends a write's events after its reply. This is about how long it takes for each unit of their cost.
const EVENT_TIME: Duration = Duration::from_micros(100);
/// The time between a tenant's small watch responses: for each level of pressure, and at most.
const RESPONSE_GAP: Duration = Duration::from_micros(20);
const MAX_RESPONSE_GAP: Duration = Duration::from_millis(1);
/// How far a tenant's watch responses may run ahead of that.
const RESPONSE_BURST: Duration = Duration::from_millis(2);
/// A tenant with this many watch responses in a period competes with light calls.
const BUSY_RESPONSES: u32 = 32;
const BUSY_PERIOD: Duration = Duration::from_millis(20);

pub fn cost_of(bytes: usize) -> u32 {
    1 + (bytes / BYTES_PER_COST).min(1 << 20) as u32
}

pub struct Scheduler {
    window: Semaphore,
    first_calls: Semaphore,
    pressure: Mutex<Pressure>,
    /// Until when watch responses count as a use of the window.
    busy_until: Mutex<Instant>,
}

/// The pace of one tenant's watch responses. Pure.
#[derive(Default)]
struct Responses {
    paid_until: Option<Instant>,
    /// The start of the present period, and the cost in it.
    period: Option<(Instant, u32)>,
    busy_at: Option<Instant>,
    /// Those since the tenant's last write. The next write is expected to cause as many.
    unpaid_bytes: usize,
}

impl Responses {
    fn unpaid_cost(&self) -> u32 {
        cost_of(self.unpaid_bytes) - 1
    }

    fn is_busy(&self, now: Instant) -> bool {
        self.busy_at.is_some_and(|at| now - at < BUSY_PERIOD)
    }

    /// Returns when the response may go, and whether the tenant is busy.
    fn add(&mut self, bytes: usize, pressure: f64, now: Instant) -> (Instant, bool) {
        let cost = cost_of(bytes);
        self.unpaid_bytes = self.unpaid_bytes.saturating_add(bytes + RESPONSE_BYTES);
        let due = self.paid_until.map_or(now, |paid| paid.max(now));
        self.paid_until = Some(due + RESPONSE_GAP.mul_f64(pressure).min(MAX_RESPONSE_GAP) * cost);
        let (began, spent) =
            self.period.filter(|(began, _)| now - *began < BUSY_PERIOD).unwrap_or((now, 0));
        self.period = Some((began, spent.saturating_add(cost)));
        if spent >= BUSY_RESPONSES {
            self.busy_at = Some(now);
        }
        (if due > now + RESPONSE_BURST { due } else { now }, self.is_busy(now))
    }
}

/// One tenant's place at a scheduler. Light reads, light writes and heavy calls queue apart, so each can pass the others.
pub struct Queues {
    first_call: Semaphore,
    /// Only the call that holds one of these waits for the window, so tenants take turns.
    heads: [tokio::sync::Mutex<()>; 3],
    rests_until: Mutex<[Option<Instant>; 3]>,
    /// The part of the window that the tenant holds.
    in_window: AtomicU64,
    responses: Mutex<Responses>,
}

impl Default for Queues {
    fn default() -> Self {
        let (heads, rests_until, in_window, responses) = Default::default();
        Self { first_call: Semaphore::new(1), heads, rests_until, in_window, responses }
    }
}

pub struct Turn<'a> {
    scheduler: &'a Scheduler,
    queues: &'a Queues,
    permits: (SemaphorePermit<'a>, Option<SemaphorePermit<'a>>),
    queue: usize,
    is_write: bool,
    /// The cost of the watch responses that it pays for.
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
        let queue = if cost > LIGHT_COST { 2 } else { usize::from(is_write) };
        let _head = queues.heads[queue].lock().await;
        at_head.await;
        let (permits, events) = loop {
            while let Some(end) = queues.rest_end(queue) {
                Box::pin(sleep_until(end)).await;
            }
            let events = if is_write { queues.responses.lock().unpaid_cost() } else { 0 };
            let (cost, pressure) = (cost + events, self.pressure.lock().at(Instant::now()));
            let weight = (f64::from(cost) * pressure).min(WINDOW.into()) as u32;
            let permits = tokio::select! {
                biased;
                own = queues.first_call.acquire(), if cost <= LIGHT_COST => {
                    (own.ok()?, Some(self.first_calls.acquire().await.ok()?))
                }
                part = self.window.acquire_many(weight) => (part.ok()?, None),
            };
            // The call that this one has waited for may have earned a rest.
            if queues.rest_end(queue).is_none() {
                break (permits, events);
            }
        };
        if is_write {
            queues.responses.lock().unpaid_bytes = 0;
        }
        if permits.1.is_none() {
            queues.in_window.fetch_add(permits.0.num_permits() as u64, Ordering::Relaxed);
        }
        let (began, was_window_in_use) = (Instant::now(), self.is_window_in_use());
        Some(Turn {
            scheduler: self,
            queues,
            permits,
            queue,
            is_write,
            events,
            began,
            was_window_in_use,
            is_finished: false,
        })
    }

    /// Spaces out a tenant's watch responses. One write can cause thousands.
    pub async fn pace_response(&self, queues: &Queues, bytes: usize) {
        let now = Instant::now();
        let pressure = self.pressure.lock().at(now);
        let (due, is_busy) = queues.responses.lock().add(bytes, pressure, now);
        if is_busy {
            *self.busy_until.lock() = now + BUSY_PERIOD;
        }
        if due > now {
            Box::pin(sleep_until(due)).await;
        }
    }

    fn is_window_in_use(&self) -> bool {
        self.window.available_permits() < WINDOW as usize
            || Instant::now() < *self.busy_until.lock()
    }
}

impl Queues {
    fn rest_end(&self, queue: usize) -> Option<Instant> {
        self.rests_until.lock()[queue].filter(|end| *end > Instant::now())
    }

    fn rest(&self, queue: usize, end: Instant) {
        let rest = &mut self.rests_until.lock()[queue];
        *rest = (*rest).max(Some(end));
    }
}

impl Turn<'_> {
    /// `cost` is what the call has turned out to cost.
    pub fn finish(mut self, cost: u32) {
        self.is_finished = true;
        let (cost, is_write) = (cost + self.events, self.is_write);
        let (now, queues) = (Instant::now(), self.queues);
        let took = now - self.began;
        let mut pressure = self.scheduler.pressure.lock();
        if self.permits.1.is_some() && cost <= LIGHT_COST {
            let is_contended = self.was_window_in_use || self.scheduler.is_window_in_use();
            // A tenant that slows itself needs no protection.
            if queues.in_window.load(Ordering::Relaxed) == 0
                && !queues.responses.lock().is_busy(now)
                && queues.heads.iter().all(|it| it.try_lock().is_ok())
            {
                pressure.observe(took, is_write, is_contended, now);
            }
        } else if let Some(rest) =
            rest_after(cost, took + EVENT_TIME * self.events, pressure.at(now))
        {
            queues.rest(self.queue, now + rest);
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.permits.1.is_none() {
            self.queues.in_window.fetch_sub(self.permits.0.num_permits() as u64, Ordering::Relaxed);
        }
        if !self.is_finished {
            self.queues.rest(self.queue, Instant::now() + ABANDONED_REST);
        }
    }
}

/// A call cannot take more than the whole window, so it makes up for the rest in time.
fn rest_after(cost: u32, took: Duration, pressure: f64) -> Option<Duration> {
    let windows = f64::from(cost.min(WINDOW)) * pressure / f64::from(WINDOW);
    (windows > 1.0).then(|| took.mul_f64((windows - 1.0).min(MAX_REST_FACTOR)).min(MAX_REST))
}

/// How many times its cost a call counts for. Pure.
struct Pressure {
    level: f64,
    set_at: Instant,
    /// In seconds, for reads and for writes: what 95% of light calls take while the window is unused.
    usual: [f64; 2],
}

impl Pressure {
    fn new(now: Instant) -> Self {
        Self { level: 1.0, set_at: now, usual: [0.002; 2] }
    }

    fn at(&self, now: Instant) -> f64 {
        (self.level * 0.5_f64.powf((now - self.set_at).div_duration_f64(PRESSURE_HALF_LIFE)))
            .max(1.0)
    }

    fn observe(&mut self, took: Duration, is_write: bool, is_contended: bool, now: Instant) {
        let (level, took) = (self.at(now), took.as_secs_f64());
        let usual = &mut self.usual[usize::from(is_write)];
        if !is_contended {
            *usual *= if took > *usual { 1.1 } else { 0.995 };
        } else if took > *usual * 1.5 {
            // If the most pressure does not help, the window is not the cause.
            *usual *= if level > MAX_PRESSURE * 0.99 { 1.002 } else { 1.0 };
            (self.level, self.set_at) = ((level * 1.3).min(MAX_PRESSURE), now);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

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

    #[test]
    fn a_storm_of_watch_responses_is_spread_out_only_under_pressure() {
        let now = Instant::now();
        let last = |count, pressure| {
            let mut responses = Responses::default();
            let (due, is_busy) =
                (0..count).map(|_| responses.add(1, pressure, now)).last().unwrap();
            ((due - now).as_millis(), is_busy)
        };
        assert_eq!(
            [last(3, MAX_PRESSURE), last(101, 1.0), last(101, MAX_PRESSURE)],
            [(0, false), (0, true), (100, true)]
        );
    }

    #[test]
    fn pressure_rises_only_while_light_calls_suffer_and_then_fades() {
        let now = Instant::now();
        let mut pressure = Pressure::new(now);
        let mut observe = |millis, is_contended| {
            (0..300).for_each(|_| {
                pressure.observe(Duration::from_millis(millis), true, is_contended, now)
            });
            pressure.at(now)
        };
        assert_eq!(
            [observe(10, false), observe(12, true), observe(90, true)],
            [1.0, 1.0, MAX_PRESSURE]
        );
        assert_eq!(pressure.at(now + PRESSURE_HALF_LIFE * 10), 1.0);
        let took = Duration::from_millis(10);
        assert_eq!(
            (rest_after(9999, took, 1.0), rest_after(9999, took, 3.0)),
            (None, Some(took * 2))
        );
    }
}
