//! What a gateway keeps in etcd, and what it needs of it.

mod area;
mod format;
mod origin;

use etcd_client::{Compare, CompareOp, GetOptions, Txn, TxnOp};

pub use self::area::{Area, AreaId, GATES, REPLICAS, ROOT, Seal, Source, WATCHED};
pub use self::format::{Credential, Gate, GateState, Limits, PasswordVerifier};
pub use self::origin::{Metadata, Origin};
use super::keys::STORE_KEY;
use super::{Connection, Error, Result, revision};

/// etcd's default `--max-txn-ops`, which a gateway's tenants have too.
pub const MAX_TXN_OPS: usize = 128;
/// etcd's default `--max-request-bytes`, likewise.
pub const MAX_REQUEST_BYTES: usize = 1536 << 10;
/// How many operations a gateway may add to a transaction.
pub const EXTRA_TXN_OPS: usize = 3;
/// Room for the area's prefix on every key of a request.
pub const EXTRA_REQUEST_BYTES: usize = 256 << 10;
/// How much more than `--max-request-bytes` etcd's gRPC server reads.
pub const GRPC_OVERHEAD: usize = 512 << 10;

impl Connection {
    /// Whether etcd takes a tenant's largest request with all that a gateway adds. It only reads.
    pub async fn has_room_for_gateway(&self) -> Result<bool> {
        let exists = Compare::version(STORE_KEY, CompareOp::Greater, 0);
        let key = vec![b'_'; MAX_REQUEST_BYTES + GRPC_OVERHEAD + EXTRA_REQUEST_BYTES / 2];
        let read = TxnOp::get(key, Some(GetOptions::new().with_count_only()));
        let txn = Txn::new().when(vec![exists; MAX_TXN_OPS + EXTRA_TXN_OPS]).and_then([read]);
        match self.transact(txn).await {
            Ok(reply) => Ok(revision(reply.header()) > 0),
            Err(Error::TooLarge(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }
}
