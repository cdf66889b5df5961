//! A wait whose end is timed.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::time::sleep;

const POLL: Duration = Duration::from_millis(20);
const LIMIT: Duration = Duration::from_secs(1800);

/// Polls at a steady, short interval, since its end is what is timed.
pub async fn until(holds: impl AsyncFn() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds().await? {
        ensure!(start.elapsed() < LIMIT, "it took more than {LIMIT:?}");
        sleep(POLL).await;
    }
    Ok(())
}
