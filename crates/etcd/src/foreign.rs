//! Reads an etcd that is not ours, as the source of an import. Nothing here writes to it.

use std::sync::Arc;
use std::time::Duration;

use etcd_client::{GetOptions, KeyValue};
use tokio::time::{Instant, timeout};

use super::keys::{STORE_KEY, Store, decode};
use super::link::CALL_TIMEOUT;
use super::scan::Scan;
use super::timeline::{Evidence, Timeline};
use super::{Connection, Error, KeyRange, Result};

/// A search of the history reports how far it has got after this long.
const SEARCH_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Foreign {
    pub connection: Arc<Connection>,
    pub keys: KeyRange,
}

/// Which etcd answers, and how far it has got.
pub struct Sighting {
    /// In hex.
    pub cluster_id: String,
    pub revision: i64,
    /// Set if an operator serves tenants from it.
    pub store_id: Option<String>,
}

/// The result of a search for a client's write.
pub enum Search {
    /// There is none up to this revision.
    NoneUntil(i64),
    Found(Box<KeyValue>),
}

impl Connection {
    pub async fn sight(&self) -> Result<Sighting> {
        let reply = self.call(|mut etcd| async move { etcd.get(STORE_KEY, None).await }).await?;
        let store = reply.kvs().first().and_then(|kv| decode::<Store>(kv.key(), kv.value()).ok());
        let (cluster_id, revision) =
            reply.header().map_or((0, 0), |it| (it.cluster_id(), it.revision()));
        Ok(Sighting {
            cluster_id: format!("{cluster_id:016x}"),
            revision,
            store_id: store.map(|it| it.id),
        })
    }

    /// Like [`Connection::confirm`], for an etcd that has no store ID. Its cluster ID stands for that.
    pub async fn confirm_foreign(&self, timeline: &Timeline) -> Result<()> {
        let floor = timeline.reached().revision;
        let Sighting { cluster_id, revision, .. } = self.sight().await?;
        if cluster_id != timeline.store_id {
            return Err(timeline.mark_broken(Evidence::ClusterId));
        } else if revision < floor {
            return Err(timeline.mark_broken(Evidence::Revision(floor, revision)));
        }
        timeline.saw_revision(revision);
        timeline.check_unbroken()
    }
}

impl Foreign {
    /// Finds a client's write to the keys above the revision `after`. The end of a lease is none.
    pub async fn find_write(&self, after: i64) -> Result<Search> {
        match self.search_history(after).await {
            Err(Error::Compacted) => self.search_keys(after).await,
            outcome => outcome,
        }
    }

    async fn search_history(&self, after: i64) -> Result<Search> {
        let (goal, began) = (self.connection.revision().await?, Instant::now());
        if goal <= after {
            return Ok(Search::NoneUntil(after));
        }
        let (mut history, mut reached) = (self.connection.history(after + 1).await?, after);
        while reached < goal {
            let changes = timeout(CALL_TIMEOUT, history.next()).await??;
            let mut keys = changes.keys.into_iter().peekable();
            while let Some(kv) = keys.next() {
                let revision = kv.mod_revision();
                if self.keys.contains(kv.key())
                    && (kv.version() > 0 || !self.is_expiry(&kv).await?)
                {
                    return Ok(Search::Found(Box::new(kv)));
                }
                if keys.peek().map_or(!changes.is_fragment, |next| next.mod_revision() > revision) {
                    reached = revision;
                    if began.elapsed() > SEARCH_LIMIT {
                        return Ok(Search::NoneUntil(reached));
                    }
                }
            }
        }
        Ok(Search::NoneUntil(reached))
    }

    /// Whether the deleted key had a lease that is gone.
    async fn is_expiry(&self, deleted: &KeyValue) -> Result<bool> {
        let before =
            || Some(GetOptions::new().with_revision(deleted.mod_revision() - 1).with_keys_only());
        let reply = self
            .connection
            .call(|mut etcd| async move { etcd.get(deleted.key(), before()).await })
            .await?;
        match reply.kvs().first().map_or(0, KeyValue::lease) {
            0 => Ok(false),
            lease => Ok(self.connection.granted_ttl(lease).await?.is_none()),
        }
    }

    /// Without the history, only a put whose key still exists can be found.
    async fn search_keys(&self, after: i64) -> Result<Search> {
        let mut scan = Scan::of_range(&self.connection, self.keys.clone(), None);
        while let Some(page) = scan.next().await? {
            if let Some(kv) = page.into_iter().find(|kv| kv.mod_revision() > after) {
                return Ok(Search::Found(Box::new(kv)));
            }
        }
        Ok(Search::NoneUntil(scan.revision))
    }
}
