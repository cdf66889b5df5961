//! `kubectl etc purge`. The operator deletes the keys, and only the very ones that were shown.

use std::io::{BufRead, IsTerminal};

use anyhow::{Context, Result, bail, ensure};
use api::{EtcdCluster, LeftoverKind, names};
use kube::Api;
use kube::api::{Patch, PatchParams};
use kube::runtime::wait::await_condition;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use crate::Exit;
use crate::arguments::Purge;
use crate::output::{show, size};
use crate::session::Session;

pub async fn run(session: &Session, arguments: &Purge) -> Result<Exit> {
    let (key, tenant) = (session.key(&arguments.cluster), session.key(&arguments.tenant));
    let cluster: EtcdCluster = session.get(&key).await?;
    let leftovers = cluster.status.and_then(|it| it.leftovers).unwrap_or_default();
    let found = Vec::from_iter(leftovers.largest.iter().filter(|it| it.tenant == tenant));
    if found.is_empty() && leftovers.is_cut_short() {
        bail!(
            "{key} lists only its largest leftovers, and none of {tenant} is among them; purge larger ones first"
        );
    } else if found.is_empty() {
        bail!(
            "{key} lists no retained keys and no stale copy of {tenant}; `kubectl etc top {key}` shows what it has"
        );
    }
    let (keys, bytes) =
        found.iter().fold((0, 0), |sum, it| (sum.0 + it.usage.keys, sum.1 + it.usage.bytes));
    let what = format!("{keys} keys ({}) of {tenant} on {key}", size(bytes));
    if !arguments.yes {
        let warning = if found.iter().all(|it| it.kind == LeftoverKind::Stale) {
            "They are a stale copy."
        } else {
            "They may be the only copy."
        };
        ensure!(
            std::io::stdin().is_terminal(),
            "this would delete {what}. {warning} Confirm that with --yes"
        );
        eprint!("Delete {what}? {warning} [y/N] ");
        let answer = std::io::stdin().lock().lines().next().transpose()?.unwrap_or_default();
        ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was deleted");
    }
    let api = Api::<EtcdCluster>::namespaced(session.client.clone(), &key.namespace);
    let ask = async |token: Option<&str>| {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {names::PURGE: token}}}));
        api.patch(&key.name, &PatchParams::default(), &patch).await
    };
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    for leftover in &found {
        let outcome = |it: Option<&EtcdCluster>| {
            it?.status.as_ref()?.purge.clone().filter(|it| it.token == leftover.token)
        };
        ask(Some(&leftover.token)).await?;
        let done = await_condition(api.clone(), &key.name, |it: Option<&EtcdCluster>| {
            outcome(it).is_some()
        });
        let done = tokio::select! {
            done = tokio::time::timeout(arguments.wait.timeout, done) => done.ok(),
            _ = interrupt.recv() => None,
            _ = terminate.recv() => None,
        };
        // A request must not lie in wait, and one that was refused may be made again.
        ask(None).await?;
        let Some(done) = done else {
            eprintln!("The operator has not answered, so the request is withdrawn.");
            return Ok(Exit::TimedOut);
        };
        if let Some(refusal) = outcome(done?.as_ref()).context("the cluster is gone")?.refusal {
            eprintln!("Refused: {refusal}");
            return Ok(Exit::NotReady);
        }
    }
    show(session, &found, || format!("Deleted {what}.")).map(|()| Exit::Fine)
}
