//! The chains that a store has for one cluster, and the choice among them.

use std::cmp::Reverse;

use object_store::path::Path;

use crate::chain::Found;
use crate::clock::{describe_windows, timestamp};
use crate::format::Origin;
use crate::layout::Folder;
use crate::retention::is_own;
use crate::{Chain, ClusterName, Error, Result, Snapshot, Store, Target};

pub struct Catalog {
    pub store: Store,
    pub cluster: ClusterName,
    /// The newest first. Of one that is also `unreadable`, this is the part that can be read.
    pub chains: Vec<Chain>,
    pub unreadable: Vec<Unreadable>,
    pub(crate) starting: Vec<(Folder, Origin)>,
    pub(crate) expired: Vec<(Folder, Origin)>,
    /// The folders of all of these.
    pub(crate) folders: Vec<Folder>,
}

/// A chain whose end cannot be read.
pub struct Unreadable {
    pub error: Error,
    pub(crate) folder: Folder,
}

impl Unreadable {
    pub fn name(&self) -> &str {
        &self.folder.chain
    }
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
        let names = store.folders(&cluster.folder()).await?.into_iter();
        let mut listed: Vec<Folder> =
            names.map(|chain| Folder { cluster: cluster.clone(), chain }).collect();
        listed.retain(|folder| folder.number().is_some());
        listed.sort_by_key(|folder| Reverse(folder.number()));
        for folder in listed {
            match Chain::load(store, &folder).await {
                Ok(Found::Nothing) => continue,
                Ok(Found::Chain(chain)) => chains.push(*chain),
                Ok(Found::Starting(origin)) => starting.push((folder.clone(), origin)),
                Ok(Found::Expired(origin)) => expired.push((folder.clone(), origin)),
                Err(error @ Error::Damaged(_)) => {
                    chains.extend(Chain::salvage(store, &folder, &error).await?);
                    unreadable.push(Unreadable { error, folder: folder.clone() });
                }
                // An old chain may have been archived, which must not stop the newer ones.
                Err(error @ Error::AccessDenied(_)) if !folders.is_empty() => {
                    let error = Error::damaged(folder.path(), &format!("cannot be read ({error})"));
                    unreadable.push(Unreadable { error, folder: folder.clone() });
                }
                Err(error) => return Err(error),
            }
            folders.push(folder);
        }
        end_at_successors(&mut chains);
        let (store, cluster) = (store.clone(), cluster.clone());
        Ok(Self { store, cluster, chains, unreadable, starting, expired, folders })
    }

    /// Fails if what cannot be read may be newer than `chain`. If etcd is known to be on that
    /// chain's timeline now, another timeline cannot be newer.
    pub(crate) fn check_none_newer(&self, chain: &Chain, is_current: bool) -> Result<()> {
        let may_be_newer = |it: &&Unreadable| {
            it.folder.number() >= chain.folder.number()
                && (!is_current || it.folder.has_timeline_of(&chain.folder))
        };
        self.unreadable.iter().find(may_be_newer).map_or(Ok(()), |it| Err(it.error.clone()))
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
                self.check_none_newer(chain, false)?;
                check_descent(chain, &named, &self.chains)?;
            }
            if let Some(snapshot) = Snapshot::open(&self.store, chain, target).await? {
                return Ok(snapshot);
            }
        }
        Err(self.refusal(target))
    }

    /// A snapshot that was chosen earlier.
    pub async fn reopen(&self, name: &str, revision: i64) -> Result<Snapshot> {
        let (chain, target) =
            (self.chains.iter().find(|it| it.name() == name), Target::Revision(revision));
        if let Some(chain) = chain
            && let Some(snapshot) = Snapshot::open(&self.store, chain, target).await?
        {
            return Ok(snapshot);
        }
        Err(match (self.unreadable.iter().find(|it| it.name() == name), chain) {
            (Some(unreadable), _) => unreadable.error.clone(),
            (None, Some(chain)) => not_recoverable(target, &[chain]),
            (None, None) => {
                Error::NoBackup(format!("the store no longer has {}/{name}", self.cluster))
            }
        })
    }

    /// Why no chain has `target`.
    fn refusal(&self, target: Target) -> Error {
        match self.unreadable.first() {
            Some(unreadable) => unreadable.error.clone(),
            None if self.chains.iter().all(|chain| chain.bases().is_empty()) => {
                Error::NoBackup(format!("the store has no backup of {}", self.cluster))
            }
            None => not_recoverable(target, &self.chains.iter().collect::<Vec<_>>()),
        }
    }
}

/// Ends each chain where a later one of the same store began. `chains` are the newest first.
fn end_at_successors(chains: &mut [Chain]) {
    let mut starts: Vec<(Origin, i64)> = Vec::new();
    for chain in chains {
        let later = starts.iter().filter(|(origin, _)| is_own(origin, &chain.origin));
        chain.ended = later.map(|(_, began)| *began).fold(i64::MAX, i64::min);
        starts.push((chain.origin.clone(), chain.summary.began));
    }
}

/// Fails if `named` has a store that `newest` was not restored from. The newest may then be an
/// empty etcd that took the name of a lost one.
fn check_descent(newest: &Chain, named: &[&Chain], all: &[Chain]) -> Result<()> {
    let mut line = vec![&newest.origin.store_id];
    while let Some(source) = all
        .iter()
        .filter(|it| line.contains(&&it.origin.store_id))
        .find_map(|it| it.origin.restored_from.as_ref().filter(|id| !line.contains(id)))
    {
        line.push(source);
    }
    let other =
        named.iter().find(|it| !line.contains(&&it.origin.store_id) && !it.bases().is_empty());
    let describe =
        |chain: &Chain| format!("{} (until {})", chain.origin.store_id, timestamp(chain.written()));
    other.map_or(Ok(()), |other| {
        Err(Error::NotRecoverable(format!(
            "more than one etcd was backed up as {}, and the newest may have started empty; give a time, or choose the store ID {} or {}",
            newest.cluster(),
            describe(newest),
            describe(other)
        )))
    })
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
            let usable = chains.iter().filter(|it| !it.bases().is_empty());
            let revisions: Vec<String> = usable.take(10).map(span).collect();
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chain::tests::chain;

    #[test]
    fn marks_of_a_clock_that_was_ahead_end_where_the_next_chain_began() {
        let mut chains = [chain(2, &[100], 200), chain(1, &[10], 90_000)];
        end_at_successors(&mut chains);
        assert_eq!(chains[1].windows()[0].until, 100);
        assert!(
            !Target::Time(150).may_be_in(&chains[1]) && Target::Time(150).may_be_in(&chains[0])
        );
    }

    #[test]
    fn the_latest_is_clear_only_if_each_store_was_restored_from_the_one_before() {
        let store = |id: &str, from: Option<&str>| {
            let mut chain = chain(1, &[10], 20);
            (chain.origin.store_id, chain.origin.restored_from) = (id.into(), from.map(Into::into));
            chain
        };
        let check = |all: &[Chain]| check_descent(&all[0], &Vec::from_iter(all), all).is_ok();
        assert!(check(&[store("c", Some("b")), store("b", Some("a")), store("a", None)]));
        assert!(check(&[store("a", None), store("a", None)]));
        assert!(!check(&[store("b", None), store("a", None)]));
        assert!(!check(&[store("c", Some("a")), store("b", None), store("a", None)]));
    }
}
