//! Calls to the API server. Each call has a deadline, and each write has a precondition.

use std::fmt::Debug;
use std::time::Duration;

use api::{Conditions, EtcdMember, ObjectKey, Reason, names};
use jiff::Timestamp;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ListMeta, MicroTime, ObjectMeta};
use kube::api::{
    DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions,
};
use kube::core::{PartialObjectMeta, Request, request};
use kube::{Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::json;
use tokio::sync::Semaphore;

use super::parsed::prune;
use super::{Outcome, Parsed, ReconcileError, is_terminating};

const DEADLINE: Duration = Duration::from_secs(30);
/// Each call in flight takes a connection.
const CONCURRENT_CALLS: usize = 32;
const EVENT_MESSAGE_LIMIT: usize = 1024;
const EVENT_INSTANCE_LIMIT: usize = 128;
/// Lists are bounded: an object can take 1.5 MiB, and any user of a namespace can label one as ours.
const PAGE_SIZE: u32 = 32;
const LIST_BYTES: usize = 32 << 20;

pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static
{
}
impl<K> Object for K
where
    K: Resource<DynamicType = ()> + Serialize + DeserializeOwned,
    K: Clone + Debug + Send + Sync + 'static,
{
}

/// A Kubernetes Event that is sent, and logged, when the reconcile ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PendingEvent {
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl PendingEvent {
    pub fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self { warning: false, reason, message: message.into() }
    }

    pub fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self { warning: true, reason, message: message.into() }
    }
}

pub struct Kubernetes {
    client: Client,
    instance: String,
    calls: Semaphore,
}

type BuiltRequest = Result<http::Request<Vec<u8>>, request::Error>;

impl Kubernetes {
    pub fn new(client: Client, instance: String) -> Self {
        let instance = names::derived(&instance, "", EVENT_INSTANCE_LIMIT);
        Self { client, instance, calls: Semaphore::new(CONCURRENT_CALLS) }
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Waits until the calls that are queued now have been sent, and one more could be.
    pub async fn api_capacity(&self) {
        drop(self.calls.acquire().await);
    }

    pub async fn get<K: Object>(&self, key: &ObjectKey) -> Outcome<Option<K>> {
        self.call::<K, _>("read", key, path::<K>(key).get(&key.name, &GetParams::default())).await
    }

    pub async fn get_metadata<K: Object>(&self, key: &ObjectKey) -> Outcome<Option<ObjectMeta>> {
        let request = path::<K>(key).get_metadata(&key.name, &GetParams::default());
        let partial = self.call::<K, PartialObjectMeta>("read", key, request).await?;
        Ok(partial.map(|partial| partial.metadata))
    }

    /// Lists the objects in `namespace` that match the label `selector`, from the API server.
    pub async fn list<K: Object>(&self, namespace: &str, selector: &str) -> Outcome<Vec<K>> {
        #[derive(serde::Deserialize)]
        struct List<K> {
            metadata: ListMeta,
            #[serde(bound = "K: DeserializeOwned")]
            items: Vec<Parsed<K>>,
        }
        let key = ObjectKey::new(namespace, "*");
        let mut params = ListParams::default().labels(selector).limit(PAGE_SIZE);
        let (mut objects, mut bytes) = (Vec::new(), 0);
        loop {
            let reply = self.send::<K>("list", &key, path::<K>(&key).list(&params)).await?;
            let text = reply.ok_or(ReconcileError::Stale)?;
            bytes += text.len();
            if bytes > LIST_BYTES {
                let cause = format!(
                    "those with {selector} take over {} MiB; take the label off any that the operator did not make",
                    LIST_BYTES >> 20
                );
                return Err(failed::<K>("list", &key, &cause));
            }
            let page: List<K> = serde_json::from_str(&text)
                .map_err(|_| failed::<K>("list", &key, "the reply is unreadable"))?;
            for item in page.items {
                objects.push(readable::<K, K>("read", &ObjectKey::of(&item), item)?);
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(objects);
            }
        }
    }

    /// Sends a merge patch. Its precondition is the UID, not the resource version.
    pub async fn merge<K: Object>(&self, object: &K, mut changes: serde_json::Value) -> Outcome<K> {
        changes["metadata"]["uid"] = json!(object.uid());
        let key = ObjectKey::of(object);
        let request = path::<K>(&key).patch(&key.name, &patch_params(), &Patch::Merge(changes));
        self.call::<K, _>("update", &key, request).await?.ok_or(ReconcileError::Stale)
    }

    pub async fn create<K: Object>(&self, object: &K) -> Outcome<K> {
        let key = ObjectKey::of(object);
        let request = body(object).and_then(|body| path::<K>(&key).create(&post_params(), body));
        self.call::<K, _>("create", &key, request).await?.ok_or(ReconcileError::Stale)
    }

    /// Fails as stale if the object has changed since it was read.
    pub async fn replace<K: Object>(&self, object: &K) -> Outcome<K> {
        let key = ObjectKey::of(object);
        let request =
            body(object).and_then(|body| path::<K>(&key).replace(&key.name, &post_params(), body));
        self.call::<K, _>("update", &key, request).await?.ok_or(ReconcileError::Stale)
    }

    /// Creates `fresh`. `found` is an object of that name that cannot be updated, and is deleted first.
    pub async fn create_anew<K: Object>(&self, found: Option<&K>, fresh: &K) -> Outcome<K> {
        if let Some(found) = found {
            if is_terminating(found) {
                let (kind, name) = (K::kind(&()), found.name_any());
                let message = format!(
                    "the {kind} {name} has to be replaced, and a finalizer holds it; remove that"
                );
                return Err(Reason::OutputConflict.because(message).into());
            }
            self.delete(found).await?;
        }
        self.create(fresh).await
    }

    /// Deletes by UID, so that a newer object of the same name is safe.
    pub async fn delete<K: Object>(&self, object: &K) -> Outcome<()> {
        self.delete_with(object, DeleteParams::background()).await
    }

    /// Deletes a pod without waiting for its node to confirm that it has stopped.
    pub async fn delete_now<K: Object>(&self, object: &K) -> Outcome<()> {
        self.delete_with(object, DeleteParams::background().grace_period(0)).await
    }

    async fn delete_with<K: Object>(&self, object: &K, params: DeleteParams) -> Outcome<()> {
        let key = ObjectKey::of(object);
        let params =
            params.preconditions(Preconditions { uid: object.uid(), resource_version: None });
        let request = path::<K>(&key).delete(&key.name, &params);
        self.call::<K, IgnoredAny>("delete", &key, request).await.map(drop)
    }

    /// Adds or removes one finalizer. Returns the object if that changed it.
    pub async fn set_finalizer<K: Object>(
        &self,
        object: &K,
        finalizer: &str,
        wanted: bool,
    ) -> Outcome<Option<K>> {
        self.set_finalizer_as(object, finalizer, wanted).await
    }

    pub(super) async fn set_finalizer_as<K: Object, T: DeserializeOwned>(
        &self,
        object: &K,
        finalizer: &str,
        wanted: bool,
    ) -> Outcome<Option<T>> {
        if object.finalizers().iter().any(|name| name == finalizer) == wanted {
            return Ok(None);
        }
        let others =
            object.finalizers().iter().map(String::as_str).filter(|name| *name != finalizer);
        let finalizers: Vec<&str> = others.chain(wanted.then_some(finalizer)).collect();
        self.patch_metadata(object, json!({"finalizers": finalizers})).await.map(Some)
    }

    /// Fails as stale if the object has changed since it was read.
    pub(super) async fn patch_metadata<K: Object, T: DeserializeOwned>(
        &self,
        object: &K,
        mut metadata: serde_json::Value,
    ) -> Outcome<T> {
        metadata["resourceVersion"] = json!(object.resource_version());
        let (key, patch) = (ObjectKey::of(object), Patch::Merge(json!({"metadata": metadata})));
        let request = path::<K>(&key).patch(&key.name, &patch_params(), &patch);
        self.call::<K, _>("update", &key, request).await?.ok_or(ReconcileError::Stale)
    }

    /// Replaces the whole status, unless the object has changed since `metadata` was read.
    pub async fn write_status<K: Object, T: DeserializeOwned>(
        &self,
        metadata: &ObjectMeta,
        status: &(impl Serialize + Sync),
    ) -> Outcome<T> {
        let key = key_of(metadata);
        let operations = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": metadata.resource_version},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let operations = serde_json::from_value(operations).map_err(request::Error::SerializeBody);
        let request = operations.and_then(|it| patch_status::<K>(&key, Patch::Json(it)));
        self.call::<K, _>("write the status of", &key, request).await?.ok_or(ReconcileError::Stale)
    }

    /// Replaces the conditions and no other part of the status, under the same precondition.
    pub(super) async fn write_conditions<K: Object>(
        &self,
        metadata: &ObjectMeta,
        conditions: &Conditions,
    ) -> Outcome<Parsed<K>> {
        let key = key_of(metadata);
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": metadata.resource_version},
            "status": {"conditions": conditions, "observedGeneration": metadata.generation},
        }));
        let request = patch_status::<K>(&key, patch);
        self.call::<K, _>("write the status of", &key, request).await?.ok_or(ReconcileError::Stale)
    }

    /// Logs `event`, and sends it once.
    ///
    /// kube's `Recorder` would fold Events with the same reason into one, and drop the later messages.
    pub async fn record<K: Object>(&self, object: &K, event: PendingEvent) {
        let PendingEvent { warning, reason, mut message } = event;
        let (kind, key) = (K::kind(&()), ObjectKey::of(object));
        if warning {
            tracing::warn!(%kind, object = %key, reason, "{message}");
        } else {
            tracing::info!(%kind, object = %key, reason, "{message}");
        }
        message.truncate(message.floor_char_boundary(EVENT_MESSAGE_LIMIT));
        let now = Timestamp::now();
        let suffix = format!(".{:x}", now.as_nanosecond());
        let event = Event {
            metadata: ObjectMeta {
                name: Some(names::derived(&key.name, &suffix, names::OBJECT_NAME_LIMIT)),
                namespace: object.namespace().or_else(|| Some("default".to_owned())),
                ..ObjectMeta::default()
            },
            regarding: Some(object.object_ref(&())),
            event_time: Some(MicroTime(now)),
            type_: Some(if warning { "Warning" } else { "Normal" }.to_owned()),
            action: Some("Reconcile".to_owned()),
            reason: Some(reason.to_owned()),
            note: Some(message),
            reporting_controller: Some(names::OPERATOR.to_owned()),
            reporting_instance: Some(self.instance.clone()),
            ..Event::default()
        };
        if let Err(error) = self.create(&event).await {
            tracing::debug!(?error, "An Event was not sent");
        }
    }

    /// Returns `None` if the object is not found.
    async fn call<K: Object, T: DeserializeOwned>(
        &self,
        verb: &str,
        key: &ObjectKey,
        request: BuiltRequest,
    ) -> Outcome<Option<T>> {
        let reply = self.send::<K>(verb, key, request).await?;
        // Parsed here, since both kube and serde would quote a Secret that they cannot read.
        reply.map(|text| readable::<K, T>(verb, key, Parsed::from_json(&text))).transpose()
    }

    async fn send<K: Object>(
        &self,
        verb: &str,
        key: &ObjectKey,
        request: BuiltRequest,
    ) -> Outcome<Option<String>> {
        let failed = |cause: &str| failed::<K>(verb, key, cause);
        let request = request.map_err(|error| failed(&error.to_string()))?;
        let _permit = self.calls.acquire().await;
        match tokio::time::timeout(DEADLINE, Box::pin(self.client.request_text(request))).await {
            Ok(Ok(text)) => Ok(Some(text)),
            Ok(Err(kube::Error::Api(status))) => match status.code {
                404 => Ok(None),
                409 => Err(ReconcileError::Stale),
                _ => Err(failed(&status.message)),
            },
            Ok(Err(error)) => Err(failed(&error.to_string())),
            Err(_) => Err(failed("the API server does not answer")),
        }
    }
}

fn failed<K: Object>(verb: &str, key: &ObjectKey, cause: &str) -> ReconcileError {
    let message = format!("cannot {verb} {} {key}: {cause}", K::kind(&()));
    ReconcileError::Transient(Reason::KubernetesError.because(message))
}

/// Fails for an object that cannot be parsed, so that no caller takes it for deleted.
fn readable<K: Object, T: DeserializeOwned>(
    verb: &str,
    key: &ObjectKey,
    parsed: Parsed<T>,
) -> Outcome<T> {
    parsed.object.or_else(|unreadable| {
        let cause = format!("{}; correct it", unreadable.error);
        // Only the operator writes an EtcdMember, so a bad field is drift like any other.
        let pruned = (K::kind(&()) == EtcdMember::kind(&())).then(|| {
            tracing::warn!(kind = %K::kind(&()), object = %key, "{}; ignoring it", unreadable.error);
            prune(unreadable.json, &json!({"spec": {"template": {"pod": {}}}}))
        });
        pruned.flatten().ok_or_else(|| failed::<K>(verb, key, &cause))
    })
}

fn key_of(metadata: &ObjectMeta) -> ObjectKey {
    let part = |part: &Option<String>| part.clone().unwrap_or_default();
    ObjectKey::new(part(&metadata.namespace), part(&metadata.name))
}

fn path<K: Object>(key: &ObjectKey) -> Request {
    let namespace = Some(key.namespace.as_str()).filter(|namespace| !namespace.is_empty());
    Request::new(K::url_path(&(), namespace))
}

fn patch_status<K: Object>(key: &ObjectKey, patch: Patch<serde_json::Value>) -> BuiltRequest {
    path::<K>(key).patch_subresource("status", &key.name, &patch_params(), &patch)
}

fn body(object: &impl Serialize) -> Result<Vec<u8>, request::Error> {
    serde_json::to_vec(object).map_err(request::Error::SerializeBody)
}

fn post_params() -> PostParams {
    PostParams { field_manager: Some(names::OPERATOR.to_owned()), dry_run: false }
}

fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(names::OPERATOR.to_owned()), ..PatchParams::default() }
}
