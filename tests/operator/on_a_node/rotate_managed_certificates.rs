//! A managed cluster's certificates and CAs, over the years.

use crate::support::*;

fn count_certificates(pem: Option<&String>) -> usize {
    pem.map_or(0, |pem| pem.matches("BEGIN CERTIFICATE").count())
}

/// Gives the client CA other dates wherever it is stored, as if years had passed.
async fn redate(hub: &Managed, dates: impl FnOnce(Profile) -> Profile) -> Result<()> {
    let (authority, keys_secret) = (hub.authority().await?, hub.part("Secret", "hub-keys"));
    let name = Summary::of(authority.root())?.common_name.context("the CA has no name")?;
    let redated = authority.reissue(dates(Profile::named(&name).organization("etcdetcetc")))?;
    let mut keys = keys_secret.data().await?;
    keys.retain(|_, pem| pem == authority.root());
    keys.values_mut().for_each(|pem| pem.clone_from(&redated));
    ensure!(keys.len() == 3, "the CA is not stored alone in three keys");
    keys_secret.patch(json!({"stringData": keys})).await
}

#[tokio::test]
async fn a_ca_near_its_end_gives_way_in_stages() -> Result<()> {
    on_node(async |_| {
        // The second stage may last no longer than the grace period, and the test has to see it.
        let scene = Scene::with(|operator| operator.set("--rotation-grace", "10s")).await?;
        let hub = scene.managed("hub", json!({})).await?;
        let app = scene.tenant(&hub, "app", tls_mode()).await?;
        let (before, root) = (app.works().await?, hub.root().await?);
        let (ticker, members) = (Ticker::start(&app).await?, hub.members_with("EtcdMember").await?);

        let year = Duration::from_secs(365 * 24 * 3600);
        redate(&hub, |ca| ca.aged(9 * year).expires_in(year)).await?;
        let first_end = app
            .eventually("both CAs, and the old certificate", async || {
                let now = app.access().await?;
                ensure!(
                    count_certificates(now.ca.as_ref()) == 2 && now.identity == before.identity
                );
                app.text(OLD_END).await
            })
            .await?;
        let end = hub.in_time("the new certificate", async || {
            let end: jiff::Timestamp = app.text(OLD_END).await?.parse()?;
            ensure!(end > first_end.parse()? && app.access().await?.identity != before.identity);
            Ok(end)
        });
        let end = end.await?;
        hub.in_time("the old CA to go", async || {
            ensure!(!hub.notes("CADropped").await?.is_empty(), "it is still trusted");
            hub.ensure_settled().await
        })
        .await?;

        assert!(jiff::Timestamp::now() >= end);
        app.wait_field(OLD_END, Value::Null).await?;
        let after = app.works().await?;
        assert!(count_certificates(after.ca.as_ref()) == 1 && after.ca != before.ca);
        assert_ne!(after.identity, before.identity);
        let stale = Access { ca: after.ca, ..root.clone() };
        assert!(stale.get("key").await.is_err(), "the old admin certificate still works");
        assert_eq!(hub.root().await?.login, root.login);
        assert_eq!(hub.members_with("EtcdMember").await?, members);
        ticker.finish_unhindered().await
    })
    .await
}

#[tokio::test]
async fn certificates_are_renewed_without_a_restart_and_lost_cas_are_not_replaced_unasked()
-> Result<()> {
    on_node(async |_| {
        let scene = Scene::start().await?;
        let tls = json!({"certificateDuration": "1m"});
        let hub = scene.managed("hub", json!({"replicas": 1, "tls": tls})).await?;
        let app = scene.tenant(&hub, "app", tls_mode()).await?;
        let (ticker, pods) = (Ticker::start(&app).await?, hub.pod_uids().await?);

        let members_secret = hub.part("Secret", "hub-members");
        let certificate = async || Summary::of(&members_secret.data().await?["server.crt"]);
        let first = certificate().await?;
        hub.in_time("the first certificate to be long expired", async || {
            ensure!(std::time::SystemTime::now() > first.not_after + A_RESYNC, "it is not");
            Ok(())
        })
        .await?;
        app.ensure_works().await?;
        hub.ensure_settled().await?;
        hub.wait_event("CertificatesRenewed").await?;
        assert_eq!(hub.pod_uids().await?, pods);
        assert_eq!(hub.parts("Pod").await?[0]["status"]["containerStatuses"][0]["restartCount"], 0);

        hub.scale(2).await?;
        hub.settled().await.context("the renewed certificate meets a peer")?;

        hub.edit(json!({"replicas": 1, "tls": {"certificateDuration": "24h"}})).await?;
        hub.settled().await?;
        // Without its CA, a certificate of one minute could not be renewed and would expire.
        hub.in_time("a certificate that outlasts the test", async || {
            ensure!(certificate().await?.not_after > first.not_after + Duration::from_secs(3600));
            Ok(())
        })
        .await?;
        let keys_secret = hub.part("Secret", "hub-keys");
        keys_secret.delete().await?;
        hub.not_ready_saying("SecretNotFound", &["hub-keys", ROTATE]).await?;
        assert!(!keys_secret.exists().await?);
        ticker.finish_unhindered().await?;
        let member = hub.part("EtcdMember", &hub.text("/status/managed/members/0/name").await?);
        hub.pod(&member.name).delete().await?;
        member.not_ready("Down").await?;
        let ticker = app.eventually("etcd to be back", async || Ticker::start(&app).await).await?;
        hub.annotate(ROTATE, "lost").await?;
        hub.in_time("new CAs", async || {
            ensure!(!hub.notes("CADropped").await?.is_empty(), "the old one is still trusted");
            hub.ensure_settled().await
        })
        .await?;
        app.works().await?;
        ticker.finish_unhindered().await?;

        // As after an operator that was down until the CA had expired.
        app.access().await?.put(&app.key("kept"), "").await?;
        redate(&hub, Profile::expired).await?;
        hub.not_ready_saying("TLSFailed", &["set replicas to 0 and back"]).await?;
        hub.pause().await?;
        hub.scale(1).await?;
        hub.settled().await?;
        assert!(app.works().await?.get(&app.key("kept")).await?.is_some());
        Ok(())
    })
    .await
}
