//! A tenant's credentials: which ones it should have, and how a Secret holds them. Pure.

use std::time::Duration;

use api::{CredentialMode, EtcdTenant, ObjectKey, Problem, Reason, names};
use etcd::record::Record;
use etcd::{Login, Target};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use pki::{Authority, Identity, Request, generate_password};
use secrecy::{ExposeSecret, SecretString};

use super::identity;
use crate::clusters::{Issuer, Store};
use crate::gateways::OpenGateway;
use crate::output;
use crate::secret::{CA_CERT, Contents, PASSWORD, TLS_CERT, TLS_KEY, USERNAME};

/// Shows whether someone has edited a generated password. The hash of 190 random bits is safe to publish.
const CHECKSUM: &str = "etcdetcetc.io/password-checksum";
const ROTATED_FOR: &str = "etcdetcetc.io/rotated-for";

#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub username: String,
    pub password: Option<SecretString>,
    /// Whether the operator generated the password.
    pub is_generated: bool,
    pub identity: Option<Identity>,
    /// The value of the rotate annotation that these were made for.
    pub rotation: Option<String>,
}

impl Credentials {
    pub fn login(&self) -> Option<Login> {
        Some(Login { username: self.username.clone(), password: self.password.clone()? })
    }

    pub fn has_password_of(&self, other: &Self) -> bool {
        self.password.as_ref().map(ExposeSecret::expose_secret)
            == other.password.as_ref().map(ExposeSecret::expose_secret)
    }

    /// Whether they have a certificate while the cluster has no working CA. The cluster's probe
    /// of its CA then does not show that etcd accepts the certificate.
    pub fn is_issuer_missing(&self, store: &Store) -> bool {
        self.identity.is_some() && !matches!(store.issuer, Some(Ok(_)))
    }

    /// Whether etcd cannot tell them apart.
    pub fn is_equivalent_to(&self, other: &Self) -> bool {
        self.username == other.username
            && self.has_password_of(other)
            && self.identity == other.identity
    }

    /// The credentials in a published Secret, without the parts that cannot be read.
    pub fn read(secret: &Secret, tenant: &EtcdTenant, record: Option<&Record>) -> Option<Self> {
        let contents = Contents(Some(secret).filter(|secret| output::belongs_to(*secret, tenant))?);
        let password = contents.line(PASSWORD).ok().flatten().map(SecretString::from);
        // A tenant that is restored from a backup has a new UID, and keeps its password. A tenant that
        // is deleted and created again does not, because the deletion removed the user from the record.
        let recorded_uid = record.filter(|it| it.user.is_some()).map(|it| &it.tenant_uid);
        let mut uids = tenant.metadata.uid.iter().chain(recorded_uid);
        let stated = secret.annotations().get(CHECKSUM);
        let is_intact = |password| uids.any(|uid| stated == Some(&checksum(uid, password)));
        let pem = contents.bytes(TLS_CERT).zip(contents.bytes(TLS_KEY));
        Some(Self {
            username: contents.line(USERNAME).ok().flatten().unwrap_or_default().to_owned(),
            is_generated: password.as_ref().is_some_and(is_intact),
            password,
            identity: pem.and_then(|(chain, key)| Identity::from_pem(chain, key).ok()),
            rotation: secret.annotations().get(ROTATED_FOR).cloned(),
        })
    }

    pub fn to_secret(&self, tenant: &EtcdTenant, target: &Target) -> Secret {
        let Self { username, password, is_generated, identity, rotation } = self;
        let mut data = vec![(USERNAME, username.clone().into_bytes())];
        data.extend(password.as_ref().map(|password| (PASSWORD, password.expose_secret().into())));
        data.extend(target.tls.as_ref().map(|tls| (CA_CERT, tls.trust.to_pem().into_bytes())));
        if let Some(identity) = identity {
            data.push((TLS_CERT, identity.chain().to_pem().into_bytes()));
            data.push((TLS_KEY, identity.key_pem().to_vec()));
        }
        let kind = if password.is_some() { "Opaque" } else { "kubernetes.io/tls" };
        let mut secret = output::secret(kind, data);
        let (annotations, uid) = (secret.annotations_mut(), tenant.uid().unwrap_or_default());
        let generated = password.as_ref().filter(|_| *is_generated);
        annotations.extend(generated.map(|it| (CHECKSUM.to_owned(), checksum(&uid, it))));
        annotations.extend(rotation.clone().map(|value| (ROTATED_FOR.to_owned(), value)));
        secret
    }
}

/// Returns the credentials that the tenant should have, and when to check their certificate again.
///
/// The `current` ones, from memory or else from the published Secret, are kept if possible.
pub fn plan(
    tenant: &EtcdTenant,
    (store, gateway): (&Store, Option<&OpenGateway>),
    record: Option<&Record>,
    current: Option<&Credentials>,
    own_password: Option<SecretString>,
    now: Timestamp,
) -> Result<(Credentials, Option<Timestamp>), Problem> {
    let role = identity::role(&ObjectKey::of(tenant));
    let annotation = tenant.annotations().get(names::ROTATE);
    let requested = annotation.map(|value| names::derived(value, "", names::OBJECT_NAME_LIMIT));
    // Removing the annotation does not request a rotation.
    let is_up_to_date = |rotation: &Option<String>| requested.is_none() || requested == *rotation;

    let mut credentials = match tenant.spec.credential_mode {
        CredentialMode::Password => {
            let current = current.filter(|it| is_up_to_date(&it.rotation));
            let generated = current.filter(|it| it.is_generated).and_then(|it| it.password.clone());
            Credentials {
                username: role,
                is_generated: own_password.is_none(),
                password: Some(own_password.or(generated).unwrap_or_else(generate_password)),
                identity: current.and_then(|it| it.identity.clone()),
                rotation: requested.or_else(|| current?.rotation.clone()),
            }
        }
        CredentialMode::Tls => {
            let uid = tenant.metadata.uid.as_ref();
            let record =
                record.filter(|it| Some(&it.tenant_uid) == uid && is_up_to_date(&it.rotation));
            let user = record.and_then(|it| it.user.clone());
            Credentials {
                username: user.unwrap_or_else(|| identity::certificate_user(&role)),
                identity: current.and_then(|it| it.identity.clone()),
                rotation: requested.or_else(|| record?.rotation.clone()),
                ..Credentials::default()
            }
        }
    };
    let renewal = match gateway {
        Some(gateway) => ensure_gateway_certificate(&mut credentials, store, gateway, now)?,
        None => ensure_certificate(&mut credentials, store, now)?,
    };
    Ok((credentials, renewal))
}

/// Returns the certificate, and when to renew it.
fn keep_or_issue(
    authority: &Authority,
    request: &Request,
    held: Option<Identity>,
    now: Timestamp,
) -> Result<(Timestamp, Identity), pki::Error> {
    let dated = |it: Identity| (authority.renewal_time(&it, request.lifetime, now), it);
    let kept = held
        .map(dated)
        .filter(|(due, it)| *due > now && it.leaf().common_name() == request.common_name);
    kept.map_or_else(|| authority.issue(request, now).map(dated), Ok)
}

/// Through a gateway a password needs no certificate, and the gateway's CA signs the others.
fn ensure_gateway_certificate(
    credentials: &mut Credentials,
    store: &Store,
    gateway: &OpenGateway,
    now: Timestamp,
) -> Result<Option<Timestamp>, Problem> {
    const DEFAULT_LIFETIME: Duration = Duration::from_secs(90 * 24 * 3600);
    let held = credentials.identity.take();
    if credentials.password.is_some() {
        return Ok(None);
    }
    let lifetime = store.issuer.iter().flatten().next().map_or(DEFAULT_LIFETIME, |it| it.lifetime);
    let request = Request::client(Some(&credentials.username), lifetime);
    let (renewal, identity) =
        keep_or_issue(&gateway.authority, &request, held, now).map_err(|error| {
            Reason::GatewayNotReady
                .because(format!("the CA of the EtcdGateway {} {error}", gateway.key))
        })?;
    credentials.identity = Some(identity);
    Ok(Some(renewal))
}

/// Keeps, renews or drops the certificate, and returns when to check it again.
fn ensure_certificate(
    credentials: &mut Credentials,
    store: &Store,
    now: Timestamp,
) -> Result<Option<Timestamp>, Problem> {
    // etcd's JSON gateway refuses a certificate with a common name, so a password tenant's has none.
    let common_name = credentials.password.is_none().then_some(credentials.username.as_str());
    let held = credentials.identity.take();
    let held = held.filter(|it| it.leaf().common_name().as_deref() == common_name);
    let unable = |cause: &str| {
        let message =
            format!("the EtcdCluster {} cannot issue certificates: {cause}", store.cluster);
        Reason::CertificatesNotConfigured.because(message)
    };
    let problem = match &store.issuer {
        Some(Ok(Issuer { authority, lifetime, .. })) => {
            let (renewal, identity) =
                keep_or_issue(authority, &Request::client(common_name, *lifetime), held, now)
                    .map_err(|error| unable(&format!("its CA {error}")))?;
            credentials.identity = Some(identity);
            return Ok(Some(renewal));
        }
        Some(Err(fault)) => unable(&fault.message),
        None => unable("its owner has to set spec.tenantCertificates"),
    };

    // Without a working CA the certificate is kept. A TLS tenant fails as soon as the renewal is
    // due, so that the failure is reported while the certificate still works.
    let end = |held: &Identity| {
        if common_name.is_some() { held.leaf().last_third() } else { held.leaf().not_after }
    };
    credentials.identity =
        held.filter(|held| store.connection.target.tls.is_some() && end(held) > now);
    // A password tenant is expected to bring its own certificate only if no CA is configured.
    let is_needed = common_name.is_some() || (store.demands_certificate && store.issuer.is_some());
    match &credentials.identity {
        None if is_needed => Err(problem),
        kept => Ok(kept.as_ref().map(end)),
    }
}

fn checksum(tenant_uid: &str, password: &SecretString) -> String {
    names::hex_digest(format!("{tenant_uid}:{}", password.expose_secret()).as_bytes())
}
