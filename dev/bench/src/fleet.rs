//! Applies many tenants, and times their way to Ready by a watch.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, ListParams, PostParams, WatchEvent, WatchParams},
};
use serde_json::{Value, json};
use testbed::{Access, Kube, Object, wait::PATIENCE};

use crate::stage::{API_VERSION, Mode, PLATFORM, TEAM};

/// How many calls the benchmarks' own clients have in flight.
pub const CONCURRENCY: usize = 16;

/// A tenant to be.
#[derive(Clone, Debug)]
pub struct Order {
    pub name: String,
    pub mode: Mode,
    /// The field of the spec that says where it goes.
    pub home: (&'static str, Value),
}

impl Order {
    pub fn new(name: String, cluster: &Object, mode: Mode) -> Self {
        Self { name, mode, home: ("clusterRef", cluster.reference()) }
    }

    /// For any cluster.
    pub fn placed(name: String, mode: Mode) -> Self {
        Self { name, mode, home: ("clusterSelector", json!({"namespace": PLATFORM})) }
    }

    /// `count` tenants, named after their cluster and their mode.
    pub fn many(count: usize, cluster: &Object, mode: Mode) -> Vec<Self> {
        let name = |number| format!("{}-{}-{number}", cluster.name, mode.name().to_lowercase());
        (0..count).map(|number| Self::new(name(number), cluster, mode)).collect()
    }

    /// The name of its role.
    pub fn role(&self) -> String {
        format!("{TEAM}_{}", self.name)
    }

    pub fn prefix(&self) -> String {
        format!("/{}/", self.role())
    }

    /// What a pod gets from mounting its outputs.
    pub async fn access(&self, kube: &Kube) -> Result<Access> {
        let name = format!("{}-etcd", self.name);
        let (secret, config_map) = (kube.secret(TEAM, &name), kube.config_map(TEAM, &name));
        Access::from_outputs(&secret.data().await?, &config_map.data().await?)
    }

    pub async fn apply(&self, kube: &Kube) -> Result<DynamicObject> {
        let manifest = serde_json::from_value(json!({
            "apiVersion": API_VERSION,
            "kind": "EtcdTenant",
            "metadata": {"name": self.name},
            "spec": {self.home.0: self.home.1, "credentialMode": self.mode.name()},
        }))?;
        Ok(tenants(kube).create(&PostParams::default(), &manifest).await?)
    }
}

pub fn tenants(kube: &Kube) -> Api<DynamicObject> {
    kube.api(API_VERSION, "EtcdTenant", TEAM)
}

/// Applies `orders` for the operator to serve, and returns the time until the last is Ready.
pub async fn provide(kube: &Kube, orders: &[Order]) -> Result<Duration> {
    time_to_ready(kube, orders, for_each(orders, async |order| order.apply(kube).await.map(drop)))
        .await
}

/// The time from the start of `work` until a watch has shown each of `orders` as Ready.
pub async fn time_to_ready(
    kube: &Kube,
    orders: &[Order],
    work: impl Future<Output = Result<()>>,
) -> Result<Duration> {
    let api = tenants(kube);
    let nothing = ListParams::default().fields("metadata.name=none");
    let mut version = api.list_metadata(&nothing).await?.metadata.resource_version;
    let mut waiting: HashSet<&str> = orders.iter().map(|order| order.name.as_str()).collect();
    let watch = async |version: &Option<String>| {
        let version = version.as_deref().context("a list has no version")?;
        anyhow::Ok(api.watch(&WatchParams::default(), version).await?.boxed())
    };
    let mut events = watch(&version).await?;
    // The watch has taken a connection, and making the next is not what is timed.
    api.list_metadata(&nothing).await?;

    let start = Instant::now();
    let all_ready = async {
        while let Some(name) = waiting.iter().next() {
            let Ok(event) = tokio::time::timeout(PATIENCE * 5, events.try_next()).await else {
                let tenant = kube.object(API_VERSION, "EtcdTenant", TEAM, name);
                return tenant.explain(Err(anyhow::anyhow!("it is not Ready"))).await;
            };
            match event? {
                Some(WatchEvent::Modified(tenant)) => {
                    if is_ready(&tenant) {
                        waiting.remove(tenant.name_any().as_str());
                    }
                    version = tenant.resource_version();
                }
                Some(WatchEvent::Error(status)) => anyhow::bail!("the watch failed: {status}"),
                Some(_) => {}
                None => events = watch(&version).await?,
            }
        }
        Ok(start.elapsed())
    };
    Ok(tokio::try_join!(all_ready, work)?.0)
}

pub async fn for_each<T>(
    items: impl IntoIterator<Item = T>,
    work: impl AsyncFn(T) -> Result<()>,
) -> Result<()> {
    stream::iter(items).map(Ok).try_for_each_concurrent(CONCURRENCY, |item| work(item)).await
}

fn is_ready(tenant: &DynamicObject) -> bool {
    let mut conditions = tenant.data["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
