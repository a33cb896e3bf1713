//! TLS, with libpq's meanings for its settings, and libpq's files in `~/.postgresql`.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use onceward_core::{Error, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, OtherError, SignatureScheme};
use webpki::{CertRevocationList, OwnedCertRevocationList};

use super::Address;
use super::certificate::{Parsed, Trust};

/// Checks as much of a certificate as it was asked to.
#[derive(Debug)]
struct Verifier {
    trust: Option<Trust>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

/// Why the server's certificate was not accepted.
#[derive(Debug)]
pub(super) struct Distrust(String);

fn unusable(setting: &str, why: impl Display) -> Error {
    Error::Invalid(format!("the PostgreSQL store's {setting} cannot be used: {why}"))
}

/// The file that `setting` names, or else libpq's usual one if that exists.
fn file(address: &Address, setting: &str, usual: &str) -> Option<PathBuf> {
    let usual = || Some(std::env::home_dir()?.join(".postgresql").join(usual)).filter(|file| file.exists());
    address.setting(setting).map(PathBuf::from).or_else(usual)
}

fn read<T: PemObject>(setting: &str, file: &Path, what: &str) -> Result<Vec<T>> {
    let found: Result<Vec<_>, _> = T::pem_file_iter(file).and_then(Iterator::collect);
    match found.map_err(|why| unusable(setting, format_args!("{}: {why}", file.display())))? {
        none if none.is_empty() => Err(unusable(setting, format_args!("{} holds no {what}", file.display()))),
        found => Ok(found),
    }
}

pub(super) fn settings(address: &Address) -> Result<ClientConfig> {
    let (mode, provider) = (address.setting("sslmode"), Arc::new(aws_lc_rs::default_provider()));
    let is_used = address.config.get_ssl_mode() != tokio_postgres::config::SslMode::Disable;
    let named = file(address, "sslrootcert", "root.crt");
    let own_roots = named.as_deref().filter(|file| *file != Path::new("system"));
    let trusted = match own_roots {
        _ if !is_used => None,
        Some(file) => Some(read("sslrootcert", file, "certificate")?),
        None if matches!(mode, Some("verify-ca" | "verify-full")) => {
            Some(rustls_native_certs::load_native_certs().certs)
        }
        None => None,
    };
    let trust = trusted.map(|trusted| {
        let certificates = trusted.iter().filter_map(|der| Parsed::new(der).ok()).collect();
        revocations(address).map(|revocations| Trust { certificates, revocations })
    });
    // Anybody can get a certificate from the system's authorities, so with those only the name means anything.
    let checks_name = mode == Some("verify-full") || own_roots.is_none();
    let algorithms = provider.signature_verification_algorithms;
    let verifier = Verifier { trust: trust.transpose()?, checks_name, algorithms };

    let is = |setting, version: &str| address.setting(setting).is_some_and(|it| it.eq_ignore_ascii_case(version));
    let versions = [
        (!is("ssl_max_protocol_version", "TLSv1.2")).then_some(&TLS13),
        (!is("ssl_min_protocol_version", "TLSv1.3")).then_some(&TLS12),
    ];
    let builder = ClientConfig::builder_with_provider(Arc::clone(&provider))
        .with_protocol_versions(&versions.into_iter().flatten().collect::<Vec<_>>())
        .map_err(|_| unusable("ssl_min_protocol_version", "it is above ssl_max_protocol_version"))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let may_present = is_used && address.setting("sslcertmode") != Some("disable");
    let mut config = match file(address, "sslcert", "postgresql.crt").filter(|_| may_present) {
        Some(file) => builder.with_client_cert_resolver(Arc::new(identity(address, &file, &provider)?)),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    config.enable_sni = address.setting("sslsni") != Some("0");
    Ok(config)
}

/// The lists of revoked certificates. In a folder, they have the names that `openssl rehash` gives, as `1a2b3c4d.r0`.
fn revocations(address: &Address) -> Result<Vec<CertRevocationList<'static>>> {
    let mut files = Vec::new();
    if let Some(folder) = address.setting("sslcrldir") {
        let is_list = |file: &PathBuf| {
            let number = file.extension().and_then(|it| it.to_str()?.strip_prefix('r'));
            number.is_some_and(|number| number.parse::<u32>().is_ok())
        };
        let all = std::fs::read_dir(folder).map_err(|why| unusable("sslcrldir", format_args!("{folder}: {why}")))?;
        files.extend(all.flatten().map(|entry| entry.path()).filter(is_list));
        if files.is_empty() {
            return Err(unusable("sslcrldir", format_args!("{folder} has no lists; run `openssl rehash` on it")));
        }
        files.extend(address.setting("sslcrl").map(PathBuf::from));
    } else {
        files.extend(file(address, "sslcrl", "root.crl"));
    }
    let mut lists = Vec::new();
    for file in files {
        for der in read::<CertificateRevocationListDer<'_>>("sslcrl", &file, "list of revoked certificates")? {
            let list = OwnedCertRevocationList::from_der(&der).map_err(|why| {
                unusable(
                    "sslcrl",
                    format_args!("{} must be a list of version 2, with a number ({why})", file.display()),
                )
            });
            lists.push(list?.into());
        }
    }
    Ok(lists)
}

/// Our own certificate and key. rustls's own check that the two belong together cannot read X.509 version 1.
fn identity(address: &Address, certificate: &Path, provider: &CryptoProvider) -> Result<SingleCertAndKey> {
    let chain: Vec<CertificateDer<'static>> = read("sslcert", certificate, "certificate")?;
    let named = address.setting("sslkey").map(PathBuf::from);
    let key = match named {
        Some(file) => PrivateKeyDer::from_pem_file(file).ok(),
        None => (PrivateKeyDer::from_pem_file(certificate).ok())
            .or_else(|| PrivateKeyDer::from_pem_file(file(address, "sslkey", "postgresql.key")?).ok()),
    };
    let key = key.and_then(|key| provider.key_provider.load_private_key(key).ok()).ok_or_else(|| {
        unusable(
            "sslkey",
            "it must be a readable private key in PEM; if it is encrypted, decrypt it with `openssl pkey`",
        )
    })?;
    let certified = chain.first().and_then(|own| Parsed::new(own).ok()?.public_key().ok());
    if key.public_key().is_some_and(|own| certified.as_deref() != Some(own.as_ref())) {
        return Err(unusable("sslkey", "it is not the key of the certificate in sslcert"));
    }
    Ok(CertifiedKey::new(chain, key).into())
}

impl Distrust {
    fn because(why: impl Display) -> rustls::Error {
        CertificateError::Other(OtherError(Arc::new(Self(format!("its certificate {why}"))))).into()
    }

    /// The one that made a connection fail, if any did.
    pub(super) fn behind(error: &tokio_postgres::Error) -> Option<&Self> {
        let cause = std::error::Error::source(error)?.downcast_ref::<std::io::Error>()?.get_ref()?;
        match cause.downcast_ref()? {
            rustls::Error::InvalidCertificate(CertificateError::Other(other)) => other.0.downcast_ref(),
            _ => None,
        }
    }
}

impl Display for Distrust {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Distrust {}

fn parse(own: &CertificateDer<'_>) -> Result<Parsed, rustls::Error> {
    Parsed::new(own).map_err(|_| CertificateError::BadEncoding.into())
}

fn key_of(own: &CertificateDer<'_>) -> Result<CertificateDer<'static>, rustls::Error> {
    parse(own)?.for_its_key().map_err(|_| CertificateError::BadEncoding.into())
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        let (own, host) = (parse(own)?, name.to_str());
        trust.check(&own, chain, now, self.algorithms.all).map_err(|why| match why {
            webpki::Error::UnknownIssuer => Distrust::because(
                "does not lead to a trusted root that is valid today; name a file that has its root with sslrootcert",
            ),
            why => Distrust::because(format_args!("is not valid ({why})")),
        })?;
        match !self.checks_name || own.is_for(&host) {
            true => Ok(ServerCertVerified::assertion()),
            false => {
                Err(Distrust::because(format_args!("is not for {host}; use the host's name that it was made for")))
            }
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, &key_of(own)?, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, &key_of(own)?, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
