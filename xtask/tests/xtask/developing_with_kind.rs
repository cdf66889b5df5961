//! kind needs Docker, so scripts stand in for both. This shows only which commands are given.

use serde_json::Value;
use tempfile::{TempDir, tempdir};

use crate::*;

/// Notes each call. It keeps a file for each thing that exists, and refuses to make one twice.
const STAND_IN: &str = r#"#!/bin/sh
set -eC
echo "${0##*/} $*" >>"$STATE/calls"
has() { [ -s "$STATE/$1" ] && read -r name <"$STATE/$1" && echo "$name"; }
make() { ! has "$1" && echo "$2" >|"$STATE/$1"; }
case "${0##*/} $1" in
"docker ps") has registry || true ;;
"docker run") make registry etcdetcetc-registry ;;
"docker rm") has registry && : >|"$STATE/registry" >|"$STATE/network" ;;
"docker inspect") has network || true ;;
"docker network") make network "bridge kind " ;;
"kind get") has cluster || true ;;
"kind create") [ -e "${5#--config=}" ] && make cluster etcdetcetc ;;
"kind delete") : >|"$STATE/cluster" ;;
kubectl*) has cluster && [ -e "${3#--filename=}" ] ;;
esac
"#;

fn machine(programs: &[&str]) -> TempDir {
    let home = tempdir().unwrap();
    for program in programs {
        let path = home.path().join("path").join(program);
        write_program(&path, "");
        fs::write(path, STAND_IN).unwrap();
    }
    home
}

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)).unwrap()
}

#[test]
fn dev_up_and_dev_down_can_each_be_repeated() {
    let home = machine(&["docker", "kind", "kubectl"]);
    let state = |name| fs::read_to_string(home.path().join(name)).unwrap();
    for (task, exists) in [("dev-up", true), ("dev-down", false), ("dev-up", true)] {
        for _ in 0..2 {
            succeed(xtask(task, home.path()).env("STATE", home.path()));
            for thing in ["cluster", "registry", "network"] {
                assert_eq!(!state(thing).is_empty(), exists, "{thing}:\n{}", state("calls"));
            }
        }
    }
    let calls = state("calls");
    assert!(
        calls.contains(r#"localhost:5001 [host."http://etcdetcetc-registry:5000"]"#),
        "{calls}"
    );
    assert!(read("dev/kind/registry.yaml").contains("host: localhost:5001"));
}

#[test]
fn missing_programs_are_named() {
    fail(&mut xtask("dev-up", machine(&["docker"]).path()), &["kind and kubectl"]);
}

#[test]
fn the_editor_and_the_devcontainer_name_real_tasks_and_the_tested_versions() {
    let home = tempdir().unwrap();
    let help = succeed(&mut xtask("help", home.path())).display().to_string();
    for file in [".vscode/tasks.json", ".devcontainer/devcontainer.json"] {
        let text = serde_json::from_str::<Value>(&read(file)).unwrap().to_string();
        for rest in text.split("cargo xtask ").skip(1) {
            let task = rest.split([' ', '"']).next().unwrap();
            assert!(help.split([' ', ',']).any(|word| word == task), "{file} names {task}");
        }
    }

    let (container, table) = (read(".devcontainer/Dockerfile"), read("xtask/src/tools/table.rs"));
    for (argument, constant) in
        [("CRANE", "CRANE"), ("HELM", "HELM_4"), ("KUBECTL", "KUBERNETES"), ("TILT", "TILT")]
    {
        let prefix = format!("ARG {argument}=");
        let version = container.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap();
        assert!(table.contains(&format!("const {constant}: &str = \"{version}\"")), "{argument}");
    }
    for file in [".devcontainer/Dockerfile", "Dockerfile", ".github/workflows/ci.yaml"] {
        assert!(read(file).contains(concat!("rust:", env!("CARGO_PKG_RUST_VERSION"))), "{file}");
    }
}
