//! What all reconcilers share, and which objects wake each other.

use std::sync::Arc;
use std::time::Duration;

use api::{
    ConditionType, EtcdBackupStore, EtcdCluster, EtcdClusterDrain, EtcdGateway, EtcdTenant,
    EtcdTenantImport, EtcdTenantMigration, EtcdTenantRestore, ObjectKey, Reason, RestorePhase,
};
use tokio::sync::OnceCell;

use crate::backups::{BackupRegistry, OpenStore};
use crate::clusters::{self, ClusterRegistry, HistoryPins, Reservations, Residents, Store};
use crate::gateways::{GatewayRegistry, OpenGateway};
use crate::index::{Index, cluster_in_use, gateway_in_use, home};
use crate::runtime::{
    Cache, Kind, Outcome, ReconcileError, Scope, Services, Topic, is_abandoned, is_paused,
    is_released,
};

/// Batches the tenants that are created together into one write to their cluster's status.
const COUNT_DELAY: Duration = Duration::from_secs(1);

pub type ClusterScope<'a> = Scope<'a, EtcdCluster>;

#[derive(derive_more::Deref)]
pub struct Context {
    #[deref]
    services: Services,
    pub index: Index,
    pub registry: ClusterRegistry,
    pub backups: BackupRegistry,
    pub gateways: GatewayRegistry,
    pub reservations: Reservations,
    pub residents: Residents,
    pub history_pins: HistoryPins,
    pub default_owner_id: OnceCell<String>,
}

impl Context {
    pub fn new(services: Services) -> Self {
        Self {
            registry: ClusterRegistry::new(Arc::clone(&services.signals)),
            backups: BackupRegistry::new(Arc::clone(&services.signals)),
            gateways: GatewayRegistry::new(Arc::clone(&services.signals)),
            services,
            index: Index::default(),
            reservations: Reservations::default(),
            residents: Residents::default(),
            history_pins: HistoryPins::default(),
            default_owner_id: OnceCell::new(),
        }
    }
}

impl<K: Kind<Context = Context>> Scope<'_, K> {
    /// The store of `cluster` under its current spec. The object subscribes to the cluster.
    pub fn store(&mut self, cluster: &ObjectKey) -> Outcome<Arc<Store>> {
        self.follow(clusters::topic(Some(cluster)));
        let object = self.context.index.clusters.get(cluster);
        let Some(object) = object.filter(|object| !is_released(&**object)) else {
            let fix = if self.context.settings.serves(&cluster.namespace) {
                "create it, or correct the reference"
            } else {
                "the operator does not serve its namespace; add it with --namespace"
            };
            let message = format!("there is no EtcdCluster {cluster}: {fix}");
            return Err(ReconcileError::Waiting(Reason::ClusterNotFound.because(message)));
        };
        self.context.registry.store(&object)
    }

    /// The backup store `key` under its current spec. The object subscribes to it.
    pub fn backup_store(&mut self, key: &ObjectKey) -> Outcome<OpenStore> {
        self.follow(BackupRegistry::topic(key));
        self.context.backups.store(&self.context.index, key)
    }

    /// What the gateway `key` offers. The object subscribes to it.
    pub fn gateway(&mut self, key: &ObjectKey) -> Outcome<Arc<OpenGateway>> {
        self.follow(GatewayRegistry::topic(key));
        self.context.gateways.get(&self.context.index, key)
    }

    pub fn follow_all_clusters(&mut self) {
        self.follow(clusters::topic(None));
    }

    /// The stores of all usable clusters. The object subscribes to every cluster.
    pub fn all_stores(&mut self) -> Vec<Arc<Store>> {
        self.follow_all_clusters();
        self.context.registry.latest_stores()
    }
}

impl Kind for EtcdCluster {
    type Context = Context;

    const NAME: &'static str = "EtcdCluster";

    fn cache(context: &Context) -> &Cache<Self> {
        &context.index.clusters
    }

    fn changed(context: &Context, old: Option<&Self>, new: Option<&Self>) {
        let marks = |it: &Self| {
            let backed_up = it
                .status
                .as_ref()
                .and_then(|status| status.conditions.get(ConditionType::BackedUp));
            let backed_up = backed_up.map(|condition| condition.reason.clone());
            (is_abandoned(it) || it.is_namespace_deleted(), is_paused(it), backed_up)
        };
        if let Some(cluster) = old.or(new).filter(|_| old.map(marks) != new.map(marks)) {
            context.registry.notify(&ObjectKey::of(cluster));
        }
        let offer = |it: &Self| {
            let reason =
                it.status.as_ref().and_then(|it| it.conditions.ready_reason().map(str::to_owned));
            (it.metadata.labels.clone(), reason)
        };
        if old.map(offer) != new.map(offer) {
            context.signals.notify(clusters::topic(None));
        }
        let [before, after] = [old, new].map(|it| it?.status.as_ref()?.leftovers.as_ref());
        if before != after {
            context.index.wake_drains();
        }
    }

    fn delays_pause(&self, context: &Context) -> bool {
        let key = ObjectKey::of(self);
        let is_here = |tenant: &ObjectKey| {
            context.index.tenants.get(tenant).is_some_and(|it| it.current_cluster() == Some(&key))
        };
        context.index.may_block_writes(|it| it.source == key || it.target == key)
            || context.index.is_being_restored(is_here)
    }
}

impl Kind for EtcdTenant {
    type Context = Context;

    const NAME: &'static str = "EtcdTenant";

    fn cache(context: &Context) -> &Cache<Self> {
        &context.index.tenants
    }

    fn changed(context: &Context, old: Option<&Self>, new: Option<&Self>) {
        if let Some(tenant) = old.or(new) {
            context.signals.notify(Topic::object::<Self>(&ObjectKey::of(tenant)));
        }
        let homes = [old, new].map(|tenant| tenant.and_then(home));
        if let Some(key) =
            old.or(new).filter(|_| homes[0] != homes[1] || new.is_none()).map(ObjectKey::of)
        {
            let promised = context.reservations.release(&key);
            homes.iter().flatten().for_each(|home| context.residents.add(home, &key));
            if homes[0].is_some()
                || promised.as_ref().is_some_and(|it| Some(it) != homes[1].as_deref())
            {
                context.signals.notify(Reservations::topic());
            }
        }
        let [was, is] = [old, new]
            .map(|it| it.map(|it| it.status.as_ref().and_then(|it| it.conditions.ready_reason())));
        if homes[0] != homes[1] || was != is {
            context.index.wake_drains();
        }
        let (before, after) = (old.and_then(cluster_in_use), new.and_then(cluster_in_use));
        if before != after {
            let wakers =
                before.into_iter().chain(after).filter_map(|it| context.index.clusters.waker(it));
            wakers.for_each(|waker| waker.wake_within(COUNT_DELAY));
        }
        let gateways = [old, new].map(|tenant| tenant.and_then(gateway_in_use));
        if gateways[0] != gateways[1] {
            let wakers =
                gateways.iter().flatten().filter_map(|it| context.index.gateways.waker(it));
            wakers.for_each(|waker| waker.wake_within(COUNT_DELAY));
        }
    }

    fn delays_pause(&self, context: &Context) -> bool {
        let key = ObjectKey::of(self);
        context.index.may_block_writes(|it| it.tenant_ref == key)
            || context.index.is_being_restored(|it| *it == key)
    }
}

impl Kind for EtcdTenantMigration {
    type Context = Context;

    const NAME: &'static str = "EtcdTenantMigration";

    fn cache(context: &Context) -> &Cache<Self> {
        &context.index.migrations
    }

    fn changed(context: &Context, old: Option<&Self>, new: Option<&Self>) {
        if let Some(Self { spec, .. }) = old.or(new) {
            if old.is_none() {
                context.reservations.release(&spec.tenant_ref);
            } else if new.is_none() {
                context.signals.notify(Reservations::topic());
            }
            context.index.wake_drains();
        }
        let blocks = |migration: &Self| migration.blocked_clusters().next().is_some();
        let has_changed = old.is_some_and(blocks) != new.is_some_and(blocks);
        if let Some(Self { spec, .. }) = old.or(new).filter(|_| has_changed) {
            context.index.clusters.wake(&spec.source);
            context.index.clusters.wake(&spec.target);
            context.index.tenants.wake(&spec.tenant_ref);
            context.signals.notify(Topic::object::<EtcdTenant>(&spec.tenant_ref));
        }
    }

    fn delays_pause(&self, _: &Context) -> bool {
        self.may_block_writes()
    }
}

impl Kind for EtcdBackupStore {
    type Context = Context;

    const NAME: &'static str = "EtcdBackupStore";

    fn cache(context: &Context) -> &Cache<Self> {
        &context.index.backup_stores
    }

    /// The registry notifies those that use the store.
    fn changed(_: &Context, _: Option<&Self>, _: Option<&Self>) {}

    fn delays_pause(&self, _: &Context) -> bool {
        false
    }
}

impl Kind for EtcdGateway {
    type Context = Context;

    const NAME: &'static str = "EtcdGateway";

    fn cache(context: &Context) -> &Cache<Self> {
        &context.index.gateways
    }

    /// The registry notifies the tenants that use the gateway.
    fn changed(_: &Context, _: Option<&Self>, _: Option<&Self>) {}

    fn delays_pause(&self, _: &Context) -> bool {
        false
    }
}

impl Kind for EtcdTenantRestore {
    type Context = Context;

    const NAME: &'static str = "EtcdTenantRestore";

    fn cache(context: &Context) -> &Cache<Self> {
        &context.index.restores
    }

    fn changed(context: &Context, old: Option<&Self>, new: Option<&Self>) {
        let stage = |it: &Self| (it.phase(), is_released(it));
        for restore in old.into_iter().chain(new).filter(|_| old.map(stage) != new.map(stage)) {
            context.index.tenants.wake(&restore.tenant());
            let source = restore.status.as_ref().and_then(|status| status.source_cluster.as_ref());
            source.into_iter().for_each(|cluster| context.index.clusters.wake(cluster));
        }
    }

    fn delays_pause(&self, _: &Context) -> bool {
        self.phase() == RestorePhase::Restoring
    }
}

impl Kind for EtcdClusterDrain {
    type Context = Context;

    const NAME: &'static str = "EtcdClusterDrain";

    fn cache(context: &Context) -> &Cache<Self> {
        &context.index.drains
    }

    fn changed(context: &Context, old: Option<&Self>, new: Option<&Self>) {
        if old.is_some() && new.is_none() {
            context.signals.notify(Reservations::topic());
            context.index.wake_drains();
        }
    }

    fn delays_pause(&self, _: &Context) -> bool {
        false
    }
}

impl Kind for EtcdTenantImport {
    type Context = Context;

    const NAME: &'static str = "EtcdTenantImport";

    fn cache(context: &Context) -> &Cache<Self> {
        &context.index.imports
    }

    fn changed(context: &Context, old: Option<&Self>, new: Option<&Self>) {
        let stage = |it: &Self| (it.phase(), is_released(it));
        if let Some(import) = old.or(new).filter(|_| old.map(stage) != new.map(stage)) {
            context.index.tenants.wake(&import.spec.tenant_ref);
        }
    }

    fn delays_pause(&self, _: &Context) -> bool {
        false
    }
}
