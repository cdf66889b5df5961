//! `kubectl etc`, run through kubectl as a user would.

use std::{env, path::Path, process::Command};

use testbed::{
    process,
    sandbox::{self, Folder},
    tools,
};

use super::*;

pub struct Plugin {
    kubeconfig: String,
    /// Its home, and where it makes temporary files.
    pub folder: Folder,
}

impl Plugin {
    pub fn new(kubeconfig: &str) -> Result<Self> {
        Ok(Self { kubeconfig: kubeconfig.to_owned(), folder: Folder::new("plugin")? })
    }

    /// `words` are split at spaces.
    pub fn command(&self, words: &str) -> Result<Command> {
        let mut command = self.program(tools::program("kubectl")?)?;
        command.args(["etc", "--kubeconfig", &self.kubeconfig]).args(words.split(' '));
        Ok(command)
    }

    /// A program in the plugin's environment.
    fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Result<Command> {
        let programs = [Path::new(OPERATOR).to_owned(), Version::DEFAULT.program("etcdctl")?];
        ensure!(
            programs[0].with_file_name("kubectl-etc").exists(),
            "build the plugin: cargo build --workspace"
        );
        let folders = programs.iter().filter_map(|it| it.parent()).map(Path::to_owned);
        let path = env::join_paths(folders.chain(env::split_paths(&tools::path()?)))?;
        let mut command = sandbox::command(program)?;
        command
            .env_clear()
            .env("PATH", path)
            .envs(["ETCDCTL_DIAL_TIMEOUT", "ETCDCTL_COMMAND_TIMEOUT"].map(|it| (it, "20s")))
            .envs(["HOME", "TMPDIR"].map(|it| (it, self.folder.path())));
        Ok(command)
    }

    /// Runs it on a terminal, which `script` provides, with `typed` as its input. Returns what was drawn.
    pub async fn on_a_terminal(&self, words: &str, typed: &str) -> Result<String> {
        let mut shell = self.program("sh")?;
        let command = format!("kubectl etc --kubeconfig {} {words}", self.kubeconfig);
        let script = r#"echo "$1" | script --quiet --command "$2" /dev/null"#;
        shell.env("TERM", "xterm").args(["-c", script, "sh", typed, &command]);
        process::run(shell).await
    }

    /// Checks the exit code. Returns the standard output, followed by the errors.
    pub async fn exits(&self, code: i32, words: &str) -> Result<[String; 2]> {
        let output = process::output(self.command(words)?).await?;
        let printed =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        ensure!(
            output.status.code() == Some(code),
            "`{words}` ended with {}: {printed:?}",
            output.status
        );
        Ok(printed)
    }

    pub async fn says(&self, code: i32, words: &str, phrases: &[&str]) -> Result<()> {
        let printed = self.exits(code, words).await?.concat();
        ensure!(
            phrases.iter().all(|it| printed.contains(it)),
            "`{words}` does not say {phrases:?}: {printed}"
        );
        Ok(())
    }

    pub async fn json(&self, code: i32, words: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.exits(code, &format!("-o json {words}")).await?[0])?)
    }
}
