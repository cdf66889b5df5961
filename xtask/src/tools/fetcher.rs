//! Chooses a source for each tool, and keeps what it gives in the cache.

use std::cell::LazyCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use super::debian::Mirror;
use super::go::Toolchain;
use super::release::Release;
use super::source::{SOURCE_KINDS, Source};
use super::table::{GO, Tool};
use crate::cache::{self, Cache};
use crate::{process, system};

/// Written last. A rename would do the same job, but a conda environment cannot be moved.
const COMPLETE: &str = "complete";

pub struct Fetcher {
    packages: PathBuf,
    allowed_kinds: Vec<String>,
    debian: LazyCell<Option<Mirror>>,
}

impl Fetcher {
    pub fn new(cache: &Cache) -> Result<Self> {
        let all = SOURCE_KINDS.join(",");
        let allowed = process::variable("XTASK_SOURCES").unwrap_or_else(|| all.as_str().into());
        let allowed_kinds: Vec<_> =
            allowed.to_string_lossy().split(',').map(|kind| kind.trim().to_owned()).collect();
        for kind in &allowed_kinds {
            ensure!(
                SOURCE_KINDS.contains(&kind.as_str()),
                "XTASK_SOURCES names {kind:?}; choose among {all}"
            );
        }
        Ok(Self {
            packages: cache.root().join("packages"),
            allowed_kinds,
            debian: LazyCell::new(Mirror::detect),
        })
    }

    /// Returns the folder that holds the tool, if it has been fetched in full.
    pub fn cached(&self, tool: &Tool) -> Option<PathBuf> {
        self.allowed(tool)
            .map(|source| self.packages.join(source.folder_name()))
            .filter(|package| package.join(COMPLETE).exists())
            .find_map(|package| place_of(tool, &package))
    }

    pub fn can_fetch(&self, tool: &Tool) -> bool {
        self.allowed(tool).any(|source| self.is_usable(source))
    }

    /// Fetches the tool, and returns the folder that holds it.
    pub fn fetch(&self, tool: &Tool) -> Result<PathBuf> {
        let program = tool.program();
        let Some(source) = self.allowed(tool).find(|source| self.is_usable(source)) else {
            let ways: String = tool
                .sources
                .iter()
                .map(|source| {
                    format!("\n  {}: {source} needs {}", source.kind(), source.requirement())
                })
                .collect();
            bail!(
                "{program} is missing, and no source among {} works here. Install what one needs, \
                 or install {program} and name its folder with --tools:{ways}",
                self.allowed_kinds.join(",")
            );
        };

        eprintln!("Fetching {program} from {source}");
        let started = Instant::now();
        let package = self.packages.join(source.folder_name());
        cache::remove(&package)?;
        fs::create_dir_all(&self.packages)?;
        let place = self
            .install(source, &package)
            .and_then(|()| place_of(tool, &package).context("it holds no such program"))
            .with_context(|| {
                format!(
                    "cannot fetch {program} from {source} (try again, choose another source with \
                     XTASK_SOURCES, or install it and name its folder with --tools)"
                )
            })?;
        fs::write(package.join(COMPLETE), "")?;
        eprintln!("Fetched {program} in {} s", started.elapsed().as_secs());
        Ok(place)
    }

    fn allowed(&self, tool: &Tool) -> impl Iterator<Item = &'static Source> {
        let sources = tool.sources.iter();
        sources.filter(|source| self.allowed_kinds.iter().any(|kind| kind == source.kind()))
    }

    fn is_usable(&self, source: &Source) -> bool {
        match source {
            Source::Conda { .. } | Source::Go(_) => process::is_on_path("micromamba"),
            Source::PyPi { .. } => process::is_program(Path::new(system::PYTHON)),
            Source::Debian { .. } => self.debian.is_some(),
            Source::Release(_) => Release::is_usable(),
        }
    }

    fn install(&self, source: &Source, folder: &Path) -> Result<()> {
        match source {
            Source::Conda { package, version } => process::run(
                Command::new("micromamba")
                    .args(["create", "--yes", "--quiet", "--override-channels"])
                    .args(["--channel", "conda-forge", "--root-prefix"])
                    .arg(self.packages.join("micromamba"))
                    .arg("--prefix")
                    .arg(folder)
                    .arg(format!("{package}={version}")),
            ),
            Source::Debian { suite, packages } => {
                let mirror = self.debian.as_ref().context("apt has no Debian mirror")?;
                mirror.unpack(suite, packages, folder)
            }
            Source::Go(module) => {
                let program = self.cached(&GO).map_or_else(|| self.fetch(&GO), Ok)?.join("go");
                let home = self.packages.join("go-home");
                module.build(&Toolchain { program: &program, home: &home }, folder)
            }
            Source::PyPi { package, version } => process::run_quietly(
                Command::new(system::PYTHON)
                    .args(["-m", "pip", "install", "--no-deps", "--disable-pip-version-check"])
                    .arg("--target")
                    .arg(folder)
                    .arg(format!("{package}=={version}")),
            ),
            Source::Release(release) => release.download(folder),
        }
    }
}

fn place_of(tool: &Tool, package: &Path) -> Option<PathBuf> {
    ["bin", "usr/bin", "usr/sbin"]
        .into_iter()
        .map(|place| package.join(place))
        .find(|place| process::is_program(&place.join(tool.program())))
}
