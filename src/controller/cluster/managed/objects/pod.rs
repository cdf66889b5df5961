//! A member's pod. It meets the `restricted` Pod Security Standard, and needs no shell.

use std::path::{Path, PathBuf};

use api::{AuthTokens, ClientTls, MemberEntry, PeerTls, Stage, Template, names};
use etcd::Version;
use k8s_openapi::api::core::v1::{
    ConfigMapKeySelector, Container, EmptyDirVolumeSource, EnvVar, EnvVarSource,
    PersistentVolumeClaimVolumeSource, PodSpec, PodTemplateSpec, Probe, TCPSocketAction, Volume,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::controller::cluster::managed::layout::{
    CLIENT_PORT, Layout, METRICS_PORT, PEER_PORT, PORTS, files,
};
use crate::pods::{self, mount};

pub const CONTAINER: &str = "etcd";
pub const REVISION: &str = "etcdetcetc.io/revision";
const FORCE_FLAG: &str = "--force-new-cluster";
pub const INITIAL_CLUSTER: &str = "ETCD_INITIAL_CLUSTER";
pub const INITIAL_STATE: &str = "ETCD_INITIAL_CLUSTER_STATE";

pub const DATA_VOLUME: &str = "data";
pub const DATA_MOUNT: &str = "/var/lib/etcd";
/// Below the volume's root, which may hold `lost+found`.
pub const DATA_FOLDER: &str = "data";
const KEYS_MOUNT: &str = "/etc/etcd/keys";

pub fn member_template(
    layout: &Layout,
    member: &MemberEntry,
    template: &Template,
    votes: bool,
) -> PodTemplateSpec {
    let name = &member.name;
    let mut labels = template.pod.labels.clone();
    labels.retain(|key, _| !key.starts_with("etcdetcetc.io/"));
    labels.extend(layout.metadata(name, Some(name)).labels.unwrap_or_default());
    labels.entry("app.kubernetes.io/name".to_owned()).or_insert_with(|| "etcd".to_owned());
    labels.insert(names::VOTER_LABEL.to_owned(), votes.to_string());
    let mut annotations = template.pod.annotations.clone();
    annotations.insert(REVISION.to_owned(), template.revision());

    let etcd = Container {
        env: Some([INITIAL_CLUSTER, INITIAL_STATE].map(|key| from_config(name, key)).into()),
        ports: Some(PORTS.map(pods::container_port).into()),
        volume_mounts: Some(vec![mount(DATA_VOLUME, DATA_MOUNT), mount("keys", KEYS_MOUNT)]),
        readiness_probe: Some(readiness()),
        liveness_probe: Some(liveness(template)),
        ..container(CONTAINER, template, "etcd", flags(layout, member, template))
    };
    let keys = pods::secret_volume("keys", &layout.members_secret());
    let data = if layout.is_ephemeral {
        empty_dir(DATA_VOLUME, template.ephemeral_bytes)
    } else {
        claim_volume(DATA_VOLUME, name)
    };
    let (labels, annotations) = (Some(labels), Some(annotations));
    let metadata = ObjectMeta { labels, annotations, ..ObjectMeta::default() };
    let spec = PodSpec { volumes: Some(vec![data, keys]), ..spec(layout, template, etcd) };
    PodTemplateSpec { metadata: Some(metadata), spec: Some(spec) }
}

/// Whether etcd's data directory is still on `claim` after admission webhooks have changed the pod.
pub fn keeps_data_on_claim(pod: &PodSpec, claim: &str) -> bool {
    let Some(etcd) = pod.containers.iter().find(|it| it.name == CONTAINER) else {
        // `pod_status` reports the missing container.
        return true;
    };
    let words = etcd.command.iter().chain(&etcd.args).flatten();
    let folder = words.filter_map(|word| word.strip_prefix("--data-dir=")).next_back();
    let folder = folder.map_or_else(|| Path::new(DATA_MOUNT).join(DATA_FOLDER), PathBuf::from);
    let mounts =
        etcd.volume_mounts.iter().flatten().filter(|it| folder.starts_with(&it.mount_path));
    let mount = mounts.max_by_key(|it| it.mount_path.len());
    let volume = pod.volumes.iter().flatten().find(|it| Some(&it.name) == mount.map(|it| &it.name));
    volume
        .and_then(|it| it.persistent_volume_claim.as_ref())
        .is_some_and(|it| it.claim_name == claim)
}

/// Whether etcd runs with [`FORCE_FLAG`]. A webhook that wraps the command may have moved the flag.
pub fn is_forced(pod: &PodSpec) -> bool {
    let etcd = pod.containers.iter().filter(|container| container.name == CONTAINER);
    let words = etcd.flat_map(|etcd| etcd.command.iter().chain(&etcd.args).flatten());
    words
        .filter(|word| !word.starts_with("--") || *word == FORCE_FLAG)
        .any(|word| word.contains(FORCE_FLAG))
}

/// The flags that identify a member. etcd and etcdutl both take them.
pub fn identity_flags(layout: &Layout, name: &str) -> Vec<String> {
    vec![
        format!("--name={name}"),
        format!("--data-dir={DATA_MOUNT}/{DATA_FOLDER}"),
        format!("--initial-advertise-peer-urls={}", layout.peer_endpoint(name)),
        format!("--initial-cluster-token={}", layout.token()),
    ]
}

fn flags(layout: &Layout, member: &MemberEntry, template: &Template) -> Vec<String> {
    // Go listens on IPv6 as well when it is given this address.
    let listen = |tls, port| format!("{}://0.0.0.0:{port}", if tls { "https" } else { "http" });
    let file = |flag: &str, name: &str| format!("--{flag}={KEYS_MOUNT}/{name}");
    let has_peer_tls = layout.peer_tls == PeerTls::Mutual;
    let mut flags = identity_flags(layout, &member.name);
    flags.extend([
        format!("--advertise-client-urls={}", layout.client_endpoint(&member.name)),
        format!("--listen-client-urls={}", listen(layout.has_client_tls(), CLIENT_PORT)),
        format!("--listen-peer-urls={}", listen(has_peer_tls, PEER_PORT)),
        format!("--listen-metrics-urls={}", listen(false, METRICS_PORT)),
    ]);
    if layout.has_client_tls() {
        flags.extend([file("cert-file", files::SERVER.0), file("key-file", files::SERVER.1)]);
    }
    if layout.client_tls == ClientTls::Mutual {
        flags.push("--client-cert-auth".to_owned());
        flags.push(file("trusted-ca-file", files::CLIENT_TRUST));
    }
    if has_peer_tls {
        let is_old = Version::parse(&template.version) < Some(Version::v3(6, 0));
        let prefix = if is_old { "experimental-" } else { "" };
        flags.extend([
            file("peer-cert-file", files::PEER.0),
            file("peer-key-file", files::PEER.1),
            file("peer-trusted-ca-file", files::PEER_TRUST),
            "--peer-client-cert-auth".to_owned(),
            // The SAN check is a reverse DNS lookup, which is ambiguous for a pod in two Services.
            format!("--{prefix}peer-skip-client-san-verification"),
        ]);
    }
    if template.auth_tokens == AuthTokens::Jwt {
        let key = files::TOKEN_KEY;
        flags.push(format!("--auth-token=jwt,sign-method=ES256,priv-key={KEYS_MOUNT}/{key}"));
    }
    flags.extend(template.options.iter().map(|(flag, value)| format!("--{flag}={value}")));
    flags.extend((member.stage == Stage::Forcing).then(|| FORCE_FLAG.to_owned()));
    flags
}

/// A variable from the member's ConfigMap. It is never optional: without it, etcd would start a new cluster.
fn from_config(member: &str, key: &str) -> EnvVar {
    let selector =
        ConfigMapKeySelector { name: member.to_owned(), key: key.to_owned(), optional: None };
    let source = EnvVarSource { config_map_key_ref: Some(selector), ..EnvVarSource::default() };
    EnvVar { name: key.to_owned(), value: None, value_from: Some(source) }
}

/// A full etcd stays in the Service, so that clients can still read and delete keys.
fn readiness() -> Probe {
    Probe {
        http_get: Some(pods::http_get("/health?exclude=NOSPACE", METRICS_PORT)),
        period_seconds: Some(1),
        timeout_seconds: Some(2),
        failure_threshold: Some(3),
        ..Probe::default()
    }
}

/// Does not depend on a quorum, and allows for a long start or defragmentation.
fn liveness(template: &Template) -> Probe {
    let has_livez = Version::parse(&template.version) >= Some(Version::v3(5, 11));
    let port = TCPSocketAction { port: IntOrString::Int(METRICS_PORT.into()), host: None };
    Probe {
        http_get: has_livez.then(|| pods::http_get("/livez", METRICS_PORT)),
        tcp_socket: Some(port).filter(|_| !has_livez),
        period_seconds: Some(20),
        timeout_seconds: Some(10),
        failure_threshold: Some(30),
        ..Probe::default()
    }
}

pub fn container(name: &str, template: &Template, program: &str, args: Vec<String>) -> Container {
    Container {
        command: Some(vec![program.to_owned()]),
        // The kubelet would expand $(NAME).
        args: Some(args.iter().map(|arg| arg.replace('$', "$$")).collect()),
        ..pods::container(name, &template.image, &template.pod)
    }
}

pub fn spec(layout: &Layout, template: &Template, main: Container) -> PodSpec {
    pods::spec(&template.pod, layout.labels(None), main)
}

pub fn claim_volume(name: &str, claim: &str) -> Volume {
    let source =
        PersistentVolumeClaimVolumeSource { claim_name: claim.to_owned(), read_only: None };
    Volume { name: name.to_owned(), persistent_volume_claim: Some(source), ..Volume::default() }
}

pub fn empty_dir(name: &str, limit: Option<i64>) -> Volume {
    let size_limit = limit.map(|bytes| Quantity(bytes.to_string()));
    let source = EmptyDirVolumeSource { size_limit, medium: None };
    Volume { name: name.to_owned(), empty_dir: Some(source), ..Volume::default() }
}

#[cfg(test)]
mod tests {
    use api::OWNED_FLAGS;
    use serde_json::json;

    use super::*;
    use crate::controller::cluster::managed::layout::tests::example;
    use crate::controller::cluster::managed::template;

    fn args(version: &str, value: &str) -> Vec<String> {
        let managed = json!({"version": version, "authTokens": "JWT", "options": {"cors": value}});
        let (layout, spec) = example("hub", managed);
        let template = template::wanted(&spec, None, None, String::new()).unwrap();
        let member = serde_json::from_value(json!({"name": "hub-x", "stage": "Forcing"})).unwrap();
        member_template(&layout, &member, &template, true)
            .spec
            .unwrap()
            .containers
            .remove(0)
            .args
            .unwrap()
    }

    #[test]
    fn no_option_can_override_a_flag_that_the_operator_passes() {
        for arg in args("3.5.30", "*").into_iter().chain(args("3.7.1", "*")) {
            let flag = arg[2..].split('=').next().unwrap();
            assert!(OWNED_FLAGS.contains(&flag) || ["cors", "quota-backend-bytes"].contains(&flag));
        }
    }

    #[test]
    fn data_that_admission_has_moved_off_the_claim_is_noticed() {
        let (layout, spec) = example("hub", json!({"version": "3.5.30"}));
        let template = template::wanted(&spec, None, None, String::new()).unwrap();
        let member = MemberEntry::new("hub-x".to_owned(), Stage::Voting);
        let is_kept = |edit: fn(&mut PodSpec)| {
            let mut pod = member_template(&layout, &member, &template, true).spec.unwrap();
            edit(&mut pod);
            keeps_data_on_claim(&pod, "hub-x")
        };
        assert!(is_kept(|pod| pod.containers.insert(0, Container::default())));
        assert!(!is_kept(|pod| pod.volumes = Some(vec![empty_dir(DATA_VOLUME, None)])));
        assert!(!is_kept(|pod| pod.containers[0].args = Some(vec!["--data-dir=/tmp".into()])));
        assert!(!is_kept(|pod| {
            let over = mount("keys", "/var/lib/etcd/data");
            pod.containers[0].volume_mounts.as_mut().unwrap().push(over);
        }));
    }

    #[test]
    fn later_versions_get_no_experimental_flag() {
        let is_experimental = |arg: &String| arg.starts_with("--experimental-");
        assert!(args("3.5.30", "*").iter().any(is_experimental));
        assert!(!args("3.6.0", "*").iter().any(is_experimental));
    }

    #[test]
    fn an_option_stays_text() {
        let args = args("3.5.30", "$(HOME) --name=x");
        assert!(args.contains(&"--cors=$$(HOME) --name=x".to_owned()));
    }
}
