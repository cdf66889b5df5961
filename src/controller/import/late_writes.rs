//! Looks out for writes to the source after the cutover, which the tenant does not have.

use api::{ConditionStatus, ConditionType, LateWrite, Problem, Reason};
use etcd::foreign::{Foreign, Search};
use etcd::mirror::printable;
use etcd::record::Import;
use tokio::time::Instant;

use super::hold::has_copied_keys;
use super::{ImportScope, source};
use crate::runtime::{BackgroundTask, Outcome, ReconcileError, in_progress};

/// It is `None` if another etcd answers, or an earlier state of the source.
type Found = etcd::Result<Option<Search>>;

#[derive(Default)]
pub struct LateWrites {
    search: Option<BackgroundTask<Found>>,
    next_search: Option<Instant>,
    /// The result of the last search. It outlasts a write of the status that fails.
    found: Option<Found>,
}

impl LateWrites {
    /// Sets `Synced`, and fails for good once there has been such a write. A source that is gone is no fault.
    pub fn check(
        &mut self,
        scope: &mut ImportScope<'_>,
        source: Outcome<Foreign>,
        import: Import,
    ) -> Outcome<()> {
        if let Some(found) = self.search.as_mut().and_then(BackgroundTask::try_join) {
            (self.search, self.found) = (None, Some(found));
            self.next_search = Some(Instant::now() + scope.context.settings.health_interval);
        }
        let status = &mut scope.status;
        match &self.found {
            Some(Ok(Some(Search::NoneUntil(revision)))) => {
                status.resume_revision = status.resume_revision.max(Some(*revision))
            }
            Some(Ok(Some(Search::Found(kv)))) => {
                status.late_write.get_or_insert_with(|| LateWrite {
                    key: printable(kv.key()),
                    revision: kv.mod_revision(),
                });
            }
            _ => {}
        }
        if let Some(LateWrite { key, revision }) = status.late_write.clone() {
            return Err(changed(
                scope,
                format!(
                    "a client wrote to {key} on the source at revision {revision}, after the cutover, and the tenant does not have that; stop that client, carry its writes over, and delete this import"
                ),
            ));
        }
        source
            .iter()
            .for_each(|source| self.search_when_due(scope, source.clone(), import.clone()));
        let failure = match (source, &self.found) {
            (Err(error), _) => error,
            (_, Some(Err(error))) => source::explain(error.clone()),
            (_, Some(Ok(None))) => {
                let message = "the source's endpoints lead to another etcd than the one that was imported, or to an earlier state of it; to import that, use a new tenant and another name";
                return Err(changed(scope, message.to_owned()));
            }
            (_, Some(Ok(Some(_)))) => {
                scope.set(
                    ConditionType::Synced,
                    ConditionStatus::True
                        .because("Imported", "the tenant has every write of the source"),
                );
                return Ok(());
            }
            (_, None) if scope.status.completion_time.is_some() => {
                return Err(ReconcileError::Undecided);
            }
            (_, None) => {
                return Err(in_progress(
                    "the keys are imported; checking that nothing has written to the source since",
                ));
            }
        };
        if let Some(Problem { reason, message }) = failure.problem() {
            let message = format!(
                "a late write would go unnoticed: {message}. If the source is retired, delete this import"
            );
            scope.set(
                ConditionType::Synced,
                ConditionStatus::Unknown.because(reason.into(), message),
            );
        }
        Ok(())
    }

    fn search_when_due(&mut self, scope: &ImportScope<'_>, source: Foreign, import: Import) {
        let after = scope.status.resume_revision.unwrap_or(0).max(import.source_revision);
        let search = async move {
            match has_copied_keys(&source.connection.sight().await?, &import, Some(after)) {
                true => source.find_write(after).await.map(Some),
                false => Ok(None),
            }
        };
        match self.next_search {
            _ if self.search.is_some() => {}
            Some(time) if Instant::now() < time => scope.waker.wake_by(time),
            _ => self.search = Some(BackgroundTask::spawn(scope.waker, search)),
        }
    }
}

fn changed(scope: &mut ImportScope<'_>, message: String) -> ReconcileError {
    let problem = Reason::SourceChanged.because(message);
    scope.set(ConditionType::Synced, (&problem).into());
    problem.into()
}
