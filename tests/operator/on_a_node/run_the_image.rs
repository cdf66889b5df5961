//! An administrator runs the operator's image on a kubelet, and a team's pod uses its slice.

use testbed::{kube::Webhook, node::ETCD_REPOSITORY};

use super::restore_managed_clusters::backups_claim;
use crate::support::*;

const STATIC_IMAGE: &str = "localhost/etcdetcetc-static";
/// The start of a range of user IDs, as OpenShift gives one to each namespace.
const FIRST_ID: i64 = 1_000_680_000;

/// Runs a `restricted` pod that knows only what it mounts, and writes `hello` under the prefix.
pub async fn write_from_a_pod(tenant: &Tenant) -> Result<()> {
    let output = tenant.secret().name;
    let variable = |name: &str, source: &str, key: &str| json!({"name": name, "valueFrom": {source: {"name": output, "key": key}}});
    let container = json!({
        "image": format!("{ETCD_REPOSITORY}:v{}", Version::DEFAULT.number()?),
        "command": ["etcdctl", "--cacert=/etcd/ca.crt", "--dial-timeout=30s", "--command-timeout=30s", "put", "$(PREFIX)hello", "from a pod"],
        "env": [
            variable("ETCDCTL_ENDPOINTS", "configMapKeyRef", "endpoints"),
            variable("PREFIX", "configMapKeyRef", "prefix"),
            variable("ETCDCTL_USER", "secretKeyRef", "username"),
            variable("ETCDCTL_PASSWORD", "secretKeyRef", "password"),
        ],
        "volumeMounts": [{"name": "etcd", "mountPath": "/etcd"}],
        "securityContext": {
            "runAsUser": 1000,
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    let mut pod = script_pod(&tenant.namespace, &tenant.name, "", container);
    pod["spec"]["volumes"] = json!([{"name": "etcd", "secret": {"secretName": output}}]);
    output_of(&start_pod(tenant.kube(), pod).await?).await?;
    let written = tenant.access().await?.get(&tenant.key("hello")).await?;
    ensure!(written.as_deref() == Some("from a pod"), "the key holds {written:?}");
    Ok(())
}

#[tokio::test]
async fn under_roles_alone_two_replicas_serve_tenants_and_outlast_an_eviction() -> Result<()> {
    on_node(async |node| {
        node.load_static_operator(STATIC_IMAGE).await?;
        let namespaces = Namespaces::unique();
        let own = namespaces.platform.replace("platform", "etcdetcetc");
        let admin = node.plane.admin().await?;
        admin.create_namespace(&own).await?;
        let claim = admin.apply(backups_claim(&own)).await?;
        let backup = json!({"volume": {"persistentVolumeClaim": {"claimName": claim.name}}});
        let values =
            json!({"replicaCount": 2, "image": {"repository": STATIC_IMAGE}, "backup": backup});
        let scene = Scene::installed_in(node, namespaces, values).await?;
        let (kube, release) = (&scene.kube, &scene.operator);
        let etcd = node.etcd().start().await?;
        let hub = scene.hub(&etcd).await?;
        let tenant = scene.tenant(&hub, "app", json!({"deletionPolicy": "Delete"})).await?;
        scene.apply_store(&Vault::folder("/backups/vault".as_ref()).encrypted()).await?;
        hub.patch_spec(backup_spec(json!({}))).await?;
        write_from_a_pod(&tenant).await?;
        hub.wait_condition("BackedUp", "True").await?;
        assert!(!Vault::folder(&node.files_of(&claim).await?).files()?.is_empty());
        let revision = etcd.revision().await?;

        let lease =
            kube.object("coordination.k8s.io/v1", "Lease", &release.namespace, &release.name);
        let leader = lease.text("/spec/holderIdentity").await?;
        let pod = kube.object("v1", "Pod", &release.namespace, &leader);
        let listener = Listener(format!("{}:8080", address_of(&pod).await?));
        listener.wait_metric(r#"tenants{reason="Ready"}"#, |count| count == 1.0).await?;
        let service = format!("{}-metrics.{}.svc:8080", release.name, release.namespace);
        Listener(service).wait_status("/metrics", 200).await?;

        let budget =
            kube.object("policy/v1", "PodDisruptionBudget", &release.namespace, &release.name);
        budget.wait_field("/status/disruptionsAllowed", json!(1)).await?;
        let pods = kube::Api::<k8s_openapi::api::core::v1::Pod>::namespaced(
            kube.client(),
            &release.namespace,
        );
        pods.evict(&leader, &Default::default()).await?;
        pod.gone().await?;
        scene.tenant(&hub, "later", json!({})).await?.ensure_works().await?;
        // The new leader reads what the old one wrote.
        etcd.root().put(&tenant.key("hello"), "a mistake").await?;
        tenant.restore("undo", json!({"revision": revision})).await?;
        assert_eq!(etcd.root().get(&tenant.key("hello")).await?.as_deref(), Some("from a pod"));
        tenant.delete().await?;
        tenant.gone().await?;
        assert_eq!(etcd.root().get(&tenant.key("hello")).await?, None);

        release.ready().await?;
        let log = release.log().await?;
        assert!(log.contains("Reconciling") && !log.contains("forbidden"), "{log}");
        Ok(())
    })
    .await
}

/// Refuses pods whose user or group lies outside the namespace's range, as OpenShift does.
async fn demand_ids_from_a_range(kube: &Kube, namespaces: &[&str]) -> Result<()> {
    const API: &str = "admissionregistration.k8s.io/v1";
    let metadata = json!({"name": namespaces[0]});
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
    let selector =
        json!({"key": "kubernetes.io/metadata.name", "operator": "In", "values": namespaces});
    let check = |field| json!({"expression": format!("object.spec.securityContext.?{field}.orValue({FIRST_ID}) >= {FIRST_ID}"), "message": "not in the range"});
    let spec = json!({
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": {"matchExpressions": [selector]}},
        "validations": [check("runAsUser"), check("fsGroup")],
    });
    kube.apply(json!({"apiVersion": API, "kind": "ValidatingAdmissionPolicy", "metadata": metadata, "spec": spec})).await?;
    let spec = json!({"policyName": namespaces[0], "validationActions": ["Deny"]});
    kube.apply(json!({"apiVersion": API, "kind": "ValidatingAdmissionPolicyBinding", "metadata": metadata, "spec": spec})).await.map(drop)
}

fn assign_missing_ids(object: &mut Value) {
    let context = object.pointer_mut("/spec/securityContext").and_then(Value::as_object_mut);
    if let Some(context) = context {
        for field in ["runAsUser", "fsGroup"] {
            context.entry(field).or_insert(json!(FIRST_ID + 1));
        }
    }
}

#[tokio::test]
async fn the_operator_and_its_members_run_as_a_user_from_the_namespaces_range() -> Result<()> {
    on_node(async |node| {
        let (kube, namespaces) = (node.plane.admin().await?, Namespaces::without_neighbour());
        let own = namespaces.platform.replace("platform", "etcdetcetc");
        demand_ids_from_a_range(&kube, &[&namespaces.platform, &own]).await?;
        node.load_static_operator(STATIC_IMAGE).await?;
        let values = json!({"image": {"repository": STATIC_IMAGE}, "podSecurityContext": {"runAsUser": FIRST_ID}});
        let scene = Scene::installed_in(node, namespaces, values).await?;

        let hub = scene.apply_managed("hub", json!({"replicas": 1, "bootstrap": {"minRevision": 5}})).await?;
        hub.eventually("the refusal", async || {
            ensure!(hub.condition("Ready").await?.says(&["not in the range"]), "it is not named");
            Ok(())
        })
        .await?;
        hub.edit(json!({"pod": {"securityContext": {"runAsUser": FIRST_ID}}})).await?;
        hub.settled().await?;
        let app = scene.tenant(&hub, "app", tls_mode()).await?;
        app.works().await?.put(&app.key("kept"), "").await?;

        // Now admission assigns the IDs. They are other ones, and still open the files.
        let _webhook = Webhook::start(&kube, &scene.platform, assign_missing_ids).await?;
        hub.pause().await?;
        hub.edit(json!({"replicas": 1, "pod": {"securityContext": {"runAsUser": null}}})).await?;
        hub.settled().await?;
        assert!(app.works().await?.get(&app.key("kept")).await?.is_some());
        let user = &hub.parts("Pod").await?[0]["spec"]["securityContext"]["runAsUser"];
        assert_eq!(*user, FIRST_ID + 1);
        Ok(())
    })
    .await
}
