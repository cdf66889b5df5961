//! Translates keys, revisions and lease IDs between a client and its area of etcd. Pure.

use bytes::{Buf, Bytes};
use etcd::gate::Area;

use crate::inherited;
use crate::wire::{KeyValue, RangeRequest, RequestOp, ResponseHeader, TxnRequest, TxnResponse};

/// The compaction revision of an etcd that was never compacted.
pub const NEVER_COMPACTED: i64 = -1;
/// Within a transaction etcd reports this revision as compacted, and only if its branch is taken.
const ALWAYS_COMPACTED: i64 = i64::MIN;

pub struct KeySpace {
    pub area: Area,
    prefix: Bytes,
    end: Bytes,
}

impl KeySpace {
    pub fn new(area: Area) -> Self {
        let data = area.data();
        Self { area, prefix: data.start().into(), end: data.end().into() }
    }

    pub fn prefix_len(&self) -> usize {
        self.prefix.len()
    }

    pub fn key_in(&self, key: &mut Bytes) {
        *key = [&self.prefix[..], key].concat().into();
    }

    pub fn range_in(&self, key: &mut Bytes, end: &mut Bytes) {
        self.key_in(key);
        match **end {
            [] => {}
            [0] => end.clone_from(&self.end),
            _ => self.key_in(end),
        }
    }

    /// Returns false for a key that is not the tenant's.
    pub fn key_out(&self, key: &mut Bytes) -> bool {
        let is_own = key.starts_with(&self.prefix);
        key.advance(if is_own { self.prefix.len() } else { key.len() });
        is_own
    }

    /// Keeps the order with the revision of every key that is not inherited. None has the revision 1,
    /// and an absent one has 0.
    pub fn revision_in(&self, revision: i64) -> i64 {
        let physical = revision.saturating_sub(self.area.revision_offset);
        match &self.area.seal {
            _ if revision <= 0 => revision,
            Some(seal) if revision < seal.client_revision => 1,
            seal => physical.max(seal.as_ref().map_or(1, |seal| seal.revision)),
        }
    }

    pub fn revision_out(&self, revision: i64) -> i64 {
        self.area.client_revision(revision)
    }

    /// Whether a client's range reads history from before the last move.
    pub fn is_past(&self, range: &RangeRequest) -> bool {
        (1..self.area.since()).contains(&range.revision)
    }

    /// The client's revision below which history is gone, if it last compacted at `compacted`.
    pub fn floor(&self, compacted: i64) -> i64 {
        if self.area.first_revision > 0 {
            compacted.max(self.area.first_revision)
        } else {
            compacted
        }
    }

    pub fn txn_in(&self, txn: &mut TxnRequest, floor: i64) {
        for compare in &mut txn.compare {
            self.range_in(&mut compare.key, &mut compare.range_end);
            compare.create_revision = self.revision_in(compare.create_revision);
            compare.mod_revision = self.revision_in(compare.mod_revision);
            compare.lease = self.area.translate_lease(compare.lease);
        }
        for operation in txn.success.iter_mut().chain(&mut txn.failure) {
            self.operation_in(operation, floor);
        }
    }

    fn operation_in(&self, operation: &mut RequestOp, floor: i64) {
        if let Some(range) = &mut operation.request_range {
            if self.is_past(range) && range.revision >= floor {
                // It only keeps the place of the reply.
                let (serializable, key) = (range.serializable, range.key.clone());
                **range = RangeRequest { count_only: true, serializable, ..RangeRequest::of(key) };
            } else if inherited::needs_arranging(&self.area, range) {
                inherited::leave_unarranged(range);
            }
            self.range_in(&mut range.key, &mut range.range_end);
            range.revision = match range.revision {
                0 => 0,
                old if old < floor => ALWAYS_COMPACTED,
                revision => self.revision_in(revision).max(0),
            };
            let filters = [
                &mut range.min_mod_revision,
                &mut range.max_mod_revision,
                &mut range.min_create_revision,
                &mut range.max_create_revision,
            ];
            filters.into_iter().for_each(|filter| *filter = self.revision_in(*filter));
        }
        if let Some(put) = &mut operation.request_put {
            self.key_in(&mut put.key);
            put.lease = self.area.translate_lease(put.lease);
        }
        if let Some(delete) = &mut operation.request_delete_range {
            self.range_in(&mut delete.key, &mut delete.range_end);
        }
        if let Some(txn) = &mut operation.request_txn {
            self.txn_in(txn, floor);
        }
    }

    /// Returns a key that is inherited. It still has etcd's revisions and version.
    pub fn kv_out<'a>(&self, kv: &'a mut KeyValue) -> Option<&'a mut KeyValue> {
        self.key_out(&mut kv.key);
        kv.lease = self.area.translate_lease(kv.lease);
        let Some(shown) = self.area.shown(kv.metadata(), None) else { return Some(kv) };
        kv.set_metadata(shown);
        None
    }

    /// Returns the keys that are inherited.
    pub fn txn_out<'a>(&self, txn: &'a mut TxnResponse) -> Vec<&'a mut KeyValue> {
        let (mut inherited, out) = (Vec::new(), |kv| self.kv_out(kv));
        self.header_out(&mut txn.header);
        for response in &mut txn.responses {
            if let Some(range) = &mut response.response_range {
                self.header_out(&mut range.header);
                inherited.extend(range.kvs.iter_mut().filter_map(out));
            }
            if let Some(put) = &mut response.response_put {
                self.header_out(&mut put.header);
                inherited.extend(put.prev_kv.iter_mut().filter_map(out));
            }
            if let Some(delete) = &mut response.response_delete_range {
                self.header_out(&mut delete.header);
                inherited.extend(delete.prev_kvs.iter_mut().filter_map(out));
            }
            if let Some(txn) = &mut response.response_txn {
                inherited.append(&mut self.txn_out(txn));
            }
        }
        inherited
    }

    /// The headers inside a transaction's reply hold only a revision.
    fn header_out(&self, header: &mut Option<ResponseHeader>) {
        if let Some(header) = header {
            let revision = self.revision_out(header.revision);
            *header = ResponseHeader { revision, ..ResponseHeader::default() };
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use prost::Message;

    use super::*;
    use crate::wire::{Compare, DeleteRangeRequest, PutRequest};

    fn bytes() -> impl Strategy<Value = Bytes> + Clone {
        vec(prop::sample::select(vec![0_u8, b'/', b'0', 0xff]), 0..3).prop_map(Bytes::from)
    }

    fn covers(start: &[u8], end: &[u8], key: &[u8]) -> bool {
        if end.is_empty() { key == start } else { start <= key && (end == [0] || key < end) }
    }

    fn ranges(txn: &TxnRequest, found: &mut Vec<(Bytes, Bytes)>) {
        found.extend(txn.compare.iter().map(|it| (it.key.clone(), it.range_end.clone())));
        for it in txn.success.iter().chain(&txn.failure) {
            found.extend(it.request_range.iter().map(|it| (it.key.clone(), it.range_end.clone())));
            found.extend(it.request_put.iter().map(|it| (it.key.clone(), Bytes::new())));
            found.extend(
                it.request_delete_range.iter().map(|it| (it.key.clone(), it.range_end.clone())),
            );
            it.request_txn.iter().for_each(|txn| ranges(txn, found));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(4000))]

        #[test]
        fn a_range_covers_the_same_keys_in_the_area(start in bytes(), end in bytes(), key in bytes()) {
            let space = KeySpace::new(Area::new("main", "t"));
            let (mut physical_start, mut physical_end, mut physical) = (start.clone(), end.clone(), key.clone());
            space.range_in(&mut physical_start, &mut physical_end);
            space.key_in(&mut physical);
            prop_assert_eq!(covers(&physical_start, &physical_end, &physical), covers(&start, &end, &key));
            prop_assert!(space.key_out(&mut physical));
            prop_assert_eq!(physical, key);
        }

        #[test]
        fn comparing_revisions_gives_the_same_answer_after_a_rollback(constant in -2..30_i64, physical in prop_oneof![Just(0), 2..9_i64], offset in 0..20_i64) {
            let space = KeySpace::new(Area { revision_offset: offset, ..Area::new("main", "t") });
            prop_assert_eq!(physical.cmp(&space.revision_in(constant)), space.revision_out(physical).cmp(&constant));
        }

        /// Whatever damage leaves a request readable, in either encoding.
        #[test]
        fn no_request_reaches_outside_the_area(key in bytes(), range_end in bytes(), damage in vec(any::<(usize, u8)>(), 0..4), is_json: bool) {
            let inner = TxnRequest {
                compare: vec![Compare { key: key.clone(), range_end: range_end.clone(), ..Compare::default() }],
                success: vec![PutRequest::of(key.clone(), "v").into(), RangeRequest { range_end: range_end.clone(), ..RangeRequest::of(key.clone()) }.into()],
                failure: vec![DeleteRangeRequest { key, range_end, prev_kv: true }.into()],
            };
            let txn = TxnRequest { failure: vec![inner.clone().into()], ..inner };
            let mut sent = if is_json { serde_json::to_vec(&txn).unwrap() } else { txn.encode_to_vec() };
            for (place, byte) in damage {
                let place = place % sent.len();
                sent[place] = byte;
            }
            let read = if is_json { serde_json::from_slice(&sent).ok() } else { TxnRequest::decode(&*sent).ok() };
            if let Some(mut txn) = read {
                let (space, mut found) = (KeySpace::new(Area::new("main", "t")), Vec::new());
                let _ = crate::validate::txn(&txn);
                space.txn_in(&mut txn, NEVER_COMPACTED);
                ranges(&txn, &mut found);
                for (start, end) in found {
                    prop_assert!(start.starts_with(&space.prefix));
                    prop_assert!(end.is_empty() || end == space.end || end.starts_with(&space.prefix));
                }
            }
        }
    }
}
