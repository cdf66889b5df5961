//! The folder that keeps fetched programs between runs.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{process, workspace};

pub const VARIABLE: &str = "XTASK_CACHE";

pub struct Cache {
    root: PathBuf,
}

impl Cache {
    pub fn open() -> Result<Self> {
        let root = process::variable(VARIABLE)
            .map_or_else(|| workspace::root().join(".cache"), PathBuf::from);
        let root = fs::create_dir_all(&root)
            .and_then(|()| root.canonicalize())
            .with_context(|| unwritable(&root))?;
        Ok(Self { root })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Keeps other xtasks out of the cache until the file is dropped.
    pub fn lock(&self) -> Result<File> {
        let file = File::create(self.root.join("lock")).with_context(|| unwritable(&self.root))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                eprintln!("Waiting for another xtask that is filling {}", self.root.display());
                file.lock()?;
            }
            other => other?,
        }
        Ok(file)
    }
}

fn unwritable(root: &Path) -> String {
    format!("cannot write to {} (set {VARIABLE} to use another folder)", root.display())
}

/// Removes a folder if it exists.
pub fn remove(folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)
            .with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    Ok(())
}

/// Lists a folder in order of name; one that cannot be read is empty.
pub fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
