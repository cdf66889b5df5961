//! All backends of a replica, and finding the tenant that a token, a password or a certificate belongs to.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use etcd::Version;
use etcd::gate::Credential;
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use crate::backend::{Backend, Shared};
use crate::errors::{self, Known};
use crate::key::is_same;
use crate::limits::rate::Bucket;
use crate::metrics::Throttle;
use crate::service::Caller;
use crate::tenant::Open;
use crate::{Config, ConfigError, Key, ReplicaReport, Result};

/// How long to wait for the gate of a tenant that may be new. It also slows the guessing of passwords.
const GATE_WAIT: Duration = Duration::from_millis(300);
const LOGINS_PER_SECOND: u64 = 200;
const ATTEMPTS_PER_SECOND: u64 = 1000;
/// Addresses share these, so that their number costs no memory.
const ADDRESS_BUCKETS: usize = 4096;
const MAX_LOGIN_DELAY: Duration = Duration::from_secs(5);

/// What a client shows.
#[derive(Clone, Copy)]
pub enum Proof<'a> {
    /// The common name of a certificate that has been verified.
    Certificate(&'a str),
    Token(&'a str),
    Password {
        user: &'a str,
        password: &'a str,
    },
}

pub struct Directory {
    state: RwLock<Arc<State>>,
    /// By the backend's name.
    tasks: Mutex<BTreeMap<String, JoinSet<()>>>,
    shared: Arc<Shared>,
    /// The logins from each address.
    attempts: Vec<Mutex<Bucket>>,
    hasher: RandomState,
}

struct State {
    key: Key,
    digest: String,
    backends: Vec<Arc<Backend>>,
}

impl Directory {
    pub fn new(config: &Config) -> std::result::Result<Self, ConfigError> {
        let state = State { key: config.key.clone(), digest: String::new(), backends: Vec::new() };
        let directory = Self {
            state: RwLock::new(Arc::new(state)),
            tasks: Mutex::default(),
            shared: Arc::default(),
            attempts: (0..ADDRESS_BUCKETS).map(|_| Mutex::default()).collect(),
            hasher: RandomState::new(),
        };
        directory.configure(config).map(|()| directory)
    }

    /// Clusters that `config` keeps are not disturbed.
    pub fn configure(&self, config: &Config) -> std::result::Result<(), ConfigError> {
        let (old, mut backends, mut started) = (self.backends(), Vec::new(), BTreeMap::new());
        for (name, cluster) in &config.clusters {
            match old.iter().find(|it| it.name == *name && it.store_id() == cluster.store_id) {
                Some(kept) => backends.push(kept.configure(cluster).map(|()| Arc::clone(kept))?),
                None => {
                    let (backend, tasks) =
                        Backend::start((&config.name, name), cluster, &self.shared)?;
                    started.insert(name.clone(), tasks);
                    backends.push(backend);
                }
            }
        }
        let mut tasks = self.tasks.lock();
        for dropped in old.iter().filter(|it| !backends.iter().any(|kept| Arc::ptr_eq(it, kept))) {
            tasks.remove(&dropped.name);
            dropped.close();
        }
        tasks.extend(started);
        self.shared.set_backends(&backends);
        *self.state.write() =
            Arc::new(State { key: config.key.clone(), digest: config.digest(), backends });
        Ok(())
    }

    pub fn backends(&self) -> Vec<Arc<Backend>> {
        self.state.read().backends.clone()
    }

    pub fn report(&self) -> ReplicaReport {
        let state = Arc::clone(&self.state.read());
        let clusters = state.backends.iter().map(|it| (it.name.clone(), it.report())).collect();
        ReplicaReport { config: state.digest.clone(), clusters }
    }

    /// The release for a client that has not said who it is: the oldest, which promises the least.
    pub fn version(&self) -> Option<Version> {
        self.backends().iter().filter_map(|backend| Version::parse(&backend.version())).min()
    }

    pub async fn identify(&self, proof: Proof<'_>) -> Result<Caller> {
        if let Some(caller) = self.find(proof) {
            return Ok(caller);
        }
        let deadline = Instant::now() + GATE_WAIT;
        loop {
            let changed = self.shared.changed.notified();
            if let Some(caller) = self.find(proof) {
                return Ok(caller);
            }
            if timeout_at(deadline, changed).await.is_err() {
                return Err(self.refusal(proof).into());
            }
        }
    }

    /// Returns the caller and its token. Guesses count against their address, and not against the
    /// tenant, which they would lock out.
    pub async fn log_in(
        &self,
        peer: Option<IpAddr>,
        user: &str,
        password: &str,
    ) -> Result<(Caller, String)> {
        let attempts = &self.attempts[self.hasher.hash_one(peer) as usize % ADDRESS_BUCKETS];
        pace(attempts, ATTEMPTS_PER_SECOND).await.ok_or(errors::TOO_MANY_REQUESTS)?;
        let caller = self.identify(Proof::Password { user, password }).await?;
        let (_call, activity) = (caller.tenant.open(Open::Call)?, caller.tenant.activity());
        let refuse = || activity.metrics.refuse(Throttle::Rate, errors::TOO_MANY_REQUESTS);
        let delay = pace(&activity.logins, LOGINS_PER_SECOND).await.ok_or_else(refuse)?;
        activity.metrics.delayed(Throttle::Rate, delay);
        let verifier = caller.credential.password.as_ref().ok_or(errors::AUTH_FAILED)?;
        let token = format!("{}.{user}", self.state.read().key.token_signature(user, verifier));
        Ok((caller, token))
    }

    fn find(&self, proof: Proof<'_>) -> Option<Caller> {
        let (state, user) = (self.state.read(), proof.user());
        let callers = state.backends.iter().filter_map(|backend| {
            let tenant = backend.tenants.by_user(user)?;
            let credential = tenant.credential(user).filter(|it| proof.matches(it, &state.key))?;
            Some((
                tenant.live_gate().is_some(),
                Caller::new(Arc::clone(backend), tenant, credential),
            ))
        });
        let (is_live, caller) =
            callers.max_by_key(|(is_live, it)| (*is_live, it.tenant.order()))?;
        // The other gate of a move may hold a credential that has been replaced.
        let is_served_elsewhere = || {
            self.shared.stays_of(&caller.tenant.role).iter().any(|(_, it)| it.live_gate().is_some())
        };
        (is_live || !is_served_elsewhere()).then_some(caller)
    }

    /// Clients give up on a refusal, so there is none while the gate may only be out of reach.
    fn refusal(&self, proof: Proof<'_>) -> Known {
        let (backends, user) = (self.backends(), proof.user());
        let is_known = backends
            .iter()
            .filter(|it| it.is_linked())
            .filter_map(|it| it.tenants.by_user(user))
            .any(|it| it.live_gate().is_some());
        let may_have_it = |it: &Arc<Backend>| !it.is_linked() || it.tenants.may_withhold(user);
        match proof {
            _ if !is_known && backends.iter().any(may_have_it) => errors::UNREACHABLE,
            Proof::Certificate(_) => errors::PERMISSION_DENIED,
            Proof::Token(_) => errors::INVALID_TOKEN,
            Proof::Password { .. } => errors::AUTH_FAILED,
        }
    }
}

/// Waits for a login's turn, unless that would take too long. Returns how long it has waited.
async fn pace(bucket: &Mutex<Bucket>, rate: u64) -> Option<Duration> {
    let delay = {
        let (mut bucket, now) = (bucket.lock(), Instant::now());
        let delay = Some(bucket.delay(now)).filter(|delay| *delay <= MAX_LOGIN_DELAY)?;
        bucket.take(1, rate, now);
        delay
    };
    if !delay.is_zero() {
        sleep(delay).await;
    }
    Some(delay)
}

impl<'a> Proof<'a> {
    fn user(self) -> &'a str {
        match self {
            Self::Certificate(user) | Self::Password { user, .. } => user,
            Self::Token(token) => token.split_once('.').map_or("", |(_, user)| user),
        }
    }

    fn matches(self, credential: &Credential, key: &Key) -> bool {
        match (self, &credential.password) {
            _ if credential.until.is_some_and(|until| until <= Timestamp::now()) => false,
            (Self::Certificate(_), None) => true,
            (Self::Password { password, .. }, Some(verifier)) => key.accepts(verifier, password),
            (Self::Token(token), Some(verifier)) => {
                token.split_once('.').is_some_and(|(signature, user)| {
                    is_same(signature, &key.token_signature(user, verifier))
                })
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn logins_past_the_rate_wait_and_those_that_would_wait_too_long_are_refused() {
        let bucket = Mutex::default();
        let delays = futures::future::join_all((0..100).map(|_| pace(&bucket, 4))).await;
        let served = Vec::from_iter(delays.into_iter().flatten());
        assert_eq!((served.len(), served[1], served[21]), (22, Duration::ZERO, MAX_LOGIN_DELAY));
    }
}
