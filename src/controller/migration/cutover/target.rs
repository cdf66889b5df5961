//! Creates the tenant's account or gate on the target before the fence, so that the pause only has to open it.

use std::sync::Arc;

use api::{EtcdTenant, ObjectKey};
use etcd::auth::{Access, Grant};
use etcd::gate::{Gate, GateState};
use etcd::record::{Guards, MigrationId, PastArea, PastMove, Record};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use secrecy::ExposeSecret;

use super::super::transfer::Transfer;
use crate::accounts::account::Account;
use crate::accounts::credentials::Credentials;
use crate::accounts::{Tenancy, credentials, verify_credentials};
use crate::context::Context;
use crate::runtime::{Outcome, ReconcileError};

const MAX_RECORDED_MOVES: usize = 16;

/// Gives the tenant its current name and password on `target`, where it cannot write yet, and checks
/// that its clients will get there.
pub async fn prepare(
    context: &Context,
    tenant: &EtcdTenant,
    (source, transfer): (&Tenancy, &Transfer),
    target: &mut Tenancy,
    migration: &MigrationId,
) -> Outcome<()> {
    let at_source = source.own_record().ok_or(ReconcileError::Stale)?;
    let key = ObjectKey::of(tenant).sibling(tenant.secret_name());
    let secret = context.kube.get::<Secret>(&key).await?;
    let published = secret.and_then(|it| Credentials::read(&it, tenant, Some(at_source)));
    let published = published.ok_or(ReconcileError::Undecided)?;
    let store = Arc::clone(&target.store);
    let gateway = transfer
        .target_gateway
        .as_ref()
        .map(|name| context.gateways.get(&context.index, &store.cluster.sibling(name)));
    let gateway = gateway.transpose()?;
    let (password, now) = (published.password.clone(), Timestamp::now());
    let (credentials, _) = credentials::plan(
        tenant,
        (&store, gateway.as_deref()),
        Some(at_source),
        Some(&published),
        password,
        now,
    )?;
    // A rotation is under way, and has to finish first.
    if at_source.user.as_ref() != Some(&credentials.username) {
        return Err(ReconcileError::Undecided);
    }

    let Record { owner_id, state, user, area, .. } =
        target.own_record().cloned().ok_or(ReconcileError::Stale)?;
    if user != at_source.user && area.is_none() {
        target.revoke().await?;
    }
    let MigrationId { name, uid } = migration.clone();
    let this = PastMove {
        name,
        uid,
        tenant_uid: at_source.tenant_uid.clone(),
        from: Some(source.store.reference()),
        area: at_source.area.as_ref().map(PastArea::of),
    };
    let moves =
        [this].into_iter().chain(at_source.moves.clone()).take(MAX_RECORDED_MOVES).collect();
    // Replaced certificates work only where their CA does.
    let retiring = if transfer.is_transparent { at_source.retiring.clone() } else { Vec::new() };
    let record = Record { owner_id, state, area, retiring, moves, ..at_source.clone() };
    if let Some(gateway) = gateway {
        let uid = tenant.uid().unwrap_or_default();
        let verifier = credentials
            .password
            .as_ref()
            .map(|it| gateway.secret.verifier(&uid, it.expose_secret()));
        store.connection.reload_gate(&mut target.entry).await?;
        let gate = target.gate_for(&record, verifier).ok_or(ReconcileError::Stale)?;
        let gate = Gate { state: GateState::Incoming, ..gate };
        let served = source.entry.gate.as_ref().filter(|it| it.state == GateState::Open);
        if transfer.is_transparent && served.is_none_or(|it| it.credentials != gate.credentials) {
            return Err(ReconcileError::Undecided);
        }
        store.connection.write_gate(&mut target.entry, (record, gate), &Guards::default()).await?;
        let stores = [&*store].into_iter().chain(transfer.is_transparent.then_some(&*source.store));
        return context.gateways.check_reach(&gateway, &Vec::from_iter(stores)).await;
    }
    target.update(record).await?;

    let (role, prefix) = (&target.entry.role, &at_source.prefix);
    let account = Account::observe(&store.connection, role, [&credentials.username]).await?;
    let changes = account.changes(&Grant::on(prefix, Access::Read), Some(&credentials));
    store.connection.change_auth(&changes).await?;
    verify_credentials::verify(&store, role, prefix, &credentials, false).await.map(drop)
}
