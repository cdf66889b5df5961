//! etcd's errors. Clients match them by their text, so each is exact.

use tonic::{Code, Status};

#[derive(Clone, Copy, Debug)]
pub struct Known(Code, pub &'static str);

pub const EMPTY_KEY: Known = Known(Code::InvalidArgument, "etcdserver: key is not provided");
pub const KEY_NOT_FOUND: Known = Known(Code::InvalidArgument, "etcdserver: key not found");
pub const VALUE_PROVIDED: Known = Known(Code::InvalidArgument, "etcdserver: value is provided");
pub const LEASE_PROVIDED: Known = Known(Code::InvalidArgument, "etcdserver: lease is provided");
pub const INVALID_SORT: Known = Known(Code::InvalidArgument, "etcdserver: invalid sort option");
pub const TOO_MANY_OPS: Known =
    Known(Code::InvalidArgument, "etcdserver: too many operations in txn request");
pub const TOO_LARGE: Known = Known(Code::InvalidArgument, "etcdserver: request is too large");
pub const COMPACTED: Known =
    Known(Code::OutOfRange, "etcdserver: mvcc: required revision has been compacted");
pub const FUTURE_REVISION: Known =
    Known(Code::OutOfRange, "etcdserver: mvcc: required revision is a future revision");
pub const LEASE_NOT_FOUND: Known = Known(Code::NotFound, "etcdserver: requested lease not found");
pub const LEASE_EXISTS: Known = Known(Code::FailedPrecondition, "etcdserver: lease already exists");
pub const NO_SPACE: Known =
    Known(Code::ResourceExhausted, "etcdserver: mvcc: database space exceeded");
pub const TOO_MANY_REQUESTS: Known =
    Known(Code::ResourceExhausted, "etcdserver: too many requests");
pub const TIMED_OUT: Known = Known(Code::Unavailable, "etcdserver: request timed out");
pub const CONNECTION_LOST: Known =
    Known(Code::Unavailable, "etcdserver: request timed out, possibly due to connection lost");
pub const NO_LEADER: Known = Known(Code::Unavailable, "etcdserver: no leader");
pub const USER_EMPTY: Known = Known(Code::InvalidArgument, "etcdserver: user name is empty");
pub const AUTH_FAILED: Known =
    Known(Code::InvalidArgument, "etcdserver: authentication failed, invalid user ID or password");
pub const PERMISSION_DENIED: Known = Known(Code::PermissionDenied, "etcdserver: permission denied");
pub const INVALID_TOKEN: Known = Known(Code::Unauthenticated, "etcdserver: invalid auth token");
pub const AUTH_CHANGED: Known =
    Known(Code::InvalidArgument, "etcdserver: revision of auth store is old");
pub const NOT_LEADER: Known = Known(Code::Unknown, "election: not leader");
pub const NO_ELECTED_LEADER: Known = Known(Code::Unknown, "election: no leader");
pub const MISSING_LEADER_KEY: Known = Known(Code::Unknown, "\"leader\" field must be provided");
pub const LOCK_LOST: Known = Known(Code::Unknown, "mutex: session is expired");

// etcd has nothing like the rest. Clients connect again on `Unavailable`.
pub const UNREACHABLE: Known = Known(Code::Unavailable, "gateway: etcd cannot be reached");
pub const RECONNECT: Known = Known(Code::Unavailable, "gateway: connect again");
/// The call has had no effect, and the gateway makes it again where the tenant is.
pub const MOVED: Known = Known(Code::Unavailable, "gateway: the tenant has moved");
pub const BAD_REPLY: Known = Known(Code::Internal, "gateway: etcd's reply cannot be read");
pub const TOO_MANY_LEASES: Known =
    Known(Code::ResourceExhausted, "gateway: the tenant has as many leases as it may");
pub const TOO_MANY_WATCHES: Known =
    Known(Code::ResourceExhausted, "gateway: the tenant has as many watches as it may");
pub const REPLY_TOO_LARGE: Known =
    Known(Code::ResourceExhausted, "gateway: the reply is over 256 MiB; read with a limit");
pub const LEASE_ORDER: Known =
    Known(Code::Unimplemented, "gateway: lease IDs can only be compared for equality, or with 0");

impl Known {
    pub fn is(self, status: &Status) -> bool {
        status.message() == self.1
    }
}

impl From<Known> for Status {
    fn from(Known(code, message): Known) -> Self {
        Self::new(code, message)
    }
}
