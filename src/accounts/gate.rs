//! A gateway tenant's gate, which takes the place of its role and its users.

use etcd::gate::{Area, Credential, Gate, GateState, PasswordVerifier};
use etcd::record::{Guards, Record, State};

use super::{Tenancy, identity};

impl Tenancy {
    pub fn has_area(&self) -> bool {
        self.own_record().is_some_and(|record| record.area.is_some())
    }

    /// Where the tenant's keys are. If someone has deleted its record, its gate still says.
    pub fn area(&self) -> Option<&Area> {
        match &self.entry.record {
            Some(_) => self.own_record()?.area.as_ref(),
            None => self
                .entry
                .gate
                .as_ref()
                .filter(|it| it.cluster == self.store.cluster.name)
                .map(|it| &it.area),
        }
    }

    /// The gate that goes with `record`. `password` verifies its present user, unless that has a certificate.
    pub fn gate_for(&self, record: &Record, password: Option<PasswordVerifier>) -> Option<Gate> {
        let present = Credential { user: record.user.clone()?, password, until: None };
        // Only a certificate has a grace period.
        let retiring = record.retiring.iter().filter(|old| old.user != self.entry.role);
        let retiring = retiring.map(|old| Credential {
            user: old.user.clone(),
            password: None,
            until: old.until,
        });
        let state = match record.state {
            // Only a cutover, or its recovery, opens these.
            State::Moved { .. } => self.entry.gate.as_ref()?.state,
            State::Incoming { .. } => {
                self.entry.gate.as_ref().map_or(GateState::Incoming, |it| it.state)
            }
            _ if record.importing().is_some() => GateState::Incoming,
            _ if record.restoring.is_some() => GateState::Restoring,
            _ => GateState::Open,
        };
        Some(Gate {
            store_id: self.store.id.clone(),
            cluster: self.store.cluster.name.clone(),
            area: record.area.clone()?,
            state,
            credentials: [present].into_iter().chain(retiring).collect(),
            limits: self.store.policy.limits_for(&identity::tenant_of(&self.entry.role)?),
        })
    }

    /// Writes `record`, and brings the gate in line with it and with the cluster's limits. It opens
    /// no gate, and deletes one that a rollback has brought back.
    pub async fn update_with_gate(&mut self, record: Record) -> etcd::Result<()> {
        let held =
            self.entry.gate.as_ref().filter(|gate| gate.area.timeline == self.store.timeline.id);
        let present = held.and_then(|gate| {
            gate.credentials.iter().find(|it| Some(&it.user) == record.user.as_ref())
        });
        match present.and_then(|it| self.gate_for(&record, it.password.clone())) {
            Some(gate) => {
                self.store
                    .connection
                    .write_gate(&mut self.entry, (record, gate), &Guards::default())
                    .await
            }
            None => {
                self.delete_gate().await?;
                self.update(record).await
            }
        }
    }

    pub(super) async fn delete_gate(&self) -> etcd::Result<()> {
        let (connection, mut entry) = (&self.store.connection, self.entry.clone());
        connection.reload_gate(&mut entry).await?;
        // The tenant's other keys in this etcd have their gate under the same key.
        let is_own =
            |gate: &Gate| !entry.is_copy || self.area().is_some_and(|it| it.id == gate.area.id);
        if entry.gate.as_ref().is_some_and(is_own) {
            connection.delete_gate(&entry).await
        } else {
            Ok(())
        }
    }
}
