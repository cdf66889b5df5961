//! A figure that halves in a fixed time. Pure.

use std::time::Duration;

use tokio::time::Instant;

/// Longer than a call's longest rest, so that a flood that is held back is not forgotten.
const HALF_LIFE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default)]
pub struct Fading(Option<(f64, Instant)>);

impl Fading {
    pub fn at(self, now: Instant) -> f64 {
        self.0.map_or(0.0, |(value, set_at)| {
            value * (-(now - set_at).div_duration_f64(HALF_LIFE)).exp2()
        })
    }

    /// Returns the new value.
    pub fn update(&mut self, now: Instant, change: impl FnOnce(f64) -> f64) -> f64 {
        self.0.insert((change(self.at(now)), now)).0
    }
}
