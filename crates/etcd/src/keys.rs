//! The operator's own keys in etcd, and the versioned JSON of their values.
//!
//! These are stored formats. A change that an older reader would get wrong needs a new `version`.

use etcd_client::KeyValue;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::{Error, Result};

/// The prefix of all the operator's keys.
pub const RESERVED: &str = "_etcdetcetc/";
pub(super) const STORE_KEY: &str = "_etcdetcetc/store";
pub(super) const TIMELINE_KEY: &str = "_etcdetcetc/store/timeline";
pub const TENANTS: &str = "_etcdetcetc/tenants/";
/// The record of a tenant's other keys in the same etcd, during and after a move that stays there.
pub const COPIES: &str = "_etcdetcetc/copies/";
/// Present while a backup is being loaded. Such a store gets no ID, since it is not whole.
pub(super) const LOADING_KEY: &str = "_etcdetcetc/loading";

const FORMAT_VERSION: u32 = 1;
/// That of a record with an area. A release that knows no gateway would take the tenant for empty.
pub(super) const AREA_VERSION: u32 = 2;

/// The value of `STORE_KEY`.
#[derive(Serialize, Deserialize)]
pub(super) struct Store {
    pub id: String,
}

/// The value of `TIMELINE_KEY`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Marker {
    pub id: String,
    /// The timeline that the restored data came from.
    pub previous: Option<String>,
    /// etcd's cluster ID when the marker was written, in hex.
    pub cluster_id: String,
    /// A raft index from just before the marker was written.
    pub raft_index: i64,
    /// The key's mod revision.
    #[serde(skip)]
    pub revision: i64,
}

impl Marker {
    pub(super) fn read(kv: &KeyValue) -> Result<Self> {
        Ok(Self { revision: kv.mod_revision(), ..decode(kv.key(), kv.value())? })
    }
}

#[derive(Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

pub(super) fn encode(body: impl Serialize) -> Result<Vec<u8>> {
    encode_as(FORMAT_VERSION, body)
}

pub(super) fn encode_as(version: u32, body: impl Serialize) -> Result<Vec<u8>> {
    let versioned = Versioned { version, body };
    serde_json::to_vec(&versioned).map_err(|error| Error::Refused(error.to_string()))
}

pub(super) fn decode<T: DeserializeOwned>(key: &[u8], value: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
        area: Option<IgnoredAny>,
    }
    let unreadable = |fault: String| Error::UnreadableRecord {
        key: String::from_utf8_lossy(key).into_owned(),
        fault,
    };
    let damaged = |_| unreadable("is damaged; restore it from a backup".to_owned());
    let Header { version, area } = serde_json::from_slice(value).map_err(damaged)?;
    let has_area = is_record(key) && area.is_some();
    match version {
        FORMAT_VERSION => serde_json::from_slice(value).map_err(damaged),
        AREA_VERSION if has_area => serde_json::from_slice(value).map_err(damaged),
        other => Err(unreadable(format!("has format version {other}; upgrade the operator"))),
    }
}

pub(super) fn store_value(id: &str) -> Result<Vec<u8>> {
    encode(Store { id: id.to_owned() })
}

pub fn is_record(key: &[u8]) -> bool {
    [TENANTS, COPIES].iter().any(|prefix| key.starts_with(prefix.as_bytes()))
}

/// The role that a record's key names.
pub(super) fn role_of(record_key: &[u8]) -> String {
    String::from_utf8_lossy(record_key.get(TENANTS.len()..).unwrap_or_default()).into_owned()
}
