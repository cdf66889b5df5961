//! A base, beside `etcdctl snapshot save` of the same etcd.

use std::time::Instant;

use anyhow::{Context, Result};
use jiff::Timestamp;
use testbed::{etcd::Version, sandbox::Folder};

use super::{
    Site,
    vault::{Vault, mebibytes},
};
use crate::{
    Bench,
    poll::until,
    report::{Samples, Target},
};

pub async fn measure(bench: &mut Bench, site: &Site<'_>) -> Result<()> {
    let [mut save, mut saved, mut take, mut taken, mut verify] = <[Samples; 5]>::default();
    let vault = Vault::begin(site, "bases").await?;
    for run in 0..bench.runs {
        let folder = Folder::new("snapshot")?;
        let (file, start) = (folder.file("saved.db"), Instant::now());
        // With root's certificate, as the operator has. A password would add a login.
        site.hub.admin.etcdctl(Version::DEFAULT, &["snapshot", "save", &file]).await?;
        save.add_seconds(start.elapsed());
        saved.add(mebibytes(std::fs::metadata(&file)?.len()));

        let (old, bytes) = (vault.status().await?, vault.bytes().await?);
        // The status has whole seconds, so only a later one shows as a change.
        for field in ["lastBase", "lastVerified"] {
            let time: Timestamp = old[field].as_str().context("no time")?.parse()?;
            until(async || Ok(Timestamp::now().as_second() > time.as_second())).await?;
        }
        let start = Instant::now();
        site.hub.object.annotate("etcdetcetc.io/backup", &run.to_string()).await?;
        vault.await_change("lastBase", &old["lastBase"]).await?;
        take.add_seconds(start.elapsed());
        let start = Instant::now();
        vault.await_change("lastVerified", &old["lastVerified"]).await?;
        verify.add_seconds(start.elapsed());
        taken.add(mebibytes(vault.bytes().await? - bytes));
    }
    vault.end().await?;

    let report = &mut bench.report;
    let save = report.figure(&site.label("etcdctl snapshot save"), &save, "s");
    let take = report.figure("a base", &take, "s");
    report.figure("its verification, afterwards", &verify, "s");
    let saved = report.figure("the size of the snapshot", &saved, "MiB");
    let taken = report.figure("the size of a base", &taken, "MiB");
    for (what, ratio, limit) in [("time", take / save, 2.0), ("size", taken / saved, 1.0)] {
        let what = site.label(&format!("a base / the snapshot, in {what}"));
        report.target(&what, ratio, "times", Target::AtMost(limit));
    }
    Ok(())
}
