//! A path in the bucket that the cluster is backed up to.

use anyhow::Result;
use futures::TryStreamExt;
use object_store::{ObjectMeta, ObjectStore};
use serde_json::{Value, json};
use testbed::{Object, S3, S3Proxy, kube::secret};

use super::Site;
use crate::{
    poll::until,
    stage::{API_VERSION, PLATFORM},
};

pub struct Vault<'a> {
    site: &'a Site<'a>,
    store: Object,
}

impl<'a> Vault<'a> {
    /// Turns backups on, with their defaults, in an empty path. Waits until the base is verified.
    pub async fn begin(site: &'a Site<'a>, name: &str) -> Result<Self> {
        let (kube, cluster) = (&site.stage.kube, &site.hub.object);
        let name = format!("{name}-of-{}", site.tenants.len());
        kube.apply(secret(PLATFORM, "s3", &site.s3.credentials())).await?;
        let store = json!({
            "apiVersion": API_VERSION,
            "kind": "EtcdBackupStore",
            "metadata": {"namespace": PLATFORM, "name": name},
            "spec": {
                "url": format!("s3://{}/{name}", S3::BUCKET),
                "endpoint": site.s3.endpoint(),
                "credentialsSecretRef": {"name": "s3"},
            },
        });
        let store = kube.apply(store).await?;
        store.ready().await?;
        cluster.patch_spec(json!({"backup": {"storeRef": {"name": name}}})).await?;
        let vault = Self { site, store };
        vault.await_change("lastVerified", &Value::Null).await?;
        cluster.wait_condition("BackedUp", "True").await?;
        Ok(vault)
    }

    /// Turns backups off.
    pub async fn end(self) -> Result<()> {
        let cluster = &self.site.hub.object;
        cluster.patch_spec(json!({"backup": null})).await?;
        cluster.wait_field("/status/backup", Value::Null).await
    }

    pub async fn reach_through(&self, proxy: &S3Proxy) -> Result<()> {
        self.store.patch_spec(json!({"endpoint": proxy.url()})).await?;
        self.store.ready().await.map(drop)
    }

    /// The cluster's `status.backup`.
    pub async fn status(&self) -> Result<Value> {
        self.site.hub.object.field("/status/backup").await
    }

    pub async fn await_change(&self, field: &str, old: &Value) -> Result<()> {
        let outcome = until(async || Ok(self.status().await?[field] != *old)).await;
        self.site.hub.object.explain(outcome).await
    }

    pub async fn objects(&self) -> Result<Vec<ObjectMeta>> {
        let path = self.store.name.as_str().into();
        Ok(self.site.s3.client()?.list(Some(&path)).try_collect().await?)
    }

    pub async fn bytes(&self) -> Result<u64> {
        Ok(self.objects().await?.iter().map(|object| object.size).sum())
    }
}

pub fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
