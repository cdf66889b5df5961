//! Rebuilds a cluster without quorum from the one member that a person has named.

use super::{Action, Activity, Contact, Work, World};
use crate::api::{Ledger, Stage};

pub fn step(ledger: &mut Ledger, world: &World) -> Option<Work> {
    if let Some(work) = go_on(ledger, world) {
        return Some(work);
    }
    match world.contact {
        Contact::Quorum(_) => ledger.recovery_token = None,
        Contact::Unknown => {}
        Contact::NoQuorum => {
            ledger.recovery_token.get_or_insert_with(|| world.next_token.clone());
            if let Some((survivor, _)) = &world.wish.recover_from
                && objection_to_recovery(ledger, world).is_none()
            {
                begin(ledger, survivor);
            }
        }
    }
    go_on(ledger, world)
}

/// Why the annotation that asks for a recovery, if there is one, is not followed.
pub fn objection_to_recovery(ledger: &Ledger, world: &World) -> Option<&'static str> {
    let (name, token) = world.wish.recover_from.as_ref()?;
    let voter =
        ledger.seat(name).filter(|seat| matches!(seat.stage, Stage::Voting | Stage::Leaving));
    match voter {
        _ if ledger.recovery_token.as_ref() != Some(token) => {
            Some("its token is not that of this outage")
        }
        _ if world.wish.is_ephemeral => Some("ephemeral data would not outlast the restart"),
        None => Some("it names no voting member"),
        Some(_) if !world.shows(name, |seen| seen.claim_uid.is_some() && !seen.is_dismissed) => {
            Some("that member or its claim has been deleted")
        }
        Some(seat) if seat.lost => Some("that member has lost its data"),
        Some(_) if !world.is_nominee_heard => Some("that member does not answer"),
        Some(_) => None,
    }
}

fn begin(ledger: &mut Ledger, survivor: &str) {
    ledger.recovery_token = None;
    ledger.recoveries = ledger.recoveries.saturating_add(1);
    for seat in ledger.members.iter_mut().filter(|seat| !seat.stage.is_over()) {
        seat.stage = if seat.name == survivor { Stage::Surviving } else { Stage::Fenced };
    }
}

/// The flag is in the pod's own spec, and that pod is gone before any other member joins.
fn go_on(ledger: &mut Ledger, world: &World) -> Option<Work> {
    let fenced = ledger.members.iter().filter(|seat| seat.stage.is_over());
    let fenced: Vec<String> = fenced.map(|seat| seat.name.clone()).collect();
    let mut seats = ledger.members.iter_mut();
    let seat = seats
        .find(|seat| matches!(seat.stage, Stage::Surviving | Stage::Forcing | Stage::Settling))?;
    if !fenced.is_empty() {
        return Some(Activity::Recovering.waiting(format!(
            "waiting for {} to stop; where a node is dead, make sure that it stays off, then delete the Node or force the pod's deletion",
            fenced.join(", ")
        )));
    }
    let name = seat.name.clone();
    let pod = world.pod(&name).filter(|pod| !pod.is_terminating);
    let is_alone = world.quorum().is_some_and(|quorum| {
        quorum.members.iter().filter(|listed| !listed.is_learner).count() == 1
    });
    let serves = |is_forced| is_alone && pod.is_some_and(|pod| pod.is_forced == is_forced);
    seat.stage = match seat.stage {
        Stage::Surviving => Stage::Forcing,
        Stage::Forcing if serves(true) => Stage::Settling,
        Stage::Settling if serves(false) => Stage::Voting,
        stage => stage,
    };
    let needs_restart = pod.is_some_and(|pod| pod.is_forced != (seat.stage == Stage::Forcing));
    let action = if needs_restart {
        Some(Action::Restart(name.clone()))
    } else {
        // What the member was last given may be why it does not start.
        let is_stuck = seat.trouble.is_some() && world.is_outdated(&name);
        is_stuck.then(|| Action::Update(name.clone()))
    };
    let way_out = "; if it cannot start, restore a new cluster from one of the claims";
    let way_out = seat.trouble.as_ref().map_or("", |_| way_out);
    let message = format!("rebuilding the cluster from {name}{way_out}");
    Some(Work { action, ..Activity::Recovering.waiting(message) })
}
