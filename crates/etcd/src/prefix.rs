//! Key prefixes and key ranges.

use serde::{Deserialize, Serialize};

/// A key prefix. It always ends in a slash, so it is never empty and `/a/` never covers `/ab/`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(try_from = "String")]
pub struct Prefix(String);

impl Prefix {
    /// `root` with a trailing slash, which is added unless it is there.
    pub fn folder(root: &str) -> Self {
        Self(format!("{}/", root.strip_suffix('/').unwrap_or(root)))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The prefix without its trailing slash.
    pub fn root(&self) -> &str {
        self.0.strip_suffix('/').unwrap_or(&self.0)
    }

    pub fn start(&self) -> Vec<u8> {
        self.0.clone().into_bytes()
    }

    /// The first key past the prefix: `0` is the byte after `/`.
    pub fn end(&self) -> Vec<u8> {
        format!("{}0", self.root()).into_bytes()
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        key.starts_with(self.0.as_bytes())
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.starts_with(&other.0) || other.0.starts_with(&self.0)
    }

    /// Whether it overlaps an etcd range. An empty `end` means one key, and a zero byte means no end.
    pub fn overlaps_range(&self, start: &[u8], end: &[u8]) -> bool {
        match end {
            [] => self.contains(start),
            [0] => start < self.end().as_slice(),
            _ => start < self.end().as_slice() && self.0.as_bytes() < end,
        }
    }
}

/// The keys from `start` up to, but not including, `end`. As in etcd, a zero byte means no end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyRange {
    pub start: Vec<u8>,
    pub end: Vec<u8>,
}

impl KeyRange {
    pub fn all() -> Self {
        Self { start: vec![0], end: vec![0] }
    }

    pub fn single(key: &[u8]) -> Self {
        Self { start: key.to_vec(), end: [key, &[0]].concat() }
    }

    /// The keys that begin with `text`. No byte of UTF-8 is 0xff, so the last one can be raised.
    pub fn under(text: &str) -> Self {
        let Some((last, rest)) = text.as_bytes().split_last() else { return Self::all() };
        Self { start: text.into(), end: [rest, &[last + 1]].concat() }
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        *self.start <= *key && self.ends_after(key)
    }

    pub fn ends_after(&self, key: &[u8]) -> bool {
        is_before(key, &self.end)
    }
}

impl From<&Prefix> for KeyRange {
    fn from(prefix: &Prefix) -> Self {
        Self::under(prefix.as_str())
    }
}

pub(super) fn is_before(key: &[u8], end: &[u8]) -> bool {
    end == [0] || key < end
}

impl TryFrom<String> for Prefix {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.ends_with('/').then_some(Self(text)).ok_or("a prefix ends in a slash")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_range_holds_exactly_the_prefixed_keys(root in "[./0a]{0,2}", key in "[./0a]{0,4}", other in "[./0a]{0,2}") {
            let (prefix, other) = (Prefix::folder(&root), Prefix::folder(&other));
            let in_range = (prefix.start()..prefix.end()).contains(&key.clone().into_bytes());
            prop_assert_eq!(in_range, prefix.contains(key.as_bytes()));
            prop_assert_eq!(prefix.overlaps(&other), prefix.overlaps_range(&other.start(), &other.end()));
        }
    }
}
