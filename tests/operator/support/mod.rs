//! What every test needs. `use crate::support::*` brings it all in.

mod backups;
mod cert_manager;
mod cluster;
mod gated;
mod managed;
mod moving;
mod node;
mod plugin;
mod scene;
mod shuttle;
mod sweep;
mod tenant;
mod ticker;
mod wiretap;
mod witness;
mod workload;

pub use std::time::Duration;

pub use anyhow::{Context, Result, ensure};
use etcd_client::{AlarmAction, AlarmOptions, AlarmType};
pub use serde_json::{Value, json};
pub use testbed::{
    Access, ControlPlane, Data, Etcd, Kube, Node, Object, Operator, Port, S3, S3Fault, S3Proxy,
    chart::{Helm, Release},
    data,
    etcd::{Clients, Grant, Peers, Version},
    eventually,
    listener::{Listener, http_get},
    operator::RESYNC,
    pki::{Authority, KeyKind, Profile, Summary},
};
use tokio::sync::OnceCell;

pub use self::{
    backups::*,
    cert_manager::{CertManager, ensure_serves},
    cluster::Cluster,
    gated::*,
    managed::{MANAGED_PATIENCE, Managed, managed_spec},
    moving::{Moving, Side, cut_over, import_manifest, migrate},
    node::*,
    plugin::Plugin,
    scene::{Namespaces, Scene},
    shuttle::Shuttle,
    sweep::{Run, sweep},
    tenant::{Tenant, certificate, ensure_confined},
    ticker::Ticker,
    wiretap::Wiretap,
    witness::Witness,
    workload::{History, Workload, detour},
};

pub const OPERATOR: &str = env!("CARGO_BIN_EXE_etcdetcetc");
pub const API_VERSION: &str = "etcdetcetc.io/v1alpha1";
pub const FINALIZER: &str = "etcdetcetc.io/cleanup";
pub const PAUSED: &str = "etcdetcetc.io/paused";
pub const ROTATE: &str = "etcdetcetc.io/rotate";
pub const RECOVER_FROM: &str = "etcdetcetc.io/recover-from";
pub const ACCEPT_STORE: &str = "etcdetcetc.io/accept-store";
pub const ACCEPT_DATA_LOSS: &str = "etcdetcetc.io/accept-data-loss";
pub const ABANDON: &str = "etcdetcetc.io/abandon";

/// Where a tenant says when its previous certificate stops working.
pub const OLD_END: &str = "/status/previousCertificateExpiry";

/// Long enough for a whole resync to come and go.
pub const A_RESYNC: Duration = RESYNC.saturating_add(Duration::from_secs(1));

/// The Kubernetes cluster of all tests. Inside [`on_node`], it is the node's.
pub async fn shared_plane() -> Result<&'static ControlPlane> {
    static PLANE: OnceCell<ControlPlane> = OnceCell::const_new();
    match Node::around_us()? {
        Some(node) => Ok(&node.plane),
        None => PLANE.get_or_try_init(|| ControlPlane::start(OPERATOR)).await,
    }
}

/// An etcd with TLS and a root password, for tests that touch only their own tenants in it.
pub async fn shared_etcd() -> Result<&'static Etcd> {
    static ETCD: OnceCell<Etcd> = OnceCell::const_new();
    ETCD.get_or_try_init(|| Etcd::builder().start()).await
}

/// Like [`shared_etcd`], with `--client-cert-auth`.
pub async fn shared_mutual_etcd() -> Result<&'static Etcd> {
    static ETCD: OnceCell<Etcd> = OnceCell::const_new();
    ETCD.get_or_try_init(|| Etcd::builder().clients(Clients::MutualTls).start()).await
}

/// The manifest of one of our kinds. The fields of `extra` replace those of `spec`.
pub fn manifest(kind: &str, namespace: &str, name: &str, spec: Value, extra: Value) -> Value {
    let spec = with_fields(spec, &extra);
    json!({"apiVersion": API_VERSION, "kind": kind, "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

/// `object`, with the fields of `extra` added or replaced.
pub fn with_fields(mut object: Value, extra: &Value) -> Value {
    for (field, value) in extra.as_object().into_iter().flatten() {
        object[field] = value.clone();
    }
    object
}

/// Passes if the API server refused a change as invalid, and named `field`.
pub fn ensure_refused<T>(outcome: Result<T>, field: &str) -> Result<()> {
    let error = outcome.err().with_context(|| format!("a bad {field} was accepted"))?;
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) if status.code == 422 && status.message.contains(field) => {
            Ok(())
        }
        _ => Err(error.context(format!("expected a refusal that names {field}"))),
    }
}

/// The spec of a tenant in TLS mode.
pub fn tls_mode() -> Value {
    json!({"credentialMode": "TLS"})
}

pub fn keys(data: &Data) -> Vec<&str> {
    data.keys().map(String::as_str).collect()
}

/// Waits for `Ready=False` with a message that offers the annotation `key`, and sets that as offered.
pub async fn follow_advice(object: &Object, reason: &str, key: &str) -> Result<()> {
    let ready = object.not_ready_saying(reason, &[&format!("{key}=")]).await?;
    let (_, rest) = ready.message.split_once(&format!("{key}=")).context("no annotation")?;
    let value = rest.split(' ').next().unwrap_or_default().trim_end_matches('.');
    object.annotate(key, value).await
}

/// Removes objects as a lost Kubernetes cluster would: with no clean-up. The operator must be down.
pub async fn lose_objects(objects: &[&Object]) -> Result<()> {
    for object in objects {
        object.patch(json!({"metadata": {"finalizers": null}})).await?;
        object.delete().await?;
    }
    Ok(())
}

/// Raises NOSPACE, however much room there is.
pub async fn raise_no_space(etcd: &Etcd) -> Result<()> {
    let mut client = etcd.root().connect().await?;
    let mut member = AlarmOptions::new();
    member.with_member(client.member_list().await?.members()[0].id());
    client.alarm(AlarmAction::Activate, AlarmType::Nospace, Some(member)).await?;
    Ok(())
}
