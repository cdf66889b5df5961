//! Writes a replica's metrics. A tenant has series only once it has used this replica.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;
use strum::VariantArray;

use crate::backend::Backend;
use crate::directory::Directory;
use crate::metrics::{Call, Throttle};
use crate::tenant::Activity;

type Labels<'a> = [(&'static str, &'a str)];
type Read = fn(&Backend) -> i64;
type Encode = fn(&Activity, &Labels<'_>, &mut MetricEncoder<'_>) -> fmt::Result;

const CLUSTER_METRICS: &[(&str, &str, Read)] = &[
    ("cluster_up", "Whether the replica reaches the cluster's etcd.", |it| it.is_linked().into()),
    ("cluster_pressure", "How much busy tenants are held back. It is 1 if they are not.", |it| {
        it.scheduler.pressure() as i64
    }),
];

const TENANT_METRICS: &[(&str, &str, MetricType, Encode)] = &[
    ("calls", "Calls and opened streams.", MetricType::Counter, |it, labels, to| {
        each(("call", Call::VARIANTS), &it.metrics.calls, |it| it.get() > 0, labels, to)
    }),
    (
        "failures",
        "Calls that etcd or the gateway failed.",
        MetricType::Counter,
        |it, labels, to| it.metrics.failures.encode(to.encode_family(&labels)?),
    ),
    ("call_duration_seconds", "The time to a reply.", MetricType::Histogram, |it, labels, to| {
        it.metrics.latency.encode(to.encode_family(&labels)?)
    }),
    ("received_bytes", "The size of requests.", MetricType::Counter, |it, labels, to| {
        it.metrics.received_bytes.encode(to.encode_family(&labels)?)
    }),
    ("sent_bytes", "The size of replies and events.", MetricType::Counter, |it, labels, to| {
        it.metrics.sent_bytes.encode(to.encode_family(&labels)?)
    }),
    (
        "delay_seconds",
        "The time that limits held calls back.",
        MetricType::Counter,
        |it, labels, to| {
            each(("cause", Throttle::VARIANTS), &it.metrics.delays, |it| it.get() > 0.0, labels, to)
        },
    ),
    ("refusals", "Calls that a limit refused.", MetricType::Counter, |it, labels, to| {
        each(("cause", Throttle::VARIANTS), &it.metrics.refusals, |it| it.get() > 0, labels, to)
    }),
    ("watches", "Open watches.", MetricType::Gauge, |it, labels, to| {
        ConstGauge::new(it.watches.get() as i64).encode(to.encode_family(&labels)?)
    }),
];

fn each<V: Copy + Into<&'static str>, M: EncodeMetric>(
    (label, values): (&'static str, &[V]),
    metrics: &[M],
    is_used: fn(&M) -> bool,
    labels: &Labels<'_>,
    to: &mut MetricEncoder<'_>,
) -> fmt::Result {
    for (value, metric) in values.iter().zip(metrics).filter(|(_, metric)| is_used(metric)) {
        metric.encode(to.encode_family(&[labels, &[(label, (*value).into())]].concat())?)?;
    }
    Ok(())
}

#[derive(derive_more::Debug)]
#[debug("Metrics")]
pub struct Metrics(pub Arc<Directory>);

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let backends = self.0.backends();
        for (name, help, read) in CLUSTER_METRICS {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for backend in backends.iter() {
                let labels = [("cluster", backend.name.as_str())];
                ConstGauge::new(read(backend)).encode(family.encode_family(&labels)?)?;
            }
        }
        let tenants = Vec::from_iter(backends.iter().map(|it| (&it.name, it.tenants.all())));
        for (name, help, kind, encode) in TENANT_METRICS {
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (cluster, tenant) in
                tenants.iter().flat_map(|(it, all)| all.iter().map(move |one| (it, one)))
            {
                let Some(activity) = tenant.live_gate().and(tenant.activity_if_any()) else {
                    continue;
                };
                let (namespace, name) = tenant.role.split_once('_').unwrap_or_default();
                let labels =
                    [("cluster", cluster.as_str()), ("namespace", namespace), ("name", name)];
                encode(activity, &labels, &mut family)?;
            }
        }
        Ok(())
    }
}
