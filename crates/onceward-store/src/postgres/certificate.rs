//! Judging a server's certificate as libpq and OpenSSL do.
//!
//! webpki builds the chain and checks every signature, date and constraint. But it is made for the web, and refuses two
//! things that the PostgreSQL manual's recipes produce: a certificate of X.509 version 1, and a server's certificate
//! that also calls itself an authority. So it is shown a [`Restated`] copy, which has neither. When it comes to check the
//! signature on that copy, the check is made on the bytes that the issuer really signed ([`OnOriginal`]).
//!
//! In other ways webpki is laxer than OpenSSL, as it asks nothing of a root and ignores what a key may be used for. Those
//! checks are added here. The name is matched by libpq's rules, which fall back on the Common Name.

use std::net::IpAddr;

use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm, UnixTime,
};
use webpki::{CertRevocationList, EndEntityCert, ExpirationPolicy, RevocationOptionsBuilder, VerifiedPath};
use x509_cert::der::asn1::{Ia5String, OctetString};
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::{rfc4519, rfc5280};
use x509_cert::der::{self, AnyRef, Decode, Encode, Reader, SliceReader};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{
    AuthorityKeyIdentifier, BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAltName, SubjectKeyIdentifier,
};
use x509_cert::{Certificate, TbsCertificate, Version};

/// A certificate, as it was given and as it reads.
#[derive(Debug)]
pub(super) struct Parsed {
    der: CertificateDer<'static>,
    fields: Certificate,
}

/// Whom we trust, and which certificates they have revoked.
#[derive(Debug)]
pub(super) struct Trust {
    pub(super) certificates: Vec<Parsed>,
    pub(super) revocations: Vec<CertRevocationList<'static>>,
}

/// A copy of a certificate in version 3, with other extensions. It still has the original's signature.
struct Restated {
    der: CertificateDer<'static>,
    /// The part of the copy that a signature would cover.
    body: Vec<u8>,
    /// The part of the original that its signature does cover.
    signed: Vec<u8>,
}

/// An algorithm that, when it is asked about a restated certificate, checks the original.
struct OnOriginal<'a>(&'a dyn SignatureVerificationAlgorithm, &'a Restated);

impl Parsed {
    pub(super) fn new(der: &CertificateDer<'_>) -> der::Result<Self> {
        Ok(Self { fields: Certificate::from_der(der)?, der: der.clone().into_owned() })
    }

    fn body(&self) -> &TbsCertificate {
        &self.fields.tbs_certificate
    }

    fn extension<'a, T: Decode<'a> + AssociatedOid>(&'a self) -> der::Result<Option<T>> {
        Ok(self.body().get::<T>()?.map(|(_, extension)| extension))
    }

    pub(super) fn public_key(&self) -> der::Result<Vec<u8>> {
        self.body().subject_public_key_info.to_der()
    }

    /// A copy that rustls can take the public key from. It says nothing else that may be relied on.
    pub(super) fn for_its_key(&self) -> der::Result<CertificateDer<'static>> {
        Ok(self.restate(Vec::new())?.der)
    }

    fn restate(&self, extensions: Vec<Extension>) -> der::Result<Restated> {
        let mut copy = self.fields.clone();
        copy.tbs_certificate.version = Version::V3;
        copy.tbs_certificate.extensions = Some(extensions).filter(|all| !all.is_empty());
        let signed = SliceReader::new(AnyRef::from_der(&self.der)?.value())?.tlv_bytes()?.to_vec();
        Ok(Restated { der: copy.to_der()?.into(), body: copy.tbs_certificate.to_der()?, signed })
    }

    /// The copy whose chain is checked. It does not claim to be an authority. If its name is only in the Common Name,
    /// that is put among the alternative names, where an authority's constraints on names apply to it.
    fn as_a_server(&self) -> der::Result<Restated> {
        let mut extensions = self.body().extensions.clone().unwrap_or_default();
        extensions.retain(|it| it.extn_id != BasicConstraints::OID);
        let mut names = self.alternative_names()?;
        let is_host = |name: &&str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.*".contains(&byte));
        if !names.iter().any(|name| matches!(name, GeneralName::DnsName(_)))
            && let Some(name) = self.common_name().filter(is_host)
        {
            names.push(GeneralName::DnsName(Ia5String::new(name)?));
            extensions.retain(|it| it.extn_id != SubjectAltName::OID);
            let extn_value = OctetString::new(SubjectAltName(names).to_der()?)?;
            extensions.push(Extension { extn_id: SubjectAltName::OID, critical: false, extn_value });
        }
        self.restate(extensions)
    }

    fn alternative_names(&self) -> der::Result<Vec<GeneralName>> {
        Ok(self.extension::<SubjectAltName>()?.map(|names| names.0).unwrap_or_default())
    }

    fn common_name(&self) -> Option<&str> {
        let first = self.body().subject.0.iter().flat_map(|part| part.0.iter()).find(|it| it.oid == rfc4519::CN)?;
        str::from_utf8(first.value.value()).ok()
    }

    /// Whether it is for `host`. The Common Name counts only if no alternative name is of the host's kind.
    pub(super) fn is_for(&self, host: &str) -> bool {
        let address = host.parse().ok().map(|address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        });
        let Ok(names) = self.alternative_names() else { return false };
        let mut has_its_kind = false;
        for name in names {
            let (fits, is_its_kind) = match name {
                GeneralName::DnsName(pattern) => (name_fits(pattern.as_str(), host), address.is_none()),
                GeneralName::IpAddress(own) => (Some(own.as_bytes()) == address.as_deref(), address.is_some()),
                _ => continue,
            };
            if fits {
                return true;
            }
            has_its_kind |= is_its_kind;
        }
        !has_its_kind && self.common_name().is_some_and(|pattern| name_fits(pattern, host))
    }

    fn is_self_signed(&self) -> bool {
        let own = self.extension::<SubjectKeyIdentifier>().ok().flatten().map(|it| it.0);
        let issuers = self.extension::<AuthorityKeyIdentifier>().ok().flatten().and_then(|it| it.key_identifier);
        self.body().subject == self.body().issuer && own.zip(issuers).is_none_or(|(own, issuers)| own == issuers)
    }

    /// Whether it may, at `now`, vouch for a server.
    fn may_issue(&self, now: UnixTime) -> der::Result<bool> {
        let (usage, validity) = (self.extension::<KeyUsage>()?, self.body().validity);
        let is_authority = match self.extension::<BasicConstraints>()? {
            Some(constraints) => constraints.ca,
            None => self.body().version == Version::V1 || usage.is_some(),
        };
        let period = validity.not_before.to_unix_duration().as_secs()..=validity.not_after.to_unix_duration().as_secs();
        Ok(is_authority
            && usage.is_none_or(|usage| usage.key_cert_sign())
            && self.extension::<ExtendedKeyUsage>()?.is_none_or(|it| it.0.contains(&rfc5280::ID_KP_SERVER_AUTH))
            && period.contains(&now.as_secs()))
    }

    fn may_serve(&self) -> der::Result<bool> {
        let usage = self.extension::<KeyUsage>()?;
        Ok(usage.is_none_or(|it| it.digital_signature() || it.key_encipherment() || it.key_agreement()))
    }

    /// Whether it allows so many authorities between itself and a server.
    fn allows_below(&self, authorities: usize) -> bool {
        let most = self.extension::<BasicConstraints>().ok().flatten().and_then(|it| it.path_len_constraint);
        most.is_none_or(|most| authorities <= most.into())
    }
}

/// A pattern may begin with `*.`, which stands for exactly one label.
fn name_fits(pattern: &str, host: &str) -> bool {
    let wild = pattern.strip_prefix("*.").filter(|rest| !rest.is_empty()).zip(host.split_once('.'));
    pattern.eq_ignore_ascii_case(host)
        || wild.is_some_and(|(rest, (label, domain))| !label.is_empty() && rest.eq_ignore_ascii_case(domain))
}

impl Trust {
    /// Checks that a chain leads from `own` to a self-signed certificate that we trust. `sent` came along with `own`.
    pub(super) fn check(
        &self,
        own: &Parsed,
        sent: &[CertificateDer<'_>],
        now: UnixTime,
        algorithms: &[&dyn SignatureVerificationAlgorithm],
    ) -> Result<(), webpki::Error> {
        if own.may_serve() != Ok(true) {
            return Err(webpki::Error::ExtensionValueInvalid);
        }
        let may_issue = |it: &&Parsed| it.may_issue(now) == Ok(true);
        let roots: Vec<_> = match own.is_self_signed() {
            true => self.certificates.iter().filter(|it| it.der == own.der).collect(),
            false => self.certificates.iter().filter(|it| it.is_self_signed()).filter(may_issue).collect(),
        };
        let (roots, anchors): (Vec<_>, Vec<_>) =
            roots.into_iter().filter_map(|it| Some((it, webpki::anchor_from_trusted_cert(&it.der).ok()?))).unzip();
        let sent: Vec<_> = sent.iter().filter_map(|der| Parsed::new(der).ok()).collect();
        let between = sent.iter().chain(&self.certificates).filter(|it| !it.is_self_signed()).filter(may_issue);
        let between: Vec<_> = between.map(|it| it.der.clone()).collect();

        let is_short_enough = |path: &VerifiedPath<'_>| {
            let mut its_roots = roots.iter().zip(&anchors).filter(|(_, anchor)| *anchor == path.anchor());
            let fits = its_roots.any(|(root, _)| root.allows_below(path.intermediate_certificates().count()));
            fits.then_some(()).ok_or(webpki::Error::PathLenConstraintViolated)
        };
        let lists: Vec<_> = self.revocations.iter().collect();
        let revocation = RevocationOptionsBuilder::new(&lists).ok();
        let revocation = revocation.map(|it| it.with_expiration_policy(ExpirationPolicy::Enforce).build());
        let restated = own.as_a_server().map_err(|_| webpki::Error::BadDer)?;
        let algorithms: Vec<_> = algorithms.iter().map(|algorithm| OnOriginal(*algorithm, &restated)).collect();
        let algorithms: Vec<_> = algorithms.iter().map(|it| it as &dyn SignatureVerificationAlgorithm).collect();
        let (server, usage) = (EndEntityCert::try_from(&restated.der)?, webpki::KeyUsage::server_auth());
        server
            .verify_for_usage(&algorithms, &anchors, &between, now, usage, revocation, Some(&is_short_enough))
            .map(drop)
    }
}

impl SignatureVerificationAlgorithm for OnOriginal<'_> {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let Self(algorithm, Restated { body, signed, .. }) = self;
        algorithm.verify_signature(key, if message == body { signed } else { message }, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.0.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.0.signature_alg_id()
    }
}

impl std::fmt::Debug for OnOriginal<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
