//! All that a platform team relies on, once on each series of etcd.

use crate::{
    keep_etcd_small::{MIB, churn, sizes},
    support::*,
};

/// So that each new connection of the operator's meets the learner's refusal.
fn learner_first(etcd: &Etcd) -> Vec<String> {
    etcd.learner.iter().chain(&etcd.members).map(|member| member.endpoint.clone()).collect()
}

async fn serves_tenants(version: Version, members: usize) -> Result<()> {
    let etcd = Etcd::builder().version(version).clients(Clients::MutualTls).members(members);
    let folder = testbed::sandbox::Folder::new("backups")?;
    let scene = Scene::with(|operator| operator.set("--backup-dir", &folder.file(""))).await?;
    let (etcd, vault) = (etcd.with_learner().start().await?, Vault::folder(folder.path()));
    let learner = etcd.learner.as_ref().context("no learner")?;
    let spec = scene.issuer("hub-ca", &etcd.client_ca).await?;
    let hub = scene.apply_cluster("hub", &etcd.root().at([learner.endpoint.clone()]), spec).await?;
    hub.not_ready_saying("Unreachable", &["learner"]).await?;
    hub.patch_spec(json!({"endpoints": learner_first(&etcd)})).await?;
    hub.ready().await?;
    hub.wait_unhealthy(&[&learner.name]).await?;
    assert_eq!(hub.text("/status/version").await?, version.number()?);
    assert_eq!(hub.field(&format!("/status/members/{members}/learner")).await?, true);

    let spec = json!({"deletionPolicy": "Delete"});
    let by_password = scene.tenant(&hub, "by-password", spec.clone()).await?;
    let by_certificate = scene.tenant(&hub, "by-cert", with_fields(spec, &tls_mode())).await?;
    // The client of these tests does not fail over.
    hub.patch_spec(json!({"endpoints": etcd.endpoints()})).await?;
    hub.ready().await?;
    let tenants = [&by_password, &by_certificate];
    for (tenant, neighbour) in tenants.into_iter().zip(tenants.into_iter().rev()) {
        tenant.config_map().wait_key("endpoints", &etcd.endpoints().join(",")).await?;
        tenant.works().await?.ensure_denied(&neighbour.key("key")).await?;
    }
    warns_of_what_this_release_denies(&hub, &by_certificate).await?;

    let (first, second) = tokio::try_join!(
        rotates_and_repairs(&etcd, tenants[0]),
        rotates_and_repairs(&etcd, tenants[1])
    )?;
    holds_to_a_quota(&hub, &by_password).await?;
    scene.apply_store(&vault).await?;
    backs_up_and_restores(&etcd, &hub, &by_password).await?;
    vault.command("verify", &[]).await?;
    compacts_and_defragments(&etcd, &hub, &by_certificate).await?;

    for (tenant, access) in tenants.into_iter().zip([first, second]) {
        tenant.delete().await?;
        tenant.gone().await?;
        access.ensure_denied(&tenant.key("key")).await?;
        assert_eq!(etcd.root().list(&tenant.prefix()).await?, data([]));
        assert_eq!(tenant.accounts(&etcd).await?, [""; 0]);
    }
    Ok(())
}

async fn warns_of_what_this_release_denies(hub: &Cluster, tenant: &Tenant) -> Result<()> {
    let status = tenant.access().await?.call(async |client| client.status().await).await;
    match (status, hub.condition("StatusAllowed").await.ok()) {
        (Ok(_), None) => {}
        (Err(denial), Some(warning)) if denial.to_string().contains("permission denied") => {
            ensure!(warning.status == "False" && warning.says(&["kube-apiserver", "upgrade to"]))
        }
        mismatch => anyhow::bail!("{mismatch:?}"),
    }
    Ok(())
}

/// Returns the credentials that are left.
async fn rotates_and_repairs(etcd: &Etcd, tenant: &Tenant) -> Result<Access> {
    let old = tenant.access().await?;
    old.put(&tenant.key("key"), "kept").await?;
    tenant.annotate(ROTATE, "1").await?;
    let new = tenant.works_without(&old).await?;
    tenant.revoked(&old).await?;

    let role = tenant.identity();
    etcd.ctl(&["role", "grant-permission", &role, "--prefix", "readwrite", "wider/"]).await?;
    tenant.wait_event("DriftRepaired").await?;
    new.ensure_denied("wider/key").await?;
    assert_eq!(new.get(&tenant.key("key")).await?.as_deref(), Some("kept"));
    Ok(new)
}

async fn holds_to_a_quota(hub: &Cluster, tenant: &Tenant) -> Result<()> {
    let (access, key) = (tenant.access().await?, tenant.key("big"));
    access.put(&key, &"x".repeat(2048)).await?;
    hub.patch_spec(json!({"tenantQuota": {"bytes": "1Ki", "action": "ReadOnly"}})).await?;
    tenant.not_ready("QuotaExceeded").await?;
    access.ensure_write_denied(&key).await?;
    assert!(access.get(&key).await?.is_some());
    hub.patch_spec(json!({"tenantQuota": null})).await?;
    tenant.works().await.map(drop)
}

async fn backs_up_and_restores(etcd: &Etcd, hub: &Cluster, tenant: &Tenant) -> Result<()> {
    hub.patch_spec(backup_spec(json!({}))).await?;
    hub.wait_condition("BackedUp", "True").await?;
    let access = tenant.works().await?;
    access.put(&tenant.key("logged"), "1").await?;
    let (revision, keys) = (etcd.revision().await?, tenant.keys_in(etcd).await?);
    delete_prefix(&access, &tenant.prefix()).await?;
    tenant.restore("back", json!({"revision": revision})).await?;
    assert_eq!(tenant.keys_in(etcd).await?, keys);
    hub.patch_spec(json!({"backup": null})).await
}

async fn compacts_and_defragments(etcd: &Etcd, hub: &Cluster, tenant: &Tenant) -> Result<()> {
    let (access, key) = (tenant.access().await?, tenant.key("churn"));
    churn(&access, &key, 72).await?;
    hub.patch_spec(json!({"maintenance": {"compactAfter": "1s", "defragment": true}})).await?;
    hub.eventually("the space to be given back", async || {
        // A member counts the pages that a compaction freed only at its next writes.
        etcd.root().put("small", "").await?;
        let sizes = sizes(etcd).await?;
        ensure!(sizes.iter().all(|size| *size < 8 * MIB), "{sizes:?}");
        Ok(())
    })
    .await?;
    assert_eq!(tenant.works().await?.get(&key).await?.map(|value| value.len()), Some(MIB));
    Ok(())
}

#[tokio::test]
async fn etcd_3_4() -> Result<()> {
    serves_tenants(Version::V3_4, 3).await
}

#[tokio::test]
async fn an_early_etcd_3_5() -> Result<()> {
    serves_tenants(Version::Early3_5, 1).await
}

#[tokio::test]
async fn etcd_3_5() -> Result<()> {
    serves_tenants(Version::V3_5, 1).await
}

#[tokio::test]
async fn etcd_3_6() -> Result<()> {
    serves_tenants(Version::V3_6, 3).await
}

#[tokio::test]
async fn etcd_3_7() -> Result<()> {
    serves_tenants(Version::V3_7, 3).await
}

#[tokio::test]
async fn a_live_tenant_moves_up_through_the_releases_and_back() -> Result<()> {
    let scene = Scene::start().await?;
    let side = async |name, version| {
        let etcd = Etcd::builder().version(version).with_learner().start().await?;
        let root = etcd.root().at(learner_first(&etcd));
        let cluster = scene.apply_cluster(name, &root, json!({})).await?;
        cluster.ready().await?;
        anyhow::Ok((etcd, cluster))
    };
    let (five, six, seven) = tokio::try_join!(
        side("five", Version::V3_5),
        side("six", Version::V3_6),
        side("seven", Version::V3_7)
    )?;
    // The client of these tests does not fail over.
    let detours = [&five, &six, &seven]
        .map(|(etcd, _)| (learner_first(etcd).remove(0), etcd.endpoints().remove(0)));
    let (tenant, detours) = (scene.tenant(&five.1, "app", json!({})).await?, Data::from(detours));
    let access = async || anyhow::Ok(detour(tenant.access().await?, &detours));
    let (mut client, leased) = (access().await?.connect().await?, tenant.key("leased"));
    let lease = client.lease_grant(3600, None).await?.id();
    client.put(leased.as_str(), "", Some(etcd_client::PutOptions::new().with_lease(lease))).await?;

    let load = Workload::start(&tenant, &detours);
    for (step, pair) in [&five, &six, &seven, &six, &five].windows(2).enumerate() {
        let ((source, from), (target, to)) = (pair[0], pair[1]);
        load.goes_on().await?;
        migrate(&tenant, &step.to_string(), from, to, json!({})).await?.ready().await?;
        tenant.ready().await?;
        let access = access().await?;
        assert_eq!(access.endpoints[0], target.endpoints()[0]);
        ensure_confined(&access, &tenant.prefix()).await?;
        assert_eq!(tenant.accounts(source).await?, [""; 0]);
        let held = access.call(async |client| client.get(leased.as_str(), None).await).await?;
        assert_eq!(held.kvs().first().map(|pair| pair.lease()), Some(lease));
    }
    let history = load.finish().await?;
    for (etcd, _) in [&five, &six, &seven] {
        assert!(history.changes.iter().any(|change| change.endpoint == etcd.endpoints()[0]));
    }
    history.ensure_held_by(&access().await?).await
}
