//! Tells writes from reads.

use http::{HeaderMap, Method, request::Parts};

/// etcd's calls that change nothing. Any other, one that we do not know included, is a write.
const ETCD_READS: [&str; 16] = [
    "Range",
    "RangeStream",
    "Watch",
    "LeaseKeepAlive",
    "LeaseTimeToLive",
    "LeaseLeases",
    "MemberList",
    "Status",
    "Hash",
    "HashKV",
    "Snapshot",
    "AuthStatus",
    "UserGet",
    "UserList",
    "RoleGet",
    "RoleList",
];

/// A flag byte and a length precede each gRPC message.
const GRPC_HEADER: usize = 5;

#[derive(Clone, Copy, Debug)]
pub(super) enum Protocol {
    Kubernetes,
    Etcd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Read,
    Login,
    Write,
    /// A write unless it only lists the alarms, which the request tells.
    Alarm,
    /// A write if the branch that ran put or deleted, which the reply tells.
    Transaction,
}

impl Protocol {
    pub fn classify(self, request: &Parts) -> Kind {
        if matches!(request.method, Method::GET | Method::HEAD) {
            return Kind::Read;
        }
        let path = request.uri.path();
        match (self, path.rsplit('/').next().unwrap_or_default()) {
            (Self::Kubernetes, _) if path.starts_with("/apis/authorization.k8s.io/") => Kind::Read,
            (Self::Etcd, "Authenticate") => Kind::Login,
            (Self::Etcd, "Alarm") => Kind::Alarm,
            (Self::Etcd, "Txn") => Kind::Transaction,
            (Self::Etcd, method) if ETCD_READS.contains(&method) => Kind::Read,
            _ => Kind::Write,
        }
    }
}

/// Whether an `AlarmRequest` has an action. GET is zero, which protobuf leaves out.
pub(super) fn alarm_changes(request: &[u8]) -> bool {
    const ACTION: u64 = 1;
    fields(request.get(GRPC_HEADER..).unwrap_or_default()).any(|(number, _)| number == ACTION)
}

/// What to add to the name of a `TxnRequest`: ` (record)` if it writes a direct tenant's record, or
/// the step of a cutover if it writes a gate.
pub(super) fn subject_of_transaction(request: &[u8]) -> &'static str {
    const MARKS: [(&str, &str); 6] = [
        (r#""state":{"Moved":"#, " (commit)"),
        (r#"{"version":1,"ownerId":"#, " (record)"),
        (r#""state":{"Fenced":"#, " (fence)"),
        (r#"}}},"state":"Incoming","credentials""#, " (seal)"),
        (r#""state":"Incoming","credentials""#, " (incoming)"),
        (r#""state":"Open","credentials""#, " (open)"),
    ];
    // These are small, and a copy's batch is not worth searching.
    let has = |mark: &str| {
        request.len() < 16_384 && request.windows(mark.len()).any(|it| it == mark.as_bytes())
    };
    MARKS.iter().find(|(mark, _)| has(mark)).map_or("", |(_, subject)| subject)
}

/// What to add to the name of a change of members that etcd refused, such as
/// ` (refused: etcdserver: unhealthy cluster)`.
pub(super) fn refusal_of_member_change(call: &str, trailers: &HeaderMap) -> Option<String> {
    let is_refused = call.contains("/etcdserverpb.Cluster/") && trailers.get("grpc-status")? != "0";
    let message = trailers.get("grpc-message").and_then(|it| it.to_str().ok()).unwrap_or_default();
    is_refused.then(|| format!(" (refused: {message})"))
}

/// Whether a `TxnResponse` holds the reply to a put or a delete.
pub(super) fn transaction_wrote(reply: &[u8]) -> bool {
    fn wrote(transaction: &[u8]) -> bool {
        const RESPONSES: u64 = 3;
        const RANGE: u64 = 1;
        const NESTED: u64 = 4;
        let responses = fields(transaction).filter(|(number, _)| *number == RESPONSES);
        responses.flat_map(|(_, response)| fields(response)).any(|(operation, contents)| {
            match operation {
                RANGE => false,
                NESTED => wrote(contents),
                _ => true,
            }
        })
    }
    wrote(reply.get(GRPC_HEADER..).unwrap_or_default())
}

/// The numbers of a protobuf message's fields, each with its bytes if it has a length.
fn fields(mut message: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    const WITH_LENGTH: u64 = 2;
    std::iter::from_fn(move || {
        let tag = varint(&mut message)?;
        // These messages hold only varints, and fields whose length is one.
        let value = varint(&mut message)?;
        let length = if tag & 7 == WITH_LENGTH { usize::try_from(value).ok()? } else { 0 };
        Some((tag >> 3, message.split_off(..length)?))
    })
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().position(|byte| byte & 0x80 == 0)?;
    let digits = bytes.split_off(..=last)?;
    Some(digits.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}
