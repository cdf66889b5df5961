//! Bad input is refused or explained, and ordinary input just works.

use crate::support::*;

#[tokio::test]
async fn a_bad_admin_secret_is_named_with_what_is_wrong_in_it() -> Result<()> {
    let (scene, etcd) =
        (Scene::start().await?, Etcd::builder().clients(Clients::MutualTls).start().await?);
    let good = etcd.root().secret();
    let with = |changes: Data| good.clone().into_iter().chain(changes).collect::<Data>();
    let without = |keys: &[&str]| {
        good.clone().into_iter().filter(|(key, _)| !keys.contains(&&**key)).collect::<Data>()
    };
    let stranger = Authority::new("stranger")?;
    let root_by_stranger = stranger.issue(Profile::named("root"))?;
    let expired = etcd.client_ca.issue(Profile::named("root").expired())?;
    let truncated = &good["tls.crt"][..200];

    let cases: [(&str, Data, &str, &[&str]); 13] = [
        (
            "no-login",
            without(&["tls.crt", "tls.key", "username", "password"]),
            "InvalidSecret",
            &["tls.crt", "password"],
        ),
        ("no-key", without(&["tls.key"]), "InvalidSecret", &["tls.key"]),
        ("no-password", without(&["password"]), "InvalidSecret", &["password"]),
        ("no-ca", without(&["ca.crt"]), "InvalidSecret", &["ca.crt"]),
        ("broken-ca", with(data([("ca.crt", "not PEM")])), "InvalidSecret", &["ca.crt"]),
        ("broken-cert", with(data([("tls.crt", truncated)])), "InvalidSecret", &["tls.crt"]),
        ("broken-key", with(data([("tls.key", "not PEM")])), "InvalidSecret", &["tls.key"]),
        (
            "other-key",
            with(data([("tls.key", &root_by_stranger.key)])),
            "InvalidSecret",
            &["tls.key", "tls.crt"],
        ),
        ("too-old", with(expired.data()), "InvalidSecret", &["tls.crt", "expired"]),
        ("wrong-ca", with(data([("ca.crt", stranger.root())])), "TLSFailed", &["ca.crt"]),
        ("untrusted", with(root_by_stranger.data()), "TLSFailed", &["tls.crt"]),
        ("no-cert", without(&["tls.crt", "tls.key"]), "TLSFailed", &["tls.crt"]),
        ("wrong-login", with(data([("password", "wrong")])), "AuthFailed", &["password"]),
    ];
    let mut clusters = Vec::new();
    for (number, (case, secret, reason, phrases)) in cases.into_iter().enumerate() {
        // Numbered, so that no phrase can match the name.
        let name = format!("case-{number}");
        scene.apply_secret(&scene.platform, &name, &secret).await?;
        let cluster = scene
            .apply_cluster(&name, &etcd.root(), json!({"authSecretRef": {"name": name}}))
            .await?;
        cluster.not_ready_saying(reason, phrases).await.context(case)?;
        clusters.push(cluster);
    }

    for cluster in clusters {
        scene.apply_secret(&scene.platform, &cluster.name, &good).await?;
        cluster.ready().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_failure_also_raises_a_warning_event() -> Result<()> {
    let scene = Scene::start().await?;
    let missing = json!({"authSecretRef": {"name": "missing"}});
    let hub = scene.apply_cluster("hub", &shared_etcd().await?.root(), missing).await?;
    hub.not_ready_saying("SecretNotFound", &["missing", "authSecretRef"]).await?;
    assert!(hub.wait_event("SecretNotFound").await?.warning);
    Ok(())
}

#[tokio::test]
async fn a_server_name_that_the_certificate_lacks_is_named() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let admin = etcd.root().at([etcd.members[0].endpoint.replace("127.0.0.1", "localhost")]);
    let hub = scene.apply_cluster("hub", &admin, json!({})).await?;
    hub.not_ready_saying("TLSFailed", &["localhost", "endpoints"]).await.map(drop)
}

#[tokio::test]
async fn an_admin_without_the_root_role_is_told_so() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    etcd.ctl(&["user", "add", &format!("{}:secret", scene.platform)]).await?;
    let admin = etcd.root().with_login(&scene.platform, "secret");
    let hub = scene.apply_cluster("hub", &admin, json!({})).await?;
    hub.not_ready_saying("AuthFailed", &["root", "role"]).await.map(drop)
}

/// Passes if a manifest was refused at apply, or is `InvalidSpec`, with `field` named either way.
async fn ensure_invalid(applied: Result<Object>, field: &str) -> Result<()> {
    match applied {
        Ok(object) => object.not_ready_saying("InvalidSpec", &[field]).await.map(drop),
        refused => ensure_refused(refused, field),
    }
}

#[tokio::test]
async fn an_endpoint_that_is_not_a_url_is_named() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let good = &etcd.members[0].endpoint;
    let cases = [
        json!([]),
        json!([""]),
        json!(["not a url"]),
        json!(["https://"]),
        json!(["https://127.0.0.1:port"]),
        json!([good.replace("https", "ftp")]),
        json!([good, format!("{good}/v3")]),
    ];
    for (number, endpoints) in cases.into_iter().enumerate() {
        let applied = scene
            .apply_cluster(&format!("case-{number}"), &etcd.root(), json!({"endpoints": endpoints}))
            .await;
        ensure_invalid(applied.map(|cluster| cluster.object), "endpoints")
            .await
            .context(endpoints)?;
    }
    Ok(())
}

#[tokio::test]
async fn a_bad_tenant_spec_is_named() -> Result<()> {
    let scene = Scene::start().await?;
    let hub = scene.hub(shared_etcd().await?).await?;
    let cases = [
        ("credentialMode", json!("Kerberos")),
        ("deletionPolicy", json!("delete")),
        ("clusterRef", json!({"name": ""})),
        ("secretName", json!("Not_A_Name")),
        ("outputMetadata", json!({"labels": {"not a key": "value"}})),
        ("outputMetadata", json!({"labels": {"key": "not a value"}})),
    ];
    for (number, (field, value)) in cases.into_iter().enumerate() {
        let applied =
            scene.apply_tenant(&hub, &format!("case-{number}"), json!({field: value})).await;
        ensure_invalid(applied.map(|tenant| tenant.0), field).await.context(value)?;
    }

    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    ensure_refused(tenant.patch_spec(json!({"credentialMode": "TLS"})).await, "credentialMode")?;
    ensure_refused(
        tenant.patch_spec(json!({"clusterRef": {"name": "other"}})).await,
        "clusterRef",
    )?;
    ensure_refused(
        tenant.patch_spec(json!({"clusterRef": {"namespace": null}})).await,
        "clusterRef",
    )
}

#[tokio::test]
async fn a_password_secret_without_the_key_or_with_an_empty_one_is_named() -> Result<()> {
    let scene = Scene::start().await?;
    let hub = scene.hub(shared_etcd().await?).await?;
    scene.apply_secret(&scene.team, "mine", &data([("blank", "")])).await?;
    for (name, key) in [("first", "absent"), ("second", "blank")] {
        let tenant = scene
            .apply_tenant(&hub, name, json!({"passwordSecretRef": {"name": "mine", "key": key}}))
            .await?;
        tenant.not_ready_saying("InvalidSecret", &["mine", key]).await?;
        assert!(!tenant.secret().exists().await?);
    }
    Ok(())
}

#[tokio::test]
async fn a_trailing_slash_no_scheme_and_crlf_just_work() -> Result<()> {
    let (scene, tls) = (Scene::start().await?, shared_etcd().await?);
    let plain = Etcd::builder().clients(Clients::Plain).start().await?;
    let (tls_url, plain_url) = (&tls.members[0].endpoint, &plain.members[0].endpoint);
    for (name, etcd, typed) in [
        ("slash", tls, format!("{tls_url}/")),
        ("bare-tls", tls, tls_url.replace("https://", "")),
        ("bare-plain", &plain, plain_url.replace("http://", "")),
    ] {
        let cluster = scene.apply_cluster(name, &etcd.root().at([typed]), json!({})).await?;
        let access = scene.tenant(&cluster, name, json!({})).await?.ensure_works().await?;
        assert_eq!(access.endpoints, etcd.endpoints());
    }

    let mutual = Etcd::builder().clients(Clients::MutualTls).start().await?;
    let mut pem = mutual.root().without_login().secret();
    pem.values_mut().for_each(|text| *text = text.replace('\n', "\r\n"));
    scene.apply_secret(&scene.platform, "crlf", &pem).await?;
    let cluster = scene
        .apply_cluster("crlf", &mutual.root(), json!({"authSecretRef": {"name": "crlf"}}))
        .await?;
    cluster.ready().await.map(drop)
}

#[tokio::test]
async fn a_password_that_ends_in_a_newline_works_or_is_named_as_the_cause() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, shared_etcd().await?);
    let works_or_says_why = async |object: &Object| {
        let check = async || {
            let ready = object.condition("Ready").await?;
            ensure!(ready.status == "True" || ready.says(&["newline"]), "{ready:?}");
            Ok(ready.status == "True")
        };
        object.eventually("Ready, or a message about the newline", check).await
    };
    let admin = etcd.root().with_login("root", &format!("{}\n", etcd.root_password));
    works_or_says_why(&scene.apply_cluster("echoed", &admin, json!({})).await?.object).await?;

    let (_, spec) = scene.own_password("echoed\n").await?;
    let tenant = scene.apply_tenant(&scene.hub(etcd).await?, "app", spec).await?;
    if works_or_says_why(&tenant).await? {
        tenant.ensure_works().await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_longest_legal_names_work() -> Result<()> {
    let mut names = Namespaces::unique();
    names.team = format!("{:x<63}", names.team);
    let scene = Scene::on(shared_plane().await?, names, |operator| operator).await?;
    let hub =
        scene.apply_cluster(&"c".repeat(253), &shared_etcd().await?.root(), json!({})).await?;

    // Cutting these short would make them equal, and leave a dot at the end.
    let stem = "t.".repeat(126);
    let first = scene.tenant(&hub, &format!("{stem}a"), json!({})).await?;
    let second = scene.tenant(&hub, &format!("{stem}b"), json!({})).await?;
    first.ensure_works().await?.ensure_denied(&second.key("key")).await?;
    second.ensure_works().await?.ensure_denied(&first.key("key")).await?;
    first
        .eventually("an Event", async || first.events().await?.pop().context("there is none"))
        .await?;

    for object in [&*first, &*second, &*hub] {
        object.delete().await?;
        object.gone().await?;
    }
    Ok(())
}

#[tokio::test]
async fn an_object_that_cannot_be_parsed_stops_no_other() -> Result<()> {
    // Stands for objects stored under another version's schema. This cluster is the test's own.
    let plane = ControlPlane::start(OPERATOR).await?;
    let scene = Scene::on(&plane, Namespaces::unique(), |operator| operator).await?;
    let anything = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let patch = json!([{"op": "replace", "path": "/spec/versions/0/schema/openAPIV3Schema", "value": anything}, {"op": "add", "path": "/spec/versions/0/selectableFields", "value": []}]);
    for (kind, crd) in
        [("EtcdCluster", "etcdclusters.etcdetcetc.io"), ("EtcdTenant", "etcdtenants.etcdetcetc.io")]
    {
        scene
            .kube
            .kubectl(&["patch", "crd", crd, "--type=json", "--patch", &patch.to_string()])
            .await?;
        let malformed = manifest(
            kind,
            &scene.team,
            "malformed",
            json!({"endpoints": 7, "clusterRef": 7}),
            json!({}),
        );
        eventually("the looser schema", async || scene.kube.apply(malformed.clone()).await).await?;
    }

    let hub = scene.hub(shared_etcd().await?).await?;
    scene.tenant(&hub, "seen-in-a-watch", json!({})).await?.ensure_works().await?;
    scene.operator.restart()?;
    scene.tenant(&hub, "seen-in-a-list", json!({})).await?.ensure_works().await.map(drop)
}
