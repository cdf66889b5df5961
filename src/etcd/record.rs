//! The operator's own keys: which store this is, and who owns each prefix.
//!
//! These are stored formats. A change needs a new `version`, and a reader for every older one.

use etcd_client::{
    Compare, CompareOp, DeleteOptions, GetOptions, KeyValue, Txn, TxnOp, TxnOpResponse, TxnResponse,
};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::scan::Scan;
use super::timeline::{Evidence, Marker, TIMELINE_KEY, Timeline};
use super::{Connection, Error, Link, Prefix, Result, revision};

pub const RESERVED: &str = "_etcdetcetc/";
pub const STORE_KEY: &str = "_etcdetcetc/store";
pub(super) const TENANTS: &str = "_etcdetcetc/tenants/";
const FORMAT_VERSION: u32 = 1;

/// Who owns a role, its prefix and its users. It is written before any of them is made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub owner_id: String,
    pub tenant_uid: String,
    pub prefix: Prefix,
    #[serde(flatten)]
    pub state: State,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The request for rotation that `user` was named for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rotation: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retiring: Vec<Retiring>,
    /// The last moves that brought these keys here, the latest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub moves: Vec<PastMove>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PastMove {
    /// The migration's.
    pub name: String,
    pub tenant_uid: String,
    /// The migration's.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub uid: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<Place>,
}

impl PastMove {
    pub fn migration(&self) -> MigrationId {
        MigrationId { name: self.name.clone(), uid: self.uid.clone() }
    }

    /// Whether it took the keys out of the store `store_id`.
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
    /// The tenant is live here, and is being copied elsewhere.
    Leaving {
        migration: MigrationId,
    },
    /// As `Leaving`, and the role may have been made read-only for the cutover.
    Fenced {
        migration: MigrationId,
    },
    /// The move is final. Any keys here are stale.
    Moved {
        migration: MigrationId,
        to: Place,
    },
    /// The keys here are a copy in the making. With `returning`, this record replaced a `Moved`.
    Incoming {
        migration: MigrationId,
        from: Place,
        returning: bool,
    },
}

/// The default names no migration, so the keys under such a `Moved` are never taken for a stale copy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigrationId {
    pub name: String,
    pub uid: String,
}

/// Another store, and the name that its owner knew it by.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Place {
    pub store_id: String,
    pub namespace: String,
    pub name: String,
    /// Absent for the store's first timeline.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeline: Option<String>,
    /// A revision at which that store had every key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<i64>,
}

impl Place {
    /// Whether it is this store, and the store has not gone back since.
    pub fn is_on(&self, timeline: &Timeline) -> bool {
        self.store_id == timeline.store_id
            && *self.timeline.as_ref().unwrap_or(&self.store_id) == timeline.id
    }
}

/// A user that has been replaced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retiring {
    pub user: String,
    /// Unset until the successor's credentials are published.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
}

impl Record {
    pub fn new(owner_id: &str, tenant_uid: &str, prefix: Prefix) -> Self {
        let (owner_id, tenant_uid) = (owner_id.to_owned(), tenant_uid.to_owned());
        Self {
            owner_id,
            tenant_uid,
            prefix,
            state: State::Active,
            user: None,
            rotation: None,
            retiring: Vec::new(),
            moves: Vec::new(),
        }
    }

    pub fn users(&self) -> impl Iterator<Item = &String> {
        self.user.iter().chain(self.retiring.iter().map(|old| &old.user))
    }

    /// Whether the tenant lives here.
    pub fn is_live(&self) -> bool {
        matches!(self.state, State::Active | State::Leaving { .. } | State::Fenced { .. })
    }

    /// Whether these keys went through `migration`, and so had all that its source had.
    pub fn descends_from(&self, migration: &MigrationId) -> bool {
        let is_partial =
            matches!(&self.state, State::Incoming { migration: own, .. } if own == migration);
        let is_it = |past: &PastMove| {
            past.name == migration.name && (past.uid.is_empty() || past.uid == migration.uid)
        };
        !is_partial && self.moves.iter().any(is_it)
    }

    /// Whether `stale` is what a move of these keys has left behind.
    pub fn supersedes(&self, stale: &Self) -> bool {
        let State::Moved { migration, .. } = &stale.state else { return false };
        // A move that is listed by its name alone may be an earlier one of that name.
        let is_certain = !stale.descends_from(migration)
            || self.moves.iter().any(|past| !past.uid.is_empty() && past.uid == migration.uid);
        self.descends_from(migration) && is_certain
    }

    /// A move that has taken these keys out of the store `store_id` since `earlier` was its record.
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

/// A record as it stood at one revision. Writes made through it fail with `Raced` once it has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    pub role: String,
    pub record: Option<Record>,
    store_id: String,
    mod_revision: i64,
}

/// What else has to hold for a record to be written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Guards {
    pub no_keys_under: Option<Prefix>,
    /// No tenant has been recorded since this revision.
    pub no_claims_after: Option<i64>,
}

#[derive(Serialize, Deserialize)]
struct Store {
    id: String,
}

#[derive(Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

pub(super) fn encode(body: impl Serialize) -> Result<Vec<u8>> {
    let versioned = Versioned { version: FORMAT_VERSION, body };
    serde_json::to_vec(&versioned).map_err(|error| Error::Refused(error.to_string()))
}

pub(super) fn decode<T: DeserializeOwned>(key: &[u8], value: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    let unreadable = |fault: String| Error::UnreadableRecord {
        key: String::from_utf8_lossy(key).into_owned(),
        fault,
    };
    let damaged = |_| unreadable("is damaged; restore it from a backup".to_owned());
    match serde_json::from_slice::<Header>(value).map_err(damaged)?.version {
        FORMAT_VERSION => serde_json::from_slice(value).map_err(damaged),
        other => Err(unreadable(format!("has format version {other}; upgrade the operator"))),
    }
}

fn store_value(id: &str) -> Result<Vec<u8>> {
    encode(Store { id: id.to_owned() })
}

fn fetched(reply: &TxnResponse) -> impl Iterator<Item = Option<KeyValue>> {
    reply.op_responses().into_iter().map(|response| match response {
        TxnOpResponse::Get(mut found) => found.take_kvs().pop(),
        _ => None,
    })
}

impl Slot {
    fn key(&self) -> String {
        format!("{TENANTS}{}", self.role)
    }

    pub fn state(&self) -> Option<&State> {
        self.record.as_ref().map(|record| &record.state)
    }

    /// When the record was last written; 0 if there is none.
    pub fn revision(&self) -> i64 {
        self.mod_revision
    }

    /// Holds while this is still the store and the record that were read.
    pub(super) fn unchanged(&self) -> Result<Vec<Compare>> {
        Ok(vec![
            Compare::value(STORE_KEY, CompareOp::Equal, store_value(&self.store_id)?),
            Compare::mod_revision(self.key(), CompareOp::Equal, self.mod_revision),
        ])
    }
}

/// What says which store this is, at one revision.
pub(super) struct StoreKeys {
    pub store_id: Option<String>,
    pub marker: Option<Marker>,
    pub revision: i64,
}

impl Link {
    /// Needs a quorum, and so proves one.
    pub(super) async fn store_keys(&self, limit: std::time::Duration) -> Result<StoreKeys> {
        let both = || Some(GetOptions::new().with_range(format!("{TIMELINE_KEY}\0")).with_limit(8));
        let reply =
            self.call(limit, |mut etcd| async move { etcd.get(STORE_KEY, both()).await }).await?;
        let find = |key: &str| reply.kvs().iter().find(|kv| kv.key() == key.as_bytes());
        let store = find(STORE_KEY).map(|kv| decode::<Store>(kv.key(), kv.value()));
        Ok(StoreKeys {
            store_id: store.transpose()?.map(|store| store.id),
            marker: find(TIMELINE_KEY).map(Marker::read).transpose()?,
            revision: revision(reply.header()),
        })
    }
}

impl Connection {
    /// Gives the store a random ID, unless it has one.
    pub async fn name_store(&self) -> Result<()> {
        let put = TxnOp::put(STORE_KEY, store_value(&uuid::Uuid::new_v4().to_string())?, None);
        let unnamed = Compare::create_revision(STORE_KEY, CompareOp::Equal, 0);
        self.transact(Txn::new().when([unnamed]).and_then([put])).await.map(drop)
    }

    /// Reads the record of `role`, and makes sure that the store claims to be on `timeline`.
    pub async fn read_record(&self, timeline: &Timeline, role: &str) -> Result<Slot> {
        timeline.check_unbroken()?;
        let store_id = &timeline.store_id;
        let mut slot = Slot {
            role: role.to_owned(),
            record: None,
            store_id: store_id.clone(),
            mod_revision: 0,
        };
        let reads = [STORE_KEY, TIMELINE_KEY, &slot.key()].map(|key| TxnOp::get(key, None));
        let reply = self.transact(Txn::new().and_then(reads)).await?;
        let mut found = fetched(&reply);
        if found.next().flatten().map(|kv| kv.into_key_value().1) != Some(store_value(store_id)?) {
            return Err(Error::WrongStore);
        }
        let marker = found.next().flatten().as_ref().map(Marker::read).transpose()?;
        if *marker.as_ref().map_or(store_id, |marker| &marker.id) != timeline.id {
            return Err(timeline.mark_broken(Evidence::Marker));
        }
        if let Some(kv) = found.next().flatten() {
            slot.record = Some(decode(kv.key(), kv.value())?);
            slot.mod_revision = kv.mod_revision();
        }
        Ok(slot)
    }

    /// What `pick` makes of each role and its record. A record that cannot be read is left to its own tenant.
    pub async fn find_records<T>(
        &self,
        pick: impl Fn(&str, &Record) -> Option<T>,
    ) -> Result<Vec<T>> {
        let mut picked = Vec::new();
        let mut scan = Scan::of_records(self, &Prefix::folder(TENANTS));
        while let Some(page) = scan.next().await? {
            picked.extend(page.iter().filter_map(|kv| {
                let role = kv.key_str().ok()?.strip_prefix(TENANTS)?;
                pick(role, &decode(kv.key(), kv.value()).ok()?)
            }));
        }
        Ok(picked)
    }

    /// Writes `record`, unless the slot holds it already.
    pub async fn write_record(
        &self,
        slot: &mut Slot,
        record: Record,
        guards: &Guards,
    ) -> Result<()> {
        if slot.record.as_ref() == Some(&record) {
            return Ok(());
        }
        let mut conditions = slot.unchanged()?;
        if let Some(prefix) = &guards.no_keys_under {
            conditions.push(
                Compare::create_revision(prefix.start(), CompareOp::Equal, 0)
                    .with_range(prefix.end()),
            );
        }
        if let Some(seen) = guards.no_claims_after {
            conditions
                .push(Compare::create_revision(TENANTS, CompareOp::Less, seen + 1).with_prefix());
        }
        let put = TxnOp::put(slot.key(), encode(&record)?, None);
        slot.mod_revision = self.guarded(conditions, vec![put]).await?;
        slot.record = Some(record);
        Ok(())
    }

    pub async fn update_record(&self, slot: &mut Slot, record: Record) -> Result<()> {
        self.write_record(slot, record, &Guards::default()).await
    }

    /// Deletes the record and all keys under its prefix, in one step.
    pub async fn erase_tenant(&self, slot: &Slot) -> Result<()> {
        let mut deletes = vec![TxnOp::delete(slot.key(), None)];
        deletes.extend(slot.record.as_ref().map(delete_keys));
        self.guarded(slot.unchanged()?, deletes).await.map(drop)
    }

    /// Writes the record again as it is, which fails every write still under way that counts on it.
    pub async fn touch_record(&self, slot: &mut Slot) -> Result<()> {
        let record = slot.record.take().ok_or(Error::Raced)?;
        let written = self.update_record(slot, record.clone()).await;
        slot.record = Some(record);
        written
    }

    /// Deletes all keys under the record's prefix, and keeps the record.
    pub async fn erase_keys(&self, slot: &Slot) -> Result<()> {
        let deletes = slot.record.iter().map(delete_keys).collect();
        self.guarded(slot.unchanged()?, deletes).await.map(drop)
    }

    /// Deletes the record, and no other key.
    pub async fn forget_tenant(&self, slot: &Slot) -> Result<()> {
        self.guarded(slot.unchanged()?, vec![TxnOp::delete(slot.key(), None)]).await.map(drop)
    }

    pub async fn has_keys(&self, prefix: &Prefix) -> Result<bool> {
        let reply = self.call(|mut etcd| async move {
            etcd.get(
                prefix.start(),
                Some(GetOptions::new().with_range(prefix.end()).with_count_only()),
            )
            .await
        });
        Ok(reply.await?.count() > 0)
    }

    /// Returns the revision after `operations`.
    pub(super) async fn guarded(
        &self,
        conditions: Vec<Compare>,
        operations: Vec<TxnOp>,
    ) -> Result<i64> {
        let reply = self.transact(Txn::new().when(conditions).and_then(operations)).await?;
        reply.succeeded().then(|| revision(reply.header())).ok_or(Error::Raced)
    }

    async fn transact(&self, txn: Txn) -> Result<TxnResponse> {
        let txn = &txn;
        self.call(|mut etcd| async move { etcd.txn(txn.clone()).await }).await
    }
}

fn delete_keys(record: &Record) -> TxnOp {
    let range = DeleteOptions::new().with_range(record.prefix.end());
    TxnOp::delete(record.prefix.start(), Some(range))
}

#[cfg(test)]
mod tests {
    use super::*;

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
    fn released_formats_open_whole() {
        for stored in RELEASED_FORMATS {
            let record: Record = decode(b"key", stored.as_bytes()).unwrap();
            assert_eq!(String::from_utf8(encode(record).unwrap()).unwrap(), stored);
        }
        assert_eq!(store_value("s").unwrap(), br#"{"version":1,"id":"s"}"#);
    }

    #[test]
    fn a_name_alone_does_not_vouch_for_a_second_move_of_that_name() {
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
    fn newer_and_damaged_records_are_not_guessed_at() {
        let fault = |text: &str| decode::<Record>(b"key", text.as_bytes()).unwrap_err().to_string();
        assert!(fault(r#"{"version":2}"#).contains("upgrade the operator"));
        assert!(fault("{").contains("damaged"));
        assert!(fault(&RELEASED_FORMATS[1].replace("/a_b/", "")).contains("damaged"));
    }
}
