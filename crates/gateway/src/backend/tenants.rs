//! The tenants of one etcd, as their gates describe them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use etcd::gate::Gate;
use parking_lot::RwLock;

use super::Shared;
use crate::tenant::{KnownGate, Tenant};

pub struct Tenants {
    /// The gateway, the cluster and the store that a gate has to name. One on a clone names others.
    owners: [String; 3],
    pub(super) shared: Arc<Shared>,
    index: RwLock<Index>,
}

#[derive(Default)]
struct Index {
    by_role: HashMap<String, Arc<Tenant>>,
    by_user: HashMap<String, Arc<Tenant>>,
    /// Timelines that etcd has gone back on. Their gates may hold credentials that were revoked since.
    rolled_back: BTreeSet<String>,
    /// The roles that have such a gate.
    withheld: BTreeSet<String>,
}

impl Tenants {
    pub fn new(owners: [&str; 3], shared: Arc<Shared>) -> Self {
        Self { owners: owners.map(str::to_owned), shared, index: RwLock::default() }
    }

    pub fn all(&self) -> Vec<Arc<Tenant>> {
        self.index.read().by_role.values().cloned().collect()
    }

    pub fn by_role(&self, role: &str) -> Option<Arc<Tenant>> {
        self.index.read().by_role.get(role).cloned()
    }

    pub fn by_user(&self, user: &str) -> Option<Arc<Tenant>> {
        self.index.read().by_user.get(user).cloned()
    }

    /// Whether `user` may belong to a tenant that waits for the operator after a rollback.
    pub fn may_withhold(&self, user: &str) -> bool {
        let index = self.index.read();
        let role = user.rsplit_once('_').map_or(user, |(role, _)| role);
        index.withheld.contains(user) || index.withheld.contains(role)
    }

    pub fn rolled_back(&self) -> Vec<String> {
        self.index.read().rolled_back.iter().cloned().collect()
    }

    /// The gate in a key and its value, if it is one for this backend.
    pub fn read(&self, key: &[u8], value: &[u8], revision: i64) -> Option<KnownGate> {
        let unreadable = |error: &etcd::Error| tracing::warn!(%error, "Ignoring a gate");
        let gate = Gate::decode(key, value).inspect_err(unreadable).ok()?;
        let is_ours = [&gate.area.gateway, &gate.cluster, &gate.store_id] == self.owners.each_ref();
        is_ours.then_some(KnownGate { gate, revision, seen: tokio::time::Instant::now() })
    }

    /// Whether etcd cannot have had `listed` at `revision`, when this replica knew all of its gates.
    pub fn contradicts(&self, role: &str, listed: &KnownGate, revision: i64) -> bool {
        let index = self.index.read();
        let known = index.by_role.get(role).and_then(|tenant| tenant.known_gate());
        listed.revision <= revision
            && !index.rolled_back.contains(&listed.gate.area.timeline)
            && known.is_none_or(|known| known.revision != listed.revision)
    }

    /// Stops serving the timelines of all known gates.
    pub fn mark_rolled_back(&self) {
        let timelines = self.all().into_iter().map(|it| it.keys.area.timeline.clone());
        self.index.write().rolled_back.extend(timelines);
    }

    pub fn retain(&self, is_kept: impl Fn(&str) -> bool) {
        self.index.write().withheld.retain(|role| is_kept(role));
        self.all().iter().filter(|it| !is_kept(&it.role)).for_each(|it| self.set(&it.role, None));
    }

    pub fn set(&self, role: &str, mut new: Option<KnownGate>) {
        let mut index = self.index.write();
        match new.take_if(|it| index.rolled_back.contains(&it.gate.area.timeline)) {
            Some(_) => index.withheld.insert(role.to_owned()),
            None => index.withheld.remove(role),
        };
        let source = new
            .as_ref()
            .filter(|it| it.gate.state.is_live())
            .and_then(|it| it.gate.area.source().cloned());
        let mut tenant = index.by_role.remove(role);
        for credential in tenant
            .iter()
            .filter_map(|it| it.known_gate())
            .flat_map(|it| it.gate.credentials.clone())
        {
            index.by_user.remove(&credential.user);
        }
        let is_same = |it: &Tenant| new.as_ref().is_some_and(|new| new.gate.area == it.keys.area);
        if let Some(ended) = tenant.take_if(|it| !is_same(it)) {
            ended.gate.send_replace(None);
        }
        if let Some(new) = new {
            let users = Vec::from_iter(new.gate.credentials.iter().map(|it| it.user.clone()));
            let tenant = match tenant {
                Some(tenant) => {
                    tenant.set_gate(new);
                    tenant
                }
                None => Arc::new(Tenant::new(role, new, &self.shared.clients)),
            };
            index.by_user.extend(users.into_iter().map(|user| (user, Arc::clone(&tenant))));
            index.by_role.insert(role.to_owned(), tenant);
        }
        drop(index);
        if let Some(source) = source {
            let stays = self.shared.stays_of(role);
            let left = stays.iter().filter(|(_, it)| it.keys.area.id == source.area);
            left.for_each(|(_, tenant)| tenant.mark_left(source.fence));
        }
        self.shared.changed.notify_waiters();
    }
}
