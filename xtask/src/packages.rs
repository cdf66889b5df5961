//! Builds the operator from the last commit in each way that a user can, outside the checkout.
//!
//! All three are debug builds that share one target folder, so the dependencies are compiled once.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pack_image::Image;

use crate::cache::Cache;
use crate::cargo::{Cargo, OPERATOR};
use crate::{process, protoc, workspace};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const CRATES: [&str; 6] = [
    OPERATOR,
    "etcdetcetc-api",
    "etcdetcetc-pki",
    "etcdetcetc-etcd",
    "etcdetcetc-backup",
    "etcdetcetc-gateway",
];

struct Trial<'a> {
    cargo: &'a Cargo<'a>,
    scratch: &'a Path,
    source: PathBuf,
    target: PathBuf,
    protoc: PathBuf,
}

pub fn check(cargo: &Cargo, cache: &Cache) -> Result<()> {
    ensure!(process::is_on_path("buildah"), "buildah is missing: install it, and run this as root");
    let scratch = tempfile::tempdir()?;
    let trial = Trial {
        cargo,
        scratch: scratch.path(),
        source: scratch.path().join("source"),
        target: cache.root().join("package-builds"),
        protoc: protoc::program(cache),
    };
    let mut clone = Command::new("git");
    process::run(clone.args(["clone", "--quiet"]).arg(workspace::root()).arg(&trial.source))?;
    trial.install_from_git().context("`cargo install --git` does not work")?;
    trial.install_the_plugin().context("the plugin cannot be installed without protoc")?;
    trial.install_the_crate().context("the output of `cargo package` does not work")?;
    trial.build_the_dockerfile().context("the Dockerfile does not work")?;
    eprintln!(
        "`cargo install --git`, `cargo package` and the Dockerfile each give a working operator"
    );
    Ok(())
}

impl Trial<'_> {
    fn install_from_git(&self) -> Result<()> {
        self.install("from-git", &["--git", &format!("file://{}", self.source.display()), OPERATOR])
    }

    fn install_the_plugin(&self) -> Result<()> {
        let mut install = self.cargo("install")?;
        install
            .env("PROTOC", self.scratch.join("no-protoc"))
            .args(["--debug", "--root", "plugin", "--path"]);
        process::run(install.arg(self.source.join("crates/kubectl-etc")))?;
        process::run(Command::new(self.scratch.join("plugin/bin/kubectl-etc")).arg("--version"))
    }

    fn install_the_crate(&self) -> Result<()> {
        let mut package = self.cargo("package")?;
        package.current_dir(&self.source).arg("--no-verify");
        process::run(package.args(CRATES.iter().flat_map(|name| ["--package", name])))?;
        for name in CRATES.iter().map(|name| format!("{name}-{VERSION}")) {
            let file = self.target.join(format!("package/{name}.crate"));
            process::run(Command::new("tar").arg("-xzmf").arg(file).current_dir(self.scratch))?;
            ensure!(self.scratch.join(&name).join("LICENSE").exists(), "{name} holds no LICENSE");
        }
        // The libraries are in no registry, so cargo is pointed at their unpacked packages.
        let operator = format!("{OPERATOR}-{VERSION}");
        let patches = CRATES[1..].iter().map(|name| {
            let path = self.scratch.join(format!("{name}-{VERSION}"));
            format!("--config=patch.crates-io.{name}.path='{}'", path.display())
        });
        let mut resolve = self.cargo.command("metadata")?;
        resolve.current_dir(self.scratch.join(&operator)).arg("--format-version=1");
        process::output(resolve.args(patches.clone()))?;
        let source: Vec<String> = patches.chain(["--path".to_owned(), operator]).collect();
        self.install("from-crate", &source.iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn install(&self, root: &str, source: &[&str]) -> Result<()> {
        self.forget_the_operator()?;
        process::run(self.cargo("install")?.args(["--debug", "--root", root]).args(source))?;
        self.ensure_works(Command::new(self.scratch.join(root).join("bin").join(OPERATOR)))
    }

    /// Or cargo would take an earlier build of it, from another source, for this one.
    fn forget_the_operator(&self) -> Result<()> {
        let packages = CRATES.iter().flat_map(|name| ["--package", name]);
        process::run(self.cargo("clean")?.current_dir(&self.source).args(packages))
    }

    fn cargo(&self, subcommand: &str) -> Result<Command> {
        let mut command = self.cargo.command(subcommand)?;
        command.arg("--locked").current_dir(self.scratch);
        command.env("CARGO_TARGET_DIR", &self.target).env("PROTOC", &self.protoc);
        Ok(command)
    }

    /// The stand-in builder borrows this machine's compilers; the stand-in runtime has its libc.
    fn build_the_dockerfile(&self) -> Result<()> {
        let rust = process::output(Command::new("rustc").args(["--print", "sysroot"]))?;
        let rust = Path::new(rust.trim());
        let cargo_home = process::variable("CARGO_HOME").map(PathBuf::from);
        let cargo_home = cargo_home.or_else(|| Some(std::env::home_dir()?.join(".cargo")));
        let cargo_home = cargo_home.context("CARGO_HOME is not set")?;
        let builder = Image {
            name: "localhost/builder:1".into(),
            links: ["bin", "lib", "lib64"].map(|it| (format!("/{it}"), format!("usr/{it}"))).into(),
            env: vec![
                format!("PATH={}/bin:/usr/bin", rust.display()),
                format!("CARGO_HOME={}", cargo_home.display()),
                format!("CARGO_TARGET_DIR={}", self.target.display()),
                format!("PROTOC={}", self.protoc.display()),
                "CARGO_NET_OFFLINE=true".into(),
            ],
            ..Image::default()
        };
        let runtime = Image {
            name: "localhost/runtime:1".into(),
            // Between them, these two link every library that the operator does.
            programs: vec![std::env::current_exe()?, "/usr/bin/awk".into()],
            ..Image::default()
        };

        let mut build = self.buildah("build");
        build.args(["--pull-never", "--tag=operator", "--build-arg=PROFILE=dev"]);
        build.arg("--build-arg=INSTALL_BUILD_TOOLS=true");
        for (argument, image) in [("BUILD_IMAGE", builder), ("RUNTIME_IMAGE", runtime)] {
            let archive = self.scratch.join("base.tar");
            image.write(&archive)?;
            process::run(
                self.buildah("pull").arg(format!("docker-archive:{}", archive.display())),
            )?;
            build.arg(format!("--build-arg={argument}={}", image.name));
        }
        let system =
            ["bin", "include", "lib", "lib64", "libexec"].map(|it| Path::new("/usr").join(it));
        let protoc = self.protoc.ancestors().nth(2).context("protoc has no folder")?;
        let lent =
            system.iter().map(PathBuf::as_path).chain([rust, protoc, "/etc/alternatives".as_ref()]);
        for folder in lent.filter(|folder| folder.exists()) {
            build.arg(format!("--volume={0}:{0}:ro", folder.display()));
        }
        for folder in [&cargo_home, &self.target] {
            build.arg(format!("--volume={0}:{0}", folder.display()));
        }
        self.forget_the_operator()?;
        process::run(build.arg(&self.source))?;

        // Both ways to build the image must give the chart the same thing to run.
        let native = Image::operator(PathBuf::new());
        let format = "--format={{.OCIv1.Config.User}} {{.OCIv1.Config.Entrypoint}}";
        let config =
            process::output(self.buildah("inspect").args(["--type=image", format, "operator"]))?;
        let expected = format!("{} [{}]", native.user, native.entrypoint.join(" "));
        ensure!(config.trim() == expected, "its user and entrypoint are {config}, not {expected}");
        let container = process::output(self.buildah("from").args(["--pull-never", "operator"]))?;
        let mut run = self.buildah("run");
        run.args([container.trim(), "--"]).args(native.entrypoint);
        self.ensure_works(run)
    }

    fn buildah(&self, subcommand: &str) -> Command {
        let mut command = Command::new("buildah");
        command.env("BUILDAH_ISOLATION", "chroot").env("TMPDIR", self.scratch);
        command.arg("--storage-driver=vfs").arg("--root").arg(self.scratch.join("images"));
        command.arg("--runroot").arg(self.scratch.join("containers")).arg(subcommand);
        command
    }

    fn ensure_works(&self, mut operator: Command) -> Result<()> {
        let printed = process::output(operator.arg("crds"))?;
        let committed = fs::read_to_string(self.source.join("deploy/crds.yaml"))?;
        ensure!(
            !printed.is_empty() && committed.ends_with(&printed),
            "it prints other CRDs than those in deploy/crds.yaml"
        );
        Ok(())
    }
}
