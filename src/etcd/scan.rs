//! Reads a whole prefix at one revision, in bounded memory.
//!
//! For every read with a limit, etcd walks its index to the end of the range, which makes small
//! pages quadratic. So a few large pages fetch keys alone, and values follow in closed ranges.

use std::collections::VecDeque;

use etcd_client::{GetOptions, GetResponse, KeyValue};

use super::{Connection, Error, Prefix, Result, revision};

/// Most tenants fit in this first read, and for the rest it shows how large values are.
const SAMPLE_KEYS: usize = 32;
const BATCH_BYTES: usize = 2 << 20;
const BATCH_KEYS: usize = 4096;
/// etcd loads the values of a keys-only page too, so their size bounds the page.
const PAGE_BYTES: usize = 64 << 20;
const PAGE_KEYS: usize = 20_000;
const REPLY_LIMIT: usize = 16 << 20;

pub struct Scan<'a> {
    connection: &'a Connection,
    end: Vec<u8>,
    /// Zero until the first read pins it.
    revision: i64,
    /// The first key not yet listed, while there may be one.
    unlisted: Option<Vec<u8>>,
    listed: VecDeque<Vec<u8>>,
    /// The mean size of a key with its value in the last batch.
    entry_bytes: Option<usize>,
    total: i64,
}

impl<'a> Scan<'a> {
    /// Without `revision`, it reads the present.
    pub fn new(connection: &'a Connection, prefix: &Prefix, revision: Option<i64>) -> Self {
        Self {
            connection,
            end: prefix.end(),
            revision: revision.unwrap_or(0),
            unlisted: Some(prefix.start()),
            listed: VecDeque::new(),
            entry_bytes: None,
            total: 0,
        }
    }

    /// Known after the first batch.
    pub fn revision(&self) -> i64 {
        self.revision
    }

    /// The number of keys in the whole scan, known after the first batch.
    pub fn total(&self) -> i64 {
        self.total
    }

    /// The next keys in order, with their values.
    pub async fn next(&mut self) -> Result<Option<Vec<KeyValue>>> {
        let batch = match self.entry_bytes {
            None => self.list(SAMPLE_KEYS, GetOptions::new()).await?,
            Some(entry_bytes) => {
                if self.listed.is_empty() {
                    let limit = (PAGE_BYTES / entry_bytes).clamp(SAMPLE_KEYS, PAGE_KEYS);
                    let page = self.list(limit, GetOptions::new().with_keys_only()).await?;
                    self.listed.extend(page.into_iter().map(|kv| kv.into_key_value().0));
                }
                self.fetch((BATCH_BYTES / entry_bytes).clamp(1, BATCH_KEYS)).await?
            }
        };
        let bytes: usize = batch.iter().map(|kv| kv.key().len() + kv.value().len()).sum();
        self.entry_bytes = Some(bytes.checked_div(batch.len()).unwrap_or(0).max(1));
        Ok(Some(batch).filter(|batch| !batch.is_empty()))
    }

    async fn list(&mut self, limit: usize, options: GetOptions) -> Result<Vec<KeyValue>> {
        let Some(start) = self.unlisted.clone() else {
            return Ok(Vec::new());
        };
        let options = options.with_range(self.end.clone());
        let (mut reply, _) =
            self.read(&start, limit, |limit| options.clone().with_limit(limit as i64)).await?;
        if self.revision == 0 {
            self.revision = revision(reply.header());
        }
        self.total = self.total.max(reply.count());
        self.unlisted =
            reply.kvs().last().filter(|_| reply.more()).map(|last| successor(last.key()));
        Ok(reply.take_kvs())
    }

    async fn fetch(&mut self, count: usize) -> Result<Vec<KeyValue>> {
        let Some(start) = self.listed.front() else {
            return Ok(Vec::new());
        };
        let through =
            |count: usize| GetOptions::new().with_range(successor(&self.listed[count - 1]));
        let (mut reply, count) = self.read(start, count.min(self.listed.len()), through).await?;
        self.listed.drain(..count);
        Ok(reply.take_kvs())
    }

    /// Reads `count` keys, or fewer where the reply would be too large, and says how many it asked for.
    async fn read(
        &self,
        start: &[u8],
        mut count: usize,
        options: impl Fn(usize) -> GetOptions,
    ) -> Result<(GetResponse, usize)> {
        loop {
            let reply_limit = if count > 1 { REPLY_LIMIT } else { usize::MAX };
            let options = &options(count).with_revision(self.revision);
            let reply = self.connection.call(|etcd| async move {
                let mut kv = etcd.kv_client().max_decoding_message_size(reply_limit);
                kv.get(start, Some(options.clone())).await
            });
            match reply.await {
                Err(Error::TooLarge(_)) if count > 1 => count = count.div_ceil(8),
                reply => return Ok((reply?, count)),
            }
        }
    }
}

fn successor(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

/// How much a prefix holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub keys: i64,
    /// Of keys and values.
    pub bytes: i64,
    pub key_bytes: i64,
}

impl Extent {
    pub fn add(&mut self, kv: &KeyValue) {
        self.count(kv.key(), kv.key().len() + kv.value().len());
    }

    pub fn count(&mut self, key: &[u8], with_value: usize) {
        self.keys += 1;
        self.key_bytes += key.len() as i64;
        self.bytes += with_value as i64;
    }
}

impl Connection {
    pub async fn measure(&self, prefix: &Prefix) -> Result<Extent> {
        let mut extent = Extent::default();
        let mut scan = Scan::new(self, prefix, None);
        while let Some(batch) = scan.next().await? {
            batch.iter().for_each(|kv| extent.add(kv));
        }
        Ok(extent)
    }
}
