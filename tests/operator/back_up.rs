//! A platform team sets up a backup store, gets it wrong, and reads what the backup can restore.

use std::path::PathBuf;

use jiff::Timestamp;
use testbed::{process, sandbox, sandbox::Folder};

use crate::support::*;

#[tokio::test]
async fn a_store_is_ready_only_once_every_call_works_and_names_what_is_wrong() -> Result<()> {
    let (s3, scene) = tokio::try_join!(shared_s3(), Scene::start())?;
    let authority = Authority::new("S3 CA")?;
    let proxy = s3.tls_proxy(&authority).await?;
    let mut vault = Vault::bucket(s3, proxy.url()).encrypted();
    let store = scene.apply_store(&vault).await?;
    store.not_ready_saying("Unreachable", &["certificate"]).await?;

    // As `echo` and an editor on Windows save them.
    vault.credentials.values_mut().for_each(|value| value.push('\n'));
    vault.credentials.insert("ca.crt".into(), authority.root().replace('\n', "\r\n"));
    scene.apply_store(&vault).await?.ready().await?;
    assert_eq!(store.field("/status/encrypted").await?, true);

    let (secret, key) =
        (scene.kube.secret(&scene.platform, "s3"), scene.kube.secret(&scene.platform, "age"));
    let faults = [
        (S3Fault::IgnoresConditions, "InvalidSpec", "If-None-Match"),
        (S3Fault::DenyDeletes, "AccessDenied", "delete"),
        (S3Fault::Full, "Unreachable", "507"),
    ];
    for (number, (fault, reason, phrase)) in faults.into_iter().enumerate() {
        proxy.set(fault);
        store.patch_spec(json!({"url": format!("{}/{number}", vault.url)})).await?;
        store.not_ready_saying(reason, &[phrase]).await?;
    }
    proxy.set(S3Fault::None);
    store.ready().await?;
    secret.set_key("AWS_SECRET_ACCESS_KEY", "hunter2").await?;
    store.not_ready_saying("AccessDenied", &["403"]).await?;
    secret.set_key("AWS_SECRET_ACCESS_KEY", "").await?;
    store.not_ready_saying("InvalidSecret", &["AWS_SECRET_ACCESS_KEY"]).await?;
    secret.delete().await?;
    store.not_ready_saying("SecretNotFound", &["credentialsSecretRef"]).await?;
    scene.apply_store(&vault).await?.ready().await?;
    key.set_key("identity", "AGE-SECRET-KEY-1HUNTER2").await?;
    store.not_ready_saying("InvalidSecret", &["age-keygen"]).await?;

    let apply = async |spec| {
        scene
            .kube
            .apply(manifest("EtcdBackupStore", &scene.platform, "other", spec, json!({})))
            .await
    };
    apply(json!({"url": "file:///tmp/x"}))
        .await?
        .not_ready_saying("InvalidSpec", &["--backup-dir"])
        .await?;
    let ambient = json!({"url": vault.url, "endpoint": proxy.url(), "ambientCredentials": true});
    apply(ambient).await?.not_ready_saying("InvalidSpec", &["--allow-ambient-credentials"]).await?;
    ensure_refused(apply(json!({"url": "s3://vault"})).await, "credentialsSecretRef")?;
    ensure_refused(apply(json!({"url": "https://s3.example.com/vault"})).await, "endpoint")?;

    let said = format!("{}{:?}", scene.operator.log(), store.events().await?).to_lowercase();
    let mut secrets = s3.credentials().into_values().chain(["hunter2".to_owned()]);
    assert!(secrets.all(|secret| !said.contains(&secret.to_lowercase())), "{said}");
    Ok(())
}

#[tokio::test]
async fn the_operators_own_identity_is_used_only_where_the_store_asks_for_it() -> Result<()> {
    let (s3, closed) = (shared_s3().await?, Port::reserve()?);
    let scene = Scene::with(|operator| {
        let operator = operator
            .switch("--allow-ambient-credentials")
            .env("AWS_METADATA_ENDPOINT", &closed.url("http"));
        s3.credentials().iter().fold(operator, |operator, (name, value)| operator.env(name, value))
    });
    let scene = scene.await?;
    let vault =
        Vault { credentials: s3.read_only_credentials(), ..Vault::bucket(s3, &s3.endpoint()) };
    let store = scene.apply_store(&vault).await?;
    store.not_ready("AccessDenied").await?;
    store.patch_spec(json!({"credentialsSecretRef": null, "ambientCredentials": true})).await?;
    store.ready().await?;
    Ok(())
}

#[tokio::test]
async fn an_idle_etcd_causes_no_upload_and_its_idle_time_can_be_restored() -> Result<()> {
    let (backed_up, proxy) = BackedUp::in_bucket(json!({})).await?;
    let (hub, (app, access)) = (&backed_up.hub, backed_up.app("app", &[("key", "1")]).await?);
    app.moment().await?;
    backed_up.take_base().await?;
    let status = hub.field("/status/backup").await?;
    assert!(
        ["recoverableFrom", "recoverableUntil", "lastBase", "lastVerified"]
            .iter()
            .all(|it| status[it].is_string()),
        "{status}"
    );
    let table =
        backed_up.kube.kubectl(&["get", "etcdc,etcdbs", "--namespace", &hub.namespace]).await?;
    assert!(table.contains("Current") && table.contains(&backed_up.vault.url), "{table}");

    let is_quiet = async || {
        proxy.reset();
        let no_writes = async || {
            proxy.writes().is_empty().then_some(()).with_context(|| format!("{:?}", proxy.writes()))
        };
        testbed::throughout(A_RESYNC * 2, "no upload", no_writes).await
    };
    // The base's first second may still be on its way.
    eventually("the uploads to stop", is_quiet).await?;
    let idle = Timestamp::now() - Duration::from_secs(3);
    backed_up.operator.restart()?;
    app.moment().await?;
    access.put(&app.key("key"), "2").await?;
    app.restore("back", json!({"time": idle.to_string()})).await?;
    assert_eq!(app.keys_in(&backed_up.etcd).await?, data([("key", "1")]));
    let bases = proxy.writes().into_iter().filter(|write| write.contains("/base/"));
    assert_eq!(bases.count(), 0, "the restart took a base");
    Ok(())
}

#[tokio::test]
async fn backed_up_says_what_is_missing_and_never_affects_ready() -> Result<()> {
    let backed_up = BackedUp::start().await?;
    let (hub, (app, access)) = (&backed_up.hub, backed_up.app("app", &[("key", "1")]).await?);
    let says = async |reason: &str| {
        let has_reason = async || {
            let found = hub.condition("BackedUp").await?;
            (found.reason == reason).then_some(()).with_context(|| format!("{found:?}"))
        };
        hub.eventually(reason, has_reason).await
    };
    let edit = async |backup: Value| hub.patch_spec(json!({"backup": backup})).await;
    ensure_refused(edit(json!({"schedule": "daily"})).await, "five fields")?;
    ensure_refused(edit(json!({"retention": "7d"})).await, "largest unit")?;
    ensure_refused(edit(json!({"retention": "0s"})).await, "retention")?;
    edit(json!({"schedule": "0 25 * * *"})).await?;
    says("InvalidSpec").await?;
    access.put(&app.key("key"), "2").await?;
    let revision = backed_up.saved().await?;

    edit(json!({"schedule": null, "storeRef": {"name": "typo"}})).await?;
    says("StoreNotFound").await?;
    assert!(!app.wait_condition("BackedUp", "False").await?.says(&["typo"]));
    hub.ready().await?;
    app.works().await?;
    access.put(&app.key("key"), "3").await?;
    let restore = app.apply_restore("back", json!({"revision": revision})).await?;
    restore.not_ready_saying("InProgress", &["undone"]).await?;

    // With no backup to undo it from, the old backups can still be restored.
    edit(Value::Null).await?;
    assert!(restore.ready().await?.says(&["cannot be undone"]));
    assert_eq!(app.keys_in(&backed_up.etcd).await?, data([("key", "2")]));
    hub.ready().await?;
    assert!(
        hub.field("/status/backup").await?.is_null() && hub.condition("BackedUp").await.is_err()
    );

    hub.patch_spec(backup_spec(json!({}))).await?;
    says("Current").await?;
    hub.annotate(PAUSED, "true").await?;
    says("Paused").await
}

#[tokio::test]
async fn the_command_shows_progress_on_a_terminal_and_not_in_a_pipe() -> Result<()> {
    let url = format!("file://{}", fixture().display());
    let identity = fixture().with_file_name("identity");
    let mut on_terminal = sandbox::command("script")?;
    on_terminal.envs([
        ("TERM", "xterm"),
        ("SHELL", "/bin/sh"),
        ("OPERATOR", OPERATOR),
        ("URL", &url),
    ]);
    let line = r#"stty cols 100; "$OPERATOR" backup verify "$URL" --identity "$IDENTITY""#;
    on_terminal.env("IDENTITY", &identity).args([
        "--quiet",
        "--return",
        "--command",
        line,
        "/dev/null",
    ]);
    assert!(process::run(on_terminal).await?.contains("Verifying platform"));
    let mut piped = sandbox::command(OPERATOR)?;
    piped.args(["backup", "verify", &url, "--identity"]).arg(identity);
    let output = process::output(piped).await?;
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    Ok(())
}

fn fixture() -> PathBuf {
    testbed::chart::in_checkout("tests/fixtures/backup-1/store")
}

#[tokio::test]
async fn a_backup_of_format_1_opens_whole() -> Result<()> {
    let identity = std::fs::read_to_string(fixture().with_file_name("identity"))?;
    let vault = Vault { identity: Some(identity), ..Vault::folder(&fixture()) };
    assert_eq!(vault.command("verify", &[]).await?.matches("whole").count(), 2);
    let expected = std::fs::read_to_string(fixture().with_file_name("expected.json"))?;
    let expected: Vec<(Vec<String>, Data)> = serde_json::from_str(&expected)?;
    let (plain, kube) =
        (Etcd::builder().auth_off().start().await?, shared_plane().await?.admin().await?);
    let hub = kube.object(API_VERSION, "EtcdCluster", "platform", "hub");
    assert!(expected.len() > 3);
    for (flags, keys) in expected {
        vault
            .restore_into(&hub, &plain.root(), &Vec::from_iter(flags.iter().map(String::as_str)))
            .await?;
        assert_eq!(plain.root().list("/").await?, keys, "{flags:?}");
        delete_prefix(&plain.root(), "").await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_command_restores_a_cluster_or_a_tenant_into_a_plain_etcd() -> Result<()> {
    let s3 = shared_s3().await?;
    let vault = Vault::bucket(s3, &s3.endpoint()).encrypted();
    let backed_up = BackedUp::with(Etcd::builder(), |_| vault, json!({}), |it| it).await?;
    let (hub, etcd) = (&backed_up.hub, &backed_up.etcd);
    let (app, access) = backed_up.app("app", &[("key", "1")]).await?;
    etcd.root().put("/registry/of-no-tenant", "1").await?;
    let time = app.moment().await?;
    access.put(&app.key("key"), "2").await?;
    backed_up.saved().await?;
    let expected = etcd.root().list("/").await?;
    backed_up.operator.kill();
    etcd.stop();

    let vault = Vault { credentials: s3.read_only_credentials(), ..backed_up.vault.clone() };
    assert!(vault.command("verify", &[]).await?.contains("whole"));
    let time_is_listed = |(from, until): &(Timestamp, Timestamp)| {
        (from.to_string()..=until.to_string()).contains(&time)
    };
    assert!(vault.windows().await?.iter().any(time_is_listed));
    let fails = |outcome: Result<String>, phrase: &str| {
        let message =
            format!("{:#}", outcome.err().with_context(|| format!("no failure for {phrase}"))?);
        message.contains(phrase).then_some(()).context(message)
    };
    fails(
        Vault { identity: None, ..vault.clone() }.command("verify", &[]).await,
        "no age identity",
    )?;
    fails(vault.clone().encrypted().command("list", &[]).await, "another key")?;
    fails(
        Vault { credentials: Data::new(), ..vault.clone() }.command("list", &[]).await,
        "AWS_ACCESS_KEY_ID",
    )?;
    fails(Vault::folder(Folder::new("empty")?.path()).command("verify", &[]).await, "no backup")?;

    let (plain, secured) = (
        Etcd::builder().clients(Clients::Plain).auth_off(),
        Etcd::builder().clients(Clients::MutualTls),
    );
    let (plain, secured) = tokio::try_join!(plain.start(), secured.version(Version::V3_4).start())?;
    let tenant = format!("--tenant={}/app", app.namespace);
    fails(
        vault.restore_into(hub, &plain.root(), &["--time=2020-01-01T00:00:00Z"]).await,
        "windows",
    )?;
    fails(vault.restore_into(hub, &plain.root(), &["--tenant=no/such"]).await, "no_such")?;
    plain.root().put("/mine", "1").await?;
    vault.restore_into(hub, &plain.root(), &[&tenant, "--time", &time]).await?;
    assert_eq!(plain.root().list("").await?, data([("/mine", "1"), (&app.key("key"), "1")]));
    fails(vault.restore_into(hub, &plain.root(), &[&tenant]).await, "keys there already")?;
    fails(vault.restore_into(hub, &plain.root(), &[]).await, "keys there already")?;

    let printed = vault.restore_into(hub, &secured.root(), &[]).await?;
    assert_eq!(secured.root().list("/").await?, expected);
    // Another Kubernetes serves the tenants with the owner ID that the command names.
    let owner_id = printed.split('"').nth(1).context("no owner ID")?;
    lose_objects(&[hub, &app]).await?;
    backed_up.operator.restart()?;
    let new = backed_up
        .apply_cluster("new", &secured.root().without_login(), json!({"ownerId": owner_id}))
        .await?;
    new.patch_spec(backed_up.issuer("new-ca", &secured.client_ca).await?).await?;
    let access = backed_up.tenant(&new, "app", tls_mode()).await?.works().await?;
    assert_eq!(access.get(&app.key("key")).await?.as_deref(), Some("2"));
    Ok(())
}
