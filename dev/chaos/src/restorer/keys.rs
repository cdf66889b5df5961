//! Replaces all keys of the restored tenant in one revision.

use anyhow::{Context, Result, bail, ensure};
use etcd_client::{Compare, CompareOp, GetOptions, Txn, TxnOp, TxnOpResponse};
use rand::seq::IndexedRandom;
use testbed::{Access, Data, Kube};

use super::RESTORED;
use crate::{
    keyring::Keyring,
    names::{TEAM, prefix},
};

/// Enough for a fault to hit a restore half way, and few enough for one transaction.
const SLOTS: usize = 60;
/// Every write changes this key.
const GUARD: &str = "guard";

/// An acknowledged write.
pub struct Written {
    pub keys: Data,
    pub revision: i64,
    pub endpoint: String,
}

fn key(name: impl ToString) -> String {
    prefix(RESTORED) + &name.to_string()
}

/// Between any two of these, some keys are added, some changed, some deleted and some the same.
/// No value is a number, which the audit of last copies would take for a client's serial.
pub fn random() -> Data {
    let value = || [None, Some("a"), Some("b")][rand::random_range(0..3)];
    let slots = (0..SLOTS).filter_map(|slot| Some((key(slot), value()?.to_owned())));
    slots.chain([(key(GUARD), format!("g{}", rand::random::<u64>()))]).collect()
}

/// Returns the keys that `new` has replaced. Adds `new` to `sent` just before it sends it.
///
/// The same transaction reads them, so they cannot be from a copy that a move has left behind.
pub async fn write(
    kube: &Kube,
    keyring: &Keyring,
    new: &Data,
    sent: &mut Vec<Data>,
) -> Result<(Data, Written)> {
    let outputs = format!("{RESTORED}-etcd");
    let secret = kube.secret(TEAM, &outputs).data().await?;
    keyring.remember(RESTORED, &secret);
    let access = Access::from_outputs(&secret, &kube.config_map(TEAM, &outputs).data().await?)?;
    let endpoint = access.endpoints.choose(&mut rand::rng()).context("no endpoint")?.clone();
    let mut etcd = access.dial(&endpoint).await?;

    // So that a write that got no answer cannot land after a later one.
    let guard = etcd.get(key(GUARD), None).await?.kvs().first().map_or(0, |it| it.mod_revision());
    let is_next = Compare::mod_revision(key(GUARD), CompareOp::Equal, guard);
    let mut operations = vec![TxnOp::get(key(""), Some(GetOptions::new().with_prefix()))];
    operations.extend((0..SLOTS).map(key).chain([key(GUARD)]).map(|key| match new.get(&key) {
        Some(value) => TxnOp::put(key, value.as_str(), None),
        None => TxnOp::delete(key, None),
    }));
    sent.push(new.clone());
    let reply = etcd.txn(Txn::new().when([is_next]).and_then(operations)).await?;
    ensure!(reply.succeeded(), "an earlier write has landed");

    let Some(TxnOpResponse::Get(old)) = reply.op_responses().into_iter().next() else {
        bail!("the reply has no keys");
    };
    let old = old.kvs().iter().map(|kv| Ok((kv.key_str()?.into(), kv.value_str()?.into())));
    let revision = reply.header().context("the reply has no header")?.revision();
    Ok((old.collect::<Result<_>>()?, Written { keys: new.clone(), revision, endpoint }))
}
