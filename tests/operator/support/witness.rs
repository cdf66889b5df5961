//! A gateway tenant's clients on each replica. They swap keys, watch them, and check every number.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Instant,
};

use etcd_client::{Client, Compare, CompareOp, GetOptions, KeyValue, Txn, TxnOp, WatchOptions};
use tokio::{task::JoinSet, time::sleep};

use super::*;

const KEYS: usize = 12;
const LONGEST_RUN: Duration = Duration::from_secs(600);

/// A key's value, create revision, mod revision and version. A delete has the version 0.
type Entry = (String, i64, i64, i64);

fn entry(kv: &KeyValue) -> Result<(String, Entry)> {
    Ok((
        kv.key_str()?.to_owned(),
        (kv.value_str()?.to_owned(), kv.create_revision(), kv.mod_revision(), kv.version()),
    ))
}

#[derive(Default)]
struct Shared {
    is_over: AtomicBool,
    /// By replica.
    counts: [AtomicUsize; 2],
    slowest: Mutex<Duration>,
    /// What each write that was acknowledged has made of its key, by revision.
    written: Mutex<BTreeMap<i64, (String, Entry)>>,
}

pub struct Witness {
    access: Access,
    shared: Arc<Shared>,
    writers: JoinSet<Result<()>>,
    watchers: JoinSet<Result<Vec<(String, Entry)>>>,
}

impl Witness {
    /// Unless it `expects_outages`, each client has one connection and one stream, and no call may fail.
    pub async fn start(access: &Access, expects_outages: bool) -> Result<Self> {
        let (shared, mut writers, mut watchers) =
            (Arc::<Shared>::default(), JoinSet::new(), JoinSet::new());
        let start = access
            .connect()
            .await?
            .get("w/", None)
            .await?
            .header()
            .context("no header")?
            .revision();
        for replica in 0..2 {
            let access = through(access, replica);
            watchers.spawn(watch(access.clone(), start + 1, expects_outages));
            writers.spawn(write(access, replica, Arc::clone(&shared), expects_outages));
        }
        let mut witness = Self { access: access.clone(), shared, writers, watchers };
        witness.goes_on().await.map(|()| witness)
    }

    /// Waits until each key has been written again.
    pub async fn goes_on(&mut self) -> Result<()> {
        self.goes_on_through(&[0, 1]).await
    }

    pub async fn goes_on_through(&mut self, replicas: &[usize]) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let counts = || shared.counts.each_ref().map(|it| it.load(Ordering::Relaxed));
        let before = counts();
        let more = eventually("more writes", async || {
            replicas
                .iter()
                .all(|it| counts()[*it] > before[*it] + KEYS)
                .then_some(())
                .context("too few")
        });
        tokio::select! {
            more = more => more,
            Some(ended) = self.writers.join_next() => ended?.context("a writer has failed"),
            Some(ended) = self.watchers.join_next() => ended?.map(drop).context("a watcher has failed"),
        }
    }

    /// The slowest write since the last call of this.
    pub fn take_slowest(&self) -> Duration {
        std::mem::take(&mut self.shared.slowest.lock().unwrap())
    }

    /// Checks that each watch has had each write once and in order, and that the keys are what those add up to.
    pub async fn finish(mut self) -> Result<()> {
        self.goes_on().await?;
        self.shared.is_over.store(true, Ordering::Relaxed);
        self.writers.join_all().await.into_iter().collect::<Result<()>>()?;
        self.access.put("w/last", "").await?;
        let mut client = self.access.connect().await?;
        let listed = client.get("w/", Some(GetOptions::new().with_prefix())).await?;
        let listed = listed.kvs().iter().map(entry).collect::<Result<BTreeMap<_, _>>>()?;
        let watched = tokio::time::timeout(testbed::wait::PATIENCE, self.watchers.join_all()).await;
        for events in watched.context("a watch has not got to the end")? {
            let events = events?;
            ensure!(
                events.is_sorted_by(|(_, a), (_, b)| a.2 < b.2),
                "a watch has repeated an event"
            );
            let by_revision = BTreeMap::from_iter(events.iter().map(|event| (event.1.2, event)));
            for (revision, write) in &*self.shared.written.lock().unwrap() {
                let seen = by_revision.get(revision);
                ensure!(seen == Some(&write), "a writer was told {write:?}, and a watch {seen:?}");
            }
            let mut keys = BTreeMap::from_iter(events);
            keys.retain(|_, entry| entry.3 > 0);
            ensure!(keys == listed, "the events add up to {keys:?}, and there are {listed:?}");
        }
        Ok(())
    }
}

/// Each write is conditional on all three numbers of its key, as it last knew them.
async fn write(
    access: Access,
    replica: usize,
    shared: Arc<Shared>,
    expects_outages: bool,
) -> Result<()> {
    let (began, mut client, mut known) =
        (Instant::now(), access.connect().await?, BTreeMap::<String, Entry>::new());
    for step in (0..).take_while(|_| !shared.is_over.load(Ordering::Relaxed)) {
        ensure!(began.elapsed() < LONGEST_RUN, "the test takes too long");
        let (key, asked) = (format!("w/{replica}/{}", step % KEYS), Instant::now());
        let (_, created, modified, version) = known.get(&key).cloned().unwrap_or_default();
        let (is_delete, value) = (version > 0 && step % 29 == 0, step.to_string());
        let unchanged = [
            Compare::mod_revision(&*key, CompareOp::Equal, modified),
            Compare::create_revision(&*key, CompareOp::Equal, created),
            Compare::version(&*key, CompareOp::Equal, version),
        ];
        let operation =
            if is_delete { TxnOp::delete(&*key, None) } else { TxnOp::put(&*key, &*value, None) };
        match client.txn(Txn::new().when(unchanged).and_then([operation])).await {
            Ok(reply) if reply.succeeded() => {
                let revision = reply.header().context("no header")?.revision();
                let new = match is_delete {
                    true => (String::new(), 0, revision, 0),
                    false => (
                        value,
                        if version == 0 { revision } else { created },
                        revision,
                        version + 1,
                    ),
                };
                shared.written.lock().unwrap().insert(revision, (key.clone(), new.clone()));
                known.insert(key, if is_delete { Entry::default() } else { new });
                shared.counts[replica].fetch_add(1, Ordering::Relaxed);
                let mut slowest = shared.slowest.lock().unwrap();
                *slowest = asked.elapsed().max(*slowest);
            }
            outcome => {
                ensure!(
                    expects_outages,
                    "a swap of {key} at {:?} ended with {outcome:?}",
                    known.get(&key)
                );
                let found;
                (client, found) = read_anew(&access, &key).await?;
                known.insert(key, found);
            }
        }
        sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

/// Waits out an outage. Returns a new connection, and the key as it is now.
async fn read_anew(access: &Access, key: &str) -> Result<(Client, Entry)> {
    let began = Instant::now();
    loop {
        let read = async {
            let mut client = access.connect().await?;
            let found = client.get(key, None).await?.kvs().first().map(entry).transpose()?;
            anyhow::Ok((client, found.unwrap_or_default().1))
        };
        match read.await {
            Err(_) if began.elapsed() < testbed::wait::PATIENCE => {
                sleep(Duration::from_millis(100)).await
            }
            outcome => return outcome,
        }
    }
}

async fn watch(access: Access, start: i64, expects_outages: bool) -> Result<Vec<(String, Entry)>> {
    let (mut events, mut keys) = (Vec::<(String, Entry)>::new(), BTreeMap::new());
    for _ in 0..200 {
        let mut client: Client = read_anew(&access, "w/").await?.0;
        let next = events.last().map_or(start, |(_, last)| last.2 + 1);
        let options = WatchOptions::new().with_prefix().with_prev_key().with_start_revision(next);
        let mut stream = client.watch("w/", Some(options)).await.ok();
        while let Some(open) = &mut stream
            && let Ok(Some(response)) = open.message().await
        {
            ensure!(!response.canceled(), "the watch from {next} was cancelled: {response:?}");
            for event in response.events() {
                let (key, new) = entry(event.kv().context("no key")?)?;
                let (told, known) = (
                    event.prev_kv().map(entry).transpose()?.map(|it| it.1),
                    keys.insert(key.clone(), new.clone()),
                );
                ensure!(
                    told == known.filter(|it| it.3 > 0),
                    "before {new:?}, {key} is said to have been {told:?}"
                );
                events.push((key, new));
            }
            if keys.contains_key("w/last") {
                return Ok(events);
            }
        }
        ensure!(expects_outages, "the watch has ended");
        sleep(Duration::from_millis(200)).await;
    }
    anyhow::bail!("the watch keeps ending")
}
