//! The kinds of refused handshake and of fallback that the ledger counts.

/// Why a handshake ended without a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The secrets differ, or only one end has one.
    Secret,
    /// Only one end uses TLS.
    Tls,
    Certificate,
    /// The model, the wire version or the transport differs.
    Mismatch,
    /// The other end is not kvferry.
    Protocol,
    /// The other end fell silent or hung up.
    Incomplete,
    /// One end insists on UCX, which does not reach the other.
    Ucx,
}

impl Refusal {
    pub(super) const NAMES: [&str; 7] =
        ["secret", "tls", "certificate", "mismatch", "protocol", "incomplete", "ucx"];
}

/// Why a peer gets a slower path than it should.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Fallback {
    /// From UCX to the built-in TCP transport.
    Transport,
    /// From the mapped lane to another.
    Lane,
    /// From the mapped lane to the staged one, for a pool of ours.
    Allocator,
    /// From the mapped lane to the packed one, for a pool of ours on a GPU.
    Checksums,
    /// From the staged lane to the packed one, between hosts.
    Puts,
    /// From the read lane to the packed one.
    Read,
    /// From the link's data streams to its one socket.
    Streams,
    /// From wire version 2 to 1.
    Version,
}

impl Fallback {
    pub(super) const NAMES: [&str; 8] =
        ["transport", "mapped", "allocator", "checksums", "puts", "read", "streams", "version"];
}
