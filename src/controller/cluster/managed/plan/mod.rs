//! Decides the next step of a managed cluster. Pure.
//!
//! It changes the managed status, and asks for at most one action. The status is saved first, then
//! Kubernetes is made to match it, and only then is the action taken.

mod adoption;
mod backoff;
mod cluster_state;
mod membership;
mod recovery;
mod revisions;
mod rolling;
mod seed;
#[cfg(test)]
mod simulation;
mod transitions;
mod voters;

use api::{ClusterPhase, ManagedStatus, MemberEntry, Stage};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

pub use self::adoption::{ClaimState, MemberObjects, adopt};
pub use self::cluster_state::*;
pub use self::recovery::recovery_blocker;
pub use self::revisions::revision_above;

/// Returns `None` if the cluster matches the spec, or if only a person can help.
pub fn plan(status: &mut ManagedStatus, observed: &ClusterState) -> Option<Work> {
    let before = status.members.clone();
    transitions::apply(status, observed);
    update_target(status, observed);
    let mut work =
        decide(status, observed).map(|work| backoff::limit_restarts(status, observed, work));
    backoff::track_failures(status, &before, observed);
    revisions::assign_bump(status, observed);
    if work.is_none() && status.phase == ClusterPhase::Growing && !status.is_paused() {
        status.phase = ClusterPhase::Running;
    }
    if let Some(work) = work.as_mut().filter(|_| status.phase < ClusterPhase::Running) {
        work.activity = Activity::Bootstrapping;
    }
    let since = status.target.since.take();
    status.target.since = work.as_ref().map(|_| since.unwrap_or(Time(observed.now)));
    work
}

/// Whether this reconcile has proof that the member's claim holds nothing that the cluster needs.
///
/// The stage alone is no proof, since the status may be out of date.
pub fn may_delete_claim(member: &MemberEntry, observed: &ClusterState) -> bool {
    member.stage == Stage::Removed
        && !member.keep_claim
        && (observed.member(&member.name).is_claim_unused || observed.is_unlisted(&member.name))
}

/// When the present work is overdue.
pub fn due_time(status: &ManagedStatus, desired: &Desired) -> Option<Timestamp> {
    status.target.since.as_ref().map(|since| since.0 + desired.deadline)
}

fn update_target(status: &mut ManagedStatus, observed: &ClusterState) {
    let desired = &observed.desired;
    let is_met = if status.is_paused() {
        // Members that run while no work is under way mean that the status is out of date.
        running(status, observed).is_none() || status.target.since.is_none()
    } else {
        status.members.len() == usize::from(status.target.replicas)
            && status.members.iter().all(|member| member.stage == Stage::Voting)
    };
    let is_overdue = due_time(status, desired).is_some_and(|due| due <= observed.now);
    // Stopping ephemeral members would lose everything.
    let is_possible = desired.replicas > 0 || !desired.is_ephemeral;
    let target = &mut status.target;
    if target.replicas != desired.replicas && is_possible && (is_met || is_overdue) {
        (target.replicas, target.since) = (desired.replicas, Some(Time(observed.now)));
    }
    if let Some(revision) = desired.revision.as_ref().filter(|wanted| **wanted != target.revision) {
        (target.revision, target.since) = (revision.clone(), Some(Time(observed.now)));
        target.unproven = false;
        status.backoff = None;
    }
    if observed.quorum().is_some() && status.phase == ClusterPhase::Running {
        let works = |member: &MemberEntry| observed.works_on(&member.name, &target.revision);
        target.unproven = !status.members.iter().any(works);
    }
}

fn decide(status: &mut ManagedStatus, observed: &ClusterState) -> Option<Work> {
    if status.is_paused() {
        status.recovery_token = None;
        return pause(status, observed);
    }
    if status.phase == ClusterPhase::Seeding {
        return Some(seed::step(status, observed));
    }
    if let Some(work) = recovery::step(status, observed) {
        return Some(work);
    }
    let step = match &observed.etcd {
        _ if observed.is_defragmenting => None,
        EtcdState::Quorum(quorum) if !quorum.has_auth => {
            Some(Activity::Bootstrapping.doing(Action::EnableAuth, "turning auth on"))
        }
        EtcdState::Quorum(quorum) => membership::step(status, observed, quorum),
        EtcdState::NoQuorum => rolling::without_quorum(status, observed),
        EtcdState::Unknown => None,
    };
    step.or_else(|| unfinished(status, observed))
}

/// Work that has begun ends only when every member is seen to run as it should.
fn unfinished(status: &ManagedStatus, observed: &ClusterState) -> Option<Work> {
    if observed.desired.revision.is_none() {
        return Some(Activity::Updating.waiting("waiting for the spec to be corrected"));
    }
    if status.target.since.is_none() && status.phase == ClusterPhase::Running {
        return None;
    }
    let is_done = |member: &&MemberEntry| {
        member.stage == Stage::Voting
            && observed.is_healthy(&member.name)
            && !observed.is_outdated(&member.name)
    };
    let awaited = status.members.iter().filter(|member| !is_done(member));
    let awaited: Vec<&str> = awaited.map(|member| &*member.name).collect();
    let message = if !awaited.is_empty() {
        format!("waiting for {}", awaited.join(", "))
    } else if observed.is_defragmenting {
        "waiting for a defragmentation".to_owned()
    } else {
        return None;
    };
    Some(Activity::Updating.waiting(message))
}

fn running<'a>(status: &'a ManagedStatus, observed: &ClusterState) -> Option<&'a MemberEntry> {
    status.members.iter().find(|member| observed.pod(&member.name).is_some())
}

/// Stopped members all take an edit without a quorum, so pausing gets a cluster out of any stuck change.
fn pause(status: &ManagedStatus, observed: &ClusterState) -> Option<Work> {
    if running(status, observed).is_some() {
        return Some(Activity::Scaling.waiting("stopping every member"));
    }
    let mut members = status.members.iter().filter(|member| !member.stage.has_left());
    let name = &members.find(|member| observed.is_misassigned(&member.name))?.name;
    Some(rolling::update(name))
}
