//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use api::{DirectTenants, LabelSelector, ObjectKey, TimeText, names, parse_duration};
use clap::{Args, Parser, Subcommand, ValueEnum};
use jiff::Timestamp;

/// Works with the clusters and tenants of etcdetcetc. Name one as NAME, or as NAMESPACE/NAME.
#[derive(Parser)]
#[command(name = "kubectl-etc", bin_name = "kubectl etc", version)]
pub struct Arguments {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Options of every command")]
pub struct Global {
    /// The kubeconfig file to use
    #[arg(long, global = true)]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true)]
    pub context: Option<String>,
    /// The namespace of names that have none
    #[arg(long, short, global = true, value_parser = namespace)]
    pub namespace: Option<String>,
    /// Look in every namespace
    #[arg(long, short = 'A', global = true)]
    pub all_namespaces: bool,
    /// Print this format in place of tables
    #[arg(long, short, global = true)]
    pub output: Option<Format>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Json,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show members, space and backups, and all that is not Ready
    Status {
        /// Only this cluster, with its tenants of every namespace
        #[arg(value_parser = name)]
        cluster: Option<Name>,
    },
    /// List tenants by space, with retained keys, stale copies and load
    Top {
        /// Only this cluster, with its tenants of every namespace
        #[arg(value_parser = name)]
        cluster: Option<Name>,
    },
    /// Run etcdctl as a tenant
    Ctl {
        #[arg(value_parser = name)]
        tenant: Name,
        /// etcdctl's arguments, after --
        #[arg(last = true, required = true)]
        arguments: Vec<OsString>,
    },
    /// Delete the retained keys or the stale copy of a tenant that does not live on a cluster
    Purge(Purge),
    /// Move a tenant to another cluster
    Move(Move),
    /// Move every tenant off a cluster
    Drain(Drain),
    /// Put a tenant's keys back as they were
    Restore(Restore),
    /// Print a script that completes the command kubectl-etc
    Completion { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Purge {
    #[arg(value_parser = name)]
    pub cluster: Name,
    #[arg(value_parser = name)]
    pub tenant: Name,
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    #[command(flatten)]
    pub wait: Wait,
}

#[derive(Args)]
pub struct Move {
    #[arg(value_parser = name)]
    pub tenant: Name,
    /// The target. Its namespace defaults to that of the tenant's cluster
    #[arg(long, value_parser = name, value_name = "CLUSTER")]
    pub to: Name,
    /// Copy the tenant, and leave the cutover for when this is run again without the flag
    #[arg(long)]
    pub stage: bool,
    #[command(flatten)]
    pub wait: Wait,
}

#[derive(Args)]
pub struct Drain {
    #[arg(value_parser = name)]
    pub cluster: Name,
    /// The labels that targets must have, as in tier=gold,zone=a
    #[arg(long, short = 'l', value_parser = labels)]
    pub selector: Option<LabelSelector>,
    /// How many tenants are copied at once
    #[arg(long)]
    pub parallelism: Option<i32>,
    /// What happens to direct tenants: Stage, Move or Skip
    #[arg(long, value_parser = direct_tenants)]
    pub direct_tenants: Option<DirectTenants>,
    #[command(flatten)]
    pub wait: Wait,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("point").required(true))]
pub struct Restore {
    #[arg(value_parser = name)]
    pub tenant: Name,
    /// A time such as 2027-01-05T10:00:00Z, or an age such as 10m
    #[arg(long, group = "point", value_parser = time)]
    pub time: Option<Timestamp>,
    /// A revision that the tenant's clients saw
    #[arg(long, group = "point")]
    pub revision: Option<i64>,
    /// Only count what would change
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub wait: Wait,
}

#[derive(Args)]
pub struct Wait {
    /// How long to wait. The work goes on after that
    #[arg(long, default_value = "1h", value_parser = parse_duration)]
    pub timeout: Duration,
}

#[derive(Clone)]
pub struct Name {
    namespace: Option<String>,
    name: String,
}

impl Name {
    pub fn or_in(&self, namespace: &str) -> ObjectKey {
        ObjectKey::new(self.namespace.as_deref().unwrap_or(namespace), &self.name)
    }
}

fn name(text: &str) -> Result<Name, &'static str> {
    match ObjectKey::parse(text) {
        Some(ObjectKey { namespace, name }) => Ok(Name { namespace: Some(namespace), name }),
        None if names::is_object_name(text) => Ok(Name { namespace: None, name: text.to_owned() }),
        None => Err("give NAME or NAMESPACE/NAME, in lower case"),
    }
}

fn namespace(text: &str) -> Result<String, &'static str> {
    names::is_dns_label(text).then(|| text.to_owned()).ok_or("that is not a namespace's name")
}

fn labels(text: &str) -> Result<LabelSelector, &'static str> {
    let pair = |text: &str| {
        let (key, value) = text.split_once('=').filter(|(key, _)| !key.ends_with('!'))?;
        Some((key.trim().to_owned(), value.trim_start_matches('=').trim().to_owned()))
    };
    let match_labels = text.split(',').map(pair).collect::<Option<_>>();
    let match_labels = match_labels
        .ok_or("give KEY=VALUE pairs; for other selectors, apply an EtcdClusterDrain")?;
    Ok(LabelSelector { match_labels, ..LabelSelector::default() })
}

fn direct_tenants(text: &str) -> Result<DirectTenants, &'static str> {
    match &*text.to_lowercase() {
        "stage" => Ok(DirectTenants::Stage),
        "move" => Ok(DirectTenants::Move),
        "skip" => Ok(DirectTenants::Skip),
        _ => Err("give Stage, Move or Skip"),
    }
}

fn time(text: &str) -> Result<Timestamp, String> {
    match parse_duration(text) {
        Ok(age) => Timestamp::now().checked_sub(age).map_err(|error| error.to_string()),
        Err(_) => TimeText::new(text)
            .parse()
            .map_err(|fault| format!("{fault}; or give an age such as 10m")),
    }
}
