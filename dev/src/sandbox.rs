//! Keeps child processes and temporary files from outliving this process.
//!
//! Destructors do not run for statics or after SIGKILL. So every child joins one process group,
//! every file goes under one folder, and a watchdog removes both once its pipe from us closes.

use std::{
    ffi::OsStr,
    fs::Permissions,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::LazyLock,
};

use anyhow::{Context, Result, anyhow};
use tempfile::TempDir;

// A dying server can still create a file while `rm` runs, hence the second try.
const WATCHDOG: &str = r#"
trap '' HUP INT TERM
read -r _
kill -s KILL -- "-$1"
rm -rf "$2" || { sleep 1; rm -rf "$2"; }
"#;

struct Sandbox {
    root: PathBuf,
    /// Leads the children's group, so that the group exists while no server runs.
    anchor: Child,
    _watchdog: Child,
}

impl Sandbox {
    fn get() -> Result<&'static Self> {
        static SANDBOX: LazyLock<Result<Sandbox>> = LazyLock::new(Sandbox::create);
        SANDBOX.as_ref().map_err(|error| anyhow!("cannot start the watchdog: {error:#}"))
    }

    fn create() -> Result<Self> {
        let on_a_pipe = |command: &mut Command| {
            command.process_group(0).stdin(Stdio::piped());
            command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()
        };
        // Others may pass through, since PostgreSQL must run as another user than root.
        let root = temp_dir("etcdetcetc", 0o711, &std::env::temp_dir())?;
        let anchor = on_a_pipe(&mut Command::new("cat"))?;
        let watchdog = on_a_pipe(
            Command::new("sh")
                .args(["-c", WATCHDOG, "watchdog", &anchor.id().to_string()])
                .arg(root.path()),
        )?;
        Ok(Self { root: root.keep(), anchor, _watchdog: watchdog })
    }
}

/// A command whose process dies with this one.
pub fn command(program: impl AsRef<OsStr>) -> Result<Command> {
    let mut command = Command::new(program);
    command.process_group(Sandbox::get()?.anchor.id().try_into()?).stdin(Stdio::null());
    Ok(command)
}

/// What the environment tells Go's runtime, for servers that inherit no environment.
pub(crate) fn go_settings() -> impl Iterator<Item = (&'static str, String)> {
    let names = ["GOMAXPROCS", "GOGC", "GOMEMLIMIT"].into_iter();
    names.filter_map(|name| Some((name, std::env::var(name).ok()?)))
}

/// A private temporary folder that goes when it is dropped or this process ends.
#[derive(Debug)]
pub struct Folder(TempDir);

impl Folder {
    pub fn new(label: &str) -> Result<Self> {
        Ok(Self(temp_dir(label, 0o700, &Sandbox::get()?.root)?))
    }

    /// The path of `name` in this folder, as text, ready for a flag.
    pub fn file(&self, name: &str) -> String {
        self.path().join(name).display().to_string()
    }

    /// Writes a file and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<String> {
        let path = self.file(name);
        std::fs::write(&path, contents).with_context(|| format!("cannot write {path}"))?;
        Ok(path)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

fn temp_dir(label: &str, mode: u32, parent: &Path) -> Result<TempDir> {
    let folder = TempDir::with_prefix_in(format!("{label}-"), parent)?;
    std::fs::set_permissions(&folder, Permissions::from_mode(mode))?;
    Ok(folder)
}
