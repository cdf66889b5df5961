//! The operator's probes and metrics, as a kubelet and Prometheus fetch them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{Operator, eventually};

/// The status and the body.
pub async fn http_get(address: &str, path: &str) -> Result<(u16, String)> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes()).await?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await?;
    let (head, body) = reply.split_once("\r\n\r\n").context("the reply has no body")?;
    Ok((head.split(' ').nth(1).context("the reply has no status")?.parse()?, body.to_owned()))
}

/// Where an operator serves its probes and metrics.
pub struct Listener(pub String);

/// Values by series, such as `tenants{reason="Ready"}`, without the common prefix.
pub type Metrics = BTreeMap<String, f64>;

impl Listener {
    /// Reads the address from a log in text.
    pub async fn of(operator: &Operator) -> Result<Self> {
        Self::logged_after(operator, 0).await
    }

    /// Skips the first `offset` bytes of the log, which earlier processes wrote.
    pub(crate) async fn logged_after(operator: &Operator, offset: usize) -> Result<Self> {
        let logged = async || {
            let log = operator.log().split_off(offset);
            let (_, rest) = log.rsplit_once("Listening address=").context("it has not said")?;
            Ok(Self(rest.split_once('\n').context("it is still writing")?.0.to_owned()))
        };
        operator.process.wait_until("its address", logged).await
    }

    pub async fn wait_status(&self, path: &str, expected: u16) -> Result<()> {
        eventually(&format!("{path} to answer {expected}"), async || {
            let (status, body) = http_get(&self.0, path).await?;
            ensure!(status == expected, "it answers {status}: {body}");
            Ok(())
        })
        .await
    }

    pub async fn metrics(&self) -> Result<Metrics> {
        let (_, text) = http_get(&self.0, "/metrics").await?;
        let sample = |line: &str| {
            let unprefixed = line.strip_prefix("etcdetcetc_").and_then(|it| it.rsplit_once(' '));
            let (series, value) = unprefixed.with_context(|| format!("a stray line: {line}"))?;
            Ok((series.to_owned(), value.parse()?))
        };
        text.lines().filter(|line| !line.starts_with('#')).map(sample).collect()
    }

    /// Waits until a series has a value that `is_right`, and returns it.
    pub async fn wait_metric(&self, series: &str, is_right: impl Fn(f64) -> bool) -> Result<f64> {
        eventually(series, async || {
            let metrics = self.metrics().await?;
            let value = metrics.get(series).copied().filter(|value| is_right(*value));
            value.with_context(|| format!("{metrics:#?}"))
        })
        .await
    }
}
