//! What the members have in common: two Services and a disruption budget.

use std::collections::BTreeMap;

use api::{ManagedStatus, Stage, names};
use k8s_openapi::api::core::v1::{Service, ServiceSpec};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::controller::cluster::managed::layout::{CLIENT_PORT, Layout, PORTS};
use crate::controller::cluster::managed::plan::{is_voter, majority};
use crate::pods::{selector, service_port};

/// Selects voters by label, since in some etcd versions a learner is ready too.
fn voters(layout: &Layout) -> BTreeMap<String, String> {
    let mut labels = layout.labels(None);
    labels.insert(names::VOTER_LABEL.to_owned(), true.to_string());
    labels
}

pub fn services(layout: &Layout) -> [Service; 2] {
    let peer = ServiceSpec {
        cluster_ip: Some("None".to_owned()),
        // Members have to find each other before any of them can be ready.
        publish_not_ready_addresses: Some(true),
        selector: Some(layout.labels(None)),
        ports: Some(PORTS.map(service_port).into()),
        ..ServiceSpec::default()
    };
    let client = ServiceSpec {
        selector: Some(voters(layout)),
        ports: Some(vec![service_port(("client", CLIENT_PORT))]),
        ..ServiceSpec::default()
    };
    [(layout.peer_service(), peer), (layout.client_service(), client)].map(|(name, spec)| {
        let metadata = layout.metadata(&name, None);
        Service { metadata, spec: Some(spec), status: None }
    })
}

/// A single member gets no budget, since it would block every node drain.
pub fn budget(layout: &Layout, status: &ManagedStatus) -> Option<PodDisruptionBudget> {
    let live = status.members.iter().filter(|it| is_voter(it) || it.stage == Stage::Promoting);
    // A budget that shrank with the cluster would let drains take one member after another.
    let size = live.count().max(status.target.replicas.into());
    let spec = PodDisruptionBudgetSpec {
        min_available: Some(IntOrString::Int(majority(size) as i32)),
        selector: Some(selector(voters(layout))),
        ..PodDisruptionBudgetSpec::default()
    };
    let metadata = layout.metadata(&layout.budget(), None);
    let budget = PodDisruptionBudget { metadata, spec: Some(spec), status: None };
    (size > 1 && !status.is_paused()).then_some(budget)
}
