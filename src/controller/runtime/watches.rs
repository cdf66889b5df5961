//! Feeds the caches and the signals from the API server.

use std::collections::HashSet;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Resource, ResourceExt};
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::driver::Driver;
use super::signals::version_of;
use super::{Backoff, Kind, Object, Reconcile, Topic};
use crate::api::{ConditionType, ObjectKey, Reason, Status};
use crate::controller::{Context, MetadataApis};

/// Small, since the metadata of an applied Secret holds a copy of its data.
const PAGE_SIZE: u32 = 100;
const RETRY: Backoff =
    Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(5) };

pub struct Watches {
    context: Arc<Context>,
    first_lists: Vec<oneshot::Receiver<()>>,
    /// No pass may run on a cache that is only partly filled.
    all_listed: CancellationToken,
}

impl Watches {
    pub fn new(context: &Arc<Context>) -> Self {
        Self {
            context: Arc::clone(context),
            first_lists: Vec::new(),
            all_listed: CancellationToken::new(),
        }
    }

    /// Caches the objects of a kind, and runs a reconciler for each.
    pub fn reconcile<R: Reconcile>(&mut self, apis: Vec<Api<DeserializeGuard<R::Object>>>) {
        for api in apis {
            let (context, start) = (Arc::clone(&self.context), self.all_listed.clone());
            let namespace = api.namespace().map(str::to_owned);
            let mut unlisted: HashSet<ObjectKey> = HashSet::new();
            self.watch(api, Config::default(), move |event| match event {
                Event::Init => {
                    let in_scope = |object: &R::Object| {
                        namespace.is_none() || object.meta().namespace == namespace
                    };
                    let known = R::Object::cache(&context).select(in_scope);
                    unlisted = known.iter().map(|object| ObjectKey::of(&**object)).collect();
                }
                Event::InitApply(object) => {
                    let key = ObjectKey::of(&object);
                    unlisted.remove(&key);
                    update::<R>(&context, &start, key, readable(&context, object), true);
                }
                Event::InitDone => {
                    std::mem::take(&mut unlisted)
                        .into_iter()
                        .for_each(|key| update::<R>(&context, &start, key, None, true));
                }
                Event::Apply(object) => update::<R>(
                    &context,
                    &start,
                    ObjectKey::of(&object),
                    readable(&context, object),
                    false,
                ),
                Event::Delete(object) => {
                    update::<R>(&context, &start, ObjectKey::of(&object), None, false)
                }
            });
        }
    }

    /// Tells whoever has read an object of this kind when it changes. Nothing is cached.
    pub fn announce<K: Object>(&mut self, apis: MetadataApis<K>) {
        for api in apis {
            let signals = Arc::clone(&self.context.signals);
            self.watch(api, Config::default(), move |event| match event {
                Event::Apply(object) | Event::Delete(object) => {
                    signals
                        .announce(Topic::object::<K>(&ObjectKey::of(&object)), version_of(&object));
                }
                Event::InitDone => signals.ring_all(),
                Event::Init | Event::InitApply(_) => {}
            });
        }
    }

    /// Rings [`Topic::labelled`] when an object with `label` changes. Nothing is cached.
    pub fn announce_labelled<K: Object>(&mut self, apis: MetadataApis<K>, label: &'static str) {
        for api in apis {
            let signals = Arc::clone(&self.context.signals);
            self.watch(api, Config::default().labels(label), move |event| match event {
                Event::Apply(object) | Event::Delete(object) | Event::InitApply(object) => {
                    let value = object.labels().get(label).cloned().unwrap_or_default();
                    signals.ring(Topic::labelled(label, &ObjectKey::of(&object).sibling(value)));
                }
                Event::Init | Event::InitDone => {}
            });
        }
    }

    /// Hands every event to `handle`, for ever. Passes wait for its first list.
    pub fn watch<K>(
        &mut self,
        api: Api<K>,
        config: Config,
        mut handle: impl FnMut(Event<K>) + Send + 'static,
    ) where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let (listed, first_list) = oneshot::channel();
        self.first_lists.push(first_list);
        tokio::spawn(async move {
            let mut listed = Some(listed);
            let mut events = watcher(api, config.page_size(PAGE_SIZE)).boxed();
            let mut failures: u32 = 0;
            while let Some(event) = events.next().await {
                match event {
                    Ok(event) => {
                        let ends_list = matches!(event, Event::InitDone);
                        if !matches!(event, Event::Init) {
                            failures = 0;
                        }
                        handle(event);
                        drop(listed.take_if(|_| ends_list));
                    }
                    Err(error) => {
                        tracing::warn!(kind = %K::kind(&()), %error, "A watch failed; retrying");
                        tokio::time::sleep(RETRY.after(failures)).await;
                        failures = failures.saturating_add(1);
                    }
                }
            }
        });
    }

    /// Waits for every first list, then lets the passes begin.
    pub async fn listed(self) {
        futures::future::join_all(self.first_lists).await;
        self.all_listed.cancel();
    }
}

fn update<R: Reconcile>(
    context: &Arc<Context>,
    start: &CancellationToken,
    key: ObjectKey,
    object: Option<R::Object>,
    is_relist: bool,
) {
    let Some(change) = R::Object::cache(context).observe(&key, object, is_relist) else {
        return;
    };
    R::Object::changed(context, change.old.as_deref(), change.new.as_deref());
    if let Some(waker) = change.unattended {
        let (driver, start) = (Driver::<R>::new(Arc::clone(context), key, waker), start.clone());
        tokio::spawn(async move {
            start.cancelled().await;
            driver.run().await;
        });
    }
}

/// An object that this version cannot read is told so, and is otherwise left alone.
fn readable<K: Kind>(context: &Arc<Context>, guarded: DeserializeGuard<K>) -> Option<K> {
    let name = guarded.name_any();
    let invalid = match guarded.0 {
        Ok(object) => return Some(object),
        Err(invalid) => invalid,
    };
    tracing::warn!(
        kind = K::NAME,
        namespace = invalid.metadata.namespace,
        name,
        error = invalid.error,
        "Cannot read an object"
    );
    tokio::spawn(report_unreadable::<K>(Arc::clone(context), invalid.metadata, invalid.error));
    None
}

async fn report_unreadable<K: Kind>(
    context: Arc<Context>,
    metadata: ObjectMeta,
    error: String,
) -> Option<()> {
    #[derive(serde::Deserialize)]
    struct StatusOnly<S> {
        status: Option<S>,
    }
    let key =
        ObjectKey::new(metadata.namespace.clone().unwrap_or_default(), metadata.name.clone()?);
    // A status that cannot be read either is not overwritten: it may hold what a later version needs.
    let stored = context
        .kube
        .get_as::<K, StatusOnly<K::Status>>(&key)
        .await
        .ok()??
        .status
        .unwrap_or_default();
    let problem = Reason::InvalidSpec
        .because(format!("the spec cannot be read: {error}; correct it, or upgrade the operator"));
    let mut status = stored.clone();
    status.conditions_mut().set(ConditionType::Ready, (&problem).into(), metadata.generation);
    status.observe(metadata.generation);
    if status != stored {
        context.kube.write_status::<K, IgnoredAny>(&metadata, &status).await.ok()?;
    }
    Some(())
}
