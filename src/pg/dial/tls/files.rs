//! Finds the certificate files, and makes a rustls configuration from them.

use std::{
    fmt::Display,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, RootCertStore, SupportedProtocolVersion,
    client::WebPkiServerVerifier,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
    version::{TLS12, TLS13},
};

use super::verify::{Trust, Verifier, public_key};
use crate::pg::conninfo::params::ConnParams;
use crate::pg::conninfo::settings::SslMode;
use crate::pg::conninfo::{ConnStringError, refuse};

enum Roots {
    Unchecked,
    System(Vec<CertificateDer<'static>>),
    File(PathBuf),
}

/// Which files are in use is settled once, so that one that vanishes cannot weaken the checks.
pub(crate) struct Files {
    roots: Roots,
    revoked: Option<PathBuf>,
    /// The client's certificate and key.
    identity: Option<(PathBuf, PathBuf)>,
    check_name: bool,
    sni: bool,
    versions: Vec<&'static SupportedProtocolVersion>,
}

impl Files {
    pub fn find(params: &ConnParams, mode: SslMode) -> Result<Self, ConnStringError> {
        let existing = |key, default| {
            let path = path(params, key, default).filter(|_| mode != SslMode::Disable)?;
            // Only a file that is surely absent is skipped: one that cannot be read is an error.
            let given = params.get(key).is_some();
            let exists = path.try_exists().unwrap_or(given);
            if given && !exists {
                tracing::warn!(?path, "the `{key}` file does not exist");
            }
            exists.then_some(path)
        };
        // Skipping a file that was named to verify the server would drop that protection.
        let verifying = |key, default| match params.get(key) {
            _ if matches!(mode, SslMode::Disable | SslMode::NoVerify) => Ok(None),
            Some(path) => match fs::metadata(path) {
                Ok(_) => Ok(Some(path.into())),
                Err(error) => Err(unusable(key, path.as_ref(), error)),
            },
            None => Ok(existing(key, default)),
        };
        let roots = match params.get("sslrootcert") {
            Some("system") => system_roots()?,
            _ => match verifying("sslrootcert", "root.crt")? {
                Some(path) => Roots::File(path),
                None if mode == SslMode::VerifyFull => system_roots()?,
                None if mode == SslMode::VerifyCa => refuse!(
                    "sslmode=verify-ca needs the authority's certificate, \
                     in `sslrootcert` or in ~/.postgresql/root.crt"
                ),
                None => Roots::Unchecked,
            },
        };

        let send = params.choice("sslcertmode", &[("allow", true), ("disable", false)])?;
        let identity = match existing("sslcert", "postgresql.crt").filter(|_| send != Some(false)) {
            None => None,
            Some(certificate) => match existing("sslkey", "postgresql.key") {
                Some(key) => Some((certificate, key)),
                None => refuse!(
                    "the client certificate {certificate:?} has no key file: set `sslkey`, \
                     or give it as `sslrootcert` if it is the server's authority"
                ),
            },
        };

        let minors = [("TLSv1", 0), ("TLSv1.1", 1), ("TLSv1.2", 2), ("TLSv1.3", 3)];
        let minor = |key| if params.is_empty(key) { Ok(None) } else { params.choice(key, &minors) };
        let min = minor("ssl_min_protocol_version")?.unwrap_or(2);
        let max = minor("ssl_max_protocol_version")?.unwrap_or(3);
        let versions: Vec<_> = [(2, &TLS12), (3, &TLS13)]
            .into_iter()
            .filter_map(|(minor, version)| (min..=max).contains(&minor).then_some(version))
            .collect();
        if versions.is_empty() {
            let why = "the range must include TLSv1.2 or TLSv1.3";
            return Err(params.invalid("ssl_max_protocol_version", why));
        }
        Ok(Self {
            roots,
            revoked: verifying("sslcrl", "root.crl")?,
            identity,
            check_name: mode == SslMode::VerifyFull,
            // In libpq an empty value turns it off.
            sni: params.flag("sslsni")?.unwrap_or(!params.is_empty("sslsni")),
            versions,
        })
    }

    pub fn load(&self) -> Result<ClientConfig, ConnStringError> {
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but is light to build"
        )]
        let provider = Arc::new(ring::default_provider());
        let verifier = Verifier {
            trust: self.trust(&provider)?,
            check_name: self.check_name,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&self.versions)
            .map_err(|error| ConnStringError(error.to_string()))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.identity {
            None => builder.with_no_client_auth(),
            Some((certificate, key)) => {
                let identity = SingleCertAndKey::from(identity(certificate, key, &provider)?);
                builder.with_client_cert_resolver(Arc::new(identity))
            }
        };
        config.enable_sni = self.sni;
        // Servers insist on it with sslnegotiation=direct.
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(config)
    }

    fn trust(&self, provider: &Arc<CryptoProvider>) -> Result<Option<Trust>, ConnStringError> {
        let roots = match &self.roots {
            Roots::Unchecked => return Ok(None),
            Roots::System(roots) => roots.clone(),
            Roots::File(path) => read_all("sslrootcert", path)?,
        };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        if store.is_empty() {
            refuse!("`sslrootcert` holds no valid certificate");
        }
        let revoked = self.revoked.as_deref().map(|path| read_all("sslcrl", path)).transpose()?;
        match WebPkiServerVerifier::builder_with_provider(store.into(), provider.clone())
            .with_crls(revoked.unwrap_or_default())
            .enforce_revocation_expiration()
            .build()
        {
            Ok(chains) => Ok(Some(Trust { chains, roots })),
            Err(error) => refuse!("cannot use `sslcrl`: {error}"),
        }
    }
}

fn path(params: &ConnParams, key: &str, default: &str) -> Option<PathBuf> {
    let given = params.get(key).map(PathBuf::from);
    given.or_else(|| params.user_file(&format!(".postgresql/{default}"), default))
}

fn system_roots() -> Result<Roots, ConnStringError> {
    let found = rustls_native_certs::load_native_certs();
    if found.certs.is_empty() {
        let cause = found.errors.first().map(|error| format!(" ({error})")).unwrap_or_default();
        refuse!("the system has no root certificates{cause}; install them or set `sslrootcert`");
    }
    Ok(Roots::System(found.certs))
}

fn unusable(key: &str, path: &Path, why: impl Display) -> ConnStringError {
    ConnStringError(format!("cannot use the `{key}` file {path:?}: {why}"))
}

/// The PEM parser's errors quote lines of the file, which may hold a key, so they are not shown.
fn read_all<T: PemObject>(key: &str, path: &Path) -> Result<Vec<T>, ConnStringError> {
    let bytes = fs::read(path).map_err(|error| unusable(key, path, error))?;
    match T::pem_slice_iter(&bytes).collect::<Result<Vec<_>, _>>() {
        Ok(items) if !items.is_empty() => Ok(items),
        _ => Err(unusable(key, path, "it is not a PEM file of that kind")),
    }
}

/// rustls's own check that the two match cannot read X.509 version 1, which Postgres accepts.
fn identity(
    certificate: &Path,
    key: &Path,
    provider: &CryptoProvider,
) -> Result<CertifiedKey, ConnStringError> {
    let chain: Vec<CertificateDer> = read_all("sslcert", certificate)?;
    let bytes = fs::read(key).map_err(|error| unusable("sslkey", key, error))?;
    if String::from_utf8_lossy(&bytes).contains("ENCRYPTED") {
        let why = "encrypted keys (`sslpassword`) are not supported; decrypt it with openssl pkey";
        return Err(unusable("sslkey", key, why));
    }
    let signer = PrivateKeyDer::from_pem_slice(&bytes)
        .or_else(|_| PrivateKeyDer::try_from(bytes))
        .map_err(|_| unusable("sslkey", key, "it holds no private key"))?;
    let signer = provider.key_provider.load_private_key(signer);
    let signer = signer.map_err(|error| unusable("sslkey", key, error))?;
    let public = public_key(&chain[0]).map_err(|error| unusable("sslcert", certificate, error))?;
    if signer.public_key().is_some_and(|own| own != public) {
        return Err(unusable("sslkey", key, "it does not match `sslcert`"));
    }
    Ok(CertifiedKey::new(chain, signer))
}
