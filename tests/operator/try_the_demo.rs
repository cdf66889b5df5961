//! A newcomer runs the demo, which applies the examples.

use std::{path::Path, process::Command};

use testbed::{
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
async fn once_shows_a_write_and_a_denial_and_exits() -> Result<()> {
    let temp = Folder::new("demo")?;
    let mut command = demo(&temp)?;
    command.arg("--once");
    let printed = process::run(command).await?;
    for line in [
        "get /team-a_app/greeting: hello",
        "put /team-b_app/greeting: denied",
        "on the new endpoints: hello",
        "export KUBECONFIG=",
    ] {
        assert!(printed.contains(line), "{printed}");
    }
    cleaned_up(&temp).await
}

#[tokio::test]
async fn the_printed_kubeconfig_works_until_ctrl_c() -> Result<()> {
    let (temp, logs) = (Folder::new("demo")?, Folder::new("demo-log")?);
    let demo = Process::spawn(demo(&temp)?, logs.file("log"))?;
    let printed = async || {
        Some(demo.log()).filter(|log| log.contains("Ctrl-C")).context("it is still starting")
    };
    let printed = demo.wait_until("the demo", printed).await?;
    let kubeconfig =
        printed.lines().find_map(|line| line.trim().strip_prefix("export KUBECONFIG="));

    let mut kubectl = sandbox::command(testbed::tools::program("kubectl")?)?;
    kubectl
        .env("KUBECONFIG", kubeconfig.context("no KUBECONFIG")?)
        .args(["--cache-dir", &logs.file("cache")]);
    kubectl.args(["get", "etcdetcetc", "--all-namespaces", "--no-headers"]);
    let table = process::run(kubectl).await?;
    assert_eq!(table.lines().filter(|line| line.contains("True")).count(), 5, "{table}");

    demo.signal("INT")?;
    assert!(demo.exited().await?.success(), "{}", demo.log());
    cleaned_up(&temp).await
}
