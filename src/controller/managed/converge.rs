//! Makes Kubernetes match the ledger. It is the same work whether it builds, repairs or finishes.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use serde_json::json;

use super::inventory::Inventory;
use super::keep::Keeper;
use super::objects;
use super::symptoms::is_bound;
use crate::api::{ClusterPhase, DeletionPolicy, Ledger, ManagedSpec, Seat, Stage, Template, names};
use crate::controller::runtime::{Outcome, is_terminating};

pub struct Converger<'a> {
    pub keeper: Keeper<'a>,
    pub spec: &'a ManagedSpec,
    pub ledger: &'a Ledger,
    pub inventory: &'a Inventory,
}

impl Converger<'_> {
    /// `wanted` goes to new members, and to the one whose turn it is. One failure stops no other repair.
    pub async fn run(&self, wanted: Option<&Template>, turn: Option<&str>) -> Outcome<()> {
        let mut outcome = self.shared().await;
        // The newest first, so that the client Service has a successor before it loses the member that leaves.
        for seat in self.ledger.members.iter().rev() {
            let held = self.inventory.template(&seat.name).filter(|_| turn != Some(&seat.name));
            outcome = outcome.and(match held.or(wanted) {
                _ if seat.stage.is_over() => self.clear(seat).await,
                Some(template) => self.member(seat, template).await,
                None => Ok(()),
            });
        }
        outcome
    }

    async fn shared(&self) -> Outcome<()> {
        let (keeper, layout) = (self.keeper, self.keeper.layout);
        for service in [objects::peer_service(layout), objects::client_service(layout)] {
            keeper.keep(self.inventory.services.get(&service.name_any()), service).await?;
        }
        let found = self.inventory.budgets.get(&layout.budget());
        match objects::budget(layout, self.ledger) {
            Some(budget) => keeper.keep(found, budget).await.map(drop),
            None => keeper.discard(found).await,
        }
    }

    async fn member(&self, seat: &Seat, template: &Template) -> Outcome<()> {
        let Self { keeper, spec, ledger, inventory } = *self;
        let (layout, name) = (keeper.layout, &seat.name);
        let set = inventory.sets.get(name);
        if seat.stage == Stage::Leaving && set.is_none() {
            return Ok(());
        }
        if seat.stage.runs_etcd() {
            let config = objects::config_map(layout, ledger, seat);
            keeper.keep(inventory.config_maps.get(name), config).await?;
        }
        keeper
            .keep(inventory.members.get(name), objects::etcd_member(layout, seat, template))
            .await?;
        let claim = inventory.claim(seat);
        let has_volume = layout.is_ephemeral || claim.is_some() || seat.volume_uid.is_none();
        if has_volume && !layout.is_ephemeral {
            keeper.keep(claim, objects::claim(layout, seat, spec)).await?;
        }

        let restore_pod = inventory.restore_pod(name);
        if seat.stage != Stage::Restoring {
            keeper.discard(restore_pod).await?;
        } else if let Some(from) = spec.bootstrap.as_ref().filter(|_| restore_pod.is_none()) {
            keeper.kube.create(&objects::restore_pod(layout, seat, template, from)).await?;
        }
        if seat.stage.runs_etcd() {
            let runs = has_volume && !ledger.is_paused();
            keeper.keep(set, objects::stateful_set(layout, ledger, seat, template, runs)).await?;
        }
        // The template has it for the next pod, and this one needs no restart for it.
        let votes = ledger.serves_clients(seat).to_string();
        let is_mislabelled = |pod: &&Pod| {
            !is_terminating(*pod) && pod.labels().get(names::VOTER_LABEL) != Some(&votes)
        };
        if let Some(pod) = inventory.pod(name).filter(is_mislabelled) {
            let labels = json!({"metadata": {"labels": {names::VOTER_LABEL: votes}}});
            keeper.kube.merge(pod, labels).await?;
        }
        Ok(())
    }

    async fn clear(&self, seat: &Seat) -> Outcome<()> {
        let Self { keeper, inventory, .. } = *self;
        let (name, is_removed) = (&seat.name, seat.stage == Stage::Removed);
        keeper.discard(inventory.sets.get(name)).await?;
        for pod in inventory.pod(name).into_iter().chain(inventory.restore_pod(name)) {
            match &pod.metadata.deletion_timestamp {
                None => keeper.kube.delete(pod).await?,
                // A dead node never confirms, and etcd no longer listens to this member anyway.
                Some(end) if is_removed && end.0 < Timestamp::now() => {
                    keeper.kube.delete_now(pod).await?;
                }
                Some(_) => {}
            }
        }
        keeper.discard(inventory.config_maps.get(name)).await?;
        if is_removed {
            keeper.discard(inventory.claim(seat)).await?;
        } else {
            self.mark_stale(seat).await?;
        }
        keeper.discard(inventory.members.get(name)).await
    }

    /// Says on a claim that is kept that it may lack writes, since the ledger will not be there to.
    async fn mark_stale(&self, seat: &Seat) -> Outcome<()> {
        let claim = self.inventory.claim(seat);
        if let Some(claim) = claim.filter(|it| !it.labels().contains_key(names::STALE_LABEL)) {
            let label = json!({"metadata": {"labels": {names::STALE_LABEL: "true"}}});
            self.keeper.kube.merge(claim, label).await?;
        }
        Ok(())
    }

    /// Deletes all that the operator made for the cluster, except the data that is to be kept.
    pub async fn tear_down(&self) -> Outcome<()> {
        let Self { keeper, spec, ledger, inventory } = *self;
        let layout = keeper.layout;
        for set in inventory.sets.values() {
            keeper.discard(Some(set)).await?;
        }
        for seat in &ledger.members {
            keeper.discard(inventory.restore_pod(&seat.name)).await?;
            keeper.discard(inventory.config_maps.get(&seat.name)).await?;
            if seat.lost || !seat.stage.is_up_to_date() {
                self.mark_stale(seat).await?;
            }
        }
        for member in inventory.members.values() {
            keeper.discard(Some(member)).await?;
        }
        for service in inventory.services.values() {
            keeper.discard(Some(service)).await?;
        }
        keeper.discard(inventory.budgets.get(&layout.budget())).await?;

        // Before the first member has answered, no client can have written.
        let takes_data =
            spec.deletion_policy == DeletionPolicy::Delete || ledger.phase == ClusterPhase::Seeding;
        let mut is_data_kept = false;
        for claim in inventory.claims.values().filter(|claim| !is_terminating(*claim)) {
            let is_removed =
                ledger.seat(&claim.name_any()).is_some_and(|it| it.stage == Stage::Removed);
            if layout.owns(claim) && (takes_data || is_removed || !is_bound(claim)) {
                keeper.discard(Some(claim)).await?;
            } else {
                is_data_kept = true;
            }
        }
        // The data is of little use without root's password.
        let keys = Some(layout.keys_secret()).filter(|_| !is_data_kept);
        for name in [layout.admin_secret(), layout.members_secret()].into_iter().chain(keys) {
            let secret = keeper.kube.get::<Secret>(&layout.key.sibling(name)).await?;
            keeper.discard(secret.as_ref()).await?;
        }
        Ok(())
    }
}
