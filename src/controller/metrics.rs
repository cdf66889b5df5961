//! The metrics of the objects, read from the caches at each scrape.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use api::{
    ConditionStatus, ConditionType, EtcdBackupStore, EtcdCluster, EtcdClusterDrain, EtcdGateway,
    EtcdTenant, EtcdTenantImport, EtcdTenantMigration, EtcdTenantRestore, LeftoverKind, ObjectKey,
    Status,
};
use etcd::health::Alarm;
use kube::Resource;
use kube::core::object::HasStatus;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use strum::VariantArray;

use crate::context::Context;
use crate::telemetry::{Gauges, Labels};

/// A gauge with one series for each object: its name, its help text, and the object's value, if any.
type Gauge<K> = (&'static str, &'static str, fn(&K, &Context) -> Option<f64>);

const CLUSTER_GAUGES: &[Gauge<EtcdCluster>] = &[
    ("cluster_ready", "Whether the EtcdCluster is Ready.", readiness),
    ("cluster_members", "The members that etcd lists.", |cluster, _| {
        Some(cluster.status.as_ref()?.members.len() as f64)
    }),
    ("cluster_healthy_members", "The members that answered the last check.", |cluster, _| {
        Some(cluster.status.as_ref()?.members.iter().filter(|it| it.healthy).count() as f64)
    }),
    ("cluster_db_size_bytes", "The largest database file among the members.", |it, context| {
        Some(context.registry.metrics(&ObjectKey::of(it))?.db_bytes? as f64)
    }),
    ("cluster_db_used_bytes", "The most that any member uses of its file.", |cluster, context| {
        Some(context.registry.metrics(&ObjectKey::of(cluster))?.used_bytes? as f64)
    }),
    (
        "cluster_quota_bytes",
        "The database size at which etcd raises NOSPACE.",
        |cluster, context| {
            Some(context.registry.metrics(&ObjectKey::of(cluster))?.quota_bytes? as f64)
        },
    ),
    ("cluster_tenants", "The tenants that are stored on the cluster.", |cluster, _| {
        Some(cluster.status.as_ref()?.tenants as f64)
    }),
    (
        "cluster_desired_members",
        "The voting members that a managed cluster should have.",
        |cluster, _| Some(cluster.spec.managed.as_ref()?.replicas.into()),
    ),
    (
        "cluster_change_overdue",
        "Whether a change to a managed cluster is past its progressDeadline.",
        |cluster, _| {
            let conditions =
                &cluster.spec.managed.as_ref().and(cluster.status.as_ref())?.conditions;
            Some(
                conditions
                    .get(ConditionType::Progressing)
                    .is_some_and(|it| it.reason == api::DEADLINE_EXCEEDED)
                    .into(),
            )
        },
    ),
    (
        "cluster_rollback_timestamp_seconds",
        "When the operator last noticed that etcd went back in time.",
        |cluster, _| {
            let rollback = cluster.status.as_ref()?.timeline.as_ref()?.rollback.as_ref()?;
            Some(rollback.time.0.as_second() as f64)
        },
    ),
];

const BACKUP_GAUGES: &[Gauge<EtcdCluster>] = &[
    (
        "cluster_backup_configured",
        "Whether a managed cluster, or one with spec.backup, has spec.backup.",
        |cluster, _| {
            let (is_managed, has_backup) =
                (cluster.spec.managed.is_some(), cluster.spec.backup.is_some());
            (is_managed || has_backup).then_some(has_backup.into())
        },
    ),
    ("cluster_backed_up", "Whether a base exists and the log is current.", |cluster, _| {
        let conditions = &cluster.spec.backup.as_ref().and(cluster.status.as_ref())?.conditions;
        Some(conditions.is(ConditionType::BackedUp, ConditionStatus::True).into())
    }),
    (
        "cluster_backup_age_seconds",
        "How long ago the store last had all of etcd's writes.",
        |cluster, context| {
            let reported = cluster
                .status
                .as_ref()?
                .backup
                .as_ref()
                .and_then(|it| it.recoverable_until.as_ref());
            let saved =
                context.backups.recorder(&ObjectKey::of(cluster)).and_then(|it| it.saved_until());
            let saved = saved.or(reported.map(|time| time.0.as_second()))?;
            Some((api::now().0.as_second() - saved).max(0) as f64)
        },
    ),
    ("cluster_backup_base_timestamp_seconds", "When the newest base was taken.", |cluster, _| {
        Some(cluster.status.as_ref()?.backup.as_ref()?.last_base.as_ref()?.0.as_second() as f64)
    }),
    (
        "cluster_backup_verified_timestamp_seconds",
        "When a base was last read back and found whole.",
        |cluster, _| {
            Some(cluster.status.as_ref()?.backup.as_ref()?.last_verified.as_ref()?.0.as_second()
                as f64)
        },
    ),
    (
        "cluster_backup_maintenance_failing",
        "Whether taking, verifying or deleting a base keeps failing.",
        |cluster, context| {
            Some(
                context
                    .backups
                    .recorder(&ObjectKey::of(cluster))?
                    .progress()
                    .maintenance_failure
                    .is_some()
                    .into(),
            )
        },
    ),
    (
        "cluster_backup_damaged",
        "Whether a kept backup has a base or a log that is known to be damaged.",
        |cluster, context| {
            Some(context.backups.recorder(&ObjectKey::of(cluster))?.progress().is_damaged().into())
        },
    ),
];

const STORE_GAUGES: &[Gauge<EtcdBackupStore>] =
    &[("backup_store_ready", "Whether the EtcdBackupStore is Ready.", readiness)];

const RESTORE_GAUGES: &[Gauge<EtcdTenantRestore>] =
    &[("restore_changed_keys", "The keys that the restore puts or deletes.", |restore, _| {
        let status = restore.status.as_ref()?;
        Some(status.put?.saturating_add(status.deleted?) as f64)
    })];

const TENANT_GAUGES: &[Gauge<EtcdTenant>] = &[
    ("tenant_ready", "Whether the EtcdTenant is Ready.", readiness),
    ("tenant_keys", "The tenant's keys when last measured.", |tenant, _| {
        Some(tenant.status.as_ref()?.usage?.keys as f64)
    }),
    ("tenant_usage_bytes", "The bytes of its keys and values.", |tenant, _| {
        Some(tenant.status.as_ref()?.usage?.bytes as f64)
    }),
    ("tenant_quota_bytes", "The tenant's quota, if it has one.", |tenant, context| {
        let store = context.registry.latest_store(tenant.current_cluster()?)?;
        Some(store.policy.quota_for(&ObjectKey::of(tenant))?.bytes as f64)
    }),
    (
        "tenant_certificate_expiry_timestamp_seconds",
        "When the published certificate ends.",
        |tenant, _| Some(tenant.status.as_ref()?.certificate_expiry.as_ref()?.0.as_second() as f64),
    ),
];

const GATEWAY_GAUGES: &[Gauge<EtcdGateway>] = &[
    ("gateway_ready", "Whether the EtcdGateway is Ready.", readiness),
    ("gateway_degraded", "Whether a replica or an etcd of the gateway is missing.", |it, _| {
        Some(
            it.status
                .as_ref()?
                .conditions
                .is(ConditionType::Degraded, ConditionStatus::True)
                .into(),
        )
    }),
];

const MIGRATION_GAUGES: &[Gauge<EtcdTenantMigration>] = &[
    ("migration_copied_keys", "The keys that have been copied.", |migration, _| {
        Some(migration.status.as_ref()?.keys as f64)
    }),
    ("migration_source_keys", "The keys that the tenant has.", |migration, _| {
        Some(migration.status.as_ref()?.total_keys as f64)
    }),
    ("migration_copied_bytes", "The bytes that have been copied.", |migration, _| {
        Some(migration.status.as_ref()?.bytes as f64)
    }),
    ("migration_lag_revisions", "How far the copy is behind the source.", |migration, _| {
        Some(migration.status.as_ref()?.lag_revisions as f64)
    }),
    ("migration_pause_seconds", "How long the cutover stopped writes.", |migration, _| {
        Some(migration.status.as_ref()?.pause_milliseconds? as f64 / 1000.0)
    }),
];

const DRAIN_GAUGES: &[Gauge<EtcdClusterDrain>] = &[
    ("drain_waiting_tenants", "The tenants that are yet to be moved.", |drain, _| {
        Some(drain.status.as_ref()?.waiting as f64)
    }),
    ("drain_blocked_tenants", "The tenants that cannot be moved.", |drain, _| {
        Some(drain.status.as_ref()?.blocked as f64)
    }),
];

const IMPORT_GAUGES: &[Gauge<EtcdTenantImport>] = &[
    ("import_lag_revisions", "How far the copy is behind the source.", |import, _| {
        Some(import.status.as_ref()?.lag_revisions as f64)
    }),
    (
        "import_source_changed",
        "Whether a client has written to the source after the cutover.",
        |import, _| Some(import.status.as_ref()?.late_write.is_some().into()),
    ),
];

/// The collector. It keeps a handle to the reconcilers' runtime, since a scrape runs on another one.
pub struct Objects(pub Arc<Context>, pub tokio::runtime::Handle);

impl fmt::Debug for Objects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Objects")
    }
}

impl Collector for Objects {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut gauges = Gauges(encoder);
        let tasks = [(Labels::new(), self.1.metrics().num_alive_tasks() as f64)];
        gauges.write("runtime_tasks", "The asynchronous tasks that are alive.", tasks)?;
        self.clusters(&mut gauges)?;
        self.tenants(&mut gauges)?;
        self.backups(&mut gauges)?;
        self.write_table(&mut gauges, GATEWAY_GAUGES, &self.0.index.gateways.select(|_| true))?;
        self.migrations(&mut gauges)
    }
}

impl Objects {
    fn clusters(&self, gauges: &mut Gauges<'_>) -> fmt::Result {
        let all = self.0.index.clusters.select(|_| true);
        self.write_table(gauges, CLUSTER_GAUGES, &all)?;

        let alarms = [Alarm::NoSpace, Alarm::Corrupt].into_iter().flat_map(|alarm| {
            let name: &'static str = alarm.into();
            let raised = each(&all, move |c| {
                Some(c.status.as_ref()?.alarms.iter().any(|active| active == name).into())
            });
            raised.map(move |(labels, value)| (with(labels, "alarm", name), value))
        });
        gauges.write("cluster_alarm", "Whether the alarm is active.", alarms)?;

        let leftovers = LeftoverKind::VARIANTS.iter().flat_map(|&kind| {
            let sizes = each(&all, move |it| {
                Some(it.status.as_ref()?.leftovers.as_ref().map_or(0, |it| it.total(kind).bytes)
                    as f64)
            });
            sizes.map(move |(labels, value)| (with(labels, "kind", kind.into()), value))
        });
        gauges.write(
            "cluster_leftover_bytes",
            "The keys and values that no tenant of the cluster uses.",
            leftovers,
        )?;

        let expiries = all.iter().flat_map(|cluster| {
            let metrics = self.0.registry.metrics(&ObjectKey::of(&**cluster)).unwrap_or_default();
            metrics.expiries.into_iter().map(|(certificate, end)| {
                (with(labels(&**cluster), "certificate", certificate), end.as_second() as f64)
            })
        });
        let help = "When a certificate that the cluster depends on ends.";
        gauges.write("cluster_certificate_expiry_timestamp_seconds", help, expiries)
    }

    fn backups(&self, gauges: &mut Gauges<'_>) -> fmt::Result {
        let index = &self.0.index;
        self.write_table(gauges, BACKUP_GAUGES, &index.clusters.select(|_| true))?;
        self.write_table(gauges, STORE_GAUGES, &index.backup_stores.select(|_| true))?;
        let all = index.restores.select(|_| true);
        let phases = all.iter().map(|it| (with(labels(&**it), "phase", it.phase().into()), 1.0));
        gauges.write("restore_phase", "The phase that the restore is in.", phases)?;
        self.write_table(gauges, RESTORE_GAUGES, &all)
    }

    fn migrations(&self, gauges: &mut Gauges<'_>) -> fmt::Result {
        let (migrations, settings) = (&self.0.index.migrations, &self.0.settings);
        let all = migrations.select(|it| settings.serves(&it.spec.tenant_ref.namespace));
        let phases = all.iter().filter_map(|m| {
            Some((with(labels(&**m), "phase", m.status.as_ref()?.phase.into()), 1.0))
        });
        gauges.write("migration_phase", "The phase that the migration is in.", phases)?;
        self.write_table(gauges, MIGRATION_GAUGES, &all)?;
        let imports =
            self.0.index.imports.select(|it| settings.serves(&it.spec.tenant_ref.namespace));
        let phases =
            imports.iter().map(|it| (with(labels(&**it), "phase", it.phase().into()), 1.0));
        gauges.write("import_phase", "The phase that the import is in.", phases)?;
        self.write_table(gauges, IMPORT_GAUGES, &imports)?;
        let drains =
            self.0.index.drains.select(|it| settings.serves(&it.spec.cluster_ref.namespace));
        self.write_table(gauges, DRAIN_GAUGES, &drains)
    }

    fn tenants(&self, gauges: &mut Gauges<'_>) -> fmt::Result {
        let all = self.0.index.tenants.select(|_| true);
        let mut by_reason: BTreeMap<&str, f64> = BTreeMap::from([("Ready", 0.0)]);
        for tenant in &all {
            let reason = tenant.status.as_ref().and_then(|status| status.conditions.ready_reason());
            *by_reason.entry(reason.unwrap_or("Pending")).or_default() += 1.0;
        }
        let counts = by_reason.into_iter().map(|(reason, count)| (vec![("reason", reason)], count));
        gauges.write("tenants", "Tenants, by the reason of their Ready condition.", counts)?;
        TENANT_GAUGES.iter().try_for_each(|(name, help, value)| {
            let series = all.iter().filter_map(|tenant| {
                let (namespace, name) =
                    tenant.current_cluster().map_or(("", ""), |it| (&it.namespace, &it.name));
                let labels = with(
                    with(labels(&**tenant), "cluster_namespace", namespace),
                    "cluster_name",
                    name,
                );
                Some((labels, value(tenant, &self.0)?))
            });
            gauges.write(name, help, series)
        })
    }

    fn write_table<K: Resource>(
        &self,
        gauges: &mut Gauges<'_>,
        table: &[Gauge<K>],
        objects: &[Arc<K>],
    ) -> fmt::Result {
        table.iter().try_for_each(|(name, help, value)| {
            gauges.write(name, help, each(objects, |object| value(object, &self.0)))
        })
    }
}

/// One series for each object that has a value.
fn each<'a, K: Resource>(
    objects: &'a [Arc<K>],
    value: impl Fn(&K) -> Option<f64> + 'a,
) -> impl Iterator<Item = (Labels<'a>, f64)> {
    objects.iter().filter_map(move |object| Some((labels(&**object), value(object)?)))
}

fn labels(object: &impl Resource) -> Labels<'_> {
    let metadata = object.meta();
    let named = [("namespace", &metadata.namespace), ("name", &metadata.name)];
    named.into_iter().filter_map(|(label, value)| Some((label, value.as_deref()?))).collect()
}

fn with<'a>(mut labels: Labels<'a>, name: &'static str, value: &'a str) -> Labels<'a> {
    labels.push((name, value));
    labels
}

fn readiness<K: HasStatus<Status: Status>>(object: &K, _: &Context) -> Option<f64> {
    let conditions = object.status().map(Status::conditions);
    Some(conditions.is_some_and(|it| it.is(ConditionType::Ready, ConditionStatus::True)).into())
}
