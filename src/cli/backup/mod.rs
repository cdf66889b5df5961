//! `etcdetcetc backup`: lists, verifies and restores backups, with no Kubernetes.

mod arguments;
mod list;
mod restore;
mod verify;

use std::io::Write;
use std::time::Duration;

use backup::{Catalog, ClusterName, Store};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub use self::arguments::BackupCommand;
use crate::error::Error;

/// Runs the command, and blocks the calling thread.
pub fn backup(command: BackupCommand) -> Result<(), Error> {
    let _ = etcd::transport::provider().install_default();
    super::run::runtime(&mut tokio::runtime::Builder::new_multi_thread())?.block_on(async {
        match command {
            BackupCommand::List(store) => list::run(&store).await,
            BackupCommand::Verify(store) => verify::run(&store).await,
            BackupCommand::Restore(arguments) => restore::run(&arguments).await,
        }
    })
}

impl From<backup::Error> for Error {
    fn from(error: backup::Error) -> Self {
        Self(error.to_string())
    }
}

/// The catalogs of `cluster`, or of all clusters. An empty store is an error, since its URL may be wrong.
async fn catalogs(store: &Store, cluster: Option<&ClusterName>) -> Result<Vec<Catalog>, Error> {
    let names = match cluster {
        Some(cluster) => vec![cluster.clone()],
        None => backup::clusters(store, None).await?,
    };
    let mut catalogs = Vec::new();
    for name in &names {
        catalogs.push(Catalog::read(store, name).await?);
    }
    catalogs.retain(|it| {
        it.chains.iter().any(|chain| !chain.bases().is_empty()) || !it.unreadable.is_empty()
    });
    if catalogs.is_empty() {
        let of = cluster.map(|it| format!(" of {it}")).unwrap_or_default();
        return Err(Error(format!(
            "there is no backup{of} at this URL; give the URL of the EtcdBackupStore"
        )));
    }
    Ok(catalogs)
}

/// A bar, or without `total` a counter. It is drawn only if standard error is a terminal.
fn progress(activity: &str, unit: &str, total: Option<u64>) -> ProgressBar {
    let template = match total {
        Some(_) => format!("{{msg}} {{wide_bar}} {{human_pos}}/{{human_len}} {unit} ({{elapsed}})"),
        None => format!("{{msg}} {{spinner}} {{human_pos}} {unit} ({{elapsed}})"),
    };
    let style =
        ProgressStyle::with_template(&template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_style(style);
    let bar = bar.with_message(activity.to_owned()).with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar.enable_steady_tick(Duration::from_millis(200));
    bar
}

/// Unlike `println!`, it does not panic when a pipe is closed.
fn print(line: impl std::fmt::Display) -> Result<(), Error> {
    writeln!(std::io::stdout(), "{line}").map_err(|error| Error(format!("cannot print: {error}")))
}
