//! `kubectl etc`, with an administrator's rights and with those of a tenant's owner.

use testbed::{process::Process, sandbox::Folder};

use super::*;

/// The plugin of a user who has only `team`, which is also the namespace of their context.
async fn owner(scene: &Scene, folder: &Folder) -> Result<Plugin> {
    let kubectl = async |words: &str| {
        scene.kube.kubectl(&Vec::from_iter(words.split(' ').chain(["-n", &scene.team]))).await
    };
    kubectl("create serviceaccount owner").await?;
    kubectl("create role owner --verb=get,list,watch,create,delete --resource=etcdtenants,etcdtenantrestores,secrets,configmaps").await?;
    kubectl(&format!(
        "create rolebinding owner --role=owner --serviceaccount={}:owner",
        scene.team
    ))
    .await?;
    let mut config: Value =
        serde_json::from_str(&kubectl("config view --flatten --minify -o=json").await?)?;
    config["users"][0]["user"] = json!({"token": kubectl("create token owner").await?.trim()});
    config["contexts"][0]["context"]["namespace"] = json!(scene.team);
    let plugin = Plugin::new(&folder.write("kubeconfig", config.to_string())?)?;
    eventually("the role to apply", async || plugin.exits(0, "status").await).await?;
    Ok(plugin)
}

#[tokio::test]
async fn a_kubeconfig_that_leads_nowhere_or_is_malformed_is_explained_and_not_quoted() -> Result<()>
{
    let (folder, closed) = (Folder::new("kubeconfig")?, Port::reserve()?);
    let config = json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": closed.url("http")}}],
        "users": [{"name": "a", "user": {"token": "hunter2"}}],
    });
    let cases = [
        (config.to_string(), "cannot reach the Kubernetes API: Connection refused"),
        ("users:\n\t- user: {token: hunter2}\n".to_owned(), "cannot use the kubeconfig"),
    ];
    for (text, cause) in cases {
        let [_, error] =
            Plugin::new(&folder.write("kubeconfig", text)?)?.exits(1, "status").await?;
        ensure!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
    Ok(())
}

#[tokio::test]
async fn an_owner_runs_etcdctl_and_restores_and_no_credential_is_left_or_shown() -> Result<()> {
    let folder = Folder::new("backups")?;
    let scene = Scene::with(|it| it.set("--backup-dir", &folder.file(""))).await?;
    let etcd = roomy_etcd().clients(Clients::MutualTls).start().await?;
    let hub = scene.issuing_hub(&etcd).await?;
    scene.apply_store(&Vault::folder(&folder.path().join("vault"))).await?;
    hub.patch_spec(backup_spec(json!({}))).await?;
    let mut tenants = vec![
        scene.tenant(&hub, "password", json!({})).await?,
        scene.tenant(&hub, "tls", tls_mode()).await?,
    ];
    let _gateway = scene.gateway_for(&hub).await?;
    tenants.extend([
        scene.tenant(&hub, "gated", json!({})).await?,
        scene.tenant(&hub, "gated-tls", tls_mode()).await?,
    ]);
    hub.wait_condition("BackedUp", "True").await?;
    let plugin = owner(&scene, &folder).await?;
    for tenant in &tenants {
        plugin
            .says(0, &format!("ctl {} -- put {} first", tenant.name, tenant.key("k")), &["OK"])
            .await?;
        assert_eq!(tenant.access().await?.get(&tenant.key("k")).await?.as_deref(), Some("first"));
    }
    plugin.says(1, "ctl tls -- put /elsewhere x", &["permission denied"]).await?;
    plugin.says(1, "ctl nobody -- get k", &["there is no EtcdTenant"]).await?;
    assert_eq!(plugin.folder.path().read_dir()?.count(), 0);

    let (app, access) = (&tenants[0], tenants[0].access().await?);
    let watch = Process::spawn(
        plugin.command(&format!("ctl password -- watch --rev=1 {}", app.key("k")))?,
        folder.file("watch"),
    )?;
    watch
        .wait_until("an event", async || {
            watch.log().contains("first").then_some(()).context("none")
        })
        .await?;
    let password = access.login.clone().context("no login")?.password;
    let commands = std::fs::read_dir("/proc")?
        .filter_map(|it| std::fs::read_to_string(it.ok()?.path().join("cmdline")).ok());
    let commands = Vec::from_iter(commands.filter(|it| it.contains(&app.key("k"))));
    assert!(commands.len() >= 2 && commands.iter().all(|it| !it.contains(&password)));
    for entry in plugin.folder.path().read_dir()? {
        assert!(entry?.path().read_dir()?.flatten().all(|it| !it.path().is_file()));
    }
    watch.signal("INT")?;
    watch.exited().await?;
    assert_eq!(plugin.folder.path().read_dir()?.count(), 0);

    let time = app.moment().await?;
    access.put(&app.key("k"), "second").await?;
    let done = plugin.json(0, &format!("restore password --time {time}")).await?;
    assert_eq!(access.get(&app.key("k")).await?.as_deref(), Some("first"));
    plugin
        .says(
            0,
            &format!("restore password --revision {}", done["status"]["undoRevision"]),
            &["1 keys put", "to undo it"],
        )
        .await?;
    assert_eq!(access.get(&app.key("k")).await?.as_deref(), Some("second"));
    plugin.says(3, "restore password --time 10h", &["NotRecoverable"]).await?;
    // A restore is Ready before its tenant is Ready again.
    eventually("the tenant to be Ready", async || {
        plugin.says(3, "status", &["Ready: 4 of 4", "EtcdTenantRestore", "NotRecoverable"]).await
    })
    .await?;
    plugin.says(0, "top", &["gated-tls", "Gateway", "Direct"]).await?;
    plugin.says(1, "move password --to spare", &["forbidden"]).await
}

#[tokio::test]
async fn an_administrator_sees_what_is_wrong_moves_a_tenant_and_drains_a_cluster() -> Result<()> {
    let moving = Moving::start().await?;
    let (scene, plugin) = (&moving.scene, Plugin::new(moving.scene.kube.kubeconfig())?);
    let (app, platform) = (moving.tenant("app", json!({})).await?, &scene.platform);
    let (hub, spare, tenant) =
        (format!("{platform}/hub"), format!("{platform}/spare"), format!("{}/app", scene.team));
    let [text, _] = plugin.exits(0, &format!("status {hub}")).await?;
    let lines = Vec::from_iter(text.lines());
    assert_eq!(
        (lines[0].find("STATE"), lines[0].find("MEMBERS")),
        (lines[1].find("Ready"), lines[1].find("1/1")),
        "{text}"
    );
    assert!(text.contains("leader") && text.contains("Ready: 1 of 1"), "{text}");
    let broken = scene.apply_tenant(&moving.source.cluster, "broken", tls_mode()).await?;
    let ready = broken.not_ready("CertificatesNotConfigured").await?;
    assert_eq!(
        plugin.json(3, &format!("status hub -n {platform}")).await?["problems"][0]["message"],
        ready.message
    );
    plugin.says(0, &format!("status -n {platform}"), &[&hub, &spare]).await?;
    plugin.says(1, "status --context nowhere", &["nowhere"]).await?;
    broken.delete().await?;
    // A drain whose cluster is mistyped belongs to no cluster, and still shows.
    let typo = scene.kube.object(API_VERSION, "EtcdCluster", platform, "hob");
    let astray = apply_drain(&typo, json!({})).await?;
    astray.not_ready("ClusterNotFound").await?;
    plugin.says(3, "status --all-namespaces", &[&astray.name]).await?;
    astray.delete().await?;

    // Well before the drains, which take the labels from the operator's cache.
    label(&moving.source.cluster, "tin").await?;
    plugin.says(1, &format!("move {tenant} --to hub"), &["already"]).await?;
    let staged = plugin.json(4, &format!("move {tenant} --to spare --stage")).await?;
    let done = plugin.json(0, &format!("move {tenant} --to spare")).await?;
    assert_eq!(
        (&done["metadata"]["uid"], app.field("/status/cluster").await?),
        (&staged["metadata"]["uid"], moving.target.cluster.reference())
    );

    plugin
        .says(3, &format!("drain {spare} -l tier=gold"), &["TenantsBlocked", "1 blocked"])
        .await?;
    plugin.says(4, &format!("drain {spare} -l tier=tin"), &["AwaitingCutover"]).await?;
    plugin.exits(0, &format!("move {tenant} --to hub")).await?;
    // Until the drain has seen that move, it is still staged.
    eventually("the drain to end", async || {
        plugin.says(0, &format!("drain {spare}"), &["1 of 1 moved"]).await
    })
    .await?;

    // What is refused does not lie in wait.
    moving.target.cluster.patch_spec(json!({"allowedNamespaces": []})).await?;
    moving.target.cluster.ready().await?;
    for words in [format!("move {tenant} --to spare"), format!("restore {tenant} --time 10m")] {
        let refused = plugin.json(3, &words).await?;
        let [kind, namespace, name] = ["/kind", "/metadata/namespace", "/metadata/name"]
            .map(|it| refused.pointer(it).and_then(Value::as_str).unwrap_or_default());
        scene.kube.object(API_VERSION, kind, namespace, name).gone().await?;
    }
    scene.operator.kill();
    // On a terminal the line is drawn again and again.
    let drawn = plugin.on_a_terminal(&format!("move {tenant} --to spare --timeout 6s"), "").await?;
    assert!(
        drawn.matches("waiting for the operator").count() > 2 && drawn.contains("\x1b[2K"),
        "{drawn:?}"
    );
    plugin
        .says(5, &format!("move {tenant} --to spare --timeout 1s"), &["waiting for the operator"])
        .await
}
