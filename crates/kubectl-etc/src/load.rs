//! Tenants' calls each second, from two readings of the gateways' metrics.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use api::{ObjectKey, names};
use futures::future::{join_all, try_join_all};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use crate::output::plain;
use crate::session::Session;

const SAMPLE: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);

type ByTenant = BTreeMap<ObjectKey, f64>;

/// By gateway. One that cannot be read is left out.
pub async fn measure(
    session: &Session,
    gateways: BTreeSet<ObjectKey>,
) -> BTreeMap<ObjectKey, ByTenant> {
    let measure = async |gateway: ObjectKey| {
        let rates = tokio::time::timeout(TIMEOUT, rates(session, &gateway))
            .await
            .context("it does not answer")
            .flatten();
        let explain = |error: &anyhow::Error| {
            eprintln!(
                "The load through the gateway {gateway} is not known: {}",
                plain(&error.to_string())
            )
        };
        Some((gateway.clone(), rates.inspect_err(explain).ok()?))
    };
    join_all(gateways.into_iter().map(measure)).await.into_iter().flatten().collect()
}

async fn rates(session: &Session, gateway: &ObjectKey) -> Result<ByTenant> {
    let selector = format!("{}={}", names::GATEWAY_LABEL, names::label_value(&gateway.name));
    let running = ListParams::default().labels(&selector).fields("status.phase=Running");
    let pods = Api::<Pod>::namespaced(session.client.clone(), &gateway.namespace)
        .list_metadata(&running)
        .await?;
    ensure!(!pods.items.is_empty(), "it has no pod");
    let read = async || {
        let scrapes = pods.iter().map(async |pod| {
            let path = format!(
                "/api/v1/namespaces/{}/pods/{}:8080/proxy/metrics",
                gateway.namespace,
                pod.name_any()
            );
            anyhow::Ok(
                session.client.request_text(http::Request::get(path).body(Vec::new())?).await?,
            )
        });
        anyhow::Ok((Instant::now(), calls(&try_join_all(scrapes).await?.join("\n"))))
    };
    let (began, before) = read().await?;
    tokio::time::sleep(SAMPLE).await;
    let (ended, mut after) = read().await?;
    after.iter_mut().for_each(|(tenant, count)| {
        *count =
            (*count - before.get(tenant).unwrap_or(&0.0)).max(0.0) / (ended - began).as_secs_f64()
    });
    Ok(after)
}

/// The labels are Kubernetes names, which need no escaping.
fn calls(metrics: &str) -> ByTenant {
    let sample = |line: &str| {
        let (labels, value) =
            line.strip_prefix("etcdetcetc_gateway_calls_total{")?.split_once("} ")?;
        let label = |name: &str| {
            labels
                .split(',')
                .find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.trim_matches('"')))
        };
        Some((ObjectKey::new(label("namespace")?, label("name")?), value.parse::<f64>().ok()?))
    };
    let mut sums = ByTenant::new();
    metrics
        .lines()
        .filter_map(sample)
        .for_each(|(tenant, count)| *sums.entry(tenant).or_default() += count);
    sums
}
