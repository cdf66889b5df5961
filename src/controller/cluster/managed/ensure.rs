//! Creates, updates and deletes the objects of a managed cluster. An object that is up to date causes no write.

use api::{EtcdCluster, ObjectKey, Problem, names};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde_json::json;

use super::layout::Layout;
use crate::context::Context;
use crate::ensure::{Ensurable, ensure};
use crate::output::refuse_foreign;
use crate::runtime::{Kubernetes, Object, Outcome, is_terminating};

#[derive(Clone, Copy)]
pub struct ObjectWriter<'a> {
    pub kube: &'a Kubernetes,
    pub layout: &'a Layout,
}

impl<'a> ObjectWriter<'a> {
    pub fn new(context: &'a Context, layout: &'a Layout) -> Self {
        Self { kube: &context.kube, layout }
    }

    pub fn check_ownership<K: Object>(self, found: Option<&K>) -> Result<(), Problem> {
        refuse_foreign::<EtcdCluster, K>(found.filter(|object| !self.layout.may_adopt(*object)))
    }

    /// `listed` comes from a list by label. That misses an object that lost its label, so `None` is checked by name.
    pub async fn ensure<K: Ensurable>(self, listed: Option<&K>, wanted: K) -> Outcome<K> {
        let found = match listed {
            Some(found) => Some(found.clone()),
            None => self.kube.get::<K>(&ObjectKey::of(&wanted)).await?,
        };
        self.check_ownership(found.as_ref())?;
        ensure(self.kube, found.as_ref(), wanted).await
    }

    /// Deletes the objects that the operator made for this cluster's UID, and skips the others.
    pub async fn delete_owned<K: Object>(self, found: impl IntoIterator<Item = &K>) -> Outcome<()> {
        for object in found {
            self.delete_inherited(Some(object).filter(|it| self.layout.owns(*it))).await?;
        }
        Ok(())
    }

    /// Like [`Self::delete_owned`], but also for an earlier cluster of this name.
    pub async fn delete_inherited<K: Object>(self, found: Option<&K>) -> Outcome<()> {
        let Some(object) = found.filter(|object| self.layout.may_adopt(*object)) else {
            return Ok(());
        };
        self.kube.set_finalizer(object, names::FINALIZER, false).await?;
        if is_terminating(object) { Ok(()) } else { self.kube.delete(object).await }
    }

    /// Labels a retained claim that may lack writes, since the managed status will forget its member.
    pub async fn mark_stale(self, claim: Option<&PersistentVolumeClaim>) -> Outcome<()> {
        if let Some(claim) = claim.filter(|it| !it.labels().contains_key(names::STALE_LABEL)) {
            let label = json!({"metadata": {"labels": {names::STALE_LABEL: "true"}}});
            self.kube.merge(claim, label).await?;
        }
        Ok(())
    }
}
