//! Clients use two replicas while those and etcd's members are killed and frozen, and while their
//! gate closes and opens. Porcupine checks what they saw.

mod relay;

use std::{
    cell::{Cell, RefCell},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use etcd_client::{Client, Compare, CompareOp, Txn, TxnOp, WatchOptions};
use futures::future::try_join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use testbed::{process, sandbox, sandbox::Folder, tools};
use tokio::time::{sleep, timeout};

use self::relay::Relay;
use crate::support::*;

const KEYS: usize = 4;
/// A call that the client has given up may still be applied, at any later time.
const NEVER: u64 = 1 << 60;
const CALL_LIMIT: Duration = Duration::from_secs(5);

/// A key, its value or an empty one for a delete, and the revision.
type Change = (String, String, i64);

struct Run<'a> {
    access: &'a Access,
    began: Instant,
    /// A call that takes longer has an unknown outcome.
    call_limit: Duration,
    /// By key. A change of the gate is in each.
    calls: RefCell<[Vec<Value>; KEYS]>,
    is_over: Cell<bool>,
}

impl Run<'_> {
    fn now(&self) -> u64 {
        self.began.elapsed().as_micros() as u64
    }

    async fn connect(&self, replica: usize) -> Option<Client> {
        let access = through(self.access, replica % 2);
        let client = timeout(CALL_LIMIT, access.connect_patiently()).await.ok()?.ok();
        sleep(Duration::from_millis(50)).await;
        client
    }

    async fn client(&self, seed: u64) -> Result<()> {
        let (mut random, mut connected, mut last_read) =
            (StdRng::seed_from_u64(seed), None, [const { String::new() }; KEYS]);
        for serial in 0.. {
            if self.is_over.get() {
                break;
            }
            let Some(client) = &mut connected else {
                connected = self.connect(random.random_range(0..2)).await;
                continue;
            };
            let (index, kind) = (
                random.random_range(0..KEYS),
                ["get", "get", "put", "swap", "swap"][random.random_range(0..5)],
            );
            let (key, expected) = (format!("k{index}"), last_read[index].clone());
            let mut value = if kind == "put" && random.random_ratio(1, 4) {
                String::new()
            } else {
                format!("{seed}/{serial}")
            };
            let start = self.now();
            let call = async {
                match kind {
                    "get" => {
                        value = client
                            .get(&*key, None)
                            .await?
                            .kvs()
                            .first()
                            .map_or("", |kv| kv.value_str().unwrap())
                            .to_owned()
                    }
                    "put" if value.is_empty() => drop(client.delete(&*key, None).await?),
                    "put" => drop(client.put(&*key, &*value, None).await?),
                    _ => {
                        let found = match expected.is_empty() {
                            true => Compare::version(&*key, CompareOp::Equal, 0),
                            false => Compare::value(&*key, CompareOp::Equal, &*expected),
                        };
                        // A write in Else has the gateway nest the transaction.
                        let otherwise =
                            Vec::from_iter((serial % 2 == 0).then(|| TxnOp::delete("none", None)));
                        let swap = Txn::new()
                            .when([found])
                            .and_then([TxnOp::put(&*key, &*value, None)])
                            .or_else(otherwise);
                        return Ok(if client.txn(swap).await?.succeeded() {
                            "done"
                        } else {
                            "missed"
                        });
                    }
                }
                Ok::<_, etcd_client::Error>("done")
            };
            let (outcome, end) = match timeout(self.call_limit, call).await {
                Ok(Ok(outcome)) => (outcome, self.now()),
                Ok(Err(error)) if error.to_string().contains("permission denied") => {
                    ("denied", self.now())
                }
                _ => ("unknown", NEVER),
            };
            if outcome == "unknown" {
                connected = None;
            } else if kind == "get" {
                last_read[index].clone_from(&value);
            }
            if kind != "get" || outcome == "done" {
                let call = json!({"Kind": kind, "Value": value, "Expected": expected, "Outcome": outcome, "Start": start, "End": end});
                self.calls.borrow_mut()[index].push(call);
            }
            sleep(Duration::from_millis(15)).await;
        }
        Ok(())
    }

    /// Resumes after each break as a real client does, until the key `last` is written.
    async fn watcher(&self, mut replica: usize) -> Result<Vec<Change>> {
        let (mut seen, mut deadline) = (Vec::<Change>::new(), None);
        while seen.last().is_none_or(|(key, ..)| key != "last") {
            if self.is_over.get() {
                let deadline = deadline.get_or_insert(Instant::now() + testbed::wait::PATIENCE);
                ensure!(Instant::now() < *deadline, "the watch does not get to the end");
            }
            replica += 1;
            let Some(mut client) = self.connect(replica).await else { continue };
            let next = seen.last().map_or(1, |(.., revision)| revision + 1);
            let _ = read_changes(&mut client, ("", next), &mut seen).await;
        }
        Ok(seen)
    }

    /// Does what a restore does to the gate.
    async fn set_gate(&self, etcd: &Etcd, key: &str, kind: &str) -> Result<()> {
        let mut gate: Value = serde_json::from_str(
            &eventually("the gate", async || etcd.root().get(key).await?.context("none")).await?,
        )?;
        gate["state"] = json!(if kind == "open" { "Open" } else { "Restoring" });
        let start = self.now();
        eventually("the gate's change", async || etcd.root().put(key, &gate.to_string()).await)
            .await?;
        let call = json!({"Kind": kind, "Start": start, "End": self.now()});
        self.calls.borrow_mut().iter_mut().for_each(|calls| calls.push(call.clone()));
        Ok(())
    }

    fn count(&self, outcome: &str) -> usize {
        self.calls
            .borrow()
            .iter()
            .flatten()
            .filter(|call| call["Kind"] != "get" && call["Outcome"] == outcome)
            .count()
    }

    async fn wait_for_more(&self, outcome: &str, more: usize) -> Result<()> {
        let wanted = self.count(outcome) + more;
        eventually(outcome, async || {
            (self.count(outcome) >= wanted).then_some(()).context("too few")
        })
        .await
    }

    /// Porcupine's verdict on each key.
    async fn check(&self) -> Result<Vec<String>> {
        let (folder, mut verdicts) = (Folder::new("histories")?, Vec::new());
        for calls in self.calls.take() {
            let mut command = sandbox::command(tools::program("linearizable")?)?;
            command.arg(folder.write("history.json", json!(calls).to_string())?);
            verdicts.push(process::run(command).await?.trim().to_owned());
        }
        Ok(verdicts)
    }
}

/// Reads until the key `last`, or until the watch breaks or falls silent.
async fn read_changes(
    client: &mut Client,
    (prefix, start): (&str, i64),
    seen: &mut Vec<Change>,
) -> Result<()> {
    let options = WatchOptions::new().with_prefix().with_start_revision(start);
    let mut watch = timeout(CALL_LIMIT, client.watch(prefix, Some(options))).await??;
    while seen.last().is_none_or(|(key, ..)| key != "last") {
        let response = timeout(CALL_LIMIT * 2, watch.message()).await??.context("it has ended")?;
        for kv in response.events().iter().filter_map(|event| event.kv()) {
            seen.push((
                kv.key_str()?[prefix.len()..].to_owned(),
                kv.value_str()?.to_owned(),
                kv.mod_revision(),
            ));
        }
    }
    Ok(())
}

#[tokio::test]
async fn histories_are_linearizable_under_faults_unless_the_guard_is_broken() -> Result<()> {
    let (scene, etcd) =
        tokio::try_join!(Scene::start(), roomy_etcd().members(3).clients(Clients::Plain).start())?;
    let breaks_guards = Arc::new(AtomicBool::new(false));
    let relays =
        try_join_all(etcd.members.iter().map(|member| Relay::to(&member.endpoint, &breaks_guards)))
            .await?;
    let hub = scene
        .apply_cluster(
            "hub",
            &etcd.root().at(relays.iter().map(|it| it.endpoint.clone())),
            json!({}),
        )
        .await?;
    hub.ready().await?;
    let gateway = scene.gateway_for(&hub).await?;
    let (sound, broken) = (
        scene.tenant(&hub, "sound", tls_mode()).await?,
        scene.tenant(&hub, "broken", tls_mode()).await?,
    );
    scene.operator.kill();

    for (tenant, is_broken) in [(sound, false), (broken, true)] {
        breaks_guards.store(is_broken, Ordering::SeqCst);
        let (access, gate) =
            (tenant.access().await?, format!("_etcdetcetc/gw/meta/gates/{}", tenant.identity()));
        let run = Run {
            access: &access,
            began: Instant::now(),
            call_limit: CALL_LIMIT,
            calls: RefCell::default(),
            is_over: Cell::new(false),
        };
        let faults = async {
            for round in 0..if is_broken { 4 } else { 8 } {
                run.wait_for_more("done", 30).await?;
                run.set_gate(&etcd, &gate, "close").await?;
                run.wait_for_more("denied", 10).await?;
                run.set_gate(&etcd, &gate, "open").await?;
                if is_broken {
                    continue;
                }
                let process = match round % 4 {
                    0 => &gateway.replicas[round / 4].process,
                    1 => {
                        &etcd.members[eventually("a leader", async || etcd.leader().await).await?]
                            .process
                    }
                    2 => &gateway.replicas[1 - round / 4].process,
                    _ => &etcd.members[round / 4].process,
                };
                // Long enough for an election, and for a replica to give a member up.
                let outage = sleep(Duration::from_millis(2800));
                if (round + round / 4) % 2 == 0 {
                    process.kill();
                    outage.await;
                    process.restart()?;
                } else {
                    process.signal("STOP")?;
                    outage.await;
                    process.signal("CONT")?;
                }
            }
            run.wait_for_more("done", 30).await?;
            run.is_over.set(true);
            Ok(())
        };
        let clients = async {
            try_join_all((0..6).map(|seed| run.client(seed))).await?;
            eventually("the last write", async || access.put("last", "1").await).await
        };
        let ((), (), watched) = tokio::try_join!(
            faults,
            clients,
            try_join_all([0, 1].map(|replica| run.watcher(replica)))
        )?;

        let (mut stored, data) = (Vec::new(), tenant.area(&etcd).await? + "k/");
        read_changes(&mut etcd.root().connect().await?, (&data, 1), &mut stored).await?;
        assert!(
            stored.len() > 100 && watched.iter().all(|seen| *seen == stored),
            "a watch has missed or repeated a change"
        );
        println!(
            "{} writes are done, and {} have no known outcome",
            run.count("done"),
            run.count("unknown")
        );
        let verdicts = run.check().await?;
        match is_broken {
            false => assert_eq!(verdicts, ["Ok"; KEYS]),
            true => assert!(verdicts.contains(&"Illegal".to_owned()), "{verdicts:?}"),
        }
    }
    Ok(())
}

#[tokio::test]
async fn they_are_while_the_tenant_is_moved_and_the_replicas_hear_of_it_late() -> Result<()> {
    let plain = roomy_etcd().clients(Clients::Plain);
    let shuttle = Shuttle::between([plain.clone(), plain]).await?;
    let mut relays = Vec::new();
    for side in [&shuttle.source, &shuttle.target] {
        relays.push(Relay::to(&side.etcd.members[0].endpoint, &Arc::default()).await?);
        side.cluster
            .patch_spec(json!({"endpoints": relays.last().map(|it| [&it.endpoint])}))
            .await?;
    }
    let config = shuttle.scene.kube.secret(&shuttle.scene.platform, "main-gateway");
    let has_relays = async || {
        let config = config.data().await?.remove("config.json").unwrap_or_default();
        ensure!(relays.iter().all(|relay| config.contains(&relay.endpoint)));
        ensure!(std::fs::read_to_string(shuttle.gateway.folder.file("config.json"))? == config);
        Ok(())
    };
    eventually("the relays to be configured", has_relays).await?;
    for replica in &shuttle.gateway.replicas {
        replica.process.restart()?;
        replica.ready().await?;
    }
    let tenant = shuttle.tenant("app", tls_mode()).await?;
    let access = tenant.access().await?;
    let run = Run {
        access: &access,
        began: Instant::now(),
        call_limit: 6 * CALL_LIMIT,
        calls: RefCell::default(),
        is_over: Cell::new(false),
    };
    let moves = async {
        for _ in 0..10 {
            run.wait_for_more("done", 30).await?;
            shuttle.move_over(&tenant, json!({})).await?;
        }
        run.wait_for_more("done", 30).await.map(|()| run.is_over.set(true))
    };
    let clients = async {
        try_join_all((0..6).map(|seed| run.client(seed))).await?;
        access.put("last", "1").await
    };
    let ((), (), watched) =
        tokio::try_join!(moves, clients, try_join_all([0, 1].map(|replica| run.watcher(replica))))?;
    // This one starts before all moves, and so reads the history of each etcd in turn.
    let late = run.watcher(0).await?;
    assert!(watched.iter().all(|seen| *seen == late), "a watch has missed or repeated a change");
    let calls = run.calls.borrow().concat();
    let written = calls
        .iter()
        .filter(|it| it["Kind"] != "get" && it["Outcome"] == "done" && it["Value"] != "");
    assert_eq!(written.count() + 1, late.iter().filter(|(_, value, _)| !value.is_empty()).count());
    assert_eq!(run.count("unknown") + run.count("denied"), 0);
    assert_eq!(run.check().await?, ["Ok"; KEYS]);
    Ok(())
}
