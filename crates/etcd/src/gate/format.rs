//! What etcd holds for a tenant that is served through a gateway.
//!
//! These are stored formats. A change that an older reader would get wrong needs a new `version`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::keys::{decode, encode};
use crate::{Prefix, Result};

/// All that a gateway's etcd user may read and write.
pub const ROOT: &str = "_etcdetcetc/gw/";
/// What every replica watches.
pub const WATCHED: &str = "_etcdetcetc/gw/meta/";
pub const GATES: &str = "_etcdetcetc/gw/meta/gates/";
pub const REPLICAS: &str = "_etcdetcetc/gw/meta/replicas/";

const ID_DIGITS: usize = 16;

/// Sixteen hex digits, so that no area lies within another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(try_from = "String")]
pub struct AreaId(String);

impl TryFrom<String> for AreaId {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        let is_valid = text.len() == ID_DIGITS && text.bytes().all(|it| it.is_ascii_hexdigit());
        is_valid.then_some(Self(text)).ok_or("an area's ID is 16 hex digits")
    }
}

/// The part of an etcd that holds one tenant's whole key space.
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
    /// Clients' revisions below this are from before a rollback, and count as compacted.
    pub first_revision: i64,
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
        }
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

    /// Holds the revision that the tenant last compacted at, in decimal.
    pub fn compaction_key(&self) -> String {
        self.key("compacted")
    }

    /// What the replicas have counted against the quota. It can be deleted at any time.
    pub fn quota(&self) -> Prefix {
        Prefix::folder(&self.key("quota"))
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

/// Lets a tenant's clients in. Each of their calls is conditional on its mod revision, so a change
/// takes effect at once, however late a replica hears of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gate {
    pub store_id: String,
    /// The name of the EtcdCluster. A clone of its etcd has another.
    pub cluster: String,
    pub area: Area,
    pub state: GateState,
    pub credentials: Vec<Credential>,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GateState {
    Open,
    /// Clients can read, watch and renew leases.
    Restoring,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Credential {
    /// The name to log in with, or a certificate's common name.
    pub user: String,
    /// Absent for a certificate.
    pub password: Option<PasswordVerifier>,
    /// When a replaced certificate stops working.
    pub until: Option<Timestamp>,
}

/// Useless without the gateway's key, which is not in etcd.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PasswordVerifier {
    pub salt: String,
    pub mac: String,
}

/// Each counts over all replicas.
#[serde_with::skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    pub quota_bytes: Option<u64>,
    pub requests_per_second: Option<u64>,
    pub write_bytes_per_second: Option<u64>,
    pub read_bytes_per_second: Option<u64>,
    pub watches: Option<u64>,
    pub leases: Option<u64>,
}

impl Gate {
    pub fn key(role: &str) -> String {
        format!("{GATES}{role}")
    }

    pub fn decode(key: &[u8], value: &[u8]) -> Result<Self> {
        decode(key, value)
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        encode(self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const RELEASED: &str = r#"{"version":1,"storeId":"s","cluster":"hub","area":{"id":"00112233aabbccdd","gateway":"main","leaseSalt":7,"timeline":"t","revisionOffset":10,"firstRevision":12},"state":"Restoring","credentials":[{"user":"a_b","password":{"salt":"u","mac":"m"}},{"user":"a_b_1","until":"2026-01-01T00:00:00Z"}],"limits":{"quotaBytes":1,"requestsPerSecond":2,"writeBytesPerSecond":3,"readBytesPerSecond":4,"watches":5,"leases":6}}"#;

    #[test]
    fn the_stored_format_stays_as_it_is() {
        let gate = Gate::decode(b"key", RELEASED.as_bytes()).unwrap();
        assert_eq!(String::from_utf8(gate.encode().unwrap()).unwrap(), RELEASED);
        assert_eq!(gate.area.data().as_str(), "_etcdetcetc/gw/00112233aabbccdd/k/");
        let escaping = RELEASED.replace("00112233aabbccdd", "meta");
        assert!(Gate::decode(b"key", escaping.as_bytes()).is_err());
    }

    #[test]
    fn a_loaded_backup_keeps_keys_and_leases_and_no_gate() {
        let area = Area::new("main", "t");
        let kept = |key: String| Area::is_tenant_data(key.as_bytes());
        assert!(kept(format!("{}a", area.data())) && kept(format!("{}1", area.lease_markers())));
        assert!(!kept(area.compaction_key()) && !kept(format!("{}count", area.quota())));
        assert!(!kept(Gate::key("12345/k/")) && !kept(ROOT.into()));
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
