//! Reads an external cluster's endpoints, root credentials and tenant CA.

use api::{Problem, TenantCertificates};
use jiff::Timestamp;

use super::secret_finalizer;
use crate::clusters::{ConnectionConfig, Issuer, target, tenant_lifetime};
use crate::context::ClusterScope;
use crate::index::Dependents;
use crate::runtime::Outcome;
use crate::secret::{Contents, PASSWORD, TLS_CERT, TLS_KEY, USERNAME};

pub async fn read(
    scope: &mut ClusterScope<'_>,
    dependents: &Dependents,
) -> Outcome<ConnectionConfig> {
    let cluster = scope.object.clone();
    let unset =
        || Problem::invalid_field("spec.authSecretRef", "name a Secret with root's credentials");
    let secret_name = cluster.spec.auth_secret_ref.as_ref().ok_or_else(unset)?.name.clone();
    let secret = secret_finalizer::admin_secret(scope, &secret_name, dependents).await?;
    let target = target(("spec.endpoints", &cluster.spec.endpoints), Some(&secret))?;
    if target.login.is_none() && target.tls.as_ref().is_none_or(|tls| tls.identity.is_none()) {
        return Err(Contents(&secret).invalid(format!("it has no login; add {USERNAME} and {PASSWORD}, or, with https endpoints, {TLS_CERT} and {TLS_KEY}")).into());
    }
    let issuer = match &cluster.spec.tenant_certificates {
        Some(_) if target.tls.is_none() => {
            let fault = "certificates need TLS; use https endpoints, or remove it";
            Some(Err(Problem::invalid_field("spec.tenantCertificates", fault)))
        }
        Some(spec) => Some(issuer(scope, spec).await?),
        None => None,
    };
    Ok(ConnectionConfig { target, secret_name, issuer })
}

/// A bad CA only stops new certificates, so its error is the inner one.
async fn issuer(
    scope: &mut ClusterScope<'_>,
    spec: &TenantCertificates,
) -> Outcome<Result<Issuer, Problem>> {
    const FIELD: &str = "spec.tenantCertificates.caSecretRef";
    let unset = || Problem::invalid_field(FIELD, "name the Secret of a CA");
    let reference = spec.ca_secret_ref.as_ref().ok_or_else(unset);
    let (lifetime, reference) = match (tenant_lifetime(spec), reference) {
        (Ok(lifetime), Ok(reference)) => (lifetime, reference),
        (Err(problem), _) | (_, Err(problem)) => return Ok(Err(problem)),
    };
    let secret = scope.input_secret(FIELD, &reference.name).await?;
    let authority = secret.and_then(|secret| Contents(&secret).authority(Timestamp::now()));
    Ok(authority.map(|authority| Issuer { authority, lifetime, grace_end: None }))
}
