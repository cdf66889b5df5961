//! The checks that etcd makes of a request. They come first, since a prefix hides an empty key, and
//! the etcd behind may have other limits. Pure.

use etcd::gate::MAX_TXN_OPS;

use crate::errors::{self, Known};
use crate::wire::{
    BY_VALUE, Compare, DESCEND, DeleteRangeRequest, GREATER, LESS, PutRequest, RangeRequest,
    RequestOp, TARGET_LEASE, TxnRequest,
};

/// Protobuf decoders stop at about 50, and the reply to a write must never be the first to hit that.
const MAX_DEPTH: usize = 32;

type Checked = Result<(), Known>;

fn ensure(condition: bool, error: Known) -> Checked {
    if condition { Ok(()) } else { Err(error) }
}

pub fn txn(request: &TxnRequest) -> Checked {
    nested(request, MAX_TXN_OPS, 0)
}

fn nested(request: &TxnRequest, allowed: usize, depth: usize) -> Checked {
    let count = request.compare.len().max(request.success.len()).max(request.failure.len());
    ensure(count <= allowed && depth <= MAX_DEPTH, errors::TOO_MANY_OPS)?;
    request.compare.iter().try_for_each(compare)?;
    let mut operations = request.success.iter().chain(&request.failure);
    operations.try_for_each(|operation| match operation {
        RequestOp {
            request_range: Some(it),
            request_put: None,
            request_delete_range: None,
            request_txn: None,
        } => range(it),
        RequestOp {
            request_range: None,
            request_put: Some(it),
            request_delete_range: None,
            request_txn: None,
        } => put(it),
        RequestOp {
            request_range: None,
            request_put: None,
            request_delete_range: Some(it),
            request_txn: None,
        } => delete(it),
        RequestOp {
            request_range: None,
            request_put: None,
            request_delete_range: None,
            request_txn: Some(it),
        } => nested(it, allowed - count, depth + 1),
        _ => Err(errors::KEY_NOT_FOUND),
    })
}

fn compare(compare: &Compare) -> Checked {
    ensure(!compare.key.is_empty(), errors::EMPTY_KEY)?;
    // The answer would be about etcd's own IDs, and would give the salt away bit by bit.
    let orders = matches!(compare.result, GREATER | LESS);
    ensure(!(compare.target == TARGET_LEASE && orders && compare.lease != 0), errors::LEASE_ORDER)
}

fn range(request: &RangeRequest) -> Checked {
    ensure(!request.key.is_empty(), errors::EMPTY_KEY)?;
    let is_known = (0..=DESCEND).contains(&request.sort_order)
        && (0..=BY_VALUE).contains(&request.sort_target);
    ensure(is_known, errors::INVALID_SORT)
}

fn put(request: &PutRequest) -> Checked {
    ensure(!request.key.is_empty(), errors::EMPTY_KEY)?;
    ensure(!request.ignore_value || request.value.is_empty(), errors::VALUE_PROVIDED)?;
    ensure(!request.ignore_lease || request.lease == 0, errors::LEASE_PROVIDED)
}

fn delete(request: &DeleteRangeRequest) -> Checked {
    ensure(!request.key.is_empty(), errors::EMPTY_KEY)
}
