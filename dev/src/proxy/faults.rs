//! The counter that a group of proxies shares, and the fault that waits on it.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Result, ensure};
use tokio::time::Instant;

use crate::{Operator, eventually, process::lock};

/// What goes wrong once the server has carried out a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The operator dies before it sees the reply.
    Kill,
    /// The operator lives, and gets a broken stream in place of the reply.
    SwallowReply,
}

/// Counts the writes through all of its proxies, in the order in which they were answered.
///
/// A call is named by method and path, such as `POST /etcdserverpb.Auth/UserAdd`.
#[derive(Clone, Default)]
pub struct Faults(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    writes: Vec<String>,
    last_write: Option<Instant>,
    calls: Vec<String>,
    logins: usize,
    armed: Option<Armed>,
    struck: Option<String>,
    refused: Option<String>,
    rejected: Option<(String, u16)>,
}

type Trigger = Box<dyn Fn(&[String]) -> bool + Send>;

struct Armed {
    /// Given the writes so far, says whether the fault strikes at the last.
    is_due: Trigger,
    /// Runs before the reply is dropped.
    strike: Box<dyn FnOnce() + Send>,
}

impl Faults {
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the counts to zero, and lifts any fault or refusal.
    pub fn reset(&self) {
        *lock(&self.0) = State::default();
    }

    /// Resets, then has `fault` strike at write number `after`, counting from one.
    pub fn arm(&self, fault: Fault, after: usize, operator: &Operator) {
        self.arm_among("", fault, after, operator);
    }

    /// Like [`Faults::arm`], counting only the writes whose name ends in `part`, or has it before a slash.
    pub fn arm_among(&self, part: &str, fault: Fault, after: usize, operator: &Operator) {
        let (part, operator) = (part.to_owned(), Arc::downgrade(&operator.process));
        self.arm_with(
            move |writes| writes.iter().filter(|write| is_among(&part, write)).count() == after,
            move || {
                operator.upgrade().iter().filter(|_| fault == Fault::Kill).for_each(|it| it.kill())
            },
        );
    }

    /// Resets, then runs `strike` and drops the reply once the writes so far make it due.
    pub fn arm_with(
        &self,
        is_due: impl Fn(&[String]) -> bool + Send + 'static,
        strike: impl FnOnce() + Send + 'static,
    ) {
        let armed = Armed { is_due: Box::new(is_due), strike: Box::new(strike) };
        *lock(&self.0) = State { armed: Some(armed), ..State::default() };
    }

    /// The write at which the armed fault struck, if it has.
    pub fn struck(&self) -> Option<String> {
        lock(&self.0).struck.clone()
    }

    /// Lifts the armed fault, and returns the write at which it struck, if it did.
    pub fn disarm(&self) -> Option<String> {
        let mut state = lock(&self.0);
        state.armed = None;
        state.struck.clone()
    }

    /// Fails each call whose name holds `part` before it reaches the server, until the next reset.
    pub fn refuse(&self, part: &str) {
        lock(&self.0).refused = Some(part.to_owned());
    }

    /// Answers each call whose name holds `part` with this HTTP status, until the next reset.
    pub fn reject(&self, part: &str, status: u16) {
        lock(&self.0).rejected = Some((part.to_owned(), status));
    }

    pub fn writes(&self) -> Vec<String> {
        lock(&self.0).writes.clone()
    }

    /// How many of the writes [`Faults::arm_among`] would count.
    pub fn writes_among(&self, part: &str) -> usize {
        lock(&self.0).writes.iter().filter(|write| is_among(part, write)).count()
    }

    pub fn logins(&self) -> usize {
        lock(&self.0).logins
    }

    /// How many calls of any kind, refused ones too, had `part` in their name.
    pub fn calls(&self, part: &str) -> usize {
        lock(&self.0).calls.iter().filter(|call| call.contains(part)).count()
    }

    /// Waits until `period` has passed without a write.
    pub async fn quiet_for(&self, period: Duration) -> Result<()> {
        let start = Instant::now();
        eventually("the writes to stop", async || {
            let state = lock(&self.0);
            let since = state.last_write.map_or(start, |last| last.max(start));
            ensure!(since.elapsed() >= period, "the last was {:?}", state.writes.last());
            Ok(())
        })
        .await
    }

    /// Notes a call, and says whether it may go on.
    pub(super) fn admit(&self, call: &str) -> bool {
        let mut state = lock(&self.0);
        state.calls.push(call.to_owned());
        state.refused.as_ref().is_none_or(|part| !call.contains(part))
    }

    pub(super) fn rejection(&self, call: &str) -> Option<u16> {
        let state = lock(&self.0);
        state.rejected.as_ref().filter(|(part, _)| call.contains(part)).map(|(_, status)| *status)
    }

    pub(super) fn count_login(&self) {
        lock(&self.0).logins += 1;
    }

    /// Counts a write, and says whether its reply may be delivered.
    pub(crate) fn count_write(&self, call: String) -> bool {
        let mut state = lock(&self.0);
        state.writes.push(call.clone());
        state.last_write = Some(Instant::now());
        let State { armed, writes, .. } = &mut *state;
        let Some(armed) = armed.take_if(|armed| (armed.is_due)(writes)) else {
            return true;
        };
        (armed.strike)();
        state.struck = Some(call);
        false
    }
}

fn is_among(part: &str, call: &str) -> bool {
    call.ends_with(part) || call.contains(&format!("{part}/"))
}
