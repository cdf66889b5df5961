//! What the tests need from the system, since it cannot be unpacked into the cache.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{cache, process};

struct SystemPackage {
    debian_name: &'static str,
    is_installed: fn() -> bool,
}

/// `.ci/run` installs these.
const PACKAGES: &[SystemPackage] = &[
    SystemPackage { debian_name: "patroni", is_installed: || process::is_on_path("patroni") },
    SystemPackage { debian_name: "python3-etcd", is_installed: has_python_etcd },
    SystemPackage { debian_name: "postgresql", is_installed: has_postgres },
];

/// What the test node needs. `.ci/run` installs these too.
const NODE_PACKAGES: &[SystemPackage] = &[
    SystemPackage { debian_name: "busybox-static", is_installed: || has("/bin/busybox") },
    SystemPackage { debian_name: "conntrack", is_installed: || process::is_on_path("conntrack") },
    SystemPackage { debian_name: "containerd", is_installed: || process::is_on_path("ctr") },
    SystemPackage {
        debian_name: "containernetworking-plugins",
        is_installed: || has("/usr/lib/cni/ptp"),
    },
    SystemPackage { debian_name: "iproute2", is_installed: || process::is_on_path("ip") },
    SystemPackage { debian_name: "iptables", is_installed: || process::is_on_path("iptables") },
    SystemPackage { debian_name: "nftables", is_installed: || process::is_on_path("nft") },
    SystemPackage { debian_name: "runc", is_installed: || process::is_on_path("runc") },
];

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

fn ensure_installed(packages: &[SystemPackage]) -> Result<()> {
    let missing: Vec<_> = packages
        .iter()
        .filter(|package| !(package.is_installed)())
        .map(|package| package.debian_name)
        .collect();
    ensure!(
        missing.is_empty(),
        "some tests need system packages that are missing. Install them; on Debian or Ubuntu:\n  \
         sudo apt-get install {}",
        missing.join(" ")
    );
    Ok(())
}

fn has(program: &str) -> bool {
    process::is_program(Path::new(program))
}

fn has_python_etcd() -> bool {
    // A packaged Patroni runs on the system's Python, which need not be first on PATH.
    ["/usr/bin/python3", "python3"].into_iter().any(|python| {
        let import = Command::new(python).args(["-I", "-c", "import etcd"]).output();
        import.is_ok_and(|import| import.status.success())
    })
}

fn has_postgres() -> bool {
    process::is_on_path("postgres")
        || cache::children(Path::new("/usr/lib/postgresql"))
            .iter()
            .any(|version| process::is_program(&version.join("bin/postgres")))
}
