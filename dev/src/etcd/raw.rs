//! A client that sends bytes as they are, as gRPC or as JSON, and reads only when it is asked to.

use anyhow::{Context, Result, bail};
use h2::{RecvStream, SendStream, client};
use http::{HeaderMap, Request, Uri};
use hyper::body::Bytes;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use super::{Access, JsonClient};
use crate::{tls, wait::PATIENCE};

/// One HTTP/2 connection to a server with TLS.
#[derive(Clone)]
pub struct RawClient {
    sender: client::SendRequest<Bytes>,
    endpoint: String,
    pub token: Option<String>,
}

/// A gRPC status that is not OK.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub code: i64,
    pub message: String,
}

pub struct RawStream {
    sender: SendStream<Bytes>,
    response: Option<client::ResponseFuture>,
    body: Option<RecvStream>,
    buffer: Vec<u8>,
    is_json: bool,
    /// The HTTP status, once there is a reply.
    pub status: u16,
}

impl RawClient {
    /// Connects to the first endpoint, and logs in if `access` has a password.
    pub async fn connect(access: &Access) -> Result<Self> {
        let endpoint = access.open_endpoint().await?.to_owned();
        let address = endpoint.parse::<Uri>()?.authority().context("no host")?.to_string();
        let ca = access.ca.as_deref().context("this client speaks only TLS")?;
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let socket = tls::connect(socket, ca, access.identity.as_ref(), "h2").await?;
        let (sender, connection) = client::Builder::new()
            .initial_connection_window_size(1 << 30)
            .handshake(socket)
            .await?;
        tokio::spawn(connection);
        let token = match access.login {
            Some(_) => JsonClient::login(access).await?.token,
            None => None,
        };
        Ok(Self { sender, endpoint, token })
    }

    /// A path under `/v3/` is JSON, and any other is gRPC.
    pub async fn open(&self, path: &str) -> Result<RawStream> {
        let is_json = path.starts_with("/v3/");
        let mut request = Request::post(format!("{}{path}", self.endpoint));
        if !is_json {
            request = request.header("content-type", "application/grpc").header("te", "trailers");
        }
        if let Some(token) = &self.token {
            request = request.header(if is_json { "authorization" } else { "token" }, token);
        }
        let (response, sender) =
            self.sender.clone().ready().await?.send_request(request.body(())?, false)?;
        Ok(RawStream {
            sender,
            response: Some(response),
            body: None,
            buffer: Vec::new(),
            is_json,
            status: 0,
        })
    }

    pub async fn call(&self, path: &str, message: &[u8]) -> Result<Result<Vec<u8>, Refusal>> {
        let mut stream = self.open(path).await?;
        stream.send(message);
        stream.finish();
        stream.next().await
    }
}

impl RawStream {
    /// If the server has ended the stream, the next reply says so.
    pub fn send(&mut self, message: &[u8]) {
        let prefix = if self.is_json {
            vec![]
        } else {
            [&[0][..], &(message.len() as u32).to_be_bytes()].concat()
        };
        self.send_unframed([&prefix, message].concat());
    }

    pub fn send_unframed(&mut self, bytes: Vec<u8>) {
        let _ = self.sender.send_data(bytes.into(), false);
    }

    pub fn finish(&mut self) {
        let _ = self.sender.send_data(Bytes::new(), true);
    }

    /// The next message. A stream that has ended well gives the code 0.
    pub async fn next(&mut self) -> Result<Result<Vec<u8>, Refusal>> {
        tokio::time::timeout(PATIENCE, self.read()).await.context("there is no reply")?
    }

    async fn read(&mut self) -> Result<Result<Vec<u8>, Refusal>> {
        if let Some(response) = &mut self.response {
            let (head, body) = response.await?.into_parts();
            (self.response, self.body, self.status) = (None, Some(body), head.status.as_u16());
            if let Some(refusal) = refusal_in(&head.headers) {
                return Ok(Err(refusal));
            }
        }
        loop {
            if let Some(message) = self.take()? {
                return Ok(message);
            }
            let body = self.body.as_mut().context("there is no body")?;
            let Some(chunk) = body.data().await.transpose()? else {
                let ended = Refusal { code: 0, message: String::new() };
                return Ok(Err(body
                    .trailers()
                    .await?
                    .as_ref()
                    .and_then(refusal_in)
                    .unwrap_or(ended)));
            };
            body.flow_control().release_capacity(chunk.len())?;
            self.buffer.extend(chunk);
        }
    }

    fn take(&mut self) -> Result<Option<Result<Vec<u8>, Refusal>>> {
        if !self.is_json {
            let length = self
                .buffer
                .first_chunk()
                .map(|[_, a, b, c, d]| 5 + u32::from_be_bytes([*a, *b, *c, *d]) as usize);
            let length = length.filter(|length| *length <= self.buffer.len());
            return Ok(length.map(|length| Ok(self.buffer.drain(..length).skip(5).collect())));
        }
        if !self.buffer.trim_ascii_end().ends_with(b"}") {
            return Ok(None);
        }
        let mut values = serde_json::Deserializer::from_slice(&self.buffer).into_iter::<Value>();
        let value = match values.next() {
            Some(Ok(value)) => value,
            Some(Err(error)) if !error.is_eof() => {
                bail!("{error}: {}", String::from_utf8_lossy(&self.buffer))
            }
            _ => return Ok(None),
        };
        let length = values.byte_offset();
        self.buffer.drain(..length);
        let error = if value["error"].is_object() { &value["error"] } else { &value };
        Ok(Some(match error["code"].as_i64() {
            Some(code) => Err(Refusal {
                code,
                message: error["message"].as_str().unwrap_or_default().to_owned(),
            }),
            None => Ok(json!(value.get("result").unwrap_or(&value)).to_string().into()),
        }))
    }
}

fn refusal_in(headers: &HeaderMap) -> Option<Refusal> {
    let status = tonic::Status::from_header_map(headers)?;
    Some(Refusal { code: status.code() as i64, message: status.message().to_owned() })
}
