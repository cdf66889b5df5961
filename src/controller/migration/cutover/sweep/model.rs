//! Two etcds, a gateway's replica, and the faults between them and the operator.

use std::cell::RefCell;
use std::future::pending;
use std::time::Duration;

use etcd::Error;
use etcd::auth::Access;
use etcd::gate::{Area, Gate, GateState, Limits, Seal, Source};
use etcd::record::{MigrationId, State, StoreRef};

use super::super::protocol::Drain;
use crate::accounts::handover::Side;
use crate::runtime::Outcome;

pub const SOURCE: usize = 0;
pub const TARGET: usize = 1;
pub const MAX_PAUSE: Duration = Duration::from_secs(5);
pub const CALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Lost,
    ReplyLost,
    /// The call fails, and the write lands later.
    Late,
    /// The write is applied, its reply is lost, and it is sent again.
    Retried,
    /// The write succeeds when it is sent again, and the first try lands later.
    RetriedAndLate,
    /// The write stays in flight for longer than `maxPause`.
    Hang,
    CrashBefore,
    CrashAfter,
    CrashAndLate,
}

pub const READ_FAULTS: &[Fault] = &[Fault::Lost, Fault::Hang, Fault::CrashBefore];
pub const WRITE_FAULTS: &[Fault] = {
    use Fault::*;
    &[Lost, ReplyLost, Late, Retried, RetriedAndLate, Hang, CrashBefore, CrashAfter, CrashAndLate]
};

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Read,
    Swap {
        side: usize,
        expected: i64,
        state: State,
    },
    Grant {
        side: usize,
        access: Access,
    },
    /// With the revisions of the record and the gate. A replica compares only the gate.
    SetGate {
        side: usize,
        expected: (Option<i64>, i64),
        state: GateState,
    },
    Seal {
        expected: (i64, i64),
        fence: i64,
    },
    Commit {
        expected: (i64, i64),
        state: State,
    },
}

#[derive(Debug)]
pub struct Etcd {
    pub state: State,
    record_revision: i64,
    pub access: Access,
    /// With its revision. It decides `access`, if the tenant has one.
    gate: (GateState, i64),
    /// The fence that its copy is sealed at.
    sealed_at: Option<i64>,
    /// The number of acknowledged writes that it holds.
    pub writes: i64,
}

/// A defect that is planted to show that the sweep notices it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    SwapDoesNotCompare,
    FenceIsNotChecked,
    /// The tenant's reconciler opens the target without looking at the source.
    TargetIsOpenedEarly,
    /// The tenant's reconciler does not finish what a crash has left.
    NoRecovery,
    /// A grant of write access on the source may land even after a later cutover has checked its fence.
    UnboundedLateGrant,
    CommitIgnoresGate,
    ReplicaOpensAnySeal,
    ReplicaLiftsNoFence,
}

#[derive(Clone, Copy)]
pub struct Scenario {
    pub faults: usize,
    /// The round before which the user deletes the migration.
    pub deleted_before: Option<usize>,
    /// The migration is gone after its first cutover, without any clean-up.
    pub is_abandoned: bool,
    pub defect: Option<Defect>,
    /// Set behind a gateway: how often a replica may act while the operator lives.
    pub replica_writes: Option<usize>,
    /// The operator never comes back after its first cutover.
    pub is_operator_gone: bool,
}

pub const TWO_FAULTS: Scenario = Scenario {
    faults: 2,
    deleted_before: None,
    is_abandoned: false,
    defect: None,
    replica_writes: None,
    is_operator_gone: false,
};

pub struct Model {
    pub scenario: Scenario,
    pub etcds: [Etcd; 2],
    pub in_flight: Vec<Call>,
    pub has_crashed: bool,
    /// The choice at each point, and how many there were. Points past its end take the first.
    pub schedule: Vec<(usize, usize)>,
    position: usize,
    pub trace: Vec<(Call, Result<Option<Fault>, &'static str>)>,
    pub violation: Option<&'static str>,
}

impl Model {
    pub fn start(scenario: Scenario, schedule: Vec<(usize, usize)>) -> RefCell<Self> {
        let etcd = |state, access, gate| Etcd {
            state,
            record_revision: 1,
            access,
            gate: (gate, 0),
            sealed_at: None,
            writes: 0,
        };
        let incoming =
            State::Incoming { migration: migration(), from: store("source"), returning: false };
        let etcds = [
            etcd(State::Leaving { migration: migration() }, Access::ReadWrite, GateState::Open),
            etcd(incoming, Access::Read, GateState::Incoming),
        ];
        let (in_flight, trace) = (Vec::new(), Vec::new());
        let model = Model {
            scenario,
            etcds,
            in_flight,
            has_crashed: false,
            schedule,
            position: 0,
            trace,
            violation: None,
        };
        let model = RefCell::new(model);
        model.borrow_mut().let_clients_write();
        model
    }

    fn choose(&mut self, options: usize) -> usize {
        if self.position == self.schedule.len() {
            self.schedule.push((0, options));
        }
        self.position += 1;
        self.schedule[self.position - 1].0
    }

    fn apply(&mut self, call: &Call) -> etcd::Result<i64> {
        let reply = match call.clone() {
            Call::Read => return Ok(0),
            Call::Swap { side, expected, state } => {
                let etcd = &mut self.etcds[side];
                if etcd.record_revision != expected
                    && self.scenario.defect != Some(Defect::SwapDoesNotCompare)
                {
                    return Err(Error::Raced);
                }
                (etcd.state, etcd.record_revision) = (state, etcd.record_revision + 1);
                etcd.record_revision
            }
            Call::Grant { side, access } => {
                self.etcds[side].access = access;
                self.etcds[side].writes
            }
            Call::SetGate { side, expected: (record, gate), state } => {
                let etcd = &mut self.etcds[side];
                if etcd.gate.1 != gate || record.is_some_and(|it| it != etcd.record_revision) {
                    return Err(Error::Raced);
                }
                // On the source it takes a revision among those of the clients' writes.
                etcd.writes += i64::from(side == SOURCE);
                etcd.gate = (state, if side == SOURCE { etcd.writes } else { gate + 1 });
                etcd.access =
                    if state == GateState::Open { Access::ReadWrite } else { Access::Read };
                etcd.gate.1
            }
            Call::Seal { expected, fence } => {
                let etcd = &mut self.etcds[TARGET];
                if (etcd.record_revision, etcd.gate.1) != expected {
                    return Err(Error::Raced);
                }
                (etcd.record_revision, etcd.gate.1, etcd.sealed_at) =
                    (expected.0 + 1, expected.1 + 1, Some(fence));
                0
            }
            Call::Commit { expected: (record, fence), state } => {
                let etcd = &mut self.etcds[SOURCE];
                let is_fenced =
                    etcd.gate.1 == fence || self.scenario.defect == Some(Defect::CommitIgnoresGate);
                if etcd.record_revision != record || !is_fenced {
                    return Err(Error::Raced);
                }
                (etcd.state, etcd.record_revision, etcd.access) = (state, record + 1, Access::Read);
                etcd.gate = (GateState::Moved { fence, same_gateway: true }, i64::MAX);
                etcd.record_revision
            }
        };
        self.let_clients_write();
        Ok(reply)
    }

    /// What a replica that holds a call would write now, once any fence is old enough.
    pub fn replica_write(&self) -> Option<Call> {
        let area = Area::new("main", "timeline");
        let [source, target] = self.etcds.each_ref().map(|etcd| {
            let source = etcd.sealed_at.map(|fence| Source {
                cluster: String::new(),
                area: area.id.clone(),
                fence,
            });
            let area = area.sealed(Seal { revision: 0, client_revision: 0, source }, 0);
            let (store_id, cluster, credentials) = Default::default();
            Gate {
                store_id,
                cluster,
                area,
                state: etcd.gate.0,
                credentials,
                limits: Limits::default(),
            }
        });
        let defect = self.scenario.defect;
        let opens_any = defect == Some(Defect::ReplicaOpensAnySeal)
            && target.area.source().is_some()
            && target.state == GateState::Incoming;
        let side = match source.state.lifted_after() {
            _ if target.is_committed_by(&source) || opens_any => TARGET,
            Some(age) if age < MAX_PAUSE && defect != Some(Defect::ReplicaLiftsNoFence) => SOURCE,
            _ => return None,
        };
        Some(Call::SetGate {
            side,
            expected: (None, self.etcds[side].gate.1),
            state: GateState::Open,
        })
    }

    fn let_clients_write(&mut self) {
        let [source, target] = &mut self.etcds;
        let is_moved = matches!(source.state, State::Moved { .. });
        source.writes += i64::from(source.access == Access::ReadWrite);
        let violation = match target.access {
            Access::ReadWrite if !is_moved => Some("the target is open before the move"),
            _ if is_moved && target.writes < source.writes => Some("an acknowledged write is lost"),
            _ => None,
        };
        self.violation = self.violation.or(violation);
    }

    pub fn land(&mut self, index: usize) {
        let call = self.in_flight.remove(index);
        let _ = self.apply(&call);
        self.trace.push((call, Err("lands late")));
    }

    /// Lands any of the writes in flight, in any order, and then picks the fault of `call`.
    fn begin(&mut self, call: &Call) -> Option<Fault> {
        if let Some(left @ 1..) = self.scenario.replica_writes
            && let Some(write) = self.replica_write()
            && self.choose(2) == 1
        {
            self.scenario.replica_writes = Some(left - 1);
            self.in_flight.push(write);
        }
        while !self.in_flight.is_empty() {
            match self.choose(self.in_flight.len() + 1) {
                0 => break,
                choice => self.land(choice - 1),
            }
        }
        let faults = if *call == Call::Read { READ_FAULTS } else { WRITE_FAULTS };
        let choice = if self.scenario.faults > 0 { self.choose(faults.len() + 1) } else { 0 };
        let fault = choice.checked_sub(1).map(|index| faults[index]);
        self.scenario.faults -= usize::from(fault.is_some());
        self.trace.push((call.clone(), Ok(fault)));
        fault
    }

    /// etcd's auth API has no compare-and-swap, so nothing can cancel a grant that is in flight. The
    /// protocol assumes that one which lifts a fence lands before the next cutover checks its own.
    fn bound_late_grants(&mut self) {
        let reopening = Call::Grant { side: SOURCE, access: Access::ReadWrite };
        if self.scenario.defect != Some(Defect::UnboundedLateGrant) {
            self.in_flight.retain(|call| *call != reopening);
        }
    }
}

async fn send(model: &RefCell<Model>, call: Call) -> etcd::Result<i64> {
    use Fault::*;
    // The protocol's own timeout ends a wait, and a dead operator must not roll back then.
    if model.borrow().has_crashed {
        return pending().await;
    }
    let (fault, reply) = {
        let model = &mut *model.borrow_mut();
        let fault = model.begin(&call);
        if matches!(fault, Some(ReplyLost | Retried | CrashAfter)) {
            let _ = model.apply(&call);
        }
        if matches!(fault, Some(Late | RetriedAndLate | Hang | CrashAndLate)) && call != Call::Read
        {
            model.in_flight.push(call.clone());
        }
        model.has_crashed = matches!(fault, Some(CrashBefore | CrashAfter | CrashAndLate));
        let is_answered = matches!(fault, None | Some(Retried | RetriedAndLate));
        (fault, if is_answered { model.apply(&call) } else { Err(Error::TimedOut) })
    };
    match fault {
        Some(Hang) => tokio::time::sleep(CALL_TIMEOUT).await,
        Some(CrashBefore | CrashAfter | CrashAndLate) => pending().await,
        _ => {}
    }
    reply
}

pub struct InMemory<'a> {
    model: &'a RefCell<Model>,
    pub side: usize,
    pub state: State,
    revision: i64,
    gate: (GateState, i64),
}

impl<'a> InMemory<'a> {
    pub async fn read(model: &'a RefCell<Model>, side: usize) -> Outcome<Self> {
        send(model, Call::Read).await?;
        let etcd = &model.borrow().etcds[side];
        Ok(Self {
            model,
            side,
            state: etcd.state.clone(),
            revision: etcd.record_revision,
            gate: etcd.gate,
        })
    }

    fn has_gate(&self) -> bool {
        self.model.borrow().scenario.replica_writes.is_some()
    }
}

impl Side for InMemory<'_> {
    fn state(&self) -> Option<&State> {
        Some(&self.state)
    }

    async fn reload(&mut self) -> Outcome<()> {
        Self::read(self.model, self.side).await.map(|fresh| *self = fresh)
    }

    async fn swap(&mut self, state: State) -> etcd::Result<()> {
        let call = Call::Swap { side: self.side, expected: self.revision, state: state.clone() };
        (self.revision, self.state) = (send(self.model, call).await?, state);
        Ok(())
    }

    async fn fence(&mut self, max_pause: Duration) -> etcd::Result<i64> {
        if !self.has_gate() {
            return send(self.model, Call::Grant { side: self.side, access: Access::Read }).await;
        } else if self.gate.0 != GateState::Open {
            return Err(Error::Raced);
        }
        let (expected, state) = ((Some(self.revision), self.gate.1), GateState::fenced(max_pause));
        self.gate =
            (state, send(self.model, Call::SetGate { side: self.side, expected, state }).await?);
        Ok(self.gate.1)
    }

    async fn commit(&mut self, state: State, _: &mut Self) -> etcd::Result<()> {
        if !self.has_gate() {
            return self.swap(state).await;
        }
        let call = Call::Commit { expected: (self.revision, self.gate.1), state: state.clone() };
        (self.revision, self.state) = (send(self.model, call).await?, state);
        Ok(())
    }

    async fn is_fenced(&self) -> etcd::Result<bool> {
        send(self.model, Call::Read).await?;
        let model = &mut *self.model.borrow_mut();
        model.bound_late_grants();
        Ok(model.etcds[self.side].access == Access::Read
            || model.scenario.defect == Some(Defect::FenceIsNotChecked))
    }

    async fn revision(&self) -> etcd::Result<i64> {
        if self.has_gate() {
            return Ok(self.gate.1);
        }
        send(self.model, Call::Read).await?;
        Ok(self.model.borrow().etcds[self.side].writes)
    }

    async fn grant(&self, access: Access) -> etcd::Result<()> {
        if !self.has_gate() {
            return send(self.model, Call::Grant { side: self.side, access }).await.map(drop);
        }
        send(self.model, Call::Read).await?;
        let (side, (state, gate)) = (self.side, self.model.borrow().etcds[self.side].gate);
        if state != GateState::Open {
            send(
                self.model,
                Call::SetGate {
                    side,
                    expected: (Some(self.revision), gate),
                    state: GateState::Open,
                },
            )
            .await?;
        }
        Ok(())
    }
}

impl Drain<InMemory<'_>> for &RefCell<Model> {
    async fn drain(
        &mut self,
        revision: i64,
        target: &mut InMemory<'_>,
    ) -> Result<StoreRef, etcd::mirror::Fault> {
        send(self, Call::Read).await?;
        self.borrow_mut().etcds[TARGET].writes = revision;
        if target.has_gate() {
            send(self, Call::Seal { expected: (target.revision, target.gate.1), fence: revision })
                .await?;
            (target.revision, target.gate.1) = (target.revision + 1, target.gate.1 + 1);
        }
        Ok(store("target"))
    }
}

pub fn migration() -> MigrationId {
    MigrationId { name: "move".into(), uid: "1".into() }
}

pub fn store(name: &str) -> StoreRef {
    StoreRef {
        store_id: name.into(),
        namespace: "platform".into(),
        name: name.into(),
        timeline: None,
        revision: None,
    }
}
