//! Frames laid end to end, as on a socket or in a batch.
//!
//! Each is its body's length (`u32`, little-endian), its header's length (`u8`), the header and
//! the body.

pub(crate) const PREFIX_BYTES: usize = 5;

pub(crate) fn prefix(header: &[u8], body_len: usize) -> [u8; PREFIX_BYTES] {
    let [a, b, c, d] = (body_len as u32).to_le_bytes();
    [a, b, c, d, header.len() as u8]
}

/// The lengths of the first frame's header and body, once its prefix is there.
pub(crate) fn lengths(bytes: &[u8]) -> Option<(usize, usize)> {
    let &[a, b, c, d, header_len] = bytes.first_chunk()?;
    Some((header_len.into(), u32::from_le_bytes([a, b, c, d]) as usize))
}

/// Takes the first frame's header and body off `bytes`, if all of it is there.
pub(crate) fn take<'a>(bytes: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let (header_len, body_len) = lengths(bytes)?;
    let frame = bytes.split_off(..PREFIX_BYTES + header_len + body_len)?;
    Some(frame[PREFIX_BYTES..].split_at(header_len))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_frames_are_taken() {
        let bytes = [&prefix(b"ab", 3)[..], b"abcde", &prefix(b"", 9), b"short"].concat();
        let mut rest = &bytes[..];
        assert_eq!(take(&mut rest), Some((&b"ab"[..], &b"cde"[..])));
        assert_eq!((take(&mut rest), lengths(rest)), (None, Some((0, 9))));
        assert_eq!(take(&mut &rest[..4]), None);
    }
}
