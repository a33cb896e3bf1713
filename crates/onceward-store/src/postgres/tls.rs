//! TLS, with libpq's meanings for `sslmode`.

use std::sync::Arc;

use onceward_core::{Error, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::Address;

/// Checks as much of a certificate as it was asked to.
#[derive(Debug)]
struct Verifier {
    roots: Option<RootCertStore>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

fn unusable(setting: &str, why: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the PostgreSQL store's {setting} cannot be used: {why}"))
}

fn certificates(setting: &str, file: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_file_iter(file).and_then(Iterator::collect);
    let found = found.map_err(|why| unusable(setting, format_args!("{file}: {why}")))?;
    if found.is_empty() { Err(unusable(setting, format_args!("{file} holds no certificate"))) } else { Ok(found) }
}

pub(super) fn settings(address: &Address) -> Result<ClientConfig> {
    let (mode, provider) = (address.setting("sslmode"), aws_lc_rs::default_provider());
    let own = std::env::home_dir().map(|home| home.join(".postgresql/root.crt")).filter(|file| file.exists());
    let named = address.setting("sslrootcert").or(own.as_deref().and_then(|file| file.to_str()));
    let trusted = match (mode, named) {
        (Some("disable"), _) => None,
        (_, Some(file)) if file != "system" => Some(certificates("sslrootcert", file)?),
        (Some("verify-ca" | "verify-full"), _) | (_, Some(_)) => Some(rustls_native_certs::load_native_certs().certs),
        _ => None,
    };
    let roots = trusted.map(|trusted| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted);
        roots
    });
    // Anybody can get a certificate from the system's authorities, so with those only the name means anything.
    let checks_name = mode == Some("verify-full") || named.is_none_or(|file| file == "system");
    let verifier = Verifier { roots, checks_name, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(Arc::new(provider)).with_safe_default_protocol_versions();
    let builder = builder
        .map_err(|why| unusable("sslmode", why))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match address.setting("sslcert") {
        Some(file) => {
            let key = PrivateKeyDer::from_pem_file(address.setting("sslkey").unwrap_or(file));
            let key = key.map_err(|_| unusable("sslkey", "it is not a readable file with a private key in PEM"))?;
            builder.with_client_auth_cert(certificates("sslcert", file)?, key).map_err(|why| unusable("sslkey", why))?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(config)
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
        if let Some(roots) = &self.roots {
            let own = ParsedCertificate::try_from(own)?;
            verify_server_cert_signed_by_trust_anchor(&own, roots, chain, now, self.algorithms.all)?;
            self.checks_name.then(|| verify_server_name(&own, name)).transpose()?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, own, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, own, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
