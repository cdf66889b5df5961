//! An administrator starts and stops the operator, and reads what it prints.

use testbed::{
    ApiServer, process,
    sandbox::{self, Folder},
};

use crate::support::*;

/// Runs the binary with no environment but `KUBECONFIG`, expects a failure, and returns its words.
async fn fails(kubeconfig: &str, args: &[&str]) -> Result<String> {
    let mut command = sandbox::command(OPERATOR)?;
    command
        .env_clear()
        .env("KUBECONFIG", kubeconfig)
        .env("ETCDETCETC_LISTEN", "127.0.0.1:0")
        .args(args);
    let output = process::output(command).await?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(!output.status.success() && !text.contains("panicked"), "{}: {text}", output.status);
    Ok(text)
}

#[tokio::test]
async fn every_field_of_the_printed_crds_has_a_description() -> Result<()> {
    fn undescribed(schema: &Value, path: &str) -> Vec<String> {
        let mut missing = Vec::new();
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let path = format!("{path}.{name}");
            if field["description"].is_null()
                && !["metadata", "apiVersion", "kind"].contains(&name.as_str())
            {
                missing.push(path.clone());
            }
            missing.extend(
                [field, &field["items"]].into_iter().flat_map(|inner| undescribed(inner, &path)),
            );
        }
        missing
    }
    // The shared cluster got its CRDs from `etcdetcetc crds`.
    let kube = shared_plane().await?.admin().await?;
    for name in [
        "etcdclusters.etcdetcetc.io",
        "etcdtenants.etcdetcetc.io",
        "etcdtenantmigrations.etcdetcetc.io",
    ] {
        let crd = kube.object("apiextensions.k8s.io/v1", "CustomResourceDefinition", "", name);
        let schema = crd.field("/spec/versions/0/schema/openAPIV3Schema").await?;
        assert!(schema["properties"]["spec"]["properties"].is_object());
        assert_eq!(undescribed(&schema, name), [""; 0]);
    }
    Ok(())
}

#[tokio::test]
async fn a_missing_kubeconfig_is_named() -> Result<()> {
    let path = Folder::new("empty")?.file("no-such-kubeconfig");
    for args in [&["run"][..], &[]] {
        let error = fails(&path, args).await?;
        assert!(error.contains(&path), "{error}");
    }
    Ok(())
}

#[tokio::test]
async fn a_fatal_error_is_json_when_the_logs_are() -> Result<()> {
    let path = Folder::new("empty")?.file("no-such-kubeconfig");
    let log = fails(&path, &["run", "--log-format=json"]).await?;
    let last: Value = serde_json::from_str(log.lines().last().context("no log")?)?;
    assert!(last["level"] == "ERROR" && last["message"].to_string().contains(&path), "{log}");
    Ok(())
}

#[tokio::test]
async fn a_missing_crd_is_named_with_the_way_to_install_it() -> Result<()> {
    let storage = Etcd::builder().auth_off().start().await?;
    let bare = ApiServer::start(&storage.root(), "/registry").await?;
    let error = fails(bare.admin_kubeconfig(), &["run"]).await?;
    assert!(
        error.contains("etcdclusters.etcdetcetc.io") && error.contains("etcdetcetc crds"),
        "{error}"
    );
    Ok(())
}

#[tokio::test]
async fn a_bad_flag_is_named() -> Result<()> {
    let path = Folder::new("empty")?.file("unread");
    for value in ["soon", "0s"] {
        let error = fails(&path, &["run", "--health-interval", value]).await?;
        assert!(error.contains("--health-interval"), "{error}");
    }
    Ok(())
}

#[tokio::test]
async fn sigterm_stops_it_cleanly_and_clients_go_on() -> Result<()> {
    let (scene, etcd) = (Scene::start().await?, Etcd::builder().start().await?);
    let hub = scene.hub(&etcd).await?;
    let tenant = scene.tenant(&hub, "app", json!({})).await?;
    assert!(scene.operator.terminate().await?.success(), "{}", scene.operator.log());
    tenant.ensure_works().await?;

    // Also with calls in flight that will never be answered.
    scene.operator.restart()?;
    scene.tenant(&hub, "second", json!({})).await?;
    etcd.freeze()?;
    let stuck = scene.apply_tenant(&hub, "stuck", json!({})).await?;
    stuck.wait_field("/metadata/finalizers", json!([FINALIZER])).await?;
    let start = std::time::Instant::now();
    assert!(scene.operator.terminate().await?.success(), "{}", scene.operator.log());
    assert!(start.elapsed() < Duration::from_secs(30), "the kubelet would have killed it");
    Ok(())
}

#[tokio::test]
async fn it_leaves_other_namespaces_alone() -> Result<()> {
    let scene = Scene::start().await?;
    let unwatched = scene.kube.create_namespace(&format!("{}-unwatched", scene.team)).await?;
    let hub = scene
        .apply_cluster("hub", &shared_etcd().await?.root(), json!({"allowedNamespaces": ["*"]}))
        .await?;
    let outside = scene.apply_tenant_in(&unwatched.name, &hub, "app", json!({})).await?;
    let untouched = outside.get().await?;
    scene.tenant(&hub, "app", json!({})).await?;
    assert_eq!(outside.get().await?, untouched);
    Ok(())
}

#[tokio::test]
async fn no_password_or_key_reaches_a_log_an_event_or_a_status() -> Result<()> {
    let scene = Scene::with(|operator| operator.env("RUST_LOG", "debug,etcdetcetc=trace")).await?;
    let etcd = Etcd::builder().clients(Clients::MutualTls).start().await?;
    let hub = scene.hub(&etcd).await?;
    let key = hub.admin_secret.data().await?["tls.key"].clone();
    let mut secrets =
        vec![etcd.root_password.clone(), "own-password".to_owned(), "wrong-password".to_owned()];
    secrets.extend(
        key.lines().filter(|line| !line.starts_with('-') && line.len() > 16).map(str::to_owned),
    );

    let (_, spec) = scene.own_password("own-password").await?;
    scene.tenant(&hub, "chosen", spec).await?;
    let tenant = scene.tenant(&hub, "generated", json!({})).await?;
    let password = async || anyhow::Ok(tenant.secret().data().await?["password"].clone());
    let first = password().await?;
    tenant.annotate(ROTATE, "1").await?;
    let second = tenant
        .eventually("a new password", async || {
            Some(password().await?).filter(|new| *new != first).context("none")
        })
        .await?;
    secrets.extend([first, second]);
    etcd.ctl(&["user", "delete", &tenant.identity()]).await?;
    tenant.wait_event("DriftRepaired").await?;

    let wrong = scene
        .apply_cluster("wrong", &etcd.root().with_login("root", "wrong-password"), json!({}))
        .await?;
    wrong.not_ready("AuthFailed").await?;
    // Parsers like to quote what they could not read.
    for (name, field) in [("key-as-cert", "tls.crt"), ("broken-key", "tls.key")] {
        let cluster = scene.apply_cluster(name, &etcd.root(), json!({})).await?;
        cluster.admin_secret.set_key(field, &key.replace('\n', " ")).await?;
        cluster.not_ready("InvalidSecret").await?;
    }

    let mut published = scene.operator.log();
    assert!(published.contains("generated"), "the log must say something: {published}");
    // kubectl looks a category up only in its cache, which may be from before the CRDs.
    scene.kube.kubectl(&["api-resources"]).await?;
    for namespace in [&scene.platform, &scene.team] {
        published += &scene
            .kube
            .kubectl(&["-n", namespace, "get", "etcdetcetc,events,configmaps", "-o=json"])
            .await?;
        published += &scene
            .kube
            .kubectl(&["-n", namespace, "get", "secrets", "-o=jsonpath={.items[*].metadata}"])
            .await?;
    }
    published += &format!("{:?}", etcd.root().list("_etcdetcetc/").await?);
    for secret in secrets {
        let base64 = json!(k8s_openapi::ByteString(secret.clone().into()));
        let bytes = format!("{:?}", secret.as_bytes());
        for form in [&secret, base64.as_str().context("not text")?, bytes.trim_matches(['[', ']'])]
        {
            assert_eq!(published.lines().find(|line| line.contains(form)), None);
        }
    }
    Ok(())
}
