//! The names of the objects in a store. This is a stored format.
//!
//! ```text
//! <namespace>/<name>/<timeline>.<number>/head
//!                                        log/<sequence>
//!                                        base/<revision>-<random>/index
//!                                        base/<revision>-<random>/<part>
//! ```

use std::fmt;

use object_store::path::Path;

/// The EtcdCluster that a backup was taken of.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{namespace}/{name}")]
pub struct ClusterName {
    pub namespace: String,
    pub name: String,
}

impl ClusterName {
    pub(crate) fn folder(&self) -> Path {
        Path::from_iter([&*self.namespace, &*self.name])
    }
}

/// The folder of one chain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Folder {
    pub cluster: ClusterName,
    pub chain: String,
}

impl Folder {
    pub fn new(cluster: &ClusterName, timeline: &str, number: u32) -> Self {
        let plain = timeline.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        Self { cluster: cluster.clone(), chain: format!("{plain}.{number}") }
    }

    /// The chain's place among all of its cluster's. It does not depend on a clock.
    /// `None` if the folder is not a chain's.
    pub fn number(&self) -> Option<u32> {
        let (timeline, number) = self.chain.split_once('.')?;
        number.parse().ok().filter(|it| *self == Self::new(&self.cluster, timeline, *it))
    }

    pub fn has_timeline_of(&self, other: &Self) -> bool {
        self.chain.split('.').next() == other.chain.split('.').next()
    }

    pub fn path(&self) -> Path {
        self.cluster.folder().join(&*self.chain)
    }

    pub fn path_of(&self, name: &Name) -> Path {
        name.to_string().split('/').fold(self.path(), Path::join)
    }

    /// `None` for an object that a backup would not have written.
    pub fn name_of(&self, path: &Path) -> Option<Name> {
        let rest = path.as_ref().strip_prefix(self.path().as_ref())?.strip_prefix('/')?;
        let name = match rest.split('/').collect::<Vec<_>>()[..] {
            ["head"] => Name::Head,
            ["log", sequence] => Name::Segment(sequence.parse().ok()?),
            ["base", id, "index"] => Name::Index(BaseId::parse(id)?),
            ["base", id, part] => Name::Part(BaseId::parse(id)?, part.parse().ok()?),
            _ => return None,
        };
        Some(name).filter(|name| name.to_string() == rest)
    }
}

/// The random part keeps the bases of two processes apart.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    derive_more::Display,
)]
#[display("{revision}-{random:08x}")]
pub(crate) struct BaseId {
    pub revision: i64,
    pub random: u32,
}

impl BaseId {
    fn parse(text: &str) -> Option<Self> {
        let (revision, random) = text.split_once('-')?;
        Some(Self {
            revision: revision.parse().ok()?,
            random: u32::from_str_radix(random, 16).ok()?,
        })
    }
}

/// An object of a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Name {
    Head,
    Segment(u64),
    Index(BaseId),
    Part(BaseId, usize),
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Head => f.write_str("head"),
            Self::Segment(sequence) => write!(f, "log/{sequence:012}"),
            Self::Index(id) => write!(f, "base/{id}/index"),
            Self::Part(id, number) => write!(f, "base/{id}/{number:06}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_names_that_a_backup_writes_are_its_own() {
        let folder = Folder::new(&ClusterName { namespace: "n".into(), name: "c".into() }, "t", 1);
        let id = BaseId { revision: 7, random: 255 };
        for name in [Name::Head, Name::Segment(3), Name::Index(id), Name::Part(id, 0)] {
            assert_eq!(folder.name_of(&folder.path_of(&name)), Some(name));
        }
        for other in ["t.1/log/3", "t.1/log/000000000003.bak", "t.1/base/7-ff/index", "t.10/head"] {
            assert_eq!(folder.name_of(&Path::from(format!("n/c/{other}"))), None);
        }
    }
}
