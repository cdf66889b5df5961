//! A newcomer runs the demo, and follows the tutorial on its servers.

use std::{path::Path, process::Command};

use testbed::{
    chart::in_checkout,
    process::{self, Process},
    sandbox::{self, Folder},
};

use crate::support::*;

/// The demo, with its temporary files in `temp`.
fn demo(temp: &Folder) -> Result<Command> {
    let program = Path::new(OPERATOR).with_file_name("demo");
    ensure!(program.exists(), "the demo is not built: run the tests with `--workspace`");
    let mut command = sandbox::command(program)?;
    command.env("TESTBED_OPERATOR", OPERATOR).env("TMPDIR", temp.path());
    Ok(command)
}

async fn cleaned_up(temp: &Folder) -> Result<()> {
    eventually("the demo's files to go", async || {
        ensure!(temp.path().read_dir()?.next().is_none(), "some remain");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn the_demo_once_shows_a_denial_a_restore_and_a_move_and_exits() -> Result<()> {
    let temp = Folder::new("demo")?;
    let mut command = demo(&temp)?;
    command.arg("--once");
    let printed = process::run(command).await?;
    for line in [
        "get /team-a_app/greeting: hello",
        "put /team-b_app/greeting: denied",
        "get /team-a_app/greeting: not found",
        "after the restore: hello",
        "on the new endpoints: hello",
        r#"every key that team-a sees: {"/registry/owner": "team-a"}"#,
        "none failed, nothing restarted, and no informer listed again",
    ] {
        assert!(printed.contains(line), "{printed}");
    }
    cleaned_up(&temp).await
}

/// A `sh` block of a page, with the `text` block that shows its output.
struct Step {
    commands: String,
    output: String,
}

fn steps(page: &str) -> Result<Vec<Step>> {
    let page = std::fs::read_to_string(in_checkout(page))?;
    let mut steps = Vec::<Step>::new();
    for block in page.split("```").skip(1).step_by(2) {
        match (block.split_once('\n'), steps.last_mut()) {
            (Some(("sh", commands)), _) => {
                steps.push(Step { commands: commands.to_owned(), output: String::new() });
            }
            (Some(("text", output)), Some(step)) => step.output.push_str(output),
            _ => {}
        }
    }
    Ok(steps)
}

/// The words of each line, without the ages and sizes that differ between runs.
fn comparable(output: &str) -> Vec<Vec<&str>> {
    fn words(line: &str) -> Vec<&str> {
        let mut words = Vec::new();
        for word in line.split_whitespace() {
            if word == "KiB" {
                words.pop();
            }
            // From two minutes on, kubectl prints an age as `2m` or `2m5s`.
            let is_age = word
                .strip_suffix(['m', 's'])
                .is_some_and(|it| it.split('m').all(|number| number.parse::<u32>().is_ok()));
            words.push(if is_age { "<age>" } else { word });
        }
        words
    }
    output.lines().map(words).collect()
}

/// Runs `setup` and then the steps in one shell. Returns what each step printed.
async fn run(setup: &str, steps: &[Step]) -> Result<Vec<String>> {
    const SEPARATOR: &str = "--- next step";
    let mut script = format!("exec 2>&1\n{setup} || exit\n");
    for step in steps {
        script += &format!("printf %s '{SEPARATOR}'\n{}", step.commands);
    }
    let mut shell = sandbox::command("bash")?;
    // The caller's ETCDCTL_* and proxy variables must not steer the commands.
    shell.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
    shell.args(["-c", &script]);
    let printed = String::from_utf8(process::output(shell).await?.stdout)?;
    let outputs = Vec::from_iter(printed.split(SEPARATOR).skip(1).map(str::to_owned));
    ensure!(outputs.len() == steps.len(), "the shell stopped early:\n{printed}");
    Ok(outputs)
}

#[tokio::test]
async fn each_step_prints_what_the_page_shows() -> Result<()> {
    let tutorial = steps("doc/tutorial.md")?;
    let [start, source, rest @ ..] = tutorial.as_slice() else {
        anyhow::bail!("the tutorial has no steps");
    };
    assert_eq!(start.commands, "cargo xtask demo --empty\n");
    assert!(source.commands.starts_with("source ") && !rest.is_empty(), "{}", source.commands);

    let (temp, logs) = (Folder::new("demo")?, Folder::new("demo-log")?);
    let mut command = demo(&temp)?;
    command.arg("--empty");
    let demo = Process::spawn(command, logs.file("log"))?;
    let printed = async || {
        Some(demo.log()).filter(|log| log.contains("Ctrl-C")).context("it is still starting")
    };
    let printed = demo.wait_until("the demo", printed).await?;
    let source = printed.lines().find(|line| line.trim().starts_with("source "));

    let outputs = run(source.context("the demo names no script")?, rest).await?;
    for (Step { commands, output }, printed) in rest.iter().zip(outputs) {
        ensure!(
            comparable(&printed) == comparable(output),
            "{commands}\nprinted:\n{printed}\nbut the page shows:\n{output}"
        );
    }

    demo.signal("INT")?;
    assert!(demo.exited().await?.success(), "{}", demo.log());
    cleaned_up(&temp).await
}

#[test]
fn the_readme_shows_only_output_that_the_tutorial_checks() -> Result<()> {
    let tutorial = steps("doc/tutorial.md")?;
    let shown = Vec::from_iter(steps("README.md")?.into_iter().filter(|it| !it.output.is_empty()));
    ensure!(!shown.is_empty(), "the README shows no output");
    for Step { commands, output } in shown {
        ensure!(
            tutorial.iter().any(|step| step.commands == commands && step.output == output),
            "the tutorial has no such step:\n{commands}{output}"
        );
    }
    Ok(())
}
