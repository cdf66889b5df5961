//! What the pods of etcd members and of gateways have in common. They meet the `restricted` Pod
//! Security Standard.

use std::collections::BTreeMap;

use api::{Amount, PodSettings, Problem, Resources};
use k8s_openapi::api::core::v1::{
    Capabilities, Container, ContainerPort, HTTPGetAction, PodAffinityTerm, PodAntiAffinity,
    PodSecurityContext, PodSpec, ResourceRequirements, SeccompProfile, SecretVolumeSource,
    SecurityContext, ServicePort, Volume, VolumeMount, WeightedPodAffinityTerm,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

/// The user `nonroot` of distroless images.
const USER: i64 = 65532;

pub fn check_resources(field: &str, settings: &PodSettings) -> Result<(), Problem> {
    let mut amounts = settings.resources.iter().flat_map(|it| it.requests.iter().chain(&it.limits));
    let invalid = amounts.find(|(_, amount)| matches!(amount, Amount::Invalid(_)));
    let Some((name, _)) = invalid else { return Ok(()) };
    let fault = format!("{name} is not a quantity; write it like 500m or 1Gi");
    Err(Problem::invalid_field(&format!("{field}.resources"), fault))
}

pub fn container(name: &str, image: &str, settings: &PodSettings) -> Container {
    Container {
        name: name.to_owned(),
        image: Some(image.to_owned()),
        resources: Some(resources(settings.resources.as_ref())),
        // The termination message tells the operator why a pod does not start.
        termination_message_policy: Some("FallbackToLogsOnError".to_owned()),
        security_context: Some(SecurityContext {
            allow_privilege_escalation: Some(false),
            read_only_root_filesystem: Some(true),
            capabilities: Some(Capabilities { drop: Some(vec!["ALL".to_owned()]), add: None }),
            ..SecurityContext::default()
        }),
        ..Container::default()
    }
}

fn resources(chosen: Option<&Resources>) -> ResourceRequirements {
    let requests = [("cpu", "50m"), ("memory", "128Mi")];
    let requests = requests.map(|(name, amount)| (name.to_owned(), Amount::Text(amount.into())));
    let default = Resources { requests: requests.into(), limits: BTreeMap::new() };
    let Resources { requests, limits } = chosen.unwrap_or(&default);
    let quantities = |amounts: &BTreeMap<String, Amount>| {
        let amounts = amounts.iter().map(|(name, it)| (name.clone(), Quantity(it.to_string())));
        Some(amounts.collect())
    };
    let [requests, limits] = [requests, limits].map(quantities);
    ResourceRequirements { requests, limits, claims: None }
}

/// `peers` are the labels of the pods to keep apart.
pub fn spec(settings: &PodSettings, peers: BTreeMap<String, String>, main: Container) -> PodSpec {
    let settings = settings.clone();
    let mut affinity = settings.affinity.unwrap_or_default();
    affinity.pod_anti_affinity.get_or_insert_with(|| spread(&peers));
    PodSpec {
        containers: vec![main],
        affinity: Some(affinity),
        topology_spread_constraints: settings.topology_spread_constraints,
        tolerations: settings.tolerations,
        node_selector: settings.node_selector,
        priority_class_name: settings.priority_class_name,
        image_pull_secrets: settings.image_pull_secrets,
        automount_service_account_token: Some(false),
        // A Service named etcd would set variables that etcd reads as flags.
        enable_service_links: Some(false),
        security_context: Some(security_context(settings.security_context)),
        ..PodSpec::default()
    }
}

fn security_context(chosen: Option<PodSecurityContext>) -> PodSecurityContext {
    let own = || PodSecurityContext { run_as_user: Some(USER), ..PodSecurityContext::default() };
    let mut context = chosen.unwrap_or_else(own);
    // Only through its group can the program read its keys and write to its volume.
    context.fs_group = context.fs_group.or(context.run_as_group).or(context.run_as_user);
    context.run_as_group = context.run_as_group.or(context.run_as_user);
    context.run_as_non_root.get_or_insert(context.run_as_user != Some(0));
    let profile = SeccompProfile { type_: "RuntimeDefault".to_owned(), localhost_profile: None };
    context.seccomp_profile.get_or_insert(profile);
    context
}

fn spread(peers: &BTreeMap<String, String>) -> PodAntiAffinity {
    let apart = |(weight, topology): (i32, &str)| WeightedPodAffinityTerm {
        weight,
        pod_affinity_term: PodAffinityTerm {
            label_selector: Some(selector(peers.clone())),
            topology_key: topology.to_owned(),
            ..PodAffinityTerm::default()
        },
    };
    let terms = [(100, "kubernetes.io/hostname"), (50, "topology.kubernetes.io/zone")];
    PodAntiAffinity {
        preferred_during_scheduling_ignored_during_execution: Some(terms.map(apart).into()),
        required_during_scheduling_ignored_during_execution: None,
    }
}

pub fn selector(labels: BTreeMap<String, String>) -> LabelSelector {
    LabelSelector { match_labels: Some(labels), match_expressions: None }
}

pub fn mount(volume: &str, path: &str) -> VolumeMount {
    VolumeMount { name: volume.to_owned(), mount_path: path.to_owned(), ..VolumeMount::default() }
}

pub fn service_port((name, number): (&str, u16)) -> ServicePort {
    ServicePort {
        name: Some(name.to_owned()),
        port: number.into(),
        target_port: Some(IntOrString::Int(number.into())),
        protocol: Some("TCP".to_owned()),
        ..ServicePort::default()
    }
}

pub fn container_port((name, number): (&str, u16)) -> ContainerPort {
    ContainerPort {
        name: Some(name.to_owned()),
        container_port: number.into(),
        ..ContainerPort::default()
    }
}

pub fn http_get(path: &str, port: u16) -> HTTPGetAction {
    let port = IntOrString::Int(port.into());
    HTTPGetAction { path: Some(path.to_owned()), port, ..HTTPGetAction::default() }
}

pub fn secret_volume(name: &str, secret: &str) -> Volume {
    let source = SecretVolumeSource {
        secret_name: Some(secret.to_owned()),
        default_mode: Some(0o440),
        ..SecretVolumeSource::default()
    };
    Volume { name: name.to_owned(), secret: Some(source), ..Volume::default() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_chosen_security_context_replaces_the_ids_and_keeps_the_hardening() {
        let ids = |chosen: serde_json::Value| {
            let it = security_context(serde_json::from_value(chosen).unwrap());
            assert!(it.run_as_non_root == Some(true) && it.seccomp_profile.is_some());
            [it.run_as_user, it.run_as_group, it.fs_group]
        };
        assert_eq!(ids(json!(null)), [Some(USER); 3]);
        assert_eq!(ids(json!({})), [None; 3]);
        assert_eq!(ids(json!({"runAsUser": 7})), [Some(7); 3]);
        assert_eq!(ids(json!({"runAsUser": 7, "fsGroup": 8})), [Some(7), Some(7), Some(8)]);
    }
}
