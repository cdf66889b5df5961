//! The calls that hand a tenant from one etcd to another, and the recovery from a cutover that was cut short.
//!
//! The caller holds the tenant's reconcile lock, so no other cutover of this tenant is running.

use std::time::Duration;

use api::{EtcdTenant, ObjectKey};
use etcd::Error;
use etcd::auth::{Access, Change, Grant};
use etcd::gate::{Gate, GateState};
use etcd::record::{Guards, MigrationId, Record, State};

use super::Tenancy;
use super::quota::QuotaUsage;
use crate::runtime::{Outcome, ReconcileError};

/// The tenant's record, and its role or its gate, on one etcd. A write that fails may still be applied, even much later.
pub trait Side {
    /// The record's state as last read or written.
    fn state(&self) -> Option<&State>;
    async fn reload(&mut self) -> Outcome<()>;
    /// Writes the record unless it has changed. That fails every earlier swap that is still in flight.
    async fn swap(&mut self, state: State) -> etcd::Result<()>;
    /// Stops the tenant's writes, and returns a revision above which it has none. A gateway lifts
    /// the fence by itself within `max_pause`.
    async fn fence(&mut self, max_pause: Duration) -> etcd::Result<i64>;
    /// Whether the tenant cannot write.
    async fn is_fenced(&self) -> etcd::Result<bool>;
    /// Like `swap`, for the state that makes a move final. It also fails if the gate's fence was lifted.
    async fn commit(&mut self, moved: State, target: &mut Self) -> etcd::Result<()>;
    /// A revision above which a tenant that is fenced has no write.
    async fn revision(&self) -> etcd::Result<i64>;
    async fn grant(&self, access: Access) -> etcd::Result<()>;
}

impl Side for Tenancy {
    fn state(&self) -> Option<&State> {
        self.own_record().map(|record| &record.state)
    }

    async fn reload(&mut self) -> Outcome<()> {
        let store = &self.store;
        self.entry = match self.entry.is_copy {
            true => self.copy().await?.entry,
            false => store.connection.read_record(&store.timeline, &self.entry.role).await?,
        };
        Ok(())
    }

    async fn swap(&mut self, state: State) -> etcd::Result<()> {
        let record = record(self)?.in_state(state);
        // Without a record to compare with, an unchanged one is written too.
        let mut entry = self.entry.clone();
        entry.record = None;
        self.store.connection.update_record(&mut entry, record).await.map(|()| self.entry = entry)
    }

    async fn fence(&mut self, max_pause: Duration) -> etcd::Result<i64> {
        let (connection, record) = (&self.store.connection, record(self)?.clone());
        if record.area.is_none() {
            return connection.fence(&self.entry.role, &record.prefix).await;
        }
        let open = self.entry.gate.clone().filter(|gate| gate.state == GateState::Open);
        let fenced = Gate { state: GateState::fenced(max_pause), ..open.ok_or(Error::Raced)? };
        connection.write_gate(&mut self.entry, (record, fenced), &Guards::default()).await?;
        Ok(self.entry.gate_revision())
    }

    async fn commit(&mut self, moved: State, target: &mut Self) -> etcd::Result<()> {
        self.store.connection.commit_move((&mut self.entry, moved), &mut target.entry).await
    }

    async fn is_fenced(&self) -> etcd::Result<bool> {
        if self.has_area() {
            let mut entry = self.entry.clone();
            self.store.connection.reload_gate(&mut entry).await?;
            return Ok(entry.gate.is_none_or(|gate| gate.state != GateState::Open));
        }
        let read_only = Grant::on(&record(self)?.prefix, Access::Read);
        Ok(self.account().await?.changes(&read_only, None).is_empty())
    }

    async fn revision(&self) -> etcd::Result<i64> {
        if self.has_area() {
            Ok(self.entry.gate_revision())
        } else {
            self.store.connection.revision().await
        }
    }

    async fn grant(&self, access: Access) -> etcd::Result<()> {
        if self.has_area() {
            let state = if access == Access::Read { GateState::Restoring } else { GateState::Open };
            return self.store.connection.set_gate_state(&self.entry, state).await.map(drop);
        }
        let (role, grant) = (self.entry.role.clone(), Grant::on(&record(self)?.prefix, access));
        match self.store.connection.change_auth_now(&Change::Grant { role, grant }).await {
            // The tenant was revoked, and stays so.
            Err(Error::Missing(_)) => Ok(()),
            granted => granted,
        }
    }
}

impl Tenancy {
    /// Holds the tenant for a restore. Returns a revision above which it has no write.
    pub async fn make_read_only(&self) -> etcd::Result<i64> {
        match self.has_area() {
            true => self.store.connection.set_gate_state(&self.entry, GateState::Restoring).await,
            false => self.store.connection.fence(&self.entry.role, &record(self)?.prefix).await,
        }
    }
}

fn record(tenancy: &Tenancy) -> etcd::Result<&Record> {
    tenancy.own_record().ok_or(Error::Raced)
}

/// What the tenant's quota on this cluster lets it do.
pub fn allowed_access(tenancy: &Tenancy, tenant: &EtcdTenant) -> Access {
    let usage = tenant.status.as_ref().and_then(|status| status.usage);
    let quota = tenancy.store.policy.quota_for(&ObjectKey::of(tenant));
    QuotaUsage {
        quota,
        usage,
        is_restoring: tenancy.is_restoring(),
        has_gateway: tenancy.has_area(),
    }
    .access()
}

/// Lifts a fence. The record changes first, so that no cutover can still count on the fence.
pub async fn reopen(side: &mut impl Side, state: State, access: Access) -> Outcome<()> {
    side.swap(state).await?;
    side.grant(access).await.map_err(ReconcileError::from)
}

/// Opens a target whose move is recorded, or lifts the fence of a cutover that has died.
///
/// `side` is where the tenant's records lead, so `Incoming` there means that the source says `Moved`.
pub async fn resolve_interrupted_move(
    side: &mut impl Side,
    is_unfinished: impl Fn(&MigrationId) -> bool,
    access: Access,
) -> Outcome<()> {
    let state = match side.state() {
        Some(State::Leaving { migration } | State::Fenced { migration })
            if !is_unfinished(migration) =>
        {
            State::Active
        }
        Some(State::Fenced { migration }) => State::Leaving { migration: migration.clone() },
        Some(State::Incoming { .. }) => State::Active,
        _ => return Ok(()),
    };
    reopen(side, state, access).await
}
