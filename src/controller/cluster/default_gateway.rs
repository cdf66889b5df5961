//! Makes the gateway `default` for the managed clusters that name no other.

use api::{DEFAULT_GATEWAY, EtcdGateway, GatewaySpec};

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
    let mut gateway = EtcdGateway::new(&key.name, GatewaySpec::default());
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
