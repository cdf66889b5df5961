//! What clients knew of a key before a move copied it. This is a stored format. Pure.

/// A key's revisions and its version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    pub create_revision: i64,
    pub mod_revision: i64,
    pub version: i64,
}

/// A copy writes and deletes a key and its origin in one transaction. So at the seal, etcd's metadata
/// of the origin is that of the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// As clients knew the key.
    pub shown: Metadata,
    /// As etcd had it at the seal.
    pub stored: Metadata,
}

impl Metadata {
    pub fn of(kv: &etcd_client::KeyValue) -> Self {
        let (create_revision, mod_revision) = (kv.create_revision(), kv.mod_revision());
        Self { create_revision, mod_revision, version: kv.version() }
    }

    /// The value of an origin.
    pub fn encode(self) -> Vec<u8> {
        format!("{} {} {}", self.create_revision, self.mod_revision, self.version).into_bytes()
    }
}

impl Origin {
    pub fn decode(value: &[u8], stored: Metadata) -> Option<Self> {
        let mut numbers = str::from_utf8(value).ok()?.split(' ').map(str::parse);
        let mut next = || numbers.next()?.ok();
        let shown = Metadata { create_revision: next()?, mod_revision: next()?, version: next()? };
        Some(Self { shown, stored })
    }

    /// How many more versions clients count than etcd does.
    pub fn version_offset(self) -> i64 {
        self.shown.version.saturating_sub(self.stored.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_format_stays_as_it_is() {
        let origin = Origin::decode(b"7 19 4", Metadata::default()).unwrap();
        assert_eq!(origin.shown, Metadata { create_revision: 7, mod_revision: 19, version: 4 });
        assert_eq!(origin.shown.encode(), b"7 19 4");
        assert_eq!(Origin::decode(b"7 19", Metadata::default()), None);
    }
}
