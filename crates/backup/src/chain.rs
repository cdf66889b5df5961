//! The state of one chain, as its last segment gives it.

use crate::clock::Window;
use crate::format::{Base, Digest, Fault, Head, HeadState, Origin, Segment, Summary};
use crate::layout::{Folder, Name};
use crate::listing::Listing;
use crate::object::Object;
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
    /// Why its end cannot be read. It may then have had later segments.
    pub(crate) damage: Option<Error>,
    /// When the next chain of its store began. Any later mark comes from a clock that was ahead.
    pub(crate) ended: i64,
}

/// What a chain's folder holds.
pub(crate) enum Found {
    Chain(Box<Chain>),
    /// It has only a head.
    Starting(Origin),
    Expired(Origin),
    Nothing,
}

impl Chain {
    pub(crate) async fn load(store: &Store, folder: &Folder) -> Result<Found> {
        let head = match store.find::<Head>(folder, Name::Head).await? {
            Some(head) => head,
            None if Listing::read(store, folder).await?.count() == 0 => return Ok(Found::Nothing),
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
        Ok(Found::Chain(Box::new(Self::ending_with(store, folder, sequence, last).await?)))
    }

    /// The longest start of a chain that can still be read, although `damage` hides its end.
    pub(crate) async fn salvage(
        store: &Store,
        folder: &Folder,
        damage: &Error,
    ) -> Result<Option<Self>> {
        // With a wrong key every segment fails, so only a few are tried.
        const TRIES: usize = 8;
        let mut segments = Listing::read(store, folder).await?.segments;
        for _ in 0..TRIES {
            let Some(sequence) = segments.pop() else { break };
            let read = async {
                let last = store.get::<Segment>(folder, Name::Segment(sequence), None).await?;
                segments.retain(|earlier| *earlier < last.body.summary_at);
                Self::ending_with(store, folder, sequence, last).await
            };
            match read.await {
                Ok(chain) => return Ok(Some(Self { damage: Some(damage.clone()), ..chain })),
                Err(Error::Damaged(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    async fn ending_with(
        store: &Store,
        folder: &Folder,
        sequence: u64,
        last: Object<Segment>,
    ) -> Result<Self> {
        let (digest, mut last) = (last.digest, last.body);
        let summary_at = Name::Segment(last.summary_at);
        let summary = match last.summary.take() {
            Some(summary) => Some(summary),
            None => store.get::<Segment>(folder, summary_at, None).await?.body.summary,
        };
        let summary = summary
            .ok_or_else(|| Error::damaged(folder.path_of(&summary_at), "has been replaced"))?;
        Ok(Self { sequence, digest, last, ..Self::new(folder.clone(), summary) })
    }

    /// A chain that has no segment yet.
    pub(crate) fn new(folder: Folder, summary: Summary) -> Self {
        let (origin, digest, last) =
            (summary.origin.clone(), Digest::default(), Segment::default());
        Self { origin, folder, sequence: 0, digest, last, summary, damage: None, ended: i64::MAX }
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
        first..=self.last.last_mark.map_or(0, |mark| mark.until).min(self.ended)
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
                let (from, until) = (span.from.max(base.time), span.until.min(end).min(self.ended));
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
            let missing = needed.find(|name| !listing.contains(name));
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
        Ok((listing.bytes, self.mark_missing(&listing)))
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
        let cluster = ClusterName { namespace: "n".into(), name: "c".into() };
        let summary = Summary {
            began: times[0],
            bases: times.iter().map(base).collect(),
            ..Summary::default()
        };
        Chain {
            sequence: until as u64,
            digest: Digest::default(),
            last: Segment {
                time: until,
                revision: until,
                marked_since: Some(times[0]),
                last_mark: Some(Mark { from: until, until, revision: until }),
                ..Segment::default()
            },
            ..Chain::new(Folder::new(&cluster, "t", number), summary)
        }
    }

    pub fn listing(chain: &Chain) -> Listing {
        let bases = chain.bases().iter().flat_map(|it| [Name::Index(it.id), Name::Part(it.id, 0)]);
        let others = bases.chain([Name::Head]).map(|name| (name, 0)).collect();
        Listing { segments: (0..=chain.sequence).collect(), others, bytes: 0 }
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
        listing.segments.retain(|sequence| *sequence != 25);
        assert!(chain.mark_missing(&listing).is_some());
        assert_eq!(spans(&chain), [(10, 12), (15, 19), (30, 40)]);
    }
}
