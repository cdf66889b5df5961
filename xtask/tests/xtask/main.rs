//! Runs the xtask binary against folders and a loopback release server that each test makes.

mod developing_with_kind;
mod downloading_releases;
mod naming_a_folder;
mod release_server;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

const KUBERNETES_PROGRAMS: [&str; 3] = ["kube-apiserver", "kube-controller-manager", "kubectl"];
const OTHER_PROGRAMS: [&str; 6] =
    ["helm", "helm3", "prometheus", "promtool", "kube-apiserver-oldest", "kube-apiserver-newest"];
/// No release of these can be downloaded.
const ONLY_ON_CONDA: [&str; 4] = ["storage-tests", "linearizable", "cert-manager", "weed"];
const ETCD_VERSIONS: [&str; 5] = ["3.4.23", "3.5.16", "3.5.30", "3.6.18", "3.7.5"];

fn programs() -> impl Iterator<Item = &'static str> {
    KUBERNETES_PROGRAMS.into_iter().chain(OTHER_PROGRAMS)
}

fn xtask_tools(home: &Path) -> Command {
    xtask("tools", home)
}

/// A task with a cache of its own, and a PATH on which it can fetch nothing.
fn xtask(task: &str, home: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    command
        .arg(task)
        .current_dir(home)
        .env_clear()
        .env("PATH", home.join("path"))
        .env("XTASK_CACHE", "the cache");
    command
}

/// Returns the folder that the command prints.
fn succeed(command: &mut Command) -> PathBuf {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

#[track_caller]
fn fail(command: &mut Command, phrases: &[&str]) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    let (_, error) = stderr.split_once("error: ").unwrap();
    for phrase in phrases {
        assert!(error.contains(phrase), "no {phrase:?} in: {error}");
    }
}

fn script(says: &str) -> String {
    format!("#!/bin/sh\necho '{says}'\n")
}

fn write_program(path: &Path, says: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, script(says)).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}

fn write_etcd(folder: &Path, version: &str) {
    write_program(&folder.join("etcd"), &format!("etcd Version: {version}"));
    write_program(&folder.join("etcdctl"), &format!("etcdctl version: {version}"));
}

fn says(program: &Path) -> String {
    let output = Command::new(program).arg("--version").output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

fn assert_complete(tools: &Path) {
    for program in programs() {
        assert_eq!(says(&tools.join("bin").join(program)), program);
    }
    for version in ETCD_VERSIONS {
        let folder = tools.join("etcd").join(version);
        assert_eq!(says(&folder.join("etcd")), format!("etcd Version: {version}"));
        assert_eq!(says(&folder.join("etcdctl")), format!("etcdctl version: {version}"));
    }
}
