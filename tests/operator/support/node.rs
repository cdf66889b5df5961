//! Tests that need real pods.

use std::{net::Ipv4Addr, panic::AssertUnwindSafe, process::Stdio};

use futures::FutureExt;
use testbed::node::{BUSYBOX, Host};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};

use super::*;

/// `cargo xtask test` knows by this name which tests need the node.
const MODULE: &str = "on_a_node::";

/// Runs the calling test inside the node that all tests share, and starts the node if need be.
///
/// The test binary runs a second time in the node's namespaces, for this one test, so this call
/// must be the whole of the test. In `test`, [`shared_plane`] is the node's.
pub async fn on_node(test: impl AsyncFnOnce(&'static Node) -> Result<()>) -> Result<()> {
    static HOST: OnceCell<Result<Host>> = OnceCell::const_new();
    if let Some(node) = Node::around_us()? {
        return run_and_tidy(node, test).await;
    }
    let host = HOST.get_or_init(|| Host::start(OPERATOR)).await;
    run_again_inside(host.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))?).await
}

/// Like [`on_node`], on a node that goes when the test ends.
pub async fn on_own_node(test: impl AsyncFnOnce(&'static Node) -> Result<()>) -> Result<()> {
    match Node::around_us()? {
        Some(node) => run_and_tidy(node, test).await,
        None => run_again_inside(&Host::start(OPERATOR).await?).await,
    }
}

async fn run_again_inside(host: &Host) -> Result<()> {
    let thread = std::thread::current();
    let name = thread.name().filter(|name| name.starts_with(MODULE));
    let name = name.with_context(|| format!("a test that needs the node belongs in {MODULE}"))?;

    let mut command = tokio::process::Command::from(host.command(std::env::current_exe()?)?);
    command.args(["--exact", name, "--nocapture", "--color=never"]);
    let mut child =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("no pipes")?;
    let (passed, _) = tokio::try_join!(relay(stdout), relay(stderr))?;
    ensure!(child.wait().await?.success() && passed, "it failed inside the node: see above");
    Ok(())
}

/// Prints what the inner run prints, less its harness's lines. Says whether one test passed.
async fn relay(output: impl AsyncRead + Unpin) -> Result<bool> {
    let mut lines = BufReader::new(output).lines();
    let mut passed = false;
    while let Some(line) = lines.next_line().await? {
        passed |= line.starts_with("test result: ok. 1 passed");
        let is_from_harness = ["", "running 1 test", "failures:"].contains(&line.as_str())
            || line.starts_with("test ")
            || line.trim_start().starts_with(MODULE);
        if !is_from_harness {
            println!("{line}");
        }
    }
    Ok(passed)
}

/// Deletes the test's namespaces afterwards, since their pods would slow down later tests.
async fn run_and_tidy(
    node: &'static Node,
    test: impl AsyncFnOnce(&'static Node) -> Result<()>,
) -> Result<()> {
    let outcome = AssertUnwindSafe(test(node)).catch_unwind().await;
    for namespace in node.own_namespaces().await? {
        if !matches!(outcome, Ok(Ok(()))) {
            show_pods(&namespace).await?;
        }
        // It may have gone since it was listed.
        let _ = namespace.delete().await;
        drop_finalizers(&namespace).await?;
    }
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// No operator is left to do it, and Kubernetes would sweep the namespace every few seconds for ever.
async fn drop_finalizers(namespace: &Object) -> Result<()> {
    let (kube, name) = (namespace.kube(), namespace.name.as_str());
    for (version, kind) in [
        (API_VERSION, "EtcdTenantRestore"),
        (API_VERSION, "EtcdTenant"),
        (API_VERSION, "EtcdCluster"),
        (API_VERSION, "EtcdMember"),
        ("v1", "Secret"),
    ] {
        // One test ends with the CRDs gone.
        let objects = kube.list(version, kind, name).await.unwrap_or_default();
        let held =
            objects.iter().map(|it| &it["metadata"]).filter(|it| !it["finalizers"].is_null());
        for held in held.filter_map(|metadata| metadata["name"].as_str()) {
            let object = kube.object(version, kind, name, held);
            let _ = object.delete().await;
            let _ = object.patch(json!({"metadata": {"finalizers": null}})).await;
        }
    }
    Ok(())
}

async fn show_pods(namespace: &Object) -> Result<()> {
    let (kube, name) = (namespace.kube(), namespace.name.as_str());
    let show = async |args: &[&str]| {
        let printed = kube.kubectl(&[&["--namespace", name], args].concat()).await;
        println!("--- {} in {name}\n{}", args.join(" "), printed.unwrap_or_default());
    };
    let pods = kube.list("v1", "Pod", name).await?;
    if !pods.is_empty() {
        show(&["get", "pods,pvc", "--output=wide"]).await;
        show(&["events", "--types=Warning"]).await;
    }
    for pod in pods.iter().filter_map(|pod| pod["metadata"]["name"].as_str()) {
        show(&["logs", pod, "--all-containers", "--tail=30"]).await;
    }
    Ok(())
}

/// A new namespace that goes when the test ends.
pub async fn new_namespace(node: &Node) -> Result<Object> {
    node.plane.admin().await?.create_namespace(&format!("test-{}", node.unique_number()?)).await
}

/// A pod that runs a shell script once. The fields of `extra` replace those of its container.
pub fn script_pod(namespace: &str, name: &str, script: &str, extra: Value) -> Value {
    let container = json!({"name": "main", "image": BUSYBOX, "command": ["sh", "-ec", script]});
    let container = with_fields(container, &extra);
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": namespace, "name": name, "labels": {"app": name}},
        "spec": {"containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": 1},
    })
}

/// Creates a pod, once its namespace has the default service account.
pub async fn start_pod(kube: &Kube, manifest: Value) -> Result<Object> {
    eventually("the pod to be admitted", async || kube.apply(manifest.clone()).await).await
}

/// Waits until a pod has an address.
pub async fn address_of(pod: &Object) -> Result<Ipv4Addr> {
    Ok(pod.eventually("an address", async || pod.text("/status/podIP").await).await?.parse()?)
}

/// Waits until a pod has succeeded, and returns what it printed.
pub async fn output_of(pod: &Object) -> Result<String> {
    pod.wait_field("/status/phase", json!("Succeeded")).await?;
    pod.kube().kubectl(&["logs", "--namespace", &pod.namespace, &pod.name]).await
}
