//! Loads a managed cluster at the start of a reconcile, and tears it down when it is deleted.

use api::{ClusterPhase, DeletionPolicy, Goal, ManagedSpec, ManagedStatus, Reason};
use etcd::Version;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Secret};
use kube::ResourceExt;

use super::cluster::{ManagedCluster, origin, replicas};
use super::ensure::ObjectWriter;
use super::existing_data::Snapshot;
use super::layout::{Layout, domain_in};
use super::objects::{DEFAULT_GATEWAY_KEY, INITIAL_CLUSTER};
use super::plan::ClaimState;
use super::{existing_data, keys, plan};
use crate::context::ClusterScope;
use crate::gateways::OLDEST_ETCD;
use crate::runtime::{Kubernetes, Outcome, ReconcileError, is_terminating};

/// Reads the cluster's objects, and repairs or starts its managed status.
pub async fn load<'a>(
    scope: &mut ClusterScope<'_>,
    spec: &'a ManagedSpec,
) -> Outcome<ManagedCluster<'a>> {
    check_namespace(scope).await?;
    let mut status = scope.status.managed.clone().unwrap_or_else(|| ManagedStatus {
        target: Goal { replicas: replicas(spec), ..Goal::default() },
        default_gateway: scope.context.settings.gateway_image().is_some()
            && Version::parse(&spec.version) >= Some(OLDEST_ETCD),
        ..ManagedStatus::default()
    });
    // After seeding the domain cannot change, since etcd has stored it in the peer URLs.
    if status.phase == ClusterPhase::Seeding {
        status.domain.clone_from(&scope.context.settings.cluster_domain);
    }
    let mut cluster = ManagedCluster::read(scope, spec, status).await?;
    adopt(scope, &mut cluster);
    if cluster.status.phase == ClusterPhase::Seeding {
        // A new cluster must not start beside the members or the data of an earlier one of this name.
        let snapshot = snapshot(&scope.context.kube, &cluster).await?;
        let ManagedCluster { layout, status, inventory, .. } = &cluster;
        existing_data::check(layout, status, inventory, snapshot.as_ref())?;
    }
    Ok(cluster)
}

/// Adds the members that exist in Kubernetes but are missing from the status.
fn adopt(scope: &mut ClusterScope<'_>, cluster: &mut ManagedCluster<'_>) {
    let ManagedCluster { spec, status, layout, inventory } = cluster;
    let found = inventory.found(layout);
    let unknown = found.iter().map(|it| &*it.name).filter(|name| status.member(name).is_none());
    status.named = status.named.max(layout.count_named(unknown));
    let was_seeding = status.phase == ClusterPhase::Seeding;
    if plan::adopt(status, &found, replicas(spec)) {
        scope.status.cluster_id = None;
    }
    if was_seeding && status.phase > ClusterPhase::Seeding {
        // The rotate annotation may be an old one, and must not start another rotation.
        status.rotation =
            status.rotation.take().or_else(|| keys::requested_rotation(&scope.object));
        let mut configs = inventory.config_maps.values().filter(|it| layout.owns(*it));
        status.default_gateway =
            configs.clone().flat_map(|it| &it.data).any(|it| it.contains_key(DEFAULT_GATEWAY_KEY));
        let domain = configs.find_map(|it| domain_in(it.data.as_ref()?.get(INITIAL_CLUSTER)?));
        domain.into_iter().for_each(|domain| domain.clone_into(&mut status.domain));
        *layout = Layout::new(&scope.object, spec, &status.domain);
    }
}

/// Looks up the snapshot that the spec names, if any. A backup counts as one that is on no claim.
async fn snapshot(kube: &Kubernetes, cluster: &ManagedCluster<'_>) -> Outcome<Option<Snapshot>> {
    let ManagedCluster { spec, status, layout, .. } = cluster;
    let Some(source) = spec.bootstrap.as_ref().and_then(|from| from.snapshot.as_ref()) else {
        let backup = spec.bootstrap.as_ref().and_then(|from| from.backup.as_ref());
        return Ok(backup.map(|_| Snapshot { origins: vec![origin(spec, status)], claim: None }));
    };
    let key = layout.key.sibling(&source.claim_name);
    let claim = kube.get_metadata::<PersistentVolumeClaim>(&key).await?;
    // The same file may have been named without a leading slash, or without `minRevision`.
    let mut plain = ManagedSpec::clone(spec);
    if let Some(from) = &mut plain.bootstrap {
        from.min_revision = None;
        let path = from.snapshot.as_mut().and_then(|snapshot| snapshot.path.as_mut());
        path.into_iter().for_each(|path| *path = path.trim_start_matches('/').to_owned());
    }
    Ok(Some(Snapshot { origins: vec![origin(spec, status), origin(&plain, status)], claim }))
}

/// Fails once the namespace is being deleted, since nothing can be repaired there.
async fn check_namespace(scope: &mut ClusterScope<'_>) -> Outcome<()> {
    if !is_terminating(&*scope.object) || !scope.is_namespace_terminating().await? {
        return Ok(());
    }
    scope.status.managed.iter_mut().for_each(|status| status.namespace_deleted = true);
    let message = "the members have gone with their namespace";
    Err(ReconcileError::Waiting(Reason::NoQuorum.because(message)))
}

/// Deletes all that the operator made for the cluster, except the data that is to be kept.
///
/// The managed status may be lost or out of date, so no deletion depends on it.
pub async fn tear_down(scope: &mut ClusterScope<'_>) -> Outcome<()> {
    let cluster = scope.object.clone();
    let Some(spec) = &cluster.spec.managed else { return Ok(()) };
    let status = scope.status.managed.clone().unwrap_or_default();
    let ManagedCluster { status, layout, inventory, .. } =
        ManagedCluster::read(scope, spec, status).await?;
    scope.confirm_current().await?;
    let writer = ObjectWriter::new(scope.context, &layout);

    writer.delete_owned(inventory.sets.values()).await?;
    // This deletes only restore pods. The members' pods go with their StatefulSets.
    writer.delete_owned(inventory.pods.values()).await?;
    writer.delete_owned(inventory.config_maps.values()).await?;
    writer.delete_owned(inventory.members.values()).await?;
    writer.delete_owned(inventory.services.values()).await?;
    writer.delete_owned(inventory.budgets.get(&layout.budget())).await?;

    let takes_data = spec.deletion_policy == DeletionPolicy::Delete;
    let mut is_data_kept = !takes_data;
    for claim in inventory.claims.values().filter(|claim| !is_terminating(*claim)) {
        let is_unused = inventory.claim_state(claim) == ClaimState::Unused;
        if layout.owns(claim) && (takes_data || is_unused) {
            writer.delete_owned(Some(claim)).await?;
            continue;
        }
        is_data_kept = true;
        let member = status.member(&claim.name_any()).filter(|member| !member.stage.is_seed());
        if member.is_some_and(|member| member.lost || !member.stage.is_up_to_date()) {
            writer.mark_stale(Some(claim)).await?;
        }
    }
    // Claims and snapshots are of little use without root's password.
    let keys = Some(layout.keys_secret()).filter(|_| !is_data_kept);
    for name in [layout.admin_secret(), layout.members_secret()].into_iter().chain(keys) {
        let secret = writer.kube.get::<Secret>(&layout.key.sibling(name)).await?;
        writer.delete_owned(secret.as_ref()).await?;
    }
    Ok(())
}
