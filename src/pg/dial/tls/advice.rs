//! Says in plain words why a handshake failed, where rustls gives only a code.

use std::{error::Error as _, io};

use rustls::{AlertDescription, CertificateError, Error};

/// The cause of a failed handshake and what to do about it, if `error` is one that is known.
pub(crate) fn advice(error: &tokio_postgres::Error) -> Option<&'static str> {
    match error.source()?.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref()? {
        Error::AlertReceived(AlertDescription::HandshakeFailure) => Some(
            "the server has no key, curve or cipher that pgfleet supports. Most often its \
             certificate or its ssl_ecdh_curve is on P-521 or Ed448. Give it a P-256, P-384, \
             Ed25519 or RSA key, and the default curve",
        ),
        Error::AlertReceived(AlertDescription::ProtocolVersion) => Some(
            "the server takes no TLS version from `ssl_min_protocol_version` to \
             `ssl_max_protocol_version`, and pgfleet needs TLS 1.2 or 1.3",
        ),
        Error::InvalidCertificate(error) => on_certificate(error),
        _ => None,
    }
}

fn on_certificate(error: &CertificateError) -> Option<&'static str> {
    match error {
        CertificateError::UnknownIssuer => Some(
            "no trusted authority signed the server's certificate. Set `sslrootcert` to the \
             certificate of the authority that did",
        ),
        CertificateError::UnsupportedSignatureAlgorithmContext { .. }
        | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => Some(
            "a certificate in the server's chain has a signature that pgfleet cannot check, such \
             as one made with a P-521 or Ed448 key, with SHA-1, or with ECDSA and SHA-512. Have it \
             signed with SHA-256 by an authority with a P-256, P-384 or RSA key",
        ),
        CertificateError::BadSignature => Some(
            "a signature does not verify. An RSA key of under 2048 bits has that effect: issue the \
             certificate again with a larger one",
        ),
        CertificateError::Other(other) => match other.0.downcast_ref()? {
            webpki::Error::CaUsedAsEndEntity => Some(
                "the server's certificate is marked as an authority's (CA:TRUE). Issue it again \
                 with CA:FALSE or, if it is self-signed, give it as `sslrootcert`",
            ),
            webpki::Error::UnsupportedCertVersion => Some(
                "only a certificate in X.509 version 3 can be verified. Issue the server's again \
                 with an extension, such as its subjectAltName",
            ),
            _ => None,
        },
        _ => None,
    }
}
