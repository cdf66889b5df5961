use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use etcdetcetc::Settings;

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
    /// Print the CustomResourceDefinitions as YAML.
    Crds,
    /// Run all reconcilers, with KUBECONFIG or the in-cluster account. This is the default.
    Run(Box<Settings>),
}

fn execute(command: Command) -> Result<(), Box<dyn std::error::Error>> {
    match command {
        Command::Crds => std::io::stdout().write_all(etcdetcetc::crds()?.as_bytes())?,
        Command::Run(settings) => etcdetcetc::run(*settings)?,
    }
    Ok(())
}

fn main() -> ExitCode {
    let Arguments { command, settings } = Arguments::parse();
    match execute(command.unwrap_or(Command::Run(Box::new(settings)))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
