//! The writes of a cutover that change a record together with a gate, or with another record.

use etcd_client::TxnOp;

use super::{Record, RecordEntry, State};
use crate::gate::{Area, Gate, GateState};
use crate::{Connection, Error, Result};

impl Connection {
    /// Gives the record and the gate of a copy their final area, and makes the writes in `more`.
    pub(crate) async fn seal(
        &self,
        entry: &mut RecordEntry,
        area: Area,
        mut more: Vec<TxnOp>,
    ) -> Result<()> {
        let (record, gate) = entry.record.clone().zip(entry.gate.clone()).ok_or(Error::Raced)?;
        let (record, gate) = (Record { area: Some(area.clone()), ..record }, Gate { area, ..gate });
        more.extend([
            entry.put(&record)?,
            TxnOp::put(Gate::key(&entry.role), gate.encode()?, None),
        ]);
        let conditions = [entry.unchanged()?, vec![entry.gate_unchanged()]].concat();
        (entry.gate_revision, entry.gate) = (self.guarded(conditions, more).await?, Some(gate));
        entry.wrote(record, entry.gate_revision);
        Ok(())
    }

    /// Makes a move final, in one transaction on its source. A gate there has to be as `source` fenced it.
    ///
    /// If `target` is in the same etcd, the two records change places, and that of `target` is `Active`.
    pub async fn commit_move(
        &self,
        (source, moved): (&mut RecordEntry, State),
        target: &mut RecordEntry,
    ) -> Result<()> {
        let (mut left, mut arrived) = (source.clone(), target.clone());
        let records = source.record.as_ref().zip(target.record.as_ref());
        let (record, copy) = records.ok_or(Error::Raced)?;
        let (record, active) = (record.in_state(moved), copy.in_state(State::Active));
        let (mut conditions, mut writes) = (source.unchanged()?, Vec::new());
        if record.area.is_some() {
            let same_gateway = target.area().is_some_and(|area| area.source().is_some());
            let gate = left.gate.as_mut().ok_or(Error::Raced)?;
            gate.state = GateState::Moved { fence: source.gate_revision, same_gateway };
            conditions.push(source.gate_unchanged());
            writes.push(TxnOp::put(Gate::key(&source.role), gate.encode()?, None));
        }
        if target.is_copy {
            (left.is_copy, arrived.is_copy) = (true, false);
            conditions.extend(target.unchanged()?);
            writes.push(arrived.put(&active)?);
        }
        writes.push(left.put(&record)?);
        let revision = self.guarded(conditions, writes).await?;
        if record.area.is_some() {
            left.gate_revision = revision;
        }
        if target.is_copy {
            arrived.wrote(active, revision);
        }
        left.wrote(record, revision);
        (*source, *target) = (left, arrived);
        Ok(())
    }
}
