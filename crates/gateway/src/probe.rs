//! How the operator asks a replica what it serves, and tries a tenant's credentials on it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use etcd::gate::Area;
use etcd::transport::Tls;
use etcd::{Endpoint, Login};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REPLY_BYTES: usize = 1 << 20;
/// The reply header in which a replica names the area that a call has reached.
pub(crate) const AREA_HEADER: &str = "etcdetcetc-area";

/// What a replica serves at `/status`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplicaReport {
    /// The digest of its configuration.
    pub config: String,
    pub clusters: BTreeMap<String, ClusterReport>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterReport {
    pub store_id: String,
    /// Why it cannot use this etcd.
    pub error: Option<String>,
    /// The timelines that it has seen etcd go back on.
    pub rolled_back: Vec<String>,
}

/// The addresses of one replica.
#[derive(Clone, Debug, PartialEq)]
pub struct Replica {
    pub client: SocketAddr,
    pub status: SocketAddr,
}

type Fallible<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

struct Client {
    sender: hyper::client::conn::http1::SendRequest<Full<bytes::Bytes>>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl Replica {
    pub async fn report(&self) -> Result<ReplicaReport, String> {
        within(async {
            let mut client = Client::connect(self.status, None).await?;
            Ok(client.send(http::Request::get("/status"), None).await?.1)
        })
        .await
    }

    /// Uses credentials as a client of `endpoint` would, and checks that they reach `area`.
    pub async fn try_credentials(
        &self,
        (endpoint, tls): (&Endpoint, &Tls),
        login: Option<&Login>,
        area: &Area,
    ) -> Result<(), String> {
        within(async {
            let tls = (tls.config(b"http/1.1")?, ServerName::try_from(endpoint.host().to_owned())?);
            let mut client = Client::connect(self.client, Some(tls)).await?;
            let mut read = http::Request::post("/v3/kv/range");
            if let Some(Login { username, password }) = login {
                let body = json!({"name": username, "password": password.expose_secret()});
                let log_in = http::Request::post("/v3/auth/authenticate");
                let (_, reply) = client.send::<Value>(log_in, Some(body)).await?;
                read = read.header("authorization", reply["token"].as_str().unwrap_or_default());
            }
            let body = json!({"key": "AA==", "count_only": true});
            let (headers, _) = client.send::<Value>(read, Some(body)).await?;
            let is_right = headers.get(AREA_HEADER).is_some_and(|it| *it == area.id.to_string());
            if is_right {
                Ok(())
            } else {
                Err("they lead to an older copy of the tenant's keys".into())
            }
        })
        .await
    }
}

async fn within<T>(work: impl Future<Output = Fallible<T>>) -> Result<T, String> {
    let outcome = tokio::time::timeout(TIMEOUT, work).await.map_err(|_| "it does not answer")?;
    outcome.map_err(|error| error.to_string())
}

impl Client {
    async fn connect(
        address: SocketAddr,
        tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
    ) -> Fallible<Self> {
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        let socket: Box<dyn etcd::transport::Socket> = match tls {
            Some((config, name)) => {
                Box::new(tokio_rustls::TlsConnector::from(config).connect(name, tcp).await?)
            }
            None => Box::new(tcp),
        };
        let (sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        Ok(Self { sender, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }

    async fn send<T: DeserializeOwned>(
        &mut self,
        request: http::request::Builder,
        body: Option<Value>,
    ) -> Fallible<(http::HeaderMap, T)> {
        let body = Full::from(body.map(|body| body.to_string()).unwrap_or_default());
        self.sender.ready().await?;
        let (head, body) = self
            .sender
            .send_request(request.header("host", "gateway").body(body)?)
            .await?
            .into_parts();
        let body = Limited::new(body, MAX_REPLY_BYTES).collect().await?.to_bytes();
        if !head.status.is_success() {
            let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
            return Err(reply["message"].as_str().unwrap_or(head.status.as_str()).into());
        }
        Ok((head.headers, serde_json::from_slice(&body)?))
    }
}
