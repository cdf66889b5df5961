use std::env;
use std::os::unix::fs::symlink;

use tempfile::{TempDir, tempdir};

use crate::release_server::{ARCH, Fault, Releases};
use crate::*;

/// A machine with neither micromamba nor apt.
fn plain_machine() -> TempDir {
    let home = tempdir().unwrap();
    fs::create_dir(home.path().join("path")).unwrap();
    for program in ["curl", "tar", "gzip"] {
        let real = env::split_paths(&env::var_os("PATH").unwrap())
            .map(|folder| folder.join(program))
            .find(|path| path.exists())
            .unwrap_or_else(|| panic!("{program} is missing: install it"));
        symlink(real, home.path().join("path").join(program)).unwrap();
    }
    home
}

fn download(home: &TempDir, mirror: String) -> Command {
    let mut command = xtask_tools(home.path());
    command.env("XTASK_MIRROR", mirror);
    command
}

#[test]
fn releases_are_downloaded_once() {
    let home = plain_machine();
    let releases = Releases::new();
    let tools = succeed(&mut download(&home, releases.serve(None)));
    assert_complete(&tools);
    assert!(says(&tools.join("../protoc/bin/protoc")).starts_with("libprotoc"));
    assert!(tools.join("../protoc/include/google/protobuf/descriptor.proto").exists());

    let empty_server = releases.serve(Some(("", Fault::Missing)));
    assert_complete(&succeed(&mut download(&home, empty_server)));
}

#[test]
fn a_tool_without_a_release_is_left_out_with_a_warning() {
    let home = plain_machine();
    let output = download(&home, Releases::new().serve(None)).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stderr}");
    for tool in ONLY_ON_CONDA {
        assert!(stderr.contains(&format!("warning: {tool} needs conda-forge")), "{stderr}");
    }
}

#[test]
fn a_bad_download_is_refused_and_the_next_run_fixes_it() {
    let releases = Releases::new();
    let archive = format!("etcd-v3.5.16-linux-{ARCH}.tar.gz");
    for (file, fault, cause) in [
        ("kubectl", Fault::Altered, "wrong checksum"),
        ("kubectl", Fault::Shortened, "wrong checksum"),
        ("kubectl", Fault::CutOff, "cannot download"),
        ("kubectl", Fault::Missing, "cannot download"),
        ("kubectl.sha256", Fault::Missing, "cannot download"),
        ("kubectl.sha256", Fault::Shortened, "no checksum"),
        (&archive, Fault::Altered, "wrong checksum"),
        (&archive, Fault::CutOff, "cannot download"),
        ("SHA256SUMS", Fault::Shortened, "no checksum"),
    ] {
        let home = plain_machine();
        // The second run would pass if it trusted what the first one left.
        for _ in 0..2 {
            let mirror = releases.serve(Some((file, fault)));
            fail(&mut download(&home, mirror), &[file, cause]);
        }
        assert_complete(&succeed(&mut download(&home, releases.serve(None))));
    }
}

#[test]
fn a_fetch_that_was_interrupted_while_unpacking_is_done_again() {
    let home = plain_machine();
    let left_over = home.path().join("the cache/packages/release-etcd-3.5.30/bin");
    write_program(&left_over.join("etcd"), "etcd Version: 3.5.30");
    write_program(&left_over.join("etcdctl"), "half a program");
    assert_complete(&succeed(&mut download(&home, Releases::new().serve(None))));
}
