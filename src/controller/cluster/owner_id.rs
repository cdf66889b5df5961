//! The ID under which this Kubernetes cluster owns its tenants in etcd.

use api::{ObjectKey, Problem};
use k8s_openapi::api::core::v1::Namespace;

use crate::context::ClusterScope;
use crate::runtime::{Outcome, ReconcileError};

/// `spec.ownerId`, or by default the UID of the namespace kube-system.
pub async fn owner_id(scope: &ClusterScope<'_>) -> Outcome<String> {
    if let Some(chosen) = &scope.object.spec.owner_id {
        return Ok(chosen.clone());
    }
    let read = async || {
        let key = ObjectKey::new("", "kube-system");
        match scope.context.kube.get_metadata::<Namespace>(&key).await {
            Ok(found) => found.and_then(|metadata| metadata.uid).ok_or_else(|| {
                let fault = "there is no kube-system namespace to take a default from; set it";
                Problem::invalid_field("spec.ownerId", fault).into()
            }),
            Err(ReconcileError::Transient(problem)) => {
                let message = format!("{}; allow that, or set spec.ownerId", problem.message);
                Err(ReconcileError::Transient(problem.reason.because(message)))
            }
            Err(other) => Err(other),
        }
    };
    scope.context.default_owner_id.get_or_try_init(read).await.cloned()
}
