//! Fills an etcd, or one prefix, that has no keys yet.
//!
//! Each key is put once, so a write that is repeated or lands late does no harm until the load ends.
//! A load of a whole etcd keeps a marker there until then, and the marker guards each write.

use std::sync::Arc;

use etcd_client::{Compare, CompareOp, GetOptions, PutOptions, Txn, TxnOp};
use serde::{Deserialize, Serialize};

use super::keys::{LOADING_KEY, STORE_KEY, decode, encode, store_value};
use super::mirror::{MAX_TXN_BYTES, MAX_TXN_OPS, Write};
use super::{Connection, Error, KeyRange, Result};

/// The value of `LOADING_KEY`.
#[derive(Serialize, Deserialize)]
struct Loading {
    source: String,
}

pub struct Loader {
    connection: Arc<Connection>,
    guards: Vec<Compare>,
}

impl Connection {
    /// The source of a load that has begun here, and has not ended.
    pub async fn unfinished_load(&self) -> Result<Option<String>> {
        let reply = self.call(|mut etcd| async move { etcd.get(LOADING_KEY, None).await }).await?;
        let marker = reply.kvs().first().map(|kv| decode::<Loading>(kv.key(), kv.value()));
        Ok(marker.transpose()?.map(|it| it.source))
    }

    /// Fails with `Exists` unless etcd is empty, or holds a part of `source`. Returns whether it does.
    pub async fn check_loadable(&self, source: &str) -> Result<bool> {
        match self.unfinished_load().await? {
            Some(earlier) if earlier == source => Ok(true),
            Some(earlier) => Err(Error::Exists(format!("it holds a part of {earlier}"))),
            None => self.check_empty(&KeyRange::all()).await.map(|()| false),
        }
    }

    /// Fails with `Exists` if `range` has keys.
    pub async fn check_empty(&self, range: &KeyRange) -> Result<()> {
        let count = || Some(GetOptions::new().with_range(&*range.end).with_count_only());
        let reply = self.call(|mut etcd| async move { etcd.get(&*range.start, count()).await });
        match reply.await?.count() {
            0 => Ok(()),
            count => Err(Error::Exists(format!("it has {count} keys there already"))),
        }
    }
}

impl Loader {
    /// Begins a load of a whole etcd, or goes on with one of the same `source`.
    /// It fails with `Exists` if etcd holds anything else.
    pub async fn of_store(connection: Arc<Connection>, source: &str) -> Result<Self> {
        let marker = encode(Loading { source: source.to_owned() })?;
        if !connection.check_loadable(source).await? {
            let absent = |key| Compare::create_revision(key, CompareOp::Equal, 0);
            let put = TxnOp::put(LOADING_KEY, marker.clone(), None);
            connection.guarded([STORE_KEY, LOADING_KEY].map(absent).into(), vec![put]).await?;
        }
        Ok(Self { connection, guards: vec![Compare::value(LOADING_KEY, CompareOp::Equal, marker)] })
    }

    /// Like [`Loader::of_store`], but with no marker, so that it needs no access outside `range`.
    pub async fn of_range(connection: Arc<Connection>, range: &KeyRange) -> Result<Self> {
        connection.check_empty(range).await?;
        Ok(Self { connection, guards: Vec::new() })
    }

    pub fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    /// Applies `writes` in order, in the largest transactions that etcd accepts.
    pub async fn write(&self, mut writes: &[Write]) -> Result<()> {
        let mut most = MAX_TXN_OPS;
        while let Some(first) = writes.first() {
            let mut bytes = 0;
            let fits = |write: &&Write| {
                bytes += write.bytes();
                bytes <= MAX_TXN_BYTES
            };
            let count = writes.iter().take(most).take_while(fits).count().max(1);
            let operations = writes[..count].iter().map(Write::operation).collect::<Vec<_>>();
            let txn = Txn::new().when(self.guards.clone()).and_then(operations);
            match (self.connection.transact(txn).await, first) {
                (Ok(reply), _) if reply.succeeded() => {}
                (Ok(_), _) => return Err(Error::Raced),
                (Err(Error::TooLarge(_)), _) if count > 1 => {
                    most = count / 2;
                    continue;
                }
                // A value can fit in a put and not in a transaction.
                (Err(Error::TooLarge(_)), Write::Put { key, value, lease }) => {
                    let options = || Some(PutOptions::new().with_lease(*lease));
                    let put = |mut etcd: etcd_client::Client| async move {
                        etcd.put(&key[..], &value[..], options()).await
                    };
                    self.connection.call(put).await?;
                }
                (Err(error), _) => return Err(error),
            }
            writes = &writes[count..];
        }
        Ok(())
    }

    /// Removes the marker, and gives the store a new ID in the same transaction.
    pub async fn finish(self) -> Result<()> {
        if self.guards.is_empty() {
            return Ok(());
        }
        let id = store_value(&uuid::Uuid::new_v4().to_string())?;
        let operations = vec![TxnOp::delete(LOADING_KEY, None), TxnOp::put(STORE_KEY, id, None)];
        self.connection.guarded(self.guards, operations).await.map(drop)
    }
}
