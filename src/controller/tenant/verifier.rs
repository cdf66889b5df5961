//! Verifies a tenant's credentials, and remembers the result, because a login is expensive for etcd.

use etcd::gate::Area;
use etcd::record::Record;
use etcd::verify_credentials::CredentialAccess;
use etcd::{Prefix, Token};

use super::plan::{Check, CredentialState};
use super::{TenantScope, is_urgent};
use crate::accounts::credentials::Credentials;
use crate::accounts::{Tenancy, verify_credentials};
use crate::clusters::Store;
use crate::context::Context;
use crate::gateways::OpenGateway;
use crate::runtime::Outcome;

#[derive(Default)]
pub struct Verifier {
    /// The last verified credentials. They restore a Secret that was deleted or edited.
    pub verified: Option<Credentials>,
    /// The store that they were verified on.
    store_id: String,
    /// From the last login. It works until the password is changed.
    token: Option<Token>,
    /// Stays set until a verification succeeds, so that no retry ends Ready without one.
    pub is_due: bool,
}

impl Verifier {
    /// Makes the cheapest check that is enough. Returns whether the password had to be set.
    pub async fn verify(
        &mut self,
        scope: &TenantScope<'_>,
        Tenancy { store, entry }: &Tenancy,
        prefix: &Prefix,
        credentials: &Credentials,
        is_unchanged: bool,
    ) -> Outcome<bool> {
        let is_same =
            |it: &Credentials| self.store_id == store.id && it.is_equivalent_to(credentials);
        let state = CredentialState {
            is_unchanged,
            is_due: self.is_due,
            is_verified: self.verified.as_ref().map(is_same),
            is_issuer_missing: credentials.is_issuer_missing(store),
        };
        let is_valid = match (state.check_needed(), &self.token) {
            (None, _) => true,
            (Some(Check::Token), Some(it)) => store.connection.still_logged_in(it, prefix).await,
            _ => false,
        };
        let mut did_set_password = false;
        if !is_valid {
            (self.is_due, self.token) = (true, None);
            let urgent = is_urgent(&scope.object);
            (self.token, did_set_password) =
                verify_credentials::verify(store, &entry.role, prefix, credentials, urgent).await?;
        }
        self.is_due = false;
        (self.verified, self.store_id) = (Some(credentials.clone()), store.id.clone());
        Ok(did_set_password)
    }

    /// Like [`Verifier::verify`], for a tenant that `gateway` serves.
    pub async fn verify_through(
        &mut self,
        scope: &TenantScope<'_>,
        gateway: &OpenGateway,
        (store, record): (&Store, &Record),
        credentials: &Credentials,
        is_unchanged: bool,
    ) -> Outcome<()> {
        let is_same =
            |it: &Credentials| self.store_id == store.id && it.is_equivalent_to(credentials);
        let is_verified = self.verified.as_ref().map(is_same);
        let state = CredentialState {
            is_unchanged,
            is_due: self.is_due,
            is_verified,
            is_issuer_missing: false,
        };
        if let Some(area) = record.area.as_ref().filter(|_| state.check_needed().is_some()) {
            self.is_due = true;
            try_through(scope.context, gateway, credentials, area).await?;
        }
        self.is_due = false;
        (self.verified, self.store_id) = (Some(credentials.clone()), store.id.clone());
        Ok(())
    }

    pub async fn recheck_through(&self, context: &Context, store: &Store, area: &Area) -> bool {
        let gateway = context.gateways.get(&context.index, &store.cluster.sibling(&area.gateway));
        let (Ok(gateway), Some(credentials)) = (gateway, &self.verified) else { return false };
        try_through(context, &gateway, credentials, area).await.is_ok()
    }

    /// Whether the last verified credentials still work, for a drift check.
    /// A TLS tenant's certificate is checked only if `handshake` is set.
    pub async fn recheck(
        &mut self,
        store: &Store,
        prefix: &Prefix,
        handshake: bool,
    ) -> etcd::Result<bool> {
        let verified = self.verified.as_ref().filter(|it| !it.is_issuer_missing(store));
        let Some(credentials) = verified else { return Ok(false) };
        if let Some(login) = credentials.login() {
            let token = match &mut self.token {
                Some(token) => token,
                none => none.insert(store.connection.log_in_as(&login).await?),
            };
            return Ok(store.connection.still_logged_in(token, prefix).await);
        }
        if !handshake {
            return Ok(true);
        }
        let reach = store.connection.try_as(credentials.identity.as_ref(), None, prefix, false);
        Ok(matches!(reach.await?, CredentialAccess { inside: true, outside: false, .. }))
    }
}

async fn try_through(
    context: &Context,
    gateway: &OpenGateway,
    credentials: &Credentials,
    area: &Area,
) -> Outcome<()> {
    let login = credentials.login();
    context
        .gateways
        .try_credentials(gateway, (credentials.identity.as_ref(), login.as_ref()), area)
        .await
}
