//! The pod that restores a snapshot to the claim of a cluster's first member, before that member starts.

use api::{MemberEntry, SnapshotSource, Template};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec, VolumeMount};

use super::pod;
use super::pod::{DATA_FOLDER, DATA_MOUNT, DATA_VOLUME};
use crate::controller::cluster::managed::layout::{Layout, restore_pod_name};

pub const RESTORE_CONTAINER: &str = "restore";
pub const RESTORE_HELPERS: [&str; 2] = ["blank", "save"];
const SOURCE_VOLUME: &str = "source";
const SOURCE_MOUNT: &str = "/source";
const MEMBER_DATABASE: &str = "member/snap/db";
const BLANK_SNAPSHOT: &str = "blank.db";

/// Without a snapshot, it makes an empty etcd. Either way, `bump` is added to the revision.
pub fn restore_pod(
    layout: &Layout,
    member: &MemberEntry,
    template: &Template,
    from: Option<&SnapshotSource>,
    bump: i64,
) -> Pod {
    let name = &member.name;
    let (source, path) = match from {
        Some(snapshot) => (
            pod::claim_volume(SOURCE_VOLUME, &snapshot.claim_name),
            snapshot.path.clone().unwrap_or_else(|| format!("{DATA_FOLDER}/{MEMBER_DATABASE}")),
        ),
        None => (pod::empty_dir(SOURCE_VOLUME, None), BLANK_SNAPSHOT.to_owned()),
    };
    let file = format!("{SOURCE_MOUNT}/{}", path.trim_start_matches('/'));
    let mut args = vec!["snapshot".to_owned(), "restore".to_owned(), file];
    args.extend(pod::identity_flags(layout, name));
    args.extend([
        format!("--initial-cluster={name}={}", layout.peer_endpoint(name)),
        format!("--bump-revision={bump}"),
        "--mark-compacted".to_owned(),
    ]);
    // A member's database file lacks the checksum of a saved snapshot.
    args.extend(path.ends_with(MEMBER_DATABASE).then(|| "--skip-hash-check".to_owned()));

    // Only the mount is read-only. The volume is not, so that fsGroup applies: etcdctl saves files with mode 0600.
    let source_mount =
        VolumeMount { read_only: Some(true), ..crate::pods::mount(SOURCE_VOLUME, SOURCE_MOUNT) };
    let restore = Container {
        volume_mounts: Some(vec![crate::pods::mount(DATA_VOLUME, DATA_MOUNT), source_mount]),
        ..pod::container(RESTORE_CONTAINER, template, "etcdutl", args)
    };
    let spec = PodSpec {
        volumes: Some(vec![pod::claim_volume(DATA_VOLUME, name), source]),
        restart_policy: Some("Never".to_owned()),
        init_containers: from.is_none().then(|| make_blank_snapshot(template)),
        ..pod::spec(layout, template, restore)
    };
    let mut metadata = layout.metadata(&restore_pod_name(name), Some(name));
    // The user's labels and annotations may keep a service mesh from injecting a sidecar that never exits.
    for (own, chosen) in [
        (&mut metadata.labels, &template.pod.labels),
        (&mut metadata.annotations, &template.pod.annotations),
    ] {
        let chosen =
            chosen.clone().into_iter().filter(|(key, _)| !key.starts_with("etcdetcetc.io/"));
        *own = Some(chosen.chain(own.take().unwrap_or_default()).collect());
    }
    Pod { metadata, spec: Some(spec), status: None }
}

/// Only a restore can raise the revision at once, so an etcd on loopback provides something to restore.
fn make_blank_snapshot(template: &Template) -> Vec<Container> {
    let helper = |name, program, args: &[&str]| Container {
        volume_mounts: Some(vec![crate::pods::mount(SOURCE_VOLUME, SOURCE_MOUNT)]),
        ..pod::container(name, template, program, args.iter().map(|&arg| arg.into()).collect())
    };
    let [blank, save] = RESTORE_HELPERS;
    let server = helper(blank, "etcd", &[&format!("--data-dir={SOURCE_MOUNT}/blank")]);
    let file = format!("{SOURCE_MOUNT}/{BLANK_SNAPSHOT}");
    vec![
        Container { restart_policy: Some("Always".to_owned()), ..server },
        helper(save, "etcdctl", &["--dial-timeout=2m", "snapshot", "save", &file]),
    ]
}
