//! The objects in a chain's folder that a backup has written.

use std::collections::HashMap;

use futures::TryStreamExt;

use crate::layout::{Folder, Name};
use crate::{Result, Store};

#[derive(Default)]
pub(crate) struct Listing {
    /// Sorted. A long retention keeps millions, so they are only numbers.
    pub segments: Vec<u64>,
    /// Every other object, with when the store says that it was written.
    pub others: HashMap<Name, i64>,
    pub bytes: u64,
}

impl Listing {
    pub async fn read(store: &Store, folder: &Folder) -> Result<Self> {
        let (mut objects, mut listing) = (store.list(&folder.path()), Self::default());
        while let Some(object) = objects.try_next().await? {
            match folder.name_of(&object.location) {
                None => continue,
                Some(Name::Segment(sequence)) => listing.segments.push(sequence),
                Some(name) => drop(listing.others.insert(name, object.last_modified.timestamp())),
            }
            listing.bytes += object.size;
        }
        listing.segments.sort_unstable();
        Ok(listing)
    }

    pub fn count(&self) -> usize {
        self.segments.len() + self.others.len()
    }

    pub fn contains(&self, name: &Name) -> bool {
        match name {
            Name::Segment(sequence) => self.segments.binary_search(sequence).is_ok(),
            other => self.others.contains_key(other),
        }
    }
}
