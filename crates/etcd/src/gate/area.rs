//! Where etcd holds the keys of a tenant that is served through a gateway, and how its clients see them.
//!
//! These are stored formats. A change that an older reader would get wrong needs a new `version`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Metadata, Origin};
use crate::Prefix;

/// All that a gateway's etcd user may read and write.
pub const ROOT: &str = "_etcdetcetc/gw/";
/// What every replica watches.
pub const WATCHED: &str = "_etcdetcetc/gw/meta/";
pub const GATES: &str = "_etcdetcetc/gw/meta/gates/";
pub const REPLICAS: &str = "_etcdetcetc/gw/meta/replicas/";

const ID_DIGITS: usize = 16;

/// Sixteen hex digits, so that no area lies within another.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, derive_more::Display)]
#[serde(try_from = "String")]
pub struct AreaId(String);

impl TryFrom<String> for AreaId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_valid = text.len() == ID_DIGITS && text.bytes().all(|it| it.is_ascii_hexdigit());
        is_valid.then_some(Self(text)).ok_or("an area's ID is 16 hex digits")
    }
}

/// The part of an etcd that holds one tenant's whole key space. Each move makes a new one.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Area {
    pub id: AreaId,
    /// The name of the EtcdGateway that serves it.
    pub gateway: String,
    /// Hidden from the tenant, which therefore cannot name a neighbour's lease.
    pub lease_salt: i64,
    /// The timeline that `revision_offset` was chosen on.
    pub timeline: String,
    /// Clients see each of etcd's revisions plus this.
    pub revision_offset: i64,
    /// Clients' revisions below this count as compacted, as those from before a rollback do.
    pub first_revision: i64,
    /// Set if a move has brought the keys here.
    pub seal: Option<Box<Seal>>,
}

/// The end of a copy. A key that etcd created before it is *inherited*, and has an [`Origin`].
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Seal {
    /// A revision of etcd above every write of the copy, and below every later one.
    pub revision: i64,
    /// What clients count that revision as. It is above all that they saw before the move.
    pub client_revision: i64,
    /// Where the history before it is, if the same gateway served the tenant there.
    pub source: Option<Source>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// The name of the EtcdCluster.
    pub cluster: String,
    pub area: AreaId,
    /// The revision of that etcd at which its gate was fenced.
    pub fence: i64,
}

impl Area {
    pub fn new(gateway: &str, timeline: &str) -> Self {
        Self {
            id: AreaId(format!("{:016x}", rand::random::<u64>())),
            gateway: gateway.to_owned(),
            lease_salt: rand::random_range(1..i64::MAX),
            timeline: timeline.to_owned(),
            revision_offset: 0,
            first_revision: 0,
            seal: None,
        }
    }

    /// An empty area in place of this one, in which clients go on counting revisions as before.
    pub fn successor(&self) -> Self {
        let Self { revision_offset, first_revision, .. } = *self;
        Self { revision_offset, first_revision, ..Self::new(&self.gateway, &self.timeline) }
    }

    /// The area after a rollback that has left etcd at `revision`.
    ///
    /// Nobody knows the last revision that a client saw. No etcd makes a million in a second, so the
    /// time in microseconds is above it, even if the same snapshot is restored twice.
    pub fn rebased(&self, timeline: &str, revision: i64, now: Timestamp) -> Self {
        const LEAST_JUMP: i64 = 1 << 30;
        let jumped = self.revision_offset.saturating_add(revision).saturating_add(LEAST_JUMP);
        let first_revision = now.as_microsecond().max(jumped);
        let (timeline, revision_offset) = (timeline.to_owned(), first_revision - revision);
        Self { timeline, revision_offset, first_revision, ..self.clone() }
    }

    /// The area of a finished copy. Clients' revisions below `first_revision` count as compacted.
    pub fn sealed(&self, seal: Seal, first_revision: i64) -> Self {
        let revision_offset = seal.client_revision - seal.revision;
        Self { revision_offset, first_revision, seal: Some(Box::new(seal)), ..self.clone() }
    }

    pub fn source(&self) -> Option<&Source> {
        self.seal.as_ref()?.source.as_ref()
    }

    /// The client's revision from which on this area has the tenant's history.
    pub fn since(&self) -> i64 {
        self.seal.as_ref().map_or(0, |seal| seal.client_revision)
    }

    /// Whether etcd's `revision` is that of a write of the copy.
    pub fn is_copied(&self, revision: i64) -> bool {
        self.seal.as_ref().is_some_and(|seal| (1..seal.revision).contains(&revision))
    }

    pub fn client_revision(&self, revision: i64) -> i64 {
        if revision > 0 { revision.saturating_add(self.revision_offset) } else { revision }
    }

    /// A key's metadata as clients see it. `None` if the key is inherited and `origin` is not its own.
    pub fn shown(&self, stored: Metadata, origin: Option<Origin>) -> Option<Metadata> {
        let mod_revision = self.client_revision(stored.mod_revision);
        if !self.is_copied(stored.create_revision) {
            let create_revision = self.client_revision(stored.create_revision);
            return Some(Metadata { create_revision, mod_revision, ..stored });
        }
        let origin = origin.filter(|it| it.stored.create_revision == stored.create_revision)?;
        if self.is_copied(stored.mod_revision) {
            return Some(origin.shown);
        }
        let version = stored.version.saturating_add(origin.version_offset());
        Some(Metadata { mod_revision, version, ..origin.shown })
    }

    pub fn root(&self) -> Prefix {
        Prefix::folder(&format!("{ROOT}{}", self.id))
    }

    /// The tenant's keys, each behind this prefix.
    pub fn data(&self) -> Prefix {
        Prefix::folder(&self.key("k"))
    }

    /// One key for each lease, which is attached to it.
    pub fn lease_markers(&self) -> Prefix {
        Prefix::folder(&self.key("l"))
    }

    pub fn lease_marker(&self, client_id: i64) -> String {
        format!("{}{:016x}", self.lease_markers(), client_id.cast_unsigned())
    }

    /// The client's ID of the lease that `key` marks.
    pub fn marked_lease(&self, key: &[u8]) -> Option<i64> {
        let digits = key.strip_prefix(self.lease_markers().as_str().as_bytes())?;
        u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok().map(u64::cast_signed)
    }

    /// The [`Origin`] of each inherited key, under the client's name for it. None changes after the seal.
    pub fn origins(&self) -> Prefix {
        Prefix::folder(&self.key("o"))
    }

    /// Holds the revision that the tenant last compacted at, in decimal.
    pub fn compaction_key(&self) -> String {
        self.key("compacted")
    }

    /// What the replicas have counted against the quota. It can be deleted at any time.
    pub fn quota(&self) -> Prefix {
        Prefix::folder(&self.key("quota"))
    }

    pub fn count_key(&self) -> String {
        self.key("quota/count")
    }

    pub fn epoch_key(&self) -> String {
        self.key("quota/epoch")
    }

    fn key(&self, name: &str) -> String {
        format!("{ROOT}{}/{name}", self.id)
    }

    /// Turns a client's lease ID into etcd's, and back. Zero means no lease on both sides.
    pub fn translate_lease(&self, id: i64) -> i64 {
        if id == 0 || id == self.lease_salt { id } else { id ^ self.lease_salt }
    }

    /// Whether a backup that is loaded into a new etcd keeps `key`. The rest is made anew.
    pub fn is_tenant_data(key: &[u8]) -> bool {
        let rest = key.strip_prefix(ROOT.as_bytes()).and_then(|rest| rest.get(ID_DIGITS..));
        !key.starts_with(WATCHED.as_bytes())
            && rest.is_some_and(|rest| rest.starts_with(b"/k/") || rest.starts_with(b"/l/"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_loaded_backup_keeps_keys_and_leases_and_no_gate() {
        let area = Area::new("main", "t");
        let kept = |key: String| Area::is_tenant_data(key.as_bytes());
        assert!(kept(format!("{}a", area.data())) && kept(format!("{}1", area.lease_markers())));
        assert!(!kept(area.compaction_key()) && !kept(format!("{}count", area.quota())));
        assert!(!kept(format!("{GATES}12345/k/")) && !kept(ROOT.into()));
    }

    #[test]
    fn revisions_rise_when_one_snapshot_is_restored_twice() {
        let (area, now) = (Area::new("main", "t"), Timestamp::now());
        let first = area.rebased("u", 500, now);
        let second = area.rebased("v", 500, now + jiff::SignedDuration::from_secs(2));
        assert_eq!(first.first_revision, first.revision_offset + 500);
        assert!(second.first_revision > first.first_revision + 1_000_000);
        assert!(first.rebased("w", 9, Timestamp::UNIX_EPOCH).first_revision > first.first_revision);
    }

    proptest! {
        #[test]
        fn lease_ids_come_back_and_keep_their_sign(id in prop_oneof![any::<i64>(), 0..9_i64], salt in 1..9_i64) {
            let area = Area { lease_salt: salt, ..Area::new("main", "t") };
            let physical = area.translate_lease(id);
            prop_assert_eq!((area.translate_lease(physical), physical.signum()), (id, id.signum()));
        }
    }
}
