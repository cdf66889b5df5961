//! Connects to the etcd that an import reads, and explains its failures.

use std::sync::Arc;

use api::{Problem, Reason};
use etcd::foreign::Foreign;
use etcd::{Connection, Error, KeyRange};

use super::ImportScope;
use crate::clusters;
use crate::runtime::{Outcome, ReconcileError};

/// `known` is used again while the endpoints and the credentials are the same.
pub async fn connect(scope: &mut ImportScope<'_>, known: Option<&Foreign>) -> Outcome<Foreign> {
    const FIELD: &str = "spec.source.secretRef";
    let import = Arc::clone(&scope.object);
    let source = &import.spec.source;
    let secret = match &source.secret_ref {
        Some(key) if !scope.context.settings.serves(&key.namespace) => {
            return Err(Problem::invalid_field(
                FIELD,
                "the operator does not serve its namespace; put the Secret beside the EtcdCluster",
            )
            .into());
        }
        Some(key) => Some(scope.secret_at(FIELD, key).await??),
        None => None,
    };
    let target = clusters::target(("spec.source.endpoints", &source.endpoints), secret.as_ref())?;
    if let Some(known) = known.filter(|it| it.connection.target == target) {
        return Ok(known.clone());
    }
    let connection = Arc::new(Connection::new(target).map_err(explain)?);
    Ok(Foreign { connection, keys: KeyRange::under(&source.prefix) })
}

pub fn explain(error: Error) -> ReconcileError {
    let (reason, fix) = match error {
        Error::Tls(_) | Error::CertificateRequired | Error::CertificateRefused(_) => {
            (Reason::TlsFailed, "check the certificates in spec.source.secretRef")
        }
        Error::WrongPassword
        | Error::PasswordlessUser
        | Error::NoUser
        | Error::PermissionDenied => {
            (Reason::AuthFailed, "spec.source.secretRef needs a user who may read every key")
        }
        _ => (
            Reason::Unreachable,
            "check that it runs, that its ca.crt is in spec.source.secretRef, and that the operator can reach spec.source.endpoints",
        ),
    };
    ReconcileError::Waiting(reason.because(format!("cannot read the source: {error}; {fix}")))
}
