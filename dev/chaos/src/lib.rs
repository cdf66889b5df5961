//! Runs clients on many tenants under random faults, and checks that nothing is lost.
//!
//! Inside a test node, one of the clusters is a managed one, which is also scaled and partitioned.

#![recursion_limit = "256"]

mod audit;
mod client;
mod faults;
mod ledger;
mod managed;
mod roster;
mod saboteur;
mod world;

use std::{
    fmt,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};
use tokio::time::{MissedTickBehavior, interval, timeout};

use crate::{
    faults::{Fault, Outages},
    roster::{Chore, Roster},
    world::World,
};

const STEP: Duration = Duration::from_millis(750);
const STEP_LIMIT: Duration = Duration::from_secs(30);
const OVERTIME: Duration = Duration::from_secs(240);
const FIRST_TENANTS: usize = 8;

/// How often each action comes in one deck. Decks are shuffled and dealt to the end, so that a
/// short run has some of each.
const DECK: [(Action, usize); 15] = [
    (Action::Chore(Chore::Create), 4),
    (Action::Chore(Chore::Rotate), 6),
    (Action::Chore(Chore::Migrate), 12),
    (Action::Chore(Chore::Withdraw), 2),
    (Action::Chore(Chore::Delete), 3),
    (Action::Chore(Chore::Recreate), 2),
    (Action::Scale, 1),
    (Action::Fault(Fault::KillLeader), 2),
    (Action::Fault(Fault::KillOperators), 1),
    (Action::Fault(Fault::RestartApiServer), 1),
    (Action::Fault(Fault::KillMember), 2),
    (Action::Fault(Fault::FreezeMember), 2),
    (Action::Fault(Fault::CutOffMember), 1),
    (Action::Fault(Fault::PartitionPod), 1),
    (Action::Rest, 20),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Chore(Chore),
    Fault(Fault),
    Scale,
    Rest,
}

pub struct Plan {
    pub seed: u64,
    pub duration: Duration,
    pub break_fence: bool,
    pub operator: PathBuf,
}

/// How much a run that passed has done.
#[derive(Debug, Default)]
pub struct Tally {
    pub actions: usize,
    pub tenants: usize,
    pub moves: usize,
    pub writes: usize,
    pub comparisons: usize,
    pub refusals: usize,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { actions, tenants, moves, writes, comparisons, refusals } = self;
        write!(
            f,
            "{actions} actions, {tenants} tenants, {moves} moves, {writes} acknowledged writes, \
             {comparisons} comparisons of a tenant's keys, {refusals} refusals outside a prefix"
        )
    }
}

/// Prints each action, and fails at the first check that does.
pub async fn run(plan: &Plan) -> Result<Tally> {
    let world = World::start(&plan.operator).await?;
    let sabotage = async {
        match plan.break_fence {
            true => saboteur::lift_fences(&world).await,
            false => std::future::pending().await,
        }
    };
    let outcome = tokio::select! {
        outcome = Box::pin(direct(plan, &world)) => outcome,
        failure = world.keep_operators_running() => failure.map(|never| match never {}),
        never = sabotage => match never {},
    };
    if outcome.is_err() {
        println!("The operators' logs are kept in {}", world.keep_logs(plan.seed)?.display());
    }
    outcome
}

fn cards(plan: &Plan) -> impl Iterator<Item = Action> {
    let cards = DECK.iter().flat_map(|(action, count)| [*action].repeat(*count));
    // Only a move has a fence to break, and faults would hold it up.
    cards.filter(|it| {
        !plan.break_fence || matches!(it, Action::Chore(Chore::Migrate) | Action::Rest)
    })
}

fn is_always_possible(action: Action, world: &World) -> bool {
    match action {
        Action::Scale | Action::Fault(Fault::PartitionPod) => world.managed.is_some(),
        Action::Rest | Action::Chore(Chore::Withdraw | Chore::Recreate) => false,
        Action::Fault(_) | Action::Chore(_) => true,
    }
}

async fn direct(plan: &Plan, world: &World) -> Result<Tally> {
    let mut random = StdRng::seed_from_u64(plan.seed);
    let (mut roster, mut outages) = (Roster::new(world), Outages::new(world));
    for _ in 0..FIRST_TENANTS {
        roster.perform(Chore::Create, &mut StdRng::seed_from_u64(random.next_u64())).await?;
    }
    audit::converge(world, &mut roster).await?;

    let (start, mut steps, mut deck, mut actions) = (Instant::now(), interval(STEP), Vec::new(), 0);
    // However slow the machine, a run has each fault, each chore that is always possible, and a whole move.
    let mut owed = Vec::from_iter(cards(plan).filter(|action| is_always_possible(*action, world)));
    owed.dedup();
    steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while start.elapsed() < plan.duration || !owed.is_empty() || !roster.has_seen_a_move {
        ensure!(start.elapsed() < plan.duration + OVERTIME, "no move ended, or it owes {owed:?}");
        steps.tick().await;
        roster.check_clients().await?;
        outages.heal_due()?;
        if deck.is_empty() {
            match start.elapsed() < plan.duration {
                true => deck.extend(cards(plan)),
                false => {
                    deck.extend(owed.iter().chain(&[Action::Chore(Chore::Migrate), Action::Rest]))
                }
            }
            deck.shuffle(&mut random);
        }
        // One draw for each step, so that what one action finds does not change the later ones.
        let (action, random) = (deck.pop(), &mut StdRng::seed_from_u64(random.next_u64()));
        let step = async {
            match action {
                Some(Action::Chore(chore)) => roster.perform(chore, random).await,
                Some(Action::Fault(fault)) => outages.inflict(fault, random).await,
                Some(Action::Scale) => managed::scale(world, random).await,
                Some(Action::Rest) | None => roster.apply_missing().await.map(|()| None),
            }
        };
        let time = start.elapsed().as_secs_f32();
        // The API server may be down, so an action may fail. What it left is part of the run.
        match timeout(STEP_LIMIT, step).await.context("it timed out").flatten() {
            Ok(Some(done)) => {
                actions += 1;
                owed.retain(|it| Some(*it) != action);
                println!("[{time:5.1}s] {done}");
            }
            Ok(None) => {}
            Err(error) => println!("[{time:5.1}s] could not {action:?}: {error}"),
        }
    }

    println!("The faults have stopped.");
    outages.heal_all().await?;
    audit::converge(world, &mut roster).await.context("not everything converged")?;
    let tally = Tally { actions, ..roster.stop_clients().await? };
    ensure!(tally.writes > 0 && tally.refusals > 0, "the clients did too little: {tally}");
    audit::nothing_is_orphaned(world, &roster).await?;
    audit::writes_stop(world).await?;
    audit::everything_can_go(world, &roster).await?;
    Ok(tally)
}
