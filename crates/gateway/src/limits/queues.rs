//! One tenant's place at a scheduler.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::fan_out::FanOut;
use super::load::Seen;
use super::responses::Responses;

/// A tenant whose further calls and watch responses cost this much between two reports is busy.
const BUSY_COST: u64 = 256;

/// Calls of each kind queue apart, so that they can pass those of the others.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    LightRead,
    LightWrite,
    Heavy,
}

#[derive(Default)]
pub(super) struct Queue {
    /// Only the call that holds it waits for the window, so tenants take turns.
    pub head: tokio::sync::Mutex<()>,
    rests_until: Mutex<Option<Instant>>,
}

pub struct Queues {
    pub(super) first_call: Semaphore,
    queues: [Queue; 3],
    /// The part of the window that the tenant holds.
    pub(super) in_window: AtomicU64,
    pub(super) responses: Mutex<Responses>,
    pub(super) fan_out: Mutex<FanOut>,
    /// These three are since the last report.
    pub(super) cost: AtomicU64,
    pub(super) quiet_calls: AtomicU64,
    had_backlog: AtomicBool,
}

impl Default for Queues {
    fn default() -> Self {
        let (queues, in_window, responses, fan_out, cost, quiet_calls, had_backlog) =
            Default::default();
        let first_call = Semaphore::new(1);
        Self { first_call, queues, in_window, responses, fan_out, cost, quiet_calls, had_backlog }
    }
}

impl Queues {
    pub(super) fn of(&self, kind: Kind) -> &Queue {
        &self.queues[kind as usize]
    }

    /// Whether it has a call beside its first one, in flight or waiting.
    pub(super) fn has_backlog(&self) -> bool {
        self.in_window.load(Ordering::Relaxed) > 0
            || self.queues.iter().any(|it| it.head.try_lock().is_err())
    }

    /// A backlog that lasts counts too, since calls that are slow or held back add little cost.
    pub fn take_seen(&self) -> Seen {
        let has_backlog = self.has_backlog();
        let has_lasted = self.had_backlog.swap(has_backlog, Ordering::Relaxed) && has_backlog;
        Seen {
            is_busy: self.cost.swap(0, Ordering::Relaxed) >= BUSY_COST || has_lasted,
            quiet_calls: self.quiet_calls.swap(0, Ordering::Relaxed),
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
