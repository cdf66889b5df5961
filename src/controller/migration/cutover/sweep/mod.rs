//! Runs the real cutover and its recovery against two etcds in memory, under every schedule of faults.
//!
//! At any call the operator can crash, and the call can hang, get lost, lose its reply, or be retried
//! by the client library. A write can also land late, just before any later call. The tenant's
//! clients write to the source whenever it lets them. A gateway's replica can lift a fence or open
//! the target at any moment. The drain is one call here; its own writes are swept against real servers.

mod model;

use std::cell::RefCell;
use std::time::Duration;

use etcd::auth::Access;
use etcd::record::State;
use tokio::time::timeout;

use self::model::*;
use super::protocol::{Protocol, cancel};
use crate::accounts::handover::{Side, resolve_interrupted_move};
use crate::runtime::Outcome;

/// A crashed operator hangs at its next call, and is dropped after this long.
const RESTART: Duration = Duration::from_secs(600);

/// What the copy task does with the tenant's lock held.
async fn cut_over(model: &RefCell<Model>) -> Outcome<()> {
    let mut source = InMemory::read(model, SOURCE).await?;
    if matches!(source.state, State::Leaving { .. }) {
        let mut target = InMemory::read(model, TARGET).await?;
        let (migration, source_access, target_access) =
            (migration(), Access::ReadWrite, Access::ReadWrite);
        let protocol = Protocol { migration, max_pause: MAX_PAUSE, source_access, target_access };
        let has_moved = protocol.run(&mut source, &mut target, &mut &*model).await.is_ok();
        let model = &mut *model.borrow_mut();
        if has_moved && !matches!(model.etcds[SOURCE].state, State::Moved { .. }) {
            model.violation.get_or_insert("a move is reported and not recorded");
        }
    }
    Ok(())
}

/// What the migration's reconciler does once the migration is deleted.
async fn undo(model: &RefCell<Model>) -> Outcome<()> {
    let mut source = InMemory::read(model, SOURCE).await?;
    if !matches!(source.state, State::Moved { .. }) {
        cancel(&mut source, &migration(), Some(Access::ReadWrite)).await?;
        model.borrow_mut().etcds[TARGET].writes = 0;
    }
    Ok(())
}

/// What the tenant's reconciler does: it follows the records, recovers, and repairs the role.
async fn reconcile_tenant(model: &RefCell<Model>) -> Outcome<()> {
    let Scenario { defect, is_abandoned, .. } = model.borrow().scenario;
    let mut side = InMemory::read(model, SOURCE).await?;
    if matches!(side.state, State::Moved { .. }) || defect == Some(Defect::TargetIsOpenedEarly) {
        side = InMemory::read(model, TARGET).await?;
    }
    if defect == Some(Defect::NoRecovery) {
        return Ok(());
    }
    resolve_interrupted_move(&mut side, |_| !is_abandoned, Access::ReadWrite).await?;
    if model.borrow().etcds[side.side].access != Access::ReadWrite {
        side.grant(Access::ReadWrite).await?;
    }
    Ok(())
}

async fn until_crash(model: &RefCell<Model>, step: impl Future<Output = Outcome<()>>) {
    let _ = timeout(RESTART, step).await;
    model.borrow_mut().has_crashed = false;
}

/// A fault can spoil its own round and the one in which its write lands. The next has to finish the job.
async fn run(model: &RefCell<Model>) {
    let Scenario { faults, deleted_before, is_abandoned, replica_writes, is_operator_gone, .. } =
        model.borrow().scenario;
    if is_operator_gone {
        return run_without_recovery(model).await;
    }
    for round in 0..=2 * faults + deleted_before.unwrap_or(0) + replica_writes.unwrap_or(0) {
        if deleted_before.is_some_and(|deleted| round >= deleted) {
            until_crash(model, undo(model)).await;
        } else if round == 0 || !is_abandoned {
            until_crash(model, cut_over(model)).await;
        }
        until_crash(model, reconcile_tenant(model)).await;
        if model.borrow().etcds.iter().any(|etcd| etcd.state == State::Active) {
            break;
        }
    }
    model.borrow_mut().scenario.faults = 0;
    model.borrow_mut().scenario.replica_writes = replica_writes.map(|_| 0);
    while !model.borrow().in_flight.is_empty() {
        model.borrow_mut().land(0);
    }
    reconcile_tenant(model).await.unwrap();

    let model = &mut *model.borrow_mut();
    let open = model.etcds.iter().map(|etcd| (&etcd.state, etcd.access == Access::ReadWrite));
    match Vec::from_iter(open)[..] {
        [(State::Moved { .. }, false), (State::Active, true)] => {}
        [(State::Active, true), (State::Incoming { .. }, false)]
            if deleted_before.is_some() || is_abandoned => {}
        _ => drop(model.violation.get_or_insert("the tenant is not served by exactly one etcd")),
    }
}

/// The replicas alone have to leave the tenant open on one etcd.
async fn run_without_recovery(model: &RefCell<Model>) {
    until_crash(model, cut_over(model)).await;
    let model = &mut *model.borrow_mut();
    while !model.in_flight.is_empty() || model.replica_write().is_some() {
        let write = model.in_flight.is_empty().then(|| model.replica_write()).flatten();
        model.in_flight.extend(write);
        model.land(0);
    }
    if model.etcds.iter().filter(|etcd| etcd.access == Access::ReadWrite).count() != 1 {
        model.violation.get_or_insert("the tenant is not served by exactly one etcd");
    }
}

/// Tries every schedule, depth first. Returns their number, or the first violation with its trace.
async fn sweep(scenario: Scenario) -> Result<usize, String> {
    let mut schedule = Vec::new();
    for count in 1.. {
        let model = Model::start(scenario, schedule);
        run(&model).await;
        let model = model.into_inner();
        if let Some(violation) = model.violation {
            let steps: Vec<String> = model.trace.iter().map(|step| format!("{step:?}")).collect();
            return Err(format!("{violation}:\n{}\n{:?}", steps.join("\n"), model.etcds));
        }
        schedule = model.schedule;
        while schedule.pop_if(|(choice, options)| *choice + 1 == *options).is_some() {}
        match schedule.last_mut() {
            Some((choice, _)) => *choice += 1,
            None => return Ok(count),
        }
    }
    unreachable!()
}

async fn assert_safe(scenario: Scenario) {
    let schedules = sweep(scenario).await.unwrap_or_else(|violation| panic!("{violation}"));
    println!("{schedules} schedules");
    assert!(schedules > 1000, "only {schedules} schedules");
}

#[tokio::test(start_paused = true)]
async fn a_cutover_loses_no_write_and_finishes_under_any_two_faults() {
    assert_safe(TWO_FAULTS).await;
}

#[tokio::test(start_paused = true)]
async fn a_migration_that_is_deleted_after_a_failed_cutover_leaves_the_tenant_on_one_etcd() {
    assert_safe(Scenario { deleted_before: Some(1), ..TWO_FAULTS }).await;
    assert_safe(Scenario { is_abandoned: true, ..TWO_FAULTS }).await;
}

#[tokio::test(start_paused = true)]
async fn behind_a_gateway_it_loses_no_write_whatever_the_replicas_do_meanwhile() {
    let gated = |faults, writes| Scenario { faults, replica_writes: Some(writes), ..TWO_FAULTS };
    assert_safe(Scenario { is_operator_gone: true, ..gated(2, 0) }).await;
    assert_safe(Scenario { is_operator_gone: true, ..gated(1, 2) }).await;
    assert_safe(gated(1, 1)).await;
    assert_safe(Scenario { deleted_before: Some(1), ..gated(1, 1) }).await;
    assert_safe(gated(2, 0)).await;
    for (defect, expected) in [
        (Defect::CommitIgnoresGate, "write is lost"),
        (Defect::ReplicaOpensAnySeal, "open before the move"),
        (Defect::ReplicaLiftsNoFence, "not served by exactly one etcd"),
    ] {
        let violation =
            sweep(Scenario { defect: Some(defect), is_operator_gone: true, ..gated(1, 1) }).await;
        assert!(
            violation.as_ref().is_err_and(|it| it.contains(expected)),
            "{defect:?}: {violation:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_sweep_notices_each_planted_defect() {
    for (defect, expected) in [
        (Defect::SwapDoesNotCompare, "write is lost"),
        (Defect::FenceIsNotChecked, "write is lost"),
        (Defect::UnboundedLateGrant, "write is lost"),
        (Defect::TargetIsOpenedEarly, "open before the move"),
        (Defect::NoRecovery, "not served by exactly one etcd"),
    ] {
        let violation = sweep(Scenario { defect: Some(defect), ..TWO_FAULTS }).await;
        assert!(
            violation.as_ref().is_err_and(|it| it.contains(expected)),
            "{defect:?}: {violation:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_operator_that_crashes_after_the_fence_lifts_nothing() {
    let crash = WRITE_FAULTS.iter().position(|it| *it == Fault::CrashAfter).unwrap() + 1;
    // Two reads and the swap succeed, and the fence is the fourth call.
    let model = Model::start(TWO_FAULTS, [0, 0, 0, crash].map(|choice| (choice, 0)).into());
    until_crash(&model, cut_over(&model)).await;
    let Etcd { state, access, .. } = &model.borrow().etcds[SOURCE];
    assert_eq!((state, *access), (&State::Fenced { migration: migration() }, Access::Read));
}
