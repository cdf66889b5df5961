//! The names, labels and annotations that the operator derives or reads.

use sha2::{Digest, Sha256};

pub const OPERATOR: &str = "etcdetcetc";
pub const FINALIZER: &str = "etcdetcetc.io/cleanup";

pub const ROTATE: &str = "etcdetcetc.io/rotate";
pub const BACKUP: &str = "etcdetcetc.io/backup";
pub const PAUSED: &str = "etcdetcetc.io/paused";
pub const ABANDON: &str = "etcdetcetc.io/abandon";
pub const ACCEPT_STORE: &str = "etcdetcetc.io/accept-store";
pub const ACCEPT_DATA_LOSS: &str = "etcdetcetc.io/accept-data-loss";
pub const RECOVER_FROM: &str = "etcdetcetc.io/recover-from";
pub const PURGE: &str = "etcdetcetc.io/purge";
pub const PLACED_ON: &str = "etcdetcetc.io/placed-on";

pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
pub const CLUSTER_LABEL: &str = "etcdetcetc.io/cluster";
pub const DRAIN_LABEL: &str = "etcdetcetc.io/drain";
pub const GATEWAY_LABEL: &str = "etcdetcetc.io/gateway";
pub const MEMBER_LABEL: &str = "etcdetcetc.io/member";
pub const VOTER_LABEL: &str = "etcdetcetc.io/voter";
pub const STALE_LABEL: &str = "etcdetcetc.io/stale";
pub const TENANT_LABEL: &str = "etcdetcetc.io/tenant";

pub const OBJECT_NAME_LIMIT: usize = 253;
pub const LABEL_LIMIT: usize = 63;
const HASH_DIGITS: usize = 16;

/// The SHA-256 of `bytes`, in hex.
pub fn hex_digest(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// A short digest of `value` as JSON.
pub fn fingerprint(value: &impl serde::Serialize) -> String {
    hex_digest(&serde_json::to_vec(value).unwrap_or_default())[..HASH_DIGITS].to_owned()
}

/// `name` followed by `suffix`. If that would exceed `limit`, a hash replaces the end of `name`.
pub fn derived(name: &str, suffix: &str, limit: usize) -> String {
    if name.len() + suffix.len() <= limit {
        format!("{name}{suffix}")
    } else {
        hashed(name, suffix, limit)
    }
}

/// As much of `name` as fits, then a hash of all of it, then `suffix`.
pub fn hashed(name: &str, suffix: &str, limit: usize) -> String {
    let head_length = limit.saturating_sub(suffix.len() + HASH_DIGITS + 1);
    let head: String = name.chars().take(head_length).collect();
    let hash = hex_digest(name.as_bytes());
    let head = head.trim_end_matches(['.', '-']);
    format!("{head}-{}{suffix}", &hash[..HASH_DIGITS])
}

/// `name`, shortened to fit in a label value.
pub fn label_value(name: &str) -> String {
    derived(name, "", LABEL_LIMIT)
}

pub fn is_dns_label(text: &str) -> bool {
    text.len() <= LABEL_LIMIT && is_dns_segment(text)
}

pub fn is_object_name(text: &str) -> bool {
    text.len() <= OBJECT_NAME_LIMIT && text.split('.').all(is_dns_segment)
}

fn is_dns_segment(text: &str) -> bool {
    let allowed = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-';
    !text.is_empty() && text.bytes().all(allowed) && !text.starts_with('-') && !text.ends_with('-')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn short_names_stay_readable() {
        assert_eq!(derived("app", "-etcd", OBJECT_NAME_LIMIT), "app-etcd");
    }

    proptest! {
        #[test]
        fn long_names_stay_legal_and_distinct(stem in "(a[ab-]{0,2}b\\.){50}a", x in "[a-z]", y in "[a-z]") {
            let (first, second) = (format!("{stem}{x}"), format!("{stem}{y}"));
            for limit in [LABEL_LIMIT, OBJECT_NAME_LIMIT] {
                let name = derived(&first, "-etcd", limit);
                prop_assert!(name.len() <= limit && is_object_name(&name), "{name}");
                prop_assert_eq!(name == derived(&second, "-etcd", limit), x == y);
            }
        }
    }
}
