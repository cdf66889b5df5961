//! Shares one etcd among its tenants.
//!
//! A tenant's first light call in flight goes at once. All other calls take turns for a window of
//! work, by their cost. While the window is in use and the quiet tenants' light calls are slower than
//! they are without it, each call of a busy tenant counts for more, until they are quick again. Its
//! watch responses and large messages are then spread out too.

use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

use super::fading::Fading;
use super::pressure::{MAX_PRESSURE, Pressure};
use super::queues::{Kind, Queue, Queues};
use super::responses::{BUSY_PERIOD, slowdown};
use super::{cost_of, is_quiet};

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
    /// The recent cost of the busiest tenant.
    busiest: Mutex<Fading>,
    /// Until when watch responses and huge replies count as a use of the window.
    busy_until: Mutex<Instant>,
}

pub struct Turn<'a> {
    scheduler: &'a Scheduler,
    queues: &'a Queues,
    queue: &'a Queue,
    /// A part of the window, or both permits for a first call.
    permits: (SemaphorePermit<'a>, Option<SemaphorePermit<'a>>),
    kind: Kind,
    /// What it is expected to cost, and the part of that for the watch responses that it causes.
    cost: u32,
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
            pressure: Mutex::default(),
            busiest: Mutex::default(),
            busy_until: Mutex::new(Instant::now()),
        }
    }
}

impl Scheduler {
    /// `at_head` runs when the call is next in its tenant's queue.
    pub async fn admit<'a>(
        &'a self,
        queues: &'a Queues,
        (cost, kind): (u32, Kind),
        at_head: impl Future<Output = ()>,
    ) -> Option<Turn<'a>> {
        let queue = queues.of(kind, cost <= LIGHT_COST);
        let _head = queue.head.lock().await;
        at_head.await;
        let (permits, cost, events) = loop {
            while let Some(end) = queue.rest_end() {
                Box::pin(sleep_until(end)).await;
            }
            let now = Instant::now();
            let events = if kind == Kind::Write { queues.events(now) } else { 0 };
            let cost = cost + events;
            let weight = (f64::from(cost) * self.pressure_on(queues, now)).min(WINDOW.into());
            let permits = tokio::select! {
                biased;
                own = queues.first_call.acquire(), if cost <= LIGHT_COST => {
                    (own.ok()?, Some(self.first_calls.acquire().await.ok()?))
                }
                part = self.window.acquire_many(weight as u32) => (part.ok()?, None),
            };
            // The call that this one has waited for may have earned a rest.
            if queue.rest_end().is_none() {
                break (permits, cost, events);
            }
        };
        let began = Instant::now();
        if permits.1.is_none() {
            queues.in_window.fetch_add(1, Ordering::Relaxed);
            self.charge(queues, cost, began);
        }
        Some(Turn {
            scheduler: self,
            queues,
            queue,
            permits,
            kind,
            cost,
            events,
            began,
            was_window_in_use: self.is_window_in_use(began),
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
        let pressure = self.pressure_on(queues, now);
        let (due, is_busy) = queues.responses.lock().add(cost, pressure, now);
        if is_busy {
            self.stay_busy(now + BUSY_PERIOD);
            self.charge(queues, cost, now);
        }
        if due > now {
            Box::pin(sleep_until(due)).await;
        }
    }

    /// How many times its cost a busy tenant's call counts for.
    pub fn pressure(&self) -> f64 {
        self.pressure.lock().at(Instant::now())
    }

    /// How long to pause after each part of a large message. At full speed one takes a core at both ends.
    pub fn part_pause(&self, queues: &Queues) -> Option<Duration> {
        let pause = MAX_PART_PAUSE.mul_f64(self.pressure_on(queues, Instant::now()) / MAX_PRESSURE);
        // The timer rounds a shorter one up.
        Some(pause).filter(|it| it.as_millis() > 0)
    }

    /// Lets `read` raise the pressure as a quiet tenant's light call would, if it succeeds.
    pub async fn observe(&self, read: impl Future<Output = bool>) {
        let began = Instant::now();
        let was_window_in_use = self.is_window_in_use(began);
        if read.await {
            let now = Instant::now();
            let is_contended = was_window_in_use || self.is_window_in_use(now);
            self.pressure.lock().observe(now - began, false, is_contended, now);
        }
    }

    fn charge(&self, queues: &Queues, cost: u32, now: Instant) {
        queues.cost.fetch_add(cost.into(), Ordering::Relaxed);
        let recent = queues.recent_cost.lock().update(now, |it| it + f64::from(cost));
        self.busiest.lock().update(now, |it| it.max(recent));
    }

    fn is_quiet(&self, queues: &Queues, now: Instant) -> bool {
        is_quiet(queues.recent_cost.lock().at(now), self.busiest.lock().at(now))
    }

    fn pressure_on(&self, queues: &Queues, now: Instant) -> f64 {
        let pressure = self.pressure.lock().at(now);
        if pressure > 1.0 && self.is_quiet(queues, now) { 1.0 } else { pressure }
    }

    fn stay_busy(&self, end: Instant) {
        let mut until = self.busy_until.lock();
        *until = end.max(*until);
    }

    fn is_window_in_use(&self, now: Instant) -> bool {
        self.window.available_permits() < WINDOW as usize || now < *self.busy_until.lock()
    }
}

impl Turn<'_> {
    /// `cost` is what the call has turned out to cost.
    pub fn finish(mut self, cost: u32) {
        self.is_finished = true;
        let (scheduler, queues, now) = (self.scheduler, self.queues, Instant::now());
        let cost = cost + self.events;
        if self.kind == Kind::Write && !queues.responses.lock().is_busy(now) {
            queues.fan_out.lock().fade();
        }
        if self.permits.1.is_some() && cost <= LIGHT_COST {
            queues.light_calls.fetch_add(1, Ordering::Relaxed);
            let is_contended = self.was_window_in_use || scheduler.is_window_in_use(now);
            // A tenant that slows itself needs no protection.
            if !is_contended || scheduler.is_quiet(queues, now) {
                let (took, is_write) = (now - self.began, self.kind != Kind::Read);
                scheduler.pressure.lock().observe(took, is_write, is_contended, now);
            }
            return;
        }
        if cost > self.cost {
            scheduler.charge(queues, cost - self.cost, now);
        }
        if cost >= WINDOW {
            scheduler.stay_busy(now + (TRANSFER_TIME * cost).min(MAX_REST));
        }
        self.rest(cost, now);
    }

    fn rest(&self, cost: u32, now: Instant) {
        let pressure = self.scheduler.pressure_on(self.queues, now);
        let sending = EVENT_TIME * self.events;
        // Writes that outrun their events leave etcd with a backlog, which it works off in bursts.
        let storm = (self.events >= STORM_COST).then(|| sending.mul_f64(slowdown(pressure)));
        if let Some(rest) = rest_after(cost, now - self.began + sending, pressure).max(storm) {
            self.queue.rest(now + rest.min(MAX_REST));
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let is_in_window = self.permits.1.is_none();
        if is_in_window {
            self.queues.in_window.fetch_sub(1, Ordering::Relaxed);
        }
        if !self.is_finished {
            self.queue.rest(Instant::now() + ABANDONED_REST);
            if is_in_window {
                self.rest(self.cost, Instant::now());
            }
        }
    }
}

/// A call cannot take more than the whole window, so it makes up for the rest in time.
fn rest_after(cost: u32, took: Duration, pressure: f64) -> Option<Duration> {
    let windows = f64::from(cost.min(WINDOW)) * pressure / f64::from(WINDOW);
    (windows > 1.0).then(|| took.mul_f64((windows - 1.0).min(MAX_REST_FACTOR)))
}

#[cfg(test)]
mod tests;
