//! Copies an etcd that is not ours into a tenant's own area, and opens the tenant.

use super::layout::Layout;
use super::{Mirror, Result, Shared};
use crate::foreign::Foreign;
use crate::gate::{GateState, Seal};
use crate::record::RecordEntry;
use crate::{Connection, Error, KeyRange};

impl Mirror {
    /// `record` is the tenant's own, and names the import. The timeline in `shared` has the source's cluster ID.
    pub fn importing(
        source: &Foreign,
        target: (&Connection, RecordEntry),
        shared: Shared,
    ) -> crate::Result<Self> {
        // With no version the watch covers every key, which works on any release.
        let from = (&*source.connection, None, Layout { keys: source.keys.clone(), area: None });
        Ok(Self { is_foreign: true, ..Self::between(from, target, false, shared)? })
    }

    /// The source's revision that the copy is at.
    pub fn source_revision(&self) -> i64 {
        self.applied
    }

    /// Copies the leases that have no key, if all of the source is imported. Otherwise they may be anyone's.
    pub async fn copy_keyless_leases(&mut self) -> Result<()> {
        if self.layouts.from.keys == KeyRange::all() {
            let ids =
                self.source.lease_ids().await?.into_iter().map(|id| self.layouts.target_lease(id));
            self.leases.ensure(ids.collect(), &self.writer).await?;
        }
        Ok(())
    }

    /// Seals the copy as it is, and opens its gate, in one transaction.
    pub async fn finish_import(&mut self) -> Result<()> {
        let mut entry = self.writer.record.clone();
        tokio::try_join!(self.confirm_source(), self.writer.confirm_record())?;
        self.writer.target.reload_gate(&mut entry).await?;
        self.leases.check_alive()?;
        let (area, revision) = (entry.area().ok_or(Error::Raced)?, self.writer.revision() + 1);
        // Clients of the empty tenant may have seen revisions too.
        let client_revision = area.client_revision(revision).max(self.applied + 1);
        let sealed = area.sealed(Seal { revision, client_revision, source: None }, client_revision);
        let import = entry.record.as_mut().and_then(|it| it.import.as_mut()).ok_or(Error::Raced)?;
        (import.source_revision, import.is_complete) = (self.applied, true);
        entry.gate.as_mut().ok_or(Error::Raced)?.state = GateState::Open;
        Ok(self.writer.target.seal(&mut entry, sealed, Vec::new()).await?)
    }
}
