//! What the objects of a chain hold.
//!
//! These are stored formats. A change that an older reader would get wrong needs a new version in
//! [`crate::object`].

use aws_lc_rs::digest::{Context, SHA256};
use etcd::KeyRange;
use etcd_client::KeyValue;
use serde::{Deserialize, Serialize};
use serde_with::hex::Hex;

use crate::clock::{Mark, Window};
use crate::layout::BaseId;

/// Keys can be as large as values, so an index keeps only their start.
const INDEXED_KEY_BYTES: usize = 96;

/// One key at one revision.
#[derive(Clone, PartialEq, Eq, prost::Message)]
pub struct Entry {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(int64, tag = "2")]
    pub create_revision: i64,
    #[prost(int64, tag = "3")]
    pub mod_revision: i64,
    /// 0 if the key was deleted.
    #[prost(int64, tag = "4")]
    pub version: i64,
    #[prost(bytes = "vec", tag = "5")]
    pub value: Vec<u8>,
    #[prost(int64, tag = "6")]
    pub lease: i64,
    /// The lease's granted TTL in seconds. It is 0 if the lease ended before it could be read.
    #[prost(int64, tag = "7")]
    pub ttl: i64,
}

impl From<KeyValue> for Entry {
    fn from(kv: KeyValue) -> Self {
        let (create_revision, mod_revision) = (kv.create_revision(), kv.mod_revision());
        let (version, lease) = (kv.version(), kv.lease());
        let (key, value) = kv.into_key_value();
        Self { key, create_revision, mod_revision, version, value, lease, ttl: 0 }
    }
}

impl Entry {
    pub fn is_delete(&self) -> bool {
        self.version == 0
    }

    /// About how much memory it takes.
    pub(crate) fn weight(&self) -> usize {
        self.key.len() + self.value.len() + size_of::<Self>()
    }

    pub(crate) fn known_ttl(&self) -> Option<i64> {
        Some(self.ttl).filter(|ttl| *ttl > 0)
    }
}

/// Entries in the order of their keys. The changes of one key are in etcd's order, also within a revision.
#[derive(prost::Message)]
pub(crate) struct Block {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<Entry>,
}

/// A SHA-256.
#[serde_with::serde_as]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Digest(#[serde_as(as = "Hex")] pub [u8; 32]);

impl Digest {
    pub fn of(parts: &[&[u8]]) -> Self {
        let (mut context, mut digest) = (Context::new(&SHA256), Self::default());
        parts.iter().for_each(|part| context.update(part));
        digest.0.copy_from_slice(context.finish().as_ref());
        digest
    }
}

/// Identifies the changes of one revision, in whatever order they come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    pub puts: Digest,
    pub deletes: Digest,
}

impl Fingerprint {
    /// `None` if there is no change.
    pub fn of(changes: &[Entry]) -> Option<Self> {
        let mut fingerprint = Self::default();
        for change in changes {
            let length = (change.key.len() as u64).to_be_bytes();
            let digest = Digest::of(&[&length, &change.key, &change.value]);
            let sum =
                if change.is_delete() { &mut fingerprint.deletes } else { &mut fingerprint.puts };
            sum.0.iter_mut().zip(digest.0).for_each(|(sum, byte)| *sum ^= byte);
        }
        (!changes.is_empty()).then_some(fingerprint)
    }
}

/// The start of the first and of the last key of a block or a part.
#[serde_with::serde_as]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KeySpan {
    #[serde_as(as = "Hex")]
    first: Vec<u8>,
    #[serde_as(as = "Hex")]
    last: Vec<u8>,
}

fn indexed(key: &[u8]) -> &[u8] {
    &key[..key.len().min(INDEXED_KEY_BYTES)]
}

impl KeySpan {
    /// `entries` are sorted by key.
    pub fn of(entries: &[Entry]) -> Self {
        let start = |entry: Option<&Entry>| entry.map_or(&[][..], |it| indexed(&it.key)).to_vec();
        Self { first: start(entries.first()), last: start(entries.last()) }
    }

    pub fn may_overlap(&self, range: &KeyRange) -> bool {
        range.ends_after(&self.first) && indexed(&range.start) <= &*self.last
    }
}

/// Whose chain it is. None of this changes.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Origin {
    pub store_id: String,
    pub timeline: String,
    /// The owner ID of the operator that writes it.
    pub owner_id: String,
    /// A digest of the age public key that it is encrypted to.
    pub key_id: Option<String>,
    /// The store whose backup this one was loaded from.
    pub restored_from: Option<String>,
}

/// The only object that is overwritten. Without it, the loss of the last segments would not show.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Head {
    pub origin: Origin,
    #[serde(flatten)]
    pub state: HeadState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state")]
pub(crate) enum HeadState {
    /// The first segment is about to be written.
    Starting,
    /// The log has this segment, and may have later ones.
    Recording { sequence: u64, digest: Digest },
    /// The chain is being deleted.
    Expired,
}

/// The header of one object of the log. Times are seconds since 1970.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Segment {
    /// The digest of the segment before it.
    pub previous: Option<Digest>,
    pub time: i64,
    /// It holds every change above `after`, up to and including `revision`.
    pub after: i64,
    pub revision: i64,
    /// The changes of `revision`, once they have been seen.
    pub fingerprint: Option<Fingerprint>,
    /// The size of the log's entries since the chain began.
    pub log_bytes: u64,
    /// The seconds that it adds to the log.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub marks: Vec<Mark>,
    /// The last mark of the log so far.
    pub last_mark: Option<Mark>,
    /// Since when every second has a mark.
    pub marked_since: Option<i64>,
    /// Present if it has changed.
    pub summary: Option<Summary>,
    /// The last segment that has a summary.
    pub summary_at: u64,
}

/// What seldom changes in a chain.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Summary {
    /// As in the head, which may be lost.
    pub origin: Origin,
    pub began: i64,
    /// The oldest first. The log begins before the first base, so there may be none yet.
    pub bases: Vec<Base>,
    /// The earlier spans in which every second has a mark.
    pub spans: Vec<Window>,
    /// The last request for a base that was carried out.
    pub request: Option<String>,
}

/// A base, as its chain lists it.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Base {
    #[serde(flatten)]
    pub(crate) id: BaseId,
    /// The first second that it serves.
    pub time: i64,
    pub keys: u64,
    pub(crate) bytes: u64,
    pub(crate) parts: usize,
    /// The digest of its index.
    pub(crate) digest: Digest,
    /// The first segment that it needs.
    pub(crate) first_segment: u64,
    /// The segment that added it. The base before it needs none after this.
    pub(crate) added_at: u64,
    /// The log's size at `first_segment`.
    pub(crate) log_bytes: u64,
    /// When it was read back and found whole.
    pub verified: Option<i64>,
    pub(crate) fault: Option<Fault>,
}

impl Base {
    pub fn revision(&self) -> i64 {
        self.id.revision
    }
}

/// Why the time from a base to the next one is in no window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Fault {
    /// An object of the base or of its log is damaged. A restore that does not need it still works.
    Damaged,
    /// The base and its log do not add up to the next base, so none of that log can be trusted.
    Diverged,
}

/// The header of a base's index. It describes the base fully, in case the log is lost.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Index {
    pub origin: Origin,
    pub revision: i64,
    pub time: i64,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    #[serde(flatten)]
    pub span: KeySpan,
    pub digest: Digest,
}

/// The header of a part of a base, which has only blocks.
#[derive(Serialize, Deserialize)]
pub(crate) struct Empty {}
