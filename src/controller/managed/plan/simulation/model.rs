//! A model of etcd and Kubernetes, which checks each step that the planner takes in it.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::super::*;
use crate::api::{EmptyStart, Goal};

/// etcd exits on this revision.
pub const BAD: &str = "bad";
/// etcd runs on this one, and reaches no other member.
pub const DEAF: &str = "deaf";

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Pass,
    /// The operator dies after this many of a pass's writes.
    Crash(usize),
    /// A pass whose call to etcd gets no answer.
    TimeOut,
    /// The last such call takes effect after all.
    LandLate,
    /// Pods stop, start and become ready.
    Tick,
    Scale(u8),
    /// No revision stands for a spec that is refused.
    Edit(Option<&'static str>),
    /// The spec names another snapshot, which is whole or not.
    Snapshot(bool),
    KillPod(usize),
    Wipe(usize),
    Damage(usize),
    LoseClaim(usize),
    Cut(usize),
    /// A defragmentation begins.
    Busy,
    /// The operator cannot get in.
    ShutOut,
    Heal,
    Dismiss(usize),
    Recover(usize),
    MissDeadline,
}

#[derive(Clone, Debug)]
struct Pod {
    uid: u32,
    revision: String,
    is_forced: bool,
    is_running: bool,
    is_terminating: bool,
    has_crashed: bool,
}

#[derive(Clone, Debug)]
pub struct Machine {
    pub assigned: String,
    empty_start: EmptyStart,
    runs: bool,
    forces: bool,
    pod: Option<Pod>,
    pub has_data: bool,
    is_damaged: bool,
    has_claim: bool,
    is_cut: bool,
    pub is_dismissed: bool,
}

#[derive(Debug)]
pub struct Model {
    pub ledger: Ledger,
    pub wish: Wish,
    now: Timestamp,
    pub machines: BTreeMap<String, Machine>,
    etcd: Quorum,
    unanswered: Option<Action>,
    counter: u32,
    is_busy: bool,
    is_shut_out: bool,
    is_snapshot_whole: bool,
}

impl Model {
    pub fn new(replicas: u8, is_ephemeral: bool, restores: bool) -> Self {
        Self {
            ledger: Ledger { target: Goal { replicas, ..Goal::default() }, ..Ledger::default() },
            wish: Wish {
                replicas,
                revision: Some("one".to_owned()),
                origin: String::new(),
                restores: restores && !is_ephemeral,
                is_ephemeral,
                deadline: Duration::from_secs(600),
                recover_from: None,
            },
            now: Timestamp::UNIX_EPOCH,
            machines: BTreeMap::new(),
            etcd: Quorum::default(),
            unanswered: None,
            counter: 0,
            is_busy: false,
            is_shut_out: false,
            is_snapshot_whole: true,
        }
    }

    fn listed(&self, name: &str) -> Option<&Listed> {
        self.etcd.members.iter().find(|listed| listed.name.as_deref() == Some(name))
    }

    fn is_up(&self, name: &str) -> bool {
        let machine = self.machines.get(name).filter(|machine| !machine.is_cut);
        let pod = machine.and_then(|machine| machine.pod.as_ref());
        pod.is_some_and(|pod| pod.is_running && !pod.is_terminating && pod.revision != DEAF)
            && self.listed(name).is_some()
    }

    pub fn voters(&self) -> Vec<(u64, String)> {
        let voters = self.etcd.members.iter().filter(|listed| !listed.is_learner);
        voters.map(|listed| (listed.id, listed.name.clone().unwrap())).collect()
    }

    pub fn has_quorum(&self) -> bool {
        let voters = self.voters();
        voters.iter().filter(|(_, name)| self.is_up(name)).count() * 2 > voters.len()
    }

    pub fn world(&mut self) -> World {
        let up: Vec<_> = self.voters().into_iter().filter(|(_, name)| self.is_up(name)).collect();
        if up.iter().all(|(id, _)| *id != self.etcd.leader) {
            self.etcd.leader = up.first().map_or(0, |(id, _)| *id);
        }
        let sighting = |(name, machine): (&String, &Machine)| {
            let is_ready = self.has_quorum() && self.is_up(name);
            let stage = self.ledger.seat(name).map(|seat| seat.stage);
            let crashed = machine.pod.as_ref().filter(|pod| pod.has_crashed);
            let seen = Sighting {
                assigned: Some(machine.assigned.clone()),
                pod: machine.pod.as_ref().map(|pod| PodSighting {
                    uid: pod.uid.to_string(),
                    revision: pod.revision.clone(),
                    is_terminating: pod.is_terminating,
                    is_steady: pod.is_running,
                    is_forced: pod.is_forced,
                    answers: is_ready && !matches!(stage, Some(Stage::Learning | Stage::Promoting)),
                    is_mistagged: false,
                    is_ready,
                }),
                claim_uid: Some(name.clone())
                    .filter(|_| machine.has_claim && !self.wish.is_ephemeral),
                is_dismissed: machine.is_dismissed,
                has_remains: true,
                restore: (stage == Some(Stage::Restoring)).then_some(if machine.has_data {
                    Restore::Succeeded
                } else if self.is_snapshot_whole {
                    Restore::Running
                } else {
                    Restore::Failed
                }),
                symptom: crashed.map(|pod| Symptom {
                    data: match machine.is_damaged {
                        _ if pod.revision == BAD => DataState::Unknown,
                        true => DataState::Damaged,
                        false => DataState::Absent,
                    },
                    message: "it crashes".to_owned(),
                }),
            };
            (name.clone(), seen)
        };
        World {
            now: self.now,
            wish: self.wish.clone(),
            sightings: self.machines.iter().map(sighting).collect(),
            contact: if self.is_shut_out {
                Contact::Unknown
            } else if self.has_quorum() {
                Contact::Quorum(self.etcd.clone())
            } else {
                Contact::NoQuorum
            },
            is_busy: self.is_busy,
            is_nominee_heard: self
                .wish
                .recover_from
                .as_ref()
                .is_some_and(|(name, _)| self.is_up(name)),
            next_name: format!("m{}", self.ledger.named),
            next_token: format!("t{}", self.counter),
        }
    }

    /// Makes at most `writes` writes, and checks what each of them does to etcd.
    fn pass(&mut self, mut writes: usize, etcd_answers: bool) -> Option<Work> {
        self.counter += 1;
        let (world, had_quorum) = (self.world(), self.has_quorum());
        let work = plan(&mut self.ledger, &world);
        let action = work.as_ref().and_then(|work| work.action.clone());
        let changes_voters = match &action {
            Some(Action::AddLearner(_) | Action::Promote(_)) => true,
            Some(Action::Remove(id)) => self.voters().iter().any(|(voter, _)| voter == id),
            _ => false,
        };
        let is_deleting = self.ledger.members.iter().any(|seat| seat.stage.is_over());
        assert!(!(changes_voters && is_deleting), "{work:?} came while a member was being deleted");
        let may_stop = self.ledger.is_paused()
            || self.ledger.phase == ClusterPhase::Seeding
            || work.as_ref().is_some_and(|work| matches!(work.action, Some(Action::Restart(_))));
        let mut may_write = || writes.checked_sub(1).map(|left| writes = left).is_some();
        for seat in self.ledger.members.clone() {
            if may_write() {
                self.converge(&seat, action == Some(Action::Update(seat.name.clone())));
            }
        }
        match action.filter(|_| may_write()) {
            Some(action @ (Action::Update(_) | Action::Restart(_))) => self.act(action),
            Some(action) if etcd_answers => self.act(action),
            Some(action) => self.unanswered = Some(action),
            None => {}
        }
        assert!(!had_quorum || may_stop || self.has_quorum(), "{work:?} gave up the quorum");
        work
    }

    fn converge(&mut self, seat: &Seat, is_turn: bool) {
        let (name, wanted) = (&seat.name, self.wish.revision.clone());
        if seat.stage.is_over() {
            let is_in_use = self.listed(name).is_some_and(|it| it.has_started)
                && self.ledger.phase > ClusterPhase::Seeding;
            assert!(seat.stage == Stage::Fenced || !is_in_use, "{name} lost its claim as a member");
            match self.machines.get_mut(name) {
                Some(Machine { pod: Some(pod), runs, .. }) => {
                    (pod.is_terminating, *runs) = (true, false)
                }
                _ => drop(self.machines.remove(name)),
            }
            return;
        }
        let held = self.machines.get(name).filter(|_| !is_turn).map(|it| it.assigned.clone());
        let Some(assigned) = held.or(wanted) else { return };
        let machine = self.machines.entry(name.clone()).or_insert(Machine {
            assigned: String::new(),
            empty_start: EmptyStart::Refuse,
            runs: false,
            forces: false,
            pod: None,
            has_data: false,
            is_damaged: false,
            has_claim: false,
            is_cut: false,
            is_dismissed: false,
        });
        machine.assigned = assigned;
        machine.has_claim |= self.wish.is_ephemeral || seat.volume_uid.is_none();
        machine.empty_start = seat.stage.empty_start();
        machine.forces = seat.stage == Stage::Forcing;
        machine.runs = machine.has_claim && seat.stage.runs_etcd() && !self.ledger.is_paused();
        machine.pod.iter_mut().for_each(|pod| pod.is_terminating |= !machine.runs);
    }

    fn act(&mut self, action: Action) {
        let (voters, etcd) = (self.voters(), self.etcd.clone());
        let are_all_up = voters.iter().all(|(_, name)| self.is_up(name));
        match action {
            Action::EnableAuth => self.etcd.has_auth = true,
            Action::AddLearner(name) => {
                assert!(are_all_up && etcd.has_auth && etcd.members.len() == voters.len());
                assert!(self.machines.values().flat_map(|it| &it.pod).all(|pod| !pod.is_forced));
                self.add_learner(name);
            }
            Action::Promote(id) => {
                let learner = self.etcd.members.iter_mut().find(|it| it.id == id).unwrap();
                let machine = &self.machines[learner.name.as_ref().unwrap()];
                assert!(are_all_up && machine.empty_start == EmptyStart::Refuse);
                learner.is_learner = false;
            }
            Action::Remove(id) => {
                assert_ne!(id, etcd.leader, "the leader did not hand over");
                self.etcd.members.retain(|listed| listed.id != id);
            }
            Action::MoveLeader(id) => self.etcd.leader = id,

            Action::Update(ref name) | Action::Restart(ref name) => {
                let is_update = matches!(action, Action::Update(_));
                let was_up = self.is_up(name) && self.has_quorum();
                let pod = self.machines.get_mut(name).and_then(|machine| machine.pod.as_mut());
                let wanted = self.wish.revision.as_ref();
                if let Some(pod) = pod.filter(|pod| !is_update || Some(&pod.revision) != wanted) {
                    assert!(!self.wish.is_ephemeral, "{name} lost its data to a restart");
                    assert!(!(is_update && was_up) || are_all_up, "{name} was a second to stop");
                    pod.is_terminating = true;
                }
            }
        }
    }

    /// Only etcd's own checks stand in the way of a call that the planner no longer means.
    fn land_late(&mut self) {
        let Some(action) = self.unanswered.take().filter(|_| self.has_quorum()) else { return };
        let (voters, members) = (self.voters(), &self.etcd.members);
        let are_all_up = voters.iter().all(|(_, name)| self.is_up(name));
        let can_spare = |leaver: u64| {
            let rest = voters.iter().filter(|(id, _)| *id != leaver);
            rest.clone().filter(|(_, name)| self.is_up(name)).count() * 2 > rest.count()
        };
        let is_up =
            |id: u64| members.iter().any(|it| it.id == id && self.is_up(it.name.as_ref().unwrap()));
        match action {
            Action::AddLearner(name)
                if are_all_up && members.len() == voters.len() && self.listed(&name).is_none() =>
            {
                self.add_learner(name);
            }
            Action::Promote(id) if is_up(id) => {
                self.etcd
                    .members
                    .iter_mut()
                    .for_each(|listed| listed.is_learner &= listed.id != id);
            }
            Action::Remove(id) if can_spare(id) => {
                self.etcd.members.retain(|listed| listed.id != id)
            }
            Action::MoveLeader(id) if is_up(id) => self.etcd.leader = id,
            Action::EnableAuth => self.etcd.has_auth = true,
            _ => {}
        }
    }

    fn add_learner(&mut self, name: String) {
        self.counter += 1;
        let (id, name) = (self.counter.into(), Some(name));
        self.etcd.members.push(Listed { id, name, is_learner: true, has_started: false });
    }

    fn tick(&mut self) {
        self.now += Duration::from_secs(1);
        for name in Vec::from_iter(self.machines.keys().cloned()) {
            self.counter += 1;
            let mut machine = self.machines[&name].clone();
            let is_restoring =
                self.ledger.seat(&name).is_some_and(|it| it.stage == Stage::Restoring);
            if is_restoring && machine.has_claim && self.is_snapshot_whole {
                self.bootstrap(&name, &mut machine);
            }
            match machine.pod.take() {
                Some(pod) if pod.is_terminating => {
                    machine.has_data &= !self.wish.is_ephemeral;
                    machine.is_damaged &= !self.wish.is_ephemeral;
                }
                Some(mut pod) => {
                    pod.is_running = pod.is_running || self.start(&name, &mut machine, &pod);
                    pod.has_crashed = !pod.is_running;
                    machine.pod = Some(pod);
                }
                None => {
                    machine.pod = machine.runs.then(|| Pod {
                        uid: self.counter,
                        revision: machine.assigned.clone(),
                        is_forced: machine.forces,
                        is_running: false,
                        is_terminating: false,
                        has_crashed: false,
                    });
                }
            }
            self.machines.insert(name, machine);
        }
    }

    fn bootstrap(&mut self, name: &str, machine: &mut Machine) {
        assert!(!self.etcd.has_auth, "{name} started a second cluster");
        let is_as_wished = self.ledger.origin == self.wish.origin;
        assert!(self.is_snapshot_whole || !is_as_wished, "{name} started without its snapshot");
        let (id, name) = (self.counter.into(), Some(name.to_owned()));
        self.etcd.members = vec![Listed { id, name, is_learner: false, has_started: true }];
        (machine.has_data, machine.is_damaged) = (true, false);
    }

    /// Whether etcd comes up.
    fn start(&mut self, name: &str, machine: &mut Machine, pod: &Pod) -> bool {
        if pod.revision == BAD || machine.is_damaged || !machine.has_claim {
            return false;
        }
        match machine.empty_start {
            _ if machine.has_data => {}
            EmptyStart::Bootstrap => self.bootstrap(name, machine),
            EmptyStart::Join if self.has_quorum() && self.listed(name).is_some() => {
                assert!(self.listed(name).unwrap().is_learner, "{name} votes without its data");
                let own =
                    self.etcd.members.iter_mut().filter(|it| it.name.as_deref() == Some(name));
                own.for_each(|listed| listed.has_started = true);
                machine.has_data = true;
            }
            EmptyStart::Join | EmptyStart::Refuse => return false,
        }
        if pod.is_forced {
            assert!(self.machines.iter().all(|(other, it)| other == name || it.pod.is_none()));
            self.etcd.members.retain(|listed| listed.name.as_deref() == Some(name));
        }
        true
    }

    fn pick(&mut self, index: usize) -> Option<(&String, &mut Machine)> {
        let count = self.machines.len().max(1);
        self.machines.iter_mut().nth(index % count)
    }

    pub fn suffer(&mut self, event: Event) {
        let token = self.ledger.recovery_token.clone();
        match event {
            Event::Pass => drop(self.pass(usize::MAX, true)),
            Event::Crash(writes) => drop(self.pass(writes, true)),
            Event::TimeOut => drop(self.pass(usize::MAX, false)),
            Event::LandLate => self.land_late(),
            Event::Tick => self.tick(),
            Event::Scale(replicas) => {
                self.wish.replicas = replicas.max(self.wish.is_ephemeral.into())
            }
            Event::Edit(revision) => self.wish.revision = revision.map(str::to_owned),
            Event::Snapshot(_) if self.wish.is_ephemeral => {}
            Event::Snapshot(is_whole) => {
                self.wish.origin.push('+');
                (self.wish.restores, self.is_snapshot_whole) = (true, is_whole);
            }
            Event::Busy => self.is_busy = true,
            Event::ShutOut => self.is_shut_out = true,
            Event::Heal => {
                (self.is_busy, self.is_shut_out) = (false, false);
                self.machines.values_mut().for_each(|machine| machine.is_cut = false);
            }
            Event::MissDeadline => self.now += self.wish.deadline,
            Event::Recover(index) => {
                self.wish.recover_from = self.pick(index).map(|(name, _)| name.clone()).zip(token);
            }
            Event::KillPod(index)
            | Event::Wipe(index)
            | Event::Damage(index)
            | Event::LoseClaim(index)
            | Event::Cut(index)
            | Event::Dismiss(index) => {
                let Some((_, machine)) = self.pick(index) else { return };
                let pods = machine.pod.iter_mut();
                match event {
                    Event::KillPod(_) => pods.for_each(|pod| pod.is_terminating = true),
                    Event::Cut(_) => machine.is_cut = true,
                    Event::Dismiss(_) => machine.is_dismissed = true,
                    _ => {
                        machine.has_data = false;
                        machine.is_damaged = matches!(event, Event::Damage(_));
                        machine.has_claim &= !matches!(event, Event::LoseClaim(_));
                        pods.for_each(|pod| pod.is_running = false);
                    }
                }
            }
        }
    }

    /// Lets everything run until there is no work left, or for long enough to be sure that some stays.
    pub fn settle(&mut self) {
        for _ in 0..150 {
            self.tick();
            if self.pass(usize::MAX, true).is_none() && self.is_as_wished() {
                return;
            }
        }
    }

    pub fn is_as_wished(&self) -> bool {
        let is_fine = |(name, machine): (&String, &Machine)| {
            let revision = machine.pod.as_ref().map(|pod| &pod.revision);
            self.is_up(name) && !machine.is_dismissed && revision == self.wish.revision.as_ref()
        };
        let sizes = [self.machines.len(), self.voters().len(), self.etcd.members.len()];
        sizes == [usize::from(self.wish.replicas); 3] && self.machines.iter().all(is_fine)
    }

    /// Whether a majority of the voters has its data.
    pub fn is_viable(&self) -> bool {
        let voters = self.voters();
        let whole =
            voters.iter().filter(|(_, name)| self.machines.get(name).is_some_and(|it| it.has_data));
        whole.count() * 2 > voters.len()
    }
}
