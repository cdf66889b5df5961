//! Takes an external etcd back in time, by a restore or a wipe.
//!
//! There is one rollback at a time, so that it is known what each has lost. Other faults go on.

mod copies;
mod incident;
mod owner;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    convert::Infallible,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};
use testbed::{Proxy, etcd::Snapshot};
use tokio::{sync::Notify, time::timeout};

use self::{incident::Incident, owner::Owner};
use crate::{
    Tally,
    environment::{Environment, External},
    fleet::Fleet,
    observation::{Contents, Observation, is_steady},
};

/// Small, since a migration away from there has to raise its target as far.
const BUMP: [&str; 2] = ["--bump-revision=5000", "--mark-compacted"];
const SNAPSHOT_LIMIT: Duration = Duration::from_secs(5);
/// How long the owner leaves the operator alone with the loss, at the least.
const DELAY_MILLISECONDS: std::ops::Range<u64> = 4000..12_000;
const OVERDUE: Duration = Duration::from_secs(45);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rollback {
    Restore,
    Wipe,
}

pub struct Rollbacks<'a> {
    environment: &'a Environment,
    /// The latest of each cluster's present store.
    snapshots: RefCell<BTreeMap<String, Snapshot>>,
    /// The cluster whose rollback has yet to be dealt with, and since when.
    affected: Cell<Option<(&'a str, Instant)>>,
    incident: Cell<Option<(Incident<'a>, Owner<'a>)>>,
    on_incident: Notify,
    tally: RefCell<Tally>,
}

impl<'a> Rollbacks<'a> {
    pub fn new(environment: &'a Environment) -> Self {
        let (snapshots, affected, incident, on_incident, tally) = Default::default();
        Self { environment, snapshots, affected, incident, on_incident, tally }
    }

    pub fn is_over(&self) -> bool {
        self.affected.get().is_none()
    }

    /// Other faults have to pause then, or they could use up the time that the operator is given.
    pub fn is_overdue(&self) -> bool {
        self.affected.get().is_some_and(|(_, since)| since.elapsed() > OVERDUE)
    }

    pub fn tally(&self) -> Tally {
        self.tally.take()
    }

    /// Saves each external etcd, but for one whose store may have no ID yet.
    pub async fn take_snapshots(&self) -> Result<Option<String>> {
        let mut saved = Vec::new();
        for External { object, etcd, .. } in &self.environment.external {
            if self.affected.get().is_none_or(|(name, _)| name != object.name) {
                let snapshot = timeout(SNAPSHOT_LIMIT, etcd.snapshot()).await??;
                self.snapshots.borrow_mut().insert(object.name.clone(), snapshot);
                saved.push(&object.name);
            }
        }
        Ok(Some(format!("take snapshots of {saved:?}")))
    }

    /// Says what it did, unless it has to be tried again later. It must not be cancelled.
    pub async fn inflict(
        &self,
        rollback: Rollback,
        can_wait: bool,
        fleet: &mut Fleet<'_>,
        seed: u64,
    ) -> Result<Option<String>> {
        let random = &mut StdRng::seed_from_u64(seed);
        // A tenant without a current cluster is found through records that this may destroy.
        let observe = async |except| {
            let observation = Observation::take(self.environment, except).await.ok()?;
            fleet
                .tenants
                .iter()
                .all(|it| observation.cluster_name(&it.object.name).is_some())
                .then_some(observation)
        };
        if !self.is_over() {
            return Ok(None);
        }
        let Some(cluster) =
            observe(None).await.and_then(|it| self.choose(rollback, can_wait, &it, random))
        else {
            return Ok(None);
        };
        // Nobody else sees etcd before its auth is on, or changes it before it has been read.
        cluster.proxies.iter().for_each(Proxy::cut);
        let done = match observe(Some(&cluster.object.name)).await {
            Some(observation) => {
                Some(self.roll_back(rollback, cluster, &observation, fleet, random).await?)
            }
            None => None,
        };
        cluster.proxies.iter().for_each(Proxy::restore);
        Ok(done)
    }

    /// Prefers a cluster whose loss makes a short-lived copy the last. A wipe that `can_wait` insists on one.
    fn choose(
        &self,
        rollback: Rollback,
        can_wait: bool,
        observation: &Observation,
        random: &mut StdRng,
    ) -> Option<&'a External> {
        let (is_wipe, snapshots) = (rollback == Rollback::Wipe, self.snapshots.borrow());
        let all = self.environment.external.iter();
        let possible = all.filter(|it| is_wipe || snapshots.contains_key(&it.object.name));
        let risky =
            possible.clone().filter(|it| copies::one_is_short_lived(&it.object.name, observation));
        risky.choose(random).or_else(|| possible.choose(random).filter(|_| !(is_wipe && can_wait)))
    }

    async fn roll_back(
        &self,
        rollback: Rollback,
        External { object: cluster, etcd, .. }: &'a External,
        before: &Observation,
        fleet: &mut Fleet<'_>,
        random: &mut StdRng,
    ) -> Result<String> {
        let name = cluster.name.as_str();
        let mut touched = BTreeMap::new();
        for tenant in &mut fleet.tenants {
            tenant.has_stale_reference = true;
            // The observation lacks this etcd, so none of its own tenants is steady.
            if is_steady(&before.record_at_home(&tenant.object.name)) {
                tenant.client.checks.reconnect();
            } else {
                tenant.client.checks.suspend();
                touched.insert(tenant.object.name.clone(), tenant.client.checks.clone());
            }
        }

        let snapshot = self.snapshots.borrow_mut().remove(name);
        let done = match snapshot.filter(|_| rollback == Rollback::Restore) {
            Some(snapshot) => {
                let flags: &[&str] = if random.random() { &BUMP } else { &[] };
                etcd.restore(&snapshot, flags).await?;
                self.snapshots.borrow_mut().insert(name.to_owned(), snapshot);
                self.tally.borrow_mut().restores += 1;
                format!("restore {name} with {flags:?}")
            }
            None => {
                etcd.wipe().await?;
                self.tally.borrow_mut().wipes += 1;
                format!("wipe {name}")
            }
        };
        let after = Contents::read(&etcd.root()).await.context("cannot read what is left")?;
        fleet.revived.extend(after.arriving());
        let credentials = stream::iter(fleet.keyring.issued_for(name, &etcd.root())?);
        let tried = credentials.map(async |it| it.can_read().await.then_some(it)).buffered(4);
        let working = tried.collect::<Vec<_>>().await.into_iter().flatten().collect();

        let delay = Duration::from_millis(random.random_range(DELAY_MILLISECONDS));
        let incident =
            Incident::new(self.environment, rollback, name, (before, &after), working, delay);
        let done =
            format!("{done}, which touches {:?}: {incident}", Vec::from_iter(touched.keys()));
        let owner = Owner::new(self.environment, rollback, cluster, touched, random);
        self.affected.set(Some((name, Instant::now())));
        self.incident.set(Some((incident, owner)));
        self.on_incident.notify_one();
        Ok(done)
    }

    /// Audits what follows each rollback, and then has the owner deal with the loss.
    pub async fn follow_up(&self) -> Result<Infallible> {
        loop {
            self.on_incident.notified().await;
            if let Some((incident, owner)) = self.incident.take() {
                let audited = incident.audit().await?;
                let resolved = owner.resolve().await?;
                self.tally.borrow_mut().add(audited);
                self.tally.borrow_mut().add(resolved);
                if let Some((name, since)) = self.affected.take() {
                    println!(
                        "The rollback of {name} is dealt with, after {:.1?}.",
                        since.elapsed()
                    );
                }
            }
        }
    }
}
