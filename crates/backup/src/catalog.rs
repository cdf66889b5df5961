//! The chains that a store has for one cluster, and the choice among them.

use std::cmp::Reverse;

use object_store::path::Path;

use crate::chain::{Found, Listing};
use crate::clock::{describe_windows, timestamp};
use crate::format::Origin;
use crate::layout::Folder;
use crate::{Chain, ClusterName, Error, Result, Snapshot, Store, Target};

pub struct Catalog {
    pub store: Store,
    pub cluster: ClusterName,
    /// The one that was written last comes first.
    pub chains: Vec<Chain>,
    pub unreadable: Vec<Unreadable>,
    pub(crate) starting: Vec<(Folder, Origin)>,
    pub(crate) expired: Vec<(Folder, Origin)>,
    /// The folders of all of these.
    pub(crate) folders: Vec<Folder>,
}

/// A chain whose state cannot be read.
pub struct Unreadable {
    pub name: String,
    pub error: Error,
    /// When the store says that it was last written.
    modified: i64,
}

/// The clusters that have a folder in the store, in `namespace` or in any.
pub async fn clusters(store: &Store, namespace: Option<&str>) -> Result<Vec<ClusterName>> {
    let namespaces = match namespace {
        Some(namespace) => vec![namespace.to_owned()],
        None => store.folders(&Path::default()).await?,
    };
    let mut all = Vec::new();
    for namespace in namespaces {
        let names = store.folders(&Path::from(&*namespace)).await?.into_iter();
        all.extend(names.map(|name| ClusterName { namespace: namespace.clone(), name }));
    }
    all.sort();
    Ok(all)
}

impl Catalog {
    pub async fn read(store: &Store, cluster: &ClusterName) -> Result<Self> {
        let (mut chains, mut unreadable) = (Vec::new(), Vec::new());
        let (mut starting, mut expired, mut folders) = (Vec::new(), Vec::new(), Vec::new());
        for chain in store.folders(&cluster.folder()).await? {
            let folder = Folder { cluster: cluster.clone(), chain };
            if folder.number().is_none() {
                continue;
            }
            match Chain::load(store, &folder).await {
                Ok(Found::Nothing) => continue,
                Ok(Found::Chain(chain)) => chains.push(*chain),
                Ok(Found::Starting(origin)) => starting.push((folder.clone(), origin)),
                Ok(Found::Expired(origin)) => expired.push((folder.clone(), origin)),
                Err(error @ Error::Damaged(_)) => {
                    let listing = Listing::read(store, &folder).await?;
                    let modified = listing.0.values().map(|stat| stat.modified).max().unwrap_or(0);
                    unreadable.push(Unreadable { name: folder.chain.clone(), error, modified });
                }
                Err(error) => return Err(error),
            }
            folders.push(folder);
        }
        chains.sort_by_key(|chain| Reverse((chain.written(), chain.summary.began)));
        let (store, cluster) = (store.clone(), cluster.clone());
        Ok(Self { store, cluster, chains, unreadable, starting, expired, folders })
    }

    /// Fails if a chain that cannot be read may be newer than `chain`.
    pub(crate) fn check_none_newer(&self, chain: &Chain) -> Result<()> {
        let newer = self.unreadable.iter().find(|it| it.modified > chain.written());
        newer.map_or(Ok(()), |it| Err(it.error.clone()))
    }

    /// The whole etcd at `target`. `store_id` chooses among several etcds that had this name.
    pub async fn snapshot(&self, target: Target, store_id: Option<&str>) -> Result<Snapshot> {
        let is_named = |chain: &&Chain| store_id.is_none_or(|id| chain.origin.store_id == id);
        let named: Vec<&Chain> = self.chains.iter().filter(is_named).collect();
        if let Some(id) = store_id.filter(|_| named.is_empty() && self.unreadable.is_empty()) {
            return Err(Error::NoBackup(format!(
                "{} has no backup with the store ID {id}",
                self.cluster
            )));
        }
        for chain in named.iter().filter(|chain| target.may_be_in(chain)) {
            if let Some(other) = named.iter().find(|other| are_rivals(target, chain, other)) {
                return Err(ambiguity(target, chain, other));
            } else if target == Target::Latest {
                self.check_none_newer(chain)?;
            }
            if let Some(snapshot) = Snapshot::open(&self.store, chain, target).await? {
                return Ok(snapshot);
            }
        }
        Err(self.refusal(target))
    }

    /// A snapshot that was chosen earlier.
    pub async fn reopen(&self, name: &str, revision: i64) -> Result<Snapshot> {
        if let Some(unreadable) = self.unreadable.iter().find(|it| it.name == name) {
            return Err(unreadable.error.clone());
        }
        let chain = self.chains.iter().find(|it| it.name() == name);
        let chain = chain.ok_or_else(|| {
            Error::NoBackup(format!("the store no longer has {}/{name}", self.cluster))
        })?;
        let target = Target::Revision(revision);
        Snapshot::open(&self.store, chain, target)
            .await?
            .ok_or_else(|| not_recoverable(target, &[chain]))
    }

    /// Why no chain has `target`.
    fn refusal(&self, target: Target) -> Error {
        match self.unreadable.first() {
            Some(unreadable) => unreadable.error.clone(),
            None if self.chains.is_empty() => {
                Error::NoBackup(format!("the store has no backup of {}", self.cluster))
            }
            None => not_recoverable(target, &self.chains.iter().collect::<Vec<_>>()),
        }
    }
}

/// Whether `target` could mean either of two different histories.
fn are_rivals(target: Target, chain: &Chain, other: &Chain) -> bool {
    let (ours, theirs) = (chain.seconds(), other.seconds());
    let ran_together = ours.start() < theirs.end() && theirs.start() < ours.end();
    match target {
        Target::Revision(_) => {
            other.origin.timeline != chain.origin.timeline && target.may_be_in(other)
        }
        _ => {
            other.origin.store_id != chain.origin.store_id
                && target.may_be_in(other)
                && ran_together
        }
    }
}

pub(crate) fn ambiguity(target: Target, chain: &Chain, other: &Chain) -> Error {
    let (one, another) = (&chain.origin.store_id, &other.origin.store_id);
    Error::NotRecoverable(match target {
        Target::Revision(revision) => format!(
            "more than one history has the revision {revision}, as after a restore; give a time instead. The windows are: {}",
            describe_windows([chain.windows(), other.windows()].concat(), None)
        ),
        _ => format!(
            "two etcds were backed up as {} at the same time; choose the store ID {one} or {another}",
            chain.cluster()
        ),
    })
}

/// Says what `chains` have in place of `target`.
pub(crate) fn not_recoverable(target: Target, chains: &[&Chain]) -> Error {
    let windows =
        |second| describe_windows(chains.iter().flat_map(|it| it.windows()).collect(), second);
    Error::NotRecoverable(match target {
        Target::Time(second) => {
            format!(
                "no backup has {}; choose a time in these windows: {}",
                timestamp(second),
                windows(Some(second))
            )
        }
        Target::Revision(revision) => {
            let span =
                |it: &&Chain| format!("{} to {}", it.revisions().start(), it.revisions().end());
            let revisions: Vec<String> = chains.iter().take(10).rev().map(span).collect();
            format!(
                "no backup has the revision {revision}; choose one from {}, or a time in these windows: {}",
                revisions.join(", "),
                windows(None)
            )
        }
        Target::Latest => format!(
            "no backup has the latest keys; choose a time in these windows: {}",
            windows(None)
        ),
    })
}
