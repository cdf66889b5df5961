//! Input at the documented limits works, and input past them is refused clearly.

use crate::support::*;

fn many(count: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..count).map(item).collect()
}

fn entries(count: usize, length: usize) -> Value {
    (0..count).map(|n| (format!("a{n}"), "x".repeat(length))).collect()
}

#[tokio::test]
async fn the_lists_of_a_managed_cluster_are_bounded() -> Result<()> {
    let scene = Scene::start().await?;
    let spread = json!({"maxSkew": 1, "topologyKey": "a", "whenUnsatisfiable": "ScheduleAnyway"});
    let spec = |count| {
        let pod = json!({
            "tolerations": many(count, |_| json!({"key": "a"})),
            "topologySpreadConstraints": many(count, |_| spread.clone()),
            "imagePullSecrets": many(count, |_| json!({"name": "a"})),
            "nodeSelector": entries(count, 1),
            "labels": entries(count, 1),
            "annotations": entries(count, 1),
        });
        json!({"replicas": 0, "options": entries(count, 1), "pod": pod})
    };
    let past = spec(101);
    let fields = past["pod"].as_object().into_iter().flatten().map(|(field, _)| field.as_str());
    for field in fields.chain(["options"]) {
        ensure_refused(scene.apply_managed("hub", past.clone()).await, field)?;
    }
    let hub = scene.apply_managed("hub", spec(100)).await?;
    hub.not_ready("Paused").await?;

    let term =
        json!({"key": "a", "operator": "In", "values": many(9000, |n| json!(format!("n{n:04}")))});
    let nodes = json!({"nodeSelectorTerms": [{"matchExpressions": [term]}]});
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": nodes}});
    for (field, edit) in [
        ("managed.pod", json!({"pod": {"affinity": affinity}})),
        ("managed.options", json!({"pod": {"affinity": null}, "options": entries(1, 64 << 10)})),
    ] {
        hub.patch_spec(json!({"managed": edit})).await?;
        hub.not_ready_saying("InvalidSpec", &[field, "64 KiB"]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn lists_are_bounded() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let hub = scene.hub(etcd).await?;
    let namespaces =
        |count| many(count, |n| json!(if n == 0 { scene.team.clone() } else { format!("n{n}") }));
    let overrides = |count| {
        many(
            count,
            |n| json!({"namespace": "n", "name": format!("t{n}"), "prefix": format!("p{n}/")}),
        )
    };
    for (field, past) in [
        ("endpoints", many(33, |_| json!(etcd.members[0].endpoint))),
        ("allowedNamespaces", namespaces(10_001)),
        ("tenantOverrides", overrides(1001)),
        ("tenantOverrides", json!([{"namespace": "n", "name": "t", "prefix": "p".repeat(513)}])),
    ] {
        ensure_refused(hub.patch_spec(json!({field: past})).await, field)?;
    }
    let mut most = overrides(1000);
    most[0]["prefix"] = json!("p".repeat(511) + "/");
    let endpoints = many(32, |_| json!(etcd.members[0].endpoint));
    let allowed = namespaces(10_000);
    hub.patch_spec(
        json!({"endpoints": endpoints, "allowedNamespaces": allowed, "tenantOverrides": most}),
    )
    .await?;

    let annotations =
        |count, length| json!({"outputMetadata": {"annotations": entries(count, length)}});
    let labels = json!({"outputMetadata": {"labels": entries(51, 1)}});
    for past in [annotations(51, 1), annotations(1, 4001), labels] {
        ensure_refused(scene.apply_tenant(&hub, "app", past).await, "outputMetadata")?;
    }
    scene.tenant(&hub, "app", annotations(50, 4000)).await?.ensure_works().await.map(drop)
}

#[tokio::test]
async fn pem_files_and_passwords_are_bounded() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let hub = scene.hub(etcd).await?;
    let (mine, spec) = scene.own_password(&"p".repeat(73)).await?;
    let tenant = scene.apply_tenant(&hub, "app", spec).await?;
    tenant.not_ready_saying("InvalidSecret", &["72 bytes"]).await?;
    mine.set_key("password", &"p".repeat(72)).await?;
    tenant.works().await?;

    let ca = etcd.server_ca.root();
    let fitting = 256 * 1024 / ca.len();
    hub.admin_secret.set_key("ca.crt", &ca.repeat(fitting + 1)).await?;
    hub.not_ready_saying("InvalidSecret", &["ca.crt", "256 KiB"]).await?;
    hub.admin_secret.set_key("ca.crt", &ca.repeat(fitting)).await?;
    hub.ready().await.map(drop)
}

#[tokio::test]
async fn backlogs_past_the_width_of_a_lane_are_served_although_one_etcd_is_frozen() -> Result<()> {
    const CROWD: usize = 72;
    let scene = Scene::with(|operator| operator.set("--resync-interval", "5m")).await?;
    let (healthy, frozen) = tokio::try_join!(Etcd::builder().start(), Etcd::builder().start())?;
    scene.operator.kill();
    let mut crowds = Vec::new();
    for (name, etcd) in [("healthy", &healthy), ("frozen", &frozen)] {
        let (hub, mut crowd) = (scene.apply_cluster(name, &etcd.root(), json!({})).await?, vec![]);
        for number in 0..CROWD {
            crowd.push(scene.apply_tenant(&hub, &format!("{name}-{number}"), json!({})).await?);
        }
        crowds.push(crowd);
    }

    frozen.freeze()?;
    scene.operator.restart()?;
    for tenant in &crowds[0] {
        tenant.ready().await?;
    }
    for tenant in &crowds[1] {
        tenant.not_ready("ClusterNotReady").await?;
    }
    frozen.thaw()?;
    for tenant in &crowds[1] {
        tenant.ready().await?;
    }
    Ok(())
}
