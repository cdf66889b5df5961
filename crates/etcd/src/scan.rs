//! Reads a whole prefix at one revision, in bounded memory both here and in etcd.
//!
//! etcd loads every value that a read covers, even for a keys-only read, and no call reports their
//! sizes beforehand. So each read asks for few keys, and for fewer after large values.

use etcd_client::{GetOptions, GetResponse, KeyValue};

use super::keys::TENANTS;
use super::paging::Pager;
use super::{Connection, Error, KeyRange, Prefix, Result, revision};

/// With etcd's default request limit, one read makes it load less than 100 MiB.
const PAGE_KEYS: usize = 64;
/// Most tenants fit in the first page. For the others it shows how large the values are.
const FIRST_PAGE_KEYS: usize = 32;
/// Only root writes records, and each is small.
const RECORD_PAGE_KEYS: usize = 1024;
/// Larger pages save little more.
const MAX_PAGE_KEYS: usize = 1024;
const DEFAULT_REQUEST_BYTES: usize = 1536 << 10;
const PAGE_BYTES: usize = 2 << 20;
/// A larger reply is dropped unread, and requested again in smaller pages.
const REPLY_LIMIT: usize = 8 << 20;
/// The limit for a message that cannot be split. It is far above any usable `--max-request-bytes`.
pub(super) const LARGEST_MESSAGE: usize = 256 << 20;

pub struct Scan<'a> {
    connection: &'a Connection,
    pager: Pager,
    /// The revision that is read. Unless one was given, it is zero until the first page.
    pub revision: i64,
    /// The number of keys that the next read asks for.
    limit: usize,
    max_limit: usize,
    /// The number of keys in the whole scan, once the first page has been read.
    pub total: Option<i64>,
}

impl<'a> Scan<'a> {
    /// Without `revision`, it reads at the current revision.
    pub fn new(connection: &'a Connection, prefix: &Prefix, revision: Option<i64>) -> Self {
        Self::of_range(connection, prefix.into(), revision)
    }

    pub fn of_range(connection: &'a Connection, range: KeyRange, revision: Option<i64>) -> Self {
        Self {
            connection,
            pager: Pager::new(range.start, range.end),
            revision: revision.unwrap_or(0),
            limit: FIRST_PAGE_KEYS,
            max_limit: PAGE_KEYS,
            total: None,
        }
    }

    /// Allows larger pages, for a caller that knows that no key has more than `bytes` with its value.
    /// One read then makes etcd load no more than it could otherwise.
    pub fn with_largest_key(self, bytes: usize) -> Self {
        let max_limit =
            (PAGE_KEYS * DEFAULT_REQUEST_BYTES / bytes.max(1)).clamp(PAGE_KEYS, MAX_PAGE_KEYS);
        Self { max_limit, ..self }
    }

    /// Reads all tenants' records, in large pages.
    pub fn of_records(connection: &'a Connection) -> Self {
        Self::of_small_values(connection, &Prefix::folder(TENANTS), None)
    }

    /// Reads keys that no tenant can write, in large pages.
    pub fn of_small_values(
        connection: &'a Connection,
        prefix: &Prefix,
        revision: Option<i64>,
    ) -> Self {
        let scan = Self::new(connection, prefix, revision);
        Self { limit: RECORD_PAGE_KEYS, max_limit: RECORD_PAGE_KEYS, ..scan }
    }

    /// The next keys in order, with their values.
    pub async fn next(&mut self) -> Result<Option<Vec<KeyValue>>> {
        while let Some((start, end)) = self.pager.range() {
            let mut reply = match self.read(start, end).await {
                Err(Error::TooLarge(_)) if self.limit > 1 => {
                    self.limit = self.limit.div_ceil(8);
                    continue;
                }
                reply => reply?,
            };
            if self.revision == 0 {
                self.revision = revision(reply.header());
            }
            self.total.get_or_insert(reply.count());
            let page = reply.take_kvs();
            let keys: Vec<&[u8]> = page.iter().map(KeyValue::key).collect();
            self.pager.advance(&keys, reply.more(), reply.count());
            if let Some(largest) = page.iter().map(|kv| kv.key().len() + kv.value().len()).max() {
                let most = self.max_limit.min(self.limit * 2);
                self.limit = (PAGE_BYTES / largest.max(1)).clamp(1, most);
                return Ok(Some(page));
            }
        }
        Ok(None)
    }

    async fn read(&self, start: &[u8], end: &[u8]) -> Result<GetResponse> {
        let _permit = self.connection.pages.acquire().await;
        let reply_limit = if self.limit > 1 { REPLY_LIMIT } else { LARGEST_MESSAGE };
        let get = async |options: GetOptions| {
            let options = &options;
            let call = |etcd: etcd_client::Client| async move {
                let mut kv = etcd.kv_client().max_decoding_message_size(reply_limit);
                kv.get(start, Some(options.clone())).await
            };
            self.connection.call(call).await
        };
        let options = GetOptions::new().with_range(end).with_revision(self.revision);
        let options = options.with_limit(self.limit as i64);
        // All members that have the revision agree on it, so later pages can be serializable reads.
        if self.total.is_some() {
            match get(options.clone().with_serializable()).await {
                Err(Error::Refused(cause)) if cause.contains("future revision") => {}
                reply => return reply,
            }
        }
        get(options).await
    }
}

/// The size of a prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PrefixSize {
    pub keys: i64,
    /// The total size of the keys and values.
    pub bytes: i64,
    pub key_bytes: i64,
    /// The highest mod revision among the keys, or zero.
    pub newest_revision: i64,
    /// The revision that the prefix was read at.
    pub revision: i64,
}

impl PrefixSize {
    /// The size that the keys would have without `prefix`.
    pub fn without_prefix(self, prefix: &Prefix) -> Self {
        let hidden = self.keys * prefix.as_str().len() as i64;
        Self { bytes: self.bytes - hidden, key_bytes: self.key_bytes - hidden, ..self }
    }

    pub(crate) fn add(&mut self, kv: &KeyValue) {
        self.count(kv.key(), kv.key().len() + kv.value().len());
    }

    pub(crate) fn count(&mut self, key: &[u8], bytes_with_value: usize) {
        self.keys += 1;
        self.key_bytes += key.len() as i64;
        self.bytes += bytes_with_value as i64;
    }
}

impl Connection {
    pub async fn measure(&self, keys: impl Into<KeyRange>) -> Result<PrefixSize> {
        self.measure_at(keys, None, i64::MAX).await
    }

    /// Like `measure`, but `newest_revision` ignores keys that were modified after `ceiling`.
    pub async fn measure_until(&self, prefix: &Prefix, ceiling: i64) -> Result<PrefixSize> {
        self.measure_at(prefix, None, ceiling).await
    }

    /// Like `measure_until`, at `revision` if there is one.
    pub async fn measure_at(
        &self,
        keys: impl Into<KeyRange>,
        revision: Option<i64>,
        ceiling: i64,
    ) -> Result<PrefixSize> {
        let mut size = PrefixSize::default();
        let mut scan = Scan::of_range(self, keys.into(), revision);
        while let Some(page) = scan.next().await? {
            page.iter().for_each(|kv| size.add(kv));
            let revisions = page.iter().map(KeyValue::mod_revision).filter(|it| *it <= ceiling);
            size.newest_revision = revisions.fold(size.newest_revision, i64::max);
        }
        Ok(PrefixSize { revision: scan.revision, ..size })
    }
}
