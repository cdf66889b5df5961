//! The audit that only scaling down costs the managed cluster a member or a claim.
//!
//! No fault damages a member's data, whatever its sidecar prints.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use rand::{RngExt, rngs::StdRng};
use serde_json::{Value, json};

use crate::{
    environment::Environment,
    names::{API_VERSION, PLATFORM},
    observation::{condition, is_terminating},
};

const KINDS: [(&str, &str); 2] = [(API_VERSION, "EtcdMember"), ("v1", "PersistentVolumeClaim")];

pub struct Membership<'a> {
    environment: &'a Environment,
    /// For each of [`KINDS`].
    parts: [Parts; 2],
}

#[derive(Default)]
struct Parts {
    names: BTreeSet<String>,
    /// How many may go, by the scaling since the cluster was last at rest.
    may_go: u64,
}

impl<'a> Membership<'a> {
    pub fn new(environment: &'a Environment) -> Self {
        Self { environment, parts: Default::default() }
    }

    pub async fn scale(&mut self, random: &mut StdRng) -> Result<Option<String>> {
        let Some(cluster) = &self.environment.managed else {
            return Ok(None);
        };
        let replicas = random.random_range(1..=4);
        let before = cluster.field("/spec/managed/replicas").await?.as_u64();
        let fewer = before.context("no replicas")?.saturating_sub(replicas);
        self.parts.iter_mut().for_each(|parts| parts.may_go += fewer);
        cluster.patch_spec(json!({"managed": {"replicas": replicas}})).await?;
        Ok(Some(format!("scale {} to {replicas}", cluster.name)))
    }

    /// While the API server is away, the next call makes up for this one.
    pub async fn check(&mut self) -> Result<()> {
        let Some(cluster) = &self.environment.managed else {
            return Ok(());
        };
        let Ok(cluster) = cluster.get().await else {
            return Ok(());
        };
        let progressing = condition(&cluster["status"], "Progressing");
        let is_settled = progressing["reason"] == "Settled"
            && progressing["observedGeneration"] == cluster["metadata"]["generation"];
        for ((version, kind), parts) in KINDS.iter().zip(&mut self.parts) {
            let Ok(found) = self.environment.kube.list(version, kind, PLATFORM).await else {
                continue;
            };
            let name = |part: &Value| Some(part["metadata"]["name"].as_str()?.to_owned());
            let names = found.iter().filter(|it| !is_terminating(it)).filter_map(name).collect();
            for gone in parts.names.difference(&names) {
                ensure!(
                    parts.may_go > 0,
                    "a healthy member is removed: the {kind} {gone} is deleted"
                );
                parts.may_go -= 1;
            }
            parts.names = names;
            if is_settled && cluster["spec"]["managed"]["replicas"] == parts.names.len() {
                parts.may_go = 0;
            }
        }
        Ok(())
    }
}
