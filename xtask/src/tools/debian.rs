//! Unpacks packages of any Debian suite, without root and without changing the system.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::{cache, process};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The system's hooks look after the system's own lists, and most need root.
const NO_HOOKS: &str = "\
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
";

/// The Debian mirror that this machine's apt uses.
pub struct Mirror(String);

impl Mirror {
    pub fn detect() -> Option<Self> {
        if !Path::new(KEYRING).exists() {
            return None;
        }
        let by_label = repositories(&["Origin: Debian", "Label: Debian"]).into_iter().next();
        // Labels are unknown until root has run `apt-get update`.
        let by_address = || {
            repositories(&["--no-release-info", "Component: main"])
                .into_iter()
                .find(|uri| uri.ends_with("/debian/") || uri.ends_with("/debian.list/"))
        };
        by_label.or_else(by_address).map(Self)
    }

    /// Dependencies are left out, so this suits programs that need little but libc.
    pub fn unpack(&self, suite: &str, packages: &[&str], folder: &Path) -> Result<()> {
        let state = folder.join("apt");
        fs::create_dir_all(state.join("lists/partial"))?;
        fs::write(state.join("apt.conf"), NO_HOOKS)?;
        fs::write(
            state.join("sources.list"),
            format!("deb [signed-by={KEYRING} target=Packages] {} {suite} main\n", self.0),
        )?;
        process::run(private_apt(&state).args(["update", "--error-on=any"]))?;
        process::run(private_apt(&state).arg("download").args(packages))?;
        for file in cache::children(&state) {
            if file.extension().is_some_and(|extension| extension == "deb") {
                process::run(Command::new("dpkg-deb").arg("--extract").arg(file).arg(folder))?;
            }
        }
        cache::remove(&state)
    }
}

fn repositories(filter: &[&str]) -> Vec<String> {
    let mut command = Command::new("apt-get");
    command.args(["indextargets", "--format", "$(REPO_URI)"]).args(filter);
    let listing = process::output(&mut command).unwrap_or_default();
    listing.lines().map(str::to_owned).collect()
}

fn private_apt(state: &Path) -> Command {
    let mut command = Command::new("apt-get");
    command.current_dir(state).args(["--quiet", "--config-file", "apt.conf"]);
    for (option, path) in [
        ("Dir::Etc::SourceList", state.join("sources.list")),
        ("Dir::Etc::SourceParts", "/dev/null".into()),
        ("Dir::State::Lists", state.join("lists")),
        ("Dir::State::status", "/dev/null".into()),
        ("Dir::Cache", state.into()),
    ] {
        let mut setting = OsString::from(format!("{option}="));
        setting.push(path);
        command.arg("--option").arg(setting);
    }
    // Root's apt would download as the user `_apt`, who cannot reach the cache.
    command.args(["--option", "APT::Sandbox::User=root", "--option", "APT::Default-Release="]);
    command
}
