//! Counts a transaction's parts before it is decoded. Two bytes on the wire become a hundred in memory.

use prost::Message;

use crate::{Result, errors};

/// A smaller message cannot grow to much.
const HARMLESS_BYTES: usize = 16 << 10;
/// Above what any nesting allows within etcd's default limit, unless it nests only for the sake of it.
pub const MAX_PARTS: usize = 1 << 15;

#[derive(Clone, PartialEq, Message)]
struct Txn {
    #[prost(message, repeated, tag = "1")]
    compare: Vec<()>,
    #[prost(message, repeated, tag = "2")]
    success: Vec<Operation>,
    #[prost(message, repeated, tag = "3")]
    failure: Vec<Operation>,
}

#[derive(Clone, PartialEq, Message)]
struct Operation {
    #[prost(message, optional, boxed, tag = "4")]
    txn: Option<Box<Txn>>,
}

impl Txn {
    fn parts(&self) -> usize {
        let parts = |it: &Operation| 1 + it.txn.as_ref().map_or(0, |txn| txn.parts());
        self.compare.len() + self.success.iter().chain(&self.failure).map(parts).sum::<usize>()
    }
}

pub fn check_txn_shape(message: &[u8], is_json: bool) -> Result<()> {
    let parts = match is_json {
        _ if message.len() <= HARMLESS_BYTES => 0,
        // Keys and values are base64. An operation takes two objects, for which serde also takes arrays.
        true => message.iter().filter(|byte| matches!(byte, b'{' | b'[')).count() / 2,
        // The decoding that follows reports what is malformed, once it has got that far.
        false => {
            let mut txn = Txn::default();
            let _ = txn.merge(message);
            txn.parts()
        }
    };
    if parts > MAX_PARTS { Err(errors::TOO_MANY_OPS.into()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_empty_parts_is_refused_even_if_it_ends_badly() {
        let flood = [0x0a, 0].repeat(MAX_PARTS + 1);
        assert!(check_txn_shape(&flood[2..], false).is_ok());
        assert!(check_txn_shape(&flood, false).is_err());
        assert!(check_txn_shape(&[&flood[..], &[0xff]].concat(), false).is_err());
        for part in ["{},", "[],"] {
            assert!(check_txn_shape(part.repeat(3 * MAX_PARTS).as_bytes(), true).is_err());
        }
    }
}
