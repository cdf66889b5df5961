//! An applied EtcdCluster.

use std::ops::Deref;

use super::*;

/// Has every method of [`Object`].
#[derive(Clone, Debug)]
pub struct Cluster {
    pub object: Object,
    pub admin_secret: Object,
}

impl Cluster {
    /// The `<name>-connection` ConfigMap.
    pub fn connection(&self) -> Object {
        self.kube().config_map(&self.namespace, &format!("{}-connection", self.name))
    }

    /// Waits until status shows exactly these members as unhealthy.
    pub async fn wait_unhealthy(&self, names: &[&str]) -> Result<()> {
        self.eventually(&format!("the unhealthy members to be {names:?}"), async || {
            let members = self.field("/status/members").await?;
            let members = members.as_array().context("no members")?;
            let unhealthy = members.iter().filter(|member| member["healthy"] != true);
            ensure!(
                unhealthy.filter_map(|member| member["name"].as_str()).eq(names.iter().copied()),
                "{members:?}"
            );
            Ok(())
        })
        .await
    }
}

impl Deref for Cluster {
    type Target = Object;

    fn deref(&self) -> &Object {
        &self.object
    }
}
