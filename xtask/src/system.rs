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

pub fn check() -> Result<()> {
    let missing: Vec<_> = PACKAGES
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
