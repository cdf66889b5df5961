//! The changes that etcd has sent, and that are not stored yet. Pure.

use crate::format::{Entry, Fingerprint};
use crate::{Chain, Error, Result};

/// A segment is written at this size, however short the time since the last.
pub const SEGMENT_BYTES: usize = 8 << 20;

pub struct Buffer {
    /// Whole revisions only.
    changes: Vec<Entry>,
    pub bytes: usize,
    /// The last revision that it has taken in, and that revision's changes.
    pub revision: i64,
    pub fingerprint: Option<Fingerprint>,
    /// The weight of the heaviest change that it has ever taken in.
    pub heaviest: usize,
    /// The same for the keys of a base that was taken since it began.
    pub heaviest_in_base: Option<usize>,
    /// Set once no more changes will come.
    pub is_closed: bool,
}

impl Buffer {
    pub fn after(chain: &Chain) -> Self {
        let (revision, fingerprint) = (chain.last.revision, chain.last.fingerprint);
        Self {
            changes: Vec::new(),
            bytes: 0,
            revision,
            fingerprint,
            heaviest: 0,
            heaviest_in_base: None,
            is_closed: false,
        }
    }

    /// Takes in whole revisions. They have to follow the last one without a gap.
    pub fn add(&mut self, changes: Vec<Entry>) -> Result<()> {
        let revisions = changes.chunk_by(|a, b| a.mod_revision == b.mod_revision);
        let mut last = None;
        for (own, expected) in revisions.zip(self.revision + 1..) {
            if own.iter().any(|change| change.mod_revision != expected) {
                return Err(Error::Gap(format!("etcd did not send the revision {expected}")));
            }
            last = Some((expected, own));
        }
        if let Some((revision, own)) = last {
            (self.revision, self.fingerprint) = (revision, Fingerprint::of(own));
        }
        self.bytes += changes.iter().map(Entry::weight).sum::<usize>();
        self.heaviest = changes.iter().map(Entry::weight).fold(self.heaviest, usize::max);
        self.changes.extend(changes);
        Ok(())
    }

    pub fn take(&mut self) -> Vec<Entry> {
        self.bytes = 0;
        std::mem::take(&mut self.changes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chain::tests::chain;

    #[test]
    fn a_skipped_or_repeated_revision_is_a_gap_and_changes_nothing() {
        let changes = |revisions: &[i64]| {
            Vec::from_iter(
                revisions.iter().map(|it| Entry { mod_revision: *it, ..Entry::default() }),
            )
        };
        let mut buffer = Buffer::after(&chain(1, &[1], 10));
        buffer.add(changes(&[11, 11, 12])).unwrap();
        for wrong in [&[14][..], &[12], &[13, 15]] {
            assert!(matches!(buffer.add(changes(wrong)), Err(Error::Gap(_))));
        }
        assert_eq!((buffer.revision, buffer.take().len()), (12, 3));
    }
}
