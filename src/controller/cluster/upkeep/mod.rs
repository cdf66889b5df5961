//! Compaction, defragmentation and recovery from NOSPACE: one chore at a time, beside the health checks.

mod plan;

use std::sync::Arc;

use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::Instant;

use self::plan::{Chore, Facts, Planner, Seat};
use super::ClusterPass;
use super::policy::Maintenance;
use crate::controller::runtime::Note;
use crate::etcd::health::{Alarm, Health};
use crate::etcd::{self, Connection};

#[derive(Default)]
pub struct Upkeep {
    /// The store that `planner` knows about.
    store_id: Option<String>,
    planner: Planner,
    running: Option<(Chore, oneshot::Receiver<etcd::Result<Option<Note>>>)>,
    /// So that a failure that repeats makes one Event.
    is_failing: bool,
}

impl Upkeep {
    pub fn is_defragmenting(&self) -> bool {
        matches!(&self.running, Some((Chore::Defragment(_), result)) if result.is_empty())
    }

    pub fn tend(
        &mut self,
        pass: &mut ClusterPass<'_>,
        maintenance: &Maintenance,
        connection: &Arc<Connection>,
        health: &Health,
    ) {
        if self.store_id != health.first.store_id {
            *self = Self { store_id: health.first.store_id.clone(), ..Self::default() };
        }
        if let Some((chore, receiver)) = &mut self.running {
            match receiver.try_recv() {
                Err(TryRecvError::Empty) => return,
                Ok(Ok(note)) => {
                    self.planner.finished(*chore);
                    self.is_failing = false;
                    note.into_iter().for_each(|note| pass.note(note));
                    // `health` may be from before the chore.
                    pass.waker.wake();
                }
                Ok(Err(error)) if !std::mem::replace(&mut self.is_failing, true) => {
                    pass.note(Note::warning(
                        "MaintenanceFailed",
                        format!("{chore} failed: {error}; it is tried again"),
                    ));
                }
                Ok(Err(_)) | Err(TryRecvError::Closed) => {}
            }
            self.running = None;
            return;
        }

        let seat = |member: &etcd::health::Member| {
            let report = member.report()?;
            Some(Seat {
                id: member.id,
                is_leader: member.id == health.first.leader_id,
                db_bytes: report.db_bytes,
                used_bytes: report.used_bytes,
            })
        };
        let facts = Facts {
            now: Instant::now(),
            revision: health.first.revision,
            pinned_revision: pass
                .context
                .history_pins
                .limit(self.store_id.as_deref().unwrap_or_default()),
            seats: health
                .members
                .iter()
                .filter(|member| !member.learner || member.report().is_some())
                .map(seat)
                .collect::<Option<_>>()
                .filter(|_| !health.has_alarm(Alarm::Corrupt)),
            full_at_bytes: pass.status.full_at_bytes,
        };
        if let Some(chore) = self.planner.next(maintenance, &facts) {
            let (done, receiver) = oneshot::channel();
            let (connection, health, waker) =
                (Arc::clone(connection), health.clone(), Arc::clone(pass.waker));
            tokio::spawn(async move {
                let _ = done.send(perform(chore, &connection, &health).await);
                waker.wake();
            });
            self.running = Some((chore, receiver));
        }
    }
}

async fn perform(
    chore: Chore,
    connection: &Connection,
    health: &Health,
) -> etcd::Result<Option<Note>> {
    match chore {
        Chore::Compact(revision) => {
            if connection.compact(revision).await? {
                tracing::debug!(revision, "Compacted");
            }
            Ok(None)
        }
        Chore::Defragment(id) => {
            let member = health.members.iter().find(|member| member.id == id);
            let Some((name, (link, _))) =
                member.and_then(|member| Some((&member.name, member.contact.as_ref()?)))
            else {
                return Ok(None);
            };
            link.defragment().await?;
            Ok(Some(Note::normal("Defragmented", format!("defragmented the member {name}"))))
        }
        Chore::Disarm => {
            connection.disarm_no_space().await?;
            Ok(Some(Note::normal(
                "AlarmDisarmed",
                "enough space is free again, so NOSPACE was disarmed",
            )))
        }
    }
}
