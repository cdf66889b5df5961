//! Having the operator run etcd: starting, scaling, securing and deleting a managed cluster.

use testbed::{Faults, node::ETCD_REPOSITORY};

use crate::support::*;

async fn budget(hub: &Managed) -> Result<Value> {
    let budget = hub.part("PodDisruptionBudget", &format!("{}-quorum", hub.name)).get_opt().await?;
    Ok(budget.map_or(Value::Null, |budget| budget["spec"]["minAvailable"].clone()))
}

/// Fails if etcd ever lists two learners, or the client Service's label is on one.
async fn ensure_one_at_a_time(hub: &Managed) -> Result<()> {
    let labelled = hub.parts("Pod").await?;
    let status = hub.field("/status/members").await?;
    let learners: Vec<_> =
        status.as_array().into_iter().flatten().filter(|it| it["learner"] == true).collect();
    assert!(learners.len() <= 1, "{learners:?}");
    let managed_status = hub.field("/status/managed/members").await?;
    for labels in labelled.iter().map(|pod| &pod["metadata"]["labels"]) {
        let member_entry = managed_status
            .as_array()
            .into_iter()
            .flatten()
            .find(|it| it["name"] == labels["etcdetcetc.io/member"]);
        let is_learning = member_entry.is_some_and(|member_entry| {
            member_entry["stage"] == "Learning" || member_entry["stage"] == "Promoting"
        });
        assert!(!(is_learning && labels["etcdetcetc.io/voter"] == "true"), "{labels}");
    }
    Ok(())
}

async fn scale(hub: &Managed, replicas: usize) -> Result<()> {
    hub.scale(replicas).await?;
    hub.in_time("the new size", async || {
        ensure_one_at_a_time(hub).await?;
        hub.ensure_settled().await
    })
    .await?;
    hub.eventually("a claim for each member, and no other", async || {
        ensure!(
            hub.members_with("PersistentVolumeClaim").await?
                == hub.members_with("EtcdMember").await?
        );
        Ok(())
    })
    .await
}

#[tokio::test]
async fn scale_through_the_chart_under_a_writer() -> Result<()> {
    on_node(async |node| {
        let scene = Scene::installed(node, json!({})).await?;
        let hub = scene.managed("hub", json!({"replicas": 1})).await?;
        assert_eq!(budget(&hub).await?, Value::Null, "one member must not block a drain");
        let (app, id) =
            (scene.tenant(&hub, "app", tls_mode()).await?, hub.text("/status/clusterId").await?);
        let outputs = app.works().await?;

        let ticker = Ticker::start(&app).await?;
        for (replicas, quorum) in [(3, 2), (5, 3), (3, 2)] {
            scale(&hub, replicas).await?;
            assert_eq!(budget(&hub).await?, quorum);
        }
        ticker.finish_unhindered().await?;

        let (ticker, members) = (Ticker::start(&app).await?, hub.members_with("EtcdMember").await?);
        hub.pause().await?;
        scale(&hub, 3).await?;
        ticker.goes_on().await?;

        // Stopping a pod changes no membership, and a restart needs no operator.
        scene.operator.scale(0).await?;
        let before = hub.pod_uids().await?;
        scene.kube.kubectl(&["delete", "pods", "--all", "--namespace", &scene.platform]).await?;
        ticker.finish().await?;
        assert!(hub.pod_uids().await?.is_disjoint(&before));
        scene.operator.scale(1).await?;
        hub.settled().await?;
        assert_eq!(hub.members_with("EtcdMember").await?, members);
        assert_eq!((app.works().await?, hub.text("/status/clusterId").await?), (outputs, id));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_short_manifest_gives_a_secure_cluster_that_rests_and_is_repaired() -> Result<()> {
    on_node(async |node| {
        let faults = Faults::new();
        let proxy = faults.before_api_server(&node.plane.api_server).await?;
        let scene = Scene::with(|operator| operator.through(&proxy)).await?;
        let bare = json!({"options": {}, "pod": {}});
        let hub = scene.apply_managed("hub", bare).await?;
        hub.not_ready("Bootstrapping").await?;
        hub.in_time("Ready", async || hub.is_ready().await?.then_some(()).context("not yet"))
            .await?;
        assert_eq!(hub.field("/status/readyReplicas").await?, 3, "Ready came before all voted");
        assert_eq!(hub.notes("MemberAdded").await?.len(), 2);

        let admin = hub.admin_secret.data().await?;
        assert_eq!(keys(&admin), ["ca.crt", "password", "tls.crt", "tls.key", "username"]);
        let root = hub.root().await?;
        root.put("by-password", "").await?;
        root.clone().without_login().put("by-certificate", "").await?;
        assert!(Access { identity: None, ..root.clone() }.get("no-certificate").await.is_err());
        assert_eq!(hub.condition("PeerIsolated").await?.status, "True");
        for (name, spec) in [("by-password", json!({})), ("by-certificate", tls_mode())] {
            scene.tenant(&hub, name, spec).await?.ensure_works().await?;
        }

        let (members, pods) = (hub.members().await?, hub.pod_uids().await?);
        let apart =
            "/spec/affinity/podAntiAffinity/preferredDuringSchedulingIgnoredDuringExecution";
        assert!(hub.pod(&members[0]).field(apart).await?.to_string().contains("/hostname"));
        let (set, service) =
            (hub.part("StatefulSet", &members[0]), hub.part("Service", "hub-client"));
        let selector = service.field("/spec/selector").await?;
        set.patch_spec(json!({"template": {"spec": {"nodeSelector": {"a": "b"}}}})).await?;
        service.patch_spec(json!({"selector": {"a": "b"}})).await?;
        let config = hub.part("ConfigMap", &members[1]);
        config.set_key("ETCD_INITIAL_CLUSTER_STATE", "new").await?;
        for (kind, name) in [
            ("Service", "hub-peer"),
            ("PodDisruptionBudget", "hub-quorum"),
            ("Secret", "hub-members"),
            ("Secret", "hub-admin"),
        ] {
            let part = hub.part(kind, name);
            part.delete().await?;
            part.eventually("it to be back", async || part.get().await).await?;
        }
        set.wait_field("/spec/template/spec/nodeSelector", Value::Null).await?;
        service.wait_field("/spec/selector", selector).await?;
        config.wait_key("ETCD_INITIAL_CLUSTER_STATE", "existing").await?;
        assert_eq!(hub.admin_secret.data().await?, admin, "a generated secret was replaced");

        hub.settled().await?;
        hub.explain(faults.quiet_for(A_RESYNC).await).await?;
        faults.reset();
        scene.operator.restart()?;
        hub.throughout(RESYNC + A_RESYNC, "nothing is written", async || {
            ensure!(faults.writes().is_empty(), "{:#?}", faults.writes());
            Ok(())
        })
        .await?;
        let has_looked =
            async || (faults.calls("/statefulsets") > 6).then_some(()).context("not yet");
        hub.eventually("the operator to look at its members", has_looked).await?;
        ensure!(faults.writes().is_empty(), "{:#?}", faults.writes());
        assert_eq!(hub.pod_uids().await?, pods);

        // Even in the foreground, a deletion stops nothing that a tenant uses.
        let app = scene.tenant(&hub, "app", json!({})).await?;
        let args = ["delete", "etcdcluster", "hub", "--cascade=foreground", "--wait=false"];
        scene.kube.kubectl(&[&args[..], &["--namespace", &scene.platform]].concat()).await?;
        hub.not_ready("TenantsRemain").await?;
        app.ensure_works().await?;
        assert_eq!(hub.pod_uids().await?, pods);

        // With the namespace, etcd goes before the tenants do.
        let platform = scene.kube.namespace(&scene.platform);
        platform.delete().await?;
        hub.pod(&members[0]).gone().await?;
        scene.kube.namespace(&scene.team).delete().await?;
        app.gone().await?;
        hub.gone().await
    })
    .await
}

#[tokio::test]
async fn server_only_tls_with_jwt_goes_up_and_straight_down_again() -> Result<()> {
    on_node(async |node| {
        let scene = Scene::installed(node, json!({})).await?;
        let tls = json!({"client": "ServerOnly", "peer": "Disabled"});
        let hub = scene
            .managed("1st.hub", json!({"replicas": 1, "tls": tls, "authTokens": "JWT"}))
            .await?;
        assert_eq!(hub.condition("PeerIsolated").await?.reason, "PeerPortOpen");
        let app = scene.tenant(&hub, "app", json!({})).await?;
        let access = app.works().await?;
        assert!(access.ca.is_some() && access.identity.is_none());
        let login = access.login.clone().context("no login")?;
        let token = access
            .connect()
            .await?
            .auth_client()
            .authenticate(login.username, login.password)
            .await?;
        assert_eq!(token.token().split('.').count(), 3, "it is no JWT");
        scene
            .apply_tenant(&hub, "other", tls_mode())
            .await?
            .not_ready("CertificatesNotConfigured")
            .await?;

        let ticker = Ticker::start(&app).await?;
        hub.scale(3).await?;
        hub.wait_field("/status/managed/target/replicas", json!(3)).await?;
        scale(&hub, 1).await?;
        ticker.finish_unhindered().await?;
        assert_eq!(hub.notes("MemberPromoted").await?.len(), 2, "the first target was dropped");

        // Here the operator itself logs in with that password.
        scene
            .apply_secret(&scene.platform, "mine", &data([("password", "correct horse\n")]))
            .await?;
        hub.edit(json!({"tls": {"adminSecretRef": {"name": "mine"}}, "deletionPolicy": "Delete"}))
            .await?;
        hub.admin_secret.wait_key("password", "correct horse").await?;
        hub.settled().await?;

        for tenant in ["app", "other"] {
            scene.kube.object(API_VERSION, "EtcdTenant", &scene.team, tenant).delete().await?;
        }
        hub.delete().await?;
        hub.gone().await?;
        hub.ensure_nothing_is_left().await
    })
    .await
}

#[tokio::test]
async fn ephemeral_members_are_replaced_and_never_bootstrap_again() -> Result<()> {
    on_node(async |node| {
        let scene = Scene::installed(node, json!({})).await?;
        let spec = json!({"storage": {"ephemeral": true}, "tls": {"client": "Disabled"}});
        let hub = scene.managed("hub", spec).await?;
        assert!(hub.parts("PersistentVolumeClaim").await?.is_empty());
        assert!(hub.scale(0).await.is_err_and(|error| error.to_string().contains("ephemeral")));
        let app = scene.tenant(&hub, "app", json!({})).await?;
        assert_eq!(
            app.works().await?.endpoints,
            [format!("http://hub-client.{}.svc.cluster.local:2379", scene.platform)]
        );

        let (ticker, lost) = (Ticker::start(&app).await?, hub.members().await?.remove(0));
        hub.pod(&lost).delete().await?;
        hub.settled_without(&lost).await?;
        ticker.finish_unhindered().await?;

        let members = hub.members_with("EtcdMember").await?;
        scene.kube.kubectl(&["delete", "pods", "--all", "--namespace", &scene.platform]).await?;
        hub.not_ready_saying("NoQuorum", &["held its data is gone", "snapshot"]).await?;
        for member in &members {
            let pod = hub.pod(member);
            let last_words = "/status/containerStatuses/0/lastState/terminated/message";
            pod.eventually("etcd to refuse to start", async || {
                ensure!(pod.text(last_words).await?.contains("cannot fetch cluster info"));
                Ok(())
            })
            .await?;
        }
        assert_eq!(hub.field("/status/readyReplicas").await?, 0);
        assert_eq!(hub.members_with("EtcdMember").await?, members);
        app.not_ready("ClusterNotReady").await.map(drop)
    })
    .await
}

#[tokio::test]
async fn what_keeps_a_member_from_starting_shows_in_the_cluster() -> Result<()> {
    on_node(async |_| {
        let scene = Scene::start().await?;
        let one = |extra: Value| with_fields(json!({"replicas": 1}), &extra);
        let classless = scene
            .apply_managed("classless", one(json!({"storage": {"storageClassName": "typo"}})))
            .await?;
        let hub = scene.apply_managed("hub", one(json!({"version": "3.5.99"}))).await?;
        classless.not_ready_saying("Bootstrapping", &["claim is not bound", "typo"]).await?;
        classless.delete().await?;
        hub.not_ready_saying("Bootstrapping", &["localhost/etcd:v3.5.99 cannot be pulled"]).await?;
        hub.edit(json!({"version": Version::DEFAULT.number()?})).await?;
        hub.settled().await?;
        eventually("the unused claim to go", async || {
            ensure!(classless.parts("PersistentVolumeClaim").await?.is_empty(), "it stays");
            Ok(())
        })
        .await?;

        // A single member tries each change on a successor, so none of these stops it.
        let (app, pods) = (scene.tenant(&hub, "app", json!({})).await?, hub.pod_uids().await?);
        let ticker = Ticker::start(&app).await?;
        hub.edit(json!({"imageRepository": "localhost/typo"})).await?;
        hub.progressing("Updating", &["localhost/typo", "cannot be pulled"]).await?;
        hub.edit(json!({"imageRepository": ETCD_REPOSITORY, "options": {"snapshot-cuont": 5}}))
            .await?;
        hub.progressing("Updating", &["not defined: -snapshot-cuont"]).await?;
        hub.edit(
            json!({"options": {"snapshot-cuont": null}, "pod": {"labels": {"a": "not valid"}}}),
        )
        .await?;
        hub.not_ready_saying("KubernetesError", &["not valid"]).await?;
        hub.edit(json!({"pod": {"labels": null}})).await?;
        hub.settled().await?;

        hub.edit(json!({"replicas": 3, "pod": {"nodeSelector": {"disk": "none"}}})).await?;
        hub.progressing("Scaling", &["cannot be scheduled", "selector"]).await?;
        assert_eq!(budget(&hub).await?, 2);
        hub.edit(json!({"replicas": 1})).await?;
        hub.ready().await?;
        assert_eq!(hub.field("/status/managed/target/replicas").await?, 3);
        hub.edit(json!({"progressDeadline": "1s"})).await?;
        hub.wait_field("/status/managed/target/replicas", json!(1)).await?;
        hub.progressing("DeadlineExceeded", &["cannot be scheduled"]).await?;
        hub.wait_event("DeadlineExceeded").await?;
        let stuck = (hub.field("/status/conditions").await?, hub.notes("DeadlineExceeded").await?);
        hub.throughout(A_RESYNC, "the report stays as it is", async || {
            ensure!(
                (hub.field("/status/conditions").await?, hub.notes("DeadlineExceeded").await?)
                    == stuck
            );
            Ok(())
        })
        .await?;
        hub.edit(json!({"pod": {"nodeSelector": null}, "progressDeadline": "10m"})).await?;
        hub.settled().await?;
        assert_eq!(hub.pod_uids().await?, pods);
        ticker.finish_unhindered().await
    })
    .await
}

#[tokio::test]
async fn own_certificates_are_checked_used_and_exchanged() -> Result<()> {
    on_node(async |node| {
        let scene = Scene::installed(node, json!({})).await?;
        let peer = || Profile::nameless().host(&scene.host("*.hub-peer"));
        let server = || peer().host(&scene.host("hub-client"));
        let store = async |name: &str, ca: &Authority, profile: Profile| {
            let mut data = ca.issue(profile)?.data();
            data.insert("ca.crt".into(), ca.root().into());
            scene.apply_secret(&scene.platform, name, &data).await
        };
        let (clients, peers) = (Authority::new("clients")?, Authority::new("peers")?);
        let issuing = clients.intermediate(Profile::named("issuing"))?;
        let named = |name| json!({"name": name});
        let tls = json!({"serverSecretRef": named("server"), "peerSecretRef": named("peer"), "adminSecretRef": named("admin")});
        let hub = scene.apply_managed("hub", json!({"replicas": 2, "tls": tls})).await?;

        hub.not_ready_saying("SecretNotFound", &["serverSecretRef"]).await?;
        store("server", &issuing, peer()).await?;
        hub.not_ready_saying("InvalidSecret", &["Secret server", &scene.host("hub-client")]).await?;
        store("server", &issuing, server().only_for_servers()).await?;
        hub.not_ready_saying("InvalidSecret", &["Secret server", "clientAuth"]).await?;
        store("server", &issuing, server().key(KeyKind::RsaPkcs1)).await?;
        store("peer", &peers, peer()).await?.set_key("ca.crt", clients.root()).await?;
        hub.not_ready_saying("InvalidSecret", &["Secret peer", "does not lead to a CA"]).await?;
        store("peer", &clients, peer()).await?;
        store("admin", &clients, Profile::named("admin")).await?;
        hub.not_ready_saying("InvalidSecret", &["common name root"]).await?;
        store("admin", &clients, Profile::named("root")).await?;
        hub.not_ready_saying("InvalidSecret", &["could join as a peer"]).await?;
        assert!(hub.parts("StatefulSet").await?.is_empty());
        store("peer", &peers, peer()).await?;
        hub.settled().await?;
        let app = scene.tenant(&hub, "app", tls_mode()).await?;
        assert_eq!(app.works().await?.ca.as_deref().map(str::trim), Some(clients.root().trim()));

        // A bad change reaches no pod, and a good one comes in stages.
        let (ticker, mounted) = (Ticker::start(&app).await?, hub.part("Secret", "hub-members"));
        let before = mounted.data().await?;
        store("peer", &peers, peer().expired()).await?;
        hub.not_ready_saying("InvalidSecret", &["Secret peer", "expired"]).await?;
        assert_eq!(mounted.data().await?, before);
        hub.progressing("Updating", &["corrected"]).await?;
        app.ensure_works().await?;
        let renewed = store("server", &issuing, server()).await?.data().await?;
        mounted.wait_key("server.key", &renewed["tls.key"]).await?;
        assert_eq!(mounted.data().await?["peer.crt"], before["peer.crt"]);
        store("peer", &peers, peer()).await?;
        hub.edit(json!({"progressDeadline": "1000000h"})).await?;
        hub.not_ready_saying("InvalidSpec", &["progressDeadline", "100 years"]).await?;
        hub.progressing("Updating", &["spec to be corrected"]).await?;
        hub.edit(json!({"progressDeadline": null})).await?;
        hub.edit(json!({"replicas": 1})).await?;
        hub.settled().await?;
        let successor = Authority::new("successor")?;
        store("server", &successor, server()).await?;
        let new_peers = Authority::new("new peers")?;
        store("peer", &new_peers, peer()).await?;
        hub.in_time("the old CA to go", async || {
            ensure!(app.access().await?.ca.as_deref().map(str::trim) == Some(successor.root().trim()));
            ensure!(mounted.data().await?["peer-trust.crt"].trim() == new_peers.root().trim());
            hub.ensure_settled().await
        })
        .await?;
        ticker.finish_unhindered().await
    })
    .await
}
