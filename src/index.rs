//! The cached objects, and which tenants and migrations use which cluster.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use api::{
    EtcdBackupStore, EtcdCluster, EtcdClusterDrain, EtcdGateway, EtcdTenant, EtcdTenantImport,
    EtcdTenantMigration, EtcdTenantRestore, MigrationSpec, ObjectKey,
};
use etcd::record::{Import, MigrationId, Restore};
use kube::ResourceExt;

use crate::runtime::{Cache, is_paused, is_released, is_terminating};
use crate::unreadable::is_unknown;

#[derive(Default)]
pub struct Index {
    pub clusters: Cache<EtcdCluster>,
    pub gateways: Cache<EtcdGateway>,
    pub tenants: Cache<EtcdTenant>,
    pub migrations: Cache<EtcdTenantMigration>,
    pub backup_stores: Cache<EtcdBackupStore>,
    pub restores: Cache<EtcdTenantRestore>,
    pub drains: Cache<EtcdClusterDrain>,
    pub imports: Cache<EtcdTenantImport>,
}

impl Index {
    pub fn dependents(&self, cluster: &ObjectKey) -> Dependents {
        // A reference that cannot be read may mean this cluster.
        let may_be_it = |named: &ObjectKey| named == cluster || is_unknown(named);
        let tenants = self.tenants.select(|it| cluster_in_use(it).is_some_and(may_be_it));
        let migrations = self.migrations.select(|it| it.blocked_clusters().any(may_be_it));
        Dependents { tenants, migrations }
    }

    pub fn is_drained(&self, cluster: &ObjectKey) -> bool {
        !self.drains.select(|it| it.spec.cluster_ref == *cluster).is_empty()
    }

    /// Drains share their targets and their turns. The delay batches the changes of the migrations that run side by side.
    pub fn wake_drains(&self) {
        for drain in self.drains.select(|_| true) {
            let waker = self.drains.waker(&ObjectKey::of(&*drain));
            waker.inspect(|it| it.wake_within(Duration::from_millis(100)));
        }
    }

    /// Whether one of the migrations that `concerns` picks may be blocking its tenant's writes.
    pub fn may_block_writes(&self, concerns: impl Fn(&MigrationSpec) -> bool) -> bool {
        !self.migrations.select(|it| it.may_block_writes() && concerns(&it.spec)).is_empty()
    }

    /// Whether a restore keeps one of the tenants that `concerns` picks read-only.
    pub fn is_being_restored(&self, concerns: impl Fn(&ObjectKey) -> bool) -> bool {
        let restores = self.restores.select(|it| it.phase() == api::RestorePhase::Restoring);
        restores.iter().any(|restore| concerns(&restore.tenant()))
    }

    /// Whether the restore that the record of `tenant` names still exists, and has work left.
    pub fn is_restoring(&self, tenant: &ObjectKey, restore: &Restore) -> bool {
        self.restores.get(&tenant.sibling(&restore.name)).is_some_and(|it| {
            let is_same = it.id() == restore.id && it.tenant() == *tenant && !it.spec.dry_run;
            is_same && !it.is_finished() && !is_released(&*it)
        })
    }

    /// Whether the import that the record of `tenant` names still exists, and has work left.
    pub fn is_importing(&self, tenant: &ObjectKey, import: &Import) -> bool {
        self.imports.get(&ObjectKey::new("", &import.name)).is_some_and(|it| {
            it.id() == import.id
                && it.spec.tenant_ref == *tenant
                && !it.phase().has_ended()
                && !is_released(&*it)
        })
    }

    /// Whether the migration that a record names still exists, and has work left.
    pub fn is_unfinished(&self, id: &MigrationId) -> bool {
        self.migrations.get(&ObjectKey::new("", &id.name)).is_some_and(|migration| {
            migration.uid().as_ref() == Some(&id.uid)
                && migration.blocked_clusters().next().is_some()
        })
    }
}

/// The cluster whose deletion this tenant blocks.
pub fn cluster_in_use(tenant: &EtcdTenant) -> Option<&ObjectKey> {
    tenant.current_cluster().filter(|_| !is_released(tenant))
}

/// The cluster that this tenant takes a place on.
pub fn home(tenant: &EtcdTenant) -> Option<Cow<'_, ObjectKey>> {
    tenant.home().filter(|_| !is_released(tenant))
}

/// The gateway whose deletion this tenant blocks.
pub fn gateway_in_use(tenant: &EtcdTenant) -> Option<ObjectKey> {
    Some(cluster_in_use(tenant)?.sibling(tenant.status.as_ref()?.gateway.as_ref()?))
}

/// Tenants and migrations that block a cluster's deletion. Those that cannot be parsed count too.
pub struct Dependents {
    pub tenants: Vec<Arc<EtcdTenant>>,
    pub migrations: Vec<Arc<EtcdTenantMigration>>,
}

impl Dependents {
    /// Whether a gateway serves any of the tenants. They stay with it when their cluster no longer names it.
    pub fn use_a_gateway(&self) -> bool {
        self.tenants.iter().any(|tenant| gateway_in_use(tenant).is_some())
    }

    /// The number of tenants that are known to be on the cluster.
    pub fn count(&self) -> i64 {
        let known = self.tenants.iter().filter(|it| !it.current_cluster().is_some_and(is_unknown));
        known.count() as i64
    }

    pub fn is_empty(&self) -> bool {
        self.tenants.is_empty() && self.migrations.is_empty()
    }

    /// Whether a tenant's deletion is under way. A paused one is not, and could hold others up for ever.
    pub fn any_terminating(&self) -> bool {
        self.tenants.iter().any(|tenant| is_terminating(&**tenant) && !is_paused(&**tenant))
    }
}
