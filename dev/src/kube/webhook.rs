//! A mutating admission webhook for one namespace, served by this process on loopback.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use anyhow::{Result, ensure};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use kube::api::PostParams;
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::TlsAcceptor;

use super::{Kube, api_server::base64};
use crate::{
    Port, eventually,
    pki::{Authority, Profile},
    tls,
};

type Mutation = Arc<dyn Fn(&mut Value) + Send + Sync>;

/// Dropping it ends the mutation at once. Its configuration goes with the namespace.
#[derive(Debug)]
pub struct Webhook {
    _server: JoinSet<()>,
    _port: Port,
}

impl Webhook {
    /// Has `mutate` edit each pod that is created in `namespace`, and each StatefulSet that is
    /// created or updated there. Returns once the API server calls it.
    ///
    /// `mutate` gets the whole object, and may change its spec, labels and annotations.
    pub async fn start(
        kube: &Kube,
        namespace: &str,
        mutate: impl Fn(&mut Value) + Send + Sync + 'static,
    ) -> Result<Self> {
        let (port, authority) = (Port::reserve()?, Authority::new("webhook")?);
        let acceptor = tls::acceptor(&authority.issue(Profile::loopback_server())?, None)?;
        let was_called = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&was_called);
        let mutation: Mutation = Arc::new(move |object| {
            flag.store(true, Ordering::Relaxed);
            mutate(object);
        });
        let mut server = JoinSet::new();
        server.spawn(serve(TcpListener::bind(port.address()).await?, acceptor, mutation));

        let uid = kube.namespace(namespace).text("/metadata/uid").await?;
        kube.apply(json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "MutatingWebhookConfiguration",
            "metadata": {
                "name": format!("{namespace}-{}", port.number()),
                "ownerReferences": [{"apiVersion": "v1", "kind": "Namespace", "name": namespace, "uid": uid}],
            },
            "webhooks": [{
                "name": "mutate.testbed.etcdetcetc.io",
                "clientConfig": {"url": port.url("https"), "caBundle": base64(authority.root())},
                "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
                "rules": [
                    {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]},
                    {"apiGroups": ["apps"], "apiVersions": ["v1"], "resources": ["statefulsets"], "operations": ["CREATE", "UPDATE"]},
                ],
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                // The configuration outlasts the server.
                "failurePolicy": "Ignore",
                "timeoutSeconds": 30,
            }],
        }))
        .await?;

        let probe = serde_json::from_value(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "webhook-probe"},
            "spec": {"containers": [{"name": "probe", "image": "probe"}]},
        }))?;
        let pods = kube.api("v1", "Pod", namespace);
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        eventually("the API server to call the webhook", async || {
            // Validation comes after mutation, so a refused probe will do.
            let outcome = pods.create(&dry_run, &probe).await.map(drop);
            ensure!(was_called.load(Ordering::Relaxed), "the probe gave {outcome:?}");
            Ok(())
        })
        .await?;
        Ok(Self { _server: server, _port: port })
    }
}

async fn serve(listener: TcpListener, acceptor: TlsAcceptor, mutation: Mutation) {
    let mut connections = JoinSet::new();
    while let Ok((socket, _)) = listener.accept().await {
        let (acceptor, mutation) = (acceptor.clone(), Arc::clone(&mutation));
        connections.spawn(async move {
            let socket = TokioIo::new(acceptor.accept(socket).await.ok()?);
            let service = service_fn(move |request| review(request, Arc::clone(&mutation)));
            auto::Builder::new(TokioExecutor::new()).serve_connection(socket, service).await.ok()
        });
    }
}

async fn review(request: Request<Incoming>, mutation: Mutation) -> Result<Response<String>> {
    let mut review: Value =
        serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
    let mut request = review["request"].take();
    let object = &mut request["object"];
    mutation(object);
    let set = |path| Some(json!({"op": "add", "path": path, "value": object.pointer(path)?}));
    let patch: Value = ["/spec", "/metadata/labels", "/metadata/annotations"]
        .into_iter()
        .filter_map(set)
        .collect();
    review["response"] = json!({
        "uid": request["uid"],
        "allowed": true,
        "patchType": "JSONPatch",
        "patch": base64(&patch.to_string()),
    });
    let response = Response::builder().header("content-type", "application/json");
    Ok(response.body(review.to_string())?)
}
