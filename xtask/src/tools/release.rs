//! The makers' own downloads, verified against the checksums that they publish.

use std::env::consts::{ARCH, OS};
use std::fs::{self, File, Permissions};
use std::io::{self, IsTerminal};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::process;

pub enum Release {
    Kubernetes {
        program: &'static str,
        version: &'static str,
    },
    /// A gzipped tar file. The texts may hold `{version}`, and the processor as `{arch}` (amd64,
    /// arm64), `{machine}` (x86_64, arm64) or `{cpu}` (x86_64, aarch64).
    Archive {
        name: &'static str,
        version: &'static str,
        location: &'static str,
        archive: &'static str,
        checksums: &'static str,
    },
}

impl Release {
    pub fn is_usable() -> bool {
        architecture().is_some() && process::is_on_path("curl") && process::is_on_path("tar")
    }

    pub fn name(&self) -> String {
        match self {
            Self::Kubernetes { program, version } => format!("{program}-{version}"),
            Self::Archive { name, version, .. } => format!("{name}-{version}"),
        }
    }

    /// Puts the release's programs into `folder/bin`.
    pub fn download(&self, folder: &Path) -> Result<()> {
        let arch = architecture().context("there is no release for this platform")?;
        let bin = folder.join("bin");
        fs::create_dir_all(&bin)?;
        let file = folder.join("download");
        match self {
            Self::Kubernetes { program, version } => {
                let location = format!("dl.k8s.io/release/v{version}/bin/linux/{arch}");
                download_verified(&location, program, &format!("{program}.sha256"), &file)?;
                fs::set_permissions(&file, Permissions::from_mode(0o755))?;
                fs::rename(file, bin.join(program))?;
            }
            Self::Archive { version, location, archive, checksums, .. } => {
                let machine = if arch == "amd64" { ARCH } else { arch };
                let fill = |text: &str| {
                    let text = text.replace("{version}", version).replace("{arch}", arch);
                    text.replace("{machine}", machine).replace("{cpu}", ARCH)
                };
                download_verified(&fill(location), &fill(archive), &fill(checksums), &file)?;
                // Some makers put their programs in a folder, and some do not.
                process::run(
                    Command::new("tar")
                        .args(["-xzf", "../download", "--no-same-owner"])
                        .arg(r"--transform=s,^[^/]*/\(.\),\1,")
                        .current_dir(bin),
                )?;
                fs::remove_file(file)?;
            }
        }
        Ok(())
    }
}

fn architecture() -> Option<&'static str> {
    match (OS, ARCH) {
        ("linux", "x86_64") => Some("amd64"),
        ("linux", "aarch64") => Some("arm64"),
        _ => None,
    }
}

fn download_verified(location: &str, name: &str, checksums: &str, to: &Path) -> Result<()> {
    let base = match process::variable("XTASK_MIRROR") {
        Some(mirror) => format!("{}/{location}", mirror.to_string_lossy().trim_end_matches('/')),
        None => format!("https://{location}"),
    };
    let listing = process::output(curl(&format!("{base}/{checksums}")).arg("--silent"))
        .with_context(|| format!("cannot download {location}/{checksums}"))?;
    let expected = checksum_of(name, &listing)
        .with_context(|| format!("{location}/{checksums} has no checksum for {name}"))?;

    let progress = if io::stderr().is_terminal() { "--progress-bar" } else { "--silent" };
    process::run(curl(&format!("{base}/{name}")).args([progress, "--output"]).arg(to))
        .with_context(|| format!("cannot download {location}/{name}"))?;

    let mut hasher = Sha256::new();
    io::copy(&mut File::open(to)?, &mut hasher)?;
    let actual = format!("{:x}", hasher.finalize());
    ensure!(
        actual.eq_ignore_ascii_case(expected),
        "wrong checksum for {location}/{name}: expected SHA-256 {expected}, got {actual}"
    );
    Ok(())
}

/// Reads the output of `sha256sum`, or a bare checksum.
fn checksum_of<'a>(name: &str, listing: &'a str) -> Option<&'a str> {
    listing.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let checksum = words.next().filter(|word| word.len() == 64)?;
        let matches = words.next().is_none_or(|file| file.rsplit(['*', '/']).next() == Some(name));
        matches.then_some(checksum)
    })
}

fn curl(url: &str) -> Command {
    let mut command = Command::new("curl");
    command
        .args(["--fail", "--show-error", "--globoff", "--location", "--proto-redir", "=https"])
        .args(["--retry", "2", "--connect-timeout", "30"])
        // Gives up on a transfer that has stalled for a minute.
        .args(["--speed-limit", "1", "--speed-time", "60"])
        .args(["--url", url]);
    command
}
