//! The errors of backups and restores, classified by what the caller can do about them.

pub type Result<T> = std::result::Result<T, Error>;

/// No message holds a credential, a key name or a value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A setting is wrong, or the server lacks something that backups need.
    #[error("{0}")]
    Invalid(String),
    /// The store did not answer, or failed. A write may still have been applied.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    AccessDenied(String),
    /// An object is missing, cut or altered, or no key decrypts it.
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    NoBackup(String),
    #[error("{0}")]
    NotRecoverable(String),
    #[error("another process writes to this backup")]
    Conflict,
    /// The log cannot go on, so a new chain has to begin.
    #[error("{0}")]
    Gap(String),
    #[error("{0}")]
    TargetTooSmall(String),
    #[error("{0}")]
    TargetNotEmpty(String),
    #[error("a call to etcd failed: {0}")]
    Etcd(#[from] etcd::Error),
}

impl Error {
    pub(crate) fn damaged(object: impl std::fmt::Display, fault: &str) -> Self {
        Self::Damaged(format!("the object {object} {fault}"))
    }
}

/// Runs `work` on a task of its own, so that it goes on while its caller is not polled.
pub(crate) fn spawned<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> + Send + 'static {
    let mut task = tokio::task::JoinSet::new();
    task.spawn(work);
    async move {
        match task.join_next().await {
            Some(Ok(outcome)) => outcome,
            Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            _ => Err(Error::Unreachable("the process is stopping".to_owned())),
        }
    }
}
