//! Moves bytes between a file and a region with no buffer between them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr;

use super::{AXES, Place, Region, Strided};

/// Fills `bytes` of the region's first span from the file, and returns their CRC-32.
pub fn read_file(file: &File, at: u64, region: &Region, bytes: Range<usize>) -> io::Result<u32> {
    // SAFETY: the bytes lie in a live span (M1, M2), in a slot that is the caller's alone (M3).
    let bytes = unsafe { &mut *locate(region, bytes)? };
    file.read_exact_at(bytes, at).map(|()| crc32fast::hash(bytes))
}

/// Writes `bytes` of the region's first span to the file, and returns their CRC-32.
pub fn write_file(file: &File, at: u64, region: &Region, bytes: Range<usize>) -> io::Result<u32> {
    // SAFETY: the bytes lie in a live span (M1, M2), in a slot that nothing is writing (M3).
    let bytes = unsafe { &*locate(region, bytes)? };
    file.write_all_at(bytes, at).map(|()| crc32fast::hash(bytes))
}

fn locate(region: &Region, bytes: Range<usize>) -> io::Result<*mut [u8]> {
    let place = Place { offset: bytes.start, ..Place::default() };
    let base = Strided::new(bytes.len(), [1; AXES], [place]).base(0, region);
    let start = base.map_err(io::Error::other)?.wrapping_add(bytes.start);
    Ok(ptr::slice_from_raw_parts_mut(start, bytes.len()))
}
