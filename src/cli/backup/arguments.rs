//! The arguments of `etcdetcetc backup`, and the store and the etcd that they lead to.

use std::path::{Path, PathBuf};

use api::{TimeText, names};
use backup::{ClusterName, Credentials, Keys, Location, S3Options, Store};
use clap::{Args, Subcommand};
use etcd::transport::Tls;
use etcd::{Connection, Endpoint, Login};
use pki::{Bundle, Identity};

use crate::error::Error;

#[derive(Subcommand)]
pub enum BackupCommand {
    /// Show the times and revisions that can be restored.
    List(Selection),
    /// Read every object back, and fail if one is missing, cut or altered.
    Verify(Selection),
    /// Write a cluster or one tenant to an etcd that has no keys there yet.
    Restore(Box<RestoreArguments>),
}

#[derive(Args)]
pub struct StoreArguments {
    /// The store: s3://bucket/path or file:///path. A bucket takes AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY,
    /// AWS_SESSION_TOKEN, AWS_REGION, AWS_ENDPOINT_URL and AWS_CA_BUNDLE from the environment
    url: String,

    /// A file from age-keygen, for encrypted backups
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,

    /// Use this machine's own cloud identity in place of keys
    #[arg(long)]
    ambient_credentials: bool,
}

#[derive(Args)]
pub struct Selection {
    #[command(flatten)]
    pub(super) store: StoreArguments,

    /// Only the backups of this EtcdCluster
    #[arg(long, value_name = "NS/NAME", value_parser = object_key)]
    pub(super) cluster: Option<ClusterName>,
}

#[derive(Args)]
pub struct RestoreArguments {
    #[command(flatten)]
    pub(super) store: StoreArguments,

    /// The EtcdCluster that was backed up
    #[arg(long, value_name = "NS/NAME", value_parser = object_key)]
    pub(super) cluster: ClusterName,

    /// Only the keys of this EtcdTenant
    #[arg(long, value_name = "NS/NAME", value_parser = object_key)]
    pub(super) tenant: Option<ClusterName>,

    /// The second to restore, such as 2027-01-05T10:00:00Z [default: the latest]
    #[arg(long, value_parser = |text: &str| TimeText::new(text).parse().map(|it| it.as_second()))]
    pub(super) time: Option<i64>,

    /// The revision to restore
    #[arg(long, conflicts_with = "time", value_parser = clap::value_parser!(i64).range(1..))]
    pub(super) revision: Option<i64>,

    /// The store ID, if several etcds were backed up under this name
    #[arg(long, value_name = "ID")]
    pub(super) store_id: Option<String>,

    /// The etcd to write to; separate several endpoints with commas
    #[arg(
        long,
        env = "ETCDCTL_ENDPOINTS",
        required = true,
        value_delimiter = ',',
        hide_env_values = true
    )]
    endpoints: Vec<String>,

    /// The CA of etcd's certificate
    #[arg(long, env = "ETCDCTL_CACERT", value_name = "FILE")]
    cacert: Option<PathBuf>,

    /// The client certificate
    #[arg(long, env = "ETCDCTL_CERT", value_name = "FILE", requires_all = ["key", "cacert"])]
    cert: Option<PathBuf>,

    /// The key of the client certificate
    #[arg(long, env = "ETCDCTL_KEY", value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,

    /// The user, or user:password
    #[arg(long, env = "ETCDCTL_USER", hide_env_values = true)]
    user: Option<String>,

    /// The user's password
    #[arg(long, env = "ETCDCTL_PASSWORD", requires = "user", hide_env_values = true)]
    password: Option<String>,
}

fn object_key(text: &str) -> Result<ClusterName, &'static str> {
    let parts = text.trim().split_once('/');
    let parts = parts
        .filter(|(namespace, name)| names::is_dns_label(namespace) && names::is_object_name(name));
    let (namespace, name) =
        parts.ok_or("write the namespace and the name, like etcd-system/hub")?;
    Ok(ClusterName { namespace: namespace.to_owned(), name: name.to_owned() })
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    std::fs::read(path).map_err(|error| Error(format!("cannot read {}: {error}", path.display())))
}

/// The first of the variables that has a value.
fn variable(names: &[&str]) -> Option<String> {
    let values = names.iter().filter_map(|name| std::env::var(name).ok());
    values.map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
}

impl StoreArguments {
    pub(super) fn open(&self) -> Result<Store, Error> {
        let location = Location::parse(&self.url)
            .map_err(|fault| Error(format!("the store's URL: {fault}")))?;
        let keys = match &self.identity {
            Some(path) => {
                Keys::parse(&read(path)?).map_err(|fault| Error(format!("--identity: {fault}")))?
            }
            None => Keys::default(),
        };
        let s3 = matches!(location, Location::S3 { .. }).then(|| self.s3_options()).transpose()?;
        Ok(Store::open(location, s3.as_ref(), keys)?)
    }

    fn s3_options(&self) -> Result<S3Options, Error> {
        let credentials =
            match variable(&["AWS_ACCESS_KEY_ID"]).zip(variable(&["AWS_SECRET_ACCESS_KEY"])) {
                _ if self.ambient_credentials => Credentials::Ambient,
                Some((id, secret)) => Credentials::Keys {
                    id,
                    secret: secret.into(),
                    token: variable(&["AWS_SESSION_TOKEN"]).map(Into::into),
                },
                None => {
                    return Err(Error(
                    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or add --ambient-credentials"
                        .to_owned(),
                ));
                }
            };
        Ok(S3Options {
            endpoint: variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]),
            region: variable(&["AWS_REGION", "AWS_DEFAULT_REGION"])
                .unwrap_or_else(|| "us-east-1".to_owned()),
            credentials,
            ca: variable(&["AWS_CA_BUNDLE"]).map(|path| read(Path::new(&path))).transpose()?,
        })
    }
}

impl RestoreArguments {
    pub(super) fn connect(&self) -> Result<Connection, Error> {
        let invalid = |flag: &str, fault: &dyn std::fmt::Display| Error(format!("{flag} {fault}"));
        let parse = |text: &String| {
            Endpoint::parse(text, self.cacert.is_some()).map_err(|it| invalid("--endpoints", &it))
        };
        let endpoints: Vec<Endpoint> =
            self.endpoints.iter().map(parse).collect::<Result<_, _>>()?;
        if endpoints.iter().any(|endpoint| endpoint.tls != self.cacert.is_some()) {
            return Err(Error(
                "give --cacert for https endpoints, and none for http endpoints".to_owned(),
            ));
        }
        let identity = match self.cert.as_ref().zip(self.key.as_ref()) {
            Some((cert, key)) => Some(
                Identity::from_pem(&read(cert)?, &read(key)?)
                    .map_err(|it| invalid("--cert or --key", &it))?,
            ),
            None => None,
        };
        let tls = match &self.cacert {
            Some(path) => Some(Tls {
                trust: Bundle::from_pem(&read(path)?).map_err(|it| invalid("--cacert", &it))?,
                identity,
            }),
            None => None,
        };
        let login = self.user.as_deref().map(|user| {
            let pair =
                self.password.as_deref().map(|password| (user, password)).or(user.split_once(':'));
            let (username, password) = pair.ok_or_else(|| {
                invalid("--user", &"needs a password; add --password, or set ETCDCTL_PASSWORD")
            })?;
            Ok::<_, Error>(Login { username: username.to_owned(), password: password.into() })
        });
        let target = etcd::Target { endpoints, tls, login: login.transpose()? };
        Ok(Connection::new(target).map_err(backup::Error::from)?)
    }
}
