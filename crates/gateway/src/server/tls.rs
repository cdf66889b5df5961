//! TLS toward clients. A certificate is optional, since a password needs none.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::{RootCertStore, ServerConfig};

use crate::{Config, ConfigError};

pub fn config(config: &Config) -> Result<Arc<ServerConfig>, ConfigError> {
    let unusable = |error: &dyn std::error::Error| ConfigError::Tls(error.to_string());
    let (provider, mut roots) = (Arc::new(etcd::transport::provider()), RootCertStore::empty());
    roots.add_parsable_certificates(
        CertificateDer::pem_slice_iter(config.client_ca.as_bytes()).flatten(),
    );
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&provider));
    let verifier = verifier.allow_unauthenticated().build().map_err(|it| unusable(&it))?;
    let identity = SingleCertAndKey::from(config.server.identity()?.for_handshake());
    let mut tls = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|it| unusable(&it))?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(identity));
    tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    // A client that resumed would not show the certificate that it has been given since.
    (tls.session_storage, tls.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
    Ok(Arc::new(tls))
}
