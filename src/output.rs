//! The Secrets and ConfigMaps that the operator publishes.
//!
//! The operator owns their data. Of their labels and annotations it owns only its own, so other tools may add more.

use std::collections::BTreeMap;

use api::{ExtraMetadata, Problem, Reason, names};
use etcd::Target;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Serialize};

use crate::runtime::{Kind, Object, Outcome, Scope};
use crate::secret::CA_CERT;

/// Marks the owner even after a backup tool or an orphaning deletion has removed the owner reference.
const OWNER: &str = "etcdetcetc.io/owner";
const COPIED: &str = "etcdetcetc.io/copied";

pub trait Output: Object + Default + PartialEq {
    /// Copies the data of `wanted`. Returns false if the object has to be recreated to hold it.
    fn fill(&mut self, wanted: &Self) -> bool;
}

impl Output for Secret {
    fn fill(&mut self, wanted: &Self) -> bool {
        let possible = self.type_ == wanted.type_
            && (self.immutable != Some(true) || self.data == wanted.data);
        self.data.clone_from(&wanted.data);
        possible
    }
}

impl Output for ConfigMap {
    fn fill(&mut self, wanted: &Self) -> bool {
        let possible = self.immutable != Some(true)
            || (self.data == wanted.data && self.binary_data.is_none());
        self.data.clone_from(&wanted.data);
        self.binary_data = None;
        possible
    }
}

/// The label and annotation keys last copied from the owner's spec, so that they can be removed later.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Copied {
    labels: Vec<String>,
    annotations: Vec<String>,
}

pub fn secret<'a>(kind: &str, data: impl IntoIterator<Item = (&'a str, Vec<u8>)>) -> Secret {
    let data = data.into_iter().map(|(key, value)| (key.to_owned(), ByteString(value)));
    Secret { type_: Some(kind.to_owned()), data: Some(data.collect()), ..Secret::default() }
}

/// A ConfigMap with the endpoints and the CA of `target`, and the entries of `more`.
pub fn connection_config_map<'a>(
    target: &Target,
    more: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> ConfigMap {
    let endpoints: Vec<String> = target.endpoints.iter().map(ToString::to_string).collect();
    let mut data = BTreeMap::from([("endpoints".to_owned(), endpoints.join(","))]);
    data.extend(target.tls.as_ref().map(|tls| (CA_CERT.to_owned(), tls.trust.to_pem())));
    data.extend(more.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())));
    ConfigMap { data: Some(data), ..ConfigMap::default() }
}

fn owner_mark<K: Kind>(owner: &K) -> String {
    format!("{}/{}", K::NAME, owner.name_any())
}

/// The annotation that marks an object as `owner`'s, with or without an owner reference.
pub fn owner_annotation<K: Kind>(owner: &K) -> (String, String) {
    (OWNER.to_owned(), owner_mark(owner))
}

fn refers_to<K: Kind>(reference: &OwnerReference, owner: &K) -> bool {
    reference.kind == K::NAME
        && reference.api_version == K::api_version(&())
        && reference.name == owner.name_any()
}

/// Compares names and not UIDs, so that a recreated owner adopts what its predecessor left.
pub fn belongs_to<K: Kind>(output: &impl Resource, owner: &K) -> bool {
    match output.owner_references().iter().find(|reference| reference.controller == Some(true)) {
        Some(controller) => refers_to(controller, owner),
        None => output.annotations().get(OWNER) == Some(&owner_mark(owner)),
    }
}

pub fn check_ownership<K: Kind, O: Object>(found: Option<&O>, owner: &K) -> Result<(), Problem> {
    refuse_foreign::<K, O>(found.filter(|output| !belongs_to(*output, owner)))
}

/// Fails if a `foreign` object has a name that a `K` needs.
pub fn refuse_foreign<K: Kind, O: Object>(foreign: Option<&O>) -> Result<(), Problem> {
    let Some(foreign) = foreign else { return Ok(()) };
    let (kind, name, owner) = (O::kind(&()), foreign.name_any(), K::NAME);
    Err(Reason::OutputConflict.because(format!(
        "the {kind} {name} was not made for this {owner}, and is left alone; delete it, or choose another name"
    )))
}

/// Sets the owner reference, and the labels and annotations of `wanted` and `extra`.
fn mark<K: Kind, O: Output>(output: &mut O, wanted: &O, owner: &K, extra: &ExtraMetadata) {
    let earlier = output.annotations_mut().remove(COPIED);
    let earlier: Copied =
        earlier.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
    let copied = Copied {
        labels: extra.labels.keys().cloned().collect(),
        annotations: extra.annotations.keys().cloned().collect(),
    };

    let labels = output.labels_mut();
    labels.retain(|key, _| !earlier.labels.contains(key));
    labels.insert(names::MANAGED_BY_LABEL.to_owned(), names::OPERATOR.to_owned());
    labels.extend(extra.labels.clone().into_iter().chain(wanted.labels().clone()));

    let annotations = output.annotations_mut();
    annotations
        .retain(|key, _| !earlier.annotations.contains(key) && !key.starts_with("etcdetcetc.io/"));
    annotations.extend(extra.annotations.clone().into_iter().chain(wanted.annotations().clone()));
    annotations.insert(OWNER.to_owned(), owner_mark(owner));
    if copied != Copied::default() {
        annotations
            .extend(serde_json::to_string(&copied).ok().map(|text| (COPIED.to_owned(), text)));
    }

    let reference = owner.owner_ref(&()).map(|it| OwnerReference { controller: Some(true), ..it });
    let references = output.owner_references_mut();
    if !references.iter().any(|present| Some(present) == reference.as_ref()) {
        references.retain(|present| !refers_to(present, owner));
        references.extend(reference);
    }
}

impl<K: Kind> Scope<'_, K> {
    /// Creates or updates the object `name` to match `wanted`. `found` is what this reconcile read there.
    pub async fn publish<O: Output>(
        &mut self,
        name: &str,
        found: Option<&O>,
        wanted: &O,
        extra: &ExtraMetadata,
    ) -> Outcome<()> {
        check_ownership(found, &*self.object)?;
        let kube = &self.context.kube;
        if let Some(found) = found {
            let mut updated = found.clone();
            if updated.fill(wanted) {
                mark(&mut updated, wanted, &*self.object, extra);
                if updated != *found {
                    let written = kube.replace(&updated).await?;
                    self.saw(&written);
                }
                return Ok(());
            }
        }
        let mut fresh = wanted.clone();
        fresh.meta_mut().name = Some(name.to_owned());
        fresh.meta_mut().namespace = Some(self.key.namespace.clone());
        mark(&mut fresh, wanted, &*self.object, extra);
        let written = kube.create_anew(found, &fresh).await?;
        self.saw(&written);
        Ok(())
    }
}
