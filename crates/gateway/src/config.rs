//! The file that the operator writes for a gateway's replicas.

use std::collections::BTreeMap;

use etcd::transport::Tls;
use etcd::{Endpoint, Login, Target};
use pki::{Bundle, Identity};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};

use crate::Key;

/// One file holds everything, so that a replica never sees half of a change.
pub const CONFIG_FILE: &str = "config.json";
const VERSION: u32 = 1;

/// No message quotes the file, which holds private keys.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("it is not a gateway's configuration, at line {0} and column {1}")]
    Malformed(usize, usize),
    #[error("it has format version {0}; upgrade the gateway")]
    Version(u32),
    #[error("a certificate or a key in it {0}")]
    Pki(#[from] pki::Error),
    #[error("an endpoint in it {0}")]
    Endpoint(&'static str),
    #[error("its certificates cannot be used: {0}")]
    Tls(String),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Config {
    version: u32,
    /// The name of the EtcdGateway.
    pub name: String,
    pub key: Key,
    pub server: Pem,
    /// The CA of tenants' certificates.
    pub client_ca: String,
    /// By the name of the EtcdCluster.
    pub clusters: BTreeMap<String, ClusterConfig>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Pem {
    pub cert: String,
    pub key: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterConfig {
    pub store_id: String,
    /// The etcd release that clients are told.
    pub version: String,
    pub endpoints: Vec<String>,
    pub ca: Option<String>,
    pub identity: Option<Pem>,
    pub username: String,
    pub password: String,
}

impl Config {
    pub fn new(name: String, key: Key, server: Pem, client_ca: String) -> Self {
        Self { version: VERSION, name, key, server, client_ca, clusters: BTreeMap::new() }
    }

    pub fn parse(text: &[u8]) -> Result<Self, ConfigError> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let malformed = |it: serde_json::Error| ConfigError::Malformed(it.line(), it.column());
        match serde_json::from_slice::<Header>(text).map_err(malformed)?.version {
            VERSION => serde_json::from_slice(text).map_err(malformed),
            other => Err(ConfigError::Version(other)),
        }
    }

    /// Lets the operator tell whether a replica has this very configuration.
    pub fn digest(&self) -> String {
        self.key.sign(&[b"config", &serde_json::to_vec(self).unwrap_or_default()])
    }
}

impl Pem {
    pub fn of(identity: &Identity) -> Self {
        let key = String::from_utf8_lossy(identity.key_pem()).into_owned();
        Self { cert: identity.chain().to_pem(), key }
    }

    pub fn identity(&self) -> Result<Identity, pki::Error> {
        Identity::from_pem(self.cert.as_bytes(), self.key.as_bytes())
    }
}

impl ClusterConfig {
    /// Takes the endpoints and the TLS settings of `target`, and never its login.
    pub fn new(store_id: String, version: String, target: &Target, login: &Login) -> Self {
        let tls = target.tls.as_ref();
        Self {
            store_id,
            version,
            endpoints: target.endpoints.iter().map(ToString::to_string).collect(),
            ca: tls.map(|tls| tls.trust.to_pem()),
            identity: tls.and_then(|tls| tls.identity.as_ref()).map(Pem::of),
            username: login.username.clone(),
            password: login.password.expose_secret().to_owned(),
        }
    }

    pub(crate) fn target(&self) -> Result<Target, ConfigError> {
        let endpoints = self.endpoints.iter().map(|it| Endpoint::parse(it, self.ca.is_some()));
        let endpoints: Vec<_> =
            endpoints.collect::<Result<_, _>>().map_err(ConfigError::Endpoint)?;
        if endpoints.is_empty() {
            return Err(ConfigError::Endpoint("is missing"));
        }
        let identity = self.identity.as_ref().map(Pem::identity).transpose()?;
        let trust = self.ca.as_ref().map(|ca| Bundle::from_pem(ca.as_bytes())).transpose()?;
        let login =
            Login { username: self.username.clone(), password: self.password.clone().into() };
        Ok(Target {
            endpoints,
            tls: trust.map(|trust| Tls { trust, identity }),
            login: Some(login),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_released_format_is_read_and_no_error_quotes_it() {
        let text = r#"{"version":1,"name":"main","key":"hunter2","server":{"cert":"c","key":"k"},"clientCa":"a","clusters":{"hub":{"storeId":"s","version":"3.6.18","endpoints":["http://a:1"],"ca":null,"identity":null,"username":"u","password":"p"}}}"#;
        let config = Config::parse(text.as_bytes()).unwrap();
        assert_eq!(serde_json::to_string(&config).unwrap(), text);
        assert!(config.clusters["hub"].target().is_ok());
        let fault = |text: String| Config::parse(text.as_bytes()).err().unwrap().to_string();
        assert!(fault(text.replace(":1,", ":2,")).contains("upgrade"));
        assert!(!fault(text.replace(":1,", ":\"hunter2\",")).contains("hunter2"));
    }
}
