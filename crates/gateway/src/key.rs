//! The secret that a gateway's replicas share with the operator, and all that is derived from it.

use aws_lc_rs::{constant_time, hmac};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use etcd::gate::PasswordVerifier;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize, derive_more::Debug)]
#[debug("Key")]
pub struct Key(String);

impl Key {
    pub fn new(text: &str) -> Self {
        Self(text.to_owned())
    }

    pub(crate) fn sign(&self, parts: &[&[u8]]) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.0.as_bytes());
        let mut mac = hmac::Context::with_key(&key);
        for part in parts {
            mac.update(&(part.len() as u64).to_be_bytes());
            mac.update(part);
        }
        BASE64_URL_SAFE_NO_PAD.encode(mac.sign())
    }

    /// The password of the gateway's own user in an etcd.
    pub fn etcd_password(&self, username: &str) -> SecretString {
        self.sign(&[b"etcd", username.as_bytes()]).into()
    }

    pub fn verifier(&self, salt: &str, password: &str) -> PasswordVerifier {
        let mac = self.sign(&[b"password", salt.as_bytes(), password.as_bytes()]);
        PasswordVerifier { salt: salt.to_owned(), mac }
    }

    pub(crate) fn accepts(&self, verifier: &PasswordVerifier, password: &str) -> bool {
        is_same(&self.verifier(&verifier.salt, password).mac, &verifier.mac)
    }

    /// The part of a token that proves a login. Every replica accepts it until the password changes.
    pub(crate) fn token_signature(&self, user: &str, verifier: &PasswordVerifier) -> String {
        self.sign(&[b"token", user.as_bytes(), verifier.mac.as_bytes()])
    }
}

/// Takes the same time wherever the two differ.
pub(crate) fn is_same(a: &str, b: &str) -> bool {
    constant_time::verify_slices_are_equal(a.as_bytes(), b.as_bytes()).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verifier_needs_its_key_its_salt_and_its_password() {
        let (key, other) = (Key::new("a"), Key::new("b"));
        let verifier = key.verifier("uid", "secret");
        assert!(key.accepts(&verifier, "secret"));
        assert!(!key.accepts(&verifier, "secret ") && !other.accepts(&verifier, "secret"));
        assert_ne!(key.verifier("ui", "dsecret").mac, verifier.mac);
        let again = key.verifier("another uid", "secret");
        assert_ne!(key.token_signature("u", &again), key.token_signature("u", &verifier));
    }
}
