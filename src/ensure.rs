//! Brings a Kubernetes object in line with the one that is wanted. One that is up to date causes no write.

use api::{EtcdMember, names};
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Secret, Service};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::ResourceExt;

use crate::output::Output;
use crate::runtime::{Kubernetes, Object, Outcome, is_terminating};

/// `<digest>/<generation>`: the spec that the operator last wrote, and the generation that resulted.
const APPLIED: &str = "etcdetcetc.io/applied";

pub trait Ensurable: Object + PartialEq {
    /// Copies the fields that the operator owns from `wanted`. Returns false if the object has to be recreated.
    fn update_from(&mut self, wanted: &Self) -> bool;

    /// A digest for a spec that cannot be compared directly, since the API server and webhooks rewrite it.
    fn digest(&self) -> Option<String> {
        None
    }
}

impl Ensurable for Secret {
    fn update_from(&mut self, wanted: &Self) -> bool {
        // An immutable Secret is not recreated, since it may hold the only copy of a CA.
        self.data.clone_from(&wanted.data);
        true
    }
}

impl Ensurable for ConfigMap {
    fn update_from(&mut self, wanted: &Self) -> bool {
        self.fill(wanted)
    }
}

impl Ensurable for PersistentVolumeClaim {
    fn update_from(&mut self, _: &Self) -> bool {
        true
    }
}

impl Ensurable for EtcdMember {
    fn update_from(&mut self, wanted: &Self) -> bool {
        self.spec.clone_from(&wanted.spec);
        if !is_terminating(self) && !self.finalizers().iter().any(|it| it == names::FINALIZER) {
            self.finalizers_mut().push(names::FINALIZER.to_owned());
        }
        true
    }
}

impl Ensurable for Service {
    fn update_from(&mut self, wanted: &Self) -> bool {
        let (spec, wanted) =
            (self.spec.get_or_insert_default(), wanted.spec.clone().unwrap_or_default());
        let is_headless = |address: &Option<String>| address.as_deref() == Some("None");
        spec.selector = wanted.selector;
        let kind = wanted.type_.unwrap_or_else(|| "ClusterIP".to_owned());
        // The API server has chosen the node ports, and clients outside know them.
        let held = spec.ports.take().filter(|_| kind != "ClusterIP").unwrap_or_default();
        spec.ports = wanted.ports;
        for port in spec.ports.iter_mut().flatten() {
            port.node_port =
                held.iter().find(|it| it.name == port.name).and_then(|it| it.node_port);
        }
        spec.publish_not_ready_addresses = wanted.publish_not_ready_addresses;
        spec.type_ = Some(kind);
        is_headless(&spec.cluster_ip) == is_headless(&wanted.cluster_ip)
    }
}

impl Ensurable for PodDisruptionBudget {
    fn update_from(&mut self, wanted: &Self) -> bool {
        self.spec.clone_from(&wanted.spec);
        true
    }
}

impl Ensurable for StatefulSet {
    fn update_from(&mut self, wanted: &Self) -> bool {
        self.spec.clone_from(&wanted.spec);
        true
    }

    fn digest(&self) -> Option<String> {
        Some(names::fingerprint(&self.spec))
    }
}

impl Ensurable for Deployment {
    fn update_from(&mut self, wanted: &Self) -> bool {
        // Removing what `kubectl rollout restart` has added would restart the pods once more.
        const RESTARTED: &str = "kubectl.kubernetes.io/restartedAt";
        let restarted = self
            .spec
            .take()
            .and_then(|it| it.template.metadata?.annotations?.remove_entry(RESTARTED));
        self.spec.clone_from(&wanted.spec);
        if let Some(metadata) = self.spec.as_mut().and_then(|it| it.template.metadata.as_mut()) {
            metadata.annotations.get_or_insert_default().extend(restarted);
        }
        true
    }

    fn digest(&self) -> Option<String> {
        Some(names::fingerprint(&self.spec))
    }
}

/// `found` is the object of that name, which the caller has checked to be its own.
pub async fn ensure<K: Ensurable>(kube: &Kubernetes, found: Option<&K>, wanted: K) -> Outcome<K> {
    let digest = wanted.digest();
    let stamp = |object: &mut K, generation: i64| {
        let mark = digest.as_ref().map(|digest| format!("{digest}/{generation}"));
        object.annotations_mut().extend(mark.map(|mark| (APPLIED.to_owned(), mark)));
    };
    if let Some(found) = found {
        let generation = found.meta().generation.unwrap_or_default();
        let mut updated = found.clone();
        updated.labels_mut().extend(wanted.labels().clone());
        updated.annotations_mut().extend(wanted.annotations().clone());
        stamp(&mut updated, generation);
        let is_applied = digest.is_some()
            && updated.annotations().get(APPLIED) == found.annotations().get(APPLIED);
        if is_applied || updated.update_from(&wanted) {
            stamp(&mut updated, generation + i64::from(!is_applied));
            if updated == *found {
                return Ok(updated);
            }
            let mut written = kube.replace(&updated).await?;
            if digest.is_some() && !is_applied && written.meta().generation == Some(generation) {
                // The write did not change the spec, so the annotation names a generation too high.
                stamp(&mut written, generation);
                return kube.replace(&written).await;
            }
            return Ok(written);
        }
    }
    let mut fresh = wanted;
    stamp(&mut fresh, 1);
    kube.create_anew(found, &fresh).await
}
