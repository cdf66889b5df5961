//! Makes the source's changes on the target, in order.

use std::collections::BTreeSet;

use etcd_client::{KeyValue, Txn, TxnOp, TxnOpResponse};

use super::feed::{self, Change};
use super::writer::{MAX_TXN_BYTES, MAX_TXN_OPS};
use super::{Layout, Mirror, Result};
use crate::Connection;

/// Changes that can be made with their leases granted before them all, and revoked after them all.
#[derive(Default)]
struct Run {
    changes: Vec<Change>,
    used: BTreeSet<i64>,
    ended: BTreeSet<i64>,
}

impl Mirror {
    /// `events` are those of the source's whole layout. Returns by how many keys the tenant has grown.
    pub(super) async fn apply(&self, events: Vec<KeyValue>) -> Result<i64> {
        let (layouts, mut run, mut growth) = (&self.layouts, Run::default(), 0);
        let mut origins = self.source.origins_of(&layouts.from, &events).await?.into_iter();
        for kv in events {
            let (revision, is_delete) = (kv.mod_revision(), kv.version() == 0);
            let marked = layouts.from.area.as_ref().and_then(|area| area.marked_lease(kv.key()));
            // A client may grant an ID again.
            if run.ended.contains(&layouts.target_lease(kv.lease())) {
                self.apply_run(std::mem::take(&mut run)).await?;
            }
            if let Some(id) = marked {
                (if is_delete { &mut run.ended } else { &mut run.used })
                    .insert(layouts.to.lease(id));
            } else if layouts.from.keys.contains(kv.key()) {
                let origin = layouts.from.is_inherited(&kv).then(|| origins.next()).flatten();
                let kv = layouts.translate(kv, origin.flatten().as_ref())?;
                let creates = kv.version() == 1;
                growth += i64::from(creates) - i64::from(is_delete);
                run.used.extend(Some(kv.lease()).filter(|id| *id != 0));
                let writes = if is_delete { layouts.delete(kv.0.key) } else { layouts.put(kv) };
                run.changes.push(Change { writes, revision, creates });
            }
        }
        self.shared.progress.lock().total_keys += growth.max(0);
        self.apply_run(run).await.map(|()| growth)
    }

    async fn apply_run(&self, Run { changes, used, ended }: Run) -> Result<()> {
        self.leases.ensure(used, &self.writer).await?;
        for batch in feed::batches(changes) {
            self.writer.write(&batch).await?;
        }
        self.leases.end(ended).await
    }
}

impl Connection {
    /// The origin of each inherited key among `kvs`, in order.
    pub(super) async fn origins_of(
        &self,
        layout: &Layout,
        kvs: &[KeyValue],
    ) -> crate::Result<Vec<Option<KeyValue>>> {
        let inherited =
            kvs.iter().filter(|kv| layout.keys.contains(kv.key()) && layout.is_inherited(kv));
        let keys = Vec::from_iter(inherited.filter_map(|kv| layout.origin_key(kv.key())));
        let longest = keys.iter().map(Vec::len).max().unwrap_or(1);
        let mut origins = Vec::new();
        for keys in keys.chunks((MAX_TXN_BYTES / longest).clamp(1, MAX_TXN_OPS / 2)) {
            origins.extend(self.get_all(keys, 0).await?);
        }
        Ok(origins)
    }

    /// Reads a few small keys in one call. The revision 0 is the current one.
    pub(super) async fn get_all(
        &self,
        keys: &[impl AsRef<[u8]>],
        revision: i64,
    ) -> crate::Result<Vec<Option<KeyValue>>> {
        let options = || Some(etcd_client::GetOptions::new().with_revision(revision));
        let reads = Vec::from_iter(keys.iter().map(|key| TxnOp::get(key.as_ref(), options())));
        let found = |response| match response {
            TxnOpResponse::Get(mut found) => found.take_kvs().pop(),
            _ => None,
        };
        let reply = self.transact(Txn::new().and_then(reads)).await?;
        Ok(reply.op_responses().into_iter().map(found).collect())
    }
}
