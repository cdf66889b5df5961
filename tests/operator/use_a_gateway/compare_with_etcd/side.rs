//! One side of the comparison. Requests and replies are JSON, with revisions counted as writes.

use gateway::wire::{self, Message};
use testbed::etcd::{RawClient, RawStream, Refusal};

use crate::support::*;

const REVISION_FIELDS: [&str; 10] = [
    "revision",
    "create_revision",
    "mod_revision",
    "compact_revision",
    "start_revision",
    "rev",
    "min_mod_revision",
    "max_mod_revision",
    "min_create_revision",
    "max_create_revision",
];
/// Revisions from here on are in the future, and are sent as they are.
pub const FUTURE: i64 = 1 << 60;

pub struct Method {
    grpc: &'static str,
    json: &'static str,
    encode: fn(Value) -> Result<Vec<u8>>,
    decode: fn(&[u8]) -> Result<Value>,
}

const fn method<Q: Message, R: Message>(grpc: &'static str, json: &'static str) -> Method {
    Method {
        grpc,
        json,
        encode: |request| Ok(serde_json::from_value::<Q>(request)?.encode_to_vec()),
        decode: |reply| Ok(json!(R::decode(reply)?)),
    }
}

pub const RANGE: Method =
    method::<wire::RangeRequest, wire::RangeResponse>("/etcdserverpb.KV/Range", "/v3/kv/range");
pub const PUT: Method =
    method::<wire::PutRequest, wire::PutResponse>("/etcdserverpb.KV/Put", "/v3/kv/put");
pub const DELETE: Method = method::<wire::DeleteRangeRequest, wire::DeleteRangeResponse>(
    "/etcdserverpb.KV/DeleteRange",
    "/v3/kv/deleterange",
);
pub const TXN: Method =
    method::<wire::TxnRequest, wire::TxnResponse>("/etcdserverpb.KV/Txn", "/v3/kv/txn");
pub const COMPACT: Method = method::<wire::CompactionRequest, wire::HeaderOnly>(
    "/etcdserverpb.KV/Compact",
    "/v3/kv/compaction",
);
pub const WATCH: Method =
    method::<wire::WatchRequest, wire::WatchResponse>("/etcdserverpb.Watch/Watch", "/v3/watch");
pub const GRANT: Method = method::<wire::LeaseGrantRequest, wire::LeaseResponse>(
    "/etcdserverpb.Lease/LeaseGrant",
    "/v3/lease/grant",
);
pub const REVOKE: Method = method::<wire::LeaseId, wire::HeaderOnly>(
    "/etcdserverpb.Lease/LeaseRevoke",
    "/v3/kv/lease/revoke",
);
pub const RENEW: Method = method::<wire::LeaseId, wire::LeaseResponse>(
    "/etcdserverpb.Lease/LeaseKeepAlive",
    "/v3/lease/keepalive",
);
pub const TIME_TO_LIVE: Method = method::<
    wire::LeaseTimeToLiveRequest,
    wire::LeaseTimeToLiveResponse,
>("/etcdserverpb.Lease/LeaseTimeToLive", "/v3/lease/timetolive");
pub const LEASES: Method = method::<wire::Empty, wire::LeaseLeasesResponse>(
    "/etcdserverpb.Lease/LeaseLeases",
    "/v3/lease/leases",
);
pub const LOCK: Method =
    method::<wire::LockRequest, wire::LockResponse>("/v3lockpb.Lock/Lock", "/v3/lock/lock");
pub const UNLOCK: Method =
    method::<wire::UnlockRequest, wire::HeaderOnly>("/v3lockpb.Lock/Unlock", "/v3/lock/unlock");
pub const CAMPAIGN: Method = method::<wire::CampaignRequest, wire::CampaignResponse>(
    "/v3electionpb.Election/Campaign",
    "/v3/election/campaign",
);
pub const PROCLAIM: Method = method::<wire::ProclaimRequest, wire::HeaderOnly>(
    "/v3electionpb.Election/Proclaim",
    "/v3/election/proclaim",
);
pub const LEADER: Method = method::<wire::LeaderRequest, wire::LeaderResponse>(
    "/v3electionpb.Election/Leader",
    "/v3/election/leader",
);
pub const OBSERVE: Method = method::<wire::LeaderRequest, wire::LeaderResponse>(
    "/v3electionpb.Election/Observe",
    "/v3/election/observe",
);
pub const RESIGN: Method = method::<wire::ResignRequest, wire::HeaderOnly>(
    "/v3electionpb.Election/Resign",
    "/v3/election/resign",
);

pub fn number(value: &Value) -> i64 {
    value.as_i64().or_else(|| value.as_str()?.parse().ok()).unwrap_or(0)
}

fn renumber(value: &mut Value, change: &impl Fn(i64) -> i64) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| renumber(item, change)),
        Value::Object(fields) => {
            fields.retain(|name, _| {
                !["cluster_id", "member_id", "raft_term"].contains(&name.as_str())
            });
            for (name, field) in fields {
                match number(field) {
                    revision @ 1..FUTURE if REVISION_FIELDS.contains(&name.as_str()) => {
                        *field = json!(change(revision))
                    }
                    _ => renumber(field, change),
                }
            }
        }
        _ => {}
    }
}

pub struct Side {
    /// Calls take turns among them.
    clients: Vec<RawClient>,
    pub is_json: bool,
    /// The revision at the start, and that of each write since.
    pub writes: Vec<i64>,
}

pub struct Call<'a> {
    method: &'a Method,
    stream: RawStream,
}

impl Side {
    pub async fn connect(access: &Access, is_json: bool) -> Result<Self> {
        let mut side = Self { clients: Vec::new(), is_json, writes: Vec::new() };
        for index in 0..access.endpoints.len() {
            side.clients.push(RawClient::connect(&through(access, index)).await?);
        }
        let mut first = side.open(&RANGE).await?;
        side.send(&mut first, &json!({"key": "AA=="}), true)?;
        side.writes.push(number(&side.receive(&mut first).await?["header"]["revision"]));
        Ok(side)
    }

    pub async fn open<'a>(&mut self, method: &'a Method) -> Result<Call<'a>> {
        self.clients.rotate_left(1);
        Ok(Call {
            method,
            stream: self.clients[0]
                .open(if self.is_json { method.json } else { method.grpc })
                .await?,
        })
    }

    pub fn send(&self, call: &mut Call<'_>, request: &Value, is_last: bool) -> Result<()> {
        let mut request = request.clone();
        renumber(&mut request, &|write| self.writes[write as usize - 1]);
        call.stream.send(&if self.is_json {
            request.to_string().into()
        } else {
            (call.method.encode)(request)?
        });
        if is_last {
            call.stream.finish();
        }
        Ok(())
    }

    /// The reply with this side's own revisions.
    pub async fn receive(&self, call: &mut Call<'_>) -> Result<Value> {
        match call.stream.next().await? {
            Ok(reply) if self.is_json => Ok(serde_json::from_slice(&reply)?),
            Ok(reply) => (call.method.decode)(&reply),
            Err(Refusal { code, message }) => {
                Ok(json!({"code": code, "message": message, "http": call.stream.status}))
            }
        }
    }

    /// The reply without what may differ: IDs of the cluster, the order of sets, and seconds that have passed.
    pub fn normalize(&self, mut reply: Value) -> Value {
        renumber(&mut reply, &|revision| {
            self.writes.partition_point(|write| *write <= revision) as i64
        });
        for set in ["keys", "leases"] {
            reply
                .get_mut(set)
                .and_then(Value::as_array_mut)
                .into_iter()
                .for_each(|items| items.sort_by_key(Value::to_string));
        }
        if reply.get("grantedTTL").is_some() {
            reply["TTL"] = json!(number(&reply["TTL"]) > number(&reply["grantedTTL"]) / 2);
        }
        reply
    }
}
