//! The disk tier: a folder of a few large files. `docs/tiers.md` describes the format.
//!
//! Nothing is synced after opening. A crash can lose or tear any block, and its checksum then
//! makes it a miss.

mod folder;
mod identity;
mod record;

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use kvferry_transports::memory::{Region, read_file, write_file};
use rustix::fs::{Advice, AtFlags, OFlags, StatxFlags};

use super::index::Tag;
use crate::{DiskError, Error};
use folder::{Folder, HEADER_BYTES, Part};
pub(super) use identity::Identity;
use record::{RECORD_BYTES, Record};

/// A file of blocks holds as many as fit in this.
const FILE_BYTES: u64 = 64 << 30;
/// What direct I/O needs where the kernel does not say.
const USUAL_ALIGNMENT: u32 = 4096;

#[derive(Debug)]
pub(super) struct Disk {
    index: File,
    blocks: Vec<File>,
    slots_a_file: u32,
    slot_bytes: u64,
    _folder: Folder,
}

/// Bytes of a region's first span.
type Memory<'a> = (&'a Region, Range<usize>);

impl Disk {
    /// Also returns the blocks that are there, by rising slot. All I/O will be with `memory`.
    pub(super) fn open(
        path: &Path,
        identity: &Identity,
        size: (u32, u64),
        memory: &Region,
    ) -> Result<(Self, Vec<(u32, Tag)>), Error> {
        let opened = Self::open_files(path, identity, size).and_then(|disk| {
            disk.blocks.iter().for_each(|file| bypass_cache(file, disk.slot_bytes, memory));
            Ok((disk.read_index(size.0)?, disk))
        });
        let (stored, disk) = opened.map_err(|source| Error::Disk { path: path.into(), source })?;
        Ok((disk, stored))
    }

    fn open_files(
        path: &Path,
        identity: &Identity,
        (slots, slot_bytes): (u32, u64),
    ) -> Result<Self, DiskError> {
        let folder = Folder::lock(path, identity)?;
        let held = folder.body_bytes(Part::Index) / RECORD_BYTES as u64;
        if held > slots.into() {
            return Err(DiskError::TooSmall { bytes: held * slot_bytes });
        }
        let slots_a_file = (FILE_BYTES / slot_bytes).max(1) as u32;
        let blocks = (0..slots.div_ceil(slots_a_file)).map(|file| {
            let held = slots_a_file.min(slots - file * slots_a_file);
            (Part::Blocks(file), u64::from(held) * slot_bytes)
        });
        // The index grows last, since its length says how large the tier is.
        let parts: Vec<_> =
            blocks.chain([(Part::Index, u64::from(slots) * RECORD_BYTES as u64)]).collect();
        let mut blocks = folder.provide(identity, &parts)?;
        let index = blocks.remove(parts.len() - 1);
        Ok(Self { index, blocks, slots_a_file, slot_bytes, _folder: folder })
    }

    fn read_index(&self, slots: u32) -> io::Result<Vec<(u32, Tag)>> {
        // Reading ahead caches large folios, each of which one record would make dirty.
        let _ = rustix::fs::fadvise(&self.index, 0, None, Advice::Random);
        let mut reader = BufReader::with_capacity(1 << 20, &self.index);
        reader.read_exact(&mut [0; HEADER_BYTES])?;
        let (mut stored, mut bytes) = (Vec::new(), [0; RECORD_BYTES]);
        for slot in 0..slots {
            reader.read_exact(&mut bytes)?;
            stored.extend(Record::decode(&bytes).map(|record| (slot, record.tag)));
        }
        Ok(stored)
    }

    /// Erases the old record first, so that a killed process leaves no record of the wrong bytes.
    pub(super) fn write(
        &self,
        slot: u32,
        tag: &Tag,
        (region, bytes): Memory<'_>,
    ) -> io::Result<()> {
        self.index.write_all_at(&[0; RECORD_BYTES], record_at(slot))?;
        let (file, at) = self.locate(slot);
        let checksum = write_file(file, at, region, bytes)?;
        self.index.write_all_at(&Record { tag: *tag, checksum }.encode(), record_at(slot))
    }

    /// Fails unless the slot holds the tag's block, undamaged.
    pub(super) fn read(&self, slot: u32, tag: &Tag, (region, bytes): Memory<'_>) -> io::Result<()> {
        let mut record = [0; RECORD_BYTES];
        self.index.read_exact_at(&mut record, record_at(slot))?;
        let (file, at) = self.locate(slot);
        let found = (tag.digest, tag.tokens, read_file(file, at, region, bytes)?);
        let written = Record::decode(&record).map(|it| (it.tag.digest, it.tag.tokens, it.checksum));
        if written == Some(found) {
            return Ok(());
        }
        // The record is erased, or the next engine would index the damaged block again.
        let _ = self.index.write_all_at(&[0; RECORD_BYTES], record_at(slot));
        Err(io::Error::new(io::ErrorKind::InvalidData, "it does not match its checksum"))
    }

    fn locate(&self, slot: u32) -> (&File, u64) {
        let at = HEADER_BYTES as u64 + u64::from(slot % self.slots_a_file) * self.slot_bytes;
        (&self.blocks[(slot / self.slots_a_file) as usize], at)
    }
}

fn record_at(slot: u32) -> u64 {
    HEADER_BYTES as u64 + u64::from(slot) * RECORD_BYTES as u64
}

/// Turns on direct I/O, if the file system has it and the blocks are aligned as it needs.
fn bypass_cache(file: &File, slot_bytes: u64, memory: &Region) {
    let told = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    let told = told.filter(|stat| stat.stx_mask & StatxFlags::DIOALIGN.bits() != 0);
    let alignment =
        told.map_or(USUAL_ALIGNMENT, |stat| stat.stx_dio_offset_align.max(stat.stx_dio_mem_align));
    let edges = [slot_bytes, HEADER_BYTES as u64, memory.spans()[0].start.addr().get() as u64];
    let aligned = edges.iter().all(|edge| edge.is_multiple_of(alignment.into()));
    if !(aligned && rustix::fs::fcntl_setfl(file, OFlags::DIRECT).is_ok()) {
        tracing::info!("the disk tier goes through the page cache");
    }
}
