//! The person who deals with a rollback, by doing what the conditions say.

use std::{collections::BTreeMap, slice};

use anyhow::{Result, anyhow, bail, ensure};
use rand::{RngExt, rngs::StdRng};
use serde_json::Value;
use testbed::Object;
use tokio::time::{Instant, sleep};

use super::{
    Rollback,
    incident::{PATIENCE, POLL},
};
use crate::{
    Tally,
    checks::Checks,
    environment::Environment,
    names::TEAM,
    observation::{Observation, condition, is_ready, is_steady},
};

const ACCEPT_STORE: &str = "etcdetcetc.io/accept-store";
const ACCEPT_DATA_LOSS: &str = "etcdetcetc.io/accept-data-loss";
const RECOVER_FROM: &str = "etcdetcetc.io/recover-from";

pub struct Owner<'a> {
    environment: &'a Environment,
    cluster: &'a Object,
    /// The annotation for the cluster, if the loss is accepted there first.
    for_all: Option<&'static str>,
    /// The annotations for a tenant, the preferred one first.
    for_each: &'static [&'static str],
    /// The tenants that are not yet known to be served again, with their clients' checks.
    touched: BTreeMap<String, Checks>,
    /// The annotation chosen for each tenant. Giving both would leave open which keys it ends with.
    remedies: BTreeMap<String, &'static str>,
}

impl<'a> Owner<'a> {
    pub fn new(
        environment: &'a Environment,
        rollback: Rollback,
        cluster: &'a Object,
        touched: BTreeMap<String, Checks>,
        random: &mut StdRng,
    ) -> Self {
        let for_all = match rollback {
            Rollback::Wipe => Some(ACCEPT_STORE),
            Rollback::Restore => random.random_ratio(1, 3).then_some(ACCEPT_DATA_LOSS),
        };
        let for_each: &[&str] = match random.random_ratio(2, 3) {
            true => &[RECOVER_FROM, ACCEPT_DATA_LOSS],
            false => &[ACCEPT_DATA_LOSS],
        };
        Self { environment, cluster, for_all, for_each, touched, remedies: BTreeMap::new() }
    }

    /// Returns once the cluster and each touched tenant are served again.
    pub async fn resolve(mut self) -> Result<Tally> {
        let (deadline, mut outcome) = (Instant::now() + PATIENCE, Ok(()));
        while Instant::now() < deadline {
            if let Ok(observation) = Observation::take(self.environment, None).await {
                outcome = self.act(&observation).await;
                if outcome.is_ok() {
                    let count = |key| self.remedies.values().filter(|it| **it == key).count();
                    return Ok(Tally { recoveries: count(RECOVER_FROM), ..Tally::default() });
                }
            }
            sleep(POLL).await;
        }
        let cause = outcome.err().unwrap_or_else(|| anyhow!("not every server answers"));
        Err(cause.context(format!("the rollback of {} has no way out", self.cluster.name)))
    }

    /// Passes if there is nothing left to do.
    async fn act(&mut self, observation: &Observation) -> Result<()> {
        let cluster = &observation.clusters[&self.cluster.name];
        let value = match self.for_all {
            Some(ACCEPT_STORE) => offer(cluster, ACCEPT_STORE),
            _ => cluster["status"]["timeline"]["id"].as_str(),
        };
        if let Some((key, value)) = self.for_all.zip(value) {
            let is_new = annotate(self.cluster, cluster, key, value).await?;
            ensure!(!is_new, "the loss has only just been accepted");
        }
        ensure!(is_ready(cluster), "the cluster has the status {:#}", cluster["status"]);

        let served = self.touched.extract_if(.., |name, _| is_served(name, observation));
        served.for_each(|(_, checks)| checks.rebase());
        for name in self.touched.keys() {
            let tenant = &observation.tenants[name];
            let wanted = self.remedies.get(name).map_or(self.for_each, slice::from_ref);
            let offered = wanted.iter().find_map(|key| Some((*key, offer(tenant, key)?)));
            if let Some((key, value)) = offered {
                self.remedies.insert(name.clone(), key);
                annotate(&self.environment.object("EtcdTenant", TEAM, name), tenant, key, value)
                    .await?;
            }
        }
        let waiting = self.touched.keys().next();
        waiting.map_or(Ok(()), |name| {
            bail!("{name} has the status {:#}", observation.tenants[name]["status"])
        })
    }
}

/// Whether the tenant is deleted, or is Ready by a reconcile that has seen its etcd as it is now.
fn is_served(name: &str, observation: &Observation) -> bool {
    let Some(cluster_name) = observation.cluster_name(name) else {
        return true;
    };
    let (tenant, timeline) =
        (&observation.tenants[name], &observation.clusters[cluster_name]["status"]["timeline"]);
    is_ready(tenant)
        && tenant["status"]["writesLost"] != true
        && tenant["status"]["lastSeen"]["timeline"] == timeline["id"]
        && is_steady(&observation.record_at_home(name))
}

/// The value that the Ready condition's message gives for an annotation.
fn offer<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    let message = condition(&object["status"], "Ready")["message"].as_str()?;
    let (_, rest) = message.split_once(&format!("{key}="))?;
    Some(rest.split_whitespace().next()?.trim_end_matches(|c: char| c.is_ascii_punctuation()))
}

/// Says whether `object` lacked the annotation.
async fn annotate(handle: &Object, object: &Value, key: &str, value: &str) -> Result<bool> {
    let is_new = object["metadata"]["annotations"][key] != value;
    if is_new {
        handle.annotate(key, value).await?;
        println!("Annotate {handle} with {key}={value}");
    }
    Ok(is_new)
}
