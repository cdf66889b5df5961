//! Members die, tokens expire and whole stores are replaced.

use crate::support::*;

#[tokio::test]
async fn one_member_down_degrades_and_two_lose_the_quorum() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().members(3).start().await?);
    let hub = scene.hub(&etcd).await?;
    let leader = &etcd.members[etcd.leader().await?];
    hub.wait_field("/status/leader", json!(leader.name)).await?;

    leader.stop();
    hub.wait_condition("Degraded", "True").await?;
    hub.wait_unhealthy(&[&leader.name]).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    tenant.works().await?;
    let successor = &etcd.members[etcd.leader().await?];
    hub.wait_field("/status/leader", json!(successor.name)).await?;

    successor.stop();
    hub.not_ready("NoQuorum").await?;
    tenant.not_ready("ClusterNotReady").await?;

    etcd.start().await?;
    hub.wait_condition("Degraded", "False").await?;
    hub.wait_unhealthy(&[]).await?;
    tenant.works().await.map(drop)
}

#[tokio::test]
async fn calls_fail_over_from_a_closed_endpoint_and_a_frozen_one() -> Result<()> {
    let etcd = Etcd::builder().members(3).steady_leader().start().await?;
    let scene = Scene::start().await?;
    let closed = Port::reserve()?;
    let leader = etcd.leader().await?;
    let (follower, leader) = (&etcd.members[(leader + 1) % 3], &etcd.members[leader]);
    let admin =
        etcd.root().at([closed.url("https"), follower.endpoint.clone(), leader.endpoint.clone()]);
    let hub = scene.apply_cluster("hub", &admin, json!({})).await?;
    scene.tenant(&hub, "before", json!({})).await?;

    follower.freeze()?;
    let tenant = scene.tenant(&hub, "after", json!({})).await?;
    ensure_confined(&tenant.access().await?.at([leader.endpoint.clone()]), &tenant.prefix())
        .await?;
    hub.wait_unhealthy(&[&follower.name]).await
}

#[tokio::test]
async fn a_restarted_etcd_is_unreachable_then_ready_with_the_same_credentials() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().start().await?);
    let hub = scene.hub(&etcd).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    let before = tenant.ensure_works().await?;

    etcd.stop();
    hub.not_ready_saying("Unreachable", &[etcd.members[0].endpoint.trim_start_matches("https://")])
        .await?;
    tenant.not_ready("ClusterNotReady").await?;
    assert_eq!(tenant.access().await?, before, "the outputs must outlast an outage");

    etcd.start().await?;
    assert_eq!(tenant.works().await?, before);
    Ok(())
}

async fn renews_its_token(etcd: Etcd) -> Result<()> {
    // Without timers the operator's token lies unused, which is what makes a simple one expire.
    let scene = Scene::with(|operator| operator.without_timers()).await?;
    let hub = scene.hub(&etcd).await?;
    scene.tenant(&hub, "before", json!({})).await?;
    let ready = hub.ready().await?;

    let mut witness = etcd.root().connect().await?;
    // Polling would keep the token alive.
    tokio::time::sleep(Duration::from_secs(5)).await;
    assert!(witness.get("any", None).await.is_err(), "a token of that age must have expired");

    scene.tenant(&hub, "after", json!({})).await?.works().await?;
    assert_eq!(hub.ready().await?, ready);
    Ok(())
}

#[tokio::test]
async fn an_expired_simple_token_is_renewed() -> Result<()> {
    renews_its_token(Etcd::builder().flag("--auth-token-ttl=2").start().await?).await
}

#[tokio::test]
async fn an_expired_jwt_is_renewed() -> Result<()> {
    renews_its_token(Etcd::builder().jwt("3s").start().await?).await
}

#[tokio::test]
async fn a_frozen_etcd_holds_up_no_other_clusters_tenants() -> Result<()> {
    let (scene, frozen) = (Scene::start().await?, Etcd::builder().start().await?);
    let stuck = scene.apply_cluster("stuck", &frozen.root(), json!({})).await?;
    stuck.ready().await?;
    let hub = scene.hub(shared_etcd().await?).await?;

    frozen.freeze()?;
    let mut waiting = Vec::new();
    for number in 0..20 {
        waiting.push(scene.apply_tenant(&stuck, &format!("waiting-{number}"), json!({})).await?);
    }
    scene.tenant(&hub, "app", json!({})).await?.ensure_works().await?;
    stuck.not_ready("Unreachable").await?;

    frozen.thaw()?;
    for tenant in waiting {
        tenant.ready().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_wiped_etcd_is_not_used_until_its_owner_accepts_it() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().start().await?);
    let hub = scene.hub(&etcd).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    let pinned = hub.text("/status/storeId").await?;

    scene.operator.kill();
    etcd.wipe().await?;
    scene.operator.restart()?;
    let changed = hub.not_ready_saying("StoreChanged", &["etcdetcetc.io/accept-store"]).await?;
    tenant.not_ready("ClusterNotReady").await?;
    hub.annotate("etcdetcetc.io/accept-store", "another-id").await?;
    hub.throughout(A_RESYNC, "the new store is left alone", async || {
        ensure!(hub.text("/status/storeId").await? == pinned, "the pin moved");
        ensure!(tenant.accounts(&etcd).await?.is_empty(), "the tenant was set up");
        Ok(())
    })
    .await?;

    let mut words = changed.message.split(|c: char| !c.is_ascii_hexdigit() && c != '-');
    let offered = words.find(|word| word.len() == pinned.len() && *word != pinned);
    let offered = offered.with_context(|| format!("no new ID in {changed:?}"))?;
    hub.annotate("etcdetcetc.io/accept-store", offered).await?;
    hub.wait_field("/status/storeId", json!(offered)).await?;
    tenant.works().await.map(drop)
}

#[tokio::test]
async fn what_changed_while_the_api_server_was_cut_off_is_caught_up_on() -> Result<()> {
    let wiretap = Wiretap::before(shared_etcd().await?).await?;
    let (scene, hub) = wiretap.scene().await?;

    wiretap.api_server.cut();
    let tenant = scene.apply_tenant(&hub, "app", json!({})).await?;
    hub.throughout(A_RESYNC, "the operator waits", async || {
        ensure!(scene.operator.is_running() && !tenant.is_ready().await?);
        Ok(())
    })
    .await?;
    wiretap.api_server.restore();
    tenant.works().await.map(drop)
}

#[tokio::test]
async fn an_api_server_that_fails_a_health_check_is_not_blamed_on_etcd() -> Result<()> {
    let wiretap = Wiretap::before(shared_etcd().await?).await?;
    let (scene, hub) = wiretap.scene().await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    let before = tenant.ready().await?;

    wiretap.faults.refuse(&format!("/secrets/{}", hub.admin_secret.name));
    hub.not_ready_saying("KubernetesError", &["Secret"]).await?;
    assert_eq!(hub.condition("Degraded").await?.reason, "AllHealthy");
    scene.tenant(&hub, "meanwhile", json!({})).await?;
    wiretap.faults.reset();
    hub.ready().await?;
    assert_eq!(tenant.ready().await?, before);
    assert!(tenant.events().await?.iter().all(|event| event.reason == "Ready"));
    Ok(())
}
