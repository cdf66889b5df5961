//! An applied EtcdCluster that the operator runs itself.

use std::{collections::BTreeSet, ops::Deref, path::PathBuf};

use testbed::{node::ETCD_REPOSITORY, sandbox::Folder, wait::within};

use super::*;

/// For a change that starts several pods, one after another. A CA's rotation replaces a lone member
/// three times, and each takes up to 100 s on busy cores while the operator dies after every write.
pub const MANAGED_PATIENCE: Duration = Duration::from_secs(600);

/// Has every method of [`Cluster`].
#[derive(Clone, Debug)]
pub struct Managed(pub Cluster);

/// A `spec.managed` that is light on the node. The fields of `extra` replace its own, and a null removes one.
pub fn managed_spec(extra: Value) -> Value {
    let light = json!({
        "version": Version::DEFAULT.number().expect("an installed etcd"),
        "imageRepository": ETCD_REPOSITORY,
        "tenantAccess": "Direct",
        "options": {"unsafe-no-fsync": "true", "bcrypt-cost": 4},
        "pod": {"resources": {"requests": {"cpu": 0.025}}},
    });
    let mut spec = with_fields(light, &extra);
    spec.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
    spec
}

impl<O> Scene<O> {
    /// Applies a managed cluster that both teams may use. See [`managed_spec`].
    pub async fn apply_managed(&self, name: &str, managed: Value) -> Result<Managed> {
        let spec = json!({"managed": managed_spec(managed), "allowedNamespaces": [self.team, self.neighbour]});
        let object =
            self.kube.apply(manifest("EtcdCluster", &self.platform, name, spec, json!({}))).await?;
        let admin_secret = self.kube.secret(&self.platform, &format!("{name}-admin"));
        Ok(Managed(Cluster { object, admin_secret }))
    }

    /// The full name of a Service, or of a pod behind one, beside the clusters.
    pub fn host(&self, service: &str) -> String {
        format!("{service}.{}.svc.cluster.local", self.platform)
    }

    /// Also waits until it has settled.
    pub async fn managed(&self, name: &str, managed: Value) -> Result<Managed> {
        let cluster = self.apply_managed(name, managed).await?;
        cluster.settled().await?;
        Ok(cluster)
    }
}

impl Managed {
    /// Merges `managed` into `spec.managed`.
    pub async fn edit(&self, managed: Value) -> Result<()> {
        self.patch_spec(json!({"managed": managed})).await
    }

    /// Runs `kubectl scale`.
    pub async fn scale(&self, replicas: usize) -> Result<()> {
        let replicas = format!("--replicas={replicas}");
        let args = ["scale", "etcdcluster", &self.name, "--namespace", &self.namespace, &replicas];
        self.kube().kubectl(&args).await.map(drop)
    }

    /// Stops every member, and waits until their pods have gone.
    pub async fn pause(&self) -> Result<()> {
        self.scale(0).await?;
        self.not_ready("Paused").await?;
        self.progressing("Settled", &[]).await?;
        ensure!(self.parts("Pod").await?.is_empty(), "pods remain");
        Ok(())
    }

    /// Root's access through the client Service.
    pub async fn root(&self) -> Result<Access> {
        Access::from_outputs(&self.admin_secret.data().await?, &self.connection().data().await?)
    }

    /// The CA of its servers and clients.
    pub async fn authority(&self) -> Result<Authority> {
        let keys_secret = self.part("Secret", &format!("{}-keys", self.name));
        let keys = keys_secret.eventually("its keys", async || keys_secret.data().await).await?;
        Ok(Authority::from_pem(&keys["client-ca.crt"], &keys["client-ca.key"]))
    }

    /// An object in the cluster's namespace.
    pub fn part(&self, kind: &str, name: &str) -> Object {
        self.kube().object(api_version(kind), kind, &self.namespace, name)
    }

    pub fn pod(&self, member: &str) -> Object {
        self.part("Pod", &format!("{member}-0"))
    }

    pub fn claim(&self, member: &str) -> Object {
        self.part("PersistentVolumeClaim", member)
    }

    /// The objects of a kind that carry the cluster's label.
    pub async fn parts(&self, kind: &str) -> Result<Vec<Value>> {
        let mut all = self.kube().list(api_version(kind), kind, &self.namespace).await?;
        all.retain(|object| object["metadata"]["labels"]["etcdetcetc.io/cluster"] == *self.name);
        Ok(all)
    }

    /// The members that the objects of a kind belong to.
    pub async fn members_with(&self, kind: &str) -> Result<BTreeSet<String>> {
        let member = |it: &Value| {
            Some(it["metadata"]["labels"]["etcdetcetc.io/member"].as_str()?.to_owned())
        };
        Ok(self.parts(kind).await?.iter().filter_map(member).collect())
    }

    pub async fn pod_uids(&self) -> Result<BTreeSet<String>> {
        Ok(self.parts("Pod").await?.iter().map(|pod| pod["metadata"]["uid"].to_string()).collect())
    }

    /// The claims that are not being deleted.
    pub async fn claim_uids(&self) -> Result<BTreeSet<String>> {
        let mut claims = self.parts("PersistentVolumeClaim").await?;
        claims.retain(|claim| claim["metadata"]["deletionTimestamp"].is_null());
        Ok(claims.iter().map(|claim| claim["metadata"]["uid"].to_string()).collect())
    }

    /// Replaces the whole status, as a restore of Kubernetes would.
    pub async fn replace_status(&self, status: &Value) -> Result<()> {
        let patch = json!([{"op": "add", "path": "/status", "value": status}]).to_string();
        let args = ["patch", "etcdcluster", &self.name, "--namespace", &self.namespace];
        let how = ["--subresource=status", "--type=json", "--patch", &patch];
        self.kube().kubectl(&[&args[..], &how].concat()).await.map(drop)
    }

    /// etcd's present revision.
    pub async fn revision(&self) -> Result<i64> {
        let reply = self.root().await?.call(async |client| client.get("any", None).await).await?;
        Ok(reply.header().context("no header")?.revision())
    }

    /// Asks as a drain would, and evicts nothing.
    pub async fn may_evict(&self, member: &str) -> Result<()> {
        let pod = self.pod(member);
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}});
        let folder = Folder::new("eviction")?;
        let file = folder.write("eviction.json", eviction.to_string())?;
        // Through kubectl, as our client would ask again and again.
        let url =
            format!("/api/v1/namespaces/{}/pods/{}/eviction?dryRun=All", self.namespace, pod.name);
        self.kube().kubectl(&["create", "--raw", &url, "--filename", &file]).await.map(drop)
    }

    /// The members' names, the leader's last.
    pub async fn members(&self) -> Result<Vec<String>> {
        let leader =
            self.eventually("a leader", async || self.text("/status/leader").await).await?;
        let mut members = Vec::from_iter(self.members_with("EtcdMember").await?);
        members.sort_by_key(|name| *name == leader);
        Ok(members)
    }

    /// etcd's data directory on a member's claim.
    pub async fn data_of(&self, node: &Node, member: &str) -> Result<PathBuf> {
        Ok(node.files_of(&self.claim(member)).await?.join("data"))
    }

    /// Takes a member's data away, and restarts it.
    pub async fn wipe(&self, node: &Node, member: &str) -> Result<()> {
        let data = self.data_of(node, member).await?;
        std::fs::rename(&data, data.with_file_name("elsewhere"))?;
        self.pod(member).delete().await
    }

    /// [`Object::eventually`], for changes that take several pods.
    pub async fn in_time<T>(&self, what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        self.explain(within(MANAGED_PATIENCE, what, check).await).await
    }

    pub async fn settled(&self) -> Result<()> {
        self.in_time("the cluster to settle", async || self.ensure_settled().await).await
    }

    /// Waits until it has settled, and `member` is gone.
    pub async fn settled_without(&self, member: &str) -> Result<()> {
        self.in_time(&format!("{member} to be replaced"), async || {
            ensure!(!self.members_with("EtcdMember").await?.contains(member), "it is still there");
            self.ensure_settled().await
        })
        .await
    }

    /// Checks that it is Ready and at rest, and that the spec, etcd and Kubernetes agree on its members.
    pub async fn ensure_settled(&self) -> Result<()> {
        let progressing = self.condition("Progressing").await?;
        ensure!(progressing.reason == "Settled", "{progressing:?}");
        let (ready, object) = (self.condition("Ready").await?, self.get().await?);
        ensure!(ready.status == "True", "{ready:?}");
        let wanted = &object["spec"]["managed"]["replicas"];
        ensure!(object["status"]["readyReplicas"] == *wanted, "not all members are ready");

        let listed = self.root().await?.call(async |client| client.member_list().await).await?;
        let voters = listed.members().iter().filter(|member| !member.is_learner());
        let voters: BTreeSet<String> = voters.map(|member| member.name().to_owned()).collect();
        ensure!(
            *wanted == voters.len() && *wanted == listed.members().len(),
            "etcd has {listed:?}"
        );
        for kind in ["EtcdMember", "StatefulSet", "Pod", "ConfigMap"] {
            let found = self.members_with(kind).await?;
            ensure!(found == voters, "etcd has {voters:?}, and there is a {kind} of {found:?}");
        }
        Ok(())
    }

    /// Waits until all that carries the label of the deleted cluster has gone.
    pub async fn ensure_nothing_is_left(&self) -> Result<()> {
        let of_members = ["PersistentVolumeClaim", "Pod", "StatefulSet", "EtcdMember", "ConfigMap"];
        for kind in of_members.into_iter().chain(["Service", "Secret", "PodDisruptionBudget"]) {
            let is_gone =
                async || self.parts(kind).await?.is_empty().then_some(()).context("it stays");
            eventually(kind, is_gone).await?;
        }
        Ok(())
    }

    /// Waits until `Progressing` has this reason, and a message that holds each phrase.
    pub async fn progressing(&self, reason: &str, phrases: &[&str]) -> Result<()> {
        self.eventually(&format!("Progressing to be {reason}, saying {phrases:?}"), async || {
            let found = self.condition("Progressing").await?;
            ensure!(found.reason == reason && found.says(phrases), "{found:?}");
            Ok(())
        })
        .await
    }

    /// The messages of its Events with this reason, oldest first.
    pub async fn notes(&self, reason: &str) -> Result<Vec<String>> {
        let events = self.events().await?.into_iter().filter(|event| event.reason == reason);
        Ok(events.map(|event| event.note).collect())
    }
}

fn api_version(kind: &str) -> &'static str {
    match kind {
        "EtcdMember" => API_VERSION,
        "StatefulSet" => "apps/v1",
        "PodDisruptionBudget" => "policy/v1",
        _ => "v1",
    }
}

impl Deref for Managed {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.0
    }
}
