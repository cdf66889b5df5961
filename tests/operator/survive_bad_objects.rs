//! An object that cannot be read hurts only itself.

use crate::support::*;

/// Kubernetes stores it, and the operator's type for times cannot hold it.
const END_OF_TIME: &str = "9999-12-31T23:59:59Z";

/// Goes through `kubectl`, since the tests' own client cannot read such objects either.
async fn patch(kind: &str, object: &Object, subresource: &str, patch: Value) -> Result<()> {
    let (namespace, subresource) =
        (format!("--namespace={}", object.namespace), format!("--subresource={subresource}"));
    let args = [
        "patch",
        kind,
        &object.name,
        &namespace,
        &subresource,
        "--type=merge",
        "--patch",
        &patch.to_string(),
    ];
    object.kube().kubectl(&args).await.map(drop)
}

async fn wait_for_log(operator: &Operator, object: &Object, phrase: &str) -> Result<()> {
    eventually(&format!("the log to say {phrase:?} of {}", object.name), async || {
        let log = operator.log();
        ensure!(
            log.lines().any(|line| line.contains(&object.name) && line.contains(phrase)),
            "{log}"
        );
        Ok(())
    })
    .await
}

#[tokio::test]
async fn metadata_that_the_operator_does_not_need_stops_nothing() -> Result<()> {
    let scene = Scene::start().await?;
    let Scene { kube, operator, team, .. } = &scene;
    let hub = scene.hub(shared_etcd().await?).await?;
    let tenant = scene.tenant(&hub, "odd", json!({})).await?;
    let access = tenant.access().await?;
    let stranger =
        kube.apply(testbed::kube::config_map(&scene.neighbour, "stranger", &data([]))).await?;
    let secret = tenant.secret();
    let objects = [
        ("configmap", "v1", &stranger),
        ("secret", "v1", &hub.admin_secret),
        ("secret", "v1", &secret),
        ("etcdcluster", API_VERSION, &hub),
        ("etcdtenant", API_VERSION, &tenant),
    ];
    for (kind, api_version, object) in objects {
        let entry = json!({
            "manager": "odd", "operation": "Update", "apiVersion": api_version, "time": END_OF_TIME,
            "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:labels": {"f:odd": {}}}},
        });
        patch(kind, object, "", json!({"metadata": {"managedFields": [entry]}})).await?;
        wait_for_log(operator, object, "metadata.managedFields").await?;
    }

    operator.restart()?;
    scene.tenant(&hub, "new", json!({})).await?.ensure_works().await?;
    patch("etcdtenant", &tenant, "", json!({"metadata": {"annotations": {ROTATE: "1"}}})).await?;
    tenant.revoked(&access).await?;
    kube.kubectl(&["delete", "etcdtenant", "odd", "--namespace", team, "--timeout=60s"]).await?;
    assert_eq!(tenant.accounts(shared_etcd().await?).await?, [""; 0]);
    Ok(())
}

/// A Kubernetes cluster whose CRDs take anything, as those of a later version might.
async fn plane_without_schemas() -> Result<ControlPlane> {
    let plane = ControlPlane::start(OPERATOR).await?;
    let kube = plane.admin().await?;
    let anything = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let edit = json!([{"op": "replace", "path": "/spec/versions/0/schema/openAPIV3Schema", "value": anything}, {"op": "add", "path": "/spec/versions/0/selectableFields", "value": []}]);
    for kinds in ["etcdclusters", "etcdtenants", "etcdtenantmigrations"] {
        let crd = format!("{kinds}.etcdetcetc.io");
        kube.kubectl(&["patch", "crd", &crd, "--type=json", "--patch", &edit.to_string()]).await?;
    }
    Ok(plane)
}

#[tokio::test]
async fn our_own_kinds_never_count_as_gone_and_can_be_corrected_or_abandoned() -> Result<()> {
    let plane = plane_without_schemas().await?;
    let scene = Scene::on(&plane, Namespaces::without_neighbour(), |it| it).await?;
    let moving =
        Moving::on(scene, [Etcd::builder(), Etcd::builder()], testbed::Faults::new(), None).await?;
    let Moving { scene, source, target, .. } = &moving;
    let (hub, spare) = (&source.cluster, &target.cluster);
    let tenant = moving.tenant("app", json!({"deletionPolicy": "Delete"})).await?;
    let access = tenant.access().await?;
    access.put(&tenant.key("key"), "value").await?;
    let migration = moving.sync(&tenant, json!({})).await?;

    // A cluster goes on with the field's last readable value.
    hub.patch_spec(json!({"allowedNamespaces": {"secret": "hunter2"}})).await?;
    hub.not_ready_saying("InvalidSpec", &["spec.allowedNamespaces"]).await?;
    let second = moving.tenant("second", json!({})).await?;
    second.ensure_works().await?;

    // A migration keeps its hold, through a restart as well.
    migration.patch_spec(json!({"cutover": "hunter2"})).await?;
    migration.not_ready_saying("InvalidSpec", &["spec.cutover"]).await?;
    scene.operator.restart()?;
    second.not_ready_saying("ClusterNotReady", &["InvalidSpec"]).await?;
    hub.patch_spec(json!({"allowedNamespaces": [scene.team]})).await?;
    tenant.works().await?;
    spare.delete().await?;
    spare.not_ready_saying("TenantsRemain", &[&migration.name]).await?;
    assert_eq!(tenant.record(&source.etcd).await?.context("no record")?["state"], "Leaving");
    migration.patch_spec(json!({"cutover": "Manual"})).await?;
    migration.delete().await?;
    spare.gone().await?;
    second.delete().await?;
    second.gone().await?;

    // A status that cannot be read is kept as it is, and so are the keys.
    patch("etcdtenant", &tenant, "status", json!({"status": {"usage": "hunter2"}})).await?;
    tenant.not_ready_saying("InvalidSpec", &["status.usage"]).await?;
    wait_for_log(&scene.operator, &tenant, "status.usage").await?;
    scene.operator.restart()?;
    hub.delete().await?;
    hub.not_ready_saying("TenantsRemain", &["/app"]).await?;
    tenant.delete().await?;
    tenant.not_ready_saying("DeletionBlocked", &["status.usage", ABANDON]).await?;
    assert_eq!(tenant.field("/status/usage").await?, "hunter2");

    patch("etcdcluster", hub, "status", json!({"status": {"members": 7}})).await?;
    hub.not_ready_saying("DeletionBlocked", &["status.members", ABANDON]).await?;
    for object in [&*tenant, &**hub] {
        object.annotate(ABANDON, "true").await?;
        object.gone().await?;
    }
    assert_eq!(hub.admin_secret.finalizers().await?, [""; 0]);
    assert_eq!(access.get(&tenant.key("key")).await?.as_deref(), Some("value"));

    // A managed cluster makes no member from a spec that it can read only in part.
    let pod = json!({"tolerations": "hunter2"});
    let spec = json!({"managed": {"version": "3.5.30", "pod": pod}});
    let managed =
        scene.kube.apply(manifest("EtcdCluster", &scene.platform, "own", spec, json!({}))).await?;
    managed.not_ready_saying("InvalidSpec", &["spec.managed.pod.tolerations"]).await?;
    assert_eq!(scene.kube.list("apps/v1", "StatefulSet", &scene.platform).await?.len(), 0);

    // Nor does an EtcdMember that cannot be read stop its cluster.
    managed.patch_spec(json!({"managed": {"pod": null}})).await?;
    let first_member = async || {
        let members = scene.kube.list(API_VERSION, "EtcdMember", &scene.platform).await?;
        let name =
            members.first().and_then(|it| it["metadata"]["name"].as_str()).context("none")?;
        Ok(scene.kube.object(API_VERSION, "EtcdMember", &scene.platform, name))
    };
    let member = managed.eventually("a member", first_member).await?;
    member.patch_spec(json!({"template": {"pod": pod}})).await?;
    wait_for_log(&scene.operator, &member, "spec.template.pod").await?;
    managed.delete().await?;
    managed.gone().await?;
    assert!(!scene.operator.log().contains("hunter2"), "{}", scene.operator.log());
    Ok(())
}
