//! The keys in an etcd that belong to no tenant that is stored there.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

use super::{ObjectKey, Usage};

/// The keys that no tenant of this cluster uses.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Leftovers {
    /// The keys that deleted tenants have retained.
    pub retained: Usage,
    /// The copies that migrations have left.
    pub stale: Usage,
    /// The keys of tenants that have no EtcdTenant and were not deleted, as after a rebuild of Kubernetes.
    pub orphaned: Usage,
    /// The 100 largest of all these.
    pub largest: Vec<Leftover>,
}

/// The keys that one tenant has left.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Leftover {
    /// The tenant's namespace and name.
    pub tenant: ObjectKey,
    /// Retained, Stale or Orphaned.
    pub kind: LeftoverKind,
    /// Their size.
    pub usage: Usage,
    /// The value of the annotation etcdetcetc.io/purge that deletes these very keys.
    pub token: String,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    JsonSchema,
    IntoStaticStr,
    VariantArray,
)]
pub enum LeftoverKind {
    Retained,
    Stale,
    Orphaned,
}

/// The outcome of the annotation etcdetcetc.io/purge.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Purge {
    /// The annotation's value.
    pub token: String,
    /// Why nothing was deleted. It is absent if the keys were deleted.
    pub refusal: Option<String>,
}

impl Leftovers {
    /// Whether there are more than `largest` lists.
    pub fn is_cut_short(&self) -> bool {
        let listed: i64 = self.largest.iter().map(|it| it.usage.keys).sum();
        listed < self.retained.keys + self.stale.keys + self.orphaned.keys
    }

    pub fn total(&self, kind: LeftoverKind) -> Usage {
        match kind {
            LeftoverKind::Retained => self.retained,
            LeftoverKind::Stale => self.stale,
            LeftoverKind::Orphaned => self.orphaned,
        }
    }
}

impl FromIterator<Leftover> for Leftovers {
    fn from_iter<T: IntoIterator<Item = Leftover>>(all: T) -> Self {
        let mut largest = Vec::from_iter(all);
        let [retained, stale, orphaned] =
            [LeftoverKind::Retained, LeftoverKind::Stale, LeftoverKind::Orphaned].map(|kind| {
                let sizes = largest.iter().filter(|it| it.kind == kind).map(|it| it.usage);
                sizes.fold(Usage::default(), |sum, it| Usage {
                    keys: sum.keys + it.keys,
                    bytes: sum.bytes + it.bytes,
                })
            });
        largest.sort_by_key(|it| std::cmp::Reverse(it.usage.bytes));
        largest.truncate(100);
        Self { retained, stale, orphaned, largest }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_totals_count_what_the_list_leaves_out() {
        let leftover = |bytes: i64| Leftover {
            tenant: ObjectKey::new("team", bytes.to_string()),
            kind: LeftoverKind::Stale,
            usage: Usage { keys: 1, bytes },
            token: String::new(),
        };
        let [whole, cut] = [100, 101].map(|count| Leftovers::from_iter((1..=count).map(leftover)));
        assert_eq!([whole.is_cut_short(), cut.is_cut_short()], [false, true]);
        assert_eq!((cut.stale.keys, cut.largest.last()), (101, Some(&leftover(2))));
    }
}
