//! The tenants of a run, and what their owners do to them.

use std::{
    collections::BTreeSet,
    sync::{Arc, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use rand::{
    RngExt,
    rngs::StdRng,
    seq::{IndexedRandom, IteratorRandom},
};
use serde_json::{Value, json};
use testbed::Object;
use tokio::time::timeout;

use crate::{
    Tally,
    client::{Client, Prefixes},
    environment::Environment,
    keyring::Keyring,
    moves::{self, Completed, has_ended},
    names::{API_VERSION, PLATFORM, TEAM, manifest, prefix},
    restorer::{RESTORED, Restorer, UnderFaults},
};

const MOST_TENANTS: usize = 18;
const FEWEST_TENANTS: usize = 6;
/// A longer queue would only make the run take longer to converge.
const MOST_MIGRATIONS: usize = 6;
const LAST_COMPARISON_LIMIT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UserAction {
    Create,
    Rotate,
    Migrate,
    /// Lets each migration that waits for it cut over.
    CutOver,
    /// Deletes a migration, wherever it has got to.
    Withdraw,
    /// Starts a drain, or deletes it.
    Drain,
    Delete,
    /// Deletes a tenant that retains its keys, and applies its first manifest again.
    Recreate,
}

pub struct Tenant {
    pub object: Object,
    manifest: Value,
    pub client: Client,
    /// A rollback may have destroyed the records that lead from its manifest's cluster to its current one.
    pub has_stale_reference: bool,
    /// It is deleted once its client has finished.
    is_leaving: bool,
}

pub struct Fleet<'a> {
    environment: &'a Environment,
    pub tenants: Vec<Tenant>,
    /// Their clients have finished. They are deleted until they are gone.
    pub doomed: Vec<Object>,
    pub prefixes: Prefixes,
    pub keyring: Keyring,
    pub completed: Completed,
    /// The UIDs of the migrations whose unfinished copy a restore of etcd has brought back.
    pub revived: BTreeSet<String>,
    serial: usize,
    tally: Tally,
}

impl<'a> Fleet<'a> {
    pub fn new(environment: &'a Environment) -> Self {
        let (tenants, doomed, prefixes, keyring, completed, revived, tally) = Default::default();
        Self {
            environment,
            tenants,
            doomed,
            prefixes,
            keyring,
            completed,
            revived,
            serial: 0,
            tally,
        }
    }

    /// Says what it did, if there was something to do it to.
    pub async fn perform(
        &mut self,
        user_action: UserAction,
        random: &mut StdRng,
    ) -> Result<Option<String>> {
        self.serial += 1;
        let (environment, serial) = (self.environment, self.serial);
        let count = self.tenants.iter().filter(|tenant| !tenant.is_leaving).count();
        // Owners leave a tenant alone until its rollback is dealt with.
        let is_free =
            |tenant: &&mut Tenant| !tenant.is_leaving && !tenant.client.checks.are_suspended();
        let chosen = self.tenants.iter_mut().filter(is_free).choose(random);
        Ok(Some(match (user_action, chosen) {
            (UserAction::Create, _) if count < MOST_TENANTS => {
                let cluster =
                    environment.clusters().choose(random).copied().filter(|_| random.random());
                self.create(cluster, random).await?
            }
            (UserAction::Rotate, Some(Tenant { object, .. })) => {
                object.annotate("etcdetcetc.io/rotate", &serial.to_string()).await?;
                format!("rotate {}", object.name)
            }
            (UserAction::Migrate, Some(tenant)) => {
                let all = self.completed.list(environment).await?;
                if all.iter().filter(|(_, status)| !has_ended(status)).count() >= MOST_MIGRATIONS {
                    return Ok(None);
                }
                moves::migrate(environment, &tenant.object, serial, random).await?
            }
            (UserAction::CutOver, _) => {
                let mut all = environment.kube.list(API_VERSION, "EtcdTenantMigration", "").await?;
                all.retain(|it| it["spec"]["cutover"] == "Manual");
                let names =
                    Vec::from_iter(all.iter().filter_map(|it| it["metadata"]["name"].as_str()));
                for name in &names {
                    let migration = environment.object("EtcdTenantMigration", "", name);
                    migration.patch_spec(json!({"cutover": "Automatic"})).await?;
                }
                return Ok((!names.is_empty()).then(|| format!("cut over {names:?}")));
            }
            (UserAction::Withdraw, _) => {
                let all = self.completed.list(environment).await?;
                let running = all.iter().filter(|(_, status)| status["unfinished"] == true);
                let Some((migration, _)) = running.choose(random).or(all.first()) else {
                    return Ok(None);
                };
                migration.delete().await?;
                format!("delete {migration}")
            }
            (UserAction::Drain, _) => {
                self.completed.list(environment).await?;
                moves::drain_or_stop(environment, random).await?
            }
            (UserAction::Delete, Some(tenant))
                if count > FEWEST_TENANTS && tenant.object.name != RESTORED =>
            {
                tenant.is_leaving = true;
                tenant.client.finish();
                format!("delete {}", tenant.object.name)
            }
            (UserAction::Recreate, Some(tenant))
                if tenant.manifest["spec"]["deletionPolicy"] == "Retain" =>
            {
                if tenant.has_stale_reference {
                    let name = tenant.object.text("/status/cluster/name").await?;
                    let spec = tenant.manifest["spec"].as_object_mut().context("it has no spec")?;
                    spec.remove("clusterSelector");
                    spec.insert(
                        "clusterRef".to_owned(),
                        json!({"namespace": PLATFORM, "name": name}),
                    );
                    tenant.has_stale_reference = false;
                }
                tenant.object.delete().await?;
                format!("delete {}, to apply it again", tenant.object.name)
            }
            _ => return Ok(None),
        }))
    }

    /// Without a `cluster`, the operator places it.
    pub async fn create(
        &mut self,
        cluster: Option<&Object>,
        random: &mut StdRng,
    ) -> Result<String> {
        self.serial += 1;
        let name = format!("t{}", self.serial);
        let mode = if random.random() { "TLS" } else { "Password" };
        let policy = if random.random_ratio(2, 3) { "Retain" } else { "Delete" };
        let mut spec = json!({"credentialMode": mode, "deletionPolicy": policy});
        match cluster {
            Some(cluster) => spec["clusterRef"] = cluster.reference(),
            None => spec["clusterSelector"] = json!({"namespace": PLATFORM}),
        }
        self.tally.placed += usize::from(cluster.is_none());
        let object = self.environment.object("EtcdTenant", TEAM, &name);
        let client = Client::start(&object, &self.prefixes, &self.keyring);
        self.add(object, spec, client).await?;
        Ok(format!(
            "create {name} on {}: {mode}, {policy}",
            cluster.map_or("any cluster", |it| &it.name)
        ))
    }

    /// Adds the tenant that is restored again and again, for as long as the faults go on.
    pub async fn create_restored(&mut self, under_faults: &Arc<UnderFaults>) -> Result<()> {
        let cluster = *self.environment.clusters().last().context("there is no cluster")?;
        let spec = json!({"clusterRef": cluster.reference(), "deletionPolicy": "Retain"});
        let object = self.environment.object("EtcdTenant", TEAM, RESTORED);
        self.prefixes.lock().unwrap_or_else(PoisonError::into_inner).push(prefix(RESTORED));
        let client = Restorer::start(self.environment, &self.keyring, under_faults);
        self.add(object, spec, client).await
    }

    async fn add(&mut self, object: Object, spec: Value, client: Client) -> Result<()> {
        let manifest = manifest("EtcdTenant", TEAM, &object.name, spec);
        self.tenants.push(Tenant {
            object,
            manifest: manifest.clone(),
            client,
            has_stale_reference: false,
            is_leaving: false,
        });
        self.environment.kube.apply(manifest).await.map(drop)
    }

    /// Applies the tenants that should exist and do not, and deletes the doomed, as GitOps would.
    pub async fn apply_missing(&mut self) -> Result<()> {
        let present = self.environment.kube.list(API_VERSION, "EtcdTenant", TEAM).await?;
        let exists =
            |it: &Object| present.iter().any(|found| found["metadata"]["name"] == *it.name);
        for tenant in self.tenants.iter().filter(|tenant| !exists(&tenant.object)) {
            self.environment.kube.apply(tenant.manifest.clone()).await?;
        }
        self.doomed.retain(exists);
        for tenant in &self.doomed {
            tenant.delete().await?;
        }
        Ok(())
    }

    /// Fails if a client has seen a promise broken.
    pub async fn check_clients(&mut self) -> Result<()> {
        let ended: Vec<_> = self.tenants.extract_if(.., |it| it.client.has_ended()).collect();
        for mut tenant in ended {
            self.tally.add(tenant.object.explain(tenant.client.outcome().await).await?);
            self.doomed.push(tenant.object);
        }
        Ok(())
    }

    pub fn is_anyone_leaving(&self) -> bool {
        !self.doomed.is_empty() || self.tenants.iter().any(|tenant| tenant.is_leaving)
    }

    /// Has every client compare its keys a last time.
    pub async fn stop_clients(&mut self) -> Result<Tally> {
        self.tenants.iter().for_each(|tenant| tenant.client.finish());
        for Tenant { object, client, .. } in &mut self.tenants {
            let outcome = timeout(LAST_COMPARISON_LIMIT, client.outcome()).await;
            let outcome = outcome.context("it is Ready, and its client cannot finish").flatten();
            self.tally.add(object.explain(outcome).await?);
        }
        self.tally.add(self.completed.tally());
        Ok(std::mem::take(&mut self.tally))
    }
}
