//! Finds the shared-memory segment in a packed UCX key, so that UCX need not attach it.
//!
//! If attaching fails, as when the peer has died or freed the segment, `ucp_ep_rkey_unpack`
//! releases entries that it never set, and crashes. A key is a bitmap of memory domains, the memory
//! type, and for each domain a length and that many bytes. That is UCX's wire format, which its
//! releases keep so that they can talk to each other.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The bitmap and the memory type.
const HEADER_BYTES: usize = 9;
/// In a POSIX segment's id: it holds a process and a descriptor, or else names a file in `/dev/shm`.
const BY_DESCRIPTOR: u64 = 1 << 63;
const IN_DEV_SHM: u64 = 1 << 62;
const ID_BITS: u32 = 60;
const PID_BITS: u32 = 30;

/// What UCX's POSIX segments are called, before their ids.
pub(super) const FILE_PREFIX: &str = "ucx_shm_posix_";

/// Shared memory that a peer's UCX allocated.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Segment {
    SystemV(i32),
    Descriptor { pid: i32, number: u32 },
    File(PathBuf),
}

/// The memory domains that have registered the key's memory, as a bitmap.
pub(super) fn domains(key: &[u8]) -> Option<u64> {
    key.first_chunk().copied().map(u64::from_ne_bytes)
}

/// The segment that begins at `address` in the peer, and the key without its entry.
pub(super) fn split(key: &[u8], address: u64) -> Option<(Segment, Vec<u8>)> {
    let (domains, mut start) = (domains(key)?, HEADER_BYTES);
    for domain in (0..u64::BITS).map(|bit| 1 << bit).filter(|domain| domains & domain != 0) {
        let end = start + 1 + usize::from(*key.get(start)?);
        if let Some(segment) = read_entry(key.get(start + 1..end)?, address) {
            let others = (domains & !domain).to_ne_bytes();
            return Some((segment, [&others, &key[others.len()..start], &key[end..]].concat()));
        }
        start = end;
    }
    None
}

/// An entry does not name its transport, so it is known by its length and by holding `address`.
fn read_entry(entry: &[u8], address: u64) -> Option<Segment> {
    let address = address.to_ne_bytes();
    if let Some(id) = entry.strip_suffix(&address).and_then(|id| id.try_into().ok()) {
        return Some(Segment::SystemV(i32::from_ne_bytes(id)));
    }
    let (flagged, rest) = entry.split_first_chunk()?;
    let (_len, folder) = rest.strip_prefix(&address)?.split_first_chunk::<8>()?;
    let flagged = u64::from_ne_bytes(*flagged);
    let id = flagged & ((1 << ID_BITS) - 1);
    if flagged & BY_DESCRIPTOR != 0 {
        let (pid, number) = (id & ((1 << PID_BITS) - 1), id >> PID_BITS);
        return Some(Segment::Descriptor { pid: pid as i32, number: number as u32 });
    }
    let folder = match folder.split(|&byte| byte == 0).next() {
        _ if flagged & IN_DEV_SHM != 0 => Path::new("/dev/shm"),
        Some(folder @ [b'/', ..]) => Path::new(OsStr::from_bytes(folder)),
        _ => return None,
    };
    Some(Segment::File(folder.join(format!("{FILE_PREFIX}{id:x}"))))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ADDRESS: u64 = 0x7f00_1234_5000;

    fn key(domains: u64, entries: &[&[u8]]) -> Vec<u8> {
        let entries = entries.iter().flat_map(|entry| [&[entry.len() as u8], *entry].concat());
        domains.to_ne_bytes().into_iter().chain([0]).chain(entries).chain(*b"tail").collect()
    }

    #[test]
    fn each_kind_of_segment_is_found_and_taken_out_from_among_other_entries() {
        let posix = |id: u64, folder: &[u8]| {
            [[id, ADDRESS, 4096].map(u64::to_ne_bytes).as_flattened(), folder].concat()
        };
        for (entry, expected) in [
            ([&77_i32.to_ne_bytes()[..], &ADDRESS.to_ne_bytes()].concat(), Segment::SystemV(77)),
            (posix(BY_DESCRIPTOR | 9 << 30 | 41, b""), Segment::Descriptor { pid: 41, number: 9 }),
            (posix(IN_DEV_SHM | 0xab, b""), Segment::File("/dev/shm/ucx_shm_posix_ab".into())),
            (posix(0xcd, b"/huge\0"), Segment::File("/huge/ucx_shm_posix_cd".into())),
        ] {
            let (whole, rest) =
                (key(0b10110, &[b"", &entry, b"verbs ok"]), [&b""[..], b"verbs ok"]);
            assert_eq!(split(&whole, ADDRESS), Some((expected, key(0b10010, &rest))));
            assert_eq!(split(&whole, ADDRESS + 1), None);
        }
        // XPMEM's entry has the same shape, with neither a flag nor a folder.
        assert_eq!(split(&key(1, &[&posix(5, b"")]), ADDRESS), None);
    }

    proptest! {
        #[test]
        fn no_bytes_cause_a_panic(key: Vec<u8>, address: u64) {
            prop_assert!(split(&key, address).is_none_or(|(_, rest)| rest.len() < key.len()));
        }
    }
}
