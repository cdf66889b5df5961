//! What only a member's metrics tell: its quota before 3.6, and how much it has while there is no quorum.

use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::connection::CALL_TIMEOUT;
use super::transport::{Tls, dial};
use super::{Connection, Endpoint, Result};

/// etcd's own default, for one that does not tell.
const DEFAULT_QUOTA: i64 = 2 << 30;
const METRICS_LIMIT: u64 = 16 << 20;

impl Connection {
    /// What may still be written before less than a tenth of the quota is left.
    pub async fn spare_bytes(&self) -> Result<i64> {
        let (report, quota) = tokio::join!(self.report(), self.quota_bytes());
        Ok(quota.unwrap_or(DEFAULT_QUOTA) / 10 * 9 - report?.used_bytes)
    }

    /// The smallest `--quota-backend-bytes` among the endpoints that serve metrics.
    pub async fn quota_bytes(&self) -> Option<i64> {
        const QUOTA: &str = "etcd_server_quota_backend_bytes";
        let (links, tls) = (self.links(), self.target.tls.as_ref());
        let readings =
            links.iter().map(|link| timeout(CALL_TIMEOUT, gauge(&link.endpoint, tls, QUOTA)));
        let quotas = futures::future::join_all(readings).await.into_iter().flatten().flatten();
        // A quota that is turned off shows as negative.
        quotas.filter(|quota| *quota != 0).map(|it| if it < 0 { i64::MAX } else { it }).min()
    }
}

/// How much a member has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub revision: i64,
    pub raft_index: i64,
}

impl Progress {
    /// Asks a member's plain metrics port, which needs no login and so no quorum.
    pub async fn ask(port: &Endpoint) -> Option<Self> {
        const PATIENCE: Duration = Duration::from_secs(1);
        let ask = |name| timeout(PATIENCE, gauge(port, None, name));
        let (revision, committed, applied) = tokio::join!(
            ask("etcd_debugging_mvcc_current_revision"),
            ask("etcd_server_proposals_committed_total"),
            ask("etcd_server_proposals_applied_total"),
        );
        // A member that has restarted without a quorum counts nothing as committed.
        let raft_index = committed.ok()??.max(applied.ok()??);
        Some(Self { revision: revision.ok()??, raft_index })
    }
}

async fn gauge(endpoint: &Endpoint, tls: Option<&Tls>, name: &str) -> Option<i64> {
    let tls = tls.map(|tls| tls.config(b"http/1.1")).transpose().ok()?;
    let mut socket = dial(endpoint, tls).await.ok()?;
    let request = format!("GET /metrics HTTP/1.0\r\nHost: {}\r\n\r\n", endpoint.authority());
    socket.write_all(request.as_bytes()).await.ok()?;
    let mut lines = BufReader::new(socket.take(METRICS_LIMIT)).lines();
    loop {
        let line = lines.next_line().await.ok()??;
        if let Some((_, value)) = line.split_once(' ').filter(|(metric, _)| *metric == name) {
            return value.parse::<f64>().ok().map(|value| value as i64);
        }
    }
}
