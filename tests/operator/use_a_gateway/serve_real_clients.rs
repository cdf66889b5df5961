//! Real clients, with no flag that an etcd of their own would not need.

use std::collections::BTreeMap;

use testbed::{
    ApiServer,
    kube::config_map,
    patroni::{Patroni, PatroniRelease},
    process, sandbox,
    sandbox::Folder,
    tools,
};

use crate::{serve_real_clients::ensure_lists_come_from_the_cache, support::*};

#[tokio::test]
async fn etcdctl_and_patroni_need_only_a_password_on_each_etcd_release() -> Result<()> {
    let releases = [
        (Version::Early3_5, Clients::Plain, None),
        // It lets only root call Status, and its tokens end at every change of a user.
        (Version::V3_5, Clients::Tls, Some(PatroniRelease::System)),
        (Version::V3_7, Clients::MutualTls, Some(PatroniRelease::Newest)),
    ];
    for (version, clients, patroni) in releases {
        let etcd = Etcd::builder().version(version).clients(clients);
        let etcd = if version == Version::V3_5 { etcd.jwt("2s") } else { etcd };
        let gated = Gated::with(etcd, json!({}), |it| it).await?;
        assert!(
            gated.hub.wait_condition("FullLimits", "False").await?.says(&["--max-txn-ops=131"])
        );
        let (tenant, access) = gated.app("app", json!({})).await?;
        assert_eq!(keys(&tenant.secret().data().await?), ["ca.crt", "password", "username"]);
        let mut watch = access.connect().await?.watch("first", None).await?;
        watch.message().await?;

        let ctl =
            async |line: &str| access.etcdctl(version, &Vec::from_iter(line.split(' '))).await;
        ctl("put greeting hello").await?;
        assert_eq!(ctl("get  --prefix").await?, "greeting\nhello\n");
        assert!(ctl("member list").await?.contains(&access.endpoints[0]));
        assert!(ctl("endpoint status").await?.contains(&version.number()?));
        ctl("endpoint health").await?;
        assert_eq!(ctl("lock job /bin/echo held").await?, "held\n");
        ensure_says(ctl("user list").await, "permission denied")?;
        if let Some(release) = patroni {
            let patroni = Patroni::start(release, &access, "/service/", "orders", "node-1").await?;
            let leader =
                async || access.get("/service/orders/leader").await?.context("there is no leader");
            assert_eq!(patroni.process.wait_until("Patroni to lead", leader).await?, "node-1");
        }

        // The stream is older than etcd's tokens by now.
        gated.etcd.ctl(&["role", "add", "other"]).await?;
        watch.watch("second", None).await?;
        assert!(!watch.message().await?.context("the stream has ended")?.canceled());
        for key in ["first", "second"] {
            access.put(key, "").await?;
            assert_eq!(
                watch.message().await?.context("it has ended")?.events()[0]
                    .kv()
                    .unwrap()
                    .key_str()?,
                key
            );
        }
    }
    Ok(())
}

#[tokio::test]
async fn two_kube_apiservers_use_registry_compact_alone_and_live_through_a_rotation() -> Result<()>
{
    // The new certificate has to be published and installed within the grace, on a loaded machine.
    let gated =
        Gated::with(roomy_etcd(), json!({}), |it| it.set("--rotation-grace", "12s")).await?;
    let ((first, old), (_, other)) =
        (gated.app("first", tls_mode()).await?, gated.app("second", tls_mode()).await?);
    let (server, neighbour) = tokio::try_join!(
        ApiServer::start_plain(&old, Some("1s")),
        ApiServer::start_plain(&other, None)
    )?;
    let (kube, theirs) = (server.admin().await?, neighbour.admin().await?);
    let early = gated.etcd.revision().await?;
    let stored = kube.apply(config_map("default", "stored", &data([]))).await?;
    assert!(old.get("/registry/configmaps/default/stored").await?.is_some());
    assert!(!theirs.config_map("default", "stored").exists().await?);
    eventually("cached lists", async || ensure_lists_come_from_the_cache(&kube).await).await?;
    let read_early = async |access: &Access| {
        access.etcdctl(Version::DEFAULT, &["get", "a", &format!("--rev={early}")]).await
    };
    eventually("its own compaction", async || {
        ensure_says(read_early(&old).await, "has been compacted")
    })
    .await?;
    read_early(&other).await?;

    first.annotate(ROTATE, "1").await?;
    let new = first.works_without(&old).await?;
    server.replace_etcd_identity(new.identity.as_ref().context("no certificate")?)?;
    let mut round = 0;
    first
        .eventually("the old certificate to be refused", async || {
            round += 1;
            stored.set_key("round", &round.to_string()).await.expect("a write in the grace period");
            ensure_says(old.get("a").await, "permission denied")
        })
        .await?;
    stored.set_key("round", "last").await?;
    eventually("cached lists", async || ensure_lists_come_from_the_cache(&kube).await).await?;
    assert_eq!(server.process.exit_status(), None);
    Ok(())
}

/// doc/reference/gateway.md gives the reason for each.
const STORAGE_TESTS_THAT_DIFFER: [&str; 8] = [
    "TestCompactConflict",
    "TestGetListStreamMultiChunk",
    "TestList",
    "TestTooLargeResourceVersionErrorForWatchList",
    "TestWatchChanSync",
    "TestWatchChanSyncStreamCompactionError",
    "TestWatchChanSyncStreamMatchesPaginated",
    "TestWatchChanSyncStreamMetrics",
];
/// With their subtests, so that another of those cannot fail unseen.
const DIFFERENCES: usize = 26;

/// How each test and subtest has ended.
async fn run_storage_tests(tenants: Option<&str>) -> Result<(BTreeMap<String, String>, String)> {
    let folder = Folder::new("storage-tests")?;
    let mut command = sandbox::command(tools::program("storage-tests")?)?;
    command.args(["-test.v", "-test.timeout=15m"]).current_dir(folder.path());
    command.env_clear().env("TMPDIR", folder.path()).envs(tenants.map(|path| ("TENANTS", path)));
    let run = process::Process::spawn(command, folder.file("log"))?;
    let has_ended = async || run.exit_status().context("they still run");
    testbed::wait::within(Duration::from_secs(900), "the storage tests", has_ended).await?;
    let outcome = |line: &str| {
        let (outcome, rest) = line.trim().strip_prefix("--- ")?.split_once(": ")?;
        Some((rest.split(' ').next()?.to_owned(), outcome.to_owned()))
    };
    Ok((run.log().lines().filter_map(outcome).collect(), run.log()))
}

#[tokio::test]
async fn the_storage_tests_of_kubernetes_end_as_on_a_plain_etcd() -> Result<()> {
    const TENANTS: usize = 120;
    let etcd = roomy_etcd().flag("--watch-progress-notify-interval=1s");
    let gated = Gated::with(etcd, json!({}), |it| it.without_timers()).await?;
    let (mut applied, mut tenants) = (Vec::new(), Vec::new());
    for number in 0..TENANTS {
        applied.push(gated.apply_tenant(&gated.hub, &format!("t{number}"), tls_mode()).await?);
    }
    for tenant in applied {
        tenant.ready().await?;
        let Access { endpoints, ca, identity, .. } = tenant.access().await?;
        let identity = identity.context("no certificate")?;
        tenants.push(
            json!({"Endpoints": endpoints, "CA": ca, "Cert": identity.cert, "Key": identity.key}),
        );
    }
    let file = gated.gateway.folder.write("tenants.json", json!(tenants).to_string())?;
    let ((control, control_log), (outcomes, log)) =
        tokio::try_join!(run_storage_tests(None), run_storage_tests(Some(&file)))?;
    let passed = control.values().filter(|it| *it == "PASS").count();
    ensure!(
        passed > 500 && !control.values().any(|it| it == "FAIL"),
        "on a plain etcd:\n{control_log}"
    );
    let differ =
        Vec::from_iter(control.keys().filter(|name| outcomes.get(*name) != control.get(*name)));
    let whole_tests = differ.iter().filter(|name| !name.contains('/'));
    let is_as_listed = whole_tests.map(|name| name.as_str()).eq(STORAGE_TESTS_THAT_DIFFER)
        && differ.len() == DIFFERENCES;
    let complaints = Vec::from_iter(
        log.lines().filter(|line| line.starts_with("    ") && line.contains(".go:")),
    );
    ensure!(is_as_listed, "these differ: {differ:#?}\n{}", complaints.join("\n"));
    let page = include_str!("../../../doc/reference/gateway.md");
    ensure!(STORAGE_TESTS_THAT_DIFFER.iter().all(|name| page.contains(&format!("`{name}`"))));
    Ok(())
}

#[tokio::test]
async fn a_control_plane_is_moved_under_load_and_notices_nothing() -> Result<()> {
    let shuttle = Shuttle::between([
        roomy_etcd().version(Version::V3_5),
        roomy_etcd().version(Version::V3_7),
    ])
    .await?;
    let tenant = shuttle.tenant("guest", tls_mode()).await?;
    let guest = testbed::kube::Guest::start(&tenant.access().await?).await?;
    guest.kube.apply(config_map("default", "stored", &data([]))).await?;
    let there_and_back = async {
        for _ in 0..3 {
            shuttle.move_over(&tenant, json!({"deleteSourceAfter": "0s"})).await?;
        }
        Ok(())
    };
    guest.undisturbed_by(there_and_back).await?;
    eventually("cached lists", async || ensure_lists_come_from_the_cache(&guest.kube).await).await
}
