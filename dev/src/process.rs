//! Child processes: servers that log to a file, and commands that run to their end.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Output, Stdio},
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    sandbox,
    wait::{PATIENCE, eventually},
};

/// A server that can be stopped and started again. Dropping it kills it.
#[derive(Debug)]
pub struct Process {
    name: String,
    log: PathBuf,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    command: Command,
    child: Child,
}

impl Process {
    /// Starts a [`sandbox::command`], and appends all that it prints to `log`.
    pub fn spawn(mut command: Command, log: impl Into<PathBuf>) -> Result<Self> {
        let log = log.into();
        let file = File::options().create(true).append(true).open(&log)?;
        command.stdout(file.try_clone()?).stderr(file);
        let name = command.get_program().display().to_string();
        let child = command.spawn().with_context(|| format!("cannot start {name}"))?;
        Ok(Self { name, log, state: Mutex::new(State { command, child }) })
    }

    /// Kills the process if it runs, and starts it with the same arguments.
    pub fn restart(&self) -> Result<()> {
        self.kill();
        let mut state = lock(&self.state);
        state.child =
            state.command.spawn().with_context(|| format!("cannot start {}", self.name))?;
        Ok(())
    }

    /// Sends SIGKILL, and returns once the process is gone.
    pub fn kill(&self) {
        let child = &mut lock(&self.state).child;
        // Both fail only if it is gone already.
        let _ = child.kill();
        let _ = child.wait();
    }

    /// Sends a signal by name, such as `TERM` or `STOP`.
    pub fn signal(&self, signal: &str) -> Result<()> {
        let child = &mut lock(&self.state).child;
        ensure!(child.try_wait()?.is_none(), "{} is not running", self.name);
        send_signal(child.id(), signal)
    }

    /// How the process ended, or `None` while it runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        lock(&self.state).child.try_wait().ok().flatten()
    }

    /// Waits for the process to end.
    pub async fn exited(&self) -> Result<ExitStatus> {
        eventually(&format!("{} to exit", self.name), async || {
            self.exit_status().with_context(|| format!("it still runs:\n{}", tail(&self.log)))
        })
        .await
    }

    /// Waits until `check` passes, and gives up at once if the process ends.
    pub async fn wait_until<T>(&self, what: &str, check: impl AsyncFn() -> Result<T>) -> Result<T> {
        let outcome = eventually(what, async || match self.exit_status() {
            Some(status) => Ok(Err(status)),
            None => check().await.map(Ok),
        });
        match outcome.await {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(status)) => bail!("{} ended ({status}):\n{}", self.name, tail(&self.log)),
            Err(error) => bail!("{error:#}\n{}", tail(&self.log)),
        }
    }

    pub fn id(&self) -> u32 {
        lock(&self.state).child.id()
    }

    /// All that the process has printed, across restarts.
    pub fn log(&self) -> String {
        read_lossy(&self.log)
    }

    pub fn log_path(&self) -> &Path {
        &self.log
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Like [`Process::signal`], by the ID of a process that is known to run.
pub fn send_signal(id: u32, signal: &str) -> Result<()> {
    let status = sandbox::command("sh")?
        .args(["-c", r#"kill -s "$1" "$2""#, "sh", signal, &id.to_string()])
        .status()?;
    ensure!(status.success(), "cannot send SIG{signal} to the process {id}");
    Ok(())
}

/// Runs a [`sandbox::command`] to its end, whatever its exit status.
pub async fn output(command: Command) -> Result<Output> {
    let name = command.get_program().display().to_string();
    let mut command = tokio::process::Command::from(command);
    command.kill_on_drop(true).stdout(Stdio::piped()).stderr(Stdio::piped());
    tokio::time::timeout(PATIENCE * 2, command.output())
        .await
        .with_context(|| format!("{name} did not finish"))?
        .with_context(|| format!("cannot start {name}"))
}

/// Runs a [`sandbox::command`] that must succeed, and returns what it printed.
pub async fn run(command: Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let Output { status, stdout, stderr } = output(command).await?;
    let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    ensure!(status.success(), "{name} failed ({status}):\n{stdout}{stderr}");
    Ok(stdout.into_owned())
}

/// The last lines of a log file.
pub(crate) fn tail(log: &Path) -> String {
    let text = read_lossy(log);
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(25)..].join("\n")
}

fn read_lossy(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// Locks in spite of poison: one failed test must not take a shared server from the others.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
