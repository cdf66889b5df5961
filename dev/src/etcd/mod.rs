//! A real etcd cluster, and what tests do to it.

mod access;
mod builder;
mod json;
mod raw;
mod snapshot;

use std::path::PathBuf;

use anyhow::{Context, Result};
use etcd_client::{Permission, PermissionType};

pub use self::{
    access::{Access, Login},
    builder::{Builder, Clients, Peers},
    json::JsonClient,
    raw::{RawClient, RawStream, Refusal},
    snapshot::Snapshot,
};
pub use crate::tools::Version;
use crate::{
    Port,
    pki::{Authority, Identity},
    process::Process,
    sandbox::Folder,
};

const SERVER_FILES: (&str, &str) = ("server.crt", "server.key");
const TRUST_FILE: &str = "clients-ca.crt";

/// A running etcd cluster. Dropping it kills the members and removes their data.
#[derive(Debug)]
pub struct Etcd {
    /// Those that vote.
    pub members: Vec<Member>,
    pub learner: Option<Member>,
    pub version: Version,
    pub server_ca: Authority,
    pub client_ca: Authority,
    pub root_password: String,
    pub(crate) clients: Clients,
    /// The bundle of CAs that it trusts for clients.
    pub(crate) trusted: String,
    auth: bool,
    root_identity: Identity,
    folder: Folder,
}

/// One etcd process.
#[derive(Debug)]
pub struct Member {
    pub name: String,
    pub endpoint: String,
    pub process: Process,
    pub(crate) client_port: Port,
    data_dir: PathBuf,
    peer_url: String,
    _peer_port: Port,
}

/// One permission of a role.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub kind: PermissionType,
    pub key: String,
    /// Whether it covers exactly the keys that start with `key`.
    pub prefix: bool,
}

impl Etcd {
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub fn endpoints(&self) -> Vec<String> {
        self.members.iter().map(|member| member.endpoint.clone()).collect()
    }

    /// Root's access: the password if auth is on, and a certificate if etcd demands one.
    pub fn root(&self) -> Access {
        let access = self.anonymous();
        if self.auth { access.with_login("root", &self.root_password) } else { access }
    }

    /// Enough to connect, without a login. Under mutual TLS that is root's certificate.
    fn anonymous(&self) -> Access {
        Access {
            endpoints: self.endpoints(),
            ca: (self.clients != Clients::Plain).then(|| self.server_ca.root().to_owned()),
            identity: (self.clients == Clients::MutualTls).then(|| self.root_identity.clone()),
            login: None,
        }
    }

    /// Runs `etcdctl` as root, and returns what it printed.
    pub async fn ctl(&self, args: &[&str]) -> Result<String> {
        self.root().etcdctl(self.version, args).await
    }

    pub async fn users(&self) -> Result<Vec<String>> {
        Ok(self.root().call(async |client| client.user_list().await).await?.users().to_vec())
    }

    pub async fn roles(&self) -> Result<Vec<String>> {
        Ok(self.root().call(async |client| client.role_list().await).await?.roles().to_vec())
    }

    pub async fn roles_of(&self, user: &str) -> Result<Vec<String>> {
        Ok(self.root().call(async |client| client.user_get(user).await).await?.roles().to_vec())
    }

    pub async fn grants_of(&self, role: &str) -> Result<Vec<Grant>> {
        let role = self.root().call(async |client| client.role_get(role).await).await?;
        role.permissions().iter().map(Grant::of).collect()
    }

    /// The revision of the key space.
    pub async fn revision(&self) -> Result<i64> {
        let reply = self.root().call(async |client| client.get("any", None).await).await?;
        Ok(reply.header().map_or(0, |header| header.revision()))
    }

    /// The index of the leader in `members`.
    pub async fn leader(&self) -> Result<usize> {
        let status = self.root().call(async |client| client.status().await).await?;
        let list = self.root().call(async |client| client.member_list().await).await?;
        let leader = list.members().iter().find(|member| member.id() == status.leader());
        let index = leader
            .and_then(|leader| self.members.iter().position(|member| member.name == leader.name()));
        index.context("etcd has no leader")
    }

    /// Kills every member. Their data and ports are kept.
    pub fn stop(&self) {
        self.members.iter().for_each(Member::stop);
    }

    /// Starts the members that are stopped, and waits until all serve.
    pub async fn start(&self) -> Result<()> {
        self.members.iter().try_for_each(Member::start)?;
        self.wait_until_serving(self.root()).await
    }

    /// Restarts every member, to trust only its own CAs and `others` for clients.
    pub async fn restart_trusting(&self, others: &[&Authority]) -> Result<()> {
        let all = [&[&self.client_ca, &self.server_ca], others].concat();
        self.folder.write(TRUST_FILE, String::from_iter(all.iter().map(|ca| ca.root())))?;
        self.stop();
        self.start().await
    }

    /// Replaces the server's certificate, which etcd reads at each handshake.
    pub fn serve_with(&self, identity: &Identity) -> Result<()> {
        self.folder.write(SERVER_FILES.0, &identity.cert)?;
        self.folder.write(SERVER_FILES.1, &identity.key).map(drop)
    }

    /// Suspends every member: connections open, and nothing answers.
    pub fn freeze(&self) -> Result<()> {
        self.members.iter().try_for_each(Member::freeze)
    }

    pub fn thaw(&self) -> Result<()> {
        self.members.iter().try_for_each(Member::thaw)
    }

    /// Replaces the cluster with an empty one: same endpoints, cluster ID and root credentials.
    pub async fn wipe(&self) -> Result<()> {
        self.stop();
        for member in &self.members {
            std::fs::remove_dir_all(&member.data_dir)?;
        }
        self.members.iter().try_for_each(Member::start)?;
        self.initialize().await
    }

    /// Adds root, with `root_password`, and turns auth on.
    pub async fn enable_auth(&self) -> Result<()> {
        let mut client = self.anonymous().connect().await?;
        client.user_add("root", self.root_password.as_str(), None).await?;
        client.role_add("root").await?;
        client.user_grant_role("root", "root").await?;
        client.auth_enable().await?;
        Ok(())
    }

    async fn initialize(&self) -> Result<()> {
        self.wait_until_serving(self.anonymous()).await?;
        if self.auth {
            self.enable_auth().await?;
            self.wait_until_serving(self.root()).await?;
        }
        Ok(())
    }

    /// etcd takes no member until the others have been connected for five seconds.
    async fn announce_learner(&self, peer_url: &str) -> Result<()> {
        let add = ["member", "add", "learner", "--learner", "--peer-urls", peer_url];
        crate::eventually("etcd to take a learner", async || self.ctl(&add).await).await.map(drop)
    }

    async fn wait_until_learning(&self, learner: &Member) -> Result<()> {
        let access = self.root().at([learner.endpoint.clone()]);
        let refuses = async || match access.get("any").await {
            Err(error) if error.to_string().contains("not supported for learner") => Ok(()),
            other => anyhow::bail!("{other:?}"),
        };
        learner.process.wait_until("the learner to answer", refuses).await
    }

    async fn wait_until_serving(&self, access: Access) -> Result<()> {
        for member in &self.members {
            let access = access.clone().at([member.endpoint.clone()]);
            member.process.wait_until("etcd to serve", async || access.get("any").await).await?;
        }
        Ok(())
    }
}

impl Member {
    /// Kills the member. Its data and ports are kept.
    pub fn stop(&self) {
        self.process.kill();
    }

    /// Starts the member if it is stopped, without waiting for it.
    pub fn start(&self) -> Result<()> {
        match self.process.exit_status() {
            Some(_) => self.process.restart(),
            None => Ok(()),
        }
    }

    pub fn freeze(&self) -> Result<()> {
        self.process.signal("STOP")
    }

    pub fn thaw(&self) -> Result<()> {
        self.process.signal("CONT")
    }
}

impl Grant {
    /// What a tenant's role should hold.
    pub fn read_write(prefix: &str) -> Self {
        Self { kind: PermissionType::Readwrite, key: prefix.to_owned(), prefix: true }
    }

    pub fn read_only(prefix: &str) -> Self {
        Self { kind: PermissionType::Read, ..Self::read_write(prefix) }
    }

    fn of(permission: &Permission) -> Result<Self> {
        Ok(Self {
            kind: permission.get_type().try_into()?,
            key: permission.key_str()?.to_owned(),
            prefix: permission.is_prefix(),
        })
    }
}
