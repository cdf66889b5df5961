//! What must hold once the faults have stopped.

use std::{collections::BTreeSet, sync::PoisonError, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testbed::{Access, Object, etcd::Version, wait::within};
use tokio::time::{Instant, sleep};

use crate::{
    environment::{Environment, RESYNC},
    fleet::Fleet,
    managed,
    moves::{self, Completed, has_ended},
    names::{API_VERSION, PLATFORM, TEAM},
    observation::{AREAS, GATES, RECORDS, condition, is_ready},
};

/// Back-offs reach half a minute, and migrations of one tenant take turns.
const PATIENCE: Duration = Duration::from_secs(300);

const GATEWAY_USER: &str = "etcdetcetc-gateway-";

/// Waits until every cluster and tenant is Ready, every cluster is backed up, and every migration has come to an end.
pub async fn converge(environment: &Environment, fleet: &mut Fleet<'_>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        fleet.check_clients().await?;
        match ensure_converged(environment, fleet).await {
            Err(_) if Instant::now() < deadline => sleep(Duration::from_secs(1)).await,
            outcome => return outcome,
        }
    }
}

async fn ensure_converged(environment: &Environment, fleet: &mut Fleet<'_>) -> Result<()> {
    fleet.apply_missing().await?;
    let migrations = fleet.completed.list(environment).await?;
    // A loaded machine may never fit a cutover into the shortest pause.
    for (migration, _) in migrations.iter().filter(|(_, status)| !has_ended(status)) {
        migration.patch_spec(json!({"maxPause": "10s", "cutover": "Automatic"})).await?;
    }
    for (migration, status) in migrations {
        ensure!(has_ended(&status), "{migration} has the status {status:#}");
    }
    moves::ensure_drain_is_over(environment).await?;
    for cluster in environment.clusters() {
        let object = cluster.get().await?;
        let is_backed_up = condition(&object["status"], "BackedUp")["status"] == "True";
        ensure!(
            is_ready(&object) && is_backed_up,
            "{cluster} has the status {:#}",
            object["status"]
        );
    }
    for tenant in environment.kube.list(API_VERSION, "EtcdTenant", TEAM).await? {
        let is_moving = condition(&tenant["status"], "Migrating")["status"] == "True";
        let (name, status) = (&tenant["metadata"]["name"], &tenant["status"]);
        ensure!(is_ready(&tenant) && !is_moving, "the tenant {name} has the status {status:#}");
    }
    ensure!(!fleet.is_anyone_leaving(), "a tenant has yet to be deleted");
    match &environment.managed {
        Some(cluster) => managed::ensure_settled(cluster).await,
        None => Ok(()),
    }
}

/// Waits until each etcd has only what its own tenants account for. The clients must have stopped.
pub async fn nothing_is_orphaned(environment: &Environment, fleet: &Fleet<'_>) -> Result<()> {
    let prefixes = fleet.prefixes.lock().unwrap_or_else(PoisonError::into_inner).clone();
    for (cluster, root) in environment.roots().await? {
        let check =
            async || ensure_tidy(environment, cluster, &root, (&prefixes, &fleet.revived)).await;
        within(PATIENCE / 3, &format!("{cluster} to hold no orphan"), check).await?;
    }
    Ok(())
}

async fn ensure_tidy(
    environment: &Environment,
    cluster: &Object,
    root: &Access,
    (prefixes, revived): (&[String], &BTreeSet<String>),
) -> Result<()> {
    let leases = root.call(async |etcd| etcd.leases().await).await?;
    ensure!(leases.leases().is_empty(), "{} leases do not run out", leases.leases().len());

    let mut tenants = environment.kube.list(API_VERSION, "EtcdTenant", TEAM).await?;
    tenants.retain(|tenant| tenant["status"]["cluster"] == cluster.reference());
    let wanted = |field: &str, access: &[&str]| -> BTreeSet<&str> {
        let chosen =
            tenants.iter().filter(|it| access.iter().any(|mode| it["status"]["access"] == *mode));
        chosen.filter_map(|tenant| tenant["status"][field].as_str()).collect()
    };
    let users = root.call(async |etcd| etcd.user_list().await).await?;
    let roles = root.call(async |etcd| etcd.role_list().await).await?;
    for (field, found) in [("username", users.users()), ("role", roles.roles())] {
        let found: BTreeSet<_> = found
            .iter()
            .map(String::as_str)
            .filter(|it| *it != "root" && !it.starts_with(GATEWAY_USER))
            .collect();
        let wanted = wanted(field, &["Direct"]);
        ensure!(found == wanted, "by {field}, it has {found:?}, not {wanted:?}");
    }

    let keys = root.list("").await?;
    let gates = BTreeSet::from_iter(keys.keys().filter_map(|key| key.strip_prefix(GATES)));
    ensure!(gates == wanted("role", &["Gateway"]), "it has the gates {gates:?}");
    for (key, value) in &keys {
        if let Some(role) = key.strip_prefix(RECORDS) {
            let record: Value = serde_json::from_str(value)?;
            let states: &[&str] = if wanted("role", &["Direct", "Gateway"]).contains(role) {
                &["Active"]
            } else if revived.contains(&record["migration"]["uid"].to_string()) {
                // It may be a last copy, so it stays until it is purged.
                &["Incoming", "Moved"]
            } else {
                &["Moved", "Released"]
            };
            ensure!(states.iter().any(|state| record["state"] == *state), "{key} is {value}");
        } else if let Some((area, _)) = key.strip_prefix(AREAS).and_then(|it| it.split_once('/')) {
            let names_it =
                |(key, value): (&String, &String)| key.starts_with(RECORDS) && value.contains(area);
            ensure!(area == "meta" || keys.iter().any(names_it), "no record explains {key}");
        } else if !key.starts_with("_etcdetcetc/") {
            let prefix = prefixes.iter().find(|prefix| key.starts_with(*prefix));
            let role =
                prefix.with_context(|| format!("{key} is under no prefix"))?.trim_matches('/');
            ensure!(keys.contains_key(&format!("{RECORDS}{role}")), "no record explains {key}");
        }
    }
    Ok(())
}

/// Waits for a whole resync, in which every object is reconciled, without a write, but to the Lease.
pub async fn writes_stop(environment: &Environment) -> Result<()> {
    let revision = async || match &environment.managed {
        Some(cluster) => {
            // Its header has the revision of the keys, and its body that of the users and roles.
            let (root, args) = (managed::root(cluster).await?, ["auth", "status", "-w", "json"]);
            let status: Value =
                serde_json::from_str(&root.etcdctl(Version::DEFAULT, &args).await?)?;
            let revisions = [&status["header"]["revision"], &status["authRevision"]];
            ensure!(revisions.iter().all(|it| it.is_number()), "no revisions in {status}");
            Ok(Some(revisions.map(Value::clone)))
        }
        None => Ok(None),
    };
    within(PATIENCE / 3, "the writes to stop", async || {
        let before = revision().await?;
        environment.tap.reset();
        sleep(RESYNC + Duration::from_secs(1)).await;
        let mut writes = environment.tap.writes();
        writes.retain(|call| !call.contains("/leases"));
        ensure!(writes.is_empty(), "{writes:#?}");
        ensure!(revision().await? == before, "the managed cluster's revision rises");
        ensure!(environment.tap.calls("Auth/RoleGet") > 0, "the operator does nothing at all");
        Ok(())
    })
    .await
}

/// Deletes everything, and waits until no finalizer, account, output or claim is left.
pub async fn everything_can_go(environment: &Environment, fleet: &Fleet<'_>) -> Result<()> {
    let mut objects: Vec<_> =
        Completed::default().list(environment).await?.into_iter().map(|(it, _)| it).collect();
    for restore in environment.kube.list(API_VERSION, "EtcdTenantRestore", TEAM).await? {
        let name = restore["metadata"]["name"].as_str().context("no name")?;
        objects.push(environment.object("EtcdTenantRestore", TEAM, name));
    }
    let mut placements = Vec::new();
    for tenant in &fleet.tenants {
        let status = tenant.object.field("/status").await?;
        placements.push((status["cluster"].clone(), tenant.object.text("/status/prefix").await?));
        tenant.object.patch_spec(json!({"deletionPolicy": "Delete"})).await?;
        objects.push(tenant.object.clone());
    }
    delete(&objects).await?;
    nothing_is_orphaned(environment, fleet).await?;
    for (cluster, root) in environment.roots().await? {
        for (_, prefix) in
            placements.iter().filter(|(cluster_name, _)| *cluster_name == cluster.reference())
        {
            ensure!(root.list(prefix).await?.is_empty(), "{cluster} keeps keys under {prefix}");
        }
    }
    delete([&*environment.gateway]).await?;
    delete(environment.clusters()).await?;
    within(PATIENCE, "nothing to be left in Kubernetes", async || {
        for kind in ["Secret", "ConfigMap"] {
            let mut left = environment.kube.list("v1", kind, TEAM).await?;
            left.retain(|it| it["metadata"]["name"] != "kube-root-ca.crt");
            ensure!(left.is_empty(), "a tenant's {kind} is left");
        }
        for secret in environment.kube.list("v1", "Secret", PLATFORM).await? {
            let metadata = &secret["metadata"];
            ensure!(metadata["finalizers"].is_null(), "{} keeps a finalizer", metadata["name"]);
        }
        match environment.managed {
            Some(_) => managed::ensure_parts(&environment.kube, 0).await,
            None => Ok(()),
        }
    })
    .await
}

async fn delete<'a>(objects: impl IntoIterator<Item = &'a Object> + Clone) -> Result<()> {
    for object in objects.clone() {
        object.delete().await?;
    }
    for object in objects {
        object.gone().await?;
    }
    Ok(())
}
