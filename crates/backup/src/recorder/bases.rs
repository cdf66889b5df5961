//! Takes and verifies bases when they are due, and runs the audit in between.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{FIRST_RETRY, LONGEST_BASE_RETRY, Recording, Settings, broken};
use crate::base::Point;
use crate::clock::now;
use crate::format::{Base, Summary};
use crate::log::Addition;
use crate::{Chain, Error, Result, Schedule, base, verify};

const POLL: Duration = Duration::from_secs(1);
/// A restore reads the log since the last base, so a long log gets a base ahead of the schedule.
const MAX_SEGMENTS: u64 = 50_000;
const MIN_LOG_BYTES: u64 = 256 << 20;
/// A base holds back compaction, so one that a slow store drags out is given up.
const BASE_TIMEOUT: Duration = Duration::from_secs(3600);
/// The audit lists the chain, and waits one more interval for each so many objects.
const OBJECTS_PER_INTERVAL: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Verify,
    TakeBase,
}

/// `checked` is when the newest base was last verified by this process.
fn next_step(
    chain: &Chain,
    (schedule, request): (&Schedule, &Option<String>),
    checked: i64,
    now: i64,
) -> Option<Step> {
    let Some(base) = chain.bases().last() else { return Some(Step::TakeBase) };
    let is_requested = request.is_some() && *request != chain.summary.request;
    let is_long = chain.sequence.saturating_sub(base.first_segment) > MAX_SEGMENTS
        || chain.last.log_bytes.saturating_sub(base.log_bytes)
            > (2 * base.bytes).max(MIN_LOG_BYTES);
    let is_due = |last: i64| schedule.next_after(last).is_some_and(|next| next <= now);
    // A base's time is the second after it began.
    let is_due = is_due((base.time - 1).max(checked));
    if base.fault.is_none() && base.verified.is_none() {
        Some(Step::Verify)
    } else if base.fault.is_some() || is_requested || is_long {
        Some(Step::TakeBase)
    } else if chain.last.revision == base.revision() {
        is_due.then_some(Step::Verify)
    } else {
        is_due.then_some(Step::TakeBase)
    }
}

impl Recording<'_> {
    /// A failure here does not stop the log. It ends only if an append has failed.
    pub(super) async fn maintain(&self) -> Error {
        let (mut checked, mut audit_at, mut step_at) = (0, Instant::now(), Instant::now());
        let (mut retry, mut audit_failure, mut step_failure) = (FIRST_RETRY, None, None);
        loop {
            let Ok(chain) = self.chain().await else { return broken() };
            let (settings, began) = (self.shared.settings(), now());
            let step = next_step(&chain, (&settings.schedule, &settings.request), checked, began);
            if audit_at <= Instant::now() {
                let audited = self.audit(&chain).await;
                audit_at = Instant::now()
                    + match &audited {
                        Ok(objects) => {
                            settings.audit_interval
                                * (1 + objects / OBJECTS_PER_INTERVAL).min(1000) as u32
                        }
                        Err(_) => settings.audit_interval.min(LONGEST_BASE_RETRY),
                    };
                audit_failure = audited.err();
            } else if let Some(step) = step.filter(|_| step_at <= Instant::now()) {
                step_failure = self.take_step(step, &chain, settings).await.err();
                if step_failure.is_some() {
                    (step_at, retry) =
                        (Instant::now() + retry, (retry * 2).min(LONGEST_BASE_RETRY));
                } else if step == Step::Verify {
                    let is_repeat = chain.bases().last().is_some_and(|it| it.verified.is_some());
                    checked = if is_repeat { began } else { checked };
                    (audit_at, retry) = (Instant::now(), FIRST_RETRY);
                }
            } else {
                self.shared.pause(POLL).await;
                continue;
            }
            let failure = step_failure.clone().or(audit_failure.clone());
            if self.chain().await.is_err() {
                return failure.unwrap_or_else(broken);
            }
            self.shared.report(|progress| progress.maintenance_failure = failure);
        }
    }

    async fn take_step(&self, step: Step, chain: &Chain, settings: Settings) -> Result<()> {
        if step == Step::Verify {
            return self.verify(chain).await;
        }
        let taken = timeout(BASE_TIMEOUT, Box::pin(self.take_base(chain, settings))).await;
        self.shared.source.base_pin.store(i64::MAX, Ordering::Relaxed);
        taken.unwrap_or_else(|_| Err(Error::Unreachable("a base took over an hour".into())))
    }

    /// Stores the summary as `edit` leaves it, if that changes it.
    pub(super) async fn edit(
        &self,
        edit: impl FnOnce(&mut Summary, &Chain),
    ) -> Result<std::sync::Arc<Chain>> {
        let addition = |chain: &Chain| {
            let mut summary = chain.summary.clone();
            edit(&mut summary, chain);
            (summary != chain.summary)
                .then(|| Addition { summary: Some(summary), ..Addition::default() })
        };
        self.append(addition).await
    }

    /// `before` was stored before the revision is chosen.
    async fn take_base(&self, before: &Chain, settings: Settings) -> Result<()> {
        let source = &self.shared.source;
        let revision = settings.connection.confirmed_revision(&source.timeline).await?;
        let time = now() + 1;
        source.base_pin.store(revision, Ordering::Relaxed);
        self.shared.flush(revision, 0).await;
        // Each key is as the last base had it, or has passed through the buffer since.
        let heaviest = {
            let buffer = self.buffer.lock();
            buffer.heaviest_in_base.map(|it| it.max(buffer.heaviest))
        };
        let etcd = (&*settings.connection, &*source.timeline);
        let (base, heaviest) =
            base::take(&settings.store, before, etcd, Point { revision, time, heaviest }).await?;
        self.buffer.lock().heaviest_in_base = Some(heaviest);
        let add = |summary: &mut Summary, chain: &Chain| {
            // The clock may have been set back.
            let time = summary.bases.iter().map(|it| it.time).fold(base.time, i64::max);
            let added_at = chain.sequence + 1;
            summary.bases.push(Base { time, added_at, ..base });
            summary.request = settings.request.or(summary.request.take());
        };
        self.edit(add).await.map(drop)
    }

    async fn verify(&self, chain: &Chain) -> Result<()> {
        let (store, newest) = (self.shared.settings().store, chain.bases().len().saturating_sub(1));
        let mut findings = verify::check_base(&store, chain, newest).await?;
        findings.extend(verify::check_log(&store, chain, newest).await?);
        // A base's time is the second after it began, and it must not look verified before that.
        let time = chain.bases().last().map_or(0, |base| base.time).max(now());
        let verified = findings.iter().all(|it| it.base != newest).then_some(time);
        let record = |summary: &mut Summary, _: &Chain| {
            for (index, base) in summary.bases.iter_mut().enumerate() {
                base.fault =
                    base.fault.or(findings.iter().find(|it| it.base == index).map(|it| it.fault));
                base.verified = base.verified.or(verified.filter(|_| index == newest));
            }
        };
        self.edit(record).await?;
        self.shared.report(|progress| {
            progress.verified = progress.verified.max(verified);
            progress.damage = findings.pop().map(|it| it.error).or(progress.damage.take());
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chain::tests::chain;
    use crate::format::Fault;

    #[test]
    fn a_base_is_taken_when_due_unless_etcd_is_idle() {
        let hourly = Schedule::parse("@hourly").unwrap();
        let step = |chain: &Chain, checked, now| next_step(chain, (&hourly, &None), checked, now);
        let (written, idle) = (chain(1, &[3601], 4000), chain(1, &[3601], 3601));
        assert_eq!([step(&written, 0, 7199), step(&idle, 0, 7199)], [None, None]);
        assert_eq!(step(&written, 0, 7200), Some(Step::TakeBase));
        assert_eq!([step(&idle, 0, 7200), step(&idle, 7200, 7300)], [Some(Step::Verify), None]);
    }

    #[test]
    fn a_request_damage_or_a_long_log_gets_a_base_ahead_of_the_schedule() {
        let yearly = Schedule::parse("@yearly").unwrap();
        let step = |edit: fn(&mut Chain), request: Option<&str>| {
            let mut chain = chain(1, &[10], 20);
            chain.summary.request = Some("done".into());
            edit(&mut chain);
            next_step(&chain, (&yearly, &request.map(Into::into)), 0, 30)
        };
        assert_eq!([step(|_| {}, None), step(|_| {}, Some("done"))], [None, None]);
        assert_eq!(step(|it| it.summary.bases[0].verified = None, Some("new")), Some(Step::Verify));
        let early = [
            step(|_| {}, Some("new")),
            step(|it| it.summary.bases[0].fault = Some(Fault::Damaged), None),
            step(|it| it.sequence += MAX_SEGMENTS, None),
            step(|it| it.last.log_bytes = MIN_LOG_BYTES + 1, None),
        ];
        assert_eq!(early, [Some(Step::TakeBase); 4]);
    }
}
