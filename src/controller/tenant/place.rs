//! Gives a tenant with a `clusterSelector` its cluster. A tenant that has keys somewhere goes back to them.

use std::sync::Arc;

use api::{EtcdCluster, ObjectKey, Reason, names};
use etcd::record::State;
use futures::future::join_all;
use kube::ResourceExt;

use super::TenantScope;
use crate::accounts::Tenancy;
use crate::clusters::Policy;
use crate::placement;
use crate::runtime::{Outcome, PendingEvent, ReconcileError, is_released};

/// Keeps the annotation current. Nothing is written to etcd before it is there.
/// `is_checked` says that this process has chosen or checked what the annotation names.
pub async fn ensure_placed(scope: &mut TenantScope<'_>, is_checked: &mut bool) -> Outcome<()> {
    let (tenant, context) = (Arc::clone(&scope.object), scope.context);
    let Some(selector) = &tenant.spec.cluster_selector else { return Ok(()) };
    let referenced = tenant.referenced_cluster();
    let ObjectKey { namespace, name } = &referenced;
    if tenant.current_cluster().is_some() || (*is_checked && !name.is_empty()) {
        return note(scope, &referenced).await;
    }
    scope.follow_all_clusters();
    let mut clusters = context
        .index
        .clusters
        .select(|it| it.metadata.namespace.as_ref() == Some(namespace) && !is_released(it));
    clusters.sort_by_key(|it| (!selector.labels.matches(it.labels()), it.name_any()));
    // An annotation without a status may come from an old backup of Kubernetes.
    let noted = Vec::from_iter(clusters.iter().filter(|it| it.name_any() == *name).cloned());
    let found = match find_keys(scope, &noted).await? {
        None => find_keys(scope, &clusters).await?,
        found => found,
    };
    let (cluster, why) = match (found, tenant.placed_on()) {
        (Some(cluster), _) => (cluster, "has its record"),
        (None, Some(cluster)) => (cluster, "was chosen before"),
        (None, None) => {
            clusters.retain(|it| selector.labels.matches(it.labels()));
            (placement::choose(scope, &tenant, &clusters, |_| None)?, "has the most room")
        }
    };
    note(scope, &cluster).await?;
    *is_checked = true;
    scope
        .emit(PendingEvent::normal("Placed", format!("the tenant goes to {cluster}, which {why}")));
    // The next reconcile runs under that cluster's concurrency limit.
    scope.waker.wake();
    Err(ReconcileError::Undecided)
}

async fn note(scope: &mut TenantScope<'_>, cluster: &ObjectKey) -> Outcome<()> {
    scope.annotate(names::PLACED_ON, &format!("{}={cluster}", scope.key)).await
}

/// Asks all of `clusters`, whatever their labels are by now. Of two that are one etcd, the first counts.
async fn find_keys(
    scope: &TenantScope<'_>,
    clusters: &[Arc<EtcdCluster>],
) -> Outcome<Option<ObjectKey>> {
    let (context, tenant) = (scope.context, scope.key);
    let read = async |cluster: &Arc<EtcdCluster>| {
        let key = ObjectKey::of(&**cluster);
        let is_allowed = tenant.namespace == key.namespace
            || Policy::new(&cluster.spec, false).0.lists(&tenant.namespace);
        let may_have_it = context.residents.may_have(&key, tenant) && !starts_empty(cluster);
        match context.registry.store(cluster) {
            Ok(store) if is_allowed || may_have_it => Tenancy::read(store, tenant).await.map(Some),
            _ if !may_have_it || (!is_allowed && cluster.pinned_store().is_none()) => Ok(None),
            Err(ReconcileError::Undecided) | Ok(_) => Err(ReconcileError::Undecided),
            Err(_) => Err(ReconcileError::Waiting(Reason::Unschedulable.because(format!(
                "the EtcdCluster {key} is not Ready, and may have keys of this tenant; make it Ready, or name a cluster in spec.clusterRef"
            )))),
        }
    };
    let found = join_all(Vec::from_iter(clusters.iter().map(read)))
        .await
        .into_iter()
        .collect::<Outcome<Vec<_>>>()?;
    let (pointers, homes): (Vec<_>, Vec<_>) =
        (found.iter().flatten()).filter(|it| it.entry.record.is_some()).partition(|it| {
            matches!(it.entry.state(), Some(State::Moved { .. } | State::Incoming { .. }))
        });
    if let [first, rest @ ..] = &homes[..]
        && let Some(other) = rest.iter().find(|it| it.store.timeline.id != first.store.timeline.id)
    {
        return Err(Reason::Unschedulable.because(format!(
            "both {} and {} have keys of a tenant of this name; name the right one in spec.clusterRef",
            first.store.cluster, other.store.cluster
        )).into());
    }
    Ok(homes.first().or(pointers.first()).map(|it| it.store.cluster.clone()))
}

/// Whether this is a new managed cluster that has no data to start from.
fn starts_empty(cluster: &EtcdCluster) -> bool {
    let (Some(managed), Some(status)) = (&cluster.spec.managed, &cluster.status) else {
        return false;
    };
    status.store_id.is_none()
        && status.conditions.ready_reason() == Some(Reason::Bootstrapping.into())
        && managed.bootstrap.as_ref().is_none_or(|it| it.snapshot.is_none() && it.backup.is_none())
}
