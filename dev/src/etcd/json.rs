//! A client of etcd's JSON gateway, the way in of Patroni and APISIX.

use anyhow::{Context, Result, ensure};
use http::{Request, Uri, header};
use http_body_util::{BodyExt, Full};
use hyper::{body::Bytes, client::conn::http1};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use super::{Access, Login};
use crate::{tls, wait::PATIENCE};

/// A logged-in client of the gateway of an etcd with TLS.
pub struct JsonClient {
    access: Access,
    pub(super) token: Option<String>,
}

impl JsonClient {
    pub async fn login(access: &Access) -> Result<Self> {
        let Login { username, password } =
            access.login.as_ref().context("the gateway needs a password")?;
        let mut gateway = Self { access: access.clone(), token: None };
        let reply = gateway
            .post("auth/authenticate", json!({"name": username, "password": password}))
            .await?;
        gateway.token = Some(reply["token"].as_str().context("no token")?.to_owned());
        Ok(gateway)
    }

    /// Makes a call such as `kv/put`. Keys and values are base64, as `k8s_openapi::ByteString` writes them.
    pub async fn post(&self, call: &str, body: Value) -> Result<Value> {
        let endpoint: Uri = self.access.open_endpoint().await?.parse()?;
        let address = endpoint.authority().context("no host")?.as_str();
        let mut request = Request::post(format!("/v3/{call}")).header(header::HOST, address);
        if let Some(token) = &self.token {
            request = request.header(header::AUTHORIZATION, token);
        }
        let request = request.body(Full::new(Bytes::from(body.to_string())))?;

        let ca = self.access.ca.as_deref().context("this client speaks only TLS")?;
        let exchange = async {
            let stream = TcpStream::connect(address).await?;
            let stream =
                tls::connect(stream, ca, self.access.identity.as_ref(), "http/1.1").await?;
            let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            let (head, body) = sender.send_request(request).await?.into_parts();
            let body = body.collect().await?.to_bytes();
            ensure!(
                head.status.is_success(),
                "{call}: {}: {}",
                head.status,
                String::from_utf8_lossy(&body)
            );
            Ok(serde_json::from_slice(&body)?)
        };
        tokio::time::timeout(PATIENCE, exchange).await?
    }
}
