//! Runs one restore: reads the backup through, holds and fences the tenant, writes, and lets go.
//!
//! The record is changed under the tenant's reconcile lock, so that its reconciler cannot lift the fence.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use api::{EtcdTenant, EtcdTenantRestore, ObjectKey, Reason, Usage};
use backup::Target;
use backup::restore::{Differences, InPlace, KeyCache, TenantSnapshot};
use etcd::KeepAlive;
use etcd::record::{BackupRef, Counts, Record, Restore};
use kube::ResourceExt;
use parking_lot::Mutex;

use super::plan;
use super::source::{self, Finder, failed};
use crate::accounts::handover::{Side, allowed_access};
use crate::accounts::{Tenancy, locate};
use crate::backups;
use crate::clusters::Store;
use crate::context::Context;
use crate::runtime::{Outcome, ReconcileError, Waker, in_progress};

pub struct Job {
    pub context: Arc<Context>,
    pub restore: Arc<EtcdTenantRestore>,
    pub store: Arc<Store>,
    pub progress: Arc<Progress>,
}

pub struct Done {
    pub restore: Restore,
    /// Whether the record said that it had run already.
    pub is_repeat: bool,
}

/// What the reconciler reads while the job runs.
pub struct Progress {
    owner: Arc<Waker>,
    /// Whether the record names this restore. `None` until it has been read.
    held: Mutex<Option<Option<Restore>>>,
    written: Arc<AtomicI64>,
}

impl Progress {
    pub fn new(owner: &Arc<Waker>) -> Self {
        Self { owner: Arc::clone(owner), held: Mutex::default(), written: Arc::default() }
    }

    pub fn held(&self) -> Option<Option<Restore>> {
        self.held.lock().clone()
    }

    pub fn written(&self) -> i64 {
        self.written.load(Ordering::Relaxed)
    }

    fn set_held(&self, restore: Option<Restore>) {
        let is_held = restore.is_some();
        if self.held.lock().replace(restore).flatten().is_some() != is_held {
            self.owner.wake();
        }
    }
}

impl Job {
    pub async fn run(self) -> Outcome<Done> {
        let (id, is_dry_run) = (self.restore.id(), self.restore.spec.dry_run);
        let own =
            |record: &Record| record.restoring.clone().filter(|it| it.id == id && !is_dry_run);
        // Before the wait for its turn, so that the reconciler renews the leases of a tenant that is held.
        self.progress.set_held(own(&self.read().await?.1));
        let lock = self.context.backups.restore_lock(&self.store.cluster);
        let _turn = lock.lock().await;
        let (_, record) = self.read().await?;
        if let Some(restore) = record.restores.iter().find(|it| it.id == id).filter(|_| !is_dry_run)
        {
            return Ok(Done { restore: restore.clone(), is_repeat: true });
        }
        let resumed = own(&record);
        if !is_dry_run {
            self.check_free(&record)?;
            self.store.check_writable()?;
        }
        let leases = KeepAlive::new(Arc::clone(&self.store.connection));
        let work = async {
            self.check_wanted(resumed.as_ref())?;
            match self.prepare(&record, resumed).await? {
                (_, restore) if is_dry_run => Ok(restore),
                (Some(writer), restore) => self.write(&writer, restore, (&leases, &record)).await,
                (None, restore) => self.complete(restore).await,
            }
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            () = Arc::clone(&leases).run() => Err(ReconcileError::Stale),
        };
        if outcome.is_err() {
            // If this fails too, the next try does it, or the tenant's reconciler.
            let _ = self.release_if_unwritten().await;
        }
        outcome.map(|restore| Done { restore, is_repeat: false })
    }

    fn tenant(&self) -> Outcome<Arc<EtcdTenant>> {
        self.context.index.tenants.live(&self.restore.tenant()).ok_or(ReconcileError::Stale)
    }

    /// Fails unless the tenant has its account here, and has been checked since any rollback.
    async fn read(&self) -> Outcome<(Tenancy, Record)> {
        let (key, tenant) = (self.restore.tenant(), self.tenant()?);
        locate::check_allowed(&self.store, &key)?;
        let tenancy = Tenancy::read(Arc::clone(&self.store), &key).await?;
        let seen = tenant.status.as_ref().and_then(|status| status.last_seen.as_ref());
        let is_checked = seen.is_some_and(|seen| seen.timeline == self.store.timeline.id);
        let is_its_own = |record: &&Record| tenant.uid().as_ref() == Some(&record.tenant_uid);
        let record =
            tenancy.own_record().filter(|it| is_checked && it.is_live() && it.user.is_some());
        let record = record.filter(is_its_own).cloned();
        Ok((tenancy, record.ok_or_else(|| in_progress("waiting for the tenant to be Ready"))?))
    }

    fn check_free(&self, record: &Record) -> Outcome<()> {
        // Only a rollback to the middle of an import has left a copy that the backup should replace.
        let is_refill = self.tenant()?.status.as_ref().is_some_and(|it| it.writes_lost)
            && self.restore.spec.key_prefix.is_none();
        if let Some(import) = record.importing().filter(|_| !is_refill) {
            return Err(Reason::TenantBusy
                .because(format!(
                    "the EtcdTenantImport {} has closed this tenant; see the tenant's status",
                    import.name
                ))
                .into());
        }
        let is_running =
            |other: &Restore| self.context.index.is_restoring(&self.restore.tenant(), other);
        Ok(plan::check_free(
            record,
            (&self.restore.id(), self.restore.spec.key_prefix.is_some()),
            is_running,
        )?)
    }

    /// Fails if the restore is being deleted, unless `held` says that it has begun to write.
    fn check_wanted(&self, held: Option<&Restore>) -> Outcome<()> {
        let is_deleted = self.context.index.restores.live(&ObjectKey::of(&*self.restore)).is_none();
        if is_deleted && held.is_none_or(|it| !it.is_partial) {
            Err(ReconcileError::Stale)
        } else {
            Ok(())
        }
    }

    /// Chooses the backup, and reads all that is needed of it. Damage shows here, before any write.
    /// There is no writer if the keys that are asked for are the present ones.
    async fn prepare(
        &self,
        record: &Record,
        resumed: Option<Restore>,
    ) -> Outcome<(Option<InPlace>, Restore)> {
        let (spec, key, connection) =
            (&self.restore.spec, self.restore.tenant(), &self.store.connection);
        let tenant = spec.from.as_ref().map_or(key.clone(), |from| key.sibling(&from.name));
        let is_clone = tenant != key;
        let finder = Finder { context: &self.context, store: &self.store, tenant };
        let mut is_present = false;
        let TenantSnapshot { snapshot, record: source } = match resumed
            .as_ref()
            .and_then(|it| it.from.as_ref())
        {
            Some(from) => finder.reopen(from).await?,
            None => {
                let target = backups::target("spec", spec.time.as_ref(), spec.revision)?;
                let is_current =
                    source::flush(&self.context, &self.store, connection.revision().await?, target)
                        .await?;
                let found = finder.find_as_seen(target, (!is_clone).then_some(record)).await?;
                // Writing that snapshot would undo whatever the tenant has written since the flush.
                is_present = target == Target::Latest
                    && is_current
                    && !is_clone
                    && record.restoring.is_none()
                    && record.importing().is_none()
                    && found.snapshot.chain.origin.timeline == self.store.timeline.id;
                found
            }
        };
        let (from, to) = plan::ranges(spec.key_prefix.as_deref(), &source, record)?;
        let areas = [source.area, record.area.clone()];
        let (cluster, chain) = (snapshot.chain.cluster().clone(), snapshot.chain.name().to_owned());
        let source = BackupRef {
            namespace: cluster.namespace,
            name: cluster.name,
            chain,
            revision: snapshot.revision,
        };
        let (written, pin) =
            (Arc::clone(&self.progress.written), self.context.history_pins.pin(&self.store.id));
        // With the tenant's name, since two tenants' restores may have one ID.
        let id = format!("{key}/{}", self.restore.id());
        let writer = InPlace {
            snapshot,
            from,
            to,
            areas,
            is_clone,
            id,
            written,
            pin,
            cache: KeyCache::default(),
        };
        let mut found = writer.compare(connection).await.map_err(failed)?;
        if is_present {
            let unchanged = found.counts.put + found.counts.unchanged;
            found = Differences {
                counts: Counts { unchanged, ..Counts::default() },
                ..Differences::default()
            };
        }

        let quota = self.store.policy.quota_for(&key);
        let size = if quota.is_some() {
            connection.measure_tenant(record, i64::MAX).await?
        } else {
            Default::default()
        };
        plan::check_size(
            &found,
            connection.spare_bytes().await?,
            quota,
            Usage { keys: size.keys, bytes: size.bytes },
        )?;
        let (name, id) = (self.restore.name_any(), self.restore.id());
        let fresh = Restore {
            name,
            id,
            from: Some(source),
            is_partial: false,
            undo_revision: None,
            counts: found.counts,
        };
        Ok((Some(writer).filter(|_| !is_present), resumed.unwrap_or(fresh)))
    }

    async fn write(
        &self,
        writer: &InPlace,
        restore: Restore,
        (leases, record): (&KeepAlive, &Record),
    ) -> Outcome<Restore> {
        let is_first_try = !restore.is_partial;
        // Through a gateway, clients go on renewing their leases.
        let adopt_leases = async || match record.area {
            Some(_) => Ok(()),
            None => InPlace::adopt_leases(leases, &record.prefix).await.map_err(failed),
        };
        // Reading a large tenant takes longer than a short lease lasts, so most are found before the fence.
        adopt_leases().await?;
        let mut tenancy = self.update(|record| plan::held(record, restore.clone())).await?;
        // A move within the cluster has ended since the backup was chosen.
        if tenancy.own_record().map(Record::keys) != Some(record.keys()) {
            return Err(ReconcileError::Stale);
        }
        let mut restore =
            tenancy.own_record().and_then(|it| it.restoring.clone()).unwrap_or(restore);
        let fenced_at = tenancy.make_read_only().await?;
        adopt_leases().await?;
        if !restore.is_partial {
            let can_undo =
                source::flush(&self.context, &self.store, fenced_at, Target::Latest).await?;
            self.check_wanted(Some(&restore))?;
            restore = Restore {
                is_partial: true,
                undo_revision: can_undo.then(|| {
                    record.area.as_ref().map_or(fenced_at, |it| it.client_revision(fenced_at))
                }),
                ..restore
            };
            tenancy = self.update(|record| plan::held(record, restore.clone())).await?;
        }
        let counts = writer
            .apply(&self.store.connection, tenancy.entry.clone(), leases)
            .await
            .map_err(failed)?;
        if !tenancy.is_fenced().await? {
            return Err(in_progress(
                "the tenant could write meanwhile, as its user or role was changed; the restore is tried again",
            ));
        }
        // An etcd that was rolled back meanwhile may lack some of the writes.
        self.store.confirm().await?;
        if is_first_try {
            restore.counts = counts;
        }
        self.complete(restore).await
    }

    async fn complete(&self, restore: Restore) -> Outcome<Restore> {
        self.update(|record| plan::completed(record, restore.clone())).await.map(|_| restore)
    }

    async fn release_if_unwritten(&self) -> Outcome<()> {
        let id = self.restore.id();
        let is_unwritten = |it: &Restore| it.id == id && !it.is_partial;
        if self.read().await?.1.restoring.as_ref().is_some_and(is_unwritten) {
            self.update(|record| Record {
                restoring: record.restoring.clone().filter(|it| !is_unwritten(it)),
                ..record.clone()
            })
            .await?;
            self.progress.set_held(None);
        }
        Ok(())
    }

    /// Rewrites the record. If no restore holds the tenant then, it lifts the fence.
    async fn update(&self, change: impl FnOnce(&Record) -> Record) -> Outcome<Tenancy> {
        let waker = self
            .context
            .index
            .tenants
            .waker(&self.restore.tenant())
            .ok_or(ReconcileError::Stale)?;
        let _lock = waker.reconcile_lock.lock().await;
        // It runs as soon as the lock is free, and reports the change.
        waker.wake();
        let (mut tenancy, record) = self.read().await?;
        self.check_free(&record)?;
        let record = change(&record);
        let held = record.restoring.clone();
        tenancy.update(record).await?;
        if held.is_some() {
            self.progress.set_held(held);
        } else {
            let access = allowed_access(&tenancy, &*self.tenant()?);
            tenancy.grant(access).await?;
        }
        Ok(tenancy)
    }
}
