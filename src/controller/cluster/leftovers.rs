//! Accounts for the keys that no tenant of this cluster uses, and deletes those that its owner names.

use std::collections::BTreeSet;
use std::sync::Arc;

use api::{EtcdTenant, Leftover, LeftoverKind, ObjectKey, Purge, Usage, names};
use etcd::record::{Record, State};
use futures::future::{AbortHandle, abortable};
use kube::ResourceExt;
use tokio::time::Instant;

use crate::accounts::{Tenancy, identity};
use crate::clusters::Store;
use crate::context::{ClusterScope, Context};
use crate::runtime::{BackgroundTask, Outcome, PendingEvent, ReconcileError};

/// Lists the leftovers in the background: at each resync, and after a tenant has left.
#[derive(Default)]
pub struct Census {
    task: Option<BackgroundTask<Outcome<Vec<Leftover>>>>,
    abort: Option<AbortHandle>,
    /// When the last one began, and the number of tenants then.
    began: Option<(Instant, i64)>,
    found: Option<Arc<Vec<Leftover>>>,
    /// It outlasts a write of the status that fails.
    purged: Option<Purge>,
}

impl Census {
    /// Ends a listing that is under way. It only reads, so it can stop anywhere.
    pub fn stop(&mut self) {
        self.abort.take().inspect(AbortHandle::abort);
    }

    pub async fn reconcile(
        &mut self,
        scope: &mut ClusterScope<'_>,
        store: &Arc<Store>,
    ) -> Outcome<()> {
        if let Some(outcome) = self.task.as_mut().and_then(BackgroundTask::try_join) {
            self.task = None;
            match outcome {
                Ok(found) => self.found = Some(Arc::new(found)),
                Err(error) => tracing::debug!(?error, "The leftovers cannot be listed"),
            }
        }
        if let Some(found) = &self.found {
            scope.status.leftovers = (!found.is_empty()).then(|| found.iter().cloned().collect());
        }
        scope.status.purge = self.purged.take().or(scope.status.purge.take());
        let token = scope.object.annotations().get(names::PURGE).map(|it| it.trim().to_owned());
        scope.status.purge.take_if(|done| Some(&done.token) != token.as_ref());
        if let Some(token) = token.filter(|_| scope.status.purge.is_none()) {
            let refusal = purge(scope, store, &token).await?.err().map(str::to_owned);
            scope.emit(match &refusal {
                Some(why) => PendingEvent::warning("NotPurged", format!("{token}: {why}")),
                None => PendingEvent::normal("Purged", format!("deleted the keys of {token}")),
            });
            (scope.status.purge, self.began) = (Some(Purge { token, refusal }), None);
        }
        self.purged.clone_from(&scope.status.purge);
        let (tenants, interval) = (scope.status.tenants, scope.context.settings.resync_interval);
        let is_due = self.began.is_none_or(|(at, most)| at.elapsed() >= interval || tenants < most);
        if is_due && self.task.is_none() {
            let (context, store, known) = (
                Arc::clone(scope.context),
                Arc::clone(store),
                self.found.clone().unwrap_or_default(),
            );
            let (listing, abort) = abortable(async move { list(&context, &store, &known).await });
            let listing = async { listing.await.unwrap_or(Err(ReconcileError::Stale)) };
            (self.task, self.abort) =
                (Some(BackgroundTask::spawn(scope.waker, listing)), Some(abort));
            self.began = Some((Instant::now(), tenants));
        }
        self.began.iter_mut().for_each(|(_, most)| *most = tenants.max(*most));
        Ok(())
    }
}

/// What the keys under `record` are, unless a tenant or a migration uses them.
fn kind_of(
    context: &Context,
    store: &Store,
    tenant: &ObjectKey,
    record: &Record,
) -> Option<LeftoverKind> {
    match &record.state {
        _ if record.owner_id != store.owner_id || !context.settings.serves(&tenant.namespace) => {
            None
        }
        State::Released => Some(LeftoverKind::Retained),
        State::Moved { migration, .. } | State::Incoming { migration, .. } => {
            match context.index.tenants.get(tenant) {
                _ if context.index.is_unfinished(migration) => None,
                Some(_) => Some(LeftoverKind::Stale),
                // Nothing shows that newer keys still exist.
                None => Some(LeftoverKind::Retained),
            }
        }
        _ => context.index.tenants.get(tenant).is_none().then_some(LeftoverKind::Orphaned),
    }
}

/// It changes with the record and the kind, so it never stands for later keys, or for a stale copy that has become the last.
fn token(tenancy: &Tenancy, tenant: &ObjectKey, kind: LeftoverKind) -> String {
    format!(
        "{tenant}/{}",
        names::fingerprint(&(
            &tenancy.store.timeline.id,
            tenancy.entry.is_copy,
            tenancy.entry.revision(),
            kind
        ))
    )
}

/// The tenant's record, and that of its other keys in this etcd.
async fn read_both(store: &Arc<Store>, tenant: &ObjectKey) -> Outcome<Vec<Tenancy>> {
    let tenancy = Tenancy::read(Arc::clone(store), tenant).await?;
    // A later tenant of this name may have got the copy's prefix.
    let root = |it: &Tenancy| it.entry.record.as_ref().map(Record::root);
    let copy = tenancy.existing_copy().await?.filter(|copy| root(copy) != root(&tenancy));
    Ok([tenancy].into_iter().chain(copy).collect())
}

/// Values are read only where the record or the number of keys differs from what is `known`.
async fn list(context: &Context, store: &Arc<Store>, known: &[Leftover]) -> Outcome<Vec<Leftover>> {
    let connection = &store.connection;
    let classify = |role: &str, record: &Record| {
        let tenant = identity::tenant_of(role)?;
        Some((kind_of(context, store, &tenant, record).is_some(), tenant))
    };
    let all = connection.find_records(classify).await?;
    context.residents.set(&store.cluster, all.iter().map(|(_, tenant)| tenant));
    let copies = connection.roles_with_copy().await?;
    let mut suspects =
        BTreeSet::from_iter(copies.iter().filter_map(|role| identity::tenant_of(role)));
    suspects.extend(all.into_iter().filter(|it| it.0).map(|it| it.1));
    let mut found = Vec::new();
    for tenant in suspects {
        for tenancy in read_both(store, &tenant).await? {
            let Some(record) = tenancy.own_record() else { continue };
            let Some(kind) = kind_of(context, store, &tenant, record) else { continue };
            let (keys, token) =
                (connection.count_keys(&record.keys()).await?, token(&tenancy, &tenant, kind));
            let usage = match known.iter().find(|it| it.token == token && it.usage.keys == keys) {
                _ if keys == 0 => continue,
                Some(known) => known.usage,
                None => {
                    Usage { keys, bytes: connection.measure_tenant(record, i64::MAX).await?.bytes }
                }
            };
            found.push(Leftover { tenant: tenant.clone(), kind, usage, token });
        }
    }
    Ok(found)
}

/// Deletes the keys that `wanted` stands for, or says why not.
async fn purge(
    scope: &mut ClusterScope<'_>,
    store: &Arc<Store>,
    wanted: &str,
) -> Outcome<Result<(), &'static str>> {
    const OUTDATED: &str = "no keys have this token now; they have been purged already, or are in use again, or status.leftovers has a new one";
    let Some(key) = wanted.rsplit_once('/').and_then(|(tenant, _)| ObjectKey::parse(tenant)) else {
        return Ok(Err(OUTDATED));
    };
    let context = scope.context;
    let waker = context.index.tenants.waker(&key).unwrap_or_default();
    // A cutover may hold it for long, and the health check must go on.
    let _lock = waker.reconcile_lock.try_lock().map_err(|_| ReconcileError::Stale)?;
    let found = read_both(store, &key).await?.into_iter().find_map(|it| {
        let record = it.own_record()?.clone();
        let kind = kind_of(context, store, &key, &record)?;
        (token(&it, &key, kind) == wanted).then_some((record, kind, it))
    });
    let Some((record, kind, mut tenancy)) = found else { return Ok(Err(OUTDATED)) };
    if kind == LeftoverKind::Orphaned {
        return Ok(Err(
            "its clients may still use them; apply the EtcdTenant with deletionPolicy: Delete, and then delete it",
        ));
    }
    if let Some(tenant) = context.kube.get::<EtcdTenant>(&key).await? {
        let works = tenant.status.as_ref().is_some_and(|it| it.works());
        let home = match tenant.current_cluster().filter(|_| works) {
            Some(cluster) => Tenancy::try_read(context, cluster, &key).await,
            None => None,
        };
        let is_other = |it: &Tenancy| {
            let has_them = match (&record.state, it.own_record()) {
                (State::Moved { .. }, Some(live)) => live.supersedes(&record),
                (State::Incoming { from, .. }, _) => from.is_on(&it.store.timeline),
                _ => true,
            };
            has_them && (it.store.id != store.id || tenancy.entry.is_copy)
        };
        let Some(home) = home.filter(|it| it.is_steady() && is_other(it)) else {
            return Ok(Err(
                "the tenant exists and is not seen to work with newer keys, so these may be its last",
            ));
        };
        home.store.confirm().await?;
    } else if kind == LeftoverKind::Stale {
        return Ok(Err(OUTDATED));
    }
    scope.confirm_current().await?;
    store.connection.erase_keys(&tenancy.entry).await?;
    // Other records may lead to this one.
    match record.state == State::Released && record.moves.is_empty() && !tenancy.entry.has_copy {
        true => store.connection.delete_record(&tenancy.entry).await?,
        false => tenancy.touch_unless_full().await?,
    }
    Ok(Ok(()))
}
