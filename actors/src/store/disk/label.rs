//! One slot's entry in the file of keys.

use crate::limits::KEY_BYTES;
use crate::store::index::{Digest, Kind, Label};

pub(super) const LABEL_BYTES: usize = 320;
const KEY_AT: usize = 40;
const SUMMED_BYTES: usize = LABEL_BYTES - 4;

pub(super) fn encode(digest: &Digest, Label { key, parent, kind }: &Label) -> [u8; LABEL_BYTES] {
    let (kind, end) = match *kind {
        Kind::Block => (0, 0),
        Kind::Piece => (1, 0),
        Kind::Checkpoint(end) => (2, end),
    };
    let mut bytes = [0; LABEL_BYTES];
    bytes[..32].copy_from_slice(&parent.unwrap_or_default());
    bytes[32..34].copy_from_slice(&[parent.is_some().into(), kind]);
    bytes[34..36].copy_from_slice(&(key.len() as u16).to_le_bytes());
    bytes[36..40].copy_from_slice(&end.to_le_bytes());
    bytes[KEY_AT..][..key.len()].copy_from_slice(key);
    let checksum = checksum(digest, &bytes);
    bytes[SUMMED_BYTES..].copy_from_slice(&checksum);
    bytes
}

/// `None` if the label is empty, damaged or of another block.
pub(super) fn decode(digest: &Digest, bytes: &[u8; LABEL_BYTES]) -> Option<Label> {
    let kind = match bytes[33] {
        0 => Kind::Block,
        1 => Kind::Piece,
        2 => Kind::Checkpoint(u32::from_le_bytes(*bytes[36..].first_chunk()?)),
        _ => return None,
    };
    let key_bytes = usize::from(u16::from_le_bytes(*bytes[34..].first_chunk()?));
    let key = bytes[KEY_AT..][..KEY_BYTES].get(..key_bytes)?.into();
    let parent = bytes.first_chunk().copied().filter(|_| bytes[32] == 1);
    (bytes[SUMMED_BYTES..] == checksum(digest, bytes)).then_some(Label { key, parent, kind })
}

fn checksum(digest: &Digest, bytes: &[u8; LABEL_BYTES]) -> [u8; 4] {
    let mut sum = crc32fast::Hasher::new();
    sum.update(digest);
    sum.update(&bytes[..SUMMED_BYTES]);
    sum.finalize().to_le_bytes()
}
