//! Turns a recorder's progress into `status.backup`, the condition `BackedUp`, and Events.

use std::time::Duration;

use api::{BackupStatus, ConditionStatus, ConditionType, ConditionUpdate, Reason, RecoveryWindow};
use backup::{Error, Progress, Recorder, Window, longest_windows, timestamp};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tokio::time::Instant;

use crate::context::ClusterScope;
use crate::runtime::{Outcome, PendingEvent};

const STATUS_INTERVAL: Duration = Duration::from_secs(60);
const MAX_EARLIER_WINDOWS: usize = 10;
/// Every tenant shows `BackedUp`, so a short delay must not turn it off and on.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Reporter {
    written_at: Option<Instant>,
    /// The failures that have had their Event.
    announced: [Option<Error>; 3],
    announced_gap: Option<Instant>,
}

impl Reporter {
    /// `running` is the recorder with its start. `outcome` says why there is none, or what else is wrong.
    pub fn report(
        &mut self,
        scope: &mut ClusterScope<'_>,
        running: Option<(&Recorder, Instant)>,
        outcome: Outcome<()>,
    ) {
        let mut condition =
            outcome.as_ref().err().and_then(|it| it.problem()).map(ConditionUpdate::from);
        if let Some((recorder, started)) = running {
            let progress = recorder.handle().progress();
            self.announce(scope, &progress);
            self.update_status(scope, &progress);
            let allowed = recorder.settings().flush_interval + GRACE;
            let saved = recorder.handle().saved_until().map(timestamp);
            let is_current = saved.is_some_and(|it| Timestamp::now() <= it + allowed);
            // Until a recorder has caught up after its start, the condition from before still holds.
            let is_starting = started.elapsed() < allowed
                && scope.status.conditions.is(ConditionType::BackedUp, ConditionStatus::True)
                && (progress.has_base()
                    || (progress.chain.is_none() && progress.earlier_windows.is_none()));
            condition = condition.or((!is_starting).then(|| judge(&progress, is_current)));
            if !is_current {
                scope.waker.wake_within(Duration::from_secs(2));
            }
        }
        condition.into_iter().for_each(|condition| scope.set(ConditionType::BackedUp, condition));
    }

    fn announce(&mut self, scope: &mut ClusterScope<'_>, progress: &Progress) {
        if let Some((time, error)) = &progress.gap
            && self.announced_gap.replace(*time) != Some(*time)
        {
            let message = format!("{error}, so a new base is taken");
            scope.emit(PendingEvent::warning("BackupGap", message));
        }
        let failures = [&progress.failure, &progress.maintenance_failure, &progress.damage];
        for (failure, announced) in failures.into_iter().zip(&mut self.announced) {
            let kind = |error: &Option<Error>| error.as_ref().map(std::mem::discriminant);
            let is_new = kind(failure) != kind(announced)
                || matches!(failure, Some(Error::Damaged(_)) if failure != announced);
            announced.clone_from(failure);
            let Some(error) = failure.as_ref().filter(|_| is_new) else { continue };
            scope.emit(match error {
                Error::Gap(_) => continue,
                Error::Damaged(_) => PendingEvent::warning(
                    "BackupDamaged",
                    format!("{error}; the time that needs it cannot be restored"),
                ),
                _ => PendingEvent::warning("BackupFailed", format!("{error}; it is tried again")),
            });
        }
    }

    fn update_status(&mut self, scope: &mut ClusterScope<'_>, progress: &Progress) {
        if progress.earlier_windows.is_none() {
            return;
        }
        let (old, windows) = (scope.status.backup.clone().unwrap_or_default(), progress.windows());
        let new = describe(&old, progress, windows.clone());
        let is_due = self.written_at.is_none_or(|last| last.elapsed() >= STATUS_INTERVAL);
        if new != old && (is_due || is_urgent(&old, &new, &windows)) {
            (scope.status.backup, self.written_at) = (Some(new), Some(Instant::now()));
        }
    }
}

fn judge(progress: &Progress, is_current: bool) -> ConditionUpdate {
    let failure = progress.failure.as_ref().or(progress.maintenance_failure.as_ref());
    let cause = |otherwise: &str| failure.map_or(otherwise.to_owned(), ToString::to_string);
    if !progress.has_base() {
        let message = format!("there is no whole base yet: {}", cause("one is being taken"));
        ConditionStatus::False.because(Reason::NoBackup.into(), message)
    } else if !is_current {
        let message = format!(
            "the log is behind: {}",
            cause("etcd or the store is slow, or does not answer")
        );
        ConditionStatus::False.because("Behind", message)
    } else {
        ConditionStatus::True.because("Current", "a base exists, and the log is current")
    }
}

fn describe(old: &BackupStatus, progress: &Progress, mut windows: Vec<Window>) -> BackupStatus {
    let time = |second| Time(timestamp(second));
    let latest = windows.pop();
    let earlier = longest_windows(windows, MAX_EARLIER_WINDOWS).into_iter();
    let bases = progress.chain.iter().flat_map(|chain| chain.bases());
    let verified = bases.clone().filter_map(|base| base.verified).chain(progress.verified).max();
    BackupStatus {
        recoverable_from: latest.map(|it| time(it.from)),
        recoverable_until: latest.map(|it| time(it.until)),
        earlier_windows: earlier
            .map(|it| RecoveryWindow { from: time(it.from), until: time(it.until) })
            .collect(),
        last_base: bases.map(|base| time(base.time)).next_back().or(old.last_base.clone()),
        last_verified: verified.map(time).max(old.last_verified.clone()),
    }
}

/// Whether the change cannot wait: there is a new base, or `old` names a time that is in none of `windows`.
fn is_urgent(old: &BackupStatus, new: &BackupStatus, windows: &[Window]) -> bool {
    let latest = old.recoverable_from.as_ref().zip(old.recoverable_until.as_ref());
    let mut reported = old.earlier_windows.iter().map(|it| (&it.from, &it.until)).chain(latest);
    let is_true = |(from, until): (&Time, &Time)| {
        windows.iter().any(|it| it.from <= from.0.as_second() && until.0.as_second() <= it.until)
    };
    let lacks_base = |status: &BackupStatus| status.recoverable_until < status.last_base;
    !reported.all(is_true)
        || (&old.last_base, &old.last_verified, lacks_base(old))
            != (&new.last_base, &new.last_verified, lacks_base(new))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_that_grows_can_wait_and_one_that_shrinks_cannot() {
        let status = |windows: &[Window]| {
            describe(&BackupStatus::default(), &Progress::default(), windows.to_vec())
        };
        let window = |from, until| Window { from, until };
        let old = status(&[window(1, 5), window(10, 20)]);
        assert_eq!(
            (old.recoverable_from.clone(), old.earlier_windows.len()),
            (Some(Time(timestamp(10))), 1)
        );
        for (windows, urgent) in [
            (vec![window(1, 5), window(10, 30)], false),
            (vec![window(1, 5), window(10, 20), window(25, 30)], false),
            (vec![window(1, 5), window(11, 30)], true),
            (vec![window(10, 30)], true),
            (vec![window(1, 5), window(10, 14), window(16, 30)], true),
        ] {
            assert_eq!(is_urgent(&old, &status(&windows), &windows), urgent, "{windows:?}");
        }
    }
}
