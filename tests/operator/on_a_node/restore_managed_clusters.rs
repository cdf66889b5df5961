//! Starting a managed cluster from data, or at a high revision.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use etcd_client::WatchOptions;
use testbed::node::FIXED_CLASS;

use crate::support::*;

async fn revision(access: &Access, key: &str) -> Result<i64> {
    let reply = access.call(async |client| client.get(key, None).await).await?;
    Ok(reply.header().context("no header")?.revision())
}

pub async fn ensure_watch_fails_loudly(access: &Access, key: &str, from: i64) -> Result<()> {
    let options = WatchOptions::new().with_start_revision(from);
    let mut client = access.connect().await?;
    let mut watch = client.watch(key, Some(options)).await?;
    for _ in 0..2 {
        let reply = tokio::time::timeout(Duration::from_secs(20), watch.message()).await??;
        if reply.context("the watch ended")?.compact_revision() > from {
            return Ok(());
        }
    }
    anyhow::bail!("the watch was not told to start anew")
}

/// A claim that is bound with no pod.
pub fn backups_claim(namespace: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"namespace": namespace, "name": "backups"},
        "spec": {"storageClassName": FIXED_CLASS, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    })
}

/// Saves a snapshot of `hub` as `hub.db` on the claim `backups`, and returns the file.
async fn save_snapshot(node: &Node, hub: &Managed) -> Result<PathBuf> {
    let claim = hub.kube().apply(backups_claim(&hub.namespace)).await?;
    let file = node.files_of(&claim).await?.join("hub.db");
    let save = ["snapshot", "save", &file.display().to_string()];
    hub.root().await?.etcdctl(Version::DEFAULT, &save).await?;
    // The pod that restores it is not root.
    fs::set_permissions(&file, fs::Permissions::from_mode(0o644))?;
    Ok(file)
}

/// Deletes both, and keeps the claims.
async fn take_down(app: &Tenant, hub: &Managed) -> Result<()> {
    hub.delete().await?;
    app.delete().await?;
    hub.gone().await?;
    hub.eventually("the pods to go", async || {
        hub.parts("Pod").await?.is_empty().then_some(()).context("they stay")
    })
    .await
}

#[tokio::test]
async fn a_cluster_comes_back_from_a_snapshot_and_from_a_retained_claim() -> Result<()> {
    on_node(async |node| {
        let scene = Scene::start().await?;
        let from = |snapshot: Value| json!({"replicas": 1, "bootstrap": {"snapshot": snapshot}});
        let old = scene.managed("hub", json!({"replicas": 1})).await?;
        let app = scene.tenant(&old, "app", tls_mode()).await?;
        let (access, key) = (app.works().await?, app.key("precious"));
        access.put(&key, "saved").await?;
        let password = old.admin_secret.data().await?["password"].clone();

        let file = save_snapshot(node, &old).await?;
        let whole = fs::read(&file)?;
        fs::write(file.with_file_name("short.db"), &whole[..whole.len() / 2])?;
        access.put(&key, "too late").await?;
        let seen = revision(&access, &key).await?;
        take_down(&app, &old).await?;

        let spec = from(json!({"claimName": "backups", "path": "typo.db"}));
        let hub = scene.apply_managed("hub", spec).await?;
        hub.not_ready_saying("RestoreFailed", &["typo.db"]).await?;
        hub.edit(from(json!({"path": "short.db"}))).await?;
        hub.eventually("the second failure", async || {
            let ready = hub.condition("Ready").await?;
            ensure!(ready.reason == "RestoreFailed" && !ready.says(&["typo.db"]), "{ready:?}");
            Ok(())
        })
        .await?;
        assert!(hub.parts("StatefulSet").await?.is_empty());
        hub.edit(json!({"replicas": 2, "bootstrap": {"snapshot": {"path": "hub.db"}}})).await?;
        hub.settled().await?;
        // The snapshot has the deleted tenant's user, and the cluster has the same CA.
        access.ensure_denied(&key).await?;
        hub.wait_event("RolledBack").await?;
        let app = scene.tenant(&hub, "app", tls_mode()).await?;
        let access = app.works().await?;
        assert_eq!(access.get(&key).await?.as_deref(), Some("saved"));
        assert!(revision(&access, &key).await? > seen + 1_000_000);
        ensure_watch_fails_loudly(&access, &key, seen + 1).await?;

        access.put(&key, "on the claim").await?;
        let claim = hub.members().await?.remove(1);
        let seen = revision(&access, &key).await?;
        take_down(&app, &hub).await?;
        let used = from(json!({"claimName": "backups", "path": "hub.db"}));
        let hub = scene.apply_managed("hub", used.clone()).await?;
        hub.not_ready_saying("DataExists", &[&claim, "this very snapshot"]).await?;
        let hub = scene.apply_managed("hub", json!({"replicas": 1})).await?;
        let told = hub.not_ready_saying("DataExists", &[&claim, "snapshot.claimName"]).await?;
        assert!(!told.says(&["(stale)"]), "{told:?}");
        // A restore that is called off opens no way round.
        hub.edit(from(json!({"claimName": "backups", "path": "typo.db"}))).await?;
        hub.not_ready("RestoreFailed").await?;
        hub.edit(json!({"bootstrap": null})).await?;
        hub.not_ready("DataExists").await?;
        assert!(hub.parts("StatefulSet").await?.is_empty());
        hub.edit(from(json!({"claimName": claim}))).await?;
        hub.settled().await?;
        let access = scene.tenant(&hub, "app", json!({})).await?.works().await?;
        assert_eq!(access.get(&key).await?.as_deref(), Some("on the claim"));
        assert!(hub.claim(&claim).exists().await?);
        assert!(revision(&access, &key).await? > seen);
        let seen = revision(&access, &key).await?;

        // With no certificate to make it root, the operator needs the password in the snapshot.
        let spec = with_fields(used, &json!({"tls": {"client": "ServerOnly"}}));
        let copy = scene.apply_managed("copy", spec.clone()).await?;
        copy.not_ready_saying("AuthFailed", &["tls.adminSecretRef"]).await?;
        scene.apply_secret(&scene.platform, "old", &data([("password", &password)])).await?;
        copy.edit(json!({"tls": {"adminSecretRef": {"name": "old"}}})).await?;
        copy.settled().await?;
        assert_eq!(copy.root().await?.get(&key).await?.as_deref(), Some("saved"));
        assert!(copy.revision().await? > seen, "an older file took the revision back");

        // The way out that the condition names restores one file twice.
        copy.root().await?.put(&key, "given up").await?;
        let seen = copy.revision().await?;
        copy.delete().await?;
        copy.gone().await?;
        let copy = scene.apply_managed("copy", spec).await?;
        let told = copy.not_ready_saying("DataExists", &["kubectl label"]).await?.message;
        let command = told.split('`').nth(1).context("no command")?;
        let args = command.split(' ').skip(1).chain(["--namespace", &scene.platform]);
        scene.kube.kubectl(&Vec::from_iter(args)).await?;
        copy.settled().await?;
        let root = copy.root().await?;
        assert_eq!(root.get(&key).await?.as_deref(), Some("saved"));
        ensure_watch_fails_loudly(&root, &key, seen + 1).await?;
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_tenant_at_a_high_revision_moves_into_a_cluster_that_starts_higher() -> Result<()> {
    on_node(async |node| {
        let scene = Scene::installed(node, json!({})).await?;
        let at = |revision: i64| json!({"replicas": 1, "bootstrap": {"minRevision": revision}});
        let high = scene.apply_managed("high", at(1_000_000_000)).await?;
        let higher = scene.apply_managed("higher", at(2_000_000_000)).await?;
        let existing = node.etcd().start().await?;
        let hub = scene.hub(&existing).await?;
        let app = scene.tenant(&hub, "app", json!({})).await?;
        let (ticker, key) = (Ticker::start(&app).await?, app.key("any"));
        high.settled().await?;
        higher.settled().await?;

        migrate(&app, "in", &hub, &high, json!({"deleteSourceAfter": "1s"})).await?.ready().await?;
        ticker.goes_on().await?;
        assert!(revision(&app.works().await?, &key).await? >= 1_000_000_000);

        let back = migrate(&app, "back", &high, &hub, json!({})).await?;
        back.not_ready_saying("RevisionGapTooLarge", &["bootstrap.minRevision"]).await?;
        back.delete().await?;
        back.gone().await?;
        migrate(&app, "on", &high, &higher, json!({})).await?.ready().await?;
        assert!(revision(&app.works().await?, &key).await? >= 2_000_000_000);
        ticker.finish().await?;

        // Another cluster's data does not list the member, and that must not cost it its claim.
        let (member, other) = (higher.members().await?.remove(0), high.members().await?.remove(0));
        let (own, foreign) =
            (higher.data_of(node, &member).await?, high.data_of(node, &other).await?);
        tokio::try_join!(high.pause(), higher.pause())?;
        fs::rename(&own, own.with_file_name("aside"))?;
        fs::rename(&foreign, &own)?;
        higher.scale(1).await?;
        higher.not_ready_saying("StoreChanged", &["put its own data back"]).await?;
        higher.pause().await?;
        fs::rename(&own, &foreign)?;
        fs::rename(own.with_file_name("aside"), &own)?;
        higher.scale(1).await?;
        higher.settled().await?;
        assert!(!app.works().await?.list(&app.prefix()).await?.is_empty());
        Ok(())
    })
    .await
}
