//! A client that writes 500 times a second, and follows its tenant to new endpoints.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use kube::api::{WatchEvent, WatchParams};
use testbed::Kube;
use tokio::time::{interval, sleep};

use crate::{fleet::Order, stage::TEAM};

const PERIOD: Duration = Duration::from_millis(2);
const IN_FLIGHT: usize = 64;
/// How long it writes before and after the move.
const MARGIN: Duration = Duration::from_secs(1);

/// The longest time between two acknowledged writes, from before `work` until after it.
pub async fn longest_pause(
    kube: &Kube,
    order: &Order,
    work: impl Future<Output = Result<()>>,
) -> Result<Duration> {
    let first = order.access(kube).await?;
    let client = RefCell::new(first.connect().await?.kv_client());
    let (last, longest) = (Cell::new(Instant::now()), Cell::new(Duration::ZERO));

    let put = async |number: usize| {
        let (mut client, key) =
            (client.borrow().clone(), format!("{}w{}", order.prefix(), number % 1000));
        if client.put(key, [b'x'; 1024], None).await.is_ok() {
            longest.set(longest.get().max(last.replace(Instant::now()).elapsed()));
        }
    };
    let ticks = stream::unfold(interval(PERIOD), async |mut ticks| {
        ticks.tick().await;
        Some(((), ticks))
    });
    let write = ticks.enumerate().for_each_concurrent(IN_FLIGHT, |(number, ())| put(number));

    let follow = async {
        let own = WatchParams::default().fields(&format!("metadata.name={}-etcd", order.name));
        let mut events = kube.api("v1", "ConfigMap", TEAM).watch(&own, "0").await?.boxed();
        while !matches!(events.try_next().await?, Some(WatchEvent::Modified(_)) | None) {}
        let second = order.access(kube).await?;
        ensure!(second.endpoints != first.endpoints, "the endpoints have not changed");
        let moved = second.connect().await?.kv_client();
        client.replace(moved);
        Ok(())
    };
    let moved = async {
        sleep(MARGIN).await;
        tokio::try_join!(work, follow)?;
        sleep(MARGIN).await;
        anyhow::Ok(())
    };
    tokio::select! {
        () = write => {}
        outcome = moved => outcome?,
    }
    Ok(longest.get().max(last.get().elapsed()))
}
