//! Runs clients on many tenants under random faults, and checks that nothing is lost.
//!
//! Every cluster is backed up, and one tenant is restored again and again. A gateway serves two of the clusters.
//!
//! Inside a test node, one of the clusters is a managed one, which is also scaled, partitioned and
//! given sidecars.

#![recursion_limit = "256"]

mod audit;
mod backups;
mod checks;
mod client;
mod environment;
mod faults;
mod fence_breaker;
mod fleet;
mod keyring;
mod managed;
mod membership;
mod moves;
mod names;
mod observation;
mod restorer;
mod rollback;
mod tally;
mod write_log;

use std::{
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};
use tokio::time::{MissedTickBehavior, interval, timeout};

pub use crate::tally::Tally;
use crate::{
    environment::Environment,
    faults::{Fault, Outages},
    fleet::{Fleet, UserAction},
    membership::Membership,
    restorer::UnderFaults,
    rollback::{Rollback, Rollbacks},
};

const STEP: Duration = Duration::from_millis(750);
const STEP_LIMIT: Duration = Duration::from_secs(30);
const OVERTIME: Duration = Duration::from_secs(240);
const FIRST_TENANTS: usize = 8;
/// A run has to complete a restore under faults for each so much of its time.
const TIME_PER_RESTORE: Duration = Duration::from_secs(120);

/// How often each action comes in one deck. Decks are shuffled and dealt to the end, so that a
/// short run has some of each.
const DECK: [(Action, usize); 22] = [
    (Action::UserAction(UserAction::Create), 4),
    (Action::UserAction(UserAction::Rotate), 6),
    (Action::UserAction(UserAction::Migrate), 12),
    (Action::UserAction(UserAction::CutOver), 4),
    (Action::UserAction(UserAction::Withdraw), 2),
    (Action::UserAction(UserAction::Drain), 2),
    (Action::UserAction(UserAction::Delete), 3),
    (Action::UserAction(UserAction::Recreate), 2),
    (Action::Scale, 1),
    (Action::Fault(Fault::KillLeader), 2),
    (Action::Fault(Fault::KillOperators), 1),
    (Action::Fault(Fault::RestartApiServer), 1),
    (Action::Fault(Fault::KillMember), 2),
    (Action::Fault(Fault::FreezeMember), 2),
    (Action::Fault(Fault::CutOffMember), 1),
    (Action::Fault(Fault::StopGateway), 2),
    (Action::Fault(Fault::PartitionPod), 1),
    (Action::Fault(Fault::FailSidecars), 1),
    (Action::Snapshot, 2),
    (Action::Rollback(Rollback::Restore), 2),
    (Action::Rollback(Rollback::Wipe), 1),
    (Action::Rest, 14),
];

/// Dealt after a run's time, beside what it still owes.
const OVERTIME_CARDS: [Action; 4] = [
    Action::UserAction(UserAction::Migrate),
    Action::UserAction(UserAction::CutOver),
    Action::Snapshot,
    Action::Rest,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    UserAction(UserAction),
    Fault(Fault),
    Rollback(Rollback),
    Scale,
    Snapshot,
    Rest,
}

pub struct Plan {
    pub seed: u64,
    pub duration: Duration,
    pub break_fence: bool,
    pub operator: PathBuf,
}

/// Prints each action, and fails at the first check that does.
pub async fn run(plan: &Plan) -> Result<Tally> {
    let environment = Environment::start(&plan.operator).await?;
    let rollbacks = Rollbacks::new(&environment);
    let sabotage = async {
        match plan.break_fence {
            true => fence_breaker::lift_fences(&environment).await,
            false => std::future::pending().await,
        }
    };
    let outcome = tokio::select! {
        outcome = Box::pin(direct(plan, &environment, &rollbacks)) => outcome,
        failure = Box::pin(rollbacks.follow_up()) => failure.map(|never| match never {}),
        failure = environment.keep_operators_running() => failure.map(|never| match never {}),
        never = sabotage => match never {},
    };
    if outcome.is_err() {
        println!("The operators' logs are kept in {}", environment.keep_logs(plan.seed)?.display());
    }
    outcome
}

fn cards(plan: &Plan) -> impl Iterator<Item = Action> {
    let cards = DECK.iter().flat_map(|(action, count)| [*action].repeat(*count));
    // Only a move has a fence to break, and faults would hold it up.
    cards.filter(|it| {
        !plan.break_fence
            || matches!(
                it,
                Action::UserAction(UserAction::Migrate | UserAction::CutOver) | Action::Rest
            )
    })
}

fn is_always_possible(action: Action, environment: &Environment) -> bool {
    match action {
        Action::Scale | Action::Fault(Fault::PartitionPod | Fault::FailSidecars) => {
            environment.managed.is_some()
        }
        Action::Rest
        | Action::UserAction(UserAction::CutOver | UserAction::Withdraw | UserAction::Recreate) => {
            false
        }
        Action::Fault(_) | Action::Rollback(_) | Action::Snapshot | Action::UserAction(_) => true,
    }
}

async fn direct(
    plan: &Plan,
    environment: &Environment,
    rollbacks: &Rollbacks<'_>,
) -> Result<Tally> {
    let mut random = StdRng::seed_from_u64(plan.seed);
    let (mut fleet, mut outages) = (Fleet::new(environment), Outages::new(environment));
    let mut membership = Membership::new(environment);
    let under_faults = Arc::<UnderFaults>::default();
    // A broken fence has to be found by the ordinary clients.
    if !plan.break_fence {
        environment.use_gateway().await?;
        fleet.create_restored(&under_faults).await?;
    }
    for number in 0..FIRST_TENANTS {
        if number == FIRST_TENANTS / 2 {
            // So that even the first restore has tenants that are newer than its snapshot.
            audit::converge(environment, &mut fleet).await?;
            rollbacks.take_snapshots().await?;
        }
        // One on each cluster, and the rest wherever they are placed.
        let cluster = environment.clusters().get(number).copied();
        fleet.create(cluster, &mut StdRng::seed_from_u64(random.next_u64())).await?;
    }
    audit::converge(environment, &mut fleet).await?;

    under_faults.is_on.store(true, Ordering::SeqCst);
    let (start, mut steps, mut deck) = (Instant::now(), interval(STEP), Vec::new());
    let (mut tally, mut waiting) = (Tally::default(), Vec::new());
    // However slow the machine, a run has each fault, each user action that is always possible, and a whole move.
    let mut owed =
        Vec::from_iter(cards(plan).filter(|action| is_always_possible(*action, environment)));
    owed.dedup();
    steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let restores = plan.duration.as_secs() / TIME_PER_RESTORE.as_secs();
    let owes_restores =
        || !plan.break_fence && under_faults.restores.load(Ordering::SeqCst) < restores;
    while start.elapsed() < plan.duration
        || !owed.is_empty()
        || fleet.completed.is_empty()
        || owes_restores()
    {
        ensure!(
            start.elapsed() < plan.duration + OVERTIME,
            "no move ended, too few restores did, or it owes {owed:?}"
        );
        steps.tick().await;
        fleet.check_clients().await?;
        outages.heal_due().await?;
        membership.check().await?;
        if deck.is_empty() {
            match start.elapsed() < plan.duration {
                true => deck.extend(cards(plan)),
                false => deck.extend(owed.iter().chain(&OVERTIME_CARDS)),
            }
            deck.shuffle(&mut random);
        }
        // One draw for each step, so that what one action finds does not change the later ones.
        let (action, random) = (deck.pop(), &mut StdRng::seed_from_u64(random.next_u64()));
        let step = async {
            match action {
                Some(Action::UserAction(user_action)) => fleet.perform(user_action, random).await,
                Some(Action::Fault(_)) if rollbacks.is_overdue() => Ok(None),
                Some(Action::Fault(fault)) => outages.inflict(fault, random).await,
                Some(Action::Scale) => membership.scale(random).await,
                Some(Action::Snapshot) => rollbacks.take_snapshots().await,
                Some(Action::Rollback(rollback)) => {
                    // Each takes a while, so none comes twice before the other has come once.
                    let is_its_turn = owed.contains(&Action::Rollback(rollback))
                        || !owed.iter().any(|it| matches!(it, Action::Rollback(_)));
                    if is_its_turn && waiting.iter().all(|(other, _)| *other != rollback) {
                        waiting.push((rollback, random.next_u64()));
                    }
                    Ok(None)
                }
                Some(Action::Rest) | None => fleet.apply_missing().await.map(|()| None),
            }
        };
        let time = start.elapsed().as_secs_f32();
        // The API server may be down, so an action may fail. What it left is part of the run.
        let outcome = timeout(STEP_LIMIT, step).await.context("it timed out").flatten();
        let mut report = |action, done| {
            tally.actions += 1;
            tally.sidecar_faults += usize::from(action == Some(Action::Fault(Fault::FailSidecars)));
            owed.retain(|it| Some(*it) != action);
            println!("[{time:5.1}s] {done}");
        };
        match outcome {
            Ok(Some(done)) => report(action, done),
            Ok(None) => {}
            Err(error) => println!("[{time:5.1}s] could not {action:?}: {error}"),
        }
        // A rollback waits until the last one is dealt with, and until what it costs can be read.
        let can_wait = start.elapsed() < plan.duration;
        for (index, (rollback, seed)) in waiting.clone().into_iter().enumerate() {
            if let Some(done) = rollbacks.inflict(rollback, can_wait, &mut fleet, seed).await? {
                report(Some(Action::Rollback(rollback)), done);
                waiting.remove(index);
                break;
            }
        }
    }

    println!("The faults have stopped.");
    under_faults.is_on.store(false, Ordering::SeqCst);
    outages.heal_all().await?;
    // `follow_up` has the deadline.
    while !rollbacks.is_over() {
        steps.tick().await;
        fleet.check_clients().await?;
    }
    audit::converge(environment, &mut fleet).await.context("not everything converged")?;
    membership.check().await?;
    tally.add(rollbacks.tally());
    tally.add(fleet.stop_clients().await?);
    ensure!(tally.writes > 0 && tally.refusals > 0, "the clients did too little: {tally}");
    ensure!(tally.gateway_writes > 0 || plan.break_fence, "the gateway served no write: {tally}");
    ensure!(tally.tenant_restores > 0 || plan.break_fence, "no tenant was restored: {tally}");
    tally.revocations = fleet.keyring.ensure_revoked(environment).await?;
    audit::nothing_is_orphaned(environment, &fleet).await?;
    audit::writes_stop(environment).await?;
    audit::everything_can_go(environment, &fleet).await?;
    backups::verify(&environment.backups, &environment.clusters(), &plan.operator).await?;
    Ok(tally)
}
