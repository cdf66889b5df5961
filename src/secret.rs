//! Reads credentials from Secrets. Its errors never quote a Secret's content.

use api::{ObjectKey, Problem, Reason};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use pki::{Authority, Bundle, Identity};

use crate::runtime::{Kind, Outcome, Scope};

pub const CA_CERT: &str = "ca.crt";
pub const TLS_CERT: &str = "tls.crt";
pub const TLS_KEY: &str = "tls.key";
pub const USERNAME: &str = "username";
pub const PASSWORD: &str = "password";

#[derive(Clone, Copy)]
pub struct Contents<'a>(pub &'a Secret);

impl<'a> Contents<'a> {
    /// An empty value, which templates often leave, counts as missing.
    pub fn bytes(self, key: &str) -> Option<&'a [u8]> {
        Some(self.0.data.as_ref()?.get(key)?.0.as_slice()).filter(|value| !value.is_empty())
    }

    pub fn invalid(self, fault: impl std::fmt::Display) -> Problem {
        Reason::InvalidSecret.because(format!("Secret {}: {fault}", self.0.name_any()))
    }

    /// Without the line end that `echo` and editors add.
    pub fn line(self, key: &str) -> Result<Option<&'a str>, Problem> {
        let text = self.bytes(key).map(std::str::from_utf8).transpose();
        let text = text.map_err(|_| {
            self.invalid(format!("{key} is not UTF-8 text; encode it in base64 only once"))
        })?;
        Ok(text.map(|text| text.trim_end_matches(['\r', '\n'])).filter(|text| !text.is_empty()))
    }

    pub fn trust(self) -> Result<Option<Bundle>, Problem> {
        let bundle = self.bytes(CA_CERT).map(Bundle::from_pem).transpose();
        bundle.map_err(|error| self.invalid(format!("{CA_CERT} {error}")))
    }

    /// The certificate and its key, if they are valid at `now`.
    pub fn identity(self, now: Timestamp) -> Result<Option<Identity>, Problem> {
        let entry = |key| (key, self.bytes(key));
        let pair = self.pair(entry(TLS_CERT), entry(TLS_KEY))?;
        let Some((chain, key)) = pair else { return Ok(None) };
        let valid = Identity::from_pem(chain, key)
            .and_then(|identity| identity.leaf().check_valid_at(now).map(|()| identity));
        valid.map(Some).map_err(|error| self.invalid(format!("{} {error}", error.secret_key())))
    }

    pub fn authority(self, now: Timestamp) -> Result<Authority, Problem> {
        let missing = || {
            self.invalid(format!(
                "it has neither {TLS_CERT} nor {TLS_KEY}; put the CA's certificate and key there"
            ))
        };
        let authority = Authority::new(self.identity(now)?.ok_or_else(missing)?);
        let valid =
            authority.and_then(|authority| authority.check_valid_at(now).map(|()| authority));
        valid.map_err(|error| self.invalid(format!("{} {error}", error.secret_key())))
    }

    /// Fails if only one of the two values is present.
    pub fn pair<T>(
        self,
        first: (&str, Option<T>),
        second: (&str, Option<T>),
    ) -> Result<Option<(T, T)>, Problem> {
        match (first, second) {
            ((_, Some(first)), (_, Some(second))) => Ok(Some((first, second))),
            ((_, None), (_, None)) => Ok(None),
            ((present, Some(_)), (absent, None)) | ((absent, None), (present, Some(_))) => {
                Err(self.invalid(format!("it has {present} but no {absent}; add {absent}")))
            }
        }
    }
}

impl<K: Kind> Scope<'_, K> {
    /// Reads the Secret that `field` names in the object's own namespace, and subscribes to it.
    pub async fn input_secret(
        &mut self,
        field: &str,
        name: &str,
    ) -> Outcome<Result<Secret, Problem>> {
        self.secret_at(field, &self.key.sibling(name)).await
    }

    /// Like [`Scope::input_secret`], in any namespace.
    pub async fn secret_at(
        &mut self,
        field: &str,
        key: &ObjectKey,
    ) -> Outcome<Result<Secret, Problem>> {
        let message = format!("{field}: there is no Secret {key}; create it, or correct the name");
        Ok(self.read::<Secret>(key).await?.ok_or(Reason::SecretNotFound.because(message)))
    }
}
