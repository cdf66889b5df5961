//! Logs, probes and metrics.

mod gauges;
mod liveness;
mod server;

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use api::{Reason, names};
use parking_lot::RwLock;
use prometheus_client::collector::Collector;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::{Metric, Registry};
use tracing_subscriber::EnvFilter;

pub use self::gauges::{Gauges, Labels};
use self::liveness::Liveness;
pub use self::server::serve;
use crate::settings::LogFormat;

type StaticLabels<const N: usize> = [(&'static str, &'static str); N];

pub struct Telemetry {
    pub liveness: Liveness,
    registry: RwLock<Registry>,
    ready: AtomicBool,
    leader: Gauge,
    reconciles: Family<StaticLabels<2>, Counter>,
    errors: Family<StaticLabels<2>, Counter>,
    durations: Family<StaticLabels<1>, Histogram>,
    panics: Family<StaticLabels<1>, Counter>,
    conflicting_objects: Family<StaticLabels<1>, Gauge>,
    watch_errors: Family<[(&'static str, String); 1], Counter>,
}

impl Telemetry {
    pub fn new() -> Self {
        fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix(names::OPERATOR);
        let all = &mut registry;
        let version = [("version", env!("CARGO_PKG_VERSION"))];
        all.register("build", "The operator's version", Info::new(version));
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.005, 2.0, 14));
        let durations = Family::new_with_constructor(histogram);
        all.register("reconcile_duration_seconds", "How long a reconcile took", durations.clone());
        Self {
            durations,
            leader: add(all, "leader", "Whether this process runs the reconcilers"),
            reconciles: add(all, "reconciles", "Reconciles, by how they ended"),
            errors: add(all, "reconcile_errors", "Reconciles that stalled or failed"),
            panics: add(all, "reconcile_panics", "Reconciles that panicked"),
            conflicting_objects: add(
                all,
                "conflicting_objects",
                "Objects whose writes all conflict",
            ),
            watch_errors: add(all, "watch_errors", "Lists and watches that failed"),
            registry: RwLock::new(registry),
            liveness: Liveness::default(),
            ready: AtomicBool::new(false),
        }
    }

    pub fn set_ready(&self, ready: bool) {
        self.ready.store(ready, Ordering::Relaxed);
    }

    pub fn set_leading(&self) {
        self.leader.set(1);
    }

    pub fn collect(&self, collector: impl Collector) {
        self.registry.write().register_collector(Box::new(collector));
    }

    /// Starts the series of a reconciled kind at zero, so that an alert sees their first rise.
    pub fn add_kind(&self, kind: &'static str) {
        self.panics(kind);
        self.conflicting_objects(kind);
    }

    pub fn panics(&self, kind: &'static str) -> Counter {
        self.panics.get_or_create(&[("kind", kind)]).clone()
    }

    pub fn conflicting_objects(&self, kind: &'static str) -> Gauge {
        self.conflicting_objects.get_or_create(&[("kind", kind)]).clone()
    }

    pub fn watch_errors(&self, kind: &str) -> Counter {
        self.watch_errors.get_or_create(&[("kind", kind.to_owned())]).clone()
    }

    pub fn count_reconcile(
        &self,
        kind: &'static str,
        outcome: &'static str,
        error: Option<Reason>,
        took: Duration,
    ) {
        self.reconciles.get_or_create(&[("kind", kind), ("outcome", outcome)]).inc();
        self.durations.get_or_create(&[("kind", kind)]).observe(took.as_secs_f64());
        if let Some(reason) = error {
            self.errors.get_or_create(&[("kind", kind), ("reason", reason.into())]).inc();
        }
    }
}

pub fn start_logging(format: LogFormat) {
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new("info,object_store=warn"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    // Fails only where the caller has a subscriber already, which then stays.
    let _ = match format {
        LogFormat::Text => {
            logs.with_target(false).with_ansi(std::io::stderr().is_terminal()).try_init()
        }
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).try_init(),
    };
}
