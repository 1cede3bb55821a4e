//! Where an engine's certificates are.

use std::path::PathBuf;

use pyo3::prelude::*;

#[pyclass(frozen, module = "kvferry")]
pub(crate) struct TlsConfig(pub(crate) kvferry::TlsConfig);

#[pymethods]
impl TlsConfig {
    #[new]
    #[pyo3(signature = (certificate, key, authority, *, peer_name = None))]
    fn new(
        certificate: PathBuf,
        key: PathBuf,
        authority: PathBuf,
        peer_name: Option<&str>,
    ) -> Self {
        let config = kvferry::TlsConfig::new(certificate, key, authority);
        Self(peer_name.into_iter().fold(config, kvferry::TlsConfig::peer_name))
    }
}
