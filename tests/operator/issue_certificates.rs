//! A team gets a client certificate in place of a password.

use std::{collections::BTreeSet, time::Instant};

use etcd_client::WatchOptions;
use testbed::{etcd::Peers, operator::ROTATION_GRACE, wait::PATIENCE};

use crate::support::*;

#[tokio::test]
async fn a_tls_tenant_gets_a_certificate_for_a_user_without_a_password() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_mutual_etcd().await?);
    let before = etcd.revision().await?;
    let tenant = scene.tenant(&scene.issuing_hub(etcd).await?, "app", tls_mode()).await?;

    // The operator has tried the certificate by now. The first event must still be this put.
    let access = tenant.access().await?;
    access.put(&tenant.key("first"), "").await?;
    let history = WatchOptions::new().with_prefix().with_start_revision(before);
    let mut watch = etcd.root().connect().await?.watch(tenant.prefix(), Some(history)).await?;
    let first = async || {
        let reply = watch.message().await?.context("the watch ended")?;
        Ok(reply
            .events()
            .first()
            .and_then(|event| event.kv())
            .context("no event")?
            .key_str()?
            .to_owned())
    };
    assert_eq!(eventually("the prefix's history", first).await?, tenant.key("first"));
    tenant.ensure_works().await?;

    // Karmada reads these three keys from one Secret.
    let secret = tenant.secret().data().await?;
    assert_eq!(keys(&secret), ["ca.crt", "tls.crt", "tls.key", "username"]);
    assert_eq!(tenant.secret().text("/type").await?, "kubernetes.io/tls");
    assert_eq!(secret["ca.crt"], etcd.server_ca.root());

    let (user, certificate) = (tenant.text("/status/username").await?, certificate(&access)?);
    assert_eq!(certificate.common_name.as_ref(), Some(&user));
    assert_eq!(secret["username"], user);
    assert_eq!((certificate.not_after - certificate.not_before).whole_days(), 90);
    assert_eq!(etcd.roles_of(&user).await?, [tenant.identity()]);
    assert!(access.with_login(&user, "").connect().await.is_err());
    Ok(())
}

#[tokio::test]
async fn a_long_name_still_fits_a_common_name() -> Result<()> {
    let scene = Scene::start().await?;
    let hub = scene.issuing_hub(shared_mutual_etcd().await?).await?;
    let mut names = BTreeSet::new();
    for last in ["a", "b"] {
        let tenant = scene.tenant(&hub, &format!("{last:t>253}"), tls_mode()).await?;
        names.extend(certificate(&tenant.ensure_works().await?)?.common_name);
    }
    assert!(names.len() == 2 && names.iter().all(|name| name.len() <= 64), "{names:?}");
    Ok(())
}

#[tokio::test]
async fn the_ca_may_be_rsa_or_ecdsa_and_a_root_or_an_intermediate() -> Result<()> {
    let rsa = Authority::with(Profile::named("RSA root").key(KeyKind::RsaPkcs1))?;
    let ecdsa = Authority::with(Profile::named("ECDSA root").key(KeyKind::EcdsaSec1))?;
    let etcd = Etcd::builder()
        .clients(Clients::MutualTls)
        .also_trust(&rsa)
        .also_trust(&ecdsa)
        .start()
        .await?;
    let scene = Scene::start().await?;
    for (name, authority) in [
        ("rsa-intermediate", ecdsa.intermediate(Profile::named("below").key(KeyKind::RsaPkcs8))?),
        (
            "ecdsa-intermediate",
            rsa.intermediate(Profile::named("middle"))?.intermediate(Profile::named("below"))?,
        ),
        ("rsa-root", rsa),
        ("ecdsa-root", ecdsa),
    ] {
        let cluster =
            scene.apply_cluster(name, &etcd.root(), scene.issuer(name, &authority).await?).await?;
        scene.tenant(&cluster, name, tls_mode()).await?.ensure_works().await?;
    }
    Ok(())
}

#[tokio::test]
async fn certificates_are_renewed_under_a_client_that_keeps_working() -> Result<()> {
    let scene = Scene::with(|operator| operator.without_timers()).await?;
    let hub = scene.issuing_hub(shared_mutual_etcd().await?).await?;
    hub.patch_spec(json!({"tenantCertificates": {"duration": "18s"}})).await?;
    hub.ready().await?;
    let tenant = scene.tenant(&hub, "app", tls_mode()).await?;

    let mut seen = vec![certificate(&tenant.access().await?)?];
    let start = Instant::now();
    while seen.len() < 3 {
        assert!(start.elapsed() < PATIENCE, "{seen:#?}");
        let work = async || {
            let access = tenant.access().await?;
            seen.push(certificate(&access)?);
            access.put(&tenant.key("key"), "value").await
        };
        tenant.throughout(Duration::from_secs(1), "the mounted certificate works", work).await?;
        seen.dedup();
    }
    for pair in seen.windows(2) {
        assert_eq!(pair[0].common_name, pair[1].common_name);
        // Two thirds of eighteen seconds, less what rounding to whole seconds can take.
        assert!((pair[1].not_after - pair[0].not_after).whole_seconds() >= 11, "{seen:#?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_new_ca_is_used_at_once_and_never_past_its_own_expiry() -> Result<()> {
    let next = Authority::with(Profile::named("next").expires_in(Duration::from_secs(3600)))?;
    let etcd = Etcd::builder().clients(Clients::MutualTls).also_trust(&next).start().await?;
    let scene = Scene::with(|operator| operator.without_timers()).await?;
    let tenant = scene.tenant(&scene.issuing_hub(&etcd).await?, "app", tls_mode()).await?;
    let old = tenant.access().await?;

    scene.issuer("hub-ca", &next).await?;
    let new = tenant.works_without(&old).await?;
    assert!(certificate(&new)?.not_after <= Summary::of(next.root())?.not_after);
    assert_eq!(new.ca, old.ca);
    tenant
        .throughout(
            Duration::from_secs(2),
            "a certificate that its CA cuts short is kept",
            async || {
                ensure!(tenant.access().await? == new, "it was issued again");
                Ok(())
            },
        )
        .await
}

#[tokio::test]
async fn rotation_ends_the_old_certificate_after_the_grace_also_across_a_restart() -> Result<()> {
    let grace = ROTATION_GRACE * 2;
    let flag = format!("{}s", grace.as_secs());
    let scene =
        Scene::with(|operator| operator.without_timers().set("--rotation-grace", &flag)).await?;
    let etcd = shared_mutual_etcd().await?;
    let tenant = scene.tenant(&scene.issuing_hub(etcd).await?, "app", tls_mode()).await?;
    let (old, old_user) = (tenant.access().await?, tenant.text("/status/username").await?);

    let asked = Instant::now();
    tenant.annotate(ROTATE, "1").await?;
    let new = tenant.works_without(&old).await?;
    assert_ne!(certificate(&new)?.common_name, certificate(&old)?.common_name);
    scene.operator.restart()?;

    tenant.revoked(&old).await?;
    // Kubernetes keeps times to the second.
    assert!(
        asked.elapsed() + Duration::from_secs(1) >= grace,
        "it lasted only {:?}",
        asked.elapsed()
    );
    assert!(!etcd.users().await?.contains(&old_user));
    assert_eq!(tenant.works().await?, new);
    Ok(())
}

#[tokio::test]
async fn a_recreated_tenant_gets_its_keys_back_and_the_old_certificates_stay_dead() -> Result<()> {
    let scene = Scene::with(|operator| operator.set("--rotation-grace", "1h")).await?;
    let hub = scene.issuing_hub(shared_mutual_etcd().await?).await?;
    let tenant = scene.tenant(&hub, "app", tls_mode()).await?;
    let (first, key) = (tenant.access().await?, tenant.key("key"));
    tenant.annotate(ROTATE, "1").await?;
    let second = tenant.works_without(&first).await?;
    first.put(&key, "kept").await?;

    tenant.delete().await?;
    tenant.gone().await?;
    let third = scene.tenant(&hub, "app", tls_mode()).await?.ensure_works().await?;
    assert_eq!(third.get(&key).await?.as_deref(), Some("kept"));
    first.ensure_denied(&key).await?;
    second.ensure_denied(&key).await
}

#[tokio::test]
async fn without_a_ca_each_mode_says_what_is_missing() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_mutual_etcd().await?);
    let hub = scene.hub(etcd).await?;
    let password = scene.tenant(&hub, "password", json!({})).await?;
    let conditions = password.field("/status/conditions").await?.to_string();
    assert!(conditions.contains("certificate"), "{conditions}");
    let tls = scene.apply_tenant(&hub, "tls", tls_mode()).await?;
    tls.not_ready_saying("CertificatesNotConfigured", &["tenantCertificates"]).await?;

    hub.patch_spec(scene.issuer("hub-ca", &etcd.client_ca).await?).await?;
    tls.works().await?;
    assert_eq!(certificate(&password.works().await?)?.common_name, None);
    Ok(())
}

#[tokio::test]
async fn a_ca_that_cannot_serve_is_explained() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_mutual_etcd().await?);
    let mut mismatched = etcd.client_ca.identity();
    mismatched.key = Authority::new("other")?.identity().key;
    let cases = [
        (Authority::new("stranger")?.identity(), "trust"),
        (etcd.client_ca.intermediate(Profile::named("old").expired())?.identity(), "expired"),
        (mismatched, "tls.key"),
        (etcd.client_ca.issue(Profile::named("leaf"))?, "not a CA"),
    ];
    for (number, (ca, phrase)) in cases.into_iter().enumerate() {
        let name = format!("case-{number}");
        scene.apply_secret(&scene.platform, &name, &ca.data()).await?;
        let spec = json!({"tenantCertificates": {"caSecretRef": {"name": name}}});
        let cluster = scene.apply_cluster(&name, &etcd.root(), spec).await?;
        let tenant = scene.apply_tenant(&cluster, &name, tls_mode()).await?;
        let explained = async || {
            let (own, clusters) =
                (tenant.condition("Ready").await?, cluster.condition("Ready").await?);
            ensure!(
                own.status == "False" && (own.says(&[phrase]) || clusters.says(&[phrase])),
                "{clusters:?}"
            );
            Ok(())
        };
        tenant.eventually(&format!("a condition that says {phrase:?}"), explained).await?;
        assert!(!tenant.secret().exists().await?, "a certificate that does not work was published");

        scene.issuer(&name, &etcd.client_ca).await?;
        tenant.works().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_tenant_stops_being_ready_when_etcd_stops_trusting_its_certificate() -> Result<()> {
    let ca = Authority::new("tenants")?;
    let etcd = Etcd::builder().clients(Clients::MutualTls).also_trust(&ca).start().await?;
    let scene = Scene::start().await?;
    let hub = scene.apply_cluster("hub", &etcd.root(), scene.issuer("hub-ca", &ca).await?).await?;
    let tenants = [
        scene.tenant(&hub, "tls", tls_mode()).await?,
        scene.tenant(&hub, "password", json!({})).await?,
    ];

    // As in a rolling restart, the operator sees no outage.
    scene.operator.kill();
    etcd.restart_trusting(&[]).await?;
    scene.operator.restart()?;
    for tenant in &tenants {
        tenant.not_ready_saying("CertificatesNotConfigured", &["trust"]).await?;
    }
    etcd.restart_trusting(&[&ca]).await?;
    for tenant in &tenants {
        tenant.works().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_peer_port_that_a_tenant_could_use_is_warned_about() -> Result<()> {
    for (peers, isolated) in
        [(Peers::SeparateCa, "True"), (Peers::SharedCa, "False"), (Peers::Plain, "False")]
    {
        let etcd = Etcd::builder().clients(Clients::MutualTls).peers(peers).start().await?;
        let scene = Scene::start().await?;
        let hub = scene.issuing_hub(&etcd).await?;
        hub.wait_condition("PeerIsolated", isolated).await.with_context(|| format!("{peers:?}"))?;
        scene.tenant(&hub, "app", tls_mode()).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_peer_port_that_cannot_be_reached_is_unknown() -> Result<()> {
    let (scene, etcd) =
        (Scene::start().await?, Etcd::builder().clients(Clients::MutualTls).start().await?);
    let closed = Port::reserve()?;
    let mut client = etcd.root().connect().await?;
    let id = client.member_list().await?.members()[0].id();
    client.member_update(id, [closed.url("https")]).await?;
    scene.issuing_hub(&etcd).await?.wait_condition("PeerIsolated", "Unknown").await.map(drop)
}

#[tokio::test]
async fn no_certificate_is_issued_before_the_json_gateway_has_answered() -> Result<()> {
    let (scene, etcd) =
        tokio::try_join!(Scene::start(), Etcd::builder().clients(Clients::MutualTls).start())?;
    let serve_with = async |profile: Profile| {
        etcd.serve_with(&etcd.server_ca.issue(profile.host("127.0.0.1"))?)?;
        etcd.restart_trusting(&[]).await
    };
    // The JSON gateway cannot call its own member with this certificate.
    serve_with(Profile::named("root").only_for_servers()).await?;
    let issuer = scene.issuer("ca", &etcd.client_ca).await?;
    let hub = scene.apply_cluster("hub", &etcd.root(), issuer).await?;
    let tenant = scene.apply_tenant(&hub, "app", tls_mode()).await?;
    tenant.not_ready_saying("CertificatesNotConfigured", &["not yet known"]).await?;
    assert!(!tenant.secret().exists().await?);
    serve_with(Profile::named("etcd").only_for_servers()).await?;
    tenant.works().await.map(drop)
}
