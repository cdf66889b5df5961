//! Where a store is, and how to reach it.

use std::path::{Component, Path as FilePath, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{Certificate, ClientOptions, ObjectStore, RetryConfig};
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Enough for the largest usual object, 8 MiB, at 300 KiB a second.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// The callers retry for as long as it takes, and report the failure meanwhile.
const RETRIES: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    S3 { bucket: String, path: Path },
    Folder(PathBuf),
}

#[derive(Clone)]
pub enum Credentials {
    Keys {
        id: String,
        secret: SecretString,
        token: Option<SecretString>,
    },
    /// The process's own cloud identity. Only this may lead to a call to a metadata address.
    Ambient,
}

#[derive(Clone, PartialEq)]
pub struct S3Options {
    /// Absent for AWS.
    pub endpoint: Option<String>,
    pub region: String,
    pub credentials: Credentials,
    /// The CAs to trust in place of the system's, in PEM.
    pub ca: Option<Vec<u8>>,
}

impl PartialEq for Credentials {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

impl Credentials {
    fn parts(&self) -> Vec<&str> {
        let Self::Keys { id, secret, token } = self else { return Vec::new() };
        let secrets = [secret].into_iter().chain(token).map(ExposeSecret::expose_secret);
        [id.as_str()].into_iter().chain(secrets).collect()
    }

    /// Whether they can go into a request's headers.
    pub fn is_well_formed(&self) -> bool {
        self.parts().iter().all(|part| part.bytes().all(|byte| matches!(byte, b' '..=b'~')))
    }
}

impl Location {
    /// An error does not repeat `text`, which may hold a password.
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |fault: &str| {
            Error::Invalid(format!("{fault}; write it like s3://bucket/path or file:///path"))
        };
        let (scheme, rest) =
            text.trim().split_once("://").ok_or_else(|| invalid("it is no URL"))?;
        if scheme.eq_ignore_ascii_case("file") {
            let url = Url::parse(text).ok().filter(|it| it.query().or(it.fragment()).is_none());
            let path = url.and_then(|url| url.to_file_path().ok());
            let path = path.filter(|it| it.components().all(|part| part != Component::ParentDir));
            return path.map(Self::Folder).ok_or_else(|| invalid("it is not an absolute path"));
        } else if !scheme.eq_ignore_ascii_case("s3") {
            return Err(invalid("its scheme is not known, and a server's address is the endpoint"));
        }
        let (bucket, path) = rest.split_once('/').unwrap_or((rest, ""));
        if !is_plain_name(bucket) || bucket.starts_with('.') {
            return Err(invalid("it does not begin with the name of a bucket"));
        }
        let parts: Vec<&str> = path.split('/').filter(|part| !part.is_empty()).collect();
        let path = Path::parse(parts.join("/")).map_err(|_| invalid("its path is not valid"))?;
        Ok(Self::S3 { bucket: bucket.to_owned(), path })
    }
}

fn is_plain_name(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it))
}

pub(super) fn open_folder(path: &FilePath) -> Result<Arc<dyn ObjectStore>> {
    let unreachable = || Error::Unreachable(format!("there is no folder {}", path.display()));
    let folder = LocalFileSystem::new_with_prefix(path).map_err(|_| unreachable())?;
    Ok(Arc::new(folder.with_fsync(true).with_automatic_cleanup(true)))
}

pub(super) fn open_bucket(
    bucket: &str,
    path: &Path,
    options: &S3Options,
) -> Result<Arc<dyn ObjectStore>> {
    let S3Options { endpoint, region, credentials, ca } = options;
    let invalid = |fault: &str| Error::Invalid(fault.to_owned());
    if !is_plain_name(region) {
        return Err(invalid("the region is not a name like us-east-1"));
    } else if !credentials.is_well_formed() {
        return Err(invalid("the credentials are not one line of ASCII text each"));
    }
    let mut builder = match credentials {
        Credentials::Ambient => AmazonS3Builder::from_env(),
        Credentials::Keys { id, secret, token } => {
            let builder = AmazonS3Builder::new().with_access_key_id(id);
            let builder = builder.with_secret_access_key(secret.expose_secret());
            token.iter().fold(builder, |builder, token| builder.with_token(token.expose_secret()))
        }
    };
    let mut client =
        ClientOptions::new().with_connect_timeout(CONNECT_TIMEOUT).with_timeout(REQUEST_TIMEOUT);
    if let Some(endpoint) = endpoint {
        let url = parse_endpoint(endpoint)?;
        let is_plain = url.scheme() == "http";
        client = client.with_allow_http(is_plain);
        // Loading the system's CAs is slow, and fails where there are none.
        client =
            client.with_no_system_certificates(is_plain && *credentials != Credentials::Ambient);
        builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, url);
    }
    if let Some(pem) = ca {
        let certificates = Certificate::from_pem_bundle(pem).ok().filter(|all| !all.is_empty());
        let certificates = certificates.ok_or_else(|| invalid("the CA is no PEM certificate"))?;
        client = certificates.into_iter().fold(client, ClientOptions::with_root_certificate);
        client = client.with_no_system_certificates(*credentials != Credentials::Ambient);
    }
    let retry =
        RetryConfig { max_retries: RETRIES, retry_timeout: REQUEST_TIMEOUT, ..Default::default() };
    let builder = builder.with_bucket_name(bucket).with_region(region).with_retry(retry);
    // Some S3 servers lack the bulk call, or refuse its checksum.
    let built = builder.with_disable_bulk_delete(true).with_client_options(client).build();
    let bucket = built.map_err(|error| super::explain("set up the S3 client", &error))?;
    Ok(Arc::new(PrefixStore::new(bucket, path.clone())))
}

/// An address without a scheme uses https.
fn parse_endpoint(text: &str) -> Result<Url> {
    let text = text.trim();
    let full = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    let is_usable = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().or(url.query()).or(url.fragment()).is_none()
            && url.domain().is_none_or(is_plain_name)
            && url
                .path_segments()
                .into_iter()
                .flatten()
                .all(|it| it.is_empty() || is_plain_name(it))
    };
    Url::parse(&full).ok().filter(is_usable).ok_or_else(|| {
        Error::Invalid(
            "the endpoint is not a URL like https://s3.example.com, without a login".into(),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_means_the_same_however_it_is_typed() {
        let clean = Location::parse("s3://vault/etcd/prod").unwrap();
        for typed in [" s3://vault/etcd/prod/\n", "S3://vault//etcd/prod"] {
            assert_eq!(Location::parse(typed).unwrap(), clean);
        }
        let folder = Location::Folder("/my backups/b".into());
        for typed in ["file:///my%20backups/b", "file:///my backups/a/../b/"] {
            assert_eq!(Location::parse(typed).unwrap(), folder);
        }
        assert_eq!(parse_endpoint("s3.example.com:9000").unwrap().scheme(), "https");
    }

    #[test]
    fn a_bad_url_is_refused_and_not_quoted() {
        let urls =
            ["vault", "s3://", "s3://id:hunter2@vault", "s3://v/../x", "https://v", "file://v/x"];
        for url in urls.into_iter().chain(["file:///a/..%2f..%2fetc", "s3://.."]) {
            assert!(!Location::parse(url).unwrap_err().to_string().contains("hunter2"), "{url}");
        }
        for endpoint in ["https://id:hunter2@host", "ftp://host", "", "https://a b", "http://a{b"] {
            assert!(!parse_endpoint(endpoint).unwrap_err().to_string().contains("hunter2"));
        }
    }
}
