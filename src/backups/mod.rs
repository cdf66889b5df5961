//! The open backup stores and the running recorders. Their reconcilers write them, and restores read them.

mod registry;

use api::{ObjectKey, Problem, Reason, TimeText};
use backup::{ClusterName, Error, Target};
pub use registry::{BackupRegistry, OpenStore};

pub fn cluster_name(cluster: &ObjectKey) -> ClusterName {
    ClusterName { namespace: cluster.namespace.clone(), name: cluster.name.clone() }
}

/// The point that `time` or `revision` names. `field` is the path to the two.
pub fn target(
    field: &str,
    time: Option<&TimeText>,
    revision: Option<i64>,
) -> Result<Target, Problem> {
    let time = time.map(TimeText::parse).transpose();
    let time = time.map_err(|fault| Problem::invalid_field(&format!("{field}.time"), fault))?;
    let target = time.map(|it| Target::Time(it.as_second())).or(revision.map(Target::Revision));
    Ok(target.unwrap_or(Target::Latest))
}

/// Why a restore cannot go on. With `InProgress`, a later try may work.
pub fn explain(error: &Error) -> Problem {
    match error {
        Error::Damaged(_) => Reason::BackupDamaged.because(format!(
            "{error}; put the object or its key back, or choose a time that does not need it. `etcdetcetc backup verify` lists all damage"
        )),
        Error::NoBackup(_) => Reason::NoBackup.because(format!("{error}; check the names, and the store's URL")),
        Error::NotRecoverable(_) => Reason::NotRecoverable.because(error.to_string()),
        Error::TargetTooSmall(_) => Reason::TargetTooSmall.because(error.to_string()),
        Error::TargetNotEmpty(_) => Reason::TargetNotEmpty.because(error.to_string()),
        _ => Reason::InProgress.because(format!("{error}; it is tried again")),
    }
}
