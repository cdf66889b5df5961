//! What only a member's metrics tell: its quota before 3.6, its logins, and how much it has while there is no quorum.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join_all;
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
        let quotas = join_all(readings).await.into_iter().flatten().flatten();
        // A quota that is turned off shows as negative.
        quotas.filter(|quota| *quota != 0).map(|it| if it < 0 { i64::MAX } else { it }).min()
    }

    /// True only if every voter says so.
    pub(super) async fn is_nobody_logging_in(&self) -> bool {
        if !self.reaches_every_voter.load(Ordering::Relaxed) {
            return false;
        }
        let (links, tls) = (self.links(), self.target.tls.as_ref());
        let counts = join_all(links.iter().map(|link| logins_under_way(&link.endpoint, tls))).await;
        counts.iter().all(|count| *count == Some(0))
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
    let mut value = None;
    scrape(endpoint, tls, |series, sample| {
        value = Some(sample).filter(|_| series == name);
        value.is_none()
    })
    .await?;
    value
}

async fn logins_under_way(endpoint: &Endpoint, tls: Option<&Tls>) -> Option<i64> {
    let (mut started, mut handled) = (None, 0_i64);
    scrape(endpoint, tls, |series, sample| {
        match series.split_once('{').filter(|(_, labels)| labels.contains("\"Authenticate\"")) {
            Some(("grpc_server_handled_total", _)) => handled = handled.saturating_add(sample),
            Some(("grpc_server_started_total", _)) => started = Some(sample),
            _ => {}
        }
        // The series come sorted by name.
        started.is_none()
    })
    .await?;
    started?.checked_sub(handled)
}

/// Gives each sample to `take`, and succeeds once that wants no more.
async fn scrape(
    endpoint: &Endpoint,
    tls: Option<&Tls>,
    mut take: impl FnMut(&str, i64) -> bool,
) -> Option<()> {
    let tls = tls.map(|tls| tls.config(b"http/1.1")).transpose().ok()?;
    let mut socket = dial(endpoint, tls).await.ok()?;
    let request = format!("GET /metrics HTTP/1.0\r\nHost: {}\r\n\r\n", endpoint.authority());
    socket.write_all(request.as_bytes()).await.ok()?;
    let mut lines = BufReader::new(socket.take(METRICS_LIMIT)).lines();
    loop {
        let line = lines.next_line().await.ok()??;
        if let Some((series, value)) = line.rsplit_once(' ')
            && let Ok(value) = value.parse::<f64>()
            && !take(series, value as i64)
        {
            return Some(());
        }
    }
}
