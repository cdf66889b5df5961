//! The recorder and the restores against a real etcd, with a folder as their store.

mod damage;
mod history;
mod load;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use etcd::timeline::{Position, Timeline};
use etcd::{Connection, KeyRange};
use etcd_client::{Client, GetOptions};
use testbed::etcd::Clients;
use testbed::sandbox::Folder;
use testbed::{Etcd, eventually};
use tokio::task::JoinSet;

use crate::*;

struct Rig {
    etcd: Etcd,
    client: Client,
    settings: Settings,
    timeline: Arc<Timeline>,
    folder: Folder,
}

/// Dropping it is a crash: nothing more is written.
struct Running {
    _task: JoinSet<()>,
    recorder: Recorder,
}

fn cluster() -> ClusterName {
    ClusterName { namespace: "platform".into(), name: "hub".into() }
}

async fn start_etcd() -> Result<(Etcd, Arc<Connection>)> {
    let etcd = Etcd::builder().clients(Clients::Plain).start().await?;
    let connection = etcd::testing::connect(&etcd.endpoints()[0], &etcd.root_password)?;
    Ok((etcd, Arc::new(connection)))
}

impl Rig {
    async fn start(keys: Keys) -> Result<Self> {
        let ((etcd, connection), folder) = (start_etcd().await?, Folder::new("store")?);
        connection.assign_store_id().await?;
        let id = connection.report().await?.store_id.context("no store ID")?;
        let settings = Settings {
            store: Store::open(Location::Folder(folder.path().into()), None, keys)?,
            connection,
            schedule: Schedule::parse("0 0 29 2 *")?,
            flush_interval: Duration::from_millis(100),
            retention: Duration::from_secs(3600),
            audit_interval: Duration::from_secs(3600),
            request: None,
            keeps_all: false,
        };
        let timeline = Arc::new(Timeline::new(id.clone(), id, Position::default()));
        Ok(Self { client: etcd.root().connect().await?, etcd, settings, timeline, folder })
    }

    fn record(&self) -> Running {
        let pin = || Arc::new(AtomicI64::new(i64::MAX));
        let timeline = Arc::clone(&self.timeline);
        let source = Source {
            cluster: cluster(),
            owner_id: "owner".into(),
            restored_from: None,
            timeline,
            log_pin: pin(),
            base_pin: pin(),
        };
        let (recorder, work) = Recorder::new(source, self.settings.clone(), || {});
        Running { _task: JoinSet::from_iter([work]), recorder }
    }

    async fn catalog(&self) -> Result<Catalog> {
        Ok(Catalog::read(&self.settings.store, &cluster()).await?)
    }

    /// Waits until the store has etcd's present revision, and a window.
    async fn saved(&self, running: &Running) -> Result<i64> {
        let (revision, handle) = (self.etcd.revision().await?, running.recorder.handle());
        eventually("the log to be current", async || {
            handle.flush(revision, 0).await;
            ensure!(handle.progress().has_base(), "there is no window");
            Ok(revision)
        })
        .await
    }

    /// Waits until the new base is verified, and has begun to serve.
    async fn take_base(&mut self, running: &Running) -> Result<()> {
        self.settings.request = Some(uuid::Uuid::new_v4().to_string());
        running.recorder.update(self.settings.clone());
        eventually("a verified base", async || {
            let chain = running.recorder.handle().progress().chain.context("no chain")?;
            let base = chain
                .bases()
                .last()
                .filter(|it| it.verified.is_some())
                .context("it is not verified")?;
            ensure!(
                chain.summary.request == self.settings.request
                    && chain.seconds().contains(&base.time)
            );
            Ok(())
        })
        .await
    }

    /// What etcd itself says that it had at `revision`.
    async fn keys_at(&self, revision: i64) -> Result<Vec<Entry>> {
        let options = GetOptions::new().with_all_keys().with_revision(revision);
        let mut reply = self
            .client
            .kv_client()
            .max_decoding_message_size(usize::MAX)
            .get("", Some(options))
            .await?;
        Ok(reply.take_kvs().into_iter().map(Entry::from).collect())
    }

    async fn verify(&self, store: &Store) -> Result<Vec<Error>> {
        let catalog = Catalog::read(store, &cluster()).await?;
        let mut damage = Vec::from_iter(catalog.unreadable.iter().map(|it| it.error.clone()));
        for chain in &catalog.chains {
            damage.extend(verify_chain(store, chain, || {}).await?);
        }
        Ok(damage)
    }

    fn files(&self) -> Result<Vec<PathBuf>> {
        let (mut files, mut folders) = (Vec::new(), vec![self.folder.path().to_owned()]);
        while let Some(folder) = folders.pop() {
            for entry in folder.read_dir()? {
                let path = entry?.path();
                if path.is_dir() { folders.push(path) } else { files.push(path) }
            }
        }
        files.sort();
        Ok(files)
    }
}

/// Without the TTLs, which a read of etcd does not show.
async fn read(
    snapshot: &Snapshot,
    range: KeyRange,
    budget: Option<usize>,
) -> crate::Result<Vec<Entry>> {
    let (mut fold, mut entries) = (snapshot.read(range).await?, Vec::new());
    fold.budget = budget.unwrap_or(fold.budget);
    while let Some(entry) = fold.next().await? {
        entries.push(Entry { ttl: 0, ..entry });
    }
    Ok(entries)
}
