//! Values for the tests of the decisions.

use api::{LastSeen, ObjectKey};
use etcd::Prefix;
use etcd::record::{MigrationId, PastMove, Record, State, StoreRef};
use etcd::timeline::Timeline;

/// Every combination of `N` flags.
pub fn flags<const N: usize>() -> impl Iterator<Item = [bool; N]> {
    (0..1_u32 << N).map(|bits| std::array::from_fn(|index| bits >> index & 1 == 1))
}

pub fn cluster(name: &str) -> ObjectKey {
    ObjectKey::new("etcd", name)
}

pub fn timeline(store_id: &str, id: &str) -> Timeline {
    Timeline::new(store_id.into(), id.into(), Default::default())
}

pub fn seen_on(timeline: &Timeline, record_revision: i64) -> LastSeen {
    LastSeen {
        store_id: timeline.store_id.clone(),
        timeline: timeline.id.clone(),
        record_revision,
        key_revision: None,
        moved_from: Vec::new(),
    }
}

pub fn migration(name: &str) -> MigrationId {
    MigrationId { name: name.into(), uid: format!("{name}-uid") }
}

pub fn store(id: &str) -> StoreRef {
    let (store_id, namespace, name) = (id.into(), "etcd".into(), id.into());
    StoreRef { store_id, namespace, name, timeline: None, revision: None }
}

/// The migration `name`, which moved the tenant `tenant_uid` out of the store `from`.
pub fn past_move(name: &str, tenant_uid: &str, from: &str) -> PastMove {
    let MigrationId { name, uid } = migration(name);
    PastMove { name, uid, tenant_uid: tenant_uid.into(), from: Some(store(from)), area: None }
}

pub fn record(tenant_uid: &str) -> Record {
    Record::new("owner", tenant_uid, Prefix::folder("/app"))
}

/// `record` in every state. The migration is `m`, and the other store is `b`.
pub fn in_every_state(record: &Record) -> [Record; 7] {
    [
        State::Active,
        State::Released,
        State::Leaving { migration: migration("m") },
        State::Fenced { migration: migration("m") },
        State::Moved { migration: migration("m"), to: store("b") },
        State::Moved { migration: MigrationId::default(), to: store("b") },
        State::Incoming { migration: migration("m"), from: store("b"), returning: false },
    ]
    .map(|state| record.in_state(state))
}
