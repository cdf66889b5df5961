//! Runs the tests that this machine can run, and names those that it cannot.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::cargo::Cargo;
use crate::tools::{self, Purpose};
use crate::{process, system};

/// The tests mostly wait on servers, so the number of cores is a poor guide.
const TEST_THREADS: &str = "4";

/// The module of the tests that need real pods.
const NODE_TESTS: &str = "on_a_node::";

pub fn purpose() -> Purpose {
    if system::check_node().is_ok() { Purpose::Node } else { Purpose::Tests }
}

pub fn run(cargo: &Cargo, tools: &Path, arguments: &[OsString]) -> Result<()> {
    // Few tests need system packages, so the others still get to run.
    let missing = system::check().err();
    if let Some(missing) = &missing {
        eprintln!("warning: {missing}");
    }
    let obstacle = system::check_node().err();

    let cargo_test = || -> Result<Command> {
        let mut command = cargo.command("test")?;
        command.args(["--workspace", "--no-fail-fast", "--"]).args(arguments);
        command.env(tools::FOLDER_VARIABLE, tools);
        if env::var_os("RUST_TEST_THREADS").is_none() {
            command.env("RUST_TEST_THREADS", TEST_THREADS);
        }
        Ok(command)
    };
    let mut command = cargo_test()?;
    if obstacle.is_some() {
        command.args(["--skip", NODE_TESTS]);
    }
    let passed = command.status().context("cannot run cargo")?.success();

    if let Some(obstacle) = obstacle {
        let listing = process::output(cargo_test()?.arg("--list"))?;
        let in_ci = process::variable("CI").is_some_and(|value| value == "true");
        if let Some(notice) = left_out(&listing, &obstacle.to_string(), in_ci)? {
            eprintln!("{notice}");
        }
    }
    match missing {
        Some(missing) if !passed => bail!("the tests failed, and {missing}"),
        Some(missing) if arguments.is_empty() => return Err(missing),
        _ => ensure!(passed, "the tests failed"),
    }
    Ok(())
}

/// The notice about the node's tests in `listing`. In CI it is an error.
fn left_out(listing: &str, obstacle: &str, in_ci: bool) -> Result<Option<String>> {
    let names = listing.lines().filter_map(|line| line.strip_suffix(": test"));
    let names: Vec<_> = names.filter(|name| name.starts_with(NODE_TESTS)).collect();
    if names.is_empty() {
        return Ok(None);
    }
    let notice = format!(
        "{count} TESTS WERE LEFT OUT:\n  {names}\nThe cause: {obstacle}\n\
         Run them as root on Linux.",
        count = names.len(),
        names = names.join("\n  "),
    );
    ensure!(!in_ci, "with CI=true every test must run, but {notice}");
    let rule = "=".repeat(80);
    Ok(Some(format!("\n{rule}\nwarning: {notice}\n{rule}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tests_left_out_are_named_and_fail_ci() {
        let listing = "plain::one: test\non_a_node::two: test\n\n2 tests, 0 benchmarks";
        let notice = left_out(listing, "no root", false).unwrap().unwrap();
        assert!(notice.contains("on_a_node::two") && notice.contains("no root"), "{notice}");
        assert!(!notice.contains("plain::one"), "{notice}");
        assert!(left_out(listing, "no root", true).is_err());
        assert_eq!(left_out("plain::one: test", "no root", true).unwrap(), None);
    }
}
