//! Lets a replica protect the quiet tenants of the others. Pure.
//!
//! A busy replica says so, and the others answer with how often their quiet tenants call. It then
//! reads from etcd that often, and its scheduler treats those reads like a quiet tenant's calls.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::scheduler::Seen;

/// It outlasts the longest rest of a call, so that a flood that is held back still counts.
const BUSY_TIME: Duration = Duration::from_secs(10);
const RATE_HALF_LIFE: Duration = Duration::from_secs(2);
/// Calls that are rarer than this cannot raise the pressure.
const MIN_RATE: f64 = 0.5;
const MAX_RATE: u32 = 128;

/// What a replica tells the others. At rest it is the default, and is not sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Load {
    pub is_busy: bool,
    /// A power of two, since each change is a write to etcd.
    pub quiet_calls_per_second: u32,
}

#[derive(Default)]
pub struct Meter {
    busy_at: Option<Instant>,
    quiet_rate: f64,
}

impl Meter {
    /// Takes in what the scheduler has seen in the `elapsed` time up to `now`.
    pub fn update(
        &mut self,
        seen: Seen,
        (elapsed, now): (Duration, Instant),
        others: &[Load],
    ) -> Load {
        let kept = 0.5_f64.powf(elapsed.div_duration_f64(RATE_HALF_LIFE));
        let rate = seen.quiet_calls as f64 / elapsed.as_secs_f64();
        self.quiet_rate = self.quiet_rate * kept + rate * (1.0 - kept);
        self.busy_at = seen.is_busy.then_some(now).or(self.busy_at);
        let is_asked = self.quiet_rate >= MIN_RATE && others.iter().any(|it| it.is_busy);
        let rounded = (self.quiet_rate as u32).min(MAX_RATE).next_power_of_two();
        Load {
            is_busy: self.busy_at.is_some_and(|at| now - at < BUSY_TIME),
            quiet_calls_per_second: if is_asked { rounded } else { 0 },
        }
    }
}

/// The time between the reads that a replica makes for the quiet tenants of the others, if it has to.
pub fn read_interval(own: Load, others: &[Load]) -> Option<Duration> {
    let rate = others.iter().map(|it| it.quiet_calls_per_second).fold(0, u32::saturating_add);
    Duration::from_secs(1).checked_div(rate.min(MAX_RATE)).filter(|_| own.is_busy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_are_made_only_while_one_replica_is_busy_and_another_has_quiet_calls() {
        let (step, mut now) = (Duration::from_millis(500), Instant::now());
        let (mut meters, mut loads) = (<[Meter; 2]>::default(), [Load::default(); 2]);
        let mut settle = |is_busy, quiet_calls| {
            let seen = [Seen { is_busy, quiet_calls: 0 }, Seen { is_busy: false, quiet_calls }];
            for index in [0, 1].repeat(40) {
                now += step * index as u32;
                loads[index] = meters[index].update(seen[index], (step, now), &[loads[1 - index]]);
            }
            (read_interval(loads[0], &loads[1..]), loads.map(|it| it != Load::default()))
        };
        let every = |rate| Some(Duration::from_secs(1) / rate);
        assert_eq!(settle(false, 1000), (None, [false, false]));
        assert_eq!(settle(true, 1000), (every(MAX_RATE), [true, true]));
        assert_eq!(settle(true, 3), (every(8), [true, true]));
        assert_eq!(settle(true, 0), (None, [true, false]));
        assert_eq!(settle(false, 3), (None, [false, false]));
    }
}
