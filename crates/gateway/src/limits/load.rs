//! Lets a replica protect the quiet tenants of the others. Pure.
//!
//! A replica names its busy tenants, and the others answer with how often their quiet ones call.
//! It then reads from etcd that often, and its scheduler treats those reads like a quiet tenant's calls.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::is_quiet;

/// A tenant counts as busy for this long after it was, since each change is a write to etcd.
const BUSY_TIME: Duration = Duration::from_secs(10);
const RATE_HALF_LIFE: Duration = Duration::from_secs(2);
/// Calls that are rarer than this cannot raise the pressure.
const MIN_RATE: f64 = 0.5;
const MAX_RATE: u32 = 128;
/// A report cannot claim that a write's events cost more.
const MAX_EVENTS: u32 = 1 << 20;

/// What a tenant has done on this replica.
#[derive(Clone, Copy)]
pub struct Seen {
    pub recent_cost: f64,
    /// What the events of one of its writes cost.
    pub events: u32,
    /// These two are since it was last asked.
    pub is_busy: bool,
    pub light_calls: u64,
}

/// What a replica tells the others. At rest it is the default, and is not sent.
/// Its figures are rounded down to powers of two, so that it seldom changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Load {
    /// By role.
    busy_tenants: BTreeMap<String, Busy>,
    quiet_calls_per_second: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Busy {
    cost: u32,
    events: u32,
}

fn rounded(figure: u32) -> u32 {
    figure.checked_ilog2().map_or(0, |power| 1 << power)
}

fn reports_of<'a>(role: &'a str, others: &'a [Load]) -> impl Iterator<Item = &'a Busy> {
    others.iter().filter_map(move |it| it.busy_tenants.get(role))
}

/// What the events of a write by `role` cost on the other replicas.
pub fn remote_events(role: &str, others: &[Load]) -> u32 {
    reports_of(role, others).map(|it| it.events).fold(0, u32::saturating_add).min(MAX_EVENTS)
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
        self.busy_at.retain(|_, at| now - *at < BUSY_TIME);
        let busiest = others.iter().flat_map(|it| it.busy_tenants.values()).map(|it| it.cost).max();
        let (mut busy_tenants, mut quiet_calls) = (BTreeMap::new(), 0);
        for (role, seen) in tenants {
            if seen.is_busy {
                self.busy_at.insert(role.to_owned(), now);
            }
            if self.busy_at.contains_key(role) {
                let [cost, events] = [seen.recent_cost as u32, seen.events].map(rounded);
                busy_tenants.insert(role.to_owned(), Busy { cost, events });
            }
            let elsewhere: f64 = reports_of(role, others).map(|it| f64::from(it.cost)).sum();
            if busiest.is_none_or(|cost| is_quiet(seen.recent_cost + elsewhere, cost.into())) {
                quiet_calls += seen.light_calls;
            }
        }
        let kept = 0.5_f64.powf(elapsed.div_duration_f64(RATE_HALF_LIFE));
        let rate = quiet_calls as f64 / elapsed.as_secs_f64();
        self.quiet_rate = self.quiet_rate * kept + rate * (1.0 - kept);
        let is_asked = self.quiet_rate >= MIN_RATE && busiest.is_some();
        let rate = rounded((self.quiet_rate as u32).clamp(1, MAX_RATE));
        Load { busy_tenants, quiet_calls_per_second: if is_asked { rate } else { 0 } }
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
        let mut settle = |is_busy, (role, light_calls, recent_cost)| {
            let loud = Seen { is_busy, recent_cost: 5000.0, events: 100, light_calls: 0 };
            let other = Seen { is_busy: recent_cost > 0.0, recent_cost, events: 0, light_calls };
            for index in [0, 1].repeat(60) {
                now += step * index as u32;
                let (seen, others) = ([("loud", loud), (role, other)], [loads[1 - index].clone()]);
                loads[index] = meters[index].update([seen[index]], (step, now), &others);
            }
            assert_eq!(remote_events("loud", &loads[..1]), if is_busy { 64 } else { 0 });
            (loads[0].read_interval(&loads[1..]), loads.each_ref().map(|it| *it != Load::default()))
        };
        let every = |rate| Some(Duration::from_secs(1) / rate);
        assert_eq!(settle(false, ("quiet", 1000, 0.0)), (None, [false, false]));
        assert_eq!(settle(true, ("quiet", 1000, 0.0)), (every(MAX_RATE), [true, true]));
        assert_eq!(settle(true, ("overlapping", 3, 500.0)), (every(4), [true, true]));
        assert_eq!(settle(true, ("as loud", 1000, 4000.0)), (None, [true, true]));
        assert_eq!(settle(true, ("loud", 1000, 0.0)), (None, [true, false]));
        assert_eq!(settle(false, ("quiet", 3, 0.0)), (None, [false, false]));
    }
}
