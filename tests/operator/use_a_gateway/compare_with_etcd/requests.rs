//! Seeded requests over few keys, so that they meet. Some are ones that etcd refuses.

use k8s_openapi::ByteString;
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

use super::side::*;
use crate::support::*;

const KEYS: [&[u8]; 9] =
    [b"\0", b"/", b"a", b"a/", b"a/1", b"a0", b"b", b"_etcdetcetc/store", b"\xff\xff"];

pub fn bytes(bytes: impl AsRef<[u8]>) -> Value {
    json!(ByteString(bytes.as_ref().to_vec()))
}

pub struct Requests {
    pub random: StdRng,
    /// The number of the latest revision.
    pub writes: i64,
}

impl Requests {
    fn one_in(&mut self, count: u32) -> bool {
        self.random.random_ratio(1, count)
    }

    fn pick(&mut self, options: Value) -> Value {
        options.as_array().unwrap().choose(&mut self.random).unwrap().clone()
    }

    fn key(&mut self) -> Value {
        if self.one_in(60) { json!("") } else { bytes(KEYS.choose(&mut self.random).unwrap()) }
    }

    fn end(&mut self) -> Value {
        if self.one_in(2) { json!("") } else { self.key() }
    }

    fn value(&mut self) -> Value {
        bytes(["", "x", "y", "long"].choose(&mut self.random).unwrap())
    }

    fn lease(&mut self) -> i64 {
        *[1, 2, 3, i64::MAX].choose(&mut self.random).unwrap()
    }

    /// Mostly a recent one.
    fn revision(&mut self) -> i64 {
        match self.random.random_range(0..20) {
            0 => FUTURE,
            1 => -self.random.random_range(1..3),
            2..5 => self.random.random_range(1..=self.writes),
            _ => (self.writes - self.random.random_range(0..8)).max(1),
        }
    }

    fn sometimes_revision(&mut self, one_in: u32) -> i64 {
        if self.one_in(one_in) { self.revision() } else { 0 }
    }

    fn range(&mut self) -> Value {
        // Among keys that a sort finds equal, etcd promises no order. With few keys it keeps theirs.
        json!({
            "key": self.key(), "range_end": self.end(), "limit": self.pick(json!([0, 0, 1, 2, -1])),
            "revision": self.sometimes_revision(3),
            "sort_order": if self.one_in(40) { json!(7) } else { self.pick(json!(["NONE", "ASCEND", "DESCEND"])) },
            "sort_target": self.pick(json!(["KEY", "VERSION", "CREATE", "MOD", "VALUE"])),
            "keys_only": self.one_in(5), "count_only": self.one_in(8), "serializable": self.one_in(4),
            "min_mod_revision": self.sometimes_revision(8), "max_mod_revision": self.sometimes_revision(8),
            "min_create_revision": self.sometimes_revision(8), "max_create_revision": self.sometimes_revision(8),
        })
    }

    fn put(&mut self) -> Value {
        json!({
            "key": self.key(), "value": self.value(), "lease": if self.one_in(4) { self.lease() } else { 0 },
            "prev_kv": self.one_in(2), "ignore_value": self.one_in(12), "ignore_lease": self.one_in(12),
        })
    }

    /// In a transaction it has an end. etcd finds no clash between a put and a delete that has none,
    /// and a tenant's etcd does.
    fn delete(&mut self, is_in_txn: bool) -> Value {
        let end =
            Some(self.end()).filter(|end| !is_in_txn || *end != bytes([0])).unwrap_or(json!(""));
        json!({"key": self.key(), "range_end": if self.one_in(2) { end } else { json!("") }, "prev_kv": self.one_in(2)})
    }

    fn compare(&mut self) -> Value {
        let mut result = self.pick(json!(["EQUAL", "GREATER", "LESS", "NOT_EQUAL"]));
        let (target, field, constant) = match self.random.random_range(0..6) {
            0 => ("VERSION", "version", self.pick(json!([0, 1, 2]))),
            1 => ("CREATE", "create_revision", json!(self.sometimes_revision(2))),
            2 => ("MOD", "mod_revision", json!(self.sometimes_revision(2))),
            3 => ("VALUE", "value", self.value()),
            4 => ("LEASE", "lease", json!(0)),
            _ => {
                result = self.pick(json!(["EQUAL", "NOT_EQUAL"]));
                ("LEASE", "lease", json!(self.lease()))
            }
        };
        let end = if self.one_in(3) { self.end() } else { json!("") };
        json!({"result": result, "target": target, "key": self.key(), "range_end": end, field: constant})
    }

    fn txn(&mut self, depth: u32) -> Value {
        let compare = Vec::from_iter((0..self.random.random_range(0..3)).map(|_| self.compare()));
        let mut branch = || {
            let operation = |this: &mut Self| match this.random.random_range(0..40) {
                0 => json!({}),
                1..7 if depth < 2 => json!({"request_txn": this.txn(depth + 1)}),
                7..20 => json!({"request_put": this.put()}),
                20..25 => json!({"request_delete_range": this.delete(true)}),
                _ => json!({"request_range": this.range()}),
            };
            Vec::from_iter((0..self.random.random_range(0..3)).map(|_| operation(self)))
        };
        json!({"compare": compare, "success": branch(), "failure": branch()})
    }

    pub fn call(&mut self) -> (&'static Method, Value) {
        match self.random.random_range(0..100) {
            0..22 => (&PUT, self.put()),
            22..40 => (&RANGE, self.range()),
            40..45 => (&DELETE, self.delete(false)),
            45..80 => (&TXN, self.txn(0)),
            80..86 => (
                &GRANT,
                json!({"ID": self.lease(), "TTL": self.pick(json!([600, 600, 900, "9000000001"]))}),
            ),
            86..89 => (&REVOKE, json!({"ID": self.lease()})),
            89..92 => (&RENEW, json!({"ID": self.lease()})),
            92..98 => (&TIME_TO_LIVE, json!({"ID": self.lease(), "keys": self.one_in(2)})),
            _ => (&LEASES, json!({})),
        }
    }

    pub fn compaction(&mut self) -> Value {
        json!({"revision": self.revision(), "physical": self.one_in(2)})
    }

    pub fn watch(&mut self) -> Value {
        let start = self.sometimes_revision(2);
        json!({"create_request": {
            "key": self.key(), "range_end": self.end(), "start_revision": if start == FUTURE { 1 } else { start },
            "filters": self.pick(json!([[], [], ["NOPUT"], ["NODELETE"]])), "prev_kv": self.one_in(2),
            "watch_id": self.pick(json!([0, 0, 0, 1, 3, 77])), "fragment": self.one_in(2),
        }})
    }
}
