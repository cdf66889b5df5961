//! Writes the buffer and the clock's marks to the log, when that is due.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::Recording;
use super::buffer::SEGMENT_BYTES;
use crate::clock::{Mark, now};
use crate::log::Addition;
use crate::{Chain, Error, Result};

const POLL: Duration = Duration::from_millis(200);
/// While someone waits for a revision that etcd has not sent yet.
const URGENT_POLL: Duration = Duration::from_millis(5);
/// A store that stays this far behind no longer keeps etcd from being compacted.
const MAX_PINNED_SECONDS: i64 = 300;
/// A log whose last second is less far ahead just waits for the clock, as after a change of leader.
const MAX_CLOCK_SKEW: i64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Need {
    /// The store has every write. More seconds without one are not worth an upload.
    Nothing,
    WithinInterval,
    Now,
}

/// What is waiting to be stored.
struct Pending {
    revision: i64,
    bytes: usize,
    last_mark: Option<Mark>,
}

/// `wanted` is the revision and the second that someone waits for.
fn need(chain: &Chain, pending: &Pending, wanted: (i64, i64)) -> Need {
    let (stored, until) = (&chain.last, *chain.seconds().end());
    let is_reached = |goal: i64, from: i64, to: i64| from < goal && goal <= to;
    let next_until = pending.last_mark.map_or(until, |mark| mark.until);
    // A base serves no second until the log has one from after it.
    let base_time = chain.bases().last().map_or(0, |base| base.time);
    let revision_of = |mark: Option<Mark>| mark.map(|it| it.revision);
    if pending.bytes >= SEGMENT_BYTES
        || is_reached(wanted.0, stored.revision, pending.revision)
        || is_reached(wanted.1, until, next_until)
        || is_reached(base_time, until, next_until)
    {
        Need::Now
    } else if pending.revision > stored.revision
        || revision_of(pending.last_mark) > revision_of(stored.last_mark)
    {
        Need::WithinInterval
    } else {
        Need::Nothing
    }
}

impl Recording<'_> {
    /// Returns after the last append, once the buffer is closed.
    pub(super) async fn upload(&self) -> Result<()> {
        let (shared, mut waiting_since) = (self.shared, None);
        loop {
            let is_closed = self.buffer.lock().is_closed;
            let (interval, wanted) = (shared.settings().flush_interval, *shared.wanted.lock());
            let addition = |chain: &Chain| {
                let (mut buffer, mut clock) = (self.buffer.lock(), shared.clock.lock());
                clock.forget_before(chain.summary.began);
                clock.forget_after(now() + MAX_CLOCK_SKEW);
                let last_mark = clock.last_storable(chain.last.last_mark, buffer.revision);
                let pending = Pending { revision: buffer.revision, bytes: buffer.bytes, last_mark };
                let is_due = match need(chain, &pending, wanted) {
                    Need::Nothing => false,
                    Need::WithinInterval => {
                        waiting_since.get_or_insert_with(Instant::now).elapsed() >= interval
                    }
                    Need::Now => true,
                };
                (is_due || (is_closed && (pending.bytes > 0 || last_mark.is_some()))).then(|| {
                    // What arrives during this upload has begun to wait by now.
                    waiting_since = (pending.bytes > 0).then(Instant::now);
                    let marks = clock.storable(chain.last.last_mark, buffer.revision);
                    Addition {
                        changes: buffer.take(),
                        fingerprint: buffer.fingerprint,
                        marks,
                        summary: None,
                    }
                })
            };
            let chain = self.append(addition).await?;
            if *chain.seconds().end() > now() + MAX_CLOCK_SKEW {
                return Err(Error::Gap("the clock has gone back".to_owned()));
            }
            if is_closed {
                return Ok(());
            } else if self.buffer.lock().bytes == 0
                && chain.last.last_mark.is_some_and(|it| it.revision == chain.last.revision)
            {
                waiting_since = None;
            }
            let lag = shared.saved_until().map_or(0, |second| now() - second);
            if lag.saturating_sub_unsigned(interval.as_secs()) > MAX_PINNED_SECONDS {
                shared.source.log_pin.store(i64::MAX, Ordering::Relaxed);
            }
            let poll = if wanted.0 > chain.last.revision { URGENT_POLL } else { POLL };
            let _ = timeout(poll, shared.wakeup.notified()).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chain::tests::chain;

    #[test]
    fn idle_seconds_are_stored_only_for_someone_who_waits_for_them() {
        let stored = chain(1, &[10], 20);
        let mark = |revision| Some(Mark { from: 21, until: 500, revision });
        let idle = Pending { revision: 20, bytes: 0, last_mark: mark(20) };
        assert_eq!(need(&stored, &idle, (0, 0)), Need::Nothing);
        assert_eq!(need(&stored, &idle, (20, 400)), Need::Now);
        assert_eq!(need(&stored, &idle, (21, 501)), Need::Nothing);
        assert_eq!(need(&chain(1, &[10, 30], 20), &idle, (0, 0)), Need::Now);

        let written = Pending { revision: 21, bytes: 9, last_mark: mark(21) };
        assert_eq!(need(&stored, &written, (0, 0)), Need::WithinInterval);
        assert_eq!(need(&stored, &written, (21, 0)), Need::Now);
        assert_eq!(need(&stored, &Pending { bytes: SEGMENT_BYTES, ..written }, (0, 0)), Need::Now);
    }
}
