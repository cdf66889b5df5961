//! Project tasks that do their own set-up. Run `cargo xtask help`.

mod cache;
mod cargo;
mod cli;
mod failures;
mod generate;
mod image;
mod kind;
mod lint;
mod packages;
mod process;
mod protoc;
mod quick;
mod reference;
mod system;
mod test;
mod tools;
mod workspace;

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::cache::Cache;
use crate::cargo::Cargo;
use crate::cli::{Cli, Task};
use crate::tools::Purpose;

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
    let needs_packages =
        matches!(task, Task::Tools | Task::Test(test::Options { is_quick: false, .. }));
    if named_tools.is_none() && needs_packages {
        system::install()?;
    }
    let cache = Cache::open()?;
    protoc::install(&cache)?;
    let cargo = Cargo::new(&cache);
    let tools = |purpose| tools::provide(&cache, named_tools.as_deref(), purpose);
    match task {
        Task::Protoc => println!("{}", protoc::program(&cache).display()),
        Task::SystemPackages => system::install()?,
        Task::Tools => println!("{}", tools(test::purpose(false))?.display()),
        Task::Test(options) if options.is_quick => quick::run(&cargo, &options)?,
        Task::Test(options) => {
            test::check_system(&options)?;
            test::run(&cargo, &tools(test::purpose(options.in_kind))?, &options)?
        }
        Task::Demo { flags } => launch(&cargo, &tools(Purpose::Demo)?, "demo", &flags)?,
        Task::Node { command } => {
            system::check_node()?;
            launch(&cargo, &tools(Purpose::Node)?, "node", &command)?;
        }
        Task::Bench { arguments } => {
            let tools = tools(test::purpose(false))?;
            let [operator, bench, ..] = cargo.build_benchmarks()?;
            become_program(&bench, &arguments, &tools, &operator)?;
        }
        Task::Chaos { mut arguments } => match system::check_node() {
            Ok(()) => {
                let [chaos] = cargo.build(["chaos"])?;
                arguments.insert(0, chaos.into());
                launch(&cargo, &tools(Purpose::Node)?, "node", &arguments)?;
            }
            Err(obstacle) => {
                eprintln!("warning: no managed cluster takes part: {obstacle}");
                launch(&cargo, &tools(Purpose::Tests)?, "chaos", &arguments)?;
            }
        },
        Task::Image(options) => image::run(&cargo, options)?,
        Task::Lint => lint::run(&tools(Purpose::Lint)?)?,
        Task::CheckPackages => packages::check(&cargo, &cache)?,
        Task::DevUp => kind::up()?,
        Task::DevDown => kind::down()?,
        Task::Generate { check } => generate::run(&cargo, &tools(Purpose::Chart)?, check)?,
    }
    Ok(())
}

fn launch(cargo: &Cargo, tools: &Path, binary: &str, arguments: &[OsString]) -> Result<()> {
    let [operator, program] = cargo.build([cargo::OPERATOR, binary])?;
    become_program(&program, arguments, tools, &operator)
}

/// Becomes a binary of the test bed, which then gets every signal, and the shell waits for it.
fn become_program(
    program: &Path,
    arguments: &[OsString],
    tools: &Path,
    operator: &Path,
) -> Result<()> {
    let error = Command::new(program)
        .args(arguments)
        .current_dir(workspace::root())
        .env(tools::FOLDER_VARIABLE, tools)
        .env("TESTBED_OPERATOR", operator)
        .exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}
