//! Scrapes what only a member's metrics report: its quota before 3.6, its logins, and its
//! progress while there is no quorum.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join_all;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::auth_throttle::Logins;
use super::link::CALL_TIMEOUT;
use super::transport::{Tls, dial};
use super::{Connection, Endpoint};

const METRICS_LIMIT: u64 = 16 << 20;

impl Connection {
    /// The smallest `--quota-backend-bytes` among the endpoints that serve metrics.
    pub async fn quota_bytes(&self) -> Option<i64> {
        const QUOTA: &str = "etcd_server_quota_backend_bytes";
        let (links, tls) = (self.links(), self.target.tls.as_ref());
        let readings =
            links.iter().map(|link| timeout(CALL_TIMEOUT, gauges(&link.endpoint, tls, [QUOTA])));
        let quotas = join_all(readings).await.into_iter().flatten().flatten().flatten();
        // A quota that is turned off shows as negative.
        quotas.filter(|quota| *quota != 0).map(|it| if it < 0 { i64::MAX } else { it }).min()
    }

    /// The bytes in use in the database of the first endpoint that serves metrics.
    pub async fn used_bytes(&self) -> Option<i64> {
        const USED: &str = "etcd_mvcc_db_total_size_in_use_in_bytes";
        for link in self.links().iter() {
            let reading = gauges(&link.endpoint, self.target.tls.as_ref(), [USED]);
            if let Ok(Some([bytes])) = timeout(CALL_TIMEOUT, reading).await {
                return Some(bytes);
            }
        }
        None
    }

    /// The sum over all voters. It is absent unless every voter reports its logins.
    pub(super) async fn logins(&self) -> Option<Logins> {
        if !self.reaches_every_voter.load(Ordering::Relaxed) {
            return None;
        }
        let (links, tls) = (self.links(), self.target.tls.as_ref());
        let counts = join_all(links.iter().map(|link| Logins::ask(&link.endpoint, tls))).await;
        let mut sum = Logins::default();
        for member in counts {
            sum.begun = sum.begun.saturating_add(member?.begun);
            sum.under_way = sum.under_way.saturating_add(member?.under_way);
        }
        Some(sum)
    }
}

impl Logins {
    async fn ask(endpoint: &Endpoint, tls: Option<&Tls>) -> Option<Self> {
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
        Some(Self { begun: started?, under_way: started?.checked_sub(handled)? })
    }
}

/// How much of the cluster's history a member has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub revision: i64,
    pub raft_index: i64,
}

impl Progress {
    /// Scrapes a member's plain HTTP metrics port, which needs no login and so no quorum.
    pub async fn ask(port: &Endpoint) -> Option<Self> {
        const TIMEOUT: Duration = Duration::from_secs(1);
        let names = [
            "etcd_debugging_mvcc_current_revision",
            "etcd_server_proposals_committed_total",
            "etcd_server_proposals_applied_total",
        ];
        let [revision, committed, applied] =
            timeout(TIMEOUT, gauges(port, None, names)).await.ok()??;
        // A member that has restarted without a quorum counts nothing as committed.
        Some(Self { revision, raft_index: committed.max(applied) })
    }
}

async fn gauges<const N: usize>(
    endpoint: &Endpoint,
    tls: Option<&Tls>,
    names: [&str; N],
) -> Option<[i64; N]> {
    let mut values = [None; N];
    scrape(endpoint, tls, |series, sample| {
        if let Some(index) = names.iter().position(|name| *name == series) {
            values[index] = Some(sample);
        }
        values.contains(&None)
    })
    .await?;
    Some(values.map(Option::unwrap_or_default))
}

/// Passes each sample to `take` until it returns false. Fails if the metrics end before that.
///
/// With HTTP/1.0 the reply is not chunked, so it can be read line by line and dropped early.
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

#[cfg(test)]
mod with_etcd {
    use anyhow::{Context, ensure};
    use testbed::etcd::{Clients, Version};
    use testbed::{Etcd, eventually};

    use super::*;

    #[tokio::test]
    async fn a_real_etcd_shows_a_login_while_it_lasts() -> anyhow::Result<()> {
        for version in [Version::V3_4, Version::V3_5, Version::V3_6, Version::V3_7] {
            let etcd = Etcd::builder().version(version).clients(Clients::Plain);
            let etcd = etcd.flag("--bcrypt-cost=10").start().await?;
            let endpoint = Endpoint::parse(&etcd.endpoints()[0], false).unwrap();
            let ask = async || Logins::ask(&endpoint, None).await.context("it does not tell");
            let (root, before) = (etcd.root(), ask().await?);
            let mut count = 0;
            eventually("a login to be seen under way", async || {
                count += 1;
                let (login, seen) = tokio::join!(root.connect(), async {
                    tokio::time::sleep(Duration::from_millis(count * 10)).await;
                    ask().await
                });
                login?;
                ensure!(seen?.under_way == 1, "none is");
                Ok(())
            })
            .await?;
            let expected = Logins { begun: before.begun + count.cast_signed(), under_way: 0 };
            assert_eq!(ask().await?, expected);
        }
        Ok(())
    }
}
