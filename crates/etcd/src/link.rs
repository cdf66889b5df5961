//! A gRPC channel to one endpoint, and the auth token that is used on it.

use std::sync::Arc;
use std::time::Duration;

use etcd_client::{Client, ConnectOptions, WatchOptions, WatchResponse, WatchStream};
use http::HeaderValue;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::transport::Channel;
use tower::ServiceExt;
use tower::util::BoxCloneSyncService;

use super::transport::{self, Tls};
use super::{Endpoint, Error, Result};

pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const AUTH_CHANGE_PAUSE: Duration = Duration::from_millis(5);

type ClientResult<T> = std::result::Result<T, etcd_client::Error>;

/// The future that a call of `etcd_client` returns.
pub(super) trait Rpc<T>: Future<Output = ClientResult<T>> {}
impl<T, F: Future<Output = ClientResult<T>>> Rpc<T> for F {}

#[derive(Clone, Debug)]
pub struct Login {
    pub username: String,
    pub password: SecretString,
}

impl PartialEq for Login {
    fn eq(&self, other: &Self) -> bool {
        self.username == other.username
            && self.password.expose_secret() == other.password.expose_secret()
    }
}

/// An auth token from a login. It works on every member.
#[derive(Clone, Debug, PartialEq)]
pub struct Token(HeaderValue);

impl Token {
    /// Any change to users or roles invalidates a JWT. It has two dots, where a simple token has one.
    pub(super) fn is_jwt(&self) -> bool {
        self.0.as_bytes().iter().filter(|byte| **byte == b'.').count() > 1
    }
}

struct Session {
    client: Client,
    token: Option<Token>,
}

pub struct Link {
    pub endpoint: Endpoint,
    channel: Channel,
    login: Option<Login>,
    session: parking_lot::Mutex<Option<Arc<Session>>>,
    logging_in: Mutex<()>,
}

impl Link {
    pub fn new(endpoint: &Endpoint, tls: Option<&Tls>, login: Option<&Login>) -> Result<Self> {
        Ok(Self {
            endpoint: endpoint.clone(),
            channel: transport::channel(endpoint, tls)?,
            login: login.cloned(),
            session: parking_lot::Mutex::new(None),
            logging_in: Mutex::new(()),
        })
    }

    pub(super) async fn call<T, F: Rpc<T>>(
        &self,
        limit: Duration,
        call: impl Fn(Client) -> F,
    ) -> Result<T> {
        self.in_session(limit, |session| call(session.client.clone())).await
    }

    /// Runs `call`, and logs in as needed. It repeats the call only if etcd rejected it unapplied.
    async fn in_session<T, F: Rpc<T>>(
        &self,
        limit: Duration,
        call: impl Fn(&Session) -> F,
    ) -> Result<T> {
        let deadline = Instant::now() + limit;
        loop {
            let session = self.session(deadline).await?;
            // Boxed, since a client is large and would swell every future that awaits this one.
            let error = match timeout_at(deadline, Box::pin(call(&session))).await {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) => Error::from(error),
                Err(_) => Error::TimedOut,
            };
            let is_jwt = session.token.as_ref().is_some_and(Token::is_jwt);
            match error {
                Error::AuthChanged if !is_jwt => sleep(AUTH_CHANGE_PAUSE).await,
                Error::AuthChanged | Error::TokenExpired if session.token.is_some() => {
                    self.end(&session)
                }
                // Auth was off at the login.
                Error::NoUser if self.login.is_some() && session.token.is_none() => {
                    self.end(&session)
                }
                // Drop the token. A wiped etcd blocks forever on a token that is ahead of its raft index.
                Error::Unreachable(_) | Error::TimedOut => {
                    self.end(&session);
                    return Err(error);
                }
                _ => return Err(error),
            }
            if Instant::now() >= deadline {
                return Err(error);
            }
        }
    }

    async fn session(&self, deadline: Instant) -> Result<Arc<Session>> {
        let current = || self.session.lock().clone();
        if let Some(session) = current() {
            return Ok(session);
        }
        let begin = async {
            let _one_at_a_time = self.logging_in.lock().await;
            if let Some(session) = current() {
                return Ok(session);
            }
            let token = match &self.login {
                Some(login) => match self.log_in(login).await {
                    Err(Error::AuthDisabled) => None,
                    other => Some(other?),
                },
                None => None,
            };
            let session = Arc::new(Session { client: self.client(token.as_ref()).await?, token });
            *self.session.lock() = Some(Arc::clone(&session));
            Ok(session)
        };
        timeout_at(deadline, Box::pin(begin)).await?
    }

    fn end(&self, session: &Arc<Session>) {
        self.session.lock().take_if(|current| Arc::ptr_eq(current, session));
    }

    /// The caller must set a deadline.
    pub(super) async fn log_in(&self, login: &Login) -> Result<Token> {
        let mut auth = self.client(None).await?.auth_client();
        let reply = auth
            .authenticate(login.username.clone(), login.password.expose_secret().to_owned())
            .await?;
        let mut value = HeaderValue::from_str(reply.token())
            .map_err(|_| Error::Refused("etcd sent an unusable token".to_owned()))?;
        value.set_sensitive(true);
        Ok(Token(value))
    }

    /// A client on this channel that authenticates with `token`, or else with the TLS certificate.
    pub(super) async fn client(&self, token: Option<&Token>) -> Result<Client> {
        let options = ConnectOptions::new().with_require_leader(true);
        Ok(Box::pin(Client::from_channel(self.service(token), Some(options))).await?)
    }

    fn service(&self, token: Option<&Token>) -> etcd_client::Channel {
        let token = token.cloned();
        let add_token = move |mut request: http::Request<tonic::body::Body>| {
            if let Some(Token(value)) = &token {
                request.headers_mut().insert("token", value.clone());
            }
            request
        };
        let service = self.channel.clone().map_request(add_token).map_err(Into::into);
        etcd_client::Channel::Custom(BoxCloneSyncService::new(service))
    }

    /// Whether authentication is enabled. etcd-client lacks this call, and so does etcd 3.4.
    pub(super) async fn auth_status(&self) -> Result<bool> {
        #[derive(Clone, PartialEq, prost::Message)]
        struct Reply {
            #[prost(bool, tag = "2")]
            enabled: bool,
        }
        self.in_session(CALL_TIMEOUT, |session| {
            let mut grpc = tonic::client::Grpc::new(self.service(session.token.as_ref()));
            async move {
                grpc.ready().await.map_err(tonic::Status::from_error)?;
                let path = http::uri::PathAndQuery::from_static("/etcdserverpb.Auth/AuthStatus");
                let codec = tonic_prost::ProstCodec::<(), Reply>::default();
                let reply = grpc.unary(tonic::Request::new(()), path, codec).await?;
                Ok(reply.into_inner().enabled)
            }
        })
        .await
    }
}

/// Opens a watch stream, and returns it with etcd's confirmation of its first watcher.
pub(super) async fn open_watch(
    etcd: Client,
    key: Vec<u8>,
    options: WatchOptions,
    max_message_bytes: usize,
) -> ClientResult<(WatchStream, WatchResponse)> {
    let mut client = etcd.watch_client().max_decoding_message_size(max_message_bytes);
    let mut stream = client.watch(key, Some(options)).await?;
    let refusal = match stream.message().await? {
        Some(created) if !created.canceled() => return Ok((stream, created)),
        refusal => refusal,
    };
    // As a gRPC status, an expired token is recognised by `Link::call`, which logs in again.
    let reason = refusal.as_ref().map_or("the watch ended", WatchResponse::cancel_reason);
    Err(tonic::Status::unavailable(reason).into())
}
