//! Mutual TLS 1.3 on a socket that does not block. Without the feature `tls`, every socket is plain.

#[cfg_attr(not(feature = "tls"), path = "absent.rs")]
mod backend;
mod error;
mod socket;

pub use backend::Identity;
#[cfg(feature = "tls")]
pub use backend::crypto_provider;
pub use error::{PemError, TlsError};
pub use socket::MaybeTls;

/// The contents of the three files that make an [`Identity`].
#[derive(Clone, Default, PartialEq)]
pub struct Pem {
    /// This end's certificate, then any that lead from it to an authority.
    pub certificate: Vec<u8>,
    /// Its private key.
    pub key: Vec<u8>,
    /// The authorities whose certificates are trusted.
    pub authority: Vec<u8>,
}
