//! Damage is found, and retention deletes nothing that is needed or foreign.

use std::fs;

use super::*;
use crate::encryption::tests::new_identity;
use crate::format::Fault;
use crate::log::{self, Addition};

/// Two bases, each with a log after it. Returns the revisions that were written.
async fn record_two_bases(rig: &mut Rig) -> Result<(Running, Vec<i64>)> {
    let (running, mut revisions) = (rig.record(), Vec::new());
    rig.saved(&running).await?;
    for round in 0..4 {
        rig.client.put(format!("/plain-name/{round}"), "plain-value", None).await?;
        revisions.push(rig.saved(&running).await?);
        if round == 1 {
            rig.take_base(&running).await?;
        }
    }
    Ok((running, revisions))
}

#[tokio::test(flavor = "multi_thread")]
async fn any_missing_cut_or_altered_object_and_a_wrong_key_are_found() -> Result<()> {
    let keys = || Keys::parse(new_identity().as_bytes());
    let mut rig = Rig::start(keys()?).await?;
    let (running, revisions) = record_two_bases(&mut rig).await?;
    let work = running._task;
    drop(running.recorder);
    work.join_all().await;
    let (store, files) = (&rig.settings.store, rig.files()?);
    assert!(files.len() >= 10 && rig.verify(store).await?.is_empty());
    // The segments from before the first base are not needed.
    let first = rig.catalog().await?.chains[0].bases()[0].first_segment;
    let is_unneeded = |file: &PathBuf| {
        (0..first).any(|it| file.ends_with(crate::layout::Name::Segment(it).to_string()))
    };
    let files = Vec::from_iter(files.into_iter().filter(|file| !is_unneeded(file)));

    let targets = [(Target::Revision(revisions[0]), revisions[0]), (Target::Latest, revisions[3])];
    for (index, file) in files.iter().enumerate() {
        let whole = fs::read(file)?;
        assert!(!String::from_utf8_lossy(&whole).contains("plain-"));
        let altered = |at: usize| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat();
        let mut variants = [0, 11, 15, 20, 60, whole.len() - 1].map(altered).map(Some).to_vec();
        variants.extend([0, 30, whole.len() - 1].map(|length| Some(whole[..length].to_vec())));
        variants.extend([
            None,
            Some([&whole[..], b"\n"].concat()),
            Some(fs::read(&files[(index + 1) % files.len()])?),
        ]);
        for (number, variant) in variants.into_iter().enumerate() {
            variant.map_or_else(|| fs::remove_file(file), |bytes| fs::write(file, bytes))?;
            let what = format!("variant {number} of {}", file.display());
            assert!(!rig.verify(store).await.context(what.clone())?.is_empty(), "{what}");
            for (target, revision) in targets {
                let restored = async {
                    read(
                        &Catalog::read(store, &cluster()).await?.snapshot(target, None).await?,
                        KeyRange::all(),
                        None,
                    )
                    .await
                };
                match restored.await {
                    Ok(keys) => assert_eq!(keys, rig.keys_at(revision).await?, "{what}"),
                    Err(error) => {
                        assert!(matches!(error, Error::Damaged(_)), "{what}: {error:?}");
                        // The loss of the chain's end costs only the latest keys.
                        let is_end = file.ends_with("head") || index + 1 == files.len();
                        assert!(!is_end || target == Target::Latest, "{what}: {error:?}");
                    }
                }
            }
        }
        fs::write(file, whole)?;
    }

    for (keys, cause) in [(keys()?, "another key"), (Keys::default(), "no age identity")] {
        let store = Store::open(Location::Folder(rig.folder.path().into()), None, keys)?;
        let damage = rig.verify(&store).await?;
        assert!(
            matches!(&damage[..], [Error::Damaged(message)] if message.contains(cause)),
            "{damage:?}"
        );
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_that_does_not_add_up_to_the_next_base_is_never_used() -> Result<()> {
    let mut rig = Rig::start(Keys::default()).await?;
    let running = rig.record();
    rig.saved(&running).await?;
    drop(running);
    // The log gets only one of a transaction's two puts, as it would from an etcd that drops an event.
    let puts = ["seen", "dropped"].map(|key| etcd_client::TxnOp::put(key, "1", None));
    rig.client.txn(etcd_client::Txn::new().and_then(puts)).await?;
    rig.client.put("later", "1", None).await?;
    let revision = rig.etcd.revision().await?;
    let mut changes = rig.keys_at(revision).await?;
    changes.retain(|entry| [&b"seen"[..], b"later"].contains(&&*entry.key));
    changes.sort_by_key(|entry| entry.mod_revision);
    let chain = rig.catalog().await?.chains.remove(0);
    log::append(&rig.settings.store, &chain, Addition { changes, ..Addition::default() }).await?;

    let running = rig.record();
    rig.take_base(&running).await?;
    let catalog = rig.catalog().await?;
    let (bases, windows) = (catalog.chains[0].bases(), catalog.chains[0].windows());
    assert_eq!((bases[0].fault, windows[0].from), (Some(Fault::Diverged), bases[1].time));
    assert!(matches!(
        catalog.snapshot(Target::Revision(revision - 1), None).await,
        Err(Error::Damaged(_))
    ));
    assert!(
        running.recorder.handle().progress().is_damaged()
            && !rig.verify(&catalog.store).await?.is_empty()
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_object_or_a_wiped_store_leaves_the_windows_and_leads_to_a_new_base() -> Result<()> {
    let mut rig = Rig::start(Keys::default()).await?;
    rig.settings.audit_interval = Duration::from_millis(100);
    let (running, _) = record_two_bases(&mut rig).await?;
    let handle = running.recorder.handle();
    let has_recovered = async |since: i64| {
        let windows = handle.progress().windows();
        ensure!(windows.last().is_some_and(|it| it.from > since), "{windows:?}");
        Ok(windows)
    };
    let last_base =
        rig.files()?.into_iter().rfind(|it| it.ends_with("000000")).context("no part")?;
    let (lost, first) = (crate::clock::now(), handle.progress().windows()[0].from);
    fs::remove_file(last_base)?;
    let windows = eventually("a new base", async || has_recovered(lost).await).await?;
    assert_eq!(windows[0].from, first);

    let wiped = crate::clock::now();
    fs::rename(rig.folder.path().join("platform"), rig.folder.path().join("elsewhere"))?;
    let windows = eventually("a new chain", async || has_recovered(wiped).await).await?;
    assert!(windows[0].from > wiped, "{windows:?}");
    let latest = rig.catalog().await?.snapshot(Target::Latest, None).await?;
    assert_eq!(read(&latest, KeyRange::all(), None).await?, rig.keys_at(0).await?);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn retention_deletes_old_bases_and_chains_and_nothing_that_is_not_its_own() -> Result<()> {
    let mut rig = Rig::start(Keys::default()).await?;
    let mut other = Rig::start(Keys::default()).await?;
    other.settings.store = rig.settings.store.clone();
    other.saved(&other.record()).await?;
    let mut foreign = rig.files()?;
    foreign.retain(|file| !file.to_string_lossy().contains('#'));
    rig.saved(&rig.record()).await?;
    let old = rig.folder.path().join(format!("platform/hub/{}.2", rig.timeline.id));

    // Another key begins another chain, and the first stays readable.
    let keys = Keys::parse(new_identity().as_bytes())?;
    rig.settings.store = Store::open(Location::Folder(rig.folder.path().into()), None, keys)?;
    (rig.settings.audit_interval, rig.settings.keeps_all) = (Duration::from_millis(100), true);
    rig.settings.retention = Duration::from_secs(1);
    let (running, revisions) = record_two_bases(&mut rig).await?;
    let current = old.with_extension("3");
    for file in
        [old.join("notes"), current.join("log/000000000001.bak"), current.join("base/README")]
    {
        fs::write(&file, "mine")?;
        foreign.push(file);
    }
    assert_eq!(rig.catalog().await?.chains.len(), 3);
    let is_trimmed = async |rig: &Rig| {
        let catalog = rig.catalog().await?;
        let bases = Vec::from_iter(catalog.chains.iter().map(|chain| chain.bases().len()));
        ensure!(
            bases == [1, 1]
                && !old.join("head").exists()
                && !current.join("log/000000000001").exists(),
            "{bases:?}"
        );
        Ok(catalog)
    };
    rig.settings.keeps_all = false;
    running.recorder.update(rig.settings.clone());
    let catalog = eventually("the old backups to go", async || is_trimmed(&rig).await).await?;

    assert!(
        foreign.iter().all(|file| file.exists()) && rig.verify(&catalog.store).await?.is_empty()
    );
    assert_eq!(current.join("base").read_dir()?.count(), 2);
    for revision in &revisions[1..] {
        let snapshot =
            catalog.snapshot(Target::Revision(*revision), Some(&rig.timeline.store_id)).await?;
        assert_eq!(read(&snapshot, KeyRange::all(), None).await?, rig.keys_at(*revision).await?);
    }
    Ok(())
}
