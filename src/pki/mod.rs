//! Issuing and checking certificates. Pure: the caller says what time it is.

mod authority;
mod certificate;
mod checks;
mod identity;

pub use authority::{Authority, Request, generate_key};
pub use certificate::{Bundle, Certificate};
pub use checks::Purpose;
pub use identity::Identity;

use jiff::Timestamp;
use rand::distr::{Alphanumeric, SampleString};
use secrecy::SecretString;

/// Each message reads on from the name of what was checked, and quotes none of its content.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("is larger than {} KiB; leave out certificates that etcd does not need", PEM_LIMIT / 1024)]
    TooLarge,
    #[error(
        "holds no readable PEM certificate; it should start with -----BEGIN CERTIFICATE----- and be base64-encoded only once"
    )]
    NoCertificate,
    #[error("holds a damaged PEM certificate; copy it again")]
    DamagedCertificate,
    #[error("holds no readable PEM private key; give an unencrypted key in PKCS#1, SEC1 or PKCS#8")]
    NoKey,
    #[error(
        "is of an unsupported kind; use RSA of 2048 to 4096 bits, ECDSA P-256 or P-384, or Ed25519"
    )]
    UnsupportedKey,
    #[error(
        "does not match the first certificate in tls.crt; give the key that the certificate was issued for"
    )]
    KeyMismatch,
    #[error("expired at {0}; renew it")]
    Expired(Timestamp),
    #[error("is not valid before {0}; check the clocks, or wait")]
    NotYetValid(Timestamp),
    #[error("is not a CA certificate; it needs CA:TRUE and, with key usages, keyCertSign")]
    NotAuthority,
    #[error("lacks the extended key usage {0}; reissue it with that")]
    MissingUsage(&'static str),
    #[error("is not valid for the name {0}; reissue it with that DNS name")]
    MissingName(String),
    #[error(
        "does not lead to a CA in ca.crt; put its CA there, and any intermediates after it in tls.crt"
    )]
    Untrusted,
    #[error("comes from a CA that has expired, or is not valid yet; renew the CA")]
    ExpiredAuthority,
    #[error("cannot sign certificates: {0}")]
    CannotSign(String),
}

impl Error {
    /// The key of a `kubernetes.io/tls` Secret that is at fault.
    pub fn secret_key(&self) -> &'static str {
        match self {
            Self::NoKey | Self::UnsupportedKey | Self::KeyMismatch => "tls.key",
            _ => "tls.crt",
        }
    }
}

/// Every tenant gets two copies of the server's CA bundle.
const PEM_LIMIT: usize = 256 * 1024;

/// 190 random bits, in letters and digits.
pub fn generate_password() -> SecretString {
    Alphanumeric.sample_string(&mut rand::rng(), 32).into()
}
