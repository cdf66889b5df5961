//! Compares, sorts and filters keys that a move has copied, whose numbers in etcd are not their clients'. Pure.

use std::cmp::Ordering;

use bytes::Bytes;
use etcd::gate::{Area, Metadata, Origin};

use crate::wire::{
    BY_CREATE, BY_MOD, BY_VERSION, Compare, DESCEND, EQUAL, GREATER, KeyValue, LESS, NOT_EQUAL,
    RangeRequest, RangeResponse, TARGET_CREATE, TARGET_MOD, TARGET_VERSION,
};

/// A key as it was read for a compare.
pub struct Seen {
    /// As in etcd.
    pub key: Bytes,
    pub stored: Metadata,
    pub shown: Metadata,
}

impl KeyValue {
    pub(crate) fn metadata(&self) -> Metadata {
        let Self { create_revision, mod_revision, version, .. } = *self;
        Metadata { create_revision, mod_revision, version }
    }

    pub(crate) fn set_metadata(
        &mut self,
        Metadata { create_revision, mod_revision, version }: Metadata,
    ) {
        (self.create_revision, self.mod_revision, self.version) =
            (create_revision, mod_revision, version);
    }
}

impl Compare {
    /// The number in `metadata` that this is about.
    fn pick(&self, metadata: Metadata) -> i64 {
        match self.target {
            TARGET_VERSION => metadata.version,
            TARGET_CREATE => metadata.create_revision,
            TARGET_MOD => metadata.mod_revision,
            _ => 0,
        }
    }

    fn constant(&self) -> i64 {
        let Self { create_revision, mod_revision, version, .. } = *self;
        self.pick(Metadata { create_revision, mod_revision, version })
    }

    fn with_constant(&self, constant: i64) -> Self {
        let only = |target| if self.target == target { constant } else { 0 };
        let [version, create_revision, mod_revision] =
            [TARGET_VERSION, TARGET_CREATE, TARGET_MOD].map(only);
        Self {
            version,
            create_revision,
            mod_revision,
            value: Bytes::new(),
            lease: 0,
            ..self.clone()
        }
    }

    fn holds_for(&self, number: i64) -> bool {
        let order = number.cmp(&self.constant());
        match self.result {
            EQUAL => order.is_eq(),
            GREATER => order.is_gt(),
            LESS => order.is_lt(),
            NOT_EQUAL => order.is_ne(),
            _ => true,
        }
    }
}

/// Whether a client's compare can tell inherited keys apart, so that an offset cannot translate it.
pub fn needs_origins(area: &Area, compare: &Compare) -> bool {
    let end = if compare.target == TARGET_VERSION { i64::MAX } else { area.since() };
    (1..end).contains(&compare.constant())
}

/// Translates the constant of `client`, a compare of one key's revision, into `physical`.
pub fn translate_revision(
    area: &Area,
    client: &Compare,
    physical: &mut Compare,
    origin: Option<Origin>,
) {
    let Some((seal, origin)) = area.seal.as_ref().zip(origin) else { return };
    // The key's revision is 0, the origin's, or above the seal.
    *physical = physical.with_constant(match client.constant().cmp(&client.pick(origin.shown)) {
        Ordering::Less => 1,
        Ordering::Equal => client.pick(origin.stored),
        Ordering::Greater => seal.revision,
    });
}

/// Likewise for its version. It holds on the returned condition: that the key has not been deleted.
pub fn translate_version(client: &Compare, physical: &mut Compare, origin: Origin) -> Compare {
    *physical = physical.with_constant(client.constant().saturating_sub(origin.version_offset()));
    Compare::created_at(physical.key.clone(), origin.stored.create_revision)
}

/// Replaces a compare over a range with its outcome for `keys`, which were read at etcd's `revision`.
/// Returns the conditions on which that is still the outcome.
pub fn settle(
    area: &Area,
    (client, physical): (&Compare, &mut Compare),
    (keys, revision): (&[Seen], i64),
) -> Vec<Compare> {
    let exists = |key: &Seen| Compare::created_at(key.key.clone(), key.stored.create_revision);
    let none_after = |target, revision: i64| {
        Compare { target, result: LESS, ..physical.clone() }.with_constant(revision + 1)
    };
    let is_version = client.target == TARGET_VERSION;
    let (holds, conditions) =
        match (keys.iter().find(|it| !client.holds_for(client.pick(it.shown))), keys.first()) {
            // A revision above the seal stays so, however often its key is written.
            (Some(key), _)
                if is_version
                    || (client.target == TARGET_MOD && area.is_copied(key.stored.mod_revision)) =>
            {
                (false, vec![Compare::modified_at(key.key.clone(), key.stored.mod_revision)])
            }
            (Some(key), _) => (false, vec![exists(key)]),
            // etcd compares an empty range as a missing key.
            (None, None) => (client.holds_for(0), vec![none_after(TARGET_CREATE, 0)]),
            (None, Some(first)) => {
                let target = if is_version { TARGET_MOD } else { client.target };
                let unwritten = (is_version || !client.holds_for(i64::MAX))
                    .then(|| none_after(target, revision));
                (
                    true,
                    unwritten
                        .into_iter()
                        .chain((!client.holds_for(0)).then(|| exists(first)))
                        .collect(),
                )
            }
        };
    let (result, key) = (if holds { GREATER } else { LESS }, physical.key.clone());
    *physical = Compare { target: TARGET_VERSION, result, key, version: -1, ..Compare::default() };
    conditions
}

impl RangeRequest {
    fn filters(&self) -> [i64; 4] {
        [
            self.min_mod_revision,
            self.max_mod_revision,
            self.min_create_revision,
            self.max_create_revision,
        ]
    }

    fn sorts_by_metadata(&self) -> bool {
        matches!(self.sort_target, BY_VERSION | BY_CREATE | BY_MOD)
    }
}

/// Whether the gateway has to sort or filter for a client's range.
pub fn needs_arranging(area: &Area, range: &RangeRequest) -> bool {
    let has_old_filter = range.filters().iter().any(|it| (1..area.since()).contains(it));
    area.seal.is_some() && !range.count_only && (range.sorts_by_metadata() || has_old_filter)
}

/// Has etcd return all that [`arrange`] needs.
pub fn leave_unarranged(range: &mut RangeRequest) {
    // With no order and no filter, etcd sorts only the first keys.
    let is_cut = range.sort_order == 0 && range.filters() == [0; 4] && range.limit > 0;
    range.limit = if is_cut { range.limit.saturating_add(1) } else { 0 };
    if range.sorts_by_metadata() {
        (range.sort_target, range.sort_order) = (0, 0);
    }
    (range.min_mod_revision, range.max_mod_revision) = (0, 0);
    (range.min_create_revision, range.max_create_revision) = (0, 0);
}

/// Filters, sorts and limits keys that have their clients' numbers.
pub fn arrange(range: &RangeRequest, reply: &mut RangeResponse) {
    let [min_mod, max_mod, min_create, max_create] = range.filters();
    let is_within = |number, min, max| (min == 0 || number >= min) && (max == 0 || number <= max);
    reply.kvs.retain(|kv| {
        is_within(kv.mod_revision, min_mod, max_mod)
            && is_within(kv.create_revision, min_create, max_create)
    });
    let sign = if range.sort_order == DESCEND { -1 } else { 1 };
    match range.sort_target {
        BY_VERSION => reply.kvs.sort_by_key(|kv| sign * kv.version),
        BY_CREATE => reply.kvs.sort_by_key(|kv| sign * kv.create_revision),
        BY_MOD => reply.kvs.sort_by_key(|kv| sign * kv.mod_revision),
        _ => {}
    }
    let limit = usize::try_from(range.limit).ok().filter(|it| *it > 0).unwrap_or(usize::MAX);
    reply.more = reply.kvs.len() > limit;
    reply.kvs.truncate(limit);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use etcd::gate::Seal;
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;

    use super::*;
    use crate::keyspace::KeySpace;
    use crate::wire::TxnRequest;

    /// Each key as etcd has it, and as a private etcd would.
    type Keys = BTreeMap<Bytes, [Metadata; 2]>;

    fn holds(compare: &Compare, keys: &Keys, side: usize) -> bool {
        let covers =
            |key: &Bytes| *key == compare.key || (compare.key < *key && *key < compare.range_end);
        let mut numbers = Vec::from_iter(
            keys.iter().filter(|it| covers(it.0)).map(|it| compare.pick(it.1[side])),
        );
        numbers.extend(numbers.is_empty().then_some(0));
        numbers.into_iter().all(|number| compare.holds_for(number))
    }

    fn metadata() -> impl Strategy<Value = Metadata> {
        (2..5_i64, 0..3_i64, 0..2_i64).prop_map(|(create_revision, age, more)| Metadata {
            create_revision,
            mod_revision: create_revision + age,
            version: if age == 0 { 1 } else { 2 + more },
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        /// Keys are written after the move, both before the gateway reads them and before it commits.
        #[test]
        fn a_compare_has_the_outcome_that_it_would_have_without_the_move(
            copied in btree_map(1..4_u8, [metadata(), metadata()], 0..4),
            writes in [vec((1..4_u8, any::<bool>()), 0..3), vec((1..4_u8, any::<bool>()), 0..3)],
            (revision, client_revision) in (7..10_i64, 7..10_i64),
            (target, result, constant, end) in (0..3, 0..4, -1..13_i64, prop::option::of(2..5_u8)),
        ) {
            let area = Area::new("main", "t").sealed(Seal { revision, client_revision, source: None }, 0);
            let space = KeySpace::new(area.clone());
            let name = |number: u8| Bytes::from([area.data().start(), vec![number]].concat());
            let (mut keys, mut now): (Keys, _) = (copied.iter().map(|(key, both)| (name(*key), *both)).collect(), revision);
            let mut write = |keys: &mut Keys, writes: &[(u8, bool)]| {
                for (key, is_delete) in writes {
                    now += 1;
                    let both = keys.entry(name(*key)).or_default();
                    for (it, mod_revision) in both.iter_mut().zip([now, area.client_revision(now)]) {
                        let create_revision = if it.version == 0 { mod_revision } else { it.create_revision };
                        *it = Metadata { create_revision, mod_revision, version: it.version + 1 };
                    }
                    keys.retain(|it, _| !is_delete || *it != name(*key));
                }
                now
            };
            let read_at = write(&mut keys, &writes[0]);
            let origin = |key: &[u8]| copied.get(key.last()?).map(|[stored, shown]| Origin { stored: *stored, shown: *shown });
            for (key, [stored, shown]) in &keys {
                prop_assert_eq!(area.shown(*stored, origin(key)), Some(*shown));
            }

            let client = Compare { target, result, key: vec![1].into(), range_end: Vec::from_iter(end).into(), ..Compare::default() }.with_constant(constant);
            let mut txn = TxnRequest { compare: vec![client.clone()], ..TxnRequest::default() };
            space.txn_in(&mut txn, 0);
            let (mut physical, mut conditions) = (txn.compare.remove(0), Vec::new());
            let wanted = physical.with_constant(constant);
            match origin(&[1]) {
                _ if !needs_origins(&area, &client) => {}
                _ if end.is_some() => {
                    let seen = keys.range(..physical.range_end.clone()).map(|(key, [stored, shown])| Seen { key: key.clone(), stored: *stored, shown: *shown });
                    conditions = settle(&area, (&client, &mut physical), (&Vec::from_iter(seen), read_at));
                }
                origin if target != TARGET_VERSION => translate_revision(&area, &client, &mut physical, origin),
                Some(origin) if keys.get(&name(1)).is_some_and(|it| area.is_copied(it[0].create_revision)) => {
                    conditions.push(translate_version(&client, &mut physical, origin));
                }
                _ => {}
            }
            prop_assert!(conditions.iter().all(|it| holds(it, &keys, 0)), "it would try again for ever");
            write(&mut keys, &writes[1]);
            if conditions.iter().all(|it| holds(it, &keys, 0)) {
                prop_assert_eq!(holds(&physical, &keys, 0), holds(&wanted, &keys, 1));
            }
        }
    }
}
