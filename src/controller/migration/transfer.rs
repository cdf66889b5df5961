//! What a migration changes about the way in which its tenant is served. Pure.

use etcd::Prefix;
use etcd::record::{MigrationId, Record, State};

use crate::clusters::Store;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub prefix: Prefix,
    /// The names of the gateways that serve the tenant before and after.
    pub source_gateway: Option<String>,
    pub target_gateway: Option<String>,
    /// Whether they are one gateway, so that no client notices.
    pub is_transparent: bool,
    /// Whether the tenant stays on its etcd.
    pub is_in_place: bool,
}

impl Transfer {
    /// A copy that `migration` has begun keeps its layout, whatever its cluster says by now.
    pub fn new(
        (source, at_source): (&Store, &Record),
        (target, at_target): (&Store, Option<&Record>),
        migration: &MigrationId,
    ) -> Self {
        let gateway = |record: &Record| record.area.as_ref().map(|area| area.gateway.clone());
        let begun = at_target.filter(|it| is_copy_of(it, migration));
        let source_gateway = gateway(at_source);
        let target_gateway = begun.map_or_else(|| target.policy.gateway.clone(), gateway);
        let is_transparent = source_gateway.is_some()
            && source_gateway == target_gateway
            && source.cluster.namespace == target.cluster.namespace;
        let (prefix, is_in_place) = (at_source.prefix.clone(), source.cluster == target.cluster);
        Self { prefix, source_gateway, target_gateway, is_transparent, is_in_place }
    }

    /// Whether the target's revision has to be raised, if revisions are to be preserved. A gateway adds an offset instead.
    pub fn needs_filler(&self) -> bool {
        self.target_gateway.is_none()
    }
}

pub fn is_copy_of(record: &Record, own: &MigrationId) -> bool {
    matches!(&record.state, State::Incoming { migration, .. } if migration == own)
}
