//! The command line, parsed by hand so that xtask builds in seconds.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use crate::{image, process, test, tools};

pub const HELP: &str = "\
Usage: cargo xtask COMMAND [--tools DIR]

Commands:
  demo                Run the operator with a local kube-apiserver and two etcds until Ctrl-C,
                      and show two tenants, a restore and a move
    [--once]          Exit after showing them
    [--empty]         Show nothing, for doc/tutorial.md
  test [ARG...]       Run every test; each ARG goes to the test binaries (a filter, --nocapture).
                      As root on Debian, it first installs the packages that are missing
    [--quick]         Run only those that need no server, and fetch nothing
    [--kind]          Without root: run those that need pods in the kind cluster of dev-up
  node [COMMAND...]   Run COMMAND, or a shell, inside a throw-away Kubernetes node (needs root)
  bench [NAME...]     Measure a release build beside baselines; `bench --help` lists the names
    [--runs N] [--scale FACTOR]
  chaos               Run clients under random faults, and check that nothing is lost
    [--seed N] [--duration 5m] [--break-fence]
  generate [--check]  Write the generated files; with --check, fail if one is stale
  image               Pack a native build into an image archive, and print its path
    [--debug] [--tag NAME] [--output FILE]
    [--static]        Link against musl, as the Dockerfile does (needs rustup and musl-tools)
  dev-up, dev-down    Make or remove a kind cluster with a local registry, for `tilt up`
  lint                Check the dependencies' licences, and the GitHub workflows
  check-packages      Try `cargo install --git`, `cargo package` and the Dockerfile on the last
                      commit (slow; needs buildah and root)
  tools               Install and fetch all that the tests need, and print the tools' folder
  system-packages     As root on Debian, install only the system packages that the tests need
  protoc              Set up only protoc, which plain cargo commands need, and print its path
  help                Print this text

Options:
  --tools DIR         Fetch nothing, and take the programs from DIR: a flat folder, or one with
                      bin/ and a subfolder for each etcd version

Environment:
  TESTBED_TOOLS       The default for --tools
  XTASK_CACHE         Where fetched programs are kept [default: .cache]
  XTASK_SOURCES       The sources to consider [default: conda,debian,go,pypi,release]
  XTASK_MIRROR        Download https://HOST/PATH releases from $XTASK_MIRROR/HOST/PATH
  RUST_TEST_THREADS   How many tests run at once [default: 4, and in a full run 3 more beside
                      those on the node]
";

#[derive(Debug, PartialEq)]
pub enum Task {
    Demo { flags: Vec<OsString> },
    Test(test::Options),
    Node { command: Vec<OsString> },
    Bench { arguments: Vec<OsString> },
    Chaos { arguments: Vec<OsString> },
    Generate { check: bool },
    Image(image::Options),
    DevUp,
    DevDown,
    Lint,
    CheckPackages,
    Tools,
    SystemPackages,
    Protoc,
}

#[derive(Debug)]
pub struct Cli {
    pub task: Task,
    pub named_tools: Option<PathBuf>,
}

impl Cli {
    /// Returns `None` when the user asks for help.
    pub fn parse(arguments: impl IntoIterator<Item = OsString>) -> Result<Option<Self>> {
        let mut arguments = arguments.into_iter();
        let mut task = None;
        let mut named_tools = process::variable(tools::FOLDER_VARIABLE).map(PathBuf::from);
        while let Some(argument) = arguments.next() {
            let text = argument.to_str().unwrap_or_default();
            if let Some(Task::Node { command }) = &mut task
                && !(command.is_empty() && text.starts_with('-'))
            {
                command.push(argument);
                continue;
            }
            let (flag, attached) = match text.split_once('=') {
                Some((flag @ ("--tools" | "--tag" | "--output"), value)) => (flag, Some(value)),
                _ => (text, None),
            };
            let mut value = |what: &str| {
                let value = attached.map(OsString::from).or_else(|| arguments.next());
                value.with_context(|| format!("{flag} needs {what}"))
            };
            match (&mut task, flag) {
                (_, "--tools") => named_tools = Some(value("a folder")?.into()),
                (Some(Task::Bench { arguments } | Task::Chaos { arguments }), _) => {
                    arguments.push(argument)
                }
                (_, "-h" | "--help") | (None, "help") => return Ok(None),
                (None, "bench") => task = Some(Task::Bench { arguments: vec![] }),
                (None, "chaos") => task = Some(Task::Chaos { arguments: vec![] }),
                (None, "demo") => task = Some(Task::Demo { flags: vec![] }),
                (None, "test") => task = Some(Task::Test(test::Options::default())),
                (None, "node") => task = Some(Task::Node { command: vec![] }),
                (None, "generate") => task = Some(Task::Generate { check: false }),
                (None, "image") => task = Some(Task::Image(image::Options::default())),
                (None, "dev-up") => task = Some(Task::DevUp),
                (None, "dev-down") => task = Some(Task::DevDown),
                (None, "lint") => task = Some(Task::Lint),
                (None, "check-packages") => task = Some(Task::CheckPackages),
                (None, "tools") => task = Some(Task::Tools),
                (None, "system-packages") => task = Some(Task::SystemPackages),
                (None, "protoc") => task = Some(Task::Protoc),
                (Some(Task::Demo { flags }), "--once" | "--empty") => flags.push(argument),
                (Some(Task::Generate { check }), "--check") => *check = true,
                (Some(Task::Image(options)), "--debug") => options.debug = true,
                (Some(Task::Image(options)), "--static") => options.is_static = true,
                (Some(Task::Image(options)), "--tag") => {
                    options.tag = Some(value("a name")?.display().to_string());
                }
                (Some(Task::Image(options)), "--output") => {
                    options.output = Some(value("a file")?.into());
                }
                // Typed out of habit from `cargo test`; passed on, it would turn flags into filters.
                (Some(Task::Test(_) | Task::Node { .. }), "--") => {}
                (Some(Task::Test(options)), "--quick") => options.is_quick = true,
                (Some(Task::Test(options)), "--kind") => options.in_kind = true,
                (Some(Task::Test(options)), _) => options.arguments.push(argument),
                _ => bail!("unexpected argument {argument:?}; see `cargo xtask help`"),
            }
        }
        Ok(task.map(|task| Self { task, named_tools }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Option<Cli>> {
        Cli::parse(line.split(' ').map(OsString::from))
    }

    #[test]
    fn test_arguments_pass_through_without_our_own() {
        let cli = parse("test demo --tools dir -- --nocapture").unwrap().unwrap();
        let arguments = vec!["demo".into(), "--nocapture".into()];
        assert_eq!(cli.task, Task::Test(test::Options { arguments, ..Default::default() }));
        assert_eq!(cli.named_tools, Some("dir".into()));
    }

    #[test]
    fn mistakes_are_named() {
        for (line, named) in
            [("dmeo", "dmeo"), ("generate --once", "--once"), ("demo --tools", "needs a folder")]
        {
            let error = parse(line).unwrap_err().to_string();
            assert!(error.contains(named), "{line}: {error}");
        }
    }
}
