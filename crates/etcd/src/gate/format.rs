//! A tenant's gate.
//!
//! This is a stored format. A change that an older reader would get wrong needs a new `version`.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Area, GATES};
use crate::Result;
use crate::keys::{decode, encode};

/// Lets a tenant's clients in. Each of their calls is conditional on its mod revision, so a change
/// takes effect at once, however late a replica hears of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Gate {
    pub store_id: String,
    /// The name of the EtcdCluster. A clone of its etcd has another.
    pub cluster: String,
    pub area: Area,
    pub state: GateState,
    pub credentials: Vec<Credential>,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all_fields = "camelCase")]
pub enum GateState {
    Open,
    /// Clients can read, watch and renew leases.
    Restoring,
    /// A cutover is under way, and calls wait. Any replica lifts the fence before it is this old.
    Fenced {
        max_pause_ms: u64,
    },
    /// The move is final. The tenant's history here ends at `fence`, which is a revision of etcd.
    Moved {
        fence: i64,
        same_gateway: bool,
    },
    /// The keys are a copy that no client may use yet.
    Incoming,
}

impl GateState {
    /// The share of `maxPause` after which a replica lifts a fence. The operator gives up sooner.
    const LIFT_SHARE: f64 = 0.9;

    pub fn fenced(max_pause: Duration) -> Self {
        Self::Fenced { max_pause_ms: max_pause.as_millis().try_into().unwrap_or(u64::MAX) }
    }

    /// How long a replica lets this fence stand. `None` if it is no fence.
    pub fn lifted_after(self) -> Option<Duration> {
        let Self::Fenced { max_pause_ms } = self else { return None };
        Some(Duration::from_millis(max_pause_ms).mul_f64(Self::LIFT_SHARE))
    }

    /// Whether the tenant is stored behind this gate.
    pub fn is_live(self) -> bool {
        !matches!(self, Self::Moved { .. } | Self::Incoming)
    }
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Credential {
    /// The name to log in with, or a certificate's common name.
    pub user: String,
    /// Absent for a certificate.
    pub password: Option<PasswordVerifier>,
    /// When a replaced certificate stops working.
    pub until: Option<Timestamp>,
}

/// Useless without the gateway's key, which is not in etcd.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PasswordVerifier {
    pub salt: String,
    pub mac: String,
}

/// Each counts over all replicas.
#[serde_with::skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    pub quota_bytes: Option<u64>,
    pub requests_per_second: Option<u64>,
    pub write_bytes_per_second: Option<u64>,
    pub read_bytes_per_second: Option<u64>,
    pub watches: Option<u64>,
    pub leases: Option<u64>,
}

impl Gate {
    pub fn key(role: &str) -> String {
        format!("{GATES}{role}")
    }

    /// Whether this is a sealed copy, and `source` says that the move to it is final.
    pub fn is_committed_by(&self, source: &Self) -> bool {
        let sealed_at = self.area.source().filter(|it| it.area == source.area.id);
        let GateState::Moved { fence, .. } = source.state else { return false };
        self.state == GateState::Incoming && sealed_at.is_some_and(|it| it.fence == fence)
    }

    pub fn decode(key: &[u8], value: &[u8]) -> Result<Self> {
        decode(key, value)
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        encode(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELEASED: &str = r#"{"version":1,"storeId":"s","cluster":"hub","area":{"id":"00112233aabbccdd","gateway":"main","leaseSalt":7,"timeline":"t","revisionOffset":10,"firstRevision":12},"state":"Restoring","credentials":[{"user":"a_b","password":{"salt":"u","mac":"m"}},{"user":"a_b_1","until":"2026-01-01T00:00:00Z"}],"limits":{"quotaBytes":1,"requestsPerSecond":2,"writeBytesPerSecond":3,"readBytesPerSecond":4,"watches":5,"leases":6}}"#;

    #[test]
    fn the_stored_format_stays_as_it_is() {
        let gate = Gate::decode(b"key", RELEASED.as_bytes()).unwrap();
        assert_eq!(String::from_utf8(gate.encode().unwrap()).unwrap(), RELEASED);
        assert_eq!(gate.area.data().as_str(), "_etcdetcetc/gw/00112233aabbccdd/k/");
        let escaping = RELEASED.replace("00112233aabbccdd", "meta");
        assert!(Gate::decode(b"key", escaping.as_bytes()).is_err());
    }

    #[test]
    fn only_the_fence_that_a_copy_was_sealed_at_opens_it() {
        let seal = r#"12,"seal":{"revision":3,"clientRevision":13,"source":{"cluster":"hub","area":"00112233aabbccdd","fence":9}}"#;
        let read = |text: &str| {
            let gate = Gate::decode(b"key", text.as_bytes()).unwrap();
            assert_eq!(String::from_utf8(gate.encode().unwrap()).unwrap(), text);
            gate
        };
        let copy =
            read(&RELEASED.replace("12}", &format!("{seal}}}")).replace("Restoring", "Incoming"));
        let opens =
            |state: &str| copy.is_committed_by(&read(&RELEASED.replace(r#""Restoring""#, state)));
        assert!(opens(r#"{"Moved":{"fence":9,"sameGateway":true}}"#));
        assert!(!opens(r#"{"Moved":{"fence":11,"sameGateway":true}}"#));
        assert!(!opens(r#"{"Fenced":{"maxPauseMs":5000}}"#) && !opens(r#""Open""#));
    }
}
