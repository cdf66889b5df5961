//! Whether a certificate is fit for its job, found out before any server depends on it.

use jiff::Timestamp;
use rustls::pki_types::ServerName;
use rustls::server::ParsedCertificate;

use super::{Bundle, Certificate, Error, Identity};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Server,
    Client,
}

impl Identity {
    pub fn check_purpose(&self, purpose: Purpose) -> Result<(), Error> {
        let is_allowed = self.leaf().inspect(|leaf| {
            leaf.extended_key_usage().is_ok_and(|usage| {
                usage.is_none_or(|usage| match purpose {
                    Purpose::Server => usage.value.server_auth,
                    Purpose::Client => usage.value.client_auth,
                })
            })
        });
        match purpose {
            _ if is_allowed => Ok(()),
            Purpose::Server => Err(Error::MissingUsage("serverAuth")),
            Purpose::Client => Err(Error::MissingUsage("clientAuth")),
        }
    }

    /// `name` may start with a wildcard, which only a wildcard covers.
    pub fn check_name(&self, name: &str) -> Result<(), Error> {
        let example = ServerName::try_from(name.replacen('*', "any-member", 1));
        let leaf = ParsedCertificate::try_from(self.leaf().der());
        let both = leaf.ok().zip(example.ok());
        both.and_then(|(leaf, example)| rustls::client::verify_server_name(&leaf, &example).ok())
            .ok_or_else(|| Error::MissingName(name.to_owned()))
    }

    /// Whether its chain leads to a CA in `trust`, with every link valid at `now`.
    pub fn check_chain(&self, trust: &Bundle, now: Timestamp) -> Result<(), Error> {
        let mut link = self.leaf();
        for _ in self.chain().iter() {
            link.check_valid_at(now)?;
            let signs = |ca: &&Certificate| ca.may_sign() && link.is_signed_by(ca);
            let anchors: Vec<_> = trust.iter().filter(signs).collect();
            if !anchors.is_empty() {
                let is_valid = anchors.iter().any(|ca| ca.check_valid_at(now).is_ok());
                return if is_valid { Ok(()) } else { Err(Error::ExpiredAuthority) };
            }
            link = self.chain().iter().skip(1).find(signs).ok_or(Error::Untrusted)?;
        }
        Err(Error::Untrusted)
    }
}

impl Certificate {
    /// When the last third of its life begins.
    pub fn last_third(&self) -> Timestamp {
        self.not_after - self.not_after.duration_since(self.not_before) / 3
    }

    pub(super) fn may_sign(&self) -> bool {
        self.inspect(|ca| {
            let usage = ca.key_usage().ok().flatten();
            ca.is_ca() && usage.is_none_or(|usage| usage.value.key_cert_sign())
        })
    }

    fn public_key(&self) -> Vec<u8> {
        self.inspect(|parsed| parsed.public_key().raw.to_vec())
    }
}

impl Bundle {
    /// Whether a server that trusts these CAs could take `other`, or what it signs.
    pub fn vouches_for(&self, other: &Certificate) -> bool {
        self.iter().any(|ca| ca.public_key() == other.public_key() || other.is_signed_by(ca))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::pki::{Authority, Request};

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn names_what_a_certificate_lacks() {
        let now = Timestamp::now();
        let [ca, other] =
            ["one", "other"].map(|name| Authority::generate(name, HOUR, now).unwrap());
        let request = Request { common_name: None, hosts: vec!["*.a.b".into()], lifetime: HOUR };
        let server = ca.issue(&request, now).unwrap();
        let client = ca.issue(&Request::client(None, HOUR), now).unwrap();

        assert_eq!(server.check_name("*.a.b"), Ok(()));
        assert_eq!(server.check_name("a.b"), Err(Error::MissingName("a.b".into())));
        assert_eq!(server.check_purpose(Purpose::Server), Ok(()));
        assert_eq!(client.check_purpose(Purpose::Server), Err(Error::MissingUsage("serverAuth")));
        assert_eq!(server.check_chain(&other.anchor().union(&ca.anchor()), now), Ok(()));
        assert_eq!(server.check_chain(&other.anchor(), now), Err(Error::Untrusted));
        assert!(ca.anchor().vouches_for(client.leaf()));
        assert!(!other.anchor().vouches_for(client.leaf()));
    }
}
