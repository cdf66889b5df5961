//! With nothing to do, the operator writes nothing: every auth change disturbs every tenant.

use crate::support::*;

#[tokio::test]
async fn settled_objects_cause_no_writes_and_no_logins() -> Result<()> {
    let etcd = Etcd::builder().start().await?;
    let wiretap = Wiretap::before(&etcd).await?;
    let (scene, hub) = wiretap.scene().await?;
    let (_, own_password) = scene.own_password("chosen").await?;
    scene.tenant(&hub, "chosen", own_password).await?;
    let tenant =
        scene.tenant(&hub, "generated", json!({"outputMetadata": {"labels": {"a": "b"}}})).await?;
    tenant.access().await?.put(&tenant.key("key"), "value").await?;
    let revision = etcd.revision().await?;
    tenant.wait_field("/status/usage/keys", json!(1)).await?;
    hub.wait_field("/status/tenants", json!(2)).await?;

    wiretap.ensure_at_rest(&tenant).await?;
    assert_eq!(wiretap.faults.logins(), 0);
    assert_eq!(etcd.revision().await?, revision);

    scene.operator.restart()?;
    wiretap.faults.reset();
    tenant
        .eventually("the new process to check both tenants twice", async || {
            ensure!(wiretap.faults.calls("Auth/UserGet") >= 4);
            Ok(())
        })
        .await?;
    assert_eq!(wiretap.faults.writes(), [""; 0]);

    // A resync asks only etcd.
    let role_checks = || wiretap.faults.calls("Auth/RoleGet");
    let six = async || (role_checks() >= 6).then_some(()).context("too few");
    tenant.eventually("three checks of each tenant", six).await?;
    assert!((1..role_checks() / 2).contains(&wiretap.faults.calls("/secrets/generated-etcd")));
    Ok(())
}

#[tokio::test]
async fn objects_that_are_stuck_cause_no_writes_either() -> Result<()> {
    let etcd = Etcd::builder().start().await?;
    let wiretap = Wiretap::before(&etcd).await?;
    let (scene, hub) = wiretap.scene().await?;
    let closed = Port::reserve()?;
    let down =
        scene.apply_cluster("down", &etcd.root().at([closed.url("https")]), json!({})).await?;
    down.not_ready("Unreachable").await?;
    scene.apply_tenant(&down, "waiting", json!({})).await?.not_ready("ClusterNotReady").await?;

    etcd.ctl(&["role", "add", &format!("{}_taken", scene.team)]).await?;
    scene.apply_tenant(&hub, "taken", json!({})).await?.not_ready("IdentityConflict").await?;
    scene.apply_secret(&scene.team, "blocked-etcd", &data([])).await?;
    scene.apply_tenant(&hub, "blocked", json!({})).await?.not_ready("OutputConflict").await?;
    let expelled = scene.apply_tenant_in(&scene.neighbour, &hub, "expelled", json!({})).await?;
    expelled.ready().await?;
    hub.patch_spec(json!({"allowedNamespaces": [scene.team]})).await?;
    expelled.not_ready("NamespaceNotAllowed").await?;
    expelled.wait_event("NamespaceNotAllowed").await?;
    hub.ready().await?;

    wiretap.ensure_at_rest(&hub).await
}

#[tokio::test]
async fn jwts_that_every_auth_change_ends_are_not_taken_for_drift() -> Result<()> {
    let etcd = Etcd::builder().jwt("3s").start().await?;
    let wiretap = Wiretap::before(&etcd).await?;
    let (scene, hub) = wiretap.scene().await?;
    let tenant = scene.tenant(&hub, "first", json!({})).await?;
    scene.tenant(&hub, "second", json!({})).await?.wait_event("Ready").await?;
    hub.wait_field("/status/tenants", json!(2)).await?;

    wiretap.ensure_at_rest(&tenant).await?;
    let events = tenant.events().await?;
    assert!(events.iter().all(|event| event.reason != "DriftRepaired"), "{events:?}");
    Ok(())
}

#[tokio::test]
async fn certificates_quotas_and_overrides_cause_no_writes() -> Result<()> {
    let etcd = Etcd::builder().clients(Clients::MutualTls).start().await?;
    let wiretap = Wiretap::before(&etcd).await?;
    let (scene, hub) = wiretap.scene().await?;
    let mut spec = scene.issuer("hub-ca", &etcd.client_ca).await?;
    spec["tenantQuota"] = json!({"bytes": "1Ki", "action": "ReadOnly"});
    spec["tenantOverrides"] =
        json!([{"namespace": scene.team, "name": "tls", "prefix": "chosen/"}]);
    hub.patch_spec(spec).await?;
    hub.ready().await?;
    scene.tenant(&hub, "tls", tls_mode()).await?;
    let full = scene.tenant(&hub, "full", json!({})).await?;
    etcd.root().put(&full.key("key"), &"x".repeat(2048)).await?;
    full.not_ready("QuotaExceeded").await?;
    full.wait_event("QuotaExceeded").await?;

    wiretap.ensure_at_rest(&full).await
}

#[tokio::test]
async fn the_values_of_an_unchanged_tenant_are_not_read_again() -> Result<()> {
    const VALUE_BYTES: usize = 500_000;
    let etcd = Etcd::builder().clients(Clients::Plain).start().await?;
    let scene = Scene::with(|operator| operator.set("--resync-interval", "500ms")).await?;
    let tenant = scene.tenant(&scene.hub(&etcd).await?, "app", json!({})).await?;
    let (access, key) = (tenant.access().await?, tenant.key("large"));
    access.put(&key, &"x".repeat(VALUE_BYTES)).await?;
    tenant.wait_field("/status/usage/keys", json!(1)).await?;

    let metric = async |name: &str| {
        let (_, page) =
            http_get(etcd.endpoints()[0].trim_start_matches("http://"), "/metrics").await?;
        let line = page.lines().find(|line| line.starts_with(name)).context(name.to_owned())?;
        anyhow::Ok(line.rsplit(' ').next().unwrap_or_default().parse::<f64>()? as usize)
    };
    let sent = async || metric("etcd_network_client_grpc_sent_bytes_total").await;
    let checks = async || metric(r#"grpc_server_started_total{grpc_method="RoleGet""#).await;
    let (sent_before, checks_before) = (sent().await?, checks().await?);
    tenant
        .eventually("five resyncs beside a busy neighbour", async || {
            etcd.root().put("neighbour", "").await?;
            ensure!(checks().await? >= checks_before + 5);
            Ok(())
        })
        .await?;
    assert!(sent().await? - sent_before < VALUE_BYTES);

    access.put(&key, "").await?;
    tenant.wait_field("/status/usage/bytes", json!(key.len())).await
}
