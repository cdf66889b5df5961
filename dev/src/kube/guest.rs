//! A control plane that is stored in a tenant: a kube-apiserver and its controllers.

use std::{cell::Cell, time::Duration};

use anyhow::{Result, ensure};
use serde_json::json;

use super::{ApiServer, Kube};
use crate::{
    Access,
    process::Process,
    sandbox::{self, Folder},
    tools,
};

const DEPLOYMENTS: usize = 5;
const MOST_WRITES: usize = 20_000;

pub struct Guest {
    pub server: ApiServer,
    pub controllers: Process,
    pub kube: Kube,
    _folder: Folder,
}

impl Guest {
    /// Returns once the controllers have done some work.
    pub async fn start(storage: &Access) -> Result<Self> {
        let (server, folder) =
            (ApiServer::start_plain(storage, Some("20s")).await?, Folder::new("guest")?);
        let mut command = sandbox::command(tools::program("kube-controller-manager")?)?;
        command.args(["--kubeconfig", server.admin_kubeconfig(), "--secure-port=0"]);
        command
            .arg("--controllers=deployment,replicaset,serviceaccount,namespace,garbagecollector");
        let (controllers, kube) =
            (Process::spawn(command, folder.file("log"))?, server.admin().await?);
        let guest = Self { server, controllers, kube, _folder: folder };
        for number in 0..DEPLOYMENTS {
            guest.deploy(number, 1).await?;
        }
        guest.settled().await.map(|()| guest)
    }

    async fn deploy(&self, number: usize, replicas: usize) -> Result<()> {
        let (name, labels) = (format!("web-{number}"), json!({"app": format!("web-{number}")}));
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "web", "image": "none"}]}});
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
        let metadata = json!({"namespace": "default", "name": name});
        self.kube.apply(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})).await.map(drop)
    }

    /// Waits until each Deployment has its pods, which takes every informer of the controllers.
    async fn settled(&self) -> Result<()> {
        let has_pods = async || {
            for it in self.kube.list("apps/v1", "Deployment", "default").await? {
                let (status, generation) = (&it["status"], &it["metadata"]["generation"]);
                ensure!(
                    status["observedGeneration"] == *generation
                        && status["replicas"] == it["spec"]["replicas"],
                    "{it}"
                );
            }
            Ok(())
        };
        self.controllers.wait_until("the Deployments' pods", has_pods).await
    }

    /// The API server's counts of failed requests, of watches that have ended, and of caches that were filled.
    async fn disturbances(&self) -> Result<Vec<String>> {
        let metrics = self
            .kube
            .client()
            .request_text(http::Request::get("/metrics").body(Vec::new())?)
            .await?;
        let is_disturbance = |line: &&str| {
            let is_request = line.starts_with("apiserver_request_total{");
            (is_request && (line.contains(r#"code="5"#) || line.contains(r#"verb="WATCH""#)))
                || line.starts_with("apiserver_watch_cache_initializations_total{")
        };
        let found = Vec::from_iter(metrics.lines().filter(is_disturbance).map(str::to_owned));
        ensure!(found.len() > 10, "the API server has other metrics");
        Ok(found)
    }

    /// Scales the Deployments up and down during `work`, and returns how often.
    ///
    /// Fails if a request fails, a process ends, or an informer or a cache has to list again.
    pub async fn undisturbed_by(&self, work: impl Future<Output = Result<()>>) -> Result<usize> {
        let (before, is_over) = (self.disturbances().await?, Cell::new(false));
        let load = async {
            let mut count = 0;
            while !is_over.get() || count < 2 * DEPLOYMENTS {
                self.deploy(count % DEPLOYMENTS, 1 + count % 3).await?;
                count += 1;
                ensure!(count < MOST_WRITES, "the work does not end");
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            Ok(count)
        };
        let (count, ()) = tokio::try_join!(load, async { work.await.map(|()| is_over.set(true)) })?;
        self.settled().await?;
        let mut new = self.disturbances().await?;
        new.retain(|line| !before.contains(line));
        ensure!(new.is_empty(), "the API server has counted {new:#?}");
        ensure!(
            self.server.process.exit_status().or(self.controllers.exit_status()).is_none(),
            "a process has ended"
        );
        Ok(count)
    }
}
