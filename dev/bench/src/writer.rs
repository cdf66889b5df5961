//! A client that writes 500 times a second, and follows its tenant to new endpoints.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use etcd_client::Client;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use kube::api::{WatchEvent, WatchParams};
use testbed::Kube;
use tokio::time::{interval, sleep};

use crate::{fleet::Order, stage::TEAM};

const PERIOD: Duration = Duration::from_millis(2);
const IN_FLIGHT: usize = 64;
/// How long it writes before and after the move.
const MARGIN: Duration = Duration::from_secs(1);

fn ticks() -> impl Stream<Item = usize> {
    stream::unfold((0, interval(PERIOD)), async |(number, mut ticks)| {
        ticks.tick().await;
        Some((number, (number + 1, ticks)))
    })
}

/// How long the slowest write takes, from before `work` until after it. No write may fail.
pub async fn slowest_write(
    client: &Client,
    work: impl Future<Output = Result<()>>,
) -> Result<Duration> {
    let slowest = Cell::new(Duration::ZERO);
    let put = async |number: usize| {
        let start = Instant::now();
        client.kv_client().put(format!("w{}", number % 1000), [b'x'; 1024], None).await?;
        slowest.set(slowest.get().max(start.elapsed()));
        anyhow::Ok(())
    };
    let mut outcome = Ok(());
    let end = async {
        sleep(MARGIN).await;
        outcome = work.await;
        sleep(MARGIN).await;
    };
    ticks().take_until(end).map(Ok).try_for_each_concurrent(IN_FLIGHT, put).await?;
    outcome.map(|()| slowest.get())
}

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
    let write = ticks().for_each_concurrent(IN_FLIGHT, put);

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
