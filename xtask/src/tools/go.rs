//! Servers and test suites that no package holds, built from their Go modules.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{cache, process};

const KUBERNETES: &str = "k8s.io/kubernetes";

const TENANT_SOURCE: &str = include_str!("../../../dev/go/storage/tenant.go");
const CHECKER_SOURCE: &str = include_str!("../../../dev/go/linearizable/main.go");
const CERT_MANAGER_SOURCE: &str = include_str!("../../../dev/go/cert-manager/main.go");
const COMPILE_FLAGS: &str = "-gcflags=all=-dwarf=false";
const LINK_FLAGS: &str = "-ldflags=-s -w";
/// For a large program that runs briefly, optimising costs more than it gains.
const UNOPTIMISED: &str = " -N -l";

pub enum Module {
    /// With `etcdctl` and `etcdutl`.
    Etcd {
        version: &'static str,
    },
    KubeApiserver {
        version: &'static str,
    },
    /// The tests of kube-apiserver's storage in etcd, from that Kubernetes version.
    StorageTests {
        version: &'static str,
    },
    /// That version of cert-manager's controllers, under our `main`.
    CertManager {
        version: &'static str,
    },
    /// Our checker of histories, on that version of Porcupine.
    Linearizable {
        version: &'static str,
    },
}

/// A Go installation, and the folder for its downloads and compiled packages.
pub struct Toolchain<'a> {
    pub program: &'a Path,
    pub home: &'a Path,
}

impl Module {
    pub fn name(&self) -> String {
        match self {
            Self::Etcd { version } => format!("etcd-{version}"),
            Self::KubeApiserver { version } => format!("kube-apiserver-{version}"),
            Self::StorageTests { version } => {
                format!("storage-tests-{version}-{}", digest(TENANT_SOURCE))
            }
            Self::CertManager { version } => {
                format!("cert-manager-{version}-{}", digest(CERT_MANAGER_SOURCE))
            }
            Self::Linearizable { version } => {
                format!("linearizable-{version}-{}", digest(CHECKER_SOURCE))
            }
        }
    }

    /// Puts the programs into `folder/bin`. Go checks each download against its checksum database.
    pub fn build(&self, toolchain: &Toolchain<'_>, folder: &Path) -> Result<()> {
        // `go install` refuses modules with `replace` lines, so an empty module depends on them.
        let module = folder.join("module");
        fs::create_dir_all(&module)?;
        fs::write(module.join("go.mod"), "module tools\n")?;
        let go = || toolchain.command(&module);
        let mut compile_flags = COMPILE_FLAGS.to_owned();
        let mut link_flags = LINK_FLAGS.to_owned();
        let (version, programs) = match self {
            Self::StorageTests { version } => {
                build_storage_tests(
                    toolchain,
                    &module,
                    version,
                    &folder.join("bin/storage-tests"),
                )?;
                return cache::remove(&module);
            }
            Self::Linearizable { version } => {
                let wanted = format!("github.com/anishathalye/porcupine@v{version}");
                let program = folder.join("bin/linearizable");
                toolchain.build_main(
                    &module,
                    (CHECKER_SOURCE, &wanted),
                    COMPILE_FLAGS,
                    &program,
                )?;
                return cache::remove(&module);
            }
            Self::CertManager { version } => {
                let wanted = format!("github.com/cert-manager/cert-manager@v{version}");
                for file in
                    cache::children(&toolchain.download(&module, &wanted)?.join("deploy/crds"))
                {
                    fs::copy(&file, module.join(file.file_name().unwrap_or_default()))?;
                }
                let (flags, program) =
                    (compile_flags + UNOPTIMISED, folder.join("bin/cert-manager"));
                toolchain.build_main(&module, (CERT_MANAGER_SOURCE, &wanted), &flags, &program)?;
                return cache::remove(&module);
            }
            Self::Etcd { version } => (
                version,
                &[
                    ("etcd", "go.etcd.io/etcd/server/v3"),
                    ("etcdctl", "go.etcd.io/etcd/etcdctl/v3"),
                    ("etcdutl", "go.etcd.io/etcd/etcdutl/v3"),
                ][..],
            ),
            Self::KubeApiserver { version } => {
                process::run(go().args(["mod", "edit"]).args(staging_modules(go(), version)?))?;
                compile_flags += UNOPTIMISED;
                link_flags += &format!(" -X k8s.io/component-base/version.gitVersion=v{version}");
                (version, &[("kube-apiserver", "k8s.io/kubernetes/cmd/kube-apiserver")][..])
            }
        };
        let wanted = programs.iter().map(|(_, package)| format!("{package}@v{version}"));
        process::run_quietly(go().arg("get").args(wanted))?;
        for (name, package) in programs {
            let program = folder.join("bin").join(name);
            let build = ["build", &compile_flags, &link_flags, "-o"];
            process::run(go().args(build).arg(program).arg(package))?;
        }
        cache::remove(&module)
    }
}

fn digest(source: &str) -> String {
    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

/// Builds them in a copy of their module, in which our file decides which etcd a test gets.
fn build_storage_tests(
    toolchain: &Toolchain<'_>,
    module: &Path,
    version: &str,
    program: &Path,
) -> Result<()> {
    let wanted = format!("k8s.io/apiserver@{}", version.replacen("1.", "v0.", 1));
    let (original, copy) = (toolchain.download(module, &wanted)?, module.join("apiserver"));
    process::run(Command::new("cp").arg("-r").arg(original).arg(&copy))?;
    process::run(Command::new("chmod").args(["-R", "u+w"]).arg(&copy))?;
    let servers = copy.join("pkg/storage/etcd3/testserver");
    let theirs = servers.join("test_server.go");
    fs::write(
        &theirs,
        fs::read_to_string(&theirs)?.replace("func RunEtcd(", "func runEmbeddedEtcd("),
    )?;
    fs::write(servers.join("tenant.go"), TENANT_SOURCE)?;
    // With the flags of kube-apiserver, whose compiled packages it can then use.
    let (go, flags) = (|| toolchain.command(&copy), format!("{COMPILE_FLAGS}{UNOPTIMISED}"));
    let build = ["test", "-c", "-mod=mod", "-vet=off", &flags, LINK_FLAGS, "-o"];
    process::run_quietly(go().args(build).arg(program).arg("./pkg/storage/etcd3"))?;
    process::run(go().args(["vet", &flags, "./pkg/storage/etcd3/testserver"]))
}

impl Toolchain<'_> {
    /// Returns the folder with the files of the module `wanted`.
    fn download(&self, module: &Path, wanted: &str) -> Result<PathBuf> {
        let found =
            process::output(self.command(module).args(["mod", "download", "-json", wanted]))?;
        let found: Value = serde_json::from_str(&found)?;
        Ok(found["Dir"].as_str().context("it has no files")?.into())
    }

    /// Builds and vets a `source` of ours, which imports the module `wanted`.
    fn build_main(
        &self,
        module: &Path,
        (source, wanted): (&str, &str),
        flags: &str,
        program: &Path,
    ) -> Result<()> {
        fs::write(module.join("main.go"), source)?;
        process::run_quietly(self.command(module).args(["get", wanted, "."]))?;
        process::run(self.command(module).args(["build", flags, LINK_FLAGS, "-o"]).arg(program))?;
        process::run(self.command(module).args(["vet", flags]))
    }

    fn command(&self, module: &Path) -> Command {
        let mut command = Command::new(self.program);
        command.current_dir(module).env_remove("GOROOT").env_remove("GOMODCACHE");
        command.env("GOPATH", self.home).env("GOCACHE", self.home.join("build"));
        // Without -modcacherw, `rm -r` cannot remove the cache.
        command.env("GOFLAGS", "-modcacherw -buildvcs=false -trimpath");
        // Collecting garbage less often saves the compiler a sixth of its time.
        command.env("GOGC", "400");
        command.envs([("CGO_ENABLED", "0"), ("GOTOOLCHAIN", "local"), ("GOWORK", "off")]);
        command
    }
}

/// Kubernetes takes its own libraries from a folder that its module leaves out. Returns the
/// `go mod edit` flags that take their releases instead: v0.34.3 goes with v1.34.3.
fn staging_modules(mut go: Command, version: &str) -> Result<Vec<String>> {
    go.args(["list", "-m", "-json", &format!("{KUBERNETES}@v{version}")]);
    let module: Value = serde_json::from_str(&process::output(&mut go)?)?;
    let manifest = fs::read_to_string(module["GoMod"].as_str().context("it has no go.mod")?)?;
    let release = version.replacen("1.", "v0.", 1);
    let staged = manifest.lines().filter_map(|line| line.split_once(" => ./staging/"));
    Ok(staged.map(|(name, _)| format!("-replace={0}={0}@{release}", name.trim())).collect())
}
