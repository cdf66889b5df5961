//! The reconciler of `EtcdTenant`. Its decisions are pure functions in [`plan`].
//!
//! Each step is saved before the next one depends on it: the cluster in the status, then the record
//! in etcd, then the user and the role. Credentials are published only after they are verified.

mod copies;
mod deletion;
mod drift_check;
mod gated;
mod importing;
mod loss;
mod outputs;
mod paused;
mod place;
mod plan;
mod record;
mod report;
mod restoring;
mod serve;
mod usage;
mod verifier;

use std::ops::Range;
use std::sync::LazyLock;

use api::{ConditionStatus, ConditionType, EtcdTenant, ObjectKey, TenantStatus};
use tokio::time::Instant;

use self::drift_check::Baseline;
use self::usage::{Measurement, UsageMeter};
use self::verifier::Verifier;
use crate::accounts::locate;
use crate::context::Context;
use crate::runtime::{Outcome, Reconciler, Scope, is_terminating};

/// A little less than the resync interval, which by default is also the TTL of etcd's tokens.
const NEXT_RESYNC: Range<f64> = 0.8..0.86;

type TenantScope<'a> = Scope<'a, EtcdTenant>;

fn is_migrating(status: &TenantStatus) -> bool {
    status.conditions.is(ConditionType::Migrating, ConditionStatus::True)
}

/// A migrating tenant skips the queues: it may be fenced or have just moved, so clients are waiting.
fn is_urgent(tenant: &EtcdTenant) -> bool {
    tenant.status.as_ref().is_some_and(is_migrating)
}

pub struct TenantReconciler {
    verifier: Verifier,
    meter: UsageMeter,
    /// When to verify the credentials and measure the usage again.
    resync_at: Instant,
    /// Counts the drift checks. It starts at random, to spread the tenants' TLS handshakes.
    round: u64,
    baseline: Option<Baseline>,
    is_placed: bool,
    /// Set by a drift check that found only the usage changed, for the reconcile that it triggers.
    measured: Option<Measurement>,
}

impl TenantReconciler {
    pub fn new(context: &Context) -> Self {
        Self {
            verifier: Verifier::default(),
            meter: UsageMeter::default(),
            // Spread over an interval, so that the tenants do not all log in at once after a restart.
            resync_at: resync_time(context, 0.0..0.86),
            round: rand::random::<u32>().into(),
            baseline: None,
            is_placed: false,
            measured: None,
        }
    }
}

impl Reconciler for TenantReconciler {
    type Object = EtcdTenant;

    const RESYNCS_PER_RECONCILE: u32 = 12;

    fn limited_by(tenant: &EtcdTenant) -> Option<ObjectKey> {
        (!is_urgent(tenant)).then(|| locate::expected_cluster(tenant))
    }

    async fn reconcile(&mut self, scope: &mut TenantScope<'_>) -> Outcome<String> {
        self.baseline = None;
        let measured = self.measured.take();
        // A drift check that got as far as measuring has just verified the credentials.
        self.verifier.is_due |= scope.due_since >= self.resync_at && measured.is_none();
        if is_terminating(&*scope.object) {
            return deletion::finish(scope).await;
        }
        scope.add_finalizer().await?;
        place::ensure_placed(scope, &mut self.is_placed).await?;
        let outcome = self.serve(scope, measured).await;
        report::backup(scope);
        if scope.object.spec.cluster_selector.is_some()
            && outcome.is_ok()
            && scope.status.cluster != scope.object.placed_on()
        {
            scope.waker.wake();
        }
        outcome
    }

    async fn while_paused(&mut self, scope: &mut TenantScope<'_>) -> Outcome<()> {
        self.enforce_policy(scope).await
    }

    async fn drift_check(&mut self, context: &Context) {
        self.wait_for_drift(context).await;
    }
}

/// A random time that is `fractions` of the resync interval from now.
///
/// It is rounded up to a tick that all tenants share, because checks cost far less in batches.
/// Fewer ticks would bunch the logins that follow a restart.
fn resync_time(context: &Context, fractions: Range<f64>) -> Instant {
    const TICKS_PER_INTERVAL: u32 = 50;
    static FIRST_TICK: LazyLock<Instant> = LazyLock::new(Instant::now);
    let interval = context.settings.resync_interval;
    let tick = interval / TICKS_PER_INTERVAL;
    let wait = FIRST_TICK.elapsed() + interval.mul_f64(rand::random_range(fractions));
    *FIRST_TICK + tick.mul_f64(wait.div_duration_f64(tick).ceil())
}
