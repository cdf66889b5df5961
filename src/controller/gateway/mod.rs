//! The reconciler of `EtcdGateway`. It writes the replicas' configuration, runs them, and publishes
//! what they serve for tenants.

mod backends;
mod keys;
mod objects;
mod replicas;

use std::sync::Arc;
use std::time::Duration;

use api::{ConditionType, EtcdGateway, ObjectKey, Problem, Reason, names};
use etcd::Endpoint;
use gateway::{CONFIG_FILE, Config};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Pod, Secret, Service};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;

use self::backends::Backends;
use self::keys::Keys;
use self::objects::Layout;
use crate::context::Context;
use crate::gateways::{OpenGateway, Replicas};
use crate::runtime::{
    Backoff, Outcome, ReconcileError, Reconciler, Scope, Topic, Watches, is_abandoned,
    is_terminating,
};
use crate::secret::Contents;
use crate::{output, pods};

/// How soon to ask again while a replica lacks the configuration, or an etcd.
const POLL: Backoff =
    Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(2) };

type GatewayScope<'a> = Scope<'a, EtcdGateway>;

pub fn watch(watches: &mut Watches<Context>, context: &Context) {
    let label = names::GATEWAY_LABEL;
    watches.announce_labelled::<Deployment>(context.served(), label);
    watches.announce_labelled::<Pod>(context.served(), label);
    watches.announce_labelled::<Service>(context.served(), label);
    watches.announce_labelled::<PodDisruptionBudget>(context.served(), label);
}

pub struct GatewayReconciler {
    context: Arc<Context>,
    key: ObjectKey,
    /// They restore a Secret that was deleted. With the UID of the gateway that they belong to.
    keys: Option<(Option<String>, Keys)>,
    backends: Backends,
    /// Whether every replica had the configuration at the last look.
    is_loaded: bool,
    /// The reconciles in a row that found the replicas unsettled.
    polls: u32,
}

impl Drop for GatewayReconciler {
    fn drop(&mut self) {
        self.context.gateways.withdraw(&self.key);
    }
}

impl Reconciler for GatewayReconciler {
    type Object = EtcdGateway;

    async fn reconcile(&mut self, scope: &mut GatewayScope<'_>) -> Outcome<String> {
        scope.waker.wake_within(scope.context.settings.health_interval);
        scope.follow(Topic::labelled(names::GATEWAY_LABEL, scope.key));
        scope.follow_all_clusters();
        let layout = Layout::new(&scope.object, &scope.context.settings);
        let tenants = scope
            .context
            .index
            .tenants
            .select(|it| crate::index::gateway_in_use(it).as_ref() == Some(scope.key));
        scope.status.tenants = tenants.len() as i64;
        let is_deleting = is_terminating(&*scope.object);
        if !is_deleting {
            scope.add_finalizer().await?;
        } else if tenants.is_empty() || is_abandoned(&*scope.object) {
            return self.finalize(scope, &layout).await;
        }
        let in_use = tenants
            .iter()
            .filter_map(|tenant| Some(tenant.current_cluster()?.name.clone()))
            .collect();
        let outcome = Box::pin(self.serve(scope, &layout, in_use)).await;
        match tenants.first().filter(|_| is_deleting) {
            Some(first) => Err(ReconcileError::Waiting(Reason::TenantsRemain.because(format!(
                "deletion waits for {} tenants, such as {}; delete them, or cut them off by annotating this gateway with {}=true",
                tenants.len(), ObjectKey::of(&**first), names::ABANDON
            )))),
            None => outcome,
        }
    }

    /// The replicas go on serving, but nobody watches them.
    async fn while_paused(&mut self, scope: &mut GatewayScope<'_>) -> Outcome<()> {
        scope.context.gateways.publish(&scope.object, Err(Reason::Paused), Replicas::default());
        Ok(())
    }

    async fn while_unreadable(scope: &mut GatewayScope<'_>) -> Outcome<()> {
        scope.context.gateways.publish(
            &scope.object,
            Err(Reason::InvalidSpec),
            Replicas::default(),
        );
        Ok(())
    }
}

impl GatewayReconciler {
    pub fn new(context: &Arc<Context>, key: &ObjectKey) -> Self {
        let (context, key) = (Arc::clone(context), key.clone());
        Self { context, key, keys: None, backends: Backends::default(), is_loaded: false, polls: 0 }
    }

    async fn serve(
        &mut self,
        scope: &mut GatewayScope<'_>,
        layout: &Layout,
        in_use: std::collections::BTreeSet<String>,
    ) -> Outcome<String> {
        (scope.status.endpoint, scope.status.selector) =
            (Some(layout.endpoint.to_string()), Some(layout.selector()));
        let (gateway, config, fault) =
            self.configure(scope, layout, in_use).await.inspect_err(|error| {
                // A failure of the API server says nothing about the replicas.
                if let ReconcileError::Stalled(problem) = error {
                    scope.context.gateways.publish(
                        &scope.object,
                        Err(problem.reason),
                        Replicas::default(),
                    );
                }
            })?;
        // A mistake in the spec leaves the running replicas, and their tenants, as they are.
        let workload = match pods::check_resources("spec.pod", &scope.object.spec.pod) {
            Ok(()) => objects::ensure_workload(scope, layout).await,
            Err(problem) => Err(problem.into()),
        };
        let observed = replicas::observe(scope, layout, &config).await?;
        (scope.status.replicas, scope.status.ready_replicas) =
            (observed.pods as i32, observed.ready.len() as i32);
        self.backends.take_in(scope, &observed);
        let was_loaded = std::mem::replace(&mut self.is_loaded, observed.is_configured(&config));
        if self.is_loaded && !was_loaded {
            scope.waker.wake();
        }
        let degraded =
            observed.degraded(scope.object.spec.replicas, &config, &self.backends.problems);
        self.polls = if observed.is_settled(&config) { 0 } else { self.polls.saturating_add(1) };
        if self.polls > 0 {
            scope.waker.wake_within(POLL.after(self.polls / 4));
        }
        scope.set(ConditionType::Degraded, degraded);
        let ready = observed.ready.iter().map(|(replica, _)| replica.clone()).collect();
        let addresses = Replicas { ready, has_silent_one: observed.has_silent_pod };
        let gateway = OpenGateway { served: observed.served(&config), ..gateway };
        scope.context.gateways.publish(&scope.object, Ok(gateway), addresses);
        workload.and(fault.map_or(Ok(()), |problem| Err(problem.into())))?;
        observed.check_ready().map_err(ReconcileError::Waiting)?;
        Ok("a replica serves".to_owned())
    }

    /// Writes the replicas' Secret. The problem is that of a certificate or an endpoint that was left out.
    async fn configure(
        &mut self,
        scope: &mut GatewayScope<'_>,
        layout: &Layout,
        in_use: std::collections::BTreeSet<String>,
    ) -> Outcome<(OpenGateway, Config, Option<Problem>)> {
        let found = scope.read::<Secret>(&scope.key.sibling(&layout.name)).await?;
        output::check_ownership(found.as_ref(), &*scope.object)?;
        let earlier =
            found.as_ref().and_then(|it| Config::parse(Contents(it).bytes(CONFIG_FILE)?).ok());
        let uid = scope.object.metadata.uid.clone();
        let known = self.keys.as_ref().filter(|(of, _)| *of == uid).map(|(_, keys)| keys);
        let has_served = earlier.is_some() || scope.status.tenants > 0;
        let keys = keys::ensure(scope, layout, known, has_served).await?;
        let (_, keys) = &*self.keys.insert((uid, keys));
        let (mut external_endpoints, mut fault) = external_endpoints(&scope.object);
        let held = found.as_ref().zip(earlier.as_ref()).and_then(|(secret, config)| {
            Some((config.server.identity().ok()?, Contents(secret).trust().ok()??))
        });
        let (server, trust) = match (
            keys::server_certificate(scope, layout, keys, &external_endpoints, held.as_ref())
                .await?,
            held,
        ) {
            // Clients need both CAs until every replica shows the new certificate.
            (Ok((server, trust)), Some((old, trusted)))
                if !(trust.covers(&trusted) || self.is_loaded && server == old) =>
            {
                (server, trust.union(&trusted))
            }
            (Ok(wanted), _) => wanted,
            (Err(problem), Some(held)) => {
                fault = Some(problem);
                held
            }
            (Err(problem), None) => return Err(problem.into()),
        };
        external_endpoints.retain(|endpoint| server.leaf().check_name(endpoint.host()).is_ok());
        let mut config = Config::new(
            scope.key.name.clone(),
            keys.key(),
            gateway::Pem::of(&server),
            keys.authority.anchor().to_pem(),
        );
        let earlier = earlier.map(|config| config.clusters).unwrap_or_default();
        config.clusters = self.backends.configure(scope, &config.key, earlier, in_use).await;
        let data = [
            (CONFIG_FILE, serde_json::to_vec(&config).unwrap_or_default()),
            (crate::secret::CA_CERT, trust.to_pem().into_bytes()),
        ];
        objects::ensure_secret(scope, layout, &layout.name, found.as_ref(), data).await?;
        let gateway = OpenGateway {
            key: scope.key.clone(),
            endpoint: layout.endpoint.clone(),
            external_endpoints,
            trust,
            authority: keys.authority.clone(),
            secret: keys.key(),
            served: Default::default(),
        };
        Ok((gateway, config, fault))
    }

    /// Its objects have no owner reference: with one, a foreground deletion would stop it under its tenants.
    async fn finalize(&mut self, scope: &mut GatewayScope<'_>, layout: &Layout) -> Outcome<String> {
        scope.confirm_current().await?;
        let secret = scope.read::<Secret>(&scope.key.sibling(&layout.name)).await?;
        let config = secret.and_then(|it| Config::parse(Contents(&it).bytes(CONFIG_FILE)?).ok());
        for (cluster, entry) in config.iter().flat_map(|config| &config.clusters) {
            backends::remove_account(scope.context, &scope.key.sibling(cluster), entry).await;
        }
        objects::delete_all(scope, layout).await?;
        scope.remove_finalizer().await?;
        Ok(String::new())
    }
}

/// Those that can be used, and what is wrong with the first other one.
fn external_endpoints(gateway: &EtcdGateway) -> (Vec<Endpoint>, Option<Problem>) {
    let parse = |(index, text): (usize, &String)| {
        let endpoint = Endpoint::parse(text, true).and_then(|it| {
            if it.tls { Ok(it) } else { Err("is not https, and a gateway always uses TLS") }
        });
        endpoint.map_err(|fault| {
            Reason::InvalidSpec.because(format!("spec.externalEndpoints[{index}] {fault}"))
        })
    };
    let parsed = gateway.spec.external_endpoints.iter().enumerate().map(parse);
    (parsed.clone().flatten().collect(), parsed.filter_map(Result::err).next())
}
