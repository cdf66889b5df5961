//! `EtcdGateway`: a server in front of etcd that gives each tenant a whole key space.

use std::collections::BTreeMap;

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::condition::impl_status;
use super::reference::NAME_PATTERN;
use super::{Conditions, PodSettings, SecretRef, Size};

/// The name of the gateway that the operator makes for managed clusters.
pub const DEFAULT_GATEWAY: &str = "default";

/// How many replicas the gateway has, and how clients reach them.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, CustomResource, KubeSchema)]
#[kube(
    group = "etcdetcetc.io",
    version = "v1alpha1",
    kind = "EtcdGateway",
    doc = "A server in front of the etcds of its namespace that gives each tenant a whole key space, with limits of its own.",
    namespaced,
    shortname = "etcdgw",
    category = "etcdetcetc",
    status = "GatewayStatus",
    validation = Rule::new("self.metadata.name.matches('^[a-z][-a-z0-9]{0,54}$')")
        .message("the name becomes that of a Service, so it has to start with a letter, and have no dot and at most 55 characters"),
    scale(spec_replicas_path = ".spec.replicas", status_replicas_path = ".status.replicas", label_selector_path = ".status.selector"),
    printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#),
    printcolumn(name = "Reason", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].reason"#),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.readyReplicas"),
    printcolumn(name = "Tenants", type_ = "integer", json_path = ".status.tenants"),
    printcolumn(name = "Endpoint", type_ = "string", json_path = ".status.endpoint", priority = "1"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
pub struct GatewaySpec {
    /// The number of replicas. Each uses about one core at most.
    #[serde(default = "default_replicas")]
    #[schemars(range(min = 1, max = 100))]
    pub replicas: i32,

    /// The Service that clients connect to.
    #[serde(default)]
    pub service: GatewayService,

    /// The URLs of the gateway from outside Kubernetes. They are added to its certificate, and to tenants' ConfigMaps as externalEndpoints.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(min = 1, max = 1024)))]
    pub external_endpoints: Vec<String>,

    /// The Secret with the gateway's tls.crt, tls.key and ca.crt. By default the operator issues and renews the certificate.
    pub server_secret_ref: Option<SecretRef>,

    /// Settings for the gateway's pods.
    #[serde(default)]
    pub pod: PodSettings,
}

impl Default for GatewaySpec {
    fn default() -> Self {
        let (service, external_endpoints, server_secret_ref, pod) = Default::default();
        Self { replicas: default_replicas(), service, external_endpoints, server_secret_ref, pod }
    }
}

fn default_replicas() -> i32 {
    2
}

/// The Service of a gateway.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GatewayService {
    /// ClusterIP, NodePort or LoadBalancer.
    #[serde(default, rename = "type")]
    pub kind: ServiceType,

    /// Annotations for the Service, such as those of a load balancer.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "super::tenant::annotation_schema")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display,
)]
pub enum ServiceType {
    #[default]
    ClusterIP,
    NodePort,
    LoadBalancer,
}

/// A reference to an EtcdGateway in the same namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GatewayRef {
    /// The EtcdGateway's name.
    #[schemars(length(max = 253), pattern(NAME_PATTERN))]
    pub name: String,
}

/// What one tenant may use through a gateway, over all its replicas.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TenantLimits {
    /// The calls in each second. Further calls are delayed. Lease renewals do not count.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub requests_per_second: Option<i64>,

    /// The bytes written in each second, such as 4Mi. Further writes are delayed.
    #[serde(default)]
    #[schemars(schema_with = "super::units::listed_size_schema")]
    pub write_bytes_per_second: Option<Size>,

    /// The bytes of replies and watch events in each second, such as 64Mi. Further ones are delayed.
    #[serde(default)]
    #[schemars(schema_with = "super::units::listed_size_schema")]
    pub read_bytes_per_second: Option<Size>,

    /// The open watches. By default a tenant can have 20,000 on each replica.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub watches: Option<i64>,

    /// The leases. By default a tenant can have 100,000.
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub leases: Option<i64>,
}

/// The gateway as last observed.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct GatewayStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: Option<i64>,

    /// Ready is True while a replica serves. Degraded names a replica or an etcd that is missing.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,

    /// The URL that tenants' ConfigMaps have.
    pub endpoint: Option<String>,

    /// The number of pods.
    pub replicas: i32,

    /// The number of pods that are ready, and answer the operator.
    pub ready_replicas: i32,

    /// The label selector of the pods.
    pub selector: Option<String>,

    /// The number of tenants that it serves.
    pub tenants: i64,
}

impl_status!(GatewayStatus);
