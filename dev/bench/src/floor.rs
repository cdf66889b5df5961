//! The floor: a bare concurrent client that makes only the calls that a tenant needs.
//!
//! Per tenant: the record, four auth calls, one login or handshake with two probes, and five writes
//! to the API server (the tenant, its finalizer, the Secret, the ConfigMap and the status).
//! It writes every record before the first auth change, and makes every auth change before the first
//! login, so that no call has to be repeated.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use etcd_client::{Client, Permission, UserAddOptions};
use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::{Value, json};
use testbed::{
    Access, Data, Kube, data,
    kube::{config_map, secret},
    pki::Profile,
};

use crate::{
    fleet::{self, CONCURRENCY, Order},
    stage::{API_VERSION, Hub, Mode, TEAM},
};

pub struct Floor<'a> {
    kube: &'a Kube,
    hub: &'a Hub,
    root: Client,
}

impl<'a> Floor<'a> {
    pub async fn connect(kube: &'a Kube, hub: &'a Hub) -> Result<Self> {
        Ok(Self { kube, hub, root: hub.admin.connect().await? })
    }

    /// Makes the tenants, and returns the time until the last is Ready. No operator may see them.
    pub async fn provide(&self, orders: &[Order]) -> Result<Duration> {
        let work = async {
            let made: Vec<_> = stream::iter(orders)
                .map(|order| self.register(order))
                .buffer_unordered(CONCURRENCY)
                .try_collect()
                .await?;
            fleet::for_each(&made, async |account| self.make_user(account).await).await?;
            fleet::for_each(made, async |account| self.publish(account).await).await
        };
        fleet::time_to_ready(self.kube, orders, work).await
    }

    async fn register<'o>(&self, order: &'o Order) -> Result<Account<'o>> {
        let uid = order.apply(self.kube).await?.uid().context("a tenant has no UID")?;
        let finalizer = json!({"metadata": {"finalizers": ["etcdetcetc.io/cleanup"]}});
        let tenants = fleet::tenants(self.kube);
        tenants.patch(&order.name, &PatchParams::default(), &Patch::Merge(finalizer)).await?;

        let (role, access) = (order.role(), credentials(self.hub, order)?);
        let record = json!({"tenantUid": uid, "prefix": order.prefix(), "user": role}).to_string();
        self.root.clone().put(format!("_floor/{role}"), record, None).await?;
        Ok(Account { order, uid, access })
    }

    async fn make_user(&self, Account { order, access, .. }: &Account<'_>) -> Result<()> {
        let (mut root, role) = (self.root.clone(), order.role());
        root.role_add(&role).await?;
        let permission = Permission::read_write(order.prefix()).with_prefix();
        root.role_grant_permission(&role, permission).await?;
        match &access.login {
            Some(login) => root.user_add(&role, &login.password, None).await?,
            None => root.user_add(&role, "", Some(UserAddOptions::new().with_no_pwd())).await?,
        };
        root.user_grant_role(&role, &role).await?;
        Ok(())
    }

    async fn publish(&self, Account { order, uid, access }: Account<'_>) -> Result<()> {
        let client = access.dial(&access.endpoints[0]).await?;
        let probe = async |key: &str| client.kv_client().get(key, None).await;
        let prefix = order.prefix();
        let (inside, outside) = tokio::join!(probe(&prefix), probe("outside"));
        inside?;
        ensure!(outside.is_err(), "{} reads outside", order.name);

        let name = format!("{}-etcd", order.name);
        let owner = json!({"apiVersion": API_VERSION, "kind": "EtcdTenant", "name": order.name, "uid": uid, "controller": true});
        let outputs = [
            ("Secret", secret(TEAM, &name, &access.secret())),
            ("ConfigMap", config_map(TEAM, &name, &connection(order, &access))),
        ];
        fleet::for_each(outputs, async |(kind, mut output)| {
            output["metadata"]["ownerReferences"] = json!([owner]);
            let output = serde_json::from_value(output)?;
            self.kube.api("v1", kind, TEAM).create(&PostParams::default(), &output).await?;
            Ok(())
        })
        .await?;
        let status = Patch::Merge(json!({"status": status(order, &name)}));
        fleet::tenants(self.kube)
            .patch_status(&order.name, &PatchParams::default(), &status)
            .await?;
        Ok(())
    }
}

struct Account<'a> {
    order: &'a Order,
    uid: String,
    access: Access,
}

/// New credentials for the user that is named after the tenant's role.
pub fn credentials(hub: &Hub, order: &Order) -> Result<Access> {
    let access = hub.admin.clone().without_login();
    let issue = |profile| hub.etcd.client_ca.issue(profile);
    let password = format!("{:032x}", rand::random::<u128>());
    Ok(match order.mode {
        Mode::Tls => access.with_identity(issue(Profile::named(&order.role()))?),
        Mode::Password if access.identity.is_none() => access.with_login(&order.role(), &password),
        Mode::Password => {
            access.with_identity(issue(Profile::nameless())?).with_login(&order.role(), &password)
        }
    })
}

/// What a tenant's ConfigMap holds.
pub fn connection(order: &Order, access: &Access) -> Data {
    data([
        ("endpoints", &access.endpoints.join(",")),
        ("ca.crt", access.ca.as_deref().unwrap_or_default()),
        ("prefix", &order.prefix()),
        ("prefixRoot", order.prefix().trim_end_matches('/')),
    ])
}

fn status(order: &Order, outputs: &str) -> Value {
    let ready = json!({
        "type": "Ready",
        "status": "True",
        "reason": "Ready",
        "message": "the credentials work",
        "observedGeneration": 1,
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    });
    json!({
        "cluster": order.home.1,
        "prefix": order.prefix(),
        "username": order.role(),
        "secretName": outputs,
        "configMapName": outputs,
        "usage": {"keys": 0, "bytes": 0},
        "observedGeneration": 1,
        "conditions": [ready],
    })
}
