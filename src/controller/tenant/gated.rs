//! Decides whether a gateway serves the tenant, and gives such a tenant its gate.

use std::sync::Arc;

use api::{AccessMode, Reason};
use etcd::gate::Area;
use etcd::record::{Guards, Record, State};
use jiff::Timestamp;
use kube::ResourceExt;
use secrecy::ExposeSecret;

use super::{TenantScope, plan, record};
use crate::accounts::credentials::Credentials;
use crate::accounts::{Tenancy, claim, identity};
use crate::gateways::{self, OLDEST_ETCD, OpenGateway};
use crate::runtime::{Outcome, ReconcileError};

/// The gateway that serves the tenant, or is to. A tenant stays with whatever its keys are laid out for.
pub async fn gateway_of(
    scope: &mut TenantScope<'_>,
    tenancy: &Tenancy,
) -> Outcome<Option<Arc<OpenGateway>>> {
    let (store, record) = (&tenancy.store, tenancy.own_record());
    let (held, named) = (tenancy.area().map(|it| &it.gateway), store.policy.gateway.as_ref());
    if record.is_some_and(|record| record.state != State::Released) {
        return held.map(|name| scope.gateway(&store.cluster.sibling(name))).transpose();
    }
    let Some(name) = &named.or(held).or(scope.status.gateway.as_ref()).cloned() else {
        return Ok(None);
    };
    if held.is_none() {
        let was_direct =
            scope.status.prefix.is_some() && scope.status.access != Some(AccessMode::Gateway);
        if was_direct {
            return Ok(None);
        }
        // Retained, restored or adopted keys lie under the prefix itself, where only a direct tenant finds them.
        let permitted = identity::permitted_prefix(scope.key, &store.policy.chosen_prefixes).ok();
        for prefix in record.map(|it| &it.prefix).into_iter().chain(&permitted) {
            if store.connection.has_keys(prefix).await? {
                return Ok(None);
            }
        }
    }
    if store.version.is_some_and(|version| version < OLDEST_ETCD) {
        return Err(ReconcileError::Waiting(Reason::ClusterNotReady.because(format!(
            "the EtcdCluster {} has a gateway, which needs etcd {OLDEST_ETCD} or later",
            store.cluster
        ))));
    }
    scope.gateway(&store.cluster.sibling(name)).map(Some)
}

/// Writes the record and the gate for `credentials`. Returns the record, and whether the gate has changed.
pub async fn register(
    scope: &mut TenantScope<'_>,
    tenancy: &mut Tenancy,
    (gateway, credentials): (&OpenGateway, &Credentials),
) -> Outcome<(Record, bool)> {
    let (store, stored) = (Arc::clone(&tenancy.store), record::stored(tenancy).await?);
    if tenancy.area().is_none() {
        gateway.check_serves(&store)?;
    }
    let live = stored.as_ref().filter(|record| record.state != State::Released);
    let (prefix, guards) = match (live, &stored) {
        (Some(record), _) => (record.prefix.clone(), Guards::default()),
        // The default prefix is the tenant's alone, and none of its keys lie there.
        (None, None)
            if scope.status.prefix.is_none()
                && !store.policy.chosen_prefixes.contains_key(scope.key) =>
        {
            (
                identity::permitted_prefix(scope.key, &store.policy.chosen_prefixes)?,
                Guards::default(),
            )
        }
        _ => {
            claim::check_prefix(tenancy, scope.key, scope.status.prefix.as_deref(), scope.due_since)
                .await?
        }
    };
    let (name, timeline) = (&gateway.key.name, &store.timeline.id);
    let area = match tenancy.area() {
        Some(area) if area.timeline == *timeline => area.clone(),
        // Clients that outlive a tenant's record have seen revisions too.
        None if scope.status.prefix.is_none() => Area::new(name, timeline),
        area => {
            let area = area.cloned().unwrap_or_else(|| Area::new(name, timeline));
            area.rebased(timeline, store.connection.revision().await?, Timestamp::now())
        }
    };
    let uid = scope.object.uid().unwrap_or_default();
    let record =
        plan::next_record(stored.as_ref(), Record::new(&store.owner_id, &uid, prefix), credentials);
    let record = Record { area: Some(Area { gateway: name.clone(), ..area }), ..record };
    let verifier =
        credentials.password.as_ref().map(|it| gateway.secret.verifier(&uid, it.expose_secret()));
    let gate = tenancy.gate_for(&record, verifier).ok_or(ReconcileError::Stale)?;

    // A gateway is deleted only while no tenant's status names it. So either it counts this one, or this check fails.
    let is_admitted = |scope: &TenantScope<'_>| {
        live.is_some() || scope.context.index.gateways.live(&gateway.key).is_some()
    };
    if is_admitted(scope) {
        scope.status.gateway = Some(name.clone());
        record::save_cluster(scope, tenancy).await?;
    }
    if live.is_none() {
        scope.save_status().await?;
    }
    if !is_admitted(scope) {
        scope.status.gateway = None;
        return Err(gateways::not_found(&gateway.key));
    }
    // Only now, since a gateway serves a cluster that no longer names it for the tenants that do.
    // But before the write, since a new password locks out the published one until it is verified.
    gateway.check_serves(&store)?;
    let has_changed = tenancy.entry.gate.as_ref() != Some(&gate);
    store.connection.write_gate(&mut tenancy.entry, (record.clone(), gate), &guards).await?;
    Ok((record, has_changed))
}
