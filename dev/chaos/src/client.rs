//! One tenant's application. It writes, checks that its writes stay, and tries its neighbours' keys.

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use etcd_client::{GetOptions, PutOptions, Txn, TxnOp};
use rand::seq::IndexedRandom;
use testbed::{Access, Data, Object};
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};

use crate::{
    Tally,
    checks::{Checks, Mode},
    keyring::Keyring,
    names::{TEAM, prefix},
    write_log::WriteLog,
};

/// No lease is renewed, so none may outlive the clients by much more than this.
pub const LEASE_TTL: Duration = Duration::from_secs(15);
pub const CALL_LIMIT: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(100);
/// Between two looks at its outputs. A real client notices a move late too, so the fence has to hold.
const STEPS: std::ops::Range<u32> = 10..50;
const MOST_KEYS: usize = 24;

/// Numbers the writes of all clients. Each write has its number for a value.
static SERIAL: AtomicU64 = AtomicU64::new(0);

/// The prefixes of all tenants, past and present.
pub type Prefixes = Arc<Mutex<Vec<String>>>;

pub struct Client {
    pub checks: Checks,
    task: JoinHandle<Result<Tally>>,
    is_finishing: Arc<AtomicBool>,
}

pub fn last_serial() -> u64 {
    SERIAL.load(Ordering::SeqCst)
}

impl Client {
    pub fn start(tenant: &Object, prefixes: &Prefixes, keyring: &Keyring) -> Self {
        let prefix = prefix(&tenant.name);
        prefixes.lock().unwrap_or_else(PoisonError::into_inner).push(prefix.clone());
        let (kube, outputs) = (tenant.kube(), format!("{}-etcd", tenant.name));
        let checks = Checks::default();
        let application = Application {
            tenant: tenant.name.clone(),
            outputs: [kube.secret(TEAM, &outputs), kube.config_map(TEAM, &outputs)],
            prefix,
            prefixes: Arc::clone(prefixes),
            write_log: WriteLog::default(),
            keyring: keyring.clone(),
            checks: checks.clone(),
            is_gated: false,
            tally: Tally { tenants: 1, ..Tally::default() },
        };
        Self::spawn(checks, |is_finishing| application.run(is_finishing))
    }

    /// `run` is given the flag that [`Client::finish`] sets.
    pub fn spawn<F>(checks: Checks, run: impl FnOnce(Arc<AtomicBool>) -> F) -> Self
    where
        F: Future<Output = Result<Tally>> + Send + 'static,
    {
        let is_finishing = Arc::<AtomicBool>::default();
        Self { checks, task: tokio::spawn(run(Arc::clone(&is_finishing))), is_finishing }
    }

    /// Has it compare its keys once more, as soon as it can, and stop.
    pub fn finish(&self) {
        self.is_finishing.store(true, Ordering::SeqCst);
    }

    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }

    pub async fn outcome(&mut self) -> Result<Tally> {
        (&mut self.task).await?
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Application {
    tenant: String,
    outputs: [Object; 2],
    prefix: String,
    prefixes: Prefixes,
    write_log: WriteLog,
    keyring: Keyring,
    checks: Checks,
    /// Whether it last used a gateway.
    is_gated: bool,
    tally: Tally,
}

impl Application {
    /// Fails only if a promise is broken. Any other error is an outage, and is waited out.
    async fn run(mut self, is_finishing: Arc<AtomicBool>) -> Result<Tally> {
        loop {
            let is_last = is_finishing.load(Ordering::SeqCst);
            let session = self.checks.session();
            let Ok(Ok((mut etcd, found))) = timeout(CALL_LIMIT * 3, self.connect()).await else {
                sleep(PAUSE * 5).await;
                continue;
            };
            match self.checks.begin(session) {
                None => continue,
                Some(Mode::Suspended) => {}
                Some(Mode::Rebase) => self.write_log.rebase(&found),
                Some(Mode::Strict) => {
                    self.write_log.compare(&found)?;
                    self.tally.comparisons += 1;
                }
            }
            if is_last {
                return Ok(self.tally);
            }
            if !self.is_gated {
                self.trespass(&mut etcd).await?;
            }
            let mut failures = 0;
            for _ in 0..rand::random_range(STEPS) {
                sleep(PAUSE.mul_f64(rand::random_range(0.0..2.0))).await;
                match timeout(CALL_LIMIT, self.write(&mut etcd, session)).await {
                    Ok(Ok(())) => {
                        self.tally.writes += 1;
                        self.tally.gateway_writes += usize::from(self.is_gated);
                    }
                    Ok(Err(_)) if failures < 5 && self.checks.session() == session => failures += 1,
                    _ => break,
                }
            }
        }
    }

    /// Connects with the outputs as they are now, and reads all of its keys.
    async fn connect(&mut self) -> Result<(etcd_client::Client, Data)> {
        let (secret, config_map) =
            tokio::try_join!(self.outputs[0].data(), self.outputs[1].data())?;
        self.keyring.remember(&self.tenant, &secret);
        let access = Access::from_outputs(&secret, &config_map)?;
        let endpoint = access.endpoints.choose(&mut rand::rng()).context("no endpoint")?;
        let mut etcd = access.dial(endpoint).await?;
        // Through a gateway it reads every key, so one of a neighbour would fail the comparison.
        self.is_gated = config_map.contains_key("externalEndpoints");
        let prefix = if self.is_gated { "" } else { self.prefix.as_str() };
        let reply = etcd.get(prefix, Some(GetOptions::new().with_prefix())).await?;
        let found = reply.kvs().iter().map(|kv| Ok((kv.key_str()?.into(), kv.value_str()?.into())));
        let found = found.collect::<Result<_>>()?;
        Ok((etcd, found))
    }

    /// A put, a delete or a transaction of both; or a put under a lease.
    async fn write(&mut self, etcd: &mut etcd_client::Client, session: u64) -> Result<()> {
        let value = (SERIAL.fetch_add(1, Ordering::SeqCst) + 1).to_string();
        let new = format!("{}{value}", self.prefix);
        let is_full = self.write_log.count_certain() >= MOST_KEYS;
        let (mut options, mut leased) = (PutOptions::new(), None);
        let writes = match (rand::random_range(0..20), self.write_log.any_certain()) {
            (0, _) => {
                leased = Some(Instant::now() + LEASE_TTL);
                let lease = etcd.lease_grant(LEASE_TTL.as_secs().try_into()?, None).await?;
                options = options.with_lease(lease.id());
                vec![(new, Some(value))]
            }
            (1..6, Some(old)) => vec![(old, Some(value))],
            (6..10, Some(old)) => vec![(old, None), (new, Some(value))],
            (10.., Some(old)) if is_full => vec![(old, None)],
            _ => vec![(new, Some(value))],
        };

        writes.iter().for_each(|(key, value)| self.write_log.attempt(key, value.clone()));
        let operation = |(key, value): &(String, Option<String>)| match value {
            Some(value) => TxnOp::put(key.as_str(), value.as_str(), None),
            None => TxnOp::delete(key.as_str(), None),
        };
        match writes.as_slice() {
            [(key, Some(value))] => {
                drop(etcd.put(key.as_str(), value.as_str(), Some(options)).await?)
            }
            [(key, None)] => drop(etcd.delete(key.as_str(), None).await?),
            both => drop(
                etcd.txn(Txn::new().and_then(Vec::from_iter(both.iter().map(operation)))).await?,
            ),
        }
        // A restore may have brought back its account on an etcd that it has left.
        ensure!(self.checks.session() == session, "the answer may be from an etcd that went back");
        writes.into_iter().for_each(|(key, value)| self.write_log.acknowledge(&key, value, leased));
        Ok(())
    }

    /// Fails if it can read or write a key of a neighbour, of the operator, or next to its prefix.
    async fn trespass(&mut self, etcd: &mut etcd_client::Client) -> Result<()> {
        let root = self.prefix.trim_end_matches('/');
        let mut keys = self.prefixes.lock().unwrap_or_else(PoisonError::into_inner).clone();
        keys.retain(|prefix| *prefix != self.prefix);
        keys.extend([root.to_owned(), format!("{root}0"), "_etcdetcetc/probe".to_owned()]);
        let key = keys.choose(&mut rand::rng()).context("no key to try")?.as_str();

        let read = timeout(CALL_LIMIT, etcd.get(key, None)).await;
        ensure!(!matches!(read, Ok(Ok(_))), "the owner of {} could read {key}", self.prefix);
        match timeout(CALL_LIMIT, etcd.put(key, "trespass", None)).await {
            Ok(Ok(_)) => bail!("the owner of {} could write {key}", self.prefix),
            Ok(Err(error)) if error.to_string().contains("permission denied") => {
                self.tally.refusals += 1
            }
            _ => {}
        }
        Ok(())
    }
}
