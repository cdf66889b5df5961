//! The store, the operator and etcd fail, and what is left is a whole backup or a recorded gap.

use std::sync::Arc;

use jiff::Timestamp;

use crate::support::*;

/// Checks that the command finds no damage, and gives exactly what etcd has under `/` at `revision`.
async fn ensure_whole(backed_up: &BackedUp, revision: i64) -> Result<()> {
    let (vault, plain) = (&backed_up.vault, Etcd::builder().auth_off().start().await?);
    vault.command("verify", &[]).await?;
    vault
        .restore_into(&backed_up.hub, &plain.root(), &["--revision", &revision.to_string()])
        .await?;
    let at = || Some(etcd_client::GetOptions::new().with_prefix().with_revision(revision));
    let had = backed_up.etcd.root().call(async |client| client.get("/", at()).await).await?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let had: Data = had.kvs().iter().map(|kv| (text(kv.key()), text(kv.value()))).collect();
    ensure!(
        !had.is_empty() && plain.root().list("/").await? == had,
        "the keys differ at {revision}"
    );
    Ok(())
}

#[tokio::test]
async fn an_etcd_that_is_destroyed_under_a_writer_loses_at_most_the_interval_and_two_seconds()
-> Result<()> {
    let backup = json!({"flushInterval": "2s"});
    let backed_up = BackedUp::with(Etcd::builder(), |it| it, backup, |it| it).await?;
    let (app, access) = backed_up.app("app", &[]).await?;
    let (mut client, began, mut answered) = (access.connect().await?, Timestamp::now(), Vec::new());
    while Timestamp::now() < began + Duration::from_millis(7900) {
        client.put(app.key(&answered.len().to_string()), "", None).await?;
        answered.push(Timestamp::now());
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    // The operator goes too, so that it cannot store what it has received.
    backed_up.operator.kill();
    backed_up.etcd.wipe().await?;

    backed_up.vault.restore_into(&backed_up.hub, &backed_up.etcd.root(), &[]).await?;
    let kept = app.keys_in(&backed_up.etcd).await?;
    assert!((0..kept.len()).all(|number| kept.contains_key(&number.to_string())));
    let lost = answered
        .last()
        .zip(answered.get(kept.len()))
        .map(|(last, first)| last.duration_since(*first));
    println!(
        "{} of {} writes are kept, and those of {lost:?} are lost",
        kept.len(),
        answered.len()
    );
    assert!(lost.unwrap_or_default().as_secs_f64() <= 4.0, "{lost:?}");
    Ok(())
}

#[tokio::test]
async fn a_failing_store_blocks_no_tenant_and_the_log_catches_up() -> Result<()> {
    let (backed_up, proxy) = BackedUp::in_bucket(json!({})).await?;
    let (hub, (app, _)) = (&backed_up.hub, backed_up.app("app", &[]).await?);
    let load = Workload::start(&app, &Data::new());
    let mut revisions = Vec::new();
    let faults = [
        (S3Fault::Down, "Unreachable"),
        (S3Fault::Denied, "AccessDenied"),
        (S3Fault::Full, "Unreachable"),
    ];
    for (number, (fault, reason)) in faults.into_iter().enumerate() {
        proxy.set(fault);
        backed_up.store.not_ready(reason).await?;
        backed_up.tenant(hub, &format!("new-{number}"), json!({})).await?.ensure_works().await?;
        load.goes_on().await?;
        revisions.push(backed_up.etcd.revision().await?);
    }
    assert!(hub.wait_condition("BackedUp", "False").await?.says(&["behind"]));
    app.wait_condition("BackedUp", "False").await?;
    hub.wait_event("BackupFailed").await?;
    assert!(hub.is_ready().await? && app.is_ready().await?);

    for fault in [S3Fault::Stalled, S3Fault::Slow(Duration::from_millis(150))] {
        proxy.set(fault);
        load.goes_on().await?;
    }
    hub.wait_condition("BackedUp", "True").await?;
    proxy.set(S3Fault::None);
    load.finish().await?;
    revisions.push(backed_up.saved().await?);
    backed_up.store.ready().await?;
    for revision in [revisions[1], revisions[3]] {
        ensure_whole(&backed_up, revision).await?;
    }
    Ok(())
}

#[tokio::test]
async fn compaction_waits_for_a_store_that_works_and_not_for_one_that_is_down() -> Result<()> {
    let (backed_up, proxy) = BackedUp::in_bucket(json!({"flushInterval": "1h"})).await?;
    let (hub, root) = (&backed_up.hub, backed_up.etcd.root());
    let has = async |revision: i64| {
        let at = || Some(etcd_client::GetOptions::new().with_revision(revision));
        root.call(async |client| client.get("/key", at()).await).await.map(drop)
    };
    hub.patch_spec(json!({"maintenance": {"compactAfter": "1s"}})).await?;
    for value in ["1", "2", "3"] {
        root.put("/key", value).await?;
    }
    let unsaved = backed_up.etcd.revision().await? - 2;
    hub.throughout(A_RESYNC, "the history is kept", async || has(unsaved).await).await?;

    proxy.set(S3Fault::Down);
    hub.patch_spec(backup_spec(json!({}))).await?;
    hub.eventually("the compaction", async || has(unsaved).await.err().context("it is kept"))
        .await?;
    proxy.set(S3Fault::None);
    hub.wait_event("BackupGap").await?;
    ensure_whole(&backed_up, backed_up.saved().await?).await?;
    let plain = Etcd::builder().auth_off().start().await?;
    let missed = backed_up
        .vault
        .restore_into(hub, &plain.root(), &["--revision", &unsaved.to_string()])
        .await;
    assert!(missed.is_err_and(|error| error.to_string().contains("no backup has the revision")));
    let has_two_windows = async || hub.text("/status/backup/earlierWindows/0/until").await;
    assert!(
        hub.eventually("an earlier window", has_two_windows).await?
            < hub.text("/status/backup/lastBase").await?
    );
    Ok(())
}

#[tokio::test]
async fn an_operator_that_is_killed_after_any_write_to_the_store_leaves_a_whole_backup()
-> Result<()> {
    let (backed_up, proxy) = BackedUp::in_bucket(json!({"retention": "1s"})).await?;
    let (hub, operator, root) = (&backed_up.hub, &backed_up.operator, backed_up.etcd.root());
    let direct = Vault { endpoint: Some(shared_s3().await?.endpoint()), ..backed_up.vault.clone() };
    let mut struck: Vec<String> = Vec::new();
    let is_complete = |struck: &[String]| {
        let has = |kind: fn(&str) -> bool| struck.iter().any(|write| kind(write));
        has(|it| it.contains("/_probe/"))
            && has(|it| it.contains("/log/"))
            && has(|it| it.ends_with("/head"))
            && has(|it| it.contains("/base/") && it.ends_with("/000000"))
            && has(|it| it.ends_with("/index"))
    };
    // Each start probes the store, writes the log, takes and verifies a base, and deletes the one
    // before. The order varies, so it goes round again until a kill has come after each kind.
    for (trial, write) in (1..=16).chain((3..=10).cycle().take(48)).enumerate() {
        if trial >= 16 && is_complete(&struck) {
            break;
        }
        operator.kill();
        hub.annotate(TAKE_BASE, &trial.to_string()).await?;
        let process = Arc::clone(&operator.process);
        proxy.after_write(write, move || process.kill());
        operator.restart()?;
        let has_struck = async || {
            root.put(&format!("/key/{write}"), &Timestamp::now().to_string()).await?;
            proxy.struck().context("it has not")
        };
        struck.push(hub.eventually("the fault to strike", has_struck).await?);
        direct.command("verify", &[]).await.with_context(|| format!("after {struck:#?}"))?;
    }
    assert!(is_complete(&struck), "{struck:#?}");
    // Or a base that is still due would replace the one that the command is reading.
    hub.patch_spec(json!({"backup": {"retention": "1h"}})).await?;
    operator.restart()?;
    ensure_whole(&backed_up, backed_up.saved().await?).await
}

#[tokio::test]
async fn two_operators_at_once_write_one_whole_backup() -> Result<()> {
    let backed_up = BackedUp::start().await?;
    let (app, _) = backed_up.app("app", &[]).await?;
    let rival =
        Operator::builder(shared_plane().await?).set("--backup-dir", &backed_up.folder.file(""));
    let rival = rival.namespace(&backed_up.platform).namespace(&backed_up.team).start()?;
    let load = Workload::start(&app, &Data::new());
    let has_conflict = async || {
        let logs = rival.log() + &backed_up.operator.log();
        logs.contains("another process writes").then_some(()).context("none yet")
    };
    eventually("the two to collide", has_conflict).await?;
    backed_up.take_base().await?;
    let during = backed_up.etcd.revision().await?;
    rival.kill();
    load.finish().await?;
    ensure_whole(&backed_up, backed_up.saved().await?).await?;
    ensure_whole(&backed_up, during).await
}

#[tokio::test]
async fn a_tenant_gets_back_what_a_restored_or_a_replaced_etcd_has_lost() -> Result<()> {
    let backed_up = BackedUp::start().await?;
    let (hub, etcd) = (&backed_up.hub, &backed_up.etcd);
    let (app, access) = backed_up.app("app", &[("old", "1")]).await?;
    let snapshot = etcd.snapshot().await?;
    access.put(&app.key("new"), "1").await?;
    app.wait_field("/status/usage/keys", json!(2)).await?;
    let (time, whole) = (app.moment().await?, app.keys_in(etcd).await?);

    etcd.restore(&snapshot, &[]).await?;
    app.not_ready("DataLost").await?;
    assert_eq!(counts(&app.restore("latest", json!({})).await?), json!([1, 0, 1, 0]));
    follow_advice(&app, "DataLost", ACCEPT_DATA_LOSS).await?;
    app.ready().await?;
    assert_eq!(app.keys_in(etcd).await?, whole);
    let has_two_windows = async || hub.text("/status/backup/earlierWindows/0/until").await;
    hub.eventually("an earlier window", has_two_windows).await?;

    backed_up.saved().await?;
    let first_id = hub.text("/status/storeId").await?;
    etcd.wipe().await?;
    hub.wait_condition("BackedUp", "False").await?;
    follow_advice(hub, "StoreChanged", ACCEPT_STORE).await?;
    app.restore("replaced", json!({"time": time})).await?;
    assert_eq!(app.works().await?.list(&app.prefix()).await?.len(), 2);
    assert_eq!(app.keys_in(etcd).await?, whole);
    // The newest backup is now that of an etcd that started empty.
    let plain = Etcd::builder().auth_off().start().await?;
    let latest = backed_up.vault.restore_into(hub, &plain.root(), &[]).await;
    assert!(latest.is_err_and(|error| error.to_string().contains("choose the store ID")));
    backed_up.vault.restore_into(hub, &plain.root(), &["--store-id", &first_id]).await?;
    assert_eq!(app.keys_in(&plain).await?, whole);
    backed_up.vault.command("verify", &[]).await.map(drop)
}

#[tokio::test]
async fn damage_or_a_wrong_key_stops_a_restore_before_it_writes() -> Result<()> {
    let backed_up = BackedUp::with(Etcd::builder(), Vault::encrypted, json!({}), |it| it).await?;
    let (etcd, vault) = (&backed_up.etcd, &backed_up.vault);
    let (app, access) = backed_up.app("app", &[]).await?;
    fill(&access, &app.prefix(), 30, 10_000).await?;
    backed_up.take_base().await?;
    let spec = json!({"revision": backed_up.saved().await?});
    delete_prefix(&access, &app.prefix()).await?;
    let revision = backed_up.saved().await?;

    // The last block, so that a restore that wrote as it read would have begun.
    let mut parts = vault.files()?;
    parts.retain(|file| file.ends_with("000000"));
    let part = parts
        .into_iter()
        .max_by_key(|file| file.metadata().map_or(0, |it| it.len()))
        .context("no part")?;
    let whole = std::fs::read(&part)?;
    std::fs::write(&part, [&whole[..whole.len() - 1], &[!whole[whole.len() - 1]]].concat())?;
    app.apply_restore("altered", spec.clone())
        .await?
        .not_ready_saying("BackupDamaged", &["is altered"])
        .await?;
    assert!(
        vault
            .command("verify", &[])
            .await
            .is_err_and(|error| error.to_string().contains("is altered"))
    );
    let plain = Etcd::builder().auth_off().start().await?;
    let into_plain = vault.restore_into(&backed_up.hub, &plain.root(), &[]).await;
    assert!(into_plain.is_err() && plain.revision().await? == 1);
    std::fs::write(&part, whole)?;

    let (key, new) = (backed_up.kube.secret(&backed_up.platform, "age"), new_identity());
    key.set_key("identity", &new).await?;
    let has_new_chain =
        async || vault.command("list", &[]).await.err().context("the old key still reads all");
    eventually("a chain under the new key", has_new_chain).await?;
    app.apply_restore("wrong-key", spec.clone())
        .await?
        .not_ready_saying("BackupDamaged", &["another key"])
        .await?;
    assert_eq!(etcd.revision().await?, revision);

    key.set_key("identity", &(new + vault.identity.as_deref().unwrap_or_default())).await?;
    let mut number = 0;
    let restored = async || {
        number += 1;
        app.restore(&format!("both-keys-{number}"), spec.clone()).await
    };
    assert_eq!(
        counts(&eventually("the old key to be read", restored).await?),
        json!([30, 0, 0, 0])
    );
    Ok(())
}

#[tokio::test]
async fn a_full_store_is_freed_by_retention_and_one_that_cannot_delete_still_gets_bases()
-> Result<()> {
    let (backed_up, proxy) = BackedUp::in_bucket(json!({})).await?;
    let (hub, root) = (&backed_up.hub, backed_up.etcd.root());
    let retain =
        async |retention: &str| hub.patch_spec(json!({"backup": {"retention": retention}})).await;
    backed_up.take_base().await?;
    proxy.reset();
    proxy.set(S3Fault::Full);
    root.put("/key", "1").await?;
    retain("1s").await?;
    let has_deleted = async || {
        proxy
            .writes()
            .into_iter()
            .find(|it| it.starts_with("DELETE") && it.contains("/base/"))
            .context("no")
    };
    hub.eventually("an old base to be deleted", has_deleted).await?;

    proxy.set(S3Fault::DenyDeletes);
    let listener = Listener::of(&backed_up.operator).await?;
    let series = format!(
        "cluster_backup_maintenance_failing{{namespace=\"{}\",name=\"hub\"}}",
        hub.namespace
    );
    listener.wait_metric(&series, |failing| failing == 1.0).await?;
    backed_up.take_base().await?;
    proxy.set(S3Fault::None);
    retain("1h").await?;
    listener.wait_metric(&series, |failing| failing == 0.0).await?;
    assert!(hub.events().await?.iter().all(|event| event.reason != "BackupDamaged"));
    ensure_whole(&backed_up, backed_up.saved().await?).await
}
