//! The write that closes a tenant for an import, or empties and opens it again.

use etcd_client::TxnOp;

use super::gates::delete_all;
use super::{Record, RecordEntry, is_empty};
use crate::gate::{Gate, GateState};
use crate::{Connection, Error, Result};

impl Connection {
    /// Writes `record` with a new, empty area, and deletes the old area. The gate follows the record.
    ///
    /// It fails with `Raced` if the old area has a key or a lease, unless those are an unfinished import's.
    pub async fn replace_area(&self, entry: &mut RecordEntry, record: Record) -> Result<()> {
        let (old, leases) =
            (entry.area().ok_or(Error::Raced)?.clone(), self.leases_of(entry).await?);
        let mut conditions = [entry.unchanged()?, vec![entry.gate_unchanged()]].concat();
        if entry.record.as_ref().and_then(Record::importing).is_none() {
            conditions.extend([old.data(), old.lease_markers()].iter().map(is_empty));
        }
        let (area, is_closed) = (old.successor(), record.importing().is_some());
        let record = Record { area: Some(area.clone()), ..record };
        let state = if is_closed { GateState::Incoming } else { GateState::Open };
        let gate = entry.gate.clone().map(|gate| Gate { area, state, ..gate });
        let mut writes = vec![delete_all(&old.root()), entry.put(&record)?];
        if let Some(gate) = &gate {
            writes.push(TxnOp::put(Gate::key(&entry.role), gate.encode()?, None));
        }
        let revision = self.guarded(conditions, writes).await?;
        (entry.gate_revision, entry.gate) = (if gate.is_some() { revision } else { 0 }, gate);
        entry.wrote(record, revision);
        self.revoke_leases(leases).await
    }
}
