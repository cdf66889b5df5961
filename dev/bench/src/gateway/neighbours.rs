//! A quiet tenant beside one that floods etcd, with no limit set.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use etcd_client::{GetOptions, Txn, TxnOp};
use futures::future::try_join_all;
use testbed::Access;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::Served;
use crate::{
    Bench,
    report::{Samples, Target},
    stage::Mode,
};

const WARM_UP: Duration = Duration::from_secs(3);
const PERIOD: Duration = Duration::from_secs(8);
const QUIET_INTERVAL: Duration = Duration::from_millis(5);
const CALL_LIMIT: Duration = Duration::from_secs(5);
/// The keys of 1 KiB that each huge range reads.
const RANGE_KEYS: usize = 20_000;
const WATCHES: usize = 5000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flood {
    Nothing,
    Puts,
    Ranges,
    Watches,
    Logins,
}

/// Runs until it is dropped, and counts its calls or its events.
async fn flood(kind: Flood, access: &Access, prefix: &str, done: &AtomicUsize) -> Result<()> {
    let (client, key) = (access.connect().await?, format!("{prefix}flood"));
    let repeat = async |_| -> Result<()> {
        let (mut kv, mut auth) =
            (client.kv_client().max_decoding_message_size(usize::MAX), client.auth_client());
        let login = access
            .login
            .iter()
            .next()
            .map(|it| (it.username.clone(), it.password.clone()))
            .unwrap_or_default();
        loop {
            // A refusal does not stop a flood.
            let is_done = match kind {
                Flood::Ranges => kv
                    .get(format!("{prefix}many/"), Some(GetOptions::new().with_prefix()))
                    .await
                    .is_ok(),
                Flood::Logins => auth.authenticate(login.0.clone(), login.1.clone()).await.is_ok(),
                _ => kv.put(&*key, [b'v'; 1024], None).await.is_ok() && kind == Flood::Puts,
            };
            done.fetch_add(is_done.into(), Ordering::Relaxed);
        }
    };
    let watch = async |_| -> Result<()> {
        let mut stream = client.clone().watch(&*key, None).await?;
        for _ in 1..WATCHES / 50 {
            stream.watch(&*key, None).await?;
        }
        while let Some(response) = stream.message().await? {
            done.fetch_add(response.events().len(), Ordering::Relaxed);
        }
        anyhow::bail!("a watch has ended")
    };
    let (callers, streams) = match kind {
        Flood::Nothing => return std::future::pending().await,
        Flood::Puts => (256, 0),
        Flood::Ranges => (8, 0),
        Flood::Watches => (8, 50),
        Flood::Logins => (32, 0),
    };
    tokio::try_join!(try_join_all((0..callers).map(repeat)), try_join_all((0..streams).map(watch)))
        .map(drop)
}

/// Gets and puts by turns. Returns the p99 in milliseconds, and the number of calls that failed.
async fn quiet(access: Access, key: String) -> Result<(f64, usize)> {
    let (mut client, mut ticks) = (access.connect().await?, interval(QUIET_INTERVAL));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (began, mut times, mut failed, mut is_put) = (Instant::now(), Samples::default(), 0, false);
    while began.elapsed() < WARM_UP + PERIOD {
        ticks.tick().await;
        let start = Instant::now();
        is_put = !is_put;
        let call = async {
            if is_put {
                client.put(&*key, "v", None).await.map(drop)
            } else {
                client.get(&*key, None).await.map(drop)
            }
        };
        failed += usize::from(!matches!(timeout(CALL_LIMIT, call).await, Ok(Ok(()))));
        if began.elapsed() > WARM_UP {
            times.add_milliseconds(start.elapsed());
        }
    }
    Ok((times.quantile(0.99), failed))
}

/// The quiet p99 in milliseconds, the calls that failed, and what the flood got each second.
async fn measure(
    kind: Flood,
    loud: (&Access, &str),
    calm: (&Access, &str),
) -> Result<(f64, usize, f64)> {
    let (done, calls) = (AtomicUsize::new(0), quiet(calm.0.clone(), format!("{}key", calm.1)));
    // On a thread of its own, so that it does not wait for the flood's client.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let measure = tokio::task::spawn_blocking(move || runtime.block_on(calls));
    let (tail, failed) = tokio::select! {
        measured = measure => measured??,
        ended = flood(kind, loud.0, loud.1, &done) => return ended.and(Err(anyhow!("the flood has ended"))),
    };
    Ok((tail, failed, done.into_inner() as f64 / (WARM_UP + PERIOD).as_secs_f64()))
}

pub async fn run(bench: &mut Bench) -> Result<()> {
    for is_gated in [false, true] {
        let served = Served::start(bench, Mode::Password).await?;
        let gateway = if is_gated { Some(served.gateway(bench).await?) } else { None };
        let ((quiet_order, quiet_access), (order, access)) =
            (served.tenant("quiet").await?, served.tenant("loud").await?);
        // Its checks of credentials would count as quiet calls on the flood's replica.
        served.operator.kill();
        let (prefix, mut client) = (order.prefix(), access.connect().await?);
        for batch in 0..bench.scaled(RANGE_KEYS / 100) {
            let puts = (0..100).map(|index| {
                TxnOp::put(format!("{prefix}many/{batch}/{index}"), [b'v'; 1024], None)
            });
            client.txn(Txn::new().and_then(Vec::from_iter(puts))).await?;
        }
        let replicas = gateway.as_ref().map_or(&[][..], |it| &it.replicas);
        let mut ways =
            vec![(if is_gated { "one replica" } else { "direct" }, quiet_access.clone())];
        ways.extend(
            replicas.get(1).map(|it| ("two replicas", quiet_access.at([it.endpoint.clone()]))),
        );
        let mut alone = f64::NAN;
        for kind in [Flood::Nothing, Flood::Puts, Flood::Ranges, Flood::Watches, Flood::Logins] {
            for (way, calm) in &ways[..if kind == Flood::Nothing { 1 } else { ways.len() }] {
                let ([mut tails, mut rates], mut failed) = (<[Samples; 2]>::default(), 0);
                // Direct etcd is only a baseline, and takes long to recover from some floods.
                for _ in 0..if is_gated { bench.runs } else { 1 } {
                    // So that no run profits from what the one before has taught them.
                    for replica in replicas {
                        replica.process.restart()?;
                        replica.ready().await?;
                    }
                    let (tail, failures, rate) =
                        measure(kind, (&access, &prefix), (calm, &quiet_order.prefix())).await?;
                    tails.add(tail);
                    rates.add(rate);
                    failed += failures;
                }
                let (report, name) = (&mut bench.report, format!("{way}, beside {kind:?}"));
                let tail = report.figure(&format!("{name}: the quiet p99"), &tails, "ms");
                if kind == Flood::Nothing {
                    alone = tail;
                    continue;
                }
                report.figure(&format!("{name}: the flood gets"), &rates, "/s");
                if is_gated {
                    let [twice, none] = [2.0, 0.0].map(Target::AtMost);
                    report.target(
                        &format!("{name}: p99 / that alone"),
                        tail / alone,
                        "times",
                        twice,
                    );
                    report.target(&format!("{name}: failed calls"), failed as f64, "", none);
                }
            }
        }
    }
    Ok(())
}
