//! Shows an object's progress until it is Ready, or needs a person.

use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use api::{ConditionType, Status};
use futures::StreamExt;
use indicatif::ProgressBar;
use kube::core::object::HasStatus;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::watch_object;
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Exit;
use crate::arguments::Wait;
use crate::output::{plain, show};
use crate::session::Session;

pub trait Work:
    Resource<DynamicType = ()>
    + HasStatus<Status: Status>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
    + Send
    + 'static
{
    /// The counts that its message lacks, in a few words.
    fn progress(_: &Self::Status) -> Option<String> {
        None
    }

    /// Why there is no point in waiting any longer, although it is neither Ready nor stalled.
    fn pause(&self) -> Option<Exit>;
}

pub async fn follow<K: Work>(
    session: &Session,
    api: Api<K>,
    mut object: K,
    wait: &Wait,
) -> Result<Exit> {
    let (title, generation) =
        (format!("{} {}", K::kind(&()), object.name_any()), object.meta().generation);
    let line = |object: &K| {
        let ready = object.status().and_then(|it| it.conditions().get(ConditionType::Ready));
        let told = object.status().zip(ready).map(|(status, ready)| {
            let counts = K::progress(status).map(|it| format!(" ({it})")).unwrap_or_default();
            format!("{}: {}{counts}", ready.reason, ready.message)
        });
        plain(&format!("{title}: {}", told.as_deref().unwrap_or("waiting for the operator")))
    };
    let spinner = ProgressBar::new_spinner().with_message(line(&object));
    spinner.enable_steady_tick(Duration::from_millis(120));
    let watch = async {
        let mut versions = pin!(watch_object(api, &object.name_any()).default_backoff());
        while let Some(version) = versions.next().await {
            // The watch starts again by itself.
            let Ok(version) = version
                .inspect_err(|error| spinner.set_message(plain(&format!("{title}: {error}"))))
            else {
                continue;
            };
            object = version.with_context(|| format!("the {title} was deleted"))?;
            spinner.set_message(line(&object));
            let Some(conditions) = object.status().map(Status::conditions) else { continue };
            match conditions
                .get(ConditionType::Ready)
                .filter(|it| it.observed_generation >= generation)
            {
                None => {}
                Some(ready) if ready.status == "True" => break,
                Some(_) if conditions.get(ConditionType::Stalled).is_some() => {
                    return Ok(Exit::NotReady);
                }
                Some(_) => {
                    if let Some(exit) = object.pause() {
                        return Ok(exit);
                    }
                }
            }
        }
        anyhow::Ok(Exit::Fine)
    };
    let exit = tokio::time::timeout(wait.timeout, watch).await.unwrap_or(Ok(Exit::TimedOut));
    spinner.finish_and_clear();
    let exit = exit?;
    show(session, &object, || line(&object)).map(|()| exit)
}
