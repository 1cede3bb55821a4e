//! Why TLS cannot be set up, or a handshake has failed.

/// Why files make no identity. Each text says what the file should be.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PemError {
    /// The certificate's file is unusable.
    #[error("it holds no usable certificate ({0}); give an X.509 version 3 one, in PEM")]
    Certificate(String),
    /// The key's file is unusable.
    #[error("it holds no usable private key ({0}); give one in PEM, with no passphrase")]
    Key(String),
    /// The key is another certificate's.
    #[error(
        "it is not the key of the certificate; give a pair that was issued together, with this end's certificate first in its file"
    )]
    WrongKey,
    /// The authorities' file is unusable.
    #[error("it holds no usable certificate ({0}); give the authority's, in PEM")]
    Authority(String),
    /// The name that peers must have is no name.
    #[error("`{0}` is neither a DNS name nor an IP address; give one that the certificates have")]
    Name(String),
    /// The feature is off.
    #[error("kvferry was built without TLS; turn its Cargo feature `tls` on")]
    NotBuilt,
}

/// Why a peer with this end's settings would refuse this end's certificate.
#[derive(Debug)]
pub struct OwnFault {
    /// The fault and its remedy.
    pub reason: String,
    /// Every peer would, whichever authorities it trusts.
    pub is_certain: bool,
}

/// Why a handshake has failed.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// One end does not accept the other's certificate. The text gives the reason and the remedy.
    #[error("{0}")]
    Certificate(String),
    /// The peer's first bytes are not TLS.
    #[error("the peer does not use TLS; give it certificates too, or check the address")]
    NotTls,
    /// The peer speaks TLS, but not as kvferry does.
    #[error("TLS failed: {0}; check the address, and that no proxy ends TLS on the way")]
    Protocol(String),
    /// The socket failed or closed.
    #[error(transparent)]
    Socket(#[from] std::io::Error),
}
