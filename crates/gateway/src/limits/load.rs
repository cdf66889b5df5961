//! Lets a replica protect the quiet tenants of the others. Pure.
//!
//! A replica names its busy tenants, and the others answer with how often their other tenants call.
//! It then reads from etcd that often, and its scheduler treats those reads like a quiet tenant's calls.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// A tenant counts as busy for this long after it was, since each change is a write to etcd.
const BUSY_TIME: Duration = Duration::from_secs(10);
const RATE_HALF_LIFE: Duration = Duration::from_secs(2);
/// Calls that are rarer than this cannot raise the pressure.
const MIN_RATE: f64 = 0.5;
const MAX_RATE: u32 = 128;

/// What a tenant has done on this replica since it was last asked.
#[derive(Clone, Copy)]
pub struct Seen {
    pub is_busy: bool,
    /// The light calls that it made while it did nothing else.
    pub quiet_calls: u64,
}

/// What a replica tells the others. At rest it is the default, and is not sent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Load {
    /// Their roles.
    busy_tenants: BTreeSet<String>,
    /// A power of two, so that it seldom changes.
    quiet_calls_per_second: u32,
}

#[derive(Default)]
pub struct Meter {
    /// By role.
    busy_at: HashMap<String, Instant>,
    quiet_rate: f64,
}

impl Meter {
    /// Takes in what each role has done in the `elapsed` time up to `now`.
    pub fn update<'a>(
        &mut self,
        tenants: impl IntoIterator<Item = (&'a str, Seen)>,
        (elapsed, now): (Duration, Instant),
        others: &[Load],
    ) -> Load {
        let mut quiet_calls = 0;
        for (role, seen) in tenants {
            if seen.is_busy {
                self.busy_at.insert(role.to_owned(), now);
            }
            // A tenant that slows itself needs no protection.
            if !others.iter().any(|it| it.busy_tenants.contains(role)) {
                quiet_calls += seen.quiet_calls;
            }
        }
        self.busy_at.retain(|_, at| now - *at < BUSY_TIME);
        let kept = 0.5_f64.powf(elapsed.div_duration_f64(RATE_HALF_LIFE));
        let rate = quiet_calls as f64 / elapsed.as_secs_f64();
        self.quiet_rate = self.quiet_rate * kept + rate * (1.0 - kept);
        let is_asked =
            self.quiet_rate >= MIN_RATE && others.iter().any(|it| !it.busy_tenants.is_empty());
        let rounded = (self.quiet_rate as u32).min(MAX_RATE).next_power_of_two();
        Load {
            busy_tenants: self.busy_at.keys().cloned().collect(),
            quiet_calls_per_second: if is_asked { rounded } else { 0 },
        }
    }
}

impl Load {
    /// The time between the reads that this replica makes for the quiet tenants of the others, if it has to.
    pub fn read_interval(&self, others: &[Self]) -> Option<Duration> {
        let rate = others.iter().map(|it| it.quiet_calls_per_second).fold(0, u32::saturating_add);
        Duration::from_secs(1)
            .checked_div(rate.min(MAX_RATE))
            .filter(|_| !self.busy_tenants.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_are_made_only_while_one_tenant_is_busy_here_and_another_is_quiet_elsewhere() {
        let (step, mut now) = (Duration::from_millis(500), Instant::now());
        let (mut meters, mut loads) = (<[Meter; 2]>::default(), <[Load; 2]>::default());
        let mut settle = |is_busy, (role, quiet_calls)| {
            let seen = [
                ("loud", Seen { is_busy, quiet_calls: 0 }),
                (role, Seen { is_busy: false, quiet_calls }),
            ];
            for index in [0, 1].repeat(60) {
                now += step * index as u32;
                let others = [loads[1 - index].clone()];
                loads[index] = meters[index].update([seen[index]], (step, now), &others);
            }
            (loads[0].read_interval(&loads[1..]), loads.each_ref().map(|it| *it != Load::default()))
        };
        let every = |rate| Some(Duration::from_secs(1) / rate);
        assert_eq!(settle(false, ("quiet", 1000)), (None, [false, false]));
        assert_eq!(settle(true, ("quiet", 1000)), (every(MAX_RATE), [true, true]));
        assert_eq!(settle(true, ("quiet", 3)), (every(8), [true, true]));
        assert_eq!(settle(true, ("loud", 1000)), (None, [true, false]));
        assert_eq!(settle(false, ("quiet", 3)), (None, [false, false]));
    }
}
