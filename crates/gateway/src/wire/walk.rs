//! Finds the parts of a transaction at any depth.

use super::{Compare, RangeRequest, RangeResponse, RequestOp, TxnRequest, TxnResponse};

impl TxnRequest {
    fn operations(&self) -> impl Iterator<Item = &RequestOp> {
        self.success.iter().chain(&self.failure)
    }

    /// The reads of all branches.
    pub(crate) fn ranges(&self) -> Vec<&RangeRequest> {
        let mut found = Vec::new();
        for operation in self.operations() {
            found.extend(operation.request_range.as_deref());
            found.extend(operation.request_txn.iter().flat_map(|txn| txn.ranges()));
        }
        found
    }

    /// Each compare, with the one in its place in `other`.
    pub(crate) fn compares_with<'a>(
        &'a self,
        other: &'a mut Self,
    ) -> Vec<(&'a Compare, &'a mut Compare)> {
        let mut found = Vec::from_iter(self.compare.iter().zip(&mut other.compare));
        for (own, other) in
            self.operations().zip(other.success.iter_mut().chain(&mut other.failure))
        {
            let nested = own.request_txn.as_ref().zip(other.request_txn.as_mut());
            found.extend(nested.into_iter().flat_map(|(own, other)| own.compares_with(other)));
        }
        found
    }

    /// The reads of the branches that were taken, with their replies.
    pub(crate) fn reads_with<'a>(
        &'a self,
        reply: &'a mut TxnResponse,
    ) -> Vec<(&'a RangeRequest, &'a mut RangeResponse)> {
        let (taken, mut found) =
            (if reply.succeeded { &self.success } else { &self.failure }, Vec::new());
        for (operation, response) in taken.iter().zip(&mut reply.responses) {
            found.extend(
                operation.request_range.as_deref().zip(response.response_range.as_deref_mut()),
            );
            let nested = operation.request_txn.as_ref().zip(response.response_txn.as_mut());
            found.extend(nested.into_iter().flat_map(|(txn, reply)| txn.reads_with(reply)));
        }
        found
    }
}
