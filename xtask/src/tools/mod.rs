//! Finds or fetches the real servers and clients that the test bed runs.

mod debian;
mod fetcher;
mod go;
mod layout;
mod release;
mod source;
mod table;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::iter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::fetcher::Fetcher;
use self::layout::Layout;
pub use self::table::Purpose;
use self::table::{Kind, TOOLS};
use crate::cache::{self, Cache};
use crate::process;

/// Names the folder that the test bed takes its programs from.
pub const FOLDER_VARIABLE: &str = "TESTBED_TOOLS";

/// Returns a folder in the test bed's layout that has everything for the purpose.
pub fn provide(cache: &Cache, named: Option<&Path>, purpose: Purpose) -> Result<PathBuf> {
    let _lock = cache.lock()?;
    match named {
        Some(named) => from_folder(cache, named, purpose),
        None => from_sources(cache, purpose),
    }
}

fn from_folder(cache: &Cache, named: &Path, purpose: Purpose) -> Result<PathBuf> {
    let named = named.canonicalize().with_context(|| {
        format!("cannot open {}, named by --tools or {FOLDER_VARIABLE}", named.display())
    })?;
    let places: Vec<_> = iter::once(named.clone())
        .chain(cache::children(&named))
        .chain(cache::children(&named.join("etcd")))
        .collect();

    let mut layout = Layout::default();
    for place in &places {
        for tool in TOOLS {
            if let Some(name) = tool.name()
                && process::is_program(&place.join(name))
            {
                layout.add(Kind::Program(name), place)?;
            }
        }
        if process::is_program(&place.join("etcd")) {
            layout.add(Kind::Etcd, place)?;
        }
    }
    let missing = layout.missing(purpose);
    ensure!(
        missing.is_empty(),
        "{} lacks {}. Install what is missing there (each further etcd in a subfolder of its own), \
         or drop --tools and {FOLDER_VARIABLE} to have it fetched",
        named.display(),
        missing.join(", ")
    );

    // Links of its own, so that this run does not swap the programs of another.
    let mut hasher = DefaultHasher::new();
    named.hash(&mut hasher);
    let folder = cache.root().join(format!("named-tools/{:016x}", hasher.finish()));
    layout.link_into(&folder)?;
    Ok(folder)
}

fn from_sources(cache: &Cache, purpose: Purpose) -> Result<PathBuf> {
    let fetcher = Fetcher::new(cache)?;
    let mut layout = Layout::default();
    let mut left_out = Vec::new();
    for tool in TOOLS {
        // Tools beyond the purpose stay linked once fetched: tests may be running beside a demo.
        match fetcher.cached(tool) {
            Some(place) => layout.add(tool.kind, &place)?,
            None if !purpose.includes(tool.purpose) => {}
            // Most tests do without it, so a machine with only curl can still run those.
            None if tool.is_only_on_conda() && !fetcher.can_fetch(tool) => {
                let program = tool.program();
                eprintln!(
                    "warning: {program} needs conda-forge, and the tests that need it \
                     will fail: install micromamba, or name a folder with --tools"
                );
                left_out.extend(tool.name());
            }
            None => layout.add(tool.kind, &fetcher.fetch(tool)?)?,
        }
    }
    let mut missing = layout.missing(purpose);
    missing.retain(|name| !left_out.contains(&name.as_str()));
    ensure!(
        missing.is_empty(),
        "the fetched tools lack {}. Debian may have moved on to another version: \
         set XTASK_SOURCES=conda,go,pypi,release, or name a folder with --tools",
        missing.join(", ")
    );
    let folder = cache.root().join("tools");
    layout.link_into(&folder)?;
    Ok(folder)
}
