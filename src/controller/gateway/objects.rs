//! A gateway's Secrets, Service, disruption budget and Deployment.

use std::collections::BTreeMap;

use api::{EtcdGateway, ObjectKey, Reason, names};
use etcd::Endpoint;
use gateway::CONFIG_FILE;
use k8s_openapi::api::apps::v1::{
    Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment,
};
use k8s_openapi::api::core::v1::{
    Container, KeyToPath, PodSpec, PodTemplateSpec, Probe, Secret, Service, ServiceSpec,
};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

use super::GatewayScope;
use crate::ensure::{Ensurable, ensure};
use crate::runtime::{Object, Outcome};
use crate::settings::Settings;
use crate::{output, pods};

pub const CONTAINER: &str = "gateway";
pub const CLIENT_PORT: (&str, u16) = ("client", 2379);
pub const STATUS_PORT: (&str, u16) = ("metrics", 8080);
const CONFIG_MOUNT: &str = "/etc/etcdetcetc";
/// The annotation keys that were last copied to the Service, so that they can be removed later.
const COPIED: &str = "etcdetcetc.io/copied";

pub struct Layout {
    key: ObjectKey,
    /// That of the Service, the Deployment, the budget and the replicas' Secret.
    pub name: String,
    pub endpoint: Endpoint,
    /// The names of the Service.
    pub hosts: [String; 4],
    owner: (String, String),
}

impl Layout {
    pub fn new(gateway: &EtcdGateway, settings: &Settings) -> Self {
        let key = ObjectKey::of(gateway);
        let name = format!("{}-gateway", key.name);
        let qualified = format!("{name}.{}", key.namespace);
        let host = format!("{qualified}.svc");
        let hosts =
            [format!("{host}.{}", settings.cluster_domain), host.clone(), qualified, name.clone()];
        let endpoint = Endpoint::new(true, host, CLIENT_PORT.1);
        Self { key, name, endpoint, hosts, owner: output::owner_annotation(gateway) }
    }

    pub fn keys_secret(&self) -> String {
        format!("{}-keys", self.name)
    }

    pub fn selector(&self) -> String {
        format!("{}={}", names::GATEWAY_LABEL, self.key.name)
    }

    fn labels(&self) -> BTreeMap<String, String> {
        [(names::GATEWAY_LABEL.to_owned(), self.key.name.clone())].into()
    }

    fn metadata(&self, name: &str) -> ObjectMeta {
        let mut labels = self.labels();
        labels.insert(names::MANAGED_BY_LABEL.to_owned(), names::OPERATOR.to_owned());
        ObjectMeta {
            name: Some(name.to_owned()),
            namespace: Some(self.key.namespace.clone()),
            labels: Some(labels),
            annotations: Some([self.owner.clone()].into()),
            ..ObjectMeta::default()
        }
    }
}

pub async fn ensure_secret<'a>(
    scope: &mut GatewayScope<'_>,
    layout: &Layout,
    name: &str,
    found: Option<&Secret>,
    data: impl IntoIterator<Item = (&'a str, Vec<u8>)>,
) -> Outcome<()> {
    let wanted = Secret { metadata: layout.metadata(name), ..output::secret("Opaque", data) };
    let written = ensure(&scope.context.kube, found, wanted).await?;
    scope.saw(&written);
    Ok(())
}

async fn read_own<K: Object>(scope: &GatewayScope<'_>, name: &str) -> Outcome<Option<K>> {
    let found = scope.context.kube.get::<K>(&scope.key.sibling(name)).await?;
    output::check_ownership(found.as_ref(), &*scope.object)?;
    Ok(found)
}

async fn apply<K: Ensurable>(scope: &GatewayScope<'_>, wanted: K) -> Outcome<()> {
    let found = read_own::<K>(scope, &wanted.name_any()).await?;
    ensure(&scope.context.kube, found.as_ref(), wanted).await.map(drop)
}

pub async fn ensure_workload(scope: &GatewayScope<'_>, layout: &Layout) -> Outcome<()> {
    let (gateway, settings) = (&*scope.object, &scope.context.settings);
    let mut found = read_own::<Service>(scope, &layout.name).await?;
    if let Some(annotations) = found.as_mut().map(ResourceExt::annotations_mut) {
        let copied = annotations.get(COPIED).cloned().unwrap_or_default();
        let is_dropped = |key: &str| {
            copied.split(',').any(|it| it == key)
                && !gateway.spec.service.annotations.contains_key(key)
        };
        annotations.retain(|key, _| !is_dropped(key));
    }
    ensure(&scope.context.kube, found.as_ref(), service(layout, gateway)).await?;
    let spec = PodDisruptionBudgetSpec {
        max_unavailable: Some(IntOrString::Int(1)),
        selector: Some(pods::selector(layout.labels())),
        ..PodDisruptionBudgetSpec::default()
    };
    apply(
        scope,
        PodDisruptionBudget {
            metadata: layout.metadata(&layout.name),
            spec: Some(spec),
            status: None,
        },
    )
    .await?;
    let image = settings.gateway_image().ok_or_else(|| {
        Reason::InvalidSpec.because(
            "the operator has no image to run a gateway from; start it with --gateway-image",
        )
    })?;
    apply(scope, deployment(layout, gateway, (image, settings))).await
}

pub async fn delete_all(scope: &GatewayScope<'_>, layout: &Layout) -> Outcome<()> {
    async fn delete<K: Object>(scope: &GatewayScope<'_>, name: &str) -> Outcome<()> {
        let kube = &scope.context.kube;
        match kube.get::<K>(&scope.key.sibling(name)).await? {
            Some(found) if output::belongs_to(&found, &*scope.object) => kube.delete(&found).await,
            _ => Ok(()),
        }
    }
    delete::<Deployment>(scope, &layout.name).await?;
    delete::<Service>(scope, &layout.name).await?;
    delete::<PodDisruptionBudget>(scope, &layout.name).await?;
    delete::<Secret>(scope, &layout.name).await?;
    delete::<Secret>(scope, &layout.keys_secret()).await
}

fn service(layout: &Layout, gateway: &EtcdGateway) -> Service {
    let settings = &gateway.spec.service;
    let spec = ServiceSpec {
        type_: Some(settings.kind.to_string()),
        selector: Some(layout.labels()),
        ports: Some(vec![pods::service_port(CLIENT_PORT)]),
        ..ServiceSpec::default()
    };
    let mut service =
        Service { metadata: layout.metadata(&layout.name), spec: Some(spec), status: None };
    let keys = Vec::from_iter(settings.annotations.keys().map(String::as_str)).join(",");
    service
        .annotations_mut()
        .extend(settings.annotations.clone().into_iter().chain([(COPIED.to_owned(), keys)]));
    service
}

fn deployment(
    layout: &Layout,
    gateway: &EtcdGateway,
    (image, settings): (&str, &Settings),
) -> Deployment {
    let pod = &gateway.spec.pod;
    // The pods have the address family that the operator was told to listen on.
    let any = if settings.listen.is_ipv6() { "[::]" } else { "0.0.0.0" };
    let args = vec![
        "gateway".to_owned(),
        format!("--config={CONFIG_MOUNT}"),
        format!("--listen={any}:{}", CLIENT_PORT.1),
        format!("--metrics-listen={any}:{}", STATUS_PORT.1),
        format!("--log-format={}", settings.log_format),
    ];
    let probe = |path, period, failures| Probe {
        http_get: Some(pods::http_get(path, STATUS_PORT.1)),
        period_seconds: Some(period),
        timeout_seconds: Some(5),
        failure_threshold: Some(failures),
        ..Probe::default()
    };
    let container = Container {
        args: Some(args),
        ports: Some([CLIENT_PORT, STATUS_PORT].map(pods::container_port).into()),
        volume_mounts: Some(vec![pods::mount("config", CONFIG_MOUNT)]),
        readiness_probe: Some(probe("/readyz", 1, 3)),
        liveness_probe: Some(probe("/healthz", 10, 6)),
        ..pods::container(CONTAINER, image, pod)
    };
    let mut config = pods::secret_volume("config", &layout.name);
    let file = KeyToPath { key: CONFIG_FILE.to_owned(), path: CONFIG_FILE.to_owned(), mode: None };
    config.secret.iter_mut().for_each(|secret| secret.items = Some(vec![file.clone()]));
    let mut labels = pod.labels.clone();
    labels.retain(|key, _| !key.starts_with("etcdetcetc.io/"));
    labels.extend(layout.metadata("").labels.unwrap_or_default());
    labels
        .entry("app.kubernetes.io/name".to_owned())
        .or_insert_with(|| "etcdetcetc-gateway".to_owned());
    let template = PodTemplateSpec {
        metadata: Some(ObjectMeta {
            labels: Some(labels),
            annotations: Some(pod.annotations.clone()),
            ..ObjectMeta::default()
        }),
        spec: Some(PodSpec {
            volumes: Some(vec![config]),
            ..pods::spec(pod, layout.labels(), container)
        }),
    };
    // A replica stops only once another has taken its place.
    let rolling_update = Some(RollingUpdateDeployment {
        max_surge: Some(IntOrString::Int(1)),
        max_unavailable: Some(IntOrString::Int(0)),
    });
    let spec = DeploymentSpec {
        replicas: Some(gateway.spec.replicas),
        selector: pods::selector(layout.labels()),
        strategy: Some(DeploymentStrategy {
            type_: Some("RollingUpdate".to_owned()),
            rolling_update,
        }),
        template,
        ..DeploymentSpec::default()
    };
    Deployment { metadata: layout.metadata(&layout.name), spec: Some(spec), status: None }
}
