//! Judges a server's certificate as libpq does.
//!
//! rustls keeps to the web's rules, which refuse what the Postgres manual's own recipes make: a
//! self-signed certificate as its own root, a name in the Common Name, and X.509 version 1.

use std::{net::IpAddr, sync::Arc};

use rustls::{
    CertificateError, DigitallySignedStruct, Error, PeerMisbehaved, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime},
};
use x509_cert::{
    Certificate,
    der::{Decode, Encode, oid::db::rfc4519::COMMON_NAME},
    ext::pkix::{SubjectAltName, name::GeneralName},
};

#[derive(Debug)]
pub(crate) struct Trust {
    pub chains: Arc<WebPkiServerVerifier>,
    pub roots: Vec<CertificateDer<'static>>,
}

#[derive(Debug)]
pub(crate) struct Verifier {
    /// Without it any certificate will do, though the server must still hold its key.
    pub trust: Option<Trust>,
    pub check_name: bool,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trust) = &self.trust else {
            return Ok(ServerCertVerified::assertion());
        };
        let fields = parse(der)?.tbs_certificate;
        if fields.issuer == fields.subject && trust.roots.iter().any(|root| root == der) {
            if now.as_secs() < fields.validity.not_before.to_unix_duration().as_secs() {
                return Err(CertificateError::NotValidYet.into());
            }
            if now.as_secs() > fields.validity.not_after.to_unix_duration().as_secs() {
                return Err(CertificateError::Expired.into());
            }
        } else {
            match trust.chains.verify_server_cert(der, intermediates, host, ocsp, now) {
                Ok(verified) => return Ok(verified),
                // rustls looks at the name only once the chain has passed.
                Err(Error::InvalidCertificate(
                    CertificateError::NotValidForName
                    | CertificateError::NotValidForNameContext { .. },
                )) => {}
                Err(error) => return Err(error),
            }
        }
        if self.check_name {
            check_name(&fields, host)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(der)?;
        let key = webpki::RawPublicKeyEntity::try_from(&key)
            .map_err(|_| CertificateError::BadEncoding)?;
        let scheme = self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
        let (_, algorithms) =
            scheme.ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
        algorithms
            .iter()
            .any(|&algorithm| key.verify_signature(algorithm, message, signed.signature()).is_ok())
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature_with_raw_key(message, &public_key(der)?, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn parse(der: &CertificateDer<'_>) -> Result<Certificate, CertificateError> {
    Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)
}

pub(crate) fn public_key(
    der: &CertificateDer<'_>,
) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    let key = parse(der)?.tbs_certificate.subject_public_key_info.to_der();
    Ok(key.map_err(|_| CertificateError::BadEncoding)?.into())
}

/// The Common Name counts only when no alternative name is of the host's own type.
fn check_name(
    fields: &x509_cert::TbsCertificate,
    host: &ServerName<'_>,
) -> Result<(), CertificateError> {
    let alternatives = fields.get::<SubjectAltName>().map_err(|_| CertificateError::BadEncoding)?;
    let host_is_address = matches!(host, ServerName::IpAddress(_));
    let mut names = Vec::new();
    let mut use_common_name = true;
    for name in alternatives.iter().flat_map(|(_, names)| &names.0) {
        match name {
            GeneralName::DnsName(name) => {
                use_common_name &= host_is_address;
                names.push(name.to_string());
            }
            GeneralName::IpAddress(octets) => {
                use_common_name &= !host_is_address;
                let v4 = <[u8; 4]>::try_from(octets.as_bytes()).map(IpAddr::from);
                let v6 = <[u8; 16]>::try_from(octets.as_bytes()).map(IpAddr::from);
                names.extend(v4.or(v6).map(|address| address.to_string()));
            }
            _ => {}
        }
    }
    if use_common_name {
        let mut attributes = fields.subject.0.iter().flat_map(|part| part.0.iter());
        let common = attributes.find(|attribute| attribute.oid == COMMON_NAME);
        names.extend(common.map(|name| String::from_utf8_lossy(name.value.value()).into_owned()));
    }
    let text = host.to_str();
    let parent = text.split_once('.').map(|(_, parent)| parent).filter(|_| !host_is_address);
    let matches = |name: &String| match name.strip_prefix("*.") {
        Some(domain) => parent.is_some_and(|parent| parent.eq_ignore_ascii_case(domain)),
        None => name.eq_ignore_ascii_case(&text),
    };
    if names.iter().any(matches) {
        return Ok(());
    }
    Err(CertificateError::NotValidForNameContext {
        expected: host.to_owned(),
        presented: names.iter().map(|name| format!("{name:?}")).collect(),
    })
}
