//! Appends to a chain's log.
//!
//! Each segment is created once, under the next number. So of two processes only one can append, and
//! the other has to read the chain again.

use crate::clock::{Mark, Window, longest_windows, now};
use crate::format::{Entry, Fingerprint, Head, HeadState, Origin, Segment, Summary};
use crate::layout::{Folder, Name};
use crate::{Chain, Error, Result, Store, object};

/// The shortest spans are forgotten past this. They can still be restored, but are not reported.
const MAX_SPANS: usize = 256;

/// What one segment adds.
#[derive(Default)]
pub(crate) struct Addition {
    /// All changes of the next revisions, in order.
    pub changes: Vec<Entry>,
    /// The changes of the last revision so far, if they are known.
    pub fingerprint: Option<Fingerprint>,
    pub marks: Vec<Mark>,
    pub summary: Option<Summary>,
}

/// Claims `folder` for a new chain.
pub(crate) async fn prepare(store: &Store, folder: &Folder, origin: &Origin) -> Result<()> {
    let head = Head { origin: origin.clone(), state: HeadState::Starting };
    let (content, _) = object::encode(&store.keys, (folder, &Name::Head), head, Vec::new()).await?;
    store.create(&folder.path_of(&Name::Head), content).await
}

pub(crate) async fn set_head(store: &Store, folder: &Folder, head: Head) -> Result<()> {
    let (content, _) = object::encode(&store.keys, (folder, &Name::Head), head, Vec::new()).await?;
    store.overwrite(&folder.path_of(&Name::Head), content).await
}

/// Writes the first segment. The log goes on from `revision`, and has no base yet.
pub(crate) async fn begin(
    store: &Store,
    folder: Folder,
    origin: Origin,
    revision: i64,
) -> Result<Chain> {
    let summary = Summary { origin, began: now(), ..Summary::default() };
    let last = Segment { time: now(), after: revision, revision, ..Segment::default() };
    write(store, Chain { last, ..Chain::new(folder, summary) }, Vec::new()).await
}

/// After a failure the segment may exist or not, so the chain has to be read again.
pub(crate) async fn append(store: &Store, chain: &Chain, addition: Addition) -> Result<Chain> {
    // The conditional put is not enough if the next segment has been written and deleted again.
    match store.get::<Head>(&chain.folder, Name::Head, None).await?.body.state {
        HeadState::Recording { sequence, .. } if sequence > chain.sequence => {
            return Err(Error::Conflict);
        }
        HeadState::Expired => return Err(Error::Conflict),
        HeadState::Starting | HeadState::Recording { .. } => {}
    }
    let Addition { mut changes, fingerprint, marks, summary } = addition;
    let mut next = advance(chain, &changes, marks, summary);
    next.last.fingerprint = fingerprint.or(chain.last.fingerprint.filter(|_| changes.is_empty()));
    // Stable, since nested transactions can change one key twice in one revision.
    changes.sort_by(|a, b| a.key.cmp(&b.key));
    write(store, next, changes).await
}

/// The chain with one more segment.
fn advance(chain: &Chain, changes: &[Entry], marks: Vec<Mark>, summary: Option<Summary>) -> Chain {
    let is_rewritten = summary.is_some();
    let mut summary = summary.unwrap_or_else(|| chain.summary.clone());
    let mut last = Segment {
        previous: Some(chain.digest),
        time: now(),
        after: chain.last.revision,
        marks: Vec::new(),
        ..chain.last.clone()
    };
    if let Some(latest) = changes.last() {
        last.revision = latest.mod_revision;
        last.log_bytes += changes.iter().map(|it| it.weight() as u64).sum::<u64>();
    }
    for mark in &marks {
        match last.marked_since.zip(last.last_mark.replace(*mark)) {
            Some((_, before)) if before.until + 1 == mark.from => continue,
            Some((from, before)) => summary.spans.push(Window { from, until: before.until }),
            None => {}
        }
        last.marked_since = Some(mark.from);
    }
    summary.spans = longest_windows(summary.spans, MAX_SPANS);
    let sequence = chain.sequence + 1;
    if is_rewritten || summary != chain.summary {
        last.summary_at = sequence;
    }
    Chain { sequence, last: Segment { marks, ..last }, summary, ..chain.clone() }
}

/// Writes the last segment of `chain`, and returns the chain with that segment's digest.
async fn write(store: &Store, chain: Chain, changes: Vec<Entry>) -> Result<Chain> {
    let Chain { origin, folder, sequence, last, summary, .. } = &chain;
    let summary = (last.summary_at == *sequence).then(|| summary.clone());
    let (name, header) = (Name::Segment(*sequence), Segment { summary, ..last.clone() });
    let (content, digest) = object::encode(&store.keys, (folder, &name), header, changes).await?;
    store.create(&folder.path_of(&name), content).await?;
    let state = HeadState::Recording { sequence: *sequence, digest };
    set_head(store, folder, Head { origin: origin.clone(), state }).await?;
    Ok(Chain { digest, ..chain })
}
