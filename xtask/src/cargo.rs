//! Running cargo so that all tasks, and plain cargo commands, share one build.

use std::env;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::cache::{self, Cache};
use crate::{process, workspace};

pub const OPERATOR: &str = "etcdetcetc";

pub struct Cargo<'a> {
    cache: &'a Path,
}

impl<'a> Cargo<'a> {
    pub fn new(cache: &'a Cache) -> Self {
        Self { cache: cache.root() }
    }

    pub fn command(&self, subcommand: &str) -> Result<Command> {
        let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        command.arg(subcommand).current_dir(workspace::root()).env(cache::VARIABLE, self.cache);
        if let Some(target) = process::variable("CARGO_TARGET_DIR") {
            command.env("CARGO_TARGET_DIR", path::absolute(target)?);
        }
        // `cargo run` set these for xtask. Build scripts such as aws-lc's watch them, and would rerun.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                command.env_remove(&name);
            }
        }
        Ok(command)
    }

    /// Builds binaries of the workspace and returns their paths.
    pub fn build<const N: usize>(&self, binaries: [&str; N]) -> Result<[PathBuf; N]> {
        // --examples turns on the features of dev-dependencies as `cargo test` does, but builds no test.
        self.build_with(&["--workspace", "--examples"], binaries)
    }

    /// Builds the operator as users get it.
    pub fn build_release(&self) -> Result<[PathBuf; 1]> {
        self.build_with(&["--release", "--locked", "--package", OPERATOR], [OPERATOR])
    }

    /// Builds the operator as the Dockerfile does: on its own, and linked statically against musl.
    pub fn build_static(&self, profile: &str) -> Result<[PathBuf; 1]> {
        let target = format!("{}-unknown-linux-musl", env::consts::ARCH);
        let mut rustup = Command::new("rustup");
        process::run_quietly(
            rustup.args(["target", "add", &target]).current_dir(workspace::root()),
        )?;
        let flags = ["--locked", "--package", OPERATOR, "--profile", profile, "--target", &target];
        self.build_with(&flags, [OPERATOR])
    }

    /// Builds the operator, the benchmarks and the test node, all for release.
    pub fn build_benchmarks(&self) -> Result<[PathBuf; 4]> {
        let flags =
            ["--release", "-p", OPERATOR, "-p", "bench", "-p", "testbed", "-p", "kubectl-etc"];
        self.build_with(&flags, [OPERATOR, "bench", "node", "kubectl-etc"])
    }

    fn build_with<const N: usize>(
        &self,
        flags: &[&str],
        binaries: [&str; N],
    ) -> Result<[PathBuf; N]> {
        eprintln!("Building {}", binaries.join(" and "));
        let mut command = self.command("build")?;
        command.args(flags).arg("--message-format=json-render-diagnostics");
        for binary in binaries {
            command.args(["--bin", binary]);
        }
        let built: Vec<PathBuf> = process::output(&mut command)?
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter_map(|message| message["executable"].as_str().map(PathBuf::from))
            .collect();

        let mut paths = binaries.map(PathBuf::from);
        for path in &mut paths {
            let found = built.iter().find(|built| built.ends_with(&path));
            *path = found.with_context(|| format!("cargo built no {}", path.display()))?.clone();
        }
        Ok(paths)
    }
}
