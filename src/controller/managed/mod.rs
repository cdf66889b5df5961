//! Runs etcd for an `EtcdCluster` with `spec.managed`, as part of that cluster's pass.
//!
//! A pass observes, plans, stores the ledger, makes Kubernetes match it, and takes at most one action.

mod act;
mod converge;
mod inventory;
mod keep;
mod keys;
mod layout;
mod lifecycle;
mod objects;
mod observe;
mod plan;
mod report;
mod storage;
mod survey;
mod symptoms;
mod template;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use self::act::Actor;
use self::converge::Converger;
use self::inventory::Inventory;
pub use self::inventory::watch;
use self::keep::Keeper;
use self::keys::{Keyring, Keys, Situation};
use self::layout::Layout;
pub use self::lifecycle::tear_down;
use self::observe::Observed;
use self::plan::{Action, Work};
use self::report::Reporter;
use self::storage::Growth;
use self::survey::{Finding, Survey, Surveyor};
use super::cluster::{ClusterPass, Site};
use super::runtime::{Note, Outcome, Setback};
use crate::api::{ClusterPhase, Goal, Ledger, ManagedSpec, Reason, Stage};
use crate::etcd::auth::Change;
use crate::etcd::health::Health;
use crate::etcd::{Connection, Login, Version, transport};

/// etcd announces neither that it takes the next member nor that a learner has caught up.
const SHORTEST_POLL: Duration = Duration::from_millis(200);

/// What a managed cluster remembers between passes. None of it is needed after a restart.
#[derive(Default)]
pub struct Manager {
    keys: Keys,
    surveyor: Surveyor,
    growth: Growth,
    /// The password that etcd was last seen to take.
    proven_login: Option<Login>,
    /// Whether the client Service has answered since the last outage.
    is_service_proven: bool,
    last_progress: Option<Instant>,
}

/// A managed cluster that can serve tenants.
pub struct Serving {
    pub site: Site,
    pub connection: Arc<Connection>,
    pub health: Health,
    /// Whether a member may be about to stop.
    pub is_changing: bool,
    /// What is wrong, although tenants can go on.
    pub complaint: Option<Setback>,
}

impl Manager {
    /// `is_busy` says that a member is being defragmented.
    pub async fn run(
        &mut self,
        pass: &mut ClusterPass<'_>,
        spec: &ManagedSpec,
        is_busy: bool,
    ) -> Outcome<Serving> {
        lifecycle::check_namespace(pass).await?;
        let mut ledger = open_ledger(pass, spec);
        let layout = Layout::new(&pass.object, spec, &ledger.domain);
        let inventory = Inventory::read(pass, &layout).await?;
        if ledger.phase == ClusterPhase::Seeding {
            lifecycle::check_vacant(&layout, spec, &ledger, &inventory)?;
        }
        let situation = Situation { layout: &layout, spec, inventory: &inventory };
        let mut keyring = match self.keys.tend(pass, &mut ledger, &situation).await {
            Ok(keyring) => keyring,
            Err(setback) => {
                report::describe_pods(pass, &ledger, &inventory).await?;
                return Err(setback);
            }
        };
        let (target, cluster_id) = (keyring.target(&layout), pass.status.cluster_id.as_deref());
        let survey = self.surveyor.survey(target, &layout, &ledger, &inventory, cluster_id).await?;

        note_version(&mut ledger, &survey);
        let running = ledger.version.as_deref().and_then(Version::parse);
        let capacity = storage::smallest_capacity(&ledger, &inventory);
        let wanted = template::wanted(spec, running, capacity, keyring.trust_digest(&layout));
        let world = Observed { situation: &situation, ledger: &ledger, survey: &survey, is_busy };
        let world = world.world(&pass.object, wanted.as_ref().ok()).await;
        let work = plan::plan(&mut ledger, &world);
        self.store(pass, &ledger, &survey).await?;

        let actor = Actor {
            kube: &pass.context.kube,
            layout: &layout,
            inventory: &inventory,
            survey: &survey,
            wanted: wanted.as_ref().ok(),
            root: keyring.wanted_login(),
        };
        let applied = self.apply(pass, spec, &ledger, &actor, work.as_ref()).await;
        let secured = self.settle_password(pass, &mut keyring, &situation, &survey).await;
        self.growth.tend(pass, spec, &ledger, &inventory).await;
        let reporter = Reporter {
            layout: &layout,
            ledger: &ledger,
            world: &world,
            inventory: &inventory,
            survey: &survey,
            work: work.as_ref(),
            refusal: applied.as_ref().ok().and_then(Option::as_deref),
        };
        reporter.describe(pass, &keyring);
        let described = reporter.describe_members(&pass.context.kube).await;
        let outage = match reporter.outage().await {
            Some(outage) => Some(outage),
            None => self.prove_service(pass, &survey).await.err(),
        };
        if work.is_some() || keyring.rotation.is_some() || (outage.is_some() && !ledger.is_paused())
        {
            self.poll(pass);
        }

        let refused = wanted.err().or(keyring.fault.take()).map(Setback::from);
        let complaint = refused.or(applied.err()).or(secured.err()).or(described.err());
        let Survey { connection, finding } = survey;
        match (outage, finding) {
            (None, Finding::Quorum(health)) => {
                let (target, secret_name) = (connection.target.clone(), layout.admin_secret());
                Ok(Serving {
                    site: Site { target, secret_name, issuer: keyring.issuer },
                    is_changing: work.is_some_and(|work| work.action.is_some()),
                    health: *health,
                    connection,
                    complaint,
                })
            }
            (outage, _) => {
                self.is_service_proven = false;
                // A lost quorum matters more than a bad edit, and a bad edit more than a wait.
                Err(match (outage, complaint) {
                    (Some(outage @ Setback::Stalled(_)), _) => outage,
                    (outage, complaint) => complaint.or(outage).unwrap_or(Setback::Stale),
                })
            }
        }
    }

    async fn store(
        &mut self,
        pass: &mut ClusterPass<'_>,
        ledger: &Ledger,
        survey: &Survey,
    ) -> Outcome<()> {
        let before = pass.status.managed.replace(ledger.clone());
        if before.as_ref() == Some(ledger) {
            return Ok(());
        }
        if let Some(health) = survey.health().filter(|_| ledger.phase > ClusterPhase::Seeding) {
            pass.status.cluster_id = Some(format!("{:016x}", health.first.cluster_id));
        }
        // Whatever else goes wrong, the pass must not end by storing a ledger that was refused once.
        pass.save_status().await.inspect_err(|_| pass.status.managed.clone_from(&before))?;
        for seat in &ledger.members {
            let (name, earlier) = (&seat.name, before.as_ref().and_then(|it| it.seat(&seat.name)));
            if seat.lost && earlier.is_none_or(|earlier| !earlier.lost) {
                let cause = seat.trouble.as_deref().unwrap_or_default();
                pass.note(Note::warning("DataLost", format!("{name}: {cause}")));
            }
            if seat.stage == Stage::Fenced && earlier.is_none_or(|it| it.stage != Stage::Fenced) {
                let message = format!("the recovery leaves out {name}, and keeps its claim");
                pass.note(Note::warning("MemberFenced", message));
            }
        }
        self.last_progress = Some(Instant::now());
        pass.waker.wake();
        Ok(())
    }

    /// Returns etcd's words if it turned the action down.
    async fn apply(
        &mut self,
        pass: &mut ClusterPass<'_>,
        spec: &ManagedSpec,
        ledger: &Ledger,
        actor: &Actor<'_>,
        work: Option<&Work>,
    ) -> Outcome<Option<String>> {
        let action = work.and_then(|work| work.action.as_ref());
        if action.is_some() || ledger.members.iter().any(|seat| seat.stage.is_over()) {
            pass.confirm_current().await?;
        }
        let turn = match action {
            Some(Action::Update(name)) => Some(name.as_str()),
            _ => None,
        };
        let keeper = Keeper::new(pass.context, actor.layout);
        Converger { keeper, spec, ledger, inventory: actor.inventory }
            .run(actor.wanted, turn)
            .await?;
        let Some(action) = action else {
            return Ok(None);
        };
        match actor.take(action).await? {
            Ok(Some(note)) => {
                pass.note(note);
                self.last_progress = Some(Instant::now());
                pass.waker.wake();
                Ok(None)
            }
            Ok(None) => Ok(None),
            Err(error) => {
                tracing::debug!(cluster = %pass.key, ?action, %error, "etcd turned a change down");
                Ok(Some(error.to_string()))
            }
        }
    }

    /// Gives root the wanted password, where restored data or an edit has left it another.
    async fn settle_password(
        &mut self,
        pass: &mut ClusterPass<'_>,
        keyring: &mut Keyring,
        situation: &Situation<'_>,
        survey: &Survey,
    ) -> Outcome<()> {
        let login = keyring.wanted_login();
        let has_auth = survey.health().is_some_and(|health| health.auth_enabled);
        // The wanted password may be in etcd already, and be the very reason.
        let is_shut_out =
            matches!(&survey.finding, Finding::ShutOut(it) if it.reason == Reason::AuthFailed);
        let is_due = !keyring.has_wanted_password() || self.proven_login.as_ref() != Some(&login);
        let Some(link) = self.surveyor.any_link().filter(|_| is_due && (has_auth || is_shut_out))
        else {
            return Ok(());
        };
        match link.accepts(&login).await {
            Ok(true) => {}
            Ok(false) if has_auth => {
                let (user, password) = (login.username.clone(), login.password.clone());
                survey.connection.change_auth_now(&Change::SetPassword { user, password }).await?;
                pass.note(Note::normal("PasswordSet", "root has the password of the admin Secret"));
            }
            Ok(false) | Err(_) => return Ok(()),
        }
        self.proven_login = Some(login);
        keyring.confirm_password(pass, situation).await
    }

    /// The operator talks to members, but clients use the Service, and that lags behind readiness.
    async fn prove_service(&mut self, pass: &ClusterPass<'_>, survey: &Survey) -> Outcome<()> {
        let target = &survey.connection.target;
        for endpoint in target.endpoints.iter().filter(|_| !self.is_service_proven) {
            transport::check(endpoint, target.tls.as_ref()).await.map_err(|error| {
                let reason = match pass.status.store_id {
                    Some(_) => Reason::Unreachable,
                    None => Reason::Bootstrapping,
                };
                let message =
                    format!("the members answer, but their Service {endpoint} does not: {error}");
                Setback::Transient(reason.because(message))
            })?;
        }
        self.is_service_proven = true;
        Ok(())
    }

    /// Looks again soon, and ever less often while nothing moves.
    fn poll(&mut self, pass: &ClusterPass<'_>) {
        const LONGEST_POLL: Duration = Duration::from_secs(5);
        let idle = self.last_progress.get_or_insert_with(Instant::now).elapsed();
        pass.waker.wake_within((idle / 20).clamp(SHORTEST_POLL, LONGEST_POLL));
    }
}

fn replicas(spec: &ManagedSpec) -> u8 {
    spec.replicas.clamp(0, 9) as u8
}

fn open_ledger(pass: &ClusterPass<'_>, spec: &ManagedSpec) -> Ledger {
    let mut ledger = pass.status.managed.clone().unwrap_or_else(|| Ledger {
        target: Goal { replicas: replicas(spec), ..Goal::default() },
        ..Ledger::default()
    });
    // Later it is in the peer URLs that etcd has stored.
    if ledger.phase == ClusterPhase::Seeding {
        ledger.domain.clone_from(&pass.context.settings.cluster_domain);
    }
    ledger
}

fn note_version(ledger: &mut Ledger, survey: &Survey) {
    let is_heard =
        |health: &&Health| health.members.iter().all(|it| it.learner || it.contact.is_some());
    if let Some(version) = survey.health().filter(is_heard).and_then(Health::oldest_version) {
        ledger.version = Some(version.to_string());
    }
}
