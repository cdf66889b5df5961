//! Writes and deletes the gates of tenants that are served through a gateway.

use etcd_client::{DeleteOptions, TxnOp};

use super::{Guards, Record, RecordEntry};
use crate::gate::{Gate, GateState};
use crate::lease::for_each;
use crate::scan::PrefixSize;
use crate::{Connection, Error, Prefix, Result};

pub(super) fn delete_all(prefix: &Prefix) -> TxnOp {
    TxnOp::delete(prefix.start(), Some(DeleteOptions::new().with_range(prefix.end())))
}

impl Connection {
    /// Writes `record` and `gate` in one transaction, unless `entry` holds both already.
    pub async fn write_gate(
        &self,
        entry: &mut RecordEntry,
        (record, gate): (Record, Gate),
        guards: &Guards,
    ) -> Result<()> {
        if entry.gate.as_ref() == Some(&gate) {
            return self.write_record(entry, record, guards).await;
        }
        let (key, is_record_new) = (Gate::key(&entry.role), entry.record.as_ref() != Some(&record));
        let mut conditions = entry.conditions(guards)?;
        conditions.push(entry.gate_unchanged());
        let mut writes = vec![TxnOp::put(key, gate.encode()?, None)];
        writes.extend(is_record_new.then(|| entry.put(&record)).transpose()?);
        // Writes may have gone uncounted, or credit may pass the new quota, so the replicas have to count anew.
        let counting = |gate: &Gate| (gate.state == GateState::Restoring, gate.limits.quota_bytes);
        if entry.gate.as_ref().map(counting) != Some(counting(&gate)) {
            writes.push(delete_all(&gate.area.quota()));
        }
        entry.gate_revision = self.guarded(conditions, writes).await?;
        entry.gate = Some(gate);
        if is_record_new {
            entry.wrote(record, entry.gate_revision);
        }
        Ok(())
    }

    /// Changes the state of the gate, if there is one. No write of a tenant that is now `Restoring`
    /// commits above the returned revision.
    pub async fn set_gate_state(&self, entry: &RecordEntry, state: GateState) -> Result<i64> {
        let mut entry = entry.clone();
        self.reload_gate(&mut entry).await?;
        if let Some((record, gate)) = entry.record.clone().zip(entry.gate.clone()) {
            let wanted = (record, Gate { state, ..gate });
            self.write_gate(&mut entry, wanted, &Guards::default()).await?;
        }
        self.revision().await
    }

    pub async fn reload_gate(&self, entry: &mut RecordEntry) -> Result<()> {
        let key = &Gate::key(&entry.role);
        let reply = self.call(|mut etcd| async move { etcd.get(key.as_str(), None).await }).await?;
        entry.saw_gate(reply.kvs().first());
        Ok(())
    }

    /// Locks the tenant out. It is a delete, so it works on a full etcd too.
    pub async fn delete_gate(&self, entry: &RecordEntry) -> Result<()> {
        let delete = TxnOp::delete(Gate::key(&entry.role), None);
        self.guarded(entry.unchanged()?, vec![delete]).await.map(drop)
    }

    /// Locks out a tenant whose record is gone. The gate stays, as the last key that names its area.
    pub async fn close_gate(&self, entry: &RecordEntry) -> Result<()> {
        let Some(gate) = entry.gate.clone().filter(|it| !it.credentials.is_empty()) else {
            return Ok(());
        };
        let closed = Gate { credentials: Vec::new(), ..gate }.encode()?;
        match self
            .guarded(entry.unchanged()?, vec![TxnOp::put(Gate::key(&entry.role), closed, None)])
            .await
        {
            Err(Error::NoSpace) => self.delete_gate(entry).await,
            outcome => outcome.map(drop),
        }
    }

    /// The leases of the entry's area, if it has one.
    pub(super) async fn leases_of(&self, entry: &RecordEntry) -> Result<Vec<i64>> {
        let Some(area) = entry.area() else { return Ok(Vec::new()) };
        Ok(self.leases_in_use(&area.lease_markers()).await?.into_keys().collect())
    }

    /// One with a long TTL would outlast its tenant.
    pub(super) async fn revoke_leases(&self, ids: Vec<i64>) -> Result<()> {
        for_each(ids, |id| async move { self.revoke_lease(id).await.map(drop) }).await
    }

    /// The size of a tenant as its clients see it. See [`Connection::measure_until`].
    pub async fn measure_tenant(&self, record: &Record, ceiling: i64) -> Result<PrefixSize> {
        let size = self.measure_until(&record.keys(), ceiling).await?;
        Ok(record.area.as_ref().map_or(size, |area| size.without_prefix(&area.data())))
    }
}
