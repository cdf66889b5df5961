//! An administrator watches the operator: probes, metrics, logs, alerts and the dashboard.

use std::collections::BTreeSet;

use testbed::{
    Faults,
    chart::in_checkout,
    process::{self, Process},
    sandbox::{self, Folder},
    tools,
};

use crate::support::*;

const ALERTS: &str = include_str!("../../charts/etcdetcetc/files/alerts.yaml");
const DASHBOARD: &str = include_str!("../../charts/etcdetcetc/files/dashboard.json");

fn series(metric: &str, object: &Object, more_labels: &str) -> String {
    format!(r#"{metric}{{namespace="{}",name="{}"{more_labels}}}"#, object.namespace, object.name)
}

/// A cluster with a quota, a TLS tenant with a key, and a cluster that fails.
async fn populate(scene: &Scene, etcd: &Etcd) -> Result<(Cluster, Tenant, Cluster)> {
    let hub = scene.issuing_hub(etcd).await?;
    hub.patch_spec(json!({"tenantQuota": {"bytes": "1Mi"}})).await?;
    let tenant = scene.tenant(&hub, "app", tls_mode()).await?;
    tenant.works().await?.put(&tenant.key("k"), "value").await?;
    let no_secret = json!({"authSecretRef": {"name": "missing"}});
    let broken = scene.apply_cluster("broken", &etcd.root(), no_secret).await?;
    broken.not_ready("SecretNotFound").await?;
    Ok((hub, tenant, broken))
}

/// Backs `hub` up to `folder`, and counts what a restore of one key would change.
async fn back_up(
    scene: &Scene,
    folder: &Folder,
    hub: &Cluster,
    tenant: &Tenant,
) -> Result<(Object, Object)> {
    let store = scene.apply_store(&Vault::folder(&folder.path().join("vault"))).await?;
    hub.patch_spec(backup_spec(json!({}))).await?;
    hub.wait_condition("BackedUp", "True").await?;
    let access = tenant.access().await?;
    let put = access.call(async |client| client.put(tenant.key("k"), "other", None).await).await?;
    let revision = put.header().context("no header")?.revision();
    access.put(&tenant.key("k"), "value").await?;
    let dry_run = json!({"revision": revision, "dryRun": true});
    Ok((store, tenant.apply_restore("count", dry_run).await?))
}

async fn promtool(args: &[&str]) -> Result<String> {
    let mut command = sandbox::command(tools::program("promtool")?)?;
    command.env_clear().args(args);
    process::run(command).await
}

/// The names of our metrics that `text` holds.
fn metrics_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    words.filter(|word| word.starts_with("etcdetcetc_")).collect()
}

#[tokio::test]
async fn it_is_live_at_once_and_ready_once_it_has_listed() -> Result<()> {
    let faults = Faults::new();
    let proxy = faults.before_api_server(&shared_plane().await?.api_server).await?;
    faults.refuse("/configmaps");
    let scene = Scene::with(|operator| operator.through(&proxy)).await?;
    let listener = Listener::of(&scene.operator).await?;
    listener.wait_status("/healthz", 200).await?;
    let retried = async || (faults.calls("/configmaps") > 3).then_some(()).context("not yet");
    eventually("it to try again", retried).await?;
    assert_eq!(http_get(&listener.0, "/readyz").await?.0, 503);
    listener.wait_metric(r#"watch_errors_total{kind="ConfigMap"}"#, |count| count > 3.0).await?;
    let no_secret = json!({"authSecretRef": {"name": "missing"}});
    let cluster = scene.apply_cluster("hub", &shared_etcd().await?.root(), no_secret).await?;
    cluster.not_ready("SecretNotFound").await?;
    assert_eq!(http_get(&listener.0, "/healthz").await?.0, 200);
    faults.reset();
    listener.wait_status("/readyz", 200).await
}

#[tokio::test]
async fn endless_conflicts_are_counted_and_only_refused_credentials_ask_for_a_restart() -> Result<()>
{
    let faults = Faults::new();
    let proxy = faults.before_api_server(&shared_plane().await?.api_server).await?;
    let scene = Scene::with(|operator| operator.through(&proxy)).await?;
    let listener = Listener::of(&scene.operator).await?;
    let hub = scene.hub(shared_etcd().await?).await?;
    let conflicting = r#"conflicting_objects{kind="EtcdTenant"}"#;

    faults.reject("/etcdtenants/contested", 409);
    let tenant = scene.apply_tenant(&hub, "contested", json!({})).await?;
    listener.wait_metric(conflicting, |count| count == 1.0).await?;
    let log = scene.operator.log();
    assert!(
        log.lines().any(|line| line.contains("conflicts") && line.contains("/contested")),
        "{log}"
    );
    assert_eq!(http_get(&listener.0, "/healthz").await?.0, 200);
    faults.reset();
    tenant.annotate("retry", "now").await?;
    listener.wait_metric(conflicting, |count| count == 0.0).await?;

    faults.reject("/", 401);
    proxy.cut();
    let closed = async || (proxy.connections() == 0).then_some(()).context("some are open");
    eventually("the watches to break", closed).await?;
    proxy.restore();
    listener.wait_status("/healthz", 503).await?;
    faults.reject("/", 403);
    listener.wait_status("/healthz", 200).await
}

#[tokio::test]
async fn metrics_follow_the_objects_and_go_with_them() -> Result<()> {
    let folder = Folder::new("backups")?;
    let scene = Scene::with(|operator| operator.set("--backup-dir", &folder.file(""))).await?;
    let etcd = Etcd::builder().clients(Clients::MutualTls).start().await?;
    let listener = Listener::of(&scene.operator).await?;
    let (hub, tenant, broken) = populate(&scene, &etcd).await?;
    let orphan = scene.apply_tenant(&broken, "orphan", json!({})).await?;
    let (store, restore) = back_up(&scene, &folder, &hub, &tenant).await?;

    let end = |summary: Summary| summary.not_after.unix_timestamp() as f64;
    let cluster_expiry = |certificate| {
        let label = format!(r#",certificate="{certificate}""#);
        series("cluster_certificate_expiry_timestamp_seconds", &hub, &label)
    };
    let on_hub = &format!(r#",cluster_namespace="{}",cluster_name="hub""#, hub.namespace);
    let nowhere = r#",cluster_namespace="",cluster_name="""#;
    let no_space = series("cluster_alarm", &hub, r#",alarm="NOSPACE""#);
    for (series, expected) in [
        (format!(r#"build_info{{version="{}"}}"#, env!("CARGO_PKG_VERSION")), 1.0),
        (series("cluster_ready", &hub, ""), 1.0),
        (series("cluster_ready", &broken, ""), 0.0),
        (series("cluster_members", &hub, ""), 1.0),
        (series("cluster_healthy_members", &hub, ""), 1.0),
        (series("cluster_tenants", &hub, ""), 1.0),
        (series("cluster_quota_bytes", &hub, ""), 2147483648.0),
        (no_space.clone(), 0.0),
        (cluster_expiry("admin"), end(certificate(&etcd.root())?)),
        (cluster_expiry("server_ca"), end(Summary::of(etcd.server_ca.root())?)),
        (cluster_expiry("tenant_ca"), end(Summary::of(etcd.client_ca.root())?)),
        (series("cluster_backup_configured", &hub, ""), 1.0),
        (series("cluster_backed_up", &hub, ""), 1.0),
        (series("cluster_backup_maintenance_failing", &hub, ""), 0.0),
        (series("cluster_backup_damaged", &hub, ""), 0.0),
        (series("backup_store_ready", &store, ""), 1.0),
        (series("restore_phase", &restore, r#",phase="Completed""#), 1.0),
        (series("restore_changed_keys", &restore, ""), 1.0),
        (r#"tenants{reason="Ready"}"#.into(), 1.0),
        (r#"tenants{reason="ClusterNotReady"}"#.into(), 1.0),
        (series("tenant_ready", &tenant, on_hub), 1.0),
        (series("tenant_ready", &orphan, nowhere), 0.0),
        (series("tenant_keys", &tenant, on_hub), 1.0),
        (series("tenant_usage_bytes", &tenant, on_hub), (tenant.key("k") + "value").len() as f64),
        (series("tenant_quota_bytes", &tenant, on_hub), 1048576.0),
        (
            series("tenant_certificate_expiry_timestamp_seconds", &tenant, on_hub),
            end(certificate(&tenant.access().await?)?),
        ),
    ] {
        listener.wait_metric(&series, |value| value == expected).await?;
    }
    for counted in [
        r#"reconciles_total{kind="EtcdTenant",outcome="done"}"#,
        r#"reconcile_errors_total{kind="EtcdCluster",reason="SecretNotFound"}"#,
        r#"reconcile_duration_seconds_sum{kind="EtcdTenant"}"#,
    ] {
        listener.wait_metric(counted, |value| value > 0.0).await?;
    }
    // Someone else may back up an etcd that the operator does not run.
    let configured = series("cluster_backup_configured", &broken, "");
    assert!(!listener.metrics().await?.contains_key(&configured));
    let age = series("cluster_backup_age_seconds", &hub, "");
    listener.wait_metric(&age, |seconds| seconds < 3.0).await?;
    // Each watch has a task, and the probes' own runtime only a few.
    listener.wait_metric("runtime_tasks", |count| count > 15.0).await?;
    etcd.root().put("large", &"x".repeat(1_000_000)).await?;
    for size in ["cluster_db_size_bytes", "cluster_db_used_bytes"] {
        listener.wait_metric(&series(size, &hub, ""), |bytes| (1e6..1e7).contains(&bytes)).await?;
    }

    let raise = async |client: &mut etcd_client::Client| {
        let member = client.member_list().await?.members()[0].id();
        let mut options = etcd_client::AlarmOptions::new();
        options.with_member(member);
        client
            .alarm(
                etcd_client::AlarmAction::Activate,
                etcd_client::AlarmType::Nospace,
                Some(options),
            )
            .await
    };
    etcd.root().call(raise).await?;
    listener.wait_metric(&no_space, |value| value == 1.0).await?;
    etcd.ctl(&["alarm", "disarm"]).await?;
    listener.wait_metric(&no_space, |value| value == 0.0).await?;
    etcd.stop();
    for metric in ["cluster_ready", "cluster_healthy_members"] {
        listener.wait_metric(&series(metric, &hub, ""), |value| value == 0.0).await?;
    }
    listener.wait_metric(&age, |seconds| seconds >= 3.0).await?;
    etcd.start().await?;

    for object in [&restore, &*tenant, &*orphan, &*hub, &*broken, &store] {
        object.delete().await?;
        object.gone().await?;
    }
    eventually("their series to go", async || {
        let mut metrics = listener.metrics().await?;
        metrics.retain(|series, count| {
            series.contains("namespace=") || (series.starts_with("tenants{") && *count > 0.0)
        });
        ensure!(metrics.is_empty(), "{metrics:#?}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_real_prometheus_answers_every_query_of_the_dashboard_and_the_alerts() -> Result<()> {
    let (folder, port) = (Folder::new("prometheus")?, Port::reserve()?);
    let scene = Scene::with(|operator| operator.set("--backup-dir", &folder.file(""))).await?;
    let listener = Listener::of(&scene.operator).await?;
    let etcd = Etcd::builder().clients(Clients::MutualTls).start().await?;
    let (hub, tenant, _) = populate(&scene, &etcd).await?;
    back_up(&scene, &folder, &hub, &tenant).await?;
    let gateway = scene.gateway_for(&hub).await?;
    hub.patch_spec(json!({"tenantLimits": {"requestsPerSecond": 1, "leases": 1}})).await?;
    let mut client = through(&scene.tenant(&hub, "gated", json!({})).await?.access().await?, 0)
        .connect()
        .await?;
    client.lease_grant(600, None).await?;
    ensure_says(client.lease_grant(600, None).await, "as many leases")?;

    let managed = json!({"managed": {"version": "3.6.18"}});
    scene
        .kube
        .apply(manifest("EtcdCluster", &scene.neighbour, "managed", managed, json!({})))
        .await?;
    migrate(&tenant, "in", &hub, &hub, json!({})).await?.ready().await?;
    let spec = json!({"clusterRef": hub.reference()});
    let drain = json!({"apiVersion": API_VERSION, "kind": "EtcdClusterDrain", "metadata": {"name": scene.platform}, "spec": spec});
    scene.kube.apply(drain).await?;
    scene
        .kube
        .apply(import_manifest(&tenant, "old", json!({"endpoints": etcd.endpoints()}), json!({})))
        .await?;

    let targets = [&listener.0, &gateway.replicas[0].metrics.0];
    let job = json!({"job_name": "operator", "static_configs": [{"targets": targets}]});
    let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]});
    let mut command = sandbox::command(tools::program("prometheus")?)?;
    command.args(["--config.file", &folder.write("config.json", config.to_string())?]);
    command.args(["--storage.tsdb.path", &folder.file("data")]);
    command.args(["--web.listen-address", &port.address().to_string()]);
    let prometheus = Process::spawn(command, folder.file("log"))?;

    let dashboard: Value = serde_json::from_str(DASHBOARD)?;
    let panels = dashboard["panels"].as_array().context("no panels")?;
    let shown = panels.iter().flat_map(|panel| panel["targets"].as_array()).flatten();
    let queries: Vec<_> = shown.filter_map(|target| target["expr"].as_str()).collect();
    assert!(queries.len() >= panels.len());
    // Only an etcd that went back in time has this series.
    let mut alerting = metrics_in(ALERTS);
    assert!(alerting.remove("etcdetcetc_cluster_rollback_timestamp_seconds"));
    for query in queries.into_iter().chain(metrics_in(DASHBOARD)).chain(alerting) {
        let query = query.replace("$namespace", ".*").replace("$__rate_interval", "1m");
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02X}")).collect();
        let answered = async || {
            let path = format!("/api/v1/query?query={encoded}");
            let (_, body) = http_get(&port.address().to_string(), &path).await?;
            ensure!(
                serde_json::from_str::<Value>(&body)?["data"]["result"][0].is_object(),
                "{body}"
            );
            Ok(())
        };
        prometheus.wait_until(&format!("data for {query}"), answered).await?;
    }

    let reference = std::fs::read_to_string(in_checkout("doc/reference/metrics.md"))?;
    let exposed =
        http_get(targets[0], "/metrics").await?.1 + &http_get(targets[1], "/metrics").await?.1;
    for family in exposed.lines().filter_map(|line| line.strip_prefix("# TYPE etcdetcetc_")) {
        let name = match family.split_once(' ').context("no type")? {
            (name, "counter") => format!("{name}_total"),
            (name, "info") => format!("{name}_info"),
            (name, _) => name.to_owned(),
        };
        assert!(reference.contains(&format!("`{name}`")), "metrics.md lacks {name}");
    }
    Ok(())
}

#[tokio::test]
async fn every_alert_fires_when_it_should() -> Result<()> {
    let path = in_checkout("dev/monitoring/alerts.test.yaml");
    promtool(&["test", "rules", &path.display().to_string()]).await?;
    let cases = std::fs::read_to_string(path)?;
    for (_, alert) in ALERTS.lines().filter_map(|line| line.split_once("- alert: ")) {
        assert!(cases.contains(&format!("- alertname: {alert}\n")), "no case fires {alert}");
    }
    Ok(())
}

#[tokio::test]
async fn json_logs_are_one_object_to_a_line() -> Result<()> {
    let scene = Scene::with(|operator| operator.env("ETCDETCETC_LOG_FORMAT", "json")).await?;
    let hub = scene.hub(shared_etcd().await?).await?;
    // The line is logged after the status is written, and before the Event is sent.
    scene.tenant(&hub, "logged", json!({})).await?.wait_event("Ready").await?;
    scene.operator.terminate().await?;

    let log = scene.operator.log();
    assert!(log.contains("logged"), "{log}");
    for line in log.lines() {
        let entry: Value = serde_json::from_str(line).context(line.to_owned())?;
        assert!(["timestamp", "level", "message"].iter().all(|it| entry[it].is_string()), "{line}");
    }
    Ok(())
}

#[tokio::test]
async fn it_tells_its_version() -> Result<()> {
    let mut command = sandbox::command(OPERATOR)?;
    command.arg("--version");
    assert_eq!(
        process::run(command).await?,
        concat!("etcdetcetc ", env!("CARGO_PKG_VERSION"), "\n")
    );
    Ok(())
}
