//! What a replica counts of each tenant's calls.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use strum::{EnumCount, IntoStaticStr, VariantArray};
use tonic::{Code, Status};

use crate::errors::Known;

const BUCKETS: [f64; 7] = [0.001, 0.004, 0.016, 0.064, 0.256, 1.0, 4.0];

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, VariantArray, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Call {
    Range,
    Put,
    Delete,
    Txn,
    Watch,
    Lease,
    Lock,
    Other,
}

/// Why a call was delayed or refused.
#[derive(Clone, Copy, Debug, EnumCount, VariantArray, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Throttle {
    Rate,
    Queue,
    Quota,
    Space,
    Watches,
    Leases,
}

pub struct TenantMetrics {
    pub calls: [Counter; Call::COUNT],
    pub failures: Counter,
    pub latency: Histogram,
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
    pub delays: [Counter<f64, AtomicU64>; Throttle::COUNT],
    pub refusals: [Counter; Throttle::COUNT],
}

impl Default for TenantMetrics {
    fn default() -> Self {
        let (calls, failures, received_bytes, sent_bytes, delays, refusals) = Default::default();
        let latency = Histogram::new(BUCKETS);
        Self { calls, failures, latency, received_bytes, sent_bytes, delays, refusals }
    }
}

impl TenantMetrics {
    /// `took` is left out for a call that waits on purpose.
    pub fn called(&self, call: Call, took: Option<Duration>, failure: Option<&Status>) {
        self.calls[call as usize].inc();
        took.into_iter().for_each(|took| self.latency.observe(took.as_secs_f64()));
        if failure.is_some_and(|it| matches!(it.code(), Code::Unavailable | Code::Internal)) {
            self.failures.inc();
        }
    }

    pub fn delayed(&self, cause: Throttle, delay: Duration) {
        self.delays[cause as usize].inc_by(delay.as_secs_f64());
    }

    pub fn refuse(&self, cause: Throttle, error: Known) -> Status {
        self.refusals[cause as usize].inc();
        error.into()
    }
}
