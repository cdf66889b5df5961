//! A command inside a throw-away Kubernetes node. `cargo xtask node` runs it.

use std::{
    ffi::OsString,
    path::PathBuf,
    process::{self, ExitCode},
};

use anyhow::Result;
use clap::Parser;
use testbed::{
    node::{self, Host},
    tools,
};

/// Starts a one-node Kubernetes with the CRDs, runs a command inside it, and removes it.
#[derive(Parser)]
struct Args {
    /// The operator's binary.
    #[arg(long, env = "TESTBED_OPERATOR")]
    operator: PathBuf,
    /// Be the node. The test bed passes this.
    #[arg(long, hide = true)]
    boot: bool,
    /// The default is a shell.
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let args = Args::parse();
    if args.boot {
        let outcome = node::boot(&args.operator).await;
        // Returning would wait for the thread that reads standard input.
        process::exit(outcome.inspect_err(|error| eprintln!("{error:#}")).is_err().into());
    }

    let host = Host::start(&args.operator).await?;
    let mut words = args.command.into_iter();
    let mut command = host.command(words.next().unwrap_or_else(|| "bash".into()))?;
    let status = command.args(words).env("PATH", tools::path()?).status()?;
    Ok(status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, Into::into))
}
