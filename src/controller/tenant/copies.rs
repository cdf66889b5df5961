//! The copies of a tenant's keys that other stores keep: finding them, making one live, and deleting the stale ones.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;
use kube::ResourceExt;

use super::locate::{self, Home};
use super::{TenantPass, account, lockout};
use crate::api::ObjectKey;
use crate::controller::migration;
use crate::controller::runtime::{Note, Outcome, Setback};
use crate::etcd::record::{MigrationId, Record, State};

/// A store that the tenant could go on from.
pub struct KeptCopy {
    pub home: Home,
    pub has_keys: bool,
}

impl KeptCopy {
    pub fn description(&self) -> &'static str {
        match self.home.slot.state() {
            _ if !self.has_keys => "no keys",
            Some(State::Incoming { .. }) => "as far as a migration has copied them",
            _ => "as they were when it last had them",
        }
    }
}

/// The copies that may have what `present` lacks. `pointer`, the store that led there, counts even without keys.
pub async fn find(
    pass: &mut TenantPass<'_>,
    present: Option<&Home>,
    pointer: Option<&ObjectKey>,
) -> Vec<KeptCopy> {
    let (tenant, mut stores) = (pass.key, pass.all_stores());
    stores.retain(|store| {
        present.is_none_or(|home| home.store.timeline.id != store.timeline.id)
            && locate::check_allowed(store, tenant).is_ok()
    });
    let ours = present.and_then(Home::own_record);
    let prefix = pass.status.prefix.as_deref();
    let read = async |store| {
        let home = Home::read(store, tenant).await.ok()?;
        let record = home.own_record()?;
        let is_superseded = matches!(&record.state, State::Moved { migration, .. }
            if ours.is_some_and(|ours| ours.descends_from(migration)));
        if is_superseded || prefix.is_some_and(|prefix| prefix != record.prefix.as_str()) {
            return None;
        }
        let has_keys = home.store.connection.has_keys(&record.prefix).await.ok()?;
        (has_keys || pointer == Some(&home.store.cluster)).then_some(KeptCopy { home, has_keys })
    };
    let reads: Vec<_> = stores.into_iter().map(read).collect();
    join_all(reads).await.into_iter().flatten().collect()
}

/// Has the tenant go on with the keys that `home` has, whatever its record there says.
pub async fn settle_on(pass: &mut TenantPass<'_>, home: &mut Home) -> Outcome<()> {
    pass.confirm_current().await?;
    if let Some(record) = home.own_record().cloned() {
        // Whoever held these accounts may have been revoked since.
        account::revoke(&home.store.connection, &home.slot).await?;
        let mut active = record.in_state(State::Active).without_users();
        active.tenant_uid = pass.object.uid().unwrap_or_default();
        if matches!(record.state, State::Incoming { .. }) {
            // A partial copy must not count as proof that its source may be deleted.
            active.moves.clear();
        }
        home.store.connection.update_record(&mut home.slot, active).await?;
    }
    let status = &mut pass.status;
    (status.cluster, status.role) =
        (Some(home.store.cluster.clone()), Some(home.slot.role.clone()));
    (status.last_seen, status.usage) = (Some(home.last_seen()), None);
    (status.writes_lost, status.recovery_token) = (false, None);
    pass.save_status().await
}

/// Makes `copy` live. Whatever keys the tenant has at `abandoned` are kept there, and locked.
pub async fn recover(
    pass: &mut TenantPass<'_>,
    mut copy: Home,
    abandoned: Option<&mut Home>,
) -> Outcome<()> {
    if let Some(home) = abandoned {
        let pointer = State::Moved { migration: MigrationId::default(), to: copy.store.place() };
        lockout::evict(home, Some(pointer)).await?;
    }
    settle_on(pass, &mut copy).await?;
    let message = format!("the tenant goes on with its keys on {}", copy.store.cluster);
    pass.note(Note::warning("Recovered", message));
    Ok(())
}

/// Deletes what the moves behind `record` have left on other stores: the keys, and the pointers to here.
pub async fn erase_stale(pass: &mut TenantPass<'_>, home: &Home, record: &Record) -> Outcome<()> {
    let places = record.moves.iter().filter_map(|past| past.from.as_ref());
    let mut sources: BTreeSet<ObjectKey> =
        places.map(|from| ObjectKey::new(&from.namespace, &from.name)).collect();
    sources.insert(pass.object.referenced_cluster());
    sources.retain(|cluster| {
        *cluster != home.store.cluster
            && pass.context.clusters.get(cluster).is_some_and(|it| !it.is_vanishing())
    });
    let mut stores = sources.iter().map(|it| pass.store(it)).collect::<Outcome<Vec<_>>>()?;
    if record.moves.iter().any(|past| past.from.is_none()) {
        stores.extend(pass.all_stores());
    }
    for store in stores.iter().filter(|store| store.id != home.store.id) {
        let earlier = Home::read(Arc::clone(store), pass.key).await?;
        let Some(left) = earlier.own_record() else { continue };
        let is_this_tenants = left.tenant_uid == record.tenant_uid
            || record.moves.iter().any(|past| past.tenant_uid == left.tenant_uid);
        match &left.state {
            // Undoing that migration puts a pointer back.
            State::Incoming { migration, .. }
                if migration::is_unfinished(pass.context, migration) =>
            {
                return Err(Setback::Stale);
            }
            State::Moved { .. } | State::Incoming { .. } if is_this_tenants => {
                account::revoke(&store.connection, &earlier.slot).await?;
                store.connection.erase_tenant(&earlier.slot).await?;
            }
            _ => {}
        }
    }
    Ok(())
}
