//! Learns how long light calls usually take, and rises while other work slows them. Pure.

use std::time::Duration;

use tokio::time::Instant;

/// Under the most pressure the window holds one small call, half of the time.
pub const MAX_PRESSURE: f64 = 512.0;
const PRESSURE_HALF_LIFE: Duration = Duration::from_secs(5);

/// How many times its cost a call counts for.
pub struct Pressure {
    level: f64,
    set_at: Instant,
    /// In seconds, for reads and for writes: what 95% of light calls take while the window is unused.
    usual: [f64; 2],
}

impl Pressure {
    pub fn new(now: Instant) -> Self {
        Self { level: 1.0, set_at: now, usual: [0.002; 2] }
    }

    pub fn at(&self, now: Instant) -> f64 {
        (self.level * 0.5_f64.powf((now - self.set_at).div_duration_f64(PRESSURE_HALF_LIFE)))
            .max(1.0)
    }

    pub fn observe(&mut self, took: Duration, is_write: bool, is_contended: bool, now: Instant) {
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
    use super::*;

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
    }
}
