//! A restore gives exactly what etcd had, and a window has no second that cannot be restored.

use etcd::timeline::Evidence;
use etcd_client::{DeleteOptions, PutOptions, Txn, TxnOp};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::clock::{Mark, now};
use crate::log::{self, Addition};

/// A seeded writer. It notes when each write was sent and answered, and its revision.
struct Writer {
    client: Client,
    random: StdRng,
    leases: Vec<i64>,
    acknowledged: Vec<(i64, i64, i64)>,
}

impl Writer {
    fn key(&mut self) -> Vec<u8> {
        let long = [b'x'; 200];
        let start: &[u8] = [&b"/a/"[..], b"/b/", b"/b0", b"\0", b"\xff\xff", &long]
            [self.random.random_range(0..6)];
        [start, &[self.random.random_range(b'a'..b'i')]].concat()
    }

    async fn write(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            let (key, other, sent) = (self.key(), self.key(), now());
            let size = if self.random.random_ratio(1, 60) {
                150_000
            } else {
                self.random.random_range(0..40)
            };
            let value: Vec<u8> = vec![self.random.random(); size];
            let header = match self.random.random_range(0..12) {
                0 => {
                    let range =
                        DeleteOptions::new().with_range([&key[..key.len() - 1], b"z"].concat());
                    self.client.delete(key, Some(range)).await?.take_header()
                }
                1 | 2 if key != other => {
                    let operations = [TxnOp::put(key, value, None), TxnOp::delete(other, None)];
                    self.client.txn(Txn::new().and_then(operations)).await?.take_header()
                }
                3 | 4 => {
                    // One in two expires by itself while the history goes on.
                    let ttl = if self.random.random() { 1 } else { 600 };
                    let lease = self.client.lease_grant(ttl, None).await?.id();
                    self.leases.extend((ttl > 1).then_some(lease));
                    match self
                        .client
                        .put(key, value, Some(PutOptions::new().with_lease(lease)))
                        .await
                    {
                        Err(error) if error.to_string().contains("lease not found") => continue,
                        reply => reply?.take_header(),
                    }
                }
                5 if let Some(lease) = self.leases.pop() => {
                    self.client.lease_revoke(lease).await?.take_header()
                }
                _ => self.client.put(key, value, None).await?.take_header(),
            };
            self.acknowledged.push((sent, now(), header.context("no header")?.revision()));
            tokio::time::sleep(Duration::from_millis(15)).await;
        }
        Ok(())
    }

    /// Whether etcd can have had `revision` during `second`.
    fn allows(&self, second: i64, revision: i64) -> bool {
        self.acknowledged.windows(2).all(|pair| {
            let ((_, _, before), (sent, answered, own)) = (pair[0], pair[1]);
            (answered >= second || own <= revision)
                && (sent <= second || own == before || revision <= own)
        })
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_revision_and_every_second_of_a_seeded_history_is_what_etcd_had() -> Result<()> {
    let mut rig = Rig::start(Keys::default()).await?;
    let random = StdRng::seed_from_u64(1);
    let mut writer =
        Writer { client: rig.client.clone(), random, leases: Vec::new(), acknowledged: Vec::new() };
    writer.write(20).await?;
    let running = rig.record();
    rig.saved(&running).await?;
    tokio::try_join!(writer.write(100), rig.take_base(&running))?;
    drop(running);
    let crashed = now();
    while now() < crashed + 3 {
        writer.write(10).await?;
    }
    // Two leaders at once.
    let (running, rival) = (rig.record(), rig.record());
    writer.write(100).await?;
    drop(rival);
    tokio::try_join!(writer.write(30), rig.take_base(&running))?;
    let last = rig.saved(&running).await?;
    drop(running);

    let catalog = rig.catalog().await?;
    let [chain] = &catalog.chains[..] else { anyhow::bail!("{} chains", catalog.chains.len()) };
    assert!(chain.bases().len() >= 3 && rig.verify(&catalog.store).await?.is_empty());
    for revision in *chain.revisions().start()..=last {
        let snapshot = catalog.snapshot(Target::Revision(revision), None).await?;
        let mut expected = rig.keys_at(revision).await?;
        let (range, budget) = match revision % 16 {
            0 => (KeyRange::all(), Some(2000)),
            1 => (KeyRange::under("/b/"), Some(0)),
            2 => (KeyRange::under(&format!("{}c", "x".repeat(200))), None),
            _ => (KeyRange::all(), None),
        };
        expected.retain(|entry| range.contains(&entry.key));
        assert!(read(&snapshot, range, budget).await? == expected, "at revision {revision}");
    }

    let windows = chain.windows();
    assert!(windows.len() > 1, "the crash left no gap in {windows:?}");
    for second in windows[0].from - 1..=now() + 1 {
        let is_reported = windows.iter().any(|it| (it.from..=it.until).contains(&second));
        match catalog.snapshot(Target::Time(second), None).await {
            Ok(snapshot) => {
                assert!(is_reported && writer.allows(second, snapshot.revision), "at {second}")
            }
            Err(error) => {
                assert!(!is_reported && matches!(error, Error::NotRecoverable(_)), "{error}")
            }
        }
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_compaction_at_the_last_revision_costs_nothing_and_one_past_it_leaves_a_gap() -> Result<()>
{
    let mut rig = Rig::start(Keys::default()).await?;
    let running = rig.record();
    rig.saved(&running).await?;
    rig.client.put("gone", "1", None).await?;
    rig.client.delete("gone", None).await?;
    let stored = rig.saved(&running).await?;
    drop(running);
    let physical = || Some(etcd_client::CompactionOptions::new().with_physical());
    rig.client.compact(stored, physical()).await?;
    rig.client.put("kept", "1", None).await?;
    let running = rig.record();
    let stored = rig.saved(&running).await?;
    drop(running);
    assert_eq!(rig.catalog().await?.chains.len(), 1);

    rig.client.delete("kept", None).await?;
    rig.client.put("later", "1", None).await?;
    rig.client.compact(stored + 1, physical()).await?;
    let running = rig.record();
    let last = rig.saved(&running).await?;
    let catalog = rig.catalog().await?;
    assert_eq!(
        Vec::from_iter(catalog.chains.iter().map(|it| *it.revisions().end())),
        [last, stored]
    );
    let missed = catalog.snapshot(Target::Revision(stored + 1), None).await;
    assert!(matches!(missed, Err(Error::NotRecoverable(_))));
    let latest = catalog.snapshot(Target::Latest, None).await?;
    assert_eq!(read(&latest, KeyRange::all(), None).await?, rig.keys_at(last).await?);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn an_etcd_that_went_back_and_caught_up_unseen_is_found_by_its_last_revision() -> Result<()> {
    let mut rig = Rig::start(Keys::default()).await?;
    let (snapshot, running) = (rig.etcd.snapshot().await?, rig.record());
    rig.saved(&running).await?;
    rig.client.put("key", "first history", None).await?;
    let stored = rig.saved(&running).await?;
    drop(running);
    rig.etcd.restore(&snapshot, &[]).await?;
    for _ in 0..2 {
        rig.etcd.root().put("key", "second history").await?;
    }
    // As after a restart of the operator, with no marker in etcd to show the restore.
    rig.settings.connection = Arc::new(Connection::new(rig.settings.connection.target.clone())?);
    rig.timeline = Arc::new(Timeline::new(
        rig.timeline.id.clone(),
        rig.timeline.id.clone(),
        Position::default(),
    ));
    let _running = rig.record();
    let evidence =
        eventually("the evidence", async || rig.timeline.evidence().context("none")).await?;
    assert_eq!(evidence, Evidence::Backup(stored));
    let latest = rig.catalog().await?.snapshot(Target::Latest, None).await?;
    assert_eq!(latest.get(b"key").await?.context("no key")?.value, b"first history");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revision_that_etcd_sends_in_fragments_is_stored_whole() -> Result<()> {
    let mut rig = Rig::start(Keys::default()).await?;
    let running = rig.record();
    rig.saved(&running).await?;
    for number in 0..30 {
        rig.client.put(format!("/large/{}{number}", "k".repeat(200_000)), "", None).await?;
    }
    rig.client.delete("/large/", Some(DeleteOptions::new().with_prefix())).await?;
    let last = rig.saved(&running).await?;
    let catalog = rig.catalog().await?;
    for revision in [last - 1, last] {
        let snapshot = catalog.snapshot(Target::Revision(revision), None).await?;
        assert!(read(&snapshot, KeyRange::all(), None).await? == rig.keys_at(revision).await?);
    }
    assert_eq!(catalog.chains.len(), 1);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_one_revision_puts_and_deletes_stays_deleted() -> Result<()> {
    let mut rig = Rig::start(Keys::default()).await?;
    rig.settings.flush_interval = Duration::from_secs(3600);
    let running = rig.record();
    rig.saved(&running).await?;
    for number in 0..200 {
        let key = format!("/{}", number * 37 % 200);
        let nested = [TxnOp::put(&*key, "1", None), TxnOp::delete(&*key, None)]
            .map(|it| TxnOp::txn(Txn::new().and_then([it])));
        rig.client.txn(Txn::new().and_then(nested)).await?;
    }
    rig.saved(&running).await?;
    let latest = rig.catalog().await?.snapshot(Target::Latest, None).await?;
    assert_eq!(read(&latest, KeyRange::under("/"), None).await?, []);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_whose_clock_was_ahead_ends_and_another_begins() -> Result<()> {
    let mut rig = Rig::start(Keys::default()).await?;
    let revision = rig.saved(&rig.record()).await?;
    let chain = rig.catalog().await?.chains.remove(0);
    let marks = vec![Mark { from: chain.seconds().end() + 1, until: now() + 86_400, revision }];
    log::append(&rig.settings.store, &chain, Addition { marks, ..Addition::default() }).await?;

    rig.client.put("key", "1", None).await?;
    let running = rig.record();
    let has_two = async || {
        let catalog = rig.catalog().await?;
        ensure!(catalog.chains.len() == 2 && !catalog.chains[0].windows().is_empty());
        Ok(catalog)
    };
    let catalog = eventually("a second chain", has_two).await?;
    let refused = catalog.snapshot(Target::Time(now() + 3600), None).await;
    assert!(matches!(refused, Err(Error::NotRecoverable(_))));
    assert!(running.recorder.handle().progress().windows().iter().all(|it| it.until <= now()));
    assert!(catalog.snapshot(Target::Latest, None).await?.get(b"key").await?.is_some());
    Ok(())
}
