//! Makes the gateway `default` for the managed clusters that name no other.

use api::{DEFAULT_GATEWAY, EtcdGateway, GatewaySpec, PodSettings};

use crate::context::ClusterScope;
use crate::runtime::{Outcome, PendingEvent, is_terminating};

/// The gateway has no owner, since several clusters share it, and users may edit it.
pub async fn ensure(scope: &mut ClusterScope<'_>) -> Outcome<()> {
    let (spec, key) = (&scope.object.spec, scope.key.sibling(DEFAULT_GATEWAY));
    let is_needed =
        spec.gateway_ref.is_none() && spec.gateway(scope.status.managed.as_ref()).is_some();
    if !is_needed
        || is_terminating(&*scope.object)
        || scope.context.index.gateways.get(&key).is_some()
    {
        return Ok(());
    }
    let pod = spec.managed.as_ref().map(|it| needed_to_start(it.pod.clone())).unwrap_or_default();
    let mut gateway = EtcdGateway::new(&key.name, GatewaySpec { pod, ..GatewaySpec::default() });
    gateway.metadata.namespace = Some(key.namespace.clone());
    if scope.context.kube.get::<EtcdGateway>(&key).await?.is_none() {
        scope.context.kube.create(&gateway).await?;
        scope.emit(PendingEvent::normal(
            "GatewayCreated",
            format!("made the EtcdGateway {key}, which serves new tenants"),
        ));
    }
    Ok(())
}

/// Where the members need these settings to be admitted, scheduled or pulled, the gateway does too.
fn needed_to_start(members: PodSettings) -> PodSettings {
    PodSettings {
        tolerations: members.tolerations,
        priority_class_name: members.priority_class_name,
        image_pull_secrets: members.image_pull_secrets,
        security_context: members.security_context,
        ..PodSettings::default()
    }
}
