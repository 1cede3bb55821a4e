//! An envelope for UCX's addresses and keys (U5).

use serde::{Deserialize, Serialize};

use crate::TransportError;

const MAX_BYTES: usize = 64 << 10;

/// Opaque bytes with their checksum. UCX takes them without a length and aborts on a bad version,
/// so damage must be caught first. This stops accidents, not a hostile peer.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Envelope {
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    checksum: u32,
}

impl Envelope {
    pub(super) fn new(bytes: &[u8]) -> Self {
        Self { bytes: bytes.to_vec(), checksum: crc32fast::hash(bytes) }
    }

    pub(super) fn open(&self) -> Result<&[u8], TransportError> {
        let sized = (1..=MAX_BYTES).contains(&self.bytes.len());
        if sized && crc32fast::hash(&self.bytes) == self.checksum {
            return Ok(&self.bytes);
        }
        Err(TransportError::Malformed("a damaged UCX address or key"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_is_caught() {
        let mut envelope = Envelope::new(b"address");
        assert_eq!(envelope.open().unwrap(), b"address");
        // Earlier releases check this same sum.
        assert_eq!(envelope.checksum, 0x0d4e_6f81);
        envelope.bytes.pop();
        assert!(envelope.open().is_err());
        assert!(Envelope::new(b"").open().is_err());
    }
}
