//! The node from the outside: starting it, and running commands in it.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File, Permissions},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::Mutex,
};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use super::{DESCRIPTION, FOLDER_VARIABLE, cgroups};
use crate::{
    process::lock,
    sandbox::Folder,
    wait::{PATIENCE, within},
};

/// Owns a running node, which goes when this is dropped or this process ends, however it ends.
#[derive(Debug)]
pub struct Host {
    folder: PathBuf,
    /// The node runs for as long as this child's input is open.
    supervisor: Mutex<Child>,
    log: Folder,
}

impl Host {
    /// Returns once pods can run. The test bed's `node` binary must lie beside the `operator`'s.
    pub async fn start(operator: impl AsRef<Path>) -> Result<Self> {
        let operator = std::path::absolute(operator)?;
        let temp = TempDir::with_prefix("etcdetcetc-node-")?;
        // Others may pass through, since not every server runs as root.
        fs::set_permissions(&temp, Permissions::from_mode(0o711))?;
        let name = temp.path().file_name().unwrap_or_default().to_string_lossy();
        let mountinfo =
            fs::read_to_string("/proc/self/mountinfo").context("the test node needs Linux")?;
        let cgroups = cgroups::choose(&mountinfo, &fs::read_to_string("/proc/self/cgroup")?, &name);
        let lines: String = cgroups.iter().map(|path| format!("{}\n", path.display())).collect();
        fs::write(temp.path().join("cgroups"), lines)?;
        fs::write(temp.path().join("node.sh"), include_str!("node.sh"))?;
        fs::create_dir(temp.path().join("tmp"))?;

        let log = Folder::new("node-log")?;
        let output = File::create(log.file("log"))?;
        let mut command = Command::new("sh");
        command.arg(temp.path().join("node.sh")).arg("supervise").arg(temp.path());
        command.arg(operator.with_file_name("node")).arg("--boot").arg("--operator").arg(&operator);
        inside(&mut command, temp.path());
        // Not in the sandbox's group: it has to outlive this process, to clean up after it.
        command.process_group(0).stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(output);
        let supervisor = Mutex::new(command.spawn().context("cannot start sh")?);
        let host = Self { folder: temp.keep(), supervisor, log };

        let booted = within(PATIENCE * 4, "the node to start", async || {
            if host.folder.join(DESCRIPTION).exists() {
                return Ok(true);
            }
            lock(&host.supervisor).try_wait()?.map(|_| false).context("it is still starting")
        });
        match booted.await {
            Ok(true) => Ok(host),
            Ok(false) => bail!("the test node, which needs root, did not start:\n{}", host.log()),
            Err(error) => bail!("{error:#}\n{}", host.log()),
        }
    }

    /// Runs `program` in the node's namespaces, where [`super::Node::around_us`] finds the node.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let pid = fs::read_to_string(self.folder.join("pid"))
            .with_context(|| format!("the node has stopped:\n{}", self.log()))?;
        let mut command = Command::new("nsenter");
        for (kind, file) in
            [("net", "net"), ("uts", "uts"), ("mount", "mnt"), ("pid", "pid_for_children")]
        {
            command.arg(format!("--{kind}=/proc/{}/ns/{file}", pid.trim()));
        }
        command.args(["env", "--chdir"]).arg(env::current_dir()?).arg(program);
        inside(&mut command, &self.folder);
        Ok(command)
    }

    /// Holds all of the node's files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn log(&self) -> String {
        fs::read_to_string(self.log.file("log")).unwrap_or_default()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = lock(&self.supervisor).wait();
    }
}

fn inside(command: &mut Command, folder: &Path) {
    command.env(FOLDER_VARIABLE, folder).env("TMPDIR", folder.join("tmp"));
    command.env("KUBECONFIG", folder.join("kubeconfig"));
    // No route leads to a proxy.
    for (name, _) in env::vars_os() {
        if name.to_string_lossy().to_lowercase().ends_with("_proxy") {
            command.env_remove(name);
        }
    }
}
