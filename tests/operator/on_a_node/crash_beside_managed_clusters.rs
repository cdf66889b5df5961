//! The crash sweep for managed clusters. Pods are too slow for one run per write, so in one run
//! the operator dies after every write, before it has seen the reply.

use std::{
    io::Read,
    net::{Ipv4Addr, TcpStream},
    time::Instant,
};

use testbed::{Faults, wait::with_patience};

use crate::support::*;

const MOST_CRASHES: usize = 1500;
const IMAGE: &str = "localhost/mortal-etcdetcetc";
const KILL_PORT: u16 = 9999;

/// Kills the operator at each call to [`KILL_PORT`], and starts it again.
///
/// The kubelet would take seconds for that, and so would waiting for the Lease.
fn supervisor() -> String {
    format!(
        r#"trap exit TERM
        for flag; do shift; [ "$flag" = --leader-elect ] || set -- "$@" "$flag"; done
        for life in $(busybox seq {MOST_CRASHES}); do
          etcdetcetc "$@" &
          busybox nc -l -p {KILL_PORT} -e busybox kill -9 $! &
          wait
        done"#
    )
}

/// Returns once the signal has been sent.
fn kill(pod: Ipv4Addr) {
    let call = |_| {
        let connected =
            TcpStream::connect_timeout(&(pod, KILL_PORT).into(), Duration::from_secs(5));
        connected.inspect_err(|_| std::thread::sleep(Duration::from_millis(20))).ok()
    };
    let mut socket = (0..500).find_map(call).expect("the supervisor listens");
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    socket.read_to_end(&mut Vec::new()).expect("the supervisor hangs up");
}

/// The operator in the chart's pod, which reaches the API server through the fault proxy.
struct Mortal {
    scene: Scene<Release>,
    faults: Faults,
    pod: Ipv4Addr,
}

/// The writes that are no longer struck, since every start would make them again.
fn repeated_at_each_start(crashes: &[String]) -> Vec<String> {
    match crashes {
        // A start begins a rotation's grace period again, and shows its new end in the tenant's status.
        [.., before, last] if before == last && last.contains("/etcdtenants/") => {
            vec![last.clone()]
        }
        // Turning auth on starts over, so each of its calls is struck only once.
        _ => crashes.iter().rev().take_while(|write| write.contains(".Auth/")).cloned().collect(),
    }
}

/// Runs `story`, and checks that crashes came after each kind of write in `struck`.
async fn with_crashes(
    node: &Node,
    struck: &[&str],
    story: impl AsyncFnOnce(&Mortal) -> Result<()>,
) -> Result<()> {
    node.load_wrapped_operator(IMAGE, &supervisor()).await?;
    // Every start lists each kind in each namespace.
    let unique = Namespaces::unique();
    let values = json!({"image": {"repository": IMAGE}, "namespaces": [unique.platform]});
    let namespaces = Namespaces { team: unique.platform.clone(), ..unique };
    let scene = Scene::installed_in(node, namespaces, values).await?;
    let (pod, port) = (address_of(&scene.operator.pods().await?[0]).await?, Port::reserve()?);
    let mortal = Mortal { scene, faults: Faults::new(), pod };
    let _diversion = node.divert(pod, 443, &port)?;
    let _proxy = mortal.faults.before_api_service(node, port).await?;
    kill(pod);

    let (mut crashes, mut last_crash) = (Vec::<String>::new(), Instant::now());
    let crash = async {
        while crashes.len() < MOST_CRASHES {
            let spared = repeated_at_each_start(&crashes);
            // A refused change is no write, and the operator must live to ask the next member.
            let is_due = move |writes: &[String]| {
                writes.last().is_some_and(|it| !spared.contains(it) && !it.contains("(refused"))
            };
            mortal.faults.arm_with(is_due, move || kill(pod));
            while mortal.faults.struck().is_none() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            crashes.extend(mortal.faults.struck());
            last_crash = Instant::now();
        }
        anyhow::bail!("the writes never end")
    };
    let outcome = tokio::select! {
        // Each write costs a restart, so any wait may be as long as one for pods.
        outcome = with_patience(MANAGED_PATIENCE, story(&mortal)) => outcome,
        outcome = crash => outcome,
    };
    let account = format!(
        "{} crashes, the last after {:?}; in the {:.0?} since, the last write was {:?}",
        crashes.len(),
        crashes.rchunks(3).next().unwrap_or_default(),
        last_crash.elapsed(),
        mortal.faults.writes().last(),
    );
    println!("{account}");
    outcome.context(account)?;
    for kind in struck {
        let (method, resource) = kind.split_once(' ').context("no method")?;
        let is_of_kind = |write: &String| write.starts_with(method) && write.contains(resource);
        ensure!(crashes.iter().any(is_of_kind), "no crash came after {kind}");
    }
    Ok(())
}

async fn ensure_no_orphan(hub: &Managed, kept_claims: usize) -> Result<()> {
    hub.settled().await?;
    hub.eventually("no spare claim", async || {
        let members = hub.parts("EtcdMember").await?.len();
        ensure!(hub.parts("PersistentVolumeClaim").await?.len() == members + kept_claims);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn starting_updating_healing_scaling_and_deleting_survive_a_crash_after_every_write()
-> Result<()> {
    on_node(async |node| {
        let in_kubernetes = ["POST statefulsets", "DELETE pods", "DELETE persistentvolumeclaims"];
        let in_auth = ["POST UserAdd", "POST RoleAdd", "POST UserGrantRole", "POST AuthEnable"];
        let in_members =
            ["POST MemberAdd", "POST MemberPromote", "POST MemberRemove", "POST MoveLeader"];
        let struck = [&in_kubernetes[..], &in_auth, &in_members].concat();
        with_crashes(node, &struck, async |Mortal { scene, faults, pod }| {
            let port = Port::reserve()?;
            let _diversion = node.divert(*pod, 2379, &port)?;
            let hub = scene.apply_managed("hub", json!({"deletionPolicy": "Delete"})).await?;

            let names =
                Profile::nameless().host(&scene.host("hub-client")).host(&scene.host("*.hub-peer"));
            let _proxy =
                faults.before_managed_etcd(node, port, &hub.authority().await?, names).await?;
            ensure_no_orphan(&hub, 0).await?;
            let app = scene.tenant(&hub, "app", tls_mode()).await?;
            let ticker = Ticker::start(&app).await?;
            hub.edit(json!({"pod": {"annotations": {"round": "2"}}})).await?;
            ensure_no_orphan(&hub, 0).await?;
            let wiped = hub.members().await?.remove(0);
            hub.wipe(node, &wiped).await?;
            hub.settled_without(&wiped).await?;
            hub.scale(1).await?;
            ensure_no_orphan(&hub, 0).await?;
            let last = hub.members().await?.remove(0);
            hub.claim(&last).delete().await?;
            hub.settled_without(&last).await?;
            ensure_no_orphan(&hub, 0).await?;
            ticker.finish_unhindered().await?;

            app.delete().await?;
            hub.delete().await?;
            hub.gone().await?;
            hub.ensure_nothing_is_left().await
        })
        .await
    })
    .await
}

#[tokio::test]
async fn restoring_recovering_growing_and_rotating_survive_a_crash_after_every_write() -> Result<()>
{
    on_node(async |node| {
        with_crashes(
            node,
            &["POST pods", "PUT secrets", "DELETE statefulsets"],
            async |Mortal { scene, .. }| {
                let old = scene.managed("old", json!({"replicas": 1})).await?;
                old.root().await?.put("precious", "saved").await?;
                let snapshot = json!({"claimName": old.members().await?[0]});
                old.pause().await?;
                let spec = json!({"replicas": 2, "bootstrap": {"snapshot": snapshot}});
                let hub = scene.managed("hub", spec).await?;
                assert_eq!(hub.root().await?.get("precious").await?.as_deref(), Some("saved"));
                let app = scene.tenant(&hub, "app", tls_mode()).await?;
                let (ticker, members) = (Ticker::start(&app).await?, hub.members().await?);

                let partition = node.partition(&[address_of(&hub.pod(&members[0])).await?], &[])?;
                hub.not_ready("NoQuorum").await?;
                let token = hub.text("/status/managed/recoveryToken").await?;
                hub.scale(1).await?;
                hub.annotate(RECOVER_FROM, &format!("{}/{token}", members[1])).await?;
                hub.pod(&members[0]).gone().await?;
                drop(partition);
                ensure_no_orphan(&hub, 2).await?;
                // Its writes change the status, and each crash starts a stage's grace over.
                ticker.finish().await?;

                // A single member is replaced at each stage, so this also covers replacing.
                assert_eq!(hub.field("/status/managed/recoveries").await?, 1);
                let rebuilt = hub.members().await?.remove(0);
                let before = app.works().await?.ca.context("no CA")?;
                hub.edit(json!({"storage": {"size": "15Gi"}})).await?;
                let grown = "/spec/resources/requests/storage";
                hub.claim(&rebuilt).wait_field(grown, json!("15Gi")).await?;
                hub.annotate(ROTATE, "1").await?;
                hub.in_time("the old CA to go", async || {
                    ensure!(app.access().await?.ca.is_some_and(|ca| !ca.contains(before.trim())));
                    hub.ensure_settled().await
                })
                .await?;
                ensure_no_orphan(&hub, 2).await?;
                let options = &hub.parts("EtcdMember").await?[0]["spec"]["template"]["options"];
                ensure!(options["quota-backend-bytes"] == *(6u64 << 30).to_string(), "{options}");
                ensure!(
                    !app.works().await?.list(&app.prefix()).await?.is_empty(),
                    "the keys are lost"
                );
                Ok(())
            },
        )
        .await
    })
    .await
}
