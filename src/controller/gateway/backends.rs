//! The etcds that a gateway serves, and its user in each. That user reaches the areas and nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use api::{EtcdTenantMigration, ObjectKey, names};
use etcd::auth::{Access, Change, Grant};
use etcd::gate::ROOT;
use etcd::timeline::Evidence;
use etcd::{Prefix, Target};
use futures::future::join_all;
use gateway::{ClusterConfig, Key};
use jiff::{SignedDuration, Timestamp};
use pki::{Identity, Request};

use super::GatewayScope;
use super::replicas::Observed;
use crate::accounts::account::Account;
use crate::accounts::credentials::Credentials;
use crate::accounts::verify_credentials;
use crate::clusters::{Issuer, Store};
use crate::context::Context;
use crate::gateways::OLDEST_ETCD;
use crate::runtime::{Outcome, ReconcileError};

type Entries = BTreeMap<String, ClusterConfig>;

#[derive(Default)]
pub struct Backends {
    /// The entries whose login has worked, and has not failed on a replica since.
    verified: Entries,
    /// Why a cluster has no entry, or an outdated one.
    pub problems: BTreeMap<String, String>,
}

impl Backends {
    /// An entry for each cluster that names the gateway, or is `in_use` by its tenants. A cluster that
    /// does not answer keeps its `earlier` one.
    pub async fn configure(
        &mut self,
        scope: &mut GatewayScope<'_>,
        key: &Key,
        earlier: Entries,
        in_use: BTreeSet<String>,
    ) -> Entries {
        let (gateway, context) = (scope.key, scope.context);
        let wanted = context.index.clusters.select(|cluster| {
            let (own, named) = (ObjectKey::of(cluster), cluster.gateway());
            own.namespace == gateway.namespace
                && (in_use.contains(&own.name)
                    || (earlier.contains_key(&own.name) && is_in_a_move(context, &own))
                    || named == Some(&gateway.name))
        });
        let wanted = Vec::from_iter(wanted.iter().map(|cluster| ObjectKey::of(&**cluster)));
        let entries = wanted.iter().map(async |cluster| {
            let store = context.registry.latest_store(cluster).ok_or(ReconcileError::Undecided)?;
            entry(
                &store,
                (&gateway.name, key),
                earlier.get(&cluster.name),
                self.verified.get(&cluster.name),
            )
            .await
        });
        let entries = join_all(Vec::from_iter(entries)).await;
        let mut configured = Entries::new();
        self.problems.clear();
        for (ObjectKey { name, .. }, outcome) in wanted.into_iter().zip(entries) {
            match outcome {
                Ok(entry) => {
                    self.verified.insert(name.clone(), entry.clone());
                    configured.insert(name, entry);
                }
                Err(error) => {
                    let kept = earlier.get(&name).cloned();
                    let unusable = kept.is_none().then(|| "it is not Ready".to_owned());
                    let problem = error.problem().map(|it| it.message.clone()).or(unusable);
                    self.problems.extend(problem.map(|problem| (name.clone(), problem)));
                    configured.extend(kept.map(|entry| (name, entry)));
                }
            }
        }
        for (name, entry) in earlier.iter().filter(|(name, _)| !configured.contains_key(*name)) {
            self.verified.remove(name);
            remove_account(context, &gateway.sibling(name), entry).await;
        }
        configured
    }

    /// Acts on what the replicas have found in etcd.
    pub fn take_in(&mut self, scope: &GatewayScope<'_>, observed: &Observed) {
        for (name, report) in observed.ready.iter().flat_map(|(_, report)| &report.clusters) {
            if report.error.as_ref().is_some_and(|error| error.contains("authentication failed")) {
                self.verified.remove(name);
            }
            let store = scope.context.registry.latest_store(&scope.key.sibling(name));
            if let Some(store) =
                store.filter(|store| report.rolled_back.contains(&store.timeline.id))
            {
                store.timeline.mark_broken(Evidence::Gateway);
            }
        }
    }
}

/// Whether a tenant is moving to or from `cluster`, or has just left it. Its clients may still read history there.
fn is_in_a_move(context: &Context, cluster: &ObjectKey) -> bool {
    const GRACE: SignedDuration = SignedDuration::from_mins(5);
    let concerns = |migration: &EtcdTenantMigration| {
        let completed = migration.status.as_ref().and_then(|it| it.completion_time.as_ref());
        migration.blocked_clusters().any(|it| it == cluster)
            || (migration.spec.source == *cluster
                && completed.is_some_and(|it| Timestamp::now() < it.0 + GRACE))
    };
    !context.index.migrations.select(concerns).is_empty()
}

async fn entry(
    store: &Arc<Store>,
    (gateway, key): (&str, &Key),
    earlier: Option<&ClusterConfig>,
    verified: Option<&ClusterConfig>,
) -> Outcome<ClusterConfig> {
    let too_old =
        || api::Reason::InvalidSpec.because(format!("it needs etcd {OLDEST_ETCD} or later"));
    let version = store.version.filter(|version| *version >= OLDEST_ETCD).ok_or_else(too_old)?;
    // Several clusters, of several Kubernetes clusters, may share one etcd.
    let username = format!(
        "etcdetcetc-gateway-{}",
        names::fingerprint(&(&store.owner_id, &store.cluster, gateway))
    );
    let (password, identity) =
        (Some(key.etcd_password(&username)), client_certificate(store, earlier));
    let credentials = Credentials { username, password, identity, ..Credentials::default() };
    let login = credentials.login().ok_or(ReconcileError::Stale)?;
    let admin = &store.connection.target;
    let target = Target {
        tls: admin.tls.as_ref().map(|tls| tls.presenting(credentials.identity.as_ref())),
        ..admin.clone()
    };
    let entry = ClusterConfig::new(store.id.clone(), version.to_string(), &target, &login);

    let (role, areas) = (&credentials.username, Prefix::folder(ROOT));
    let account = Account::observe(&store.connection, role, [role]).await?;
    let changes = account.changes(&Grant::on(&areas, Access::ReadWrite), Some(&credentials));
    store.connection.change_auth(&changes).await?;
    if !changes.is_empty() || verified != Some(&entry) {
        verify_credentials::verify(store, role, &areas, &credentials, true).await?;
    }
    Ok(entry)
}

/// The certificate for an etcd that demands one. The cluster's own CA issues it without a name, so
/// that it has no rights. Without such a CA only the admin's is known to work.
fn client_certificate(store: &Store, earlier: Option<&ClusterConfig>) -> Option<Identity> {
    let admin = store.connection.target.tls.as_ref().filter(|_| store.demands_certificate)?;
    let (held, now) =
        (earlier.and_then(|it| it.identity.as_ref()?.identity().ok()), Timestamp::now());
    match &store.issuer {
        Some(Ok(Issuer { authority, lifetime, .. })) => {
            let is_current = |it: &Identity| {
                it.leaf().common_name().is_none()
                    && authority.renewal_time(it, *lifetime, now) > now
            };
            held.filter(is_current)
                .or_else(|| authority.issue(&Request::client(None, *lifetime), now).ok())
        }
        Some(Err(_)) => held,
        None => admin.identity.clone(),
    }
}

/// If etcd does not answer, the user stays. Its password is then known to nobody but this gateway.
pub async fn remove_account(context: &Context, cluster: &ObjectKey, entry: &ClusterConfig) {
    let Some(store) = context.registry.latest_store(cluster) else { return };
    let name = || entry.username.clone();
    let changes = [Change::DeleteUser { user: name() }, Change::DeleteRole { role: name() }];
    if let Err(error) = store.connection.change_auth(&changes).await {
        tracing::warn!(%cluster, %error, "Cannot delete the etcd user of a gateway");
    }
}
