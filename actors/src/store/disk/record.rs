//! One slot's entry in the index file.

use crate::store::index::{Label, Tag};

pub(super) const RECORD_BYTES: usize = 64;
const SUMMED_BYTES: usize = RECORD_BYTES - 4;
/// Far more uses than a store will see, and low enough that stamps cannot overflow.
const MAX_STAMP: u64 = 1 << 62;

#[derive(Debug, PartialEq)]
pub(super) struct Record {
    /// Its label is in the file of keys.
    pub(super) tag: Tag,
    /// The CRC-32 of the slot's bytes.
    pub(super) checksum: u32,
}

impl Record {
    pub(super) fn encode(&self) -> [u8; RECORD_BYTES] {
        let mut bytes = [0; RECORD_BYTES];
        bytes[..32].copy_from_slice(&self.tag.digest);
        bytes[32..40].copy_from_slice(&self.tag.stamp.to_le_bytes());
        bytes[40..44].copy_from_slice(&self.tag.tokens.to_le_bytes());
        bytes[44..48].copy_from_slice(&self.checksum.to_le_bytes());
        bytes[48..56].copy_from_slice(&self.tag.epoch.to_le_bytes());
        let own_checksum = crc32fast::hash(&bytes[..SUMMED_BYTES]);
        bytes[SUMMED_BYTES..].copy_from_slice(&own_checksum.to_le_bytes());
        bytes
    }

    /// `None` for an empty or damaged record.
    pub(super) fn decode(bytes: &[u8; RECORD_BYTES]) -> Option<Self> {
        let word = |at: usize| bytes[at..].first_chunk().copied().map(u32::from_le_bytes);
        let long = |at: usize| bytes[at..].first_chunk().copied().map(u64::from_le_bytes);
        let (digest, stamp, epoch) = (*bytes.first_chunk()?, long(32)?, long(48)?);
        let tag = Tag { digest, tokens: word(40)?, stamp, epoch, label: Label::default() };
        let whole = tag.tokens > 0
            && stamp < MAX_STAMP
            && word(SUMMED_BYTES)? == crc32fast::hash(&bytes[..SUMMED_BYTES]);
        whole.then_some(Self { tag, checksum: word(44)? })
    }
}
