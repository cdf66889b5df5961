//! Project tasks that do their own set-up. Run `cargo xtask help`.

mod cache;
mod cargo;
mod cli;
mod generate;
mod process;
mod protoc;
mod system;
mod tools;

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, bail, ensure};

use crate::cache::Cache;
use crate::cargo::Cargo;
use crate::cli::{Cli, Task};
use crate::tools::Purpose;

/// The tests mostly wait on servers, so the number of cores is a poor guide.
const TEST_THREADS: &str = "4";

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let Some(Cli { task, named_tools }) = Cli::parse(env::args_os().skip(1))? else {
        print!("{}", cli::HELP);
        return Ok(());
    };
    let cache = Cache::open()?;
    protoc::install(&cache)?;
    let cargo = Cargo::new(&cache);
    let tools = |purpose| tools::provide(&cache, named_tools.as_deref(), purpose);
    match task {
        Task::Protoc => println!("{}", protoc::program(&cache).display()),
        Task::Tools => println!("{}", tools(Purpose::Tests)?.display()),
        Task::Test { arguments } => test(&cargo, &tools(Purpose::Tests)?, &arguments)?,
        Task::Demo { once } => demo(&cargo, &tools(Purpose::Demo)?, once)?,
        Task::Generate { check } => generate::run(&cargo, check)?,
    }
    Ok(())
}

fn test(cargo: &Cargo, tools: &Path, arguments: &[OsString]) -> Result<()> {
    // Few tests need system packages, so the others still get to run.
    let missing = system::check().err();
    if let Some(missing) = &missing {
        eprintln!("warning: {missing}");
    }

    let mut command = cargo.command("test")?;
    command
        .args(["--workspace", "--no-fail-fast", "--"])
        .args(arguments)
        .env(tools::FOLDER_VARIABLE, tools);
    if env::var_os("RUST_TEST_THREADS").is_none() {
        command.env("RUST_TEST_THREADS", TEST_THREADS);
    }
    let passed = command.status().context("cannot run cargo")?.success();

    match missing {
        Some(missing) if !passed => bail!("the tests failed, and {missing}"),
        Some(missing) if arguments.is_empty() => return Err(missing),
        _ => ensure!(passed, "the tests failed"),
    }
    Ok(())
}

fn demo(cargo: &Cargo, tools: &Path, once: bool) -> Result<()> {
    let [operator, demo] = cargo.build([cargo::OPERATOR, "demo"])?;
    // Becoming the demo hands it every signal, and makes the shell wait for its clean-up.
    let error = Command::new(&demo)
        .args(once.then_some("--once"))
        .current_dir(cargo::workspace())
        .env(tools::FOLDER_VARIABLE, tools)
        .env("TESTBED_OPERATOR", operator)
        .exec();
    Err(error).with_context(|| format!("cannot run {}", demo.display()))
}
