//! How large an etcd may grow. Before 3.6, only its metrics tell.

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::connection::CALL_TIMEOUT;
use super::transport::dial;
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
        let readings = self
            .target
            .endpoints
            .iter()
            .map(|endpoint| timeout(CALL_TIMEOUT, self.read_quota(endpoint)));
        let quotas = futures::future::join_all(readings).await.into_iter().flatten().flatten();
        // A quota that is turned off shows as negative.
        quotas.map(|quota| if quota < 0 { i64::MAX } else { quota }).min()
    }

    async fn read_quota(&self, endpoint: &Endpoint) -> Option<i64> {
        let tls = self.target.tls.as_ref().map(|tls| tls.config(b"http/1.1")).transpose().ok()?;
        let mut socket = dial(endpoint, tls).await.ok()?;
        let request = format!("GET /metrics HTTP/1.0\r\nHost: {}\r\n\r\n", endpoint.authority());
        socket.write_all(request.as_bytes()).await.ok()?;
        let mut lines = BufReader::new(socket.take(METRICS_LIMIT)).lines();
        loop {
            if let Some(value) =
                lines.next_line().await.ok()??.strip_prefix("etcd_server_quota_backend_bytes ")
            {
                return value
                    .parse::<f64>()
                    .ok()
                    .map(|bytes| bytes as i64)
                    .filter(|bytes| *bytes != 0);
            }
        }
    }
}
