//! Files that are committed, but made from the source.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, Cargo};
use crate::process;

struct Generated {
    /// Relative to the workspace.
    path: &'static str,
    content: String,
}

pub fn run(cargo: &Cargo, check: bool) -> Result<()> {
    let [operator] = cargo.build([cargo::OPERATOR])?;
    let files = [Generated {
        path: "deploy/crds.yaml",
        content: process::output(Command::new(operator).arg("crds"))?,
    }];
    update(&cargo::workspace(), &files, check)
}

fn update(workspace: &Path, files: &[Generated], check: bool) -> Result<()> {
    let mut stale = Vec::new();
    for Generated { path, content } in files {
        ensure!(!content.is_empty(), "the generator of {path} printed nothing");
        let target = workspace.join(path);
        if fs::read(&target).is_ok_and(|current| current == content.as_bytes()) {
            eprintln!("{path} is current");
        } else if check {
            stale.push(*path);
        } else {
            fs::create_dir_all(target.parent().unwrap_or(workspace))
                .and_then(|()| fs::write(&target, content))
                .with_context(|| format!("cannot write {path}"))?;
            eprintln!("Wrote {path}");
        }
    }
    ensure!(
        stale.is_empty(),
        "out of date: {}. Run `cargo xtask generate` and commit the result",
        stale.join(", ")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn check_fails_until_the_file_is_written_and_never_writes() {
        let workspace = tempfile::tempdir().unwrap();
        let path = "deploy/file.yaml";
        for content in ["new", "changed"] {
            let files = [Generated { path, content: content.into() }];
            for _ in 0..2 {
                let error = update(workspace.path(), &files, true).unwrap_err().to_string();
                assert!(error.contains(path) && error.contains("cargo xtask generate"), "{error}");
            }
            update(workspace.path(), &files, false).unwrap();
            assert_eq!(fs::read_to_string(workspace.path().join(path)).unwrap(), content);
            update(workspace.path(), &files, true).unwrap();
        }
    }
}
