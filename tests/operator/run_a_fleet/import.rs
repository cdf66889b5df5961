//! An etcd that is not ours becomes a tenant, and is only read.

use etcd_client::{LeaseTimeToLiveOptions, PutOptions, WatchOptions};
use testbed::{
    ApiServer, chart::in_checkout, kube::secret, process, sandbox, sandbox::Folder, tools,
};

use super::*;

async fn apply_import(tenant: &Tenant, label: &str, source: Value, spec: Value) -> Result<Object> {
    tenant.kube().apply(import_manifest(tenant, label, source, spec)).await
}

async fn plain_etcd(version: Version) -> Result<(Etcd, Value)> {
    let etcd = Etcd::builder().version(version).clients(Clients::Plain).auth_off().start().await?;
    let source = json!({"endpoints": etcd.endpoints()});
    Ok((etcd, source))
}

#[tokio::test]
async fn keys_revisions_and_leases_arrive_through_restarts_and_a_late_write_is_reported()
-> Result<()> {
    let (gated, old) =
        tokio::try_join!(Gated::start(), Etcd::builder().version(Version::V3_4).start())?;
    for words in [
        "role add reader",
        "role grant-permission reader read  --prefix",
        "user add reader:secret",
        "user grant-role reader reader",
    ] {
        old.ctl(&Vec::from_iter(words.split(' '))).await?;
    }
    let reader = gated
        .apply_secret(
            &gated.platform,
            "reader",
            &old.root().with_login("reader", "secret").secret(),
        )
        .await?;
    let source = json!({"endpoints": old.endpoints(), "secretRef": reader.reference()});
    fill(&old.root(), "many/", 300, 100).await?;
    let mut theirs = old.root().connect().await?;
    let (held, keyless) =
        (theirs.lease_grant(900, None).await?.id(), theirs.lease_grant(800, None).await?.id());
    for (key, lease) in [(&b"lock/b"[..], held), (b"lock/a", held), (b"\xff\0", 0), (b"\xff\0", 0)]
    {
        theirs.put(key, "", Some(PutOptions::new().with_lease(lease))).await?;
    }
    let (tenant, access) = gated.app("app", json!({})).await?;
    let import = apply_import(&tenant, "old", source.clone(), json!({})).await?;
    import.wait_condition("Synced", "True").await?;
    tenant.not_ready_saying("Importing", &[&import.name]).await?;
    assert!(access.get("lock/a").await.is_err(), "a client can read the copy");
    let other = apply_import(&tenant, "other", source.clone(), json!({})).await?;
    other.not_ready("TenantBusy").await?;
    other.delete().await?;

    // Meanwhile the source changes, restarts and is compacted, and the tenant's password changes.
    gated.operator.kill();
    theirs.delete("many/", Some(etcd_client::DeleteOptions::new().with_range("many/2"))).await?;
    theirs.compact(old.revision().await?, None).await?;
    old.stop();
    tenant.annotate(ROTATE, "1").await?;
    gated.operator.restart()?;
    import.not_ready_saying("Unreachable", &["cannot read the source"]).await?;
    old.start().await?;
    let mut theirs = old.root().connect().await?;
    let mut writer = theirs.clone();
    let write = async {
        for count in 0..3000 {
            writer.put("busy", count.to_string(), None).await?;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        anyhow::bail!("the cutover has not noticed the writer")
    };
    cut_over(&import).await?;
    tokio::select! {
        failure = write => return failure,
        outcome = import.not_ready_saying("InProgress", &["busy was written"]) => outcome?,
    };
    import.ready().await?;
    let (last, new) = (old.revision().await?, tenant.access().await?);
    assert!(tenant.is_ready().await? && new.login != access.login);
    assert_eq!(import.field("/status/sourceRevision").await?, last);

    let mut ours = new.connect().await?;
    assert_eq!(dump(&mut ours, "").await?, dump(&mut theirs, "").await?);
    for (lease, ttl, keys) in [(held, 900, 2), (keyless, 800, 0)] {
        let info =
            ours.lease_time_to_live(lease, Some(LeaseTimeToLiveOptions::new().with_keys())).await?;
        assert_eq!((info.granted_ttl(), info.keys().len()), (ttl, keys));
    }
    let mut watch = ours.watch("busy", Some(WatchOptions::new().with_start_revision(last))).await?;
    watch.message().await?;
    assert!(watch.message().await?.context("no answer")?.compact_revision() > last);
    assert!(
        ours.put(&b"\xff\0"[..], "", None).await?.header().context("no header")?.revision() > last
    );
    assert_eq!(ours.get(&b"\xff\0"[..], None).await?.kvs()[0].version(), 3);

    // Applied again, it copies nothing. The end of a lease on the source is no write.
    let before = dump(&mut ours, "").await?;
    import.delete().await?;
    import.gone().await?;
    theirs.lease_revoke(held).await?;
    let import = apply_import(&tenant, "old", source, json!({})).await?;
    import.wait_field("/status/resumeRevision", json!(last + 1)).await?;
    import.ready().await?;
    theirs.delete("busy", None).await?;
    import.not_ready_saying("SourceChanged", &["busy", &(last + 2).to_string()]).await?;
    assert_eq!(
        (import.condition("Synced").await?.status, dump(&mut ours, "").await?),
        ("False".into(), before)
    );
    import.delete().await?;
    import.gone().await
}

#[tokio::test]
async fn nothing_is_overwritten_and_a_copy_is_deleted_only_while_its_source_has_it() -> Result<()> {
    let (scene, etcd, (old, source)) =
        tokio::try_join!(Scene::start(), roomy_etcd().start(), plain_etcd(Version::DEFAULT))?;
    for key in ["/app", "/app/a", "/other"] {
        old.root().put(key, "theirs").await?;
    }
    let hub = scene.hub(&etcd).await?;
    let direct = scene.tenant(&hub, "direct", json!({})).await?;
    let _gateway = scene.gateway_for(&hub).await?;
    let tenant = scene.tenant(&hub, "app", json!({"deletionPolicy": "Delete"})).await?;
    let access = tenant.access().await?;
    let remove = async |import: &Object| {
        import.delete().await?;
        import.gone().await
    };
    let own = json!({"endpoints": etcd.endpoints(), "secretRef": hub.admin_secret.reference()});
    let closed = Port::reserve()?;
    access.put("mine", "").await?;
    for (tenant, source, reason) in [
        (&direct, source.clone(), "GatewayRequired"),
        (&tenant, source.clone(), "TargetNotEmpty"),
        (&tenant, own.clone(), "SameStore"),
        (
            &tenant,
            with_fields(own, &json!({"secretRef": {"namespace": scene.platform, "name": "none"}})),
            "SecretNotFound",
        ),
        (&tenant, json!({"endpoints": etcd.endpoints()}), "InvalidSpec"),
        (&tenant, json!({"endpoints": [closed.url("http")]}), "Unreachable"),
    ] {
        let refused = apply_import(tenant, "refused", source, json!({})).await?;
        refused.not_ready(reason).await?;
        remove(&refused).await?;
    }
    delete_prefix(&access, "mine").await?;

    let source = with_fields(source, &json!({"prefix": "/app"}));
    let synced = async || {
        let import = apply_import(&tenant, "old", source.clone(), json!({})).await?;
        import.wait_condition("Synced", "True").await.map(|_| import)
    };
    let import = synced().await?;
    ensure_refused(import.patch_spec(json!({"source": {"prefix": "/"}})).await, "immutable")?;
    let moved = migrate(&tenant, "held", &hub, &hub, json!({})).await?;
    moved.not_ready("TenantBusy").await?;
    remove(&moved).await?;
    remove(&import).await?;
    assert_eq!(tenant.works().await?.list("").await?, Data::new());

    // Our own etcd goes back to before the copy.
    let snapshot = etcd.snapshot().await?;
    let import = synced().await?;
    etcd.restore(&snapshot, &[]).await?;
    old.root().put("/app/b", "theirs").await?;
    hub.annotate(
        ACCEPT_DATA_LOSS,
        &hub.eventually("a rollback", async || {
            hub.text("/status/timeline/rollback/evidence").await?;
            hub.text("/status/timeline/id").await
        })
        .await?,
    )
    .await?;
    import
        .eventually("the copy to be made again", async || {
            ensure!(
                etcd.root().list(&format!("{}k/", tenant.area(&etcd).await?)).await?.len() == 3
            );
            Ok(())
        })
        .await?;

    old.wipe().await?;
    import.not_ready_saying("DataLost", &["restored or replaced"]).await?;
    // Now no number tells it from the etcd that was copied.
    for _ in 0..10 {
        old.root().put("/app/new", "").await?;
    }
    remove(&import).await?;
    let same = apply_import(&tenant, "old", source.clone(), json!({})).await?;
    same.not_ready("DataLost").await?;
    remove(&same).await?;
    let again = apply_import(&tenant, "again", source.clone(), json!({})).await?;
    again.not_ready("TargetNotEmpty").await?;
    remove(&again).await?;
    // The advice holds for one revision of the record, which deleting an import has changed.
    let key = format!("_etcdetcetc/tenants/{}", tenant.identity());
    let is_current = async || {
        let reply = etcd.root().call(async |client| client.get(key.as_str(), None).await).await?;
        let revision = reply.kvs().first().context("no record")?.mod_revision();
        let ready = tenant.condition("Ready").await?;
        ensure!(ready.message.ends_with(&format!("/{revision}")), "{ready:?}");
        Ok(())
    };
    tenant.eventually("current advice", is_current).await?;
    follow_advice(&tenant, "Importing", ACCEPT_DATA_LOSS).await?;
    assert_eq!(keys(&tenant.works().await?.list("").await?), ["/app", "/app/a", "/app/b"]);
    tenant.delete().await?;
    tenant.gone().await?;
    eventually("its keys to go", async || {
        etcd.root().list("_etcdetcetc/gw/").await?.is_empty().then_some(()).context("some are left")
    })
    .await
}

#[tokio::test]
async fn it_is_not_ready_once_the_tenant_has_lost_the_keys_and_a_backup_brings_them_back()
-> Result<()> {
    let folder = Folder::new("backups")?;
    let gated =
        Gated::with(roomy_etcd(), json!({}), |it| it.set("--backup-dir", &folder.file(""))).await?;
    gated.apply_store(&Vault::folder(&folder.path().join("vault"))).await?;
    gated.hub.patch_spec(backup_spec(json!({}))).await?;
    gated.hub.wait_condition("BackedUp", "True").await?;
    let ((old, source), (other, elsewhere)) =
        tokio::try_join!(plain_etcd(Version::V3_5), plain_etcd(Version::V3_7))?;
    let (tenant, access) = gated.app("app", json!({})).await?;
    old.root().put("first", "").await?;
    let import = apply_import(&tenant, "old", source.clone(), json!({})).await?;
    import.wait_condition("Synced", "True").await?;
    let half_way = gated.etcd.snapshot().await?;
    old.root().put("second", "").await?;
    cut_over(&import).await?;
    import.ready().await?;
    access.put("third", "").await?;
    tenant.wait_field("/status/usage/keys", json!(3)).await?;
    let time = tenant.moment().await?;
    tenant.restore("flush", json!({"time": time, "dryRun": true})).await?;

    import.patch_spec(json!({"source": elsewhere})).await?;
    import.not_ready_saying("SourceChanged", &["another etcd"]).await?;
    other.stop();
    assert_eq!(import.wait_condition("Synced", "Unknown").await?.reason, "Unreachable");
    import.ready().await?;

    gated.etcd.restore(&half_way, &[]).await?;
    tenant.not_ready("DataLost").await?;
    import.wait_condition("Ready", "False").await?;
    assert!(access.get("first").await.is_err(), "a client can read the copy");
    tenant.restore("refill", json!({"time": time})).await?;
    follow_advice(&tenant, "DataLost", ACCEPT_DATA_LOSS).await?;
    assert_eq!(keys(&tenant.works().await?.list("").await?), ["first", "second", "third"]);
    import.not_ready_saying("DataLost", &["keep the source"]).await.map(drop)
}

#[tokio::test]
async fn it_follows_its_tenant_to_another_etcd_and_copies_again_after_a_purge() -> Result<()> {
    let (shuttle, (old, source)) =
        tokio::try_join!(Shuttle::start(), plain_etcd(Version::DEFAULT))?;
    let (scene, spare) = (&shuttle.scene, &shuttle.target.cluster);
    old.root().put("kept", "yes").await?;
    let original = dump(&mut old.root().connect().await?, "").await?;
    let imports = async |tenant: &Tenant| {
        let import =
            apply_import(tenant, "old", source.clone(), json!({"cutover": "Automatic"})).await?;
        import.ready().await.map(|_| import)
    };
    let has_the_keys = async |tenant: &Tenant| {
        ensure!(dump(&mut tenant.works().await?.connect().await?, "").await? == original);
        Ok(())
    };
    let tenant = shuttle.tenant("app", json!({})).await?;
    let import = imports(&tenant).await?;
    shuttle.move_over(&tenant, json!({})).await?;
    has_the_keys(&tenant).await?;
    import.ready().await?;

    for object in [&import, &tenant] {
        object.delete().await?;
        object.gone().await?;
    }
    spare.wait_field("/status/leftovers/retained/keys", json!(1)).await?;
    let purge = format!("purge {}/spare {}/app --yes", scene.platform, scene.team);
    Plugin::new(scene.kube.kubeconfig())?.exits(0, &purge).await?;
    let tenant = scene.tenant(spare, "app", json!({})).await?;
    imports(&tenant).await?;
    has_the_keys(&tenant).await
}

#[tokio::test]
async fn a_kube_apiserver_with_encryption_at_rest_becomes_a_tenant_as_the_guide_says() -> Result<()>
{
    const ENCRYPTION: &str = r#"{"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": [
        {"resources": ["secrets"], "providers": [{"aescbc": {"keys": [{"name": "one", "secret": "MDEyMzQ1Njc4OWFiY2RlZg=="}]}}]}]}"#;
    let (gated, old) = tokio::try_join!(
        Gated::start(),
        Etcd::builder().clients(Clients::MutualTls).auth_off().start()
    )?;
    let (folder, files) = (Folder::new("guide")?, old.root().secret());
    let flags =
        [format!("--encryption-provider-config={}", folder.write("encryption.json", ENCRYPTION)?)];
    let mut server = ApiServer::start_with(&old.root(), &flags).await?;
    let guest = server.admin().await?;
    let stored = guest.apply(secret("default", "stored", &data([("word", "plaintext")]))).await?;

    let name = format!("{}-guest", gated.team);
    let mut guide = std::fs::read_to_string(in_checkout("doc/how-to/import-an-etcd.md"))?;
    for (theirs, ours) in [
        ("etcd-system", &gated.platform),
        ("team-a", &gated.team),
        ("old-guest", &name),
        ("https://old.example.com:2379", &old.endpoints()[0]),
        ("/etc/kubernetes/pki/etcd/ca.crt", &folder.write("ca.crt", &files["ca.crt"])?),
        (
            "/etc/kubernetes/pki/apiserver-etcd-client.crt",
            &folder.write("tls.crt", &files["tls.crt"])?,
        ),
        (
            "/etc/kubernetes/pki/apiserver-etcd-client.key",
            &folder.write("tls.key", &files["tls.key"])?,
        ),
    ] {
        guide = guide.replace(theirs, ours);
    }
    let guide = guide.replace("\n   ", "\n");
    let blocks = Vec::from_iter(
        guide.split("```").skip(1).step_by(2).filter_map(|it| Some(it.split_once('\n')?.1)),
    );
    let [credentials, manifests, wait, cutover, cleanup] = blocks[..] else {
        anyhow::bail!("the guide has other steps")
    };
    let run = async |commands: &str| {
        let mut shell = sandbox::command("sh")?;
        shell.args(["-ec", commands]).env("PATH", tools::path()?).env("HOME", folder.path());
        shell.env("KUBECONFIG", gated.kube.kubeconfig());
        process::run(shell).await
    };
    run(credentials).await?;
    gated.kube.apply_yaml(manifests).await?;
    run(wait).await?;
    stored.set_key("during", "the copy").await?;
    let before = stored.get().await?;
    server.process.kill();
    run(cutover).await?;

    let tenant = Tenant(gated.kube.object(API_VERSION, "EtcdTenant", &gated.team, "guest"));
    let (access, left_at) = (tenant.access().await?, old.revision().await?);
    server.restart_on(&access).await?;
    assert_eq!(stored.get().await?, before);
    let raw =
        access.get("/registry/secrets/default/stored").await?.context("it is not in the tenant")?;
    assert!(raw.starts_with("k8s:enc:aescbc:v1:one:") && !raw.contains("plaintext"));
    // It names the resourceVersion that it read from the old etcd.
    stored.patch(json!({"metadata": {"resourceVersion": before["metadata"]["resourceVersion"]}, "stringData": {"after": "it"}})).await?;
    assert!(stored.text("/metadata/resourceVersion").await?.parse::<i64>()? > left_at);
    assert!(gated.kube.object(API_VERSION, "EtcdTenantImport", "", &name).is_ready().await?);
    run(cleanup).await?;
    old.stop();
    assert_eq!(keys(&stored.data().await?), ["after", "during", "word"]);
    Ok(())
}
