//! One light writer, for stories that last minutes: it counts up, and times its longest wait.

use std::sync::{Arc, Mutex};

use etcd_client::Client;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use super::*;

const MOST_WRITES: usize = 20_000;
const MOST_TRIES: usize = 2000;
const PAUSE: Duration = Duration::from_millis(100);
/// With no answer for this long it also tries a new connection, as it may have met a member that is down.
const NEXT_TRY: Duration = Duration::from_millis(300);
const CALL_LIMIT: Duration = Duration::from_secs(3);
/// A member calls an election within two seconds, and a split vote takes as long again.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub struct Ticker {
    tenant: Tenant,
    prefix: String,
    /// When each write was acknowledged.
    acknowledged: Arc<Mutex<Vec<Instant>>>,
    _task: JoinSet<()>,
}

impl Ticker {
    pub async fn start(tenant: &Tenant) -> Result<Self> {
        let prefix = tenant
            .key(&format!("ticks-{}/", tenant.access().await?.list(&tenant.prefix()).await?.len()));
        let (acknowledged, mut task) = (Arc::<Mutex<Vec<_>>>::default(), JoinSet::new());
        task.spawn(tick(tenant.clone(), prefix.clone(), acknowledged.clone()));
        let ticker = Self { tenant: tenant.clone(), prefix, acknowledged, _task: task };
        ticker.goes_on().await?;
        Ok(ticker)
    }

    fn times(&self) -> Vec<Instant> {
        self.acknowledged.lock().unwrap().clone()
    }

    pub async fn goes_on(&self) -> Result<()> {
        let goal = self.times().len() + 3;
        let reached = async || (self.times().len() >= goal).then_some(()).context("they do not");
        self.tenant.eventually("the writes to go on", reached).await
    }

    /// Checks that etcd has every acknowledged write. Returns the longest wait for one.
    pub async fn finish(self) -> Result<Duration> {
        self.goes_on().await?;
        let times = self.times();
        let read = async || self.tenant.access().await?.list(&self.prefix).await;
        let held = self.tenant.eventually("the keys", read).await?;
        let lost =
            (0..times.len()).filter(|tick| !held.contains_key(&format!("{}{tick}", self.prefix)));
        let lost: Vec<usize> = lost.collect();
        ensure!(lost.is_empty(), "acknowledged writes are lost: {lost:?}");
        Ok(times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or_default())
    }

    /// Also checks that it never waited for longer than an election.
    pub async fn finish_unhindered(self) -> Result<()> {
        let wait = self.finish().await?;
        println!("the longest wait for a write was {wait:.1?}");
        ensure!(wait < LONGEST_WAIT, "a write waited for {wait:?}");
        Ok(())
    }
}

async fn tick(tenant: Tenant, prefix: String, acknowledged: Arc<Mutex<Vec<Instant>>>) {
    let mut connection = None;
    for next in 0..MOST_WRITES {
        let mut tries = JoinSet::new();
        for _ in 0..MOST_TRIES {
            let write = write(tenant.clone(), connection.take(), format!("{prefix}{next}"));
            tries.spawn(timeout(CALL_LIMIT, write));
            let next_try = Instant::now() + NEXT_TRY;
            while let Ok(Some(outcome)) = timeout_at(next_try, tries.join_next()).await {
                if let Ok(Ok(Ok(client))) = outcome {
                    connection = Some(client);
                    break;
                }
            }
            if connection.is_some() {
                break;
            }
            sleep_until(next_try).await;
        }
        if connection.is_none() {
            return;
        }
        acknowledged.lock().unwrap().push(Instant::now());
        sleep(PAUSE).await;
    }
}

async fn write(tenant: Tenant, connection: Option<Client>, key: String) -> Result<Client> {
    let mut client = match connection {
        Some(client) => client,
        None => tenant.access().await?.connect().await?,
    };
    client.put(key, "", None).await?;
    Ok(client)
}
