//! Every credential that a client has been given, and the audit that no revoked one works.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use testbed::{
    Access, Data,
    wait::{PATIENCE, within},
};

use crate::{
    environment::Environment,
    names::{TEAM, prefix},
};

#[derive(Clone, Default)]
pub struct Keyring(Arc<Mutex<Vec<Published>>>);

/// The contents of a tenant's Secret at some time.
#[derive(Clone, PartialEq)]
struct Published {
    tenant: String,
    secret: Data,
}

/// A published credential, and the way to the etcd that it was for.
pub struct Credential {
    pub tenant: String,
    /// The name of the EtcdCluster, or of the gateway.
    pub cluster: String,
    secret: Data,
    access: Access,
}

impl Keyring {
    pub fn remember(&self, tenant: &str, secret: &Data) {
        let published = Published { tenant: tenant.to_owned(), secret: secret.clone() };
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !all.contains(&published) {
            all.push(published);
        }
    }

    /// Those for the etcd that `root` reaches. Each etcd has a CA of its own.
    pub fn issued_for(&self, cluster: &str, root: &Access) -> Result<Vec<Credential>> {
        let ca = root.ca.as_deref().context("root has no CA")?;
        let config_map = testbed::data([("endpoints", &root.endpoints.join(","))]);
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        all.retain(|it| it.secret.get("ca.crt").is_some_and(|own| own.lines().eq(ca.lines())));
        let credential = |Published { tenant, secret }| {
            let access = Access::from_outputs(&secret, &config_map)?;
            Ok(Credential { tenant, cluster: cluster.to_owned(), secret, access })
        };
        all.into_iter().map(credential).collect()
    }

    /// Waits until etcd refuses each credential that is not current, and counts those.
    pub async fn ensure_revoked(&self, environment: &Environment) -> Result<usize> {
        let (mut refused, mut tried) = (0, 0);
        let (gateway, mut ways) = (&environment.gateway, environment.roots().await?);
        let ca = environment
            .kube
            .secret(&gateway.namespace, "main-gateway")
            .data()
            .await?
            .remove("ca.crt");
        let endpoints = gateway.replicas.iter().map(|replica| replica.endpoint.clone()).collect();
        ways.push((&gateway.object, Access { endpoints, ca, identity: None, login: None }));
        for (server, root) in ways {
            for credential in self.issued_for(&server.name, &root)? {
                tried += 1;
                if !credential.is_current(environment).await? {
                    let denied = within(PATIENCE, "a refusal", async || credential.denied().await);
                    denied.await.with_context(|| credential.complaint())?;
                    refused += 1;
                }
            }
        }
        let known = self.0.lock().unwrap_or_else(PoisonError::into_inner).len();
        ensure!(tried == known, "only {tried} of {known} credentials are for a known etcd");
        Ok(refused)
    }
}

impl Credential {
    /// Whether the tenant is stored on this etcd, and its Secret has this user and password.
    pub async fn is_current(&self, environment: &Environment) -> Result<bool> {
        let tenant = environment.object("EtcdTenant", TEAM, &self.tenant).get_opt().await?;
        let status = tenant.map(|it| it["status"].clone()).unwrap_or_default();
        let server = if status["access"] == "Gateway" {
            &status["gateway"]
        } else {
            &status["cluster"]["name"]
        };
        if *server != *self.cluster {
            return Ok(false);
        }
        let secret = environment.kube.secret(TEAM, &format!("{}-etcd", self.tenant)).data().await?;
        Ok(["username", "password"].iter().all(|key| secret.get(*key) == self.secret.get(*key)))
    }

    pub async fn can_read(&self) -> bool {
        self.access.get(&self.key()).await.is_ok()
    }

    /// Passes only if etcd itself refuses it.
    pub async fn denied(&self) -> Result<()> {
        self.access.ensure_denied(&self.key()).await
    }

    pub fn complaint(&self) -> String {
        let user = self.secret.get("username").map_or("", String::as_str);
        format!("a revoked credential works: one of the user {user} on {}", self.cluster)
    }

    fn key(&self) -> String {
        format!("{}probe", prefix(&self.tenant))
    }
}
