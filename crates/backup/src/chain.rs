//! The state of one chain, as its last segment gives it.

use std::collections::HashMap;

use futures::TryStreamExt;
use object_store::ObjectMeta;

use crate::clock::Window;
use crate::format::{Base, Digest, Fault, Head, HeadState, Origin, Segment, Summary};
use crate::layout::{Folder, Name};
use crate::{ClusterName, Error, Result, Store};

#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub origin: Origin,
    pub(crate) folder: Folder,
    /// The number, the digest and the header of the last segment.
    pub(crate) sequence: u64,
    pub(crate) digest: Digest,
    pub(crate) last: Segment,
    pub(crate) summary: Summary,
}

/// What a chain's folder holds.
pub(crate) enum Found {
    Chain(Box<Chain>),
    /// Its first base is not complete.
    Starting(Origin),
    Expired(Origin),
    Nothing,
}

/// The objects in a chain's folder that a backup has written.
pub(crate) struct Listing(pub HashMap<Name, Stat>);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stat {
    pub size: u64,
    pub modified: i64,
}

impl Listing {
    pub async fn read(store: &Store, folder: &Folder) -> Result<Self> {
        let add = |mut all: HashMap<Name, Stat>, object: ObjectMeta| {
            let stat = Stat { size: object.size, modified: object.last_modified.timestamp() };
            all.extend(folder.name_of(&object.location).map(|name| (name, stat)));
            std::future::ready(Ok(all))
        };
        Ok(Self(store.list(&folder.path()).try_fold(HashMap::new(), add).await?))
    }
}

impl Chain {
    pub(crate) async fn load(store: &Store, folder: &Folder) -> Result<Found> {
        let head = match store.find::<Head>(folder, Name::Head).await? {
            Some(head) => head,
            None if Listing::read(store, folder).await?.0.is_empty() => return Ok(Found::Nothing),
            // The head is written first, so it is there by now unless it is lost.
            None => store.get(folder, Name::Head, None).await?,
        };
        let Head { origin, state } = head.body;
        let (mut sequence, mut last) = match state {
            HeadState::Expired => return Ok(Found::Expired(origin)),
            HeadState::Starting => match store.find::<Segment>(folder, Name::Segment(0)).await? {
                Some(first) => (0, first),
                None => return Ok(Found::Starting(origin)),
            },
            HeadState::Recording { sequence, digest } => {
                (sequence, store.get(folder, Name::Segment(sequence), Some(digest)).await?)
            }
        };
        // The head is written after each segment, so it may be behind.
        while let Some(next) = store.find::<Segment>(folder, Name::Segment(sequence + 1)).await? {
            sequence += 1;
            if next.body.previous != Some(last.digest) {
                let path = folder.path_of(&Name::Segment(sequence));
                return Err(Error::damaged(path, "does not follow the one before it"));
            }
            last = next;
        }
        let (digest, mut last) = (last.digest, last.body);
        let summary_at = Name::Segment(last.summary_at);
        let summary = match last.summary.take() {
            Some(summary) => Some(summary),
            None => store.get::<Segment>(folder, summary_at, None).await?.body.summary,
        };
        let summary = summary.filter(|it| !it.bases.is_empty());
        let summary =
            summary.ok_or_else(|| Error::damaged(folder.path_of(&summary_at), "lists no base"))?;
        let folder = folder.clone();
        Ok(Found::Chain(Box::new(Self { origin, folder, sequence, digest, last, summary })))
    }

    pub fn cluster(&self) -> &ClusterName {
        &self.folder.cluster
    }

    pub fn name(&self) -> &str {
        &self.folder.chain
    }

    /// The oldest first.
    pub fn bases(&self) -> &[Base] {
        &self.summary.bases
    }

    /// The revisions that it holds.
    pub fn revisions(&self) -> std::ops::RangeInclusive<i64> {
        self.bases().first().map_or(i64::MAX, Base::revision)..=self.last.revision
    }

    /// From its first to its last second, with any gaps.
    pub(crate) fn seconds(&self) -> std::ops::RangeInclusive<i64> {
        let first = self.bases().first().map_or(i64::MAX, |base| base.time);
        first..=self.last.last_mark.map_or(0, |mark| mark.until)
    }

    /// When it was last written.
    pub fn written(&self) -> i64 {
        self.last.time
    }

    /// The spans in which every second can be restored, the oldest first.
    pub fn windows(&self) -> Vec<Window> {
        let open = self.last.marked_since.zip(self.last.last_mark);
        let open = open.map(|(from, mark)| Window { from, until: mark.until });
        let mut windows: Vec<Window> = Vec::new();
        for span in self.summary.spans.iter().copied().chain(open) {
            for (index, base) in
                self.bases().iter().enumerate().filter(|(_, it)| it.fault.is_none())
            {
                let end = self.bases().get(index + 1).map_or(i64::MAX, |next| next.time - 1);
                let (from, until) = (span.from.max(base.time), span.until.min(end));
                match windows.last_mut() {
                    _ if from > until => {}
                    Some(last) if last.until + 1 == from => last.until = until,
                    _ => windows.push(Window { from, until }),
                }
            }
        }
        windows
    }

    /// The segments that the base at `index` needs for the time up to the next base.
    pub(crate) fn segments_of(&self, index: usize) -> std::ops::RangeInclusive<u64> {
        let first = self.bases().get(index).map_or(u64::MAX, |base| base.first_segment);
        first..=self.bases().get(index + 1).map_or(self.sequence, |next| next.added_at)
    }

    /// Marks each base that lacks an object in `listing`, and returns the first such object.
    pub(crate) fn mark_missing(&mut self, listing: &Listing) -> Option<Error> {
        let mut first = None;
        for index in 0..self.bases().len() {
            let segments = self.segments_of(index).map(Name::Segment);
            let base = &mut self.summary.bases[index];
            let parts = (0..base.parts).map(|part| Name::Part(base.id, part));
            let mut needed = parts.chain([Name::Index(base.id)]).chain(segments);
            let missing = needed.find(|name| !listing.0.contains_key(name));
            if let Some(name) = missing.filter(|_| base.fault.is_none()) {
                base.fault = Some(Fault::Damaged);
                first.get_or_insert(Error::damaged(self.folder.path_of(&name), "is missing"));
            }
        }
        first
    }

    /// Lists the chain's objects, drops the windows that lack one, and returns their size and the first missing one.
    pub async fn survey(&mut self, store: &Store) -> Result<(u64, Option<Error>)> {
        let listing = Listing::read(store, &self.folder).await?;
        Ok((listing.0.values().map(|stat| stat.size).sum(), self.mark_missing(&listing)))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::clock::Mark;
    use crate::layout::BaseId;

    /// A chain with a verified base at each of `times`, and a mark and a segment for each second until `until`.
    pub fn chain(number: u32, times: &[i64], until: i64) -> Chain {
        let base = |&time: &i64| Base {
            id: BaseId { revision: time, random: 0 },
            time,
            keys: 1,
            bytes: 1,
            parts: 1,
            digest: Digest::default(),
            first_segment: time as u64,
            added_at: time as u64 + 1,
            log_bytes: 0,
            verified: Some(time),
            fault: None,
        };
        let (store_id, timeline, owner_id) = ("s".to_owned(), "t".to_owned(), "o".to_owned());
        Chain {
            origin: Origin { store_id, timeline, owner_id, key_id: None },
            folder: Folder::new(
                &ClusterName { namespace: "n".into(), name: "c".into() },
                "t",
                number,
            ),
            sequence: until as u64,
            digest: Digest::default(),
            last: Segment {
                time: until,
                revision: until,
                marked_since: Some(times[0]),
                last_mark: Some(Mark { from: until, until, revision: until }),
                ..Segment::default()
            },
            summary: Summary {
                began: times[0],
                bases: times.iter().map(base).collect(),
                ..Summary::default()
            },
        }
    }

    pub fn listing(chain: &Chain) -> Listing {
        let bases = chain.bases().iter().flat_map(|it| [Name::Index(it.id), Name::Part(it.id, 0)]);
        let names = (0..=chain.sequence).map(Name::Segment).chain(bases).chain([Name::Head]);
        Listing(names.map(|name| (name, Stat { size: 1, modified: 0 })).collect())
    }

    #[test]
    fn a_window_leaves_out_gaps_and_the_time_that_needs_a_missing_object() {
        let spans =
            |chain: &Chain| Vec::from_iter(chain.windows().iter().map(|it| (it.from, it.until)));
        let mut chain = chain(1, &[10, 20, 30], 40);
        assert_eq!(spans(&chain), [(10, 40)]);
        chain.summary.spans = vec![Window { from: 5, until: 12 }];
        chain.last.marked_since = Some(15);
        assert_eq!(spans(&chain), [(10, 12), (15, 40)]);

        let mut listing = listing(&chain);
        assert_eq!(chain.mark_missing(&listing), None);
        listing.0.remove(&Name::Segment(25));
        assert!(chain.mark_missing(&listing).is_some());
        assert_eq!(spans(&chain), [(10, 12), (15, 19), (30, 40)]);
    }
}
