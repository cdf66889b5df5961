//! Makes a client's transaction conditional on keys of the gateway's own. Pure.
//!
//! If a guard fails, nothing has been written, so the request can safely be sent again.

use bytes::Bytes;

use crate::wire::{Compare, RangeRequest, RequestOp, TxnRequest, TxnResponse};

/// A key, and the mod revision that it has to have.
pub type Guard = (Bytes, i64);

/// How the guards were added. Nesting is the last resort: etcd sends a nested read through raft.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    /// The client has no compares, so the guards take their place.
    Alone,
    /// Beside the client's compares. Its Else only reads, and reads the guarded keys last.
    Joined,
    Nested,
}

pub struct Guarded {
    pub request: TxnRequest,
    form: Form,
    revisions: Vec<i64>,
}

impl Guarded {
    /// `conditions` are further compares that have to hold.
    pub fn new(mut txn: TxnRequest, guards: Vec<Guard>, conditions: Vec<Compare>) -> Self {
        let revisions = guards.iter().map(|(_, revision)| *revision).collect();
        let form =
            if !conditions.is_empty() || txn.failure.iter().any(|it| it.any(&RequestOp::writes)) {
                txn = TxnRequest { compare: conditions, ..TxnRequest::of([txn]) };
                Form::Nested
            } else if txn.compare.is_empty() {
                txn.failure.clear();
                Form::Alone
            } else {
                let serializable =
                    !txn.any(&|it| it.request_range.as_ref().is_none_or(|it| !it.serializable));
                let read = |(key, _): &Guard| RangeRequest {
                    keys_only: true,
                    serializable,
                    ..RangeRequest::of(key.clone())
                };
                txn.failure.extend(guards.iter().map(|guard| read(guard).into()));
                Form::Joined
            };
        txn.compare
            .extend(guards.into_iter().map(|(key, revision)| Compare::modified_at(key, revision)));
        Self { request: txn, form, revisions }
    }

    /// The reply to the client's own transaction, if the guards held.
    pub fn reply(&self, mut reply: TxnResponse) -> Option<TxnResponse> {
        match self.form {
            Form::Alone | Form::Joined if reply.succeeded => Some(reply),
            Form::Nested if reply.succeeded => {
                Some(TxnResponse { header: reply.header, ..*reply.responses.pop()?.response_txn? })
            }
            Form::Joined => {
                let own = reply.responses.len().checked_sub(self.revisions.len())?;
                let found = (own..reply.responses.len()).map(|index| reply.mod_revision(index));
                let have_held = found.eq(self.revisions.iter().copied());
                reply.responses.truncate(own);
                have_held.then_some(reply)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::PutRequest;

    #[test]
    fn no_write_is_left_on_the_branch_that_a_failed_guard_takes() {
        let put = || RequestOp::from(PutRequest::of("a", "b"));
        let branches = [
            vec![],
            vec![RangeRequest::of("a").into()],
            vec![put()],
            vec![TxnRequest { failure: vec![put()], ..Default::default() }.into()],
        ];
        for compare in [vec![], vec![Compare::created_at("a", 0)]] {
            for (success, failure) in
                branches.iter().flat_map(|a| branches.iter().map(move |b| (a.clone(), b.clone())))
            {
                let txn = TxnRequest { compare: compare.clone(), success, failure };
                let guarded = Guarded::new(txn, vec![("gate".into(), 7)], vec![]);
                assert!(guarded.request.compare.contains(&Compare::modified_at("gate", 7)));
                assert!(!guarded.request.failure.iter().any(|it| it.any(&RequestOp::writes)));
                let responses = vec![Default::default(); guarded.request.failure.len()];
                assert_eq!(guarded.reply(TxnResponse { responses, ..Default::default() }), None);
            }
        }
    }
}
