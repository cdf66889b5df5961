//! The pace of one tenant's watch responses. Pure.

use std::time::Duration;

use tokio::time::Instant;

/// The time between small responses, with no pressure.
const RESPONSE_GAP: Duration = Duration::from_micros(20);
/// More would leave watchers behind in etcd, where they cost more.
const MAX_SLOWDOWN: f64 = 10.0;
/// How far responses may run ahead of that.
const RESPONSE_BURST: Duration = Duration::from_millis(2);
/// A tenant with this many responses in a period competes with light calls.
const BUSY_RESPONSES: u32 = 32;
pub const BUSY_PERIOD: Duration = Duration::from_millis(20);

/// How many times as long responses take under `pressure`.
pub fn slowdown(pressure: f64) -> f64 {
    pressure.min(MAX_SLOWDOWN)
}

#[derive(Default)]
pub struct Responses {
    paid_until: Option<Instant>,
    /// The start of the present period, and the cost in it.
    period: Option<(Instant, u32)>,
    busy_at: Option<Instant>,
}

impl Responses {
    pub fn is_busy(&self, now: Instant) -> bool {
        self.busy_at.is_some_and(|at| now - at < BUSY_PERIOD)
    }

    /// Returns when the response may go, and whether the tenant is busy.
    pub fn add(&mut self, cost: u32, pressure: f64, now: Instant) -> (Instant, bool) {
        let due = self.paid_until.map_or(now, |paid| paid.max(now));
        self.paid_until = Some(due + RESPONSE_GAP.mul_f64(slowdown(pressure)) * cost);
        let (began, spent) =
            self.period.filter(|(began, _)| now - *began < BUSY_PERIOD).unwrap_or((now, 0));
        self.period = Some((began, spent.saturating_add(cost)));
        if spent >= BUSY_RESPONSES {
            self.busy_at = Some(now);
        }
        (if due > now + RESPONSE_BURST { due } else { now }, self.is_busy(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::pressure::MAX_PRESSURE;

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
            [(0, false), (0, true), (20, true)]
        );
    }
}
