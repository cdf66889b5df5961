//! Limits that are set, and those that hold when none is.

use std::time::Instant;

use etcd_client::{DeleteOptions, GetOptions, PutOptions};
use futures::future::try_join_all;
use testbed::{etcd::RawClient, gateway::Replica};

use crate::support::*;

fn series(tenant: &Tenant, name: &str, more: &str) -> String {
    format!(
        r#"gateway_{name}{{cluster="hub",namespace="{}",name="{}"{more}}}"#,
        tenant.namespace, tenant.name
    )
}

#[tokio::test]
async fn the_quota_refuses_the_put_that_would_pass_it_and_deletes_and_renewals_go_on() -> Result<()>
{
    let quota = json!({"tenantQuota": {"bytes": 100_000, "action": "ReadOnly"}});
    let gated = Gated::with(roomy_etcd(), quota, |it| it).await?;
    let (tenant, access) = gated.app("app", json!({})).await?;
    let mut client = access.connect().await?;
    let lease = client.lease_grant(600, None).await?.id();
    // Each key has 1,000 bytes with its name. Eight clients on two replicas race for the last ones.
    let value = "v".repeat(996);
    let fill = async |writer: usize| {
        let mut client = through(&access, writer % 2).connect().await?;
        for number in 0..200 {
            if let Err(error) = client.put(format!("{writer}{number:03}"), &*value, None).await {
                return ensure_says::<(), _>(Err(error), NO_SPACE);
            }
        }
        anyhow::bail!("the quota does not hold")
    };
    try_join_all((0..8).map(fill)).await?;
    assert!(access.list("").await?.len() <= 100);
    fill(8).await?;
    tenant.wait_field("/status/usage", json!({"keys": 100, "bytes": 100_000})).await?;
    tenant.ready().await?;

    let (first, second) = (through(&access, 0), through(&access, 1));
    let key = access.list("").await?.into_keys().next().context("no key")?;
    ensure_says(second.put("x", "").await, NO_SPACE)?;
    ensure_says(first.put(&key, &format!("{value}v")).await, NO_SPACE)?;
    for _ in 0..5 {
        second.put(&key, &value).await?;
    }
    let (mut keeper, mut renewals) = client.lease_keep_alive(lease).await?;
    keeper.keep_alive().await?;
    assert_eq!(renewals.message().await?.map(|it| it.ttl()), Some(600));
    client.delete(key, None).await?;
    second.put("next", &value).await?;
    let refusals = series(&tenant, "refusals_total", r#",cause="quota""#);
    gated.gateway.replicas[1].metrics.wait_metric(&refusals, |count| count >= 2.0).await?;

    gated.hub.patch_spec(json!({"tenantQuota": {"bytes": 500}})).await?;
    assert!(
        tenant
            .wait_condition("WithinQuota", "False")
            .await?
            .says(&["puts that add to it are refused"])
    );
    client.delete("", Some(DeleteOptions::new().with_all_keys())).await?;
    first.put("small", "").await?;
    gated.hub.patch_spec(json!({"tenantQuota": {"action": "Warn"}})).await?;
    eventually("a quota that only warns", async || first.put("large", &value).await).await
}

#[tokio::test]
async fn a_lowered_quota_voids_what_a_replica_has_drawn() -> Result<()> {
    let quota = json!({"tenantQuota": {"bytes": 1_000_000, "action": "ReadOnly"}});
    let gated = Gated::with(roomy_etcd(), quota, |it| it).await?;
    let (tenant, access) = gated.app("app", json!({})).await?;
    let first = through(&access, 0);
    first.put("draws far more", "than it needs").await?;
    gated.hub.patch_spec(json!({"tenantQuota": {"bytes": 10}})).await?;
    tenant.wait_condition("WithinQuota", "False").await?;
    ensure_says(first.put("key", "v").await, NO_SPACE)
}

#[tokio::test]
async fn a_flood_is_held_back_for_a_quiet_tenant_on_another_replica() -> Result<()> {
    let gated = Gated::start().await?;
    let ((_, loud), (_, quiet)) =
        (gated.app("loud", json!({})).await?, gated.app("quiet", json!({})).await?);
    // Its checks of credentials are quiet calls too.
    gated.operator.kill();
    let (loud, quiet) = (through(&loud, 0).connect().await?, through(&quiet, 1).connect().await?);
    let call = async |client: &etcd_client::Client, value: &str| -> Result<()> {
        for _ in 0..5000 {
            client.clone().put("key", value, None).await?;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        anyhow::bail!("the flood was never held back")
    };
    // An etcd that is slow whenever it has work, on any machine.
    let stutter = async {
        for _ in 0..1000 {
            gated.etcd.freeze()?;
            tokio::time::sleep(Duration::from_millis(60)).await;
            gated.etcd.thaw()?;
            tokio::time::sleep(Duration::from_millis(40)).await;
        }
        anyhow::bail!("the flood was never held back")
    };
    let pressure = r#"gateway_cluster_pressure{cluster="hub"}"#;
    let value = "v".repeat(10_000);
    tokio::select! {
        ended = try_join_all((0..16).map(|_| call(&loud, &value))) => ended.map(drop),
        ended = call(&quiet, "v") => ended,
        ended = stutter => ended,
        seen = gated.gateway.replicas[0].metrics.wait_metric(pressure, |it| it >= 8.0) => seen.map(drop),
    }?;
    gated.etcd.thaw()?;
    eventually("the replicas to rest", async || {
        ensure!(gated.etcd.root().list("_etcdetcetc/gw/meta/replicas/").await?.is_empty());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn rates_delay_calls_and_counts_refuse_them_over_all_replicas() -> Result<()> {
    let gated = Gated::start().await?;
    let own = |name, limits| json!({"namespace": gated.team, "name": name, "limits": limits});
    let overrides = [
        own("calls", json!({"requestsPerSecond": 40})),
        own("bytes", json!({"writeBytesPerSecond": "100k", "readBytesPerSecond": "200k"})),
    ];
    gated
        .hub
        .patch_spec(
            json!({"tenantLimits": {"watches": 3, "leases": 2}, "tenantOverrides": overrides}),
        )
        .await?;
    let ((tenant, calls), (_, bytes)) =
        (gated.app("calls", json!({})).await?, gated.app("bytes", json!({})).await?);

    let (start, period) = (Instant::now(), Duration::from_secs(3));
    let count = async |index: usize, began: Instant| {
        let mut client = through(&calls, index % 2).connect().await?;
        let (mut late, mut has_stalled) = (0, false);
        while began.elapsed() < period * 2 {
            let asked = Instant::now();
            client.get("key", None).await?;
            // At this rate a call waits for a fifth of a second.
            has_stalled |= asked.elapsed() > Duration::from_secs(1);
            late += u32::from((period..period * 2).contains(&began.elapsed()));
        }
        anyhow::Ok((late, has_stalled))
    };
    // Only a count during which the machine stood still is taken again.
    let make_calls = async {
        for _ in 0..5 {
            let began = Instant::now();
            let counts = try_join_all((0..8).map(|index| count(index, began))).await?;
            let per_second = counts.iter().map(|it| it.0).sum::<u32>() / 3;
            if (20..=55).contains(&per_second) {
                return anyhow::Ok(());
            }
            ensure!(counts.iter().any(|it| it.1), "{per_second} calls a second");
        }
        anyhow::bail!("calls keep waiting for over a second")
    };
    let move_bytes = async {
        let mut client = bytes.connect().await?;
        for _ in 0..5 {
            client.put("key", "v".repeat(50_000), None).await?;
        }
        let written = start.elapsed();
        for _ in 0..9 {
            client.get("key", None).await?;
        }
        anyhow::Ok([written, start.elapsed() - written])
    };
    let ((), times) = tokio::try_join!(make_calls, move_bytes)?;
    assert!(times.iter().all(|time| *time > Duration::from_millis(1400)), "{times:?}");
    let metrics = &gated.gateway.replicas[0].metrics;
    metrics
        .wait_metric(&series(&tenant, "delay_seconds_total", r#",cause="rate""#), |it| it > 1.0)
        .await?;
    metrics
        .wait_metric(&series(&tenant, "calls_total", r#",call="range""#), |it| it > 30.0)
        .await?;

    let (mut first, mut second) =
        (through(&bytes, 0).connect().await?, through(&bytes, 1).connect().await?);
    let lease = first.lease_grant(600, None).await?.id();
    second.lease_grant(600, None).await?;
    ensure_says(second.lease_grant(600, None).await, "as many leases as it may")?;
    assert_eq!(
        gated
            .etcd
            .root()
            .connect()
            .await?
            .leases()
            .await?
            .leases()
            .iter()
            .filter(|it| it.id() == lease)
            .count(),
        0
    );
    first.lease_revoke(lease).await?;
    second.lease_grant(600, None).await?;

    let is_refused = async |client: &mut etcd_client::Client| {
        let mut watch = client.watch("key", None).await?;
        anyhow::Ok((watch.message().await?.context("no answer")?.canceled(), watch))
    };
    let mut open = Vec::new();
    for expected in [false, false, false, true] {
        let (refused, watch) = is_refused(&mut first).await?;
        assert_eq!(refused, expected);
        open.push(watch);
    }
    for expected in [true, false] {
        let is_so = async || {
            (is_refused(&mut second).await?.0 == expected).then_some(()).context("not yet")
        };
        eventually("the other replica to know", is_so).await?;
        open.clear();
    }
    Ok(())
}

#[tokio::test]
async fn with_no_limit_set_neither_keys_nor_history_of_one_tenant_fill_etcd() -> Result<()> {
    // This release ignores its quota in nested transactions, and tells its size only in its metrics.
    let etcd = roomy_etcd().version(Version::V3_5).flag("--quota-backend-bytes=33554432");
    let gated = Gated::with(etcd, json!({}), |it| it).await?;
    let ((_, greedy), (_, quiet)) =
        (gated.app("greedy", json!({})).await?, gated.app("quiet", json!({})).await?);
    let flood = async |writer: usize, is_one_key: bool| {
        let mut client = through(&greedy, writer % 2).connect().await?;
        for number in 0..200 {
            let key = if is_one_key { "key".to_owned() } else { format!("{writer}/{number}") };
            // etcd writes the old value again.
            let outcome = match is_one_key && number > 0 {
                true => client.put(key, "", Some(PutOptions::new().with_ignore_value())).await,
                false => client.put(key, "v".repeat(100_000), None).await,
            };
            if let Err(error) = outcome {
                return ensure_says::<(), _>(Err(error), NO_SPACE);
            }
        }
        anyhow::bail!("it was never refused")
    };
    let ensure_unharmed = async || {
        quiet.put("key", &"v".repeat(100_000)).await?;
        ensure!(gated.etcd.ctl(&["alarm", "list"]).await?.is_empty(), "etcd has an alarm");
        Ok(())
    };
    gated.operator.kill();
    try_join_all((0..4).map(|writer| flood(writer, true))).await?;
    ensure_unharmed().await?;

    // The operator compacts early, which gives the tenant its room back.
    gated.operator.restart()?;
    let mut root = gated.etcd.root().connect().await?;
    eventually("a compaction", async || {
        quiet.put("commit", "").await?;
        (root.status().await?.raft_used_db_size() < 4 << 20).then_some(()).context("not yet")
    })
    .await?;
    try_join_all((0..4).map(|writer| flood(writer, false))).await?;
    let count = GetOptions::new().with_all_keys().with_count_only();
    assert!(greedy.connect().await?.get("", Some(count)).await?.count() > 150);
    ensure_unharmed().await
}

fn peak_mebibytes(replica: &Replica) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", replica.process.id()))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no peak")?;
    Ok(line.trim().trim_end_matches(" kB").parse::<u64>()? >> 10)
}

#[tokio::test]
async fn bad_requests_and_clients_that_stop_reading_cost_bounded_memory() -> Result<()> {
    const RANGE: &str = "/etcdserverpb.KV/Range";
    let gated = Gated::start().await?;
    let ((_, rude), (_, quiet)) =
        (gated.app("rude", tls_mode()).await?, gated.app("quiet", tls_mode()).await?);
    let (raw, replica) = (RawClient::connect(&rude).await?, &gated.gateway.replicas[0]);
    let before = peak_mebibytes(replica)?;
    let refusal = async |path: &str, bytes: Vec<u8>| {
        let mut stream = raw.open(path).await?;
        stream.send_unframed(bytes);
        stream.finish();
        stream.next().await?.err().map(|it| it.message).context("it was served")
    };
    let empty_compares = [&[0, 0, 0x1f, 0, 0][..], &[0x0a, 0].repeat(0xf8000)].concat();
    for (path, bytes, phrase) in [
        (RANGE, vec![0, 0xff, 0xff, 0xff, 0xff], "larger than max"),
        (RANGE, vec![0, 0, 0, 0, 9, 1], "in the middle of a message"),
        (RANGE, vec![0, 0, 0, 0, 1, 0xff], "error unmarshalling"),
        (RANGE, vec![1, 0, 0, 0, 0], "compressed"),
        ("/etcdserverpb.KV/Txn", empty_compares, "too many operations"),
        ("/etcdserverpb.Watch/Watch", vec![0, 0, 1, 0, 0], "larger than max"),
        ("/etcdserverpb.KV/RangeStream", vec![], "unknown method"),
        ("/v3/kv/put", vec![b' '; 4 << 20], "larger than max"),
        ("/v3/kv/txn", br#"{"success":[{"request_txn":"#.repeat(500), "recursion limit"),
        ("/v3/kv/put", br#"{"key":"not base64"}"#.to_vec(), "invalid base64"),
    ] {
        let message = refusal(path, bytes).await?;
        assert!(message.contains(phrase), "{path} says {message}");
    }

    // Unread, these would be 1 GiB of events and as much of replies. The requests announce 400 MiB.
    let (mut unread, mut writer) = (Vec::new(), through(&rude, 1).connect().await?);
    let mut watch = raw.open("/v3/watch").await?;
    for _ in 0..100 {
        watch.send(br#"{"create_request":{"key":"a2V5"}}"#);
        ensure!(watch.next().await?.is_ok(), "the watch is refused");
    }
    for _ in 0..10 {
        writer.put("key", "v".repeat(1 << 20), None).await?;
    }
    for index in 0..1200 {
        let mut stream = raw.open(RANGE).await?;
        stream.send_unframed(if index < 1000 {
            b"\0\0\0\0\x05\x0a\x03key".to_vec()
        } else {
            vec![0, 0, 0x20, 0, 0]
        });
        unread.push(stream);
    }
    let mut neighbour = through(&quiet, 0).connect().await?;
    let is_cut_off = async || {
        neighbour.put("key", "v".repeat(200_000), None).await.expect("a neighbour's write");
        neighbour.get("key", None).await.expect("a neighbour's read");
        tokio::time::sleep(Duration::from_millis(300)).await;
        ensure!(raw.open(RANGE).await.is_err(), "the connection is still open");
        Ok(())
    };
    eventually("the client that does not read to be cut off", is_cut_off).await?;
    let growth = peak_mebibytes(replica)? - before;
    assert!(growth < 128, "the replica has grown by {growth} MiB");
    through(&rude, 0).put("key", "it reads again").await
}

#[tokio::test]
async fn a_tenant_at_the_limit_of_its_memory_never_waits_for_itself() -> Result<()> {
    let gated = Gated::start().await?;
    let (_, access) = gated.app("app", tls_mode()).await?;
    let (mut client, raw) = (access.connect().await?, RawClient::connect(&access).await?);
    let held = client.lock("lock", None).await?;
    let mut waiter = raw.open("/v3/lock/lock").await?;
    waiter.send(br#"{"name": "bG9jaw=="}"#);
    waiter.finish();
    eventually("a waiter", async || {
        ensure!(access.list("lock/").await?.len() == 2);
        Ok(())
    })
    .await?;

    // Twice its budget, in puts of 1 MiB on one connection. Then a reply that needs all of the budget.
    let call = async |method: &str, message: &[u8]| {
        let reply = raw.call(&format!("/etcdserverpb.KV/{method}"), message).await?;
        reply.map_err(|refusal| anyhow::anyhow!(refusal.message))
    };
    let value = [&[0x12, 0x80, 0x80, 0x40][..], &vec![b'v'; 1 << 20]].concat();
    let put = async |key: u8| call("Put", &[&[0x0a, 2, b'a', key][..], &value].concat()).await;
    try_join_all((0..32).map(put)).await?;
    assert!(call("Range", b"\x0a\x01a\x12\x01b").await?.len() > 32 << 20);
    client.unlock(held.key()).await?;
    ensure!(waiter.next().await?.is_ok(), "the waiter has not got the lock");
    Ok(())
}
