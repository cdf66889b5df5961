//! The objects of one member. Each has the member's name.

use api::{
    EmptyStart, EtcdMember, ManagedSpec, ManagedStatus, MemberEntry, MemberSpec, Size, Template,
    names,
};
use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetSpec, StatefulSetUpdateStrategy};
use k8s_openapi::api::core::v1::{
    ConfigMap, PersistentVolumeClaim, PersistentVolumeClaimSpec, VolumeResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::pod;
use super::pod::{INITIAL_CLUSTER, INITIAL_STATE};
use crate::controller::cluster::managed::layout::Layout;
use crate::controller::cluster::managed::plan::is_voter;
use crate::controller::cluster::managed::template::claim_size;

/// In a member's ConfigMap, it lets `defaultGateway` outlast a lost status.
pub const DEFAULT_GATEWAY_KEY: &str = "defaultGateway";

fn metadata(layout: &Layout, member: &MemberEntry) -> ObjectMeta {
    layout.metadata(&member.name, Some(&member.name))
}

pub fn etcd_member(layout: &Layout, member: &MemberEntry, template: &Template) -> EtcdMember {
    let mut metadata = metadata(layout, member);
    metadata.finalizers = Some(vec![names::FINALIZER.to_owned()]);
    let spec = MemberSpec { cluster_name: layout.key.name.clone(), template: template.clone() };
    EtcdMember { metadata, spec, status: None }
}

pub fn claim(layout: &Layout, member: &MemberEntry, spec: &ManagedSpec) -> PersistentVolumeClaim {
    let size = match claim_size(spec) {
        Size::Bytes(bytes) => bytes.to_string(),
        Size::Quantity(text) => text,
    };
    let requests = Some([("storage".to_owned(), Quantity(size))].into());
    let spec = PersistentVolumeClaimSpec {
        access_modes: Some(vec!["ReadWriteOnce".to_owned()]),
        storage_class_name: spec.storage.storage_class_name.clone(),
        resources: Some(VolumeResourceRequirements { requests, limits: None }),
        ..PersistentVolumeClaimSpec::default()
    };
    PersistentVolumeClaim { metadata: metadata(layout, member), spec: Some(spec), status: None }
}

/// Says what etcd does when it finds no data. The kubelet reads it at each start of the container, so a
/// change applies to an existing pod, even while the operator is down.
pub fn config_map(layout: &Layout, status: &ManagedStatus, member: &MemberEntry) -> ConfigMap {
    let start = member.stage.empty_start();
    // Told to join a cluster of which it knows only itself, etcd exits.
    let known = status.members.iter().filter(|other| {
        other.name == member.name || (start == EmptyStart::Join && is_voter(other))
    });
    let urls = known.map(|it| format!("{}={}", it.name, layout.peer_endpoint(&it.name)));
    let urls: Vec<String> = urls.collect();
    let state = if start == EmptyStart::Bootstrap { "new" } else { "existing" };
    let data = [(INITIAL_CLUSTER, urls.join(",")), (INITIAL_STATE, state.to_owned())];
    let noted = status.default_gateway.then(|| (DEFAULT_GATEWAY_KEY, "true".to_owned()));
    let data =
        Some(data.into_iter().chain(noted).map(|(key, value)| (key.to_owned(), value)).collect());
    ConfigMap { metadata: metadata(layout, member), data, ..ConfigMap::default() }
}

pub fn stateful_set(
    layout: &Layout,
    status: &ManagedStatus,
    member: &MemberEntry,
    template: &Template,
    runs: bool,
) -> StatefulSet {
    let spec = StatefulSetSpec {
        replicas: Some(runs.into()),
        service_name: Some(layout.peer_service()),
        selector: crate::pods::selector(layout.labels(Some(&member.name))),
        // Only the operator knows when a member can be spared.
        update_strategy: Some(StatefulSetUpdateStrategy {
            type_: Some("OnDelete".to_owned()),
            rolling_update: None,
        }),
        pod_management_policy: Some("Parallel".to_owned()),
        revision_history_limit: Some(1),
        template: pod::member_template(layout, member, template, status.serves_clients(member)),
        ..StatefulSetSpec::default()
    };
    StatefulSet { metadata: metadata(layout, member), spec: Some(spec), status: None }
}
