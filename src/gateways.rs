//! What each EtcdGateway offers to tenants. The gateway reconciler writes it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use api::{EtcdGateway, ObjectKey, Problem, Reason};
use etcd::gate::Area;
use etcd::transport::Tls;
use etcd::{Endpoint, Login, Target, Version};
use gateway::{Key, Replica, ReplicaReport};
use parking_lot::RwLock;
use pki::{Authority, Bundle, Identity};

use crate::clusters::Store;
use crate::index::Index;
use crate::runtime::{Outcome, ReconcileError, Signals, Topic, is_released};

/// Before it, a watch's progress report can overtake its events.
pub const OLDEST_ETCD: Version = Version::v3(5, 13);

/// A gateway whose keys and certificates are in place. It may still have no replica.
#[derive(PartialEq)]
pub struct OpenGateway {
    pub key: ObjectKey,
    pub endpoint: Endpoint,
    pub external_endpoints: Vec<Endpoint>,
    /// The CAs of its server certificate.
    pub trust: Bundle,
    /// Signs tenants' certificates.
    pub authority: Authority,
    pub secret: Key,
    /// By the cluster's name: the store ID that every ready replica serves it with.
    pub served: BTreeMap<String, String>,
}

struct Entry {
    uid: Option<String>,
    gateway: Result<Arc<OpenGateway>, Reason>,
    /// Apart from `gateway`, so that a rolling update does not wake every tenant.
    replicas: Replicas,
}

#[derive(Clone, Default)]
pub struct Replicas {
    /// Those that are ready, and have answered.
    pub ready: Vec<Replica>,
    /// Whether clients may be using another.
    pub has_silent_one: bool,
}

pub struct GatewayRegistry {
    signals: Arc<Signals>,
    entries: RwLock<HashMap<ObjectKey, Entry>>,
}

fn not_ready(gateway: &ObjectKey, what: &str) -> Problem {
    Reason::GatewayNotReady
        .because(format!("the EtcdGateway {gateway} {what}; its status names the fix"))
}

impl OpenGateway {
    /// Where its tenants' clients connect, and whom they trust.
    pub fn target(&self) -> Target {
        let tls = Some(Tls { trust: self.trust.clone(), identity: None });
        Target { endpoints: vec![self.endpoint.clone()], tls, login: None }
    }

    pub fn check_serves(&self, store: &Store) -> Outcome<()> {
        if self.served.get(&store.cluster.name) == Some(&store.id) {
            return Ok(());
        }
        let what = format!("does not serve the EtcdCluster {}", store.cluster);
        Err(ReconcileError::Waiting(not_ready(&self.key, &what)))
    }
}

impl GatewayRegistry {
    pub fn new(signals: Arc<Signals>) -> Self {
        Self { signals, entries: RwLock::default() }
    }

    pub fn topic(gateway: &ObjectKey) -> Topic {
        Topic::new("gateway", Some(gateway))
    }

    pub fn publish(
        &self,
        object: &EtcdGateway,
        gateway: Result<OpenGateway, Reason>,
        replicas: Replicas,
    ) {
        let (key, uid, gateway) =
            (ObjectKey::of(object), object.metadata.uid.clone(), gateway.map(Arc::new));
        let entry = Entry { uid: uid.clone(), gateway: gateway.clone(), replicas };
        let earlier = self.entries.write().insert(key.clone(), entry);
        if earlier.is_none_or(|earlier| (earlier.uid, earlier.gateway) != (uid, gateway)) {
            self.signals.notify(Self::topic(&key));
        }
    }

    pub fn withdraw(&self, gateway: &ObjectKey) {
        self.entries.write().remove(gateway);
        self.signals.notify(Self::topic(gateway));
    }

    pub fn get(&self, index: &Index, key: &ObjectKey) -> Outcome<Arc<OpenGateway>> {
        let object = index
            .gateways
            .get(key)
            .filter(|it| !is_released(&**it))
            .ok_or_else(|| not_found(key))?;
        let entries = self.entries.read();
        let entry = entries.get(key).filter(|entry| entry.uid == object.metadata.uid);
        let gateway = entry.ok_or(ReconcileError::Undecided)?.gateway.clone();
        gateway.map_err(|reason| {
            ReconcileError::Waiting(not_ready(key, &format!("is not Ready ({reason})")))
        })
    }

    fn replicas(&self, gateway: &OpenGateway) -> Replicas {
        self.entries.read().get(&gateway.key).map(|it| it.replicas.clone()).unwrap_or_default()
    }

    /// Succeeds if every replica can use these etcds now. A move that is final cannot wait for one.
    pub async fn check_reach(&self, gateway: &OpenGateway, stores: &[&Store]) -> Outcome<()> {
        let Replicas { ready, has_silent_one } = self.replicas(gateway);
        let reports =
            futures::future::join_all(Vec::from_iter(ready.iter().map(Replica::report))).await;
        for store in stores {
            let reaches = |report: &Result<ReplicaReport, String>| {
                let cluster =
                    report.as_ref().ok().and_then(|it| it.clusters.get(&store.cluster.name));
                cluster.is_some_and(|it| {
                    it.store_id == store.id
                        && it.error.is_none()
                        && !it.rolled_back.contains(&store.timeline.id)
                })
            };
            if has_silent_one || reports.is_empty() || !reports.iter().all(reaches) {
                let what = format!(
                    "does not serve the EtcdCluster {} on every replica, so the cutover waits",
                    store.cluster
                );
                return Err(ReconcileError::Waiting(not_ready(&gateway.key, &what)));
            }
        }
        Ok(())
    }

    /// Succeeds if a replica lets these credentials reach `area`.
    pub async fn try_credentials(
        &self,
        gateway: &OpenGateway,
        (identity, login): (Option<&Identity>, Option<&Login>),
        area: &Area,
    ) -> Outcome<()> {
        let mut replicas = self.replicas(gateway).ready;
        rand::seq::SliceRandom::shuffle(&mut *replicas, &mut rand::rng());
        let tls = Tls { trust: gateway.trust.clone(), identity: identity.cloned() };
        let mut failure = "it has no replica".to_owned();
        for replica in replicas.iter().take(3) {
            match Box::pin(replica.try_credentials((&gateway.endpoint, &tls), login, area)).await {
                Ok(()) => return Ok(()),
                Err(error) => failure = error,
            }
        }
        let message = format!(
            "the credentials do not work through the EtcdGateway {}: {failure}; they are tried again",
            gateway.key
        );
        Err(ReconcileError::Transient(Reason::GatewayNotReady.because(message)))
    }
}

pub fn not_found(gateway: &ObjectKey) -> ReconcileError {
    ReconcileError::Waiting(Reason::GatewayNotFound.because(format!(
        "there is no EtcdGateway {gateway}, or it is being deleted; the cluster's owner has to create it, or correct spec.gatewayRef"
    )))
}
