//! An administrator runs several replicas, of which one leads.

use std::time::Instant;

use testbed::{Faults, Proxy, operator::Builder};

use crate::support::*;

/// Replicas that share a Lease, and a cluster for them to serve.
struct Election {
    scene: Scene,
    hub: Cluster,
    lease: Object,
    duration: &'static str,
}

impl Election {
    async fn prepare(duration: &'static str) -> Result<Self> {
        let scene = Scene::start().await?;
        scene.operator.kill();
        // The chart's rights to the Lease, moved to a namespace of this test's own.
        for kind in ["Role", "RoleBinding"] {
            let original = scene.kube.object(
                "rbac.authorization.k8s.io/v1",
                kind,
                "etcdetcetc",
                "etcdetcetc-lease",
            );
            let metadata =
                json!({"metadata": {"namespace": scene.platform, "name": original.name}});
            scene.kube.apply(with_fields(original.get().await?, &metadata)).await?;
        }
        let ask = ["auth", "can-i", "create", "leases", "--namespace", &scene.platform];
        let ask = [&ask[..], &["--as=system:serviceaccount:etcdetcetc:etcdetcetc"]].concat();
        eventually("the role to apply", async || scene.kube.kubectl(&ask).await).await?;

        let hub = scene.apply_cluster("hub", &shared_etcd().await?.root(), json!({})).await?;
        let lease =
            scene.kube.object("coordination.k8s.io/v1", "Lease", &scene.platform, "etcdetcetc");
        Ok(Self { scene, hub, lease, duration })
    }

    /// Starts a replica, and waits until it is ready.
    async fn join(&self, name: &str, proxy: Option<&Proxy>) -> Result<(Operator, Listener)> {
        let builder = Operator::builder(shared_plane().await?)
            .namespace(&self.scene.platform)
            .namespace(&self.scene.team)
            .switch("--leader-elect")
            .set("--lease-namespace", &self.scene.platform)
            .set("--lease-duration", self.duration)
            .set("--pod-name", name);
        let replica = proxy.into_iter().fold(builder, Builder::through).start()?;
        self.scene.kube.show_log_on_failure(replica.process.log_path());
        let listener = Listener::of(&replica).await?;
        self.lease.explain(listener.wait_status("/readyz", 200).await).await?;
        Ok((replica, listener))
    }

    async fn held_by(&self, name: &str) -> Result<()> {
        self.lease.wait_field("/spec/holderIdentity", json!(name)).await
    }

    async fn serves(&self, tenant: &str) -> Result<()> {
        self.scene.tenant(&self.hub, tenant, json!({})).await?.ensure_works().await.map(drop)
    }
}

async fn wiretap() -> Result<(Faults, Proxy)> {
    let faults = Faults::new();
    let proxy = faults.before_api_server(&shared_plane().await?.api_server).await?;
    Ok((faults, proxy))
}

#[tokio::test]
async fn a_standby_is_ready_and_writes_nothing_until_the_leader_dies() -> Result<()> {
    let election = Election::prepare("9s").await?;
    let (leader, leaders_port) = election.join("first", None).await?;
    let (faults, proxy) = wiretap().await?;
    let (_standby, port) = election.join("second", Some(&proxy)).await?;
    election.serves("before").await?;
    let first_leads = async || {
        ensure!(election.lease.text("/spec/holderIdentity").await? == "first", "it changed hands");
        Ok(())
    };
    election.lease.throughout(Duration::from_secs(10), "renewals hold it", first_leads).await?;
    assert_eq!(faults.writes(), [""; 0]);
    assert_eq!(leaders_port.metrics().await?["leader"], 1.0);
    assert_eq!(port.metrics().await?["leader"], 0.0);

    proxy.cut();
    port.wait_status("/readyz", 503).await?;
    port.wait_status("/healthz", 200).await?;
    proxy.restore();

    leader.kill();
    election.held_by("second").await?;
    election.serves("after").await?;
    assert_eq!(port.metrics().await?["leader"], 1.0);
    Ok(())
}

#[tokio::test]
async fn a_leader_that_is_cut_off_stops_before_another_starts() -> Result<()> {
    let story = async |sever: fn(&Proxy)| {
        let election = Election::prepare("9s").await?;
        let (_, proxy) = wiretap().await?;
        let (leader, _) = election.join("first", Some(&proxy)).await?;
        let _standby = election.join("second", None).await?;
        election.serves("before").await?;

        sever(&proxy);
        election.held_by("second").await?;
        let status = leader.process.exit_status();
        ensure!(status.is_some_and(|it| it.code() == Some(1)), "{status:?}: {}", leader.log());
        ensure!(leader.log().contains("lost the Lease"), "{}", leader.log());
        election.serves("after").await
    };
    tokio::try_join!(story(Proxy::cut), story(Proxy::stall)).map(drop)
}

#[tokio::test]
async fn after_sigterm_the_standby_serves_a_new_tenant_within_five_seconds() -> Result<()> {
    // So long that only a hand-over can explain a change of leader.
    let election = Election::prepare("1h").await?;
    let (mut leader, _) = election.join("replica-0", None).await?;
    election.hub.ready().await?;
    // Other tests can starve one try of the processor.
    let mut times = Vec::new();
    for round in 1..=5 {
        let name = format!("replica-{round}");
        let (standby, _) = election.join(&name, None).await?;
        let start = Instant::now();
        assert!(leader.terminate().await?.success(), "{}", leader.log());
        let tenant = election.scene.tenant(&election.hub, &name, json!({})).await?;
        let took = start.elapsed();
        println!("from SIGTERM to a Ready tenant: {took:.2?}");
        tenant.ensure_works().await?;
        election.held_by(&name).await?;
        if took < Duration::from_secs(5) {
            return Ok(());
        }
        times.push(took);
        leader = standby;
    }
    anyhow::bail!("the hand-overs took {times:?}")
}

#[tokio::test]
async fn a_leader_outlasts_a_deleted_lease_and_stops_for_a_taken_one() -> Result<()> {
    let election = Election::prepare("9s").await?;
    let (leader, _) = election.join("first", None).await?;
    let standby = election.join("second", None).await?;
    election.lease.delete().await?;
    election.held_by("first").await?;
    election.serves("app").await?;

    drop(standby);
    election.lease.patch_spec(json!({"holderIdentity": "usurper"})).await?;
    assert!(!leader.process.exited().await?.success());
    assert_eq!(election.lease.text("/spec/holderIdentity").await?, "usurper");
    Ok(())
}

#[tokio::test]
async fn a_replica_waits_out_a_refusal_and_ignores_times_that_it_cannot_read() -> Result<()> {
    let election = Election::prepare("9s").await?;
    let (faults, proxy) = wiretap().await?;
    let refused = async |part: &str, count: usize| {
        faults.reset();
        faults.reject(part, 403);
        let tried = async || (faults.calls(part) >= count).then_some(()).context("too few");
        eventually("the operator to try again", tried).await
    };
    let refusals = async {
        refused("/", 2).await?;
        refused("/leases", 2).await?;
        faults.reset();
        Ok(())
    };
    let ((), (leader, _)) = tokio::try_join!(refusals, election.join("first", Some(&proxy)))?;
    let (standby, _) = election.join("second", Some(&proxy)).await?;
    refused("/leases", 3).await?;
    faults.reset();
    assert!(leader.is_running() && standby.is_running(), "{}", leader.log());

    leader.kill();
    let never = "9999-12-31T23:59:59.000000Z";
    let vacant =
        json!({"spec": {"holderIdentity": null, "acquireTime": never, "renewTime": never}});
    let patch =
        ["patch", "lease", "etcdetcetc", "-n", &election.scene.platform, "--type=merge", "-p"];
    election.scene.kube.kubectl(&[&patch[..], &[&vacant.to_string()]].concat()).await?;
    election.held_by("second").await?;
    election.serves("app").await
}

#[tokio::test]
async fn a_lease_that_it_may_not_use_is_named() -> Result<()> {
    let scene = Scene::with(|it| {
        it.switch("--leader-elect")
            .set("--lease-namespace", "default")
            .set("--lease-duration", "1s")
    })
    .await?;
    assert!(!scene.operator.process.exited().await?.success());
    assert!(scene.operator.log().contains("--lease-namespace"), "{}", scene.operator.log());
    Ok(())
}
