//! A tenant's record in etcd.
//!
//! This is a stored format. A change that an older reader would get wrong needs a new `version`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::gate::{Area, AreaId};
use crate::keys::{AREA_VERSION, encode, encode_as};
use crate::timeline::Timeline;
use crate::{Prefix, Result};

pub(super) type Fields = serde_json::Map<String, Value>;

/// Says who owns a role, its prefix and its users. It is written before any of them is created.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub owner_id: String,
    pub tenant_uid: String,
    pub prefix: Prefix,
    /// Set if a gateway serves the tenant. It then has a gate, and no role or user in etcd.
    pub area: Option<Area>,
    #[serde(flatten)]
    pub state: State,
    pub user: Option<String>,
    /// The rotation request that `user` was created for.
    pub rotation: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retiring: Vec<Retiring>,
    /// The last moves that brought these keys here, the latest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moves: Vec<PastMove>,
    /// The restore that holds the tenant. Its role is read-only meanwhile, and it cannot be moved.
    pub restoring: Option<Restore>,
    /// The last restores that were completed, the latest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restores: Vec<Restore>,
    /// The import that fills the tenant, or that last did.
    pub import: Option<Import>,
}

/// One copy of an etcd that is not ours into a tenant's area.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Import {
    pub name: String,
    /// A digest of the name and the prefix. An import that is applied again has the same one.
    pub id: String,
    /// The source's cluster ID, in hex. It is empty once the source has lost the copied keys.
    pub source_id: String,
    /// A revision that the source had reached. Once it is complete, that of the cutover.
    pub source_revision: i64,
    /// Until then the keys are a partial copy, and the gate is closed.
    pub is_complete: bool,
}

/// One restore of a tenant's keys from a backup.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Restore {
    pub name: String,
    /// A digest of the name and the spec. A restore that is applied again has the same one.
    pub id: String,
    /// Where the keys come from. It is dropped once the restore is complete.
    pub from: Option<BackupRef>,
    /// Whether keys may have been written, so that they are neither the old nor the restored ones.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_partial: bool,
    /// The store's revision before the first write, if that revision is in a backup.
    pub undo_revision: Option<i64>,
    #[serde(flatten)]
    pub counts: Counts,
}

/// One revision in the backups of an EtcdCluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackupRef {
    pub namespace: String,
    pub name: String,
    pub chain: String,
    pub revision: i64,
}

/// How many keys a restore changes, and how many it does not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub put: i64,
    pub deleted: i64,
    pub unchanged: i64,
    /// The keys that differ, and are left alone because they belong to a living lease.
    pub skipped: i64,
}

/// A record, followed by the fields of a later release.
#[derive(Serialize)]
struct Rewritten<'a> {
    #[serde(flatten)]
    pub record: &'a Record,
    #[serde(flatten)]
    pub unknown: &'a Fields,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PastMove {
    /// The migration's name.
    pub name: String,
    pub tenant_uid: String,
    /// The migration's UID. It is empty in older records.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub uid: String,
    pub from: Option<StoreRef>,
    /// Set if a gateway served the tenant there.
    pub area: Option<PastArea>,
}

/// What it takes to find a client's revision in the backups of an area.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PastArea {
    pub id: AreaId,
    /// See [`Area::since`].
    pub since: i64,
    pub revision_offset: i64,
}

impl PastArea {
    pub fn of(area: &Area) -> Self {
        Self { id: area.id.clone(), since: area.since(), revision_offset: area.revision_offset }
    }
}

impl PastMove {
    pub fn migration(&self) -> MigrationId {
        MigrationId { name: self.name.clone(), uid: self.uid.clone() }
    }

    /// Whether this move's source was the store `store_id`.
    pub fn left(&self, store_id: &str) -> bool {
        self.from.as_ref().is_some_and(|from| from.store_id == store_id)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state")]
pub enum State {
    Active,
    /// The tenant is deleted, and its keys are kept.
    Released,
    /// The tenant is stored here, and is being copied elsewhere.
    Leaving {
        migration: MigrationId,
    },
    /// Like `Leaving`, but the role may have been made read-only for the cutover.
    Fenced {
        migration: MigrationId,
    },
    /// The move is final. Any keys here are stale.
    Moved {
        migration: MigrationId,
        to: StoreRef,
    },
    /// The keys here are an unfinished copy. `returning` means that this record replaced a `Moved`.
    Incoming {
        migration: MigrationId,
        from: StoreRef,
        returning: bool,
    },
}

/// The default names no migration. Keys under a `Moved` with that ID never count as a stale copy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigrationId {
    pub name: String,
    pub uid: String,
}

/// Another store, and the EtcdCluster that its owner knew it as.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoreRef {
    pub store_id: String,
    pub namespace: String,
    pub name: String,
    /// Absent for the store's first timeline.
    pub timeline: Option<String>,
    /// A revision at which that store had every key.
    pub revision: Option<i64>,
}

impl StoreRef {
    /// Whether this refers to `timeline`'s store, and that store has not been rolled back since.
    pub fn is_on(&self, timeline: &Timeline) -> bool {
        self.store_id == timeline.store_id
            && *self.timeline.as_ref().unwrap_or(&self.store_id) == timeline.id
    }
}

/// A user that has been replaced.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retiring {
    pub user: String,
    /// When the user is deleted. It is unset until the new user's credentials are published.
    pub until: Option<Timestamp>,
}

impl Record {
    /// The `stored` fields that this record lacks. An empty one is dropped, as this release drops its own.
    pub(super) fn unknown_among(&self, mut stored: Fields) -> Fields {
        let known = json!(self);
        stored.remove("version");
        stored.retain(|name, it| known.get(name).is_none() && !it.is_null() && *it != json!([]));
        stored
    }

    pub fn new(owner_id: &str, tenant_uid: &str, prefix: Prefix) -> Self {
        let (owner_id, tenant_uid) = (owner_id.to_owned(), tenant_uid.to_owned());
        Self {
            owner_id,
            tenant_uid,
            prefix,
            area: None,
            state: State::Active,
            user: None,
            rotation: None,
            retiring: Vec::new(),
            moves: Vec::new(),
            restoring: None,
            restores: Vec::new(),
            import: None,
        }
    }

    /// Where in etcd the tenant's keys are.
    pub fn keys(&self) -> Prefix {
        self.area.as_ref().map_or_else(|| self.prefix.clone(), Area::data)
    }

    /// Those, and all that a gateway keeps beside them.
    pub fn root(&self) -> Prefix {
        self.area.as_ref().map_or_else(|| self.prefix.clone(), Area::root)
    }

    /// The keys that show which leases are the tenant's.
    pub fn leased_keys(&self) -> Prefix {
        self.area.as_ref().map_or_else(|| self.prefix.clone(), Area::lease_markers)
    }

    pub(super) fn encode_with(&self, unknown: &Fields) -> Result<Vec<u8>> {
        let body = Rewritten { record: self, unknown };
        if self.area.is_some() { encode_as(AREA_VERSION, body) } else { encode(body) }
    }

    pub fn users(&self) -> impl Iterator<Item = &String> {
        self.user.iter().chain(self.retiring.iter().map(|old| &old.user))
    }

    /// The import that holds the tenant.
    pub fn importing(&self) -> Option<&Import> {
        self.import.as_ref().filter(|import| !import.is_complete)
    }

    /// Whether the tenant is currently stored here.
    pub fn is_live(&self) -> bool {
        matches!(self.state, State::Active | State::Leaving { .. } | State::Fenced { .. })
    }

    /// Whether these keys arrived through `migration`, and so included all that its source had.
    pub fn descends_from(&self, migration: &MigrationId) -> bool {
        let is_partial =
            matches!(&self.state, State::Incoming { migration: own, .. } if own == migration);
        let matches = |past: &PastMove| {
            past.name == migration.name && (past.uid.is_empty() || past.uid == migration.uid)
        };
        !is_partial && self.moves.iter().any(matches)
    }

    /// Whether `stale` is the record that a move of these keys left on its source.
    pub fn supersedes(&self, stale: &Self) -> bool {
        let State::Moved { migration, .. } = &stale.state else { return false };
        // A move that is listed without a UID may be an earlier migration of the same name.
        let is_certain = !stale.descends_from(migration)
            || self.moves.iter().any(|past| !past.uid.is_empty() && past.uid == migration.uid);
        self.descends_from(migration) && is_certain
    }

    /// A move that took these keys out of the store `store_id` after `earlier` was the record there.
    pub fn move_since(&self, earlier: &Self, store_id: &str) -> Option<MigrationId> {
        let may_have_left = |past: &&PastMove| {
            past.left(store_id) || (past.from.is_none() && past.tenant_uid == earlier.tenant_uid)
        };
        let mut moves = self.moves.iter().filter(may_have_left).map(PastMove::migration);
        moves.find(|it| self.descends_from(it) && !earlier.descends_from(it))
    }

    /// The migration that last took these keys out of the store `store_id`.
    pub fn move_out_of(&self, store_id: &str) -> Option<MigrationId> {
        self.moves.iter().find(|past| past.left(store_id)).map(PastMove::migration)
    }

    pub fn in_state(&self, state: State) -> Self {
        Self { state, ..self.clone() }
    }

    pub fn without_users(self) -> Self {
        Self { user: None, rotation: None, retiring: Vec::new(), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::{decode, store_value};

    const RELEASED_FORMATS: [&str; 7] = [
        r#"{"version":1,"ownerId":"o","tenantUid":"u","prefix":"/a_b/","state":"Active","user":"a_b-2","rotation":"r","retiring":[{"user":"a_b-1","until":"2027-01-01T00:00:00Z"}],"moves":[{"name":"m","tenantUid":"t"}]}"#,
        r#"{"version":1,"ownerId":"o","tenantUid":"u","prefix":"/a_b/","state":"Released"}"#,
        r#"{"version":1,"ownerId":"o","tenantUid":"u","prefix":"/a_b/","state":"Leaving","migration":{"name":"m","uid":"v"},"user":"a_b"}"#,
        r#"{"version":1,"ownerId":"o","tenantUid":"u","prefix":"/a_b/","state":"Fenced","migration":{"name":"m","uid":"v"},"user":"a_b"}"#,
        r#"{"version":1,"ownerId":"o","tenantUid":"u","prefix":"/a_b/","state":"Moved","migration":{"name":"m","uid":"v"},"to":{"storeId":"s","namespace":"n","name":"c"}}"#,
        r#"{"version":1,"ownerId":"o","tenantUid":"u","prefix":"/a_b/","state":"Incoming","migration":{"name":"m","uid":"v"},"from":{"storeId":"s","namespace":"n","name":"c"},"returning":false}"#,
        r#"{"version":1,"ownerId":"o","tenantUid":"u","prefix":"/a_b/","state":"Moved","migration":{"name":"m","uid":"v"},"to":{"storeId":"s","namespace":"n","name":"c","timeline":"t","revision":9},"moves":[{"name":"l","tenantUid":"u","uid":"w","from":{"storeId":"r","namespace":"n","name":"b"}}]}"#,
    ];

    #[test]
    fn released_formats_round_trip() {
        for stored in RELEASED_FORMATS {
            let record: Record = decode(b"key", stored.as_bytes()).unwrap();
            let unknown = &record.unknown_among(decode(b"key", stored.as_bytes()).unwrap());
            let written = encode(Rewritten { record: &record, unknown }).unwrap();
            assert_eq!(String::from_utf8(written).unwrap(), stored);
        }
        assert_eq!(store_value("s").unwrap(), br#"{"version":1,"id":"s"}"#);
    }

    #[test]
    fn a_rewritten_record_keeps_the_fields_of_a_later_release_and_no_old_ones_of_this() {
        let stored = br#"{"version":1,"ownerId":"o","tenantUid":"u","prefix":"/a_b/","state":"Leaving","migration":{"name":"m","uid":"v"},"user":"a_b","rotation":null,"retiring":[],"later":{"a":1}}"#;
        let record: Record = decode(b"key", stored).unwrap();
        let unknown = record.unknown_among(decode(b"key", stored).unwrap());
        let released = record.in_state(State::Released).without_users();
        let mut expected: Value = serde_json::from_str(RELEASED_FORMATS[1]).unwrap();
        expected["later"] = json!({"a": 1});
        let written = released.encode_with(&unknown).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&written).unwrap(), expected);
        assert_eq!(decode::<Record>(b"key", &written).unwrap(), released);
    }

    #[test]
    fn a_move_without_a_uid_does_not_supersede_a_second_move_of_that_name() {
        let read = |index: usize| decode::<Record>(b"key", RELEASED_FORMATS[index].as_bytes());
        let (moved_by_m, left_by_m) = (read(0).unwrap(), read(4).unwrap());
        assert!(moved_by_m.supersedes(&left_by_m));
        let left_again = Record { moves: moved_by_m.moves.clone(), ..left_by_m };
        assert!(!moved_by_m.supersedes(&left_again));
        let mut moved_again = moved_by_m.clone();
        moved_again.moves.insert(0, PastMove { uid: "v".into(), ..moved_by_m.moves[0].clone() });
        assert!(moved_again.supersedes(&left_again));
    }

    #[test]
    fn a_record_with_an_area_has_a_version_that_older_releases_refuse() {
        let stored = r#"{"version":2,"ownerId":"o","tenantUid":"u","prefix":"/a_b/","area":{"id":"00112233aabbccdd","gateway":"main","leaseSalt":7,"timeline":"t","revisionOffset":0,"firstRevision":0},"state":"Active","import":{"name":"i","id":"d","sourceId":"0a","sourceRevision":9,"isComplete":true}}"#;
        let record: Record = decode(b"_etcdetcetc/tenants/a_b", stored.as_bytes()).unwrap();
        assert_eq!(record.keys().as_str(), "_etcdetcetc/gw/00112233aabbccdd/k/");
        assert_eq!(record.encode_with(&Fields::new()).unwrap(), stored.as_bytes());
    }

    #[test]
    fn newer_and_damaged_records_are_refused() {
        let fault = |text: &str| decode::<Record>(b"key", text.as_bytes()).unwrap_err().to_string();
        assert!(fault(r#"{"version":2}"#).contains("upgrade the operator"));
        assert!(fault("{").contains("damaged"));
        assert!(fault(&RELEASED_FORMATS[1].replace("/a_b/", "")).contains("damaged"));
    }
}
