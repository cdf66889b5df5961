//! The migrations and the drain of a run.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use rand::{
    RngExt,
    rngs::StdRng,
    seq::{IndexedRandom, IteratorRandom},
};
use serde_json::{Value, json};
use testbed::Object;

use crate::{
    Tally,
    environment::{Environment, GATED, GATED_LABEL},
    names::{API_VERSION, manifest},
    observation::condition,
    restorer::RESTORED,
};

/// The migrations that were seen complete, by UID: whether each was between gateway clusters, and was the drain's.
#[derive(Default)]
pub struct Completed(BTreeMap<String, [bool; 2]>);

impl Completed {
    /// Lists the migrations, each with its status.
    pub async fn list(&mut self, environment: &Environment) -> Result<Vec<(Object, Value)>> {
        let mut listed = Vec::new();
        for found in environment.kube.list(API_VERSION, "EtcdTenantMigration", "").await? {
            let metadata = &found["metadata"];
            if found["status"]["phase"] == "Completed" {
                let is_gated = ["source", "target"]
                    .iter()
                    .all(|side| GATED.iter().any(|it| found["spec"][side]["name"] == *it));
                self.0.insert(
                    metadata["uid"].to_string(),
                    [is_gated, !metadata["ownerReferences"].is_null()],
                );
            }
            let name = metadata["name"].as_str().context("it has no name")?;
            listed.push((
                environment.object("EtcdTenantMigration", "", name),
                found["status"].clone(),
            ));
        }
        Ok(listed)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn tally(&self) -> Tally {
        let [gateway_moves, drained] =
            [0, 1].map(|index| self.0.values().filter(|it| it[index]).count());
        Tally { moves: self.0.len(), gateway_moves, drained, ..Tally::default() }
    }
}

/// Whether a migration has completed, or was overtaken by another, by its tenant's deletion or by a rollback.
pub fn has_ended(status: &Value) -> bool {
    // A rollback lifts a gateway tenant's revisions beyond the reach of any direct etcd.
    let reasons = [
        "Ready",
        "WrongSource",
        "TenantNotFound",
        "DataLost",
        "TargetNotEmpty",
        "RevisionGapTooLarge",
    ];
    reasons.iter().any(|it| condition(status, "Ready")["reason"] == *it)
        && status["unfinished"] != true
}

pub async fn migrate(
    environment: &Environment,
    tenant: &Object,
    serial: usize,
    random: &mut StdRng,
) -> Result<String> {
    let status = tenant.field("/status").await?;
    let (source, is_restored) = (&status["cluster"], tenant.name == RESTORED);
    ensure!(!source.is_null(), "{tenant} has no cluster yet");
    // A direct tenant cannot be restored to all keys of its time behind a gateway.
    let stays_gated = status["access"] == "Gateway" && (is_restored || random.random());
    let is_possible =
        |it: &&Object| source["name"] != *it.name && (!stays_gated || GATED.contains(&&*it.name));
    let target = environment
        .clusters()
        .into_iter()
        .filter(is_possible)
        .choose(random)
        .context("there is no other cluster")?;
    let mut spec = json!({
        "tenantRef": tenant.reference(),
        "source": source,
        "target": target.reference(),
        // These keep a verified copy on the target for a while.
        "cutover": if random.random_ratio(1, 4) { "Manual" } else { "Automatic" },
        "maxPause": if random.random_ratio(1, 4) { "500ms" } else { "5s" },
        // Otherwise one revision could name two states of the restored tenant's keys.
        "revisions": if random.random_ratio(1, 4) && !is_restored { "Reset" } else { "Preserve" },
        // Otherwise each move takes the revisions that others raise for a neighbour's writes.
        "reconnectWindow": "0s",
    });
    if random.random() {
        spec["deleteSourceAfter"] = if random.random() { "2s" } else { "10s" }.into();
    }
    let name = format!("m{serial}-{}", tenant.name);
    environment.kube.apply(manifest("EtcdTenantMigration", "", &name, spec)).await?;
    Ok(format!("migrate {} from {} to {}, as {name}", tenant.name, source["name"], target.name))
}

fn the_drain(environment: &Environment) -> Object {
    environment.object("EtcdClusterDrain", "", "drain")
}

/// Drains a cluster into those of the gateway, or deletes the drain that there is.
pub async fn drain_or_stop(environment: &Environment, random: &mut StdRng) -> Result<String> {
    let drain = the_drain(environment);
    if drain.exists().await? {
        return drain.delete().await.map(|()| "delete the drain".to_owned());
    }
    let cluster = *environment.clusters().choose(random).context("there is no cluster")?;
    let direct = if random.random() { "Move" } else { "Stage" };
    let targets = json!({"matchLabels": {GATED_LABEL: "true"}});
    let spec = json!({"clusterRef": cluster.reference(), "targetSelector": targets, "parallelism": 2, "directTenants": direct});
    environment.kube.apply(manifest("EtcdClusterDrain", "", &drain.name, spec)).await?;
    Ok(format!("drain {}, with directTenants: {direct}", cluster.name))
}

/// Deletes the drain once it has done all that it can. Passes when it is gone.
pub async fn ensure_drain_is_over(environment: &Environment) -> Result<()> {
    let drain = the_drain(environment);
    let Some(found) = drain.get_opt().await? else { return Ok(()) };
    // Only a migration that a rollback has overtaken, or the lack of a target, may block a tenant for good.
    let mut blocked = found["status"]["blockedTenants"].as_array().into_iter().flatten();
    let is_final = blocked.all(|it| {
        ["Unschedulable", "DataLost", "WrongSource", "TenantNotFound"]
            .iter()
            .any(|reason| it["reason"] == *reason)
    });
    if is_final
        && ["Ready", "TenantsBlocked"]
            .iter()
            .any(|it| condition(&found["status"], "Ready")["reason"] == *it)
    {
        drain.delete().await?;
    }
    bail!("{drain} has the status {:#}", found["status"])
}
