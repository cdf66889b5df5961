//! The crash sweep: runs a story once cleanly, then once for each write, with a fault at that write.

use futures::{StreamExt, TryStreamExt, stream};
use testbed::Fault;

use super::*;

/// Runs wait for much of their time, so several share the cores: this many over all sweeps.
const CONCURRENT_RUNS: usize = 8;
static RUNNING: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(CONCURRENT_RUNS);

/// With no write for this long, a step is over.
const LULL: Duration = Duration::from_millis(700);
/// The others are compared with the clean run, so a stall must not end one of its steps early.
const CLEAN_LULL: Duration = Duration::from_secs(3);

/// One telling of a story, on an etcd and an operator of its own.
pub struct Run<'a> {
    pub scene: Scene,
    pub etcd: Etcd,
    pub wiretap: Wiretap,
    /// The fault, the number of the write in each step that it strikes, and the clean run's steps.
    trial: Option<(Fault, usize, &'a [Step])>,
    steps: std::cell::RefCell<Vec<Step>>,
}

#[derive(Debug)]
struct Step {
    name: &'static str,
    writes: Vec<String>,
    struck: bool,
    end_state: String,
}

/// Checks that each [`Run::step`] of `story` ends in the clean run's state, wherever `fault` strikes.
pub async fn sweep(
    fault: Fault,
    etcd: testbed::etcd::Builder,
    story: impl AsyncFn(&Run) -> Result<()>,
) -> Result<()> {
    let tell = async |trial| {
        let _running = RUNNING.acquire().await?;
        let etcd = etcd.clone().start().await?;
        let wiretap = Wiretap::before(&etcd).await?;
        let scene = Scene::on(shared_plane().await?, Namespaces::without_neighbour(), |operator| {
            operator.through(&wiretap.api_server).without_timers()
        })
        .await?;
        let run = Run { scene, etcd, wiretap, trial, steps: Default::default() };
        story(&run).await?;
        anyhow::Ok(run.steps.into_inner())
    };
    let clean = tell(None).await.context("in the clean run")?;
    // The count varies a little, as two reconcilers race to write their status.
    let last =
        clean.iter().map(|step| step.writes.len()).max().context("the story has no steps")? + 2;
    let runs = stream::iter(1..=last).map(|write| tell(Some((fault, write, &clean))));
    let runs: Vec<_> = runs.buffer_unordered(CONCURRENT_RUNS).try_collect().await?;

    for (index, step) in clean.iter().enumerate() {
        let strikes = runs.iter().filter(|steps| steps[index].struck).count();
        let to_etcd = step.writes.iter().filter(|call| call.contains("/etcdserverpb.")).count();
        println!(
            "{}: {fault:?} struck {strikes} times; the clean run wrote {:#?}",
            step.name, step.writes
        );
        ensure!(to_etcd > 0 && strikes > to_etcd, "the sweep missed writes of {step:?}");
    }
    Ok(())
}

impl Run<'_> {
    /// Does `action` with the fault armed, restarts the operator if it dies, and waits for `goal`.
    ///
    /// Neither may write through the wiretap: see [`Run::direct`].
    pub async fn step<T>(
        &self,
        name: &'static str,
        action: impl Future<Output = Result<T>>,
        goal: impl AsyncFn(&T) -> Result<()>,
    ) -> Result<T> {
        let (faults, operator) = (&self.wiretap.faults, &self.scene.operator);
        match self.trial {
            Some((fault, write, _)) => faults.arm(fault, write, operator),
            None => faults.reset(),
        }
        let subject = action.await?;
        let index = self.steps.borrow().len();
        let settled = async || {
            let struck = faults.struck();
            if !operator.is_running() {
                let killed =
                    matches!(self.trial, Some((Fault::Kill, ..))) && faults.struck().is_some();
                assert!(killed, "the operator ended by itself:\n{}", operator.log());
                operator.restart()?;
            }
            goal(&subject).await?;
            faults.quiet_for(if self.trial.is_some() { LULL } else { CLEAN_LULL }).await?;
            let state = self.state().await?;
            if let Some((.., clean)) = self.trial {
                let expected = &clean[index].end_state;
                ensure!(
                    state == *expected,
                    "the state is\n{state}\nand the clean run's was\n{expected}"
                );
            }
            goal(&subject).await?;
            ensure!(faults.disarm() == struck, "the fault struck late");
            Ok(state)
        };
        let outcome = self.scene.kube.namespace(&self.scene.team).eventually(name, settled).await;
        let fault = self.trial.map(|(fault, write, _)| (fault, write));
        let end_state = outcome.with_context(|| {
            format!("{fault:?} at {:?} of {:#?}", faults.struck(), faults.writes())
        })?;
        let step =
            Step { name, writes: faults.writes(), struck: faults.struck().is_some(), end_state };
        self.steps.borrow_mut().push(step);
        Ok(subject)
    }

    /// The tenant's credentials, aimed past the wiretap. Fails unless the tenant is Ready.
    pub async fn direct(&self, tenant: &Tenant) -> Result<Access> {
        let ready = tenant.condition("Ready").await?;
        ensure!(ready.status == "True", "{ready:?}");
        Ok(tenant.access().await?.at(self.etcd.endpoints()))
    }

    /// All that is in etcd and in the scene's namespaces, less what is random, one fact to a line.
    async fn state(&self) -> Result<String> {
        let mut facts = Vec::new();
        for user in self.etcd.users().await? {
            // A TLS tenant's user has a random name, so users go by their roles.
            facts.push(format!("a user with the roles {:?}", self.etcd.roles_of(&user).await?));
        }
        for role in self.etcd.roles().await? {
            facts.push(format!("role {role}: {:?}", self.etcd.grants_of(&role).await?));
        }
        for (key, value) in self.etcd.root().list("").await? {
            let record = serde_json::from_str(&value).ok().filter(Value::is_object);
            facts.push(format!("key {key}: {}", record.as_ref().map_or(value, field_names)));
        }
        for namespace in [&self.scene.platform, &self.scene.team] {
            for (api_version, kind) in [
                ("v1", "Secret"),
                ("v1", "ConfigMap"),
                (API_VERSION, "EtcdCluster"),
                (API_VERSION, "EtcdTenant"),
            ] {
                let objects = self.scene.kube.list(api_version, kind, namespace).await?;
                facts.extend(
                    objects
                        .iter()
                        .map(|object| format!("{kind} in {namespace}: {}", describe(object))),
                );
            }
        }
        facts.sort();
        Ok(facts
            .join("\n")
            .replace(&self.scene.platform, "PLATFORM")
            .replace(&self.scene.team, "TEAM"))
    }
}

fn describe(object: &Value) -> Value {
    let (metadata, status) = (&object["metadata"], &object["status"]);
    let each = |list: &Value, pick: fn(&Value) -> Value| {
        list.as_array().into_iter().flatten().map(pick).collect::<Value>()
    };
    json!({
        "name": metadata["name"],
        "finalizers": metadata["finalizers"],
        "deleting": !metadata["deletionTimestamp"].is_null(),
        "owners": each(&metadata["ownerReferences"], |owner| owner["name"].clone()),
        "annotations": field_names(&metadata["annotations"]),
        "data": field_names(&object["data"]),
        "status": field_names(status),
        "conditions": each(&status["conditions"], |it| json!([it["type"], it["status"], it["reason"]])),
        "prefix": status["prefix"],
        "tenants": status["tenants"],
    })
}

fn field_names(object: &Value) -> String {
    let names = object.as_object().into_iter().flatten().map(|(name, _)| name.as_str());
    names.collect::<Vec<_>>().join(" ")
}
