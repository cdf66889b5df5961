//! What the tests need from the system, since it cannot be unpacked into the cache.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{cache, process, workspace};

/// The interpreter of packaged Python programs, which need not be first on PATH.
pub const PYTHON: &str = "/usr/bin/python3";

/// What shows that a package is installed, on any distribution.
#[derive(Clone, Copy)]
enum Sign {
    Program(&'static str),
    File(&'static str),
    PythonModule(&'static str),
    Postgres,
}

/// A package by its Debian name.
type Package = (&'static str, Sign);

const PACKAGES: &[Package] = &[
    ("bsdutils", Sign::Program("script")),
    ("curl", Sign::Program("curl")),
    ("git", Sign::Program("git")),
    ("openssl", Sign::Program("openssl")),
    ("golang-cfssl", Sign::Program("cfssl")),
    ("mkcert", Sign::Program("mkcert")),
    ("easy-rsa", Sign::File("/usr/share/easy-rsa/easyrsa")),
    ("patroni", Sign::Program("patroni")),
    ("python3-etcd", Sign::PythonModule("etcd")),
    ("python3-idna", Sign::PythonModule("idna")),
    ("python3-pip", Sign::PythonModule("pip")),
    ("postgresql", Sign::Postgres),
];

/// For the test node, and the static binary that runs on it.
const NODE_PACKAGES: &[Package] = &[
    ("busybox-static", Sign::File("/bin/busybox")),
    ("conntrack", Sign::Program("conntrack")),
    ("containerd", Sign::Program("ctr")),
    ("containernetworking-plugins", Sign::File("/usr/lib/cni/ptp")),
    ("iproute2", Sign::Program("ip")),
    ("iptables", Sign::Program("iptables")),
    ("musl-tools", Sign::Program("musl-gcc")),
    ("nftables", Sign::Program("nft")),
    ("runc", Sign::Program("runc")),
];

/// Installs all that is missing, if this is root on a system with apt.
pub fn install() -> Result<()> {
    let is_root = fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0);
    if !is_root || !process::is_on_path("apt-get") {
        return Ok(());
    }
    let missing = missing(&[PACKAGES, NODE_PACKAGES].concat());
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("Installing {}", missing.join(" "));
    let mut install = Command::new(workspace::root().join("dev/install-packages"));
    process::run(install.arg("ca-certificates").args(missing))
        .context("cannot install the packages that the tests need")
}

pub fn check() -> Result<()> {
    ensure_installed(PACKAGES)
}

/// Fails with the reason why the test node cannot run here.
pub fn check_node() -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "the test node needs Linux");
    let trial = Command::new("unshare").args(["--net", "--mount", "true"]).output();
    ensure!(
        trial.is_ok_and(|trial| trial.status.success()),
        "the test node needs root, with the right to make namespaces"
    );
    ensure_installed(NODE_PACKAGES)
}

fn ensure_installed(packages: &[Package]) -> Result<()> {
    let missing = missing(packages);
    ensure!(
        missing.is_empty(),
        "some tests need system packages that are missing. On Debian or Ubuntu, run:\n  \
         sudo '{}' {}",
        workspace::root().join("dev/install-packages").display(),
        missing.join(" ")
    );
    Ok(())
}

fn missing(packages: &[Package]) -> Vec<&'static str> {
    packages.iter().filter(|(_, sign)| !sign.shows()).map(|(name, _)| *name).collect()
}

impl Sign {
    fn shows(self) -> bool {
        match self {
            Self::Program(name) => process::is_on_path(name),
            Self::File(path) => Path::new(path).exists(),
            Self::PythonModule(name) => {
                let import = Command::new(PYTHON).args(["-Ic", &format!("import {name}")]).output();
                import.is_ok_and(|import| import.status.success())
            }
            Self::Postgres => {
                process::is_on_path("postgres")
                    || cache::children(Path::new("/usr/lib/postgresql"))
                        .iter()
                        .any(|version| process::is_program(&version.join("bin/postgres")))
            }
        }
    }
}
