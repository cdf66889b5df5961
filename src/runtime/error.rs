//! The ways in which a reconcile ends without the object being Ready.

use api::{Problem, Reason};

pub type Outcome<T> = Result<T, ReconcileError>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReconcileError {
    /// Waiting on another object. A watch triggers the next reconcile.
    Waiting(Problem),
    /// A person has to act.
    Stalled(Problem),
    /// A call failed. It is retried with backoff, and reported if it keeps failing.
    Transient(Problem),
    /// The reconcile worked from outdated data. It is retried, and nothing is reported.
    Stale,
    /// Nothing is known yet, as just after startup. The status stays as it is until a watch fires.
    Undecided,
}

impl ReconcileError {
    pub fn problem(&self) -> Option<&Problem> {
        match self {
            Self::Waiting(it) | Self::Stalled(it) | Self::Transient(it) => Some(it),
            Self::Stale | Self::Undecided => None,
        }
    }
}

/// The work goes on, and nobody has to act.
pub fn in_progress(message: impl Into<String>) -> ReconcileError {
    ReconcileError::Waiting(Reason::InProgress.because(message))
}

impl From<Problem> for ReconcileError {
    fn from(problem: Problem) -> Self {
        Self::Stalled(problem)
    }
}

impl From<etcd::Error> for ReconcileError {
    fn from(error: etcd::Error) -> Self {
        match error {
            etcd::Error::Raced => Self::Stale,
            etcd::Error::UnreadableRecord { .. } => Self::Stalled(Reason::IdentityConflict.because(error.to_string())),
            _ => Self::Transient(Reason::ClusterNotReady.because(format!(
                "a call to etcd failed: {error}; it is being retried, and the EtcdCluster's status may say more"
            ))),
        }
    }
}
