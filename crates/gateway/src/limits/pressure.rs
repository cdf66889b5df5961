//! Learns how long light calls usually take, and rises while other work slows them. Pure.

use std::time::Duration;

use tokio::time::Instant;

use super::fading::Fading;

/// Under the most pressure the window holds one small call, half of the time.
pub const MAX_PRESSURE: f64 = 512.0;
/// A call is slow if it takes this many times as long as usual.
const SLOW: f64 = 1.5;
/// What a slow call multiplies the pressure by.
const STEP: f64 = 1.3;
/// The share of slow calls that other work may add, and the most that is put up with in all.
const ADDED_SHARE: f64 = 0.003;
const MAX_SHARE: f64 = 0.05;

/// How many times its cost a busy tenant's call counts for.
pub struct Pressure {
    level: Fading,
    /// In seconds, for reads and for writes: what 95% of light calls take while the window is unused.
    usual: [f64; 2],
    /// The share of those calls that are slow all the same.
    slow_share: f64,
}

impl Default for Pressure {
    fn default() -> Self {
        Self { level: Fading::default(), usual: [0.002; 2], slow_share: 0.0 }
    }
}

impl Pressure {
    pub fn at(&self, now: Instant) -> f64 {
        self.level.at(now).max(1.0)
    }

    pub fn observe(&mut self, took: Duration, is_write: bool, is_contended: bool, now: Instant) {
        let (level, took) = (self.at(now), took.as_secs_f64());
        let usual = &mut self.usual[usize::from(is_write)];
        let is_slow = took > *usual * SLOW;
        if !is_contended {
            *usual *= if took > *usual { 1.1 } else { 0.995 };
            self.slow_share += (f64::from(u8::from(is_slow)) - self.slow_share) / 1000.0;
        } else if is_slow {
            let raised = level * STEP;
            // If the most pressure does not help, the window is not the cause. The longer ago the last
            // slow call was, the more this one counts.
            if raised > MAX_PRESSURE {
                *usual *= 1.002 + 0.2 * (1.0 - level / MAX_PRESSURE);
            }
            self.level.update(now, |_| raised.min(MAX_PRESSURE));
        } else {
            // So the pressure holds steady where this share of calls is slow, however many there are.
            let share = (self.slow_share * 1.5 + ADDED_SHARE).min(MAX_SHARE);
            self.level.update(now, |level| level / STEP.powf(share / (1.0 - share)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pressure_rises_only_while_light_calls_suffer_and_then_fades() {
        let (mut pressure, now) = (Pressure::default(), Instant::now());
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
        assert_eq!(pressure.at(now + Duration::from_secs(50)), 1.0);
    }

    /// The pressure after three minutes of calls. `call` gives the milliseconds of each, and whether it is contended.
    fn after(per_second: u32, call: impl Fn(u32) -> (u64, bool)) -> f64 {
        let (mut pressure, mut now) = (Pressure::default(), Instant::now());
        for (millis, is_contended) in (0..180 * per_second).map(call) {
            now += Duration::from_secs(1) / per_second;
            pressure.observe(Duration::from_millis(millis), false, is_contended, now);
        }
        pressure.at(now)
    }

    #[test]
    fn slowness_that_other_work_does_not_cause_leaves_no_pressure() {
        let long_tail = |index| (if index % 101 == 0 { 20 } else { 2 }, index % 5 == 0);
        assert!(after(1000, long_tail) < 2.0);
        for per_second in [2, 8, 128] {
            assert_eq!(after(per_second, |_| (6, true)), 1.0, "{per_second} calls a second");
        }
        let caused = |index| (if index % 100 == 0 { 20 } else { 2 }, index % 5 == 0);
        assert!(after(1000, caused) > 100.0);
    }
}
