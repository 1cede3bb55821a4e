//! What engines say to each other, and its encoding in each wire version.

pub(crate) mod codec;
pub(crate) mod handshake;
mod message;
mod v1;
mod v2;

use std::ops::RangeInclusive;

pub use codec::decode;
pub(crate) use message::{
    ChunkHeader, Ending, Malformed, Message, Readable, RequestInfo, RingExport, SessionId,
    WriteDone,
};

/// The versions that this release speaks. Two engines use the newest that both do. The oldest stays
/// 1, and a peer is sent only what its version has.
pub(crate) const WIRE_VERSIONS: RangeInclusive<u16> = 1..=2;

impl Message {
    /// Replaces the contents of `bytes`. Returns false if `version` lacks this kind of message.
    pub(crate) fn encode(&self, version: u16, bytes: &mut Vec<u8>) -> bool {
        bytes.clear();
        if version == 1 { codec::append(self, bytes) } else { v2::encode(self, bytes) }
    }

    /// `None` is a kind of message from a later release, which the caller ignores.
    pub(crate) fn decode(version: u16, bytes: &[u8]) -> Result<Option<Self>, Malformed> {
        if version == 1 {
            codec::parse(bytes).map(Some).ok_or(Malformed)
        } else {
            v2::decode(bytes)
        }
    }
}

impl ChunkHeader {
    /// Replaces the contents of `bytes`.
    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.clear();
        codec::append(self, bytes);
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        codec::parse(bytes)
    }
}
