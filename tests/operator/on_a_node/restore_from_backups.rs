//! A whole cluster comes back from its backups alone.

use std::{fs, path::PathBuf};

use etcd_client::{LeaseTimeToLiveOptions, PutOptions};
use testbed::{sandbox::Folder, wait::PATIENCE};
use tokio::time::timeout;

use super::restore_managed_clusters::ensure_watch_fails_loudly;
use crate::support::*;

/// Leased keys are restored one by one, which leaves time to kill the operator.
const LEASED: usize = 1000;
const LEASE: i64 = 42;
const LOADING: &str = "_etcdetcetc/loading";

/// What is known of a Kubernetes and an etcd that are gone.
struct Lost {
    vault: Vault,
    store_id: String,
    revision: i64,
    /// All but the operator's own.
    keys: Data,
    /// A second at which the tenant `app` had only `colour=red`.
    earlier: String,
    password: Access,
    folder: Folder,
}

async fn keys_of(root: &Access) -> Result<Data> {
    let mut keys = root.list("/").await?;
    keys.extend(root.list("stray").await?);
    Ok(keys)
}

async fn back_up_and_lose(namespaces: Namespaces) -> Result<Lost> {
    let etcd = Etcd::builder().clients(Clients::MutualTls);
    let (plane, etcd) = tokio::try_join!(ControlPlane::start(OPERATOR), etcd.start())?;
    let folder = Folder::new("backups")?;
    let scene =
        Scene::on(&plane, namespaces, |it| it.set("--backup-dir", &folder.file(""))).await?;
    let vault = Vault::folder(&folder.path().join("vault")).encrypted();
    let store = scene.apply_store(&vault).await?;
    let spec = with_fields(backup_spec(json!({})), &scene.issuer("ca", &etcd.client_ca).await?);
    fill(&etcd.root(), "stray/", 2000, 1000).await?;
    let hub = scene.apply_cluster("hub", &etcd.root(), spec).await?;
    hub.wait_condition("BackedUp", "True").await?;
    let old = BackedUp { scene, etcd, hub, store, vault, folder };

    let (app, password) = old.app("app", &[("colour", "red")]).await?;
    let secure = old.tenant(&old.hub, "secure", tls_mode()).await?;
    secure.works().await?.put(&secure.key("colour"), "green").await?;
    let (deleted, _) = old.app("deleted", &[("colour", "grey")]).await?;
    deleted.delete().await?;
    deleted.gone().await?;
    let earlier = app.moment().await?;
    password.put(&app.key("colour"), "blue").await?;
    let mut client = secure.access().await?.connect().await?;
    client.lease_grant(900, Some(etcd_client::LeaseGrantOptions::new().with_id(LEASE))).await?;
    for number in 0..LEASED {
        let leased = PutOptions::new().with_lease(LEASE);
        client.put(secure.key(&format!("waiter/{number:04}")), "", Some(leased)).await?;
    }

    let (revision, keys) = (old.saved().await?, keys_of(&old.etcd.root()).await?);
    let store_id = old.hub.text("/status/storeId").await?;
    old.operator.kill();
    let BackedUp { vault, folder, .. } = old;
    Ok(Lost { vault, store_id, revision, keys, earlier, password, folder })
}

fn from_backup(scene: &Scene) -> Value {
    let cluster = json!({"namespace": scene.platform, "name": "hub"});
    let backup = json!({"storeRef": {"name": "vault"}, "cluster": cluster});
    json!({"replicas": 1, "deletionPolicy": "Delete", "bootstrap": {"backup": backup}})
}

/// Returns the file that it cut, and what that held.
fn cut_the_base(vault: &Vault) -> Result<(PathBuf, Vec<u8>)> {
    let is_in_base = |file: &PathBuf| file.iter().any(|name| name == "base");
    let part = vault.files()?.into_iter().find(is_in_base).context("there is no base")?;
    let whole = fs::read(&part)?;
    fs::write(&part, &whole[..whole.len() / 2])?;
    Ok((part, whole))
}

/// Applies the cluster with one mistake after another, and corrects each.
async fn apply_with_mistakes(scene: &Scene, lost: &Lost) -> Result<Managed> {
    scene.apply_store(&lost.vault.clone().encrypted()).await?;
    let hub = scene.apply_managed("hub", from_backup(scene)).await?;
    hub.not_ready_saying("BackupDamaged", &["/head"]).await?;

    let (part, whole) = cut_the_base(&lost.vault)?;
    scene.apply_store(&lost.vault).await?;
    hub.not_ready_saying("BackupDamaged", &["/base/"]).await?;

    let at = |time: Value| json!({"bootstrap": {"backup": {"time": time}}});
    hub.edit(at(json!("2020-01-01T00:00:00Z"))).await?;
    fs::write(part, whole)?;
    let (from, until) = lost.vault.windows().await?.pop().context("there is no window")?;
    hub.not_ready_saying("NotRecoverable", &[&from.to_string(), &until.to_string()]).await?;
    for kind in ["EtcdMember", "PersistentVolumeClaim", "StatefulSet", "Pod"] {
        ensure!(hub.parts(kind).await?.is_empty(), "there is a {kind} already");
    }
    hub.edit(at(Value::Null)).await?;
    Ok(hub)
}

/// Kills the operator once it has written `key`, and checks that the load was not done by then.
async fn interrupt(scene: &Scene, hub: &Managed, lost: &Lost, key: &str) -> Result<()> {
    // Damage that comes after the check holds the load back until the test is connected.
    hub.eventually("its choice", async || hub.text("/status/restoredFrom/chain").await).await?;
    let (part, whole) = cut_the_base(&lost.vault)?;
    hub.not_ready("BackupDamaged").await?;
    let endpoints = data([("endpoints", &format!("https://{}:2379", scene.host("hub-client")))]);
    let connect = async || {
        // A login works only if auth is on, as it has to be before any key is there.
        let root = Access::from_outputs(&hub.admin_secret.data().await?, &endpoints)?;
        let mut client = root.connect().await?;
        let mut watch = client.watch(key, None).await?;
        watch.message().await?;
        Ok((client, watch))
    };
    let (mut client, mut watch) = hub.eventually("a connection", connect).await?;
    fs::write(part, whole)?;
    hub.explain(timeout(PATIENCE, watch.message()).await.context("nothing is written")).await??;
    scene.operator.kill();
    ensure!(client.get(LOADING, None).await?.count() == 1, "the load was over before the kill");
    ensure!(!hub.is_ready().await? && hub.field("/status/storeId").await?.is_null());
    Ok(())
}

/// A part of one backup must neither be mixed with another, nor pass for the whole.
async fn ensure_only_the_same_backup_goes_on(
    scene: &Scene,
    hub: &Managed,
    lost: &Lost,
) -> Result<()> {
    hub.edit(json!({"bootstrap": {"backup": {"time": lost.earlier}}})).await?;
    scene.operator.restart()?;
    hub.not_ready_saying("TargetNotEmpty", &["a part of", "deletionPolicy: Delete"]).await?;
    hub.edit(json!({"bootstrap": null})).await?;
    hub.not_ready_saying("RestoreFailed", &["only a part"]).await?;
    hub.edit(from_backup(scene)).await
}

async fn ensure_it_says_it_has_no_backup(scene: &Scene, hub: &Managed, app: &Tenant) -> Result<()> {
    let table = scene.kube.kubectl(&["get", "etcdcluster", "-n", &scene.platform]).await?;
    ensure!(table.contains("BACKUP") && table.contains("NotConfigured"), "{table}");
    let condition = app.wait_condition("BackedUp", "False").await?;
    ensure!(condition.reason == "NotConfigured", "{condition:?}");
    let series =
        format!(r#"cluster_backup_configured{{namespace="{}",name="hub"}}"#, hub.namespace);
    Listener::of(&scene.operator).await?.wait_metric(&series, |it| it == 0.0).await.map(drop)
}

async fn ensure_whole_once_ready(hub: &Managed, lost: &Lost) -> Result<()> {
    hub.ready().await?;
    let root = hub.root().await?;
    assert!(keys_of(&root).await? == lost.keys, "the keys differ");
    assert_eq!(root.get(LOADING).await?, None);
    let with_keys = || Some(LeaseTimeToLiveOptions::new().with_keys());
    let lease = root.call(async |it| it.lease_time_to_live(LEASE, with_keys()).await).await?;
    assert_eq!((lease.granted_ttl(), lease.keys().len()), (900, LEASED));
    assert_ne!(hub.text("/status/storeId").await?, lost.store_id);
    assert!(hub.revision().await? > lost.revision + 1_000_000);
    hub.wait_event("Restored").await?;
    Ok(())
}

async fn ensure_tenants_are_back(
    hub: &Managed,
    lost: &Lost,
    app: &Tenant,
    secure: &Tenant,
) -> Result<()> {
    let (colour, access) = (app.key("colour"), app.works().await?);
    assert_eq!(access.get(&colour).await?.as_deref(), Some("blue"));
    let green = secure.works().await?.get(&secure.key("colour")).await?;
    assert_eq!(green.as_deref(), Some("green"));
    ensure_watch_fails_loudly(&access, &colour, lost.revision + 1).await?;
    Access { login: lost.password.login.clone(), ..access.clone() }.ensure_denied(&colour).await?;
    let root = hub.root().await?;
    let (users, roles) =
        root.call(async |it| Ok((it.user_list().await?, it.role_list().await?))).await?;
    let accounts = [users.users(), roles.roles()].concat();
    assert!(!accounts.iter().any(|name| name.contains("deleted")), "{accounts:?}");

    app.restore("earlier", json!({"time": lost.earlier})).await?;
    assert_eq!(access.get(&colour).await?.as_deref(), Some("red"));
    Ok(())
}

/// Loses etcd alone, with a write that the backup lacks. The tenants stay.
async fn lose_only_etcd(scene: &Scene, hub: &Managed, app: &Tenant, secure: &Tenant) -> Result<()> {
    let (colour, access) = (app.key("colour"), app.access().await?);
    hub.patch_spec(backup_spec(json!({}))).await?;
    app.wait_condition("BackedUp", "True").await?;
    hub.patch_spec(json!({"backup": null})).await?;
    app.wait_condition("BackedUp", "False").await?;
    access.put(&colour, "too late").await?;
    let seen = hub.revision().await?;
    hub.pause().await?;
    hub.annotate(ABANDON, "true").await?;
    hub.delete().await?;
    hub.gone().await?;
    let hub = scene.managed("hub", from_backup(scene)).await?;
    for (tenant, expected) in [(app, "red"), (secure, "green")] {
        follow_advice(tenant, "DataLost", ACCEPT_DATA_LOSS).await?;
        let found = tenant.works().await?.get(&tenant.key("colour")).await?;
        assert_eq!(found.as_deref(), Some(expected));
    }
    ensure_watch_fails_loudly(&hub.root().await?, &colour, seen + 1).await
}

#[tokio::test]
async fn a_cluster_comes_back_in_a_new_kubernetes_and_then_in_the_same_one() -> Result<()> {
    on_node(async |node| {
        let namespaces = Namespaces::without_neighbour();
        // Unboxed, the steps overflow the stack of a debug build.
        let lost = Box::pin(back_up_and_lose(namespaces.clone())).await?;
        let folder = lost.folder.file("");
        let scene =
            Scene::on(&node.plane, namespaces, |it| it.set("--backup-dir", &folder)).await?;
        let hub = Box::pin(apply_with_mistakes(&scene, &lost)).await?;
        // One tenant is applied with the cluster, as GitOps would, and one afterwards.
        let app = scene.apply_tenant(&hub, "app", json!({})).await?;
        let waiter = format!("/{}_secure/waiter/0000", scene.team);
        Box::pin(interrupt(&scene, &hub, &lost, &waiter)).await?;
        Box::pin(ensure_only_the_same_backup_goes_on(&scene, &hub, &lost)).await?;
        Box::pin(ensure_whole_once_ready(&hub, &lost)).await?;
        let secure = scene.tenant(&hub, "secure", tls_mode()).await?;
        Box::pin(ensure_tenants_are_back(&hub, &lost, &app, &secure)).await?;
        Box::pin(ensure_it_says_it_has_no_backup(&scene, &hub, &app)).await?;
        Box::pin(lose_only_etcd(&scene, &hub, &app, &secure)).await
    })
    .await
}
