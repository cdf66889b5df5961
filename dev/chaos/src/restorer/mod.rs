//! The owner of one tenant, who rewrites its keys and restores them by revision, again and again.
//!
//! A restore that completes has to leave the keys of its revision, and one that fails the keys from before.

mod keys;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rand::seq::IndexedRandom;
use serde_json::{Value, json};
use testbed::{Data, Kube};
use tokio::time::{sleep, timeout};

use self::keys::Written;
use crate::{
    Tally,
    checks::{Checks, Mode},
    client::{CALL_LIMIT, Client},
    environment::Environment,
    keyring::Keyring,
    names::{API_VERSION, TEAM, manifest},
    observation::condition,
};

/// The tenant's name.
pub const RESTORED: &str = "restored";
const POLL: Duration = Duration::from_millis(300);
/// Between two restores, so that moves get their turn.
const PAUSE: Duration = Duration::from_millis(1500);
/// No etcd gets this far, so a restore to it has to fail.
const FUTURE_REVISION: i64 = 1 << 50;

/// What the run and the restorer tell each other.
#[derive(Default)]
pub struct UnderFaults {
    /// Whether the faults have begun, and not yet stopped.
    pub is_on: AtomicBool,
    /// The restores that completed meanwhile, and whose keys were checked.
    pub restores: AtomicU64,
}

pub struct Restorer {
    kube: Kube,
    keyring: Keyring,
    checks: Checks,
    under_faults: Arc<UnderFaults>,
    /// By endpoint, with none for the gateway's. Any other is the managed cluster's.
    cluster_names: BTreeMap<String, Option<String>>,
    /// Each rollback begins a new one, in which earlier revisions may mean other keys.
    session: u64,
    /// The acknowledged writes since the last rollback.
    history: Vec<Written>,
    /// What the keys must be, unless a rollback has left that open.
    expected: Option<Expected>,
    /// The writes since then that got no answer.
    in_doubt: Vec<Data>,
    tally: Tally,
}

struct Expected {
    keys: Data,
    /// What left them so.
    cause: String,
    /// Counts once they have been seen.
    credit: Tally,
}

impl Restorer {
    pub fn start(
        environment: &Environment,
        keyring: &Keyring,
        under_faults: &Arc<UnderFaults>,
    ) -> Client {
        let endpoints = environment.external.iter().flat_map(|cluster| {
            cluster
                .proxies
                .iter()
                .map(|it| (it.url().to_owned(), Some(cluster.object.name.clone())))
        });
        let endpoints = endpoints
            .chain(environment.gateway.replicas.iter().map(|it| (it.endpoint.clone(), None)));
        let restorer = Self {
            kube: environment.kube.clone(),
            keyring: keyring.clone(),
            checks: Checks::default(),
            under_faults: Arc::clone(under_faults),
            cluster_names: endpoints.collect(),
            session: 0,
            history: Vec::new(),
            expected: None,
            in_doubt: Vec::new(),
            tally: Tally { tenants: 1, ..Tally::default() },
        };
        Client::spawn(restorer.checks.clone(), |is_finishing| restorer.run(is_finishing))
    }

    /// Before it finishes, one more restore has to complete.
    async fn run(mut self, is_finishing: Arc<AtomicBool>) -> Result<Tally> {
        let is_finishing = || is_finishing.load(Ordering::SeqCst);
        for number in 0_u32.. {
            while !self.under_faults.is_on.load(Ordering::SeqCst) && !is_finishing() {
                sleep(POLL).await;
            }
            let (is_last, completed) = (is_finishing(), self.tally.tenant_restores);
            self.rewrite().await?;
            while self.history.len() < 2 {
                self.rewrite().await?;
            }
            self.restore(&format!("r{number}"), !is_last && number % 4 == 2).await?;
            self.rewrite().await?;
            if is_last && self.tally.tenant_restores > completed {
                break;
            }
            sleep(PAUSE).await;
        }
        Ok(self.tally)
    }

    /// Writes new keys until that is acknowledged, and checks those that they replace.
    async fn rewrite(&mut self) -> Result<()> {
        loop {
            let (session, new) = (self.checks.session(), keys::random());
            let mode = self.checks.begin(session);
            if std::mem::replace(&mut self.session, session) != session {
                self.history.clear();
            }
            if mode != Some(Mode::Strict) {
                self.expected = None;
            }
            if matches!(mode, Some(Mode::Strict | Mode::Rebase)) {
                let write = keys::write(&self.kube, &self.keyring, &new, &mut self.in_doubt);
                // A rollback may have brought back its account on an etcd that it has left.
                if let Ok(Ok((old, written))) = timeout(CALL_LIMIT * 3, write).await
                    && self.checks.session() == session
                {
                    self.compare(&old)?;
                    let (cause, credit) = ("a write".to_owned(), Tally::default());
                    self.expected = Some(Expected { keys: new, cause, credit });
                    self.history.push(written);
                    return Ok(());
                }
            }
            sleep(POLL).await;
        }
    }

    fn compare(&mut self, found: &Data) -> Result<()> {
        let in_doubt = std::mem::take(&mut self.in_doubt);
        let Some(Expected { keys, cause, credit }) = self.expected.take() else { return Ok(()) };
        if *found == keys {
            let restores = credit.tenant_restores_under_faults as u64;
            self.under_faults.restores.fetch_add(restores, Ordering::SeqCst);
            self.tally.add(Tally { comparisons: 1, ..credit });
            return Ok(());
        }
        let mut wrong = Vec::from_iter(keys.keys().chain(found.keys()));
        wrong.retain(|key| keys.get(*key) != found.get(*key));
        let wrong = BTreeMap::from_iter(
            wrong.iter().map(|it| (it, [found, &keys].map(|data| data.get(*it)))),
        );
        ensure!(
            in_doubt.contains(found),
            "wrong keys after {cause}, as [found, expected]: {wrong:?}"
        );
        Ok(())
    }

    /// Restores any write but the last, and notes what the keys must be then.
    async fn restore(&mut self, name: &str, must_fail: bool) -> Result<()> {
        let (last, earlier) = self.history.split_last().context("nothing is written")?;
        let point = earlier.choose(&mut rand::rng()).context("nothing to go back to")?;
        let revision = if must_fail { FUTURE_REVISION } else { point.revision };
        let mut status = self.apply_and_wait(name, revision).await;
        // Deleting the tenant stops a restore half way. Its message then says to apply that again.
        while condition(&status, "Ready")["reason"] == "TenantNotFound" {
            println!("The restore {name} has lost its tenant, and is applied again");
            self.delete_and_wait(name).await;
            status = self.apply_and_wait(name, revision).await;
        }
        let ready = condition(&status, "Ready");
        let cause = format!("the restore {name} to {revision}, which says {}", ready["message"]);
        println!("The restore {name} to {revision} has ended: {}", ready["reason"]);

        let is_complete = status["phase"] == "Completed";
        // Faults may leave a gap in the backup, and never damage.
        ensure!(is_complete || ready["reason"] == "NotRecoverable", "{cause}, has {status}");
        ensure!(!(is_complete && must_fail), "{cause}, has completed");
        let cluster =
            self.cluster_names.get(&point.endpoint).map_or(Some("managed"), Option::as_deref);
        // After a rollback, the tenant may have had this revision on two clusters.
        let source = &status["sourceCluster"]["name"];
        let is_ambiguous =
            self.session > 0 && source.is_string() && cluster.is_some_and(|it| source != it);
        self.expected = if !is_complete {
            let credit = Tally { refused_restores: 1, ..Tally::default() };
            Some(Expected { keys: last.keys.clone(), cause, credit })
        } else if is_ambiguous || self.checks.session() != self.session {
            None
        } else {
            let tenant_restores_under_faults =
                self.under_faults.is_on.load(Ordering::SeqCst).into();
            let credit =
                Tally { tenant_restores: 1, tenant_restores_under_faults, ..Tally::default() };
            Some(Expected { keys: point.keys.clone(), cause, credit })
        };
        Ok(())
    }

    async fn delete_and_wait(&self, name: &str) {
        let restore = self.kube.object(API_VERSION, "EtcdTenantRestore", TEAM, name);
        while !matches!(timeout(CALL_LIMIT, restore.exists()).await, Ok(Ok(false))) {
            let _ = timeout(CALL_LIMIT, restore.delete()).await;
            sleep(POLL).await;
        }
    }

    /// Returns the status that it ends with. The API server may be down at any time.
    async fn apply_and_wait(&self, name: &str, revision: i64) -> Value {
        let spec = json!({"tenantRef": {"name": RESTORED}, "revision": revision});
        let manifest = manifest("EtcdTenantRestore", TEAM, name, spec);
        while !matches!(timeout(CALL_LIMIT, self.kube.apply(manifest.clone())).await, Ok(Ok(_))) {
            sleep(POLL).await;
        }
        let restore = self.kube.object(API_VERSION, "EtcdTenantRestore", TEAM, name);
        loop {
            sleep(POLL).await;
            if let Ok(Ok(status)) = timeout(CALL_LIMIT, restore.field("/status")).await
                && matches!(status["phase"].as_str(), Some("Completed" | "Failed"))
            {
                // The audit deletes any that is left.
                let _ = timeout(CALL_LIMIT, restore.delete()).await;
                return status;
            }
        }
    }
}
