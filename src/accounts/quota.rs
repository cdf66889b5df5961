//! Compares a tenant's measured usage with its quota. Pure.

use api::{ConditionStatus, ConditionUpdate, Problem, QuotaAction, Reason, Usage};
use etcd::auth::Access;

use crate::clusters::Quota;

#[derive(Clone, Copy)]
pub struct QuotaUsage {
    pub quota: Option<Quota>,
    pub usage: Option<Usage>,
    /// A restore keeps the tenant read-only, whatever its size.
    pub is_restoring: bool,
    /// A gateway refuses single puts, so the tenant never becomes read-only.
    pub has_gateway: bool,
}

impl QuotaUsage {
    fn exceeded(self) -> Option<Quota> {
        let used = self.usage?.bytes.unsigned_abs();
        self.quota.filter(|quota| used > quota.bytes)
    }

    /// The message omits the usage, so that the condition does not change with each measurement.
    pub fn excess(self) -> Option<Problem> {
        let Quota { bytes, action } = self.exceeded()?;
        Some(Reason::QuotaExceeded.because(match action {
            QuotaAction::Warn => format!("the tenant holds more than its quota of {bytes} bytes; delete keys, or ask the cluster's owner for more"),
            QuotaAction::ReadOnly if self.has_gateway => format!(
                "the tenant holds more than its quota of {bytes} bytes, so puts that add to it are refused; delete keys, or ask the cluster's owner for more"
            ),
            QuotaAction::ReadOnly => format!(
                "the tenant holds more than its quota of {bytes} bytes, and is read-only until the cluster's owner raises it or deletes keys"
            ),
        }))
    }

    pub fn access(self) -> Access {
        match self.exceeded() {
            _ if self.is_restoring => Access::Read,
            Some(Quota { action: QuotaAction::ReadOnly, .. }) if !self.has_gateway => Access::Read,
            _ => Access::ReadWrite,
        }
    }

    pub fn condition(self) -> Option<ConditionUpdate> {
        let quota = self.quota.filter(|_| self.usage.is_some())?;
        Some(match self.excess() {
            Some(problem) => (&problem).into(),
            None => ConditionStatus::True
                .because("WithinQuota", format!("the quota is {} bytes", quota.bytes)),
        })
    }
}
