//! Fills etcd with values that do not compress.

use anyhow::{Context, Result};
use etcd_client::{Txn, TxnOp};
use testbed::Access;

use crate::fleet;

pub const VALUE_BYTES: usize = 1024;

/// Writes the keys, and returns the last.
pub async fn fill(access: &Access, prefix: &str, keys: usize) -> Result<String> {
    let root = access.connect().await?;
    let names: Vec<_> = (0..keys).map(|number| format!("{prefix}key{number:07}")).collect();
    fleet::for_each(names.chunks(125), async |names| {
        let put =
            |name: &String| TxnOp::put(name.as_str(), rand::random::<[u8; VALUE_BYTES]>(), None);
        root.kv_client().txn(Txn::new().and_then(Vec::from_iter(names.iter().map(put)))).await?;
        Ok(())
    })
    .await?;
    names.last().cloned().context("there are no keys")
}
