//! The reconciler of `EtcdClusterDrain`. It only makes and deletes migrations, and never calls etcd.

mod plan;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use api::{
    BlockedTenant, ConditionStatus, ConditionType, Cutover, EtcdCluster, EtcdClusterDrain,
    EtcdTenant, EtcdTenantMigration, MigrationSpec, ObjectKey, Phase, Reason, names,
};
use kube::{Resource, ResourceExt};
use tokio::time::Instant;

use self::plan::Standing;
use crate::index::home;
use crate::placement;
use crate::runtime::{Outcome, ReconcileError, Reconciler, Salvage, Scope, is_terminating};

const MAX_LISTED: usize = 50;
/// How long a migration that was just made counts as running, if the cache does not show it.
const CACHE_LAG: Duration = Duration::from_secs(30);
/// How long a target is left out after it has refused a tenant, unless the resync is sooner.
const REFUSAL_PAUSE: Duration = Duration::from_secs(60);

type DrainScope<'a> = Scope<'a, EtcdClusterDrain>;

#[derive(Default)]
pub struct DrainReconciler {
    /// By the migration's name.
    just_made: HashMap<String, (Instant, Cutover)>,
    /// By tenant and target.
    refusals: HashMap<(ObjectKey, ObjectKey), (Instant, String)>,
}

impl Reconciler for DrainReconciler {
    type Object = EtcdClusterDrain;

    async fn reconcile(&mut self, scope: &mut DrainScope<'_>) -> Outcome<String> {
        let (drain, index) = (Arc::clone(&scope.object), &scope.context.index);
        let own = index.migrations.select(|it| is_own(&drain, it));
        let own = HashMap::<_, _>::from_iter(own.into_iter().map(|it| (it.name_any(), it)));
        self.just_made.retain(|name, (at, _)| !own.contains_key(name) && at.elapsed() < CACHE_LAG);
        self.just_made.values().for_each(|_| scope.waker.wake_within(CACHE_LAG));
        if is_terminating(&*drain) {
            return self.finalize(scope, &own).await;
        }
        scope.add_finalizer().await?;
        scope.follow_all_clusters();
        let cluster = &drain.spec.cluster_ref;
        let mut tenants = index.tenants.select(|it| may_be_on(it, cluster));
        // A cluster that is being deleted goes as soon as its last tenant has left.
        let has_begun = scope.status.total > 0
            || scope.status.conditions.is(ConditionType::Ready, ConditionStatus::True)
            || scope.status.conditions.ready_reason() == Some(Reason::InProgress.into());
        if index.clusters.get(cluster).is_none() && !has_begun {
            let message = format!("there is no EtcdCluster {cluster}; check spec.clusterRef");
            return Err(ReconcileError::Waiting(Reason::ClusterNotFound.because(message)));
        }
        tenants.sort_by_cached_key(|it| ObjectKey::of(&**it));
        let pause = REFUSAL_PAUSE.min(scope.context.settings.resync_interval * 2);
        self.refusals.retain(|_, (at, _)| at.elapsed() < pause);

        let mut standings = Vec::new();
        for tenant in &tenants {
            standings.push(self.observe(scope, tenant, &own).await?);
        }
        let is_running = |it: &EtcdTenantMigration| !it.phase().has_ended();
        let is_manual = |it: &EtcdTenantMigration| {
            is_running(it)
                && it.spec.cutover == Cutover::Manual
                && it.is_served(&scope.context.settings)
        };
        let is_held_up = |(tenant, standing): &(&Arc<EtcdTenant>, &Standing)| {
            matches!(standing, Standing::Blocked(..))
                && own.get(&migration_name(&drain, tenant)).is_some_and(|it| is_running(it))
        };
        let others = plan::Others {
            held_up: tenants.iter().zip(&standings).filter(is_held_up).count(),
            manual: index.migrations.select(|it| is_manual(it) && !is_own(&drain, it)).len(),
        };
        for cutover in [Cutover::Automatic, Cutover::Manual] {
            for (index, tenant) in tenants.iter().enumerate() {
                if standings[index] == Standing::Due(cutover)
                    && plan::may_start(&drain.spec, cutover, &standings, others)
                {
                    standings[index] = self.start(scope, tenant, cutover).await?;
                }
            }
        }
        self.refusals.values().take(1).for_each(|_| scope.waker.wake_within(pause));
        report(scope, &tenants, standings, &own)
    }

    async fn while_paused(&mut self, _: &mut DrainScope<'_>) -> Outcome<()> {
        Ok(())
    }
}

impl DrainReconciler {
    /// Deletes the tenant's migration if that is of no more use.
    async fn observe(
        &mut self,
        scope: &DrainScope<'_>,
        tenant: &EtcdTenant,
        own: &HashMap<String, Arc<EtcdTenantMigration>>,
    ) -> Outcome<Standing> {
        let name = migration_name(&scope.object, tenant);
        if let Some((_, cutover)) = self.just_made.get(&name) {
            return Ok(Standing::Copying(*cutover));
        }
        let migration = own.get(&name).map(|it| &**it);
        match (plan::standing(&scope.object.spec, tenant, migration, api::now().0), migration) {
            // The tenant has come back.
            (_, Some(migration)) if is_complete(migration) => {
                scope.context.kube.delete(migration).await?
            }
            (Standing::Refused(why), Some(migration)) => {
                self.refusals.insert(
                    (ObjectKey::of(tenant), migration.spec.target.clone()),
                    (Instant::now(), why),
                );
                scope.context.kube.delete(migration).await?;
            }
            (Standing::Waiting, None) => {
                let key = ObjectKey::of(tenant);
                let others = scope.context.index.migrations.select(|it| it.spec.tenant_ref == key);
                return Ok(others
                    .iter()
                    .find_map(|it| plan::held_by(it))
                    .unwrap_or(Standing::Waiting));
            }
            (standing, _) => return Ok(standing),
        }
        Ok(Standing::Waiting)
    }

    async fn start(
        &mut self,
        scope: &mut DrainScope<'_>,
        tenant: &EtcdTenant,
        cutover: Cutover,
    ) -> Outcome<Standing> {
        let (drain, context, key) =
            (Arc::clone(&scope.object), scope.context, ObjectKey::of(tenant));
        let source = &drain.spec.cluster_ref;
        let clusters = context.index.clusters.select(|it| {
            let other = ObjectKey::of(it);
            other.namespace == source.namespace
                && other != *source
                && drain
                    .spec
                    .target_selector
                    .as_ref()
                    .is_none_or(|selector| selector.matches(it.labels()))
        });
        let veto = |cluster: &EtcdCluster| match &tenant.spec.cluster_selector {
            Some(own) if !own.labels.matches(cluster.labels()) => {
                Some("does not match the tenant's clusterSelector".to_owned())
            }
            _ => self
                .refusals
                .get(&(key.clone(), ObjectKey::of(cluster)))
                .map(|(_, why)| why.clone()),
        };
        let target = match placement::choose(scope, tenant, &clusters, veto) {
            Err(ReconcileError::Waiting(it)) => {
                return Ok(Standing::Blocked(it.reason.to_string(), it.message));
            }
            Err(ReconcileError::Undecided) => return Ok(Standing::Waiting),
            target => target?,
        };
        let name = migration_name(&drain, tenant);
        let mut migration = EtcdTenantMigration::new(
            &name,
            MigrationSpec { cutover, ..MigrationSpec::new(key, source.clone(), target) },
        );
        migration
            .labels_mut()
            .insert(names::DRAIN_LABEL.to_owned(), names::label_value(&drain.name_any()));
        migration.metadata.owner_references = drain.controller_owner_ref(&()).map(|it| vec![it]);
        migration.owner_references_mut().iter_mut().for_each(|it| it.block_owner_deletion = None);
        context.kube.create(&migration).await?;
        self.just_made.insert(name, (Instant::now(), cutover));
        Ok(Standing::Copying(cutover))
    }

    /// Each migration undoes or finishes its own work.
    async fn finalize(
        &self,
        scope: &mut DrainScope<'_>,
        own: &HashMap<String, Arc<EtcdTenantMigration>>,
    ) -> Outcome<String> {
        for migration in own.values().filter(|it| !is_terminating(&***it)) {
            scope.context.kube.delete(&**migration).await?;
        }
        if let Some(name) = own.keys().chain(self.just_made.keys()).min() {
            let message = format!("waiting for its migrations to be deleted, such as {name}");
            return Err(ReconcileError::Waiting(Reason::InProgress.because(message)));
        }
        scope.remove_finalizer().await.map(|()| String::new())
    }
}

/// A tenant whose status is lost may be where its spec says.
fn may_be_on(tenant: &EtcdTenant, cluster: &ObjectKey) -> bool {
    let reason = tenant.status.as_ref().and_then(|it| it.conditions.ready_reason());
    match home(tenant) {
        Some(home) => *home == *cluster,
        None => {
            !is_terminating(tenant)
                && reason != Some(Reason::NamespaceNotAllowed.into())
                && tenant.referenced_cluster() == *cluster
        }
    }
}

fn is_own(drain: &EtcdClusterDrain, migration: &EtcdTenantMigration) -> bool {
    migration.owner_references().iter().any(|it| Some(&it.uid) == drain.metadata.uid.as_ref())
}

fn is_complete(migration: &EtcdTenantMigration) -> bool {
    migration.phase() == Phase::Completed
}

/// The UIDs keep it from passing for an earlier migration that is applied again.
fn migration_name(drain: &EtcdClusterDrain, tenant: &EtcdTenant) -> String {
    let suffix = format!("-{:.8}", names::fingerprint(&(drain.uid(), tenant.uid())));
    let name = format!("{}-{}", tenant.namespace().unwrap_or_default(), tenant.name_any());
    names::derived(&name, &suffix, names::OBJECT_NAME_LIMIT)
}

fn report(
    scope: &mut DrainScope<'_>,
    tenants: &[Arc<EtcdTenant>],
    standings: Vec<Standing>,
    own: &HashMap<String, Arc<EtcdTenantMigration>>,
) -> Outcome<String> {
    let (drain, mut blocked, mut staged) = (Arc::clone(&scope.object), Vec::new(), Vec::new());
    let mut is_busy = false;
    for (tenant, standing) in tenants.iter().zip(standings) {
        match standing {
            Standing::Blocked(reason, mut message) => {
                message.truncate(message.floor_char_boundary(1024));
                blocked.push(BlockedTenant { tenant: ObjectKey::of(&**tenant), reason, message });
            }
            Standing::Staged => staged.push(migration_name(&drain, tenant)),
            Standing::Due(_) => {}
            Standing::Copying(_) | Standing::Waiting | Standing::Refused(_) => is_busy = true,
        }
    }
    let (cluster, index) = (&drain.spec.cluster_ref, &scope.context.index);
    // A tenant names its target before its migration has finished with the source.
    let is_finishing = |it: &&Arc<EtcdTenantMigration>| {
        let has_left = index
            .tenants
            .get(&it.spec.tenant_ref)
            .is_some_and(|it| it.current_cluster() != Some(cluster));
        has_left && it.blocked_clusters().next().is_some()
    };
    let finishing = own.values().filter(is_finishing).count();
    let status = &mut scope.status;
    status.moved = own.values().filter(|it| is_complete(it)).count() as i64;
    (status.blocked, status.waiting) =
        (blocked.len() as i64, (tenants.len() + finishing - blocked.len()) as i64);
    status.total = status.moved + status.waiting + status.blocked;
    blocked.truncate(MAX_LISTED);
    (status.blocked_tenants, status.staged) = (blocked, staged);
    let dependents = index.dependents(cluster);
    let problem = match (status.staged.first(), status.blocked_tenants.first()) {
        _ if is_busy || finishing > 0 => Reason::InProgress.because("moving the tenants"),
        (Some(name), _) => Reason::AwaitingCutover.because(format!(
            "set spec.cutover to Automatic in the EtcdTenantMigration {name} and in the others of status.staged, and restart their tenants' clients"
        )),
        (_, Some(BlockedTenant { tenant, message, .. })) => {
            Reason::TenantsBlocked.because(format!("the tenants in status.blockedTenants cannot move. For {tenant}: {message}"))
        }
        _ if let Some(other) = dependents.migrations.iter().map(|it| it.name_any()).min() => {
            Reason::InProgress.because(format!("waiting for the EtcdTenantMigration {other} to end, or to be deleted"))
        }
        _ if !dependents.is_empty() => Reason::InProgress.because("waiting for tenants that cannot be read"),
        _ => {
            let left = index.clusters.get(cluster).and_then(|it| it.status.as_ref()?.leftovers.clone());
            return Ok(match left.map_or(0, |it| it.retained.keys + it.orphaned.keys) {
                0 => format!("{cluster} has no tenant"),
                keys => format!(
                    "{cluster} has no tenant, but has {keys} retained or orphaned keys, which no drain moves; see its status.leftovers before you delete it"
                ),
            });
        }
    };
    Err(ReconcileError::Waiting(problem))
}
