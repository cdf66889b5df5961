//! Probes etcd's ports with the access that a tenant has.
//!
//! etcd logs each refused handshake, so the results are cached until their inputs change or a resync is due.

use std::sync::Arc;

use api::{ConditionStatus, ConditionUpdate, Problem, Reason};
use etcd::health::{Health, Member};
use etcd::{Connection, Endpoint, Error, Target, peer, transport};
use futures::future::join_all;
use jiff::Timestamp;
use pki::{Identity, Purpose, Request};
use tokio::time::Instant;

use crate::clusters::Issuer;
use crate::context::Context;

const PROBE_LIFETIME: std::time::Duration = std::time::Duration::from_secs(3600);

#[derive(Clone)]
pub struct ProbeResults {
    pub demands_certificate: bool,
    pub peer_isolation: ConditionUpdate,
    /// Why the CA for tenants cannot be used.
    ca_fault: Option<Problem>,
    /// Whether etcd takes the largest requests of a gateway. Absent if it has none, or did not answer.
    pub has_room_for_gateway: Option<bool>,
    is_conclusive: bool,
    /// Why it is not known whether etcd's JSON gateway would give tenants a user's rights.
    unanswered: Option<Error>,
}

impl ProbeResults {
    /// Keeps from `earlier` what this probe could not find out.
    fn fill_in(&mut self, earlier: Self, [old, new]: [Option<&Issuer>; 2]) {
        self.demands_certificate |= earlier.demands_certificate;
        if old.is_some() && earlier.obstacle_to_issuing().is_none() {
            self.unanswered = None;
        }
        self.ca_fault = self.ca_fault.take().or(earlier.ca_fault.filter(|_| old == new));
    }

    /// Why no certificate may be issued. One cannot be taken back, so a doubt is enough.
    pub fn obstacle_to_issuing(&self) -> Option<Problem> {
        let doubt = |error| {
            Reason::Unreachable.because(format!(
                "it is not yet known whether etcd's JSON gateway would let a certificate's holder act as an etcd user: {error}; \
                 if this lasts, reissue the server's certificate with a common name that is no etcd user"
            ))
        };
        self.ca_fault.clone().or_else(|| self.unanswered.as_ref().map(doubt))
    }
}

#[derive(PartialEq)]
struct Inputs {
    target: Target,
    issuer: Option<Issuer>,
    has_gateway: bool,
    /// Each member's peer URLs, and whether it answers. A member that restarted may have other flags.
    members: Vec<(Vec<String>, bool)>,
}

#[derive(Default)]
pub struct Probes(Option<(Inputs, Instant, ProbeResults)>);

impl Probes {
    pub async fn results(
        &mut self,
        context: &Context,
        connection: &Arc<Connection>,
        health: &Health,
        issuer: Option<&Result<Issuer, Problem>>,
        has_gateway: bool,
    ) -> ProbeResults {
        let summary = |member: &Member| (member.peer_urls.clone(), member.contact.is_some());
        let inputs = Inputs {
            target: connection.target.clone(),
            issuer: issuer.and_then(|issuer| issuer.as_ref().ok()).cloned(),
            has_gateway,
            members: health.members.iter().map(summary).collect(),
        };
        if let Some((known, until, results)) = &self.0
            && *known == inputs
            && Instant::now() < *until
        {
            return results.clone();
        }
        let mut results = probe(&inputs, connection, health).await;
        if let Some((known, _, earlier)) = self.0.take().filter(|_| !results.is_conclusive) {
            results.fill_in(earlier, [known.issuer.as_ref(), inputs.issuer.as_ref()]);
        }
        let settings = &context.settings;
        // Probe again soon, since tenants wait until etcd trusts their CA.
        let is_urgent = results.ca_fault.is_some() || !results.is_conclusive;
        let ttl = if is_urgent { settings.health_interval / 2 } else { settings.resync_interval };
        self.0.insert((inputs, Instant::now() + ttl, results)).2.clone()
    }
}

async fn probe(inputs: &Inputs, connection: &Connection, health: &Health) -> ProbeResults {
    let issued = inputs.issuer.as_ref().map(|issuer| {
        issuer.authority.issue(&Request::client(None, PROBE_LIFETIME), Timestamp::now())
    });
    let issued: Result<Option<Identity>, pki::Error> = issued.transpose();
    let identity = issued.as_ref().ok().and_then(Option::as_ref);
    let presenting = |identity| connection.target.tls.as_ref().map(|tls| tls.presenting(identity));
    let (anonymous_tls, tenant_tls) =
        (presenting(None), identity.and_then(|_| presenting(identity)));
    let (mut anonymous, mut certified) = (Vec::new(), Vec::new());
    // Every member is probed, since each loads a new CA only when it restarts.
    for (link, _) in health.members.iter().filter_map(|member| member.contact.as_ref()) {
        let endpoint = &link.endpoint;
        anonymous.extend(anonymous_tls.as_ref().map(|tls| transport::check(endpoint, Some(tls))));
        // This fails if etcd refuses the certificate, and else gives the user that the JSON gateway acts as.
        certified
            .extend(tenant_tls.as_ref().map(|tls| connection.json_gateway_user(endpoint, tls)));
    }
    let peers = peer_isolation(&health.members, identity);
    let (anonymous, certified, peer_isolation) =
        tokio::join!(join_all(anonymous), join_all(certified), peers);
    let is_refusal = |answer: &_| matches!(answer, &Err(Error::CertificateRefused(_)));
    let ca_fault = match &issued {
        Err(error) => Some(format!("the CA of spec.tenantCertificates {error}")),
        Ok(_) if certified.iter().any(is_refusal) => inputs.issuer.as_ref().map(explain_refusal),
        Ok(_) => certified.iter().flatten().flatten().next().map(|user| format!(
            "any certificate would let its holder act as the user {user:.64}, since etcd's JSON gateway acts under the server's common name; \
             reissue the server's certificate with a common name that is no etcd user, or start etcd with --enable-grpc-gateway=false"
        )),
    };
    let errors = anonymous.iter().filter_map(|answer| answer.as_ref().err());
    let mut errors = errors.chain(certified.iter().filter_map(|answer| answer.as_ref().err()));
    let is_transient = |error: &Error| error.is_member_failure() || *error == Error::AuthChanged;
    let unanswered = certified.iter().filter_map(|answer| answer.clone().err()).find(is_transient);
    let has_room_for_gateway = match inputs.has_gateway {
        true => connection.has_room_for_gateway().await.ok(),
        false => None,
    };
    ProbeResults {
        has_room_for_gateway,
        demands_certificate: anonymous.contains(&Err(Error::CertificateRequired)),
        is_conclusive: !errors.any(is_transient),
        unanswered: unanswered.filter(|_| !certified.iter().any(Result::is_ok)),
        peer_isolation,
        ca_fault: ca_fault.map(|message| Reason::InvalidSecret.because(message)),
    }
}

/// etcd sends the same alert whatever is wrong with a certificate.
fn explain_refusal(issuer: &Issuer) -> String {
    match issuer.authority.identity().chain().check_purpose(Purpose::Client) {
        Err(error) => format!("the CA of spec.tenantCertificates {error}"),
        Ok(()) => "etcd does not trust the CA of spec.tenantCertificates; add it to --trusted-ca-file on every member, and restart them. \
                   If it or its root is there, check that the root's extended key usage, if any, has clientAuth".to_owned(),
    }
}

async fn peer_isolation(members: &[Member], identity: Option<&Identity>) -> ConditionUpdate {
    let urls = members.iter().flat_map(|member| &member.peer_urls);
    let conditions = join_all(urls.map(|url| try_peer_port(url, identity))).await;
    let first = |status: ConditionStatus| {
        conditions.iter().flatten().find(|condition| condition.status == status).cloned()
    };
    first(ConditionStatus::False).or_else(|| first(ConditionStatus::Unknown)).unwrap_or_else(|| {
        ConditionStatus::True.because("Refused", "the peer ports refuse tenants")
    })
}

/// Returns `None` if the port refuses tenants.
async fn try_peer_port(url: &str, identity: Option<&Identity>) -> Option<ConditionUpdate> {
    let attempt = async {
        let endpoint =
            Endpoint::parse(url, true).map_err(|fault| Error::Unreachable(fault.to_owned()))?;
        if peer::admits(&endpoint, None).await? {
            return Ok(Some(ConditionStatus::False.because("PeerPortOpen", format!(
                "{url} asks for no certificate, and peer traffic bypasses every permission; use --peer-client-cert-auth, or keep tenants away with a firewall"
            ))));
        }
        if identity.is_some() && peer::admits(&endpoint, identity).await? {
            return Ok(Some(ConditionStatus::False.because("SharedCA", format!(
                "{url} takes tenants' certificates, and peer traffic bypasses every permission; issue them from a CA that etcd trusts for clients only"
            ))));
        }
        Ok::<_, Error>(None)
    };
    attempt.await.unwrap_or_else(|_| {
        let message =
            format!("the operator cannot reach {url}; make sure that tenants cannot either");
        Some(ConditionStatus::Unknown.because("PeerPortUnreachable", message))
    })
}
