//! One etcd, as a replica uses it: the member that it talks to, and the tenants that it has gates for.

mod database;
mod gates;
mod peers;
mod tenants;

use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use etcd::Connection;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::{Code, Status};

use self::database::Database;
use self::tenants::Tenants;
use crate::clients::AllClients;
use crate::limits::memory::Reservation;
use crate::limits::scheduler::Scheduler;
use crate::tenant::Tenant;
use crate::upstream::{Link, Metering, Traffic};
use crate::wire::{Message, frame};
use crate::{ClusterConfig, ClusterReport, ConfigError, Result, errors};

/// How long a call waits for a member that serves. Clients do not retry writes, so it covers an election.
const LINK_WAIT: Duration = Duration::from_secs(7);
/// A little more than etcd's own, so that its error usually comes first.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_PAUSE: Duration = Duration::from_millis(25);

/// What all backends of a replica share.
#[derive(Default)]
pub struct Shared {
    pub clients: Arc<AllClients>,
    /// Notified when a gate has changed.
    pub changed: Notify,
    backends: RwLock<Vec<Weak<Backend>>>,
}

impl Shared {
    pub fn set_backends(&self, backends: &[Arc<Backend>]) {
        *self.backends.write() = backends.iter().map(Arc::downgrade).collect();
    }

    pub fn backends(&self) -> Vec<Arc<Backend>> {
        self.backends.read().iter().filter_map(Weak::upgrade).collect()
    }

    /// Each etcd that has a gate for `role`. During a move there are two.
    pub fn stays_of(&self, role: &str) -> Vec<(Arc<Backend>, Arc<Tenant>)> {
        let stay = |backend: Arc<Backend>| backend.tenants.by_role(role).map(|it| (backend, it));
        self.backends().into_iter().filter_map(stay).collect()
    }
}

pub struct Backend {
    /// The name of the EtcdCluster.
    pub name: String,
    pub tenants: Tenants,
    pub scheduler: Scheduler,
    pub database: Database,
    /// The ID under which this replica reports its use of limits.
    replica: String,
    loads: peers::Loads,
    /// With the operator's kind of connection, for scans and for etcd's metrics.
    settings: RwLock<(ClusterConfig, Arc<Connection>)>,
    /// Set only while the gates are known to be current on that member.
    link: watch::Sender<Option<Arc<Link>>>,
    /// The highest revision that etcd has reported.
    highest: AtomicI64,
    /// The outcome of the last attempt to connect.
    attempt: Mutex<Option<std::result::Result<(), String>>>,
}

/// How to send a request.
#[derive(Clone, Copy)]
pub struct Route {
    pub path: &'static str,
    pub traffic: Traffic,
    /// Whether it may be sent again if its outcome is unknown.
    pub is_idempotent: bool,
}

impl Route {
    pub fn read(path: &'static str) -> Self {
        Self { path, traffic: Traffic::Small, is_idempotent: true }
    }

    pub fn write(path: &'static str) -> Self {
        Self { is_idempotent: false, ..Self::read(path) }
    }
}

fn connect(config: &ClusterConfig) -> std::result::Result<Arc<Connection>, ConfigError> {
    Connection::new(config.target()?).map(Arc::new).map_err(|it| ConfigError::Tls(it.to_string()))
}

impl Backend {
    /// The backend works for as long as the returned tasks live.
    pub fn start(
        (gateway, name): (&str, &str),
        config: &ClusterConfig,
        shared: &Arc<Shared>,
    ) -> std::result::Result<(Arc<Self>, JoinSet<()>), ConfigError> {
        let backend = Arc::new(Self {
            name: name.to_owned(),
            tenants: Tenants::new([gateway, name, &config.store_id], Arc::clone(shared)),
            scheduler: Scheduler::default(),
            database: Database::default(),
            replica: format!("{:016x}", rand::random::<u64>()),
            loads: peers::Loads::default(),
            settings: RwLock::new((config.clone(), connect(config)?)),
            link: watch::Sender::new(None),
            highest: AtomicI64::new(0),
            attempt: Mutex::default(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(gates::follow(Arc::clone(&backend)));
        tasks.spawn(peers::report(Arc::clone(&backend)));
        tasks.spawn(peers::time_reads(Arc::clone(&backend)));
        Ok((backend, tasks))
    }

    /// Open connections stay, and new ones use `config`.
    pub fn configure(&self, config: &ClusterConfig) -> std::result::Result<(), ConfigError> {
        if self.settings.read().0 != *config {
            *self.settings.write() = (config.clone(), connect(config)?);
        }
        Ok(())
    }

    /// Ends its tenants' streams.
    pub fn close(&self) {
        self.tenants.retain(|_| false);
        self.link.send_replace(None).inspect(|link| link.closed.cancel());
    }

    pub fn shared(&self) -> &Shared {
        &self.tenants.shared
    }

    pub fn store_id(&self) -> String {
        self.settings.read().0.store_id.clone()
    }

    pub fn version(&self) -> String {
        self.settings.read().0.version.clone()
    }

    pub fn connection(&self) -> Arc<Connection> {
        Arc::clone(&self.settings.read().1)
    }

    pub fn is_linked(&self) -> bool {
        self.link.borrow().is_some()
    }

    pub fn has_tried(&self) -> bool {
        self.attempt.lock().is_some()
    }

    pub fn report(&self) -> ClusterReport {
        let attempt = self.attempt.lock().clone().unwrap_or(Err("it is connecting".to_owned()));
        let (store_id, rolled_back) = (self.store_id(), self.tenants.rolled_back());
        ClusterReport { store_id, error: attempt.err(), rolled_back }
    }

    pub fn saw_revision(&self, revision: i64) {
        self.highest.fetch_max(revision, Ordering::Relaxed);
    }

    pub async fn link(&self) -> Result<Arc<Link>> {
        let is_open =
            |link: &Option<Arc<Link>>| link.as_ref().is_some_and(|it| !it.closed.is_cancelled());
        if let Some(link) = Some(self.link.borrow().clone()).filter(is_open).flatten() {
            return Ok(link);
        }
        let mut links = self.link.subscribe();
        let found = tokio::time::timeout(LINK_WAIT, links.wait_for(is_open)).await;
        found.ok().and_then(|link| link.ok()?.clone()).ok_or(errors::UNREACHABLE.into())
    }

    /// A call for the gateway's own needs.
    pub async fn call<R: Message>(
        &self,
        route: Route,
        request: &impl prost::Message,
    ) -> Result<(R, Option<Reservation>)> {
        self.call_for(None, route, request).await
    }

    /// A write whose outcome is unknown is never sent again.
    pub async fn call_for<R: Message>(
        &self,
        client: Option<(&Tenant, Metering<'_>)>,
        route: Route,
        request: &impl prost::Message,
    ) -> Result<(R, Option<Reservation>)> {
        let (tenant, metering) = client.unzip();
        let (request, began) = (Bytes::from(frame::encode(request)), Instant::now());
        loop {
            let link = self.link().await?;
            // The wait may have been for an etcd that was rolled back, where an old guard can hold again.
            if tenant.is_some_and(|it| it.gate.borrow().is_none()) {
                return Err(errors::MOVED.into());
            }
            let limit = if route.is_idempotent { READ_TIMEOUT } else { WRITE_TIMEOUT };
            let call = link.call((route.path, route.traffic), &request, metering);
            let outcome = tokio::select! {
                biased;
                outcome = timeout_at(Instant::now() + limit, call) => outcome.map_err(|_| errors::TIMED_OUT)?,
                () = link.closed.cancelled(), if route.is_idempotent => Err(errors::CONNECTION_LOST.into()),
            };
            match outcome {
                Err(status) if began.elapsed() < LINK_WAIT && may_retry(&status, route) => {
                    sleep(RETRY_PAUSE).await
                }
                outcome => return outcome.map_err(explain),
            }
        }
    }
}

fn may_retry(status: &Status, route: Route) -> bool {
    let is_unsent = errors::UNREACHABLE.is(status) || errors::NO_LEADER.is(status);
    is_unsent || (route.is_idempotent && status.code() == Code::Unavailable)
}

/// Rewords what is about the gateway's own call, and would mislead a client.
fn explain(status: Status) -> Status {
    match status.code() {
        Code::PermissionDenied | Code::Unauthenticated => errors::UNREACHABLE.into(),
        _ if errors::USER_EMPTY.is(&status) => errors::UNREACHABLE.into(),
        _ if status.message().contains("larger than max") => errors::TOO_LARGE.into(),
        _ => status,
    }
}
