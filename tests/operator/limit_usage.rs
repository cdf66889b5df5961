//! The cluster's owner sees what each tenant stores, and caps it.

use etcd_client::{Txn, TxnOp};

use crate::support::*;

#[tokio::test]
async fn usage_counts_the_bytes_of_keys_and_values() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().start().await?);
    let tenant = scene.tenant(&scene.hub(&etcd).await?, "app", json!({})).await?;
    tenant.wait_field("/status/usage", json!({"keys": 0, "bytes": 0})).await?;
    etcd.root().put(&format!("/{}0", tenant.identity()), "not its own").await?;

    // Many keys, and more bytes than one gRPC reply may hold.
    let mut client = tenant.access().await?.connect().await?;
    let (mut keys, mut bytes) = (0, 0);
    for (batches, batch_size, value_size) in [(30, 101, 10), (6, 1, 1_000_000)] {
        for _ in 0..batches {
            let puts = (0..batch_size).map(|_| {
                let key = tenant.key(&keys.to_string());
                keys += 1;
                bytes += key.len() + value_size;
                TxnOp::put(key, vec![0xff; value_size], None)
            });
            client.txn(Txn::new().and_then(puts.collect::<Vec<_>>())).await?;
        }
    }
    tenant.wait_field("/status/usage", json!({"keys": keys, "bytes": bytes})).await?;
    let table = scene.kube.kubectl(&["-n", &scene.team, "get", "etcdtenants"]).await?;
    assert!(table.contains(&format!(" {keys} ")), "{table}");
    Ok(())
}

#[tokio::test]
async fn a_tenant_over_a_warn_quota_is_told_and_goes_on() -> Result<()> {
    let scene = Scene::start().await?;
    let quota = json!({"tenantQuota": {"bytes": "1Ki", "action": "Warn"}});
    let hub = scene.apply_cluster("hub", &shared_etcd().await?.root(), quota).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    tenant.wait_condition("WithinQuota", "True").await?;

    tenant.access().await?.put(&tenant.key("big"), &"x".repeat(2048)).await?;
    tenant.wait_condition("WithinQuota", "False").await?;
    assert!(tenant.wait_event("QuotaExceeded").await?.warning);
    let access = tenant.ensure_works().await?;

    access.put(&tenant.key("big"), "").await?;
    tenant.wait_condition("WithinQuota", "True").await.map(drop)
}

#[tokio::test]
async fn a_read_only_quota_stops_writes_until_the_owner_raises_it_or_removes_keys() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let quota = json!({"tenantQuota": {"bytes": "1Ki", "action": "ReadOnly"}});
    let hub = scene.apply_cluster("hub", &etcd.root(), quota).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    let neighbour = scene.tenant(&hub, "modest", json!({})).await?;
    let (access, key) = (tenant.access().await?, tenant.key("big"));
    let fill = async |size| {
        access.put(&key, &"x".repeat(size)).await?;
        tenant.not_ready("QuotaExceeded").await?;
        ensure!(access.get(&key).await?.is_some(), "reads must go on");
        access.ensure_write_denied(&key).await
    };

    fill(2048).await?;
    assert_eq!(etcd.grants_of(&tenant.identity()).await?, [Grant::read_only(&tenant.prefix())]);
    neighbour.ensure_works().await?;
    let raised = json!([{"namespace": scene.team, "name": "app", "quotaBytes": "4Ki"}]);
    hub.patch_spec(json!({"tenantOverrides": raised})).await?;
    tenant.works().await?;

    fill(8192).await?;
    etcd.ctl(&["del", &key]).await?;
    assert_eq!(tenant.works().await?, access);
    let events = tenant.events().await?;
    assert!(events.iter().all(|event| event.reason != "DriftRepaired"), "{events:?}");
    Ok(())
}
