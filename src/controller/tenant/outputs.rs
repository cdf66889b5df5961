//! Reads and publishes a tenant's Secret and ConfigMap, and reads its `passwordSecretRef`.

use api::{EtcdTenant, Problem, names};
use etcd::record::Record;
use etcd::{Endpoint, Prefix, Target};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;
use secrecy::SecretString;

use super::TenantScope;
use crate::accounts::credentials::Credentials;
use crate::output;
use crate::output::Output;
use crate::runtime::Outcome;
use crate::secret::Contents;

/// bcrypt ignores the rest of a longer password, and newer versions of etcd refuse it.
const MAX_PASSWORD_BYTES: usize = 72;

pub struct Outputs {
    secret: Option<Secret>,
    /// The Secret under an earlier `secretName`.
    former_secret: Option<Secret>,
    config_map: Option<ConfigMap>,
}

impl Outputs {
    pub async fn read(scope: &mut TenantScope<'_>) -> Outcome<Self> {
        let name = scope.object.secret_name();
        let former_name = scope.status.secret_name.clone().filter(|former| *former != name);
        let former_secret = match former_name {
            Some(former) => scope.read::<Secret>(&scope.key.sibling(former)).await?,
            None => None,
        };
        Ok(Self {
            former_secret: former_secret.filter(|it| output::belongs_to(it, &*scope.object)),
            secret: scope.read(&scope.key.sibling(name)).await?,
            config_map: scope.read(&scope.key.sibling(scope.object.config_map_name())).await?,
        })
    }

    pub fn check_ownership(&self, tenant: &EtcdTenant) -> Result<(), Problem> {
        output::check_ownership(self.secret.as_ref(), tenant)?;
        output::check_ownership(self.config_map.as_ref(), tenant)
    }

    pub fn has_secret_of(&self, tenant: &EtcdTenant) -> bool {
        self.secret.iter().chain(&self.former_secret).any(|it| output::belongs_to(it, tenant))
    }

    pub fn credentials(&self, tenant: &EtcdTenant, record: Option<&Record>) -> Option<Credentials> {
        Credentials::read(self.secret.as_ref().or(self.former_secret.as_ref())?, tenant, record)
    }

    pub async fn publish_secret(
        &self,
        scope: &mut TenantScope<'_>,
        credentials: &Credentials,
        target: &Target,
    ) -> Outcome<()> {
        let name = scope.object.secret_name();
        let wanted = credentials.to_secret(&scope.object, target);
        publish(scope, &name, self.secret.as_ref(), wanted).await?;
        if let Some(former) = &self.former_secret {
            scope.context.kube.delete(former).await?;
        }
        scope.status.secret_name = Some(name);
        Ok(())
    }

    pub async fn publish_config_map(
        &self,
        scope: &mut TenantScope<'_>,
        (target, external): (&Target, &[Endpoint]),
        prefix: &Prefix,
    ) -> Outcome<()> {
        let name = scope.object.config_map_name();
        let entries = [("prefix", prefix.as_str()), ("prefixRoot", prefix.root())];
        let external = Vec::from_iter(external.iter().map(ToString::to_string)).join(",");
        let external =
            Some(("externalEndpoints", external.as_str())).filter(|(_, it)| !it.is_empty());
        let wanted = output::connection_config_map(target, entries.into_iter().chain(external));
        publish(scope, &name, self.config_map.as_ref(), wanted).await?;
        scope.status.config_map_name = Some(name);
        Ok(())
    }
}

async fn publish<O: Output>(
    scope: &mut TenantScope<'_>,
    name: &str,
    found: Option<&O>,
    mut wanted: O,
) -> Outcome<()> {
    wanted.labels_mut().insert(names::TENANT_LABEL.to_owned(), names::label_value(&scope.key.name));
    let extra = scope.object.spec.output_metadata.clone().unwrap_or_default();
    scope.publish(name, found, &wanted, &extra).await
}

/// The password that `passwordSecretRef` names, if it is set.
pub async fn own_password(scope: &mut TenantScope<'_>) -> Outcome<Option<SecretString>> {
    let Some(reference) = scope.object.spec.password_secret_ref.clone() else { return Ok(None) };
    if reference.name == scope.object.secret_name() {
        let fault = "it names the Secret that the operator writes; keep the password in another, or set spec.secretName";
        return Err(Problem::invalid_field("spec.passwordSecretRef", fault).into());
    }
    let secret = scope.input_secret("spec.passwordSecretRef", &reference.name).await??;
    let (contents, key) = (Contents(&secret), &reference.key);
    let fault = match contents.line(key)? {
        Some(password) if password.len() <= MAX_PASSWORD_BYTES => return Ok(Some(password.into())),
        Some(_) => format!(
            "{key} is longer than the {MAX_PASSWORD_BYTES} bytes that etcd checks; shorten it"
        ),
        None => format!(
            "the key {key} is missing or empty; put the password there, or correct spec.passwordSecretRef.key"
        ),
    };
    Err(contents.invalid(fault).into())
}
