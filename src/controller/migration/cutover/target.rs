//! Creates the tenant's account on the target before the fence, so that the pause needs only one grant there.

use std::sync::Arc;

use api::{EtcdTenant, ObjectKey};
use etcd::auth::{Access, Grant};
use etcd::record::{MigrationId, PastMove, Record, StoreRef};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;

use crate::accounts::account::Account;
use crate::accounts::credentials::Credentials;
use crate::accounts::{Tenancy, credentials, verify_credentials};
use crate::context::Context;
use crate::runtime::{Outcome, ReconcileError};

const MAX_RECORDED_MOVES: usize = 16;

/// Gives the tenant a read-only account on `target` with its current name and password, and verifies it.
pub async fn prepare(
    context: &Context,
    tenant: &EtcdTenant,
    (source, at_source): (StoreRef, &Record),
    target: &mut Tenancy,
    migration: &MigrationId,
) -> Outcome<()> {
    let key = ObjectKey::of(tenant).sibling(tenant.secret_name());
    let secret = context.kube.get::<Secret>(&key).await?;
    let published = secret.and_then(|it| Credentials::read(&it, tenant, Some(at_source)));
    let published = published.ok_or(ReconcileError::Undecided)?;
    let store = Arc::clone(&target.store);
    let (password, now) = (published.password.clone(), Timestamp::now());
    let (credentials, _) = credentials::plan(
        tenant,
        (&store, None),
        Some(at_source),
        Some(&published),
        password,
        now,
    )?;
    // A rotation is under way, and has to finish first.
    if at_source.user.as_ref() != Some(&credentials.username) {
        return Err(ReconcileError::Undecided);
    }

    let Record { owner_id, state, user, .. } =
        target.own_record().cloned().ok_or(ReconcileError::Stale)?;
    if user != at_source.user {
        target.revoke().await?;
    }
    let MigrationId { name, uid } = migration.clone();
    let this = PastMove { name, uid, tenant_uid: at_source.tenant_uid.clone(), from: Some(source) };
    let moves =
        [this].into_iter().chain(at_source.moves.clone()).take(MAX_RECORDED_MOVES).collect();
    let record = Record { owner_id, state, retiring: Vec::new(), moves, ..at_source.clone() };
    target.update(record).await?;

    let (role, prefix) = (&target.entry.role, &at_source.prefix);
    let account = Account::observe(&store.connection, role, [&credentials.username]).await?;
    let changes = account.changes(&Grant::on(prefix, Access::Read), Some(&credentials));
    store.connection.change_auth(&changes).await?;
    verify_credentials::verify(&store, role, prefix, &credentials, false).await.map(drop)
}
