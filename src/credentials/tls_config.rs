//! Where an end's certificates are.

use std::path::PathBuf;

use kvferry_transports::tls::{Identity, Pem, PemError};

use super::file::{read_text, unusable};
use crate::Error;
use crate::environment::{path_in, variable};

const VARIABLES: [&str; 3] =
    ["KVFERRY_TLS_CERTIFICATE", "KVFERRY_TLS_KEY", "KVFERRY_TLS_AUTHORITY"];

/// The PEM files for mutual TLS. They may be replaced while an engine runs.
///
/// Whoever has a certificate from one of the authorities is admitted, so use authorities that
/// serve this cluster alone, or require a [`peer_name`](Self::peer_name).
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct TlsConfig {
    certificate: PathBuf,
    key: PathBuf,
    authority: PathBuf,
    peer_name: Option<String>,
}

impl TlsConfig {
    /// `certificate` holds this end's, which must serve for both a server and a client, and then any
    /// intermediates. `authority` holds the certificates of the one or more that are trusted.
    pub fn new(
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
        authority: impl Into<PathBuf>,
    ) -> Self {
        let [certificate, key, authority] = [certificate.into(), key.into(), authority.into()];
        Self { certificate, key, authority, peer_name: None }
    }

    /// Admits only peers whose certificates have this DNS name or IP address, whichever end dials.
    pub fn peer_name(self, name: impl Into<String>) -> Self {
        Self { peer_name: Some(name.into()), ..self }
    }

    /// With only some of the variables, TLS was meant, so going without is no option.
    pub(crate) fn from_environment() -> Result<Option<Self>, Error> {
        match (VARIABLES.map(path_in), variable("KVFERRY_TLS_PEER_NAME")) {
            ([None, None, None], None) => Ok(None),
            ([Some(certificate), Some(key), Some(authority)], peer_name) => {
                Ok(Some(Self { certificate, key, authority, peer_name }))
            }
            _ => Err(Error::Config(format!(
                "{} is not set, though another variable for TLS is; set all of {}",
                VARIABLES.into_iter().find(|name| path_in(name).is_none()).unwrap_or_default(),
                VARIABLES.join(", ")
            ))),
        }
    }

    pub(crate) fn read(&self) -> Result<Pem, Error> {
        let [certificate, key, authority] =
            [&self.certificate, &self.key, &self.authority].map(|it| read_text(it).map(Vec::from));
        Ok(Pem { certificate: certificate?, key: key?, authority: authority? })
    }

    pub(super) fn identity(&self, pem: &Pem) -> Result<Identity, Error> {
        Identity::new(pem, self.peer_name.as_deref()).map_err(|error| match error {
            PemError::Certificate(_) => unusable(&self.certificate, error),
            PemError::Key(_) | PemError::WrongKey => unusable(&self.key, error),
            PemError::Authority(_) => unusable(&self.authority, error),
            PemError::Name(_) | PemError::NotBuilt => Error::Config(error.to_string()),
        })
    }
}
