//! The two ends of a managed cluster's life.

use k8s_openapi::api::core::v1::Namespace;
use kube::ResourceExt;

use super::converge::Converger;
use super::inventory::Inventory;
use super::keep::Keeper;
use super::layout::Layout;
use super::symptoms::is_bound;
use crate::api::{ClusterPhase, Ledger, ManagedSpec, ObjectKey, Problem, Reason, names};
use crate::controller::cluster::ClusterPass;
use crate::controller::runtime::{Outcome, Setback, is_terminating};

/// Fails if a new cluster would start beside what an earlier one of this name has left.
pub fn check_vacant(layout: &Layout, spec: &ManagedSpec, found: &Inventory) -> Result<(), Problem> {
    let exists = |message: String| Err(Reason::DataExists.because(message));
    let pods = found.pods.values().filter(|pod| pod.labels().contains_key(names::MEMBER_LABEL));
    if let Some(name) = found.sets.keys().cloned().chain(pods.map(ResourceExt::name_any)).next() {
        return exists(format!(
            "{name} belongs to an earlier cluster of this name; wait for it to stop, or run `kubectl delete statefulset --selector {}`",
            layout.selector()
        ));
    }
    let claims = found.claims.values().filter(|claim| is_bound(claim) && !is_terminating(*claim));
    let claims: Vec<String> = claims.map(ResourceExt::name_any).collect();
    if claims.is_empty() || spec.bootstrap.as_ref().is_some_and(|from| from.snapshot.is_some()) {
        return Ok(());
    }
    exists(format!(
        "the claims {} hold the data of an earlier cluster of this name; to go on with it, name that of a member that ran to the end in spec.managed.bootstrap.snapshot.claimName (one that a recovery left out is stale); to start empty, delete them or choose another name",
        claims.join(", ")
    ))
}

/// Fails once the namespace is being deleted, since nothing can be repaired there.
pub async fn check_namespace(pass: &mut ClusterPass<'_>) -> Outcome<()> {
    if !is_terminating(&*pass.object) {
        return Ok(());
    }
    let key = ObjectKey::new("", &pass.key.namespace);
    let namespace = pass.context.kube.get_metadata::<Namespace>(&key).await?;
    if namespace.is_some_and(|metadata| metadata.deletion_timestamp.is_none()) {
        return Ok(());
    }
    pass.status.managed.iter_mut().for_each(|ledger| ledger.namespace_deleted = true);
    Err(Setback::Waiting(Reason::NoQuorum.because("the members have gone with their namespace")))
}

pub async fn tear_down(pass: &mut ClusterPass<'_>) -> Outcome<()> {
    let cluster = pass.object.clone();
    let Some(spec) = &cluster.spec.managed else {
        return Ok(());
    };
    // Without a ledger nothing is known of the claims, so they count as holding data.
    let unknown = Ledger { phase: ClusterPhase::Running, ..Default::default() };
    let ledger = pass.status.managed.clone().unwrap_or(unknown);
    let layout = Layout::new(&cluster, spec, &ledger.domain);
    let inventory = Inventory::read(pass, &layout).await?;
    pass.confirm_current().await?;
    let keeper = Keeper::new(pass.context, &layout);
    Converger { keeper, spec, ledger: &ledger, inventory: &inventory }.tear_down().await
}
