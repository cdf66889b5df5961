//! Looks out for writes to the source after the cutover, which the tenant does not have.

use api::{ConditionStatus, ConditionType, LateWrite, Reason};
use etcd::foreign::{Foreign, Search};
use etcd::mirror::printable;
use tokio::time::Instant;

use super::ImportScope;
use crate::runtime::{BackgroundTask, Outcome};

#[derive(Default)]
pub struct LateWrites {
    search: Option<BackgroundTask<etcd::Result<Search>>>,
    next_search: Option<Instant>,
    /// The result of the last search. It outlasts a write of the status that fails.
    found: Option<etcd::Result<Search>>,
}

impl LateWrites {
    /// Sets `Synced`, and fails for good once there has been such a write. A source that is gone is no fault.
    pub fn check(&mut self, scope: &mut ImportScope<'_>, source: Option<Foreign>) -> Outcome<()> {
        if let Some(found) = self.search.as_mut().and_then(BackgroundTask::try_join) {
            (self.search, self.found) = (None, Some(found));
            self.next_search = Some(Instant::now() + scope.context.settings.health_interval);
        }
        let status = &mut scope.status;
        match &self.found {
            Some(Ok(Search::NoneUntil(revision))) => {
                status.resume_revision = status.resume_revision.max(Some(*revision))
            }
            Some(Ok(Search::Found(kv))) => {
                status.late_write.get_or_insert_with(|| LateWrite {
                    key: printable(kv.key()),
                    revision: kv.mod_revision(),
                });
            }
            Some(Err(_)) | None => {}
        }
        if let Some(LateWrite { key, revision }) = &status.late_write {
            let problem = Reason::SourceChanged.because(format!(
                "a client wrote to {key} on the source at revision {revision}, after the cutover, and the tenant does not have that; stop that client, carry its writes over, and delete this import"
            ));
            scope.set(ConditionType::Synced, (&problem).into());
            return Err(problem.into());
        }
        let after = status.resume_revision.max(status.source_revision).unwrap_or(0);
        let message = match (&source, &self.found) {
            (None, _) | (_, Some(Err(_))) => {
                "the source cannot be read, so a late write there would go unnoticed; once it is retired, delete this import"
            }
            _ => "the tenant has every write of the source",
        };
        scope.set(ConditionType::Synced, ConditionStatus::True.because("Imported", message));
        match (source.filter(|_| self.search.is_none()), self.next_search) {
            (Some(_), Some(time)) if Instant::now() < time => scope.waker.wake_by(time),
            (Some(source), _) => {
                self.search = Some(BackgroundTask::spawn(scope.waker, async move {
                    source.find_write(after).await
                }));
            }
            (None, _) => {}
        }
        Ok(())
    }
}
