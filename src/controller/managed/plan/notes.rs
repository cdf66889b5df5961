//! Brings the ledger up to date with what has happened.

use super::{DataState, Restore, Sighting, World};
use crate::api::{ClusterPhase, EmptyStart, Ledger, Seat, Stage};

pub fn take(ledger: &mut Ledger, world: &World) {
    let nothing = Sighting::default();
    for seat in ledger.members.iter_mut().filter(|seat| !seat.stage.is_over()) {
        let seen = world.sightings.get(&seat.name).unwrap_or(&nothing);
        let is_first = matches!(seat.stage, Stage::Seeding | Stage::Restored);
        note_trouble(seat, seen);
        seat.stage = next_stage(seat, seen, world, ledger.origin == world.wish.origin);
        if is_first && seat.stage == Stage::Voting {
            ledger.phase = ClusterPhase::Securing;
        }
        note_volume(seat, seen, world);
    }
    if ledger.phase == ClusterPhase::Securing && world.quorum().is_some_and(|it| it.has_auth) {
        ledger.phase = ClusterPhase::Growing;
    }
    ledger
        .members
        .retain(|seat| !seat.stage.is_over() || world.shows(&seat.name, |seen| seen.has_remains));
}

/// A symptom is kept until the member runs, since a pod that keeps crashing shows it only at times.
fn note_trouble(seat: &mut Seat, seen: &Sighting) {
    if seat.stage == Stage::Restoring && seen.restore.is_none() && seat.trouble.is_some() {
        // Deleting the pod asks for another try, and that needs an empty claim.
        seat.lost = true;
    } else if let Some(symptom) = &seen.symptom {
        seat.trouble = Some(symptom.message.clone());
        seat.lost |= match symptom.data {
            DataState::Unknown => false,
            DataState::Absent => seat.stage.empty_start() == EmptyStart::Refuse,
            DataState::Damaged => true,
        };
    } else if seen.pod.as_ref().is_some_and(|pod| pod.is_ready || pod.is_steady)
        || seen.restore == Some(Restore::Succeeded)
    {
        (seat.trouble, seat.lost) = (None, false);
    }
}

fn note_volume(seat: &mut Seat, seen: &Sighting, world: &World) {
    let (present, kind, holds_data) = if world.wish.is_ephemeral {
        let has_data = matches!(seat.stage, Stage::Promoting | Stage::Voting);
        (seen.pod.as_ref().map(|pod| &pod.uid), "pod", has_data)
    } else {
        (seen.claim_uid.as_ref(), "claim", true)
    };
    if seat.volume_uid.is_none() {
        seat.volume_uid = present.filter(|_| holds_data).cloned();
    } else if seat.volume_uid.as_ref() != present {
        (seat.trouble, seat.lost) = (Some(format!("the {kind} that held its data is gone")), true);
    }
}

fn next_stage(seat: &Seat, seen: &Sighting, world: &World, is_origin_current: bool) -> Stage {
    if seat.stage == Stage::Restoring && seen.restore == Some(Restore::Succeeded) {
        return Stage::Restored;
    }
    let Some(quorum) = world.quorum() else {
        return seat.stage;
    };
    let is_ready = seen.pod.as_ref().is_some_and(|pod| pod.is_ready && !pod.is_terminating);
    // A member at an unknown peer URL may be this one, and its claim must not go.
    let are_all_known = quorum.members.iter().all(|listed| listed.name.is_some());
    match (seat.stage, world.listed(&seat.name)) {
        (Stage::Seeding | Stage::Restored, Some(_))
            if quorum.members.len() == 1 && is_origin_current =>
        {
            Stage::Voting
        }
        (Stage::Joining, Some(_)) => Stage::Learning,
        (Stage::Learning | Stage::Promoting | Stage::Voting | Stage::Leaving, None)
            if are_all_known =>
        {
            Stage::Removed
        }
        (Stage::Learning | Stage::Promoting, Some(listed)) if !listed.is_learner => Stage::Voting,
        (Stage::Learning, Some(listed)) if listed.has_started && is_ready => Stage::Promoting,
        (stage, _) => stage,
    }
}
