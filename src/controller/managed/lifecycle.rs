//! The two ends of a managed cluster's life.

use kube::ResourceExt;

use super::converge::Converger;
use super::inventory::Inventory;
use super::keep::Keeper;
use super::layout::Layout;
use super::symptoms::is_bound;
use crate::api::{ClusterPhase, Ledger, ManagedSpec, Problem, Reason, names};
use crate::controller::cluster::ClusterPass;
use crate::controller::runtime::{Outcome, Setback, is_terminating};

/// Fails if a new cluster would start beside what an earlier one of this name has left.
pub fn check_vacant(
    layout: &Layout,
    spec: &ManagedSpec,
    ledger: &Ledger,
    found: &Inventory,
) -> Result<(), Problem> {
    let exists = |message: String| Err(Reason::DataExists.because(message));
    let is_earlier = |member: &str| ledger.seat(member).is_none();
    let of_pods = found.pods.values().filter_map(|pod| pod.labels().get(names::MEMBER_LABEL));
    if let Some(name) = found.sets.keys().chain(of_pods).find(|member| is_earlier(member)) {
        return exists(format!(
            "{name} belongs to an earlier cluster of this name; wait for it to stop, or run `kubectl delete statefulset --selector {}`",
            layout.selector()
        ));
    }
    let claims = found
        .claims
        .iter()
        .filter(|(name, claim)| is_earlier(name) && is_bound(claim) && !is_terminating(*claim));
    let claims: Vec<String> = claims
        .map(|(name, claim)| match claim.labels().contains_key(names::STALE_LABEL) {
            true => format!("{name} (stale)"),
            false => name.clone(),
        })
        .collect();
    if claims.is_empty() || spec.bootstrap.as_ref().is_some_and(|from| from.snapshot.is_some()) {
        return Ok(());
    }
    exists(format!(
        "the claims {} hold the data of an earlier cluster of this name; to go on with it, name that of a member that ran to the end, and is not stale, in spec.managed.bootstrap.snapshot.claimName; to start empty, delete them or choose another name",
        claims.join(", ")
    ))
}

/// Fails once the namespace is being deleted, since nothing can be repaired there.
pub async fn check_namespace(pass: &mut ClusterPass<'_>) -> Outcome<()> {
    if !is_terminating(&*pass.object) || !pass.is_namespace_going().await? {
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
