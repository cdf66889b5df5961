use tempfile::tempdir;

use crate::*;

#[test]
fn a_flat_folder_with_further_etcds_in_subfolders_works() {
    let home = tempdir().unwrap();
    let folder = home.path().join("my tools");
    for program in programs().chain(ONLY_ON_CONDA) {
        write_program(&folder.join(program), program);
    }
    write_etcd(&folder, "3.5.30");
    write_etcd(&folder.join("current"), "3.6.18");
    write_etcd(&folder.join("newest"), "3.7.5");
    write_etcd(&folder.join("older"), "3.5.16");
    write_etcd(&folder.join("etcd-v3.4.23-linux-amd64"), "3.4.23");
    assert_complete(&succeed(xtask_tools(home.path()).args(["--tools", "my tools"])));
}

#[test]
fn the_test_beds_layout_works_and_a_removed_etcd_is_unlinked() {
    let home = tempdir().unwrap();
    let folder = home.path().join("tools");
    for program in programs().chain(ONLY_ON_CONDA) {
        write_program(&folder.join("bin").join(program), program);
    }
    for version in ETCD_VERSIONS.into_iter().chain(["3.6.0"]) {
        write_etcd(&folder.join("etcd").join(version), version);
    }
    let mut command = xtask_tools(home.path());
    command.env("TESTBED_TOOLS", &folder);
    assert!(succeed(&mut command).join("etcd/3.6.0/etcd").exists());

    fs::remove_dir_all(folder.join("etcd/3.6.0")).unwrap();
    let tools = succeed(&mut command);
    assert_complete(&tools);
    assert!(!tools.join("etcd/3.6.0").is_symlink());
}

#[test]
fn everything_that_a_folder_lacks_is_named() {
    let home = tempdir().unwrap();
    let mut command = xtask_tools(home.path());
    command.arg("--tools=tools");
    fail(&mut command, &["cannot open tools"]);

    write_program(&home.path().join("tools/kubectl"), "kubectl");
    write_etcd(&home.path().join("tools"), "3.5.30");
    fail(
        &mut command,
        &[
            "lacks kube-apiserver, kube-controller-manager, kube-apiserver-oldest,",
            ONLY_ON_CONDA[2],
            "etcd 3.4",
            "etcd 3.5 (versions needed: 2, found: 1)",
        ],
    );

    fs::remove_file(home.path().join("tools/etcdctl")).unwrap();
    fail(&mut command, &["no etcdctl"]);
}

#[test]
fn with_no_folder_and_no_source_the_error_says_what_to_install() {
    let home = tempdir().unwrap();
    fail(&mut xtask_tools(home.path()), &["kube-apiserver", "micromamba", "curl", "--tools"]);
    fail(xtask_tools(home.path()).env("XTASK_SOURCES", "apt"), &["conda,debian,go,pypi,release"]);
}

#[test]
fn where_it_cannot_install_packages_the_test_task_prints_one_command_at_once() {
    let home = tempdir().unwrap();
    let command = "dev/install-packages' bsdutils curl git openssl golang-cfssl mkcert";
    fail(&mut xtask("test", home.path()), &["\n  sudo '/", command, " patroni"]);
}
