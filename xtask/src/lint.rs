//! Checks of the dependencies and of the GitHub workflows.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::{cache, process, workspace};

pub fn run(tools: &Path) -> Result<()> {
    let tool = |name| {
        let mut command = Command::new(tools.join("bin").join(name));
        command.current_dir(workspace::root());
        command
    };
    // Advisories need the network, and change while the code does not: the workflow checks those.
    process::run(tool("cargo-deny").args(["--locked", "check", "licenses", "bans", "sources"]))?;
    let workflows = cache::children(&workspace::root().join(".github/workflows"));
    process::run(tool("actionlint").args(workflows))
}
