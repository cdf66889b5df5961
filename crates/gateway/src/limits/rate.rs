//! Rates that count over all replicas. Pure: the caller passes in the time.

use std::time::Duration;

use etcd::gate::Limits;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// How much of its rate an idle tenant may use at once.
const BURST: Duration = Duration::from_millis(250);

/// A token bucket that may go into debt, so that a request above the burst can pass too.
#[derive(Default)]
pub struct Bucket {
    paid_until: Option<Instant>,
    /// What was taken since the last report.
    pub taken: u64,
}

impl Bucket {
    pub fn take(&mut self, amount: u64, rate: u64, now: Instant) {
        let cost = Duration::from_secs_f64(amount as f64 / rate.max(1) as f64);
        self.paid_until = Some(self.paid_until.map_or(now, |paid| paid.max(now)) + cost);
        self.taken += amount;
    }

    /// How long the next request has to wait.
    pub fn delay(&self, now: Instant) -> Duration {
        self.paid_until.map_or(Duration::ZERO, |paid| paid.saturating_duration_since(now + BURST))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Resource {
    Requests,
    WriteBytes,
    ReadBytes,
    Watches,
}

impl Resource {
    pub const ALL: [Self; 4] = [Self::Requests, Self::WriteBytes, Self::ReadBytes, Self::Watches];

    pub fn limit(self, limits: &Limits) -> Option<u64> {
        match self {
            Self::Requests => limits.requests_per_second,
            Self::WriteBytes => limits.write_bytes_per_second,
            Self::ReadBytes => limits.read_bytes_per_second,
            Self::Watches => limits.watches,
        }
    }
}

/// What one replica uses of each [`Resource`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage(pub [u64; 4]);

impl Usage {
    /// Drops what is too small to be worth a write to etcd.
    pub fn notable(self, limits: &Limits) -> Option<Self> {
        let notable = Resource::ALL.map(|resource| {
            let used = self.0[resource as usize];
            if resource.limit(limits).is_some_and(|limit| used >= limit / 10) { used } else { 0 }
        });
        (notable != [0; 4]).then_some(Self(notable))
    }
}

/// This replica's part of `limit`: what the others leave. It may always have an equal part of a
/// rate, which the others then give up. Open watches cannot be given up.
pub fn share(resource: Resource, limit: u64, others: &[Usage]) -> u64 {
    let used = others.iter().map(|usage| usage.0[resource as usize]).filter(|used| *used > 0);
    let left = limit.saturating_sub(used.clone().fold(0, u64::saturating_add));
    match resource {
        Resource::Watches => left,
        _ => left.max(limit / (used.count() as u64 + 1)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_keeps_its_rate_after_one_burst() {
        let (mut bucket, start) = (Bucket::default(), Instant::now());
        let mut now = start;
        for _ in 0..1000 {
            now += bucket.delay(now);
            bucket.take(1, 100, now);
        }
        assert_eq!((now - start + BURST).as_millis(), 9990);
    }

    #[test]
    fn replicas_settle_on_the_limit_by_their_demand() {
        let settle = |demand: [u64; 3]| {
            let mut used = [0; 3];
            for round in 0..30 {
                let index = round % 3;
                let others = [1, 2].map(|step| Usage([used[(index + step) % 3], 0, 0, 0]));
                used[index] = demand[index].min(share(Resource::Requests, 900, &others));
            }
            used
        };
        assert_eq!(settle([5000, 0, 0]), [900, 0, 0]);
        assert_eq!(settle([5000, 100, 0]), [800, 100, 0]);
        assert_eq!(settle([5000; 3]), [300; 3]);
        assert_eq!(share(Resource::Watches, 10, &[Usage([0, 0, 0, 8])]), 2);
    }
}
