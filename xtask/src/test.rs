//! Runs the tests that this machine can run, and names those that it cannot.

use std::cell::OnceCell;
use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::cargo::Cargo;
use crate::failures::Failures;
use crate::tools::{self, Purpose};
use crate::{kind, process, system, workspace};

const THREADS_VARIABLE: &str = "RUST_TEST_THREADS";

/// The tests on the node mostly wait for pods, so this many others run beside them. Two cores have
/// no room for more.
const THREADS_BESIDE_NODE: &str = "3";

const DEFAULTS: [(&str, &str); 4] = [
    // The tests mostly wait on servers, so the number of cores is a poor guide.
    (THREADS_VARIABLE, "4"),
    // Dozens of Go servers share the cores, and would spend them on idle threads and collections.
    ("GOMAXPROCS", "1"),
    ("GOGC", "300"),
    ("GOMEMLIMIT", "1GiB"),
];

/// The module of the tests that need real pods.
const NODE_TESTS: &str = "on_a_node::";

/// The one of them that runs cargo, which a kind node lacks.
const TILT_TEST: &str = "on_a_node::alone::tilt_";

/// Those that run the static binary, which this variable names.
const IMAGE_TESTS: &str = "on_a_node::run_the_image::";
const STATIC_VARIABLE: &str = "TESTBED_STATIC_OPERATOR";

/// It follows the other tests on a node. Beside them, its starved operators would lose their Lease
/// faster than they finish a move.
const CHAOS_TEST: &str = "on_a_node::alone::a_short_run_of_chaos_loses_nothing";

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    pub arguments: Vec<OsString>,
    /// Run the node's tests inside the node of the kind cluster.
    pub in_kind: bool,
    /// Run only the tests that need no server.
    pub is_quick: bool,
}

pub fn purpose(in_kind: bool) -> Purpose {
    if in_kind || system::check_node().is_ok() {
        Purpose::Node
    } else if system::check().is_ok() {
        Purpose::Clients
    } else {
        Purpose::Tests
    }
}

/// Says at once which packages are missing. Few tests need them, so a filtered run may go on.
pub fn check_system(options: &Options) -> Result<()> {
    match system::check() {
        Err(missing) if !options.arguments.is_empty() => eprintln!("warning: {missing}"),
        checked => checked?,
    }
    Ok(())
}

/// `cargo test` with `flags`, ready for the arguments of the test binaries.
pub fn command(cargo: &Cargo, tools: &Path, flags: &[&str]) -> Result<Command> {
    let mut command = cargo.command("test")?;
    command.args(["--workspace", "--no-fail-fast"]).args(flags).arg("--");
    command.env(tools::FOLDER_VARIABLE, tools);
    // Tests poll with errors, and a backtrace for each would cost more than the servers do.
    command.env("RUST_LIB_BACKTRACE", "0");
    command.envs(DEFAULTS.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    Ok(command)
}

/// The names in what a test binary prints for `--list`.
pub fn names(listing: &str) -> impl Iterator<Item = &str> {
    listing.lines().filter_map(|line| line.strip_suffix(": test"))
}

pub fn run(
    cargo: &Cargo,
    tools: &Path,
    Options { arguments, in_kind, .. }: &Options,
) -> Result<()> {
    let static_operator = OnceCell::new();
    let cargo_test = |flags: &[&str]| -> Result<Command> {
        let mut command = command(cargo, tools, flags)?;
        command.envs(static_operator.get().map(|program| (STATIC_VARIABLE, program)));
        Ok(command)
    };
    let mut failures = Failures::default();

    let obstacle = match in_kind {
        true => Some("a kind node has no cargo".to_owned()),
        false => system::check_node().err().map(|error| error.to_string()),
    };
    let listing = process::output(cargo_test(&["--test=operator"])?.args(arguments).arg("--list"))?;
    if (*in_kind || obstacle.is_none())
        && node_tests(&listing).any(|name| name.starts_with(IMAGE_TESTS))
        && process::variable(STATIC_VARIABLE).is_none()
    {
        let [program] = cargo.build_static("dev")?;
        static_operator.get_or_init(|| program);
    }

    let mut passed;
    if arguments.is_empty() && obstacle.is_none() {
        let end_to_end = || cargo_test(&["--test=operator"]);
        let mut chaos = end_to_end()?;
        chaos.args(["--exact", CHAOS_TEST]);
        passed = if env::var_os(THREADS_VARIABLE).is_some() {
            failures.watch(cargo_test(&[])?.args(["--skip", CHAOS_TEST]))?
                & failures.watch(&mut chaos)?
        } else {
            // The node needs binaries that `--test=operator` does not build.
            process::run(&mut cargo_test(&["--no-run"])?)?;
            let mut most = cargo_test(&[&runner("dev/in-own-cgroup", &[])])?;
            failures.watch_all(
                [end_to_end()?.args([NODE_TESTS, "--skip", CHAOS_TEST]), &mut chaos],
                most.args(["--skip", NODE_TESTS]).env(THREADS_VARIABLE, THREADS_BESIDE_NODE),
            )?
        };
    } else {
        let skip = obstacle.iter().flat_map(|_| ["--skip", NODE_TESTS]);
        passed = failures.watch(cargo_test(&[])?.args(arguments).args(skip))?;
    }

    if let Some(obstacle) = obstacle {
        let (for_kind, left_out): (Vec<_>, Vec<_>) =
            node_tests(&listing).partition(|name| *in_kind && !name.starts_with(TILT_TEST));
        if !for_kind.is_empty() {
            let runner = runner("dev/kind/run", &[kind::CLUSTER]);
            passed &= failures
                .watch(cargo_test(&["--test=operator", &runner])?.arg("--exact").args(for_kind))?;
        }
        let in_ci = process::variable("CI").is_some_and(|value| value == "true");
        eprint!("{}", notice(&left_out, &obstacle, in_ci)?);
    }
    ensure!(passed, "the tests failed{}", failures.summary());
    Ok(())
}

/// The flag that has cargo run each test binary through a script of the workspace.
fn runner(script: &str, arguments: &[&str]) -> String {
    let script = workspace::root().join(script);
    let command = json!([&[&*script.to_string_lossy()], arguments].concat());
    format!("--config=target.'cfg(all())'.runner={command}")
}

fn node_tests(listing: &str) -> impl Iterator<Item = &str> {
    names(listing).filter(|name| name.starts_with(NODE_TESTS))
}

/// What to say about tests that were left out. In CI it is an error.
fn notice(left_out: &[&str], obstacle: &str, in_ci: bool) -> Result<String> {
    if left_out.is_empty() {
        return Ok(String::new());
    }
    let notice = format!(
        "THESE TESTS WERE LEFT OUT:\n  {}\nThe cause: {obstacle}\n\
         Run them as root on Linux, or in the devcontainer. Or, on Linux, point them at a kind cluster:\n  \
         cargo xtask dev-up && cargo xtask test --kind {NODE_TESTS}",
        left_out.join("\n  "),
    );
    ensure!(!in_ci, "with CI=true every test must run, but {notice}");
    let rule = "=".repeat(80);
    Ok(format!("\n{rule}\nwarning: {notice}\n{rule}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tests_left_out_are_named_and_fail_ci() {
        let listing = "plain::one: test\non_a_node::two: test\n\n2 tests, 0 benchmarks";
        let left_out: Vec<_> = node_tests(listing).collect();
        assert_eq!(left_out, ["on_a_node::two"]);
        let said = notice(&left_out, "no root", false).unwrap();
        for part in ["on_a_node::two", "no root", "--kind"] {
            assert!(said.contains(part), "{said}");
        }
        assert!(notice(&left_out, "no root", true).is_err());
        assert_eq!(notice(&[], "no root", true).unwrap(), "");
    }
}
