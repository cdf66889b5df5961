//! The chaos run can fail. The seed that has to pass runs on a node, in `on_a_node::alone`.

use crate::support::*;

#[tokio::test]
async fn a_fence_that_root_lifts_is_caught_losing_writes() -> Result<()> {
    // It ends at the first loss, long before this.
    let duration = Duration::from_secs(240);
    let plan = chaos::Plan { seed: 1, duration, break_fence: true, operator: OPERATOR.into() };
    let failure = chaos::run(&plan).await.err().context("the run passed")?;
    assert!(format!("{failure:#}").contains("an acknowledged write is lost"), "{failure:#}");
    Ok(())
}
