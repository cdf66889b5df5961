//! The connection to Kubernetes, and what the commands read through it.

use anyhow::{Context, Result, anyhow};
use api::{AccessMode, Conditions, ObjectKey, Usage};
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::{ListMeta, Request};
use kube::{Api, Client, Config, Resource};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::arguments::{Global, Name};

pub struct Session {
    pub client: Client,
    pub global: Global,
    /// That of `--namespace`, or else of the context.
    pub namespace: String,
}

/// The few fields that are shown of any of our kinds. Reading only these keeps a long list fast.
#[derive(Deserialize)]
pub struct Brief {
    metadata: Metadata,
    #[serde(default)]
    pub spec: BriefSpec,
    #[serde(default)]
    pub status: BriefStatus,
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(default)]
    namespace: String,
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BriefSpec {
    pub tenant_ref: Option<Reference>,
    pub cluster_ref: Option<Reference>,
}

#[derive(Deserialize)]
pub struct Reference {
    namespace: Option<String>,
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct BriefStatus {
    pub conditions: Conditions,
    pub cluster: Option<ObjectKey>,
    pub access: Option<AccessMode>,
    pub gateway: Option<String>,
    pub usage: Option<Usage>,
}

impl Brief {
    pub fn key(&self) -> ObjectKey {
        ObjectKey::new(&self.metadata.namespace, &self.metadata.name)
    }

    pub fn resolve(&self, reference: &Option<Reference>) -> Option<ObjectKey> {
        let Reference { namespace, name } = reference.as_ref()?;
        Some(ObjectKey::new(namespace.as_ref().unwrap_or(&self.metadata.namespace), name))
    }

    /// That of a tenant or a drain.
    pub fn cluster(&self) -> Option<ObjectKey> {
        self.status.cluster.clone().or_else(|| self.resolve(&self.spec.cluster_ref))
    }
}

impl Session {
    pub async fn open(global: &Global) -> Result<Self> {
        let options =
            KubeConfigOptions { context: global.context.clone(), ..KubeConfigOptions::default() };
        // The parser's message goes on to quote the file, with its private keys.
        let unusable = |error: &dyn std::error::Error| {
            anyhow!(
                "cannot use the kubeconfig: {}",
                error.to_string().lines().next().unwrap_or_default()
            )
        };
        let config = match &global.kubeconfig {
            Some(path) => {
                let file = Kubeconfig::read_from(path).map_err(|it| unusable(&it))?;
                Config::from_custom_kubeconfig(file, &options).await.map_err(|it| unusable(&it))?
            }
            None if global.context.is_some() || std::env::var_os("KUBECONFIG").is_some() => {
                Config::from_kubeconfig(&options).await.map_err(|it| unusable(&it))?
            }
            None => Config::infer()
                .await
                .ok()
                .context("there is no usable kubeconfig; set KUBECONFIG or --kubeconfig")?,
        };
        let namespace =
            global.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        Ok(Self { client: Client::try_from(config)?, global: global.clone(), namespace })
    }

    pub fn key(&self, name: &Name) -> ObjectKey {
        name.or_in(&self.namespace)
    }

    /// The namespace that lists cover, or `None` for all.
    pub fn scope(&self) -> Option<&str> {
        (!self.global.all_namespaces).then_some(&*self.namespace)
    }

    pub async fn get<K>(&self, key: &ObjectKey) -> Result<K>
    where
        K: Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>
            + Clone
            + DeserializeOwned
            + std::fmt::Debug,
    {
        let found =
            Api::<K>::namespaced(self.client.clone(), &key.namespace).get_opt(&key.name).await?;
        found.with_context(|| format!("there is no {} {key}", K::kind(&())))
    }

    /// Returns `None` if the user may not list them.
    pub async fn list<K: Resource<DynamicType = ()>, T: DeserializeOwned>(
        &self,
        namespace: Option<&str>,
    ) -> Result<Option<Vec<T>>> {
        #[derive(Deserialize)]
        struct Page<T> {
            metadata: ListMeta,
            items: Vec<T>,
        }
        let (mut params, mut all) = (ListParams::default().limit(2000), Vec::new());
        loop {
            let request = Request::new(K::url_path(&(), namespace)).list(&params)?;
            let page: Page<T> = match self.client.request(request).await {
                Err(kube::Error::Api(status)) if status.code == 403 => return Ok(None),
                Err(kube::Error::Api(status)) if status.code == 404 => {
                    anyhow::bail!("the CRD of {} is not installed; check the context", K::kind(&()))
                }
                page => page?,
            };
            all.extend(page.items);
            params.continue_token = page.metadata.continue_.filter(|it| !it.is_empty());
            if params.continue_token.is_none() {
                return Ok(Some(all));
            }
        }
    }

    /// `cluster` with its tenants of every namespace that the user can see, or else all in the scope.
    pub async fn fleet(
        &self,
        cluster: Option<&ObjectKey>,
    ) -> Result<(Vec<api::EtcdCluster>, Vec<Brief>)> {
        let tenants = async |namespace| self.list::<api::EtcdTenant, Brief>(namespace).await;
        let forbidden = "you may not list EtcdTenants there; choose your namespace with -n";
        let Some(cluster) = cluster else {
            let (clusters, tenants) = tokio::try_join!(
                self.list::<api::EtcdCluster, _>(self.scope()),
                tenants(self.scope())
            )?;
            return Ok((clusters.unwrap_or_default(), tenants.context(forbidden)?));
        };
        let mut found = match tenants(None).await? {
            Some(all) => all,
            None => tenants(Some(&self.namespace)).await?.context(forbidden)?,
        };
        found.retain(|it| it.cluster().as_ref() == Some(cluster));
        Ok((vec![self.get(cluster).await?], found))
    }
}
