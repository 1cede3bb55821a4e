//! TLS to a collector, as the standard variables describe it.

use std::sync::Arc;

use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use super::signal::{Protocol, Signal};
use crate::Error;
use crate::credentials::read_text;

pub(super) fn connector(
    signal: Signal,
    protocol: Protocol,
) -> Result<HttpsConnector<HttpConnector>, Error> {
    let mut config = config(signal).map_err(|error| {
        Error::Config(format!(
            "TLS to the collector cannot be set up: {error}; check OTEL_EXPORTER_OTLP_CERTIFICATE, \
             _CLIENT_CERTIFICATE and _CLIENT_KEY"
        ))
    })?;
    config.alpn_protocols.extend((protocol == Protocol::Grpc).then(|| b"h2".into()));
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    Ok((tcp, config).into())
}

fn config(signal: Signal) -> Result<ClientConfig, Box<dyn std::error::Error>> {
    let read = |name| signal.setting(name).map(|path| read_text(path.as_ref())).transpose();
    let certificates =
        |pem: String| CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match read("CERTIFICATE")? {
        Some(pem) => certificates(pem)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err("no authority is trusted".into());
    }
    let provider = Arc::new(kvferry_transports::tls::crypto_provider());
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder?.with_root_certificates(roots);
    match (read("CLIENT_CERTIFICATE")?, read("CLIENT_KEY")?) {
        (Some(chain), Some(key)) => {
            let key = PrivateKeyDer::from_pem_slice(key.as_bytes())?;
            Ok(builder.with_client_auth_cert(certificates(chain)?, key)?)
        }
        (None, None) => Ok(builder.with_no_client_auth()),
        _ => Err("a client's certificate and key go together".into()),
    }
}
