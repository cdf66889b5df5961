//! The flags of `etcdetcetc run`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use api::{names, parse_duration};
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};

/// How to run. Parse it with `clap`.
#[derive(Clone, Debug, Args)]
#[command(about = None, long_about = None)]
pub struct Settings {
    /// Where to serve /healthz, /readyz and /metrics
    #[arg(long, env = "ETCDETCETC_LISTEN", value_name = "ADDR", default_value = "0.0.0.0:8080", value_parser = address)]
    pub(crate) listen: SocketAddr,

    /// Serve only this namespace; repeat it, or separate several with commas [default: all]
    #[arg(long = "namespace", env = "ETCDETCETC_NAMESPACE", value_name = "NS", value_delimiter = ',', value_parser = namespace)]
    namespaces: Vec<String>,

    /// Work only while holding a Lease, so that several replicas can run
    #[arg(long, env = "ETCDETCETC_LEADER_ELECT", value_name = "BOOL", default_value = "false", num_args = 0..=1,
        require_equals = true, default_missing_value = "true", action = clap::ArgAction::Set, value_parser = BoolishValueParser::new())]
    pub(crate) leader_elect: bool,

    /// The name of that Lease
    #[arg(long, env = "ETCDETCETC_LEASE_NAME", value_name = "NAME", default_value = names::OPERATOR, value_parser = object_name)]
    pub(crate) lease_name: String,

    /// The namespace of that Lease [default: the pod's, or the kubeconfig's]
    #[arg(long, env = "ETCDETCETC_LEASE_NAMESPACE", value_name = "NS", value_parser = object_name)]
    pub(crate) lease_namespace: Option<String>,

    /// How long a standby waits for a silent leader, which itself stops after two thirds of this
    #[arg(long, env = "ETCDETCETC_LEASE_DURATION", value_name = "DURATION", default_value = "15s", value_parser = lease_duration)]
    pub(crate) lease_duration: Duration,

    /// The name under which to hold the Lease and to send Events [default: $HOSTNAME]
    #[arg(long, env = "ETCDETCETC_POD_NAME", value_name = "NAME")]
    pod_name: Option<String>,

    /// How often to check each etcd
    #[arg(long, env = "ETCDETCETC_HEALTH_INTERVAL", value_name = "DURATION", default_value = "15s", value_parser = interval)]
    pub(crate) health_interval: Duration,

    /// How often to look for drift inside etcd, and to measure usage
    #[arg(long, env = "ETCDETCETC_RESYNC_INTERVAL", value_name = "DURATION", default_value = "5m", value_parser = interval)]
    pub(crate) resync_interval: Duration,

    /// How long a certificate keeps working after a rotation
    #[arg(long, env = "ETCDETCETC_ROTATION_GRACE", value_name = "DURATION", default_value = "10m", value_parser = parse_duration)]
    pub(crate) rotation_grace: Duration,

    /// The DNS domain of this Kubernetes cluster
    #[arg(long, env = "ETCDETCETC_CLUSTER_DOMAIN", value_name = "DOMAIN", default_value = "cluster.local", value_parser = domain)]
    pub(crate) cluster_domain: String,

    /// The image that gateways run, which is the operator's own [default: none]
    #[arg(long, env = "ETCDETCETC_GATEWAY_IMAGE", value_name = "IMAGE")]
    gateway_image: Option<String>,

    /// The folder under which an EtcdBackupStore may have a file:// URL [default: none]
    #[arg(long, env = "ETCDETCETC_BACKUP_DIR", value_name = "DIR")]
    pub(crate) backup_dir: Option<PathBuf>,

    /// Let an EtcdBackupStore use the operator's own cloud identity
    #[arg(long, env = "ETCDETCETC_ALLOW_AMBIENT_CREDENTIALS", value_name = "BOOL", default_value = "false", num_args = 0..=1, require_equals = true, default_missing_value = "true", action = clap::ArgAction::Set, value_parser = BoolishValueParser::new())]
    pub(crate) allow_ambient_credentials: bool,

    /// How to write logs; RUST_LOG sets their level
    #[arg(
        long,
        env = "ETCDETCETC_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    pub(crate) log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum LogFormat {
    Text,
    Json,
}

impl Settings {
    /// Empty means all.
    pub(crate) fn namespaces(&self) -> std::collections::BTreeSet<&str> {
        self.namespaces.iter().map(String::as_str).filter(|name| !name.is_empty()).collect()
    }

    pub(crate) fn gateway_image(&self) -> Option<&str> {
        self.gateway_image.as_deref().filter(|image| !image.is_empty())
    }

    pub(crate) fn serves(&self, namespace: &str) -> bool {
        let served = self.namespaces();
        served.is_empty() || served.contains(namespace)
    }

    /// How long a replica waits at its start for an API server that is away, or that refuses it.
    pub(crate) fn startup_grace(&self) -> Duration {
        if self.leader_elect { self.lease_duration * 3 } else { Duration::ZERO }
    }

    pub(crate) fn instance(&self) -> String {
        let name = self.pod_name.clone().or_else(|| std::env::var("HOSTNAME").ok());
        let name = name.filter(|name| !name.is_empty());
        name.unwrap_or_else(|| format!("{}-{}", names::OPERATOR, std::process::id()))
    }
}

pub(crate) fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let full = match text.rsplit_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.to_owned(),
    };
    full.parse().map_err(|_| "write it like 0.0.0.0:8080 or :8080")
}

/// An empty one, as from an unset variable in a manifest, names no namespace.
fn namespace(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    let legal = name.is_empty() || names::is_dns_label(name);
    legal.then(|| name.to_owned()).ok_or("a namespace has lower-case letters, digits and hyphens")
}

fn object_name(text: &str) -> Result<String, &'static str> {
    let legal = names::is_object_name(text);
    legal.then(|| text.to_owned()).ok_or("use lower-case letters, digits, hyphens and dots")
}

fn domain(text: &str) -> Result<String, &'static str> {
    object_name(&text.trim_matches('.').to_ascii_lowercase())
}

fn interval(text: &str) -> Result<Duration, String> {
    at_least(Duration::from_millis(100), text)
}

fn lease_duration(text: &str) -> Result<Duration, String> {
    at_least(Duration::from_secs(1), text)
}

fn at_least(shortest: Duration, text: &str) -> Result<Duration, String> {
    let duration = Some(parse_duration(text)?).filter(|duration| *duration >= shortest);
    duration.ok_or_else(|| format!("it must be {shortest:?} or longer"))
}

#[cfg(test)]
pub(crate) mod tests {
    use clap::{Command, FromArgMatches};

    use super::*;

    pub fn parse(flags: &[&str]) -> Settings {
        let command = Settings::augment_args(Command::new("test").no_binary_name(true));
        Settings::from_arg_matches(&command.get_matches_from(flags)).unwrap()
    }
}
