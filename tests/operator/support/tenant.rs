//! An applied EtcdTenant, and what its team can do with it.

use std::ops::Deref;

use super::*;

/// Has every method of [`Object`].
#[derive(Clone, Debug)]
pub struct Tenant(pub Object);

impl Tenant {
    /// The name of its role, and in Password mode of its user.
    pub fn identity(&self) -> String {
        format!("{}_{}", self.namespace, self.name)
    }

    /// `name` under the default prefix.
    pub fn key(&self, name: &str) -> String {
        format!("/{}/{name}", self.identity())
    }

    /// The default prefix.
    pub fn prefix(&self) -> String {
        self.key("")
    }

    /// The Secret under its default name.
    pub fn secret(&self) -> Object {
        self.kube().secret(&self.namespace, &format!("{}-etcd", self.name))
    }

    pub fn config_map(&self) -> Object {
        self.kube().config_map(&self.namespace, &format!("{}-etcd", self.name))
    }

    /// What a pod gets from mounting the Secret and the ConfigMap that status names.
    pub async fn access(&self) -> Result<Access> {
        let secret = self.kube().secret(&self.namespace, &self.text("/status/secretName").await?);
        let config_map =
            self.kube().config_map(&self.namespace, &self.text("/status/configMapName").await?);
        Access::from_outputs(&secret.data().await?, &config_map.data().await?)
    }

    /// Checks, without waiting, that it is Ready and that its credentials reach its prefix alone.
    pub async fn ensure_works(&self) -> Result<Access> {
        self.explain(self.check().await).await
    }

    /// Waits until [`Tenant::ensure_works`] passes.
    pub async fn works(&self) -> Result<Access> {
        self.eventually("working credentials", async || self.check().await).await
    }

    /// Waits until it works with credentials other than `old`.
    pub async fn works_without(&self, old: &Access) -> Result<Access> {
        self.eventually("new credentials", async || {
            let new = self.check().await?;
            ensure!(
                (&new.login, &new.identity) != (&old.login, &old.identity),
                "they are the old ones"
            );
            Ok(new)
        })
        .await
    }

    /// Waits until etcd refuses `access` even the tenant's own prefix.
    pub async fn revoked(&self, access: &Access) -> Result<()> {
        self.eventually("access to be revoked", async || {
            // Only reads until then, so as to leave no key behind.
            ensure!(access.get(&self.key("probe")).await.is_err(), "it can still read");
            access.ensure_denied(&self.key("probe")).await
        })
        .await
    }

    /// The operator's record of it in `etcd`.
    pub async fn record(&self, etcd: &Etcd) -> Result<Option<Value>> {
        let text = etcd.root().get(&format!("_etcdetcetc/tenants/{}", self.identity())).await?;
        Ok(text.as_deref().map(serde_json::from_str).transpose()?)
    }

    /// The users and roles in `etcd` that bear its name.
    pub async fn accounts(&self, etcd: &Etcd) -> Result<Vec<String>> {
        let (users, roles) = (etcd.users().await?, etcd.roles().await?);
        Ok(users
            .into_iter()
            .chain(roles)
            .filter(|name| name.starts_with(&self.identity()))
            .collect())
    }

    async fn check(&self) -> Result<Access> {
        let ready = self.condition("Ready").await?;
        ensure!(ready.status == "True", "{ready:?}");
        let access = self.access().await?;
        if self.field("/status/access").await? == "Gateway" {
            access.put("probe", "mine").await?;
            ensure!(
                access.call(async |client| client.delete("probe", None).await).await?.deleted()
                    == 1
            );
        } else {
            ensure_confined(&access, &self.text("/status/prefix").await?).await?;
        }
        Ok(access)
    }
}

impl Deref for Tenant {
    type Target = Object;

    fn deref(&self) -> &Object {
        &self.0
    }
}

/// Checks that `access` can write under `prefix`, and nowhere around it. Leaves no key behind.
pub async fn ensure_confined(access: &Access, prefix: &str) -> Result<()> {
    let key = format!("{prefix}probe");
    access.put(&key, "mine").await?;
    let value = access.get(&key).await?;
    access.call(async |client| client.delete(key.as_str(), None).await).await?;
    ensure!(value.as_deref() == Some("mine"), "{key} holds {value:?}");

    // `0` follows `/`, so these two are the nearest keys on either side.
    let root = prefix.trim_end_matches('/');
    for outside in [root, &format!("{root}0"), "_etcdetcetc/probe"] {
        access.ensure_denied(outside).await?;
    }
    Ok(())
}

/// The client certificate in `access`.
pub fn certificate(access: &Access) -> Result<Summary> {
    Summary::of(&access.identity.as_ref().context("there is no certificate")?.cert)
}
