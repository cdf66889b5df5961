//! How much a run that passed has done.

use std::fmt;

#[derive(Debug, Default)]
pub struct Tally {
    pub actions: usize,
    pub tenants: usize,
    pub placed: usize,
    pub moves: usize,
    pub gateway_moves: usize,
    pub drained: usize,
    pub writes: usize,
    pub gateway_writes: usize,
    pub comparisons: usize,
    pub refusals: usize,
    pub restores: usize,
    pub wipes: usize,
    pub sidecar_faults: usize,
    /// Copies that held a write which a rollback took from the tenant's etcd, and were kept.
    pub last_copies: usize,
    /// Tenants that lost their record, and were not Ready until that was accepted.
    pub lost_records: usize,
    /// Tenants that were recovered from a copy.
    pub recoveries: usize,
    /// Revoked credentials that a restore brought back, and that stopped working again.
    pub lockouts: usize,
    /// Revoked credentials that etcd refused at the end.
    pub revocations: usize,
    /// EtcdTenantRestores that completed with the keys of their revision.
    pub tenant_restores: usize,
    /// Those of them that ended before the faults did.
    pub tenant_restores_under_faults: usize,
    /// EtcdTenantRestores that failed, and wrote nothing.
    pub refused_restores: usize,
}

impl Tally {
    pub(crate) fn add(&mut self, other: Self) {
        self.actions += other.actions;
        self.tenants += other.tenants;
        self.placed += other.placed;
        self.moves += other.moves;
        self.gateway_moves += other.gateway_moves;
        self.drained += other.drained;
        self.writes += other.writes;
        self.gateway_writes += other.gateway_writes;
        self.comparisons += other.comparisons;
        self.refusals += other.refusals;
        self.restores += other.restores;
        self.wipes += other.wipes;
        self.sidecar_faults += other.sidecar_faults;
        self.last_copies += other.last_copies;
        self.lost_records += other.lost_records;
        self.recoveries += other.recoveries;
        self.lockouts += other.lockouts;
        self.revocations += other.revocations;
        self.tenant_restores += other.tenant_restores;
        self.tenant_restores_under_faults += other.tenant_restores_under_faults;
        self.refused_restores += other.refused_restores;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = [
            (self.actions, "actions"),
            (self.tenants, "tenants"),
            (self.placed, "of them placed"),
            (self.moves, "moves"),
            (self.gateway_moves, "of them behind the gateway"),
            (self.drained, "of them by a drain"),
            (self.writes, "acknowledged writes"),
            (self.gateway_writes, "of them through the gateway"),
            (self.comparisons, "comparisons of a tenant's keys"),
            (self.refusals, "refusals outside a prefix"),
            (self.restores, "restores of a snapshot"),
            (self.wipes, "wipes"),
            (self.sidecar_faults, "sidecar faults"),
            (self.last_copies, "last copies kept"),
            (self.lost_records, "lost records reported"),
            (self.recoveries, "recoveries from a copy"),
            (self.lockouts, "restored credentials revoked again"),
            (self.revocations, "revoked credentials refused"),
            (self.tenant_restores, "restores of a tenant"),
            (self.tenant_restores_under_faults, "of them under faults"),
            (self.refused_restores, "failed restores that wrote nothing"),
        ];
        f.write_str(&counts.map(|(count, what)| format!("{count} {what}")).join(", "))
    }
}
