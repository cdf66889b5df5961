//! One tenant's place at a scheduler.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::fading::Fading;
use super::fan_out::FanOut;
use super::load::Seen;
use super::responses::Responses;

/// A tenant whose further calls and watch responses cost this much between two reports is busy.
const BUSY_COST: u64 = 256;

/// Light calls of each kind queue apart, and so do heavy ones, so that each can pass the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Read,
    Write,
    /// A lease may expire before its grant is answered, so it waits for no write.
    Lease,
}

#[derive(Default)]
pub(super) struct Queue {
    /// Only the call that holds it waits for the window, so tenants take turns.
    pub head: tokio::sync::Mutex<()>,
    rests_until: Mutex<Option<Instant>>,
}

pub struct Queues {
    pub(super) first_call: Semaphore,
    light: [Queue; 3],
    heavy: Queue,
    /// How many of its calls hold a part of the window.
    pub(super) in_window: AtomicU64,
    pub(super) responses: Mutex<Responses>,
    pub(super) fan_out: Mutex<FanOut>,
    /// What the events of a write cost on the other replicas.
    remote_events: AtomicU32,
    /// Of all but its light first calls, and of its watch responses while they are many.
    pub(super) recent_cost: Mutex<Fading>,
    /// These three are since the last report.
    pub(super) cost: AtomicU64,
    pub(super) light_calls: AtomicU64,
    had_backlog: AtomicBool,
}

impl Default for Queues {
    fn default() -> Self {
        let (light, heavy, in_window, responses, fan_out, remote_events) = Default::default();
        let (recent_cost, cost, light_calls, had_backlog) = Default::default();
        let first_call = Semaphore::new(1);
        Self {
            first_call,
            light,
            heavy,
            in_window,
            responses,
            fan_out,
            remote_events,
            recent_cost,
            cost,
            light_calls,
            had_backlog,
        }
    }
}

impl Queues {
    pub(super) fn of(&self, kind: Kind, is_light: bool) -> &Queue {
        if is_light { &self.light[kind as usize] } else { &self.heavy }
    }

    /// What the events of its next write are expected to cost.
    pub(super) fn events(&self, now: Instant) -> u32 {
        self.fan_out.lock().cost(now) + self.remote_events.load(Ordering::Relaxed)
    }

    pub fn set_remote_events(&self, cost: u32) {
        self.remote_events.store(cost, Ordering::Relaxed);
    }

    /// A backlog that lasts counts too, since calls that are slow or held back add little cost.
    pub fn take_seen(&self, now: Instant) -> Seen {
        let has_backlog = self.in_window.load(Ordering::Relaxed) > 0
            || self.light.iter().chain([&self.heavy]).any(|it| it.head.try_lock().is_err());
        let has_lasted = self.had_backlog.swap(has_backlog, Ordering::Relaxed) && has_backlog;
        Seen {
            is_busy: self.cost.swap(0, Ordering::Relaxed) >= BUSY_COST || has_lasted,
            recent_cost: self.recent_cost.lock().at(now),
            events: self.fan_out.lock().cost(now),
            light_calls: self.light_calls.swap(0, Ordering::Relaxed),
        }
    }
}

impl Queue {
    pub fn rest(&self, end: Instant) {
        let mut rest = self.rests_until.lock();
        *rest = (*rest).max(Some(end));
    }

    pub fn rest_end(&self) -> Option<Instant> {
        self.rests_until.lock().filter(|end| *end > Instant::now())
    }
}
