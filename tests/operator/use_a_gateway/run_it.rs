//! What the owner of a gateway sees and does.

use testbed::Gateway;

use crate::support::*;

#[tokio::test]
async fn it_serves_with_the_operator_and_kubernetes_down_and_drains_a_replica_that_stops()
-> Result<()> {
    let plane = ControlPlane::start(OPERATOR).await?;
    let (scene, etcd) =
        tokio::try_join!(Scene::on(&plane, Namespaces::unique(), |it| it), roomy_etcd().start())?;
    let (hub, dead) = (scene.hub(&etcd).await?, Etcd::builder().start().await?);
    let other =
        scene.apply_cluster("other", &dead.root(), json!({"gatewayRef": {"name": "main"}})).await?;
    other.ready().await?;
    let gateway = scene.gateway_for(&hub).await?;
    let access = scene.tenant(&hub, "app", json!({})).await?.access().await?;
    let cut_off = scene.tenant(&other, "cut-off", json!({})).await?.access().await?;
    scene.operator.kill();
    drop(plane);
    dead.stop();

    let (mut client, replica) = (through(&access, 0).connect().await?, &gateway.replicas[0]);
    let mut watch = client.watch("key", None).await?;
    watch.message().await?;
    let revision = client.put("other", "1", None).await?.header().context("no header")?.revision();
    etcd.freeze()?;
    let stop = async {
        let calls = r#"gateway_received_bytes_total{cluster="hub",namespace="#.to_owned()
            + &format!(r#""{}",name="app"}}"#, scene.team);
        replica.metrics.wait_metric(&calls, |bytes| bytes > 1000.0).await?;
        replica.process.signal("TERM")?;
        replica.metrics.wait_status("/readyz", 503).await?;
        etcd.thaw()
    };
    let (in_flight, stopped) = tokio::join!(client.put("late", "v".repeat(1000), None), stop);
    stopped.and(in_flight.map_err(Into::into))?;
    let mut last = watch.message().await;
    if let Ok(Some(progress)) = last {
        assert!(progress.header().context("no header")?.revision() >= revision);
        last = watch.message().await;
    }
    ensure_says(last, "connect again")?;
    assert!(replica.process.exited().await?.success());

    replica.process.restart()?;
    replica.ready().await?;
    assert_eq!(through(&access, 0).get("other").await?.as_deref(), Some("1"));
    ensure_says(through(&cut_off, 0).get("key").await, "etcd cannot be reached")?;
    dead.start().await?;
    eventually("the other etcd to be served", async || through(&cut_off, 0).put("key", "").await)
        .await
}

#[tokio::test]
async fn each_obstacle_is_named_and_at_rest_nothing_is_written() -> Result<()> {
    let (scene, etcd) =
        tokio::try_join!(Scene::start(), Etcd::builder().clients(Clients::MutualTls).start())?;
    let (kube, platform, hub) = (&scene.kube, &scene.platform, scene.issuing_hub(&etcd).await?);
    let named = json!({"gatewayRef": {"name": "main"}});
    let too_old = Etcd::builder().version(Version::V3_4).start().await?;
    let old = scene.apply_cluster("old", &too_old.root(), named.clone()).await?;
    old.not_ready_saying("InvalidSpec", &["3.5.13"]).await?;
    scene
        .apply_tenant(&old, "stuck", json!({}))
        .await?
        .not_ready_saying("ClusterNotReady", &["3.5.13"])
        .await?;
    old.patch_spec(json!({"gatewayRef": null})).await?;
    hub.patch_spec(named).await?;
    let app = scene.apply_tenant(&hub, "app", tls_mode()).await?;
    app.not_ready("GatewayNotFound").await?;
    ensure_refused(
        kube.apply(manifest("EtcdGateway", platform, "a.b", json!({}), json!({}))).await,
        "no dot",
    )?;
    let object =
        kube.apply(manifest("EtcdGateway", platform, "main", json!({}), json!({}))).await?;
    object.not_ready("NoReplica").await?;
    app.not_ready("GatewayNotReady").await?;
    assert_eq!(app.record(&etcd).await?, None);

    let gateway = Gateway::start(kube, OPERATOR.as_ref(), (platform, "main"), 2).await?;
    let access = app.works().await?;
    let config: Value =
        serde_json::from_str(&std::fs::read_to_string(gateway.folder.file("config.json"))?)?;
    let own = &config["clusters"]["hub"];
    assert_eq!(
        Summary::of(own["identity"]["cert"].as_str().context("no certificate")?)?.common_name,
        None
    );
    let parts = [
        ("apps/v1", "Deployment"),
        ("v1", "Service"),
        ("policy/v1", "PodDisruptionBudget"),
        ("v1", "Secret"),
    ];
    let parts = parts.map(|(version, kind)| kube.object(version, kind, platform, "main-gateway"));
    gateway.wait_condition("Degraded", "False").await?;
    gateway.wait_field("/status/tenants", json!(1)).await?;
    let versions = async || {
        let objects =
            parts.iter().chain([&*gateway]).map(|it| it.text("/metadata/resourceVersion"));
        anyhow::Ok((futures::future::try_join_all(objects).await?, etcd.revision().await?))
    };
    let settled = versions().await?;
    scene.operator.restart_and_reconcile("EtcdGateway").await?;
    app.throughout(A_RESYNC, "nothing is written", async || {
        ensure!(versions().await? == settled && app.is_ready().await?);
        Ok(())
    })
    .await?;

    // Drift is repaired.
    let (keys, user) =
        (kube.secret(platform, "main-gateway-keys"), own["username"].as_str().context("no user")?);
    let held = keys.data().await?;
    scene.operator.process.signal("STOP")?;
    keys.delete().await?;
    parts[3].delete().await?;
    scene.operator.process.signal("CONT")?;
    keys.wait_key("tls.key", &held["tls.key"]).await?;
    etcd.ctl(&["user", "delete", user]).await?;
    etcd.ctl(&["del", &format!("_etcdetcetc/gw/meta/gates/{}", app.identity())]).await?;
    eventually("the repair", async || access.put("key", "").await).await?;
    etcd.root().connect().await?.user_change_password(user, "theirs").await?;
    eventually("its password to be set again", async || access.put("key", "").await).await?;

    gateway
        .patch_spec(json!({"service": {"type": "NodePort", "annotations": {"a": "1", "b": "2"}}}))
        .await?;
    let port = gateway
        .eventually("a node port", async || {
            parts[1].field("/spec/ports/0/nodePort").await?.as_i64().context("none")
        })
        .await?;
    gateway.patch_spec(json!({"service": {"annotations": {"a": null}}})).await?;
    parts[1].wait_field("/metadata/annotations/a", Value::Null).await?;
    assert_eq!(parts[1].field("/spec/ports/0/nodePort").await?, port);

    let external = gateway.field("/spec/externalEndpoints").await?;
    let with_mistake =
        [external.as_array().context("none")?, &[json!("http://example.com")][..]].concat();
    gateway.patch_spec(json!({"externalEndpoints": with_mistake})).await?;
    gateway.not_ready_saying("InvalidSpec", &["externalEndpoints[2]"]).await?;
    scene.tenant(&hub, "late", json!({})).await?.delete().await?;
    gateway.patch_spec(json!({"externalEndpoints": external})).await?;

    // A certificate that does not fit leaves the one in use, and one that fits is loaded live.
    let (authority, host) = (Authority::new("company")?, format!("main-gateway.{platform}.svc"));
    let supply = async |profile: Profile| {
        let mut secret = authority.issue(profile)?.data();
        secret.insert("ca.crt".to_owned(), authority.root().to_owned());
        scene.apply_secret(platform, "serving", &secret).await
    };
    supply(Profile::loopback_server()).await?;
    gateway.patch_spec(json!({"serverSecretRef": {"name": "serving"}})).await?;
    gateway.not_ready_saying("InvalidSecret", &[&host]).await?;
    app.ensure_works().await?;
    let mut open = access.connect().await?;
    open.get("key", None).await?;
    supply(Profile::loopback_server().host(&host)).await?;
    app.secret().wait_key("ca.crt", authority.root()).await?;
    app.works().await?;
    open.put("key", "", None).await?;

    gateway.replicas[0].process.kill();
    // A replica that has given up on a slow etcd makes it Degraded too, and is named first.
    let names_the_pod = async || {
        let found = gateway.condition("Degraded").await?;
        ensure!(found.status == "True" && found.says(&["1 of 2", "main-gateway-0"]), "{found:?}");
        anyhow::Ok(())
    };
    gateway.eventually("the dead replica to be named", names_the_pod).await?;
    app.works().await?;
    gateway.replicas[1].process.kill();
    app.not_ready("GatewayNotReady").await?;
    gateway.delete().await?;
    gateway.not_ready_saying("TenantsRemain", &["/app"]).await?;
    app.delete().await?;
    gateway.gone().await?;
    for part in parts.iter().chain([&keys]) {
        assert!(!part.exists().await?, "{part} remains");
    }
    assert!(!etcd.users().await?.iter().any(|name| name == user));
    Ok(())
}

#[tokio::test]
async fn lost_keys_are_replaced_and_the_saved_ones_can_be_put_back() -> Result<()> {
    let gated = Gated::start().await?;
    let (by_password, password) = gated.app("password", json!({})).await?;
    let (by_certificate, certificate) = gated.app("certificate", tls_mode()).await?;
    for access in [&password, &certificate] {
        access.put("key", "kept").await?;
    }
    let keys = gated.kube.secret(&gated.platform, "main-gateway-keys");
    let ensure_served = async || {
        let ca = keys.data().await?;
        for tenant in [&by_password, &by_certificate] {
            tenant.secret().wait_key("ca.crt", &ca["tls.crt"]).await?;
            assert_eq!(tenant.works().await?.get("key").await?.as_deref(), Some("kept"));
        }
        anyhow::Ok(())
    };
    let mut saved = keys.get().await?;

    gated.operator.kill();
    keys.delete().await?;
    gated.operator.restart()?;
    assert!(gated.gateway.wait_event("KeysReplaced").await?.warning);
    ensure_served().await?;
    assert_eq!(by_password.access().await?.login, password.login);
    assert_ne!(by_certificate.access().await?.identity, certificate.identity);

    for field in ["uid", "resourceVersion", "managedFields"] {
        saved["metadata"][field] = Value::Null;
    }
    gated.kube.apply(saved).await?;
    ensure_served().await?;
    password.put("key", "again").await
}
