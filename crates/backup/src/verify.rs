//! Reads a backup back, and checks that each base equals the one before it folded with the log.

use etcd::KeyRange;
use futures::TryStreamExt;

use crate::chain::Found;
use crate::fold::read_blocks;
use crate::format::{Entry, Fault};
use crate::layout::Name;
use crate::snapshot::read_segments;
use crate::{Chain, Error, Fold, Result, Snapshot, Store, Target};

/// What is wrong, and with which base of the chain.
pub(crate) struct Finding {
    pub base: usize,
    pub fault: Fault,
    pub error: Error,
}

/// Turns damage into a finding about `base`. Any other error says nothing about the backup.
fn judge<T>(base: usize, outcome: Result<T>) -> Result<std::result::Result<T, Finding>> {
    match outcome {
        Ok(value) => Ok(Ok(value)),
        Err(error @ Error::Damaged(_)) => Ok(Err(Finding { base, fault: Fault::Damaged, error })),
        Err(error) => Err(error),
    }
}

async fn fold(store: &Store, chain: &Chain, base: usize, revision: i64) -> Result<Fold> {
    let snapshot = Snapshot::from_base(store, chain, base, Target::Revision(revision)).await?;
    let ended =
        || Error::Damaged(format!("the log of {} ends before its base", chain.folder.path()));
    snapshot.ok_or_else(ended)?.read(KeyRange::all()).await
}

/// Reads the base at `index`, and compares it with the one before it if that has no known fault.
pub(crate) async fn check_base(store: &Store, chain: &Chain, index: usize) -> Result<Vec<Finding>> {
    let Some(base) = chain.bases().get(index) else { return Ok(Vec::new()) };
    let mut new = match judge(index, fold(store, chain, index, base.revision()).await)? {
        Ok(new) => new,
        Err(finding) => return Ok(vec![finding]),
    };
    let mut old = None;
    if let Some(before) = index.checked_sub(1).filter(|it| chain.bases()[*it].fault.is_none()) {
        old = Some((before, judge(before, fold(store, chain, before, base.revision()).await)?));
    }
    let mut findings = Vec::new();
    loop {
        let entry = match judge(index, new.next().await)? {
            Ok(entry) => entry,
            Err(finding) => {
                findings.push(finding);
                break;
            }
        };
        let is_last = entry.is_none();
        if let Some((before, state)) = &mut old
            && let Ok(folded) = state
        {
            // A lease may have ended before one of the two could read its TTL.
            let timeless = |entry: Option<Entry>| entry.map(|it| Entry { ttl: 0, ..it });
            match judge(*before, folded.next().await)?.map(|it| timeless(it) == timeless(entry)) {
                Ok(true) => {}
                Ok(false) => {
                    let path = chain.folder.path_of(&Name::Index(base.id));
                    let error = Error::damaged(path, "differs from the base and the log before it");
                    *state = Err(Finding { base: *before, fault: Fault::Diverged, error });
                }
                Err(finding) => *state = Err(finding),
            }
        }
        if is_last {
            break;
        }
    }
    findings.extend(old.and_then(|(_, state)| state.err()));
    Ok(findings)
}

/// Reads every block of the log that the base at `index` needs.
pub(crate) async fn check_log(
    store: &Store,
    chain: &Chain,
    index: usize,
) -> Result<Option<Finding>> {
    let read = async {
        let (mut segments, mut blocks) =
            (read_segments(store, chain, chain.segments_of(index)), Vec::new());
        while let Some(segment) = segments.try_next().await? {
            blocks.extend(segment.blocks);
        }
        let mut blocks = read_blocks(store, blocks);
        while blocks.try_next().await?.is_some() {}
        Ok(())
    };
    Ok(judge(index, read.await)?.err())
}

/// Reads every object that the chain needs, and returns the damage. `on_base` is called after each base.
pub async fn verify_chain(store: &Store, chain: &Chain, on_base: impl Fn()) -> Result<Vec<Error>> {
    let mut findings = Vec::new();
    for (index, base) in chain.bases().iter().enumerate() {
        findings.extend(check_base(store, chain, index).await?);
        findings.extend(check_log(store, chain, index).await?);
        if let Some(fault) = base.fault.filter(|it| *it == Fault::Diverged) {
            let path = chain.folder.path_of(&Name::Index(base.id));
            let error = Error::damaged(path, "and its log do not add up to the next base");
            findings.push(Finding { base: index, fault, error });
        }
        on_base();
    }
    // Retention may have deleted a base, or the whole chain, while it was being read.
    match Chain::load(store, &chain.folder).await {
        Ok(Found::Chain(now)) => {
            findings
                .retain(|it| now.bases().iter().any(|base| base.id == chain.bases()[it.base].id));
        }
        Ok(_) => findings.clear(),
        Err(_) => {}
    }
    let mut errors: Vec<Error> = Vec::new();
    for Finding { error, .. } in findings {
        if !errors.contains(&error) {
            errors.push(error);
        }
    }
    Ok(errors)
}
