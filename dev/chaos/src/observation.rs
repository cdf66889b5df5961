//! One reading of the etcds, as root, and then of the resources.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use etcd_client::GetOptions;
use futures::future::try_join_all;
use jiff::Timestamp;
use serde_json::Value;
use testbed::Access;
use tokio::time::timeout;

use crate::{
    environment::Environment,
    names::{API_VERSION, PLATFORM, TEAM, prefix},
};

pub const RECORDS: &str = "_etcdetcetc/tenants/";
pub const AREAS: &str = "_etcdetcetc/gw/";
pub const GATES: &str = "_etcdetcetc/gw/meta/gates/";
const LIMIT: Duration = Duration::from_secs(4);

/// Everything is listed by name.
pub struct Observation {
    /// When the reading began.
    pub time: Timestamp,
    pub etcds: BTreeMap<String, Contents>,
    pub clusters: BTreeMap<String, Value>,
    pub tenants: BTreeMap<String, Value>,
    pub migrations: BTreeMap<String, Value>,
}

/// The keys of one etcd, but for those that go with a lease.
pub struct Contents(BTreeMap<String, String>);

impl Observation {
    /// Fails during an outage of any etcd but that of the cluster `except`.
    pub async fn take(environment: &Environment, except: Option<&str>) -> Result<Self> {
        let list = async |kind, namespace| {
            let named = |it: Value| (it["metadata"]["name"].as_str().unwrap_or("").to_owned(), it);
            let all = environment.kube.list(API_VERSION, kind, namespace).await?;
            anyhow::Ok(all.into_iter().map(named).collect())
        };
        let read = async {
            let time = Timestamp::now();
            let mut roots = environment.roots().await?;
            roots.retain(|(cluster, _)| Some(cluster.name.as_str()) != except);
            let etcds = try_join_all(roots.iter().map(async |(cluster, root)| {
                anyhow::Ok((cluster.name.clone(), Contents::read(root).await?))
            }));
            let etcds = etcds.await?.into_iter().collect();
            let (clusters, tenants, migrations) = tokio::try_join!(
                list("EtcdCluster", PLATFORM),
                list("EtcdTenant", TEAM),
                list("EtcdTenantMigration", "")
            )?;
            Ok(Self { time, etcds, clusters, tenants, migrations })
        };
        timeout(LIMIT, read).await.context("not every server answers")?
    }

    /// The cluster that a tenant's status names, unless the tenant is going or gone.
    pub fn cluster_name(&self, tenant: &str) -> Option<&str> {
        let tenant = self.tenants.get(tenant).filter(|it| !is_terminating(it))?;
        tenant["status"]["cluster"]["name"].as_str()
    }

    /// The tenant's record in the etcd of its [`Observation::cluster_name`], or null.
    pub fn record_at_home(&self, tenant: &str) -> Value {
        let etcd = self.cluster_name(tenant).and_then(|cluster_name| self.etcds.get(cluster_name));
        etcd.map(|etcd| etcd.record(tenant)).unwrap_or_default()
    }

    /// Whether the tenant has its live keys on another etcd than that of `cluster`, or is deleted.
    pub fn has_left(&self, tenant: &str, cluster: &str) -> bool {
        let mut others = self.etcds.iter().filter(|(name, _)| *name != cluster);
        self.cluster_name(tenant).is_none() || others.any(|(_, etcd)| etcd.is_home_of(tenant))
    }
}

impl Contents {
    pub async fn read(root: &Access) -> Result<Self> {
        let all = || Some(GetOptions::new().with_all_keys());
        let reply = root.call(async |etcd| etcd.get("", all()).await).await?;
        let unleased = reply.kvs().iter().filter(|kv| kv.lease() == 0);
        let pairs = unleased.map(|kv| Ok((kv.key_str()?.to_owned(), kv.value_str()?.to_owned())));
        pairs.collect::<Result<_>>().map(Self)
    }

    /// The operator's record of a tenant, or null.
    pub fn record(&self, tenant: &str) -> Value {
        let text = self.0.get(&format!("{RECORDS}{TEAM}_{tenant}"));
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// A gateway finishes a move by itself, so its gate may be ahead of the record.
    pub fn is_home_of(&self, tenant: &str) -> bool {
        let gate = self.0.get(&format!("{GATES}{TEAM}_{tenant}"));
        match self.record(tenant)["state"].as_str() {
            Some("Incoming") => gate.is_some_and(|it| it.contains(r#""state":"Open""#)),
            state => matches!(state, Some("Active" | "Leaving" | "Fenced")),
        }
    }

    /// The UIDs of the migrations that have an unfinished copy here.
    pub fn arriving(&self) -> impl Iterator<Item = String> {
        let records = self.0.iter().filter(|(key, _)| key.starts_with(RECORDS));
        let records = records.filter_map(|(_, text)| serde_json::from_str::<Value>(text).ok());
        records.filter(|it| it["state"] == "Incoming").map(|it| it["migration"]["uid"].to_string())
    }

    /// The serial numbers of the tenant's writes that it holds.
    pub fn writes(&self, tenant: &str) -> impl Iterator<Item = u64> {
        let area = self.record(tenant)["area"]["id"].as_str().map(|id| format!("{AREAS}{id}/k/"));
        let prefix = area.unwrap_or_default() + &prefix(tenant);
        let own = self.0.iter().filter(move |(key, _)| key.starts_with(&prefix));
        own.filter_map(|(_, value)| value.parse().ok())
    }
}

/// An entry of `status.conditions`, or null.
pub fn condition<'a>(status: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

pub fn is_ready(object: &Value) -> bool {
    condition(&object["status"], "Ready")["status"] == "True" && !is_terminating(object)
}

pub fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Whether a record is that of a tenant that lives there, and is not being cut over.
pub fn is_steady(record: &Value) -> bool {
    matches!(record["state"].as_str(), Some("Active" | "Leaving"))
}
