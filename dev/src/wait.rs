//! Bounded waits for conditions.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::time::{Instant, sleep, timeout_at};

/// How long any wait may take. Generous, since only a failure spends it.
pub const PATIENCE: Duration = Duration::from_secs(90);

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const LONG_WAIT: Duration = Duration::from_secs(5);

tokio::task_local! {
    static LIMIT: Duration;
}

/// Runs `work` with `limit` in place of [`PATIENCE`] for each [`eventually`] in it.
pub async fn with_patience<T>(limit: Duration, work: impl Future<Output = T>) -> T {
    LIMIT.scope(limit, work).await
}

/// Repeats `check` until it passes. On timeout, reports `what` was awaited and the last failure.
pub async fn eventually<T>(what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    within(LIMIT.try_with(|limit| *limit).unwrap_or(PATIENCE), what, check).await
}

/// [`eventually`] with a limit of your own.
pub async fn within<T>(
    limit: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> Result<T>,
) -> Result<T> {
    let deadline = Instant::now() + limit;
    let mut last = anyhow!("the first check never returned");
    let mut pause = FIRST_PAUSE;
    while Instant::now() < deadline {
        match timeout_at(deadline, check()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => last = error,
            Err(_) => break,
        }
        sleep(pause).await;
        // A long wait is for pods, and asking often only takes their share of the cores.
        let is_long = limit - deadline.saturating_duration_since(Instant::now()) > LONG_WAIT;
        pause = (pause * 2).min(if is_long { LONGEST_PAUSE * 2 } else { LONGEST_PAUSE });
    }
    bail!("waited {limit:?} for {what}: {last:#}")
}

/// Repeats `check` for the whole of `period`, and fails as soon as it does.
pub async fn throughout(
    period: Duration,
    what: &str,
    mut check: impl AsyncFnMut() -> Result<()>,
) -> Result<()> {
    let start = Instant::now();
    loop {
        check()
            .await
            .with_context(|| format!("after {:.1?}, no longer true: {what}", start.elapsed()))?;
        if start.elapsed() >= period {
            return Ok(());
        }
        sleep(LONGEST_PAUSE).await;
    }
}
