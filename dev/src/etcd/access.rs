//! One client's way into etcd: endpoints and credentials.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use etcd_client::{Certificate, Client, ConnectOptions, GetOptions, TlsOptions};

use crate::{
    Data,
    pki::Identity,
    process,
    sandbox::{self, Folder},
    tools::Version,
};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// What etcd answers when an auth change or an election overtakes a call. Real clients retry these.
const OVERTAKEN: [&str; 4] = [
    "revision of auth store is old",
    "invalid auth token",
    "leader changed",
    "previous leader failure",
];

/// What etcd answers when it knows the caller, or the lack of one, and says no.
const REFUSALS: [&str; 4] =
    ["permission denied", "authentication failed", "user name is empty", "user name not found"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Login {
    pub username: String,
    pub password: String,
}

/// Endpoints and credentials. Each call connects and logs in anew, so it shows what works now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    pub endpoints: Vec<String>,
    pub ca: Option<String>,
    pub identity: Option<Identity>,
    pub login: Option<Login>,
}

impl Access {
    /// What a client gets from a tenant's Secret and ConfigMap. It is outside Kubernetes if it can be.
    pub fn from_outputs(secret: &Data, config_map: &Data) -> Result<Self> {
        let endpoints = config_map
            .get("externalEndpoints")
            .or(config_map.get("endpoints"))
            .context("the ConfigMap has no `endpoints`")?;
        let pair = |first, second| secret.get(first).cloned().zip(secret.get(second).cloned());
        Ok(Self {
            endpoints: endpoints.split(',').map(str::to_owned).collect(),
            ca: secret.get("ca.crt").cloned(),
            identity: pair("tls.crt", "tls.key").map(|(cert, key)| Identity { cert, key }),
            login: pair("username", "password")
                .map(|(username, password)| Login { username, password }),
        })
    }

    /// The credentials in the shape of an EtcdCluster's `authSecretRef`.
    pub fn secret(&self) -> Data {
        let mut data = self.identity.as_ref().map(Identity::data).unwrap_or_default();
        data.extend(self.ca.clone().map(|ca| ("ca.crt".to_owned(), ca)));
        if let Some(Login { username, password }) = &self.login {
            data.extend(crate::data([("username", username), ("password", password)]));
        }
        data
    }

    pub fn at(self, endpoints: impl IntoIterator<Item = String>) -> Self {
        Self { endpoints: endpoints.into_iter().collect(), ..self }
    }

    pub fn with_login(self, username: &str, password: &str) -> Self {
        Self {
            login: Some(Login { username: username.to_owned(), password: password.to_owned() }),
            ..self
        }
    }

    pub fn without_login(self) -> Self {
        Self { login: None, ..self }
    }

    pub fn with_identity(self, identity: Identity) -> Self {
        Self { identity: Some(identity), ..self }
    }

    /// A client of the first endpoint that accepts connections.
    pub async fn connect(&self) -> Result<Client> {
        self.dial(self.open_endpoint().await?).await
    }

    pub fn dial(&self, endpoint: &str) -> impl Future<Output = Result<Client>> {
        self.dial_with(endpoint, CALL_TIMEOUT)
    }

    /// For calls that wait, as for a lock.
    pub async fn connect_patiently(&self) -> Result<Client> {
        self.dial_with(self.open_endpoint().await?, 60 * CALL_TIMEOUT).await
    }

    async fn dial_with(&self, endpoint: &str, timeout: Duration) -> Result<Client> {
        crate::tls::set_default();
        let mut options =
            ConnectOptions::new().with_timeout(timeout).with_connect_timeout(CALL_TIMEOUT);
        if let Some(ca) = &self.ca {
            let mut tls = TlsOptions::new().ca_certificate(Certificate::from_pem(ca));
            if let Some(Identity { cert, key }) = &self.identity {
                tls = tls.identity(etcd_client::Identity::from_pem(cert, key));
            }
            options = options.with_tls(tls);
        }
        if let Some(Login { username, password }) = &self.login {
            options = options.with_user(username, password);
        }
        Ok(Client::connect([endpoint], Some(options)).await?)
    }

    /// Makes a call on a new connection, again if it is overtaken.
    pub async fn call<T>(
        &self,
        call: impl AsyncFn(&mut Client) -> Result<T, etcd_client::Error>,
    ) -> Result<T> {
        let mut retries = 0..20;
        loop {
            match async { Ok(call(&mut self.connect().await?).await?) }.await {
                Err(error) if says(&error, &OVERTAKEN) && retries.next().is_some() => {}
                outcome => return outcome,
            }
        }
    }

    pub async fn put(&self, key: &str, value: &str) -> Result<()> {
        self.call(async |client| client.put(key, value, None).await).await.map(drop)
    }

    pub async fn get(&self, key: &str) -> Result<Option<String>> {
        let reply = self.call(async |client| client.get(key, None).await).await?;
        Ok(reply.kvs().first().map(|pair| String::from_utf8_lossy(pair.value()).into_owned()))
    }

    /// The keys and values under `prefix`.
    pub async fn list(&self, prefix: &str) -> Result<Data> {
        let reply = self
            .call(async |client| client.get(prefix, Some(GetOptions::new().with_prefix())).await)
            .await?;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ok(reply.kvs().iter().map(|pair| (text(pair.key()), text(pair.value()))).collect())
    }

    /// Passes only if etcd itself refuses both to read and to write `key`. An outage is no refusal.
    pub async fn ensure_denied(&self, key: &str) -> Result<()> {
        ensure_refused(self.get(key).await).with_context(|| format!("reading {key}"))?;
        self.ensure_write_denied(key).await
    }

    pub async fn ensure_write_denied(&self, key: &str) -> Result<()> {
        ensure_refused(self.put(key, "should be denied").await)
            .with_context(|| format!("writing {key}"))
    }

    /// Runs the real `etcdctl` with these credentials, and returns what it printed.
    pub async fn etcdctl(&self, version: Version, args: &[&str]) -> Result<String> {
        let folder = Folder::new("etcdctl")?;
        let mut command = sandbox::command(version.program("etcdctl")?)?;
        command.env_clear().args(["--dial-timeout=20s", "--command-timeout=20s"]);
        command.args(["--endpoints", self.open_endpoint().await?]);
        if let Some(ca) = &self.ca {
            command.args(["--cacert", &folder.write("ca.crt", ca)?]);
        }
        if let Some(Identity { cert, key }) = &self.identity {
            command.args([
                "--cert",
                &folder.write("tls.crt", cert)?,
                "--key",
                &folder.write("tls.key", key)?,
            ]);
        }
        if let Some(Login { username, password }) = &self.login {
            command.args(["--user", &format!("{username}:{password}")]);
        }
        command.args(args);
        process::run(command).await
    }

    /// `etcd-client` does not fail over, so the choice is made here.
    pub(super) async fn open_endpoint(&self) -> Result<&str> {
        for endpoint in &self.endpoints {
            let uri: http::Uri = endpoint.parse()?;
            let address = uri.authority().ok_or_else(|| anyhow!("{endpoint} has no host"))?;
            if tokio::net::TcpStream::connect(address.as_str()).await.is_ok() {
                return Ok(endpoint);
            }
        }
        bail!("nothing listens at {:?}", self.endpoints)
    }
}

fn ensure_refused<T>(outcome: Result<T>) -> Result<()> {
    let error = outcome.err().context("etcd allowed it")?;
    ensure!(says(&error, &REFUSALS), "it failed, but not as a refusal: {error:#}");
    Ok(())
}

fn says(error: &anyhow::Error, phrases: &[&str]) -> bool {
    let text = format!("{error:#}");
    phrases.iter().any(|phrase| text.contains(phrase))
}
