//! `kubectl etc`: looks at clusters and tenants, and starts and follows the operator's work.
//!
//! It talks only to the Kubernetes API, except that `ctl` carries etcdctl's connection.

mod arguments;
mod ctl;
mod follow;
mod load;
mod output;
mod purge;
mod relay;
mod session;
mod start;
mod status;
mod top;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use self::arguments::{Arguments, Command};
use self::session::Session;

/// How a command ends if it could do its work. An error gives 1, and wrong arguments give 2.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Exit {
    Fine = 0,
    /// Something is not Ready, or was refused.
    NotReady = 3,
    /// The work waits for a manual cutover.
    Staged = 4,
    TimedOut = 5,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    run(Arguments::parse()).await.unwrap_or_else(|error| {
        match error.downcast_ref() {
            Some(kube::Error::Api(status)) => eprintln!("error: {}", status.message),
            Some(kube::Error::Service(_)) => {
                eprintln!("error: cannot reach the Kubernetes API: {}", error.root_cause());
            }
            _ => eprintln!("error: {error:#}"),
        }
        ExitCode::FAILURE
    })
}

async fn run(Arguments { global, command }: Arguments) -> Result<ExitCode> {
    let session = async || Session::open(&global).await;
    let exit = match command {
        Command::Status { cluster } => status::run(&session().await?, cluster).await?,
        Command::Top { cluster } => top::run(&session().await?, cluster).await?,
        Command::Ctl { tenant, arguments } => {
            return ctl::run(&session().await?, &tenant, &arguments).await;
        }
        Command::Purge(arguments) => purge::run(&session().await?, &arguments).await?,
        Command::Move(arguments) => start::migration(&session().await?, &arguments).await?,
        Command::Drain(arguments) => start::drain(&session().await?, &arguments).await?,
        Command::Restore(arguments) => start::restore(&session().await?, &arguments).await?,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            // The script for bash finds no subcommand's flags if the program's name has a hyphen.
            clap_complete::generate(shell, &mut Arguments::command(), "kubectl_etc", &mut script);
            output::print(&String::from_utf8_lossy(&script).replace("kubectl_etc", "kubectl-etc"))
                .map(|()| Exit::Fine)?
        }
    };
    Ok(ExitCode::from(exit as u8))
}
