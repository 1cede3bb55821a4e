//! An end's certificate and key, and whom it trusts.

use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{self, cipher_suite};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::reasons::{self, OUT_OF_DATE, WRONG_USE};
use super::verifier::Verifier;
use crate::tls::Pem;
use crate::tls::error::{OwnFault, PemError};

/// An end's certificate and key, and whom it trusts.
pub struct Identity {
    pub(super) client: Arc<ClientConfig>,
    pub(super) server: Arc<ServerConfig>,
    verifier: Arc<Verifier>,
    own: Arc<CertifiedKey>,
}

impl Identity {
    /// With a `peer_name`, a peer's certificate must also have that name.
    pub fn new(pem: &Pem, peer_name: Option<&str>) -> Result<Self, PemError> {
        // AES-128 is the fastest on every server's CPU, so it goes first.
        let cipher_suites =
            vec![cipher_suite::TLS13_AES_128_GCM_SHA256, cipher_suite::TLS13_AES_256_GCM_SHA384];
        let provider = Arc::new(CryptoProvider { cipher_suites, ..crypto_provider() });
        let own = Arc::new(certified_key(pem, &provider)?);
        let name = peer_name.map(|name| {
            ServerName::try_from(name.to_owned()).map_err(|_| PemError::Name(name.into()))
        });
        let verifier = Verifier::new(authorities(pem)?, name.transpose()?, &provider);
        let verifier = Arc::new(verifier.map_err(PemError::Authority)?);

        const HAS_TLS13: &str = "the provider's suites are those of TLS 1.3";
        let resolver = Arc::new(SingleCertAndKey::from(Arc::clone(&own)));
        let mut client = ClientConfig::builder_with_provider(Arc::clone(&provider))
            .with_protocol_versions(&[&TLS13])
            .expect(HAS_TLS13)
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(resolver.clone());
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .expect(HAS_TLS13)
            .with_client_cert_verifier(verifier.clone())
            .with_cert_resolver(resolver);
        // A resumed session would skip the check of a certificate that has expired since.
        (client.resumption, client.enable_sni) = (Resumption::disabled(), false);
        (server.session_storage, server.send_tls13_tickets) =
            (Arc::new(NoServerSessionStorage {}), 0);
        Ok(Self { client: client.into(), server: server.into(), verifier, own })
    }

    /// Why a peer with the same settings would refuse this end.
    pub fn own_fault(&self) -> Option<OwnFault> {
        let error = self.verifier.verify_in_both_roles(&self.own.cert).err()?;
        let reason =
            reasons::of_certificate("this end's", &error).unwrap_or_else(|| error.to_string());
        let is_certain = [OUT_OF_DATE, WRONG_USE].iter().any(|fault| reason.ends_with(fault));
        Some(OwnFault { reason, is_certain })
    }
}

/// The cryptography for every use of TLS. It has no post-quantum key exchange.
#[allow(deprecated, reason = "aws-lc has that, but would add minutes to every build")]
pub fn crypto_provider() -> CryptoProvider {
    ring::default_provider()
}

fn certified_key(pem: &Pem, provider: &CryptoProvider) -> Result<CertifiedKey, PemError> {
    let chain = certificates(&pem.certificate).map_err(PemError::Certificate)?;
    let key =
        PrivateKeyDer::from_pem_slice(&pem.key).map_err(|it| PemError::Key(it.to_string()))?;
    CertifiedKey::from_der(chain, key, provider).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => PemError::WrongKey,
        rustls::Error::InvalidCertificate(error) => PemError::Certificate(error.to_string()),
        error => PemError::Key(error.to_string()),
    })
}

fn authorities(pem: &Pem) -> Result<RootCertStore, PemError> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(&pem.authority).map_err(PemError::Authority)? {
        roots.add(certificate).map_err(|error| PemError::Authority(error.to_string()))?;
    }
    Ok(roots)
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(all) if all.is_empty() => Err("it has no BEGIN CERTIFICATE line".into()),
        all => all.map_err(|error| error.to_string()),
    }
}
