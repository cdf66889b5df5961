//! Validates the spec, and turns it into the template that each member should run. Pure.

use api::{DEFAULT_VOLUME_SIZE, ManagedSpec, Problem, Size, Template};
use etcd::{Version, gate};
use serde::Serialize;

use super::options;

const OFFICIAL_IMAGE: &str = "gcr.io/etcd-development/etcd";
const QUOTA_FLAG: &str = "quota-backend-bytes";
/// etcd's own default.
const DEFAULT_QUOTA: u64 = 2 << 30;
/// The most that etcd recommends.
const LARGEST_QUOTA: u64 = 8 << 30;
/// The size limit of `pod` and of `options`. Each member gets a copy, and the schema cannot bound nested fields.
const SETTINGS_LIMIT: usize = 64 << 10;
pub const FIRST_WITH_REVISION_BUMP: Version = Version::v3(5, 10);
/// The lowest patch releases that may be upgraded to the next minor. An earlier 3.5 can leave member
/// records that keep 3.6 from starting, and etcd does not support an earlier 3.6 beside 3.7.
const LEAST_BEFORE_NEXT_MINOR: [Version; 2] = [Version::v3(5, 26), Version::v3(6, 11)];
/// 3.5 writes v2 raft entries at each start, and they stay in the log until the next snapshot.
const FIRST_3_7_FOR_OLD_LOGS: Version = Version::v3(7, 4);

/// `running` is the oldest version that the cluster runs, and `capacity` its smallest volume.
pub fn wanted(
    spec: &ManagedSpec,
    running: Option<Version>,
    capacity: Option<u64>,
    trust: String,
) -> Result<Template, Problem> {
    let version = spec.version.trim_start_matches('v');
    let release = check_version(spec, running)
        .map_err(|fault| Problem::invalid_field("spec.managed.version", fault))?;
    let path = spec.bootstrap.as_ref().and_then(|from| from.snapshot.as_ref()?.path.as_ref());
    if path.is_some_and(|path| path.split('/').any(|part| part == "..")) {
        let fault = "it leaves the claim; give the file's path from the claim's root";
        return Err(Problem::invalid_field("spec.managed.bootstrap.snapshot.path", fault));
    }
    spec.progress_deadline
        .parse()
        .map_err(|fault| Problem::invalid_field("spec.managed.progressDeadline", fault))?;
    crate::pods::check_resources("spec.managed.pod", &spec.pod)?;
    check_size("spec.managed.pod", &spec.pod)?;
    check_size("spec.managed.options", &spec.options)?;
    let size = volume_size(spec)?;
    let mut options = options::flags(&spec.options, release)
        .map_err(|fault| Problem::invalid_field("spec.managed.options", fault))?;
    // The quota is 40% of the volume: defragmentation writes a second copy, and the WAL needs space too.
    let quota = size.map_or(DEFAULT_QUOTA, |size| size.min(capacity.unwrap_or(size)) / 5 * 2);
    options.entry(QUOTA_FLAG.to_owned()).or_insert(quota.clamp(1, LARGEST_QUOTA).to_string());
    Ok(Template {
        version: version.to_owned(),
        image: format!("{}:v{version}", spec.image_repository.as_deref().unwrap_or(OFFICIAL_IMAGE)),
        auth_tokens: spec.auth_tokens,
        ephemeral_bytes: size.filter(|_| spec.storage.ephemeral).map(u64::cast_signed),
        pod: spec.pod.clone(),
        options,
        trust,
    })
}

/// Raises etcd's limits by what a gateway adds to a request, so that its tenants have the full defaults.
pub fn with_room_for_gateway(mut template: Template) -> Template {
    let raised = [
        ("max-txn-ops", gate::MAX_TXN_OPS + gate::EXTRA_TXN_OPS),
        ("max-request-bytes", gate::MAX_REQUEST_BYTES + gate::EXTRA_REQUEST_BYTES),
    ];
    for (flag, value) in raised {
        template.options.entry(flag.to_owned()).or_insert(value.to_string());
    }
    template
}

fn check_size(field: &str, settings: &impl Serialize) -> Result<(), Problem> {
    if serde_json::to_vec(settings).is_ok_and(|json| json.len() <= SETTINGS_LIMIT) {
        return Ok(());
    }
    let fault = format!("it is larger than {} KiB as JSON; shorten it", SETTINGS_LIMIT >> 10);
    Err(Problem::invalid_field(field, fault))
}

/// The size that each claim asks for.
pub fn claim_size(spec: &ManagedSpec) -> Size {
    spec.storage.size.clone().unwrap_or_else(|| Size::Quantity(DEFAULT_VOLUME_SIZE.to_owned()))
}

/// Absent for an emptyDir without a limit.
fn volume_size(spec: &ManagedSpec) -> Result<Option<u64>, Problem> {
    let size =
        if spec.storage.ephemeral { spec.storage.size.clone() } else { Some(claim_size(spec)) };
    let bytes = size.as_ref().map(Size::bytes).transpose();
    bytes.map_err(|fault| Problem::invalid_field("spec.managed.storage.size", fault))
}

fn check_version(spec: &ManagedSpec, running: Option<Version>) -> Result<Version, String> {
    let wanted = Version::parse(&spec.version).filter(|wanted| *wanted >= Version::v3(5, 0));
    let wanted = wanted.ok_or("give a full etcd release of 3.5 or later, such as 3.6.18")?;
    match running {
        Some(running) => check_upgrade(running, wanted)
            .map_err(|fault| format!("the cluster runs {running}, {fault}"))?,
        None if spec.bootstrap.is_some() && wanted < FIRST_WITH_REVISION_BUMP => {
            return Err("spec.managed.bootstrap needs 3.5.10 or later".to_owned());
        }
        None => {}
    }
    Ok(wanted)
}

fn check_upgrade(running: Version, wanted: Version) -> Result<(), String> {
    const WAIT: &str = "and wait until Progressing is Settled";
    let needed = LEAST_BEFORE_NEXT_MINOR.into_iter().find(|it| it.minor == running.minor);
    let needed = needed.filter(|needed| running < *needed && wanted.minor > running.minor);
    let reads_old_logs = |version| !(Version::v3(7, 0)..FIRST_3_7_FOR_OLD_LOGS).contains(&version);
    Err(match needed {
        Some(needed) => format!(
            "from which 3.{} may not start; go to {needed} or a later 3.{} first, {WAIT}",
            running.minor + 1,
            running.minor
        ),
        None if wanted.minor < running.minor => format!(
            "and a minor version cannot be undone in place; set it back, and to get to {wanted} make a new cluster and migrate the tenants"
        ),
        None if wanted.minor > running.minor + 1 => format!(
            "and etcd cannot skip a minor version; go to the latest 3.{} first, {WAIT}",
            running.minor + 1
        ),
        None if reads_old_logs(running) && !reads_old_logs(wanted) => format!(
            "and {wanted} crashes on raft entries that 3.5 has written; go to {FIRST_3_7_FOR_OLD_LOGS} or later"
        ),
        None => return Ok(()),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::layout::tests::example;
    use super::*;

    fn read(managed: Value, running: &str, capacity: Option<u64>) -> Result<Template, String> {
        let (_, spec) = example("hub", managed);
        wanted(&spec, Version::parse(running), capacity, "trust".into()).map_err(|it| it.message)
    }

    #[test]
    fn versions_move_up_one_minor_at_a_time() {
        let go = |from, to| read(json!({"version": to}), from, None).map(drop);
        for (from, to) in [
            ("3.5.16", "v3.5.30"),
            ("3.5.30", "3.5.16"),
            ("3.5.26", "3.6.14"),
            ("3.6.11", "3.7.4"),
            ("3.7.1", "3.7.2"),
            ("", "3.7.1"),
        ] {
            assert_eq!(go(from, to), Ok(()));
        }
        for (from, to, step) in [
            ("3.5.30", "3.7.5", "latest 3.6 first"),
            ("3.5.25", "3.6.14", "3.5.26 or a later 3.5 first"),
            ("3.5.25", "3.7.5", "3.5.26 or a later 3.5 first"),
            ("3.6.10", "3.7.5", "3.6.11 or a later 3.6 first"),
            ("3.6.18", "3.7.3", "3.7.4 or later"),
            ("3.7.5", "3.7.0", "3.7.4 or later"),
        ] {
            assert!(go(from, to).unwrap_err().contains(step), "{from} to {to}");
        }
        assert!(go("3.6.14", "3.5.30").unwrap_err().contains("migrate"));
        assert!(go("", "3.4.23").unwrap_err().contains("3.5 or later"));
    }

    #[test]
    fn the_quota_follows_the_smallest_volume_unless_it_is_set() {
        let quota = |storage, options, capacity| {
            let managed = json!({"version": "3.5.30", "storage": storage, "options": options});
            read(managed, "", capacity).unwrap().options[QUOTA_FLAG].parse::<u64>().unwrap()
        };
        assert_eq!(quota(json!({}), json!({}), None), 4 << 30);
        assert_eq!(quota(json!({}), json!({}), Some(5 << 30)), 2 << 30);
        assert_eq!(quota(json!({"size": "1Ti"}), json!({}), None), 8 << 30);
        assert_eq!(quota(json!({"ephemeral": true}), json!({}), None), 2 << 30);
        assert_eq!(quota(json!({}), json!({"--quota-backend-bytes": 1000}), None), 1000);
    }

    #[test]
    fn no_spelling_gets_an_owned_flag_through() {
        for flag in ["-force-new-cluster", "---name", "name=x", " name", "h", ""] {
            let managed = json!({"version": "3.5.30", "options": {flag: "true"}});
            assert!(read(managed, "", None).unwrap_err().contains("options"), "{flag}");
        }
    }

    #[test]
    fn a_stored_amount_that_is_no_quantity_is_refused_and_not_unreadable() {
        let pod = json!({"resources": {"limits": {"memory": {"value": "1Gi"}}}});
        let refusal = read(json!({"version": "3.5.30", "pod": pod}), "", None).unwrap_err();
        assert!(refusal.contains("memory is not a quantity"), "{refusal}");
    }

    /// If this fails, upgrading the operator restarts every member of every cluster.
    #[test]
    fn the_revision_of_a_spec_never_changes() {
        let pod = json!({"tolerations": [{"key": "a"}], "resources": {"limits": {"cpu": 1}}});
        let template = read(json!({"version": "3.5.30", "pod": pod}), "", None).unwrap();
        assert_eq!(template.revision(), "0fbe3a21fdea96e1");
    }
}
