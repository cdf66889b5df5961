//! Finishes a copy into an area. Its clients' revisions go on from the source's, with no filler.

use etcd_client::TxnOp;

use super::{Cutoff, Mirror, Result};
use crate::gate::{Area, Seal, Source};

/// What the gateway has noted beside the tenant's keys. With the count, no put waits for a scan.
fn notes(area: &Area) -> [String; 3] {
    [area.compaction_key(), area.count_key(), area.epoch_key()]
}

impl Mirror {
    /// The copy has to hold the source's keys as they were at the fence.
    pub(super) async fn seal(&mut self, area: &Area, cutoff: &Cutoff) -> Result<()> {
        let (Cutoff { fence, headroom, source_cluster }, from) = (cutoff, &self.layouts.from.area);
        let read_notes = async {
            let Some(from) = from else { return Ok(Vec::new()) };
            Ok(self.source.get_all(&notes(from), *fence).await?)
        };
        let (found, ()) = tokio::try_join!(read_notes, self.writer.confirm_record())?;
        let carry = |(key, kv): (String, Option<etcd_client::KeyValue>)| match kv {
            Some(kv) => TxnOp::put(key, kv.0.value, None),
            None => TxnOp::delete(key, None),
        };
        let carried = notes(area).into_iter().zip(found).map(carry).collect();

        let revision = self.writer.revision() + 1;
        let client_revision = match from {
            Some(from) => from.client_revision(*fence),
            // A direct tenant's watches go on hearing of the source's revision.
            None if self.writer.record.is_copy => revision + headroom,
            None => fence + 1 + headroom,
        };
        let (source, first_revision) = match from.as_ref().zip(source_cluster.clone()) {
            Some((from, cluster)) => (
                Some(Source { cluster, area: from.id.clone(), fence: *fence }),
                from.first_revision,
            ),
            None => (None, client_revision),
        };
        let sealed = area.sealed(Seal { revision, client_revision, source }, first_revision);
        Ok(self.writer.target.seal(&mut self.writer.record, sealed, carried).await?)
    }
}
