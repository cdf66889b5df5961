//! A tenant with a `clusterSelector` gets one home, once.

use futures::future::try_join_all;

use super::*;

const PLACED_ON: &str = "etcdetcetc.io/placed-on";

#[tokio::test]
async fn many_at_once_spread_evenly_and_stop_at_max_tenants_although_the_operator_dies()
-> Result<()> {
    let shuttle = Shuttle::start().await?;
    let (scene, clusters) = (&shuttle.scene, [&shuttle.source.cluster, &shuttle.target.cluster]);
    for cluster in clusters {
        label(cluster, "gold").await?;
        cluster.patch_spec(json!({"maxTenants": 25})).await?;
        cluster.ready().await?;
    }
    let apply = |numbers: std::ops::Range<usize>| {
        try_join_all(
            numbers.map(async |it| apply_placed(scene, &format!("t{it}"), json!({})).await),
        )
    };
    let counts = async || {
        try_join_all(clusters.map(async |it| anyhow::Ok(tenants_on(scene, it).await?.len()))).await
    };
    let first = apply(0..30).await?;
    try_join_all(first.iter().map(|it| it.ready())).await?;
    assert_eq!(counts().await?, [15, 15]);

    let rest = apply(30..52).await?;
    scene.operator.kill();
    scene.operator.restart()?;
    let waiting = eventually("all but two to be Ready", async || {
        let mut waiting = Vec::new();
        for tenant in &rest {
            waiting.extend((!tenant.is_ready().await?).then_some(tenant));
        }
        <[_; 2]>::try_from(waiting).map_err(|waiting| anyhow::anyhow!("these wait: {waiting:?}"))
    })
    .await?;
    for tenant in waiting {
        tenant
            .not_ready_saying(
                "Unschedulable",
                &["hub has reached its maxTenants", "spare has reached"],
            )
            .await?;
    }
    assert_eq!(counts().await?, [25, 25]);
    for side in [&shuttle.source, &shuttle.target] {
        assert_eq!(side.etcd.root().list("_etcdetcetc/tenants/").await?.len(), 25);
    }
    first[0].delete().await?;
    first[1].delete().await?;
    try_join_all(waiting.map(|it| it.ready())).await.map(drop)
}

#[tokio::test]
async fn each_cluster_that_cannot_take_it_is_named_with_its_reason() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_mutual_etcd().await?);
    let tenant = apply_placed(&scene, "app", tls_mode()).await?;
    tenant.not_ready_saying("Unschedulable", &["no EtcdCluster matches"]).await?;
    let issuer = scene.issuer("ca", &etcd.client_ca).await?;
    let mut clusters = Vec::new();
    for (name, spec) in [
        ("closed", json!({"allowedNamespaces": []})),
        ("plain", json!({})),
        ("resting", with_fields(issuer, &json!({"unschedulable": true}))),
    ] {
        clusters.push(scene.apply_cluster(name, &etcd.root(), spec).await?);
        label(&clusters[clusters.len() - 1], "gold").await?;
    }
    tenant
        .not_ready_saying(
            "Unschedulable",
            &["closed does not allow", "plain cannot issue", "resting is unschedulable"],
        )
        .await?;
    clusters[2].patch_spec(json!({"unschedulable": false})).await?;
    tenant.works().await?;
    assert_eq!(tenant.field("/status/cluster").await?, clusters[2].reference());
    ensure_refused(
        tenant.patch_spec(json!({"clusterRef": clusters[2].reference()})).await,
        "either clusterRef or clusterSelector",
    )?;
    ensure_refused(
        tenant
            .patch_spec(json!({"clusterSelector": null, "clusterRef": clusters[1].reference()}))
            .await,
        "status.cluster",
    )?;
    tenant.patch_spec(json!({"clusterSelector": null, "clusterRef": clusters[2].reference()})).await
}

#[tokio::test]
async fn it_never_gets_a_second_home() -> Result<()> {
    let moving = Moving::start().await?;
    let Moving { scene, source: hub, target: spare, .. } = &moving;
    label(&hub.cluster, "gold").await?;
    let tenant = apply_placed(scene, "app", json!({})).await?;
    tenant.works().await?.put(&tenant.key("kept"), "yes").await?;
    label(&hub.cluster, "tin").await?;
    label(&spare.cluster, "gold").await?;
    let is_on = async |side: &Side| {
        ensure!(tenant.works().await?.get(&tenant.key("kept")).await?.is_some(), "its key is gone");
        ensure!(tenant.field("/status/cluster").await? == side.cluster.reference());
        tenant
            .wait_field(
                "/metadata/annotations/etcdetcetc.io~1placed-on",
                json!(format!("{}/app={}/{}", scene.team, scene.platform, side.cluster.name)),
            )
            .await
    };
    let lose_status = async || {
        let patch = r#"--patch={"status": null}"#;
        scene
            .kube
            .kubectl(&[
                "patch",
                "etcdtenant/app",
                "-n",
                &scene.team,
                "--subresource=status",
                "--type=merge",
                patch,
            ])
            .await
    };

    // Its status is lost while its etcd is down, and then the annotation too.
    scene.operator.kill();
    hub.etcd.stop();
    lose_status().await?;
    scene.operator.restart()?;
    tenant.not_ready("Unschedulable").await?;
    scene.operator.kill();
    lose_status().await?;
    tenant.patch(json!({"metadata": {"annotations": {PLACED_ON: null}}})).await?;
    scene.operator.restart()?;
    tenant.not_ready_saying("Unschedulable", &["hub is not Ready, and may have keys"]).await?;
    hub.etcd.start().await?;
    is_on(hub).await?;

    // It is deleted, and applied again during an outage. A new tenant need not wait for that.
    tenant.delete().await?;
    tenant.gone().await?;
    hub.cluster.wait_field("/status/leftovers/retained/keys", json!(1)).await?;
    hub.etcd.stop();
    hub.cluster.not_ready("Unreachable").await?;
    apply_placed(scene, "app", json!({}))
        .await?
        .not_ready_saying("Unschedulable", &["may have keys"])
        .await?;
    apply_placed(scene, "new", json!({})).await?.ready().await?;
    hub.etcd.start().await?;
    is_on(hub).await?;
    assert_eq!(tenant.record(&spare.etcd).await?, None);

    // After a move, the stale copy is not taken for its home.
    moving.migrate(&tenant, json!({})).await?.ready().await?;
    is_on(spare).await?;
    assert!(tenant.condition("ReferenceCurrent").await.is_err());
    label(&hub.cluster, "gold").await?;
    label(&spare.cluster, "tin").await?;
    tenant.delete().await?;
    tenant.gone().await?;
    apply_placed(scene, "app", json!({})).await?;
    is_on(spare).await?;

    // An old backup of Kubernetes names a cluster that no longer knows the tenant.
    scene.operator.kill();
    lose_status().await?;
    let note = format!("{}/app={}/hub", scene.team, scene.platform);
    tenant.annotate(PLACED_ON, &note).await?;
    delete_prefix(&hub.etcd.root(), &format!("_etcdetcetc/tenants/{}", tenant.identity())).await?;
    scene.operator.restart()?;
    is_on(spare).await?;

    // A copy of its manifest under another name is placed by its own selector.
    let selector = json!({"clusterSelector": tenant.field("/spec/clusterSelector").await?});
    let mut copy = manifest("EtcdTenant", &scene.team, "copy", selector, json!({}));
    copy["metadata"]["annotations"] = tenant.field("/metadata/annotations").await?;
    scene.kube.apply(copy).await?.wait_field("/status/cluster", hub.cluster.reference()).await?;

    // Applied again with this selector, it would not find its keys.
    tenant.patch_spec(json!({"clusterSelector": {"namespace": scene.neighbour}})).await?;
    let outdated = tenant.wait_condition("ReferenceCurrent", "False").await?;
    assert!(outdated.says(&["clusterSelector.namespace"]), "{outdated:?}");
    is_on(spare).await
}
