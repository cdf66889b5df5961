//! Compaction, defragmentation and recovery from NOSPACE. One step at a time runs in the background.

mod plan;

use std::sync::Arc;
use std::time::Duration;

use etcd::Connection;
use etcd::health::{Alarm, Health, Member};
use tokio::time::Instant;

use self::plan::{MaintenanceStep, MemberSize, Planner, StoreStats};
use crate::clusters::{Compaction, Maintenance};
use crate::context::ClusterScope;
use crate::runtime::{BackgroundTask, PendingEvent, Waker};

/// A quota changes only when etcd restarts.
const QUOTA_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Maintainer {
    /// The store that `planner` knows about.
    store_id: Option<String>,
    planner: Planner,
    quota: QuotaReader,
    running: Option<(MaintenanceStep, BackgroundTask<etcd::Result<Option<PendingEvent>>>)>,
    /// Keeps a repeated failure to one Event.
    is_failing: bool,
    /// Keeps compaction that the spec does not ask for to one Event.
    has_announced_compaction: bool,
}

impl Maintainer {
    pub fn is_defragmenting(&self) -> bool {
        matches!(&self.running, Some((MaintenanceStep::Defragment(_), task)) if task.is_running())
    }

    pub fn reconcile(
        &mut self,
        scope: &mut ClusterScope<'_>,
        maintenance: &Maintenance,
        connection: &Arc<Connection>,
        health: &Health,
    ) {
        if self.store_id != health.first.store_id {
            *self = Self { store_id: health.first.store_id.clone(), ..Self::default() };
        }
        if let Some((step, task)) = &mut self.running {
            match task.try_join() {
                None => return,
                Some(Ok(event)) => {
                    self.planner.finished(*step);
                    self.is_failing = false;
                    self.has_announced_compaction |=
                        matches!((*step, &event), (MaintenanceStep::Compact(_), Some(_)));
                    event.into_iter().for_each(|event| scope.emit(event));
                    // `health` may predate the step, so the next step waits for a new check.
                    scope.waker.wake();
                }
                Some(Err(error)) if !std::mem::replace(&mut self.is_failing, true) => {
                    let message = format!("{step} failed: {error}; it is tried again");
                    scope.emit(PendingEvent::warning("MaintenanceFailed", message));
                }
                Some(Err(_)) => {}
            }
            self.running = None;
            return;
        }

        let pins = &scope.context.history_pins;
        let is_default = maintenance.compaction == Compaction::PastHalfQuota;
        let stats = StoreStats {
            pinned_revision: pins.limit(self.store_id.as_deref().unwrap_or_default()),
            quota_bytes: (is_default || maintenance.compacts_early)
                .then(|| self.quota.latest(connection, scope.waker))
                .flatten(),
            full_at_bytes: scope.status.full_at_bytes,
            ..stats(health)
        };
        let announces = is_default && !self.has_announced_compaction;
        if let Some(step) = self.planner.next(maintenance, &stats) {
            let (connection, health) = (Arc::clone(connection), health.clone());
            let work = async move { perform(step, &connection, &health, announces).await };
            self.running = Some((step, BackgroundTask::spawn(scope.waker, work)));
        }
    }
}

/// The caller fills in the fields that `health` does not provide.
fn stats(health: &Health) -> StoreStats {
    let member_size = |member: &Member| {
        let report = member.report()?;
        Some(MemberSize {
            id: member.id,
            is_leader: member.id == health.first.leader_id,
            db_bytes: report.db_bytes,
            used_bytes: report.used_bytes,
        })
    };
    let counted = health.members.iter().filter(|it| !it.learner || it.report().is_some());
    let sizes: Option<Vec<_>> = counted.map(member_size).collect();
    StoreStats {
        now: Instant::now(),
        revision: health.first.revision,
        pinned_revision: i64::MAX,
        db_bytes: health.largest_db_bytes(),
        used_bytes: health.reports().map(|report| report.used_bytes).max().unwrap_or(0),
        quota_bytes: None,
        members: sizes.filter(|_| !health.has_alarm(Alarm::Corrupt)),
        full_at_bytes: None,
    }
}

async fn perform(
    step: MaintenanceStep,
    connection: &Connection,
    health: &Health,
    announces_compaction: bool,
) -> etcd::Result<Option<PendingEvent>> {
    match step {
        MaintenanceStep::Compact(revision) => {
            if !connection.compact(revision).await? {
                return Ok(None);
            }
            tracing::debug!(revision, "Compacted");
            let message = "etcd is past half its quota, so history older than an hour is compacted; \
                set spec.maintenance.compactAfter to keep more, or to 0s to keep all";
            Ok(announces_compaction.then(|| PendingEvent::normal("Compacting", message)))
        }
        MaintenanceStep::Defragment(id) => {
            let member = health.members.iter().find(|member| member.id == id);
            let Some(Member { name, contact: Some((link, _)), .. }) = member else {
                return Ok(None);
            };
            link.defragment().await?;
            let message = format!("defragmented the member {name}");
            Ok(Some(PendingEvent::normal("Defragmented", message)))
        }
        MaintenanceStep::Disarm => {
            connection.disarm_no_space().await?;
            let message = "enough space is free again, so NOSPACE was disarmed";
            Ok(Some(PendingEvent::normal("AlarmDisarmed", message)))
        }
    }
}

/// Reads etcd's quota from its metrics, in the background so that health checks do not wait for it.
#[derive(Default)]
struct QuotaReader {
    last_read: Option<(Instant, BackgroundTask<Option<i64>>)>,
    bytes: Option<i64>,
}

impl QuotaReader {
    /// Returns the last quota that etcd reported, and starts the next read if it is due.
    fn latest(&mut self, connection: &Arc<Connection>, owner: &Arc<Waker>) -> Option<i64> {
        self.bytes = self.last_read.as_mut().and_then(|(_, task)| task.try_join()?).or(self.bytes);
        if self.last_read.as_ref().is_none_or(|(start, _)| start.elapsed() >= QUOTA_INTERVAL) {
            let connection = Arc::clone(connection);
            let read = async move { connection.quota_bytes().await };
            self.last_read = Some((Instant::now(), BackgroundTask::spawn(owner, read)));
        }
        self.bytes
    }
}

#[cfg(test)]
mod with_etcd {
    use anyhow::{Context, Result};
    use etcd::health::HealthChecker;
    use testbed::etcd::Clients;
    use testbed::{Etcd, eventually};

    use super::*;
    use crate::clusters::DEFAULT_HISTORY;

    /// The planner is told the time, so an hour passes without a wait.
    #[tokio::test]
    async fn a_real_etcd_loses_its_old_history_only_past_half_its_quota() -> Result<()> {
        let etcd = Etcd::builder().clients(Clients::Plain).flag("--quota-backend-bytes=16777216");
        let etcd = etcd.start().await?;
        let mut checker =
            HealthChecker::new(etcd::testing::connect(&etcd.endpoints()[0], &etcd.root_password)?);
        let connection = Arc::clone(&checker.connection);
        let (mut reader, owner) = (QuotaReader::default(), Arc::default());
        let quota =
            eventually("the quota", async || reader.latest(&connection, &owner).context("none"))
                .await?;
        let maintenance =
            Maintenance { compaction: Compaction::PastHalfQuota, ..Maintenance::default() };
        let (mut planner, start) = (Planner::default(), Instant::now());
        let mut check = async |hours: u32| {
            let health = checker.check_health().await.ok().context("etcd does not answer")?;
            let now = start + DEFAULT_HISTORY * hours;
            let stats = StoreStats { now, quota_bytes: Some(quota), ..stats(&health) };
            let step = planner.next(&maintenance, &stats);
            let step = step.context("nothing to do")?;
            anyhow::Ok((step, perform(step, &connection, &health, true).await?))
        };
        let churn = async |mebibytes| {
            // Each commit rewrites the last few values, so large ones would fill the quota by chance.
            for _ in 0..mebibytes * 8 {
                etcd.root().put("key", &"x".repeat(1 << 17)).await?;
            }
            etcd.revision().await
        };
        let has = async |revision: i64| {
            etcd.ctl(&["get", "a", &format!("--rev={revision}")]).await.is_ok()
        };

        let old = churn(2).await?;
        for hours in [0, 1] {
            assert_eq!(check(hours).await.unwrap_err().to_string(), "nothing to do");
        }
        churn(7).await?;
        let (step, event) = eventually("a compaction", async || check(1).await).await?;
        assert_eq!(
            (step, event.map(|event| event.reason)),
            (MaintenanceStep::Compact(old), Some("Compacting"))
        );
        assert_eq!((has(old - 1).await, has(old).await), (false, true));
        Ok(())
    }
}
