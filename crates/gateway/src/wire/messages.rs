//! The fields of etcd's v3 messages that the gateway reads or writes.
//!
//! A `oneof` is written as separate fields, which is the same on the wire.

use bytes::Bytes;

use super::json::{self, Named, Names};

/// Each field is its tag, its name, its other names in JSON input, and its type. A name after `as`
/// replaces its own in JSON.
macro_rules! messages {
    ($($name:ident { $($fields:tt)* })*) => { $(messages!(@next $name [] $($fields)*);)* };
    (@next $name:ident [$($done:tt)*]) => {
        #[derive(Clone, PartialEq, prost::Message, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        pub struct $name { $($done)* }
    };
    (@next $name:ident $done:tt $tag:tt $field:ident $(as $json:literal)? $(or $alias:literal)?: $($rest:tt)*) => {
        messages!(@type $name $done ($tag $field [$(rename = $json,)? $(alias = $alias,)?]) $($rest)*);
    };
    (@type $n:ident $d:tt $f:tt bytes, $($r:tt)*) => { messages!(@add $n $d $f [bytes = "bytes"] [with = "json"] Bytes; $($r)*); };
    (@type $n:ident $d:tt $f:tt [bytes], $($r:tt)*) => { messages!(@add $n $d $f [bytes = "bytes", repeated] [with = "json"] Vec<Bytes>; $($r)*); };
    (@type $n:ident $d:tt $f:tt i64, $($r:tt)*) => { messages!(@add $n $d $f [int64] [with = "json"] i64; $($r)*); };
    (@type $n:ident $d:tt $f:tt u64, $($r:tt)*) => { messages!(@add $n $d $f [uint64] [with = "json"] u64; $($r)*); };
    (@type $n:ident $d:tt $f:tt bool, $($r:tt)*) => { messages!(@add $n $d $f [bool] [deserialize_with = "json::or_default"] bool; $($r)*); };
    (@type $n:ident $d:tt $f:tt string, $($r:tt)*) => { messages!(@add $n $d $f [string] [deserialize_with = "json::or_default"] String; $($r)*); };
    (@type $n:ident $d:tt $f:tt [string], $($r:tt)*) => { messages!(@add $n $d $f [string, repeated] [deserialize_with = "json::or_default"] Vec<String>; $($r)*); };
    (@type $n:ident $d:tt $f:tt enum $names:literal, $($r:tt)*) => { messages!(@add $n $d $f [int32] [with = $names] i32; $($r)*); };
    (@type $n:ident $d:tt $f:tt [enum $write:literal $read:literal], $($r:tt)*) => { messages!(@add $n $d $f [int32, repeated] [serialize_with = $write, deserialize_with = $read] Vec<i32>; $($r)*); };
    (@type $n:ident $d:tt $f:tt [$of:ident], $($r:tt)*) => { messages!(@add $n $d $f [message, repeated] [deserialize_with = "json::or_default"] Vec<$of>; $($r)*); };
    (@type $n:ident $d:tt $f:tt box $of:ident, $($r:tt)*) => { messages!(@add $n $d $f [message, optional, boxed] [] Option<Box<$of>>; $($r)*); };
    (@type $n:ident $d:tt $f:tt $of:ident, $($r:tt)*) => { messages!(@add $n $d $f [message, optional] [] Option<$of>; $($r)*); };
    (@add $name:ident [$($done:tt)*] ($tag:tt $field:ident [$($names:tt)*]) [$($prost:tt)*] [$($serde:tt)*] $type:ty; $($rest:tt)*) => {
        messages!(@next $name [
            $($done)*
            #[prost($($prost)*, tag = $tag)]
            #[serde(skip_serializing_if = "json::is_default", $($names)* $($serde)*)]
            pub $field: $type,
        ] $($rest)*);
    };
}

macro_rules! enums {
    ($($name:ident [$($value:literal),*])*) => {$(
        #[derive(Default)]
        struct $name;
        impl Names for $name {
            const NAMES: &[&str] = &[$($value),*];
        }
    )*};
}

enums! {
    SortOrder ["NONE", "ASCEND", "DESCEND"]
    SortTarget ["KEY", "VERSION", "CREATE", "MOD", "VALUE"]
    CompareResult ["EQUAL", "GREATER", "LESS", "NOT_EQUAL"]
    CompareTarget ["VERSION", "CREATE", "MOD", "VALUE", "LEASE"]
    EventType ["PUT", "DELETE"]
    Filter ["NOPUT", "NODELETE"]
    AlarmAction ["GET", "ACTIVATE", "DEACTIVATE"]
}

pub const ASCEND: i32 = 1;
pub const DESCEND: i32 = 2;
pub const BY_VERSION: i32 = 1;
pub const BY_CREATE: i32 = 2;
pub const BY_MOD: i32 = 3;
pub const BY_VALUE: i32 = 4;
pub const EQUAL: i32 = 0;
pub const GREATER: i32 = 1;
pub const LESS: i32 = 2;
pub const NOT_EQUAL: i32 = 3;
pub const TARGET_VERSION: i32 = 0;
pub const TARGET_CREATE: i32 = 1;
pub const TARGET_MOD: i32 = 2;
pub const TARGET_LEASE: i32 = 4;
pub const DELETE: i32 = 1;
/// The watch ID of a refusal, and of progress that holds for a whole stream.
pub const NO_WATCH: i64 = -1;

messages! {
    Empty {}
    ResponseHeader { 1 cluster_id: u64, 2 member_id: u64, 3 revision: i64, 4 raft_term: u64, }
    HeaderOnly { 1 header: ResponseHeader, }
    KeyValue {
        1 key: bytes, 2 create_revision: i64, 3 mod_revision: i64, 4 version: i64, 5 value: bytes,
        6 lease: i64,
    }

    RangeRequest {
        1 key: bytes, 2 range_end or "rangeEnd": bytes, 3 limit: i64, 4 revision: i64,
        5 sort_order or "sortOrder": enum "Named::<SortOrder>",
        6 sort_target or "sortTarget": enum "Named::<SortTarget>",
        7 serializable: bool, 8 keys_only or "keysOnly": bool, 9 count_only or "countOnly": bool,
        10 min_mod_revision or "minModRevision": i64, 11 max_mod_revision or "maxModRevision": i64,
        12 min_create_revision or "minCreateRevision": i64,
        13 max_create_revision or "maxCreateRevision": i64,
    }
    RangeResponse { 1 header: ResponseHeader, 2 kvs: [KeyValue], 3 more: bool, 4 count: i64, }
    PutRequest {
        1 key: bytes, 2 value: bytes, 3 lease: i64, 4 prev_kv or "prevKv": bool,
        5 ignore_value or "ignoreValue": bool, 6 ignore_lease or "ignoreLease": bool,
    }
    PutResponse { 1 header: ResponseHeader, 2 prev_kv: KeyValue, }
    DeleteRangeRequest { 1 key: bytes, 2 range_end or "rangeEnd": bytes, 3 prev_kv or "prevKv": bool, }
    DeleteRangeResponse { 1 header: ResponseHeader, 2 deleted: i64, 3 prev_kvs: [KeyValue], }
    Compare {
        1 result: enum "Named::<CompareResult>", 2 target: enum "Named::<CompareTarget>",
        3 key: bytes, 4 version: i64, 5 create_revision or "createRevision": i64,
        6 mod_revision or "modRevision": i64, 7 value: bytes, 8 lease: i64,
        64 range_end or "rangeEnd": bytes,
    }
    RequestOp {
        1 request_range or "requestRange": box RangeRequest,
        2 request_put or "requestPut": box PutRequest,
        3 request_delete_range or "requestDeleteRange": box DeleteRangeRequest,
        4 request_txn or "requestTxn": box TxnRequest,
    }
    ResponseOp {
        1 response_range: box RangeResponse, 2 response_put: box PutResponse,
        3 response_delete_range: box DeleteRangeResponse, 4 response_txn: box TxnResponse,
    }
    TxnRequest { 1 compare: [Compare], 2 success: [RequestOp], 3 failure: [RequestOp], }
    TxnResponse { 1 header: ResponseHeader, 2 succeeded: bool, 3 responses: [ResponseOp], }
    CompactionRequest { 1 revision: i64, 2 physical: bool, }

    WatchRequest {
        1 create_request or "createRequest": WatchCreateRequest,
        2 cancel_request or "cancelRequest": WatchCancelRequest,
        3 progress_request or "progressRequest": Empty,
    }
    WatchCreateRequest {
        1 key: bytes, 2 range_end or "rangeEnd": bytes, 3 start_revision or "startRevision": i64,
        4 progress_notify or "progressNotify": bool,
        5 filters: [enum "Named::<Filter>::serialize_all" "Named::<Filter>::deserialize_all"],
        6 prev_kv or "prevKv": bool, 7 watch_id or "watchId": i64, 8 fragment: bool,
    }
    WatchCancelRequest { 1 watch_id or "watchId": i64, }
    Event { 1 kind as "type": enum "Named::<EventType>", 2 kv: KeyValue, 3 prev_kv: KeyValue, }
    WatchResponse {
        1 header: ResponseHeader, 2 watch_id: i64, 3 created: bool, 4 canceled: bool,
        5 compact_revision: i64, 6 cancel_reason: string, 7 fragment: bool, 11 events: [Event],
    }

    LeaseGrantRequest { 1 ttl as "TTL": i64, 2 id as "ID": i64, }
    LeaseId { 1 id as "ID": i64, }
    LeaseResponse { 1 header: ResponseHeader, 2 id as "ID": i64, 3 ttl as "TTL": i64, }
    LeaseTimeToLiveRequest { 1 id as "ID": i64, 2 keys: bool, }
    LeaseTimeToLiveResponse {
        1 header: ResponseHeader, 2 id as "ID": i64, 3 ttl as "TTL": i64,
        4 granted_ttl as "grantedTTL": i64, 5 keys: [bytes],
    }
    LeaseLeasesResponse { 1 header: ResponseHeader, 2 leases: [LeaseId], }

    LockRequest { 1 name: bytes, 2 lease: i64, }
    LockResponse { 1 header: ResponseHeader, 2 key: bytes, }
    UnlockRequest { 1 key: bytes, }
    CampaignRequest { 1 name: bytes, 2 lease: i64, 3 value: bytes, }
    CampaignResponse { 1 header: ResponseHeader, 2 leader: LeaderKey, }
    LeaderKey { 1 name: bytes, 2 key: bytes, 3 rev: i64, 4 lease: i64, }
    LeaderRequest { 1 name: bytes, }
    LeaderResponse { 1 header: ResponseHeader, 2 kv: KeyValue, }
    ProclaimRequest { 1 leader: LeaderKey, 2 value: bytes, }
    ResignRequest { 1 leader: LeaderKey, }

    Member { 1 id as "ID": u64, 2 name: string, 4 client_urls as "clientURLs": [string], }
    MemberListResponse { 1 header: ResponseHeader, 2 members: [Member], }
    AlarmRequest { 1 action: enum "Named::<AlarmAction>", }
    StatusResponse {
        1 header: ResponseHeader, 2 version: string, 3 db_size as "dbSize": i64, 4 leader: u64,
        5 raft_index as "raftIndex": u64, 6 raft_term as "raftTerm": u64,
        7 raft_applied_index as "raftAppliedIndex": u64, 9 db_size_in_use as "dbSizeInUse": i64,
        12 db_size_quota as "dbSizeQuota": i64,
    }
    AuthenticateRequest { 1 name: string, 2 password: string, }
    AuthenticateResponse { 1 header: ResponseHeader, 2 token: string, }
    AuthStatusResponse { 1 header: ResponseHeader, 2 enabled: bool, 3 auth_revision as "authRevision": u64, }
}

/// The revision in a header.
pub fn revision(header: &Option<ResponseHeader>) -> i64 {
    header.as_ref().map_or(0, |header| header.revision)
}

macro_rules! operation {
    ($($request:ident => $field:ident),*) => {$(
        impl From<$request> for RequestOp {
            fn from(request: $request) -> Self {
                Self { $field: Some(Box::new(request)), ..Self::default() }
            }
        }
    )*};
}
operation!(
    RangeRequest => request_range,
    PutRequest => request_put,
    DeleteRangeRequest => request_delete_range,
    TxnRequest => request_txn
);

impl RangeRequest {
    pub fn of(key: impl Into<Bytes>) -> Self {
        Self { key: key.into(), ..Self::default() }
    }

    pub fn under(prefix: &etcd::Prefix) -> Self {
        Self { range_end: prefix.end().into(), ..Self::of(prefix.start()) }
    }
}

impl PutRequest {
    pub fn of(key: impl Into<Bytes>, value: impl Into<Bytes>) -> Self {
        Self { key: key.into(), value: value.into(), ..Self::default() }
    }
}

impl Compare {
    pub fn modified_at(key: impl Into<Bytes>, mod_revision: i64) -> Self {
        Self { target: TARGET_MOD, key: key.into(), mod_revision, ..Self::default() }
    }

    pub fn created_at(key: impl Into<Bytes>, create_revision: i64) -> Self {
        Self { target: TARGET_CREATE, key: key.into(), create_revision, ..Self::default() }
    }
}

impl TxnRequest {
    /// A transaction with no condition.
    pub fn of<O: Into<RequestOp>>(operations: impl IntoIterator<Item = O>) -> Self {
        Self { success: operations.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    /// Whether `test` holds for any operation, at any depth.
    pub fn any(&self, test: &impl Fn(&RequestOp) -> bool) -> bool {
        self.success.iter().chain(&self.failure).any(|it| it.any(test))
    }
}

impl RequestOp {
    pub fn any(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self) || self.request_txn.as_ref().is_some_and(|txn| txn.any(test))
    }

    pub fn writes(&self) -> bool {
        self.request_put.is_some() || self.request_delete_range.is_some()
    }
}

impl TxnResponse {
    /// The first key that the operation at `index` has read.
    pub fn found(&self, index: usize) -> Option<&KeyValue> {
        self.responses.get(index)?.response_range.as_ref()?.kvs.first()
    }

    /// The mod revision of that key, or 0 if there is none.
    pub fn mod_revision(&self, index: usize) -> i64 {
        self.found(index).map_or(0, |kv| kv.mod_revision)
    }
}

impl WatchRequest {
    pub fn create(request: WatchCreateRequest) -> Self {
        Self { create_request: Some(request), ..Self::default() }
    }

    pub fn progress() -> Self {
        Self { progress_request: Some(Empty {}), ..Self::default() }
    }
}
