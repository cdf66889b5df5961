//! Files that are committed, but made from the source.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, Cargo};
use crate::{process, reference, workspace};

struct Generated {
    /// Relative to the workspace.
    path: String,
    content: String,
}

const CHART: &str = "charts/etcdetcetc";
const NOTICE: &str = "# Made by `cargo xtask generate`. Do not edit.\n";

/// Helm makes a release's namespace itself, so the chart has none.
const NAMESPACE: &str = "\
---
apiVersion: v1
kind: Namespace
metadata:
  name: etcdetcetc
  labels:
    pod-security.kubernetes.io/enforce: restricted
";

pub fn run(cargo: &Cargo, tools: &Path, check: bool) -> Result<()> {
    let [operator] = cargo.build([cargo::OPERATOR])?;
    let crds = process::output(Command::new(operator).arg("crds"))?;
    ensure!(!crds.is_empty(), "the operator printed no CRDs");
    let crds = format!("{NOTICE}{crds}");
    // Apart from the CRDs, so that deleting what this file names deletes no tenant.
    let manifest = format!("{NOTICE}{NAMESPACE}{}", render_chart(tools)?);
    let pages = reference::pages(&workspace::root(), &crds)?;
    let manifests = [
        ("charts/etcdetcetc/files/crds.yaml".to_owned(), crds.clone()),
        ("deploy/crds.yaml".to_owned(), crds),
        ("deploy/operator.yaml".to_owned(), manifest),
    ];
    let files = manifests.into_iter().chain(pages);
    let files = Vec::from_iter(files.map(|(path, content)| Generated { path, content }));
    update(&workspace::root(), &files, check)
}

/// The chart's objects at their defaults, without the marks of Helm.
fn render_chart(tools: &Path) -> Result<String> {
    let mut helm = Command::new(tools.join("bin/helm"));
    helm.current_dir(workspace::root()).args(["template", cargo::OPERATOR, CHART]);
    helm.args(["--namespace", cargo::OPERATOR, "--set", "crds.install=false"]);
    let is_noise = |line: &str| {
        line.is_empty() || line.starts_with("# Source:") || line.ends_with("/managed-by: Helm")
    };
    let rendered = process::output(&mut helm)?;
    Ok(rendered.lines().filter(|line| !is_noise(line)).flat_map(|line| [line, "\n"]).collect())
}

fn update(workspace: &Path, files: &[Generated], check: bool) -> Result<()> {
    let mut stale = Vec::new();
    for Generated { path, content } in files {
        let target = workspace.join(path);
        if fs::read(&target).is_ok_and(|current| current == content.as_bytes()) {
            eprintln!("{path} is current");
        } else if check {
            stale.push(path.as_str());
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
            let files = [Generated { path: path.into(), content: content.into() }];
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
