//! A tenant deletes all its keys, and gets them back from one base and its log.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use etcd_client::{DeleteOptions, GetOptions};
use serde_json::{Value, json};
use testbed::S3Proxy;

use super::{
    KEYS_PER_TENANT, Site,
    vault::{Vault, mebibytes},
};
use crate::{
    Bench,
    fleet::Order,
    keys::VALUE_BYTES,
    poll::until,
    report::{Samples, Target},
    stage::{API_VERSION, TEAM},
};

pub async fn measure(
    bench: &mut Bench,
    site: &Site<'_>,
    vault: &Vault<'_>,
    proxy: &S3Proxy,
) -> Result<()> {
    let [mut time, mut read, mut bucket, mut share] = <[Samples; 4]>::default();
    let mut root = site.hub.admin.connect().await?;
    // It ends once the log is current, so that reopening the store is not counted below.
    let first = site.tenants.first().context("there is no tenant")?;
    restore(site, first, "flush", json!({"dryRun": true})).await?;
    for (run, tenant) in site.tenants.iter().cycle().take(bench.runs).enumerate() {
        let all = || Some(GetOptions::new().with_prefix());
        let before = root.get(tenant.prefix(), all()).await?;
        let revision = before.header().context("no header")?.revision();
        root.delete(tenant.prefix(), Some(DeleteOptions::new().with_prefix())).await?;
        let bytes = vault.bytes().await?;

        proxy.reset();
        let start = Instant::now();
        restore(site, tenant, &format!("undo-{run}"), json!({"revision": revision})).await?;
        time.add_seconds(start.elapsed());
        let bytes_read = proxy.bytes_read();
        read.add(mebibytes(bytes_read));
        bucket.add(mebibytes(bytes));
        share.add(100.0 * bytes_read as f64 / bytes as f64);

        ensure!(bytes_read >= (KEYS_PER_TENANT * VALUE_BYTES) as u64, "the proxy missed reads");
        let after = root.get(tenant.prefix(), all()).await?;
        let [before, after] = [&before, &after]
            .map(|reply| Vec::from_iter(reply.kvs().iter().map(|kv| (kv.key(), kv.value()))));
        ensure!(after.len() == KEYS_PER_TENANT && after == before, "other keys came back");
    }
    let objects = vault.objects().await?;
    let bases = objects.iter().filter(|it| it.location.filename() == Some("index")).count();
    ensure!(bases == 1, "the bucket has {bases} bases, which would flatter the share");

    let report = &mut bench.report;
    let time = report.figure(&site.label("restoring one tenant"), &time, "s");
    report.figure("what it reads", &read, "MiB");
    report.figure("the bucket: a base, and the log of one round", &bucket, "MiB");
    report.target(&site.label("a restore"), time, "s", Target::AtMost(5.0));
    let what = site.label("what a restore reads of the bucket");
    report.target(&what, share.median(), "%", Target::AtMost(5.0));
    Ok(())
}

async fn restore(site: &Site<'_>, tenant: &Order, name: &str, mut spec: Value) -> Result<()> {
    spec["tenantRef"] = json!({"name": tenant.name});
    let (kind, metadata) = ("EtcdTenantRestore", json!({"namespace": TEAM, "name": name}));
    let manifest =
        json!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec});
    let restore = site.stage.kube.apply(manifest).await?;
    let is_complete = async || {
        let phase = restore.field("/status/phase").await?;
        ensure!(phase != "Failed", "it has failed");
        Ok(phase == "Completed")
    };
    restore.explain(until(is_complete).await).await
}
