//! Asks a gateway's pods what they serve.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use api::{ConditionStatus, ConditionUpdate, Problem, Reason};
use futures::future::join_all;
use gateway::{Config, Replica, ReplicaReport};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

use super::GatewayScope;
use super::objects::{CLIENT_PORT, CONTAINER, Layout, STATUS_PORT};
use crate::runtime::{Outcome, is_terminating};

/// A change to a pod has its kubelet mount the Secret anew at once, and not within a minute.
const CONFIG_DIGEST: &str = "etcdetcetc.io/config";

#[derive(Default)]
pub struct Observed {
    pub pods: usize,
    /// Those that the Service sends clients to, and that have answered.
    pub ready: Vec<(Replica, ReplicaReport)>,
    /// Why a pod is not among them.
    pub trouble: Option<String>,
    /// Whether a pod that the Service sends clients to has not answered.
    pub has_silent_pod: bool,
}

pub async fn observe(
    scope: &GatewayScope<'_>,
    layout: &Layout,
    config: &Config,
) -> Outcome<Observed> {
    let (kube, digest) = (&scope.context.kube, config.digest());
    let mut pods = kube.list::<Pod>(&scope.key.namespace, &layout.selector()).await?;
    pods.retain(|pod| !is_terminating(pod));
    let ask = async |pod: &Pod| {
        let replica = address_if_ready(pod).ok_or_else(|| (false, why_unready(pod)))?;
        let unanswered = |error| (true, format!("cannot be asked at {}: {error}", replica.status));
        Ok((replica.report().await.map_err(unanswered)?, replica))
    };
    let answers = join_all(Vec::from_iter(pods.iter().map(ask))).await;
    let mut observed = Observed { pods: pods.len(), ..Observed::default() };
    for (pod, answer) in pods.iter().zip(answers) {
        match answer {
            Ok((report, replica)) => {
                if report.config != digest && pod.annotations().get(CONFIG_DIGEST) != Some(&digest)
                {
                    kube.merge(pod, json!({"metadata": {"annotations": {CONFIG_DIGEST: digest}}}))
                        .await?;
                }
                observed.ready.push((replica, report));
            }
            Err((is_silent, cause)) => {
                observed.has_silent_pod |= is_silent;
                observed.trouble.get_or_insert(format!("the pod {} {cause}", pod.name_any()));
            }
        }
    }
    Ok(observed)
}

fn address_if_ready(pod: &Pod) -> Option<Replica> {
    let status = pod.status.as_ref()?;
    status.conditions.iter().flatten().find(|it| it.type_ == "Ready" && it.status == "True")?;
    let container = pod.spec.as_ref()?.containers.iter().find(|it| it.name == CONTAINER)?;
    let address = |(name, _): (&str, u16)| {
        let port = container.ports.iter().flatten().find(|it| it.name.as_deref() == Some(name))?;
        Some(SocketAddr::new(
            status.pod_ip.as_ref()?.parse().ok()?,
            port.container_port.try_into().ok()?,
        ))
    };
    Some(Replica { client: address(CLIENT_PORT)?, status: address(STATUS_PORT)? })
}

fn why_unready(pod: &Pod) -> String {
    let status = pod.status.clone().unwrap_or_default();
    let waiting =
        status.container_statuses.into_iter().flatten().find_map(|it| it.state?.waiting?.reason);
    let unscheduled = status.conditions.into_iter().flatten().find(|it| it.type_ == "PodScheduled");
    match waiting.or(unscheduled.and_then(|it| it.message)) {
        Some(cause) => format!("is not ready: {cause}"),
        None => "is not ready".to_owned(),
    }
}

impl Observed {
    fn reports<'a>(
        &'a self,
        cluster: &'a str,
        store_id: &'a str,
    ) -> impl Iterator<Item = Option<&'a gateway::ClusterReport>> {
        self.ready.iter().map(move |(_, report)| {
            report.clusters.get(cluster).filter(|it| it.store_id == store_id)
        })
    }

    /// The clusters that every ready replica knows, and that one of them reaches. A replica that does
    /// not know a cluster would refuse its tenants' credentials, and clients give up on that.
    pub fn served(&self, config: &Config) -> BTreeMap<String, String> {
        let is_served = |(name, id): &(&String, &String)| {
            self.reports(name, id).all(|it| it.is_some())
                && self.reports(name, id).flatten().any(|it| it.error.is_none())
        };
        let clusters = config.clusters.iter().map(|(name, entry)| (name, &entry.store_id));
        clusters.filter(is_served).map(|(name, id)| (name.clone(), id.clone())).collect()
    }

    fn first_error(&self) -> Option<(&String, &String)> {
        let mut reports = self.ready.iter().flat_map(|(_, report)| &report.clusters);
        reports.find_map(|(name, report)| Some((name, report.error.as_ref()?)))
    }

    pub fn is_configured(&self, config: &Config) -> bool {
        let digest = config.digest();
        self.ready.iter().all(|(_, report)| report.config == digest)
    }

    /// Whether only a change in Kubernetes can bring news.
    pub fn is_settled(&self, config: &Config) -> bool {
        self.is_configured(config) && self.first_error().is_none() && !self.has_silent_pod
    }

    pub fn check_ready(&self) -> Result<(), Problem> {
        let cause =
            self.trouble.as_deref().unwrap_or("it has no pod yet; its Deployment may say why");
        if self.ready.is_empty() {
            Err(Reason::NoReplica.because(format!("no replica serves: {cause}")))
        } else {
            Ok(())
        }
    }

    /// `problems` are those of the operator with each cluster.
    pub fn degraded(
        &self,
        wanted: i32,
        config: &Config,
        problems: &BTreeMap<String, String>,
    ) -> ConditionUpdate {
        let (reason, message) =
            if let Some((cluster, error)) = problems.iter().next().or(self.first_error()) {
                ("ClusterNotServed", format!("the EtcdCluster {cluster} cannot be served: {error}"))
            } else if self.ready.len() < wanted.unsigned_abs() as usize {
                let cause = self.trouble.as_deref().unwrap_or("the Deployment may say why");
                ("ReplicaDown", format!("{} of {wanted} replicas serve; {cause}", self.ready.len()))
            } else if !self.is_configured(config) {
                ("Reloading", "a replica has yet to load the latest configuration".to_owned())
            } else {
                return ConditionStatus::False
                    .because("AllServing", "every replica serves every cluster");
            };
        ConditionStatus::True.because(reason, message)
    }
}

#[cfg(test)]
mod tests {
    use gateway::{ClusterReport, Key, Pem};

    use super::*;

    #[test]
    fn a_cluster_is_served_once_every_replica_knows_its_store_and_one_reaches_it() {
        let mut config = Config::new(
            "main".into(),
            Key::new("k"),
            Pem { cert: String::new(), key: String::new() },
            String::new(),
        );
        let entry =
            json!({"storeId": "s", "version": "", "endpoints": [], "username": "", "password": ""});
        config.clusters.insert("hub".into(), serde_json::from_value(entry).unwrap());
        let is_served = |replicas: &[(&str, bool)]| {
            let report = |(id, is_up): &(&str, bool)| {
                let report = ClusterReport {
                    store_id: id.to_string(),
                    error: (!is_up).then(String::new),
                    rolled_back: vec![],
                };
                let address = "127.0.0.1:1".parse().unwrap();
                (
                    Replica { client: address, status: address },
                    ReplicaReport {
                        config: String::new(),
                        clusters: [("hub".into(), report)].into(),
                    },
                )
            };
            !Observed { ready: replicas.iter().map(report).collect(), ..Observed::default() }
                .served(&config)
                .is_empty()
        };
        assert!(is_served(&[("s", true), ("s", false)]));
        assert!(
            !is_served(&[])
                && !is_served(&[("s", false)])
                && !is_served(&[("s", true), ("old", true)])
        );
    }
}
