//! A gateway's CA and its key, in the Secret `<name>-gateway-keys`, and its server certificate.

use std::time::Duration;

use api::{Problem, Reason};
use etcd::Endpoint;
use gateway::Key;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use pki::{Authority, Bundle, Identity, Purpose, Request};
use secrecy::{ExposeSecret, SecretString};

use super::GatewayScope;
use super::objects::{self, Layout};
use crate::output;
use crate::runtime::{Outcome, PendingEvent};
use crate::secret::{CA_CERT, Contents, TLS_CERT, TLS_KEY};

const DAY: u64 = 24 * 3600;
/// Clients load a CA only when they start, so it is made to outlast them all.
const CA_LIFETIME: Duration = Duration::from_secs(30 * 365 * DAY);
const SERVER_LIFETIME: Duration = Duration::from_secs(90 * DAY);
const KEY: &str = "gateway.key";

#[derive(Clone)]
pub struct Keys {
    pub authority: Authority,
    key: SecretString,
}

impl Keys {
    pub fn key(&self) -> Key {
        Key::new(self.key.expose_secret())
    }

    fn read(secret: Contents<'_>) -> Result<Self, Problem> {
        let missing = || {
            secret.invalid(format!(
                "it has no {KEY}; restore the Secret, or delete it to have new keys made"
            ))
        };
        Ok(Self {
            authority: secret.authority(Timestamp::now())?,
            key: secret.line(KEY)?.ok_or_else(missing)?.into(),
        })
    }
}

fn cannot_sign(error: pki::Error) -> Problem {
    Reason::InvalidSecret.because(format!("the gateway's CA {error}"))
}

/// `known` are the keys from the last reconcile. `has_served` says that clients may hold earlier ones.
pub async fn ensure(
    scope: &mut GatewayScope<'_>,
    layout: &Layout,
    known: Option<&Keys>,
    has_served: bool,
) -> Outcome<Keys> {
    let name = layout.keys_secret();
    if let Some(found) = scope.read::<Secret>(&scope.key.sibling(&name)).await? {
        output::check_ownership(Some(&found), &*scope.object)?;
        return Ok(Keys::read(Contents(&found))?);
    }
    let keys = match known {
        Some(known) => known.clone(),
        None => Keys {
            authority: Authority::generate("gateway", CA_LIFETIME, Timestamp::now())
                .map_err(cannot_sign)?,
            key: pki::generate_password(),
        },
    };
    let identity = keys.authority.identity();
    let data = [
        (TLS_CERT, identity.chain().to_pem().into_bytes()),
        (TLS_KEY, identity.key_pem().to_vec()),
        (KEY, keys.key.expose_secret().into()),
    ];
    objects::ensure_secret(scope, layout, &name, None, data).await?;
    if has_served && known.is_none() {
        let message = format!(
            "the Secret {name} was missing, so the gateway has a new CA; restart its tenants' clients"
        );
        scope.emit(PendingEvent::warning("KeysReplaced", message));
    }
    Ok(keys)
}

/// The server's certificate, and the CAs that clients need for it. `held` is what it has now.
pub async fn server_certificate(
    scope: &mut GatewayScope<'_>,
    layout: &Layout,
    keys: &Keys,
    external: &[Endpoint],
    held: Option<&(Identity, Bundle)>,
) -> Outcome<Result<(Identity, Bundle), Problem>> {
    let now = Timestamp::now();
    let external = external.iter().map(|endpoint| endpoint.host().to_owned());
    if let Some(reference) = scope.object.spec.server_secret_ref.clone() {
        let hosts = Vec::from_iter(external.chain([layout.endpoint.host().to_owned()]));
        let secret = scope.input_secret("spec.serverSecretRef", &reference.name).await?;
        return Ok(secret.and_then(|secret| supplied(Contents(&secret), &hosts, now)));
    }
    let (authority, hosts) =
        (&keys.authority, Vec::from_iter(layout.hosts.iter().cloned().chain(external)));
    let is_current = |it: &&Identity| {
        authority.renewal_time(it, SERVER_LIFETIME, now) > now
            && hosts.iter().all(|host| it.leaf().check_name(host).is_ok())
    };
    let identity = match held.map(|(identity, _)| identity).filter(is_current) {
        Some(kept) => Ok(kept.clone()),
        None => {
            authority.issue(&Request { common_name: None, hosts, lifetime: SERVER_LIFETIME }, now)
        }
    };
    Ok(identity.map(|identity| (identity, authority.anchor())).map_err(cannot_sign))
}

fn supplied(
    secret: Contents<'_>,
    hosts: &[String],
    now: Timestamp,
) -> Result<(Identity, Bundle), Problem> {
    let missing = || secret.invalid(format!("it needs {TLS_CERT}, {TLS_KEY} and {CA_CERT}"));
    let (identity, trust) = secret.identity(now)?.zip(secret.trust()?).ok_or_else(missing)?;
    let checked = identity.chain().check_against(&trust, &[Purpose::Server], now);
    let checked =
        checked.and_then(|()| hosts.iter().try_for_each(|host| identity.leaf().check_name(host)));
    checked
        .map_err(|error| secret.invalid(format!("{TLS_CERT} {error}")))
        .map(|()| (identity, trust))
}
