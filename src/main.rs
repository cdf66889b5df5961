use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use etcdetcetc::{BackupCommand, GatewayArguments, Settings};

/// glibc's allocator would take a fifth of the CPU time at startup.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A Kubernetes operator that makes etcd a shared service.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Subcommand)]
enum Command {
    /// List, verify or restore backups, with no Kubernetes.
    #[command(subcommand)]
    Backup(BackupCommand),
    /// Print the CustomResourceDefinitions as YAML.
    Crds,
    /// Serve tenants as one replica of an EtcdGateway. The operator starts this.
    Gateway(GatewayArguments),
    /// Run all reconcilers, with KUBECONFIG or the in-cluster account. This is the default.
    Run(Box<Settings>),
}

fn print_crds() -> Result<(), Box<dyn std::error::Error>> {
    Ok(std::io::stdout().write_all(etcdetcetc::crds()?.as_bytes())?)
}

fn main() -> ExitCode {
    let Arguments { command, settings } = Arguments::parse();
    let has_failed = match command.unwrap_or(Command::Run(Box::new(settings))) {
        Command::Backup(command) => {
            etcdetcetc::backup(command).inspect_err(|error| eprintln!("error: {error}")).is_err()
        }
        Command::Crds => print_crds().inspect_err(|error| eprintln!("error: {error}")).is_err(),
        // Through the log, so that the last line is in the format of the rest.
        Command::Gateway(arguments) => {
            etcdetcetc::gateway(arguments).inspect_err(|error| tracing::error!("{error}")).is_err()
        }
        Command::Run(settings) => {
            etcdetcetc::run(*settings).inspect_err(|error| tracing::error!("{error}")).is_err()
        }
    };
    if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
