//! An administrator installs, upgrades and removes the chart. `on_a_node` runs its pods.

use std::fs;

use testbed::{
    ApiServer,
    chart::{self, in_checkout},
    process,
    sandbox::{self, Folder},
};

use crate::support::*;

const VERSION: &str = env!("CARGO_PKG_VERSION");

async fn may(kube: &Kube, who: &str, request: &str) -> Result<bool> {
    let who = format!("--as={who}");
    let args: Vec<_> = ["auth", "can-i", &who].into_iter().chain(request.split(' ')).collect();
    match kube.kubectl(&args).await {
        Ok(_) => Ok(true),
        Err(error) if error.to_string().contains("\nno") => Ok(false),
        Err(error) => Err(error),
    }
}

async fn ensure_rights(kube: &Kube, who: &str, allowed: &[&str], denied: &[&str]) -> Result<()> {
    for request in allowed {
        let granted = async || may(kube, who, request).await?.then_some(()).context("it may not");
        eventually(&format!("{who} to be allowed to {request}"), granted).await?;
    }
    for request in denied {
        ensure!(!may(kube, who, request).await?, "{who} may {request}");
    }
    Ok(())
}

/// A copy of the chart whose tenants have no `secretName` yet.
async fn older_chart(folder: &Folder) -> Result<String> {
    let mut copy = sandbox::command("cp")?;
    copy.args(["-R", &chart::source(), &folder.file("older")]);
    process::run(copy).await?;
    let crds = fs::read_to_string(folder.file("older/files/crds.yaml"))?;
    folder.write("older/files/crds.yaml", crds.replace("secretName", "formerName"))?;
    Ok(folder.file("older"))
}

#[tokio::test]
async fn an_upgrade_updates_the_crds_and_uninstalling_keeps_every_tenant() -> Result<()> {
    let storage = Etcd::builder().auth_off().start().await?;
    let server = ApiServer::start(&storage.root(), "/registry").await?;
    let kube = server.admin().await?;
    let folder = Folder::new("charts")?;
    let older = older_chart(&folder).await?;
    let tenant = |extra| {
        manifest("EtcdTenant", "default", "app", json!({"clusterRef": {"name": "hub"}}), extra)
    };

    for helm in Helm::BOTH {
        helm.run(&["lint", "--strict", &chart::source()]).await?;
        helm.run(&["package", &chart::source(), "--destination", &folder.file("")]).await?;
        let package = folder.file(&format!("etcdetcetc-{VERSION}.tgz"));
        let release = Release::new(helm, &kube, "operators", "etcdetcetc");
        let notes = release.install(&older, &json!({}), &[]).await?;
        let kept = eventually("the CRDs", async || kube.apply(tenant(json!({}))).await).await?;
        let uid = kept.text("/metadata/uid").await?;
        let newer = tenant(json!({"secretName": "mine"}));
        assert!(kube.apply(newer.clone()).await.is_err());

        release.install(&package, &json!({}), &[]).await?;
        eventually("the new field", async || kube.apply(newer.clone()).await).await?;
        let image = release.deployment().text("/spec/template/spec/containers/0/image").await?;
        assert_eq!(image, format!("localhost/etcdetcetc:{VERSION}"));
        let example = notes.split_once("<<EOF\n").and_then(|(_, rest)| rest.split_once("EOF"));
        let example =
            folder.write("notes.yaml", example.context("the notes have no example")?.0)?;
        kube.kubectl(&["create", "-n=operators", "--dry-run=server", "-f", &example]).await?;

        release.uninstall().await?;
        assert!(!release.deployment().exists().await?);
        release.install(&package, &json!({}), &[]).await?;
        release.install(&package, &json!({"crds": {"install": false}}), &[]).await?;
        release.uninstall().await?;
        assert_eq!(kept.text("/metadata/uid").await?, uid);
        kube.kubectl(&["delete", "crd", "--all"]).await?;
    }

    // The plain manifest, and from there to Helm.
    kube.kubectl(&["apply", "--server-side", "-f", &in_checkout("deploy").display().to_string()])
        .await?;
    let kept = eventually("the CRDs", async || kube.apply(tenant(json!({}))).await).await?;
    let release = Release::new(Helm::V4, &kube, "etcdetcetc", "etcdetcetc");
    release
        .install(&chart::source(), &json!({}), &["--take-ownership", "--force-conflicts"])
        .await?;
    release.uninstall().await?;
    assert!(kept.exists().await?);
    Ok(())
}

#[tokio::test]
async fn with_a_list_of_namespaces_it_reaches_no_others() -> Result<()> {
    let kube = shared_plane().await?.admin().await?;
    let Namespaces { platform, team, neighbour } = Namespaces::unique();
    kube.create_namespace(&team).await?;
    let name = format!("etcdetcetc-{team}");
    let values = json!({"namespaces": [team, team], "crds": {"install": false}});
    Release::new(Helm::V3, &kube, &platform, &name).install(&chart::source(), &values, &[]).await?;
    ensure_rights(
        &kube,
        &format!("system:serviceaccount:{platform}:{name}"),
        &[
            &format!("list secrets -n {team}"),
            &format!("update leases/{name} -n {platform}"),
            "get namespaces/kube-system",
            "create events.events.k8s.io -n default",
        ],
        &[
            &format!("get secrets -n {neighbour}"),
            &format!("get secrets -n {platform}"),
            &format!("update leases/another -n {platform}"),
            &format!("delete etcdtenants -n {team}"),
            "list etcdtenants -A",
            "list namespaces",
        ],
    )
    .await
}

#[tokio::test]
async fn editors_manage_tenants_and_restores_but_not_clusters_stores_or_migrations() -> Result<()> {
    let kube = shared_plane().await?.admin().await?;
    let team = kube.create_namespace(&Namespaces::unique().team).await?.name;
    for role in ["view", "edit", "admin"] {
        let (cluster_role, user) = (format!("--clusterrole={role}"), format!("--user={role}"));
        kube.kubectl(&["-n", &team, "create", "rolebinding", role, &cluster_role, &user]).await?;
    }
    let here = |request| format!("{request} -n {team}");
    let (read, write) = (here("list etcdtenants"), here("create etcdtenants"));
    let restore = here("create etcdtenantrestores");
    let reads = [&*read, &here("list etcdtenantrestores"), &here("list etcdbackupstores")];
    ensure_rights(&kube, "view", &reads, &[&write, &restore]).await?;
    for role in ["edit", "admin"] {
        let denied = [
            &here("create etcdclusters"),
            &here("patch etcdclusters"),
            &here("create etcdbackupstores"),
            &here("patch etcdbackupstores"),
            &here("patch etcdtenantrestores --subresource=status"),
            &here("patch etcdtenants --subresource=status"),
            "create etcdtenants -n default",
            "create etcdtenantmigrations.etcdetcetc.io",
        ];
        let allowed = [&*read, &write, &restore, &here("delete etcdtenants")];
        ensure_rights(&kube, role, &allowed, &denied).await?;
    }
    Ok(())
}

#[tokio::test]
async fn kubernetes_accepts_unusual_names_and_every_value() -> Result<()> {
    let kube = shared_plane().await?.admin().await?;
    for namespace in ["2024", "no"] {
        kube.create_namespace(namespace).await?;
    }
    let digest = format!("sha256:{}", "a".repeat(64));
    let spread =
        json!({"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"});
    let values = json!({
        "crds": {"install": false},
        "namespaces": ["2024", "no"],
        "image": {"repository": "localhost:5000/operator", "digest": digest},
        "imagePullSecrets": [{"name": "pull"}],
        "listen": {"address": "::", "port": 9090},
        "serviceAccount": {"name": "1", "annotations": {"a": true}},
        "podLabels": {"mesh": true, "app.kubernetes.io/name": "other"},
        "podAnnotations": {"note": "a: b\n{{ c }}"},
        "nodeSelector": {"infra": true},
        "tolerations": [{"operator": "Exists"}],
        "topologySpreadConstraints": [spread],
        "priorityClassName": "high",
        "extraEnv": [{"name": "A", "value": "b"}],
        "resources": null,
        "backup": {"volume": {"persistentVolumeClaim": {"claimName": "1"}}, "allowAmbientCredentials": true},
        "monitoring": {"dashboard": {"enabled": true}},
    });
    for (helm, letter) in Helm::BOTH.into_iter().zip(["a", "b"]) {
        let name = format!("1.{}{letter}", "x".repeat(50));
        let release = Release::new(helm, &kube, "2024", &name);
        release.install(&chart::source(), &values, &[]).await?;
        let pod = &kube.list("apps/v1", "Deployment", "2024").await?[0]["spec"]["template"];
        let container = &pod["spec"]["containers"][0];
        assert_eq!(pod["metadata"]["annotations"], values["podAnnotations"]);
        assert_eq!(pod["spec"]["tolerations"], values["tolerations"]);
        assert_eq!(container["image"], format!("localhost:5000/operator@{digest}"));
        assert_eq!(pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"], "1");
        let account = kube.object("v1", "ServiceAccount", "2024", "1");
        assert_eq!(account.text("/metadata/annotations/a").await?, "true");
        for arg in [
            "--listen=[::]:9090",
            "--namespace=2024",
            "--namespace=no",
            "--backup-dir=/backups",
            "--allow-ambient-credentials",
        ] {
            assert!(
                container["args"].as_array().is_some_and(|it| it.contains(&json!(arg))),
                "{arg}"
            );
        }
        let dashboard = &kube.list("v1", "ConfigMap", "2024").await?[0]["data"]["etcdetcetc.json"];
        assert_eq!(*dashboard, fs::read_to_string(chart::source() + "/files/dashboard.json")?);
        release.uninstall().await?;
    }
    Ok(())
}

#[tokio::test]
async fn monitoring_and_the_budget_appear_only_where_they_fit() -> Result<()> {
    let plain = Helm::V4.template("operators", &json!({"replicaCount": 1})).await?;
    let alerts = json!({"enabled": true, "disabled": ["EtcdetcetcMemberDown"]});
    let monitoring = json!({"monitoring": {"serviceMonitor": {"enabled": true}, "alerts": alerts}});
    let full = Helm::V4.template("operators", &monitoring).await?;
    for part in ["kind: PodDisruptionBudget", "honorLabels: true", "alert: EtcdetcetcNoLeader"] {
        assert!(full.contains(part) && !plain.contains(part), "{part}");
    }
    assert!(!full.contains("EtcdetcetcMemberDown"));
    Ok(())
}

#[tokio::test]
async fn a_backup_volume_belongs_to_the_operators_group() -> Result<()> {
    let plain = Helm::V4.template("operators", &json!({"crds": {"install": false}})).await?;
    for part in ["fsGroup", "/backups", "--allow-ambient-credentials", "maxSurge"] {
        assert!(!plain.contains(part), "{part}");
    }
    let backup = json!({"volume": {"persistentVolumeClaim": {"claimName": "backups"}}});
    for (values, expected) in [
        (json!({}), "fsGroup: 65532"),
        (json!({"podSecurityContext": null}), "fsGroup: 65532"),
        (json!({"podSecurityContext": {"runAsUser": 1_000_680_000}}), "fsGroup: 1000680000"),
        (json!({"podSecurityContext": {"runAsUser": 7, "fsGroup": 0}}), "fsGroup: 0"),
        (json!({"replicaCount": 1}), "maxSurge: 0"),
    ] {
        let values = with_fields(values, &json!({"backup": backup, "crds": {"install": false}}));
        for helm in Helm::BOTH {
            let rendered = helm.template("operators", &values).await?;
            assert!(rendered.contains(&format!("{expected}\n")), "{values}: {rendered}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_example_of_a_backup_is_accepted() -> Result<()> {
    let kube = shared_plane().await?.admin().await?;
    let namespace = kube.create_namespace(&Namespaces::unique().platform).await?.name;
    let example = include_str!("../../dev/examples/backup.yaml").replace("etcd-system", &namespace);
    let folder = Folder::new("example")?;
    let file = folder.write("backup.yaml", example)?;
    kube.kubectl(&["create", "--dry-run=server", "--filename", &file]).await.map(drop)
}

#[tokio::test]
async fn a_bad_value_is_named() -> Result<()> {
    for (values, named) in [
        (json!({"replicas": 3}), "replicas"),
        (json!({"replicaCount": -1}), "replicaCount"),
        (json!({"namespaces": "team-a"}), "namespaces"),
        (json!({"namespaces": ["team-a,team-b"]}), "namespaces"),
        // An empty name would make the operator serve every namespace.
        (json!({"namespaces": [""]}), "namespaces"),
        (json!({"healthInterval": 15}), "healthInterval"),
        // As a number, 1.10 is 1.1.
        (json!({"image": {"tag": 1.10}}), "tag"),
        (json!({"image": {"repository": "operator:1.0"}}), "image.tag"),
        (json!({"backup": {"volume": {"claimName": "backups"}}}), "claimName"),
        (json!({"backup": {"volume": {"emptyDir": {}, "nfs": {}}}}), "volume"),
        (json!({"log": {"level": "verbose"}}), "level"),
        (json!({"serviceAccount": {"create": false}}), "serviceAccount.name"),
        (json!({"monitoring": {"alerts": {"enabled": true, "disabled": ["Typo"]}}}), "Typo"),
    ] {
        for helm in Helm::BOTH {
            let error = helm.template("operators", &values).await.err();
            let error = error.with_context(|| format!("{helm:?} accepted {values}"))?.to_string();
            assert!(error.contains(named), "{error}");
        }
    }
    Ok(())
}
