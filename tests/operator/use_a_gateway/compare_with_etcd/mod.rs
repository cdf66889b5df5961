//! The same calls go to a private etcd and to a tenant beside busy neighbours, over gRPC and JSON.

mod requests;
mod side;

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::StdRng};

use self::{
    requests::{Requests, bytes},
    side::{Side, *},
};
use crate::support::*;

/// The private etcd, and the tenant.
struct Pair([Side; 2]);
type Calls<'a> = [Call<'a>; 2];

impl Pair {
    async fn open<'a>(
        &mut self,
        method: &'a Method,
        request: &Value,
        is_last: bool,
    ) -> Result<Calls<'a>> {
        let mut calls = [self.0[0].open(method).await?, self.0[1].open(method).await?];
        self.send(&mut calls, request, is_last).map(|()| calls)
    }

    fn send(&self, calls: &mut Calls<'_>, request: &Value, is_last: bool) -> Result<()> {
        self.0.iter().zip(calls).try_for_each(|(side, call)| side.send(call, request, is_last))
    }

    fn same(&self, [private, tenant]: [Value; 2], what: &Value) -> Result<Value> {
        let (private, tenant) = (self.0[0].normalize(private), self.0[1].normalize(tenant));
        let [what, expected, found] = [what, &private, &tenant].map(Value::to_string);
        ensure!(
            private == tenant,
            "to {what:.2000}\n  etcd says {expected:.2000}\ngateway says {found:.2000}"
        );
        Ok(private)
    }

    /// Returns the reply that both have given.
    async fn reply(&mut self, [private, tenant]: &mut Calls<'_>, what: &Value) -> Result<Value> {
        let asked = |whom: &str| format!("{whom} was asked {:.300}", what.to_string());
        let replies = [
            self.0[0].receive(private).await.with_context(|| asked("etcd"))?,
            self.0[1].receive(tenant).await.with_context(|| asked("the gateway"))?,
        ];
        // The header of an event may be newer than the write.
        let revisions = replies.each_ref().map(|reply| {
            number(
                reply.pointer("/events/0/kv/mod_revision").unwrap_or(&reply["header"]["revision"]),
            )
        });
        if Some(&revisions[0]) > self.0[0].writes.last() {
            self.0
                .iter_mut()
                .zip(revisions)
                .for_each(|(side, revision)| side.writes.push(revision));
        }
        self.same(replies, what)
    }

    async fn call(&mut self, method: &Method, request: Value) -> Result<Value> {
        let mut calls = self.open(method, &request, true).await?;
        self.reply(&mut calls, &request).await
    }

    /// Reads both watch streams until they have had every write, and compares what each watcher has got.
    async fn catch_up(&self, calls: &mut Calls<'_>, what: &Value) -> Result<Value> {
        let mut seen = [Value::Null, Value::Null];
        for ((side, call), seen) in self.0.iter().zip(calls).zip(&mut seen) {
            let mut by_watcher = BTreeMap::<i64, Vec<Value>>::new();
            loop {
                side.send(call, &json!({"progress_request": {}}), false)?;
                let Ok(response) =
                    tokio::time::timeout(Duration::from_millis(30), side.receive(call)).await
                else {
                    continue;
                };
                let mut response = response?;
                let (id, revision) =
                    (number(&response["watch_id"]), number(&response["header"]["revision"]));
                ensure!(response.get("code").is_none(), "the stream has ended: {response}");
                match response["events"].take() {
                    Value::Array(events) => by_watcher.entry(id).or_default().extend(events),
                    _ if id != -1 || response["created"] == true => {
                        if response.get("compact_revision").is_some() {
                            // Until then, etcd reports no progress on the stream.
                            side.send(call, &json!({"cancel_request": {"watch_id": id}}), false)?;
                        }
                        response["header"].take();
                        by_watcher.entry(id).or_default().push(response);
                    }
                    _ if Some(&revision) >= side.writes.last()
                        && is_answered(what, &by_watcher) =>
                    {
                        break;
                    }
                    _ => {}
                }
            }
            *seen = json!(by_watcher);
        }
        self.same(seen, what)
    }
}

/// Whether `request`, and each compaction of a watcher, has had its answer. A report of progress may overtake those.
fn is_answered(request: &Value, by_watcher: &BTreeMap<i64, Vec<Value>>) -> bool {
    let count =
        |field: &str| by_watcher.values().flatten().filter(|it| it.get(field).is_some()).count();
    let cancels = count("canceled") - count("cancel_reason") - count("compact_revision");
    count("created") >= usize::from(request.get("create_request").is_some())
        && cancels
            >= count("compact_revision") + usize::from(request.get("cancel_request").is_some())
}

/// `between` is awaited before each round of calls.
async fn seeded_calls(
    pair: &mut Pair,
    seed: u64,
    between: impl AsyncFn(usize) -> Result<()>,
) -> Result<()> {
    let mut requests = Requests { random: StdRng::seed_from_u64(seed), writes: 1 };
    let everything =
        json!({"create_request": {"key": "", "range_end": bytes([0]), "prev_kv": true}});
    let mut watch = pair.open(&WATCH, &everything, false).await?;
    pair.reply(&mut watch, &everything).await?;
    let (mut outcomes, mut open) = (BTreeMap::<String, usize>::new(), Vec::new());
    for round in 0..30 {
        between(round).await?;
        for _ in 0..25 {
            requests.writes = pair.0[0].writes.len() as i64;
            let (method, request) = requests.call();
            let reply = pair.call(method, request).await?;
            *outcomes.entry(reply["message"].as_str().unwrap_or("done").to_owned()).or_default() +=
                1;
        }
        pair.catch_up(&mut watch, &json!("the events")).await?;
        if requests.random.random_ratio(1, 3) {
            pair.call(&COMPACT, requests.compaction()).await?;
        }
        let cancelled = open.pop_if(|_| requests.random.random_ratio(1, 4));
        let request = cancelled.map_or_else(
            || requests.watch(),
            |id: String| json!({"cancel_request": {"watch_id": id}}),
        );
        pair.send(&mut watch, &request, false)?;
        // A report that was made before the new watcher may come after its creation.
        let first = pair.catch_up(&mut watch, &request).await?;
        let is_open = |(_, seen): &(&String, &Value)| {
            seen.as_array().unwrap().iter().all(|it| it.get("canceled").is_none())
        };
        open.extend(first.as_object().unwrap().iter().filter(is_open).map(|(id, _)| id.clone()));
    }
    ensure!(
        outcomes["done"] > 400 && outcomes.len() > 9,
        "too few kinds of outcome: {outcomes:#?}"
    );
    Ok(())
}

async fn calls_at_the_limits(pair: &mut Pair) -> Result<()> {
    let puts = |count| {
        Vec::from_iter(
            (0..count).map(|index| json!({"request_put": {"key": bytes(format!("n{index}"))}})),
        )
    };
    let compares = |count| vec![json!({"key": bytes("none"), "target": "MOD"}); count];
    let past = json!({"request_range": {"key": bytes("a"), "revision": pair.0[0].writes.len()}});
    for count in [128, 129] {
        let reads = vec![past.clone(); count];
        let nested = json!([{"request_txn": {"success": puts(count - 1)}}]);
        for txn in [
            json!({"success": puts(count)}),
            json!({"compare": compares(count), "success": puts(1), "failure": reads}),
            json!({"compare": compares(count), "success": reads, "failure": puts(count)}),
            json!({"compare": compares(1), "success": nested, "failure": nested}),
        ] {
            assert_eq!(pair.call(&TXN, txn).await?.get("code").is_some(), count > 128);
        }
    }
    let put = |key: &str, size: usize| json!({"key": bytes(key), "value": bytes("v".repeat(size))});
    assert!(pair.call(&PUT, put("large", (1536 << 10) - 100)).await?.get("code").is_none());
    assert_eq!(
        pair.call(&PUT, put("large", 1536 << 10)).await?["message"],
        "etcdserver: request is too large"
    );
    if !pair.0[0].is_json {
        assert_eq!(pair.call(&PUT, put("large", 2 << 20)).await?["code"], 8);
    }

    for key in ["large1", "large2"] {
        pair.call(&PUT, put(key, 700 << 10)).await?;
    }
    let range = json!({"key": bytes("large"), "range_end": bytes("largf")});
    let create = json!({"create_request": with_fields(range.clone(), &json!({"fragment": true, "prev_kv": true}))});
    let mut watch = pair.open(&WATCH, &create, false).await?;
    pair.reply(&mut watch, &create).await?;
    pair.call(&DELETE, range).await?;
    assert_eq!(pair.reply(&mut watch, &create).await?["fragment"], true);
    assert_eq!(pair.reply(&mut watch, &create).await?["events"].as_array().map(Vec::len), Some(2));
    Ok(())
}

async fn locks_and_elections(pair: &mut Pair) -> Result<()> {
    let (name, all) = (bytes("job"), json!({"key": bytes("job/"), "range_end": bytes("job0")}));
    for id in [0xa1, 0xb2] {
        pair.call(&GRANT, json!({"ID": id, "TTL": 600})).await?;
    }
    let queued =
        json!({"create_request": with_fields(all.clone(), &json!({"filters": ["NODELETE"]}))});
    let contender =
        |lease: i64, value: &str| json!({"name": name, "lease": lease, "value": bytes(value)});
    assert_eq!(
        pair.call(&LOCK, contender(0xc3, "")).await?["message"],
        "etcdserver: requested lease not found"
    );
    let held = pair.call(&LOCK, contender(0xa1, "")).await?;
    pair.call(&LOCK, contender(0xa1, "")).await?;
    let mut watch = pair.open(&WATCH, &queued, false).await?;
    pair.reply(&mut watch, &queued).await?;
    let mut waiting = pair.open(&LOCK, &contender(0xb2, ""), true).await?;
    pair.reply(&mut watch, &queued).await?;
    pair.call(&UNLOCK, json!({"key": held["key"]})).await?;
    assert_eq!(pair.reply(&mut waiting, &name).await?["key"], bytes("job/b2"));
    pair.call(&DELETE, all.clone()).await?;
    pair.call(&UNLOCK, json!({})).await?;

    assert_eq!(pair.call(&LEADER, json!({"name": name})).await?["message"], "election: no leader");
    pair.call(&PROCLAIM, json!({})).await?;
    pair.call(&RESIGN, json!({})).await?;
    let first = pair.call(&CAMPAIGN, contender(0xa1, "one")).await?["leader"].clone();
    pair.reply(&mut watch, &queued).await?;
    let mut observed = pair.open(&OBSERVE, &json!({"name": name}), true).await?;
    assert_eq!(pair.reply(&mut observed, &name).await?["kv"]["value"], bytes("one"));
    let mut waiting = pair.open(&CAMPAIGN, &contender(0xb2, "two"), true).await?;
    pair.reply(&mut watch, &queued).await?;
    pair.call(&PROCLAIM, json!({"leader": first, "value": bytes("again")})).await?;
    assert_eq!(pair.reply(&mut observed, &name).await?["kv"]["value"], bytes("again"));
    pair.call(&RESIGN, json!({"leader": first})).await?;
    pair.reply(&mut waiting, &name).await?;
    assert_eq!(pair.reply(&mut observed, &name).await?["kv"]["value"], bytes("two"));
    assert_eq!(
        pair.call(&PROCLAIM, json!({"leader": first})).await?["message"],
        "election: not leader"
    );
    pair.call(&LEADER, json!({"name": name})).await?;
    pair.call(&RANGE, all).await?;
    for id in [0xa1, 0xb2] {
        pair.call(&REVOKE, json!({"ID": id})).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_tenant_answers_as_a_private_etcd_does() -> Result<()> {
    let gated = Gated::start().await?;
    gated.hub.wait_condition("FullLimits", "True").await?;
    let (_, neighbour) = gated.app("neighbour", json!({})).await?;
    let busy = async {
        let mut client = neighbour.connect().await?;
        for round in 1..20_000 {
            let id = round % 3 + 1;
            let _ = client.lease_revoke(id).await;
            client
                .lease_grant(600, Some(etcd_client::LeaseGrantOptions::new().with_id(id)))
                .await?;
            let put = client
                .put("a", "theirs", Some(etcd_client::PutOptions::new().with_lease(id)))
                .await?;
            client.compact(put.header().context("no header")?.revision(), None).await?;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        anyhow::bail!("the comparison takes too long")
    };
    let compare = async {
        let first_seed = std::env::var("TEST_SEED").map_or(Ok(1), |seed| seed.parse())?;
        for (seed, is_json) in [(first_seed, false), (first_seed + 1, true)] {
            let private = Etcd::builder().auth_off().start().await?;
            let (_, tenant) = gated
                .app(&format!("app{seed}"), if is_json { json!({}) } else { tls_mode() })
                .await?;
            let mut pair = Pair([
                Side::connect(&private.root(), is_json).await?,
                Side::connect(&tenant, is_json).await?,
            ]);
            seeded_calls(&mut pair, seed, async |_| Ok(()))
                .await
                .with_context(|| format!("with the seed {seed}"))?;
            calls_at_the_limits(&mut pair).await?;
            locks_and_elections(&mut pair).await?;
        }
        Ok(())
    };
    tokio::select! { outcome = busy => outcome, outcome = compare => outcome }
}

#[tokio::test]
async fn it_does_so_while_it_is_moved_back_and_forth() -> Result<()> {
    let (shuttle, private) =
        tokio::try_join!(Shuttle::start(), Etcd::builder().auth_off().start())?;
    // So that the offset is below zero on one side.
    shuttle.target.raise(2000).await?;
    let tenant = shuttle.tenant("app", json!({})).await?;
    let (access, moves) = (tenant.access().await?, std::cell::Cell::new(0));
    let move_on = async {
        while moves.get() < 500 {
            shuttle.move_over(&tenant, json!({})).await?;
            moves.set(moves.get() + 1);
        }
        anyhow::bail!("the comparison takes too long")
    };
    let wait_for_move = async |number| {
        eventually("a move", async || (moves.get() >= number).then_some(()).context("not yet"))
            .await
    };
    let compare = async {
        let seed = std::env::var("TEST_SEED").map_or(Ok(3), |seed| seed.parse())?;
        let mut pair = Pair([
            Side::connect(&private.root(), false).await?,
            Side::connect(&access, false).await?,
        ]);
        seeded_calls(&mut pair, seed, async |round| wait_for_move(round / 2).await)
            .await
            .with_context(|| format!("with the seed {seed}"))?;
        // Again and again, so that cutovers fall into them.
        let first = moves.get();
        while moves.get() < first + 3 {
            locks_and_elections(&mut pair).await?;
        }
        while moves.get() < first + 6 {
            calls_at_the_limits(&mut pair).await?;
        }
        Ok(())
    };
    tokio::select! { outcome = move_on => outcome, outcome = compare => outcome }
}
