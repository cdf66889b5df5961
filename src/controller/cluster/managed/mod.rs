//! Runs etcd for an `EtcdCluster` with `spec.managed`, as part of that cluster's reconcile.
//!
//! A reconcile observes, plans, saves the managed status, makes Kubernetes match it, and takes at most one action.

mod action;
mod claims;
mod cluster;
mod converge;
mod ensure;
mod existing_data;
mod from_backup;
mod inventory;
mod keys;
mod layout;
mod lifecycle;
mod member_status;
mod objects;
mod observe;
mod options;
mod plan;
mod pod_status;
mod report;
mod storage;
mod template;

use std::time::Duration;

use api::{ClusterPhase, ManagedSpec, Reason};
use etcd::auth::Change;
use etcd::{Login, Version};
use tokio::time::Instant;

use self::action::ActionResult;
use self::cluster::ManagedCluster;
use self::from_backup::BackupLoader;
pub use self::inventory::watch;
use self::keys::{KeyManager, Keyring};
pub use self::lifecycle::tear_down;
use self::member_status::{Availability, EtcdStatus, MemberStatusReader};
use self::report::Reporter;
use self::storage::VolumeExpander;
use super::Connected;
use crate::clusters::ConnectionConfig;
use crate::context::ClusterScope;
use crate::runtime::{Outcome, PendingEvent, ReconcileError};

/// etcd sends no event when it is ready for the next member or a learner has caught up, so the operator polls.
const MIN_POLL: Duration = Duration::from_millis(200);

/// What a managed cluster keeps in memory between reconciles. A restart may lose all of it.
#[derive(Default)]
pub struct Manager {
    keys: KeyManager,
    status_reader: MemberStatusReader,
    expander: VolumeExpander,
    loader: BackupLoader,
    /// The login that etcd last accepted, with the cluster ID then, since a restore brings back an older password.
    verified_login: Option<(Login, Option<u64>)>,
    last_progress: Option<Instant>,
}

impl Manager {
    pub async fn run(
        &mut self,
        scope: &mut ClusterScope<'_>,
        spec: &ManagedSpec,
        is_defragmenting: bool,
    ) -> Outcome<Connected> {
        let mut cluster = lifecycle::load(scope, spec).await?;
        let backup = spec.bootstrap.as_ref().and_then(|from| from.backup.as_ref());
        if let Some(source) = backup.filter(|_| cluster.status.phase == ClusterPhase::Seeding) {
            self.loader.choose(scope, source).await?;
        }
        let mut keyring = match self.keys.reconcile(scope, &mut cluster).await {
            Ok(keyring) => keyring,
            Err(error) => return report::from_pods(scope, &cluster).await.and(Err(error)),
        };
        let target = keyring.target(&cluster.layout);
        let etcd =
            self.status_reader.read(target, &cluster, scope.status.cluster_id.as_deref()).await?;
        observe::record_version(&mut cluster, &etcd);

        let running = cluster.status.version.as_deref().and_then(Version::parse);
        let capacity = storage::smallest_capacity(&cluster);
        let trust = keyring.trust_digest(&cluster.layout);
        let wanted =
            scope.check_spec().and(template::wanted(spec, running, capacity, trust.clone()));
        let has_gateway = scope.object.spec.gateway(Some(&cluster.status)).is_some()
            || scope.context.index.dependents(scope.key).use_a_gateway();
        let wanted =
            wanted.map(|it| if has_gateway { template::with_room_for_gateway(it) } else { it });
        let (template, spec_error) = (wanted.clone().ok(), wanted.err());
        let observed =
            observe::cluster_state(scope, &cluster, &etcd, template.as_ref(), is_defragmenting)
                .await;
        let work = plan::plan(&mut cluster.status, &observed);
        self.save_status(scope, &cluster, &etcd).await?;

        let action = work.as_ref().and_then(|work| work.action.as_ref());
        let template = template.or_else(|| cluster.running_template(&observed, trust));
        let applied = async {
            converge::run(scope, &cluster, &observed, template.as_ref(), action).await?;
            action::take(scope, &cluster, &etcd, &observed, &keyring, action).await
        };
        let applied = applied.await;
        if applied == Ok(ActionResult::Done) {
            self.record_progress(scope);
        }
        let synced = self.sync_password(scope, &mut keyring, &cluster, &etcd).await;
        self.expander.reconcile(scope, &cluster).await;

        let reporter =
            Reporter { cluster: &cluster, observed: &observed, etcd: &etcd, work: &work };
        reporter.describe(scope, &keyring, applied.as_ref().ok());
        let described = reporter.describe_members(&scope.context.kube).await;
        let outage = reporter.outage(scope.status.store_id.is_some()).await;
        let is_down = outage.is_some() && !cluster.status.is_paused();
        if work.is_some() || keyring.rotation.is_some() || is_down {
            self.poll(scope);
        }

        let gateway = super::default_gateway::ensure(scope).await;
        let invalid = spec_error.or(keyring.fault).map(ReconcileError::from);
        let nonfatal =
            invalid.or(applied.err()).or(synced.err()).or(described.err()).or(gateway.err());
        let EtcdStatus { connection, availability } = etcd;
        match (outage, availability) {
            (None, Availability::Quorum(health)) => {
                let is_empty =
                    health.first.store_id.is_none() && scope.object.pinned_store().is_none();
                match backup {
                    Some(source) if is_empty => {
                        self.loader.load(scope, source, &connection).await?
                    }
                    None if is_empty => scope.status.restored_from = None,
                    _ => self.loader.finish(scope),
                }
                let target = connection.target.clone();
                let secret_name = cluster.layout.admin_secret();
                let config = ConnectionConfig { target, secret_name, issuer: keyring.issuer };
                let is_changing = action.is_some();
                Ok(Connected { config, connection, health: *health, is_changing, nonfatal })
            }
            // A lost quorum is reported before a bad edit, and a bad edit before a wait.
            (Some(outage @ ReconcileError::Stalled(_)), _) => Err(outage),
            (outage, _) => Err(nonfatal.or(outage).unwrap_or(ReconcileError::Stale)),
        }
    }

    /// Writes `status.managed` if the planner changed it.
    async fn save_status(
        &mut self,
        scope: &mut ClusterScope<'_>,
        cluster: &ManagedCluster<'_>,
        etcd: &EtcdStatus,
    ) -> Outcome<()> {
        let status = &cluster.status;
        let before = scope.status.managed.replace(status.clone());
        if before.as_ref() == Some(status) {
            return Ok(());
        }
        if let Some(health) = etcd.health().filter(|_| status.phase > ClusterPhase::Seeding) {
            scope.status.cluster_id = Some(health.first.cluster_id_in_hex());
        }
        // Undone on failure, or the driver would save the rejected status when the reconcile ends.
        scope.save_status().await.inspect_err(|_| scope.status.managed.clone_from(&before))?;
        report::emit_member_events(scope, cluster, before.as_ref());
        self.record_progress(scope);
        Ok(())
    }

    /// Sets root's password in etcd, if restored data or an edited Secret has made it differ.
    async fn sync_password(
        &mut self,
        scope: &mut ClusterScope<'_>,
        keyring: &mut Keyring,
        cluster: &ManagedCluster<'_>,
        etcd: &EtcdStatus,
    ) -> Outcome<()> {
        let login = keyring.wanted_login();
        let has_auth = etcd.health().is_some_and(|health| health.auth_enabled);
        // The login may fail because etcd already has the wanted password.
        let is_auth_failed = matches!(&etcd.availability, Availability::Inaccessible(problem)
            if problem.reason == Reason::AuthFailed);
        let verified = (login.clone(), etcd.health().map(|health| health.first.cluster_id));
        let is_due =
            !keyring.has_wanted_password() || self.verified_login.as_ref() != Some(&verified);
        let link = self.status_reader.any_link().filter(|_| is_due && (has_auth || is_auth_failed));
        let Some(link) = link else { return Ok(()) };
        match link.accepts(&login).await {
            Ok(true) => {}
            Ok(false) if has_auth => {
                let (user, password) = (login.username.clone(), login.password.clone());
                let change = Change::SetPassword { user, password };
                etcd.connection.change_auth_now(&change).await?;
                let message = "root has the password of the admin Secret";
                scope.emit(PendingEvent::normal("PasswordSet", message));
            }
            Ok(false) | Err(_) => return Ok(()),
        }
        self.verified_login = Some(verified);
        keyring.confirm_password(scope, cluster).await
    }

    fn record_progress(&mut self, scope: &ClusterScope<'_>) {
        self.last_progress = Some(Instant::now());
        scope.waker.wake();
    }

    /// Schedules the next reconcile. The delay grows with the time since the last progress.
    fn poll(&mut self, scope: &ClusterScope<'_>) {
        const MAX_POLL: Duration = Duration::from_secs(5);
        let idle = self.last_progress.get_or_insert_with(Instant::now).elapsed();
        scope.waker.wake_within((idle / 20).clamp(MIN_POLL, MAX_POLL));
    }
}
