//! Encrypts and decrypts with age.

use std::io::{Read, Write};
use std::sync::Arc;

use age::{pq, x25519};

use crate::format::Digest;
use crate::{Error, Result};

/// The keys of a store. The first encrypts, and any decrypts. The default has none.
#[derive(Clone, Default)]
pub struct Keys(Arc<[Key]>);

struct Key {
    identity: Box<dyn age::Identity + Send + Sync>,
    recipient: Box<dyn age::Recipient + Send + Sync>,
    /// A digest of the public key, which can itself be two kilobytes long.
    id: String,
}

impl Key {
    fn parse(line: &str) -> Option<Self> {
        let classic = line.parse().ok().map(|it: x25519::Identity| Self::new(it.to_public(), it));
        classic.or_else(|| line.parse().ok().map(|it: pq::Identity| Self::new(it.to_public(), it)))
    }

    fn new(
        recipient: impl age::Recipient + ToString + Send + Sync + 'static,
        identity: impl age::Identity + Send + Sync + 'static,
    ) -> Self {
        let digest = Digest::of(&[recipient.to_string().as_bytes()]);
        let id = digest.0[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        Self { identity: Box::new(identity), recipient: Box::new(recipient), id }
    }
}

impl PartialEq for Keys {
    fn eq(&self, other: &Self) -> bool {
        self.0.iter().map(|key| &key.id).eq(other.0.iter().map(|key| &key.id))
    }
}

impl Keys {
    /// Reads a file as `age-keygen` writes it. An error does not quote it.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let invalid = |fault: &str| {
            Error::Invalid(format!("{fault}; give the file that `age-keygen` writes"))
        };
        let text = std::str::from_utf8(file).map_err(|_| invalid("it is not UTF-8 text"))?;
        let text = text.replace("\r\n", "\n");
        let lines = text
            .split(['\n', '\r'])
            .map(|line| line.trim_start_matches('\u{feff}').trim())
            .zip(1..);
        let keys = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
        let identities = keys.map(|(line, number)| {
            Key::parse(line).ok_or_else(|| match line.starts_with("age1") {
                true => invalid(&format!("line {number} is a public key, which cannot decrypt")),
                false => invalid(&format!("line {number} is not a key like AGE-SECRET-KEY-1...")),
            })
        });
        let keys = Self(identities.collect::<Result<_>>()?);
        if keys.encrypts() { Ok(keys) } else { Err(invalid("it has no key")) }
    }

    /// Identifies the key that new objects are encrypted to.
    pub(crate) fn id(&self) -> Option<String> {
        self.0.first().map(|key| key.id.clone())
    }

    pub fn encrypts(&self) -> bool {
        !self.0.is_empty()
    }

    pub(crate) fn encrypt(&self, plain: Vec<u8>) -> Result<Vec<u8>> {
        let Some(key) = self.0.first() else { return Ok(plain) };
        let encrypt = || {
            let encryptor = age::Encryptor::with_recipients([&*key.recipient as _].into_iter())?;
            let mut writer = encryptor.wrap_output(Vec::with_capacity(plain.len()))?;
            writer.write_all(&plain)?;
            Ok(writer.finish()?)
        };
        encrypt()
            .map_err(|error: age::EncryptError| Error::Invalid(format!("cannot encrypt: {error}")))
    }

    /// The error completes a sentence about the object.
    pub(crate) fn decrypt(&self, sealed: &[u8]) -> std::result::Result<Vec<u8>, &'static str> {
        if !self.encrypts() {
            return Err("is encrypted, and no age identity is given");
        }
        let identities = self.0.iter().map(|key| &*key.identity as &dyn age::Identity);
        let reader = age::Decryptor::new_buffered(sealed).and_then(|it| it.decrypt(identities));
        let mut reader = reader.map_err(|error| match error {
            age::DecryptError::NoMatchingKeys => "is encrypted with another key than those given",
            _ => "cannot be decrypted",
        })?;
        let mut plain = Vec::with_capacity(sealed.len());
        reader.read_to_end(&mut plain).map_err(|_| "cannot be decrypted")?;
        Ok(plain)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use age::secrecy::ExposeSecret;

    use super::*;

    #[expect(deprecated, reason = "it is what `age-keygen` makes by default")]
    pub fn new_identity() -> String {
        x25519::Identity::generate().to_string().expose_secret().to_owned()
    }

    #[test]
    fn a_key_file_reads_the_same_however_it_was_saved() {
        let key = new_identity();
        let clean = Keys::parse(key.as_bytes()).unwrap();
        for saved in [
            "# created: now\n# public key: age1x\nKEY\n",
            "# a\rKEY\r",
            "\u{feff}# a\r\n\r\n KEY \r\n",
        ] {
            assert!(Keys::parse(saved.replace("KEY", &key).as_bytes()).unwrap() == clean);
        }
    }

    #[test]
    fn a_bad_key_file_is_explained_and_not_quoted() {
        let key = new_identity();
        let public = key.parse::<x25519::Identity>().unwrap().to_public().to_string();
        for (file, cause) in [("# nothing", "no key"), (&public, "public"), (&key[..70], "line 1")]
        {
            let message = Keys::parse(file.as_bytes()).err().unwrap().to_string();
            assert!(message.contains(cause) && !message.contains(&key[20..40]), "{message}");
        }
    }

    #[test]
    fn the_first_key_encrypts_and_any_decrypts() {
        let (old, new) =
            (new_identity(), pq::Identity::generate().to_string().expose_secret().to_owned());
        let keys = |text: &str| Keys::parse(text.as_bytes()).unwrap();
        let both = keys(&format!("{new}\n{old}"));
        assert_eq!(both.decrypt(&keys(&old).encrypt(b"a".into()).unwrap()).unwrap(), b"a");
        let sealed = both.encrypt(b"b".into()).unwrap();
        assert_eq!(keys(&new).decrypt(&sealed).unwrap(), b"b");
        assert!(keys(&old).decrypt(&sealed).unwrap_err().contains("another key"));
    }
}
