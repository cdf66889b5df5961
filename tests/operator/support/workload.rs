//! A tenant's application: it writes all the time, follows its outputs, and knows what etcd must hold.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use etcd_client::{Client, Txn, TxnOp};
use tokio::{task::JoinSet, time::Instant};

use super::*;

const WRITERS: usize = 3;
const MOST_WRITES: usize = 20_000;
const LONGEST_RUN: Duration = Duration::from_secs(300);
const PAUSE: Duration = Duration::from_millis(10);

/// One acknowledged put, or with no value a delete.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub key: String,
    pub value: Option<String>,
    pub revision: i64,
    pub endpoint: String,
}

/// Puts, deletes and transactions under `<prefix>load/`.
pub struct Workload {
    prefix: String,
    acknowledged: Arc<AtomicUsize>,
    stop: Arc<AtomicBool>,
    writers: JoinSet<Result<Vec<Change>>>,
}

/// What a workload was told has happened.
pub struct History {
    pub prefix: String,
    pub changes: Vec<Change>,
}

impl Workload {
    /// `detours` leads from the endpoints in the tenant's ConfigMap to those to use instead.
    pub fn start(tenant: &Tenant, detours: &Data) -> Self {
        let mut workload = Self {
            prefix: tenant.key("load/"),
            acknowledged: Arc::default(),
            stop: Arc::default(),
            writers: JoinSet::new(),
        };
        for number in 0..WRITERS {
            let writer = Writer {
                tenant: tenant.clone(),
                detours: detours.clone(),
                prefix: format!("{}{number}/", workload.prefix),
                connection: None,
            };
            workload
                .writers
                .spawn(writer.run(workload.acknowledged.clone(), workload.stop.clone()));
        }
        workload
    }

    /// Waits for a few more writes of each kind to be acknowledged.
    pub async fn goes_on(&self) -> Result<()> {
        let goal = self.acknowledged.load(Ordering::Relaxed) + 4 * WRITERS;
        let reached = async || {
            (self.acknowledged.load(Ordering::Relaxed) >= goal).then_some(()).context("too few")
        };
        eventually("the tenant's writes to go on", reached).await
    }

    pub async fn finish(mut self) -> Result<History> {
        self.goes_on().await?;
        self.stop.store(true, Ordering::Relaxed);
        let mut changes = Vec::new();
        while let Some(writer) = self.writers.join_next().await {
            changes.extend(writer??);
        }
        Ok(History { prefix: self.prefix, changes })
    }
}

impl History {
    /// Checks that `access` finds every acknowledged write, and no deleted key.
    pub async fn ensure_held_by(&self, access: &Access) -> Result<()> {
        let last: BTreeMap<_, _> =
            self.changes.iter().map(|change| (change.key.clone(), change.value.clone())).collect();
        let expected: Data =
            last.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        let found = access.list(&self.prefix).await?;
        let differing =
            expected.keys().chain(found.keys()).filter(|key| expected.get(*key) != found.get(*key));
        let differences: Vec<_> =
            differing.map(|key| (key, expected.get(key), found.get(key))).take(10).collect();
        ensure!(differences.is_empty(), "key, expected, found: {differences:#?}");
        Ok(())
    }
}

struct Writer {
    tenant: Tenant,
    detours: Data,
    prefix: String,
    connection: Option<(Client, String)>,
}

impl Writer {
    async fn run(
        mut self,
        acknowledged: Arc<AtomicUsize>,
        stop: Arc<AtomicBool>,
    ) -> Result<Vec<Change>> {
        let (mut changes, deadline) = (Vec::new(), Instant::now() + LONGEST_RUN);
        for step in (0..MOST_WRITES).take_while(|_| !stop.load(Ordering::Relaxed)) {
            let key = |name: &dyn std::fmt::Display| format!("{}{name}", self.prefix);
            let value = Some(step.to_string());
            // Most keys are written once, so that no later write can hide the loss of one.
            let writes = match step % 4 {
                2 => vec![
                    (key(&step), value.clone()),
                    (key(&"hot"), value),
                    (key(&(step - 2)), None),
                ],
                3 if step % 8 == 3 => vec![(key(&(step - 2)), None)],
                _ => vec![(key(&step), value)],
            };
            // A write whose fate is unknown is sent again, which does no more than once.
            let (revision, endpoint) = loop {
                match self.send(&writes).await {
                    Ok(receipt) => break receipt,
                    Err(error) => {
                        ensure!(Instant::now() < deadline, "the last write failed: {error:#}")
                    }
                }
                tokio::time::sleep(PAUSE * 5).await;
            };
            changes.extend(writes.into_iter().map(|(key, value)| Change {
                key,
                value,
                revision,
                endpoint: endpoint.clone(),
            }));
            acknowledged.fetch_add(1, Ordering::Relaxed);
            tokio::time::sleep(PAUSE).await;
        }
        Ok(changes)
    }

    async fn send(&mut self, writes: &[(String, Option<String>)]) -> Result<(i64, String)> {
        let (mut client, endpoint) = match self.connection.take() {
            Some(connection) => connection,
            None => {
                let access = detour(self.tenant.access().await?, &self.detours);
                (access.connect().await?, access.endpoints[0].clone())
            }
        };
        let header = match writes {
            [(key, Some(value))] => {
                client.put(key.as_str(), value.as_str(), None).await?.take_header()
            }
            [(key, None)] => client.delete(key.as_str(), None).await?.take_header(),
            _ => {
                let mut operations = Vec::new();
                for (key, value) in writes {
                    operations.push(match value {
                        Some(value) => TxnOp::put(key.as_str(), value.as_str(), None),
                        None => TxnOp::delete(key.as_str(), None),
                    });
                }
                client.txn(Txn::new().and_then(operations)).await?.take_header()
            }
        };
        self.connection = Some((client, endpoint.clone()));
        Ok((header.context("no header")?.revision(), endpoint))
    }
}

pub fn detour(access: Access, detours: &Data) -> Access {
    let endpoints: Vec<_> =
        access.endpoints.iter().map(|url| detours.get(url).unwrap_or(url).clone()).collect();
    access.at(endpoints)
}
