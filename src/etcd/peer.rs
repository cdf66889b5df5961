//! Finds out whom a peer port lets in. Peer traffic bypasses every permission.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, SignatureScheme};

use super::transport::{config_builder, finish_config, greet, provider};
use super::{Endpoint, Error, Result};
use crate::pki::Identity;

const VERSION_REQUEST: &[u8] = b"GET /version HTTP/1.0\r\n\r\n";

/// Whether the peer port at `endpoint` serves a client that presents `identity`.
pub async fn admits(endpoint: &Endpoint, identity: Option<&Identity>) -> Result<bool> {
    let config = if endpoint.tls {
        let builder =
            config_builder()?.dangerous().with_custom_certificate_verifier(Arc::new(AnyServer));
        Some(finish_config(builder, identity, b"http/1.1"))
    } else {
        None
    };
    match greet(endpoint, config, VERSION_REQUEST).await {
        Ok(answer) => Ok(&answer == b"HTTP"),
        Err(Error::CertificateRefused(_)) => Ok(false),
        Err(error) => Err(error),
    }
}

/// The peers' CA is unknown here, and nothing secret is sent to them.
#[derive(Debug)]
struct AnyServer;

type Verified<T> = std::result::Result<T, rustls::Error>;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Verified<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
