//! A whole etcd comes back with its leases, and gets no ID until it is whole.

use etcd_client::PutOptions;

use super::*;
use crate::restore::Load;

#[tokio::test(flavor = "multi_thread")]
async fn a_load_keeps_leases_and_their_order_and_goes_on_after_an_interruption() -> Result<()> {
    let mut rig = Rig::start(Keys::default()).await?;
    // More leased bytes than one pass holds. The waiters' order is not that of their names.
    for number in (0..14).rev() {
        let lease =
            PutOptions::new().with_lease(rig.client.lease_grant(600 + number, None).await?.id());
        rig.client.put(format!("/lock/{number:02}"), vec![0; 1_500_000], Some(lease)).await?;
    }
    rig.client.put("/plain", "1", None).await?;
    let running = rig.record();
    let revision = rig.saved(&running).await?;
    let catalog = rig.catalog().await?;
    let load =
        Load::of_store(&catalog, catalog.snapshot(Target::Latest, None).await?, None).await?;

    let (target, connection) = start_etcd().await?;
    let interrupted = tokio::sync::Notify::new();
    tokio::select! {
        ended = load.run(Arc::clone(&connection), |_| interrupted.notify_one()) => anyhow::bail!("{ended:?}"),
        () = interrupted.notified() => {}
    }
    connection.assign_store_id().await?;
    assert_eq!(connection.report().await?.store_id, None);
    rig.client.put("/plain", "2", None).await?;
    rig.saved(&running).await?;
    let later = rig.catalog().await?.snapshot(Target::Latest, None).await?;
    let mixed =
        Load::of_store(&catalog, later, None).await?.run(Arc::clone(&connection), drop).await;
    assert!(matches!(mixed, Err(Error::TargetNotEmpty(_))), "{mixed:?}");
    load.run(Arc::clone(&connection), drop).await?;
    assert!(connection.report().await?.store_id.is_some_and(|id| id != rig.timeline.store_id));

    let in_order = |mut keys: Vec<Entry>| {
        keys.retain(|it| it.key.starts_with(b"/"));
        keys.sort_by_key(|it| (it.lease == 0, it.create_revision));
        Vec::from_iter(keys.into_iter().map(|it| (it.key, it.value, it.lease)))
    };
    let expected = in_order(rig.keys_at(revision).await?);
    rig.client = target.root().connect().await?;
    assert!(in_order(rig.keys_at(0).await?) == expected && expected.len() == 15);
    assert_eq!(connection.granted_ttl(expected[0].2).await?, Some(613));
    assert!(matches!(load.run(connection, drop).await, Err(Error::TargetNotEmpty(_))));
    Ok(())
}
