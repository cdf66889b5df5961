//! The operator takes over what the last release stored.

pub mod baseline;
pub mod fixture;

use self::{
    baseline::{Baseline, tenant},
    fixture::{Fixture, PLATFORM, TEAM},
};
use crate::support::*;

#[tokio::test]
async fn tenants_are_taken_over_unchanged_and_their_moves_finish() -> Result<()> {
    let plane = shared_plane().await?;
    let kube = plane.admin().await?;
    let mut fixture = Fixture::open(&kube, "4518a11/external").await?;
    let hub = start_etcd(&mut fixture, "hub").await?;
    let spare = start_etcd(&mut fixture, "spare").await?;
    fixture.create(|_| true).await?;
    fixture.write_statuses().await?;
    for (name, etcd) in [("hub", &hub), ("spare", &spare)] {
        fixture.fill(name, etcd).await?;
        let admin = kube.secret(PLATFORM, &format!("{name}-root"));
        admin.patch(json!({"stringData": etcd.root().secret()})).await?;
    }

    // The copy is half done, and the tenant goes on changing keys that it has reached.
    let moving = tenant(&kube, "moving");
    let copied = spare.root().list(&moving.prefix()).await?;
    assert!((2..hub.root().list(&moving.prefix()).await?.len()).contains(&copied.len()));
    let (access, changed) = (moving.access().await?, Vec::from_iter(copied.into_keys()));
    access.put(&changed[0], "changed").await?;
    access.call(async |client| client.delete(changed[1].as_str(), None).await).await?;

    let roots = vec![hub.root(), spare.root()];
    let baseline = Baseline::take(&kube, roots, Some(moving.prefix())).await?;
    let keys = access.list(&moving.prefix()).await?;
    let operator = Operator::builder(plane).namespace(PLATFORM).namespace(TEAM).start()?;
    kube.show_log_on_failure(operator.process.log_path());
    let copying = kube.object(API_VERSION, "EtcdTenantMigration", "", "upgraded-copying");
    copying.wait_condition("Synced", "True").await?;
    baseline.ensure_holds().await?;

    cut_over(&copying).await?;
    copying.ready().await?;
    let arrived = moving.works().await?;
    assert_eq!((&arrived.endpoints, &arrived.login), (&spare.endpoints(), &access.login));
    assert_eq!(arrived.list(&moving.prefix()).await?, keys);
    assert_eq!(moving.accounts(&hub).await?, [""; 0]);

    the_stale_copy_goes_when_due(&kube, &hub, &spare).await?;
    retained_keys_go_to_a_namesake(&kube).await
}

/// An empty etcd under the stored CA, which takes the place of the one that `cluster` had.
async fn start_etcd(fixture: &mut Fixture, cluster: &str) -> Result<Etcd> {
    let pem = |key| fixture.text("Secret", &format!("{cluster}-ca"), &format!("/stringData/{key}"));
    let ca = Authority::from_pem(&pem("tls.crt")?, &pem("tls.key")?);
    let etcd = Etcd::builder().clients(Clients::MutualTls).server_ca(&ca).client_ca(&ca);
    let etcd = etcd.start().await?;
    let status = etcd.root().call(async |client| client.status().await).await?;
    let header = status.header().context("no header")?;
    for (pointer, here) in [
        ("/spec/endpoints/0", etcd.members[0].endpoint.clone()),
        ("/status/members/0/endpoint", etcd.members[0].endpoint.clone()),
        ("/status/members/0/id", format!("{:016x}", header.member_id())),
        ("/status/clusterId", format!("{:016x}", header.cluster_id())),
    ] {
        fixture.substitute(fixture.text("EtcdCluster", cluster, pointer)?, here);
    }
    Ok(etcd)
}

async fn the_stale_copy_goes_when_due(kube: &Kube, source: &Etcd, target: &Etcd) -> Result<()> {
    let prefix = tenant(kube, "moved").prefix();
    let live = target.root().list(&prefix).await?;
    assert_eq!(source.root().list(&prefix).await?.len(), 3);

    let completed = kube.object(API_VERSION, "EtcdTenantMigration", "", "upgraded-completed");
    completed.patch_spec(json!({"deleteSourceAfter": "1s"})).await?;
    completed.wait_field("/status/sourceKeysDeleted", json!(true)).await?;
    assert_eq!(source.root().list(&prefix).await?, Data::new());
    assert_eq!(target.root().list(&prefix).await?, live);
    Ok(())
}

async fn retained_keys_go_to_a_namesake(kube: &Kube) -> Result<()> {
    let spec = json!({"clusterRef": {"namespace": PLATFORM, "name": "hub"}});
    let again =
        Tenant(kube.apply(manifest("EtcdTenant", TEAM, "retained", spec, json!({}))).await?);
    let expected = data([(&again.key("000"), "v0"), (&again.key("001"), "v1")]);
    assert_eq!(again.works().await?.list(&again.prefix()).await?, expected);
    Ok(())
}
